"""Reductions of a network by its dependency graph."""

import numpy as np

from ..arrays import Floats, Integers
from .network import Network


def remove_feedforward_units(network: Network) -> tuple[Network | None, Floats]:
    """Return the subnetwork in or upstream of a feedback loop (None if empty), and the others' α.

    With synchronous updates, if no unit depends on unit j, P is block triangular: its eigenvalues
    are those of the other units' chain, and the same times 1 − α_j. Removing such units repeatedly
    removes the defective eigenvalues that they cause, which floating-point eigensolvers miss.
    """
    is_retained = network.schedule.find_feedback_units(network.conditionals)
    if not is_retained.any():
        return None, network.alpha
    subnetwork = network if is_retained.all() else network.extract_subnetwork(is_retained)
    return subnetwork, network.alpha[~is_retained]


def label_components(network: Network) -> Integers:
    """Return the index of each unit's independent component, in the order of their first units."""
    if not network.schedule.has_standard_form:  # The selection of units may couple the components.
        return np.zeros(network.size, dtype=np.int64)
    # A breadth-first search, because importing scipy.sparse.csgraph takes 0.1 s.
    is_adjacent = (network.weights != 0) | (network.weights.T != 0)
    labels = np.full(network.size, -1)
    while (labels < 0).any():
        label = labels.max() + 1
        frontier = np.arange(network.size) == (labels < 0).argmax()
        while frontier.any():
            labels[frontier] = label
            frontier = is_adjacent[frontier].any(axis=0) & (labels < 0)
    return labels
