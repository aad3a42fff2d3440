"""Coordination of the ranks of a run: calls on rank 0, and a queue on the file system."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .schema import convert_os_errors

_CLOSED_FILE = "closed"


def run_on_root[T](comm: Any, function: Callable[[], T]) -> T:
    """Call `function` on rank 0 of `comm`, and return or raise its outcome on all. Collective."""
    with comm.synchronize_errors():
        result = function() if comm.rank == 0 else None
    return comm.allgather_object(result)[0]


class WorkQueue:
    """An atomic counter in the directory `path`, which distributes indices to the rank groups.

    A process claims an index by creating the empty file of that name, which succeeds only once.
    Unlike a reply to a message, this never waits for a rank that is computing. The directory is
    private to the run, so the files are not locks, and those of a killed run block nothing.
    With a single group, `path` is None.
    """

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._index = -1

    def claim_next_index(self) -> int | None:
        """Return the lowest unclaimed index, or None after `close`."""
        self._index += 1
        if self._path is None:
            return self._index
        with convert_os_errors("write", self._path):
            while not self._has_file(_CLOSED_FILE):
                self._skip_claimed_indices()
                try:
                    os.close(os.open(f"{self._path}/{self._index}", os.O_CREAT | os.O_EXCL, 0o644))
                    return self._index
                except FileExistsError:
                    self._index += 1
        return None

    def close(self) -> None:
        """Prevent further claims by all groups."""
        if self._path is not None:
            with convert_os_errors("write", self._path):
                (self._path / _CLOSED_FILE).touch()

    def _skip_claimed_indices(self) -> None:
        """The claimed indices are contiguous, so an exponential search finds their end."""
        step = 1
        while step:
            if self._has_file(self._index + step - 1):
                self._index += step
                step *= 2
            else:
                step //= 2

    def _has_file(self, name: int | str) -> bool:
        return os.access(f"{self._path}/{name}", os.F_OK)
