"""Noiseless descents, and seeded random walks of the untruncated chain. Nothing communicates."""

from collections.abc import Callable

import numpy as np

from ...arrays import Booleans, Floats, Integers
from ...errors import ConvergenceError
from ...model.network import Network
from ...model.noiseless import find_successors
from ...model.states import encode_states, iterate_batches
from ...model.transitions import compute_log_flips

SAMPLE_COUNT = 1024
SEARCH_START_COUNT = 4096
_MAX_DESCENT_STEPS = 256  # Every state added to a basin descends, so longer descents take minutes.
_MAX_JUMPS, _MAX_MEAN_JUMPS = 2000, 200  # Per walk.
_MAX_WALK_WEIGHT = 30.0
_SAFETY_FACTOR = 3.0  # Mean times are only sampled.
_MAX_CANDIDATES = 512
_WALKERS_PER_CANDIDATE = 8
_METASTABLE_SWEEPS = 32
_MIN_FREQUENT_START_COUNT = 4


def find_attractor_representatives(
    network: Network, states: Integers, step_count: int = 1
) -> Integers:
    """Return the lowest state of the noiseless attractor to which each state descends.

    States that do not recur within `step_count` steps continue with twice as many.
    """
    if not states.size:
        return states
    if step_count > _MAX_DESCENT_STEPS:
        raise ConvergenceError(
            f"the noiseless dynamics reach no attractor within {2 * _MAX_DESCENT_STEPS} steps, "
            "which a truncation requires; use an exact method, or simulate"
        )
    starts, inverse = np.unique(states, return_inverse=True)
    current, lowest = starts.copy(), starts.copy()
    is_recurrent = np.zeros(starts.size, dtype=bool)
    for batch_slice, _ in iterate_batches(range(starts.size)):
        for _step in range(step_count):
            current[batch_slice] = find_successors(network, current[batch_slice])
            lowest[batch_slice] = np.minimum(lowest[batch_slice], current[batch_slice])
            is_recurrent[batch_slice] |= current[batch_slice] == starts[batch_slice]
    unresolved = current[~is_recurrent]
    lowest[~is_recurrent] = find_attractor_representatives(network, unresolved, 2 * step_count)
    return lowest[inverse]


def trace_cycle(network: Network, state: int) -> Integers:
    """Return the states of the noiseless attractor that contains `state`, in order from it."""
    cycle = [state]
    while (successor := int(find_successors(network, np.array(cycle[-1:]))[0])) != state:
        if len(cycle) > _MAX_DESCENT_STEPS:
            raise ConvergenceError(
                f"the noiseless dynamics do not return to the state {state} within "
                f"{_MAX_DESCENT_STEPS} steps, as rounding decides a transition; change beta "
                "slightly"
            )
        cycle.append(successor)
    return np.array(cycle)


def sample_search_starts(network: Network) -> Integers:
    """Return the weights' sign patterns, whose basins sampling may miss, and random states."""
    weights = network.weights
    patterns = np.vstack([weights, weights.T, network.spin_thresholds, np.ones(network.size)])
    random_states = np.random.default_rng(0).integers(1 << network.size, size=SEARCH_START_COUNT)
    return np.concatenate([encode_states(patterns > 0), encode_states(patterns < 0), random_states])


