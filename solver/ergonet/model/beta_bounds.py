"""The β at which a pattern is stable: Zaharie's bounds, and the exact minimum."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np

from ..arrays import EPSILON, Floats
from ..errors import ConvergenceError, InputError
from .network import MAX_SCALED_FIELD, Network, validate_network
from .patterns import parse_patterns
from .responses.base import BUILT_IN, is_piecewise_monotone
from .responses.parsing import parse_response
from .self_transitions import compute_log_budget, compute_log_costs
from .transitions import compute_scaled_fields, round_to_breakpoints
from .validation import parse_integer

_MAX_SUBDIVISIONS = 50_000
_SUBDIVISION_POINTS = 17
_RTOL = 16 * EPSILON


def beta_bound(units: int, probability: float = 0.9, response: Any = "logistic") -> float:
    """Return Zaharie's K: the scaled field at which all units stay with the given probability.

    With q = probability^(1/N) it is K1 = ln(q/(1 − q)) for ``"logistic"``, half of that for
    ``"tanh"``, and K2 = −ln(2(1 − q)) for ``"laplace"``. An orthogonal Hebb pattern ξ without
    thresholds has P(ξ, ξ) > `probability` exactly when β > K.

    Parameters
    ----------
    units
        The number of units, N.
    probability
        The required self-transition probability, in (0, 1].
    response
        ``"logistic"``, ``"tanh"`` or ``"laplace"``.
    """
    log_stay = math.log(_parse_probability(probability)) / parse_integer(units, "units", 1)
    log_flip = math.log(-math.expm1(log_stay)) if log_stay else -math.inf
    response = parse_response(response)
    if response.tanh_rate:
        return (log_stay - log_flip) / (2 * response.tanh_rate)
    if response is BUILT_IN["laplace"]:
        return -math.log(2) - log_flip if log_stay > log_flip else math.log(2) + log_stay
    raise InputError(
        f"the bound is for tanh, logistic and laplace, not {response.name}; use memory_beta"
    )


def sufficient_beta(network: Network, patterns: Any, probability: float = 0.9) -> Floats:
    """Return K / min ξ_i u_i(ξ) for each pattern ξ, or ∞ where that margin is not positive.

    Any larger β gives P(ξ, ξ) > `probability`. For orthogonal Hebb patterns this is
    K / (1 − max ξ_i θ_i), which corrects Zaharie's K + max θ_i.

    Parameters
    ----------
    network, patterns, probability
        As for `memory_beta`. The response must be one that `beta_bound` accepts.
    """
    validate_network(network).schedule.check_standard_form()
    bound = max(beta_bound(network.size, probability, network.response), 0.0)
    spins = parse_patterns(patterns, network.names)
    margins = (spins * compute_scaled_fields(network.replace(beta=1.0), spins)).min(axis=1)
    return np.divide(bound, margins, out=np.full(len(spins), np.inf), where=margins > 0)


def memory_beta(network: Network, patterns: Any, probability: float = 0.9) -> Floats:
    """Return for each pattern ξ the minimum β, common to all units, with P(ξ, ξ) ≥ `probability`.

    It is ∞ if there is no such β, and 0 if every small β suffices. P(ξ, ξ) need not be monotone: it
    decreases again if a field opposes its unit, or beyond a plateau.

    Parameters
    ----------
    network
        The network, whose own β is ignored.
    patterns
        One pattern or several, as for `hebbian`.
    probability
        The required self-transition probability, in (0, 1].
    """
    spins = parse_patterns(patterns, validate_network(network).names)
    complement = 1 - _parse_probability(probability)
    log_odds = math.log(probability) - math.log(complement) if complement else math.inf
    unscaled = network.replace(beta=1.0)
    log_budget = compute_log_budget(unscaled, log_odds)
    return np.array([_find_min_beta(unscaled, pattern, log_budget) for pattern in spins])


def _parse_probability(probability: Any) -> float:
    if not isinstance(probability, Real) or not 0 < float(probability) <= 1:
        raise InputError(f"probability must be in (0, 1], not {probability!r}")
    return float(probability)


def _find_min_beta(unscaled: Network, pattern: Floats, log_budget: float) -> float:
    # The response sign rounds fields to zero, but not to the edges, which apply only after scaling.
    fields = compute_scaled_fields(unscaled.replace(response="sign"), pattern)
    has_field = fields != 0

    def evaluate_log_costs(betas: Floats) -> Floats:
        bounds = betas[:, None] * unscaled.scaled_field_bounds
        scaled_fields = round_to_breakpoints(unscaled, betas[:, None] * fields, bounds)
        return compute_log_costs(unscaled, scaled_fields, pattern)

    log_costs_at_zero = evaluate_log_costs(np.zeros(1))[0]
    max_log_cost = log_budget + 8 * EPSILON
    if np.logaddexp.reduce(log_costs_at_zero) <= max_log_cost:
        return 0.0
    # The cost of units with a zero field is independent of β. It is subtracted from the budget,
    # because in a sum with it the other costs would seem to vanish once they fall below rounding.
    log_constant_cost = np.logaddexp.reduce(log_costs_at_zero[~has_field])
    if not has_field.any() or log_constant_cost > max_log_cost:
        return math.inf
    if log_constant_cost > -np.inf:
        remaining_fraction = -math.expm1(log_constant_cost - log_budget)
        log_budget += math.log(remaining_fraction) if remaining_fraction > _RTOL else -math.inf

    magnitudes = np.unique(np.abs(fields[has_field]))
    grids = [np.geomspace(1 / MAX_SCALED_FIELD, MAX_SCALED_FIELD, 41) / magnitudes[-1]]
    for edge in unscaled.response.edges:
        grids += [abs(edge) / magnitudes * factor for factor in (1 - 1e-9, 1, 1 + 1e-9)]
    if not is_piecewise_monotone(unscaled.response):
        grids.append(np.geomspace(1e-3 / magnitudes[-1], 1e3 / magnitudes[0], 2**13))
    grid = np.unique(np.concatenate(grids))
    grid = grid[grid > 0]
    beta = _search_intervals(
        lambda betas: evaluate_log_costs(betas)[:, has_field], grid, log_budget
    )
    return 0.0 if beta == grid[0] else beta


def _search_intervals(
    evaluate_log_costs: Callable[[Floats], Floats], grid: Floats, log_budget: float
) -> float:
    """Return the minimum β whose total cost is within the budget, by branch and bound.

    Each unit's cost is monotone between adjacent points of `grid`, so the smaller of its values at
    the endpoints is a lower bound. The intervals that remain are subdivided from left to right.
    """
    min_beta = math.inf
    stack = [grid]
    for _ in range(_MAX_SUBDIVISIONS):
        if not stack:
            return min_beta
        betas = stack.pop()
        log_costs = evaluate_log_costs(betas)
        min_beta = betas[np.logaddexp.reduce(log_costs, axis=1) <= log_budget].min(initial=min_beta)
        log_bounds = np.logaddexp.reduce(np.minimum(log_costs[:-1], log_costs[1:]), axis=1)
        for index in np.flatnonzero(log_bounds <= log_budget)[::-1]:
            low, high = betas[index : index + 2]
            if high > low * (1 + _RTOL):
                subdivide = np.geomspace if high > 4 * low else np.linspace
                stack.append(subdivide(low, high, _SUBDIVISION_POINTS))
        while stack and stack[-1][0] >= min_beta:
            stack.pop()
    raise ConvergenceError(
        "probability is too close to the pattern's maximum self-transition probability to decide "
        "whether it is reached; change it slightly"
    )
