"""The smallest eigenpair of a large symmetric matrix, with a Chebyshev filter.

On a sparse matrix, orthogonalisation dominates the cost of a Krylov eigensolver. So the solver is
applied to a Chebyshev polynomial of the matrix, which damps all but the low end of the spectrum,
and needs far fewer steps. The degree increases while convergence is slow. A short Lanczos run
provides the interval of the spectrum and the initial vector.
"""

import math
from typing import Self

import numpy as np

from ..arrays import EPSILON, Floats
from ..errors import ConvergenceError
from ..runtime.memory import check_memory
from .distributed_matrix import ScaledMatrix
from .eigenproblem import Eigenproblem
from .eigensolvers import compute_eigenpairs, get_solver_name
from .lanczos import Lanczos, compute_norm

MAX_DENSE_SIZE = 256  # Up to this size, LAPACK in one process is faster than any iteration.
_MAX_PARALLEL_DENSE_SIZE = 24
_BASIS_SIZE = 10
_RESTARTS_PER_STAGE = 10
_LANCZOS_STEP_RANGE = (32, 64)
_MAX_LANCZOS_BASIS_ENTRIES = 3e8
_MATVEC_LIMIT_RANGE = (5000, 500_000)
_MAX_MULTIPLICATIONS = 2e11
_NEGLIGIBLE_MULTIPLICATIONS = 5e7
_MATVEC_OVERHEAD_MULTIPLICATIONS = 10_000
_MAX_INITIAL_DEGREE = 11
_FILTER_GAIN = 1.5  # The filter is cosh of this at the current estimate, and within ±1 further up.


