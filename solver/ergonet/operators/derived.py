"""Chains that are derived from another: by random restarts, or by a product with a cyclic shift."""

from typing import Any

import numpy as np

from ..arrays import Floats, Integers, compute_log, move_like, move_to_host
from ..linalg.arithmetic import Arithmetic
from ..linalg.partition import Partition
from ..linalg.vector import VectorLayout
from .base import AggregableOperator, DominantTransitions, PartitionedProduct, PartitionedResult


class DerivedOperator(AggregableOperator):
    """A chain that is built from the chain `inner`, with its costs and rounding errors."""

    def __init__(
        self, inner: AggregableOperator, layout: VectorLayout, min_log_probability: float
    ) -> None:
        self.inner = inner
        self.network = inner.network
        self.cost_model = inner.cost_model
        self.layout = layout
        self.min_log_probability = min_log_probability

    def estimate_rounding_error(self, log_range: float) -> float:
        return self.inner.estimate_rounding_error(log_range)


class RestartedOperator(DerivedOperator):
    """From y, the next state is drawn from μ with the probability r(y), and otherwise by P.

    Its stationary distribution is the mean occupation time of each state between two restarts,
    over the mean time between them. That reduces passage times, committors and the resolvent to
    stationary distributions. `log_rates` and `log_start` are the distributed logarithms of r and μ.
    """

    def __init__(
        self,
        inner: AggregableOperator,
        log_rates: Floats,
        log_start: Floats,
        min_log_probability: float,
    ) -> None:
        super().__init__(inner, inner.layout, min_log_probability)
        self.log_rates = log_rates
        self.log_start = log_start
        self._log_survivals = compute_log(-np.expm1(log_rates))

    def prepare_partitioned_product(
        self, partition: Partition, arithmetic: Arithmetic, **options: bool
    ) -> PartitionedProduct:
        inner_product = self.inner.prepare_partitioned_product(partition, arithmetic, **options)
        add, multiply = arithmetic.add, arithmetic.multiply
        survivals, rates, start = map(
            arithmetic.encode_logs, (self._log_survivals, self.log_rates, self.log_start)
        )

        def sum_by_aggregate(vector: Floats) -> Floats:
            local_sums = arithmetic.sum_by_aggregate(partition, vector)
            return arithmetic.sum_over_ranks(self.comm, local_sums)

        start_masses = sum_by_aggregate(start)

        def compute_product(vector: Floats) -> PartitionedResult:
            surviving = inner_product(multiply(vector, survivals))
            restart_masses = sum_by_aggregate(multiply(vector, rates))

            def combine_blocks(weights: Floats) -> Floats:
                restart_mass = add.reduce(multiply(weights, restart_masses))
                return add(surviving.combine_blocks(weights), multiply(start, restart_mass))

            restart_matrix = multiply.outer(restart_masses, start_masses)
            return PartitionedResult(add(surviving.coarse_matrix, restart_matrix), combine_blocks)

        return compute_product

    def split_dominant(self) -> DominantTransitions | None:
        dominant = self.inner.split_dominant()
        if dominant is None:
            return None
        return DominantTransitions(
            dominant.targets,
            dominant.log_probability + self._log_survivals,
            np.logaddexp(dominant.log_remainder + self._log_survivals, self.log_rates),
        )

    def compute_fingerprint(self) -> list[Any] | None:
        inner_fingerprint = self.inner.compute_fingerprint()
        if inner_fingerprint is None:
            return None
        # These may come from earlier solves, which round differently on other ranks. Chains that
        # agree this far have the same metastable sets, and a checkpoint is only an initial guess.
        rounded = [
            self.layout.gather_to_host(np.rint(64 * log_vector) + 0.0)  # Adding 0 removes −0.
            for log_vector in (self.log_rates, self._log_survivals, self.log_start)
        ]
        return ["Restarted", self.size, *inner_fingerprint, *rounded]

    def compute_conditional_means(self) -> tuple[Floats, Floats] | None:
        """The functions are not conditionally independent if μ has several states."""
        inner_means = self.inner.compute_conditional_means()
        if inner_means is None:
            return None
        spins, means = inner_means
        start_means = self.comm.sum(spins @ np.exp(self.log_start)).astype(means.dtype)
        np.copyto(means, move_like(start_means[:, None], means), where=self.log_rates == 0)
        return spins, means

    def find_successors(self) -> Integers:
        local_modes = np.flatnonzero(self.log_start == self.comm.max_entry(self.log_start))
        start_mode = int(self.comm.max_entry(self.layout.local_range.start + local_modes))
        return np.where(self.log_rates == 0, start_mode, self.inner.find_successors())

    def estimate_exit_transitions(self, states: Integers) -> tuple[Integers, Floats]:
        return self.inner.estimate_exit_transitions(states)


