"""Products with a matrix whose rows are Kronecker products of one distribution per class.

As in `factored.kernels`, each row is the outer product of a high and a low half, so that a block of
rows takes one GEMM. Here the halves are built from factors of any length, one row at a time.
"""

from typing import NamedTuple

import numba
import numpy as np

from ...arrays import Booleans, Floats, Integers
from ...linalg.blas import add_product
from ..blocked_product import get_factor_scaling
from ..factored.kernels import (
    add_outer_sum,
    exclude_target,
    finalize_log_sums,
    initialize_log_sums,
    sort_significant_sources,
)

BLOCK_ROWS = 128  # so that both halves stay in the L2 cache


class KroneckerFactors(NamedTuple):
    """Row r has the factor ``values[starts[r, c]:][:lengths[c]]`` for class c.

    The first `high_count` classes form the high half, and the others the low half.
    """

    values: Floats
    starts: Integers
    lengths: Integers
    high_count: int


@numba.njit(cache=True, nogil=True)
def _get_half_sizes(factors: KroneckerFactors) -> tuple[int, int]:
    lengths, high_count = factors.lengths, factors.high_count
    return int(lengths[:high_count].prod()), int(lengths[high_count:].prod())


@numba.njit(cache=True, nogil=True)
def _fill_half(
    out: Floats, factors: KroneckerFactors, row: int, is_high: bool, weight: float, is_log: bool
) -> None:
    """Set `out` to `weight` times the joint distribution of the counts of one half of `row`."""
    start, end = (0, factors.high_count) if is_high else (factors.high_count, factors.lengths.size)
    out[0] = weight
    size = 1
    for label in range(end - 1, start - 1, -1):
        factor = factors.values[factors.starts[row, label] :][: factors.lengths[label]]
        if size == 1:
            for count in range(factor.size):
                out[count] = weight + factor[count] if is_log else weight * factor[count]
        else:
            for count in range(factor.size - 1, -1, -1):
                segment = out[count * size :]
                value = factor[count]
                for index in range(size):
                    segment[index] = out[index] + value if is_log else out[index] * value
        size *= factor.size


@numba.njit(cache=True, nogil=True)
def _fill_scaled_halves(
    out: Floats, factors: KroneckerFactors, rows: Integers, is_high: bool, weights: Floats
) -> None:
    """Set the first rows of `out` to one half of each of `rows`, weighted and scaled up."""
    half = np.empty(out.shape[1])
    scale, drop_tolerance = get_factor_scaling(out)
    for out_row, row in enumerate(rows):
        _fill_half(half, factors, row, is_high, scale * weights[out_row], False)
        for index in range(half.size):
            out[out_row, index] = half[index] if abs(half[index]) > drop_tolerance else 0.0


@numba.njit(cache=True, nogil=True)
def multiply_left(
    factors: KroneckerFactors,
    source_rows: Integers,
    excluded_targets: Integers,
    output: Floats,
    sources: Integers,
    vector: Floats,
    stop: Booleans,
) -> None:
    """As in `factored.kernels`, but `excluded_targets` is indexed by a source's row."""
    matrix = output.reshape(_get_half_sizes(factors))
    high = np.empty((BLOCK_ROWS, matrix.shape[0]), output.dtype)
    low = np.empty((BLOCK_ROWS, matrix.shape[1]), output.dtype)
    ones = np.ones(BLOCK_ROWS)
    output[:] = 0.0
    for start in range(0, sources.size, BLOCK_ROWS):
        if stop[0]:
            return
        block = sources[start : start + BLOCK_ROWS]
        rows = source_rows[block]
        _fill_scaled_halves(high, factors, rows, True, vector[block])
        _fill_scaled_halves(low, factors, rows, False, ones)
        if excluded_targets.size:
            for index, row in enumerate(rows):
                exclude_target(matrix, high[index], low[index], excluded_targets[row])
        add_product(matrix, high[: block.size], True, low[: block.size], False)


@numba.njit(cache=True, nogil=True)
def multiply_right(
    factors: KroneckerFactors, output: Floats, rows: Integers, vector: Floats, stop: Booleans
) -> None:
    """As in `factored.kernels`, but `output` is indexed by row."""
    matrix = vector.reshape(_get_half_sizes(factors))
    high = np.empty((BLOCK_ROWS, matrix.shape[0]))
    low = np.empty((BLOCK_ROWS, matrix.shape[1]))
    ones = np.ones(BLOCK_ROWS)
    scale = get_factor_scaling(vector)[0]
    for start in range(0, rows.size, BLOCK_ROWS):
        if stop[0]:
            return
        block = rows[start : start + BLOCK_ROWS]
        _fill_scaled_halves(high, factors, block, True, ones)
        _fill_scaled_halves(low, factors, block, False, ones)
        high_products = np.zeros((block.size, matrix.shape[1]))
        add_product(high_products, high[: block.size], False, matrix, False)
        output[block] = (high_products * low[: block.size]).sum(axis=1) / scale / scale


@numba.njit(cache=True, nogil=True)
def multiply_left_in_logs(
    log_factors: KroneckerFactors,
    source_rows: Integers,
    excluded_targets: Integers,
    log_floor: float,
    output: Floats,
    sources: Integers,
    vector: Floats,
    stop: Booleans,
) -> None:
    """As `multiply_left`, in logarithms, and with e^`log_floor` added to every entry."""
    maxima = output.reshape(_get_half_sizes(log_factors))
    high, low = np.empty(maxima.shape[0]), np.empty(maxima.shape[1])
    sums, row_thresholds = initialize_log_sums(maxima, log_floor)
    for source in sort_significant_sources(sources, vector, log_floor):
        if stop[0]:
            break
        row = source_rows[source]
        _fill_half(high, log_factors, row, True, vector[source], True)
        _fill_half(low, log_factors, row, False, 0.0, True)
        excluded_target = excluded_targets[row] if excluded_targets.size else -1
        add_outer_sum(maxima, sums, row_thresholds, high, low, excluded_target)
    finalize_log_sums(maxima, sums)
