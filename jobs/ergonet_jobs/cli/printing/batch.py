"""The text output of ``ergonet run``, ``status``, ``collect`` and ``report``."""

from rich.console import Console

from ergonet import printable

from ...formatting import format_bytes, format_count, format_duration
from ...tasks.serialization import Summary
from .terminal import create_table, print_fields

_MAX_PLAN_ROWS = 40


def print_status(status: Summary, console: Console) -> None:
    """Print a job's progress and failures."""
    counts = [format_count(status["points"], "point"), f"{status['done']:,} done"]
    counts += [f"{status[state]:,} {state}" for state in ("failed", "pending") if status[state]]
    _print_line(console, f"{status['job']}: {', '.join(counts)}", "bold")
    fields = {"tasks": ", ".join(status["tasks"])}
    if status["pending"]:
        fraction = (status["done"] + status["failed"]) / status["points"]
        fields["progress"] = f"[{'#' * int(30 * fraction):.<30}] {int(100 * fraction)}%"
    if status["last_stored"]:
        fields["last stored"] = status["last_stored"]
        fields["time"] = f"{format_duration(status['seconds'])} of solving, summed over ranks"
    if status["damaged"]:
        files = format_count(status["damaged"], "file")
        fields["damaged"] = f"{files}, which the next run will recompute"
    if status["outdated"]:
        points = format_count(status["outdated"], "point")
        fields["outdated"] = f"{points} of an earlier version, which the next run will recompute"
    if status["others"]:
        fields["also stored"] = f"{format_count(status['others'], 'point')} outside this grid"
    print_fields(console, fields)
    for failure in status["failures"]:
        point = failure["point"] or "the only point"
        _print_line(console, f"Failed at {point}: {failure['reason']}")
    unlisted_count = status["failed"] - len(status["failures"])
    if unlisted_count > 0:
        _print_line(console, f"The table has the reasons for {unlisted_count:,} more.")


def print_run_result(result: Summary, console: Console) -> None:
    """Print the job's status and what this run computed."""
    print_status(result["status"], console)
    part_number, part_count = result["part"]
    subject = f"Part {part_number} of {part_count}" if part_count > 1 else "This run"
    solved = format_count(result["solved"], "point")
    _print_line(console, f"{subject} finished {solved} and reused {result['reused']:,}.")
    if part_count > 1 and result["status"]["pending"]:
        _print_line(console, f"The job is complete only when all {part_count} parts have run.")
    if result["stopped"]:
        _print_line(console, "A stop was requested; run it again to resume.")
    _print_line(console, f"Wrote {result['table']}")


def print_written_files(document: Summary, console: Console) -> None:
    """Print the paths of the output files, after the job's status if the document has it."""
    if "status" in document:
        print_status(document["status"], console)
    for path in document["files"]:
        _print_line(console, f"Wrote {path}")


def print_job_plan(plan: Summary, console: Console) -> None:
    """Print the method and cost of each task at each point, and the totals."""
    points, table = plan["points"], create_table()
    for header in ("point", *plan["tasks"]):
        table.add_column(header, overflow="fold")
    for point in points[:_MAX_PLAN_ROWS]:
        table.add_row(printable(point["label"]), *map(_format_cost, point["tasks"].values()))
    console.print(table)
    if len(points) > _MAX_PLAN_ROWS:
        _print_line(console, f"... and {len(points) - _MAX_PLAN_ROWS:,} more, which --json lists")

    stored_points = [
        point for point in points if all("stored" in cost for cost in point["tasks"].values())
    ]
    errors = [
        f"{point['label']}: {name}: {cost['refused']}"
        for point in points
        for name, cost in point["tasks"].items()
        if "refused" in cost
    ]
    part_number, part_count = plan["part"]
    scope = f" in part {part_number} of {part_count}" if part_count > 1 else ""
    _print_line(
        console,
        f"{format_count(len(points), 'point')}{scope}, {len(stored_points):,} stored. "
        f"The rest take roughly {format_duration(plan['seconds'])} on one rank; "
        f"the largest needs {format_bytes(plan['memory'])}.",
        "bold",
    )
    if errors:
        tasks = format_count(len(errors), "task")
        _print_line(console, f"{tasks} cannot run on one rank; the first is {errors[0]}")


def _format_cost(cost: Summary) -> str:
    if "method" not in cost:
        return next(iter(cost))  # "stored" or "refused"
    return f"{cost['method']}, {format_duration(cost['seconds'])}, {format_bytes(cost['memory'])}"


def _print_line(console: Console, text: str, style: str | None = None) -> None:
    console.print(printable(text), style=style, soft_wrap=True)
