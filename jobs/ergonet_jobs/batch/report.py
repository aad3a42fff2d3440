"""A self-contained HTML report on a job: plots, failures and provenance."""

import base64
import os
from collections import Counter, defaultdict
from itertools import chain
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

import ergonet as en

from ..formatting import format_count, format_duration
from ..overwriting import check_overwrite
from ..tasks.registry import TASKS
from ..tasks.task import Column
from .directory import JobDirectory
from .job import Job, to_scalar
from .plots import (
    MAX_CURVES,
    MISSING_CATEGORY,
    NO_AXIS,
    Axis,
    Layout,
    compute_seed_statistics,
    format_value,
    plot_categories,
    plot_quantity,
)
from .schema import is_input_file
from .status import StatusScan
from .table import Row, build_row

_MAX_ROWS = 200
_MAX_REASONS = 30
_MAX_POINTS_PER_REASON = 6
_MAX_PANELS = 12
_MAX_LISTED_VALUES = 6
# By the status of a point: why one of its values is missing.
_MISSING_VALUE_CAUSES = {
    "done": "unresolved or not applicable",
    "failed": "failed",
    "pending": "pending",
}


def report(out: str | os.PathLike[str], page: str | os.PathLike[str] | None = None) -> Path:
    """Write the HTML report of a job, and return its path.

    Parameters
    ----------
    out
        The job directory.
    page
        The path to write. By default, report.html in the job directory.
    """
    directory = JobDirectory(out)
    job = directory.load_job()
    path = directory.report_path if page is None else Path(page)
    if path.suffix.lower() not in (".html", ".htm"):
        raise en.InputError(f"the report path must end in .html, not {path}")
    en.check_writable(path)
    check_overwrite(path, "report")

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        finalize=_escape_control_characters,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {"format_count": format_count, "format_cell": _format_cell}
    html = environment.get_template("report.html").render(_build_template_context(job, directory))
    with en.drafted(path) as stream:
        stream.write(html.encode(errors="backslashreplace"))
    return path


def _build_template_context(job: Job, directory: JobDirectory) -> dict[str, Any]:
    scan = StatusScan(job, directory)
    rows = []
    labels_by_reason: dict[str, list[str]] = defaultdict(list)
    metadata: dict[str, set[Any]] = defaultdict(set)
    for point, record in scan:
        row = build_row(point, record, job.tasks)
        rows.append(row)
        if row["reason"]:
            labels_by_reason[row["reason"]].append(job.format_label(point))
        if record:
            metadata["versions"].update(record["versions"].items())
            metadata["ranks"].update(task["ranks"] for task in record["tasks"].values())
            metadata["hosts"].add(record["host"])
            metadata["times"].add(record["created"])

    layout = Layout(job)
    fixed_values = {name: format_value(to_scalar(value), 120) for name, value in job.fixed.items()}
    return {
        "job": job,
        "status": scan.status,
        "swept": {name: _summarize_values(name, values) for name, values in job.sweep.items()},
        "fixed": {"tasks": ", ".join(job.tasks)} | fixed_values,
        "entries": [
            _build_entry(layout, name, column, rows)
            for task in job.tasks
            for name, column in TASKS[task].columns.items()
            if column.kind != "detail" and name in job.columns[task]
        ],
        "failures": sorted(labels_by_reason.items(), key=lambda item: -len(item[1])),
        "max_reasons": _MAX_REASONS,
        "max_points": _MAX_POINTS_PER_REASON,
        "header": [*job.sweep, "status", *chain.from_iterable(job.columns.values())],
        "rows": rows[:_MAX_ROWS],
        "provenance": _summarize_provenance(job, rows, metadata, scan.status.seconds),
        "file_digests": _get_file_digests(job),
    }


def _build_entry(layout: Layout, name: str, column: Column, rows: list[Row]) -> dict[str, Any]:
    """Return the template's entry for a column: a plot with notes, or a constant value."""
    log_name = column.log_column
    if log_name and any(row.get(name) is None and row.get(log_name) for row in rows):
        name = log_name
        column = Column(f"{column.description}, as its logarithm")
    cells = [row.get(name) for row in rows]
    present_cells = [cell for cell in cells if cell is not None]
    entry = {"name": name, "description": column.description, "image": None, "value": "no results"}
    if not present_cells:
        return entry
    notes = _describe_missing_values(name, rows)
    is_categorical = column.kind == "category"
    if is_categorical:
        values = np.array([MISSING_CATEGORY if cell is None else str(cell) for cell in cells])
        present_values = np.array(present_cells)
        is_plotted = values != MISSING_CATEGORY
    else:
        values = np.array(cells, dtype=float)
        values[np.abs(values) < column.zero_tolerance] = 0.0
        present_values = values[~np.isnan(values)]
        is_plotted = np.isfinite(values)
        if infinite_count := np.count_nonzero(np.isinf(values)):
            notes.append(f"Infinite, and omitted, at {format_count(int(infinite_count), 'point')}.")
    is_constant = (present_values == present_values[0]).all()
    if is_constant or (not is_categorical and np.isinf(present_values).all()):
        text = _format_constant(present_values[0].item(), column, len(present_cells), len(cells))
        return entry | {"value": text}

    panel_indices = layout.reshape_column(is_plotted).any(axis=(1, 2, 3)).nonzero()[0]
    if panel_indices.size > _MAX_PANELS:
        notes.append(f"The first {_MAX_PANELS} of {panel_indices.size:,} panels are shown.")
    grid = layout.reshape_column(values)[panel_indices[:_MAX_PANELS]]
    titles = [layout.format_panel_title(index) for index in panel_indices[:_MAX_PANELS]]
    if is_categorical:
        svg = plot_categories(layout, titles, grid)
        counts = Counter(present_cells).most_common()
        notes.append(", ".join(f"{category}: {count:,}" for category, count in counts) + ".")
    else:
        svg = plot_quantity(layout, titles, name, grid)
        notes = _describe_averaging(layout, values, is_plotted.all()) + notes
    axis_names = [axis.name for axis in (layout.x_axis, layout.y_axis) if axis is not NO_AXIS]
    return entry | {
        "image": f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}",
        "axis_names": " and ".join(axis_names),
        "notes": notes,
        "is_wide": len(grid) > 1,
    }


