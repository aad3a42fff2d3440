"""A footer for results files that detects corruption and duplicates the provenance.

HDF5 has no checksum over attributes, and opening a file takes a millisecond. HDF5 ignores
trailing bytes, so a copy of the provenance is appended, then a footer of lengths and checksums.
"""

import json
import os
import struct
import zlib
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from ..errors import InputError
from .atomic import describe_error, drafted

if TYPE_CHECKING:
    from .results import Results

# The lengths of the data and the provenance, the CRC-32 of each, and the signature.
_FOOTER = struct.Struct("<QQII8s")
_SIGNATURE = b"ERGOSEAL"
_BLOCK_BYTES = 2**20


def save_sealed(
    path: str | os.PathLike[str],
    results: Results,
    *,
    ranks: int = 1,
    sync: bool = True,
    verify: bool = True,
) -> None:
    """Write a results file as `save` does, and append a checksum footer. Not collective.

    Parameters
    ----------
    path
        The file to create or replace.
    results
        As for `save`.
    ranks
        The number of ranks to record in the provenance.
    sync
        Whether to call ``fsync`` before renaming, as for `drafted`.
    verify
        Whether to load the data back before writing, as `save` does.
    """
    from .results import serialize_results

    data, provenance_json = serialize_results(results, ranks, verify=verify)
    provenance = provenance_json.encode()
    footer = _FOOTER.pack(
        len(data), len(provenance), zlib.crc32(data), zlib.crc32(provenance), _SIGNATURE
    )
    with drafted(path, sync=sync) as stream:
        stream.write(data)
        stream.write(provenance + footer)


def read_seal(path: str | os.PathLike[str], *, thorough: bool = True) -> dict[str, Any]:
    """Verify the checksum footer of a results file, and return its provenance without using HDF5.

    Parameters
    ----------
    path
        A file written by `save_sealed`.
    thorough
        If False, data of over 1 MiB are checked by their length alone.

    Raises
    ------
    InputError
        If the file is unreadable, has changed in any way, or has no footer.
    """
    try:
        with Path(path).open("rb") as stream:
            provenance = _read_verified_provenance(stream, verify_data=thorough)
    except OSError as error:
        raise InputError(f"cannot load {path}: {describe_error(error)}") from None
    if provenance is None:
        raise InputError(
            f"cannot load {path}: it is truncated or damaged, or has no checksum footer"
        )
    return json.loads(provenance)


def _read_verified_provenance(stream: BinaryIO, *, verify_data: bool) -> bytes | None:
    footer_offset = stream.seek(0, os.SEEK_END) - _FOOTER.size
    if footer_offset <= 0:
        return None
    stream.seek(footer_offset)
    footer = _FOOTER.unpack(stream.read(_FOOTER.size))
    data_length, provenance_length, data_crc, provenance_crc, signature = footer
    if signature != _SIGNATURE or data_length + provenance_length != footer_offset:
        return None
    needs_checksum = verify_data or data_length <= _BLOCK_BYTES
    if needs_checksum and _compute_crc(stream, data_length) != data_crc:
        return None
    stream.seek(data_length)
    provenance = stream.read(provenance_length)
    return provenance if zlib.crc32(provenance) == provenance_crc else None


def _compute_crc(stream: BinaryIO, length: int) -> int:
    stream.seek(0)
    crc = 0
    for offset in range(0, length, _BLOCK_BYTES):
        crc = zlib.crc32(stream.read(min(_BLOCK_BYTES, length - offset)), crc)
    return crc
