"""Execution of a point's tasks by one group of ranks, and reuse of equivalent points' results."""

import math
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from threading import Event
from typing import Any, Literal

import ergonet as en

from ..tasks.registry import TASKS
from ..tasks.task import Task, TaskContext, TaskOutput, select_result_fields
from .coordination import run_on_root
from .directory import JobDirectory
from .inputs import InputCache
from .job import Job, Point, get_source, to_value_lists
from .networks import PointInputs, list_network_options
from .schema import Parameters, TaskRecord, create_point_record, get_task_status, get_valid_fields
from .versions import get_current_version

STORE_INTERVAL_SECONDS = 1.0  # After this long, completed tasks are stored before the next starts.
BARRIER_TIMEOUT_SECONDS = 10.0  # How long a rank with an unexpected exception waits for its group.

Outcome = Literal["solved", "reused", "deferred"]


class ResultCache:
    """An index of the tasks stored at the start of a run. Construction is collective.

    A point reuses the results of another that differs only in options that the task does not read.
    """

    def __init__(
        self, job: Job, directory: JobDirectory, comm: Any, stored_keys: list[str]
    ) -> None:
        self._job = job
        local_index = {}
        for key in stored_keys[comm.rank :: comm.size]:
            record = directory.read_record(key, verify_data=False)
            if not record or get_source(record["parameters"]) not in job.defaults:
                continue
            for task_name in job.tasks:
                task_key = self._compute_task_key(record["parameters"], task_name)
                if task_key != key and get_task_status(record, task_name) == "done":
                    local_index[task_name, task_key] = key
        self._point_keys: dict[tuple[str, str], str] = {}
        for index in comm.allgather_object(local_index):
            self._point_keys |= index

    def find_point_key(self, parameters: Parameters, task_name: str) -> str:
        """Return the key of a point that is equivalent to `parameters` for the task `task_name`.

        The point's file may be missing or damaged.
        """
        task_key = self._compute_task_key(parameters, task_name)
        return self._point_keys.get((task_name, task_key), task_key)

    def _compute_task_key(self, parameters: Parameters, task_name: str) -> str:
        """Return the key of `parameters` without the options that the task does not read."""
        task_options = TASKS[task_name].list_read_options(to_value_lists(parameters))
        read_names = {*task_options, *list_network_options(get_source(parameters))}
        return self._job.compute_key(
            {name: value for name, value in parameters.items() if name in read_names}
        )


@dataclass
class PointResults:
    """The results that this run has computed at a point so far.

    `obsolete_checkpoints` belong to completed tasks, and are removed once those are stored.
    """

    point: Point
    inputs: PointInputs
    fields: dict[str, Any] = field(default_factory=dict)
    task_records: dict[str, TaskRecord] = field(default_factory=dict)
    obsolete_checkpoints: list[en.Checkpoints] = field(default_factory=list)


