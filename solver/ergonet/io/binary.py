"""Matrices in binary formats: NumPy, MATLAB, HDF5 and PETSc.

Sizes are validated from the headers before allocating, and nothing is unpickled. From HDF5 and
PETSc files, each rank reads only its local rows.
"""

import math
import zipfile
from itertools import pairwise
from pathlib import Path
from typing import IO, Any

import numpy as np

from ..arrays import Integers
from ..errors import InputError
from ..model.weights import Weights
from ..runtime.communicator import Communicator
from ..runtime.memory import check_memory
from .input_files import (
    Shape,
    check_declared_size,
    convert_library_errors,
    is_square_shape,
    select_variable,
)

PETSC_MAT_CLASS_ID = 1211216  # the first integer of the file
_PETSC_CLASS_IDS = range(1211211, 1211311)
_PETSC_DENSE_MARKER = -1  # replaces the number of nonzeros
_DOUBLE_BYTES = 8
_PEAK_BYTES_PER_ENTRY = 24
_BLOCK_ENTRIES = 2**22  # of a CSC matrix, read at once
_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_MATLAB_NUMERIC_CLASSES = ("double", "single", "logical", "sparse", "int", "uint")
_SCIPY_SPARSE_DATASETS = ("indptr", "indices", "data")
_MATLAB_SPARSE_DATASETS = ("jc", "ir", "data")
_SPARSE_FORMAT_ATTRIBUTES = ("format", "encoding-type", "h5sparse_format")


def read_npy(path: Path) -> np.ndarray:
    """Return the real array in the .npy file `path`."""
    with convert_library_errors(".npy"), path.open("rb") as stream:
        return _read_npy_array(stream, path.stat().st_size)


def read_array_if_npy(path: Path, description: str) -> np.ndarray | None:
    """Return the array of a .npy file, or None if `path` may be a table.

    Other binary formats raise an error that names the contents by `description`, a plural noun.
    """
    suffix = path.suffix.lower()
    if suffix in (".npz", ".mat", ".h5", ".hdf5"):
        raise InputError(
            f"{description} are read from .npy files, text or .xlsx, not from {path.suffix}"
        )
    if suffix != ".npy":
        return None
    array = read_npy(path)
    if not array.size:
        raise InputError("the array is empty")
    return array


def read_npz(path: Path, variable: str | None) -> Any:
    """Return the array `variable`, or else the ``save_npz`` matrix or the only square array."""
    with (
        convert_library_errors(".npz"),
        path.open("rb") as stream,
        zipfile.ZipFile(stream) as archive,
    ):
        members = {
            member.filename.removesuffix(".npy"): member
            for member in archive.infolist()
            if member.filename.endswith(".npy")
        }
        headers = {name: _read_npy_header(archive.open(member)) for name, member in members.items()}

        def read_member(name: str) -> np.ndarray:
            return _read_npy_array(archive.open(members[name]), members[name].file_size)

        if variable is None and {"format", "shape", "data"} <= members.keys():
            from scipy import sparse

            for shape, dtype in headers.values():
                check_declared_size(math.prod(shape) * math.ceil(dtype.itemsize / _DOUBLE_BYTES))
            check_declared_size(unit_count=int(read_member("shape").max()))
            stream.seek(0)
            return _validate_sparse(sparse.load_npz(stream))
        shapes = {name: shape for name, (shape, dtype) in headers.items() if dtype.kind in "biufc"}
        return read_member(select_variable(shapes, variable))


def _read_npy_header(stream: IO[bytes]) -> tuple[Shape, np.dtype]:
    if np.lib.format.read_magic(stream) == (1, 0):
        shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
    else:
        shape, _, dtype = np.lib.format.read_array_header_2_0(stream)
    return shape, dtype


