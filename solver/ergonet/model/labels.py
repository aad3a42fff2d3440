"""Match values that carry labels (mappings, pandas series and frames) to the units by name."""

import sys
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..errors import InputError

_MAX_LISTED_LABELS = 4


class TentativeMapping(dict[str, float]):
    """Values whose keys are the words of a comment, which may be unit names or prose.

    They are matched by name if `are_unit_labels` accepts the keys, and otherwise by position.
    """


def align_units(values: Any, parameter: str, names: Sequence[str] | int) -> Any:
    """Return `values` with the units in the order of `names`, and without labels.

    Parameters
    ----------
    values
        A mapping or series by unit name, a frame with a column per unit, or a list of these. All
        other values, and pandas objects with the default labels 0, 1, ..., keep their order.
    parameter
        The argument's name, for error messages.
    names
        The unit names, or the unit count if the units are only numbered.

    Raises
    ------
    InputError
        If the labels and `names` differ.
    """
    if contains_labels(values):
        return [align_units(row, parameter, names) for row in values]
    if not has_labels(values):
        return values
    names = list_numbered_names(names) if isinstance(names, int) else names
    values = orient_frame(values, names)
    labels = get_labels(values)
    if isinstance(values, Mapping):
        array = _collect_scalars(values, parameter)
        is_positional = isinstance(values, TentativeMapping) and not are_unit_labels(labels, names)
    else:
        array = values.to_numpy()
        is_positional = are_default_labels(labels) and set(labels) != set(names)
    return array if is_positional else array[..., find_unit_order(labels, names, parameter)]


def find_unit_order(labels: Sequence[str], names: Sequence[str], parameter: str) -> list[int]:
    """Return the index in `labels` of each name, or raise an error that lists the differences."""
    labels = match_labels(labels, names)
    indices = {label: index for index, label in enumerate(labels)}
    name_set = set(names)
    if len(labels) == len(names) and indices.keys() == name_set:
        return [indices[name] for name in names]
    problems = []
    if unknown := [label for label in indices if label not in name_set]:
        problems.append(f"names {_format_units(unknown)}, which the network lacks")
    if repeated := [label for label, count in Counter(labels).items() if count > 1]:
        problems.append(f"names {_format_units(repeated)} twice")
    if missing := [name for name in names if name not in indices]:
        problems.append(f"has no value for {_format_units(missing)}")
    raise InputError(f"{parameter} {', and '.join(problems)}")


def has_labels(values: Any) -> bool:
    """Return whether `values` is a mapping, a series or a frame."""
    return isinstance(values, Mapping) or is_instance(values, "pandas", "Series", "DataFrame")


def contains_labels(values: Any) -> bool:
    """Return whether `values` is a sequence with an item that has labels."""
    if not isinstance(values, Sequence) or isinstance(values, str) or not values:
        return False
    # Scanning a million numbers would take longer than converting them.
    return not isinstance(values[-1], float) and any(map(has_labels, values))


def get_labels(values: Any) -> tuple[str, ...]:
    """Return the keys of a mapping, the index of a series or the columns of a frame, as text."""
    return tuple(map(str, values.keys()))


def list_numbered_names(unit_count: int) -> tuple[str, ...]:
    return tuple(map(str, range(unit_count)))


def are_default_labels(labels: Sequence[str]) -> bool:
    """Return whether the labels are 0, 1, ..., as pandas and `Network` assign them by default."""
    return all(label == str(index) for index, label in enumerate(labels))


def are_unit_labels(labels: Sequence[str], names: Sequence[str]) -> bool:
    """Return whether at least half of the shorter sequence occurs in the other."""
    match_count = len(set(match_labels(labels, names)).intersection(names))
    # Prose often contains a number, so numbered units require a strict majority.
    margin = 1 if all(map(str.isdecimal, names)) else 0
    return 2 * match_count >= max(min(len(labels), len(names)) + margin, 1)


def matches_names(labels: Sequence[str], names: Sequence[str]) -> bool:
    """Return whether the labels are the names in some order."""
    return len(labels) == len(names) and set(match_labels(labels, names)) == set(names)


def orient_frame(values: Any, names: Sequence[str]) -> Any:
    """Return a frame with a row per unit as its transpose, or as a series if it has one column."""
    if not is_instance(values, "pandas", "DataFrame"):
        return values
    columns, rows = get_labels(values), tuple(map(str, values.index))
    if matches_names(columns, names):
        return values
    is_single_column = len(columns) == 1 < len(names)
    if is_single_column and (columns == ("0",) or not are_unit_labels(columns, names)):
        return values.iloc[:, 0]
    # Integers in the index may instead be row numbers.
    if matches_names(rows, names) and not all(map(str.isdecimal, rows)):
        return values.T
    return values


def match_labels(labels: Sequence[str], names: Sequence[str]) -> list[str]:
    """Replace labels by the names that they match up to letter case and Unicode normalisation.

    Where case distinguishes two labels or two names, it must match.
    """
    matched = list(labels)
    if set(names) <= set(labels):
        return matched
    for get_key in (_normalize_unicode, lambda name: _normalize_unicode(name).casefold()):
        label_keys, name_keys = list(map(get_key, matched)), list(map(get_key, names))
        names_by_key = dict(zip(name_keys, names, strict=True))
        key_counts = Counter(label_keys + name_keys)
        matched = [
            names_by_key.get(key, label) if key_counts[key] == 2 else label
            for key, label in zip(label_keys, matched, strict=True)
        ]
    return matched


def is_instance(value: Any, module: str, *class_names: str) -> bool:
    """As `isinstance`, without importing `module`: if it is not loaded, no instance exists."""
    return module in sys.modules and isinstance(
        value, tuple(getattr(sys.modules[module], name) for name in class_names)
    )


def _normalize_unicode(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def _collect_scalars(mapping: Mapping[Any, Any], parameter: str) -> Any:
    scalars = []
    for key, value in mapping.items():
        if not np.isscalar(value):
            entries = np.asarray(value, dtype=object)
            if entries.size != 1 or isinstance(value, Mapping):
                raise InputError(
                    f"{parameter} must map each unit name to one number, but {key!r:.40} maps to "
                    f"{value!r:.40}; give several states as a list or as the rows of a frame"
                )
            value = entries.item()
        scalars.append(value)
    return np.array(scalars)


def _format_units(labels: Sequence[str]) -> str:
    text = ", ".join(f"{label!r:.40}" for label in labels[:_MAX_LISTED_LABELS])
    if len(labels) > _MAX_LISTED_LABELS:
        text += f" and {len(labels) - _MAX_LISTED_LABELS} more"
    return f"the unit {text}" if len(labels) == 1 else f"the units {text}"
