"""SLEPc's Krylov-Schur method on a matrix-free operator. Initialises MPI and PETSc on import."""

import sys
from contextlib import ExitStack
from typing import Any

import numpy as np
import petsc4py
from mpi4py import MPI

from ..arrays import Complexes
from ..errors import Error, LaunchError
from ..runtime.communicator import REAL_PETSC_HINT
from ..runtime.signals import redirect_interrupts
from .eigenproblem import Eigenproblem

# Initialising PETSc on COMM_WORLD would wait for ranks outside this calculation. A program that has
# already imported PETSc is unaffected. PETSc's signal handlers would abort a run under nohup.
petsc4py.init(["ergonet", "-no_signal_handler"], comm=MPI.COMM_SELF)

from petsc4py import PETSc  # noqa: E402
from slepc4py import SLEPc  # noqa: E402

if np.dtype(PETSc.ScalarType) != np.float64:
    raise LaunchError(
        f"PETSc's scalar type is {np.dtype(PETSc.ScalarType)}, but a build with float64 is "
        f"required; {REAL_PETSC_HINT}"
    )

_PETSC_ERR_LIB = 76
_MAX_RESTART_FACTOR = 20
# Smaller entries are flushed to zero, or SLEPc could overflow on dividing by the product's norm.
_MIN_PRODUCT_ENTRY = 1e-100
_WHICH = {
    "modulus": SLEPc.EPS.Which.LARGEST_MAGNITUDE,
    "rightmost": SLEPc.EPS.Which.LARGEST_REAL,
    "leftmost": SLEPc.EPS.Which.SMALLEST_REAL,
}


class _Callbacks:
    """The shell matrix's product, and the solver's monitor and stopping test.

    An exception is deferred until SLEPc has returned, as an interrupted solver cannot be freed.
    """

    def __init__(self, problem: Eigenproblem) -> None:
        self.problem = problem
        self.exception: BaseException | None = None
        self.is_in_product = False
        self.is_interrupted = False
        self._best_count, self._best_residual = 0, np.inf
        self._last_improvement = 0

    def handle_interrupt(self, *_: Any) -> None:
        """Raise `KeyboardInterrupt` only where `mult` catches it."""
        self.is_interrupted = True
        if self.is_in_product and not self.exception:
            raise KeyboardInterrupt

    def mult(self, matrix: Any, vector: Any, output: Any) -> None:
        try:
            if not self.exception:
                self.is_in_product = True
                if self.is_interrupted:
                    raise KeyboardInterrupt
                product = self.problem.apply(vector.array_r)
                self.is_in_product = False
                np.multiply(product, np.abs(product) > _MIN_PRODUCT_ENTRY, out=output.array_w)
                return
        except BaseException as exception:
            if self.problem.layout.comm.size > 1 and not isinstance(exception, Error):
                sys.excepthook(*sys.exc_info())  # Aborts: only an `Error` is raised on all ranks.
            self.exception = exception
        vector.copy(output)

    def monitor_progress(
        self, eps: Any, restart: int, converged_count: int, values: Any, residuals: Any
    ) -> None:
        residual = residuals[converged_count] if converged_count < len(residuals) else 0.0
        if converged_count > self._best_count or residual < self._best_residual / 10:
            self._best_count, self._best_residual = max(converged_count, self._best_count), residual
            self._last_improvement = restart
        accept_after = self.problem.accept_after_restarts
        if accept_after and restart >= accept_after and residual > 0:
            eps.setTolerances(2 * residual)  # SLEPc returns only converged vectors.

    def test_convergence(
        self, eps: Any, restart: int, max_restarts: int, converged_count: int, requested_count: int
    ) -> int:
        reasons = SLEPc.EPS.ConvergedReason
        if converged_count >= requested_count and self._is_sufficient(eps, converged_count):
            return reasons.CONVERGED_TOL
        is_stalled = restart - self._last_improvement > self.problem.max_stalled_restarts
        if self.exception or is_stalled or restart >= max_restarts:
            return reasons.DIVERGED_ITS
        return reasons.ITERATING

    def _is_sufficient(self, eps: Any, converged_count: int) -> bool:
        problem = self.problem
        is_half_full = 2 * converged_count > min(problem.basis_size, problem.layout.size)
        if is_half_full or problem.is_sufficient is None or problem.is_symmetric:
            return True
        # The monitor receives these eigenvalues only after the test, so read the Schur form.
        dense_solver = eps.getDS()
        schur = dense_solver.getMat(SLEPc.DS.MatType.A)
        block = schur.getDenseArray(readonly=True)[:converged_count, :converged_count].copy()
        dense_solver.restoreMat(SLEPc.DS.MatType.A, schur)
        values = np.linalg.eigvals(block).astype(complex)
        return bool(problem.layout.comm.max(int(problem.is_sufficient(values))))


def solve(problem: Eigenproblem) -> tuple[Complexes, Complexes]:
    """Return the converged eigenvalues and their vectors as rows. Collective."""
    comm: Any = problem.layout.comm.comm or MPI.COMM_SELF
    size = problem.layout.size
    sizes = (problem.start.size, size)
    callbacks = _Callbacks(problem)
    with ExitStack() as cleanup:
        matrix = PETSc.Mat().createPython((sizes, sizes), callbacks, comm=comm)
        real, imaginary = matrix.createVecRight(), matrix.createVecRight()
        eps = SLEPc.EPS().create(comm)
        for petsc_object in (matrix, real, imaginary, eps):
            cleanup.callback(petsc_object.destroy)

        eps.setOperators(matrix)
        problem_types = SLEPc.EPS.ProblemType
        eps.setProblemType(problem_types.HEP if problem.is_symmetric else problem_types.NHEP)
        eps.setType(SLEPc.EPS.Type.KRYLOVSCHUR)
        eps.setKrylovSchurLocking(False)  # Converged eigenvalues keep improving, at no cost.
        eps.setKrylovSchurRestart(problem.retained_fraction)
        eps.setWhichEigenpairs(_WHICH[problem.which])
        eps.setDimensions(min(problem.count, size), min(problem.basis_size, size))
        # The default test divides by the eigenvalue, which may be zero.
        eps.setConvergenceTest(SLEPc.EPS.Conv.ABS)
        eps.setTolerances(problem.atol, _MAX_RESTART_FACTOR * problem.max_stalled_restarts)
        eps.setMonitor(callbacks.monitor_progress)
        eps.setStoppingTest(callbacks.test_convergence)
        real.array_w[:] = problem.start
        eps.setInitialSpace(real)
        with redirect_interrupts(callbacks.handle_interrupt):
            converged_count = _run_solver(eps)
        if callbacks.exception:
            raise callbacks.exception
        if callbacks.is_interrupted:
            raise KeyboardInterrupt
        if problem.accept_after_restarts:
            converged_count = min(converged_count, problem.count)

        values = np.empty(converged_count, dtype=complex)
        vectors = np.empty((values.size, problem.start.size), dtype=complex)
        for index, vector in enumerate(vectors):
            values[index] = eps.getEigenpair(index, real, imaginary)
            vector.real, vector.imag = real.array_r, imaginary.array_r
        return values, vectors


def _run_solver(eps: Any) -> int:
    """Return the number of converged eigenvalues."""
    try:
        eps.solve()
    except (SystemError, PETSc.Error) as error:
        # LAPACK fails to reorder nearly equal eigenvalues. That happens on all ranks.
        if getattr(error.__cause__ or error, "ierr", None) != _PETSC_ERR_LIB:
            raise
        return 0
    return int(eps.getConverged())
