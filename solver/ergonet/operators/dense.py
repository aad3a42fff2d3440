"""P as a dense matrix, replicated on every rank, and direct solves with it."""

import math
from functools import cache, cached_property, partial

import numba
import numpy as np

from ..arrays import EPSILON, LOG_TINY, Booleans, Floats
from ..linalg.arithmetic import Arithmetic
from ..linalg.gth import compute_log_stationary, solve_gth
from ..linalg.partition import Partition
from ..model.network import Network
from ..model.recurrence import RecurrentClass, find_recurrent_classes
from ..model.states import decode_spins
from ..model.transitions import (
    build_log_transition_matrix,
    estimate_rounding_error,
    is_spin_flip_symmetric,
)
from ..runtime.communicator import Communicator
from .base import CostModel, OperatorPlan, PartitionedProduct, PartitionedResult
from .lumping import Orbits
from .state_spaces import UnitSpace
from .unit_operator import UnitOperator


def plan_operator(
    network: Network,
    comm: Communicator,
    is_stationary_only: bool,
    fixed_states: Floats | None = None,
) -> OperatorPlan:
    """Return the plan of a `DenseOperator`, which lumps no states; see `OperatorPlan`."""
    state_count, space = 2.0**network.size, UnitSpace(network, Orbits(network.size))
    memory, seconds = 16 * state_count**2, 1e-9 * state_count**2
    build = partial(DenseOperator, network)
    return OperatorPlan("direct", state_count, memory, seconds, build, space)


class DenseOperator(UnitOperator):
    """Each form of the matrix is built on first use. No method communicates."""

    def __init__(self, network: Network) -> None:
        super().__init__(network, Communicator(), Orbits(network.size), flops_per_state=0)
        self.cost_model = CostModel()

    @cached_property
    def log_matrix(self) -> Floats:
        """log P, in any range."""
        return build_log_transition_matrix(self.network)

    @cached_property
    def matrix(self) -> Floats:
        """P, without its entries below the range of a double."""
        if self.network.schedule.has_product_rows:
            return _build_product_matrix(*self._log_flips)[0]
        return np.exp(self.log_matrix)

    @cached_property
    def min_log_probability(self) -> float:  # type: ignore[override]
        """The minimum entry of log P."""
        if self.network.schedule.has_product_rows:
            return float(np.minimum(*self._log_flips).sum(axis=1).min())
        return float(self.log_matrix.min())

    @cached_property
    def recurrent_classes(self) -> list[RecurrentClass]:
        return find_recurrent_classes(self.network)

    @cached_property
    def stationary(self) -> tuple[Floats, float] | None:
        """The stationary distribution and its relative error, or None if it is not unique."""
        if solution := self._solve_stationary_in_range():
            return solution
        if len(self.recurrent_classes) > 1:
            return None
        states = self.recurrent_classes[0].states
        log_submatrix = self.log_matrix[np.ix_(states, states)]
        log_distribution, error = solve_log_stationary(self.network, log_submatrix)
        distribution = np.zeros(self.size)
        distribution[states] = np.exp(log_distribution)
        return distribution, error

    def rmatvec(self, vector: Floats) -> Floats:
        return vector @ self.matrix

    def matvec(self, vector: Floats) -> Floats:
        return self.matrix @ vector

    def split_dominant(self) -> None:  # type: ignore[override]
        return None

    def prepare_partitioned_product(
        self, partition: Partition, arithmetic: Arithmetic, **_: bool
    ) -> PartitionedProduct:
        add, multiply, zero = arithmetic.add, arithmetic.multiply, arithmetic.zero
        matrix = self.log_matrix if arithmetic.is_log else self.matrix
        masks = partition.labels == np.arange(partition.count)[:, None]

        def combine_rows(coefficients: Floats, rows: Floats) -> Floats:
            if arithmetic.is_log:
                return add.reduce(multiply(coefficients[:, None], rows), initial=zero)
            return coefficients @ rows

        def compute_product(vector: Floats) -> PartitionedResult:
            blocks = np.array(
                [combine_rows(np.where(mask, vector, zero), matrix) for mask in masks]
            )
            coarse_rows = [arithmetic.sum_by_aggregate(partition, block) for block in blocks]
            return PartitionedResult(np.array(coarse_rows), partial(combine_rows, rows=blocks))

        return compute_product

    def advance_log_distribution(self, log_distribution: Floats) -> Floats:
        """Return the logarithm of x·P, given that of x."""
        if self.min_log_probability > LOG_TINY + 60:
            shift = log_distribution.max()
            return np.log(np.exp(log_distribution - shift) @ self.matrix) + shift
        support = log_distribution > -np.inf
        return np.logaddexp.reduce(log_distribution[support, None] + self.log_matrix[support])

    def solve_restarted(
        self, log_start: Floats, absorbing_mask: Booleans, reachable_mask: Booleans
    ) -> tuple[Floats, float]:
        """Return the log stationary distribution of a restarted chain, and its relative error.

        From the states of `absorbing_mask` it jumps to the distribution e^`log_start`. It can visit
        the states of `reachable_mask`.
        """
        # Two transitions of this probability connect any two states, so underflow is negligible.
        max_log_start = log_start.max(where=~absorbing_mask, initial=-np.inf)
        min_log_probability = self.min_log_probability + max_log_start
        if min_log_probability > LOG_TINY:
            rates = self.matrix.copy()
            rates[absorbing_mask] = np.exp(log_start)
            distribution, error = self.solve_in_range(rates, min_log_probability)
            return np.log(distribution), error
        log_matrix = np.where(absorbing_mask[:, None], log_start, self.log_matrix)
        log_distribution = np.full(self.size, -np.inf)
        log_distribution[reachable_mask], error = solve_log_stationary(
            self.network, log_matrix[np.ix_(reachable_mask, reachable_mask)]
        )
        return log_distribution, error

    def solve_in_range(self, rates: Floats, min_log_probability: float) -> tuple[Floats, float]:
        """Return the stationary distribution of `rates`, which it overwrites, and its error.

        The rates are transition probabilities of the network, above e^`min_log_probability`.
        """
        weights = solve_gth(rates)
        error = _estimate_error(self.network, -min_log_probability, weights.size)
        return weights / weights.sum(), error

    @cached_property
    def _log_flips(self) -> tuple[Floats, Floats]:
        return _compute_all_log_flips(self.network, uses_spin_flip=False)

    def _solve_stationary_in_range(self) -> tuple[Floats, float] | None:
        """Solve without logarithms, or return None unless P has product rows above `LOG_TINY`."""
        if not self.network.schedule.has_product_rows:
            return None
        uses_spin_flip = is_spin_flip_symmetric(self.network)
        log_flips = _compute_all_log_flips(self.network, uses_spin_flip)
        matrix, min_log_probability = _build_product_matrix(*log_flips)
        if min_log_probability < LOG_TINY:
            return None
        weights = solve_gth(matrix)
        if uses_spin_flip:
            weights = np.concatenate((weights, weights[::-1]))
        error = _estimate_error(self.network, -min_log_probability, self.size)
        return weights / weights.sum(), error


