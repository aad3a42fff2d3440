"""The contraction order, the sliced variables and the fusion of factors, from the connectivity.

An entry of P is a product of factors, each a function of a few binary *variables*, its *scope*.
Variable j < N is unit j before the step, and N + i is unit i after it. The intermediate tensor
depends on the new units introduced so far and on the old units that a later factor reads. A
*sliced* variable is held fixed, and the contraction is repeated for each of its values.

Consecutive factors are multiplied into one *stage*, and consecutive stages are applied in one
*pass* over memory. A stage that replaces k old units by k new ones takes 2^k multiplications per
entry, so fusion helps only while traversing a tile costs more than the arithmetic. A pass has as
many stages as keep its tiles in the cache.

All decisions use exact arithmetic, so that all ranks make the same ones.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from ...arrays import Booleans

Variables = frozenset[int]
Passes = tuple[tuple[range, ...], ...]  # For each pass, the factor indices of each of its stages.

MIN_LANE_BITS = 6  # Shorter rows cost more than they gain from a faster cache level.
MAX_ROW_BITS = 8
_BEAM_WIDTH = 48
_MAX_SEARCHED_DENSITY = 0.7  # With denser connectivity, all orders cost about the same.
_MAX_SLICED_COST_RATIO = 0.9  # Slicing for load balance must reduce the cost per rank this far.
_MAX_EXCHANGED_VARIABLES = 4  # that a stage introduces or sums out
_MAX_STAGE_VARIABLES = 12  # so that a stage's table stays in the cache

# Costs on one core. An entry counts once for each read or write.
_MULTIPLICATION_PICOSECONDS = 55
_STAGE_ENTRY_PICOSECONDS = 100
_PASS_ENTRY_PICOSECONDS = 450
_PASS_OVERHEAD_PICOSECONDS = 25_000_000


@dataclass(frozen=True)
class ContractionOrder:
    """The scopes of the factors in their order of application, their fusion and the slicing."""

    unit_count: int
    scopes: tuple[Variables, ...]
    sliced_variables: tuple[int, ...]
    max_tensor_size: int
    slices_per_rank: int
    passes: Passes
    slice_seconds: float

    @property
    def old_variables(self) -> range:
        return range(self.unit_count)

    @property
    def new_variables(self) -> range:
        return range(self.unit_count, 2 * self.unit_count)


def find_live_variables(
    scopes: Sequence[Variables], source: Iterable[int], target: Iterable[int], sliced: Iterable[int]
) -> list[Variables]:
    """Return the variables of the intermediate tensor before each factor, and after the last."""
    defined = [frozenset(source)]
    required = [frozenset(target)]
    for forward_scope, backward_scope in zip(scopes, reversed(scopes), strict=True):
        defined.append(defined[-1] | forward_scope)
        required.append(required[-1] | backward_scope)
    return [(a & b).difference(sliced) for a, b in zip(defined, reversed(required), strict=True)]


def plan_contraction_order(
    dependencies: Booleans, max_tensor_size: int, rank_count: int
) -> ContractionOrder:
    """Order the factors and slice variables; ``dependencies[i, j]`` is true if unit i reads j."""
    unit_count = len(dependencies)
    scopes = [frozenset([unit]) for unit in np.flatnonzero(~dependencies.any(axis=0)).tolist()]
    for unit in _search_unit_order(dependencies):
        scopes.append(frozenset([*np.flatnonzero(dependencies[unit]).tolist(), unit_count + unit]))
    tensors = find_live_variables(scopes, range(unit_count), range(unit_count, 2 * unit_count), ())

    # New units come first, to win ties: sparse vectors unbalance the slices of an old unit.
    candidates = range(2 * unit_count - 1, -1, -1)
    is_live = np.array([[variable in tensor for tensor in tensors] for variable in candidates])
    sizes = np.ldexp(1.0, is_live.sum(axis=0))
    sliced: list[int] = []
    slices_per_rank = 1
    while is_live.any():
        next_slices_per_rank = math.ceil(2 ** (len(sliced) + 1) / rank_count)
        sliced_sizes = np.where(is_live, sizes / 2, sizes)
        best = int(sliced_sizes.sum(axis=1).argmin())
        cost = slices_per_rank * sizes.sum()
        sliced_cost = next_slices_per_rank * sliced_sizes[best].sum()
        if sizes.max() <= max_tensor_size and sliced_cost > _MAX_SLICED_COST_RATIO * cost:
            break
        sizes, slices_per_rank = sliced_sizes[best], next_slices_per_rank
        is_live[best] = False
        sliced.append(candidates[best])
    fusion = _plan_fusion(scopes, [tensor.difference(sliced) for tensor in tensors])
    slicing = tuple(sliced), int(sizes.max()), slices_per_rank
    return ContractionOrder(unit_count, tuple(scopes), *slicing, *fusion)


def _search_unit_order(dependencies: Booleans) -> list[int]:
    """Return the order in which to introduce the new units, by beam search.

    A tensor's size depends only on the set of introduced units, so only the cheapest order of each
    set is retained.
    """
    unit_count = len(dependencies)
    if dependencies.mean() > _MAX_SEARCHED_DENSITY:
        return list(range(unit_count))
    unit_bits = 1 << np.arange(unit_count)
    reader_masks = unit_bits @ dependencies
    # An orbit's representative has few high units at +1, so their tensors are mostly skipped zeros.
    discounts = np.arange(unit_count) ** 2 / 2**16
    pending_masks = unit_bits.sum(keepdims=True)
    costs = np.zeros(1)
    orders = np.empty((1, 0), np.int64)
    for introduced_count in range(1, unit_count + 1):
        parents, units = np.nonzero(pending_masks[:, None] & unit_bits)
        by_cost = np.argsort(costs[parents], kind="stable")
        child_masks = (pending_masks[parents] ^ unit_bits[units])[by_cost]
        pending_masks, cheapest = np.unique(child_masks, return_index=True)
        parents, units = parents[by_cost[cheapest]], units[by_cost[cheapest]]
        reader_counts = np.bitwise_count(pending_masks[:, None] & reader_masks)
        is_live = reader_counts > 0
        sizes = np.ldexp(1 - is_live @ discounts, introduced_count + is_live.sum(axis=1))
        costs = costs[parents] + sizes
        # Old units with few pending readers are summed out soon.
        shrinkage = 2 + 2 * (reader_counts == 1).sum(axis=1) + (reader_counts == 2).sum(axis=1)
        remaining_costs = 16 * sizes / shrinkage
        beam = np.argsort(costs + remaining_costs, kind="stable")[:_BEAM_WIDTH]
        pending_masks, costs = pending_masks[beam], costs[beam]
        orders = np.column_stack([orders[parents[beam]], units[beam]])
    return orders[0].tolist()


def _plan_fusion(scopes: Sequence[Variables], tensors: Sequence[Variables]) -> tuple[Passes, float]:
    """Return the fastest passes and their time per slice in seconds, by dynamic programming."""
    sizes = [1 << len(tensor) for tensor in tensors]
    stage_costs = _compute_stage_costs(scopes, tensors)

    # Both tables map the end of a range of factors to its minimum cost and its stage boundaries.
    best_prefixes: dict[int, tuple[int, tuple[tuple[int, ...], ...]]] = {0: (0, ())}
    for start in range(len(scopes)):
        prefix_cost, prefix_passes = best_prefixes[start]
        best_passes: dict[int, tuple[int, tuple[int, ...]]] = {start: (0, (start,))}
        unread = tensors[start]
        for end in range(start + 1, len(tensors)):
            unread -= scopes[end - 1]
            row_bits = max(map(len, tensors[start : end + 1])) - len(tensors[start] & tensors[end])
            has_short_rows = len(unread) < min(MIN_LANE_BITS, len(tensors[start]) // 2)
            if (row_bits > MAX_ROW_BITS or has_short_rows) and end > start + 1:
                break
            best_passes[end] = min(
                (best_passes[stage_start][0] + stage_cost, (*best_passes[stage_start][1], end))
                for stage_start, stage_cost in stage_costs[end].items()
                if stage_start >= start
            )
            compute_cost, boundaries = best_passes[end]
            memory_cost = _PASS_ENTRY_PICOSECONDS * (sizes[start] + sizes[end])
            cost = prefix_cost + compute_cost + memory_cost + _PASS_OVERHEAD_PICOSECONDS
            candidate = cost, (*prefix_passes, boundaries)
            best_prefixes[end] = min(candidate, best_prefixes.get(end, candidate))
    picoseconds, pass_boundaries = best_prefixes[len(scopes)]
    passes = tuple(tuple(range(*span) for span in pairwise(ends)) for ends in pass_boundaries)
    return passes, picoseconds / 1e12


def _compute_stage_costs(
    scopes: Sequence[Variables], tensors: Sequence[Variables]
) -> list[dict[int, int]]:
    """Return the cost of each admissible stage of factors ``start:end``, at ``[end][start]``."""
    costs: list[dict[int, int]] = [{} for _ in tensors]
    for start, before in enumerate(tensors):
        for end, after in enumerate(tensors[start + 1 :], start + 1):
            summed_count = len(before - after)
            is_too_large = (
                max(summed_count, len(after - before)) > _MAX_EXCHANGED_VARIABLES
                or len(frozenset().union(*scopes[start:end])) > _MAX_STAGE_VARIABLES
            )
            if is_too_large and end > start + 1:
                break
            compute_cost = _MULTIPLICATION_PICOSECONDS * 2 ** (len(after) + summed_count)
            memory_cost = _STAGE_ENTRY_PICOSECONDS * (2 ** len(before) + 2 ** len(after))
            costs[end][start] = compute_cost + memory_cost
    return costs
