"""Mean first-passage times and committors, from one start or from every state."""

import math
from functools import partial
from typing import Any

import numpy as np

from ... import planning
from ...arrays import LOG_TINY, Booleans, Floats
from ...errors import ConvergenceError, InputError, TooLarge
from ...linalg.arithmetic import DOUBLE_PRECISION, Arithmetic, LogArithmetic
from ...model.network import Network
from ...model.state_sets import DistributionStart, StateSet, parse_start, parse_state_set
from ...model.validation import parse_choice
from ...operators.dense import DenseOperator, solve_log_stationary
from ..monitor import ProgressCallback, ProgressMonitor
from ..recurrence import get_unique_class
from .renewal import LOG_RANGE, PassageProblem, create_passage_problem

_LOG_MAX_DOUBLE = math.log(np.finfo(np.float64).max)


def passage_time(
    network: Network,
    start: Any,
    target: Any,
    *,
    weights: str = "stationary",
    log: bool = False,
    tol: float = 1e-8,
    method: str = "auto",
    device: str = "cpu",
    comm: Any = None,
    progress: ProgressCallback = None,
) -> float:
    """Return the mean first-passage time from `start` to `target`, in steps. Collective.

    It is 0 from within the target, and infinite if the chain may never reach it.

    Parameters
    ----------
    network
        The network.
    start, target
        A state; a `ball`, a `sphere`, an attractor or a boolean mask; or a collection of these.
        `start` may also be a `Law`, a vector of 2^N weights, or a mapping from states to weights.
    weights
        The distribution within a set of starts: ``"stationary"`` or ``"uniform"``.
    log
        Return the natural logarithm, which also represents times above 1e308.
    tol
        The relative error of the time.
    method, device, comm, progress
        As for `stationary`, without the methods ``"closed-form"`` and ``"truncated"``.
    """
    comm = planning.validate_collective_call(network, comm, device, weights, log)
    with comm.synchronize_errors():
        start_set = parse_start(start, network, is_lumped=True)
        target_set = parse_state_set(target, network, "the target")
    sets, monitor = [start_set, target_set], ProgressMonitor(progress, "passage time")
    with create_passage_problem(network, comm, sets, method, tol, monitor) as problem:
        labels = np.where(problem.space.build_mask(target_set), 0, -1)
        log_start = _compute_log_start(problem, start_set, weights)
        log_range = np.inf if log else LOG_RANGE
        result = problem.solve_passage(
            log_start, labels, 1, requires_time=True, log_range=log_range
        )
    if log:
        return float(result.log_time)
    _check_time_overflow(result.log_time)
    return math.exp(result.log_time)


def committor(
    network: Network,
    start: Any,
    target: Any,
    avoid: Any,
    *,
    weights: str = "stationary",
    log: bool = False,
    tol: float = 1e-8,
    method: str = "auto",
    device: str = "cpu",
    comm: Any = None,
    progress: ProgressCallback = None,
) -> float:
    """Return the probability that the chain from `start` visits `target` before `avoid`.

    The initial state counts as a visit. Collective.

    Parameters
    ----------
    avoid
        A set of states in any form that `target` takes, disjoint from it.
    network, start, target, weights, log, tol, method, device, comm, progress
        As for `passage_time`.
    """
    comm = planning.validate_collective_call(network, comm, device, weights, log)
    with comm.synchronize_errors():
        start_set = parse_start(start, network, is_lumped=True)
        end_sets = _parse_committor_sets(network, target, avoid)
    sets, monitor = [start_set, *end_sets], ProgressMonitor(progress, "committor")
    with create_passage_problem(network, comm, sets, method, tol, monitor) as problem:
        labels = np.select(_build_disjoint_masks(problem, end_sets), [0, 1], -1)
        log_start = _compute_log_start(problem, start_set, weights)
        log_range = np.inf if log else LOG_RANGE
        result = problem.solve_passage(
            log_start, labels, 2, requires_time=False, log_range=log_range
        )
    log_committor = float(result.log_probabilities[0])
    return log_committor if log else math.exp(min(log_committor, 0))


