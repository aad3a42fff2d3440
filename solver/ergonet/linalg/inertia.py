"""Prove that a symmetric matrix is positive definite, from the signs of its Cholesky pivots."""

import math
from contextlib import ExitStack
from typing import Any

import numpy as np

from ..errors import TooLarge
from ..runtime.communicator import Communicator
from ..runtime.memory import check_memory
from .distributed_matrix import DistributedMatrix, ScaledMatrix
from .eigensolvers import get_solver_name
from .smallest_eigenpair import MAX_DENSE_SIZE

_ORDERING_FLOPS_PER_ROW = 20_000  # Factorisation flops that take as long as ordering a sparse row.
_BYTES_PER_FACTOR_ENTRY = 24
_SEARCH_LEVEL_COUNT = 12
_BANDWIDTH_MARGIN = 30


def is_factorization_feasible(matrix: DistributedMatrix, max_flops: float) -> bool:
    """Estimate whether a factorisation takes at most `max_flops` and fits in memory. Collective."""
    if matrix.size <= MAX_DENSE_SIZE:
        return True
    if matrix.is_sparse:
        flops, factor_entries = _estimate_envelope_cost(matrix, max_flops)
    elif matrix.is_low_rank or matrix.replicated is None:
        return False
    else:
        flops, factor_entries = matrix.size**3 / 3, matrix.size**2
    required_bytes = _BYTES_PER_FACTOR_ENTRY * factor_entries if flops <= max_flops else 0
    try:
        check_memory(matrix.comm, required_bytes, "the factorisation", "")
    except TooLarge:
        return False
    return flops <= max_flops


def has_eigenvalues_above(matrix: ScaledMatrix, threshold: float) -> bool:
    """Return whether all eigenvalues of `matrix` exceed `threshold`. Collective."""
    base, comm = matrix.base, matrix.comm
    if matrix.size <= MAX_DENSE_SIZE or not base.is_sparse:
        shifted = matrix.to_dense()
        shifted.flat[:: matrix.size + 1] -= threshold
        return all(comm.allgather_object(_is_definite_by_lapack(shifted)))
    from scipy import sparse

    first_row = base.local_range.start
    scale = np.broadcast_to(matrix.scale, matrix.size)
    rows = base.local_rows * scale * (matrix.sign * comm.get_local_rows(scale))[:, None]
    shifts = np.broadcast_to(matrix.local_diagonal - threshold, len(base.local_range))
    rows = (rows + sparse.diags_array(shifts, offsets=first_row, shape=rows.shape)).tocsr()
    if comm.max_entry(-rows.diagonal(first_row)) >= 0:
        return False
    if get_solver_name(comm) == "slepc" and _has_mumps():
        return _is_definite_by_mumps(rows, comm)
    # SuperLU is serial. `is_factorization_feasible` has checked that one rank can hold the factor.
    blocks = comm.allgather_large(rows)
    is_definite = None
    if comm.rank == 0:
        assembled = rows if comm.size == 1 else sparse.vstack(blocks, format="csr")
        is_definite = _is_definite_by_superlu(assembled)
    return comm.allgather_object(is_definite)[0]


def _estimate_envelope_cost(matrix: DistributedMatrix, max_flops: float) -> tuple[float, float]:
    """Return the flops and entries of an envelope factor. A fill-reducing ordering needs fewer."""
    ordering_flops = _ORDERING_FLOPS_PER_ROW * (matrix.size + matrix.entry_count / 10)
    if ordering_flops > max_flops:
        return math.inf, math.inf
    rows = matrix.local_rows
    replicated: Any = matrix.replicated
    widths = _compute_row_bandwidths(rows.indptr, rows.indices, matrix.layout.create_indices())
    flops, entry_count = matrix.comm.sum(np.array([widths @ widths, widths.sum()]))
    may_reorder = ordering_flops + flops > max_flops and replicated is not None
    max_bandwidth = (_BANDWIDTH_MARGIN * max_flops) ** (1 / 3)
    if may_reorder and not _has_wide_levels(replicated, max_bandwidth):
        from scipy.sparse.csgraph import reverse_cuthill_mckee

        positions = np.argsort(reverse_cuthill_mckee(replicated, symmetric_mode=True))
        widths = _compute_row_bandwidths(
            replicated.indptr, positions[replicated.indices], positions
        )
        flops, entry_count = widths @ widths, widths.sum()
    return float(ordering_flops + flops), float(entry_count + matrix.size)


