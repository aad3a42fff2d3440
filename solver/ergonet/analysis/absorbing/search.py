"""Depth-first branch and bound over the spins. A partial state has 0 for each *free* unit.

An assigned unit's *slack* is its largest attainable margin minus its minimum margin. The unit is
*active* while some assignment of the free units would violate that minimum. Slacks are exact
integers; deductions in single precision allow for its rounding error.
"""

from typing import NamedTuple

import numba
import numpy as np

from ...arrays import Floats, Integers
from .constraints import BIN_COUNT, Constraints

_MAX_DESCENT_STEPS = 8
_MIN_TOTAL_VIOLATION = 1e-4  # Below this, the relaxation counts as feasible.
_FORCING_THRESHOLD = 0.50001  # ½, plus a bound on the rounding error
_INFEASIBLE = -1  # a sentinel value of the queue length
# These kernels allocate nothing, and reference counting would dominate their run time.
_jit_without_nrt = numba.njit(cache=True, fastmath=True, error_model="numpy", _nrt=False)  # type: ignore[call-overload]


class _Node(NamedTuple):
    """The current partial state, and workspace."""

    spins: np.ndarray
    fields: Integers  # from the assigned units
    free_norms: Integers  # the L1 norm of the couplings from the free units
    slacks: Integers
    queue: Integers  # units that are assigned, but not yet included in `fields`
    active_units: Integers
    required_inputs: Floats  # what the free units must add to each active unit's margin
    scores: np.ndarray  # rows: the scores for +1 and for −1, and the branching score
    point: np.ndarray  # the iterate of the linear relaxation
    direction: np.ndarray
    free_mask: np.ndarray


def search_subtrees(
    constraints: Constraints, roots: np.ndarray, depths: Integers, max_effort: int, max_states: int
) -> tuple[np.ndarray, np.ndarray, Integers, int]:
    """Search below the partial states `roots`, last first, until either limit is reached.

    Returns the feasible full states, the unexplored roots, their depths (numbers of branching
    decisions), and the effort: approximately the number of updates and tests of a unit's bounds.
    """
    unit_count = roots.shape[1]
    solutions = np.empty((max_states, unit_count), dtype=np.int8)
    stack = np.empty((unit_count + 1, unit_count), dtype=np.int8)  # the deferred branches
    stack_depths = np.empty(unit_count + 1, dtype=np.int64)
    solution_count, root_count, stack_size, effort = _run_search(
        constraints, roots, depths, max_effort, solutions, stack, stack_depths
    )
    roots = np.concatenate((roots[:root_count], stack[:stack_size]))
    depths = np.concatenate((depths[:root_count], stack_depths[:stack_size]))
    return solutions[:solution_count], roots, depths, effort