def passage_times(
    network: Network, target: Any, *, log: bool = False, tol: float = 1e-8, comm: Any = None
) -> Floats:
    """Return `passage_time` from each of the 2^N states, for at most 12 units. Collective.

    Parameters
    ----------
    network, target, log, tol, comm
        As for `passage_time`.
    """
    comm = planning.validate_collective_call(network, comm, "cpu", log)
    _check_dense_size(network, "passage_time")
    with comm.synchronize_errors():
        target_set = parse_state_set(target, network, "the target")
    monitor = ProgressMonitor(None, "")
    with create_passage_problem(network, comm, [target_set], "direct", tol, monitor) as problem:
        target_mask = problem.space.build_mask(target_set)
        trapped_mask = problem.find_trapped_states(target_mask)
        log_times = _solve_backward_equation(problem, target_mask | trapped_mask, None)
        if trapped_mask.any():
            log_trapping = _compute_log_committors(problem, trapped_mask, target_mask)
            log_times[log_trapping > -np.inf] = np.inf
    if log:
        return log_times
    _check_time_overflow(log_times[log_times < np.inf].max())
    return np.exp(log_times)


def committors(
    network: Network,
    target: Any,
    avoid: Any,
    *,
    log: bool = False,
    tol: float = 1e-8,
    comm: Any = None,
) -> Floats:
    """Return `committor` from each of the 2^N states, for at most 12 units. Collective.

    Parameters
    ----------
    network, target, avoid, log, tol, comm
        As for `committor`.
    """
    comm = planning.validate_collective_call(network, comm, "cpu", log)
    _check_dense_size(network, "committor")
    with comm.synchronize_errors():
        end_sets = _parse_committor_sets(network, target, avoid)
    monitor = ProgressMonitor(None, "")
    with create_passage_problem(network, comm, end_sets, "direct", tol, monitor) as problem:
        target_mask, avoid_mask = _build_disjoint_masks(problem, end_sets)
        trapped_mask = problem.find_trapped_states(target_mask | avoid_mask)
        log_committors = _compute_log_committors(problem, target_mask, avoid_mask | trapped_mask)
    return log_committors if log else np.exp(log_committors)


def _check_time_overflow(log_time: float) -> None:
    if _LOG_MAX_DOUBLE < log_time < np.inf:
        raise TooLarge("the passage time exceeds 1e308 steps; pass log=True for its logarithm")


def _check_dense_size(network: Network, function_name: str) -> None:
    if network.size > planning.MAX_DIRECT_UNITS:
        raise TooLarge(
            f"{function_name}s takes at most {planning.MAX_DIRECT_UNITS} units, "
            f"not {network.size}; {function_name} takes one start of any network"
        )


def _parse_committor_sets(network: Network, target: Any, avoid: Any) -> list[StateSet]:
    target_set = parse_state_set(target, network, "the target")
    return [target_set, parse_state_set(avoid, network, "the set to avoid")]


def _build_disjoint_masks(problem: PassageProblem, end_sets: list[StateSet]) -> list[Booleans]:
    target_mask, avoid_mask = map(problem.space.build_mask, end_sets)
    if (target_mask & avoid_mask).any():
        raise InputError("the target and the set to avoid share a state")
    return [target_mask, avoid_mask]


def _compute_log_start(problem: PassageProblem, start: StateSet, weights: str) -> Floats:
    """Return the log initial distribution. `weights` applies to a set without its own weights."""
    weights = parse_choice(weights, "weights", ("stationary", "uniform"))
    log_start = problem.space.compute_log_start(start)
    support = log_start > -np.inf
    has_weights = start.weights is not None or isinstance(start, DistributionStart)
    if weights == "uniform" or has_weights or support.sum() == 1:
        return log_start

    hint = 'or pass weights="uniform"'
    recurrent_states = get_unique_class(problem.recurrent_classes, problem.network, hint)
    support &= np.bincount(recurrent_states, minlength=support.size) > 0
    if not support.any():
        raise InputError(f"all states of start are transient; pass a single state, {hint}")

    def condition_on_support(log_distribution: Floats) -> Floats:
        return log_distribution[support] - np.logaddexp.reduce(log_distribution[support])

    log_distribution, _ = problem.solve_class(
        recurrent_states, lambda logs: np.maximum(condition_on_support(logs), -LOG_RANGE)
    )
    log_conditional = np.full(support.size, -np.inf)
    log_conditional[support] = condition_on_support(log_distribution)
    return log_conditional


