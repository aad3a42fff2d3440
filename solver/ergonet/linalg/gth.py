"""The stationary distribution of a small chain by Grassmann-Taksar-Heyman (GTH) elimination.

States are censored from last to first. Each exit rate is the sum of the off-diagonal rates, so
there is no subtraction, and every probability has a small relative error.
"""

import math

import numba
import numpy as np

from ..arrays import LOG_TINY, Floats, Integers
from .blas import add_product

_PANEL_SIZE = 32
# States per kernel call; Ctrl-C is handled only between calls.
_STATES_PER_CALL = 4 * _PANEL_SIZE
_EXTENDED_STATES_PER_CALL = 8
_MIN_LOG_RATE = LOG_TINY - 5  # Lower rates require extended exponents.
_LOG_2 = math.log(2)
_MIN_EXPONENT = -(2**45)
_ZERO_EXPONENT = -(2**60)  # The exponent that is stored with a zero mantissa.
_EXPONENT_BIAS, _MANTISSA_BITS = 1023, 52


def compute_log_stationary(log_rates: Floats) -> Floats:
    """Return log π from the logarithms of a chain's rates, of any magnitude.

    State 0 must be reachable from every state. The diagonal is ignored. Costs n³/3 multiplications.
    """
    if len(log_rates) == 1:
        return np.zeros(1)
    log_scaled = log_rates.copy()
    np.fill_diagonal(log_scaled, -np.inf)
    # Multiplying a state's rates by a factor divides its probability by that factor.
    log_row_scales = log_scaled.max(axis=1)
    log_scaled -= log_row_scales[:, None]
    np.fill_diagonal(log_scaled, 0.0)
    if log_scaled.min() > _MIN_LOG_RATE:
        log_weights = np.log(solve_gth(np.exp(log_scaled)))
    else:
        log_weights = _solve_extended(log_scaled)
    log_weights -= log_row_scales
    log_weights -= log_weights.max()
    return log_weights - np.log(np.exp(log_weights).sum())


def solve_gth(rates: Floats) -> Floats:
    """Return a multiple of π, from positive `rates` that do not underflow. Overwrites `rates`."""
    exit_rates = np.empty(len(rates))
    for end in range(len(rates), 1, -_STATES_PER_CALL):
        _censor_states(rates, exit_rates, end)
    return _back_substitute(rates, exit_rates)


@numba.njit(cache=True, fastmath={"reassoc", "contract"})
def _censor_states(rates: Floats, exit_rates: Floats, end: int) -> None:
    """Eliminate up to `_STATES_PER_CALL` states below `end`, in panels."""
    for panel_end in range(end, max(end - _STATES_PER_CALL, 1), -_PANEL_SIZE):
        panel_begin = max(panel_end - _PANEL_SIZE, 1)
        for pivot in range(panel_end - 1, panel_begin - 1, -1):
            pivot_row = rates[pivot, :pivot]
            exit_rates[pivot] = pivot_row.sum()
            pivot_row /= exit_rates[pivot]
            for source in range(pivot):
                # The update between states below the panel is deferred to one matrix product.
                begin = 0 if source >= panel_begin else panel_begin
                row, pivot_segment = rates[source, begin:pivot], pivot_row[begin:]
                multiplier = rates[source, pivot]
                for target in range(row.size):
                    row[target] += multiplier * pivot_segment[target]
        below, panel = slice(0, panel_begin), slice(panel_begin, panel_end)
        add_product(rates[below, below], rates[below, panel], False, rates[panel, below], False)


@numba.njit(cache=True, fastmath={"reassoc", "contract"})
def _back_substitute(rates: Floats, exit_rates: Floats) -> Floats:
    size = rates.shape[0]
    weights = np.zeros(size)
    weights[0] = 1.0
    for state in range(size):
        if state > 0:
            weights[state] /= exit_rates[state]
        for target in range(state + 1, size):
            weights[target] += weights[state] * rates[state, target]
    return weights


def _solve_extended(log_rates: Floats) -> Floats:
    """Return log π plus a constant, computing with mantissa · 2^exponent for int64 exponents."""
    size = len(log_rates)
    exponents = np.floor(np.maximum(log_rates / _LOG_2, _MIN_EXPONENT))
    mantissas = np.exp(np.clip(log_rates - exponents * _LOG_2, 0, 1))
    is_zero = log_rates == -np.inf
    mantissas[is_zero] = 0.0
    exponents[is_zero] = _ZERO_EXPONENT
    integer_exponents = exponents.astype(np.int64)
    for end in range(size, 1, -_EXTENDED_STATES_PER_CALL):
        _censor_states_extended(mantissas, integer_exponents, end)
    weights, weight_exponents = np.zeros(size), np.full(size, _ZERO_EXPONENT)
    _back_substitute_extended(mantissas, integer_exponents, weights, weight_exponents)
    with np.errstate(divide="ignore"):
        return np.log(weights) + (weight_exponents - weight_exponents.max()) * _LOG_2


@numba.njit(cache=True, inline="always")
def _add_extended(x: float, x_exponent: int, y: float, y_exponent: int) -> tuple[float, int]:
    exponent = max(x_exponent, y_exponent)
    # Building 2^−k from its bits lets the enclosing loop be vectorised.
    x *= np.int64(max(_EXPONENT_BIAS + x_exponent - exponent, 0) << _MANTISSA_BITS).view(np.float64)
    y *= np.int64(max(_EXPONENT_BIAS + y_exponent - exponent, 0) << _MANTISSA_BITS).view(np.float64)
    return x + y, exponent


@numba.njit(cache=True)
def _normalize_extended(mantissa: float, exponent: int) -> tuple[float, int]:
    mantissa, shift = math.frexp(mantissa)
    return mantissa, exponent + shift if mantissa else _ZERO_EXPONENT


@numba.njit(cache=True)
def _censor_states_extended(rates: Floats, exponents: Integers, end: int) -> None:
    for pivot in range(end - 1, max(end - 1 - _EXTENDED_STATES_PER_CALL, 0), -1):
        pivot_row, pivot_exponents = rates[pivot], exponents[pivot]
        exit_rate, exit_exponent = 0.0, _ZERO_EXPONENT
        for target in range(pivot):
            rate, exponent = _normalize_extended(pivot_row[target], pivot_exponents[target])
            pivot_row[target], pivot_exponents[target] = rate, exponent
            exit_rate, exit_exponent = _add_extended(exit_rate, exit_exponent, rate, exponent)
        for source in range(pivot):
            row, row_exponents = rates[source], exponents[source]
            multiplier, exponent = _normalize_extended(
                row[pivot] / exit_rate, row_exponents[pivot] - exit_exponent
            )
            row[pivot], row_exponents[pivot] = multiplier, exponent
            for target in range(pivot if multiplier else 0):
                term = multiplier * pivot_row[target]
                row[target], row_exponents[target] = _add_extended(
                    row[target], row_exponents[target], term, exponent + pivot_exponents[target]
                )


@numba.njit(cache=True)
def _back_substitute_extended(
    rates: Floats, exponents: Integers, weights: Floats, weight_exponents: Integers
) -> None:
    size = rates.shape[0]
    weights[0], weight_exponents[0] = 1.0, 0
    for state in range(size):
        weight, exponent = _normalize_extended(weights[state], weight_exponents[state])
        weights[state], weight_exponents[state] = weight, exponent
        for target in range(state + 1, size):
            term = weight * rates[state, target]
            weights[target], weight_exponents[target] = _add_extended(
                weights[target], weight_exponents[target], term, exponent + exponents[state, target]
            )
