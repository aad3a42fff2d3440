"""The sparse matrix of the large entries of P among the retained states, and its operator."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from ...arrays import Floats, Integers
from ...errors import ConvergenceError
from ...linalg.arithmetic import Arithmetic
from ...linalg.partition import Partition
from ...linalg.sparse_matrix import SparseProducts
from ...linalg.vector import VectorLayout
from ...model.distributions import Distribution, SparseDistribution
from ...model.network import Network
from ...model.transitions import estimate_rounding_error
from ...runtime.communicator import Communicator
from ..base import Operator, PartitionedProduct, PartitionedResult
from ..state_spaces import StateSpace
from .rows import iterate_large_entries, sample_dropped_transitions
from .states import MIN_FLUX, RetainedStates


@dataclass(frozen=True, eq=False)
class TruncatedMatrix:
    """This rank's `rows` of the truncated P, as a CSR array.

    For each local row, `dropped_mass` sums the entries below its drop tolerance, and `exit_mass`
    the others whose target is not retained. `max_row_length` counts those others too.
    """

    network: Network
    retained: RetainedStates
    layout: VectorLayout
    rows: Any
    dropped_mass: Floats
    exit_mass: Floats
    max_row_length: int

    @property
    def leakage(self) -> Floats:
        """One minus each local row sum. Always positive, since its terms may have underflowed."""
        return self.dropped_mass + self.exit_mass + MIN_FLUX

    def sample_dropped_targets(
        self, distribution: Floats, sample_count: int, rng: np.random.Generator
    ) -> Integers:
        """Sample the targets of the flux dropped from `distribution`, if any. Collective."""
        fluxes = self.layout.allgather(distribution * self.dropped_mass)
        if not fluxes.any():
            return self.retained.states[:0]
        indices = np.sort(rng.choice(fluxes.size, sample_count, p=fluxes / fluxes.sum()))
        sources = self.retained.states[indices], self.retained.inverse_tolerances[indices]
        return sample_dropped_transitions(self.network, *sources, self.max_row_length, rng)


def assemble_truncated_matrix(
    network: Network, retained: RetainedStates, comm: Communicator, include_diagonal: bool = True
) -> TruncatedMatrix:
    """Return the rows of the retained states. Collective."""
    layout = VectorLayout(comm, retained.size)
    states = layout.get_local_entries(retained.states)
    inverse_tolerances = layout.get_local_entries(retained.inverse_tolerances)
    dropped_mass, exit_mass = np.empty((2, states.size))
    nonzero_counts = np.zeros(states.size, np.int32)
    max_row_length = 0
    column_parts, value_parts = [np.empty(0, np.int32)], [np.empty(0)]
    with comm.synchronize_errors():
        for batch in iterate_large_entries(network, states, inverse_tolerances):
            row_slice, lengths, values = batch.row_slice, batch.row_lengths, batch.probabilities
            if not include_diagonal:
                values[batch.targets == np.repeat(states[row_slice], lengths)] = 0
            columns = retained.find_indices(batch.targets)
            is_retained = columns >= 0
            offsets = lengths.cumsum() - lengths
            dropped_mass[row_slice] = batch.dropped_mass
            exit_mass[row_slice] = np.add.reduceat(np.where(is_retained, 0.0, values), offsets)
            nonzero_counts[row_slice] = np.add.reduceat(is_retained, offsets, dtype=np.int32)
            max_row_length = max(max_row_length, int(lengths.max()))
            column_parts.append(columns[is_retained])
            value_parts.append(values[is_retained])
    indptr = np.cumulative_sum(nonzero_counts, dtype=np.int32, include_initial=True)
    csr_arrays = np.concatenate(value_parts), np.concatenate(column_parts), indptr
    rows = csr_array(csr_arrays, shape=(states.size, retained.size))
    rows.sort_indices()
    max_row_length = int(comm.max(max_row_length))
    return TruncatedMatrix(network, retained, layout, rows, dropped_mass, exit_mass, max_row_length)


def estimate_entry_error(network: Network) -> float:
    """Estimate the relative rounding error in the probability of a retained path."""
    return float(estimate_rounding_error(network, -np.log(MIN_FLUX)))


@dataclass(frozen=True, eq=False)
class RetainedSpace(StateSpace):
    """The index i represents the state ``states[i]``."""

    network: Network
    states: Integers

    def gather_distribution(self, layout: VectorLayout, log_distribution: Floats) -> Distribution:
        probabilities = layout.allgather(np.exp(log_distribution))
        return SparseDistribution.from_weights(self.network.size, self.states, probabilities)


class TruncatedOperator(Operator):
    """The truncated chain, with its leakage redistributed uniformly over `restart_indices`.

    `nearest_restarts` assigns one of those indices to each local state, and so defines aggregates.
    """

    min_log_probability = -np.inf

    def __init__(
        self,
        matrix: TruncatedMatrix,
        products: SparseProducts,
        restart_indices: Integers,
        nearest_restarts: Integers,
    ) -> None:
        self.network, self.layout = matrix.network, matrix.layout
        self.space = RetainedSpace(matrix.network, matrix.retained.states)
        self.leakage = matrix.leakage
        self._rows = matrix.rows
        self._products = products
        self._nearest_restarts = nearest_restarts
        restart_counts = np.bincount(restart_indices, minlength=self.size)
        self._restart_weights = self.layout.get_local_entries(restart_counts) / restart_indices.size

    def rmatvec(self, vector: Floats) -> Floats:
        leaked_mass = self.comm.sum(vector @ self.leakage)
        return self._products.rmatvec(vector) + leaked_mass * self._restart_weights

    def matvec(self, vector: Floats) -> Floats:
        restart_mean = self.comm.sum(vector @ self._restart_weights)
        return self._products.matvec(vector) + restart_mean * self.leakage

    def prepare_partitioned_product(
        self, partition: Partition, arithmetic: Arithmetic, **_: bool
    ) -> PartitionedProduct:
        if arithmetic.is_log:
            raise ConvergenceError(
                "the stationary distribution of the retained states depends on probabilities "
                "below 1e-300"
            )
        labels = self.layout.allgather(partition.labels)
        prolongation = csr_array((np.ones(self.size), labels, np.arange(self.size + 1)))
        local_prolongation = self.layout.get_local_entries(prolongation)
        aggregated_rows = self._rows @ prolongation
        coarse_restart_weights = self.comm.sum(self._restart_weights @ local_prolongation)

        def multiply(vector: Floats) -> PartitionedResult:
            blocks = local_prolongation.T * vector
            restart_fluxes = np.outer(blocks @ self.leakage, coarse_restart_weights)
            coarse_matrix = self.comm.sum((blocks @ aggregated_rows).toarray() + restart_fluxes)
            return PartitionedResult(
                coarse_matrix, lambda weights: self.rmatvec(vector * weights[partition.labels])
            )

        return multiply

    def find_successors(self) -> Integers:
        return self._nearest_restarts

    def estimate_exit_transitions(self, states: Integers) -> tuple[Integers, Floats]:
        return states, np.full(states.size, -1.0)  # Low enough that each gets its own aggregate.

    def estimate_rounding_error(self, log_range: float) -> float:
        return estimate_entry_error(self.network)
