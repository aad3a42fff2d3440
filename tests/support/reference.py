"""Reference transition matrices and stationary distributions that share no code with the solver.

Fields are summed exactly, and tail probabilities come from mpmath. GTH elimination uses extended
numbers, each a mantissa with a separate integer exponent, so nothing underflows.
"""

from fractions import Fraction
from functools import cache

import mpmath as mp
import numba
import numpy as np
from scipy.sparse.csgraph import connected_components

ZERO_EXPONENT = -(2**40)  # The exponent of an extended zero.
_EXPONENT_BIAS = 1023
_MANTISSA_BITS = 52
_UNDERFLOW_EXPONENT = -5000
_TIE_RTOL = 1e-14
_MIN_GUARANTEED_PROBABILITY = 1e-280


def _evaluate_plateau(v):
    return mp.mpf(v > 0) if abs(abs(v) - 1) <= 0.1 + 1e-13 else 1 / (1 + mp.exp(-2 * v))


def _evaluate_linear(v):
    return mp.mpf(v > 0) if abs(v) > 1 - 1e-13 else (1 + v) / 2


# The probability of +1 at the scaled field v.
UP_PROBABILITY_FUNCTIONS = {
    "tanh": lambda v: 1 / (1 + mp.exp(-2 * v)),
    "logistic": lambda v: 1 / (1 + mp.exp(-v)),
    "laplace": lambda v: mp.exp(v) / 2 if v < 0 else 1 - mp.exp(-v) / 2,
    "gaussian": mp.ncdf,
    "arctan": lambda v: mp.atan2(1, -mp.pi * v / 2) / mp.pi,
    "linear": _evaluate_linear,
    "sign": lambda v: (1 + mp.sign(v)) / 2,
    "plateau": _evaluate_plateau,
    "scipy:logistic:0.3,0.5": lambda v: 1 / (1 + mp.exp(-2 * (v - mp.mpf(0.3)))),
    "scipy:cauchy:0,1": lambda v: mp.atan2(1, -v) / mp.pi,
}
# The probability of −1, where it is not that of +1 at −v.
_DOWN_PROBABILITY_FUNCTIONS = {
    "scipy:logistic:0.3,0.5": lambda v: 1 / (1 + mp.exp(2 * (v - mp.mpf(0.3))))
}


def _compute_exact_fields(weight_row, threshold, low_value):
    """Return one unit's field in every state, as fractions, with near ties rounded to zero."""
    fields = [-Fraction(threshold)]
    for weight in map(Fraction, weight_row):
        fields = [field + value * weight for value in (low_value, 1) for field in fields]
    tie_tolerance = Fraction(_TIE_RTOL * (abs(weight_row).sum() + abs(threshold)))
    return [field if abs(field) > tie_tolerance else Fraction(0) for field in fields]


def _compute_conditionals(
    weights, thresholds=0.0, beta=1.0, response="tanh", alpha=1.0, tie="random", coding="pm1"
):
    """Return the mpmath probabilities of a unit's (low, high) values, indexed by [state][unit]."""
    thresholds, beta, alpha = (
        np.broadcast_to(np.asarray(values, float), len(weights))
        for values in (thresholds, beta, alpha)
    )
    low_value = 0 if coding == "01" else -1
    evaluate_up = UP_PROBABILITY_FUNCTIONS[response]
    evaluate_down = _DOWN_PROBABILITY_FUNCTIONS.get(response, lambda v: evaluate_up(-v))

    @cache
    def compute_probabilities(unit, field, is_up):
        scaled_field = mp.mpf(field.numerator) / field.denominator * beta[unit]
        up, down = evaluate_up(scaled_field), evaluate_down(scaled_field)
        if response == "sign" and scaled_field == 0 and tie != "random":
            up = mp.mpf(tie == "up" or is_up)
            down = 1 - up
        update_probability = mp.mpf(alpha[unit])
        if is_up:
            return update_probability * down, update_probability * up + (1 - update_probability)
        return update_probability * down + (1 - update_probability), update_probability * up

    columns = []
    with mp.workdps(30):
        for unit, weight_row in enumerate(np.asarray(weights, float)):
            fields = _compute_exact_fields(weight_row, thresholds[unit], low_value)
            column = [
                compute_probabilities(unit, field, is_up=bool(state >> unit & 1))
                for state, field in enumerate(fields)
            ]
            columns.append(column)
    return list(zip(*columns, strict=True))


def build_extended_matrix(update="parallel", **network_options):
    """Return P as mantissas and exponents."""
    conditionals = _compute_conditionals(**network_options)
    factors = np.array([[[mp.frexp(p) for p in pair] for pair in row] for row in conditionals])
    factor_mantissas = factors[..., 0].astype(float)
    factor_exponents = factors[..., 1].astype(np.int64)
    if update == "sequential":
        return _build_sequential_matrix(factor_mantissas, factor_exponents)
    state_count, unit_count = factors.shape[:2]
    mantissas = np.ones((state_count, 1))
    exponents = np.zeros((state_count, 1), dtype=np.int64)
    for unit in range(unit_count):
        mantissas = np.hstack([mantissas * factor_mantissas[:, unit, [bit]] for bit in (0, 1)])
        exponents = np.hstack([exponents + factor_exponents[:, unit, [bit]] for bit in (0, 1)])
    return mantissas, np.where(mantissas > 0, exponents, ZERO_EXPONENT)


