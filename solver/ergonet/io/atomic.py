"""Atomic file writes: write a temporary file, then rename it."""

import os
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ..errors import InputError
from ..runtime.signals import register_signal_cleanup


@contextmanager
def drafted(
    path: str | os.PathLike[str], *, keep: bool = True, sync: bool = True
) -> Iterator[BinaryIO]:
    """Yield a temporary binary file that replaces `path` if the block raises no exception.

    Parameters
    ----------
    path
        The file to create or replace. The temporary file is in the same directory.
    keep
        If False, the temporary file is always deleted and `path` is unchanged.
    sync
        Whether to call ``fsync`` before renaming. Without it a power failure may corrupt the file.

    Raises
    ------
    InputError
        If `path` is not a regular file, or on any `OSError`.
    """
    try:
        target = Path(path).resolve()
        with suppress(FileNotFoundError):  # Path.exists would hide an invalid name.
            if not stat.S_ISREG(target.stat().st_mode):
                raise InputError(f"cannot write {path}: it is not a regular file")
        temporary_path = target.with_name(f".ergonet-{uuid.uuid4().hex}.part")
        stream = None

        def remove_temporary_file() -> None:
            if stream is not None:
                stream.raw.close()  # Windows cannot delete an open file.
            temporary_path.unlink(missing_ok=True)

        with register_signal_cleanup(remove_temporary_file):
            try:
                with temporary_path.open("x+b") as stream:
                    yield stream
                    stream.flush()
                    if sync:
                        os.fsync(stream.fileno())
                if keep:
                    temporary_path.replace(target)
            finally:
                remove_temporary_file()
    except OSError as error:
        raise InputError(f"cannot write {path}: {describe_error(error)}") from None


def check_writable(path: str | os.PathLike[str]) -> None:
    """Raise `InputError` now if writing a file would fail after a long calculation.

    Parameters
    ----------
    path
        The file to be written later. It is neither created nor changed.
    """
    with drafted(path, keep=False):
        pass


def describe_error(error: Exception) -> str:
    """Return the message of `error` on one line, without an `OSError`'s number and path."""
    return getattr(error, "strerror", None) or " ".join(str(error).split())