class SmallestEigenpairSolver:
    """An estimate of the smallest eigenpair that can be refined. All methods are collective.

    Attributes
    ----------
    value, error
        An upper bound on the smallest eigenvalue; some eigenvalue lies within `error` of it.
    spectrum_lower_bound, spectrum_upper_bound
        Bounds on all eigenvalues. The lower one is Gershgorin's; the upper may be probabilistic.
    largest_value, norm
        Estimates of the largest eigenvalue and of the spectral radius.
    """

    def __init__(self, matrix: ScaledMatrix, seed: int = 0) -> None:
        self.matrix, self.comm = matrix, matrix.comm
        self.spectrum_lower_bound, gershgorin_upper_bound = matrix.compute_gershgorin_bounds()
        matvec_budget = _MAX_MULTIPLICATIONS / (matrix.base.entry_count + 4 * matrix.size)
        self.max_matvecs = int(np.clip(matvec_budget, *_MATVEC_LIMIT_RANGE))
        self.matvec_count = 0
        max_dense_size = MAX_DENSE_SIZE if self.comm.size == 1 else _MAX_PARALLEL_DENSE_SIZE
        self.is_dense = matrix.size <= max_dense_size
        if self.is_dense:
            # All ranks use the result of rank 0, so that rounding cannot make them diverge.
            values = self.comm.allgather_object(np.linalg.eigvalsh(matrix.to_dense()))[0]
            self.value = float(values[0])
            self.largest_value = self.spectrum_upper_bound = float(values[-1])
            self.norm = max(-self.value, self.largest_value)
            self.error = self._rounding_error
            self.solver_name = "lapack"
            return
        self.solver_name = get_solver_name(self.comm)
        step_count = int(np.clip(_MAX_LANCZOS_BASIS_ENTRIES / matrix.size, *_LANCZOS_STEP_RANGE))
        required_bytes = 8 * (step_count / 2 + 12) * matrix.size / self.comm.size
        check_memory(self.comm, required_bytes, "the lowest eigenvalue", "use more nodes")
        self.lanczos = Lanczos(matrix, seed)
        with matrix.base.limit_blas_threads():
            estimate = self.lanczos.estimate_smallest_eigenvector(step_count)
        self._local_vector, self._initial_residual, self._gap = estimate
        self.value, self.largest_value, upper_bound = self.lanczos.estimate_extreme_eigenvalues()
        self.spectrum_upper_bound = min(upper_bound, gershgorin_upper_bound)
        self.norm = max(abs(self.value), abs(self.largest_value))
        self.error = math.inf
        self._degree: int | None = None

    def get_vector(self) -> Floats:
        """Return the eigenvector, replicated on every rank."""
        if self.is_dense:  # Computed on demand, because a cycle-free network does not need it.
            return self.comm.allgather_object(np.linalg.eigh(self.matrix.to_dense())[1][:, 0])[0]
        return self.matrix.layout.allgather(self._local_vector)

    @property
    def lower_bound(self) -> float:
        """The lower end of the error interval of `value`."""
        return max(self.value - self.error, self.spectrum_lower_bound)

    @property
    def _rounding_error(self) -> float:
        return 32 * EPSILON * self.norm

    def solve_to_rtol(self, rtol: float, scale: float = math.inf) -> Self:
        """Call `solve_to_atol` with `rtol` · max(|`value`|, min(`scale`, `norm`))."""
        return self.solve_to_atol(rtol * max(abs(self.value), min(scale, self.norm)))

    def solve_to_atol(self, atol: float) -> Self:
        """Refine to `atol`, and by four more digits if the cost so far is negligible."""
        self.refine_eigenpair(atol)
        matvec_cost = self.matrix.base.entry_count + _MATVEC_OVERHEAD_MULTIPLICATIONS
        if self.matvec_count * matvec_cost < _NEGLIGIBLE_MULTIPLICATIONS:
            self.refine_eigenpair(1e-4 * atol)
        return self

    def refine_eigenpair(self, atol: float) -> None:
        """Iterate until `error` reaches `atol` or the rounding error, or until `max_matvecs`."""
        if self.is_dense:
            return
        rounding_error = self._rounding_error
        max_degree = self.max_matvecs // (8 * _BASIS_SIZE) | 1
        while self.error > max(atol, 8 * rounding_error) and self.matvec_count < self.max_matvecs:
            if self._degree is None:
                self._degree = self._choose_initial_degree(atol)
            previous_error = min(self.error, self.norm)
            with self.matrix.base.limit_blas_threads():
                self._run_filtered_solve(self._degree, max(atol, 4 * rounding_error))
            if previous_error / 2 < self.error < 1e4 * rounding_error:  # Stagnation from rounding.
                break
            if self.error > max(atol, previous_error / 1000):
                self._degree = min(2 * self._degree + 1, max_degree)

    def _choose_initial_degree(self, atol: float) -> int:
        """Return the odd degree at which one restart cycle should reach `atol`."""
        if self._initial_residual <= atol or self._gap == 0:
            return 1
        rate = 2 * math.sqrt(self._gap / (self.spectrum_upper_bound - self.value + self._gap))
        matvec_count = math.log(self._initial_residual / (atol + self._rounding_error)) / rate
        # A filter saves nothing if a product costs more than an orthogonalisation.
        cost_ratio = 70 * self.matrix.size / (self.matrix.base.entry_count + 1)
        max_degree = max(min(cost_ratio, _MAX_INITIAL_DEGREE), 1)
        return int(np.clip(matvec_count / _BASIS_SIZE, 1, max_degree)) | 1

    def _run_filtered_solve(self, degree: int, atol: float) -> None:
        """Update the eigenpair by one Krylov solve on the filter of this `degree`."""
        matrix, comm = self.matrix, self.comm
        width = max(self.spectrum_upper_bound - self.value, 1e-3 * self.norm) or 1.0
        slope = -(1 + math.cosh(_FILTER_GAIN / degree)) / width
        offset = -1 - slope * (self.value + width)
        workspace = np.empty_like(self._local_vector)

        def apply_filter(vector: Floats) -> Floats:
            previous, current = workspace, np.zeros_like(workspace)
            previous[:] = vector
            matrix.apply_recurrence_step(previous, current, slope, offset, 0.0)
            for _ in range(degree - 1):
                matrix.apply_recurrence_step(current, previous, 2 * slope, 2 * offset, -1.0)
                previous, current = current, previous
            self.matvec_count += degree
            return current

        # The filter's residual exceeds the relative residual by at least about this factor.
        amplification = min(3 * degree, 24)
        problem = Eigenproblem(
            apply_filter,
            matrix.layout,
            self._local_vector,
            "rightmost",
            max(amplification * atol / width, EPSILON),
            basis_size=_BASIS_SIZE,
            is_symmetric=True,
            accept_after_restarts=_RESTARTS_PER_STAGE,
        )
        _, vectors = compute_eigenpairs(problem)
        if not len(vectors):
            raise ConvergenceError("the eigensolver broke down on the weights; try another seed")
        vector = vectors[0].real / math.sqrt(comm.sum(np.square(vectors[0].real).sum()))
        self._local_vector = vector
        workspace[:] = 0
        matrix.apply_recurrence_step(vector, workspace, 1.0, 0.0, 0.0)
        self.value = float(comm.sum((vector * workspace).sum()))
        workspace -= self.value * vector
        max_error = max(self.value - self.spectrum_lower_bound, 0)
        self.error = min(compute_norm(workspace, comm), max_error) + self._rounding_error
