"""The stationary distribution on each recurrent class, and the probability of absorption in it."""

from typing import Any

import numpy as np

from ... import planning
from ...arrays import Floats
from ...errors import InputError
from ...model.distributions import SparseDistribution
from ...model.network import Network
from ...model.recurrence import RecurrentClass
from ...model.state_sets import StateSet, parse_start
from ...model.transitions import build_log_submatrix, has_full_support
from ...model.validation import parse_integer
from ...operators.dense import solve_log_stationary
from ..monitor import ProgressCallback, ProgressMonitor
from ..stationary.result import Law
from ..stationary_distribution import stationary
from .renewal import LOG_RANGE, PassageProblem, create_passage_problem


def class_laws(
    network: Network,
    which: Any = None,
    *,
    tol: float = 1e-8,
    method: str = "auto",
    device: str = "cpu",
    comm: Any = None,
    progress: ProgressCallback = None,
) -> list[Law]:
    """Return the stationary distribution on each of the `recurrent_classes`. Collective.

    Every stationary distribution of the chain is a mixture of these.

    Parameters
    ----------
    network
        The network.
    which
        The index or indices of the classes to solve; by default all.
    tol, method, device, comm, progress
        As for `stationary`.
    """
    indices = None if which is None else np.ravel(which).tolist()
    comm = planning.validate_collective_call(network, comm, device, indices)
    if has_full_support(network) and indices in (None, [0]):
        return [
            stationary(network, tol=tol, method=method, device=device, comm=comm, progress=progress)
        ]
    sets, monitor = [_create_unlumped_set(network)], ProgressMonitor(progress, "recurrent classes")
    results = []
    with create_passage_problem(network, comm, sets, method, tol, monitor) as problem:
        classes = problem.recurrent_classes
        for index in range(len(classes)) if indices is None else indices:
            if parse_integer(index, "which", 0) >= len(classes):
                raise InputError(f"which must be below the class count {len(classes)}, not {index}")
            results.append(_solve_recurrent_class(problem, classes[index]))
    return results


def ending_chances(
    network: Network,
    start: Any,
    *,
    tol: float = 1e-8,
    method: str = "auto",
    device: str = "cpu",
    comm: Any = None,
    progress: ProgressCallback = None,
) -> Floats:
    """Return the probability of absorption in each of the `recurrent_classes`. Collective.

    Parameters
    ----------
    start
        As for `passage_time`. The states of a set have equal weights.
    tol
        The relative error of each probability.
    network, method, device, comm, progress
        As for `passage_time`.
    """
    comm = planning.validate_collective_call(network, comm, device)
    with comm.synchronize_errors():
        start_set = parse_start(start, network, is_lumped=True)
    if has_full_support(network):
        return np.ones(1)
    sets = [start_set, _create_unlumped_set(network)]
    monitor = ProgressMonitor(progress, "absorption probabilities")
    with create_passage_problem(network, comm, sets, method, tol, monitor) as problem:
        classes = problem.recurrent_classes
        labels = np.full(problem.space.size, -1)
        for label, recurrent in enumerate(classes):
            labels[recurrent.states] = label
        log_start = problem.space.compute_log_start(start_set)
        result = problem.solve_passage(
            log_start, labels, len(classes), requires_time=False, log_range=LOG_RANGE
        )
    return np.exp(result.log_probabilities)


def _create_unlumped_set(network: Network) -> StateSet:
    """Return a set of indices. It disables lumping, which could merge recurrent classes."""
    return StateSet(network.size, indices=np.zeros(1, dtype=np.int64))


def _solve_recurrent_class(problem: PassageProblem, recurrent: RecurrentClass) -> Law:
    network, states = problem.network, np.sort(recurrent.states)
    initial_product_count = problem.monitor.product_count

    def build_result(log_weights: Floats, error: float, method: str, solver: str) -> Law:
        distribution = SparseDistribution.from_weights(network.size, states, np.exp(log_weights))
        product_count = problem.monitor.product_count - initial_product_count
        return Law(network, distribution, float(error), method, solver, product_count)

    if states.size == recurrent.period:  # A deterministic cycle is uniform.
        return build_result(np.zeros(states.size), 0.0, "closed-form", "none")
    if planning.is_class_solved_directly(states.size, problem.requested_method):
        log_weights, error = solve_log_stationary(network, build_log_submatrix(network, states))
        if error <= problem.tol:
            return build_result(log_weights, error, "direct", "gth")
    log_distribution, error = problem.solve_class(states)
    return build_result(log_distribution[states], error, problem.plan.method, problem.solver_name)
