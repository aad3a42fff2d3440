"""The types and ranges of job options. Validation normalises, so equal values have equal hashes.

Ranges use exact arithmetic, so that their values equal the corresponding decimal literals.
"""

import difflib
import inspect
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from functools import cache
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

import pydantic
from pydantic import AfterValidator, BaseModel, BeforeValidator, PlainValidator, ValidationInfo

import ergonet as en

from ..tasks import option_types
from .schema import InputFile

_RANGE_KEYS = ("from", "to", "step", "count", "scale")
_SYNTAX_HINT = (
    'a range is {from = 1, to = 9, step = 2} or {from = 0.1, to = 10, count = 5, scale = "log"}, '
    "with both ends included"
)


class Options(BaseModel):
    """Parameters, each of which a job may fix or sweep. A default of None means "not set"."""

    model_config = pydantic.ConfigDict(defer_build=True)


def find_close_match(name: str, choices: Collection[str]) -> str | None:
    """Return the one of `choices` that `name` probably misspells, or None."""
    matches = difflib.get_close_matches(name.lower(), choices, n=1, cutoff=0.55)
    return matches[0] if matches else None


def match_choice(name: Any, choices: Collection[str], description: str) -> str:
    """Return the choice that equals `name` after `normalize_name`, or raise `InputError`.

    The message calls `name` a `description`, such as ``"task"``.
    """
    for choice in choices:
        if isinstance(name, str) and normalize_name(name) == normalize_name(choice):
            return choice
    close_match = find_close_match(str(name), choices)
    hint = f"did you mean {close_match!r}?" if close_match else f"choose from {', '.join(choices)}"
    raise en.InputError(f"unknown {description} {name!r:.60}; {hint}")


def normalize_name(name: str) -> str:
    """Return `name` in lower case, with underscores for hyphens and spaces."""
    return name.strip().lower().replace("-", "_").replace(" ", "_")


def create_choice_validator(*choices: str) -> PlainValidator:
    """Return a pydantic validator that normalises a value to one of `choices`."""
    return PlainValidator(lambda name: match_choice(name, choices, "value"))


def create_validator(annotation: Any, input_files: Any = None) -> Callable[[Any], Any]:
    """Return a function that normalises a value, or raises `InputError` with the cause.

    A value that names a file is registered in `input_files`, an `InputFiles`.
    """
    adapter = pydantic.TypeAdapter(annotation)

    def validate_value(value: Any) -> Any:
        try:
            return adapter.validate_python(value, context=input_files)
        except pydantic.ValidationError as error:
            details = error.errors()[0]
            cause = details.get("ctx", {}).get("error")
            message = str(cause) if cause else f"{details['msg']}, not {value!r:.60}"
            raise en.InputError(message.removeprefix("Input ")) from None

    return validate_value


def _reject_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"should be a number, not {str(value).lower()}")
    return value


Integer = Annotated[int, BeforeValidator(_reject_boolean)]
# Adding zero converts −0 to 0.
Number = Annotated[
    pydantic.FiniteFloat,
    BeforeValidator(_reject_boolean),
    AfterValidator(lambda value: value + 0.0),
]
validate_number = create_validator(Number)


def _validate_file(name: Any, info: ValidationInfo) -> InputFile:
    if not isinstance(name, str) or not name:
        raise ValueError(f"should be the name of a file, not {name!r:.60}")
    return info.context.register_file(name)  # type: ignore[union-attr]


def _validate_per_unit(value: Any, info: ValidationInfo) -> Any:
    if isinstance(value, list):
        return [validate_number(entry) for entry in value]
    if isinstance(value, str):
        try:
            float(value)
        except ValueError:
            return _validate_file(value, info)
    return validate_number(value)


File = Annotated[Any, PlainValidator(_validate_file)]
PerUnit = Annotated[Any, PlainValidator(_validate_per_unit)]
Response = Annotated[str, AfterValidator(option_types.normalize_response_name)]
_PYDANTIC_TYPES = {int: Integer, float: Number, option_types.PerUnit: PerUnit}


