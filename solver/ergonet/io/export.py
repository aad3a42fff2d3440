"""Export a truncation's matrix for other programs. docs/truncation.md describes the layouts."""

import os
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ..errors import TooLarge
from ..linalg.sparse_matrix import MAX_INDEX
from ..operators.truncated.operator import TruncatedMatrix, assemble_truncated_matrix
from ..operators.truncated.states import ENTRY_BYTES, RetainedStates
from ..runtime.communicator import Communicator, ranks_of
from ..runtime.memory import check_memory
from ..solvers.truncation.solve import Truncation
from .atomic import drafted
from .binary import PETSC_MAT_CLASS_ID

_PETSC_VEC_CLASS_ID = 1211214


def truncated_matrix(truncation: Truncation) -> Any:
    """Return the retained entries of the transition matrix P. Does not communicate.

    Parameters
    ----------
    truncation
        The result of `truncate`.

    Returns
    -------
    scipy.sparse.csr_array
        Row and column i belong to the state ``truncation.kept[i]``. A row holds the transition
        probabilities from its state.
    """
    return _assemble_locally(truncation).rows


def export_matrix(
    path: str | os.PathLike[str], truncation: Truncation, *, comm: Any = None
) -> None:
    """Write the truncated matrix, its states and each row's probability deficit, atomically.

    Collective; rank 0 writes.

    Parameters
    ----------
    path
        The suffix ``.npz`` selects SciPy's format, and any other PETSc's binary format.
    truncation
        The result of `truncate`.
    comm
        The MPI communicator; by default all ranks.
    """
    comm = ranks_of(comm)
    path = Path(path)
    write_matrix = _write_scipy if path.suffix.lower() == ".npz" else _write_petsc
    with comm.synchronize_errors():
        if comm.rank == 0:
            with drafted(path) as stream:
                write_matrix(stream, _assemble_locally(truncation))


def _assemble_locally(truncation: Truncation) -> TruncatedMatrix:
    nonzero_count = truncation.nonzeros
    hint = "truncate with less memory or a larger tol"
    if nonzero_count > MAX_INDEX:
        raise TooLarge(f"{nonzero_count} nonzeros exceed the range of 32-bit indices; {hint}")
    check_memory(Communicator(), ENTRY_BYTES * nonzero_count, "the matrix in one process", hint)
    return assemble_truncated_matrix(
        truncation.network, RetainedStates(truncation.kept, truncation.reach), Communicator()
    )


def _write_scipy(stream: BinaryIO, assembly: TruncatedMatrix) -> None:
    arrays = {name: getattr(assembly.rows, name) for name in ("data", "indices", "indptr", "shape")}
    states = assembly.retained.states
    np.savez(stream, format="csr", _is_array=True, states=states, lost=assembly.leakage, **arrays)


def _write_petsc(stream: Any, assembly: TruncatedMatrix) -> None:
    matrix = assembly.rows
    header = [PETSC_MAT_CLASS_ID, *matrix.shape, matrix.nnz]
    for integers in (header, np.diff(matrix.indptr), matrix.indices):
        stream.write(np.asarray(integers, ">i4"))
    stream.write(matrix.data.astype(">f8"))
    high_bits, low_bits = np.divmod(
        assembly.retained.states, 2**31
    )  # A double cannot hold 62 bits.
    for vector in (assembly.leakage, high_bits, low_bits):
        stream.write(np.array([_PETSC_VEC_CLASS_ID, vector.size], ">i4"))
        stream.write(vector.astype(">f8"))
