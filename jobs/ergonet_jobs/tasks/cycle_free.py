"""The cycle-free check: of the analog network if a gain is set, otherwise of the mean dynamics."""

from dataclasses import dataclass
from typing import Annotated

import ergonet as en

from .analog import (
    AnalogOptions,
    UpdateOptions,
    find_nondefault_option,
    get_solver_kwargs,
    plan_matvecs,
)
from .option_types import create_range_validator
from .serialization import Summary, serialize_attributes
from .task import Column, Task, TaskContext, TaskOutput

_Tolerance = Annotated[float, create_range_validator(lambda tol: 0 < tol < 1, "in (0, 1)")]


@dataclass(frozen=True)
class CycleFreeOptions(UpdateOptions, AnalogOptions):
    """The options of `en.cycle_free`."""

    proof: bool = False
    witness: bool = True
    eigenvalue_tol: _Tolerance | None = None


def _list_inputs(options: CycleFreeOptions) -> list[str]:
    if options.gain is not None:
        return ["weights"]
    analog_names = [name for name in vars(options) if name not in ("alpha", "update")]
    if name := find_nondefault_option(options, analog_names):
        raise en.InputError(f"{name} is for an analog network, which needs a gain")
    return ["network"]


def _run_task(context: TaskContext) -> TaskOutput:
    if context.options.gain is None:
        return {"cycle_free": en.mean_cycle_free(context.network, comm=context.comm)}
    # A job shares `update` with the task simulate, so a point may be a flow, which has no map.
    if context.options.update == "flow":
        return {"cycle_free": None}
    kwargs = get_solver_kwargs(context.options)
    return {"cycle_free": en.cycle_free(context.weights, **kwargs, comm=context.comm)}


def _compute_scalars(context: TaskContext, output: TaskOutput) -> TaskOutput:
    check = output["cycle_free"]
    if check is None:
        return {"verdict": "not applicable", "verdict_basis": "a flow takes no steps"}
    names = "verdict", "lowest_eigenvalue", "max_alpha", "max_gain"
    return {name: getattr(check, name) for name in names} | {"verdict_basis": check.basis}


def summarize_cycle_check(check: en.CycleCheck) -> Summary:
    """Return all fields and the period of the witness. An infinite `max_gain` becomes None."""
    period = None if check.witness is None else len(check.witness)
    return serialize_attributes(check) | {"period": period}


_COLUMNS = {
    "verdict": Column("Whether the deterministic dynamics can cycle", "category"),
    "lowest_eigenvalue": Column("The lowest eigenvalue of Q; above 0 there are no cycles"),
    "max_alpha": Column("Every uniform α below this value is cycle-free"),
    "max_gain": Column("Every uniform gain below this value is cycle-free"),
    "verdict_basis": Column("The basis of the verdict", "detail"),
}
_DISCRETE_TIME = ("update=parallel", "update=sequential")
TASK = Task(
    _run_task,
    _COLUMNS,
    CycleFreeOptions,
    _compute_scalars,
    _list_inputs,
    plan=lambda context: plan_matvecs(context, "lowest eigenvalue", 1000, 50),
    option_conditions=dict.fromkeys(("proof", "witness", "eigenvalue_tol"), _DISCRETE_TIME),
)
