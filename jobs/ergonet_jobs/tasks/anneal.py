"""Gain annealing: a search for a low-energy state or a large cut."""

from dataclasses import dataclass

import ergonet as en

from .analog import TrajectoryOptions, find_nondefault_option, get_solver_kwargs, plan_matvecs
from .option_types import PositiveFloat, PositiveInt
from .task import Column, Task, TaskContext, TaskOutput

_UNUSED_BY_MAX_CUT = ("bias", "activation")


@dataclass(frozen=True)
class AnnealOptions(TrajectoryOptions):
    """`gains` is the number of stages. A command may pass the gain of each stage instead."""

    gains: PositiveInt = 40
    stride: PositiveFloat | None = None
    max_cut: bool = False


def _check_options(context: TaskContext) -> None:
    options = context.options
    if options.max_cut and (name := find_nondefault_option(options, _UNUSED_BY_MAX_CUT)):
        raise en.InputError(f"{name} does not apply to a cut")


def _plan_task(context: TaskContext) -> en.Plan:
    options = context.options
    start_count, step_count = options.starts or 8, options.steps or 50
    matvec_count = start_count * step_count * options.gains
    return plan_matvecs(context, "annealing", matvec_count, 50 + 4 * start_count)


def _run_task(context: TaskContext) -> TaskOutput:
    kwargs = get_solver_kwargs(context.options) | context.runtime_kwargs
    if kwargs.pop("max_cut"):
        kwargs = {name: value for name, value in kwargs.items() if name not in _UNUSED_BY_MAX_CUT}
        annealing = en.max_cut(context.weights, **kwargs)
    else:
        annealing = en.anneal(context.weights, **kwargs)
    return {"annealing": annealing, "best_energy": annealing.best_energy, "cut": annealing.cut}


_COLUMNS = {
    "best_energy": Column("The lowest energy found: a local minimum under single flips"),
    "cut": Column("The weight of the largest cut found", conditions=("max_cut",)),
}
TASK = Task(
    _run_task,
    _COLUMNS,
    AnnealOptions,
    list_inputs=lambda options: ["weights"],
    check=_check_options,
    plan=_plan_task,
)
