"""The recurrent classes of a chain, and the stationary distribution of each."""

from dataclasses import dataclass
from typing import Any

import ergonet as en

from .option_types import Device
from .serialization import Summary, serialize_attributes, summarize_distribution
from .states import StateSet, parse_state_set
from .task import Column, Task, TaskContext, TaskOutput

_MAX_STORED_CLASSES = 1000


@dataclass(frozen=True)
class RecurrenceOptions:
    """`ending_from` is the set of initial states for the absorption probabilities."""

    ending_from: StateSet | None = None
    device: Device = "cpu"


def _parse_initial_states(context: TaskContext) -> Any:
    text = context.options.ending_from
    return None if text is None else parse_state_set(text, context.network.size, context.patterns)


def _plan_task(context: TaskContext) -> en.Plan:
    return en.plan(context.network, 1, device=context.options.device, comm=context.comm)


def _run_task(context: TaskContext) -> TaskOutput:
    """Store the first classes or, given initial states, those most likely to absorb the chain."""
    import numpy as np

    network, initial_states = context.network, _parse_initial_states(context)
    kwargs = context.runtime_kwargs | {"device": context.options.device}
    classes = en.recurrent_classes(network, comm=context.comm)
    if initial_states is None:
        probabilities = None
        indices = list(range(min(len(classes), _MAX_STORED_CLASSES)))
    else:
        probabilities = en.ending_chances(network, initial_states, **kwargs)
        order = np.argsort(-probabilities.round(12), kind="stable")
        indices = order[:_MAX_STORED_CLASSES].tolist()
    distributions = en.class_laws(network, indices, **kwargs)
    class_results = tuple(
        en.Ending(
            distribution,
            classes[index].period,
            classes[index].states.size,
            None if probabilities is None else float(probabilities[index]),
        )
        for index, distribution in zip(indices, distributions, strict=True)
    )
    return {"recurrence": en.Recurrence(len(classes), class_results)}


def _compute_scalars(context: TaskContext, output: TaskOutput) -> TaskOutput:
    recurrence = output["recurrence"]
    return {"recurrent_classes": recurrence.count, "ending_chance": recurrence.classes[0].chance}


def summarize_recurrence(recurrence: en.Recurrence, max_entries: int) -> Summary:
    """Return the JSON summary. `max_entries` limits both the classes and the states of each."""
    classes = [
        serialize_attributes(entry, "size", "period", "chance")
        | summarize_distribution(entry.law, max_entries)
        for entry in recurrence.classes[:max_entries]
    ]
    return {"count": recurrence.count, "classes": classes}


_COLUMNS = {
    "recurrent_classes": Column("The number of recurrent classes"),
    "ending_chance": Column(
        "The largest absorption probability of a class", conditions=("ending_from",)
    ),
}
TASK = Task(
    _run_task,
    _COLUMNS,
    RecurrenceOptions,
    _compute_scalars,
    check=_parse_initial_states,
    plan=_plan_task,
)
