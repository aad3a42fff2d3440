"""Mean-field stability of attractors under noise, and the core of states around each."""

from collections.abc import Iterator

import numpy as np

from ...arrays import Booleans, Floats, Integers
from ...model.exchangeable import ExchangeablePartition
from ...model.network import Network
from ...model.states import iterate_batches
from ...model.transitions import compute_mean_spins
from ...operators.state_spaces import CountSpace, IndexedStateSpace
from .families import LumpedAttractors, build_count_space, find_split_classes

_MEAN_FIELD_STEPS = 60
_PERTURBATION = 1e-3
_ROUNDING_MARGIN = 1e-9


def estimate_radius(network: Network, spins: Floats) -> float:
    """Return the mean Hamming distance from `spins` after iterating the mean field from it."""
    overlap = _iterate_mean_field(network, spins[None])[0] @ spins
    return max((network.size - overlap) / 2, 0) + _ROUNDING_MARGIN


def estimate_core_radii(attractors: LumpedAttractors) -> tuple[Integers, Booleans]:
    """Iterate the mean field from each entry, and return its mean Hamming distance from the entry.

    Also returns which entries are stable. From an unstable entry, whose radius is 0, the mean field
    converges to another entry.
    """
    space = attractors.space
    means, is_stable = _compute_final_means(attractors)
    means = _sort_within_classes(space.classes, means)
    overlaps = np.full(len(attractors), -np.inf)
    for batch_slice, spins in attractors.iterate_spins():
        labels = attractors.labels[batch_slice]
        np.maximum.at(overlaps, labels, (spins * means[labels]).sum(axis=1))
    distances = (space.network.size - overlaps) / 2
    displaced_entries = np.flatnonzero((distances > 0.5) & is_stable)
    if displaced_entries.size:
        for _, spins in attractors.iterate_spins():
            for batch_slice, _ in iterate_batches(range(displaced_entries.size)):
                indices = displaced_entries[batch_slice]
                is_stable[indices] &= (means[indices] @ spins.T).max(axis=1) < overlaps[indices] + 1
    if attractors.is_stochastic.any():
        # Units that vary within a recurrent class would count as displaced even without noise.
        is_constant = attractors.has_constant_count[:, space.classes.labels]
        mismatches = np.where(is_constant, 1 - attractors.decode_first_states() * means, 0.0)
        distances = np.where(attractors.is_stochastic, mismatches.sum(axis=1) / 2, distances)
    radii = np.where(is_stable, np.maximum(distances, 0), 0.0) + _ROUNDING_MARGIN
    return radii.astype(np.int64), is_stable


def label_cores(attractors: LumpedAttractors, radii: Integers) -> Integers:
    """Label each state of `attractors.space` with its unique nearest entry, if within its radius.

    Other states get −1. This is an L1 distance transform, with two passes along each count.
    """
    space = attractors.space
    labels, distances = np.full(space.size, -1), np.full(space.size, space.network.size + 1)
    labels[attractors.states], distances[attractors.states] = attractors.labels, 0
    if not radii.any():
        return labels
    for axis, (grid_labels, grid_distances) in _iterate_axes(space, labels, distances):
        # Changing the count of a fixed split gives a state equally near several family members.
        label_map = np.where(attractors.has_fixed_split[:, axis], -1, np.arange(len(attractors)))
        label_map = np.append(label_map, -1)
        for index in range(1, len(grid_labels)):
            new_labels = label_map[grid_labels[index - 1]]
            new_distances = grid_distances[index - 1] + 1
            is_tied = (new_distances == grid_distances[index]) & (new_labels != grid_labels[index])
            np.copyto(grid_labels[index], -1, where=is_tied)
            np.copyto(grid_labels[index], new_labels, where=new_distances < grid_distances[index])
            np.minimum(grid_distances[index], new_distances, out=grid_distances[index])
    return np.where(distances <= radii[labels], labels, -1)


def transfer_labels(labels: Integers, source: CountSpace, target: IndexedStateSpace) -> Integers:
    """Return the label in `source` of each state of `target`, whose lumping must preserve them."""
    return np.concatenate([labels[source.find_indices(spins)] for spins in target.iterate_spins()])


def _iterate_axes(space: CountSpace, *vectors: Integers) -> Iterator[tuple[int, list[Integers]]]:
    """Yield each class, and views of `vectors` along its count, forwards and then backwards."""
    shape = space.classes.sizes + 1
    for axis, length in enumerate(shape):
        views = [v.reshape(shape[:axis].prod(), length, -1).swapaxes(0, 1) for v in vectors]
        yield axis, views
        yield axis, [view[::-1] for view in views]


def _iterate_mean_field(network: Network, means: Floats) -> Floats:
    is_undamped = network.schedule.is_synchronous and (network.alpha == 1).all()
    synchronous = network.replace(update="parallel", alpha=1.0 if is_undamped else 0.5)
    for _ in range(_MEAN_FIELD_STEPS):
        means = compute_mean_spins(synchronous, means)
    return means


def _compute_final_means(attractors: LumpedAttractors) -> tuple[Floats, Booleans]:
    """Return the mean field's result from each entry, and whether its alternating classes persist.

    A class with inhibitory self-coupling can flip all its units at each step, in any split that
    cancels its field. Symmetry would keep the mean field on that saddle, so it is perturbed, and
    the cycle is stable only if the two groups of the class stay distinct.
    """
    network, first_rows = attractors.space.network, attractors.first_rows
    means = attractors.decode_first_states()
    space = build_count_space(network)
    classes = space.classes
    can_alternate = (
        (classes.self_excess < 0) & (classes.alpha == 1) & network.schedule.is_synchronous
    )
    is_alternating = np.zeros((len(attractors), classes.sizes.size), dtype=bool)
    if can_alternate.any():
        states = np.concatenate([space.find_indices(y) for _, y in attractors.iterate_spins()])
        is_split = np.logical_and.reduceat(find_split_classes(space, states), first_rows)
        is_cycle = (attractors.periods > 1) | ~attractors.is_uniform[first_rows]
        is_alternating = is_split & can_alternate & is_cycle[:, None]
    direction = classes.signs * (1 + classes.labels) / classes.sizes.size
    means[is_alternating.any(axis=1)] += _PERTURBATION * direction
    means = _iterate_mean_field(network, means)
    is_stable = np.ones(len(attractors), dtype=bool)
    for label in np.flatnonzero(is_alternating.any(axis=0)):
        contrast = np.ptp((means * classes.signs)[:, classes.labels == label], axis=1)
        is_stable &= ~is_alternating[:, label] | (contrast > 1)
    return means, is_stable


def _sort_within_classes(classes: ExchangeablePartition, means: Floats) -> Floats:
    """Sort aligned means as `decode_spins` does, which maximises the overlap for fixed counts."""
    aligned = means * classes.signs
    order = np.argsort(4 * classes.labels - aligned, axis=1)  # by class, then by decreasing mean
    aligned[:, np.argsort(classes.labels, kind="stable")] = np.take_along_axis(aligned, order, 1)
    return aligned * classes.signs
