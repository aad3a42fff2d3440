"""Entropies and correlations of the stationary distribution."""

import math
from dataclasses import dataclass, replace

import ergonet as en

from . import stationary
from .option_types import NonNegativeInt
from .serialization import Summary, serialize_attributes
from .task import Column, TaskContext, TaskOutput

ENTROPY_NAMES = ("entropy", "entropy_rate", "mutual_information", "entropy_production")
NO_DISTRIBUTION_MESSAGE = "observables require the stationary distribution"
_MATRIX_NAMES = ("correlation", "covariance", "lagged_correlation", "lagged_covariance")
_MAX_SERIALIZED_UNITS = 1024  # Larger matrices would be hundreds of megabytes of JSON.


@dataclass(frozen=True)
class ObservablesOptions(stationary.StationaryOptions):
    """`lag` is the number of steps of the lagged correlations."""

    lag: NonNegativeInt = 1


def _check_options(context: TaskContext) -> None:
    stationary.TASK.check(context)
    en.check_observables(context.network, context.options.lag, context.patterns)


def _is_solved_on_device(context: TaskContext) -> bool:
    """Return whether a solve would use the requested device, and not fall back to the CPU."""
    try:
        return context.options.device in stationary.TASK.plan(context).device.split("+")
    except en.TooLarge:
        return False


def _run_task(context: TaskContext) -> TaskOutput:
    options = context.options
    distribution = stationary.TASK.run(context)["stationary"]
    if distribution is None:
        raise en.ConvergenceError(NO_DISTRIBUTION_MESSAGE)
    if distribution.device != options.device and _is_solved_on_device(context):
        # A distribution that was loaded from a point file has the device "cpu".
        distribution = replace(distribution, device=options.device)
    observables = distribution.observables(options.lag, context.patterns, **context.runtime_kwargs)
    return {"observables": observables}


def _compute_scalars(context: TaskContext, output: TaskOutput) -> TaskOutput:
    return {name: getattr(output["observables"], name) for name in _COLUMNS}


def summarize_observables(observables: en.Observables) -> Summary:
    """Return the JSON summary. JSON lacks infinity, so a flag marks infinite entropy production."""
    names = [name + suffix for name in ENTROPY_NAMES for suffix in ("", "_error")]
    summary = serialize_attributes(observables, *names, "correlation_error", "lag", "mean_overlaps")
    summary["entropy_production_infinite"] = math.isinf(observables.entropy_production)
    has_matrices = len(observables.correlation) <= _MAX_SERIALIZED_UNITS
    for name in _MATRIX_NAMES:
        summary[name] = getattr(observables, name).tolist() if has_matrices else None
    return summary


_COLUMNS = {
    "entropy": Column("The entropy of the stationary distribution"),
    "entropy_rate": Column("The conditional entropy of the next state, given the current state"),
    "mutual_information": Column("The mutual information between consecutive states"),
    "entropy_production": Column("The entropy production per step; 0 under detailed balance"),
    "entropy_production_error": Column("The absolute error of the entropy production", "detail"),
}
TASK = replace(
    stationary.TASK,
    run=_run_task,
    columns=_COLUMNS,
    options=ObservablesOptions,
    compute_scalars=_compute_scalars,
    check=_check_options,
)
