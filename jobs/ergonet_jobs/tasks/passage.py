"""The mean first-passage time, the committor and the transient distribution from initial states."""

import math
import sys
from dataclasses import dataclass
from functools import partial
from typing import Any

import ergonet as en

from .option_types import (
    NonNegativeInt,
    SolverOptions,
    check_passage_options,
    get_passage_kwargs,
    plan_passage_solves,
)
from .serialization import Summary, serialize_attributes, serialize_value, summarize_distribution
from .states import StateSet, check_flip_count, parse_state, parse_state_set, reverse_state
from .task import Column, Task, TaskContext, TaskOutput

PARTS = ("committor", "passage_time", "later")
_LOG_FLOAT_MAX = math.log(sys.float_info.max)


@dataclass(frozen=True)
class PassageOptions(SolverOptions):
    """`flips` selects as the target all states at that Hamming distance from `start`, or more."""

    start: StateSet = "pattern 1"
    target: StateSet | None = None
    flips: NonNegativeInt | None = None
    avoid: StateSet | None = None
    steps: NonNegativeInt | None = None


def _list_inputs(options: PassageOptions) -> list[str]:
    has_target, has_flips = options.target is not None, options.flips is not None
    is_target_required = options.steps is None or options.avoid is not None
    if (has_target and has_flips) or (is_target_required and not has_target and not has_flips):
        raise en.InputError("the task passage needs either a target or a number of flips")
    if "pattern" in f"{options.start} {options.target} {options.avoid}":
        return ["network", "patterns"]
    return ["network"]


def _check_options(context: TaskContext) -> None:
    check_passage_options(context)
    _parse_state_sets(context)


def _run_task(context: TaskContext) -> TaskOutput:
    start, target, avoid = _parse_state_sets(context)
    network, step_count = context.network, context.options.steps
    solver_kwargs = get_passage_kwargs(context)
    # All initial states have the same weight.
    passage_kwargs: dict[str, Any] = solver_kwargs | {"weights": "uniform", "log": True}
    fields = _get_state_set_texts(context)
    if avoid:  # The committor comes first, because it may reject its sets.
        compute = partial(en.committor, network, start, target, avoid, **passage_kwargs)
        fields["log_committor"] = context.failures.try_part("committor", compute)
    if target:
        compute = partial(en.passage_time, network, start, target, **passage_kwargs)
        fields["log_passage_time"] = context.failures.try_part("passage_time", compute)
    if step_count is not None:
        compute_transient = partial(en.evolve, network, start, step_count, **solver_kwargs)
        fields["later"] = context.failures.try_part("later", compute_transient)
    return {"journey": en.Journey(**fields)}


def _parse_state_sets(context: TaskContext) -> list[Any]:
    """Return the start, target and avoided sets, each None if it is not specified."""
    return [
        None if text is None else parse_state_set(text, context.network.size, context.patterns)
        for text in _get_state_set_texts(context).values()
    ]


def _get_state_set_texts(context: TaskContext) -> dict[str, Any]:
    options, unit_count = context.options, context.network.size
    target = options.target
    if options.flips is not None:
        check_flip_count(options.flips, unit_count)
        if any(token in options.start for token in (",", "within", "exactly")):
            raise en.InputError("flips are counted from a single state; give a target instead")
        reversed_start = reverse_state(parse_state(options.start, unit_count, context.patterns))
        target = f"within {unit_count - options.flips} of {reversed_start}"
    return {"start": options.start, "target": target, "avoid": options.avoid}


def _compute_scalars(context: TaskContext, output: TaskOutput) -> TaskOutput:
    result = output["journey"]
    scalars = {
        "passage_time": _exponentiate_log_value(result.log_passage_time),
        "committor": _exponentiate_log_value(result.log_committor),
    }
    if result.log_passage_time is not None:
        scalars["log10_passage_time"] = result.log_passage_time / math.log(10)
    if result.later:
        scalars["later_activity"] = float(result.later.mean.mean())
        if context.patterns is not None:
            scalars["later_overlap"] = result.later.mean_overlaps(context.patterns)[0]
    return scalars


def summarize_passage(result: en.Journey, max_entries: int) -> Summary:
    """Return the JSON summary. A value that overflows, and the logarithm of 0 or ∞, are None."""
    summary = serialize_attributes(result, "start", "target", "avoid")
    for name in ("passage_time", "committor"):
        if (log_value := getattr(result, f"log_{name}")) is not None:
            summary[name] = serialize_value(_exponentiate_log_value(log_value))
            summary[f"log10_{name}"] = serialize_value(log_value / math.log(10))
    if result.later:
        summary["later"] = {"time": result.later.time} | summarize_distribution(
            result.later, max_entries
        )
    return summary


def _exponentiate_log_value(log_value: float | None) -> float | None:
    """Return None on overflow, because an infinite time means that the target may be missed."""
    if log_value is None or _LOG_FLOAT_MAX < log_value < math.inf:
        return None
    return math.exp(log_value)


_HAS_TARGET = ("target", "flips")
_COLUMNS = {
    "passage_time": Column(
        "The mean first-passage time from the start to the target, in steps",
        conditions=_HAS_TARGET,
        log_column="log10_passage_time",
    ),
    "log10_passage_time": Column(
        "The logarithm of the passage time, which does not overflow",
        "detail",
        conditions=_HAS_TARGET,
    ),
    "committor": Column(
        "The probability of reaching the target before the avoided set", conditions=("avoid",)
    ),
    "later_activity": Column(
        "The mean activity after the given steps", zero_tolerance=1e-8, conditions=("steps",)
    ),
    "later_overlap": Column(
        "The mean overlap with pattern 1 after the given steps",
        zero_tolerance=1e-8,
        conditions=("steps",),
    ),
}
TASK = Task(
    _run_task,
    _COLUMNS,
    PassageOptions,
    _compute_scalars,
    _list_inputs,
    _check_options,
    plan_passage_solves,
)