def _build_sequential_matrix(factor_mantissas, factor_exponents):
    state_count, unit_count = factor_mantissas.shape[:2]
    mantissas = np.zeros((state_count, state_count))
    exponents = np.full((state_count, state_count), ZERO_EXPONENT)
    for state, unit, bit in zip(*np.nonzero(factor_mantissas), strict=True):
        index = state, state & ~(1 << unit) | bit << unit
        term = factor_mantissas[state, unit, bit] / unit_count, factor_exponents[state, unit, bit]
        mantissas[index], exponents[index] = add_extended(mantissas[index], exponents[index], *term)
    return mantissas, exponents


def build_transition_matrix(**network_options):
    """Return P in double precision."""
    return convert_to_double(*build_extended_matrix(**network_options))


def find_recurrent_classes(adjacency):
    """Return the recurrent classes of a boolean matrix, each an array of states."""
    component_count, labels = connected_components(adjacency, connection="strong")
    has_exit = (adjacency & (labels[:, None] != labels)).any(axis=1)
    recurrent_labels = set(range(component_count)) - set(labels[has_exit])
    return sorted((np.flatnonzero(labels == label) for label in recurrent_labels), key=min)


def solve_stationary(**network_options):
    """Return the stationary distribution, or None if it is not unique."""
    mantissas, exponents = build_extended_matrix(**network_options)
    classes = find_recurrent_classes(mantissas > 0)
    if len(classes) > 1:
        return None
    block = np.ix_(classes[0], classes[0])
    pi_mantissas, pi_exponents = solve_gth_extended(mantissas[block], exponents[block])
    distribution = np.zeros(len(mantissas))
    distribution[classes[0]] = convert_to_double(pi_mantissas, pi_exponents - pi_exponents.max())
    return distribution / distribution.sum()


def compute_relative_error(actual, expected):
    """Return the maximum relative error of the probabilities whose accuracy is guaranteed."""
    is_guaranteed = np.maximum(actual, expected) > _MIN_GUARANTEED_PROBABILITY
    errors = abs(actual - expected)[is_guaranteed]
    return np.max(errors / np.maximum(expected[is_guaranteed], 1e-300))


def convert_to_double(mantissas, exponents):
    return np.ldexp(mantissas, np.maximum(exponents, _UNDERFLOW_EXPONENT))


@numba.njit(cache=True, inline="always")
def add_extended(m1, e1, m2, e2):
    """Return m1·2^e1 + m2·2^e2 as a mantissa and an exponent."""
    exponent = max(e1, e2)
    scale1 = np.int64(max(e1 - exponent + _EXPONENT_BIAS, 0) << _MANTISSA_BITS).view(np.float64)
    scale2 = np.int64(max(e2 - exponent + _EXPONENT_BIAS, 0) << _MANTISSA_BITS).view(np.float64)
    return m1 * scale1 + m2 * scale2, exponent


@numba.njit(cache=True)
def normalize_extended(mantissa, exponent):
    """Return the same number with its mantissa in [1, 2), or the extended zero."""
    if mantissa == 0:
        return 0.0, ZERO_EXPONENT
    shift = int(np.floor(np.log2(mantissa)))
    return mantissa * 2.0**-shift, exponent + shift


@numba.njit(cache=True)
def solve_gth_extended(m, e):
    """Return the unnormalised stationary vector π of P = m·2^e, overwriting `m` and `e`.

    The suffixes _m and _e denote mantissas and exponents.
    """
    state_count = len(m)
    for k in range(state_count - 1, 0, -1):
        exit_m, exit_e = 0.0, ZERO_EXPONENT
        pivot_m, pivot_e = m[k], e[k]
        for j in range(k):
            pivot_m[j], pivot_e[j] = normalize_extended(pivot_m[j], pivot_e[j])
            exit_m, exit_e = add_extended(exit_m, exit_e, pivot_m[j], pivot_e[j])
        for i in range(k):
            factor_m, factor_e = normalize_extended(m[i, k] / exit_m, e[i, k] - exit_e)
            m[i, k], e[i, k] = factor_m, factor_e
            row_m, row_e = m[i], e[i]
            for j in range(k):
                row_m[j], row_e[j] = add_extended(
                    row_m[j], row_e[j], factor_m * pivot_m[j], factor_e + pivot_e[j]
                )
    pi_m, pi_e = np.zeros(state_count), np.full(state_count, ZERO_EXPONENT)
    pi_m[0], pi_e[0] = 1.0, 0
    for k in range(1, state_count):
        for i in range(k):
            pi_m[k], pi_e[k] = add_extended(pi_m[k], pi_e[k], pi_m[i] * m[i, k], pi_e[i] + e[i, k])
        pi_m[k], pi_e[k] = normalize_extended(pi_m[k], pi_e[k])
    return pi_m, pi_e
