"""The probability of retrieving each stored pattern from a corrupted cue."""

from dataclasses import dataclass

import ergonet as en

from .option_types import (
    NonNegativeInt,
    SolverOptions,
    check_passage_options,
    get_passage_kwargs,
    plan_passage_solves,
)
from .states import check_flip_count
from .task import Column, Task, TaskContext, TaskOutput


@dataclass(frozen=True)
class RetrievalOptions(SolverOptions):
    """`cue_flips` is the cue's Hamming distance. A command passes a list, to share the solves."""

    cue_flips: NonNegativeInt = 1


def _check_options(context: TaskContext) -> None:
    import numpy as np

    check_passage_options(context)
    if context.patterns is None:
        raise en.InputError("flips need patterns")
    for flip_count in np.ravel(context.options.cue_flips):
        check_flip_count(flip_count, context.network.size)


def _run_task(context: TaskContext) -> TaskOutput:
    """Return probabilities with one row per pattern and one column per flip count."""
    import numpy as np

    flip_counts = np.ravel(context.options.cue_flips)
    rows = [
        en.retrieval(context.network, pattern, flip_counts.tolist(), **get_passage_kwargs(context))
        for pattern in context.patterns
    ]
    return {"flips": flip_counts, "retrieval": np.array(rows)}


def _compute_scalars(context: TaskContext, output: TaskOutput) -> TaskOutput:
    return {"retrieval": output["retrieval"].mean(), "least_retrieval": output["retrieval"].min()}


_COLUMNS = {
    "retrieval": Column("The retrieval probability from a corrupted cue, averaged over patterns"),
    "least_retrieval": Column("The smallest retrieval probability of a pattern"),
}
TASK = Task(
    _run_task,
    _COLUMNS,
    RetrievalOptions,
    _compute_scalars,
    list_inputs=lambda options: ["network", "patterns"],
    check=_check_options,
    plan=lambda context: plan_passage_solves(context, len(context.patterns)),
)
