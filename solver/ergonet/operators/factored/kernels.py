"""Host products with P, one block of source states at a time.

Split the units into a high and a low half. A row of P, reshaped, is the outer product of the two
halves' distributions, so x·P is Aᵀ diag(x) B, where the row s of A and of B holds those for the
source s. `factors` describes the tables. Entries of `vector` have a magnitude of at most 1.
"""

import numba
import numpy as np

from ...arrays import Booleans, Floats, Integers
from ...linalg.blas import add_product
from ..blocked_product import NEGLIGIBLE_LOG_RATIO, get_factor_scaling
from .factors import LANES, allocate_workspace, compute_factors

_MIN_SPIN_FLIP_UNITS = 12  # With fewer, `multiply_left_spin_flip` saves no time.
_MAX_CANCELLATION_RATIO = 256.0  # The smaller entry's relative error then reaches about 3e-5.
_MAX_CANCELLATION_FRACTION = 0.06  # of all targets; summing more would cancel the saving


@numba.njit(cache=True, nogil=True)
def multiply_left(
    table: Floats,
    excluded: Integers,
    output: Floats,
    sources: Integers,
    vector: Floats,
    stop: Booleans,
) -> None:
    """Set `output` to the scaled x·P for the entries of x at `sources`, in its own precision.

    Unless it is empty, `excluded` holds a target for each source, whose entry is omitted without
    subtraction.
    """
    workspace = allocate_workspace(table.shape[1], output)
    block_size = len(workspace[0])
    matrix = output.reshape(-1, 1 << (table.shape[1] // 2))
    output[:] = 0.0
    for start in range(0, sources.size, block_size):
        if stop[0]:
            return
        block = sources[start : start + block_size]
        high, low = compute_factors(table, block, vector, workspace, False)
        if excluded.size:
            for row in range(block.size):
                exclude_target(matrix, workspace[0][row], workspace[1][row], excluded[block[row]])
        add_product(matrix, high, True, low, False)


@numba.njit(cache=True, nogil=True, inline="always")
def exclude_target(matrix: Floats, high: Floats, low: Floats, target: int) -> None:
    """Move the row of `target`, without that entry, from the product `high` ⊗ `low` to `matrix`."""
    target_row, target_column = divmod(target, matrix.shape[1])
    coefficient = high[target_row]
    high[target_row] = 0.0
    previous_entry = matrix[target_row, target_column]
    for column in range(matrix.shape[1]):
        matrix[target_row, column] += coefficient * low[column]
    matrix[target_row, target_column] = previous_entry


@numba.njit(cache=True, nogil=True)
def multiply_right(
    table: Floats, output: Floats, sources: Integers, vector: Floats, stop: Booleans
) -> None:
    """Set the entries of `output` at `sources` to those of P·v, for a replicated v."""
    workspace = allocate_workspace(table.shape[1], vector)
    block_size = len(workspace[0])
    scale = get_factor_scaling(vector)[0]
    low_size = 1 << (table.shape[1] // 2)
    matrix = vector.reshape(-1, low_size)
    high_products = np.empty_like(workspace[0])
    ones = np.ones(table.shape[0])
    for start in range(0, sources.size, block_size):
        if stop[0]:
            return
        block = sources[start : start + block_size]
        high, _ = compute_factors(table, block, ones, workspace, False)
        high_products[:] = 0.0
        add_product(high_products[: block.size, :low_size], high, False, matrix, False)
        for row in range(block.size):
            scaled_entry = _compute_dot(workspace[1][row], high_products[row], low_size)
            output[block[row]] = scaled_entry / scale / scale


@numba.njit(cache=True, nogil=True, fastmath={"reassoc", "contract"})
def _compute_dot(left: Floats, right: Floats, length: int) -> float:
    """Rows are so short that a BLAS call for each would slow P·v by up to a tenth."""
    total = 0.0
    for index in range(length):
        total += left[index] * right[index]
    return total


@numba.njit(cache=True, nogil=True)
def multiply_left_spin_flip(
    table: Floats,
    cancellation_indices: Integers,
    output: Floats,
    sources: Integers,
    vector: Floats,
    stop: Booleans,
) -> None:
    """As `multiply_left` at half the cost, with the sum for y and −y stored at the lower index.

    For a target with the halves a and b, F(a, b) + F(a, −b) requires only the even parts of both
    factors, and F(a, b) − F(a, −b) only the odd parts: two products of a quarter of the size.
    Separating them subtracts, so the entries at `cancellation_indices` are summed directly.
    """
    workspace = allocate_workspace(table.shape[1], output)
    block_size = len(workspace[0])
    matrix = output.reshape(-1, 1 << (table.shape[1] // 2))
    row_count, column_count = matrix.shape[0] // 2, matrix.shape[1] // 2
    even = np.zeros((row_count, column_count), output.dtype)
    odd = np.zeros((row_count, column_count), output.dtype)
    direct_sums = np.zeros(cancellation_indices.size, output.dtype)
    for start in range(0, sources.size, block_size):
        if stop[0]:
            return
        block = sources[start : start + block_size]
        high, low = compute_factors(table, block, vector, workspace, True)
        _add_direct_sums(direct_sums, cancellation_indices, workspace[2], workspace[3], block.size)
        add_product(even, high[:, :row_count], True, low[:, :column_count], False)
        add_product(odd, high[:, row_count:], True, low[:, column_count:], False)
    matrix[row_count:] = 0.0
    for row in range(row_count):
        for column in range(column_count):
            mean, deviation = even[row, column] / 2, odd[row, column] / 2
            matrix[row, column] = mean + deviation
            matrix[row, ~column] = mean - deviation
    for index, target in enumerate(cancellation_indices):
        output[target] = direct_sums[index]


def find_cancellation_indices(distribution: Floats, unit_count: int) -> Integers | None:
    """Return the targets (a, b) that are far less probable than (a, −b).

    Returns None if `multiply_left_spin_flip` would save no time.
    """
    if unit_count < _MIN_SPIN_FLIP_UNITS:
        return None
    matrix = distribution.reshape(-1, 1 << (unit_count // 2))
    indices = np.flatnonzero(_MAX_CANCELLATION_RATIO * matrix < matrix[:, ::-1])
    return indices if indices.size <= _MAX_CANCELLATION_FRACTION * distribution.size else None


@numba.njit(cache=True, nogil=True, fastmath={"reassoc", "contract"})
def _add_direct_sums(
    sums: Floats, targets: Integers, high: Floats, low: Floats, source_count: int
) -> None:
    """Add a block's terms for each target and its spin flip, from the subfactors of each half."""
    for index, target in enumerate(targets):
        quotient, low_lane = divmod(target, LANES)
        quotient, low_row = divmod(quotient, len(low) - LANES)
        high_row, high_lane = divmod(quotient, LANES)
        # The target's term is a·b·c·d, and that of its spin flip is e·f·g·h.
        a, b = low[low_lane], low[LANES + low_row]
        c, d = high[high_lane], high[LANES + high_row]
        e, f = low[LANES - 1 - low_lane], low[~low_row]
        g, h = high[LANES - 1 - high_lane], high[~high_row]
        total = sums[index]
        for s in range(source_count):
            total += a[s] * b[s] * (c[s] * d[s]) + e[s] * f[s] * (g[s] * h[s])
        sums[index] = total


@numba.njit(cache=True, nogil=True)
def multiply_left_in_logs(
    log_table: Floats,
    excluded: Integers,
    log_floor: float,
    output: Floats,
    sources: Integers,
    vector: Floats,
    stop: Booleans,
) -> None:
    """As `multiply_left` in logarithms, unscaled, and with e^`log_floor` added to every entry."""
    low_count = log_table.shape[1] // 2
    high, low = np.empty(1 << (log_table.shape[1] - low_count)), np.empty(1 << low_count)
    maxima = output.reshape(high.size, low.size)
    sums, row_thresholds = initialize_log_sums(maxima, log_floor)
    for source in sort_significant_sources(sources, vector, log_floor):
        if stop[0]:
            break
        _fill_log_factor(high, log_table[source, low_count:], vector[source])
        _fill_log_factor(low, log_table[source, :low_count], 0.0)
        excluded_target = excluded[source] if excluded.size else -1
        add_outer_sum(maxima, sums, row_thresholds, high, low, excluded_target)
    finalize_log_sums(maxima, sums)


@numba.njit(cache=True, nogil=True)
def _fill_log_factor(factor: Floats, entries: Floats, log_scale: float) -> None:
    """Set `factor` to `log_scale` plus the log joint distribution of a log table's `entries`."""
    factor[0] = log_scale
    for unit in range(entries.size):
        smaller = -abs(entries[unit])
        larger = np.log1p(-np.exp(smaller)) if smaller > -NEGLIGIBLE_LOG_RATIO else 0.0
        log_up, log_down = (smaller, larger) if entries[unit] > 0 else (larger, smaller)
        for index in range(1 << unit):
            factor[index + (1 << unit)] = factor[index] + log_up
            factor[index] += log_down


@numba.njit(cache=True, nogil=True)
def sort_significant_sources(sources: Integers, log_vector: Floats, log_floor: float) -> Integers:
    """Drop negligible `sources`, and put the largest first, so that later ones skip most rows."""
    significant = sources[log_vector[sources] >= log_floor - NEGLIGIBLE_LOG_RATIO]
    return significant[np.argsort(-log_vector[significant])]


@numba.njit(cache=True, nogil=True)
def initialize_log_sums(maxima: Floats, log_floor: float) -> tuple[Floats, Floats]:
    """Start a log-sum-exp for each entry, relative to its largest term, which `maxima` holds.

    Returns the relative sums, and for each row the threshold below which terms are negligible.
    """
    maxima[:] = log_floor
    return np.ones_like(maxima), np.full(maxima.shape[0], log_floor - NEGLIGIBLE_LOG_RATIO)


@numba.njit(cache=True, nogil=True)
def add_outer_sum(
    maxima: Floats,
    sums: Floats,
    row_thresholds: Floats,
    high: Floats,
    low: Floats,
    excluded_target: int,
) -> None:
    """Add the log terms ``high[row] + low[column]``, except at the flat index `excluded_target`."""
    excluded_row, excluded_column = divmod(excluded_target, low.size)
    for row in range(high.size):
        if high[row] < row_thresholds[row]:
            continue
        row_maxima, row_sums, high_entry = maxima[row], sums[row], high[row]
        is_significant = False
        for column in range(low.size):
            is_significant |= high_entry + low[column] > row_maxima[column] - NEGLIGIBLE_LOG_RATIO
        if not is_significant:
            continue
        smallest_maximum = np.inf
        for column in range(low.size):
            is_excluded = row == excluded_row and column == excluded_column
            term = -np.inf if is_excluded else high_entry + low[column]
            if term > row_maxima[column]:
                row_sums[column] = 1 + row_sums[column] * np.exp(row_maxima[column] - term)
                row_maxima[column] = term
            elif term > row_maxima[column] - NEGLIGIBLE_LOG_RATIO:
                row_sums[column] += np.exp(term - row_maxima[column])
            smallest_maximum = min(smallest_maximum, row_maxima[column])
        row_thresholds[row] = smallest_maximum - NEGLIGIBLE_LOG_RATIO


@numba.njit(cache=True, nogil=True)
def finalize_log_sums(maxima: Floats, sums: Floats) -> None:
    """Replace `maxima` by the logarithms of the complete sums."""
    for row in range(maxima.shape[0]):
        for column in range(maxima.shape[1]):
            if sums[row, column] > 1:
                maxima[row, column] += np.log(sums[row, column])
