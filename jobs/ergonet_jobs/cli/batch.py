"""``ergonet run``, ``status``, ``collect`` and ``report``. Slow imports are inside the commands."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

import ergonet as en

from .options import make_option
from .output import JsonOption, print_document
from .progress import CheckpointIntervalOption, QuietOption, report_progress

EXIT_FAILED = 1
EXIT_STOPPED = 75  # EX_TEMPFAIL, "try again"

_DirectoryArgument = Annotated[
    Path, typer.Argument(help="The job directory: the --out of ergonet run.")
]


def run_job(
    job: Annotated[Path, typer.Argument(help="The job file, in TOML.")],
    out: Annotated[
        Path | None, make_option("Job", "The job directory; a rerun resumes from it.")
    ] = None,
    plan: Annotated[
        bool, make_option("Job", "Print the points, methods and costs; do not solve.", "--plan")
    ] = False,
    part: Annotated[
        str | None,
        make_option("Job", "I/N: run every N-th point from the I-th; by default as Slurm's array."),
    ] = None,
    group_size: Annotated[
        int | None, make_option("Job", "Ranks per point; by default chosen from its cost.", min=1)
    ] = None,
    checkpoint_every: CheckpointIntervalOption = None,
    as_json: JsonOption = False,
    quiet: QuietOption = False,
) -> None:
    """Run tasks over a parameter grid, resuming any earlier run.

    For example: ergonet run job.toml --out results
    """
    en.listen_for_stop()  # Installed before the slow imports, and active until exit.

    from ..batch import runner
    from .printing.batch import print_job_plan, print_run_result

    if plan:
        print_document(runner.plan_job(job, out, part), as_json, print_job_plan)
        return
    if out is None:
        raise en.InputError("give the output directory, as in --out results")
    with report_progress(quiet) as progress:
        result = runner.run(
            job,
            out,
            part=part,
            group_size=group_size,
            checkpoint_every=checkpoint_every,
            progress=progress,
        )
    print_document(asdict(result) | {"table": str(out / "results.csv")}, as_json, print_run_result)
    if result.stopped or result.failed:
        raise typer.Exit(EXIT_STOPPED if result.stopped else EXIT_FAILED)


def print_job_status(directory: _DirectoryArgument, as_json: JsonOption = False) -> None:
    """Print the progress of a job, even while it runs."""
    from ..batch.status import status as get_status
    from .printing.batch import print_status

    print_document(asdict(get_status(directory)), as_json, print_status)


def collect_job(
    directory: _DirectoryArgument,
    parquet: Annotated[
        bool, make_option("Output", "Also write results.parquet.", "--parquet")
    ] = False,
    include_all: Annotated[
        bool, make_option("Output", "Include stored points outside the current grid.", "--all")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Write a job's table, results.csv, from the points stored so far."""
    from ..batch.coordination import run_on_root
    from ..batch.table import write_tables
    from .printing.batch import print_written_files

    status, paths = run_on_root(
        en.ranks_of(), lambda: write_tables(directory, include_all, parquet)
    )
    document = {"status": asdict(status), "files": [str(path) for path in paths]}
    print_document(document, as_json, print_written_files)


def report_job(
    directory: _DirectoryArgument,
    out: Annotated[
        Path | None,
        make_option("Output", "The HTML file; by default report.html in the job directory."),
    ] = None,
) -> None:
    """Write a self-contained HTML report with a job's plots, failures and provenance."""
    from ..batch.coordination import run_on_root
    from ..batch.report import report as write_report
    from .printing.batch import print_written_files

    path = run_on_root(en.ranks_of(), lambda: write_report(directory, out))
    print_document({"files": [str(path)]}, as_json=False, printer=print_written_files)
