"""The stored format of a job directory: file names, manifest, point records and point keys.

Existing directories depend on every string here, and on the names, defaults and normal forms of
the job options, which enter the point keys. The tests pin all of them.

In the queries on a point record, None stands for a missing or damaged point file.
"""

import hashlib
import json
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict

import ergonet as en

FORMAT = "ergonet-job"
FORMAT_VERSION = 1

MANIFEST_FILE = "ergonet-job.json"
CSV_FILE = "results.csv"
PARQUET_FILE = "results.parquet"
REPORT_FILE = "report.html"
POINTS_DIRECTORY = "points"
INPUTS_DIRECTORY = "inputs"
UNFINISHED_DIRECTORY = "unfinished"
OUTDATED_DIRECTORY = "outdated"
WORK_QUEUE_PREFIX = ".tickets-"
POINT_SUFFIX = ".h5"
DAMAGED_SUFFIX = ".damaged"
OUTDATED_SUFFIX = ".outdated"
ATTEMPTS_SUFFIX = ".attempts"

FILE_SOURCE = "file"  # Replaces the gallery name if the weights are read from a file.
FIRST_VERSION = "0.1.0"  # Its task records have no "version".

# Each key of the manifest's "job", and the attribute of `Job` that it stores.
_JOB_ATTRIBUTES = {
    "name": "name",
    "text": "text",
    "tasks": "tasks",
    "fixed": "fixed",
    "sweep": "sweep",
    "defaults": "defaults",
    "columns": "columns",
    "originals": "source_paths",
}
_UNHASHED_OPTIONS = ("case_sensitive", "device")  # They do not affect any result.
_POINT_KEY_LENGTH = 24

Parameters = dict[str, Any]  # Normalised values, by option name.


class InputFile(TypedDict):
    """The value of a parameter that is read from a file."""

    file: str  # The name in the job file.
    content: str  # The content ID: the SHA-256 digest, followed by the suffix.


class TaskRecord(TypedDict):
    """The outcome of one task at one point."""

    status: Literal["done", "failed", "outdated"]
    seconds: float
    ranks: int
    version: NotRequired[str]  # The version of Ergonet that ran the task.
    parts: NotRequired[list[str]]  # If done: the fields of `Results` that the task computed.
    scalars: NotRequired[dict[str, Any]]  # If done: the values of its columns.
    reason: NotRequired[str]  # Why the task failed or is outdated, or why a scalar is None.
    traceback: NotRequired[str]  # If it raised an unexpected exception.


class PointRecord(TypedDict):
    """The provenance of a point file."""

    point: str  # The point key.
    parameters: Parameters  # Including the defaults.
    given: list[str]  # The names of the parameters that the job file sets.
    tasks: dict[str, TaskRecord]
    host: str
    created: NotRequired[str]  # Added by `en.save_sealed`, as is "versions".
    versions: NotRequired[dict[str, str]]


def create_point_record(
    key: str, parameters: Parameters, explicit_names: list[str], tasks: dict[str, TaskRecord]
) -> PointRecord:
    """Return the record of a point that is computed on this host."""
    return {
        "point": key,
        "parameters": parameters,
        "given": explicit_names,
        "tasks": tasks,
        "host": socket.gethostname(),
    }


def compute_point_key(parameters: Parameters, defaults: Parameters, is_stored_network: bool) -> str:
    """Return the hash that identifies a point, and names its file.

    Default values are omitted, so that the options of a new task change no existing key. An input
    file enters by its content ID. A name that is not in `defaults` has the default None.
    `is_stored_network` means that ``weights`` is a results file; version 0.1.0 read only the
    weights of such a file, so its results must have other keys.
    """
    hashed_values = {
        name: value["content"] if is_input_file(value) else value
        for name, value in parameters.items()
        if value != defaults.get(name) and name not in _UNHASHED_OPTIONS
    }
    if is_stored_network:
        hashed_values["stored_network"] = True
    text = json.dumps(hashed_values, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:_POINT_KEY_LENGTH]