class CyclicProductOperator(DerivedOperator):
    """P ⊗ C, where the cyclic shift C counts the steps modulo `period`.

    Its eigenvalues are those of P times each root of unity of that period, so a slow mode of P near
    any of those roots becomes one near 1. The state y at the phase t has the index y·period + t.
    """

    def __init__(self, inner: AggregableOperator, period: int) -> None:
        layout = VectorLayout(inner.comm, inner.size * period, block_size=period)
        super().__init__(inner, layout, inner.min_log_probability)
        self.period = period

    def prepare_partitioned_product(
        self, partition: Partition, arithmetic: Arithmetic, **options: bool
    ) -> PartitionedProduct:
        # Mass that stays in an aggregate of P still changes its phase.
        options |= {"include_diagonal": True}
        labels = partition.labels.reshape(-1, self.period)
        phases = []
        # At each phase, P's aggregates are the pairs of a state's current and next aggregate.
        for pair_labels in (labels * partition.count + np.roll(labels, -1, axis=1)).T:
            local_pairs = move_to_host(np.unique(pair_labels))
            pairs = np.unique(np.concatenate(self.comm.allgather_object(local_pairs)))
            if partition.count > 1 and pairs.size == 1:  # One aggregate has no coarse matrix.
                pairs = pairs.repeat(2)
            inner_labels = np.searchsorted(move_like(pairs, pair_labels), pair_labels.copy())
            product = self.inner.prepare_partitioned_product(
                Partition(inner_labels, pairs.size), arithmetic, **options
            )
            phases.append((product, *divmod(pairs, partition.count)))

        def compute_product(vector: Floats) -> PartitionedResult:
            coarse_matrix = np.full((partition.count, partition.count), arithmetic.zero)
            results = []
            phase_vectors = vector.reshape(labels.shape).T
            for (product, sources, targets), part in zip(phases, phase_vectors, strict=True):
                result = product(part.copy())
                arithmetic.add.at(coarse_matrix, (sources[:, None], targets), result.coarse_matrix)
                results.append((result, sources))

            def combine_blocks(weights: Floats) -> Floats:
                outputs = [result.combine_blocks(weights[sources]) for result, sources in results]
                return np.column_stack(outputs[-1:] + outputs[:-1]).ravel()

            return PartitionedResult(coarse_matrix, combine_blocks)

        return compute_product

    def split_dominant(self) -> DominantTransitions | None:
        dominant = self.inner.split_dominant()
        if dominant is None:
            return None
        targets = dominant.targets
        if targets is None:
            targets = self.inner.layout.create_indices()
        return DominantTransitions(
            self._advance_phases(targets),
            dominant.log_probability.repeat(self.period),
            dominant.log_remainder.repeat(self.period),
        )

    def compute_fingerprint(self) -> list[Any] | None:
        inner_fingerprint = self.inner.compute_fingerprint()
        return None if inner_fingerprint is None else ["Clocked", self.size, *inner_fingerprint]

    def find_successors(self) -> Integers:
        return self._advance_phases(self.inner.find_successors())

    def estimate_exit_transitions(self, states: Integers) -> tuple[Integers, Floats]:
        targets, log_probabilities = self.inner.estimate_exit_transitions(states // self.period)
        return targets * self.period + (states + 1) % self.period, log_probabilities

    def _advance_phases(self, inner_targets: Integers) -> Integers:
        next_phases = move_like(np.roll(np.arange(self.period), -1), inner_targets)
        return (inner_targets[:, None] * self.period + next_phases).ravel()
