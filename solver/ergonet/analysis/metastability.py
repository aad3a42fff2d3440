"""Metastable sets, with their weights, lifetimes and transition rates.

Each set has a *core*, and the chain is assigned to the set whose core it visited last. An
*excursion* takes one step from the stationary distribution on core i, and continues until it is in
any core. By Kac's lemma, π(core i) times its mean length is the set's weight, and π(core i) times
the probability of ending in core j is the flux from i to j. That is exact for any cores.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .. import planning
from ..arrays import Booleans, Floats, Integers
from ..errors import ConvergenceError, InputError, TimeLimitExceeded, TooLarge
from ..linalg.partition import compute_log_sums_by_label
from ..model.network import Network
from ..model.patterns import name_by_nearest_pattern, parse_patterns
from ..model.state_sets import HammingShell, StateSet, list_members, parse_state_set
from ..model.states import decode_spins, format_spins, iterate_batches
from ..model.validation import parse_integer
from ..operators.state_spaces import CountSpace
from ..runtime.communicator import Communicator
from ..solvers.monitor import ProgressCallback, ProgressMonitor
from ..solvers.passage.renewal import LOG_RANGE, PassageProblem, create_passage_problem
from ..solvers.recurrence import get_unique_class
from ..solvers.stationary.result import Law
from ..solvers.stationary_distribution import stationary
from ..tolerance import MIN_TOL, check_tolerance
from .attractors.cores import estimate_core_radii, label_cores, transfer_labels
from .attractors.families import (
    LumpedAttractors,
    build_count_space,
    find_lumped_attractors,
    find_split_classes,
)
from .records import Landscape, MetastableSet

MAX_SETS = 256
_MIN_CORE_MASS = 1e-3
_MIN_RESOLVED_PROBABILITY = 1e-280  # The error estimate of `stationary` applies above this.
_LOG_DECIMALS = 6  # Rounding keeps equal probabilities in the same order on any number of ranks.
_STATES_HINT = "specify the states of the sets with states="


class _Selection(NamedTuple):
    attractors: LumpedAttractors
    log_masses: Floats  # the stationary distribution on `attractors.space`
    candidate_count: int | None  # None if some attractors are known only as families


def metastable_sets(
    network: Network,
    patterns: Any = None,
    *,
    count: int = 12,
    states: Any = None,
    max_seconds: float = np.inf,
    tol: float = 1e-8,
    method: str = "auto",
    device: str = "cpu",
    comm: Any = None,
    progress: ProgressCallback = None,
) -> Landscape:
    """Return the metastable sets around the noiseless attractors. Collective.

    The cost is one solve for the stationary distribution, and one for each set.

    Parameters
    ----------
    network
        The network.
    patterns
        The stored patterns, after which the sets are named. Their attractors always get a set.
    count
        The number of sets, for the most probable attractors that are stable under the mean field.
        A further stable attractor gets a set if its core mass exceeds the total of those cores.
    states
        Centres to use instead of attractors: one state, or a list of states, for each set.
    max_seconds
        Raise `TimeLimitExceeded` before solving if the estimated run time is longer.
    tol
        The relative error of each weight, lifetime and rate.
    method, device, comm, progress
        As for `stationary`.

    Raises
    ------
    ConvergenceError
        If the cores of all attractors together have a stationary probability below 0.001.
    """
    comm = planning.validate_collective_call(network, comm, device, count, max_seconds)
    with comm.synchronize_errors():
        patterns = None if patterns is None else parse_patterns(patterns, network.names)
        count = parse_integer(count, "count", 1)
        members, periods = ([], []) if states is None else _parse_centres(states, network)
    comm.check_same("patterns", patterns, states is None)
    check_tolerance(tol)

    solution = selection = None
    if states is None:
        options: dict[str, Any] = {"method": method, "device": device, "comm": comm}
        _check_run_time(3 * planning.plan(network, **options).seconds, max_seconds)
        candidates = find_lumped_attractors(network, comm, [], _STATES_HINT)
        solve_stationary = partial(stationary, network, progress=progress, **options)
        try:
            solution = solve_stationary(tol=min(max(tol / 6, MIN_TOL), 1e-8))
        except ConvergenceError:  # A later solve may still reach that tolerance on the cores alone.
            solution = solve_stationary()
        selection = _select_attractors(candidates, solution, patterns, count, comm)
        centres = selection.attractors
        _check_set_count(len(centres))
        invariant_sets = centres.build_invariant_sets()
    else:
        _check_set_count(len(members))
        fixed_states = np.vstack(members)
        shells = tuple(HammingShell(spins, 0, 0) for spins in fixed_states)
        invariant_sets = [StateSet(network.size, shells)]

    monitor = ProgressMonitor(progress, "metastable sets")
    with create_passage_problem(network, comm, invariant_sets, method, tol / 3, monitor) as problem:
        if states is not None:
            space = build_count_space(network, fixed_states)
            member_indices = [space.find_indices(spins) for spins in members]
            centres = LumpedAttractors.from_members(space, member_indices, periods)
        solve_count = len(centres) + 1 if solution is None else len(centres)
        _check_run_time(solve_count * problem.plan.seconds / 2, max_seconds)
        radii, _ = estimate_core_radii(centres)
        core_labels = label_cores(centres, radii)
        problem_labels = transfer_labels(core_labels, centres.space, problem.space)
        entries, log_weights, log_rates, error = _compute_rates(problem, problem_labels, solution)

    order = np.argsort(-log_weights.round(7), kind="stable")
    with np.errstate(over="ignore"):
        lifetimes = np.exp(-np.logaddexp.reduce(log_rates, axis=1))
    first_states = centres.decode_first_states()
    sets = []
    for index, entry in zip(order, entries[order], strict=True):
        name = state = format_spins(first_states[entry], network.coding)
        if patterns is not None:
            (name,) = name_by_nearest_pattern(first_states[[entry]], patterns)
        weight, lifetime = float(np.exp(log_weights[index])), float(lifetimes[index])
        period, radius = int(centres.periods[entry]), int(radii[entry])
        sets.append(MetastableSet(name, state, period, weight, lifetime, radius))
    omitted_count = core_mass = None
    if selection is not None:
        core_mass = min(float(np.exp(selection.log_masses[core_labels >= 0]).sum()), 1.0)
        if selection.candidate_count is not None:
            omitted_count = selection.candidate_count - len(sets)
    rates = np.exp(log_rates[np.ix_(order, order)])
    provenance = problem.plan.method, problem.solver_name, monitor.product_count
    return Landscape(tuple(sets), rates, error, omitted_count, *provenance, core_mass)


def _check_run_time(seconds: float, max_seconds: float) -> None:
    if seconds > max_seconds:
        duration = f"{seconds / 60:,.0f} minutes" if seconds >= 120 else f"{seconds:.3g} s"
        raise TimeLimitExceeded(
            f"the metastable sets may take {duration} or more, and the limit is {max_seconds:g} s"
        )


def _check_set_count(set_count: int) -> None:
    if set_count > MAX_SETS:
        raise TooLarge(f"at most {MAX_SETS} metastable sets are supported, not {set_count}")


def _parse_centres(states: Any, network: Network) -> tuple[list[Floats], list[int | None]]:
    """Return the rows of ±1 of each set in `states`, and the periods of those that have one."""
    items = list_members(states, network)
    if not items:
        raise InputError("states must be a list, with a state or a list of states for each set")
    members = []
    for item in items:
        state_set = parse_state_set(item, network, "states")
        if any(shell.max_distance for shell in state_set.shells):
            raise InputError("states accepts no balls or spheres; the noise determines the radius")
        indexed_spins = decode_spins(state_set.indices, network.size)
        members.append(np.vstack([*(shell.centre for shell in state_set.shells), indexed_spins]))
    if len(np.unique(np.vstack(members), axis=0)) < sum(map(len, members)):
        raise InputError("states contains a state twice")
    return members, [getattr(item, "period", None) for item in items]


def _select_attractors(
    candidates: LumpedAttractors,
    solution: Law,
    patterns: Floats | None,
    set_count: int,
    comm: Communicator,
) -> _Selection:
    """Select the attractors of `patterns` and the most probable stable ones. Collective.

    A further stable attractor is selected if its core mass exceeds the total of those. One
    attractor is separated from a family by splitting the classes along one of its states, and
    repeating the search.
    """
    network = solution.network
    patterns = np.empty((0, network.size)) if patterns is None else np.vstack([patterns, -patterns])
    fixed_states: list[Floats] = []
    while True:
        space = candidates.space
        log_masses = space.compute_log_masses(solution.distribution)
        pattern_states = space.find_indices(patterns)
        is_pattern = np.isin(candidates.states, pattern_states)
        indices = _rank_candidates(candidates, log_masses, is_pattern, set_count)
        log_probabilities = (log_masses - space.compute_log_multiplicities())[candidates.states]
        sort_keys = -log_probabilities.round(_LOG_DECIMALS), ~is_pattern
        selected = candidates.select_entries(indices, *sort_keys)

        is_ambiguous = find_split_classes(space, pattern_states).any(axis=1)
        new_fixed_states = patterns[is_ambiguous & np.isin(pattern_states, candidates.states)]
        if not new_fixed_states.size:
            is_family = ~np.logical_or.reduceat(selected.is_uniform, selected.first_rows)
            family_rows = selected.first_rows[is_family]
            new_fixed_states = space.decode_spins(selected.states[family_rows[:1]])
        if not new_fixed_states.size:
            candidate_count = None if candidates.has_fixed_split.any() else len(candidates)
            return _Selection(selected, log_masses, candidate_count)
        fixed_states.extend(new_fixed_states)
        candidates = find_lumped_attractors(network, comm, fixed_states, _STATES_HINT)


def _rank_candidates(
    candidates: LumpedAttractors, log_masses: Floats, is_pattern: Booleans, set_count: int
) -> Integers:
    """Return the indices of the entries to select. A family counts as one entry."""
    radii, is_stable = estimate_core_radii(candidates)
    is_stored = np.logical_or.reduceat(is_pattern, candidates.first_rows)
    log_family_sizes = candidates.compute_log_family_sizes()
    log_state_masses = log_masses[candidates.states]
    log_totals = compute_log_sums_by_label(log_state_masses, candidates.labels, len(candidates))
    log_weights = (log_totals - log_family_sizes).round(_LOG_DECIMALS)
    eligible_count = max(np.count_nonzero(is_stable | is_stored), 1)
    selected_count = max(set_count, np.count_nonzero(is_stored))
    eligible = np.lexsort((log_family_sizes, -log_weights, ~is_stable, ~is_stored))[:eligible_count]
    selected, omitted = eligible[:selected_count], eligible[selected_count:]

    # The mass of an attractor's states alone omits the entropy of its core.
    labels = label_cores(candidates.select_entries(eligible), radii[eligible])
    log_totals[eligible] = compute_log_sums_by_label(log_masses, labels + 1, eligible.size + 1)[1:]
    _check_core_mass(candidates.space, np.logaddexp.reduce(log_totals), log_masses, labels)
    log_core_masses = log_totals - log_family_sizes
    log_selected_mass = np.logaddexp.reduce(log_core_masses[selected])
    exceeds_selected = log_core_masses[omitted] > log_selected_mass + 10.0**-_LOG_DECIMALS
    return np.append(selected, omitted[exceeds_selected])


def _check_core_mass(
    space: CountSpace, log_core_mass: float, log_masses: Floats, labels: Integers
) -> None:
    if log_core_mass >= math.log(_MIN_CORE_MASS):
        return
    mode = np.where(labels < 0, log_masses, -np.inf).round(_LOG_DECIMALS).argmax(keepdims=True)
    raise ConvergenceError(
        f"the cores of all noiseless attractors have a stationary probability of only "
        f"{math.exp(log_core_mass):.1g}, below {_MIN_CORE_MASS:g}, and the remainder peaks at "
        f"{format_spins(space.decode_spins(mode)[0], space.network.coding)}; {_STATES_HINT}"
    )


def _compute_rates(
    problem: PassageProblem, core_labels: Integers, solution: Law | None
) -> tuple[Integers, Floats, Floats, float]:
    """Return the labels of the recurrent cores, their log weights and log rates, and the error."""
    recurrent_states = get_unique_class(problem.recurrent_classes, problem.network)
    core_states = np.unique(recurrent_states[core_labels[recurrent_states] >= 0])
    if not core_states.size:
        raise InputError("all states of the sets are transient; see recurrent_classes")
    recurrent_cores, labels = np.unique(core_labels[core_states], return_inverse=True)
    core_count = recurrent_cores.size
    if core_count == 1:
        return recurrent_cores, np.zeros(1), np.full((1, 1), -np.inf), 0.0
    targets = np.full(core_labels.size, -1)
    targets[core_states] = labels

    def factor_by_core(log_masses: Floats) -> tuple[Floats, Floats]:
        """Return the log mass of each core, and the log conditional distributions within them."""
        log_totals = compute_log_sums_by_label(log_masses, labels, core_count)
        return log_totals, log_masses - log_totals[labels]

    def measure_cores(log_distribution: Floats) -> Floats:
        return np.maximum(np.concatenate(factor_by_core(log_distribution[core_states])), -LOG_RANGE)

    if reused_masses := _reuse_solution(problem, core_states, solution):
        log_masses, stationary_error = reused_masses
    else:
        log_distribution, stationary_error = problem.solve_class(recurrent_states, measure_cores)
        log_masses = log_distribution[core_states]
    log_weights, log_conditionals = factor_by_core(log_masses)
    log_rates = np.empty((core_count, core_count))
    passage_error = 0.0
    for core in range(core_count):
        problem.monitor.fraction = core / core_count
        log_initial = np.full(targets.size, -np.inf)
        log_initial[core_states[labels == core]] = log_conditionals[labels == core]
        log_initial = problem.advance_log_distribution(log_initial)
        excursion = problem.solve_passage(
            log_initial, targets, core_count, requires_time=True, log_range=LOG_RANGE
        )
        log_length = np.logaddexp(0, excursion.log_time)
        log_weights[core] += log_length
        log_rates[core] = excursion.log_probabilities - log_length
        passage_error = max(passage_error, excursion.error)
    np.fill_diagonal(log_rates, -np.inf)
    if abs(np.logaddexp.reduce(log_weights)) > 3 * problem.tol:
        raise ConvergenceError("the mean excursion length exceeds 1e308 steps; increase count")
    error = 2 * passage_error + 2 * stationary_error
    return recurrent_cores, np.minimum(log_weights, 0), log_rates, error


def _reuse_solution(
    problem: PassageProblem, states: Integers, solution: Law | None
) -> tuple[Floats, float] | None:
    """Return the log masses of `states` and their error, or None if `solution` is inaccurate."""
    if solution is None or solution.error > problem.tol / 2:
        return None
    space, distribution = problem.space, solution.distribution
    batches = (space.decode_spins(states[rows]) for rows, _ in iterate_batches(range(states.size)))
    log_probabilities = np.concatenate(
        [distribution.compute_log_probabilities(spins) for spins in batches]
    )
    if log_probabilities.min() > math.log(_MIN_RESOLVED_PROBABILITY):
        return log_probabilities + space.compute_log_multiplicities()[states], solution.error
    return None