@numba.njit(cache=True, nogil=True)
def _run_search(
    constraints: Constraints,
    roots: np.ndarray,
    depths: Integers,
    max_effort: int,
    solutions: np.ndarray,
    stack: np.ndarray,
    stack_depths: Integers,
) -> tuple[int, int, int, int]:
    """Return the numbers of valid rows in `solutions`, `roots` and `stack`, and the effort."""
    root_count, unit_count = roots.shape
    stack_sums = np.empty((unit_count + 1, 2, unit_count), dtype=np.int64)
    stack_units = np.empty(unit_count + 1, dtype=np.int64)
    spins = np.empty(unit_count, dtype=np.int8)
    integers = np.empty((5, unit_count), dtype=np.int64)
    fields, free_norms, queue = integers[0], integers[1], integers[3]
    vectors = np.zeros((6, constraints.rows.shape[1]), dtype=np.float32)
    workspace = np.empty(unit_count), vectors[:3], vectors[3], vectors[4], vectors[5]
    node = _Node(spins, fields, free_norms, integers[2], queue, integers[4], *workspace)
    solution_count = effort = stack_size = 0
    while effort < max_effort and solution_count < len(solutions) and stack_size + root_count > 0:
        if stack_size:
            stack_size -= 1
            depth = stack_depths[stack_size]
            queue[0], queue_length = stack_units[stack_size], 1
            for unit in range(unit_count):
                spins[unit] = stack[stack_size, unit]
                fields[unit] = stack_sums[stack_size, 0, unit]
                free_norms[unit] = stack_sums[stack_size, 1, unit]
        else:
            root_count -= 1
            depth = depths[root_count]
            queue_length = 0
            for unit in range(unit_count):
                spins[unit] = roots[root_count, unit]
                fields[unit], free_norms[unit] = -constraints.offsets[unit], 0
                if spins[unit] != 0:
                    queue[queue_length] = unit
                    queue_length += 1
            for source in range(unit_count):
                for unit in range(unit_count):
                    free_norms[unit] += abs(constraints.columns[source, unit])
            effort += unit_count * unit_count
        while queue_length != _INFEASIBLE:
            queue_length, active_count, pass_count = _drain_queue(constraints, node, queue_length)
            if queue_length == 0:
                queue_length, branch_unit = _score_free_units(constraints, node, active_count)
                if queue_length == 0 and branch_unit < unit_count:
                    queue_length, step_count = _solve_relaxation(constraints, node, active_count)
                    pass_count += step_count * (4 + active_count // 2)
            effort += (pass_count + active_count // 2) * unit_count
            if queue_length:
                continue
            if branch_unit == unit_count:
                for unit in range(unit_count):
                    solutions[solution_count, unit] = spins[unit]
                solution_count += 1
                break
            depth += 1
            for unit in range(unit_count):
                stack[stack_size, unit] = spins[unit]
                stack_sums[stack_size, 0, unit] = fields[unit]
                stack_sums[stack_size, 1, unit] = free_norms[unit]
            spin = 1 if node.scores[0, branch_unit] >= node.scores[1, branch_unit] else -1
            spins[branch_unit], stack[stack_size, branch_unit] = spin, -spin
            stack_depths[stack_size], stack_units[stack_size] = depth, branch_unit
            stack_size += 1
            queue[0], queue_length = branch_unit, 1
    return solution_count, root_count, stack_size, effort


@_jit_without_nrt
def _drain_queue(constraints: Constraints, node: _Node, queue_length: int) -> tuple[int, int, int]:
    """Add the queued units and those they imply to the fields, then test each unit's margin.

    Returns the number of newly forced units or `_INFEASIBLE`, the number of active units, and the
    number of passes over the units.
    """
    spins, fields, free_norms, queue = node.spins, node.fields, node.free_norms, node.queue
    indptr, min_margins = constraints.implication_indptr, constraints.min_margins
    head = 0
    while head < queue_length:
        source = queue[head]
        head += 1
        literal = 2 * source + np.int64(spins[source] > 0)
        for index in range(indptr[literal], indptr[literal + 1]):
            implied_literal = constraints.implied_literals[index]
            unit, spin = implied_literal >> 1, 2 * (implied_literal & 1) - 1
            if spins[unit] == -spin:
                return _INFEASIBLE, 0, head
            if spins[unit] == 0:
                spins[unit], queue[queue_length] = spin, unit
                queue_length += 1
        sign_mask = np.int64(spins[source]) >> 1  # all bits set for −1
        for unit in range(spins.size):
            coupling = constraints.columns[source, unit]
            fields[unit] += (coupling ^ sign_mask) - sign_mask
            free_norms[unit] -= abs(coupling)

    total_cost = 0.0
    queue_length = active_count = 0
    for unit in range(spins.size):
        slack_down = free_norms[unit] - fields[unit] - min_margins[0, unit]
        slack_up = free_norms[unit] + fields[unit] - min_margins[1, unit]
        if spins[unit] == 0:
            if min(slack_down, slack_up) < 0:
                spins[unit] = 1 if slack_down < 0 else -1
                queue[queue_length] = unit
                queue_length += 1
            continue
        bit = np.int64(spins[unit] > 0)
        node.slacks[unit] = slack = slack_up if bit else slack_down
        if slack < 0:
            return _INFEASIBLE, 0, head + 2
        bin_index = int(min(slack * constraints.bin_scales[bit, unit], BIN_COUNT - 1))
        total_cost += constraints.costs[bit, unit, bin_index]
        node.active_units[active_count] = unit  # Stored unconditionally, to avoid a branch.
        active_count += 1 if slack < 2 * free_norms[unit] else 0
    if total_cost > 1:
        queue_length = _INFEASIBLE
    return queue_length, active_count, head + 4


@_jit_without_nrt
def _score_free_units(constraints: Constraints, node: _Node, active_count: int) -> tuple[int, int]:
    """Assign each free unit whose other spin would exceed the slack of an active unit.

    Returns their number and the branching unit, or N if no unit is free. That is the unit on which
    the active units depend most, weighted by its number of implications.
    """
    spins, scores = node.spins, node.scores
    rows, indptr = constraints.rows, constraints.implication_indptr
    for source in range(rows.shape[1]):
        scores[0, source] = scores[1, source] = scores[2, source] = 0
    for index in range(active_count):
        unit = node.active_units[index]
        scale = np.float32(spins[unit] / (node.slacks[unit] * constraints.row_scales[unit] + 1e-6))
        for source in range(rows.shape[1]):
            slack_fraction = scale * rows[unit, source]
            scores[0, source] = max(scores[0, source], slack_fraction)
            scores[1, source] = max(scores[1, source], -slack_fraction)
            scores[2, source] += abs(slack_fraction * scale)
    best_score, branch_unit = -1.0, spins.size
    queue_length = 0
    for unit in range(spins.size):
        if spins[unit]:
            continue
        if max(scores[0, unit], scores[1, unit]) > _FORCING_THRESHOLD:
            spins[unit] = 1 if scores[0, unit] > scores[1, unit] else -1
            node.queue[queue_length] = unit
            queue_length += 1
        score = (scores[2, unit] + 1e-9) * (2 + indptr[2 * unit + 2] - indptr[2 * unit])
        if score > best_score:
            best_score, branch_unit = score, unit
    return queue_length, branch_unit


@_jit_without_nrt
def _solve_relaxation(constraints: Constraints, node: _Node, active_count: int) -> tuple[int, int]:
    """Relax the free spins to [−1, 1], and minimise the squared violations by projected gradients.

    The violations are the multipliers of a surrogate constraint, in which opposite coefficients of
    a free unit cancel. Returns the number of units that it forces or `_INFEASIBLE`, and the number
    of descent steps.
    """
    spins, point, direction, free_mask = node.spins, node.point, node.direction, node.free_mask
    rows, row_scales = constraints.rows, constraints.row_scales
    unit_count, padded_count = rows.shape
    zero, one = np.float32(0), np.float32(1)
    for unit in range(unit_count):
        free_mask[unit] = spins[unit] == 0
        point[unit] *= free_mask[unit]
    for index in range(active_count):
        unit = node.active_units[index]
        node.required_inputs[index] = (node.free_norms[unit] - node.slacks[unit]) * row_scales[unit]
    for step_count in range(1, _MAX_DESCENT_STEPS + 1):
        for source in range(padded_count):
            direction[source] = 0
        surrogate_slack = squared_violation = total_violation = 0.0
        for index in range(active_count):
            unit = node.active_units[index]
            free_input = zero
            for source in range(padded_count):
                free_input += rows[unit, source] * point[source]
            violation = node.required_inputs[index] - spins[unit] * free_input
            if violation > 0:
                surrogate_slack -= violation * node.required_inputs[index]
                squared_violation += violation * violation
                total_violation += violation
                multiplier = np.float32(violation * spins[unit])
                for source in range(padded_count):
                    direction[source] += multiplier * rows[unit, source]
        if total_violation < _MIN_TOTAL_VIOLATION:
            return 0, step_count
        rounding_bound = 4e-7 * (unit_count + 4) * np.sqrt(unit_count) * total_violation
        surrogate_slack += rounding_bound
        squared_norm = l1_norm = zero
        for source in range(padded_count):
            direction[source] *= free_mask[source]
            magnitude = abs(direction[source])
            l1_norm += magnitude
            is_movable = point[source] * direction[source] < magnitude
            squared_norm += magnitude * magnitude if is_movable else zero
        surrogate_slack += l1_norm
        if surrogate_slack < 0:
            return _INFEASIBLE, step_count
        half_slack = np.float32(surrogate_slack / 2)
        has_forced_unit = False
        for source in range(padded_count):
            has_forced_unit |= abs(direction[source]) > half_slack
        if has_forced_unit:
            queue_length = 0
            for unit in range(unit_count):
                if abs(direction[unit]) > half_slack:
                    spins[unit] = 1 if direction[unit] > 0 else -1
                    node.queue[queue_length] = unit
                    queue_length += 1
            return queue_length, step_count
        step_size = np.float32(squared_violation / (squared_norm + 1e-3 * squared_violation))
        for source in range(padded_count):
            point[source] = min(max(point[source] + step_size * direction[source], -one), one)
    return 0, _MAX_DESCENT_STEPS
