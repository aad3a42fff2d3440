"""Validation of the options that the analog functions share. `name` is the option's name."""

from numbers import Integral
from typing import Any

import numpy as np

from ..arrays import Floats
from ..errors import InputError, TooLarge
from ..model.validation import parse_integer, parse_per_unit, parse_real_array

MIN_MAGNITUDE = 1e-120
MAX_MAGNITUDE = 1 / MIN_MAGNITUDE
MAX_STEPS = 10**9


def parse_step_count(steps: Any) -> int:
    """Return `steps` as an integer from 1 to `MAX_ENUMERATED_TRANSITIONS`."""
    if parse_integer(steps, "steps", 1) > MAX_STEPS:
        raise TooLarge(f"steps must be at most {MAX_STEPS}, not {steps}")
    return int(steps)


def parse_positive_scalar(value: Any, name: str, upper_bound: float = np.inf) -> float:
    """Return `value` as a float in the open interval (0, `upper_bound`)."""
    scalar = parse_real_array(value, name)
    if scalar.ndim or not 0 < scalar < upper_bound:
        limit = f" below {upper_bound:g}" if upper_bound < np.inf else ""
        raise InputError(f"{name} must be one positive number{limit}, not {value!r:.60}")
    return float(scalar)


def parse_positive_per_unit(
    values: Any, name: str, unit_count: int, unit_names: tuple[str, ...] | None
) -> Floats:
    """Return `values` as `unit_count` positive floats; a mapping is keyed by `unit_names`."""
    return parse_per_unit(
        values, name, unit_count, unit_names, is_valid=lambda v: v > 0, requirement="positive"
    )


def parse_count_or_values(option: Any, name: str, max_value: float) -> tuple[int, Floats | None]:
    """Return the number of values and the values, which are None if `option` is only a count."""
    if isinstance(option, Integral):
        return parse_integer(option, f"the number of {name}", 1), None
    values = parse_real_array(option, name).ravel()
    if not (values.size and ((values >= MIN_MAGNITUDE) & (values <= max_value)).all()):
        raise InputError(
            f"{name} must be a count, or numbers from {MIN_MAGNITUDE:g} to {max_value:g}"
        )
    return values.size, values