def _compute_log_committors(
    problem: PassageProblem, target_mask: Booleans, avoid_mask: Booleans
) -> Floats:
    log_solution = _solve_backward_equation(problem, target_mask | avoid_mask, target_mask)
    return np.where(target_mask, 0.0, np.minimum(log_solution, 0))


def _solve_backward_equation(
    problem: PassageProblem, absorbing_mask: Booleans, target_mask: Booleans | None
) -> Floats:
    """Return log h, where h = b + Q h and Q is the dense P without the states of `absorbing_mask`.

    On those states h is 0, and every state must lead to one of them. b is the probability of a
    transition into `target_mask`, or 1 if that is None.

    If n is the occupation time of each state from a uniform start, then n·h is that of the
    time-reversed chain from the start n·b. So two eliminations give h, without subtraction.
    """
    operator: DenseOperator = problem.plan.operator
    free_mask = ~absorbing_mask
    log_solution = np.full(operator.size, -np.inf)
    # The minimum transition probability of the reversed chain is about the square of that of P.
    min_log_probability = 2 * (operator.min_log_probability - np.log(operator.size))
    arithmetic: Arithmetic
    divide: np.ufunc
    if min_log_probability > LOG_TINY:
        arithmetic, divide, matrix = DOUBLE_PRECISION, np.divide, operator.matrix
        solve = partial(operator.solve_in_range, min_log_probability=min_log_probability)
    else:
        arithmetic, divide, matrix = LogArithmetic(np.inf), np.subtract, operator.log_matrix
        solve = partial(solve_log_stationary, problem.network)
    add, multiply = arithmetic.add, arithmetic.multiply

    rows = matrix[free_mask]
    ones = np.full(len(rows), arithmetic.one)
    rhs = ones if target_mask is None else add.reduce(rows[:, target_mask], axis=1)
    if not (rhs > arithmetic.zero).any():
        return log_solution
    # The chain is absorbed in an additional state with the index 0, and restarts from there.
    rates = np.empty((len(rows) + 1, len(rows) + 1))
    free_rates = rates[1:, 1:]

    def solve_occupation_times(start: Floats, exit_rates: Floats) -> tuple[Floats, float]:
        rates[0, 0], rates[0, 1:], rates[1:, 0] = arithmetic.zero, start, exit_rates
        distribution, error = solve(rates)
        return divide(distribution[1:], distribution[0]), error

    uniform = divide(ones, add.reduce(ones))
    submatrix = rows.compress(free_mask, axis=1)
    free_rates[:] = submatrix
    exit_rates = add.reduce(rows[:, absorbing_mask], axis=1)
    forward_times, forward_error = solve_occupation_times(uniform, exit_rates)

    multiply(submatrix.T, forward_times, out=free_rates)
    divide(free_rates, forward_times[:, None], out=free_rates)
    reverse_start = multiply(forward_times, rhs)
    start_mass = add.reduce(reverse_start)
    reverse_times, reverse_error = solve_occupation_times(
        divide(reverse_start, start_mass), divide(uniform, forward_times)
    )
    error = 2 * (forward_error + reverse_error)
    if error > problem.tol:
        raise ConvergenceError(f"the relative error is {error:.1g}; loosen tol={problem.tol:g}")
    solution = multiply(reverse_times, divide(start_mass, forward_times))
    log_solution[free_mask] = arithmetic.decode_logs(solution)
    return log_solution
