"""A proof that every state soon reaches a centre or its spin flip, by Hamming distance alone.

Distances are ranked in *levels*: level 0 is the target, and the distances of level k or above form
an interval. For every state at distance d, the probability of a step into each such interval has
an upper bound. A small chain on the levels with those tails, made monotone, dominates the true
one, so its mean hitting times bound the true ones. No state is sampled or enumerated.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ...arrays import Booleans, Floats, Integers
from ...model.network import Network
from ...model.states import decode_spins
from .field_bounds import ShellFieldBounds, bound_conditionals

_NOISY_FRACTIONS = (1.0, 0.9, 0.8, 0.7, 0.55)
_SUFFICIENT_EXIT_PROBABILITY = 0.01
_MIN_TAIL = 1e-300  # Covers underflow.
_ROUNDING_FACTOR = 1 + 1e-6


@dataclass(frozen=True, eq=False)
class ShellBound:
    """Upper bounds for the levels from 1 up, around the state with the index `centre`.

    Attributes
    ----------
    times
        On the mean hitting time of level 0 from each level. Non-decreasing, and possibly infinite.
    tails
        On the probability of a step from the distance d to each level or above, in row d.
    """

    centre: int
    times: Floats
    tails: Floats


def compute_shell_bound(network: Network, centre: int, includes_spin_flip: bool) -> ShellBound:
    """Return the bound for the target `centre`, with its spin flip if `includes_spin_flip`."""
    unit_count = network.size
    spins = decode_spins(np.array([centre]), unit_count)[0]
    fields = ShellFieldBounds.build(network, spins)
    levels = _assign_levels(fields, includes_spin_flip)
    is_inside = levels >= np.arange(1, levels.max() + 1)[:, None]
    starts = is_inside.argmax(axis=1)
    stops = unit_count + 1 - is_inside[:, ::-1].argmax(axis=1)

    # Flipping the centre turns an upper bound on the next distance into a lower bound.
    min_below, max_above = _bound_next_distances(network, spins, fields)
    flipped_fields = ShellFieldBounds.build(network, -spins)
    min_above, max_below = _bound_next_distances(network, -spins, flipped_fields)[:, ::-1, ::-1]
    tails = np.minimum(max_above[:, starts], max_below[:, stops]) + _MIN_TAIL
    exits = min_below[:, starts] + min_above[:, stops]
    is_slow = exits[np.arange(unit_count + 1), levels - 1] < _SUFFICIENT_EXIT_PROBABILITY
    is_slow &= levels > 0
    if network.schedule.is_synchronous and includes_spin_flip and is_slow.any():
        noise_exits = _bound_exits_by_noise(network, spins, fields, is_slow, starts, stops)
        exits[is_slow] = np.maximum(exits[is_slow], noise_exits)

    # Only the smaller of a probability and its complement has relative accuracy.
    is_small = tails < 0.5
    exits = np.where(is_small, 1 - tails, np.minimum(exits, 0.5))
    tails = np.where(is_small, tails, 1 - exits)
    times = _solve_hitting_times(_build_level_matrix(levels, tails, exits))
    return ShellBound(centre, np.maximum.accumulate(times) * _ROUNDING_FACTOR, tails)


def _assign_levels(fields: ShellFieldBounds, includes_spin_flip: bool) -> Integers:
    """Return the level of each distance.

    With two targets, the highest level is the distance at which the mean field vanishes.
    """
    unit_count = fields.scales.size
    distances = np.arange(unit_count + 1)
    if not includes_spin_flip:
        return distances
    mean_fields = fields.means.mean(axis=1)
    slope = mean_fields[0] - mean_fields[-1]
    fraction = np.clip(mean_fields[0] / slope, 0.05, 0.95) if slope else 0.5
    keys = np.minimum(distances / fraction, distances[::-1] / (1 - fraction))
    return np.unique(keys.round(6), return_inverse=True)[1]


def _bound_agreement(
    network: Network, centre: Floats, lower: Floats, upper: Floats
) -> tuple[Floats, Floats]:
    """As `bound_conditionals`, for any unit's aligned field.

    The first axis is for differing from `centre` and agreeing with it.
    """
    bounds = []
    if (centre > 0).any():
        bounds.append(np.array(bound_conditionals(network, lower, upper)))
    if (centre < 0).any():
        bounds.append(np.array(bound_conditionals(network, -upper, -lower))[:, ::-1])
    return np.min(bounds, axis=0)[0], np.max(bounds, axis=0)[1]


def _bound_next_distances(network: Network, centre: Floats, fields: ShellFieldBounds) -> Floats:
    """Return lower bounds on P(next distance < k), and upper bounds on P(next distance ≥ k).

    Each has a row for the current distance, and a column for k from 0 to N + 1.
    """
    lower = fields.bound_order_statistics()
    upper = np.broadcast_to(fields.upper.max(axis=1)[:, None] + fields.tolerance, lower.shape)
    (_, p_agree), (p_differ, _) = _bound_agreement(network, centre, lower, upper)
    distributions = list(_iterate_dominating_distributions(network, p_differ, p_agree))
    lower_tails = [_sum_lower_tails(pmf)[:, : network.size + 2] for pmf in distributions]
    upper_tails = [_sum_upper_tails(pmf)[:, : network.size + 2] for pmf in distributions]
    return np.array([np.max(lower_tails, axis=0), np.min(upper_tails, axis=0)])


def _iterate_dominating_distributions(
    network: Network, p_differ: Floats, p_agree: Floats
) -> Iterator[Floats]:
    """Yield distributions that dominate the next distance, from sorted bounds on conditionals.

    `p_differ` and `p_agree` are the probabilities that an updated unit differs from the centre and
    agrees with it.
    """
    min_alpha, max_alpha = network.alpha.min(), network.alpha.max()
    if network.schedule.is_synchronous and min_alpha == 1:
        yield _compute_poisson_binomials(p_differ, p_agree)
        return
    distances, units = np.arange(network.size + 1)[:, None], np.arange(network.size)
    is_differing = units < distances
    if network.schedule.is_synchronous:
        # A unit differs next only if its update would, or if it differs now and is not updated.
        yield _compute_poisson_binomials(
            np.hstack([p_differ, np.where(is_differing, 1 - min_alpha, 0)]),
            np.hstack([p_agree, np.where(is_differing, min_alpha, 1)]),
        )

    # The d units that differ now may have the d lowest fields, and so may the N − d others.
    order = np.where(is_differing, units, units - distances)
    p_differ = np.take_along_axis(p_differ, order, axis=1)
    p_agree = np.take_along_axis(p_agree, order, axis=1)
    p_differ = np.where(is_differing, 1 - min_alpha + min_alpha * p_differ, max_alpha * p_differ)
    p_agree = np.where(is_differing, min_alpha * p_agree, 1 - max_alpha + max_alpha * p_agree)
    if network.schedule.is_synchronous:
        yield _compute_poisson_binomials(p_differ, p_agree)
    else:
        births = np.where(is_differing, 0, p_differ).mean(axis=1)
        deaths = np.where(is_differing, p_agree, 0).mean(axis=1)
        diagonal = np.where(is_differing, p_differ, p_agree).mean(axis=1)
        yield np.diag(deaths[1:], -1) + np.diag(diagonal) + np.diag(births[:-1], 1)


def _bound_exits_by_noise(
    network: Network,
    centre: Floats,
    fields: ShellFieldBounds,
    is_selected: Booleans,
    starts: Integers,
    stops: Integers,
) -> Floats:
    """Bound from below the probability of a step to either side of each interval of distances.

    Some units have fields near the mean, and so take each value with a known minimum probability.
    The exit probability is affine in each of these, so it is minimal where all are extreme.
    """
    unit_count = network.size
    mean_fields = fields.means.mean(axis=1)
    deviations = fields.bound_deviations(mean_fields)[is_selected]
    midpoints = mean_fields[is_selected]
    exits = np.zeros((midpoints.size, starts.size))
    for noisy_count in {round(fraction * unit_count) for fraction in _NOISY_FRACTIONS}:
        radii = deviations[:, unit_count - noisy_count]
        minima = _bound_agreement(network, centre, midpoints - radii, midpoints + radii)[0]
        min_p_differ, min_p_agree = network.alpha.min() * minima[:, :, None, None]
        is_agreeing = np.tri(noisy_count + 1, noisy_count, -1, dtype=bool)
        distributions = _compute_poisson_binomials(
            np.where(is_agreeing, min_p_differ, 1 - min_p_agree),
            np.where(is_agreeing, 1 - min_p_differ, min_p_agree),
        )
        offsets = np.arange(unit_count - noisy_count + 1)[:, None]  # From the other units.
        below = _sum_lower_tails(distributions)[..., np.clip(starts - offsets, 0, noisy_count + 1)]
        above = _sum_upper_tails(distributions)[..., np.clip(stops - offsets, 0, noisy_count + 1)]
        exits = np.maximum(exits, (below + above).min(axis=(1, 2)))
    return exits


def _compute_poisson_binomials(successes: Floats, failures: Floats) -> Floats:
    """Return the Poisson binomial distributions of the trials along the last axis."""
    trial_count = successes.shape[-1]
    distributions = np.zeros((*successes.shape[:-1], trial_count + 1))
    distributions[..., 0] = 1
    for trial in range(trial_count):
        shifted = distributions[..., : trial + 1] * successes[..., [trial]]
        distributions[..., : trial + 1] *= failures[..., [trial]]
        distributions[..., 1 : trial + 2] += shifted
    return distributions


def _sum_lower_tails(distributions: Floats) -> Floats:
    """Return P(count < k) at index k, which runs to one past the largest count."""
    return np.cumulative_sum(distributions, axis=-1, include_initial=True)


def _sum_upper_tails(distributions: Floats) -> Floats:
    """Return P(count ≥ k) at index k."""
    return _sum_lower_tails(distributions[..., ::-1])[..., ::-1]


def _build_level_matrix(levels: Integers, tails: Floats, exits: Floats) -> Floats:
    """Return the rows from level 1 up. Each takes the worst distance at or below its level."""
    is_covered = (levels > 0) & (levels <= np.arange(1, levels.max() + 1)[:, None])
    tails = np.where(is_covered[..., None], tails, 0).max(axis=1, initial=0)
    exits = np.where(is_covered[..., None], exits, 1).min(axis=1, initial=1)
    tails = np.maximum.accumulate(tails[:, ::-1], axis=1)[:, ::-1]
    exits = np.minimum.accumulate(exits[:, ::-1], axis=1)[:, ::-1]
    from_tails = -np.diff(tails, axis=1, prepend=1, append=0)
    from_exits = np.diff(exits, axis=1, prepend=0, append=1)
    return np.where(np.insert(tails, 0, 1, axis=1) < 0.5, from_tails, from_exits)


def _solve_hitting_times(rows: Floats) -> Floats:
    """Return the mean times to level 0 by GTH elimination, which does not subtract."""
    level_count = len(rows)
    absorbed, matrix = rows[:, 0].copy(), rows[:, 1:].copy()
    durations = np.ones(level_count)
    times = np.empty(level_count)
    with np.errstate(divide="ignore", over="ignore", invalid="ignore"):
        for level in reversed(range(level_count)):
            pivot = absorbed[level] + matrix[level, :level].sum()
            matrix[level, :level] /= pivot
            durations[level] /= pivot
            matrix[:level, :level] += np.outer(matrix[:level, level], matrix[level, :level])
            absorbed[:level] += matrix[:level, level] * (absorbed[level] / pivot)
            durations[:level] += matrix[:level, level] * durations[level]
        for level in range(level_count):
            times[level] = durations[level] + matrix[level, :level] @ times[:level]
    return np.where(np.isfinite(times), times, np.inf)
