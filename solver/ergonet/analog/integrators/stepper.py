"""The base class of the integrators, which advance a batch of states in place."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from ...arrays import Booleans, Floats, Integers
from ...runtime.buffers import allocate_aligned
from ...runtime.threads import ThreadPool, limit_blas_to_one_thread
from ..network import AnalogNetwork

# Up to this many weights, threads divide the trajectories. Above it, they divide the units.
_MAX_CACHED_WEIGHTS = 400_000
_MIN_THREADED_MULTIPLICATIONS = 5e6
_MAX_CHUNK_MULTIPLICATIONS = 5e8
_EMPTY_CSR = np.zeros(1, np.uint32), np.zeros(0, np.uint32), np.zeros(0)
EMPTY_MATRIX = np.zeros((0, 0))


class Stepper:
    """A subclass implements `_update_states`, and may fuse many steps in `_run_steps`.

    `start_indices` identifies the trajectory in each row of `states`, for steppers that keep
    per-trajectory data. Without `uses_numba`, only NumPy is used.
    """

    can_detect_cycles = True  # whether a state that recurs after p steps implies the period p

    def __init__(self, network: AnalogNetwork, uses_numba: bool = True) -> None:
        self.network = network
        self.matrix = matrix = network.matrix
        code = network.activation.kernel_code
        self.is_compiled = uses_numba and code is not None
        self._parameters: Any = code, network.gain, network.bias, network.alpha
        self._multiplications_per_step = matrix.entry_count + 100 * matrix.size
        fits_in_cache = matrix.entry_count <= _MAX_CACHED_WEIGHTS and not matrix.is_low_rank
        self._uses_fused_kernel = self.is_compiled and fits_in_cache and matrix.comm.size == 1

    def advance_states(
        self, states: Floats, start_indices: Integers, references: Floats, record_mask: Booleans
    ) -> tuple[Floats, Floats]:
        """Advance `states` by one step per entry of `record_mask`.

        Returns
        -------
        distances
            The Euclidean distance from `references`, by row and step.
        history
            The states after the steps where `record_mask` is true, by row, record and unit.
        """
        distances = np.empty((len(states), record_mask.size))
        history = np.empty((len(states), np.count_nonzero(record_mask), self.network.unit_count))
        self._run_steps(states, start_indices, references, record_mask, distances, history)
        return np.sqrt(distances), history

    def take_steps(self, states: Floats, start_indices: Integers, step_count: int) -> None:
        """Advance `states` by `step_count` steps, without recording."""
        chunk_length = self.get_chunk_length(len(states))
        for step in range(0, step_count, chunk_length):
            record_mask = np.zeros(min(chunk_length, step_count - step), dtype=bool)
            self.advance_states(states, start_indices, states, record_mask)

    def get_chunk_length(self, row_count: int) -> int:
        """Return the step limit of one call on `row_count` states: kernels are uninterruptible."""
        multiplications = row_count * self._multiplications_per_step
        return max(1, int(_MAX_CHUNK_MULTIPLICATIONS / multiplications))

    def compute_trajectories(self, states: Floats, step_count: int) -> Floats:
        """Return the next `step_count` states by row, step and unit. `states` is not modified."""
        states = np.ascontiguousarray(states)
        record_mask = np.ones(step_count, dtype=bool)
        return self.advance_states(states.copy(), np.arange(len(states)), states, record_mask)[1]

    def _run_steps(
        self,
        states: Floats,
        start_indices: Integers,
        references: Floats,
        record_mask: Booleans,
        distances: Floats,
        history: Floats,
    ) -> None:
        """Advance `states`, and fill the squared `distances` and `history` as the kernels do."""
        record_indices = np.cumsum(record_mask) - 1
        for step in range(record_mask.size):
            distances[:, step] = self._run_step(states, start_indices, references)
            if record_mask[step]:
                history[:, record_indices[step]] = states

    def _run_step(self, states: Floats, start_indices: Integers, references: Floats) -> Floats:
        """Advance `states` by one step, and return their squared distances from `references`."""
        self._update_states(states, start_indices)
        return np.square(states - references).sum(axis=1)

    def _update_states(self, states: Floats, start_indices: Integers) -> None:
        raise NotImplementedError

    @cached_property
    def _kernel_weights(self) -> tuple[Any, Floats]:
        """The kernels' arguments `csr` and `dense`, of which at most one is not empty."""
        local_rows = self.matrix.local_rows
        if isinstance(local_rows, np.ndarray):
            return _EMPTY_CSR, _copy_aligned(local_rows) if self._uses_fused_kernel else local_rows
        csr = self.matrix.csr if self.matrix.is_sparse else _EMPTY_CSR
        return csr, EMPTY_MATRIX

    def _run_tasks(self, task: Callable[[int], None], task_count: int, matvec_count: int) -> None:
        """Call `task` on each index, in threads if `matvec_count` products per call justify it."""
        multiplications = task_count * matvec_count * self._multiplications_per_step
        if task_count == 1 or multiplications < _MIN_THREADED_MULTIPLICATIONS:
            for index in range(task_count):
                task(index)
            return
        thread_count = self.matrix.thread_count

        def run_thread(thread_index: int, stop_flag: Any) -> None:
            for index in range(thread_index, task_count, thread_count):
                if not stop_flag[0]:
                    task(index)

        with limit_blas_to_one_thread():
            ThreadPool(thread_count, is_inline=False).map(run_thread, range(thread_count))


def _copy_aligned(matrix: Floats) -> Floats:
    """Return a copy that starts on a cache line, so that fewer vector loads straddle two."""
    aligned = allocate_aligned(8 * matrix.size).view(float).reshape(matrix.shape)
    aligned[:] = matrix
    return aligned
