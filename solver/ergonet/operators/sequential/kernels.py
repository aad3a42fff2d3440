"""Host kernels for sums over each state's neighbours, whose indices differ by the bits of a mask.

The sums of one vector block stay in registers. It holds its states' neighbours by the lowest units.
Those by another unit are another vector block, reversed for the last unit if y and −y are lumped.

A factored rate is 1/d, and a division costs more than all other operations. So the terms x/d are
added as fractions, with one division for as many units as keep the denominator in range. Every d
is at least 1, so nothing underflows; and nothing is subtracted.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ...arrays import Floats, Integers
from ...linalg.simd import (
    ArrayArgument,
    VectorBuilder,
    compile_inline,
    compile_kernel,
    define_intrinsic,
    emit_store_fence,
)
from ...runtime.buffers import LINE_BYTES
from ..blocked_product import NEGLIGIBLE_LOG_RATIO
from .rates import LANE_BITS, LANES, FactoredRates

_MAX_CACHED_STATES = 2**20  # Longer outputs are written by streaming stores.
_DIAGONAL_FLAG, _STREAMING_FLAG = 1, 2
_HALO_PREFETCH_DISTANCE, _TABLE_PREFETCH_DISTANCE = 4 * LANES, 32 * LANES


class HaloLayout(NamedTuple):
    """Each unit's mask, the `slots` of a `Halo`, and the state at index 0 of outputs and tables."""

    masks: Integers
    slots: Integers
    block_size: int
    first_state: int


