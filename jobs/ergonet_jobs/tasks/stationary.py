"""The stationary distribution and, with the method truncated, the basins."""

import re
from dataclasses import dataclass
from typing import Annotated, Any

import ergonet as en

from .option_types import PositiveFloat, SolverOptions, check_tolerance_option, resolve_tolerance
from .states import parse_state
from .task import Column, Task, TaskContext, TaskOutput


def _normalize_seeds(text: Any) -> str:
    if not isinstance(text, str) or not re.fullmatch(r"[-+01, ]+", text):
        raise ValueError(
            'should be the states to retain, like "++-,-+-"; a random seed is called seed'
        )
    return text.replace(" ", "").translate(str.maketrans("10", "+-"))


@dataclass(frozen=True)
class StationaryOptions(SolverOptions):
    """`seeds` are the initial states of a truncation, and `memory` is its budget in GB."""

    seeds: Annotated[Any, _normalize_seeds] = None
    memory: PositiveFloat | None = None

    @property
    def memory_bytes(self) -> float | None:
        """The memory budget in bytes."""
        return None if self.memory is None else self.memory * 1e9


def _check_options(context: TaskContext) -> None:
    check_tolerance_option(context)
    _parse_seeds(context)
    options = context.options
    if options.method == "truncated" and options.device != "cpu":
        raise en.InputError(f"method='truncated' does not run on device={options.device!r}")


def _parse_seeds(context: TaskContext) -> list[str] | None:
    if not context.options.seeds:
        return None
    return [parse_state(seed, context.network.size) for seed in context.options.seeds.split(",")]


def _plan_task(context: TaskContext) -> en.Plan:
    options = context.options
    return en.plan(
        context.network,
        tol=resolve_tolerance(options.tol, options.method),
        method=options.method,
        memory=options.memory_bytes,
        device=options.device,
        comm=context.comm,
    )


def _run_task(context: TaskContext) -> TaskOutput:
    """Reuse another task's result, if any. A truncation may have basins but no distribution."""
    network, options = context.network, context.options
    kwargs = context.runtime_kwargs
    kwargs["tol"] = resolve_tolerance(options.tol, options.method)
    if options.method == "truncated":
        truncation = context.get_cached_result("truncation")
        if truncation is None:
            seeds = _parse_seeds(context)
            truncation = en.truncate(network, seeds=seeds, memory=options.memory_bytes, **kwargs)
        return {"stationary": truncation.law, "truncation": truncation}
    distribution = context.get_cached_result("stationary")
    if distribution is None:
        distribution = en.stationary(
            network, method=options.method, device=options.device, **kwargs
        )
    return {"stationary": distribution}


def _compute_scalars(context: TaskContext, output: TaskOutput) -> TaskOutput:
    distribution, truncation = output["stationary"], output.get("truncation")
    scalars: TaskOutput
    if distribution is None:
        scalars = {"stationary_method": "truncated", "reason": output["truncation"].reason}
    else:
        scalars = {
            "mean_activity": float(distribution.mean.mean()),
            "largest_probability": max(distribution.likeliest(1).values(), default=None),
            "error": distribution.error,
            "stationary_method": distribution.method,
        }
    if truncation is not None:
        scalars["basins"] = len(truncation.basins)
        scalars["basin_lifetime"] = truncation.basins[0].lifetime
    return scalars


_IS_TRUNCATED = ("method=truncated",)
_COLUMNS = {
    "mean_activity": Column("The stationary mean, averaged over the units", zero_tolerance=1e-8),
    "largest_probability": Column("The largest stationary probability of a state"),
    "error": Column("The estimated error of the stationary distribution", "detail"),
    "stationary_method": Column("The method that computed the stationary distribution", "detail"),
    "basins": Column("The number of basins of the truncation", "detail", conditions=_IS_TRUNCATED),
    "basin_lifetime": Column(
        "The mean lifetime of the truncation's first basin, in steps", conditions=_IS_TRUNCATED
    ),
}
TASK = Task(
    _run_task,
    _COLUMNS,
    StationaryOptions,
    _compute_scalars,
    check=_check_options,
    plan=_plan_task,
    option_conditions={"seeds": _IS_TRUNCATED, "memory": _IS_TRUNCATED},
)
