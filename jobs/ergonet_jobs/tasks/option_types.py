"""The types by which `batch` validates a job file, and the options of tasks that iterate with P.

An option's type is a built-in type, a `Literal` of strings, one of the types below, or any of those
annotated with validators, which return the normalised value or raise `ValueError`. None means
"not specified". This module avoids pydantic, whose import would add 10% to a short command's time.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, Literal

import ergonet as en

from .task import TaskContext


def create_range_validator(
    predicate: Callable[[float], bool], requirement: str
) -> Callable[[float], float]:
    """Return a validator that raises "should be `requirement`" unless `predicate` holds."""

    def validate_range(value: float) -> float:
        if not predicate(value):
            raise ValueError(f"should be {requirement}, not {value!r}")
        return value

    return validate_range


def normalize_response_name(name: str) -> str:
    """Return the canonical name of a response function, or raise `InputError`."""
    return en.Network([[0.0]], response=name).response.name


PerUnit = Annotated[Any, "one number, a list with one per unit, or a file"]
NonNegativeInt = Annotated[
    int, create_range_validator(lambda n: n >= 0, "greater than or equal to 0")
]
PositiveInt = Annotated[int, create_range_validator(lambda n: n >= 1, "greater than or equal to 1")]
PositiveFloat = Annotated[float, create_range_validator(lambda x: x > 0, "positive")]
Device = Literal["cpu", "cuda"]
if TYPE_CHECKING:
    Method = str
else:
    Method = Literal[en.METHODS]


@dataclass(frozen=True)
class SolverOptions:
    """The options of an iterative solve. The default `tol` depends on the method."""

    method: Method = "auto"
    tol: float | None = None
    device: Device = "cpu"

    @property
    def operator_method(self) -> str:
        """The method for quantities without a closed form, such as spectra and passage times."""
        return "auto" if self.method == "closed-form" else self.method


def resolve_tolerance(tol: float | None, method: str) -> float:
    """Return the tolerance of a solve: an L1 error for a truncation, otherwise a relative error."""
    if tol is not None:
        return tol
    return 1e-6 if method == "truncated" else 1e-8


def check_tolerance_option(context: TaskContext) -> None:
    """Raise `InputError` if `tol` is invalid for the method."""
    if context.options.tol is not None:
        en.check_tolerance(context.options.tol, context.options.method)


def check_passage_options(context: TaskContext) -> None:
    """Raise `InputError` unless the method and `tol` are valid for a first-passage solve."""
    if context.options.method == "truncated":
        raise en.InputError("method truncated does not support passage, metastable or retrieval")
    check_tolerance_option(context)


def get_passage_kwargs(context: TaskContext) -> dict[str, Any]:
    options = context.options
    return {
        "method": options.operator_method,
        "tol": resolve_tolerance(options.tol, options.operator_method),
        "device": options.device,
        **context.runtime_kwargs,
    }


def plan_passage_solves(context: TaskContext, solve_count: int = 1) -> en.Plan:
    """Return the estimated cost of first-passage solves. Collective.

    Each iterates like an eigensolve, even if the stationary distribution has a closed form.
    """
    options = context.options
    plan = en.plan(
        context.network, 1, method=options.operator_method, device=options.device, comm=context.comm
    )
    return replace(plan, seconds=solve_count * plan.seconds)
