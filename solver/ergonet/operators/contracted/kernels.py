"""One pass over a tensor: several factors applied to each cache-sized tile in turn.

A tensor is a sequence of *rows*. No factor of the pass reads the variables along a row, its
*lanes*, so each new row is a weighted sum of a few old ones, which vectorises. Each row has a flag
that is false if all its entries are zero; such a row is neither written nor read.

With `is_log`, all values are logarithms. Inner loops use unsigned indices, which removes numba's
test for negative ones.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...arrays import Booleans, Floats, Integers
from ...linalg.simd import (
    ArrayArgument,
    VectorBuilder,
    compile_inline,
    compile_kernel,
    define_intrinsic,
)

MAX_BLOCK_BITS = 2  # Up to four rows are computed at once, so that each load serves four sums.
SQUARE_BITS = 3
ROW_PADDING = 8  # Rows whose pitch is a power of two would conflict in the cache.
ELEMENTWISE = -1
_SQUARE_WIDTH = 1 << SQUARE_BITS
_BLOCK_BYTES = 256  # half of the AVX2 registers
_LOG_NEGLIGIBLE = -50.0


class TransposePlan(NamedTuple):
    """The copy between a tile and an array whose variables are in another order.

    A *row group* is a set of rows that share contiguous runs of the array, and are therefore copied
    together or not at all. It is copied in *squares* of 8 vectors with 8 entries each. Pairs of
    offsets have the tile's first, and the array's second.

    Attributes
    ----------
    groups
        Each group's first row, and its offset in the array.
    group_rows, run_offsets, square_offsets
        Relative to a group's start: its rows, its runs in the array, and a pair for each square.
    vector_offsets
        Relative to a square's start: its vectors in the tile, and in the array. Shape (2, 8).
    swap_mask
        See `_transpose_square`. If it is `ELEMENTWISE`, each square is a single entry.
    """

    groups: Integers
    group_rows: Integers
    run_offsets: Integers
    square_offsets: Integers
    vector_offsets: Integers
    swap_mask: int


class PassPlan(NamedTuple):
    """The dimensions and index tables of a pass. Stage k applies factor k.

    Attributes
    ----------
    lane_count, target_lane_count
        The length of a row in a tile, and in the target.
    tile_count, max_row_count
        The number of tiles in a slice, and the maximum number of rows in a tile.
    tile_strides
        For each bit of a tile's index: its stride in each stage's table, then in the source, then
        in the target. The higher bits are the index of the slice.
    table_starts, block_starts, term_starts
        The boundaries of the stages in the tables, in `blocks` and in `term_rows`.
    block_heights
        For each stage, the number h of rows in a *register block*: consecutive rows that are
        computed from the same source rows.
    blocks, term_rows
        Row r of the block (row, entry) is the sum over t of source row ``row + term_rows[t]`` times
        ``table[entry + h·t + r]``.
    load, store
        The copies from the input vector, for the first pass, and to the target.
    """

    lane_count: int
    target_lane_count: int
    tile_count: int
    max_row_count: int
    tile_strides: Integers
    table_starts: Integers
    block_starts: Integers
    term_starts: Integers
    block_heights: Integers
    blocks: Integers
    term_rows: Integers
    load: TransposePlan
    store: TransposePlan


@define_intrinsic
def _compute_block(
    code: VectorBuilder,
    out: ArrayArgument,
    out_start: Any,
    pitch: Any,
    source: ArrayArgument,
    lane_count: Any,
    table: ArrayArgument,
    terms: ArrayArgument,
    term_count: Any,
    block_height: Any,
) -> None:
    """Compute `block_height` rows of `out`, which start at `out_start` and are `pitch` apart.

    Row r is the sum of ``table[entry + r]·source[start : start + lane_count]`` over the first
    `term_count` pairs (start, entry) of `terms`. `lane_count` is a multiple of the vector width.
    """
    for height in (1 << bits for bits in range(MAX_BLOCK_BITS + 1)):
        with code.if_any_bit(block_height, height):
            width = _BLOCK_BYTES // out.itemsize // height
            with code.emit_loop(0, lane_count, width) as lane:
                sums = [
                    code.create_variable(code.create_constant(out, width, 0.0))
                    for _ in range(height)
                ]
                with code.emit_loop(0, term_count) as term_index:
                    term = terms.offset_by(term_index, term_index)  # The offset is 2·term_index.
                    values = source.offset_by(lane, term[0]).load(width)
                    weights = table.offset_by(term[1])
                    for row, row_sum in enumerate(sums):
                        weight = code.broadcast(weights[row], width)
                        row_sum.set(code.multiply_add(weight, values, row_sum.get()))
                for row, row_sum in enumerate(sums):
                    out.offset_by(out_start, lane, *[pitch] * row).store(row_sum.get())


@define_intrinsic
def _transpose_square(
    code: VectorBuilder,
    out: ArrayArgument,
    out_start: Any,
    out_offsets: ArrayArgument,
    source: ArrayArgument,
    source_start: Any,
    source_offsets: ArrayArgument,
    swap_mask: Any,
    scale: Any,
    accumulate: Any,
) -> None:
    """Scale the vectors of a square of `source`, and store them in `out` or add them to it.

    Each bit of `swap_mask` is swapped between the index of a vector and the index within it, so
    that all bits together transpose the square.
    """
    builder = code.builder
    indices = range(_SQUARE_WIDTH)
    scales = code.broadcast(scale, _SQUARE_WIDTH)
    widest = source if source.itemsize > out.itemsize else out

    def load_scaled(index: int) -> Any:
        vector = source.offset_by(source_start, source_offsets[index]).load(_SQUARE_WIDTH)
        scaled = builder.fmul(
            code.convert_precision(vector, widest), code.convert_precision(scales, widest)
        )
        return code.convert_precision(scaled, out)

    square = [code.create_variable(load_scaled(index)) for index in indices]
    for bit in (1 << k for k in range(SQUARE_BITS)):
        with code.if_any_bit(swap_mask, bit):
            low_shuffle = [_SQUARE_WIDTH + (i ^ bit) if i & bit else i for i in indices]
            for low, high in ((square[k], square[k | bit]) for k in indices if not k & bit):
                operands = low.get(), high.get()
                low.set(code.shuffle(low_shuffle, *operands))
                high.set(code.shuffle([i | bit for i in low_shuffle], *operands))

    pointers = [out.offset_by(out_start, out_offsets[index]) for index in indices]
    with code.if_any_bit(accumulate, 1):
        for pointer, vector in zip(pointers, square, strict=True):
            vector.set(builder.fadd(vector.get(), pointer.load(_SQUARE_WIDTH)))
    for pointer, vector in zip(pointers, square, strict=True):
        pointer.store(vector.get())


@compile_inline
def _add_logs(left: float, right: float) -> float:
    high, low = max(left, right), min(left, right)
    return high + np.log1p(np.exp(low - high)) if low > high + _LOG_NEGLIGIBLE else high


@compile_inline
def _copy_groups(
    out: Floats,
    source: Floats,
    plan: TransposePlan,
    is_load: bool,
    group_offsets: Integers,
    scale: float,
    accumulate: bool,
    is_log: bool,
) -> None:
    """Copy and scale the row groups at `group_offsets`: to the tile if `is_load`, else from it."""
    source_axis = 1 if is_load else 0
    out_axis = 1 - source_axis
    source_offsets, out_offsets = plan.vector_offsets[source_axis], plan.vector_offsets[out_axis]
    square_offsets, swap_mask = plan.square_offsets, plan.swap_mask
    width = source_offsets.size
    for group in range(len(group_offsets)):
        for square in range(len(square_offsets)):
            start = group_offsets[group, source_axis] + square_offsets[square, source_axis]
            out_start = group_offsets[group, out_axis] + square_offsets[square, out_axis]
            if swap_mask != ELEMENTWISE and not (is_log and accumulate):
                operands = out, out_start, out_offsets, source, start, source_offsets
                _transpose_square((*operands, swap_mask, scale, accumulate))
                continue
            for entry in range(width * width):
                vector, lane = entry >> SQUARE_BITS, entry & (width - 1)
                swap = (vector ^ lane) & swap_mask
                value = scale * source[np.uint64(start + source_offsets[vector] + lane)]
                index = np.uint64(out_start + out_offsets[vector ^ swap] + (lane ^ swap))
                if accumulate:
                    old_value = np.float64(out[index])
                    value = _add_logs(old_value, value) if is_log else old_value + value
                out[index] = value


@compile_inline
def _load_tile(
    tile: Floats,
    tile_flags: Booleans,
    lane_count: int,
    vector: Floats,
    group_flags: Booleans,
    plan: TransposePlan,
    group_offsets: Integers,
    scale: float,
    is_log: bool,
) -> None:
    """Load the groups of `vector` whose start is flagged, or all if `group_flags` is empty."""
    pitch = lane_count + ROW_PADDING
    zero = -np.inf if is_log else 0.0
    count = 0
    for group in range(len(plan.groups)):
        first_row, offset = plan.groups[group, 0], plan.groups[group, 1]
        is_loaded = group_flags.size == 0 or group_flags[offset]
        for row in plan.group_rows:
            tile_flags[first_row + row] = is_loaded
        group_offsets[count, 0], group_offsets[count, 1] = first_row * pitch, offset
        if is_loaded:
            count += 1
    # Literal arguments would compile another specialisation of the callee.
    is_load, accumulate = np.bool_(True), np.bool_(False)
    _copy_groups(tile, vector, plan, is_load, group_offsets[:count], scale, accumulate, is_log)
    for row in range(len(plan.groups) * plan.group_rows.size):
        lane = 0 if tile_flags[row] else lane_count
        while lane < lane_count and tile[np.uint64(row * pitch + lane)] == zero:
            lane += 1
        tile_flags[row] = lane < lane_count


@compile_inline
def _prepare_store(
    group_offsets: Integers,
    target_flags: Booleans,
    target_start: int,
    tile: Floats,
    tile_flags: Booleans,
    lane_count: int,
    run_length: int,
    plan: TransposePlan,
    include_zero_groups: bool,
    zero: float,
) -> int:
    """Fill `group_offsets` for the row groups to store, and return their number.

    Writes the zero rows of those groups, and flags their runs unless `target_flags` is empty.
    """
    groups, group_rows, run_offsets = plan.groups, plan.group_rows, plan.run_offsets
    run_bits = np.int64(np.log2(run_length))
    pitch = lane_count + ROW_PADDING
    count = 0
    for group in range(len(groups)):
        first_row, offset = groups[group, 0], target_start + groups[group, 1]
        nonzero_count = 0
        for row in group_rows:
            if tile_flags[first_row + row]:
                nonzero_count += 1
        if nonzero_count == 0 and not include_zero_groups:
            continue
        if nonzero_count < group_rows.size:
            for row in group_rows:
                if not tile_flags[first_row + row]:
                    for lane in range(lane_count):
                        tile[np.uint64((first_row + row) * pitch + lane)] = zero
        if target_flags.size:
            for run_offset in run_offsets:
                target_flags[np.uint64((offset + run_offset) >> run_bits)] = True
        group_offsets[count, 0], group_offsets[count, 1] = first_row * pitch, offset
        count += 1
    return count


@compile_inline
def _apply_stage(
    out: Floats,
    out_flags: Booleans,
    source: Floats,
    source_flags: Booleans,
    source_pitch: int,
    lane_count: int,
    blocks: Integers,
    height: int,
    term_rows: Integers,
    table: Floats,
    nonzero_masks: NDArray[np.uint8],
    terms: Integers,
    is_log: bool,
) -> bool:
    """Apply a factor to a tile, and return whether any row is nonzero. `terms` is workspace."""
    is_vectorized = not is_log and lane_count >= _BLOCK_BYTES // out.itemsize // height
    pitch = lane_count + ROW_PADDING
    full_mask = (1 << height) - 1
    tile_mask = 0
    for block in range(len(blocks)):
        first_row, entry = blocks[block, 0], blocks[block, 1]
        term_count = 0
        block_mask = 0  # Bit r is set if row r of the block is nonzero.
        for term in range(term_rows.size):
            source_row = first_row + term_rows[term]
            source_mask = full_mask if source_flags[np.uint64(source_row)] else 0
            term_mask = nonzero_masks[np.uint64(entry)] & source_mask
            # An unconditional write avoids an unpredictable branch.
            terms[np.uint64(term_count), 0] = source_row * source_pitch
            terms[np.uint64(term_count), 1] = entry
            if term_mask:
                term_count += 1
            block_mask |= term_mask
            entry += height
        tile_mask |= block_mask
        for row in range(height):
            out_flags[np.uint64(block * height + row)] = (block_mask >> row) & 1
        if term_count == 0:
            continue
        start = block * height * pitch
        if is_vectorized:
            _compute_block(
                (out, start, pitch, source, lane_count, table, terms, term_count, height)
            )
            continue
        for row in range(height):
            if not (block_mask >> row) & 1:
                continue
            for lane in range(lane_count):
                total = -np.inf if is_log else 0.0
                for term in range(term_count):
                    weight = np.float64(table[np.uint64(terms[term, 1] + row)])
                    value = source[np.uint64(terms[term, 0] + lane)]
                    total = _add_logs(total, weight + value) if is_log else total + weight * value
                out[np.uint64(start + row * pitch + lane)] = total
    return tile_mask != 0


@compile_kernel
def run_pass(
    plan: PassPlan,
    tables: Floats,
    nonzero_masks: NDArray[np.uint8],
    is_log: bool,
    target: Floats,
    target_flags: Booleans,
    source: Floats,
    source_flags: Booleans,
    vector: Floats,
    result: Floats,
    scale: float,
    accumulate: bool,
    tile_buffers: Floats,
    tile_range: tuple[int, int],
    stop: Booleans,
) -> None:
    """Apply all stages of a pass to the tiles in `tile_range`.

    If `source` is empty, the pass reads `vector` times `scale`, with `source_flags` as for
    `_load_tile`. If `target` is empty, it divides by `scale`, and sets `result` or, with
    `accumulate`, adds to it. Bit r of ``nonzero_masks[e]`` is set if ``tables[e + r]`` is nonzero.
    """
    lane_count, run = plan.lane_count, plan.target_lane_count
    load, store = plan.load, plan.store
    lane_bits = np.int64(np.log2(lane_count))
    stage_count = plan.block_heights.size
    zero = -np.inf if is_log else 0.0
    is_first, is_last = source.size == 0, target.size == 0
    is_dense = is_last and not accumulate
    false = np.bool_(False)  # A literal would compile another specialisation of the callee.
    flag_buffers = np.empty((2, plan.max_row_count), np.bool_)
    terms = np.empty((plan.term_rows.size, 2), np.int64)
    offsets = np.empty((plan.max_row_count, 2), np.int64)
    starts = np.empty(stage_count + 2, np.int64)
    for tile_index in range(tile_range[0], tile_range[1]):
        if stop[0]:
            break
        for column in range(starts.size):
            starts[column] = 0
            for bit in range(len(plan.tile_strides)):
                starts[column] += plan.tile_strides[bit, column] * ((tile_index >> bit) & 1)
        source_start, target_start = starts[stage_count], starts[stage_count + 1]

        if is_first:
            tile, flags = tile_buffers[1], flag_buffers[1]
            values, group_flags = vector[source_start:], source_flags[source_start:]
            _load_tile(tile, flags, lane_count, values, group_flags, load, offsets, scale, is_log)
        else:
            tile, flags = source[source_start:], source_flags[source_start >> lane_bits :]
        for stage in range(stage_count):
            table_start = plan.table_starts[stage] + starts[stage]
            out, out_flags = tile_buffers[stage & 1], flag_buffers[stage & 1]
            is_nonzero = _apply_stage(
                out,
                out_flags,
                tile,
                flags,
                lane_count + ROW_PADDING if is_first or stage > 0 else lane_count,
                lane_count,
                plan.blocks[plan.block_starts[stage] : plan.block_starts[stage + 1]],
                plan.block_heights[stage],
                plan.term_rows[plan.term_starts[stage] : plan.term_starts[stage + 1]],
                tables[table_start:],
                nonzero_masks[table_start:],
                terms,
                is_log,
            )
            tile, flags = out, out_flags
            if not is_nonzero:
                for row in range(flags.size):
                    flags[row] = False
                break

        count = _prepare_store(
            offsets, target_flags, target_start, tile, flags, lane_count, run, store, is_dense, zero
        )
        if is_last:
            _copy_groups(result, tile, store, false, offsets[:count], 1 / scale, accumulate, is_log)
        else:
            _copy_groups(target, tile, store, false, offsets[:count], 1.0, false, is_log)
