"""The discrete-time maps, with synchronous or asynchronous updates."""

import math
from functools import cached_property
from typing import Any

import numpy as np

from ...arrays import Floats, Integers
from ..network import AnalogNetwork
from .stepper import EMPTY_MATRIX, Stepper


class SynchronousStepper(Stepper):
    """A step updates all units from the same state."""

    def _update_states(self, states: Floats, start_indices: Integers) -> None:
        response = self.network.compute_response(states)
        states *= 1 - self.network.alpha
        states += self.network.alpha * response

    def _run_step(self, states: Floats, start_indices: Integers, references: Floats) -> Floats:
        if not self.is_compiled:
            return super()._run_step(states, start_indices, references)
        from ..kernels import finish_synchronous_step

        fields = np.ascontiguousarray(self.matrix.multiply_batch(states))

        def update_range(unit_range: tuple[int, int], stop_flag: Any) -> Floats:
            distances = np.empty(len(states))
            finish_synchronous_step(
                self._parameters, *unit_range, fields, states, references, distances
            )
            return distances

        return np.sum(self.matrix.thread_pool.map(update_range, self.network.thread_ranges), axis=0)

    def _run_steps(self, states: Floats, start_indices: Integers, *args: Any) -> None:
        if not self._uses_fused_kernel:
            super()._run_steps(states, start_indices, *args)
            return
        from ..kernels import run_synchronous_steps

        references, record_mask, distances, history = args
        matrix = self.matrix
        row_count = len(states)
        block_size = max(
            min(math.ceil(row_count / matrix.thread_count), 1 if matrix.is_sparse else 64),
            min(row_count // (4 * matrix.thread_count), 4096 // matrix.size),
        )

        def run_block(index: int) -> None:
            rows = slice(index * block_size, (index + 1) * block_size)
            arrays = states[rows], references[rows], record_mask, distances[rows], history[rows]
            run_synchronous_steps(self._parameters, *self._kernel_weights, *arrays)

        self._run_tasks(run_block, math.ceil(row_count / block_size), block_size * record_mask.size)


class AsynchronousStepper(Stepper):
    """A step is a sweep of N single-unit updates: in index order, or random if `seed` is given."""

    def __init__(self, network: AnalogNetwork, uses_numba: bool = True, seed: int | None = None):
        super().__init__(network, uses_numba)
        self.seed = seed
        self.can_detect_cycles = seed is None
        self._generators: dict[int, np.random.Generator] = {}
        self._cyclic_order = np.arange(network.unit_count)[None]

    def _generate_update_orders(self, start_index: int, sweep_count: int) -> Integers:
        """Return unit indices by sweep, independently of other trajectories and of the chunking."""
        if self.seed is None:
            return self._cyclic_order
        if start_index not in self._generators:
            self._generators[start_index] = np.random.default_rng([self.seed, start_index, 1])
        unit_count = self.network.unit_count
        samples = self._generators[start_index].random((sweep_count, unit_count))
        return (samples * unit_count).astype(np.int64)

    def _update_states(self, states: Floats, start_indices: Integers) -> None:
        if self.seed is None:
            self._run_sweep(states, self._cyclic_order[0])
            return
        for state, start_index in zip(states, start_indices.tolist(), strict=True):
            self._run_sweep(state[None], self._generate_update_orders(start_index, 1)[0])

    def _run_sweep(self, states: Floats, update_order: Integers) -> None:
        network, weights = self.network, self.matrix.local_rows
        for unit in update_order.tolist():
            if self.matrix.is_sparse:
                row = slice(weights.indptr[unit], weights.indptr[unit + 1])
                field = states[:, weights.indices[row]] @ weights.data[row]
            elif self.matrix.is_low_rank:
                field = weights.weight * (states @ weights.patterns.T @ weights.patterns[:, unit])
                field += weights.shift * states[:, unit]
            else:
                field = states @ weights[unit]
            scaled_field = network.gain[unit] * (field + network.bias[unit])
            response = network.activation.function(scaled_field)
            alpha = network.alpha[unit]
            states[:, unit] = (1 - alpha) * states[:, unit] + alpha * response

    @cached_property
    def _low_rank_weights(self) -> tuple[Floats, float, float]:
        if not self.matrix.is_low_rank:
            return EMPTY_MATRIX, 0.0, 0.0
        weights = self.matrix.local_rows
        return np.ascontiguousarray(weights.patterns.T), weights.weight, weights.shift

    def _run_steps(self, states: Floats, start_indices: Integers, *args: Any) -> None:
        if not self.is_compiled:
            super()._run_steps(states, start_indices, *args)
            return
        from ..kernels import run_asynchronous_sweeps

        references, record_mask, distances, history = args
        weights = *self._kernel_weights, self._low_rank_weights

        def run_trajectory(row: int) -> None:
            orders = self._generate_update_orders(int(start_indices[row]), record_mask.size)
            arrays = states[row], references[row], record_mask, distances[row], history[row]
            run_asynchronous_sweeps(self._parameters, *weights, orders, *arrays)

        self._run_tasks(run_trajectory, len(states), record_mask.size)
