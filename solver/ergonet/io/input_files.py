"""Utilities for all readers: size limits, text decoding, and errors that name the file."""

import gzip
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..errors import Error, InputError, TooLarge
from ..model.weights import MAX_SPARSE_UNITS

FilePath = str | os.PathLike[str]
Shape = tuple[int, ...]

MAX_ENTRIES = 2**28
MAX_TEXT_BYTES = 5 * 10**8
NOT_TEXT_MESSAGE = (
    "this is not UTF-8 text; save it as CSV in UTF-8 or as .xlsx, or if it is a NumPy or MATLAB "
    "file, end its name in .npy, .npz or .mat"
)
_HEAD_BYTES = 1024
_BLOCK_CHARACTERS = 2**22


@contextmanager
def access_input_file(path: FilePath) -> Iterator[Path]:
    """Validate and yield `path`. Errors in the block become one line that starts with `path`."""
    if not isinstance(path, str | os.PathLike) or "\0" in str(path) or not str(path):
        raise InputError(f"expected the path of a file, not {path!r:.60}")
    try:
        file = Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises on "~name")
        if file.is_dir():
            raise InputError("this is a directory, not a file")
        if file.stat().st_size == 0 and file.is_file():
            raise InputError("the file is empty")
        yield file
    except Error as error:
        raise type(error)(_format_error(path, error)) from None
    except MemoryError:
        raise TooLarge(_format_error(path, "there is not enough memory to read it")) from None
    except OSError as error:
        raise InputError(_format_error(path, error.strerror or error)) from None


def _format_error(path: FilePath, cause: object) -> str:
    return " ".join(f"{os.fspath(path)}: {cause}".splitlines())


@contextmanager
def convert_library_errors(format_name: str) -> Iterator[None]:
    """Turn the exceptions of the library that parses the format `format_name` into `InputError`."""
    try:
        yield
    except Error, MemoryError, PermissionError:
        raise
    except Exception as error:  # On a corrupt file these libraries raise almost any type.
        raise InputError(
            f"it is truncated, damaged or not a {format_name} file ({error!s:.100})"
        ) from None


def check_declared_size(entry_count: int = 0, unit_count: int = 0) -> None:
    """Raise `TooLarge` if a size from a file's header exceeds its limit. Call before allocating."""
    if entry_count > MAX_ENTRIES:
        raise TooLarge(f"it declares {entry_count} entries; the limit is {MAX_ENTRIES}")
    if unit_count > MAX_SPARSE_UNITS:
        raise TooLarge(f"it declares {unit_count} units; the limit is {MAX_SPARSE_UNITS}")


def check_text_size(byte_count: int) -> None:
    """Raise `TooLarge` if `byte_count` exceeds `MAX_TEXT_BYTES`."""
    if byte_count > MAX_TEXT_BYTES:
        raise TooLarge(f"text is limited to {MAX_TEXT_BYTES // 10**6} MB; save it as .npy or .npz")


def read_head(path: Path) -> bytes:
    """Return the first bytes of a regular file, and none of a pipe, which can be read only once."""
    if not path.is_file():
        return b""
    with path.open("rb") as stream:
        return stream.read(_HEAD_BYTES)


def read_text(path: Path) -> str:
    """Return the text of a UTF-8 file with normalised line ends. A .gz file is decompressed."""
    check_text_size(path.stat().st_size)
    open_file: Any = gzip.open if path.suffix.lower() == ".gz" else open
    blocks: list[str] = []
    try:
        with open_file(path, "rt", encoding="utf-8-sig") as stream:
            while block := stream.read(_BLOCK_CHARACTERS):
                blocks.append(block)
                check_text_size(sum(map(len, blocks)))
    except (EOFError, zlib.error) as error:
        raise InputError(f"the file is truncated or damaged: {error}") from None
    except UnicodeDecodeError:
        raise InputError(NOT_TEXT_MESSAGE) from None
    return "".join(blocks)


def select_variable(shapes: dict[str, Shape], variable: str | None) -> str:
    """Return `variable` if it is a key of `shapes`, or if None the key of the only square shape."""
    if variable is not None and variable in shapes:
        return variable
    if variable is None:
        square = [name for name, shape in shapes.items() if is_square_shape(shape)]
        # In MATLAB every scalar is a square matrix, so larger ones take precedence.
        candidates = [name for name in square if shapes[name][0] > 1] or square
        if len(candidates) == 1:
            return candidates[0]
        if candidates:
            raise InputError(
                f"it holds several square matrices ({', '.join(candidates)}); "
                "choose one with variable"
            )
    expected = "square matrix" if variable is None else f"numeric variable {variable!r}"
    available = ", ".join(f"{name} {shape}" for name, shape in shapes.items()) or "none"
    raise InputError(f"it holds no {expected}; its numeric arrays are: {available}")


def is_square_shape(shape: Shape) -> bool:
    return len(shape) == 2 and shape[0] == shape[1]
