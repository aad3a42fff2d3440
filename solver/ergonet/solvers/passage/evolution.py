"""The transient distribution x·P^t."""

from dataclasses import replace
from decimal import Decimal
from typing import Any

import numpy as np

from ... import planning
from ...arrays import EPSILON, LOG_TINY, Floats, compute_log
from ...errors import ConvergenceError, TooLarge
from ...model.network import Network
from ...model.state_sets import DistributionStart, parse_start
from ...model.transitions import estimate_rounding_error
from ...model.validation import parse_choice, parse_integer
from ..monitor import ProgressCallback, ProgressMonitor
from ..spectrum.squaring import SCALE, build_scaled_matrix, square_scaled_matrix
from ..stationary.aggregation import LOG_RESOLVED
from ..stationary.result import Law
from .renewal import PASSAGE_METHODS, PassageProblem, create_passage_problem

_MAX_PRODUCT_STEPS = 10**6
_MAX_SQUARING_STEPS = 1e30  # Beyond this, the probabilities that squaring drops could accumulate.
_ROUNDINGS_PER_SQUARING = 100  # The rounding error of a squaring, relative to that of a product.


def evolve(
    network: Network,
    start: Any,
    steps: int,
    *,
    tol: float = 1e-8,
    method: str = "auto",
    device: str = "cpu",
    comm: Any = None,
    progress: ProgressCallback = None,
) -> Law:
    """Return the distribution after a number of steps from `start`. Collective.

    Parameters
    ----------
    start
        As for `passage_time`. The states of a set have equal weights.
    steps
        The number of steps. The method ``"direct"`` squares the matrix, which allows 10^30 steps;
        ``"auto"`` selects it for N ≤ 11 and more than 8·2^N steps. The iterative methods take
        one matrix-vector product per step, for at most 10^6 steps.
    tol
        The relative error of every probability above 1e-280.
    network, method, device, comm, progress
        As for `passage_time`.
    """
    comm = planning.validate_collective_call(network, comm, device, steps)
    with comm.synchronize_errors():
        is_integral_float = isinstance(steps, float) and steps.is_integer()  # Such as 1e12.
        steps = parse_integer(int(steps) if is_integral_float else steps, "steps", 0)
        start_set = parse_start(start, network, is_lumped=False)
    planning.check_device(parse_choice(method, "method", PASSAGE_METHODS), comm)
    may_lump = isinstance(start_set, DistributionStart) and start_set.distribution.is_enumerable
    if planning.is_evolved_by_squaring(network, method, steps):
        method, comm = "direct", replace(comm, device="cpu")
    elif may_lump and planning.is_start_lumped(network, method, steps):
        method, comm = "populations", replace(comm, device="cpu")
        start_set = parse_start(start, network, is_lumped=True)

    monitor = ProgressMonitor(progress, "transient distribution")
    with create_passage_problem(network, comm, [start_set], method, tol, monitor) as problem:
        plan = problem.plan
        max_steps = _MAX_PRODUCT_STEPS if plan.is_iterative else _MAX_SQUARING_STEPS
        if steps > max_steps:
            raise TooLarge(
                f"the method {plan.method} takes at most {max_steps:.0e} steps, "
                f"not {Decimal(steps):.3g}; "
                "for the long-run behaviour, see stationary and metastable_sets"
            )
        error = _estimate_error(problem, steps)
        if error > tol:
            raise ConvergenceError(
                f"the relative rounding error is {error:.1g}; loosen tol={tol:g}"
            )
        advance = _advance_by_products if plan.is_iterative else _advance_by_squaring
        weights = advance(problem, np.exp(problem.space.compute_log_start(start_set)), steps)
        log_distribution = compute_log(weights / weights.sum())
        log_resolved = np.where(log_distribution > LOG_RESOLVED, log_distribution, -np.inf)
        distribution = problem.space.build_distribution(log_resolved)
    solve_details = plan.method, "none", monitor.product_count
    return Law(network, distribution, error, *solve_details, time=float(steps), device=plan.device)


def _estimate_error(problem: PassageProblem, step_count: int) -> float:
    # A path's errors accumulate only over its improbable transitions, whose logarithms are bounded.
    min_log_probability = problem.operator.min_log_probability
    log_range = min(-min_log_probability * step_count, -LOG_TINY) if step_count else 0.0
    path_error = estimate_rounding_error(problem.network, log_range)
    rounding_count = step_count
    if not problem.plan.is_iterative:
        rounding_count = _ROUNDINGS_PER_SQUARING * step_count.bit_length()
    return float(path_error * (1 + np.log1p(float(step_count))) + 4 * EPSILON * rounding_count)


def _advance_by_products(problem: PassageProblem, start: Floats, step_count: int) -> Floats:
    operator = problem.operator
    vector = operator.layout.scatter_from_host(start)
    for step in range(step_count):
        vector = operator.rmatvec(vector)
        problem.monitor.fraction = step / step_count
        problem.monitor.record_product()
    return operator.layout.gather_to_host(vector)


def _advance_by_squaring(problem: PassageProblem, start: Floats, step_count: int) -> Floats:
    """Return a multiple of `start`·P^`step_count`, by binary exponentiation of the dense P."""
    power = build_scaled_matrix(problem.plan.operator.log_matrix)
    vector = start * SCALE
    for bit in range(step_count.bit_length()):
        if bit > 0:
            power = square_scaled_matrix(power)
        if step_count >> bit & 1:
            vector = vector @ power / SCALE
    return vector