def is_input_file(value: Any) -> bool:
    """Return whether the parameter `value` is an `InputFile`."""
    return isinstance(value, dict)


def compute_content_id(path: Path) -> str:
    """Return the SHA-256 digest of the file `path`, plus its suffix, which selects the format."""
    suffix_count = 2 if path.suffix.lower() == ".gz" else 1
    return compute_file_digest(path) + "".join(path.suffixes[-suffix_count:]).lower()


@contextmanager
def convert_os_errors(action: Literal["read", "write"], path: Path) -> Iterator[None]:
    """Convert an `OSError` into an `InputError` that names `action` and `path`."""
    try:
        yield
    except OSError as error:
        raise en.InputError(f"cannot {action} {path}: {error.strerror}") from None


def compute_file_digest(path: Path) -> str:
    """Return the hexadecimal SHA-256 digest of the file `path`."""
    with convert_os_errors("read", path), path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def encode_manifest(job: Any) -> bytes:
    """Return the contents of the manifest file for `job`, a `Job`."""
    stored_job = {key: getattr(job, attribute) for key, attribute in _JOB_ATTRIBUTES.items()}
    manifest = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "job": stored_job,
        "check": _compute_checksum(stored_job),
    }
    return json.dumps(manifest).encode()


def read_manifest(path: Path) -> dict[str, Any] | None:
    """Return the keyword arguments of `Job` from the manifest `path`, or None if it is damaged.

    Raises `InputError` if the file is unreadable or has a newer format version.
    """
    with convert_os_errors("read", path):
        data = path.read_bytes()
    try:
        manifest = json.loads(data)
        version = manifest["format_version"]
        if version <= FORMAT_VERSION:
            stored_job = manifest["job"]
            if manifest["check"] != _compute_checksum(stored_job):
                return None
            return {attribute: stored_job[key] for key, attribute in _JOB_ATTRIBUTES.items()}
    except KeyError, TypeError, ValueError:
        return None
    raise en.InputError(
        f"{path.parent} has format version {version}, and this Ergonet reads up to "
        f"{FORMAT_VERSION}; upgrade Ergonet"
    )


def _compute_checksum(stored_job: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(stored_job).encode()).hexdigest()


def get_task_records(record: PointRecord | None) -> dict[str, TaskRecord]:
    """Return the task records in `record`, by task name."""
    return record["tasks"] if record else {}


def get_task_status(record: PointRecord | None, task_name: str) -> str:
    """Return the status of `task_name` in `record`, which is ``pending`` if it has not run."""
    task_record = get_task_records(record).get(task_name)
    return task_record["status"] if task_record else "pending"


def get_point_status(record: PointRecord | None, task_names: list[str]) -> str:
    """Return ``pending``, ``failed`` or ``done`` for the tasks `task_names` of `record`."""
    statuses = {get_task_status(record, name) for name in task_names}
    if statuses & {"pending", "outdated"}:
        return "pending"
    return "done" if statuses <= {"done"} else "failed"


def has_task_with_status(record: PointRecord | None, task_names: list[str], status: str) -> bool:
    """Return whether any of the tasks `task_names` of `record` has the given `status`."""
    return any(get_task_status(record, name) == status for name in task_names)


def get_valid_fields(record: PointRecord) -> set[str]:
    """Return the fields of `Results` that belong to the completed tasks of `record`."""
    completed = [task for task in record["tasks"].values() if task["status"] == "done"]
    return {field for task in completed for field in ("network", *task["parts"])}


def format_reasons(record: PointRecord | None, task_names: list[str]) -> str:
    """Return each distinct reason of the tasks `task_names` of `record`, after their names."""
    task_records = get_task_records(record)
    names_by_reason: dict[str, list[str]] = {}
    for name in task_names:
        if name in task_records and "reason" in task_records[name]:
            names_by_reason.setdefault(task_records[name]["reason"], []).append(name)
    return " | ".join(f"{', '.join(names)}: {reason}" for reason, names in names_by_reason.items())
