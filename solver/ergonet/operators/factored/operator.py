"""Matrix-free P for any weights: 2·4^N flops per product, and a table of N·2^N doubles.

Each rank multiplies its local source states by all targets, and divides them among its threads.
"""

from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from ...arrays import Floats, Integers
from ...linalg.arithmetic import REDUCED_PRECISION, Arithmetic, LogArithmetic
from ...linalg.partition import Partition
from ...model.network import Network
from ...model.states import decode_spins
from ...model.transitions import compute_log_flips, find_dominant_transitions
from ...runtime.communicator import Communicator
from ..base import CostModel, PartitionedProduct
from ..blocked_product import (
    NO_EXCLUDED_TARGETS,
    BlockedOperator,
    BlockedProduct,
    LinearKernel,
    LogKernel,
)
from ..lumping import Orbits
from ..unit_operator import UnitOperator
from .kernels import (
    find_cancellation_indices,
    multiply_left,
    multiply_left_in_logs,
    multiply_left_spin_flip,
    multiply_right,
)

_SOURCES_PER_FREE_AGGREGATE = 200  # An aggregate costs as much as about 50 sources.


class FactoredOperator(UnitOperator, BlockedOperator):
    """`table` holds the conditional probabilities of the local states; see `factors`."""

    checkpoint_name = "FactoredOperator"

    def __init__(self, network: Network, comm: Communicator, orbits: Orbits) -> None:
        super().__init__(network, comm, orbits, flops_per_state=2.0 * 2**network.size)
        free_count = max(CostModel.free_aggregate_count, self.size // _SOURCES_PER_FREE_AGGREGATE)
        self.cost_model = replace(self.cost_model, free_aggregate_count=free_count)
        self.table = comm.xp.empty((self.layout.local_size, network.size))

        def fill_batch(batch: slice, states: Integers) -> float:
            signed_logs = self._compute_log_table_rows(states)
            log_minima = -np.abs(signed_logs)
            self.table[batch] = np.copysign(np.exp(log_minima), signed_logs)
            return float(log_minima.sum(axis=1).min())

        with comm.synchronize_errors():
            local_minimum = min(self.map_local_states(fill_batch), default=0.0)
        self.min_log_probability = -comm.max(-local_minimum)

    def matvec(self, vector: Floats) -> Floats:
        multiply = partial(multiply_right, self.table)
        return self._compute_matvec(multiply, self.layout.local_size, self.orbits, vector)

    def compute_conditional_means(self) -> tuple[Floats, Floats] | None:
        """Without spin-flip lumping, a constant row makes single spins products of two rows."""
        unit_count = self.network.size
        is_too_small = self.size < unit_count**3 / 2  # to amortise the preconditioner's setup
        if self.orbits.automorphism_generators or is_too_small:
            return None
        row_count = unit_count if self.orbits.uses_spin_flip else unit_count + 1
        arrays: Any = self.comm.xp.ones((2, row_count, self.layout.local_size), np.float32)
        spins, means = arrays
        for batch, states in self.iterate_local_states():
            spins[:unit_count, batch] = decode_spins(states, unit_count).T
            rows = self.table[batch]
            means[:unit_count, batch] = (2 * rows - np.copysign(1, rows)).T
        return spins, means

    def prepare_partitioned_product(
        self,
        partition: Partition,
        arithmetic: Arithmetic,
        *,
        exclude_dominant: bool = False,
        **_: bool,
    ) -> PartitionedProduct:
        kernel = self._create_kernel(arithmetic, exclude_dominant)
        return BlockedProduct(kernel, partition, self.orbits, self.layout, self.thread_pool)

    def prepare_product_near(self, distribution: Floats) -> PartitionedProduct | None:
        if self.orbits.automorphism_generators or not self.orbits.uses_spin_flip:
            return None
        indices = find_cancellation_indices(self.layout.allgather(distribution), self.network.size)
        if indices is None:
            return None
        multiply = partial(multiply_left_spin_flip, self.table, indices)
        kernel = LinearKernel(multiply, 1 << self.network.size, REDUCED_PRECISION)
        partition = Partition.create_trivial(self.layout)
        return BlockedProduct(kernel, partition, self.orbits, self.layout, self.thread_pool)

    def _create_kernel(
        self, arithmetic: Arithmetic, exclude_dominant: bool
    ) -> LinearKernel | LogKernel:
        excluded = self._dominant_targets if exclude_dominant else NO_EXCLUDED_TARGETS
        target_count = 1 << self.network.size
        if isinstance(arithmetic, LogArithmetic):
            log_floor = arithmetic.log_floor
            multiply = partial(multiply_left_in_logs, self._log_table, excluded, log_floor)
            return LogKernel(multiply, target_count, arithmetic)
        return LinearKernel(partial(multiply_left, self.table, excluded), target_count, arithmetic)

    @cached_property
    def _dominant_targets(self) -> Integers:
        """The unlumped target of each local state's dominant transition."""
        targets = self.layout.create_full(0, np.int64)
        for batch, states in self.iterate_local_states():
            targets[batch] = find_dominant_transitions(self.network, states)[0]
        return targets

    @cached_property
    def _log_table(self) -> Floats:
        log_table = np.empty_like(self.table)
        for batch, states in self.iterate_local_states():
            log_table[batch] = self._compute_log_table_rows(states)
        return log_table

    def _compute_log_table_rows(self, states: Integers) -> Floats:
        """Return −log of each unit's smaller probability, times the spin that it belongs to."""
        log_flip, log_stay = compute_log_flips(self.network, states)
        spins = decode_spins(states, self.network.size)
        nondominant_spins = np.where(log_flip < log_stay, -spins, spins)
        return np.copysign(np.minimum(log_flip, log_stay), nondominant_spins)