def _describe_missing_values(name: str, rows: list[Row]) -> list[str]:
    counts = Counter(_MISSING_VALUE_CAUSES[row["status"]] for row in rows if row.get(name) is None)
    if not counts:
        return []
    causes = ", ".join(f"{count:,} {cause}" for cause, count in counts.items())
    return [f"No value at {format_count(counts.total(), 'point')} ({causes})."]


def _format_constant(value: Any, column: Column, present_count: int, point_count: int) -> str:
    text = _format_cell(value)
    if column.zero_tolerance and value == 0:
        text += f" ± {column.zero_tolerance:g}"
    if present_count < point_count:
        return f"{text} at {present_count:,} of {point_count:,} points"
    return f"{text} everywhere" if point_count > 1 else text


def _describe_averaging(layout: Layout, values: Any, is_complete: bool) -> list[str]:
    if layout.x_axis.name == "seed":
        mean, error, seed_count = compute_seed_statistics(values)
        return [f"Mean over {seed_count} seeds: {mean:.4g} ± {error:.2g} (standard error)."]
    if layout.seed_count == 1:
        return []
    if len(layout.y_axis.values) > MAX_CURVES:
        qualifier = "" if is_complete else "up to "
        return [f"Mean over {qualifier}{layout.seed_count} seeds."]
    warning = "" if is_complete else " A hollow marker lacks some seeds, which may bias it."
    return [f"Mean and standard error over {layout.seed_count} seeds.{warning}"]


def _summarize_values(name: str, values: list[Any]) -> str:
    values = list(map(to_scalar, values))
    if len(values) <= _MAX_LISTED_VALUES:
        return ", ".join(map(_format_cell, values))
    if Axis(name, values).is_numeric:
        values.sort()
    return f"{len(values):,} values from {_format_cell(values[0])} to {_format_cell(values[-1])}"


def _summarize_provenance(
    job: Job, rows: list[Row], metadata: dict[str, set[Any]], seconds: float
) -> dict[str, str]:
    times = [timestamp[:16].replace("T", " ") for timestamp in metadata["times"]]
    if not times:
        return {}
    first_time, last_time = min(times), max(times)
    period = first_time if first_time == last_time else f"{first_time} to {last_time}"
    hosts = sorted(metadata["hosts"])
    if len(hosts) > _MAX_LISTED_VALUES:
        hosts = [f"{len(hosts)}, such as {hosts[0]}"]
    summary = {
        "Computed": f"{period} UTC",
        "Solver time": f"{format_duration(seconds)}, summed over ranks",
        "Ranks per point": ", ".join(map(str, sorted(metadata["ranks"]))),
        "Hosts": ", ".join(hosts),
        "Versions": ", ".join(map(" ".join, sorted(metadata["versions"]))),
    }
    for task in job.tasks:
        method_counts = Counter(row.get(f"{task}_method") for row in rows).most_common()
        if methods := [f"{method} ({count:,})" for method, count in method_counts if method]:
            summary[f"Methods, {task}"] = ", ".join(methods)
    if errors := [row["error"] for row in rows if row.get("error") is not None]:
        summary["Largest error of a stationary distribution"] = f"{max(errors):.1e}, estimated"
    if lumped_rows := [row for row in rows if row.get("lumped")]:
        points = format_count(len(lumped_rows), "point")
        summary["Lumped spectra"] = f"at {points}; the units' gaps may be smaller"
    return summary


def _get_file_digests(job: Job) -> dict[str, str]:
    swept_values = chain.from_iterable(job.sweep.values())
    files = filter(is_input_file, [*job.fixed.values(), *swept_values])
    return {file["file"]: file["content"].partition(".")[0] for file in files}


def _format_cell(value: Any) -> str:
    return "" if value is None else format_value(value, 60)


def _escape_control_characters(value: Any) -> Any:
    """A browser drops control characters, or lets them reorder the surrounding text."""
    if not isinstance(value, str):
        return value
    lines = value.replace("\r\n", "\n").expandtabs().split("\n")
    return "\n".join(map(en.printable, lines))
