"""Tests of detailed balance and of Zaharie's condition (6), on log probabilities.

If every unit can always flip and stay, Kolmogorov's criterion is local. Let r_i(y) be the log odds
that unit i is +1 after a synchronous step, or with sequential updates the log ratio of its up and
down rates. Let D[i, j](y) be the change in r_i as unit j goes from −1 to +1. The chain is
reversible exactly when D is symmetric in every state and, with synchronous updates, constant.

Let h_i(y) be half the log odds that unit i is +1 after a synchronous step, so that
R(y, y') = exp(y'·h(y)). Its row sums are w(y) = ∏ 2 cosh h_i(y), which is ∏ (1 − g²)^(−1/2) up to
a constant. Condition (6) states that the column sums equal the row sums, or that wP = w.
"""

from functools import cache, partial, reduce
from typing import Any

import numpy as np

from .. import planning
from ..arrays import EPSILON, Floats, Integers
from ..errors import ConvergenceError, TimeLimitExceeded, TooLarge
from ..linalg.vector import VectorLayout
from ..model.closed_form import find_closed_form_obstacle
from ..model.distributions import DenseDistribution
from ..model.network import Network
from ..model.states import decode_spins, iterate_batches
from ..model.transitions import (
    check_tail_resolution,
    compute_field_ranges,
    compute_log_flips_at_fields,
    compute_log_flips_of_spins,
    has_full_support,
    round_to_breakpoints,
)
from ..runtime.communicator import Communicator
from ..runtime.memory import check_memory
from ..solvers.stationary.result import Law
from ..solvers.stationary_distribution import stationary

_MAX_INPUTS = 24
_BALANCE_SAMPLE_COUNT = 8
_MAX_FORMULA_UNITS = 24
_DEFAULT_MAX_SECONDS = 600.0
_MAX_FORMULA_ERROR = 1e-8
_MIN_RESOLVED_PROBABILITY = 1e-280  # The error estimate of `stationary` applies above this.
_FORMULA_SAMPLE_COUNT = 16
_COLUMN_SAMPLE_COUNT = 4
_BYTES_PER_STATE = 48


def is_reversible(network: Network, *, comm: Any = None) -> bool:
    """Return whether π(y) P(y, y') = π(y') P(y', y) for every stationary distribution π.

    Transient states have probability 0, so only the recurrent classes matter. A violation within
    the rounding error of the log probabilities is not detected. Collective.

    Parameters
    ----------
    network
        The network.
    comm
        As for `stationary`.

    Raises
    ------
    TooLarge
        If sampling finds no violation, and excluding one would enumerate too many states.
    """
    comm = planning.validate_collective_call(network, comm)
    if not find_closed_form_obstacle(network):
        return True
    if _has_linear_log_odds(network):
        return False
    if not has_full_support(network):
        from .class_reversibility import is_reversible_on_classes

        return is_reversible_on_classes(network, comm)
    errors = _bound_log_odds_error(network)
    off_diagonal = network.conditionals.couplings.copy()
    np.fill_diagonal(off_diagonal, 0)
    if not _is_balanced_in_samples(network, off_diagonal, errors):
        return False
    _check_table_size(network, comm, off_diagonal)
    if network.schedule.is_single_unit:
        return _has_symmetric_differences(network, off_diagonal, errors)
    # The samples have shown that D is symmetric if it is constant.
    return _has_constant_differences(network, off_diagonal, errors)


def _has_linear_log_odds(network: Network) -> bool:
    """Return whether the log odds are a multiple of the scaled field, as for tanh with α = 1."""
    updates_all_units = network.schedule.is_synchronous and bool((network.alpha == 1).all())
    return updates_all_units and network.response.tanh_rate is not None


def _bound_log_odds_error(network: Network) -> Floats:
    """Bound the rounding error of each unit's log odds, for a network with full support."""
    response, extremes = network.response, compute_field_ranges(network)
    log_range = -np.minimum(response.log_up(extremes), response.log_down(extremes)).min(axis=0)
    tail_error = check_tail_resolution(network, log_range)
    magnitude = 1 + log_range - np.log(network.alpha)
    return 4 * (network.size + 2) * EPSILON * magnitude + 4 * tail_error


