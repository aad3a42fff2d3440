"""Progress reports on standard error, and the other options of a long-running solve."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import ergonet as en

from ..tasks.option_types import SolverOptions
from ..tasks.task import ProgressCallback
from .options import make_option

_FIRST_LOG_DELAY_SECONDS = 3.0
_LOG_INTERVAL_SECONDS = 15.0
_active_bars: list[Any] = []
QuietOption = Annotated[bool, make_option("Progress", "Do not report progress.", "--quiet")]
CheckpointIntervalOption = Annotated[
    float | None, make_option("Progress", "Seconds between checkpoints; by default 300.", min=0)
]


@contextmanager
def report_progress(quiet: bool = False) -> Iterator[ProgressCallback | None]:
    """Yield the solvers' `progress` callback on rank 0 unless `quiet`, and otherwise None."""
    if quiet or en.ranks_of().rank > 0:
        yield None
    elif sys.stderr.isatty():
        with _show_progress_bar() as callback:
            yield callback
    else:
        yield _create_log_callback()


@contextmanager
def hide_progress_bar() -> Iterator[None]:
    """Remove the bar from the terminal while other text is printed."""
    for bar in _active_bars:
        bar.stop()
    yield
    for bar in _active_bars:
        bar.start()
        bar.console.show_cursor()


@contextmanager
def _show_progress_bar() -> Iterator[ProgressCallback]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    columns = TextColumn("{task.description}"), BarColumn(), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        bar.console.show_cursor()  # Ctrl-C ends the process before the cursor can be restored.
        indeterminate_task = bar.add_task("starting", total=None)
        fraction_task = bar.add_task("", total=1, visible=False)

        def update_bar(state: en.Progress) -> None:
            text = f"{state.stage}: step {state.steps}"
            is_known = state.fraction is not None
            bar.update(indeterminate_task, description=text, visible=not is_known)
            bar.update(fraction_task, description=text, visible=is_known, completed=state.fraction)

        _active_bars.append(bar)
        try:
            yield update_bar
        finally:
            _active_bars.remove(bar)


def _create_log_callback() -> ProgressCallback:
    start_time = time.monotonic()
    next_log_time = start_time + _FIRST_LOG_DELAY_SECONDS

    def log_progress(state: en.Progress) -> None:
        nonlocal next_log_time
        now = time.monotonic()
        if now < next_log_time:
            return
        next_log_time = now + _LOG_INTERVAL_SECONDS
        bar = "" if state.fraction is None else f"[{'#' * round(20 * state.fraction):.<20}] "
        print(f"{state.stage}: {bar}step {state.steps}, {now - start_time:.0f} s", file=sys.stderr)

    return log_progress


@dataclass(frozen=True)
class RuntimeOptions:
    """Constructed before a command's body and its slow imports, so SIGUSR1 is handled early."""

    device: Annotated[str, make_option("Solver", "cpu, or cuda for one GPU per rank.")] = (
        SolverOptions.device
    )
    checkpoint: Annotated[
        Path | None,
        make_option("Progress", "Checkpoint file to save and resume from; SIGUSR1 stops the run."),
    ] = None
    checkpoint_every: CheckpointIntervalOption = None
    quiet: QuietOption = False

    def __post_init__(self) -> None:
        if self.checkpoint:
            en.listen_for_stop()
        elif self.checkpoint_every is not None:
            raise en.InputError("--checkpoint-every needs --checkpoint")

    @contextmanager
    def monitor_progress(self) -> Iterator[Any]:
        """Yield the solvers' `progress` argument, which also saves checkpoints. Collective."""
        with report_progress(self.quiet) as callback:
            if self._checkpoints is None:
                yield callback
            else:
                self._checkpoints.progress = callback
                yield self._checkpoints

    def remove_checkpoint(self) -> None:
        """Delete this network's checkpoint, after the results have been written. Collective."""
        if self._checkpoints is not None:
            self._checkpoints.remove()

    @cached_property
    def _checkpoints(self) -> en.Checkpoints | None:
        if self.checkpoint is None:
            return None
        return en.Checkpoints(self.checkpoint, every=self.checkpoint_every)
