"""The ``ergonet`` command. Under an MPI launcher every rank runs it, and only rank 0 prints."""

import atexit
import gc
import io
import sys
import time
from collections.abc import Callable
from typing import Annotated

import typer

import ergonet as en

from .analog import run_cycle_free_command, run_simulate_command
from .batch import EXIT_FAILED, EXIT_STOPPED, collect_job, print_job_status, report_job, run_job
from .memories import run_memories_command
from .options import expand_option_groups
from .solve import run_solve_command

_EXIT_USAGE = 2
_ROOT_PRINT_DELAY_SECONDS = 5.0
_COMMANDS: dict[str, Callable[..., None]] = {
    "solve": run_solve_command,
    "memories": run_memories_command,
    "cycle-free": run_cycle_free_command,
    "simulate": run_simulate_command,
    "run": run_job,
    "status": print_job_status,
    "collect": collect_job,
    "report": report_job,
}

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["--help", "-h"]},
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"ergonet {version('ergonet')}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """The exact long-run behaviour of recurrent neural networks."""


for _name, _command in _COMMANDS.items():
    app.command(_name)(expand_option_groups(_command))


def main() -> None:
    """Run the command line. An `en.Error` becomes a one-line message and a nonzero exit status."""
    atexit.register(gc.freeze)  # Garbage collection at exit would add 20% to a small solve.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with en.fatal_interrupts():
            sys.exit(app(sys.argv[1:] or ["--help"], "ergonet", standalone_mode=False))
    except en.Error as error:
        _exit_with_error(str(error), EXIT_STOPPED if isinstance(error, en.Stopped) else EXIT_FAILED)
    except typer.TyperException as error:
        _exit_with_error(f"{error.format_message()} See --help.", _EXIT_USAGE)
    except MemoryError:
        if en.ranks_of().size > 1:  # The error may be local to this rank, so all must be aborted.
            raise
        message = "out of memory; reduce the problem size, or allow more memory"
        _exit_with_error(message, EXIT_FAILED)


def _exit_with_error(message: str, exit_status: int) -> None:
    """Exit only after rank 0 has printed, because a launcher kills all ranks when one fails."""
    try:
        comm = en.ranks_of()
    except en.LaunchError:
        comm = None
    rank = comm.rank if comm else en.launched_rank()
    is_printing_rank = rank == 0
    if comm is None and rank > 0:  # Without MPI, this rank cannot synchronise with rank 0.
        time.sleep(_ROOT_PRINT_DELAY_SECONDS)
        # If the launcher reports no size, rank 0 may assume a serial run and not fail.
        is_printing_rank = rank == en.launched_size()
    if is_printing_rank:
        print(f"ergonet: {en.printable(message)}", file=sys.stderr, flush=True)
    if comm:
        comm.allgather_object(None)  # A barrier.
    sys.exit(exit_status)
