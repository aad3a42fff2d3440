"""The stationary distribution π = πP, accurate in every entry."""

from contextlib import suppress
from typing import Any

from .. import planning
from ..errors import ConvergenceError
from ..model.distributions import DenseDistribution, ProductDistribution
from ..model.graph import label_components
from ..model.network import Network
from ..model.validation import parse_choice
from ..operators.registry import METHODS
from ..runtime.communicator import Communicator
from ..tolerance import check_tolerance, create_direct_method_error
from .monitor import ProgressCallback, ProgressMonitor
from .recurrence import get_unique_class
from .stationary.result import Law


def stationary(
    network: Network,
    *,
    tol: float = 1e-8,
    method: str = "auto",
    device: str = "cpu",
    comm: Any = None,
    progress: ProgressCallback = None,
) -> Law:
    """Return the stationary distribution. Collective.

    Parameters
    ----------
    network
        The network.
    tol
        The relative error of every probability above 1e-280.
    method
        ``"auto"`` selects the fastest method that applies and fits, which `plan` reports. The
        others are ``"closed-form"``, ``"direct"``, ``"factored"``, ``"contracted"``,
        ``"populations"`` and ``"sequential"``. ``"truncated"`` is never selected automatically,
        because its `tol` is in the L1 norm.
    device
        ``"cpu"``, or ``"cuda"`` to run the factored and sequential methods on a GPU for each rank.
    comm
        The MPI communicator; by default all ranks.
    progress
        Called with a `Progress` after each product with P.

    Raises
    ------
    NotErgodic
        If the stationary distribution is not unique; see `recurrent_classes`.
    TooLarge
        If the problem does not fit in memory.
    ConvergenceError
        If the error estimate does not reach `tol`.
    """
    comm = planning.validate_collective_call(network, comm, device, tol, method)
    method = parse_choice(method, "method", METHODS)
    check_tolerance(tol, method)
    planning.check_device(method, comm)
    if method == "truncated":
        from .truncation.solve import truncate

        truncation = truncate(network, tol=tol, comm=comm, progress=progress)
        if truncation.law is None:
            raise ConvergenceError(
                f"{truncation.reason}; truncate gives each basin's own distribution"
            )
        return truncation.law
    components, component_tol = planning.split_into_components(network, method, tol)
    results = [_solve_component(part, comm, component_tol, method, progress) for part in components]
    if len(results) == 1:
        return results[0]
    error = sum(result.error for result in results)
    if error > tol:
        raise ConvergenceError(f"the components' errors add up to {error:.1g}; loosen tol={tol:g}")
    distributions = tuple(result.distribution for result in results)
    return Law(
        network,
        ProductDistribution(label_components(network), distributions),
        error,
        planning.join_names([result.method for result in results]),
        planning.join_names([result.solver for result in results]),
        sum(result.steps for result in results),
        device="cuda" if any(result.device == "cuda" for result in results) else "cpu",
    )


def _solve_component(
    network: Network, comm: Communicator, tol: float, method: str, progress: ProgressCallback
) -> Law:
    monitor = ProgressMonitor(progress, "stationary distribution")
    candidates = planning.iterate_stationary_candidates(network, comm, method, tol)
    candidate = next(candidates)
    if not candidate.is_iterative:
        return _solve_directly(network, tol, candidate)
    if candidate.is_reduced:
        with suppress(ConvergenceError):  # The full chain can also be aggregated.
            return _solve_iteratively(network, tol, candidate, monitor)
        candidate = next(candidates)
    return _solve_iteratively(network, tol, candidate, monitor)


def _solve_directly(network: Network, tol: float, candidate: planning.Candidate) -> Law:
    error = candidate.estimate_direct_error()
    if error > tol:
        raise create_direct_method_error(candidate.method, error, tol)
    if candidate.compute_closed_form:
        return Law(network, candidate.compute_closed_form(), error, candidate.method, "none")
    if candidate.operator.stationary is None:
        get_unique_class(candidate.operator.recurrent_classes, network)
    distribution = DenseDistribution(candidate.operator.stationary[0])
    return Law(network, distribution, error, candidate.method, "gth")


def _solve_iteratively(
    network: Network, tol: float, candidate: planning.Candidate, monitor: ProgressMonitor
) -> Law:
    from ..linalg.eigensolvers import get_solver_name
    from ..runtime.threads import limit_blas_to_one_thread
    from .stationary.aggregation import solve_by_aggregation

    with limit_blas_to_one_thread():
        operator = candidate.operator_plan.build()
        solver = get_solver_name(operator.comm)
        classes = operator.space.find_recurrent_classes(operator.comm, operator.min_log_probability)
        get_unique_class(classes, network)
        solution = solve_by_aggregation(operator, tol, monitor)
    return Law(
        network,
        operator.space.gather_distribution(operator.layout, solution.log_distribution),
        float(solution.error),
        candidate.method,
        solver,
        monitor.product_count,
        device=candidate.device,
    )
