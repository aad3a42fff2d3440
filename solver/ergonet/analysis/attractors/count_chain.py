"""The recurrent classes of the noiseless dynamics, on the counts of exchangeable units.

With synchronous updates the successors of a state fill a box of counts, so the full graph of S
states can have S² edges. The graph therefore starts with a few edges per state, and the remaining
edges are added only for closed components. A component that stays closed is a recurrent class.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

from ...arrays import Booleans, Integers
from ...errors import TooLarge
from ...linalg.sparse_matrix import MAX_INDEX
from ...model.exchangeable import ExchangeablePartition
from ...model.network import Network
from ...model.recurrence import RecurrentClass
from ...model.states import iterate_batches
from ...model.transitions import compute_log_flips_at_fields, round_to_breakpoints
from ...runtime.communicator import Communicator
from ...runtime.memory import check_memory
from ...solvers.recurrence import MAX_ENUMERATED_TRANSITIONS

_BYTES_PER_STATE = 64
_BYTES_PER_STATE_AND_CLASS = 16


def find_count_attractors(
    network: Network, classes: ExchangeablePartition, comm: Communicator
) -> list[RecurrentClass]:
    """Return the recurrent classes of a `sign` network's chain of counts. Collective."""
    class_count = classes.sizes.size
    required_bytes = classes.state_count * (
        _BYTES_PER_STATE + _BYTES_PER_STATE_AND_CLASS * class_count
    )
    check_memory(
        comm, required_bytes, f"a graph of {classes.state_count:,} states", "use fewer units"
    )
    dynamics = _CountDynamics(network, classes)
    graph, is_branching = dynamics.build_graph()
    while True:
        components = _find_closed_components(graph)
        sources, targets = [], []
        for states in components:
            if network.schedule.is_synchronous and is_branching[states].any():
                exits = np.setdiff1d(dynamics.find_successors(states), states, assume_unique=True)
                sources.append(np.full(exits.size, states[0]))
                targets.append(exits)
        edge_count = sum(map(len, targets))
        if edge_count == 0:
            break
        edges = np.concatenate(sources).astype(np.int32), np.concatenate(targets).astype(np.int32)
        graph = graph + csr_array((np.ones(edge_count), edges), shape=graph.shape)
    result = []
    for states in components:
        period = dynamics.compute_period(states) if is_branching[states].any() else states.size
        result.append(RecurrentClass(states, period))
    return result


def _find_closed_components(graph: csr_array) -> list[Integers]:
    component_count, labels = connected_components(graph, connection="strong")
    source_labels = np.repeat(labels, np.diff(graph.indptr))
    is_closed = np.ones(component_count, dtype=bool)
    is_closed[source_labels[source_labels != labels[graph.indices]]] = False
    states = np.flatnonzero(is_closed[labels])
    states = states[np.argsort(labels[states], kind="stable")]
    return np.split(states, np.flatnonzero(np.diff(labels[states])) + 1)


@dataclass(frozen=True, eq=False)
class _Transitions:
    """The counts after one step, with a row for each source state.

    Counts range from `lower` to `upper`. With synchronous updates, `forced` results if exactly the
    units that cannot stay flip; with sequential updates, it equals the source's counts.
    """

    forced: Integers
    lower: Integers
    upper: Integers
    has_self_loop: Booleans


