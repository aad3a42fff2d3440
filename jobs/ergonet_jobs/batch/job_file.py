"""Parse and validate a job file. docs/jobs.md describes its syntax."""

import json
import math
import os
import re
import tomllib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any

from pydantic.fields import FieldInfo

import ergonet as en

from ..tasks.registry import TASKS
from .inputs import InputCache, InputFiles
from .job import Job, to_value_lists
from .networks import (
    GALLERY_DEFAULTS,
    DynamicsOptions,
    PointInputs,
    find_stored_defaults,
    get_source_options,
    list_galleries,
)
from .schema import FILE_SOURCE, Parameters
from .values import (
    Range,
    build_options_model,
    create_validator,
    match_choice,
    normalize_name,
    parse_sweep_values,
)

MAX_POINTS = 10**6
_MAX_FILE_BYTES = 10**8
_MAX_PROBES_PER_PARAMETER = 300
_TABLE_NAMES = ("network", "options", "sweep")
_SWEEP_HINT = "; to try each value in turn, put it under [sweep]"
# By a regular expression for the invalid line: the remedy for a common syntax error.
_SYNTAX_HINTS = {
    r"[“”‘’„]": "use straight quotation marks",
    r"\xa0": "replace the no-break space",
    r"\\": "write paths with /",
    r"=\s*-?\d+,\d|\d;": "write numbers with decimal points, and lists with commas",
    r"^[^=\[\]]*$": "start a title or a comment with #",
}

Fields = dict[str, FieldInfo]
Validator = Callable[[Any], Any]


def read_job(path: str | os.PathLike[str]) -> Job:
    """Return the job in the file `path`. An error names the file, the key and the cause."""
    with _add_error_context(os.fspath(path)):
        text, document = _read_toml(Path(path))
        job = _build_job(Path(path), text, document)
        _check_dynamics_are_read(job)
        _check_options_are_read(job)
        _check_any_point_is_valid(job)
        return job


def list_option_names() -> list[str]:
    """Return the names of the options of all tasks and all sources of weights."""
    names = {"gallery"}
    for source in (FILE_SOURCE, *list_galleries()):
        names.update(_get_fields(source, list(TASKS)))
    return sorted(names)


def _read_toml(path: Path) -> tuple[str, dict[str, Any]]:
    text = ""
    try:
        with path.open(encoding="utf-8-sig") as stream:
            text = stream.read(_MAX_FILE_BYTES + 1)
        if len(text) > _MAX_FILE_BYTES:
            raise en.TooLarge(f"a job file has at most {_MAX_FILE_BYTES // 10**6} MB")
        return text, tomllib.loads(text)
    except OSError as error:
        raise en.InputError(error.strerror) from None
    except UnicodeDecodeError:
        raise en.InputError("this is not UTF-8 text; save it as such") from None
    except (ValueError, RecursionError) as error:
        details = _describe_invalid_line(text, error)
        raise en.InputError(f"this is not valid TOML: {error}{details}") from None


def _describe_invalid_line(text: str, error: Exception) -> str:
    match = re.search(r"at line (\d+)", str(error))
    if not match:
        return ""
    line = text.split("\n")[int(match[1]) - 1][:100]
    for pattern, hint in _SYNTAX_HINTS.items():
        if re.search(pattern, line):
            return f": {line!a}; {hint}"
    return f": {line!a}"


def _build_job(path: Path, text: str, document: dict[str, Any]) -> Job:
    task_names, raw_fixed, sweep_entries = _parse_sections(document)
    raw_sweep = {}
    for name, entry in sweep_entries.items():
        with _add_error_context(name):
            raw_sweep[name] = parse_sweep_values(entry)
    _check_grid_size(raw_sweep)

    sources = _list_sources(to_value_lists(raw_fixed) | raw_sweep)
    fields_by_source = {source: _get_fields(source, task_names) for source in sources}
    for source, fields in fields_by_source.items():
        _check_option_names([*raw_fixed, *raw_sweep], fields, source)

    input_files = InputFiles(path.parent)
    fixed, sweep = {}, {}
    for name in [*raw_fixed, *raw_sweep]:
        with _add_error_context(name):
            validate = _create_option_validator(name, fields_by_source[sources[0]], input_files)
            if name in raw_fixed:
                fixed[name] = _validate_fixed_value(raw_fixed[name], validate, input_files)
            else:
                sweep[name] = _validate_swept_values(raw_sweep[name], validate, input_files)
    _check_grid_size(sweep)  # Glob patterns may have enlarged it.

    defaults = {}
    for source, fields in fields_by_source.items():
        optional = {
            name: field.default for name, field in fields.items() if not field.is_required()
        }
        defaults[source] = optional | GALLERY_DEFAULTS.get(source, {})
    values = to_value_lists(fixed) | sweep
    defaults |= find_stored_defaults(values.get("weights", []), input_files.source_paths, defaults)
    columns = {
        task: [name for name, column in TASKS[task].columns.items() if column.is_applicable(values)]
        for task in task_names
    }
    return Job(
        path.name, text, task_names, fixed, sweep, defaults, columns, input_files.source_paths
    )


