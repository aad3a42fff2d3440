"""The factors of P: the joint distributions of the high and low halves of the units after a step.

``table[s, i]`` is the smaller of unit i's two probabilities from the source s, with the sign of its
spin. The larger is at least ½, so computing it as the complement loses no accuracy. A log table
holds −log of the smaller probability, with the same sign.

A factor is the outer product of two *subfactors*: that of its first three units, which fills one
SIMD vector, and that of the other units. Subfactors have a column for each source. Factors have a
row, because BLAS then packs them by plain copies, which saves up to a fifth of a product.
"""

from typing import Any

import numba
import numpy as np

from ...arrays import Floats, Integers
from ...linalg.simd import ArrayArgument, VectorBuilder, define_intrinsic
from ...runtime.buffers import LINE_BYTES
from ..blocked_product import get_factor_scaling

_LANE_BITS = 3
LANES = 1 << _LANE_BITS
_SUBFACTOR_ROW_BYTES = 1536  # Limits the block size, so that both factors stay in the L2 cache.

# The high and low factors, their subfactors, and the probabilities by spin, unit and source.
Workspace = tuple[Floats, Floats, Floats, Floats, Floats]


@numba.njit(cache=True, nogil=True)
def allocate_workspace(unit_count: int, prototype: Floats) -> Workspace:
    """Return the arrays for one block of sources, in the dtype of `prototype`."""
    block_size = _SUBFACTOR_ROW_BYTES // prototype.itemsize
    padding = LINE_BYTES // prototype.itemsize  # Power-of-two strides cause cache conflicts.
    high_size, low_size = 1 << (unit_count - unit_count // 2), 1 << (unit_count // 2)
    return (
        np.empty((block_size, high_size + padding), prototype.dtype),
        np.empty((block_size, low_size + padding), prototype.dtype),
        np.zeros((LANES + max(high_size // LANES, 1), block_size + padding), prototype.dtype),
        np.zeros((LANES + max(low_size // LANES, 1), block_size + padding), prototype.dtype),
        np.empty((2, unit_count, block_size + padding), prototype.dtype),
    )


@numba.njit(cache=True, nogil=True)
def compute_factors(
    table: Floats, sources: Integers, vector: Floats, workspace: Workspace, splits_parity: bool
) -> tuple[Floats, Floats]:
    """Return the scaled high factor times `vector`, and the scaled low factor, for `sources`.

    With `splits_parity`, a row holds f(a) + f(−a) for the first half of the a, and then
    f(a) − f(−a). That requires at least four units in each factor.
    """
    high, low, high_subfactors, low_subfactors, probabilities = workspace
    unit_count, source_count = table.shape[1], sources.size
    low_count = unit_count // 2
    scale, drop_tolerance = get_factor_scaling(high)
    _fill_probabilities(probabilities, table, sources)
    low_subfactors[0] = scale
    for column in range(source_count):
        high_subfactors[0, column] = scale * vector[sources[column]]
    for factor, subfactors, first_unit, stop_unit in (
        (low, low_subfactors, 0, low_count),
        (high, high_subfactors, low_count, unit_count),
    ):
        middle_unit = min(first_unit + _LANE_BITS, stop_unit)
        subfactors[LANES] = 1.0
        _expand_subfactor(subfactors, 0, probabilities, first_unit, middle_unit, source_count)
        _expand_subfactor(subfactors, LANES, probabilities, middle_unit, stop_unit, source_count)
        row_count, stride = len(subfactors) - LANES, subfactors.shape[1]
        for source in range(source_count):
            offset = source * factor.shape[1]
            arguments = row_count, factor, offset, subfactors, source, stride, drop_tolerance
            if splits_parity:
                _store_parity_parts(arguments)
            else:
                _store_outer_product(arguments)
    high_size, low_size = 1 << (unit_count - low_count), 1 << low_count
    return high[:source_count, :high_size], low[:source_count, :low_size]


@numba.njit(cache=True, nogil=True)
def _fill_probabilities(probabilities: Floats, table: Floats, sources: Integers) -> None:
    for column in range(sources.size):
        row = table[sources[column]]
        for unit in range(row.size):
            probabilities[0, unit, column] = row[unit]
    for unit in range(table.shape[1]):
        down, up = probabilities[0, unit], probabilities[1, unit]
        for column in range(sources.size):
            smaller = abs(down[column])
            is_up_smaller = np.copysign(1.0, down[column]) > 0
            up[column] = smaller if is_up_smaller else 1 - smaller
            down[column] = 1 - smaller if is_up_smaller else smaller


@numba.njit(cache=True, nogil=True)
def _expand_subfactor(
    subfactors: Floats,
    first_row: int,
    probabilities: Floats,
    first_unit: int,
    stop_unit: int,
    source_count: int,
) -> None:
    """Expand `first_row` into its product with the joint distribution of a range of units."""
    for unit in range(first_unit, stop_unit):
        down, up = probabilities[0, unit], probabilities[1, unit]
        row_count = 1 << (unit - first_unit)
        for row in range(first_row, first_row + row_count):
            lower, upper = subfactors[row], subfactors[row + row_count]
            for source in range(source_count):
                upper[source] = lower[source] * up[source]
            for source in range(source_count):
                lower[source] *= down[source]


class _FactorRowEmitter:
    """Emits the loads from one source's column of the subfactors, and the stores to its row."""

    def __init__(
        self,
        code: VectorBuilder,
        factor: ArrayArgument,
        offset: Any,
        subfactors: ArrayArgument,
        source: Any,
        stride: Any,
        drop_tolerance: Any,
    ) -> None:
        self.code = code
        self.stride = stride
        self.output = factor.offset_by(offset)
        self.drop_tolerances = code.broadcast(drop_tolerance, LANES)
        self.outer_subfactor = subfactors.offset_by(source, *[stride] * LANES)
        entries = [subfactors.offset_by(source, *[stride] * lane)[0] for lane in range(LANES)]
        self.inner_subfactor = code.pack_scalars(entries)

    def multiply_row(self, row: Any, vector: Any) -> Any:
        """Return `vector` times the entry `row` of the outer subfactor."""
        entry = self.outer_subfactor[self.code.builder.mul(row, self.stride)]
        return self.code.builder.fmul(vector, self.code.broadcast(entry, LANES))

    def store_row(self, row: Any, vector: Any) -> None:
        offset = self.code.builder.mul(row, row.type(LANES))
        self.output.offset_by(offset).store(self.code.flush_to_zero(self.drop_tolerances, vector))


@define_intrinsic
def _store_outer_product(code: VectorBuilder, row_count: Any, *arguments: Any) -> None:
    emitter = _FactorRowEmitter(code, *arguments)
    with code.emit_loop(0, row_count) as row:
        emitter.store_row(row, emitter.multiply_row(row, emitter.inner_subfactor))


@define_intrinsic
def _store_parity_parts(code: VectorBuilder, row_count: Any, *arguments: Any) -> None:
    emitter = _FactorRowEmitter(code, *arguments)
    builder = code.builder
    reversed_subfactor = code.shuffle(list(range(LANES))[::-1], emitter.inner_subfactor)
    half_count = builder.lshr(row_count, row_count.type(1))
    last_row = builder.sub(row_count, row_count.type(1))
    with code.emit_loop(0, half_count) as row:
        values = emitter.multiply_row(row, emitter.inner_subfactor)
        flipped_values = emitter.multiply_row(builder.sub(last_row, row), reversed_subfactor)
        emitter.store_row(row, builder.fadd(values, flipped_values))
        emitter.store_row(builder.add(half_count, row), builder.fsub(values, flipped_values))
