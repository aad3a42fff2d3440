"""Running and planning a job: the missing points of its part, their solves and the table."""

import logging
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any

import ergonet as en

from ..tasks.registry import TASKS
from .coordination import run_on_root
from .directory import JobDirectory
from .inputs import InputCache
from .job import Job, Point
from .job_file import read_job
from .networks import PointInputs
from .scheduler import Scheduler
from .schema import get_point_status, get_task_status, has_task_with_status
from .status import Status
from .table import write_final_csv

_STORE_SECONDS_PER_POINT = 0.004  # This dominates the time of a small point.


@dataclass(frozen=True)
class Run:
    """The outcome of a run.

    Attributes
    ----------
    status
        The status of the job, over all its parts.
    part
        I and N of the run's part I/N.
    solved, reused, failed
        The numbers of points in that part that it ran, that were already done, and that failed.
    stopped
        Whether it stopped on request.
    """

    status: Status
    part: tuple[int, int]
    solved: int
    reused: int
    failed: int
    stopped: bool


def run(
    job_file: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    part: str | None = None,
    group_size: int | None = None,
    checkpoint_every: float | None = None,
    comm: Any = None,
    progress: Callable[[en.Progress], None] | None = None,
) -> Run:
    """Solve the points of a job that are not yet stored, and write its results.csv. Collective.

    The failure of a point is recorded, not raised. SIGUSR1 requests a stop.

    Parameters
    ----------
    job_file
        The path of the job file, in TOML.
    out
        The job directory, which is created if necessary.
    part
        ``"I/N"`` selects every N-th point, from the I-th. The default follows a Slurm array.
    group_size
        The number of ranks for each point. By default it depends on the point's estimated cost.
    checkpoint_every
        The seconds between the checkpoints of a long task, as for `Checkpoints`.
    comm
        The MPI communicator. By default, all ranks.
    progress
        Called with a `Progress` before each point and during its solves.
    """
    with en.stop_requests() as stop_requested:
        world = en.ranks_of(comm)
        directory = JobDirectory(out)
        with world.synchronize_errors():
            part_number, part_count = selected_part = _parse_part(part)
            if group_size is not None and group_size not in range(1, world.size + 1):
                raise en.InputError(
                    f"the group size must be from 1 to the {world.size} ranks, not {group_size!r}"
                )
            if checkpoint_every is not None and not checkpoint_every >= 0:
                raise en.InputError(f"checkpoint_every must be 0 or more, not {checkpoint_every}")
        world.check_same("jobs or options", os.fspath(out), selected_part, group_size)
        job = run_on_root(world, lambda: read_job(job_file))
        run_on_root(world, lambda: directory.initialize(job))

        part_indices = job.list_distinct_indices()[part_number - 1 :: part_count]
        if part is None and part_count > 1 and world.rank == 0:
            logging.getLogger("ergonet").warning(
                "ergonet: this Slurm array task runs only part %d of %d, %d of the job's %d "
                "points; to run them all, set the part to 1/1",
                *selected_part,
                len(part_indices),
                job.point_count,
            )
        missing_indices = _find_missing_points(job, directory, part_indices, world)
        scheduler = Scheduler(job, directory, world, stop_requested, progress, checkpoint_every)
        scheduler.solve_points(missing_indices, group_size)

        def write_table() -> tuple[Status, int]:
            status, failed_indices = write_final_csv(job, directory)
            return status, len(failed_indices.intersection(part_indices))

        if scheduler.error:
            with suppress(en.Error):
                run_on_root(world, write_table)
            raise type(scheduler.error)(f"{scheduler.error}; the points stored so far are safe")
        status, failed_count = run_on_root(world, write_table)
        return Run(
            status,
            selected_part,
            solved=scheduler.solved_count,
            reused=len(part_indices) - len(missing_indices),
            failed=failed_count,
            stopped=scheduler.is_stopped,
        )


