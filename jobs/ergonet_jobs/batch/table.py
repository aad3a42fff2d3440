"""The table of a job, with one row per point."""

import csv
import io
import os
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ergonet as en

from ..overwriting import check_overwrite
from .directory import JobDirectory
from .job import Job, Point, to_scalar
from .schema import PointRecord, format_reasons, get_point_status, get_task_records
from .status import Status, StatusScan

if TYPE_CHECKING:
    import pandas as pd

Row = dict[str, Any]
_MAX_CSV_WRITES = 3  # A run that is still storing points after these will write the table itself.


def collect(out: str | os.PathLike[str], *, everything: bool = False) -> pd.DataFrame:
    """Return the table of a job, with one row per point.

    Parameters
    ----------
    out
        The job directory.
    everything
        Also include the stored points and tasks that the job no longer lists, and the column
        ``current``, which is True for the points of its grid.
    """
    directory = JobDirectory(out)
    header, rows = _build_table(StatusScan(directory.load_job(), directory), everything)
    return _build_data_frame(header, rows)


def build_row(point: Point, record: PointRecord | None, task_names: list[str]) -> Row:
    """Return the row of `point` from its `record`, with the status of the tasks `task_names`."""
    row = {name: to_scalar(value) for name, value in point.parameters.items()}
    for task_record in get_task_records(record).values():
        row |= task_record.get("scalars", {})
    row["status"] = get_point_status(record, task_names)
    row["reason"] = format_reasons(record, task_names) or None
    row["point"] = point.key
    return row


def write_final_csv(job: Job, directory: JobDirectory) -> tuple[Status, set[int]]:
    """Write results.csv of `job` to `directory`; return the status and the failed grid indices."""
    for _ in range(_MAX_CSV_WRITES):
        scan = StatusScan(job, directory)
        _write_csv(directory.csv_path, *_build_table(scan, everything=False))
        # If runs end concurrently, the last one to write may have scanned first.
        if not scan.is_stale():
            break
    failed_indices = {
        index for index, status in scan.unfinished_statuses.items() if status == "failed"
    }
    return scan.status, failed_indices


def write_tables(out: Path, everything: bool, parquet: bool) -> tuple[Status, list[Path]]:
    """Write the tables of ``ergonet collect``; return the status and their paths."""
    directory = JobDirectory(out)
    scan = StatusScan(directory.load_job(), directory)
    header, rows = _build_table(scan, everything)
    paths = [directory.csv_path]
    if parquet:
        rows = list(rows)
        _write_parquet(directory.parquet_path, header, rows)
        paths.append(directory.parquet_path)
    _write_csv(directory.csv_path, header, rows)
    return scan.status, paths


def _build_table(scan: StatusScan, everything: bool) -> tuple[list[str], Iterable[Row]]:
    """Return the column names and the rows."""
    job = scan.job
    parameter_names = dict.fromkeys(job.explicit_names)
    scalar_names = dict.fromkeys(name for task in job.tasks for name in job.columns[task])
    if not everything:
        header = [*parameter_names, "status", *scalar_names, "reason", "point"]
        return header, (build_row(point, record, job.tasks) for point, record in scan)

    entries = [(point, record, True) for point, record in scan]
    for key in sorted(scan.other_keys):
        if record := scan.directory.read_record(key):
            entries.append((Point(key, record["parameters"]), record, False))
    rows = []
    for point, record, is_current in entries:
        if record:
            parameter_names |= dict.fromkeys(record["given"])
            for task_record in record["tasks"].values():
                scalar_names |= dict.fromkeys(task_record.get("scalars", ()))
        task_names = job.tasks if is_current else list(get_task_records(record))
        rows.append(build_row(point, record, task_names) | {"current": is_current})
    return [*parameter_names, "status", *scalar_names, "reason", "point", "current"], rows


def _write_csv(path: Path, header: list[str], rows: Iterable[Row]) -> None:
    check_overwrite(path, "CSV table")
    with en.drafted(path) as stream:
        text_stream = io.TextIOWrapper(stream, "utf-8", "backslashreplace", newline="")
        writer = csv.writer(text_stream)
        writer.writerow(header)
        writer.writerows([_escape_csv_cell(row.get(name)) for name in header] for row in rows)
        text_stream.detach()


def _build_data_frame(header: list[str], rows: Iterable[Row]) -> pd.DataFrame:
    import pandas as pd

    cells = [
        {name: _escape_surrogates(row[name]) for name in header if row.get(name) is not None}
        for row in rows
    ]
    return pd.DataFrame(cells, columns=header)


def _write_parquet(path: Path, header: list[str], rows: Iterable[Row]) -> None:
    if not find_spec("pyarrow"):
        raise en.InputError("Parquet needs the extra parquet: pip install pyarrow")
    check_overwrite(path, "Parquet table")
    frame = _build_data_frame(header, rows)
    # A column has one type, but a sweep may mix numbers and files, and a seed may exceed 64 bits.
    for name in frame.columns[frame.dtypes == "object"]:
        if set(frame[name].dropna().map(type)) != {bool}:
            frame[name] = frame[name].map(str, na_action="ignore")
    with en.drafted(path) as stream:
        stream.write(frame.to_parquet())


def _escape_surrogates(value: Any) -> Any:
    """Arrow rejects a file name that is not UTF-8."""
    return value.encode(errors="backslashreplace").decode() if type(value) is str else value


def _escape_csv_cell(value: Any) -> Any:
    """A leading apostrophe stops a spreadsheet from parsing text as a formula or a number."""
    if not isinstance(value, str):
        return value
    value = en.printable(value)
    try:
        float(value)
    except ValueError:
        return f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) else value
    return f"'{value}"