def find_metastable_attractors(network: Network, states: Integers) -> Integers:
    """Return the attractors in whose basins noisy walks end, most frequent first.

    The walks start at the attractors to which `states` descend.
    """
    attractors = find_attractor_representatives(network, states)
    attractors, start_counts = np.unique(attractors, return_counts=True)
    # Ties create many attractors that the next step leaves, so prefer low exit probabilities.
    exit_keys = _compute_flip_probabilities(network, attractors)[0].sum(axis=1).astype(np.float32)
    priority = np.lexsort((exit_keys, start_counts < _MIN_FREQUENT_START_COUNT))
    walkers = np.repeat(attractors[priority[:_MAX_CANDIDATES]], _WALKERS_PER_CANDIDATE)
    remaining_steps = np.full(walkers.size, _METASTABLE_SWEEPS * compute_update_interval(network))
    rng = np.random.default_rng(1)
    for _ in range(_MAX_JUMPS):
        active = np.flatnonzero(remaining_steps > 0)
        if not active.size:
            break
        targets, exit_probabilities = _sample_jumps(network, walkers[active], rng)
        remaining_steps[active] -= 1 / exit_probabilities
        walkers[active] = np.where(remaining_steps[active] > 0, targets, walkers[active])
    final_attractors = find_attractor_representatives(network, walkers)
    final_attractors, end_counts = np.unique(final_attractors, return_counts=True)
    indices = np.searchsorted(attractors[:-1], final_attractors)
    frequencies = np.where(np.isin(final_attractors, attractors), start_counts[indices], 0)
    order = np.lexsort((-end_counts, -frequencies))
    min_end_count = min(_WALKERS_PER_CANDIDATE // 2, int(end_counts.max()))
    return final_attractors[order][end_counts[order] >= min_end_count]


def compute_update_interval(network: Network) -> float:
    """Return the mean number of steps between two updates of the slowest unit: one sweep."""
    return float((network.size if network.schedule.is_single_unit else 1) / network.alpha.min())


def sample_hitting_times(
    network: Network,
    states: Integers,
    is_target: Callable[[Integers], Booleans],
    rng: np.random.Generator,
    decay_rate: float = 0.0,
) -> tuple[Floats, Integers]:
    """Walk from each of `states` to a target. Return the times and the final states.

    Step n has the weight (1 − `decay_rate`)^−n, as in a distribution that decays at that rate, and
    holding times are replaced by their means. A walk that exceeds the jump limits has an infinite
    time. So does one that far outlasts that distribution, since its region may decay more slowly;
    the other walks are then left unfinished.
    """
    states = states.copy()
    times, weights = np.zeros(states.size), np.ones(states.size)
    active = np.flatnonzero(~is_target(states))
    remaining_jumps = _MAX_MEAN_JUMPS * states.size
    for _ in range(_MAX_JUMPS):
        remaining_jumps -= active.size
        if not active.size or remaining_jumps < 0:
            break
        next_states, exit_rates = _sample_jumps(network, states[active], rng)
        net_rates = exit_rates - decay_rate
        is_diverging = weights[active] * exit_rates >= _MAX_WALK_WEIGHT * (net_rates - 1e-100)
        if is_diverging.any():
            active = active[is_diverging]
            break
        times[active] += weights[active] / net_rates
        weights[active] *= exit_rates / net_rates
        states[active] = next_states
        active = active[~is_target(next_states)]
    times[active] = np.inf
    return times, states


def estimate_mean_time(sampled_times: Floats, other_times: Floats) -> float:
    """Estimate conservatively the mean from which `sampled_times` were drawn.

    Events too rare for the sample are assigned the longest time in either array.
    """
    max_time = max(sampled_times.max(initial=1), other_times.max(initial=1))
    return float(_SAFETY_FACTOR * (sampled_times.sum() + max_time) / SAMPLE_COUNT)


def _compute_flip_probabilities(network: Network, states: Integers) -> tuple[Floats, Floats]:
    """Return each unit's probability of flipping first in index order, and after another unit."""
    log_flip, log_stay = compute_log_flips(network, states)
    if network.schedule.is_single_unit:
        return np.exp(log_flip) / network.size, np.zeros_like(log_flip)
    log_first_flip = log_flip.copy()
    log_first_flip[:, 1:] += log_stay[:, :-1].cumsum(axis=1)
    return np.exp(log_first_flip), np.exp(log_flip)


def _sample_jumps(
    network: Network, states: Integers, rng: np.random.Generator
) -> tuple[Integers, Floats]:
    """Return a step of the embedded jump chain from each state, and the exit probabilities."""
    first_flip, later_flip = _compute_flip_probabilities(network, states)
    cdf = first_flip.cumsum(axis=1)
    quantiles = rng.random((states.size, 1)) * cdf[:, -1:]
    first_units = (cdf[:, :-1] <= quantiles).sum(axis=1, keepdims=True)
    units = np.arange(network.size)
    is_later_flip = (units > first_units) & (rng.random(later_flip.shape) < later_flip)
    flip_masks = encode_states((units == first_units) | is_later_flip)
    return states ^ flip_masks, np.maximum(cdf[:, -1], 1e-200)
