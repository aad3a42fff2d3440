"""Simulation of an analog network at many step sizes α, to locate the onset of cycles."""

from dataclasses import dataclass
from typing import Annotated, Any

import ergonet as en

from .analog import TrajectoryOptions, get_solver_kwargs, list_inputs_requiring_gain, plan_matvecs
from .option_types import PerUnit, PositiveInt
from .serialization import Summary, serialize_attributes
from .task import Column, Task, TaskContext, TaskOutput


def _normalize_unit_name(unit: Any) -> str:
    return str(unit)  # The command line does not distinguish 1 from "1" either.


@dataclass(frozen=True)
class ScanOptions(TrajectoryOptions):
    """`alphas` is the number of step sizes. A command may pass their values instead."""

    gain: PerUnit = None
    alphas: PositiveInt = 100
    unit: Annotated[Any, _normalize_unit_name] = None


def _plan_task(context: TaskContext) -> en.Plan:
    options = context.options
    start_count, step_count = options.starts or 4, min(options.steps or 1000, 1000)
    return plan_matvecs(context, "scan", options.alphas * start_count * step_count, 7 * start_count)


def _run_task(context: TaskContext) -> TaskOutput:
    kwargs = get_solver_kwargs(context.options) | context.runtime_kwargs
    scan = en.scan_alpha(context.weights, **kwargs)
    return {"scan": scan, "onset": scan.onset}


def summarize_scan(scan: en.AlphaScan) -> Summary:
    """Return the JSON summary. Its ``ranges`` merge consecutive α with the same set of periods."""
    import numpy as np

    ranges: list[Summary] = []
    for index in np.argsort(scan.alphas):
        alpha = float(scan.alphas[index])
        periods = np.unique(scan.periods[index]).tolist()
        if not ranges or ranges[-1]["periods"] != periods:
            ranges.append({"first": alpha, "periods": periods})
        ranges[-1]["last"] = alpha
    return serialize_attributes(scan) | {"onset": scan.onset, "ranges": ranges}


_COLUMNS = {"onset": Column("The smallest α at which a trajectory reached a cycle")}
TASK = Task(
    _run_task, _COLUMNS, ScanOptions, list_inputs=list_inputs_requiring_gain, plan=_plan_task
)
