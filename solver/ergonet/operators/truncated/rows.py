"""The large entries of rows of P, enumerated without forming the rows.

A *deviation* is a mask of units in which a target differs from the dominant transition's. With
synchronous updates, an entry is the dominant one times the odds of each of its deviations. Sorted
by descending odds, the sets of deviations form a tree whose entries decrease along every branch, so
the search stops at the first below the drop tolerance. The dropped entries are summed by branch,
without subtraction. With single-unit updates, a transition has at most one deviation.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numba
import numpy as np

from ...arrays import Floats, Integers
from ...model.network import Network
from ...model.schedules import is_flip_dominant
from ...model.states import encode_states, iterate_batches
from ...model.transitions import compute_log_flips

_INITIAL_CAPACITY = 2**18


class MemoryBudgetExceeded(Exception):
    """The entries or states of a truncation exceed its memory budget."""


@dataclass(frozen=True, eq=False)
class RowBatch:
    """The large entries of the rows in `row_slice`, and the sum of each row's other entries."""

    row_slice: slice
    row_lengths: Integers
    targets: Integers
    probabilities: Floats
    dropped_mass: Floats


class _Trees(NamedTuple):
    """Each row's dominant transition, and its deviations by descending odds."""

    root_targets: Integers
    root_probabilities: Floats
    deviations: Integers
    odds: Floats
    is_synchronous: bool


# Each entry's target, its probability, and the index of its first dropped deviation.
_Workspace = tuple[Integers, Floats, Integers]


def iterate_large_entries(
    network: Network, states: Integers, inverse_tolerances: Floats, max_row_length: float = np.inf
) -> Iterator[RowBatch]:
    """Yield in batches each row's dominant entry and those of at least 1/`inverse_tolerances`.

    A batch is valid until the next. Raises `MemoryBudgetExceeded` instead of enlarging a workspace
    that already exceeds `max_row_length`.
    """
    capacity = _INITIAL_CAPACITY
    targets, probabilities, _ = workspace = _allocate_workspace(capacity)
    for batch_slice, _ in iterate_batches(range(states.size)):
        trees = _build_trees(network, states[batch_slice])
        tolerances = 1 / inverse_tolerances[batch_slice]
        first_row = 0
        while first_row < tolerances.size:
            dropped_mass = np.zeros(tolerances.size - first_row)
            lengths = _enumerate_rows(trees, first_row, tolerances, workspace, dropped_mass)
            if lengths.size:
                start = batch_slice.start + first_row
                entry_count = lengths.sum()
                entries = targets[:entry_count], probabilities[:entry_count]
                row_slice = slice(start, start + lengths.size)
                yield RowBatch(row_slice, lengths, *entries, dropped_mass[: lengths.size])
                first_row += lengths.size
            elif capacity > max_row_length:
                raise MemoryBudgetExceeded
            else:
                capacity *= 2
                targets, probabilities, _ = workspace = _allocate_workspace(capacity)


def sample_dropped_transitions(
    network: Network,
    states: Integers,
    inverse_tolerances: Floats,
    max_row_length: int,
    rng: np.random.Generator,
) -> Integers:
    """Sample for each state the target of a dropped entry. No row may exceed `max_row_length`."""
    uniforms = rng.random((states.size, network.size + 1))
    workspace = _allocate_workspace(max_row_length + 1)
    trees = _build_trees(network, states)
    return _sample_targets(states, trees, 1 / inverse_tolerances, uniforms, workspace)


def _allocate_workspace(capacity: int) -> _Workspace:
    return np.empty(capacity, np.int64), np.empty(capacity), np.empty(capacity, np.int64)


def _build_trees(network: Network, states: Integers) -> _Trees:
    log_flip, log_stay = compute_log_flips(network, states)
    unit_masks = 1 << np.arange(network.size)
    if network.schedule.is_synchronous:
        is_flipped = is_flip_dominant(log_flip, log_stay)
        log_dominant = np.where(is_flipped, log_flip, log_stay)
        odds = np.exp(np.where(is_flipped, log_stay, log_flip) - log_dominant)
        order = np.argsort(-odds, axis=1)
        odds = np.take_along_axis(odds, order, axis=1)
        targets = states ^ encode_states(is_flipped)
        return _Trees(targets, np.exp(log_dominant.sum(axis=1)), unit_masks[order], odds, True)
    probabilities = np.column_stack([np.exp(log_flip), np.exp(log_stay).sum(axis=1)]) / network.size
    order = np.argsort(-probabilities.astype(np.float32), axis=1, kind="stable")
    probabilities = np.take_along_axis(probabilities, order, axis=1)
    masks = np.append(unit_masks, 0)[order]
    deviations = masks[:, 1:] ^ masks[:, :1]
    odds = probabilities[:, 1:] / probabilities[:, :1]
    return _Trees(states ^ masks[:, 0], probabilities[:, 0].copy(), deviations, odds, False)


