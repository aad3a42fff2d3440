"""Compiled time steps for the built-in activations.

A kernel that takes steps updates `states` in place, and takes one step per entry of `record_mask`.
After each step it writes the squared distance from `references` to `distances`, and where
`record_mask` is true it appends the states to `history`. Unit ranges [begin, end) are half-open.
"""

import math
from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic

from ..arrays import Booleans, Floats, Integers
from ..linalg.csr_kernels import CsrArrays, compile_kernel, multiply_rows
from .activation import ARCTAN, LAPLACE, SIGMOID, TANH

UnitParameters = tuple[int, Floats, Floats, Floats]  # activation code, gain, bias, alpha

# Reassociation allows a sum to be vectorised.
_compile_reduction: Any = numba.njit(cache=True, nogil=True, fastmath={"contract", "reassoc"})

TILE_SIZE = 1024
_LOG_2_HIGH, _LOG_2_LOW = 6.93147180369123816490e-01, 1.90821492927058770002e-10
_TAYLOR_COEFFICIENTS = tuple(1 / math.factorial(order) for order in range(13, 1, -1))


def _define_bitcast(context: Any, bits: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(numba.float64))

    return numba.float64(numba.int64), generate_code


_bitcast_to_double: Any = intrinsic(_define_bitcast)


@compile_kernel
def _expm1(v: float) -> float:
    """Return e^v − 1 for v ≤ 0. A call to the C library would prevent vectorisation."""
    v = v if v > -40.0 else -40.0
    exponent = np.rint(v * (1 / math.log(2)))
    remainder = (v - exponent * _LOG_2_HIGH) - exponent * _LOG_2_LOW
    series = 0.0
    for coefficient in _TAYLOR_COEFFICIENTS:
        series = series * remainder + coefficient
    power = _bitcast_to_double((np.int32(exponent) + 1023) << 52)
    return power * (remainder + remainder * remainder * series) + (power - 1)


@compile_kernel
def _tanh(v: float) -> float:
    numerator = _expm1(-2 * abs(v))
    return math.copysign(numerator / (2 + numerator), v)


@compile_kernel
def _activate_scalar(code: int, v: float) -> float:
    if code == TANH:
        return _tanh(v)
    if code == SIGMOID:
        return 1 / (1 + math.exp(-4 * v))
    if code == LAPLACE:
        return math.copysign(_expm1(-abs(v)), v)
    if code == ARCTAN:
        return 2 / math.pi * math.atan(math.pi / 2 * v)
    return math.erf(math.sqrt(math.pi) / 2 * v)


@compile_kernel
def activate_vector(code: int, gain: Floats, bias: Floats, fields: Floats) -> None:
    """Overwrite `fields` = W x with σ(W x + bias)."""
    if code == TANH:
        for unit in range(fields.size):
            fields[unit] = _tanh(gain[unit] * (fields[unit] + bias[unit]))
    else:
        for unit in range(fields.size):
            fields[unit] = _activate_scalar(code, gain[unit] * (fields[unit] + bias[unit]))


@compile_kernel
def activate_batch(parameters: UnitParameters, begin: int, end: int, fields: Floats) -> None:
    """Apply `activate_vector` to the units [begin, end) of each row of `fields`."""
    code, gain, bias, _ = parameters
    for row in range(len(fields)):
        activate_vector(code, gain[begin:end], bias[begin:end], fields[row, begin:end])


@compile_kernel
def _relax_state(alpha: Floats, response: Floats, state: Floats) -> None:
    for unit in range(state.size):
        state[unit] = (1 - alpha[unit]) * state[unit] + alpha[unit] * response[unit]


@_compile_reduction
def compute_squared_distance(state: Floats, reference: Floats) -> float:
    total = 0.0
    for unit in range(state.size):
        total += (state[unit] - reference[unit]) ** 2
    return total


@_compile_reduction
def _dot(left: Floats, right: Floats) -> float:
    total = 0.0
    for index in range(left.size):
        total += left[index] * right[index]
    return total


@compile_kernel
def copy_vector(source: Floats, target: Floats) -> None:
    for index in range(source.size):
        target[index] = source[index]


@compile_kernel
def finish_synchronous_step(
    parameters: UnitParameters,
    begin: int,
    end: int,
    fields: Floats,
    states: Floats,
    references: Floats,
    distances: Floats,
) -> None:
    """Update the units [begin, end) from `fields` = W x, and write their part of `distances`."""
    code, gain, bias, alpha = parameters
    for row in range(len(states)):
        distances[row] = 0.0
        for low in range(begin, end, TILE_SIZE):
            high = min(low + TILE_SIZE, end)
            response, state = fields[row, low:high], states[row, low:high]
            activate_vector(code, gain[low:high], bias[low:high], response)
            _relax_state(alpha[low:high], response, state)
            distances[row] += compute_squared_distance(state, references[row, low:high])


@compile_kernel
def run_synchronous_steps(
    parameters: UnitParameters,
    csr: CsrArrays,
    dense: Floats,
    states: Floats,
    references: Floats,
    record_mask: Booleans,
    distances: Floats,
    history: Floats,
) -> None:
    """Advance a small batch of states. W is `dense`, or `csr` if `dense` is empty."""
    row_count, unit_count = states.shape
    fields = np.empty((row_count, unit_count))
    step_distances = np.empty(row_count)
    record_index = 0
    for step in range(record_mask.size):
        if not dense.size:
            multiply_rows(csr, np.int64(0), unit_count, states, fields)
        elif row_count == 1:
            np.dot(dense, states[0], fields[0])
        else:
            np.dot(states, dense.T, fields)
        finish_synchronous_step(
            parameters, np.int64(0), unit_count, fields, states, references, step_distances
        )
        for row in range(row_count):
            distances[row, step] = step_distances[row]
            if record_mask[step]:
                copy_vector(states[row], history[row, record_index])
        if record_mask[step]:
            record_index += 1


@compile_kernel
def run_asynchronous_sweeps(
    parameters: UnitParameters,
    csr: CsrArrays,
    dense: Floats,
    low_rank: tuple[Floats, float, float],
    update_orders: Integers,
    state: Floats,
    reference: Floats,
    record_mask: Booleans,
    distances: Floats,
    history: Floats,
) -> None:
    """Advance one state unit by unit, cycling through the rows of `update_orders`.

    W is whichever of `dense`, `low_rank` and `csr` is not empty. `low_rank` is (F, scale, shift)
    for W = scale · F Fᵀ + shift · Id.
    """
    code, gain, bias, alpha = parameters
    indptr, indices, values = csr
    factor, scale, shift = low_rank
    overlaps = np.empty(factor.shape[1])
    record_index = 0
    for step in range(record_mask.size):
        if factor.size:  # recomputed in each sweep, so that rounding errors do not accumulate
            np.dot(state, factor, overlaps)
        for unit in update_orders[step % len(update_orders)]:
            if dense.size:
                field = _dot(dense[unit], state)
            elif factor.size:
                field = scale * _dot(factor[unit], overlaps) + shift * state[unit]
            else:
                field = 0.0
                for entry in range(indptr[unit], indptr[unit + 1]):
                    field += values[entry] * state[indices[entry]]
            response = _activate_scalar(code, gain[unit] * (field + bias[unit]))
            new_value = (1 - alpha[unit]) * state[unit] + alpha[unit] * response
            for pattern in range(overlaps.size):
                overlaps[pattern] += factor[unit, pattern] * (new_value - state[unit])
            state[unit] = new_value
        distances[step] = compute_squared_distance(state, reference)
        if record_mask[step]:
            copy_vector(state, history[record_index])
            record_index += 1
