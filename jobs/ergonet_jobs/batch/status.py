"""The status of a job, from the records of its points."""

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from .directory import JobDirectory
from .job import Job, Point
from .schema import PointRecord, format_reasons, get_point_status, has_task_with_status

_MAX_LISTED_FAILURES = 5


@dataclass
class Status:
    """The progress of a job.

    Attributes
    ----------
    job, tasks
        The name of the job file, and the task names.
    points, done, failed, pending
        The number of points in the grid, and with each status.
    damaged
        The number of pending points whose file is damaged.
    others
        The number of point files outside the current grid.
    seconds
        The time of the stored tasks, summed over ranks.
    last_stored
        The time at which the last point was stored.
    failures
        The labels and reasons of the first five failed points.
    outdated
        The number of pending points with results of a method that has since been corrected.
    """

    job: str
    tasks: list[str]
    points: int
    done: int = 0
    failed: int = 0
    pending: int = 0
    damaged: int = 0
    others: int = 0
    seconds: float = 0.0
    last_stored: str | None = None
    failures: list[dict[str, str]] = field(default_factory=list)
    outdated: int = 0


class StatusScan:
    """One iteration over the points and their records, in grid order, which computes `status`.

    It also computes `unfinished_statuses`, the status of each point that is not done by grid index,
    and `other_keys`, the keys of the point files outside the grid.
    """

    def __init__(self, job: Job, directory: JobDirectory, *, verify_data: bool = True) -> None:
        self.job = job
        self.directory = directory
        self.status = Status(job.name, job.tasks, job.point_count)
        self.unfinished_statuses: dict[int, str] = {}
        self.other_keys: set[str] = set()
        self._verify_data = verify_data

    def __iter__(self) -> Iterator[tuple[Point, PointRecord | None]]:
        stored_keys = set(self.directory.list_point_keys())
        self.other_keys = set(stored_keys)
        for index in range(self.job.point_count):
            point = self.job.get_point(index)
            record = None
            if point.key in stored_keys:
                self.other_keys.discard(point.key)
                record = self.directory.read_record(point.key, verify_data=self._verify_data)
                self._count_point_file(record)
            point_status = get_point_status(record, self.job.tasks)
            if point_status != "done":
                self.unfinished_statuses[index] = point_status
            if point_status == "failed" and len(self.status.failures) < _MAX_LISTED_FAILURES:
                label = self.job.format_label(point)
                reason = format_reasons(record, self.job.tasks)
                self.status.failures.append({"point": label, "reason": reason})
            yield point, record
        counts = Counter(self.unfinished_statuses.values())
        self.status.failed = counts["failed"]
        self.status.pending = counts["pending"]
        self.status.done = self.job.point_count - counts.total()
        self.status.others = len(self.other_keys)

    def is_stale(self) -> bool:
        """Return whether another run has changed the status of a point since the iteration."""
        if not self.unfinished_statuses:
            return False
        stored_keys = set(self.directory.list_point_keys())
        for index, scanned_status in self.unfinished_statuses.items():
            key = self.job.get_point(index).key
            if key in stored_keys:
                record = self.directory.read_record(key)
                if get_point_status(record, self.job.tasks) != scanned_status:
                    return True
        return False

    def _count_point_file(self, record: PointRecord | None) -> None:
        status = self.status
        if record is None:
            status.damaged += 1
            return
        if has_task_with_status(record, self.job.tasks, "outdated"):
            status.outdated += 1
        status.seconds += sum(task["seconds"] * task["ranks"] for task in record["tasks"].values())
        status.last_stored = max(status.last_stored or "", record["created"])


def status(out: str | os.PathLike[str]) -> Status:
    """Return the progress of a job. A run may be in progress.

    Parameters
    ----------
    out
        The job directory.
    """
    directory = JobDirectory(out)
    scan = StatusScan(directory.load_job(), directory, verify_data=False)
    for _ in scan:
        pass
    return scan.status
