"""DOP853 kernels: entire trajectories of a small network, and single stages of a large one.

`slopes` holds dx/dt by stage, row and unit, and `rates` is 1/τ. The other arguments are as in
`analog.kernels`.
"""

from typing import Any

import numpy as np
from scipy.integrate import DOP853

from ...arrays import EPSILON, Booleans, Floats
from ...linalg.csr_kernels import CsrArrays, compile_kernel, multiply_rows
from ..activation import LAPLACE
from ..kernels import (
    TILE_SIZE,
    UnitParameters,
    activate_batch,
    activate_vector,
    compute_squared_distance,
    copy_vector,
)

NO_ACTIVATION = -1  # the activation code if the caller has already applied σ
MAX_SUBSTEPS = 100_000
STAGE_COUNT = DOP853.n_stages
_ATOL = 1e-8  # on the local error of each unit
# Relative to the displacement. With `_ATOL` alone the state would jitter about a fixed point.
_DISPLACEMENT_RTOL = 1e-2
_THIRD_ORDER_WEIGHT = 0.02  # Hairer's 0.1 occasionally accepts too long a step at a high gain
_SAFETY_FACTOR = 0.9
_MIN_STEP_RATIO = 0.2
# The weights of the slopes in the trial state after each stage, and in the two error estimates.
_TABLEAU = np.vstack([DOP853.A[1:], DOP853.B])
_ERROR_WEIGHTS = np.array([DOP853.E5, DOP853.E3])


@compile_kernel
def control_step_size(
    code: int, size: Any, fifth_order_error: Any, third_order_error: Any, max_slope: Any
) -> tuple[Any, Any]:
    """Return whether a step of this `size` is accepted, and the size of the next step."""
    # Extrapolation to order 8 requires a smooth σ, and the slope of Laplace's has a kink.
    weight = 0.0 if code in (LAPLACE, NO_ACTIVATION) else _THIRD_ORDER_WEIGHT
    denominator = np.hypot(fifth_order_error, weight * third_order_error) + 1e-300
    error = fifth_order_error * (fifth_order_error / denominator)
    tolerance = np.minimum(_ATOL, _DISPLACEMENT_RTOL * size * max_slope) + EPSILON
    factor = _SAFETY_FACTOR * (tolerance / np.maximum(error, 1e-6 * tolerance)) ** (1 / 8)
    return error <= tolerance, size * np.maximum(factor, _MIN_STEP_RATIO)


@compile_kernel
def _compute_slope(rates: Floats, response: Floats, state: Floats, out: Floats) -> None:
    for unit in range(out.size):
        out[unit] = rates[unit] * (response[unit] - state[unit])


@compile_kernel
def _evaluate_rhs(
    parameters: UnitParameters,
    csr: CsrArrays,
    dense: Floats,
    rates: Floats,
    state: Floats,
    out: Floats,
) -> None:
    """Write dx/dt to `out`. `state` and `out` have one row."""
    if dense.size:
        np.dot(dense, state[0], out[0])
    else:
        multiply_rows(csr, np.int64(0), state.size, state, out)
    activate_batch(parameters, np.int64(0), state.size, out)
    _compute_slope(rates, out[0], state[0], out[0])


@compile_kernel
def _compute_max_norm(values: Floats) -> float:
    norm = 0.0
    for value in values:
        norm = max(norm, abs(value))
    return norm


@compile_kernel
def _axpy(a: float, x: Floats, y: Floats) -> None:
    for unit in range(y.size):
        y[unit] += a * x[unit]


@compile_kernel
def _add_slopes(
    weights: Floats, size: float, slopes: Floats, row: int, begin: int, out: Floats
) -> None:
    """Add the weighted slopes of one `row` to `out`, which holds the units from `begin` on."""
    for stage in range(weights.size):
        if weights[stage]:
            _axpy(size * weights[stage], slopes[stage, row, begin : begin + out.size], out)