def _read_npy_array(stream: IO[bytes], byte_count: int) -> np.ndarray:
    shape, dtype = _read_npy_header(stream)
    _check_real_dtype(dtype)
    check_declared_size(math.prod(shape))
    if math.prod(shape) * dtype.itemsize > byte_count - stream.tell():
        raise InputError(
            f"it is truncated: {byte_count} bytes cannot hold an array of shape {shape}"
        )
    stream.seek(0)
    return np.lib.format.read_array(stream, allow_pickle=False)


def read_mat(path: Path, variable: str | None) -> Any:
    """Return `variable`, or the only square matrix, from a MATLAB file up to version 7."""
    from scipy import io

    with convert_library_errors("MATLAB"), path.open("rb") as stream:
        entries = [
            item for item in io.whosmat(stream) if item[2].startswith(_MATLAB_NUMERIC_CLASSES)
        ]
        name = select_variable({name: shape for name, shape, _ in entries}, variable)
        _, shape, matlab_class = next(item for item in entries if item[0] == name)
        # whosmat reports the class "logical" whether the matrix is sparse or not.
        may_be_sparse = matlab_class in ("sparse", "logical")
        check_declared_size(0 if may_be_sparse else math.prod(shape), max(shape))
        matrix = io.loadmat(stream, variable_names=[name], spmatrix=False)[name]
        return _validate_sparse(matrix)


def is_hdf5(head: bytes) -> bool:
    """Return whether `head` starts an HDF5 file. MATLAB 7.3 puts a 512-byte header first."""
    return head.startswith(_HDF5_SIGNATURE) or head.startswith(_HDF5_SIGNATURE, 512)


def read_hdf5(path: Path, variable: str | None, comm: Communicator, is_matlab: bool) -> Weights:
    """Return the local rows of the dataset or sparse group `variable`, or of the only square one.

    If `is_matlab`, dense matrices are column-major, and so appear transposed in HDF5.
    """
    import h5py

    with path.open("rb") as stream, h5py.File(stream, "r") as file:
        shapes = _find_hdf5_arrays(file, is_matlab)
        if variable:
            variable = variable.strip("/") or "/"
        name = select_variable(shapes, variable)
        item = file[name]
        rows = _get_local_rows(shapes[name], comm)
        size = shapes[name][0]
        if isinstance(item, h5py.Group):
            return _build_local_weights(_read_hdf5_sparse(item, size, rows, comm), rows, comm)
        _check_allocation(len(rows) * size)
        _check_dataset(item)
        if is_matlab or "MATLAB_class" in item.attrs:
            matrix = item[:, rows.start : rows.stop].T
        else:
            matrix = item[rows.start : rows.stop]
        return _build_local_weights(matrix, rows, comm)


def check_internal_storage(dataset: Any) -> None:
    """Raise `InputError` if the HDF5 `dataset` refers to other files."""
    if dataset.external or dataset.is_virtual:
        raise InputError(f"the data of {dataset.name} are in other files, which are not opened")


def _check_dataset(dataset: Any) -> None:
    check_internal_storage(dataset)
    _check_real_dtype(dataset.dtype)


def _find_hdf5_arrays(file: Any, is_matlab: bool) -> dict[str, Shape]:
    """Return the shape of each numeric dataset and sparse group, by its path."""
    shapes: dict[str, Shape] = {}

    def add_item(name: str, item: Any) -> None:
        is_in_sparse_group = any(name.startswith(f"{path}/") or path == "/" for path in shapes)
        if is_in_sparse_group or (is_matlab and "/" in name):
            return
        if shape := _get_hdf5_shape(item):
            is_transposed = is_matlab and hasattr(item, "dtype")
            shapes[name] = shape[::-1] if is_transposed else shape

    add_item("/", file["/"])
    file.visititems(add_item)
    return shapes


