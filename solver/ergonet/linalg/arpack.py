"""SciPy's ARPACK, for one process without SLEPc."""

import numpy as np
from scipy.sparse.linalg import ArpackError, LinearOperator, eigs, eigsh

from ..arrays import EPSILON, Complexes
from .eigenproblem import Eigenproblem

# ARPACK's tolerance is relative to the eigenvalue. Shifting the requested end of a spectrum of
# radius about 1 away from zero makes it absolute.
_SHIFTS = {"modulus": 0.0, "rightmost": 2.0, "leftmost": -2.0}
_SYMMETRIC_WHICH = {"modulus": "LM", "rightmost": "LA", "leftmost": "SA"}
_GENERAL_WHICH = {"modulus": "LM", "rightmost": "LR", "leftmost": "SR"}
_ACCEPT_ALL_RTOL = 1e10


def solve(problem: Eigenproblem) -> tuple[Complexes, Complexes]:
    """Return the converged eigenvalues and their vectors as rows."""
    size = problem.layout.size
    if size < problem.count + 4:  # Too small for ARPACK.
        matrix = np.array([problem.apply(unit_vector) for unit_vector in np.eye(size)]).T
        # LAPACK would balance the matrix by its negligible entries, making the vectors inaccurate.
        matrix[np.abs(matrix) <= EPSILON] = 0.0
        values, vectors = np.linalg.eig(matrix)
        return values.astype(complex), vectors.T.astype(complex)

    shift = _SHIFTS[problem.which]
    operator = LinearOperator((size, size), lambda v: problem.apply(v) + shift * v, dtype=float)
    solver, which = (eigsh, _SYMMETRIC_WHICH) if problem.is_symmetric else (eigs, _GENERAL_WHICH)
    # ARPACK returns only converged vectors, so it can stop early only by accepting its first ones.
    rtol = _ACCEPT_ALL_RTOL if problem.accept_after_restarts else problem.atol / (1 + abs(shift))
    try:
        values, vectors = solver(
            operator,
            k=problem.count,
            which=which[problem.which],
            v0=problem.start,
            ncv=min(problem.basis_size, size),
            maxiter=4 * problem.max_stalled_restarts,  # It has no monitor to detect a stall.
            tol=rtol,
        )
    except ArpackError as error:
        values = getattr(error, "eigenvalues", np.empty(0))
        vectors = getattr(error, "eigenvectors", np.empty((size, 0)))
    return (values - shift).astype(complex), vectors.T.astype(complex)