def _parse_sections(document: dict[str, Any]) -> tuple[list[str], Parameters, Parameters]:
    """Return the task names, and the fixed and the swept parameters before validation."""
    sections = {}
    for key, value in _normalize_keys(document).items():
        if key in list_option_names():
            raise en.InputError(f"{key} belongs under [network], [options] or [sweep]")
        sections[match_choice(key, ("tasks", *_TABLE_NAMES), "key")] = value
    tables = {}
    for name in _TABLE_NAMES:
        table = sections.get(name, {})
        if not isinstance(table, dict):
            raise en.InputError(f"{name} must be a table, headed [{name}]")
        tables[name] = _normalize_keys(table)
        if "tasks" in tables[name]:
            raise en.InputError(f"tasks must be above the first table, not under [{name}]")
    raw_tasks = sections.get("tasks")
    if not raw_tasks:
        raise en.InputError(f"list the tasks to run, as in tasks = {json.dumps(list(TASKS)[:2])}")
    if not isinstance(raw_tasks, list):
        raw_tasks = [raw_tasks]
    task_names = list(dict.fromkeys(match_choice(name, TASKS, "task") for name in raw_tasks))

    if duplicates := tables["network"].keys() & tables["options"].keys():
        raise en.InputError(f"{min(duplicates)} is given under both [network] and [options]")
    sweep = tables["sweep"]
    fixed = tables["network"] | tables["options"]
    return task_names, {name: value for name, value in fixed.items() if name not in sweep}, sweep


def _normalize_keys(table: dict[str, Any]) -> dict[str, Any]:
    normalized: dict[str, Any] = {}
    for key, value in table.items():
        name = normalize_name(key)
        if name in normalized:
            raise en.InputError(f"{name} is given twice")
        normalized[name] = value
    return normalized


def _check_grid_size(sweep: dict[str, Any]) -> None:
    point_count = math.prod(
        values.value_count if isinstance(values, Range) else len(values)
        for values in sweep.values()
    )
    if point_count > MAX_POINTS:
        raise en.TooLarge(
            f"the grid has {Decimal(point_count):.3g} points, and the limit is {MAX_POINTS:,}; "
            "coarsen it, or split it into several jobs"
        )


def _list_sources(values: dict[str, Any]) -> list[str]:
    """Return the galleries that the job uses, or `FILE_SOURCE`. Rejects unknown options first."""
    option_names = list_option_names()
    for name in values:
        match_choice(name, option_names, "key")
    if ("weights" in values) == ("gallery" in values):
        raise en.InputError('[network] needs either weights = "a file" or gallery = "a name"')
    if "weights" in values:
        return [FILE_SOURCE]
    return [_validate_gallery(name) for name in values["gallery"]]


def _validate_gallery(name: Any) -> str:
    return match_choice(name, list_galleries(), "gallery")


def _get_fields(source: str, task_names: list[str]) -> Fields:
    task_models = [build_options_model(TASKS[name].options) for name in task_names]
    models: list[Any] = [get_source_options(source), DynamicsOptions, *task_models]
    return {name: field for model in models for name, field in model.model_fields.items()}


