"""A job directory. Every file is written atomically, so any number of runs can share it."""

import hashlib
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import ergonet as en

from ..overwriting import check_overwrite, is_output_file
from . import schema
from .job import Job
from .schema import (
    PointRecord,
    convert_os_errors,
    get_task_status,
    get_valid_fields,
    has_task_with_status,
)
from .versions import VersionChecker

# The time without modification after which a file cannot belong to a live run.
_STALE_TEMPORARY_FILE_SECONDS = 3600.0
_STALE_WORK_QUEUE_SECONDS = 30 * 86400.0
_MIN_SYNCED_SOLVE_SECONDS = 0.5


class JobDirectory:
    """The directory `path`, which holds a job's manifest, inputs, points and outputs."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.manifest_path = self.path / schema.MANIFEST_FILE
        self.csv_path = self.path / schema.CSV_FILE
        self.parquet_path = self.path / schema.PARQUET_FILE
        self.report_path = self.path / schema.REPORT_FILE
        self.points_path = self.path / schema.POINTS_DIRECTORY
        self.inputs_path = self.path / schema.INPUTS_DIRECTORY
        self.unfinished_path = self.path / schema.UNFINISHED_DIRECTORY
        self.attempt_log = AttemptLog(self.unfinished_path)
        self._version_checker = VersionChecker(self.inputs_path.joinpath)

    def load_job(self) -> Job:
        """Return the job that was last run in this directory."""
        if not self.manifest_path.exists():
            raise en.InputError(
                f"{self.path} is not a job directory; give the --out of ergonet run"
            )
        job = self._read_manifest()
        if job is None:
            raise en.InputError(f"{self.manifest_path} is damaged; run the job again to restore it")
        return job

    def initialize(self, job: Job) -> None:
        """Write the manifest of `job`, and the copies of its input files that the points read."""
        with convert_os_errors("write", self.path):
            previous_job = self._read_manifest() if self.manifest_path.exists() else None
            check_overwrite(self.csv_path, "CSV table")
            for path in (self.points_path, self.inputs_path, self.unfinished_path):
                path.mkdir(parents=True, exist_ok=True)
            for content_id, source_path in job.source_paths.items():
                self._copy_input(content_id, Path(source_path))
            self._remove_stale_files()
            if previous_job and _get_specification(previous_job) != _get_specification(job):
                self._archive_outputs()
        with en.drafted(self.manifest_path) as stream:
            stream.write(schema.encode_manifest(job))

    def get_point_path(self, key: str) -> Path:
        """Return the path of the results file of the point `key`."""
        return self.points_path / f"{key}{schema.POINT_SUFFIX}"

    def get_checkpoint_path(self, key: str, task_name: str) -> Path:
        """Return the path of the checkpoint of `task_name` at the point `key`."""
        return self.unfinished_path / f"{key}.{task_name}"

    def list_point_keys(self) -> list[str]:
        """Return the keys of all point files, including those of earlier jobs."""
        return sorted(path.stem for path in self.points_path.glob(f"*{schema.POINT_SUFFIX}"))

    def read_record(self, key: str, *, verify_data: bool = True) -> PointRecord | None:
        """Return a point's record, or None if its file is missing or damaged.

        A task that an earlier version computed wrongly has the status ``outdated``, and no results.
        Without `verify_data`, only the length of a file over 1 MB is verified.
        """
        path = self.get_point_path(key)
        with suppress(en.InputError):
            record = cast(PointRecord, en.read_seal(path, thorough=verify_data))
            if record.get("point") == key:
                self._version_checker.mark_outdated_tasks(record, path)
                return record
        return None

    def store_point(self, record: PointRecord, fields: dict[str, Any], rank_count: int) -> None:
        """Merge the new tasks in `record`, and their `fields` of `Results`, into the point file."""
        path = self.get_point_path(record["point"])
        solve_seconds = sum(task["seconds"] for task in record["tasks"].values())
        previous_record = self.read_record(record["point"])
        if previous_record:
            record, fields = _merge_stored_results(path, previous_record, record, fields)
            if has_task_with_status(previous_record, list(previous_record["tasks"]), "outdated"):
                _back_up_outdated_file(path)
        elif path.exists():  # The user may want to recover data from the damaged file.
            with convert_os_errors("write", path), suppress(FileNotFoundError):
                path.replace(path.with_suffix(schema.DAMAGED_SUFFIX))
        # Syncing can take longer than a small point, and the checksums detect a power failure's
        # damage. Verifying the file would add 50% to the time of a small point.
        is_synced = solve_seconds > _MIN_SYNCED_SOLVE_SECONDS or previous_record is not None
        results = en.Results(**fields, provenance=dict(record))
        en.save_sealed(path, results, ranks=rank_count, sync=is_synced, verify=False)

    def _read_manifest(self) -> Job | None:
        attributes = schema.read_manifest(self.manifest_path)
        return None if attributes is None else Job(**attributes)

    def _copy_input(self, content_id: str, source_path: Path) -> None:
        copy_path = self.inputs_path / content_id
        if copy_path.exists() and content_id.startswith(schema.compute_file_digest(copy_path)):
            return
        with en.drafted(copy_path) as stream, source_path.open("rb") as source:
            shutil.copyfileobj(source, stream)
            stream.seek(0)
            digest = hashlib.file_digest(stream, "sha256").hexdigest()  # type: ignore[call-overload]
            if not content_id.startswith(digest):
                raise en.InputError(f"{source_path} changed while it was being read; run again")

    def _archive_outputs(self) -> None:
        """Move the previous job's tables and report, so they are not mistaken for this job's."""
        archive_path = self.path / schema.OUTDATED_DIRECTORY
        file_kinds = {
            self.csv_path: "CSV table",
            self.parquet_path: "Parquet table",
            self.report_path: "report",
        }
        for path, kind in file_kinds.items():
            if is_output_file(path, kind):
                check_overwrite(archive_path / path.name, kind)
                archive_path.mkdir(exist_ok=True)
                with suppress(FileNotFoundError):  # Another task of a Slurm array moved it first.
                    path.replace(archive_path / path.name)

    def _remove_stale_files(self) -> None:
        """Remove the checkpoints, temporary files and work queues of killed runs."""
        for path in self.unfinished_path.glob("[!.]*"):
            # A run that is killed just after storing a task leaves its checkpoint.
            if get_task_status(self.read_record(path.stem), path.suffix[1:]) == "done":
                path.unlink(missing_ok=True)
        candidates = list(self.path.glob(f"{schema.WORK_QUEUE_PREFIX}*"))
        for parent in (self.path, self.points_path, self.inputs_path, self.unfinished_path):
            candidates += parent.glob(".ergonet-*.part")
        for path in candidates:
            with suppress(OSError):
                age = time.time() - path.stat().st_mtime
                if path.is_dir() and age > _STALE_WORK_QUEUE_SECONDS:
                    shutil.rmtree(path)
                elif path.is_file() and age > _STALE_TEMPORARY_FILE_SECONDS:
                    path.unlink()


class AttemptLog:
    """Counts the runs that crashed during each point, in the directory `path`.

    A killed process records nothing, so a count is incremented before the point starts. It is
    the length of a sparse file, which can be written on a full disk. The counts only affect the
    order of the points, so write errors are ignored.
    """

    def __init__(self, path: Path) -> None:
        self._path = path

    def add_attempts(self, key: str, increment: int) -> None:
        """Add `increment`, which may be negative, to the count of the point `key`."""
        with suppress(OSError), self._get_counter_path(key).open("ab") as stream:
            attempt_count = max(stream.tell() + increment, 0)
            stream.truncate(attempt_count)
            if attempt_count == 0:
                self.clear_attempts(key)

    def clear_attempts(self, key: str) -> None:
        """Reset the count of the point `key`."""
        with suppress(OSError):
            self._get_counter_path(key).unlink()

    def get_crash_counts(self) -> dict[str, int]:
        """Return the counts by point key. A checkpoint saved in the last attempt resets it to 1."""
        stats_by_key: dict[str, dict[str, os.stat_result]] = {}
        for path in self._path.glob("[!.]*"):
            with suppress(OSError):
                stats_by_key.setdefault(path.stem, {})[path.suffix] = path.stat()
        crash_counts = {}
        for key, stats in stats_by_key.items():
            if counter := stats.get(schema.ATTEMPTS_SUFFIX):
                has_progressed = any(stat.st_mtime > counter.st_mtime for stat in stats.values())
                crash_counts[key] = 1 if has_progressed else counter.st_size
        return crash_counts

    def _get_counter_path(self, key: str) -> Path:
        return self._path / f"{key}{schema.ATTEMPTS_SUFFIX}"


def _merge_stored_results(
    path: Path, stored_record: PointRecord, record: PointRecord, fields: dict[str, Any]
) -> tuple[PointRecord, dict[str, Any]]:
    """Return `record` and `fields` merged into the stored ones. A failure replaces no result."""
    retained_tasks = {
        name: task
        for name, task in stored_record["tasks"].items()
        if task["status"] == "done" and get_task_status(record, name) != "done"
    }
    merged_record = record.copy()
    merged_record["tasks"] = stored_record["tasks"] | record["tasks"] | retained_tasks
    if retained_tasks:
        stored_results = en.load(path)
        missing_names = [
            name for name in get_valid_fields(stored_record) if fields.get(name) is None
        ]
        fields = fields | {name: getattr(stored_results, name) for name in missing_names}
    return merged_record, fields


def _back_up_outdated_file(path: Path) -> None:
    """Keep the earlier version's file, as it was before the first rewrite."""
    backup_path = path.with_suffix(schema.OUTDATED_SUFFIX)
    if not backup_path.exists():
        with en.drafted(backup_path) as stream, path.open("rb") as source:
            shutil.copyfileobj(source, stream)


def _get_specification(job: Job) -> tuple[Any, ...]:
    return set(job.tasks), job.fixed, job.sweep
