"""The leading eigenvalues of P and the spectral gaps."""

from dataclasses import dataclass

import ergonet as en

from . import stationary
from .option_types import PositiveInt
from .serialization import Summary, serialize_attributes
from .task import Column, Task, TaskContext, TaskOutput

_SCALAR_NAMES = ("gap", "gap_bound", "real_gap", "lowest")


@dataclass(frozen=True)
class SpectrumOptions(stationary.StationaryOptions):
    """The inherited options determine which states a truncation retains."""

    eigenvalues: PositiveInt = 6
    ends: bool = True


def _plan_task(context: TaskContext) -> en.Plan:
    options = context.options
    return en.plan(
        context.network,
        options.eigenvalues,
        method=options.operator_method,
        memory=options.memory_bytes,
        device=options.device,
        comm=context.comm,
    )


def _run_task(context: TaskContext) -> TaskOutput:
    options = context.options
    is_truncated = options.method == "truncated"
    truncation = stationary.TASK.run(context)["truncation"] if is_truncated else None
    spectrum = en.spectrum(
        truncation if is_truncated else context.network,
        options.eigenvalues,
        ends=options.ends,
        method=options.operator_method,
        device=options.device,
        **context.runtime_kwargs,
    )
    return {"spectrum": spectrum, "truncation": truncation}


def _compute_scalars(context: TaskContext, output: TaskOutput) -> TaskOutput:
    scalars = serialize_attributes(output["spectrum"], *_SCALAR_NAMES, "lumped")
    return scalars | {"spectrum_method": output["spectrum"].method}


def summarize_spectrum(spectrum: en.Spectrum) -> Summary:
    return serialize_attributes(spectrum) | serialize_attributes(spectrum, *_SCALAR_NAMES)


_COLUMNS = {
    "gap": Column("1 − |λ₂|, the mixing rate of the chain"),
    "gap_bound": Column("An upper bound on the gap, even if the gap is not resolved", "detail"),
    "real_gap": Column("1 − the second largest real part: the decay rate of a memory"),
    "lowest": Column(
        "The lowest real eigenvalue of P; near −1 it indicates an approximate 2-cycle",
        zero_tolerance=1e-6,
    ),
    "lumped": Column(
        "Whether a spectrum stored by version 0.2.0 is only that of the lumped chain", "detail"
    ),
    "spectrum_method": Column("The method that computed the spectrum", "detail"),
}
TASK = Task(
    _run_task,
    _COLUMNS,
    SpectrumOptions,
    _compute_scalars,
    check=stationary.TASK.check,
    plan=_plan_task,
    option_conditions=stationary.TASK.option_conditions | {"tol": ("method=truncated",)},
)
