"""Powers of a dense P by repeated squaring, and from them its gaps to high relative accuracy.

Squaring has no subtraction, and rows are renormalised, so small probabilities remain accurate.
Once the rows of P^m begin to converge, |λ2|^m is of order 1 and LAPACK can resolve it.
"""

import math
from collections import deque

import numpy as np

from ...arrays import EPSILON, Floats
from .dense import DenseEigensolver
from .estimates import ROUNDING_ERROR
from .hessenberg import solve_by_hessenberg
from .result import MIN_GAP, Range

SCALE = 2.0**500  # The row sum of a scaled matrix, which keeps probabilities of 1e-330 in range.
_MIN_SCALED_ENTRY = 1e-180
_LAZY_STEP_PROBABILITY = 2.0**-27
_RETAINED_POWER_COUNT = 8
_MIN_MODULUS = 0.05  # Of the second eigenvalue of a power that is used.


def build_scaled_matrix(log_matrix: Floats) -> Floats:
    """Return `SCALE` times the stochastic matrix with the logarithms `log_matrix`."""
    return _normalize_rows(np.exp(log_matrix + math.log(SCALE)))


def square_scaled_matrix(power: Floats) -> Floats:
    """Return the square of a scaled matrix, with the same scale."""
    return _normalize_rows(power @ power)


def compute_gap_range(log_matrix: Floats, entry_error: float) -> Range:
    """Return bounds on 1 − |λ2|, for an aperiodic chain with one recurrent class."""
    low, high = _bound_decay_rate(log_matrix, 0, entry_error)
    return -math.expm1(-low), -math.expm1(-high)


def compute_real_gap_range(log_matrix: Floats, entry_error: float) -> Range:
    """Return bounds on 1 − Re λ2, for a chain with one recurrent class.

    The eigenvalues of (1 − h)I + hP have the moduli 1 − h(1 − Re λ), to a relative error h.
    """
    h = _LAZY_STEP_PROBABILITY
    log_lazy = log_matrix + math.log(h)
    np.fill_diagonal(log_lazy, np.logaddexp(log_lazy.diagonal(), math.log1p(-h)))
    low, high = _bound_decay_rate(log_lazy, round(math.log2(h)), entry_error)
    return low * (1 - h), high * (1 + h)


def _normalize_rows(matrix: Floats) -> Floats:
    matrix *= SCALE / matrix.sum(axis=1, keepdims=True)
    matrix *= matrix > _MIN_SCALED_ENTRY  # Subnormal numbers are slow.
    return matrix


def _bound_decay_rate(log_matrix: Floats, log2_steps: int, entry_error: float) -> Range:
    """Return bounds on −ln|λ2| per step, if `log_matrix` represents 2^`log2_steps` steps."""
    power = build_scaled_matrix(log_matrix)
    recent_powers = deque([power], _RETAINED_POWER_COUNT)
    while np.abs(power - power.mean(axis=0)).sum(axis=1).max() > SCALE / 4:
        if log2_steps > 4 - math.log2(MIN_GAP):
            return 0.0, MIN_GAP
        power = square_scaled_matrix(power)
        recent_powers.append(power)
        log2_steps += 1

    # With several slow stages in series, λ2^m is nearly 0 before the rows agree.
    while True:
        power = recent_powers.pop() / SCALE
        solver = solve_by_hessenberg(power, 2, include_extremal=False) or DenseEigensolver(power)
        leading = solver.compute_leading(2)
        modulus = abs(leading.values[1])
        if modulus > _MIN_MODULUS or not recent_powers:
            break
        log2_steps -= 1
    perturbation = entry_error + 8 * EPSILON * abs(log2_steps)
    error = leading.errors[1] * (1 + perturbation / ROUNDING_ERROR)
    modulus_bounds = np.clip([modulus + error, modulus - error], 1e-300, 1)
    low, high = np.ldexp(-np.log(modulus_bounds), -log2_steps)
    return float(low) + 0, float(high)  # Adding 0 removes −0.