def _compute_log_ratios(network: Network, units: Any, inputs: Floats) -> Floats:
    """Return r of `units` at spin −1 and +1; `inputs` are their fields without self-coupling."""
    self_couplings = network.conditionals.couplings.diagonal()[units]
    bounds, alpha = network.scaled_field_bounds[units], network.alpha[units]

    def compute_log_flip_and_stay(spin: float) -> tuple[Floats, Floats]:
        scaled_fields = round_to_breakpoints(network, inputs + spin * self_couplings, bounds)
        return compute_log_flips_at_fields(network, scaled_fields, np.array(spin), alpha)

    log_flip_up, log_stay_down = compute_log_flip_and_stay(-1.0)
    log_flip_down, log_stay_up = compute_log_flip_and_stay(1.0)
    if network.schedule.is_single_unit:
        return np.array([log_flip_up - log_flip_down] * 2)
    return np.array([log_flip_up - log_stay_down, log_stay_up - log_flip_down])


def _sample_states(network: Network, sample_count: int) -> Floats:
    return np.random.default_rng(0).choice(np.array([-1.0, 1.0]), (sample_count, network.size))


def _is_balanced_in_samples(network: Network, off_diagonal: Floats, errors: Floats) -> bool:
    """Test D in a few random states, at a cost of N² each. This detects nearly every violation."""
    reference = None
    for spins in _sample_states(network, _BALANCE_SAMPLE_COUNT):
        inputs = off_diagonal @ spins - network.conditionals.offsets
        ratios = _compute_log_ratios(network, slice(None), inputs)
        neighbour_inputs = inputs - 2 * spins[:, None] * off_diagonal.T  # Row j flips unit j.
        changes = ratios[:, None] - _compute_log_ratios(network, slice(None), neighbour_inputs)
        differences = np.where(spins > 0, changes[1], changes[0]) * spins[:, None]
        np.fill_diagonal(differences, ratios[1] - ratios[0])
        if reference is None or network.schedule.is_single_unit:
            reference = differences
        if (np.abs(differences - reference.T) > 2 * (errors + errors[:, None])).any():
            return False
    return True


def _check_table_size(network: Network, comm: Communicator, off_diagonal: Floats) -> None:
    input_counts = np.count_nonzero(off_diagonal, axis=1) + 1
    if input_counts.max() > _MAX_INPUTS:
        raise TooLarge(
            "no violation of detailed balance was found, but excluding one supports at most "
            f"{_MAX_INPUTS} inputs per unit, not {input_counts.max()}"
        )
    required_bytes = 80 * 2.0 ** input_counts.max()
    if network.schedule.is_single_unit:  # All tables are cached.
        required_bytes += 8 * (2.0**input_counts).sum()
    check_memory(comm, required_bytes, "checking detailed balance", "use fewer units")


def _tabulate_log_ratios(
    network: Network, off_diagonal: Floats, unit: int
) -> tuple[Integers, Floats]:
    """Return `unit` followed by its inputs, and r of `unit` with an axis for each of them."""
    sources = np.flatnonzero(off_diagonal[unit])
    terms = [np.array([-coupling, coupling]) for coupling in off_diagonal[unit, sources]]
    inputs = reduce(np.add.outer, terms, -network.conditionals.offsets[[unit]])
    return np.append(unit, sources), _compute_log_ratios(network, [unit], inputs)[:, 0]


def _has_constant_differences(network: Network, off_diagonal: Floats, errors: Floats) -> bool:
    for unit in range(network.size):
        _, ratios = _tabulate_log_ratios(network, off_diagonal, unit)
        if any(np.ptp(np.diff(ratios, axis=k)) > 4 * errors[unit] for k in range(ratios.ndim)):
            return False
    return True


