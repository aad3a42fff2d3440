"""Continuous time: τ dx/dt = −x + σ(W x + bias), by the Dormand-Prince method DOP853.

SciPy's integrators take one system. Here each trajectory of a batch has its own step size, so the
trajectories share their matrix products and still do not depend on each other.

The substep loop exists in two forms. `integrate_trajectory` compiles all of it, because the Python
loop in `_update_states` is 3 to 8 times slower on 100 units or fewer. The Python loop serves
threaded, distributed and low-rank products, and uncompiled activations.
"""

from typing import Any

import numpy as np

from ...arrays import Floats, Integers
from ...errors import ConvergenceError
from ..network import AnalogNetwork
from .ode_kernels import (
    MAX_SUBSTEPS,
    NO_ACTIVATION,
    STAGE_COUNT,
    control_step_size,
    finish_stage,
    integrate_trajectory,
)
from .stepper import Stepper


class OdeStepper(Stepper):
    """A step advances the time by `dt`, in adaptive substeps."""

    can_detect_cycles = False

    def __init__(self, network: AnalogNetwork, tau: Floats, dt: float, start_count: int) -> None:
        super().__init__(network)
        if not self.is_compiled:
            self._parameters = NO_ACTIVATION, *self._parameters[1:]
        self.rates = 1 / tau
        self.dt = dt
        self.lower_bound = network.activation.lower_bound
        self._step_sizes = np.full(start_count, min(dt, 0.05 * tau.min()))
        self._slopes = np.empty((0, 0, 0))  # reused, because first touching new memory is slow

    def _run_steps(self, states: Floats, start_indices: Integers, *args: Any) -> None:
        if not self._uses_fused_kernel:
            super()._run_steps(states, start_indices, *args)
            return
        references, record_mask, distances, history = args
        system = self._parameters, *self._kernel_weights, self.rates, self.dt, self.lower_bound

        def run_trajectory(row: int) -> None:
            index = start_indices[row]
            arrays = states[row], references[row], record_mask, distances[row], history[row]
            next_size = integrate_trajectory(*system, self._step_sizes[index], *arrays)
            if next_size == 0:
                raise self._create_stiffness_error()
            self._step_sizes[index] = next_size

        self._run_tasks(run_trajectory, len(states), STAGE_COUNT * record_mask.size)

    def _update_states(self, states: Floats, start_indices: Integers) -> None:
        active_rows = np.arange(len(states))
        time_left = np.full(len(states), self.dt)
        current, trial = states, states.copy()
        if self._slopes.shape[1:] != states.shape:
            self._slopes = np.empty((STAGE_COUNT + 1, *states.shape))
        slopes = self._slopes
        for substep in range(MAX_SUBSTEPS):
            indices = start_indices[active_rows]
            # Equal substeps to the end of the interval avoid a tiny last one.
            sizes = time_left / np.ceil(time_left / self._step_sizes[indices])
            max_slopes, _ = self._run_stage(0, trial, current, slopes, sizes, substep > 0)
            for stage in range(1, STAGE_COUNT + 1):
                errors = self._run_stage(stage, trial, current, slopes, sizes)
            is_accepted, self._step_sizes[indices] = control_step_size.py_func(
                self._parameters[0], sizes, *errors, max_slopes
            )
            # A masked copy is slow.
            mask: Any = True if is_accepted.all() else is_accepted[:, None]
            np.copyto(current, trial, where=mask)
            np.copyto(slopes[0], slopes[STAGE_COUNT], where=mask)
            time_left[is_accepted] -= sizes[is_accepted]
            is_done = time_left <= 0
            if is_done.any():
                states[active_rows[is_done]] = np.clip(current[is_done], self.lower_bound, 1)
                if is_done.all():
                    return
                active_rows = active_rows[~is_done]
                time_left = time_left[~is_done]
                current = current[~is_done]
                trial = trial[: active_rows.size]
                slopes = np.ascontiguousarray(slopes[:, ~is_done])
        raise self._create_stiffness_error()

    def _run_stage(
        self,
        stage: int,
        trial: Floats,
        current: Floats,
        slopes: Floats,
        sizes: Floats,
        reuse_slope: bool = False,
    ) -> Floats:
        """Multiply `trial` by W unless `reuse_slope`, and run `finish_stage` on all units."""
        if reuse_slope:
            fields = trial[:0]
        elif self.is_compiled:
            fields = self.matrix.multiply_batch(trial)
        else:
            fields = self.network.compute_response(trial)
        arrays = np.ascontiguousarray(fields), trial, current, slopes, sizes

        def update_range(unit_range: tuple[int, int], stop_flag: Any) -> Floats:
            return finish_stage(self._parameters, self.rates, *unit_range, stage, *arrays)

        return np.max(self.matrix.thread_pool.map(update_range, self.network.thread_ranges), axis=0)

    def _create_stiffness_error(self) -> ConvergenceError:
        return ConvergenceError(
            f"the flow is too stiff: dt={self.dt:g} requires more than {MAX_SUBSTEPS} substeps; "
            "reduce dt, gain or the range of tau"
        )
