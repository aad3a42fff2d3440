"""Save the states of long solves, and resume from them on any number of ranks.

A checkpoint file is a line with the format and its version, then a ZIP archive with a directory
for each solve. Its members are uncompressed, and each has a CRC-32.
"""

import json
import logging
import math
import os
import time
import zipfile
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import numpy as np

from ..errors import InputError, Stopped
from ..runtime import signals
from ..runtime.communicator import ranks_of
from ..solvers.monitor import (
    CheckpointProblem,
    CheckpointStore,
    Progress,
    ProgressCallback,
    SolverState,
)
from .atomic import check_writable, describe_error, drafted

_DEFAULT_INTERVAL_SECONDS = 300.0
_MAX_PENDING_BYTES = 2**27  # per rank; finished solves stay in memory until the next save
_VECTOR_DTYPE = np.dtype("<f8")
_CONTINUE, _SAVE, _STOP = range(3)  # All ranks take the largest action that any rank requests.
_get_version = cache(version)
_METADATA_MEMBER = "about"
_SIGNATURE = b"ergonet-checkpoint "
_HEADER = _SIGNATURE + b"1\n"  # the format version
_CORRUPTION_ERRORS = (
    zipfile.BadZipFile,
    OSError,
    EOFError,
    KeyError,
    ValueError,
    RuntimeError,
    OverflowError,
)