def solve_log_stationary(network: Network, log_matrix: Floats) -> tuple[Floats, float]:
    """Return the log stationary distribution of `log_matrix`, and its relative error.

    The entries are log transition probabilities of `network`, and form one recurrent class.
    """
    log_distribution = compute_log_stationary(log_matrix)
    log_range = -min(logs[logs > -np.inf].min() for logs in (log_matrix, log_distribution))
    return log_distribution, _estimate_error(network, log_range, len(log_matrix))


def _estimate_error(network: Network, log_range: float, state_count: int) -> float:
    elimination_error = 4 * EPSILON * (log_range + math.sqrt(state_count) + 10)
    return float(estimate_rounding_error(network, log_range + 1) + elimination_error)


def _compute_all_log_flips(network: Network, uses_spin_flip: bool) -> tuple[Floats, Floats]:
    return network.conditionals.compute_log_flips(_list_spins(network.size, uses_spin_flip))


@cache
def _list_spins(unit_count: int, uses_spin_flip: bool) -> Floats:
    state_count = 2**unit_count // 2 if uses_spin_flip else 2**unit_count
    return decode_spins(np.arange(state_count), unit_count)


def _build_product_matrix(log_flip: Floats, log_stay: Floats) -> tuple[Floats, float]:
    """Return P and its minimum log entry. Given half the rows, the columns y and −y are added."""
    matrix = np.empty((len(log_flip), len(log_flip)))
    return matrix, _fill_product_matrix(log_flip, log_stay, matrix)


@numba.njit(cache=True)
def _fill_product_matrix(log_flip: Floats, log_stay: Floats, matrix: Floats) -> float:
    source_count, unit_count = log_flip.shape
    row = np.empty(1 << unit_count)
    min_log_probability = 0.0
    for source in range(source_count):
        row[0] = 1.0
        row_minimum = 0.0
        for unit in range(unit_count):
            log_down, log_up = log_stay[source, unit], log_flip[source, unit]
            if source >> unit & 1:
                log_down, log_up = log_up, log_down
            row_minimum += min(log_down, log_up)
            down, up = math.exp(log_down), math.exp(log_up)
            lower, upper = row[: 1 << unit], row[1 << unit : 2 << unit]
            for index in range(lower.size):
                upper[index] = lower[index] * up
            for index in range(lower.size):
                lower[index] *= down
        min_log_probability = min(min_log_probability, row_minimum)
        for target in range(source_count):
            reverse = row[-1 - target] if source_count < row.size else 0.0
            matrix[source, target] = row[target] + reverse
    return min_log_probability
