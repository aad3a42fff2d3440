"""The graph of possible transitions: its recurrent classes and its one-way edges.

In a synchronous step some units must flip, some cannot, and the others are free, so the successors
of a state form a subcube: its *origin* with any subset of a *mask* of free units set. With
single-unit updates they form a star: the origin is the state, the mask has the units that can
flip, and bit N of the mask marks a self-loop. The search runs on a bipartite graph, from each state
to its successor set and from each distinct set to its members. Its edges are never stored.

Other schedules use the dense matrix.
"""

from dataclasses import dataclass

import numba
import numpy as np

from ..arrays import Booleans, Integers
from ..runtime.signals import run_interruptibly
from .network import Network
from .states import encode_states, iterate_batches
from .transitions import compute_log_flips

CLASS_SEARCH_BYTES_PER_STATE = 200
_MIN_INTERRUPTIBLE_STATES = 2**13
_MAX_STAR_SIZE = 64


@dataclass(frozen=True, eq=False)
class RecurrentClass:
    """A closed set of states, each of which is reachable from all the others.

    Attributes
    ----------
    states
        The state indices, in ascending order.
    period
        The greatest common divisor of the lengths of its cycles.
    """

    states: Integers
    period: int


def find_recurrent_classes(network: Network) -> list[RecurrentClass]:
    """Return the recurrent classes, in the order of their lowest states."""
    if network.conditionals.is_positive:
        return [RecurrentClass(np.arange(1 << network.size), 1)]
    if network.schedule.has_standard_form:
        classes = _find_classes_of_successor_sets(network)
    else:
        classes = _find_classes_of_matrix(network)
    return sorted(classes, key=lambda recurrent_class: recurrent_class.states[0])


def mark_successors(network: Network, states: Integers, is_marked: Booleans) -> None:
    """Set `is_marked` at every successor of `states`. Self-loops may be omitted."""
    if not network.schedule.has_standard_form:
        is_marked |= _build_adjacency_rows(network, states).any(axis=0)
        return
    origins, masks = divmod(np.unique(_compute_set_keys(network, states)), 2 << network.size)
    if network.schedule.is_synchronous:
        _mark_subcubes(origins, masks, is_marked)
        return
    for bit in 1 << np.arange(network.size):
        is_marked[origins ^ (masks & bit)] = True


def has_one_way_transition(network: Network, states: Integers, is_closed: bool = True) -> bool:
    """Return whether a transition from the sorted `states` is possible, but its reverse is not.

    If `is_closed`, their successors are included, as these are absent only because their
    probabilities underflowed. Otherwise only transitions within `states` count.
    """
    is_single_unit = network.schedule.is_single_unit
    all_units = (1 << network.size) - 1
    while True:
        flip_masks, stay_masks = np.empty((2, states.size), dtype=np.int64)
        for batch_slice, _ in iterate_batches(range(states.size)):
            log_flip, log_stay = compute_log_flips(network, states[batch_slice])
            flip_masks[batch_slice] = encode_states(log_flip > -np.inf)
            stay_masks[batch_slice] = encode_states(log_stay > -np.inf)
        if states.size > all_units and ((flip_masks & stay_masks) == all_units).all():
            return False
        new_states = _search_one_way_edge(states, flip_masks, stay_masks, is_single_unit, is_closed)
        if new_states is None:
            return True
        if not new_states.size:
            return False
        states = np.union1d(states, new_states)


def _build_adjacency_rows(network: Network, states: Integers) -> Booleans:
    return network.schedule.build_log_rows(network.conditionals, states) > -np.inf


def _find_classes_of_matrix(network: Network) -> list[RecurrentClass]:
    from scipy.sparse import csgraph

    adjacency = _build_adjacency_rows(network, np.arange(1 << network.size))
    _, labels = csgraph.connected_components(adjacency, connection="strong")
    has_exit = (adjacency & (labels[:, None] != labels)).any(axis=1)
    classes = []
    for label in np.setdiff1d(labels, labels[has_exit]):
        states = np.flatnonzero(labels == label)
        edges = adjacency[np.ix_(states, states)]
        levels = csgraph.shortest_path(edges, unweighted=True, indices=0).astype(np.int64)
        sources, targets = np.nonzero(edges)
        period = np.gcd.reduce(levels[sources] + 1 - levels[targets])
        classes.append(RecurrentClass(states, int(period)))
    return classes


