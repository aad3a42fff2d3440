"""Declaration and parsing of command options, and of option groups that commands share."""

import inspect
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import wraps
from pathlib import Path
from typing import Any

import typer

import ergonet as en


def make_option(panel: str, help_text: str, *flags: str, **settings: Any) -> Any:
    """Return the typer annotation of an option that ``--help`` lists in the section `panel`."""
    return typer.Option(*flags, help=help_text, rich_help_panel=panel, **settings)


def make_per_unit_option(help_text: str) -> Any:
    """Return the typer annotation of a network option that may have one value per unit."""
    help_text = f"{help_text}: one number, one per unit (1,2,3), or a file."
    return make_option("Network", help_text, metavar="<values>")


def format_flag(name: str) -> str:
    """Return the command-line flag of a parameter, such as ``--max-cut``."""
    return f"--{name.replace('_', '-')}"


def expand_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Return a wrapper whose signature has the fields of each group, since typer has no groups.

    A group is a parameter of `command` that is annotated with a dataclass.
    """
    groups = {}
    parameters: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        if is_dataclass(parameter.annotation) and isinstance(parameter.annotation, type):
            groups[name] = parameter.annotation
            parameters.extend(inspect.signature(parameter.annotation).parameters.values())
        else:
            parameters.append(parameter)
    parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]

    @wraps(command)
    def call_with_groups(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field.name: values.pop(field.name) for field in fields(group)})
        command(**values)

    vars(call_with_groups)["__signature__"] = inspect.Signature(parameters)
    call_with_groups.__annotations__ = {
        parameter.name: parameter.annotation for parameter in parameters
    }
    return call_with_groups


def parse_numbers_or_path(name: str, text: str) -> Any:
    """Return a number, a list of numbers, or the path of an existing file."""
    with suppress(ValueError):
        numbers = [float(token) for token in text.split(",")]
        return numbers if len(numbers) > 1 else numbers[0]
    if not os.path.exists(text):  # noqa: PTH110  (Path raises if the text is too long for a name)
        raise en.InputError(f"--{name} must be numbers or a file, but {text!r} is neither")
    return Path(text)


def parse_per_unit_options(**texts: str | None) -> dict[str, Any]:
    """Apply `parse_numbers_or_path` to each option that is not None. Collective."""
    with en.ranks_of().synchronize_errors():
        return {
            name: parse_numbers_or_path(name, text)
            for name, text in texts.items()
            if text is not None
        }


def read_value_files(options: dict[str, Any]) -> dict[str, Any]:
    """Return the options with each path replaced by the values in that file. Collective."""
    with en.ranks_of().synchronize_errors():
        return {
            name: en.read_values(value, quantity=name) if isinstance(value, Path) else value
            for name, value in options.items()
        }
