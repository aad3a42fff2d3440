"""States in labelled containers, whose labels may stand for units, for states or for rows."""

import re
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from ..arrays import Floats
from ..errors import InputError
from .labels import (
    align_units,
    are_default_labels,
    find_unit_order,
    get_labels,
    has_labels,
    is_instance,
    match_labels,
    matches_names,
    orient_frame,
)
from .states import parse_state_spins
from .validation import parse_real_array

_STATE_TEXT = re.compile(r"\s*([-+−]+|[01]+)\s*")


def parse_state(state: Any, names: Sequence[str], parameter: str = "state") -> Floats:
    """As `parse_state_spins`, but the state may also be a mapping or a series by unit name."""
    values = align_units(state, parameter, names)
    if has_labels(state) and values.shape[:-1] == (1,):  # a frame with one row
        values = values[0]
    return parse_state_spins(values, len(names))


def align_states(states: Any, names: Sequence[str], parameter: str) -> Any:
    """Return one state or a collection of states, with labelled values in unit order."""
    return align_units(unpack_states(orient_frame(states, names), names), parameter, names)


def unpack_states(states: Any, names: Sequence[str]) -> Any:
    """Return a collection of states as a list. Arrays, frames and single states are unchanged."""
    if isinstance(states, Mapping):
        # The keys are the states in the result of Law.likeliest.
        is_keyed_by_state = all(isinstance(key, str) and _is_state_key(key) for key in states)
        is_keyed_by_unit = matches_names(get_labels(states), names or ("0", "1"))
        return list(states) if is_keyed_by_state and not is_keyed_by_unit else states
    if _is_series(states):
        return states if is_by_unit(states, names) else list(states)
    is_collection = isinstance(states, Iterable) and not isinstance(states, str | bytes)
    return list(states) if is_collection and not hasattr(states, "__array__") else states


def list_frame_rows(frame: Any, names: Sequence[str]) -> list[Any]:
    """Return the rows with the units in order."""
    rows = align_units(frame, "a state", names)
    if are_default_labels(get_labels(frame)):
        return list(rows)
    # Integers could be mistaken for state indices.
    return list(parse_real_array(rows, "a state's values"))


def is_by_unit(values: Any, names: Sequence[str]) -> bool:
    """Return whether `values` is a mapping, or a series whose labels stand for units."""
    if not _is_series(values):
        return isinstance(values, Mapping)
    if values.dtype.kind not in "biuf" and not all(map(_is_number, values)):
        return False
    labels, has_spins = get_labels(values), _are_spins(values)
    if are_default_labels(labels):
        return has_spins and labels != tuple(names) and matches_names(labels, names)
    words = [label for label in values.index if not _is_state_key(label)]
    if not has_spins:
        return not set(match_labels(words, names)).isdisjoint(names)
    if words or not names or matches_names(labels, names) or -1 in values.to_numpy():
        return True
    return len(values) == len(names) and values.index.dtype.kind in "iu"


def has_state_weights(start: Any, names: Sequence[str]) -> bool:
    """Return whether `start` is a mapping or a series from states to their weights."""
    if _is_series(start):
        if is_by_unit(start, names) or are_default_labels(get_labels(start)):
            return False
        # Integers under row numbers are state indices.
        has_row_numbers = start.index.dtype.kind in "iu" and start.dtype.kind != "f"
        return start.dtype.kind in "iuf" and not has_row_numbers
    if not isinstance(start, Mapping) or not all(map(_is_state_key, start)):
        return False
    if not matches_names(get_labels(start), names) or not _are_spins(start.values()):
        return True
    may_be_weights = min(start.values()) >= 0 and any(start.values())
    if may_be_weights and are_default_labels(names) and isinstance(next(iter(start)), Integral):
        raise InputError(
            f"the start {start!r:.60} may give values by unit or weights by state index; "
            "write the state, or the states that are its keys, as text"
        )
    return False


def is_mask_by_state(values: Any) -> bool:
    """Return whether `values` is a boolean series whose labels are states."""
    return _is_series(values) and values.dtype.kind == "b" and values.index.dtype.kind not in "iu"


def list_state_keys(values: Any, names: Sequence[str]) -> list[Any]:
    """Return the keys. ``frame.value_counts()`` gives an index with a named level per unit."""
    keys = values.keys()
    if is_instance(keys, "pandas", "MultiIndex"):
        return list_frame_rows(keys.to_frame(index=False), names)
    return list(keys)


def normalize_pandas(values: Any, names: Sequence[str]) -> Any:
    """Apply `orient_frame`, and sort a series whose index permutes the 2^N state indices."""
    values = orient_frame(values, names)
    is_complete = _is_series(values) and len(values) == 1 << len(names)
    if is_complete and set(values.index) == set(range(len(values))):
        return values.sort_index().to_numpy()
    return values


def find_result_order(result: Any, names: Sequence[str]) -> list[int] | None:
    """Return each unit's index in ``result.network``, or None if the order is unchanged."""
    labels = result.network.names if hasattr(result, "network") else names
    is_unnamed = are_default_labels(labels) or are_default_labels(names)
    if labels == names or (is_unnamed and not matches_names(labels, names)):
        return None
    return find_unit_order(labels, names, f"the {type(result).__name__}")


def _is_series(values: Any) -> bool:
    return is_instance(values, "pandas", "Series")


def _is_state_key(key: Any) -> bool:
    return not isinstance(key, str) or _STATE_TEXT.fullmatch(key) is not None


def _is_number(value: Any) -> bool:
    return isinstance(value, Real | np.bool_)


def _are_spins(values: Iterable[Any]) -> bool:
    return all(_is_number(value) and value in (-1, 0, 1) for value in values)