@compile_kernel
def _estimate_error(
    estimator: int, size: float, slopes: Floats, row: int, begin: int, workspace: Floats
) -> float:
    workspace[:] = 0.0
    _add_slopes(_ERROR_WEIGHTS[estimator], size, slopes, row, begin, workspace)
    return _compute_max_norm(workspace)


@compile_kernel
def integrate_trajectory(
    parameters: UnitParameters,
    csr: CsrArrays,
    dense: Floats,
    rates: Floats,
    dt: float,
    lower_bound: float,
    next_size: float,
    state: Floats,
    reference: Floats,
    record_mask: Booleans,
    distances: Floats,
    history: Floats,
) -> float:
    """Advance `state`; return the updated `next_size`, or 0 if a step exceeds `MAX_SUBSTEPS`.

    The stages are inlined, because calling `finish_stage` costs 15 to 30% on 30 units or fewer.
    """
    slopes = np.empty((STAGE_COUNT + 1, 1, state.size))
    trial = np.empty((1, state.size))
    workspace = np.empty(state.size)
    record_index = 0
    zero = np.int64(0)  # a literal would compile another specialisation of each callee
    copy_vector(state, trial[0])
    _evaluate_rhs(parameters, csr, dense, rates, trial, slopes[0])
    for step in range(record_mask.size):
        time_left = dt
        substep_count = 0
        while time_left > 0:
            substep_count += 1
            if substep_count > MAX_SUBSTEPS:
                return 0.0
            size = time_left / np.ceil(time_left / next_size)
            for stage in range(1, STAGE_COUNT + 1):
                copy_vector(state, trial[0])
                _add_slopes(_TABLEAU[stage - 1], size, slopes, zero, zero, trial[0])
                _evaluate_rhs(parameters, csr, dense, rates, trial, slopes[stage])
            fifth_order_error = _estimate_error(zero, size, slopes, zero, zero, workspace)
            third_order_error = _estimate_error(zero + 1, size, slopes, zero, zero, workspace)
            max_slope = _compute_max_norm(slopes[0, 0])
            is_accepted, next_size = control_step_size(
                parameters[0], size, fifth_order_error, third_order_error, max_slope
            )
            if is_accepted:
                copy_vector(trial[0], state)
                copy_vector(slopes[STAGE_COUNT, 0], slopes[0, 0])
                time_left -= size
        for unit in range(state.size):
            state[unit] = min(max(state[unit], lower_bound), 1.0)
        distances[step] = compute_squared_distance(state, reference)
        if record_mask[step]:
            copy_vector(state, history[record_index])
            record_index += 1
    return next_size


@compile_kernel
def finish_stage(
    parameters: UnitParameters,
    rates: Floats,
    begin: int,
    end: int,
    stage: int,
    fields: Floats,
    trial: Floats,
    current: Floats,
    slopes: Floats,
    sizes: Floats,
) -> Floats:
    """Compute the slope at `trial` and the next `trial`, in one pass over the units [begin, end).

    `fields` is W times `trial`, or empty if the slope is known. Returns two maximum norms per row:
    that of the slope and 0 at the first stage, and those of the error estimates at the last.
    """
    code, gain, bias, _ = parameters
    norms = np.zeros((2, len(trial)))
    workspace = np.empty(TILE_SIZE)
    for row, size in enumerate(sizes):
        for low in range(begin, end, TILE_SIZE):
            high = min(low + TILE_SIZE, end)
            state, slope = trial[row, low:high], slopes[stage, row, low:high]
            if fields.size:
                response = fields[row, low:high]
                if code != NO_ACTIVATION:
                    activate_vector(code, gain[low:high], bias[low:high], response)
                _compute_slope(rates[low:high], response, state, slope)
            if stage == 0:
                norms[0, row] = max(norms[0, row], _compute_max_norm(slope))
            if stage < STAGE_COUNT:
                copy_vector(current[row, low:high], state)
                _add_slopes(_TABLEAU[stage], size, slopes, row, low, state)
                continue
            for estimator in range(2):
                error = _estimate_error(estimator, size, slopes, row, low, workspace[: high - low])
                norms[estimator, row] = max(norms[estimator, row], error)
    return norms
