"""The roles that names give to edge list columns, frame axes and graph edge attributes."""

import re
from collections.abc import Callable, Sequence

from ..errors import InputError

_NOUN = "(node|unit|neuron|cell|gene|vertex|protein)"
_SOURCE = "(source|src|from|pre|presynaptic|origin|sender|regulator)"
_TARGET = "(target|tgt|dst|dest|destination|to|post|postsynaptic|receiver)"
_ROLES = {
    "source": f"{_NOUN}?{_SOURCE}{_NOUN}?(id)?",
    "target": f"{_NOUN}?{_TARGET}{_NOUN}?(id)?",
    "weight": "(edge)?weights?|w",
    "amount": "value|strength|coupling|sign|synapses|count",
    "label": "|id|edgeid|index|unnamed0|key|label|type",
    "either end": f"{_NOUN}[12ab]?",
}
SIGN_FIELD = re.compile(r"(edge|synapse)?.?(sign|polarity|effect|type|interaction|mode)", re.I)
INHIBITORY_VALUE = re.compile(r"[-−–](1(\.0*)?)?|neg(ative)?|inh|(inhibit|repress)\w*", re.I)


def normalize_field(field: str) -> str:
    """Return the name in lower case, without spacing, punctuation or a [unit]."""
    return re.sub(r"[\W_]+", "", re.split(r"[(\[]", field)[0]).lower()


def get_role(field: str) -> str | None:
    """Return the key of `_ROLES` that the name has, if any."""
    key = normalize_field(field)
    return next((role for role, pattern in _ROLES.items() if re.fullmatch(pattern, key)), None)


def guess_role(field: str) -> str | None:
    """As `get_role`, but one word of the name suffices, as in bodyId_post or target_name."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", field)
    endpoints = {"source", "target"}.intersection(map(get_role, words))
    if field.lower() in ("row", "rows"):  # a matrix has a row per target
        return "target"
    return get_role(field) or (endpoints.pop() if len(endpoints) == 1 else None)


def guess_axis_role(label: str) -> str | None:
    """Return the role of a matrix's rows from their label, which may be like ``from/to``."""
    return guess_role(re.split(r"[/\\→>]", label)[0])


def find_field(fields: Sequence[str], role: str, kind: str) -> int | None:
    """Return the index of the only field with this role. `kind` names fields in messages."""
    indices = [index for index, field in enumerate(fields) if get_role(field) == role]
    if len(indices) > 1:
        first, second = (fields[index] for index in indices[:2])
        raise InputError(f"the {kind}s {first!r} and {second!r} mean the same; keep one")
    return indices[0] if indices else None


def find_weight_field(
    fields: Sequence[str], has_numbers: Callable[[int], bool], kind: str
) -> int | None:
    """Return the index of the field that holds the weights, or None if all weights are 1.

    Without such a field, numbers under an unknown name raise: they may be the weights.
    """
    for role in ("weight", "amount"):
        if (index := find_field(fields, role, kind)) is not None:
            return index
    for index, field in enumerate(fields):
        if get_role(field) is None and has_numbers(index):
            raise InputError(
                f"the {kind} {field!r} holds numbers; name it weight, or else remove it"
            )
    return None


def format_sign_conflict(value: object, kind: str) -> str:
    return (
        f"{value!r:.40} says that the edge inhibits, but its weight would be positive; "
        f"give signed weights in the {kind} weight"
    )