def _has_symmetric_differences(network: Network, off_diagonal: Floats, errors: Floats) -> bool:
    get_table = cache(partial(_tabulate_log_ratios, network, off_diagonal))
    is_input = off_diagonal != 0

    def compute_range(unit: int, source: int) -> tuple[Floats, Floats]:
        """Return the extremes of D[unit, source] for each state of their common inputs."""
        if not is_input[unit, source]:
            return np.zeros(()), np.zeros(())
        axis_units, ratios = get_table(unit)
        is_common = is_input[source, axis_units] & (axis_units != unit)
        differences = np.diff(ratios[:1], axis=axis_units.tolist().index(source))
        other_axes = tuple(np.flatnonzero(~is_common).tolist())
        return differences.min(axis=other_axes), differences.max(axis=other_axes)

    for i, j in np.argwhere(np.triu(is_input | is_input.T)).tolist():
        min_ij, max_ij = compute_range(i, j)
        min_ji, max_ji = compute_range(j, i)
        if np.maximum(max_ij - min_ji, max_ji - min_ij).max() > 2 * (errors[i] + errors[j]):
            return False
    return True


def meets_condition_six(
    network: Network, *, max_seconds: float = _DEFAULT_MAX_SECONDS, comm: Any = None
) -> bool:
    """Return whether π ∝ ∏ (1 − g²)^(−1/2) is the stationary distribution. Collective.

    With α < 1, g is the mean of the unit's next value. The result is False where the formula is
    undefined: with sequential updates, or if |g| = 1 in some state.

    Parameters
    ----------
    network
        The network.
    max_seconds
        Raise `TimeLimitExceeded` if confirmation needs a solve with a longer estimated run time.
    comm
        As for `stationary`.
    """
    comm = planning.validate_collective_call(network, comm, "cpu", max_seconds)
    return _verify_formula(network, comm, max_seconds) is not None


def cosh_law(network: Network, *, comm: Any = None) -> Law | None:
    """Return π ∝ ∏ (1 − g²)^(−1/2) if condition (6) holds, and otherwise None. Collective.

    Parameters
    ----------
    network
        The network.
    comm
        As for `stationary`.
    """
    comm = planning.validate_collective_call(network, comm)
    error = _verify_formula(network, comm, _DEFAULT_MAX_SECONDS)
    if error is None:
        return None
    if not find_closed_form_obstacle(network):
        return stationary(network, method="closed-form", comm=comm)
    layout = VectorLayout(comm, 1 << network.size)
    log_row_sums, _ = _compute_log_sums(network, layout, np.empty((0, network.size)))
    error += _bound_rounding_error(network, comm.max_entry(log_row_sums))
    if error > _MAX_FORMULA_ERROR:
        raise ConvergenceError(f"the formula has a relative error of {error:.1g}; use stationary")
    distribution = DenseDistribution(_gather_probabilities(layout, log_row_sums))
    return Law(network, distribution, error, "closed-form", "none")


def _verify_formula(network: Network, comm: Communicator, max_seconds: float) -> float | None:
    """Return None if the formula fails, 0 if it is proved, or its relative error. Collective."""
    if network.schedule.is_single_unit:
        return None
    samples = _sample_states(network, _FORMULA_SAMPLE_COUNT)
    half_log_odds = _compute_half_log_odds(network, samples)
    if not np.isfinite(half_log_odds).all():
        return None
    if has_full_support(network) and is_reversible(network, comm=comm):
        # Then h = Jy + c, and π ∝ w exp(c·y).
        twice_bias = half_log_odds[0] + _compute_half_log_odds(network, -samples[0])
        return 0.0 if (np.abs(twice_bias) <= _bound_log_odds_error(network)).all() else None
    if _has_linear_log_odds(network):
        if not _has_equal_linear_sums(network, samples):
            return None
        if _has_equal_factors(network):
            return 0.0
    if network.size > _MAX_FORMULA_UNITS:
        raise TooLarge(
            f"verifying condition (6) supports up to {_MAX_FORMULA_UNITS} units, not {network.size}"
        )

    # A few column sums cost N·2^N each, and nearly always refute the condition.
    layout = VectorLayout(comm, 1 << network.size)
    targets = samples[:_COLUMN_SAMPLE_COUNT]
    log_row_sums, log_column_sums = _compute_log_sums(network, layout, targets)
    rounding_bound = _bound_rounding_error(network, comm.max_entry(log_row_sums))
    residuals = log_column_sums - _sum_log_cosh(half_log_odds[:_COLUMN_SAMPLE_COUNT])
    if rounding_bound == np.inf or np.abs(residuals).max() > rounding_bound:
        return None
    # Equal sums are no proof: at low noise incorrect distributions have small residuals too.
    if (seconds := planning.plan(network, comm=comm).seconds) > max_seconds:
        raise TimeLimitExceeded(f"confirming condition (6) would take about {seconds:.0f} seconds")
    solution = stationary(network, comm=comm)
    expected = solution.probabilities()
    differences = np.abs(_gather_probabilities(layout, log_row_sums) - expected)
    error = float((differences / np.maximum(expected, _MIN_RESOLVED_PROBABILITY)).max())
    return error + solution.error if error <= solution.error + rounding_bound else None


