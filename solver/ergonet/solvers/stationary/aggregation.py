"""The stationary distribution by iterative aggregation-disaggregation, with an error estimate."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ...arrays import LOG_TINY, Floats
from ...linalg.partition import Partition
from ...operators.base import AggregableOperator
from ..checkpoint_entry import CheckpointEntry
from ..monitor import ProgressMonitor
from .cycle import AggregationCycle, CycleParameters
from .iteration import SAFETY_FACTOR, Iteration, IterationState, Measure, create_precision_error
from .moments import build_moment_preconditioner
from .partitioning import partition_by_basins

LOG_RESOLVED = float(np.log(1e-282))  # The error estimate does not cover smaller probabilities.


@dataclass(frozen=True, eq=False)
class AggregationSolution:
    """The distributed log π, its largest relative error, and the cycle that produced it."""

    log_distribution: Floats
    error: float
    partition: Partition
    parameters: CycleParameters
    condition_estimate: float | None

    def discard_condition_estimate(self) -> AggregationSolution:
        """Return this solution as an initial guess for a chain that is less similar to its own."""
        return replace(self, condition_estimate=None)


def solve_by_aggregation(
    operator: AggregableOperator,
    tol: float,
    monitor: ProgressMonitor,
    measure: Measure | None = None,
    nearby: AggregationSolution | None = None,
) -> AggregationSolution:
    """Return the stationary distribution of a chain with one recurrent class. Collective.

    Parameters
    ----------
    operator
        The chain.
    tol
        The relative error of every entry above e^`LOG_RESOLVED`. Smaller entries become −∞.
    monitor
        Counts the products. Its checkpoint, if any, provides the initial guess.
    measure
        If given, the error estimate covers its values in any range, and no entry is replaced.
    nearby
        The solution for a chain with the same dominant transitions, and entries within a small
        factor of this one's. Its partition and condition estimate are reused, so the error is an
        estimate even if that of `nearby` was proved.
    """
    preconditioner, state = None, IterationState()
    if nearby:
        partition, log_iterate = nearby.partition, nearby.log_distribution
        dominant, log_range = nearby.parameters.dominant, nearby.parameters.log_range
        on_attractor = operator.layout.xp.ones(1, bool)
        if nearby.condition_estimate:
            state = IterationState(nearby.condition_estimate, is_verified=True)
    else:
        initial = partition_by_basins(operator)
        partition, on_attractor, log_range = initial.partition, initial.on_attractor, -LOG_TINY
        uses_splitting = initial.is_low_noise or operator.cost_model.always_excludes_dominant
        dominant = operator.split_dominant() if uses_splitting else None
        # At low noise one cycle corrects an underestimate, whereas an overestimate only decays.
        log_iterate = np.where(on_attractor | (not initial.is_low_noise), 0.0, -log_range)
        if not initial.is_low_noise and not dominant:
            log_iterate, preconditioner = build_moment_preconditioner(
                operator, monitor, log_iterate
            )
        if preconditioner:
            partition = Partition.create_trivial(operator.layout)
    entry = CheckpointEntry(monitor, operator, "law", float(tol), dominant is None)
    if saved := entry.saved_state:
        log_iterate, log_range = saved.vectors[0], saved.numbers["log_range"]
        partition = Partition(saved.vectors[1].astype(np.int64), saved.numbers["aggregate_count"])
        state = IterationState(**saved.numbers["state"])

    while True:
        rounding = operator.estimate_rounding_error(min(log_range, -operator.min_log_probability))
        if rounding > tol / 2:
            raise create_precision_error(rounding, tol)
        parameters = CycleParameters(operator, dominant, log_range, monitor, preconditioner)
        cycle = AggregationCycle(parameters, partition)
        iteration = Iteration(cycle, log_iterate, tol - rounding, state, entry)
        del cycle, log_iterate  # The largest problems need the memory.
        error = rounding + iteration.converge()
        partition, log_distribution = iteration.cycle.partition, iteration.normalize_iterate()
        if iteration.cycle.may_depend_on_regularization:
            error += iteration.estimate_regularization_error(
                measure or partial(np.maximum, LOG_RESOLVED)
            )
        if error <= tol:
            break
        log_range *= 4
        log_iterate, state = np.where(on_attractor, log_distribution, -log_range), IterationState()
    if not measure:
        log_distribution = np.where(log_distribution > LOG_RESOLVED, log_distribution, -np.inf)
    condition_estimate = iteration.amplification / SAFETY_FACTOR
    return AggregationSolution(log_distribution, error, partition, parameters, condition_estimate)