class Checkpoints(CheckpointStore):
    """A `progress=` callback that saves a calculation's state in `path` and resumes from it.

    As a context manager it also takes SIGUSR1 as a request to save and raise `Stopped`. If the
    block raises no exception, it removes its networks' states, and the file if that holds no
    others. The first solve raises `InputError` if the file is the checkpoint of another network.
    Collective. Only rank 0 accesses the file.

    Parameters
    ----------
    path
        The checkpoint file, which need not exist.
    every
        The interval between saves in seconds, by default 300. A shorter calculation writes nothing.
    progress
        Called with a `Progress` after each matrix-vector product.
    overwrite
        Whether `path` may be replaced even if it is not a checkpoint, or is another network's.
    comm
        The MPI communicator, which must be the calculation's; by default all ranks.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        every: float | None = None,
        progress: ProgressCallback = None,
        overwrite: bool = False,
        comm: Any = None,
    ) -> None:
        if every is None:
            every = _DEFAULT_INTERVAL_SECONDS
        if not isinstance(every, int | float) or not every >= 0:
            raise InputError(
                f"the checkpoint interval must be 0 or more seconds, but every is {every!r}"
            )
        self.path = Path(path)
        self.every = float(every)
        self.progress = progress
        self._overwrite = overwrite
        self._comm = ranks_of(comm)
        self._exit_stack = ExitStack()
        self._pending: dict[str, tuple[CheckpointProblem, SolverState]] = {}
        self._pending_bytes = 0
        self._last_save_time = time.monotonic()
        self._first_network_key: str | None = None
        self._network_keys: set[str] = set()
        self._problem_keys: set[str] = set()
        if not overwrite:
            with self._comm.synchronize_errors():
                if self._comm.rank == 0 and _has_other_format(self.path):
                    raise InputError(f"{path} is not a checkpoint, and would be overwritten")

    def __enter__(self) -> Self:
        with self._comm.synchronize_errors():
            if self._comm.rank == 0:
                check_writable(self.path)
        self._exit_stack.enter_context(signals.stop_requests())
        return self

    def __exit__(self, exception_type: Any, *_: Any) -> None:
        with self._exit_stack:
            if exception_type is None:
                self.remove()

    def __call__(self, progress: Progress) -> None:
        if self.progress:
            self.progress(progress)

    def poll(self) -> None:
        """Save if a checkpoint is due. On a stop request, save and raise `Stopped`. Collective."""
        is_due = time.monotonic() - self._last_save_time >= self.every
        local_action = _SAVE if is_due or self._pending_bytes > _MAX_PENDING_BYTES else _CONTINUE
        action = self._comm.max(_STOP if signals.stop_requested.is_set() else local_action)
        if action == _STOP:
            try:
                self._save_pending()
            except InputError as error:
                self._log_warning(f"{error}; the work since the last checkpoint is not saved")
            raise Stopped("stopped on request; run it again to resume")
        if action == _SAVE and self._pending:
            try:
                self._save_pending()
            except InputError as error:  # Aborting the calculation would lose more work.
                self._log_warning(f"{error}; continuing without a new checkpoint")
                if self._comm.max(self._pending_bytes) > _MAX_PENDING_BYTES:
                    self._clear_pending()
            self._last_save_time = time.monotonic()

    def save_state(self, problem: CheckpointProblem, state: SolverState) -> None:
        """Queue `state` as the latest state of `problem`, without copying its vectors."""
        added_vector_count = len(state.vectors)
        if problem.key in self._pending:
            _, previous_state = self._pending[problem.key]
            added_vector_count -= len(previous_state.vectors)
        local_size = math.ceil(problem.layout.size / problem.layout.comm.size)
        self._pending_bytes += _VECTOR_DTYPE.itemsize * added_vector_count * local_size
        self._pending[problem.key] = problem, state

    def load_state(self, problem: CheckpointProblem) -> SolverState | None:
        """Return the saved state of `problem`, or None if there is no usable one. Collective."""
        comm = problem.layout.comm
        if comm.size != self._comm.size:
            raise InputError(
                f"give Checkpoints the same comm as the calculation: {comm.size} ranks, "
                f"not {self._comm.size}"
            )
        self._register_problem(problem)
        with open_checkpoint(self.path if comm.rank == 0 else None) as reader:
            local_metadata = reader.read(f"{problem.key}/{_METADATA_MEMBER}")
            metadata_json = comm.allgather_object(local_metadata)[0]
            if not metadata_json:
                return None
            metadata = json.loads(metadata_json)
            if metadata["ergonet"] != _get_version("ergonet"):
                return None
            vectors = []
            for index in range(metadata["vectors"]):
                data = reader.read(f"{problem.key}/{index}") or b""
                is_complete = len(data) == _VECTOR_DTYPE.itemsize * problem.layout.size
                if not comm.allgather_object(is_complete)[0]:
                    return None
                # The other ranks contribute zeros, so the reduction scatters rank 0's vector.
                if data:
                    global_vector = np.frombuffer(data, _VECTOR_DTYPE).astype(float)
                else:
                    global_vector = np.zeros(problem.layout.size)
                vectors.append(problem.layout.reduce_scatter(global_vector))
        return SolverState(metadata["numbers"], vectors)

    def remove(self) -> None:
        """Delete the states of the networks solved so far. Call it after storing their results.

        The file is deleted unless it holds other states. Does not communicate.
        """
        self._clear_pending()
        if self._comm.rank == 0:
            try:
                self._remove_registered_states()
            except (InputError, OSError) as error:
                self._log_warning(f"cannot remove {self.path}: {describe_error(error)}")

    def _remove_registered_states(self) -> None:
        metadata_by_key = {} if self._overwrite else _read_metadata(self.path)
        # Version 0.1.0 stored no network key.
        registered_keys = {
            key
            for key, metadata in metadata_by_key.items()
            if key in self._problem_keys or metadata.get("network") in self._network_keys
        }
        if registered_keys != metadata_by_key.keys():
            if registered_keys:
                _replace_members(self.path, registered_keys, ())
            self._log_warning(f"{self.path} is kept, because it holds the states of other solves")
        elif self._overwrite or not _has_other_format(self.path):
            self.path.resolve().unlink(missing_ok=True)

    def _register_problem(self, problem: CheckpointProblem) -> None:
        """Record the keys of `problem`, and check the file against the first one. Collective."""
        if self._first_network_key is None:
            with self._comm.synchronize_errors():
                if self._comm.rank == 0 and not self._overwrite:
                    self._check_network(problem.network_key)
            self._first_network_key = problem.network_key
        self._network_keys.add(problem.network_key)
        self._problem_keys.add(problem.key)

    def _check_network(self, network_key: str) -> None:
        """Require a rerun to start with the same network, or with one that has a saved state."""
        stored_keys = {
            metadata.get(name)
            for metadata in _read_metadata(self.path).values()
            for name in ("network", "first_network")
            if metadata["ergonet"] == _get_version("ergonet")
        }
        if stored_keys and network_key not in stored_keys:
            raise InputError(
                f"{self.path} is the checkpoint of another network; choose another path, or "
                "delete the file to discard that progress"
            )

    def _log_warning(self, message: str) -> None:
        if self._comm.rank == 0:
            logging.getLogger("ergonet").warning("ergonet: %s", message)

    def _clear_pending(self) -> None:
        self._pending = {}
        self._pending_bytes = 0

    def _save_pending(self) -> None:
        """Write the pending states, or raise `InputError` on all ranks. Collective."""
        if not self._pending:
            return
        members = self._gather_members()
        write_error = None
        if self._comm.rank == 0:
            try:
                _replace_members(self.path, set(self._pending), members)
            except InputError as error:
                write_error = error
        deque(members, maxlen=0)  # Every rank must join every gather, even after a write error.
        if root_error := self._comm.allgather_object(write_error)[0]:
            raise root_error
        self._clear_pending()

    def _gather_members(self) -> Iterator[tuple[str, bytes]]:
        """Yield the name and data of each member, gathering one vector at a time. Collective."""
        for key, (problem, state) in self._pending.items():
            metadata = {
                "ergonet": _get_version("ergonet"),
                "network": problem.network_key,
                "first_network": self._first_network_key,
                "vectors": len(state.vectors),
                "numbers": state.numbers,
            }
            yield f"{key}/{_METADATA_MEMBER}", json.dumps(metadata).encode()
            for index, vector in enumerate(state.vectors):
                global_vector = problem.layout.gather_to_host(vector)
                yield f"{key}/{index}", global_vector.astype(_VECTOR_DTYPE, copy=False).tobytes()


class ArchiveReader:
    """The members of a checkpoint. An unreadable file, or one of another version, has none."""

    def __init__(self, archive: zipfile.ZipFile | None) -> None:
        self._archive = archive
        self.names = archive.namelist() if archive else []

    def read(self, name: str) -> bytes | None:
        """Return the member `name`, or None if it is missing or corrupt."""
        with suppress(*_CORRUPTION_ERRORS):
            if self._archive and self._archive.getinfo(name).compress_type == zipfile.ZIP_STORED:
                return self._archive.read(name)
        return None


@contextmanager
def open_checkpoint(path: Path | None) -> Iterator[ArchiveReader]:
    """Yield a reader of the checkpoint at `path`, which may be None, missing or invalid."""
    with ExitStack() as stack:
        archive = None
        with suppress(*_CORRUPTION_ERRORS):
            if path is not None and path.is_file():
                stream = stack.enter_context(path.open("rb"))
                if stream.read(len(_HEADER)) == _HEADER:
                    archive = stack.enter_context(zipfile.ZipFile(stream))
        yield ArchiveReader(archive)


def _read_metadata(path: Path) -> dict[str, dict[str, Any]]:
    """Return the valid metadata of each solve in `path`, by problem key."""
    with open_checkpoint(path) as reader:
        names = [name for name in reader.names if name.endswith(f"/{_METADATA_MEMBER}")]
        contents = {name.partition("/")[0]: reader.read(name) for name in names}
    return {key: json.loads(data) for key, data in contents.items() if data}


def _has_other_format(path: Path) -> bool:
    """Return whether `path` exists and is not a checkpoint, not even a truncated one."""
    try:
        if not path.is_file():
            return path.exists()
        with path.open("rb") as stream:
            return not _SIGNATURE.startswith(stream.read(len(_SIGNATURE)))
    except OSError:
        return True


def _replace_members(
    path: Path, problem_keys: set[str], members: Iterable[tuple[str, bytes]]
) -> None:
    """Atomically replace the directories `problem_keys` by `members`, pairs of name and data.

    All other valid members are preserved.
    """
    # The old file is closed first, because Windows cannot replace an open file.
    with drafted(path) as stream, open_checkpoint(path) as reader:
        stream.write(_HEADER)
        with zipfile.ZipFile(stream, "w") as archive:
            for name in dict.fromkeys(reader.names):
                is_replaced = name.partition("/")[0] in problem_keys
                if not is_replaced and (data := reader.read(name)) is not None:
                    archive.writestr(name, data)
            for name, data in members:
                archive.writestr(name, data)
