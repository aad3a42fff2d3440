"""The division of each pass into tiles, and the memory layouts of the tensors between passes.

A *layout* lists a tensor's variables, starting with the one that varies fastest. A *run* is a
prefix of a layout, whose entries are contiguous.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise, takewhile
from typing import NamedTuple

import numpy as np

from ...arrays import Floats, Integers
from .factors import Factor, compute_offsets, compute_strides
from .kernels import ELEMENTWISE, MAX_BLOCK_BITS, ROW_PADDING, SQUARE_BITS, PassPlan, TransposePlan
from .order import MIN_LANE_BITS, Variables, find_live_variables

TILE_BITS = 14  # Smaller tiles are extended by unchanged variables, which lengthens their runs.
_MAX_LANE_BITS = 8
_MIN_RESULT_RUN_BITS = 5


@dataclass(frozen=True, eq=False)
class SlicePlan:
    """The passes that contract one slice.

    Attributes
    ----------
    passes, log_tables, source_sizes
        For each pass: its plan, the concatenated tables of its factors, and its source's size.
    slice_count
        The number of slices.
    has_overlapping_slices
        Whether several slices contribute to one entry of the result.
    input_group_mask
        The bits of an index into the input vector that vary within a row group of the first pass.
    """

    passes: list[PassPlan]
    log_tables: list[Floats]
    source_sizes: list[int]
    slice_count: int
    has_overlapping_slices: bool
    input_group_mask: int


class _ArrayAccess(NamedTuple):
    """The layout of an array, and the run in which a pass reads or writes it."""

    layout: Sequence[int]
    run: Sequence[int]


def plan_slice(
    factors: Sequence[Factor],
    stage_counts: Sequence[int],
    source: range,
    target: range,
    sliced: Sequence[int],
) -> SlicePlan:
    """Plan passes of `stage_counts` factors, from a vector over `source` to one over `target`."""
    scopes = [frozenset(factor.variables) for factor in factors]
    all_tensors = find_live_variables(scopes, source, target, sliced)
    spans = list(pairwise(accumulate(stage_counts, initial=0)))
    lanes_by_pass = _choose_lanes(scopes, all_tensors, spans, source, target)
    input_run = _take_prefix(source[:SQUARE_BITS], all_tensors[0])

    passes: list[PassPlan] = []
    log_tables: list[Floats] = []
    source_sizes: list[int] = []
    target_layout = list(target)
    for index, (start, end) in reversed(list(enumerate(spans))):
        lanes = lanes_by_pass[index]
        tensors = all_tensors[start : end + 1]
        is_first, is_last = index == 0, index == len(spans) - 1
        if is_last:
            target_run = _take_prefix(target_layout[:_MIN_RESULT_RUN_BITS], tensors[-1])
        else:
            target_run = lanes_by_pass[index + 1]
        # The outer variables index the tiles.
        outer = (tensors[0] & tensors[-1]).difference(lanes, target_run)
        if is_first:
            outer = outer.difference(input_run)
        extension_bits = max(TILE_BITS - _count_max_variables(tensors, outer), 0)
        outer = outer.difference([v for v in target_layout if v in outer][:extension_bits])
        if is_last:
            target_run = _take_prefix(target_layout, tensors[-1] - outer)
        rows = _sort_by_last_use(tensors[0].difference(lanes, outer), tensors)
        # Tiles are visited in the memory order of the input vector or of the target.
        tiles = sorted(outer, key=(source if is_first else target_layout).index)
        source_layout = [*lanes, *rows, *tiles]
        load = _ArrayAccess(source, input_run) if is_first else _ArrayAccess(source_layout, lanes)
        store = _ArrayAccess(target_layout, target_run)
        plan, log_table = _plan_pass(
            factors[start:end], tensors, lanes, rows, tiles, sliced, load, store
        )
        passes.insert(0, plan)
        log_tables.insert(0, log_table)
        source_sizes.insert(0, 1 << len(source_layout))
        target_layout = source_layout
    has_overlap = any(variable in source for variable in sliced)
    group_mask = sum(1 << source.index(variable) for variable in {*lanes_by_pass[0], *input_run})
    return SlicePlan(passes, log_tables, source_sizes, 1 << len(sliced), has_overlap, group_mask)


def _count_max_variables(tensors: Sequence[Variables], excluded: Variables) -> int:
    """The deviation flag is not counted, since the rows that it adds are mostly zero."""
    return max(sum(v >= 0 for v in tensor - excluded) for tensor in tensors)


def _sort_by_last_use(variables: Variables, tensors: Sequence[Variables]) -> list[int]:
    """Sort `variables` by when they are summed out, so that rows are read sequentially."""
    last_uses = {variable: index for index, tensor in enumerate(tensors) for variable in tensor}
    return sorted(variables, key=lambda variable: (last_uses[variable], variable))


def _take_prefix(layout: Sequence[int], allowed: Variables) -> list[int]:
    return list(takewhile(allowed.__contains__, layout))


def _choose_lanes(
    scopes: Sequence[Variables],
    tensors: Sequence[Variables],
    spans: Sequence[tuple[int, int]],
    source: range,
    target: range,
) -> list[list[int]]:
    """Choose each pass's lanes, if possible among the variables within the previous pass's tile."""
    lanes_by_pass = []
    previous_low, target_low = list(source[:SQUARE_BITS]), list(target[:SQUARE_BITS])
    in_tile = frozenset(source[:_MAX_LANE_BITS])
    for start, end in spans:
        unread = tensors[start].difference(*scopes[start:end])
        row_bits = _count_max_variables(tensors[start : end + 1], tensors[start] & tensors[end])
        lane_bits = min(TILE_BITS - row_bits, len(unread & in_tile), _MAX_LANE_BITS)
        candidates = sorted(unread, key=lambda v: (v not in in_tile, v not in target, v))
        lanes = candidates[: max(lane_bits, MIN_LANE_BITS)]
        # A square swaps only corresponding bits, so a variable must not move among the lowest bits.
        unconstrained = [v for v in lanes if v not in previous_low + target_low]
        low_lanes: list[int] = []
        for preferred in zip(previous_low, target_low, strict=False):
            available = [v for v in preferred if v in lanes and v not in low_lanes]
            if available:
                low_lanes.append(available[0])
            elif unconstrained:
                low_lanes.append(unconstrained.pop(0))
        lanes_by_pass.append([*low_lanes, *(v for v in lanes if v not in low_lanes)])
        previous_low = low_lanes if len(low_lanes) == SQUARE_BITS else target_low
        in_tile = (tensors[end] - tensors[start]).union(lanes)
    return lanes_by_pass


def _plan_pass(
    factors: Sequence[Factor],
    tensors: Sequence[Variables],
    lanes: list[int],
    rows: list[int],
    tiles: list[int],
    sliced: Sequence[int],
    load: _ArrayAccess,
    store: _ArrayAccess,
) -> tuple[PassPlan, Floats]:
    """Return the plan and the log tables of a pass over the variables `lanes`, `rows`, `tiles`."""
    load_plan = _plan_transpose(lanes, rows, load)
    max_row_bits = len(rows)
    log_tables, all_strides, blocks, term_rows, block_heights = [], [], [], [], []
    for factor, (before, after) in zip(factors, pairwise(tensors), strict=True):
        summed = sorted(before - after)
        introduced = sorted(after - before, reverse=True)
        # Rows that differ in the deviation flag share few terms.
        block = [v for v in introduced if v >= 0][:MAX_BLOCK_BITS]
        table_layout = [*block, *summed, *(v for v in factor.variables if v not in block + summed)]
        table_strides, row_strides = compute_strides(table_layout), compute_strides(rows)
        rows = [*introduced, *_sort_by_last_use(after.intersection(rows), tensors)]
        max_row_bits = max(max_row_bits, len(rows))
        log_tables.append(factor.broadcast_to(table_layout).log_values)
        all_strides.append(table_strides)
        blocks.append(_compute_offset_pairs(rows[len(block) :], row_strides, table_strides))
        term_rows.append(compute_offsets(summed, row_strides))
        block_heights.append(1 << len(block))

    all_strides += [compute_strides(load.layout), compute_strides(store.layout)]
    tile_strides = [[strides.get(v, 0) for strides in all_strides] for v in (*tiles, *sliced)]
    plan = PassPlan(
        lane_count=1 << len(lanes),
        target_lane_count=1 << len(store.run),
        tile_count=1 << len(tiles),
        max_row_count=1 << max_row_bits,
        tile_strides=np.array(tile_strides, dtype=np.int64).reshape(-1, len(all_strides)),
        table_starts=np.cumsum([0, *map(len, log_tables)]),
        block_starts=np.cumsum([0, *map(len, blocks)]),
        term_starts=np.cumsum([0, *map(len, term_rows)]),
        block_heights=np.array(block_heights),
        blocks=np.concatenate(blocks),
        term_rows=np.concatenate(term_rows),
        load=load_plan,
        store=_plan_transpose(lanes, rows, store),
    )
    return plan, np.concatenate(log_tables)


def _plan_transpose(lanes: list[int], rows: list[int], array: _ArrayAccess) -> TransposePlan:
    """Plan the copy between a tile over `lanes` and `rows`, and `array`."""
    array_strides, row_strides = compute_strides(array.layout), compute_strides(rows)
    pitch = (1 << len(lanes)) + ROW_PADDING
    tile_strides = compute_strides(lanes) | {v: pitch * row_strides[v] for v in rows}
    within_group = sorted({*lanes, *array.run}, key=array_strides.__getitem__)
    across_groups = sorted(set(rows).difference(array.run), key=array_strides.__getitem__)

    # The variables along a vector on one side index the vectors on the other side.
    tile_low, array_low = lanes[:SQUARE_BITS], list(array.run[:SQUARE_BITS])
    across_squares = [v for v in within_group if v not in tile_low + array_low]
    shared_bits = [bit for bit, v in enumerate(tile_low) if array_low[bit : bit + 1] == [v]]
    has_full_vectors = len(tile_low) == len(array_low) == SQUARE_BITS
    are_shared_bits_aligned = len({*tile_low} & {*array_low}) == len(shared_bits)
    if has_full_vectors and are_shared_bits_aligned and len(shared_bits) <= len(across_squares):
        swap_mask = sum(1 << bit for bit in range(SQUARE_BITS) if bit not in shared_bits)
        for bit in shared_bits:  # Any other variable can index the vectors.
            tile_low[bit] = array_low[bit] = across_squares.pop(0)
    else:
        swap_mask = ELEMENTWISE
        tile_low, array_low = [], []
        across_squares = within_group
    tile_vector_offsets = compute_offsets(array_low, tile_strides)
    return TransposePlan(
        groups=_compute_offset_pairs(across_groups, row_strides, array_strides),
        group_rows=compute_offsets([v for v in array.run if v in rows], row_strides),
        run_offsets=compute_offsets(within_group[len(array.run) :], array_strides),
        square_offsets=_compute_offset_pairs(across_squares, tile_strides, array_strides),
        vector_offsets=np.array([tile_vector_offsets, compute_offsets(tile_low, array_strides)]),
        swap_mask=swap_mask,
    )


def _compute_offset_pairs(variables: Sequence[int], *all_strides: dict[int, int]) -> Integers:
    return np.column_stack([compute_offsets(variables, strides) for strides in all_strides])