@dataclass(frozen=True, eq=False)
class _CountDynamics:
    network: Network
    classes: ExchangeablePartition

    def compute_transitions(self, states: Integers) -> _Transitions:
        network, classes = self.network, self.classes
        spins = np.array([-1.0, 1.0])[:, None, None]
        counts = classes.decode_counts(states)
        fields = classes.compute_class_fields(counts) + spins * classes.self_excess
        fields = round_to_breakpoints(network, fields, classes.bounds)
        log_flip, log_stay = compute_log_flips_at_fields(network, fields, spins, classes.alpha)
        unit_counts = np.stack([classes.sizes - counts, counts])
        max_up_flips, max_down_flips = np.where(log_flip > -np.inf, unit_counts, 0)
        min_up_flips, min_down_flips = np.where(log_stay == -np.inf, unit_counts, 0)
        if network.schedule.is_single_unit:
            lower = counts - np.minimum(max_down_flips, 1)
            upper = counts + np.minimum(max_up_flips, 1)
            has_self_loop = (min_up_flips + min_down_flips < classes.sizes).any(axis=1)
            return _Transitions(counts, lower, upper, has_self_loop)
        lower = counts + min_up_flips - max_down_flips
        upper = counts + max_up_flips - min_down_flips
        has_self_loop = ((lower <= counts) & (counts <= upper)).all(axis=1)
        return _Transitions(counts + min_up_flips - min_down_flips, lower, upper, has_self_loop)

    def list_edges(self, states: Integers) -> tuple[Integers, Booleans]:
        """Return the forced successors and their neighbours, and which of those are successors."""
        transitions = self.compute_transitions(states)
        strides = self.classes.encode_counts(np.eye(self.classes.sizes.size, dtype=np.int64))
        targets = (transitions.forced @ strides)[:, None] + np.r_[0, -strides, strides]
        has_forced_edge = transitions.has_self_loop | self.network.schedule.is_synchronous
        can_decrease = transitions.lower < transitions.forced
        can_increase = transitions.upper > transitions.forced
        return targets, np.column_stack([has_forced_edge, can_decrease, can_increase])

    def build_graph(self) -> tuple[csr_array, Booleans]:
        """Return the graph of `list_edges`, and which states have several successors."""
        state_count = self.classes.state_count
        columns = []
        degrees = np.empty(state_count, dtype=np.int32)
        for batch_slice, states in iterate_batches(range(state_count)):
            targets, is_edge = self.list_edges(states)
            degrees[batch_slice] = is_edge.sum(axis=1)
            columns.append(targets[is_edge].astype(np.int32))
        if (edge_count := sum(map(len, columns))) > MAX_INDEX:
            raise TooLarge(f"the graph has {edge_count:,} edges, and the limit is {MAX_INDEX:,}")
        indptr = np.append(0, degrees.cumsum()).astype(np.int32)
        entries = np.ones(edge_count), np.concatenate(columns), indptr
        return csr_array(entries, shape=(state_count, state_count)), degrees > 1

    def find_successors(self, states: Integers) -> Integers:
        """Return all states that can follow one of `states`, sorted."""
        if self.network.schedule.is_single_unit:
            targets, is_edge = self.list_edges(states)
            return np.unique(targets[is_edge])
        is_reached = np.zeros(tuple(self.classes.sizes + 1), dtype=bool)
        transition_count = 0
        for batch_slice, _ in iterate_batches(range(states.size)):
            transitions = self.compute_transitions(states[batch_slice])
            boxes = np.unique(np.stack([transitions.lower, transitions.upper + 1], axis=1), axis=0)
            transition_count += (boxes[:, 1] - boxes[:, 0]).prod(axis=1).sum()
            if transition_count > MAX_ENUMERATED_TRANSITIONS:
                raise TooLarge(
                    f"one recurrent class has more than {MAX_ENUMERATED_TRANSITIONS:g} transitions"
                )
            for starts, stops in boxes.tolist():
                is_reached[tuple(map(slice, starts, stops, strict=True))] = True
            if is_reached.all():
                break
        return np.flatnonzero(is_reached)

    def compute_period(self, states: Integers) -> int:
        """Return the gcd of level(u) + 1 − level(v) over the edges of a breadth-first search."""
        for batch_slice, _ in iterate_batches(range(states.size)):
            if self.compute_transitions(states[batch_slice]).has_self_loop.any():
                return 1
        levels = np.full(states.size, -1)
        levels[0] = level = period = 0
        while (frontier := states[levels == level]).size:
            level += 1
            indices = np.searchsorted(states, self.find_successors(frontier))
            levels[indices[levels[indices] < 0]] = level
            period = math.gcd(period, int(np.gcd.reduce(level - levels[indices])))
        return period