@numba.njit(cache=True)
def _compute_tail_odds(odds: Floats, is_synchronous: bool) -> Floats:
    """Return at index k the odds of at least one deviation with an index of k or more."""
    tail_odds = np.zeros(odds.size + 1)
    for index in range(odds.size - 1, -1, -1):
        factor = 1 + odds[index] if is_synchronous else 1.0
        tail_odds[index] = odds[index] + factor * tail_odds[index + 1]
    return tail_odds


@numba.njit(cache=True)
def _enumerate_row(trees: _Trees, row: int, tolerance: float, workspace: _Workspace) -> int:
    """Write a row's large entries to `workspace`. Return their number, or 0 if they do not fit."""
    deviations, odds = trees.deviations[row], trees.odds[row]
    targets, probabilities, cursors = workspace
    if not targets.size:
        return 0
    targets[0] = trees.root_targets[row]
    probabilities[0] = trees.root_probabilities[row]
    cursors[0] = 0
    parent, entry_count = 0, 1
    while parent < entry_count:
        target, probability, index = targets[parent], probabilities[parent], cursors[parent]
        while index < odds.size and probability * odds[index] >= tolerance:
            if entry_count == targets.size:
                return 0
            targets[entry_count] = target ^ deviations[index]
            probabilities[entry_count] = probability * odds[index]
            index += 1
            cursors[entry_count] = index if trees.is_synchronous else odds.size
            entry_count += 1
        cursors[parent] = index
        parent += 1
    return entry_count


@numba.njit(cache=True)
def _enumerate_rows(
    trees: _Trees, first_row: int, tolerances: Floats, workspace: _Workspace, dropped_mass: Floats
) -> Integers:
    """Return the lengths of the rows from `first_row` on that fit, and add to `dropped_mass`."""
    targets, probabilities, cursors = workspace
    lengths = np.zeros(dropped_mass.size, np.int64)
    offset = 0
    for index in range(lengths.size):
        row = first_row + index
        free_workspace = targets[offset:], probabilities[offset:], cursors
        lengths[index] = _enumerate_row(trees, row, tolerances[row], free_workspace)
        if not lengths[index]:
            return lengths[:index]
        tail_odds = _compute_tail_odds(trees.odds[row], trees.is_synchronous)
        for entry in range(lengths[index]):
            dropped_mass[index] += probabilities[offset + entry] * tail_odds[cursors[entry]]
        offset += lengths[index]
    return lengths


@numba.njit(cache=True)
def _sample_targets(
    states: Integers, trees: _Trees, tolerances: Floats, uniforms: Floats, workspace: _Workspace
) -> Integers:
    """Sample a dropped branch of each row's tree, and then a nonempty set of its deviations."""
    targets, probabilities, cursors = workspace
    samples = np.empty_like(states)
    tail_odds, branch_cdf = np.empty(0), np.empty(0)
    for row in range(states.size):
        odds = trees.odds[row]
        if row == 0 or states[row] != states[row - 1]:
            length = _enumerate_row(trees, row, tolerances[row], workspace)
            tail_odds = _compute_tail_odds(odds, trees.is_synchronous)
            branch_cdf = np.cumsum(probabilities[:length] * tail_odds[cursors[:length]])
        entry = np.searchsorted(branch_cdf[:-1], uniforms[row, -1] * branch_cdf[-1], side="right")
        samples[row] = targets[entry]
        has_deviated = False
        for index in range(cursors[entry], odds.size):
            # One deviation is certain; after it the others are independent.
            weight = odds[index]
            if trees.is_synchronous and not has_deviated:
                weight *= 1 + tail_odds[index + 1]
            total_weight = 1 + odds[index] if has_deviated else tail_odds[index]
            if uniforms[row, index] * total_weight < weight:
                samples[row] ^= trees.deviations[row, index]
                has_deviated = True
                if not trees.is_synchronous:
                    break
    return samples
