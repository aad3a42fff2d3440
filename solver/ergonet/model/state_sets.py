"""Sets of states and initial distributions, parsed from all the forms that users supply."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass, replace
from itertools import islice
from numbers import Integral
from typing import Any

import numpy as np

from ..arrays import Floats, Integers
from ..errors import InputError
from .distributions import Distribution, ProductDistribution
from .labelled_states import (
    find_result_order,
    has_state_weights,
    is_by_unit,
    is_mask_by_state,
    list_frame_rows,
    list_state_keys,
    normalize_pandas,
)
from .labels import align_units, contains_labels, is_instance, orient_frame
from .network import Network
from .self_transitions import HeldStates
from .states import build_distinguishing_states, parse_spins, parse_state_spins
from .validation import parse_integer, parse_real_array

_MAX_SYMMETRIC_STATES = 64  # A longer list of states is not searched for symmetries.
_MAX_INDEXED_UNITS = 62  # State indices are 64-bit integers.


@dataclass(frozen=True, eq=False)
class HammingShell:
    """The states at Hamming distances `min_distance` to `max_distance` from `centre`."""

    centre: Any
    min_distance: int = 0
    max_distance: int = 0


def ball(state: Any, radius: int) -> HammingShell:
    """Return the set of states that differ from `state` in at most `radius` units.

    Parameters
    ----------
    state
        The centre, in any form that `step_probability` accepts, or a list of centres.
    radius
        The maximum Hamming distance.
    """
    return HammingShell(state, 0, parse_integer(radius, "radius", 0))


def sphere(state: Any, flips: int) -> HammingShell:
    """Return the set of states that differ from `state` in exactly `flips` units.

    Parameters
    ----------
    state
        As for `ball`.
    flips
        The Hamming distance.
    """
    return HammingShell(state, parse_integer(flips, "flips", 0), flips)


@dataclass(frozen=True, eq=False)
class StateSet:
    """The union of some `shells`, whose centres are vectors of spins, and some state `indices`.

    An initial distribution may have `weights`: one per index, or one per single-state shell.
    """

    unit_count: int
    shells: tuple[HammingShell, ...] = ()
    indices: Integers = field(default_factory=lambda: np.empty(0, dtype=np.int64))
    weights: Floats | None = None

    @property
    def fixed_states(self) -> Floats:
        """Rows of spins such that any signed permutation that fixes them preserves the set."""
        if self.indices.size or len(self.shells) > _MAX_SYMMETRIC_STATES:
            return build_distinguishing_states(self.unit_count)
        return np.array([shell.centre for shell in self.shells]).reshape(-1, self.unit_count)

    def fingerprint(self) -> list[Any]:
        """Return arrays that are equal for identically specified sets."""
        rows = [
            np.append(shell.centre, (shell.min_distance, shell.max_distance))
            for shell in self.shells
        ]
        return [np.array(rows), self.indices, self.weights]


@dataclass(frozen=True, eq=False)
class DistributionStart(StateSet):
    """An initial `distribution` whose unit i is the network's unit ``unit_indices[i]``.

    If `is_lumped`, only its sums over the lumped states are required, so it has no fixed states
    unless it cannot be enumerated.
    """

    distribution: Distribution = field(kw_only=True)
    unit_indices: Integers = field(kw_only=True)
    is_lumped: bool = field(kw_only=True)

    @property
    def fixed_states(self) -> Floats:
        if self.is_lumped and self.distribution.is_enumerable:
            return np.empty((0, self.unit_count))
        return self.distribution.build_fixed_states()[:, np.argsort(self.unit_indices)]

    def fingerprint(self) -> list[Any]:
        return [self.unit_indices, *_collect_fields(self.distribution)]


def parse_state_set(value: Any, network: Network, parameter: str) -> StateSet:
    """Return the set for a state, a shell, an attractor, a mask or a collection of these."""
    try:
        parts = list(_iterate_parts(value, network))
    except InputError as error:
        raise InputError(f"{parameter}: {error}") from None
    if not parts:
        raise InputError(f"{parameter} holds no state")
    shells = tuple(part for part in parts if isinstance(part, HammingShell))
    index_arrays = [part for part in parts if not isinstance(part, HammingShell)]
    if not index_arrays:
        return StateSet(network.size, shells)
    return StateSet(network.size, shells, np.concatenate(index_arrays))


def parse_start(start: Any, network: Network, *, is_lumped: bool) -> StateSet:
    """Return the initial distribution for a set, weights by state, or a result's distribution.

    `is_lumped` states that the computation depends only on the start's sums over lumped states.
    """
    result = getattr(start, "law", start) if is_dataclass(start) else start
    if result is None and start is not None:
        raise InputError(f"the start is a {type(start).__name__} whose law is None")
    distribution = getattr(result, "distribution", result)
    if not isinstance(distribution, Distribution):
        return _parse_weighted_set(start, network)
    if distribution.unit_count != network.size:
        raise InputError(
            f"the start is a distribution of {distribution.unit_count} units, "
            f"but the network has {network.size}"
        )
    order = find_result_order(result, network.names)
    unit_indices = np.arange(network.size) if order is None else np.argsort(order)
    return DistributionStart(
        network.size, distribution=distribution, unit_indices=unit_indices, is_lumped=is_lumped
    )


def parse_single_state(value: Any, network: Network) -> Floats:
    """Return the spins of a single state, in any form that `parse_state_set` accepts."""
    parts = list(islice(_iterate_parts(value, network), 2))
    if len(parts) != 1 or not isinstance(parts[0], HammingShell) or parts[0].max_distance:
        raise InputError(f"expected one state, not {value!r:.60}")
    return parts[0].centre


def list_members(value: Any, network: Network) -> list[Any]:
    """Return the members of a collection or the rows of a table; [] for any other value."""
    value = orient_frame(value, network.names)
    is_collection = isinstance(value, Iterable) and not isinstance(value, str | bytes)
    if not is_collection or is_by_unit(value, network.names):
        return []
    if is_instance(value, "pandas", "DataFrame"):
        return list_frame_rows(value, network.names)
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)  # The order must be the same on all ranks.
    return list(np.asarray(value) if hasattr(value, "shape") else value)


def _collect_fields(distribution: Any) -> list[Any]:
    if isinstance(distribution, ProductDistribution):
        values = [value for part in distribution.parts for value in _collect_fields(part)]
        return [distribution.labels, *values]
    return [getattr(distribution, attribute.name) for attribute in fields(distribution)]


def _parse_weighted_set(start: Any, network: Network) -> StateSet:
    """As `parse_state_set`, but also accept a mapping from states to weights, or 2^N weights."""
    start = normalize_pandas(start, network.names)
    if has_state_weights(start, network.names):
        states = list_state_keys(start, network.names)
        shells = tuple(HammingShell(parse_single_state(state, network)) for state in states)
        weights = _parse_state_weights([weight for _, weight in start.items()])
        return StateSet(network.size, shells, weights=weights)
    start = list(start) if isinstance(start, Iterator) else start
    values = None if is_by_unit(start, network.names) else _convert_to_numeric_array(start)
    if values is not None and values.shape == (1 << network.size,) and _are_weights(values):
        weights = _parse_state_weights(values)
        support = np.flatnonzero(weights)
        return StateSet(network.size, (), support, weights[support])
    return parse_state_set(start, network, "the start")


def _parse_state_weights(values: Any) -> Floats:
    weights = parse_real_array(values, "the start's weights")
    if weights.ndim != 1 or not (np.isfinite(weights) & (weights >= 0)).all() or not weights.any():
        raise InputError("the start's weights must be finite, not negative, and not all zero")
    return weights


def _are_weights(values: Any) -> bool:
    """A list of indices has no duplicates, so integers with duplicates are frequencies."""
    return values.dtype.kind == "f" or (values.dtype.kind != "b" and _has_duplicates(values))


def _has_duplicates(values: Any) -> bool:
    return np.unique(values).size < values.size


def _convert_to_numeric_array(value: Any) -> Any:
    """Return an array if `value` is a rectangular sequence of numbers, and otherwise None."""
    is_excluded = isinstance(value, str | bytes | set | frozenset | Mapping)
    if is_excluded or not isinstance(value, Iterable) or contains_labels(value):
        return None
    try:
        array = np.asarray(value)
        if array.dtype == object:
            array = np.asarray(array.tolist())
    except ValueError:
        return None
    return array if array.dtype.kind in "biuf" else None


def _iterate_parts(value: Any, network: Network) -> Iterator[HammingShell | Integers]:
    """Yield shells and arrays of state indices whose union is `value`."""
    unit_count, names = network.size, network.names
    value = list(value) if isinstance(value, Iterator) else normalize_pandas(value, names)
    if isinstance(value, HammingShell):
        if value.min_distance > unit_count:
            raise InputError(f"{value.min_distance} units cannot be flipped among {unit_count}")
        for part in _iterate_parts(value.centre, network):
            if not isinstance(part, HammingShell) or part.max_distance:
                raise InputError("the centre of a ball or a sphere must be a state or a few states")
            yield replace(value, centre=part.centre)
    elif isinstance(value, str | bytes | Integral):
        state = value.decode(errors="replace") if isinstance(value, bytes) else value
        yield HammingShell(parse_state_spins(state, unit_count))
    elif is_by_unit(value, names):
        yield HammingShell(parse_spins(align_units(value, "a state", names)))
    elif is_mask_by_state(value):
        yield from _iterate_parts(list_state_keys(value[value], names), network)
    elif is_instance(value, "pandas", "DataFrame"):
        yield from _iterate_parts(list_frame_rows(value, names), network)
    elif isinstance(value, HeldStates) and (order := find_result_order(value, names)):
        yield from (HammingShell(parse_spins(spins)) for spins in value.spins[:, order])
    elif is_dataclass(value) and hasattr(value, "states"):
        if isinstance(value.states, np.ndarray):
            yield from _iterate_index_parts(value.states, unit_count)
        else:
            yield from _iterate_parts(value.states, network)
    elif is_dataclass(value) and hasattr(value, "state"):
        yield from _iterate_parts(value.state, network)
    elif (array := _convert_to_numeric_array(value)) is not None and array.ndim == 0:
        yield from _iterate_parts(array.item(), network)
    elif array is not None and (array.ndim == 1 or array.shape == (unit_count, 1)):
        yield from _iterate_vector_parts(array.ravel(), unit_count)
    elif isinstance(value, Iterable):
        for member in list_members(value, network):
            yield from _iterate_parts(member, network)
    else:
        raise InputError(f"{value!r:.60} is neither a state nor a collection of states")


def _iterate_vector_parts(values: Any, unit_count: int) -> Iterator[HammingShell | Integers]:
    """Interpret a vector as the values of one state, a mask over all states, or state indices."""
    is_integer = values.dtype.kind in "iu"
    if is_integer and values.size == unit_count == 2 and sorted(values.tolist()) == [0, 1]:
        raise InputError(
            f"{values.tolist()} may be one state or two indices; write the state as text, "
            "or the indices as {0, 1}"
        )
    is_unsigned = is_integer and values.min(initial=0) >= 0
    if values.size == unit_count and np.isin(values, (-1, 0, 1)).all():
        yield HammingShell(parse_spins(values))
    elif values.dtype.kind == "b" and values.size == 1 << unit_count:
        yield from _iterate_index_parts(np.flatnonzero(values), unit_count)
    elif is_unsigned and (values.max(initial=0) > 1 or not _has_duplicates(values)):
        yield from _iterate_index_parts(values, unit_count)
    elif values.size:
        yield HammingShell(parse_state_spins(values, unit_count))  # Raises the specific error.


def _iterate_index_parts(indices: Any, unit_count: int) -> Iterator[HammingShell | Integers]:
    if indices.size <= _MAX_SYMMETRIC_STATES or unit_count > _MAX_INDEXED_UNITS:
        yield from (
            HammingShell(parse_state_spins(index, unit_count)) for index in indices.tolist()
        )
    else:
        parse_state_spins(indices.max(), unit_count)  # Checks the range.
        yield indices.astype(np.int64)
