"""Reference passage times, committors and gaps, by algorithms independent of the solver's."""

import flint
import numba
import numpy as np
from scipy.sparse.csgraph import breadth_first_order

import reference
from reference import ZERO_EXPONENT, add_extended, normalize_extended

# The columns of the augmented matrix. Those of the free states start at FREE.
TIME, TARGET, OTHER, FREE = range(4)
GUARD_BITS = 280


def compute_log_passages(target, avoid=(), **parameters):
    """Return, for every start, the log time to reach either set and the log committor."""
    mantissas, exponents = reference.build_extended_matrix(**parameters)
    state_count = len(mantissas)
    absorbing_mask = np.isin(np.arange(state_count), [*target, *avoid])
    adjacency = (mantissas > 0) & ~absorbing_mask[:, None]
    trapped_mask = ~_find_ancestors(adjacency, absorbing_mask)
    free = np.flatnonzero(~absorbing_mask & ~trapped_mask)

    # The augmented matrix has the mantissas m and the exponents e.
    shape = free.size, FREE + free.size
    m, e = np.zeros(shape), np.full(shape, ZERO_EXPONENT)
    m[:, TIME], e[:, TIME] = 1, 0
    columns = np.full(state_count, OTHER)
    columns[list(target)] = TARGET
    columns[free] = FREE + np.arange(free.size)
    _accumulate_columns(m, e, mantissas[free], exponents[free], columns)
    _solve_in_place(m, e)
    log_times, log_committors = np.full((2, state_count), -np.inf)
    with np.errstate(divide="ignore"):
        log_solution = np.log(m[:, :OTHER]) + e[:, :OTHER] * np.log(2)
    log_times[free], log_committors[free] = log_solution.T
    log_times[_find_ancestors(adjacency, trapped_mask)] = np.inf
    log_committors[list(target)] = 0
    return log_times, log_committors


def _find_ancestors(adjacency, mask):
    """Return the mask of the states from which a path leads into `mask`."""
    reversed_graph = np.pad(adjacency.T, (0, 1))
    reversed_graph[-1, :-1] = mask
    return np.isin(np.arange(len(mask)), breadth_first_order(reversed_graph, len(mask))[0])


@numba.njit(cache=True)
def _accumulate_columns(m, e, mantissas, exponents, columns):
    for i in range(len(m)):
        for j, c in enumerate(columns):
            m[i, c], e[i, c] = add_extended(m[i, c], e[i, c], mantissas[i, j], exponents[i, j])


@numba.njit(cache=True)
def _solve_in_place(m, e):
    """Gaussian elimination whose pivots are sums of exit probabilities, and back substitution."""
    for k in range(len(m) - 1, -1, -1):
        pivot_m, pivot_e = 0.0, ZERO_EXPONENT
        for j in range(TARGET, FREE + k):
            m[k, j], e[k, j] = normalize_extended(m[k, j], e[k, j])
            pivot_m, pivot_e = add_extended(pivot_m, pivot_e, m[k, j], e[k, j])
        for j in range(FREE + k):
            m[k, j], e[k, j] = normalize_extended(m[k, j] / pivot_m, e[k, j] - pivot_e)
        for i in range(k):
            factor_m, factor_e = normalize_extended(m[i, FREE + k], e[i, FREE + k])
            for j in range(FREE + k):
                m[i, j], e[i, j] = add_extended(
                    m[i, j], e[i, j], factor_m * m[k, j], factor_e + e[k, j]
                )
    for k in range(len(m)):
        for c in (TIME, TARGET):
            for j in range(k):
                term_m, term_e = m[k, FREE + j] * m[j, c], e[k, FREE + j] + e[j, c]
                m[k, c], e[k, c] = add_extended(m[k, c], e[k, c], term_m, term_e)
            m[k, c], e[k, c] = normalize_extended(m[k, c], e[k, c])


def compute_gaps(**parameters):
    """Return the gap and the real gap, or 0 for one below 1e-310.

    Q = P minus a matrix with equal rows has the eigenvalues of P except the 1. Its spectral radius
    is the limit of ‖Q^m‖^(1/m), which is computed with hundreds of digits.
    """
    mantissas, exponents = reference.build_extended_matrix(**parameters)
    if len(reference.find_recurrent_classes(mantissas > 0)) > 1:
        return 0.0, 0.0
    rates = []
    for laziness_bits in (0, 40):  # The lazy chain has the moduli 1 − 2^−40 (1 − Re λ).
        for precision in (320, 640, 1400):
            with flint.ctx.workprec(precision):
                rate = _compute_decay_rate(mantissas, exponents, laziness_bits, precision)
            if rate:
                break
        rates.append(rate if rate > 1e-310 else 0.0)
    return -np.expm1(-rates[0]), rates[1]


def _compute_decay_rate(mantissas, exponents, laziness_bits, precision):
    """Return −ln of the spectral radius of Q, or 0 if `precision` bits do not resolve it."""
    size, two = len(mantissas), flint.arb(2)
    rows = []
    for i, pairs in enumerate(zip(mantissas.tolist(), exponents.tolist(), strict=True)):
        row = [m * two**e if e > -5000 else flint.arb(0) for m, e in zip(*pairs, strict=True)]
        scale = two**-laziness_bits / sum(row)
        row = [entry * scale - flint.arb(1) / size for entry in row]
        row[i] += 1 - two**-laziness_bits
        rows.append(row)
    power = flint.arb_mat(rows).mid()
    for squaring_count in range(1 - laziness_bits, precision - GUARD_BITS + 80, 8):
        for _ in range(8):
            power = (power * power).mid()
        norm = max(abs(entry).mid() for entry in power.entries())
        if norm == 0:
            return np.inf
        threshold = norm * two**-precision  # FLINT is slow on entries of very different sizes.
        entries = [entry if abs(entry) > threshold else 0 for entry in power.entries()]
        power = flint.arb_mat(size, size, entries)
        if (log_decay := -norm.log()) > 1e12:
            return float(log_decay * two ** -(squaring_count + 7))
    return 0.0