def _has_wide_levels(matrix: Any, width: float) -> bool:
    """Return whether two consecutive early levels of a breadth-first search exceed `width`.

    The band would be as wide, and reordering the rows to find that out costs thirty products.
    """
    is_visited = np.zeros(matrix.shape[0], dtype=bool)
    level = np.diff(matrix.indptr).argmax(keepdims=True)
    for _ in range(_SEARCH_LEVEL_COUNT):
        is_visited[level] = True
        is_reached = np.zeros_like(is_visited)
        is_reached[matrix[level].indices] = True
        next_level = np.flatnonzero(is_reached & ~is_visited)
        if min(level.size, next_level.size) > width:
            return True
        level = next_level
    return False


def _compute_row_bandwidths(indptr: Any, columns: Any, row_indices: Any) -> Any:
    """Return the lower bandwidth of each nonempty row."""
    is_nonempty = np.diff(indptr) > 0
    first_columns = np.minimum.reduceat(columns, indptr[:-1][is_nonempty])
    return np.maximum(row_indices[is_nonempty] - first_columns, 0).astype(float)


def _is_definite_by_lapack(matrix: Any) -> bool:
    try:
        np.linalg.cholesky(matrix)
    except np.linalg.LinAlgError:
        return False
    return True


def _is_definite_by_superlu(matrix: Any) -> bool:
    """If every pivot is on the diagonal, L U is L D Lᵀ."""
    from scipy.sparse.linalg import splu

    try:
        factor = splu(matrix.T, "MMD_AT_PLUS_A", 0.0, options={"SymmetricMode": True})
    except RuntimeError:  # A pivot is exactly zero.
        return False
    return np.array_equal(factor.perm_r, factor.perm_c) and bool(factor.U.diagonal().min() > 0)


def _has_mumps() -> bool:
    from .slepc import PETSc

    return PETSc.Sys.hasExternalPackage("mumps")


def _is_definite_by_mumps(local_rows: Any, comm: Communicator) -> bool:
    from .slepc import MPI, PETSc

    mpi_comm: Any = comm.comm or MPI.COMM_SELF
    local_rows.sort_indices()
    csr = local_rows.indptr.astype(np.int32), local_rows.indices.astype(np.int32), local_rows.data
    with ExitStack() as cleanup:
        matrix: Any = PETSc.Mat().createAIJ((local_rows.shape,) * 2, csr=csr, comm=mpi_comm)
        solver = PETSc.PC().create(mpi_comm)
        for petsc_object in (matrix, solver):
            cleanup.callback(petsc_object.destroy)
        matrix.setOption(PETSc.Mat.Option.SYMMETRIC, True)
        solver.setOperators(matrix)
        solver.setType("cholesky")
        solver.setFactorSolverType("mumps")
        solver.setFactorSetUpSolverType()
        factor = solver.getFactorMatrix()
        cleanup.callback(factor.destroy)
        factor.setMumpsIcntl(13, 1)  # Disable ScaLAPACK, which omits its pivots from the inertia.
        factor.setMumpsIcntl(24, 1)  # Count null pivots.
        factor.setMumpsCntl(1, 0.0)  # A definite matrix needs no pivoting, nor workspace for it.
        solver.setUp()
        return not solver.getFailedReason() and factor.getInertia() == (0, 0, local_rows.shape[1])