def _parse_part(part: str | None) -> tuple[int, int]:
    """Return I and N of `part`, ``"I/N"``. None selects the Slurm array task's part, or 1/1."""
    if part is None:
        return _get_slurm_array_part() if "SLURM_ARRAY_TASK_ID" in os.environ else (1, 1)
    match = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", str(part))
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise en.InputError(f"part must be I/N with I from 1 to N, such as 2/8, not {part!r}")
    return int(match[1]), int(match[2])


def _get_slurm_array_part() -> tuple[int, int]:
    defaults = {"ID": "", "MIN": "", "MAX": "", "STEP": "1", "COUNT": ""}
    values = [os.environ.get(f"SLURM_ARRAY_TASK_{name}", text) for name, text in defaults.items()]
    if all(value.isdecimal() for value in values):
        task_id, first_id, last_id, step, task_count = map(int, values)
        task_ids = range(first_id, last_id + 1, max(step, 1))
        if len(task_ids) == task_count and task_id in task_ids:
            return task_ids.index(task_id) + 1, task_count
    raise en.InputError(
        "the SLURM_ARRAY_TASK variables do not describe an evenly spaced array; give --part I/N"
    )


def _find_missing_points(
    job: Job, directory: JobDirectory, indices: list[int], world: Any
) -> list[int]:
    """Return the `indices` that are not done. Failed points come last, so they delay no others."""
    local_entries = []
    for index in indices[world.rank :: world.size]:
        record = directory.read_record(job.get_point(index).key)
        if get_point_status(record, job.tasks) != "done":
            local_entries.append((has_task_with_status(record, job.tasks, "failed"), index))
    entries = chain.from_iterable(world.allgather_object(local_entries))
    return [index for _, index in sorted(entries)]


def plan_job(
    job_file: str | os.PathLike[str], out: str | os.PathLike[str] | None, part: str | None
) -> dict[str, Any]:
    """Return the JSON of ``ergonet run --plan``, with the costs on one rank. Collective.

    Tasks that are stored in the job directory `out`, if any, cost nothing.
    """
    world = en.ranks_of()
    with world.synchronize_errors():
        part_number, part_count = _parse_part(part)
    job = run_on_root(world, lambda: read_job(job_file))
    indices = job.list_distinct_indices()[part_number - 1 :: part_count]
    directory = None if out is None else JobDirectory(out)
    input_cache = InputCache(job.source_paths.__getitem__)
    with en.crews(world, 1) as group:
        local_positions = world.get_ownership_range(len(indices))
        points = (job.get_point(indices[position]) for position in local_positions)
        local_plans = [
            _plan_point(job, point, directory, input_cache, group.ranks.comm) for point in points
        ]
    point_plans = list(chain.from_iterable(world.allgather_object(local_plans)))
    costs = [task for plan in point_plans for task in plan["tasks"].values() if "seconds" in task]
    missing_plans = [
        plan for plan in point_plans if any("stored" not in task for task in plan["tasks"].values())
    ]
    store_seconds = _STORE_SECONDS_PER_POINT * len(missing_plans)
    return {
        "job": job.name,
        "tasks": job.tasks,
        "part": [part_number, part_count],
        "points": point_plans,
        "seconds": store_seconds + sum(cost["seconds"] for cost in costs),
        "memory": max((cost["memory"] for cost in costs), default=0),
    }


def _plan_point(
    job: Job, point: Point, directory: JobDirectory | None, input_cache: InputCache, comm: Any
) -> dict[str, Any]:
    record = directory.read_record(point.key, verify_data=False) if directory else None
    inputs = PointInputs(point.parameters, input_cache)
    tasks: dict[str, Any] = {}
    for name in job.tasks:
        if get_task_status(record, name) == "done":
            tasks[name] = {"stored": True}
            continue
        try:
            plan = TASKS[name].plan(inputs.create_task_context(TASKS[name], comm=comm))
            tasks[name] = {"method": plan.method, "memory": plan.memory, "seconds": plan.seconds}
        except en.Error as error:
            tasks[name] = {"refused": str(error)}
    return {"point": point.key, "label": job.format_label(point), "tasks": tasks}
