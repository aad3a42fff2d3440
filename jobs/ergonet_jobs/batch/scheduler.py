"""Distribution of a run's points to groups of ranks."""

import math
import shutil
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

import ergonet as en

from .coordination import WorkQueue, run_on_root
from .directory import JobDirectory
from .inputs import InputCache
from .job import Job
from .schema import WORK_QUEUE_PREFIX, convert_os_errors
from .worker import ResultCache, Worker

# A point that is estimated to take this long on one rank is deferred, to share the idle ranks.
LONG_POINT_SECONDS = 10.0
_ISOLATION_CRASH_COUNT = 2


@dataclass
class Scheduler:
    """Solves points in passes, with increasing group sizes.

    `solved_count`, `is_stopped` and `error` are the outcome of `solve_points`, and are equal on all
    ranks. `error` ended the run early.
    """

    job: Job
    directory: JobDirectory
    world: Any
    stop_requested: threading.Event
    progress: Callable[[en.Progress], None] | None
    checkpoint_every: float | None
    solved_count: int = 0
    is_stopped: bool = False
    error: en.Error | None = None
    _input_cache: InputCache = field(init=False)
    _result_cache: ResultCache = field(init=False)
    _point_count: int = 0
    _started_count: int = 0  # The points before the current one, in progress reports.
    _waiting_count: int = 0  # The points with more crashes than the current ones.

    def solve_points(self, indices: list[int], group_size: int | None) -> None:
        """Solve and store points. Collective.

        A point during which a run crashed may be the cause, so it follows all others. After two
        crashes it runs alone on all ranks, so that it cannot interrupt another point. With a
        `group_size` of None, the number of ranks per point depends on its estimated cost.
        """
        if not indices:
            return
        self._point_count = self._waiting_count = len(indices)
        self._input_cache = InputCache(self.directory.inputs_path.joinpath)
        stored_keys = run_on_root(self.world, self.directory.list_point_keys)
        self._result_cache = ResultCache(self.job, self.directory, self.world, stored_keys)

        crash_counts = dict.fromkeys(indices, 0)
        if counts_by_key := run_on_root(self.world, self.directory.attempt_log.get_crash_counts):
            for index in indices:
                crash_counts[index] = counts_by_key.get(self.job.get_point(index).key, 0)
        ordered_indices = sorted(indices, key=crash_counts.__getitem__)
        for crash_count, group in groupby(
            ordered_indices, key=lambda index: min(crash_counts[index], _ISOLATION_CRASH_COUNT)
        ):
            if self.is_stopped or self.error:
                return
            batch_indices = list(group)
            self._waiting_count -= len(batch_indices)
            is_isolated = crash_count == _ISOLATION_CRASH_COUNT
            self._run_passes(batch_indices, self.world.size if is_isolated else group_size)

    def _run_passes(self, indices: list[int], group_size: int | None) -> None:
        if group_size or self.world.size == 1:
            self._run_pass(indices, group_size or 1, None)
            return
        indices = self._run_pass(indices, 1, LONG_POINT_SECONDS)
        group_size = max(1, self.world.size // max(len(indices), 1))
        # These passes defer only the points that exceed the memory, and the last one defers none.
        while indices:
            time_limit = math.inf if self._has_several_groups(group_size) else None
            indices = self._run_pass(indices, group_size, time_limit)
            group_size *= 2

    def _run_pass(self, indices: list[int], group_size: int, time_limit: float | None) -> list[int]:
        """Solve points in groups; return those estimated at `time_limit` seconds or more."""
        deferred_positions: list[int] = []
        solved_count = 0
        is_stopped = False
        fatal_error = None
        first_position = self._point_count - self._waiting_count - len(indices)
        with self._open_work_queue(group_size) as queue, en.crews(self.world, group_size) as group:
            worker = Worker(
                self.job,
                self.directory,
                group,
                self._input_cache,
                self._result_cache,
                self.stop_requested,
                self._report_progress,
                self.checkpoint_every,
            )
            try:
                while (position := run_on_root(group.ranks, queue.claim_next_index)) is not None:
                    if position >= len(indices):
                        break
                    worker.check_stop_request()
                    self._started_count = first_position + position - len(deferred_positions)
                    self._report_progress(None)
                    outcome = worker.solve_point(self.job.get_point(indices[position]), time_limit)
                    if outcome == "deferred":
                        deferred_positions.append(position)
                    elif outcome == "solved" and group.ranks.rank == 0:
                        solved_count += 1
            except en.Error as error:
                is_stopped = isinstance(error, en.Stopped)
                fatal_error = None if is_stopped else error
                with suppress(en.Error):  # On a full disk, the other groups fail by themselves.
                    queue.close()

        outcomes = self.world.allgather_object(
            (deferred_positions, solved_count, is_stopped, fatal_error)
        )
        position_lists, solved_counts, stop_flags, errors = zip(*outcomes, strict=True)
        self.solved_count += sum(solved_counts)
        self.is_stopped = any(stop_flags)
        self.error = next(filter(None, errors), None)
        if self.is_stopped or self.error:
            return []
        return [indices[position] for position in sorted(set().union(*position_lists))]

    def _has_several_groups(self, group_size: int) -> bool:
        return 2 * group_size <= self.world.size

    @contextmanager
    def _open_work_queue(self, group_size: int) -> Iterator[WorkQueue]:
        path = None
        if self._has_several_groups(group_size):
            path = run_on_root(self.world, self._create_queue_directory)
        yield WorkQueue(path)
        if path and self.world.rank == 0:
            shutil.rmtree(path, ignore_errors=True)

    def _create_queue_directory(self) -> Path:
        path = self.directory.path / f"{WORK_QUEUE_PREFIX}{uuid.uuid4().hex}"
        with convert_os_errors("write", path):
            path.mkdir()
        return path

    def _report_progress(self, task_progress: en.Progress | None) -> None:
        if not self.progress:
            return
        stage = f"point {self._started_count + 1} of {self._point_count}"
        steps = 0
        if task_progress:
            stage += f", {task_progress.stage}"
            steps = task_progress.steps
        self.progress(en.Progress(stage, steps, self._started_count / self._point_count))