def _get_hdf5_shape(item: Any) -> Shape | None:
    """Return the shape of a numeric dataset or a sparse group, and None for any other item."""
    if hasattr(item, "dtype"):
        matlab_class = _get_string_attribute(item, "MATLAB_class", "double")
        if not matlab_class.startswith(_MATLAB_NUMERIC_CLASSES):
            return None
        return (0, 0) if "MATLAB_empty" in item.attrs else item.shape
    if "MATLAB_sparse" in item.attrs:
        return int(np.ravel(item.attrs["MATLAB_sparse"])[0]), item["jc"].size - 1
    if not hasattr(item, "keys") or not set(_SCIPY_SPARSE_DATASETS) <= item.keys():
        return None
    for mapping, key in ((item.attrs, "shape"), (item.attrs, "h5sparse_shape"), (item, "shape")):
        if key in mapping:
            return tuple(map(int, mapping[key][:3]))
    size = item["indptr"].size - 1
    return size, size


def _get_string_attribute(item: Any, name: str, default: str) -> str:
    return str(np.asarray(item.attrs.get(name, default), dtype=str).item())


def _get_sparse_dataset(group: Any, name: str) -> Any:
    if name not in group:  # MATLAB's zero matrix has neither data nor ir.
        return np.zeros(0, dtype=int)
    _check_dataset(group[name])
    return group[name]


