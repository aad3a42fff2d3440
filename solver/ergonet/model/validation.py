"""Conversion and validation of user-supplied parameters."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable
from numbers import Integral
from typing import Any

import numpy as np

from ..arrays import Booleans, Floats
from ..errors import InputError
from .labels import align_units


def parse_real_array(values: Any, parameter: str) -> Floats:
    """Return a new array of doubles."""
    try:
        if np.ma.is_masked(values):
            raise ValueError("some entries are masked")
        array = np.asarray(values)
        if np.iscomplexobj(array):
            raise ValueError("they are complex")
        return np.array(array, dtype=np.float64, order="C")
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{parameter} must be real numbers: {error}") from None


def parse_per_unit(
    values: Any,
    parameter: str,
    unit_count: int,
    names: tuple[str, ...] | None = None,
    *,
    is_valid: Callable[[Floats], Booleans] = np.isfinite,
    requirement: str = "finite",
) -> Floats:
    """Return one read-only value per unit, from a number, a sequence or a mapping by unit name."""
    array = parse_real_array(align_units(values, parameter, names or unit_count), parameter)
    if array.ndim > 0 and max(array.shape) != array.size:
        raise InputError(
            f"{parameter} must be one number or one per unit, not of shape {array.shape}"
        )
    if array.ndim > 0 and array.size != unit_count:
        raise InputError(
            f"{parameter} has length {array.size}, but the network has {unit_count} units"
        )
    is_invalid = ~(np.isfinite(array) & is_valid(array))
    if is_invalid.any():
        index = is_invalid.argmax()
        location = f" for unit {names[index] if names else index}" if array.ndim else ""
        raise InputError(
            f"{parameter} must be {requirement}, but is {array.flat[index]:g}{location}"
        )
    result = np.broadcast_to(array.ravel(), unit_count).copy()
    result.setflags(write=False)
    return result


def parse_update_probabilities(
    alpha: Any, unit_count: int, names: tuple[str, ...] | None = None
) -> Floats:
    """Return α, which has the same range in stochastic and analog networks."""
    return parse_per_unit(
        alpha,
        "alpha",
        unit_count,
        names,
        is_valid=lambda a: (a > 0) & (a <= 1),
        requirement="in (0, 1]",
    )


def parse_unit_names(names: Iterable[Any], unit_count: int) -> tuple[str, ...]:
    """Return distinct names, one per unit."""
    if not isinstance(names, Iterable):
        raise InputError(f"names must be a sequence, not {names!r}")
    result = tuple(map(str, names))
    if len(result) != unit_count:
        raise InputError(f"there are {len(result)} names, but the network has {unit_count} units")
    name, multiplicity = Counter(result).most_common(1)[0]
    if multiplicity > 1:
        raise InputError(f"{multiplicity} units are named {name!r}; names must differ")
    return result


def parse_choice(value: Any, parameter: str, options: Collection[str]) -> str:
    """Return the option that `value` names, in any letter case."""
    if not isinstance(value, str) or value.strip().lower() not in options:
        raise InputError(f"{parameter} must be one of {', '.join(options)}, not {value!r}")
    return value.strip().lower()


def parse_integer(value: Any, parameter: str, minimum: int) -> int:
    """Return `value` as an integer of at least `minimum`."""
    if not isinstance(value, Integral) or int(value) < minimum:
        raise InputError(f"{parameter} must be an integer of at least {minimum}, not {value!r}")
    return int(value)