def _check_option_names(names: list[str], fields: Fields, source: str) -> None:
    description = "a weights file" if source == FILE_SOURCE else f"the gallery {source}"
    for name in names:
        if name in fields or name == "gallery":
            continue
        for task in TASKS:
            if name in TASKS[task].defaults:
                raise en.InputError(f"{name} is an option of the task {task}, which is not listed")
        valid_names = ", ".join(get_source_options(source).model_fields)
        raise en.InputError(f"{name} does not apply to {description}, which takes {valid_names}")
    for name, field in fields.items():
        if field.is_required() and name not in names:
            raise en.InputError(f"{description} needs {name}")


def _create_option_validator(name: str, fields: Fields, input_files: InputFiles) -> Validator:
    if name == "gallery":
        return _validate_gallery
    field = fields[name]
    return create_validator(Annotated[field.annotation, *field.metadata, None], input_files)


def _validate_fixed_value(value: Any, validate: Validator, input_files: InputFiles) -> Any:
    if isinstance(value, dict):
        raise en.InputError("a range belongs under [sweep]")
    try:
        return validate(value)
    except en.InputError as error:
        has_several_values = isinstance(value, list) or input_files.expand_glob(value) != [value]
        hint = _SWEEP_HINT if has_several_values else ""
        raise en.InputError(f"{error}{hint}") from None


def _validate_swept_values(
    raw_values: Range | list[Any], validate: Validator, input_files: InputFiles
) -> list[Any]:
    """Return the distinct normalised values, with glob patterns expanded."""
    values = [validate(value) for entry in raw_values for value in input_files.expand_glob(entry)]
    return list({json.dumps(value): value for value in values}.values())


def _check_dynamics_are_read(job: Job) -> None:
    """Reject a parameter of a stochastic network if all tasks are analog."""
    parameters = job.get_point(0).parameters
    tasks = [TASKS[name] for name in job.tasks]
    if job.uses_stored_network(parameters):
        return
    if any("network" in task.list_inputs(task.build_options(parameters)) for task in tasks):
        return
    task_options = {name for task in tasks for name in task.defaults}
    for name in [*job.fixed, *job.sweep]:
        if name in DynamicsOptions.model_fields and name not in task_options:
            raise en.InputError(
                f"{name} would have no effect: these tasks work on an analog network, "
                "which has a gain, a bias and an activation"
            )


def _check_options_are_read(job: Job) -> None:
    """Reject a conditional task option whose condition holds at no point."""
    values = to_value_lists(job.get_point(0).parameters) | job.sweep
    read_options = {
        option for name in job.tasks for option in TASKS[name].list_read_options(values)
    }
    for option in [*job.fixed, *job.sweep]:
        for name in job.tasks:
            if option in TASKS[name].option_conditions and option not in read_options:
                conditions = " or ".join(TASKS[name].option_conditions[option]).replace("=", " = ")
                raise en.InputError(
                    f"{option} would have no effect: task {name} reads it only with {conditions}"
                )


def _check_any_point_is_valid(job: Job) -> None:
    """Raise the `InputError` that all points share, if any."""
    input_cache = InputCache(job.source_paths.__getitem__)
    probe_indices = list(_generate_probe_indices(job))
    messages = set()
    for index in probe_indices:
        try:
            inputs = PointInputs(job.get_point(index).parameters, input_cache)
            for name in job.tasks:
                inputs.create_task_context(TASKS[name])
            return
        except en.InputError as error:
            messages.add(str(error))
        except Exception:  # `TooLarge`, or unexpected: the run records it for that point.
            return
        if len(messages) > 1 and len(probe_indices) < job.point_count:
            return
    message = min(messages)
    parameter_name = message.split()[0]
    if isinstance(job.fixed.get(parameter_name), list) and "length" in message:
        message += _SWEEP_HINT
    raise en.InputError(message)


def _generate_probe_indices(job: Job) -> Iterator[int]:
    """Yield the index of the first point, then of points that differ from it in one parameter.

    Correcting the first of several errors changes the message, so the rest of the grid is skipped.
    """
    yield 0
    stride = job.point_count
    for value_count in map(len, job.sweep.values()):
        stride //= value_count
        step = 1 + value_count // _MAX_PROBES_PER_PARAMETER
        yield from (stride * index for index in range(value_count - 1, 0, -step))


@contextmanager
def _add_error_context(prefix: str) -> Iterator[None]:
    try:
        yield
    except en.Error as error:
        raise type(error)(f"{prefix}: {error}") from None