@dataclass
class Worker:
    """Solves points. The public methods are collective over `group`, whose rank 0 does the I/O."""

    job: Job
    directory: JobDirectory
    group: en.Crew
    input_cache: InputCache
    result_cache: ResultCache
    stop_requested: Event
    progress: Callable[[en.Progress], None]
    checkpoint_every: float | None

    def solve_point(self, point: Point, time_limit: float | None) -> Outcome:
        """Run and store the missing tasks of a point.

        The point is deferred if its tasks are estimated at `time_limit` seconds or more. With
        infinity, only a point that exceeds the memory is deferred; with None, no point is.
        """
        if self.group.ranks.rank != 0:
            return self._solve_point(point, time_limit)
        attempt_log = self.directory.attempt_log
        attempt_log.add_attempts(point.key, 1)
        try:
            outcome = self._solve_point(point, time_limit)
        except en.Error:  # Unlike any other exception, this is not a crash.
            attempt_log.add_attempts(point.key, -1)
            raise
        if outcome == "deferred":
            attempt_log.add_attempts(point.key, -1)
        else:
            attempt_log.clear_attempts(point.key)
        return outcome

    def check_stop_request(self) -> None:
        """Raise `Stopped` on all ranks of the group if any of them was asked to stop."""
        if self.group.ranks.max(int(self.stop_requested.is_set())):
            raise en.Stopped("stopped on request")

    def _solve_point(self, point: Point, time_limit: float | None) -> Outcome:
        task_names = run_on_root(self.group.ranks, partial(self._resolve_missing_tasks, point))
        if not task_names:
            return "reused"
        results = PointResults(point, PointInputs(point.parameters, self.input_cache))
        if time_limit is not None and self._estimate_seconds(task_names, results) >= time_limit:
            return "deferred"

        has_unsaved_results = False
        last_store_time = time.perf_counter()
        try:
            for name in task_names:
                is_store_due = time.perf_counter() - last_store_time > STORE_INTERVAL_SECONDS
                if has_unsaved_results and is_store_due:
                    self._store_collectively(results)
                    has_unsaved_results = False
                    last_store_time = time.perf_counter()
                self.check_stop_request()
                self._run_task(name, results)
                has_unsaved_results = True
        except en.Stopped:
            if has_unsaved_results:
                self._store_collectively(results)
            raise
        self._store_collectively(results)
        return "solved"

    def _resolve_missing_tasks(self, point: Point) -> list[str]:
        """Copy the cached results; return the remaining tasks, those that failed before last."""
        record = self.directory.read_record(point.key)
        missing_names = [name for name in self.job.tasks if get_task_status(record, name) != "done"]
        task_names = [name for name in missing_names if not self._copy_cached_result(point, name)]
        return sorted(task_names, key=lambda name: get_task_status(record, name) == "failed")

    def _copy_cached_result(self, point: Point, task_name: str) -> bool:
        """Copy a task's results from an equivalent point; return whether one was stored."""
        key = self.result_cache.find_point_key(point.parameters, task_name)
        record = self.directory.read_record(key) if key != point.key else None
        if not record or get_task_status(record, task_name) != "done":
            return False
        task_record = record["tasks"][task_name]
        cached_results = en.load(self.directory.get_point_path(key))
        fields = {
            name: getattr(cached_results, name) for name in ("network", *task_record["parts"])
        }
        self._store_point(point, {task_name: task_record}, fields, task_record["ranks"])
        return True

    def _estimate_seconds(self, task_names: list[str], results: PointResults) -> float:
        estimates = [self._call_task(name, results, _plan_task)[0] for name in task_names]
        # An error in planning recurs in the solve, which records it.
        return sum(seconds for seconds in estimates if seconds is not None)

    def _run_task(self, task_name: str, results: PointResults) -> None:
        checkpoints = en.Checkpoints(
            self.directory.get_checkpoint_path(results.point.key, task_name),
            every=self.checkpoint_every,
            progress=self.progress,
            overwrite=True,
            comm=self.group.ranks.comm,
        )
        output, task_record = self._call_task(task_name, results, _compute_task, checkpoints)
        if output is not None:
            fields, scalars, reason = output
            results.obsolete_checkpoints.append(checkpoints)
            results.fields |= fields
            task_record["parts"] = list(fields)
            task_record["scalars"] = scalars
            if reason:
                task_record["reason"] = reason
        results.task_records[task_name] = task_record

    def _call_task[T](
        self,
        task_name: str,
        results: PointResults,
        action: Callable[[Task, TaskContext], T],
        progress: Any = None,
    ) -> tuple[T | None, TaskRecord]:
        """Return the value of `action`, or None if it failed on any rank, and the task's record."""
        ranks = self.group.ranks
        task = TASKS[task_name]
        value = None
        failure: Any = {}
        start_time = time.perf_counter()
        try:
            load_field = partial(self._load_field, results)
            with ranks.synchronize_errors():
                context = results.inputs.create_task_context(
                    task, comm=ranks.comm, progress=progress, get_cached_result=load_field
                )
            value = action(task, context)
        except en.Stopped:
            raise
        except en.Error as error:
            failure = {"status": "failed", "reason": str(error)}
        except Exception as error:
            reason = " ".join(f"unexpected {type(error).__name__}: {error}".split())
            failure = {"status": "failed", "reason": reason, "traceback": traceback.format_exc()}
        task_record: TaskRecord = {
            "status": "done",
            "seconds": time.perf_counter() - start_time,
            "ranks": ranks.size,
            "version": get_current_version(),
        }

        timeout = BARRIER_TIMEOUT_SECONDS if "traceback" in failure else None
        if not self.group.wait_for_ranks(timeout):
            results.task_records[task_name] = task_record | failure
            self._abort_run(results, failure["traceback"])
        if failure := next(filter(None, ranks.allgather_object(failure)), None):
            return None, task_record | failure
        return value, task_record

    def _load_field(self, results: PointResults, name: str) -> Any:
        """Return a field of `Results` from this run or an earlier one, or None. Collective."""
        if name in results.fields:
            return results.fields[name]
        value = None
        with suppress(en.InputError):
            record = self.directory.read_record(results.point.key)
            if record and name in get_valid_fields(record):
                value = getattr(en.load(self.directory.get_point_path(results.point.key)), name)
        return value if all(self.group.ranks.allgather_object(value is not None)) else None

    def _abort_run(self, results: PointResults, traceback_text: str) -> None:
        """The other ranks are blocked in a collective call, which cannot be cancelled."""
        try:
            print(traceback_text, file=sys.stderr)
            print("ergonet: one rank of a group failed alone; run again to resume", file=sys.stderr)
            self._store_results(results)
        finally:
            self.group.abort()

    def _store_collectively(self, results: PointResults) -> None:
        with self.group.ranks.synchronize_errors():
            if self.group.ranks.rank == 0:
                self._store_results(results)
        while results.obsolete_checkpoints:
            results.obsolete_checkpoints.pop().remove()

    def _store_results(self, results: PointResults) -> None:
        fields = dict(results.fields)
        if any(task["status"] == "done" for task in results.task_records.values()):
            fields["network"] = results.inputs.cached_network
        self._store_point(results.point, results.task_records, fields, self.group.ranks.size)

    def _store_point(
        self, point: Point, tasks: dict[str, TaskRecord], fields: dict[str, Any], rank_count: int
    ) -> None:
        record = create_point_record(point.key, point.parameters, self.job.explicit_names, tasks)
        self.directory.store_point(record, fields, rank_count)


def _compute_task(
    task: Task, context: TaskContext
) -> tuple[TaskOutput, dict[str, Any], str | None]:
    """Return the fields of `Results`, the column values, and the reason for any missing value."""
    output = task.run(context)
    scalars = task.compute_scalars(context, output)
    column_values = {name: _to_python_scalar(scalars.get(name)) for name in task.columns}
    return select_result_fields(output), column_values, scalars.get("reason")


def _plan_task(task: Task, context: TaskContext) -> float:
    """Return the estimated seconds, or infinity if the task exceeds the group's resources."""
    try:
        return task.plan(context).seconds
    except en.TooLarge:
        return math.inf


def _to_python_scalar(value: Any) -> Any:
    return value.item() if hasattr(value, "item") else value
