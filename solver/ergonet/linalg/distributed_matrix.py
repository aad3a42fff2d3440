"""A square matrix W (dense, sparse or low-rank) whose rows are distributed over the ranks."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise
from typing import Any, Self

import numpy as np

from ..arrays import EPSILON, Floats
from ..errors import LaunchError, TooLarge
from ..model.weights import LowRank, Weights, parse_weights
from ..runtime.communicator import Communicator
from ..runtime.threads import ThreadPool, get_threads_per_rank, limit_blas_to_one_thread
from .sparse_matrix import MAX_INDEX, assemble_sparse_matrix
from .vector import VectorLayout

_MIN_COMPILED_ENTRIES = 100_000  # Below this, SciPy finishes before numba has been imported.
_MIN_THREADED_ENTRIES = 400_000
_MIN_BLAS_LIMITED_SIZE = 33  # Below this, setting the thread limit costs more than it saves.
_ROW_OVERHEAD_ENTRIES = 3
_DENSE_BLOCK_ENTRIES = 2**18
_SYMMETRY_RTOL = 8 * EPSILON  # Relative to a row's 1-norm: the rounding error of a product.


@dataclass(frozen=True, eq=False)
class RowStatistics:
    """The diagonal entries of the local rows, and upper bounds on their 1-norms.

    For diagonal S and D, the eigenvalues of S W S + D lie between min(S² `lower_bounds` + D) and
    max(S² `upper_bounds` + D). `is_symmetric` is true if W is known to equal its transpose.
    """

    diagonal: Floats
    row_norms: Floats
    lower_bounds: Floats
    upper_bounds: Floats
    is_symmetric: bool


class DistributedMatrix:
    """Validated weights on a communicator. Collective; as a context manager, frees PETSc objects.

    Attributes
    ----------
    replicated
        The entire matrix, or None if each rank stores only its rows.
    local_rows
        The rows in `local_range`; for a low-rank matrix, its entire `LowRank` form.
    entry_count
        The global number of multiplications in a matrix-vector product.
    """

    def __init__(self, weights: Weights, comm: Communicator, thread_count: int | None = None):
        self.comm = comm
        self.size, self.names = weights.size, weights.names
        self.layout = VectorLayout(comm, self.size)
        self.local_range = self.layout.local_range
        if any(comm.allgather_object(weights.rows not in (None, self.local_range))):
            raise LaunchError("the weights were read for other ranks; pass the same comm to both")
        self.replicated = weights.matrix if weights.rows is None or comm.size == 1 else None
        self.is_sparse = hasattr(weights.matrix, "tocsr")
        self.is_low_rank = isinstance(weights.matrix, LowRank)
        self.local_rows = weights.matrix
        if self.is_low_rank:
            self.entry_count = 2 * self.local_rows.patterns.size
        else:
            if self.replicated is not None and comm.size > 1:
                self.local_rows = comm.get_local_rows(self.replicated)
            self.entry_count = int(comm.sum(self.local_rows.size))
        self.is_compiled = self.is_sparse and self.entry_count > _MIN_COMPILED_ENTRIES
        self.thread_count = thread_count or get_threads_per_rank(comm)
        is_inline = self.thread_count == 1 or self.entry_count < _MIN_THREADED_ENTRIES * comm.size
        self.thread_pool = ThreadPool(1 if is_inline else self.thread_count, is_inline)
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: Any) -> None:
        vars(self).pop("_sparse_matvec", None)
        self._cleanup.close()

    def limit_blas_threads(self) -> AbstractContextManager[None]:
        """Limit BLAS to one thread, unless it computes large products or the matrix is tiny."""
        is_small = self.size >= _MIN_BLAS_LIMITED_SIZE and self.entry_count < _MIN_THREADED_ENTRIES
        return limit_blas_to_one_thread() if self.is_compiled or is_small else nullcontext()

    def to_local(self) -> DistributedMatrix:
        """Return a matrix whose products do not communicate, if this rank stores all of W."""
        if self.comm.size == 1 or self.replicated is None:
            return self
        weights = Weights(self.replicated, self.names)
        return DistributedMatrix(weights, Communicator(), self.thread_count)

    @cached_property
    def csr(self) -> tuple[Any, Any, Floats]:
        """The local rows as `csr_kernels.CsrArrays`."""
        rows = self.local_rows
        unsigned_dtype = f"u{rows.indices.itemsize}"
        return rows.indptr.view(unsigned_dtype), rows.indices.view(unsigned_dtype), rows.data

    @cached_property
    def _thread_ranges(self) -> list[tuple[int, int]]:
        """One half-open range of the local sparse rows per thread, all of equal cost."""
        indptr = self.local_rows.indptr
        costs = indptr + _ROW_OVERHEAD_ENTRIES * np.arange(indptr.size)
        bounds = np.searchsorted(costs, np.linspace(0, costs[-1], self.thread_pool.size + 1))
        return list(pairwise(bounds.tolist()))

    def _run_kernel(self, kernel: Callable[..., Any], *arguments: Any) -> list[Any]:
        """Return each thread's result of a kernel from `csr_kernels`."""
        csr = self.csr
        return self.thread_pool.map(
            lambda row_range, _: kernel(csr, *row_range, *arguments), self._thread_ranges
        )

    def get_fingerprint(self) -> list[Any]:
        """Return values that are equal on ranks that hold the same matrix."""
        matrix = self.replicated
        if matrix is None:
            return [self.size]
        if self.is_low_rank:
            return [matrix.patterns, matrix.weight, matrix.shift]
        return [matrix.indptr, matrix.indices, matrix.data] if self.is_sparse else [matrix]

    def multiply_batch(self, vectors: Floats) -> Floats:
        """Return W x for each row x of `vectors`. Both are replicated. Collective."""
        if self.is_low_rank:
            return (self.local_rows @ vectors.T).T
        if self.is_compiled:
            from .csr_kernels import multiply_rows

            products = np.empty((len(vectors), len(self.local_range)))
            self._run_kernel(multiply_rows, vectors, products)
        elif self.is_sparse:
            products = (self.local_rows @ vectors.T).T
        else:
            products = vectors @ self.local_rows.T
        if self.comm.size == 1:
            return products
        return np.array([self.layout.allgather(product) for product in products])

    def multiply_vector(self, vector: Floats) -> Floats:
        """Return W `vector`. Both are replicated. Collective."""
        return self.multiply_batch(vector[None])[0]

    def apply_recurrence_step(
        self, x: Floats, y: Floats, z: Floats, a: Floats, b: Floats, c: float
    ) -> None:
        """Set z = a ∘ (W x) + b ∘ y + c z, on distributed vectors. Collective."""
        if self.is_compiled and self.comm.size == 1:
            from .csr_kernels import apply_recurrence_step

            self._run_kernel(apply_recurrence_step, x, y, z, a, b, c)
            return
        term = self._multiply_distributed(x)
        term *= a
        z *= c
        z += term
        z += np.multiply(b, y, out=term)

    def _multiply_distributed(self, vector: Floats) -> Floats:
        rows = self.local_rows
        if self.comm.size == 1:
            return rows @ vector
        if self.is_sparse:
            return self._sparse_matvec(vector)
        if self.is_low_rank:
            patterns = rows.patterns[:, _to_slice(self.local_range)]
            overlaps = rows.weight * self.comm.sum(patterns @ vector)
            return overlaps @ patterns + rows.shift * vector
        return rows @ self.layout.allgather(vector)

    @cached_property
    def _sparse_matvec(self) -> Callable[[Floats], Floats]:
        if self.comm.max(self.local_rows.nnz) > MAX_INDEX:
            raise TooLarge(f"one rank stores more than {MAX_INDEX} weights; use more ranks")
        products = self._cleanup.enter_context(assemble_sparse_matrix(self.local_rows, self.comm))
        return products.matvec

    @cached_property
    def statistics(self) -> RowStatistics:
        """The statistics of the local rows. The first access is collective."""
        if self.is_low_rank:
            return self._compute_low_rank_statistics()
        row_count, first_row = len(self.local_range), self.local_range.start
        is_symmetric = False
        if self.is_compiled:
            from .csr_kernels import compute_row_statistics

            diagonal, norms = np.zeros(row_count), np.empty(row_count)
            hashes = self._run_kernel(compute_row_statistics, first_row, diagonal, norms)
            is_symmetric = sum(self.comm.allgather_object(sum(hashes))) % 2**64 == 0
        else:
            diagonal = self.local_rows.diagonal(first_row) if row_count else np.empty(0)
            block_norms = [abs(self.local_rows[block]).sum(axis=1) for block in self._row_blocks]
            norms = np.concatenate([np.empty(0), *block_norms])
        radii = norms - abs(diagonal)
        return RowStatistics(diagonal, norms, diagonal - radii, diagonal + radii, is_symmetric)

    def _compute_low_rank_statistics(self) -> RowStatistics:
        """Σ ξξᵀ is semidefinite, so its trace bounds its eigenvalues."""
        matrix = self.local_rows
        trace = matrix.weight * matrix.patterns.size
        return RowStatistics(
            self.comm.get_local_rows(matrix.diagonal()),
            self.layout.create_full(abs(trace) + abs(matrix.shift)),
            self.layout.create_full(matrix.shift + min(trace, 0)),
            self.layout.create_full(matrix.shift + max(trace, 0)),
            is_symmetric=True,
        )

    @property
    def _row_blocks(self) -> list[slice]:
        """Blocks of the local rows, so that a dense matrix needs no temporary of its full size."""
        step = self.size if self.is_sparse else max(32, _DENSE_BLOCK_ENTRIES // self.size)
        return [slice(start, start + step) for start in range(0, len(self.local_range), step)]

    def describe_asymmetry(self) -> str | None:
        """Describe the most asymmetric pair of weights, or return None if there is none.

        Collective.
        """
        if self.statistics.is_symmetric:
            return None
        matrix, transpose = self.local_rows, self._compute_local_transpose()
        first_row = self.local_range.start
        tolerances = _SYMMETRY_RTOL * self.layout.allgather(self.statistics.row_norms)
        local_count = 0
        candidates = []
        for block in self._row_blocks:
            if not self.is_sparse and np.array_equal(matrix[block], transpose[block]):
                continue
            difference = matrix - transpose if self.is_sparse else matrix[block] - transpose[block]
            block_rows, columns = difference.nonzero()
            if not block_rows.size:
                continue
            errors = abs(difference[block_rows, columns])
            rows = block_rows + block.start
            errors[errors <= np.minimum(tolerances[rows + first_row], tolerances[columns])] = 0
            local_count += int(np.count_nonzero(errors))
            row, column = int(rows[errors.argmax()]), int(columns[errors.argmax()])
            weights = matrix[row, column], transpose[row, column]
            candidates.append((-errors.max(), row + first_row, column, *weights))
        asymmetric_count = int(self.comm.sum(local_count))
        if asymmetric_count == 0:
            return None
        _, row, column, forward, backward = min(chain(*self.comm.allgather_object(candidates)))
        target, source = (self.names[unit] if self.names else unit for unit in (row, column))
        description = f"{source} → {target} has the weight {forward:.15g} and "
        description += f"{target} → {source} has {backward:.15g}"
        if asymmetric_count > 2:
            description += f", the largest difference among {asymmetric_count} entries"
        return description.replace("\n", " ")

    def symmetrize(self) -> DistributedMatrix:
        """Return (W + Wᵀ)/2. Collective."""
        if self.statistics.is_symmetric:
            return self
        if self.replicated is not None:
            weights = Weights(self.replicated / 2 + self.replicated.T / 2, self.names)
        else:
            rows = self.local_rows / 2 + self._compute_local_transpose() / 2
            weights = Weights(rows, self.names, self.local_range)
        return DistributedMatrix(parse_weights(weights), self.comm)

    def _compute_local_transpose(self) -> Any:
        """Return the local rows of Wᵀ. Collective."""
        comm = self.comm
        if self.replicated is not None:
            columns = self.replicated
            if comm.size > 1:
                columns = columns[:, _to_slice(self.local_range)]
            return columns.T.tocsr() if self.is_sparse else columns.T
        from mpi4py.util import pkl5  # Ordinary pickled messages are limited to 2 GiB.
        from scipy import sparse

        large_comm = pkl5.Intracomm(comm.comm)
        blocks: list[Any] = [None] * comm.size
        for shift in range(comm.size):
            target, source = (comm.rank + shift) % comm.size, (comm.rank - shift) % comm.size
            block = self.local_rows[:, _to_slice(self.layout.get_ownership_range(target))].T
            blocks[source] = large_comm.sendrecv(block, target, source=source) if shift else block
        return sparse.hstack(blocks, format="csr") if self.is_sparse else np.hstack(blocks)


class ScaledMatrix:
    """The matrix A = `sign` · S W S + D, where W is `base`.

    `scale` and `diagonal`, the diagonals of S and D, are scalars or replicated vectors.
    """

    def __init__(
        self, base: DistributedMatrix, scale: Any = 1.0, diagonal: Any = 0.0, sign: int = 1
    ) -> None:
        self.base = base
        self.comm, self.layout, self.size = base.comm, base.layout, base.size
        self.sign = sign
        self.scale, self.diagonal = np.atleast_1d(scale, diagonal)
        self.local_scale, self.local_diagonal = (
            vector if vector.size == 1 else self.layout.get_local_entries(vector)
            for vector in (self.scale, self.diagonal)
        )

    def apply_recurrence_step(self, x: Floats, z: Floats, a: float, b: float, c: float) -> None:
        """Set z = a A x + b x + c z, on distributed vectors. Collective."""
        if self.scale.size == 1:
            scaled_x, row_scale = x, self.scale**2
        else:
            scaled_x, row_scale = self.local_scale * x, self.local_scale
        coefficients = self.sign * a * row_scale, a * self.local_diagonal + b, c
        self.base.apply_recurrence_step(scaled_x, x, z, *coefficients)

    def to_dense(self) -> Floats:
        """Return A as an array that is replicated on every rank. Collective."""
        weights = self.base.replicated
        if weights is None:
            weights = self.base.multiply_batch(np.eye(self.size)).T
        elif not isinstance(weights, np.ndarray):
            weights = weights.toarray()
        matrix = weights * self.scale
        matrix *= self.sign * self.scale[:, None]
        matrix.flat[:: self.size + 1] += self.diagonal
        return matrix

    def compute_gershgorin_bounds(self) -> tuple[float, float]:
        """Return an interval that contains all eigenvalues of A. Collective."""
        lower, upper = self.base.statistics.lower_bounds, self.base.statistics.upper_bounds
        if self.sign < 0:
            lower, upper = -upper, -lower
        lower = self.local_scale**2 * lower + self.local_diagonal
        upper = self.local_scale**2 * upper + self.local_diagonal
        return -self.comm.max_entry(-lower), self.comm.max_entry(upper)


def _to_slice(indices: range) -> slice:
    return slice(indices.start, indices.stop)
