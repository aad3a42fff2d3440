"""Partitions of the states that are meant to give each metastable set its own aggregate."""

from dataclasses import dataclass

import numpy as np

from ...arrays import Booleans, Floats, Integers, move_to_host
from ...linalg.partition import Partition
from ...model.noiseless import find_cycle_representatives, label_cycles
from ...operators.base import LOG_METASTABLE_EXIT, AggregableOperator
from ...runtime.communicator import Communicator

_SPLIT_COUNT = 3
_LOG_UNSTABLE_EXIT = np.log(0.6)  # An attractor with this exit probability needs no aggregate.


@dataclass(frozen=True, eq=False)
class InitialPartition:
    """A partition, the local states on its attractors, and whether any of those is metastable."""

    partition: Partition
    on_attractor: Booleans
    is_low_noise: bool


def partition_by_basins(operator: AggregableOperator) -> InitialPartition:
    """Aggregate the states by their noiseless attractor. Collective."""
    layout, costs, xp = operator.layout, operator.cost_model, operator.layout.xp
    if costs.max_aggregate_count == 1:
        return InitialPartition(
            Partition.create_trivial(layout), layout.create_full(1, bool), False
        )
    successors = layout.allgather(operator.find_successors())
    representatives = find_cycle_representatives(successors)
    on_attractor = representatives == xp.arange(layout.size)
    cycle_states = np.flatnonzero(on_attractor)
    exit_targets, log_exits = operator.estimate_exit_transitions(move_to_host(cycle_states))
    log_exits = log_exits.astype(np.float32)  # Ranks must agree on the order, however they round.
    is_low_noise = bool(log_exits.min() < LOG_METASTABLE_EXIT)

    # The host arrays below are indexed like `cycle_states`. A cycle's label is its first index.
    cycle_indices = np.cumsum(on_attractor) - 1
    own_indices = np.arange(cycle_states.size)
    cycle_labels = label_cycles(move_to_host(cycle_indices[successors[cycle_states]]), own_indices)
    cycle_exits = _compute_cycle_exits(log_exits, cycle_labels)
    max_count = costs.cheap_aggregate_count if is_low_noise or costs.aggregates_at_high_noise else 1
    if is_low_noise and (cycle_exits < _LOG_UNSTABLE_EXIT).sum() > max_count:
        # Merge the cycles that their most probable exits connect.
        exit_sources = np.flatnonzero(log_exits == cycle_exits[cycle_labels])
        exit_indices = move_to_host(cycle_indices[representatives[exit_targets[exit_sources]]])
        next_cycles = cycle_labels.copy()
        next_cycles[cycle_labels[exit_sources]] = cycle_labels[exit_indices]
        cycle_labels = label_cycles(next_cycles, find_cycle_representatives(next_cycles))
        cycle_exits = np.where(cycle_labels == own_indices, cycle_exits, np.inf)
        max_count = costs.max_aggregate_count // 2
    candidates = np.flatnonzero(cycle_exits < np.inf)
    free_count = min(costs.free_aggregate_count, costs.cheap_aggregate_count)
    count = min(max((cycle_exits < _LOG_UNSTABLE_EXIT).sum(), free_count), max_count)
    selected = np.sort(candidates[np.argsort(cycle_exits[candidates], kind="stable")[:count]])
    # The other cycles join the most stable one, and start empty. An aggregate of their own would
    # pass the inflow of each on to the others, and overestimate those for many iterations.
    aggregates = np.full(cycle_states.size, cycle_exits[selected].argmin())
    aggregates[selected] = np.arange(selected.size)
    on_attractor[cycle_states] = xp.asarray(np.isin(cycle_labels, selected))
    local_indices = cycle_indices[layout.get_local_entries(representatives)]
    partition = Partition(xp.asarray(aggregates[cycle_labels])[local_indices], selected.size)
    return InitialPartition(partition, layout.get_local_entries(on_attractor).copy(), is_low_noise)


def refine_partition(partition: Partition, indicator: Floats, comm: Communicator) -> Partition:
    """Split by the value of `indicator` the aggregates within which it varies most. Collective."""
    xp, labels = comm.xp, partition.labels.astype(np.int64)
    extremes = xp.full((2, partition.count), -np.inf)
    xp.maximum.at(extremes[0], labels, indicator)
    xp.maximum.at(extremes[1], labels, -indicator)
    maxima, minima = comm.max(extremes) * [[1], [-1]]
    spans = maxima - minima
    spans[spans <= 0.05 * spans.max()] = np.inf
    fractions = (indicator - partition.prolong(minima)) / partition.prolong(spans)
    levels = np.minimum((fractions * _SPLIT_COUNT).astype(np.int64), _SPLIT_COUNT - 1)
    labels = labels * _SPLIT_COUNT + levels
    is_used = xp.zeros(partition.count * _SPLIT_COUNT, dtype=np.int64)
    is_used[labels] = 1
    is_used = comm.max(is_used)
    return Partition(xp.asarray(is_used.cumsum() - 1)[labels], int(is_used.sum()))


def _compute_cycle_exits(log_exits: Floats, cycle_labels: Integers) -> Floats:
    """Return each cycle's largest log exit probability at its label, and ∞ elsewhere."""
    maxima = np.full(cycle_labels.size, -np.inf, dtype=log_exits.dtype)
    np.maximum.at(maxima, cycle_labels, log_exits)
    return np.where(cycle_labels == np.arange(cycle_labels.size), maxima, np.inf)