def _read_hdf5_sparse(group: Any, size: int, rows: range, comm: Communicator) -> Any:
    from scipy import sparse

    is_matlab = "MATLAB_sparse" in group.attrs
    names = _MATLAB_SPARSE_DATASETS if is_matlab else _SCIPY_SPARSE_DATASETS
    stored_indptr, indices, values = (_get_sparse_dataset(group, name) for name in names)
    if stored_indptr.shape != (size + 1,) or indices.shape != values.shape or indices.ndim != 1:
        raise InputError(f"the datasets of {group.name} do not fit a matrix of {size} rows")
    check_declared_size(indices.size // comm.size)
    indptr = stored_indptr[()].astype(np.int64)
    _check_indptr(indptr, min(indices.size, int(stored_indptr[-1])))

    def read_block(block: range) -> Any:
        entries = slice(indptr[block.start], indptr[block.stop])
        return _build_csr(values[entries], indices[entries], indptr, block, size)

    formats = (_get_string_attribute(group, name, "") for name in _SPARSE_FORMAT_ATTRIBUTES)
    is_csc = is_matlab or any(name.startswith("csc") for name in formats)
    if not is_csc:
        _check_allocation(indptr[rows.stop] - indptr[rows.start])
        return read_block(rows)
    # The local rows occur in every column, so each rank scans all columns, a block at a time.
    _check_allocation(indices.size // comm.size)
    inner_bounds = np.searchsorted(indptr, np.arange(_BLOCK_ENTRIES, indptr[-1], _BLOCK_ENTRIES))
    bounds = np.unique([0, *inner_bounds, size]).tolist()
    blocks = [read_block(range(*pair))[:, rows.start : rows.stop] for pair in pairwise(bounds)]
    return sparse.vstack(blocks, format="csr").T.tocsr()


def detect_petsc_index_dtype(head: bytes) -> np.dtype | None:
    """Return the dtype of the indices if `head` starts a PETSc matrix, and otherwise None."""
    for index_bytes in (4, 8):  # PETSc can be built with 64-bit indices.
        if int.from_bytes(head[:index_bytes], "big") == PETSC_MAT_CLASS_ID:
            return np.dtype(f">i{index_bytes}")
    return None


def read_petsc(path: Path, index_dtype: np.dtype, comm: Communicator) -> Weights:
    """Return the local rows of a PETSc binary matrix whose integers have `index_dtype`.

    A header of four integers precedes either the dense values, or the row lengths, the column
    indices and the values.
    """

    def read_indices(offset: int, index_count: int) -> Any:
        return np.fromfile(path, index_dtype, index_count, offset=offset)

    def read_doubles(first_entry: int, value_count: int) -> Any:
        offset = values_offset + _DOUBLE_BYTES * first_entry
        return np.fromfile(path, ">f8", value_count, offset=offset).astype(float)

    _, size, column_count, entry_count = read_indices(0, 4).tolist()
    rows = _get_local_rows((size, column_count), comm)
    index_bytes = index_dtype.itemsize
    header_bytes = 4 * index_bytes
    indices_offset = header_bytes + size * index_bytes
    is_dense = entry_count == _PETSC_DENSE_MARKER
    if is_dense:
        entry_count = size * size
        values_offset = header_bytes
    else:
        values_offset = indices_offset + entry_count * index_bytes
    matrix_bytes = values_offset + _DOUBLE_BYTES * entry_count
    file_bytes = path.stat().st_size
    if entry_count < 0 or file_bytes < matrix_bytes:
        raise InputError(
            f"it is truncated, or not of doubles: expected {matrix_bytes} bytes, not {file_bytes}"
        )
    # Vectors may follow the matrix, each starting with its class ID.
    if file_bytes > matrix_bytes and int(read_indices(matrix_bytes, 1)[0]) not in _PETSC_CLASS_IDS:
        raise InputError("it has more bytes than a matrix of doubles; complex ones are not read")
    if is_dense:
        _check_allocation(len(rows) * size)
        matrix = read_doubles(size * rows.start, len(rows) * size).reshape(-1, size)
        return _build_local_weights(matrix, rows, comm)
    indptr = np.append(0, np.cumsum(read_indices(header_bytes, size), dtype=np.int64))
    _check_indptr(indptr, entry_count)
    first_entry = int(indptr[rows.start])
    local_count = int(indptr[rows.stop]) - first_entry
    _check_allocation(local_count)
    indices = read_indices(indices_offset + first_entry * index_bytes, local_count)
    matrix = _build_csr(read_doubles(first_entry, local_count), indices, indptr, rows, size)
    return _build_local_weights(matrix, rows, comm)


def _get_local_rows(shape: Shape, comm: Communicator) -> range:
    if not is_square_shape(shape) or shape[0] < 0:
        raise InputError(f"weights must be a square matrix, but have shape {shape}")
    if not shape[0]:
        raise InputError("weights are empty; a network needs at least one unit")
    check_declared_size(unit_count=shape[0])
    return comm.get_ownership_range(shape[0])


def _check_allocation(entry_count: int) -> None:
    check_declared_size(entry_count)
    required_bytes = _PEAK_BYTES_PER_ENTRY * entry_count
    check_memory(Communicator(), required_bytes, "reading it", "use more machines")


def _check_real_dtype(dtype: np.dtype) -> None:
    if dtype.base.hasobject:
        raise InputError("it holds pickled objects, which are never loaded; save plain numbers")
    if dtype.base.kind not in "biuf":
        raise InputError(f"it holds {dtype.base!s:.60}, not real numbers")


def _check_indptr(indptr: Integers, entry_count: int) -> None:
    if indptr[0] != 0 or indptr[-1] != entry_count or (np.diff(indptr) < 0).any():
        raise InputError(f"it is damaged: the lengths of its rows do not add up to {entry_count}")


def _validate_sparse(matrix: Any) -> Any:
    # SciPy's compiled loops do not check indices, so a corrupt one would crash the process.
    if hasattr(matrix, "check_format"):
        matrix.check_format(full_check=True)
    return matrix


def _build_csr(values: Any, indices: Any, indptr: Integers, rows: range, size: int) -> Any:
    """Return `rows` as a CSR array, from their `values` and `indices` and the global `indptr`."""
    from scipy import sparse

    is_integer = indices.dtype.kind in "iu"
    if not is_integer or indices.min(initial=0) < 0 or indices.max(initial=0) >= size:
        raise InputError(f"it is damaged: an index is not an integer from 0 to {size - 1}")
    local_indptr = (indptr[rows.start : rows.stop + 1] - indptr[rows.start]).astype(np.int32)
    arrays = values.astype(float, copy=False), indices.astype(np.int32, copy=False), local_indptr
    return _validate_sparse(sparse.csr_array(arrays, shape=(len(rows), size)))


def _build_local_weights(matrix: Any, rows: range, comm: Communicator) -> Weights:
    return Weights(matrix, rows=rows if comm.size > 1 else None)
