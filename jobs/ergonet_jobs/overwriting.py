"""Recognise Ergonet's own output files by their contents, so that no other file is replaced."""

import os
import re
import struct
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import ergonet as en

_HEAD_BYTES = 2**16
_TABLE_COLUMNS = {"status", "reason", "point"}
_NPZ_MEMBERS = {"data.npy", "indices.npy", "indptr.npy", "states.npy", "lost.npy"}
_PETSC_MATRIX_CLASS_ID = 1211216


def check_overwrite(path: Path, kind: str) -> None:
    """Raise `InputError` if `path` holds data and is not an Ergonet output of this `kind`."""
    if path.is_file() and path.stat().st_size and not is_output_file(path, kind):
        raise en.InputError(
            f"{path} is not an Ergonet {kind}, and would be overwritten; delete it or choose "
            "another path"
        )


def is_output_file(path: Path, kind: str) -> bool:
    """Return whether `path` is a readable Ergonet output of `kind`, a key of `_RECOGNIZERS`."""
    try:
        with path.open("rb") as stream:
            return _RECOGNIZERS[kind](stream)
    except OSError, ValueError, struct.error, zipfile.BadZipFile:
        return False


def _is_results_file(stream: BinaryIO) -> bool:
    import h5py

    with h5py.File(stream, "r") as file:
        return str(file.attrs.get("format")) == "ergonet-results"


def _is_plot(stream: BinaryIO) -> bool:
    head = stream.read(_HEAD_BYTES)
    creator = en.plots.CREATOR.encode()
    # matplotlib writes a PDF's metadata last. A document that embeds the plot has another header.
    if head.startswith(b"%PDF-1.4\n%\xac\xdc \xab\xba\n"):
        return creator in head + stream.read()
    return head.startswith((b"\x89PNG", b"<?xml")) and creator in head


def _is_matrix_file(stream: BinaryIO) -> bool:
    class_id, row_count, _, nonzero_count = struct.unpack(">4i", stream.read(16))
    if class_id == _PETSC_MATRIX_CLASS_ID:  # an export has three vectors after the matrix
        matrix_bytes = 16 + 4 * row_count + 12 * nonzero_count
        return stream.seek(0, os.SEEK_END) == matrix_bytes + 3 * (8 + 8 * row_count)
    with zipfile.ZipFile(stream) as archive:
        return _NPZ_MEMBERS.issubset(archive.namelist())


def _is_csv_table(stream: BinaryIO) -> bool:
    """Any delimiter is accepted, since a spreadsheet may have saved the table again."""
    header = stream.readline(_HEAD_BYTES).decode("latin-1")
    return _TABLE_COLUMNS.issubset(re.findall(r"\w+", header))


def _is_parquet_table(stream: BinaryIO) -> bool:
    """Search the metadata in the footer, so that pyarrow is not required."""
    stream.seek(-8, os.SEEK_END)
    metadata_bytes, magic = struct.unpack("<I4s", stream.read(8))
    if magic != b"PAR1":
        return False
    stream.seek(-8 - metadata_bytes, os.SEEK_END)
    metadata = stream.read(metadata_bytes)
    return all(f'"name": "{column}"'.encode() in metadata for column in _TABLE_COLUMNS)


def _is_report(stream: BinaryIO) -> bool:
    return b" Ergonet report</title>" in stream.read(_HEAD_BYTES)


_RECOGNIZERS: dict[str, Callable[[BinaryIO], bool]] = {
    "results file": _is_results_file,
    "plot": _is_plot,
    "matrix file": _is_matrix_file,
    "CSV table": _is_csv_table,
    "Parquet table": _is_parquet_table,
    "report": _is_report,
}