def _gather_probabilities(layout: VectorLayout, log_weights: Floats) -> Floats:
    return layout.allgather(np.exp(log_weights - layout.comm.logsumexp_entries(log_weights)))


def _has_equal_factors(network: Network) -> bool:
    """Return whether c = 0 and the rows of J are its columns, up to their signs and order."""

    def canonicalize_rows(matrix: Floats) -> Floats:
        leading_entries = np.take_along_axis(matrix, (matrix != 0).argmax(axis=1)[:, None], axis=1)
        rows = matrix * np.sign(leading_entries)
        return rows[np.lexsort(rows.T)]

    if network.conditionals.offsets.any():
        return False
    couplings = network.conditionals.couplings
    return np.array_equal(canonicalize_rows(couplings), canonicalize_rows(couplings.T))


def _compute_half_log_odds(network: Network, spins: Floats) -> Floats:
    log_flip, log_stay = compute_log_flips_of_spins(network, spins)
    return spins * (log_stay - log_flip) / 2


def _sum_log_cosh(half_log_odds: Floats) -> Floats:
    """Return Σ log 2 cosh h_i for each row h."""
    return np.logaddexp(half_log_odds, -half_log_odds).sum(axis=1)


def _bound_rounding_error(network: Network, max_log_sum: float) -> float:
    return 16 * (network.size + 2) * EPSILON * (max_log_sum + network.size)


def _has_equal_linear_sums(network: Network, spins: Floats) -> bool:
    """Compare w with the column sums, which are exp(c·y) ∏ 2 cosh (Jᵀy)_j for h = Jy + c."""
    rate = network.response.tanh_rate
    assert rate is not None
    couplings, bias = rate * network.conditionals.couplings, -rate * network.conditionals.offsets
    log_row_sums = _sum_log_cosh(spins @ couplings.T + bias)
    log_column_sums = _sum_log_cosh(spins @ couplings) + spins @ bias
    rounding_bound = _bound_rounding_error(network, network.scaled_field_bounds.sum())
    return bool(np.abs(log_row_sums - log_column_sums).max() <= rounding_bound)


def _compute_log_sums(
    network: Network, layout: VectorLayout, targets: Floats
) -> tuple[Floats, Floats]:
    """Return log w, distributed, and the log column sums of R at `targets`. Collective.

    Some entries of log w are infinite if |g| = 1 in some state.
    """
    planning.check_enumeration_memory(network, layout.comm, _BYTES_PER_STATE)
    log_row_sums, log_column_sums = layout.create_full(np.inf), np.full(len(targets), -np.inf)
    with layout.comm.synchronize_errors():
        for batch_slice, states in iterate_batches(layout.local_range):
            half_log_odds = _compute_half_log_odds(network, decode_spins(states, network.size))
            if not np.isfinite(half_log_odds).all():
                break
            log_row_sums[batch_slice] = _sum_log_cosh(half_log_odds)
            log_batch_sums = np.logaddexp.reduce(half_log_odds @ targets.T, axis=0)
            log_column_sums = np.logaddexp(log_column_sums, log_batch_sums)
    return log_row_sums, layout.comm.logsumexp(log_column_sums)
