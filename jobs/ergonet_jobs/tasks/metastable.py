"""The metastable sets, with their stationary weights and lifetimes."""

import math
from dataclasses import dataclass
from functools import partial

import ergonet as en

from .option_types import (
    PositiveInt,
    SolverOptions,
    check_passage_options,
    get_passage_kwargs,
    plan_passage_solves,
)
from .serialization import Summary, serialize_attributes
from .task import Column, Task, TaskContext, TaskOutput


@dataclass(frozen=True)
class MetastableOptions(SolverOptions):
    """`sets` is the number of metastable sets."""

    sets: PositiveInt = 12


def find_metastable_sets(context: TaskContext, max_seconds: float = math.inf) -> TaskOutput:
    """Run the task, or raise `TimeLimitExceeded` if estimated above `max_seconds`. Collective."""
    landscape = en.metastable_sets(
        context.network,
        context.patterns,
        count=context.options.sets,
        max_seconds=max_seconds,
        **get_passage_kwargs(context),
    )
    return {"landscape": landscape}


def _compute_scalars(context: TaskContext, output: TaskOutput) -> TaskOutput:
    sets = output["landscape"].sets
    pattern_sets = [entry for entry in sets if entry.name.startswith(("pattern", "reversed"))]
    pattern_weight = math.fsum(entry.weight for entry in pattern_sets)
    total_weight = math.fsum(entry.weight for entry in sets)
    first_pattern_lifetimes = (entry.lifetime for entry in sets if entry.name == "pattern 1")
    return {
        "metastable_sets": len(sets),
        "longest_lifetime": max(entry.lifetime for entry in sets),
        "pattern_lifetime": next(first_pattern_lifetimes, None),
        "pattern_weight": None if context.patterns is None else pattern_weight / total_weight,
    }


def summarize_landscape(landscape: en.Landscape) -> Summary:
    """Return the JSON summary. An infinite lifetime is None."""
    sets = [serialize_attributes(entry) for entry in landscape.sets]
    return serialize_attributes(landscape) | {"sets": sets}


_COLUMNS = {
    "metastable_sets": Column("The number of metastable sets", "detail"),
    "longest_lifetime": Column(
        "The longest mean lifetime of a metastable set, in steps; infinite above 1e308"
    ),
    "pattern_lifetime": Column(
        "The mean lifetime of the set of pattern 1, if that is an attractor; infinite above 1e308"
    ),
    "pattern_weight": Column("The fraction of time in the sets of the patterns and their reverses"),
}
TASK = Task(
    find_metastable_sets,
    _COLUMNS,
    MetastableOptions,
    _compute_scalars,
    check=check_passage_options,
    plan=partial(plan_passage_solves, solve_count=2),
)
