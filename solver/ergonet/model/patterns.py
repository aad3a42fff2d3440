"""Stored patterns: parsing, the Hebb rule, and the nearest pattern to a state."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ..arrays import Booleans, Floats, Integers
from ..errors import InputError
from .labelled_states import align_states, unpack_states
from .labels import align_units, are_default_labels, get_labels, has_labels
from .network import Network
from .states import parse_spins
from .validation import parse_real_array, parse_unit_names
from .weights import LowRank, Weights, check_dense_size


def hebbian(patterns: Any, *, diagonal: bool = True, **parameters: Any) -> Network:
    """Return the network that stores `patterns` by the Hebb rule, W = (1/N) Σ ξξᵀ.

    Parameters
    ----------
    patterns
        One per row, as ±1, as 0/1 or as text such as ``"+--+"``. The columns of a frame, or the
        keys of mappings or series, name the units.
    diagonal
        Whether units keep their self-coupling p/N, as in Zaharie's paper.
    parameters
        Passed to `Network`.
    """
    spins, names = _parse_labelled_patterns(patterns)
    return Network(Weights(compute_hebb_weights(spins, diagonal=diagonal), names), **parameters)


def low_rank_hebb(patterns: Any, *, diagonal: bool = True, scale: float | None = None) -> Weights:
    """Return W = `scale` · Σ ξξᵀ for an analog network, stored as its patterns.

    Parameters
    ----------
    patterns, diagonal
        As for `hebbian`.
    scale
        The weight of each pattern; 1/N by default.
    """
    spins, names = _parse_labelled_patterns(patterns)
    weight = parse_real_array(1 / spins.shape[1] if scale is None else scale, "scale")
    if weight.ndim or not np.isfinite(weight):
        raise InputError(f"scale must be one finite number, not {scale!r}")
    shift = 0.0 if diagonal else -float(weight) * len(spins)
    return Weights(LowRank(spins, float(weight), shift), names)


def compute_hebb_weights(patterns: Floats, *, diagonal: bool = True) -> Floats:
    """Return W = (1/N) Σ ξξᵀ over the rows ξ of `patterns`."""
    unit_count = patterns.shape[1]
    check_dense_size(unit_count)
    weights = patterns.T @ patterns / unit_count
    if not diagonal:
        np.fill_diagonal(weights, 0)
    return weights


def parse_patterns(patterns: Any, names: Sequence[str], parameter: str = "patterns") -> Floats:
    """Return a row of spins for each pattern, with the units in the order of `names`."""
    spins = _stack_patterns(align_states(patterns, names, parameter))
    if spins.shape[1] != len(names):
        raise InputError(
            f"the patterns have {spins.shape[1]} units, but the network has {len(names)}"
        )
    return spins


def find_nearest_patterns(spins: Any, patterns: Floats) -> tuple[Integers, Booleans, Integers]:
    """Return for each state the nearest pattern's index, whether it is reversed, and the distance.

    Ties prefer patterns to reversed patterns, and then the lowest index.
    """
    overlaps = spins @ np.vstack([patterns, -patterns]).T
    nearest = overlaps.argmax(axis=1)
    distances = (patterns.shape[1] - overlaps.max(axis=1)).astype(np.int64) // 2
    return nearest % len(patterns), nearest >= len(patterns), distances


def name_by_nearest_pattern(spins: Any, patterns: Floats) -> list[str]:
    """Return names such as "pattern 2", "reversed pattern 1" or "2 from pattern 3", from 1 up."""
    names = []
    for index, is_reversed, distance in zip(*find_nearest_patterns(spins, patterns), strict=True):
        name = f"reversed pattern {index + 1}" if is_reversed else f"pattern {index + 1}"
        names.append(f"{distance} from {name}" if distance else name)
    return names


def _stack_patterns(patterns: Any) -> Floats:
    """Return a row of spins for each unlabelled pattern."""
    rows = [patterns] if isinstance(patterns, str) else patterns
    if hasattr(rows, "__array__"):
        rows = np.atleast_2d(np.asarray(rows))
        if rows.ndim == 2 and rows.size and rows.dtype.kind in "biuf":
            is_up = rows == 1
            if (is_up | (rows == -1)).all() or (is_up | (rows == 0)).all():
                return np.ascontiguousarray(np.where(is_up, 1.0, -1.0))
    rows = list(rows) if isinstance(rows, Iterable) else []
    if not rows:
        raise InputError("at least one pattern is required")
    if all(np.ndim(row) == 0 and not isinstance(row, str) for row in rows):
        rows = [rows]
    spins = [parse_spins(row) for row in rows]
    lengths = sorted({pattern.size for pattern in spins})
    if len(lengths) > 1:
        raise InputError(f"patterns must have one length, but have lengths {lengths}")
    return np.array(spins)


def _parse_labelled_patterns(patterns: Any) -> tuple[Floats, tuple[str, ...] | None]:
    """Return the rows of spins, and the unit names: the labels of the first labelled pattern."""
    patterns = unpack_states(patterns, ())
    for item in patterns if isinstance(patterns, list | tuple) else [patterns]:
        labels = get_labels(item) if has_labels(item) else ()
        if labels and (isinstance(item, Mapping) or not are_default_labels(labels)):
            names = parse_unit_names(labels, len(labels))
            return _stack_patterns(align_units(patterns, "patterns", names)), names
    return _stack_patterns(patterns), None
