"""Run trajectories until each converges to a fixed point or a cycle, or reaches the step limit.

The run is divided into windows of increasing length. A trajectory has converged with period p if,
in one window,

- it first returns to within `tol` of the window's first state after p steps, and stays there;
- it moves at most half as far in the second half as in the first, which excludes a slow drift;
- for p > 1, the orbit is far wider than that movement, which excludes a decaying oscillation;
- σ(W x + bias) − x, averaged over the period, is within `tol` of 0, which excludes slow units.

The tail of a fast transient can mask a drift. So unless the movement is within rounding error, the
first three conditions must hold in two consecutive windows.
"""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ...arrays import EPSILON, Booleans, Floats, Integers
from .stepper import Stepper

RecordCallback = Callable[[Integers, Integers, Floats], None]  # rows, steps, states by row and step

_MIN_WINDOW_STEPS = 16
_MIN_WIDTH_RATIO = 1e4  # of the orbit's width to its drift
# A marginal oscillation decays as the cube of its amplitude, which rounding hides below this.
_MIN_AMPLITUDE = 1e-5
_MAX_CHUNK_RECORD_ENTRIES = 2**18


@dataclass(frozen=True, eq=False)
class ConvergenceResult:
    """By trajectory: the final state, the step count, and the orbit from there if it converged."""

    final_states: Floats
    step_counts: Integers
    orbits: list[Floats | None]


def run_until_converged(
    stepper: Stepper,
    states: Floats,
    max_steps: int,
    tol: float,
    first_start_index: int = 0,
    record_steps: Integers | None = None,
    record_states: RecordCallback | None = None,
    report_progress: Callable[[int], None] | None = None,
) -> ConvergenceResult:
    """Advance a batch of trajectories until they converge.

    Parameters
    ----------
    stepper, states
        The integrator and the initial states, which are overwritten.
    max_steps, tol
        The step limit, and the distance within which a state counts as recurring.
    first_start_index
        The global index of the trajectory in the first row.
    record_steps, record_states
        Ascending step numbers, and a callback that receives the active states after those steps.
    report_progress
        Called with the number of steps taken.
    """
    result = ConvergenceResult(states, np.full(len(states), max_steps), [None] * len(states))
    if record_steps is None:
        record_steps = np.empty(0, dtype=int)
    active_rows = np.arange(len(states))
    candidate_periods = np.zeros(len(states), dtype=int)
    step = 0
    while step < max_steps and active_rows.size:
        window_length = max(_MIN_WINDOW_STEPS, step // 4)
        window_end = max_steps if max_steps - step < 1.5 * window_length else step + window_length
        references = states.copy()
        chunks = []
        while step < window_end:
            chunk_end, due_steps = _plan_chunk(stepper, states, step, window_end, record_steps)
            record_mask = np.zeros(chunk_end - step, dtype=bool)
            record_mask[due_steps - step - 1] = True
            distances, history = stepper.advance_states(
                states, active_rows + first_start_index, references, record_mask
            )
            chunks.append(distances)
            if record_states and due_steps.size:
                record_states(active_rows, due_steps, history)
            if report_progress:
                report_progress(chunk_end)
            step = chunk_end
        distances = chunks[0] if len(chunks) == 1 else np.hstack(chunks)
        if distances.min() > tol:
            candidate_periods[:] = 0
            continue
        previous_periods = candidate_periods
        candidate_periods, is_exact = _detect_periods(distances, references, tol)
        periods = np.where(is_exact | (candidate_periods == previous_periods), candidate_periods, 0)
        if not periods.any():
            continue
        is_converged = np.zeros(active_rows.size, dtype=bool)
        for row, orbit in _verify_orbits(stepper, states, periods, tol):
            result.orbits[active_rows[row]] = orbit
            is_converged[row] = True
        result.step_counts[active_rows[is_converged]] = step
        result.final_states[active_rows[is_converged]] = states[is_converged]
        active_rows = active_rows[~is_converged]
        states = states[~is_converged]
        candidate_periods = candidate_periods[~is_converged]
    if states is not result.final_states:
        result.final_states[active_rows] = states
    return result


def get_periods(orbits: list[Floats | None]) -> Integers:
    """Return the period of each of `orbits`, or 0 where a trajectory did not converge."""
    return np.array([0 if orbit is None else len(orbit) for orbit in orbits])


def _plan_chunk(
    stepper: Stepper, states: Floats, step: int, window_end: int, record_steps: Integers
) -> tuple[int, Integers]:
    """Return the last step of the chunk that follows `step`, and the steps to record in it."""
    end = min(window_end, step + stepper.get_chunk_length(len(states)))
    due_steps = record_steps[bisect_right(record_steps, step) : bisect_right(record_steps, end)]
    max_records = max(1, _MAX_CHUNK_RECORD_ENTRIES // states.size)
    if due_steps.size > max_records:
        return int(due_steps[max_records - 1]), due_steps[:max_records]
    return end, due_steps


def _detect_periods(distances: Floats, references: Floats, tol: float) -> tuple[Integers, Booleans]:
    """Return each row's candidate period, or 0, and whether it holds to rounding error."""
    window_length = distances.shape[1]
    is_return = distances <= tol
    rows = np.flatnonzero(is_return.any(axis=1))
    period = is_return.argmax(axis=1)[rows] + 1
    # With an even stride, an alternating approach looks like a monotone one.
    stride = np.where((period % 2 == 1) & (4 * period <= window_length), 2 * period, period)
    half_length = stride * (window_length // (2 * stride))
    half_drift = distances[rows, half_length - 1]
    drift = distances[rows, 2 * half_length - 1]
    rounding = 4 * EPSILON * np.linalg.norm(references[rows], axis=1)
    width = np.minimum.accumulate(distances[rows], axis=1)[np.arange(rows.size), period - 2]
    is_wide = (period == 1) | (width > _MIN_WIDTH_RATIO * np.maximum(drift, rounding))
    is_decaying = (half_length > 0) & (drift <= tol) & (drift <= 1.5 * half_drift + rounding)
    periods = np.zeros(len(distances), dtype=int)
    periods[rows] = np.where(is_decaying & is_wide, period, 0)
    is_exact = np.zeros(len(distances), dtype=bool)
    is_exact[rows] = drift <= rounding
    return periods, is_exact


def _verify_orbits(
    stepper: Stepper, states: Floats, periods: Integers, tol: float
) -> list[tuple[int, Floats]]:
    """Return the row and orbit of each candidate whose mean residual is within `tol`."""
    network = stepper.network
    verified: list[tuple[int, Floats]] = []
    for period in np.unique(periods[periods > 0]).tolist():
        rows = np.flatnonzero(periods == period)
        candidates = states[rows]
        if period == 1:
            orbits = candidates[:, None]
            residuals = network.compute_response(candidates) - candidates
        elif stepper.can_detect_cycles:
            orbits = np.roll(stepper.compute_trajectories(candidates, period), 1, axis=1)
            # The update of a unit with a tiny α can be lost to rounding.
            drift = np.abs(orbits[:, 0] - candidates) + EPSILON / 2 * np.abs(candidates)
            residuals = drift / (period * network.alpha)
            orbits[:, 0] = candidates
            amplitudes = (np.abs(orbits[:, 1:] - orbits[:, :1]) / network.alpha).max(axis=2)
            residuals[amplitudes.min(axis=1) < _MIN_AMPLITUDE] = np.inf
        else:
            continue
        is_verified = np.abs(residuals).max(axis=1) <= tol
        verified += zip(rows[is_verified].tolist(), orbits[is_verified], strict=True)
    return verified
