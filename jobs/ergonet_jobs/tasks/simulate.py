"""Trajectories of an analog network, and the stability of their most frequent fixed point."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import ergonet as en

from .analog import (
    TrajectoryOptions,
    UpdateOptions,
    find_nondefault_option,
    get_solver_kwargs,
    list_inputs_requiring_gain,
    plan_matvecs,
)
from .option_types import PerUnit, PositiveFloat, PositiveInt, create_range_validator
from .serialization import Summary, serialize_attributes
from .task import Column, Task, TaskContext, TaskOutput

_NETWORK_KEYWORDS = ("gain", "alpha", "bias", "activation", "tau", "symmetrize")
_UNUSED_OPTIONS_BY_UPDATE = {
    "parallel": ("order", "tau", "dt"),
    "sequential": ("tau", "dt"),
    "flow": ("order", "alpha"),
}
_MAX_STABILITY_UNITS = 100_000  # The stability analysis of a larger network is slow.
_MAX_STABILITY_TOL = 1e-6

_OrbitTolerance = Annotated[
    float, create_range_validator(lambda tol: 0 < tol < 0.01, "in (0, 0.01)")
]


@dataclass(frozen=True)
class SimulateOptions(UpdateOptions, TrajectoryOptions):
    """The options of `en.simulate`."""

    order: Literal["cyclic", "random"] = "cyclic"
    tau: PerUnit = None
    dt: PositiveFloat | None = None
    orbit_tol: _OrbitTolerance | None = None
    every: PositiveInt | None = None
    keep_states: bool = False


def _check_options(context: TaskContext) -> None:
    options = context.options
    if name := find_nondefault_option(options, _UNUSED_OPTIONS_BY_UPDATE.get(options.update, ())):
        raise en.InputError(f"{name} does not apply to the update {options.update}")


def _plan_task(context: TaskContext) -> en.Plan:
    start_count = context.options.starts or 1
    # Most trajectories converge long before the last step.
    step_count = min(context.options.steps or 1000, 1000)
    return plan_matvecs(context, "simulation", start_count * step_count, 4 * start_count)


def _run_task(context: TaskContext) -> TaskOutput:
    kwargs = get_solver_kwargs(context.options)
    simulation = en.simulate(context.weights, **kwargs, **context.runtime_kwargs)
    return {"simulation": simulation, "stability": _compute_stability(context, simulation, kwargs)}


def _compute_stability(
    context: TaskContext, simulation: en.Simulation, kwargs: dict[str, Any]
) -> en.Stability | None:
    state = next((orbit.states[0] for orbit in simulation.orbits if orbit.period == 1), None)
    is_accurate = kwargs.get("tol", 0) <= _MAX_STABILITY_TOL
    if state is not None and state.size <= _MAX_STABILITY_UNITS and is_accurate:
        network_kwargs = {name: kwargs[name] for name in _NETWORK_KEYWORDS if name in kwargs}
        with suppress(en.TooLarge):
            return en.stability(context.weights, **network_kwargs, state=state, comm=context.comm)
    return None


def _compute_scalars(context: TaskContext, output: TaskOutput) -> TaskOutput:
    simulation = output["simulation"]
    return {
        "outcome": Counter(simulation.outcomes).most_common(1)[0][0],
        "cycling": (simulation.periods > 1).mean(),
        "unsettled": (simulation.periods == 0).mean(),
        "orbits": len(simulation.orbits),
    }


def summarize_simulation(simulation: en.Simulation, max_entries: int) -> Summary:
    orbits = [
        {"period": orbit.period} | serialize_attributes(orbit)
        for orbit in simulation.orbits[:max_entries]
    ]
    names = "update", "periods", "labels", "steps", "final", "times", "energy"
    return {
        "outcomes": dict(Counter(simulation.outcomes).most_common()),
        "most_steps": int(simulation.steps.max()),
        "distinct_orbits": len(simulation.orbits),
        "orbits": orbits,
        **serialize_attributes(simulation, *names),
    }


_COLUMNS = {
    "outcome": Column("The most frequent outcome of a trajectory", "category"),
    "cycling": Column("The fraction of trajectories that converged to a cycle"),
    "unsettled": Column("The fraction of trajectories that did not converge"),
    "orbits": Column("The number of distinct fixed points and cycles reached"),
}
TASK = Task(
    _run_task,
    _COLUMNS,
    SimulateOptions,
    _compute_scalars,
    list_inputs_requiring_gain,
    _check_options,
    _plan_task,
)