@cache
def build_options_model(factory: Callable[..., Any]) -> type[Options]:
    """Return a model of the named parameters of `factory`, a gallery function or a dataclass."""
    type_hints = get_type_hints(factory, include_extras=True)
    fields: dict[str, Any] = {}
    for name, parameter in inspect.signature(factory).parameters.items():
        if parameter.kind is not parameter.VAR_KEYWORD:
            default = ... if parameter.default is parameter.empty else parameter.default
            fields[name] = (_to_pydantic_type(type_hints[name]), default)
    return pydantic.create_model(factory.__name__, __base__=Options, **fields)


def _to_pydantic_type(annotation: Any) -> Any:
    if annotation in _PYDANTIC_TYPES:
        return _PYDANTIC_TYPES[annotation]
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return Annotated[str, create_choice_validator(*arguments)]
    if origin is Annotated:
        return Annotated[_to_pydantic_type(arguments[0]), *map(AfterValidator, arguments[1:])]
    if origin in (Union, UnionType):  # The other member is None, which TOML cannot express.
        return _to_pydantic_type(arguments[0])
    return annotation


@dataclass(frozen=True)
class Range:
    """A lazy sequence of `value_count` values, which `get_value` computes from their indices."""

    value_count: int
    get_value: Callable[[int], float]

    def __iter__(self) -> Iterator[float]:
        return map(self.get_value, range(self.value_count))


def parse_sweep_values(entry: Any) -> Range | list[Any]:
    """Return the values of `entry`, a range, a list or a single value under ``[sweep]``."""
    if isinstance(entry, dict):
        return _parse_range(entry)
    if entry == []:
        raise en.InputError("the list is empty")
    return entry if isinstance(entry, list) else [entry]


def _parse_range(entry: dict[str, Any]) -> Range:
    try:
        table = {match_choice(key, _RANGE_KEYS, "key"): value for key, value in entry.items()}
    except en.InputError as error:
        raise en.InputError(f"{error} ({_SYNTAX_HINT})") from None
    if len(table) < len(entry):
        raise en.InputError("a key of the range is given twice")
    if "from" not in table or "to" not in table or ("step" in table and "count" in table):
        raise en.InputError(_SYNTAX_HINT)
    first, last = _to_decimal(table["from"]), _to_decimal(table["to"])
    start = Fraction(first)
    span = Fraction(last) - start
    is_logarithmic = match_choice(table.get("scale", "linear"), ("linear", "log"), "scale") == "log"

    if "count" in table:
        value_count = create_validator(Integer)(table["count"])
        min_count = 1 if first == last else 2
        if value_count < min_count:
            raise en.InputError(f"count must be at least {min_count}, not {value_count}")
        step_count = max(value_count - 1, 1)
        if not is_logarithmic:
            return _create_linear_range(start, span / step_count, value_count)
        if first * last <= 0:
            raise en.InputError("a logarithmic range cannot reach or cross zero")
        log_ratio = (last / first).ln()
        return Range(
            value_count, lambda index: float(first * (log_ratio * index / step_count).exp())
        )

    if is_logarithmic:
        raise en.InputError("a logarithmic range needs a count")
    if "step" not in table and not (start.is_integer() and span.is_integer()):
        raise en.InputError("a range between non-integers needs a step or a count")
    step = _to_decimal(table.get("step", 1 if first <= last else -1))
    if step == 0 or span / Fraction(step) < 0:
        raise en.InputError(f"step = {step} cannot reach {last} from {first}")
    return _create_linear_range(start, Fraction(step), span // Fraction(step) + 1)


def _create_linear_range(start: Fraction, step: Fraction, value_count: int) -> Range:
    def get_value(index: int) -> float:
        value = start + step * index
        return int(value) if value.is_integer() else float(value)  # A float rounds a large seed.

    return Range(value_count, get_value)


def _to_decimal(value: Any) -> Decimal:
    number = validate_number(value)
    return Decimal(value if isinstance(value, int) else repr(number))