def _find_classes_of_successor_sets(network: Network) -> list[RecurrentClass]:
    state_count = 1 << network.size
    keys = _compute_set_keys(network, np.arange(state_count))
    distinct_keys, set_indices = np.unique(keys, return_inverse=True)
    origins, masks = divmod(distinct_keys, 2 * state_count)
    is_closed = np.ones(state_count + origins.size, dtype=np.bool_)
    periods = np.zeros(is_closed.size, dtype=np.int64)
    arguments = set_indices, origins, masks, network.schedule.is_single_unit, is_closed, periods
    is_small = state_count < _MIN_INTERRUPTIBLE_STATES
    roots = run_interruptibly(_find_strong_components, *arguments, is_inline=is_small)

    recurrent = np.flatnonzero(is_closed[roots[:state_count]])
    recurrent = recurrent[np.argsort(roots[recurrent], kind="stable")]
    members = np.split(recurrent, np.flatnonzero(np.diff(roots[recurrent])) + 1)
    # One transition is two edges of the bipartite graph.
    return [RecurrentClass(states, int(periods[roots[states[0]]]) // 2) for states in members]


def _compute_set_keys(network: Network, states: Integers) -> Integers:
    """Return each state's successor set as origin · 2^(N + 1) + mask."""
    keys = np.empty(states.size, dtype=np.int64)
    for batch_slice, _ in iterate_batches(range(states.size)):
        batch = states[batch_slice]
        origins, masks = network.schedule.encode_successors(network.conditionals, batch)
        keys[batch_slice] = origins * (2 << network.size) + masks
    return keys


@numba.njit(cache=True)
def _mark_subcubes(origins: Integers, masks: Integers, is_marked: Booleans) -> None:
    for origin, mask in zip(origins, masks):  # noqa: B905
        is_marked[origin] = True
        subset = mask
        while subset:
            is_marked[origin | subset] = True
            subset = (subset - 1) & mask


@numba.njit(cache=True, nogil=True)
def _find_strong_components(
    set_indices: Integers,
    origins: Integers,
    masks: Integers,
    is_single_unit: bool,
    is_closed: Booleans,
    periods: Integers,
) -> Integers:
    """Return each node's root by Tarjan's algorithm; set `is_closed` and `periods` at the roots."""
    state_count = set_indices.size
    node_count = state_count + origins.size
    preorder = np.full(node_count, -1)
    lowlink = np.empty(node_count, dtype=np.int64)
    levels = np.zeros(node_count, dtype=np.int64)
    roots = np.full(node_count, -1)
    # The subset of the mask that identifies a node's next edge, or −1 after its last edge.
    cursors = np.concatenate((np.zeros(state_count, dtype=np.int64), masks))
    path = np.empty(node_count, dtype=np.int64)
    stack = np.empty(node_count, dtype=np.int64)
    visited_count = stack_size = 0

    for start in range(state_count):
        depth = 0 if preorder[start] < 0 else -1
        path[0] = start
        while depth >= 0:
            node = path[depth]
            if preorder[node] < 0:
                preorder[node] = lowlink[node] = visited_count
                levels[node] = depth
                stack[stack_size] = node
                visited_count += 1
                stack_size += 1
            subset = cursors[node]
            if subset >= 0:
                if node < state_count:
                    target = state_count + set_indices[node]
                    next_subset = -1
                elif is_single_unit:
                    lowest_bit = subset & -subset
                    target = origins[node - state_count] ^ (lowest_bit % state_count)
                    next_subset = subset ^ lowest_bit if subset != lowest_bit else -1
                else:
                    target = origins[node - state_count] | subset
                    next_subset = (subset - 1) & masks[node - state_count] if subset else -1
                if preorder[target] < 0:  # Descend, and process this edge again on return.
                    depth += 1
                    path[depth] = target
                    continue
                if roots[target] >= 0:
                    is_closed[node] = False
                else:
                    lowlink[node] = min(lowlink[node], lowlink[target])
                    if periods[node] != 2:  # The minimum in a bipartite graph.
                        periods[node] = np.gcd(periods[node], levels[node] + 1 - levels[target])
                cursors[node] = next_subset
                continue
            while lowlink[node] == preorder[node] and roots[node] < 0:
                stack_size -= 1
                member = stack[stack_size]
                roots[member] = node
                is_closed[node] &= is_closed[member]
                periods[node] = np.gcd(periods[node], periods[member])
            depth -= 1
    return roots


@numba.njit(cache=True)
def _search_one_way_edge(
    states: Integers,
    flip_masks: Integers,
    stay_masks: Integers,
    is_single_unit: bool,
    is_closed: bool,
) -> Integers | None:
    """Return None if there is a one-way edge, and otherwise some successors outside `states`."""
    new_states = np.empty(states.size if is_closed else 0, dtype=np.int64)
    new_count = 0
    for source in range(states.size):
        forced = 0 if is_single_unit else flip_masks[source] & ~stay_masks[source]
        subset = free = flip_masks[source] & ~forced
        # If the subcube is larger than `states`, iterate over `states` instead.
        scans_states = not is_closed and not is_single_unit and _exceeds_size(free, states.size)
        for iteration in range(states.size + _MAX_STAR_SIZE):
            change = subset & -subset if is_single_unit else subset | forced
            if scans_states:
                change = states[source] ^ states[iteration % states.size]
                if change & ~flip_masks[source] or forced & ~change:
                    continue
            target = np.searchsorted(states[:-1], states[source] ^ change)
            if states[target] == states[source] ^ change:
                target_forced = 0 if is_single_unit else flip_masks[target] & ~stay_masks[target]
                if change & ~flip_masks[target] or target_forced & ~change:
                    return None
            elif new_count < new_states.size:
                new_states[new_count] = states[source] ^ change
                new_count += 1
            if not subset:
                break
            subset = (subset - 1) & (subset if is_single_unit else free)
    return new_states[:new_count]


@numba.njit(cache=True)
def _exceeds_size(mask: int, size: int) -> bool:
    """Return whether the subcube with the free units of `mask` has more than `size` states."""
    while mask and size:
        mask &= mask - 1
        size >>= 1
    return not size
