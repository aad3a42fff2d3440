"""Stability of the stored patterns, almost absorbing states, attractors and chain properties."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import ergonet as en

from .option_types import PositiveFloat, PositiveInt
from .serialization import Summary, serialize_attributes, serialize_value
from .task import Column, Task, TaskContext, TaskOutput, drop_none

_MAX_STATES_PER_ATTRACTOR = 64  # in the JSON summary
MAX_ENUMERATED_UNITS = 30  # Above this, an enumeration raises `TooLarge` immediately.
_BYTES_PER_STATE = 24
_SECONDS_PER_STATE = 1e-7
# The solver's predicate for each Boolean property of the chain.
_PROPERTY_PREDICATES = {
    "ergodic": "is_ergodic",
    "reversible": "is_reversible",
    "condition_six": "meets_condition_six",
}


@dataclass(frozen=True)
class MemoriesOptions:
    """The options of `en.almost_absorbing_states` and `en.memory_beta`."""

    epsilon: float = 0.1
    probability: float = 0.9
    limit: PositiveInt | None = None
    effort: PositiveFloat | None = None
    kept_attractors: PositiveInt = 1000


def _check_options(context: TaskContext) -> None:
    options = context.options
    if not 0 < options.probability <= 1:
        raise en.InputError(f"probability must be in (0, 1], not {options.probability!r}")
    if not 0 <= options.epsilon < 1:
        raise en.InputError(f"epsilon must be in [0, 1), not {options.epsilon!r}")
    if options.effort is not None and not 0 < options.effort < math.inf:
        raise en.InputError(f"effort must be positive and finite, not {options.effort!r}")


def _plan_task(context: TaskContext) -> en.Plan:
    """Estimate only the enumeration of the attractors, which dominates the time if it runs."""
    unit_count = context.network.size
    state_count = 2.0**unit_count if unit_count <= MAX_ENUMERATED_UNITS else 0.0
    memory_bytes = _BYTES_PER_STATE * state_count
    return en.Plan("listing", state_count, memory_bytes, _SECONDS_PER_STATE * state_count)


def _compute_pattern_stability(context: TaskContext) -> TaskOutput:
    if context.patterns is None:
        return {}
    return {"stored": en.holding(context.network, context.patterns, patterns=context.patterns)}


def _compute_min_beta(context: TaskContext) -> TaskOutput:
    if context.patterns is None:
        return {}
    args = context.network, context.patterns, context.options.probability
    output = {"least_beta": en.memory_beta(*args)}
    with suppress(en.InputError):  # Only some response functions have this bound.
        output["sufficient_beta"] = en.sufficient_beta(*args)
    return output


def _find_almost_absorbing_states(context: TaskContext) -> TaskOutput:
    options = context.options
    kwargs = drop_none({"limit": options.limit, "effort": options.effort}) | context.runtime_kwargs
    states = en.almost_absorbing_states(
        context.network, options.epsilon, patterns=context.patterns, **kwargs
    )
    return {"held": states}


def _evaluate_property(name: str, context: TaskContext) -> TaskOutput:
    predicate = getattr(en, _PROPERTY_PREDICATES[name])
    return {name: predicate(context.network, comm=context.comm)}


def _find_attractors(context: TaskContext) -> TaskOutput:
    attractors = en.attractors(context.network, **context.runtime_kwargs)
    largest = tuple(attractors[: context.options.kept_attractors])
    return {"attractors": largest, "attractor_count": len(attractors)}


# Each function returns fields of `en.Memories`.
PARTS: dict[str, Callable[[TaskContext], TaskOutput]] = {
    "patterns": _compute_pattern_stability,
    "least_beta": _compute_min_beta,
    "held": _find_almost_absorbing_states,
    **{name: partial(_evaluate_property, name) for name in _PROPERTY_PREDICATES},
    "attractors": _find_attractors,
}


def _run_task(context: TaskContext) -> TaskOutput:
    fields: TaskOutput = {}
    for part, compute in PARTS.items():
        if part_fields := context.failures.try_part(part, partial(compute, context)):
            fields |= part_fields
    return {"memories": en.Memories(context.options.probability, **fields)}


def _compute_scalars(context: TaskContext, output: TaskOutput) -> TaskOutput:
    memories, messages = output["memories"], context.failures.messages
    reasons = [message for part, message in messages.items() if part not in _PROPERTY_PREDICATES]
    return {
        "memory_beta": None if memories.least_beta is None else memories.least_beta.max(),
        "holding": None if memories.stored is None else memories.stored.holding.min(),
        "held_states": None if memories.held is None else len(memories.held),
        "attractors": memories.attractor_count,
        "reason": "; ".join(reasons),
    }


def summarize_memories(network: en.Network, memories: en.Memories, max_entries: int) -> Summary:
    """Return the JSON summary. A part that was not computed, or a nonexistent β, is None."""
    summary = serialize_attributes(memories, *_PROPERTY_PREDICATES)
    summary |= dict.fromkeys(("patterns", "held", "attractors", "retrieval"))
    if memories.stored is not None:
        summary["patterns"] = _summarize_patterns(memories, memories.stored)
    if memories.held is not None:
        summary["held"] = _summarize_almost_absorbing_states(memories.held, max_entries)
    if memories.attractors is not None:
        largest = [
            _summarize_attractor(network, attractor, memories.stored)
            for attractor in memories.attractors[:max_entries]
        ]
        summary["attractors"] = {"count": memories.attractor_count, "largest": largest}
    if memories.flips is not None:
        summary["retrieval"] = {
            "flips": serialize_value(memories.flips),
            "chances": serialize_value(memories.retrieval),
        }
    return summary


def _summarize_states(states: en.HeldStates, row_count: int) -> list[Summary]:
    log_exit_probabilities = states.log_leaving[:row_count].tolist()
    rows = zip(states.states, states.holding.tolist(), log_exit_probabilities, strict=False)
    return [
        {
            "state": state,
            "holding": self_transition_probability,
            "leaving": math.exp(log_exit_probability),
            "log10_leaving": serialize_value(log_exit_probability / math.log(10)),
        }
        for state, self_transition_probability, log_exit_probability in rows
    ]


def _summarize_patterns(memories: en.Memories, patterns: en.HeldStates) -> list[Summary]:
    rows = _summarize_states(patterns, len(patterns))
    for name in ("least_beta", "sufficient_beta"):
        if (betas := getattr(memories, name)) is not None:
            for row, beta in zip(rows, betas.tolist(), strict=True):
                row[name] = serialize_value(beta)
    return rows


def _summarize_almost_absorbing_states(states: en.HeldStates, max_entries: int) -> Summary:
    rows = _summarize_states(states, max_entries)
    summary = {"epsilon": states.epsilon, "count": len(states), "surest": rows}
    if states.patterns is None:
        return summary
    outranks_stored = states.outranks_stored()
    for index, row in enumerate(rows):
        row["kind"] = states.kinds[index]
        row["name"] = states.names[index]
        row["pattern"] = int(states.nearest[index]) + 1
        row["distance"] = int(states.distance[index])
        row["outranks_stored"] = bool(outranks_stored[index])
    counts = {kind: states.kinds.count(kind) for kind in ("stored", "reversed", "spurious")}
    return summary | counts | {"outranking_stored": int(outranks_stored.sum())}


def _summarize_attractor(
    network: en.Network, attractor: en.Attractor, patterns: en.HeldStates | None
) -> Summary:
    indices = attractor.states[:_MAX_STATES_PER_ATTRACTOR]
    states = [en.state_text(index, network.size, network.coding) for index in indices]
    summary = {
        "states": states,
        "size": attractor.states.size,
        "period": attractor.period,
        "basin_size": attractor.basin_size,
    }
    if patterns is not None:
        summary["names"] = en.holding(network, states, patterns=patterns.spins).names
    return summary


_COLUMNS = {
    "memory_beta": Column("The largest of the patterns' minimum β for the given probability"),
    "holding": Column("The smallest self-transition probability of a stored pattern"),
    "held_states": Column("The number of states with an exit probability below epsilon"),
    "attractors": Column("The number of attractors of the noiseless map"),
}
TASK = Task(
    _run_task,
    _COLUMNS,
    MemoriesOptions,
    _compute_scalars,
    check=_check_options,
    plan=_plan_task,
    allow_partial=True,
    option_conditions={"probability": ("patterns",)},
)