@compile_kernel
def apply_factored_rates(
    output: Floats,
    diagonal: Floats,
    halo: Floats,
    rates: FactoredRates,
    layout: HaloLayout,
    span: tuple[int, int],
) -> None:
    """Set `output` to the sum of `rates` times neighbours, for the vector blocks in `span`.

    Unless it is empty, `diagonal` times each state's own value is added.
    """
    unit_count, block_size = layout.masks.size, layout.block_size
    low, middle, high, intervals, default_division_mask, parity_stride = rates
    starts, checksum = np.empty(unit_count, np.int64), np.empty(LANES)
    flags = _choose_flags(output, diagonal)
    for block in range(span[0] // block_size, -(-span[1] // block_size)):
        start, stop = max(span[0], block * block_size), min(span[1], (block + 1) * block_size)
        reversed_count = _locate_vector_blocks(starts, layout, block)
        block_high = high[block]
        # A huge entry can overflow a numerator, but not if each term is divided immediately.
        for division_mask in (default_division_mask, np.int64(-1)):
            checksum.fill(0.0)
            for state in range(start, stop, LANES):
                destination = output, diagonal, state - layout.first_state, flags
                neighbours = halo, starts, unit_count, reversed_count, state - block * block_size
                factors = state, low, parity_stride, middle, block_high, intervals
                division = division_mask, checksum
                _sum_factored_terms(destination + neighbours + factors + division)
            if np.isfinite(checksum.sum()):
                break
    emit_store_fence(())


@compile_kernel
def apply_tabulated_rates(
    output: Floats,
    diagonal: Floats,
    halo: Floats,
    table: Floats,
    layout: HaloLayout,
    span: tuple[int, int],
    is_log: bool,
) -> None:
    """As `apply_factored_rates`, with a `table` of rates by vector block, unit and lane."""
    _, unit_count, lane_count = table.shape
    block_size = layout.block_size
    starts, terms = np.empty(unit_count, np.int64), np.empty(unit_count)
    flags = _choose_flags(output, diagonal)
    for block in range(span[0] // block_size, -(-span[1] // block_size)):
        start, stop = max(span[0], block * block_size), min(span[1], (block + 1) * block_size)
        if lane_count == LANES and not is_log:
            reversed_count = _locate_vector_blocks(starts, layout, block)
            for state in range(start, stop, LANES):
                destination = output, diagonal, state - layout.first_state, flags
                neighbours = halo, starts, unit_count, reversed_count, state - block * block_size
                _sum_tabulated_terms(destination + neighbours + (table,))
            continue
        locate_neighbours(starts, layout, block)
        for state in range(start, stop):
            index, offset = state - layout.first_state, state - block * block_size
            vector_block, lane = divmod(index, lane_count)
            max_term = -np.inf
            for unit in range(unit_count):
                rate, value = table[vector_block, unit, lane], halo[starts[unit] ^ offset]
                terms[unit] = rate + value if is_log else rate * value
                max_term = max(max_term, terms[unit])
            total = 0.0
            for term in terms:
                if not is_log:
                    total += term
                elif term > max_term - NEGLIGIBLE_LOG_RATIO:
                    total += np.exp(term - max_term)
            if diagonal.size:
                total += diagonal[index] * halo[layout.slots[block] * block_size + offset]
            output[index] = max_term + np.log(total) if is_log else total
    emit_store_fence(())


@compile_inline
def locate_neighbours(starts: Integers, layout: HaloLayout, block: int) -> None:
    """Set `starts` so that the state t of a halo `block` has its neighbours at ``starts ^ t``."""
    masks, slots, block_size, _ = layout
    for unit in range(masks.size):
        slot = slots[block ^ (masks[unit] // block_size)]
        starts[unit] = slot * block_size + masks[unit] % block_size


@compile_inline
def _locate_vector_blocks(starts: Integers, layout: HaloLayout, block: int) -> int:
    """As `locate_neighbours`, for vector blocks. Return 1 if the last unit reverses them, or 0."""
    locate_neighbours(starts, layout, block)
    for unit in range(starts.size):
        starts[unit] &= -LANES
    return layout.masks[-1] & 1


@compile_inline
def _choose_flags(output: Floats, diagonal: Floats) -> int:
    flags = _DIAGONAL_FLAG if diagonal.size else 0
    return flags | _STREAMING_FLAG if output.size > _MAX_CACHED_STATES else flags


@define_intrinsic
def _sum_tabulated_terms(
    code: VectorBuilder,
    output: ArrayArgument,
    diagonal: ArrayArgument,
    index: Any,
    flags: Any,
    halo: ArrayArgument,
    starts: ArrayArgument,
    unit_count: Any,
    reversed_count: Any,
    offset: Any,
    table: ArrayArgument,
) -> None:
    """Set the vector block of `output` at `index`. Its neighbours are at ``starts ^ offset``."""
    builder = code.builder
    sums = code.create_variable(code.create_constant(output, LANES, 0.0))

    def emit_term(unit: Any, values: Any, lane_mask: int) -> None:
        rates = table.offset_by(builder.mul(index, unit_count), builder.mul(unit, unit.type(LANES)))
        _emit_prefetch(rates.offset_by(_TABLE_PREFETCH_DISTANCE))
        sums.set(code.multiply_add(rates.load(LANES), values, sums.get()))

    centre = _emit_neighbour_loop(code, halo, starts, unit_count, reversed_count, offset, emit_term)
    _emit_store(code, output.offset_by(index), diagonal.offset_by(index), flags, centre, sums)


@define_intrinsic
def _sum_factored_terms(
    code: VectorBuilder,
    output: ArrayArgument,
    diagonal: ArrayArgument,
    index: Any,
    flags: Any,
    halo: ArrayArgument,
    starts: ArrayArgument,
    unit_count: Any,
    reversed_count: Any,
    offset: Any,
    state: Any,
    low: ArrayArgument,
    parity_stride: Any,
    middle: ArrayArgument,
    high: ArrayArgument,
    update_intervals: ArrayArgument,
    division_mask: Any,
    checksum: ArrayArgument,
) -> None:
    """As `_sum_tabulated_terms`, from `FactoredRates` with `high` taken at the halo block.

    The sums are also added to `checksum`, which reveals an overflow.
    """
    builder, integer = code.builder, unit_count.type
    zeros, ones = (code.create_constant(output, LANES, value) for value in (0.0, 1.0))
    sums, numerator, denominator = map(code.create_variable, (zeros, zeros, ones))
    middle = middle.offset_by(builder.mul(builder.lshr(offset, integer(LANE_BITS - 1)), unit_count))
    low = low.offset_by(builder.mul(builder.and_(builder.ctpop(state), integer(1)), parity_stride))

    def load_factors(unit: Any, bit: Any) -> tuple[Any, Any]:
        entry = builder.add(builder.add(unit, unit), bit)
        lane_factors = low.offset_by(builder.mul(entry, integer(LANES))).load(LANES)
        return lane_factors, code.broadcast(builder.fmul(middle[entry], high[entry]), LANES)

    def emit_term(unit: Any, values: Any, lane_mask: int) -> None:
        if lane_mask:
            order = [lane + LANES if lane & lane_mask else lane for lane in range(LANES)]
            down, up = load_factors(unit, integer(0)), load_factors(unit, integer(1))
            lane_factors, block_factors = (code.shuffle(order, down[i], up[i]) for i in (0, 1))
        else:
            bit = builder.and_(builder.lshr(state, unit), integer(1))
            lane_factors, block_factors = load_factors(unit, bit)
        intervals = code.broadcast(update_intervals[unit], LANES)
        inverse_rates = code.multiply_add(lane_factors, block_factors, intervals)
        term = builder.fmul(values, denominator.get())
        numerator.set(code.multiply_add(numerator.get(), inverse_rates, term))
        denominator.set(builder.fmul(denominator.get(), inverse_rates))
        with code.if_any_bit(builder.lshr(division_mask, unit), 1):
            sums.set(builder.fadd(sums.get(), builder.fdiv(numerator.get(), denominator.get())))
            numerator.set(zeros)
            denominator.set(ones)

    centre = _emit_neighbour_loop(code, halo, starts, unit_count, reversed_count, offset, emit_term)
    checksum.store(builder.fadd(checksum.load(LANES), sums.get()))
    _emit_store(code, output.offset_by(index), diagonal.offset_by(index), flags, centre, sums)


def _emit_neighbour_loop(
    code: VectorBuilder,
    halo: ArrayArgument,
    starts: ArrayArgument,
    unit_count: Any,
    reversed_count: Any,
    offset: Any,
    emit_term: Callable[[Any, Any, int], None],
) -> Any:
    """Call ``emit_term(unit, values, lane_mask)`` for each unit; return the block's own values.

    `lane_mask` is the unit's bit of the lane index, or 0.
    """
    builder, integer = code.builder, unit_count.type

    def load_neighbours(unit: Any) -> Any:
        return halo.offset_by(builder.xor(starts[unit], offset)).load(LANES)

    centre = load_neighbours(0)
    for unit in range(LANE_BITS):
        order = [lane ^ (1 << unit) for lane in range(LANES)]
        emit_term(integer(unit), code.shuffle(order, centre), 1 << unit)
    stop_unit = builder.sub(unit_count, reversed_count)
    with code.emit_loop(LANE_BITS, stop_unit) as unit:
        prefetch_offset = builder.add(offset, integer(_HALO_PREFETCH_DISTANCE))
        _emit_prefetch(halo.offset_by(builder.xor(starts[unit], prefetch_offset)))
        emit_term(unit, load_neighbours(unit), 0)
    with code.if_any_bit(reversed_count, 1):
        emit_term(stop_unit, code.shuffle([*reversed(range(LANES))], load_neighbours(stop_unit)), 0)
    return centre


def _emit_prefetch(array: ArrayArgument) -> None:
    for offset in range(0, LANES, LINE_BYTES // 8):
        array.offset_by(offset).prefetch()


def _emit_store(
    code: VectorBuilder,
    output: ArrayArgument,
    diagonal: ArrayArgument,
    flags: Any,
    centre: Any,
    sums: Any,
) -> None:
    with code.if_any_bit(flags, _DIAGONAL_FLAG):
        sums.set(code.multiply_add(diagonal.load(LANES), centre, sums.get()))
    with code.if_any_bit(flags, _STREAMING_FLAG):
        output.store_nontemporal(sums.get())
    with code.if_any_bit(code.builder.not_(flags), _STREAMING_FLAG):
        output.store(sums.get())
