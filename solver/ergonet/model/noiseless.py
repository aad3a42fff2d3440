"""The deterministic map that a network follows without noise, and the cycles of any map."""

import numba
import numpy as np

from ..arrays import Floats, Integers, get_namespace, is_on_gpu, move_like
from .network import Network
from .states import decode_spins, encode_states
from .transitions import compute_log_flips, find_dominant_transitions

# The rounding of a scaled field depends on the other states in its batch, and must not break a tie.
_PRIORITY_RTOL = 1e-10
_MIN_SIMULTANEOUS_ALPHA = 0.75
_UNVISITED, _ON_PATH = -1, -2


def find_successors(network: Network, states: Integers) -> Integers:
    """Return each state's most probable successor, given that some unit is updated.

    Units whose field opposes them flip. Rarely updated units seldom flip together, so of those only
    the most probable flips, or the first of equally probable ones. A random tie counts as staying.
    """
    spins = decode_spins(states, network.size)
    scaled_fields = network.conditionals.compute_scaled_fields(spins)
    is_opposed = spins * scaled_fields < 0
    if network.tie == "up":
        is_opposed |= (scaled_fields == 0) & (spins < 0)
    is_simultaneous = (network.alpha > _MIN_SIMULTANEOUS_ALPHA) & network.schedule.is_synchronous
    is_flipped = is_opposed & move_like(is_simultaneous, states)
    if not is_simultaneous.all():
        alpha = move_like(network.alpha, states)
        priority = np.where(is_opposed, alpha * (2 - 1 / (1 + np.abs(scaled_fields))), 0.0)
        is_maximal = priority >= (1 - _PRIORITY_RTOL) * priority.max(axis=1, keepdims=True)
        is_first = get_namespace(states).arange(network.size) == is_maximal.argmax(axis=1)[:, None]
        is_flipped |= is_first & is_opposed & ~is_flipped.any(axis=1, keepdims=True)
    return states ^ encode_states(is_flipped)


def estimate_exit_transitions(network: Network, states: Integers) -> tuple[Integers, Floats]:
    """Return each successor with its noisiest unit flipped, and the log rate of any deviation.

    The rate is that of nondominant transitions, per mean time between two updates of a unit.
    """
    update_rate = network.alpha.mean() * network.schedule.get_selection_probability(network.size)
    noisiest_units = np.minimum(*compute_log_flips(network, states)).argmax(axis=1)
    _, _, log_remainders = find_dominant_transitions(network, states)
    targets = find_successors(network, states) ^ (1 << noisiest_units)
    return targets, log_remainders - np.log(update_rate)


@numba.njit(cache=True, nogil=True)
def label_cycles(successors: Integers, representatives: Integers) -> Integers:
    """Return for each state the lowest state of the cycle that it converges to."""
    labels = np.full(successors.size, -1)
    for start in range(successors.size):
        state = start
        while representatives[start] == start and labels[state] < 0:
            labels[state] = start
            state = successors[state]
    return labels[representatives]


def find_cycle_representatives(successors: Integers) -> Integers:
    """Return for each state the state on its cycle whose trajectory merges with its own.

    Two states have the same representative if they reach the same cycle in the same phase.
    """
    if is_on_gpu(successors):
        return _find_representatives_by_doubling(successors)
    return _find_representatives_by_tracing(successors)


def _find_representatives_by_doubling(successors: Integers) -> Integers:
    """Square the map until its image stops shrinking; it then permutes the states of the cycles."""
    xp = get_namespace(successors)
    power, previous_size = successors, successors.size
    while True:
        is_in_image = xp.zeros(successors.size, dtype=bool)
        is_in_image[power] = True
        image_size = int(is_in_image.sum())
        if image_size == previous_size:
            break
        power = power[power]
        previous_size = image_size
    cycle_states = np.flatnonzero(is_in_image)
    inverse = np.empty_like(power)
    inverse[power[cycle_states]] = cycle_states
    return inverse[power]


@numba.njit(cache=True, nogil=True)
def _find_representatives_by_tracing(successors: Integers) -> Integers:
    state_count = successors.size
    representatives = np.full(state_count, _UNVISITED)
    predecessors = np.empty(state_count, dtype=np.int64)  # Defined only on the cycles.
    path = np.empty(state_count, dtype=np.int64)
    for start in range(state_count):
        path_length = 0
        state = start
        while representatives[state] == _UNVISITED:
            representatives[state] = _ON_PATH
            path[path_length] = state
            path_length += 1
            state = successors[state]
        while representatives[state] == _ON_PATH:  # The path has closed a new cycle.
            path_length -= 1
            member = path[path_length]
            representatives[member] = member
            predecessors[successors[member]] = member
        for index in range(path_length - 1, -1, -1):
            member = path[index]
            representatives[member] = predecessors[representatives[successors[member]]]
    return representatives
