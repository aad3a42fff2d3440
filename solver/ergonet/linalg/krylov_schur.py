"""Stewart's Krylov-Schur method for vectors on a GPU, which SLEPc and ARPACK do not support.

It maintains A Vᵀ = Vᵀ H + v hᵀ, with the orthonormal rows of V and then v in `basis`, and H above
hᵀ in `projection`. Only those small matrices are on the host.
"""

from typing import Any

import numpy as np
from scipy.linalg import lapack

from ..arrays import EPSILON, Complexes, Floats, combine_rows
from .eigenproblem import Eigenproblem, compute_sort_key

_ROTATION_COLUMNS = 2**22  # A restart rotates the basis in place, this many columns at a time.
_MAX_RESTART_FACTOR = 20


def solve(problem: Eigenproblem) -> tuple[Complexes, Complexes]:
    """Return the converged eigenvalues, and their vectors as rows on the device. Collective.

    The vectors have a real dtype if all the eigenvalues are real.
    """
    factorization = _Factorization(problem)
    max_size, count = factorization.max_size, min(problem.count, problem.layout.size)
    best_count, best_residual, last_improvement = 0, np.inf, 0
    for restart in range(_MAX_RESTART_FACTOR * problem.max_stalled_restarts):
        while factorization.size < max_size:
            factorization.extend()
            if problem.tests_every_step and factorization.find_converged()[0].size:
                break
        values, coefficients, residual = factorization.find_converged()
        if values.size >= count or max_size == problem.layout.size:
            break
        if values.size > best_count or residual < best_residual / 10:
            best_count, best_residual = max(best_count, values.size), residual
            last_improvement = restart
        if restart - last_improvement > problem.max_stalled_restarts:
            break
        retained_count = values.size + int(problem.retained_fraction * (max_size - values.size))
        if not factorization.restart(retained_count):
            break
    if problem.tests_every_step:
        values, coefficients = values[:count], coefficients[:count]
    rows = factorization.basis[: coefficients.shape[1]]
    vectors = combine_rows(coefficients.real, rows)
    if values.imag.any():
        vectors = vectors + 1j * combine_rows(coefficients.imag, rows)
    return values, vectors


class _Factorization:
    def __init__(self, problem: Eigenproblem) -> None:
        self.problem, self.comm = problem, problem.layout.comm
        self.size, self.max_size = 0, min(problem.basis_size, problem.layout.size)
        self.basis = self.comm.xp.empty((self.max_size + 1, problem.start.size))
        self.projection = np.zeros((self.max_size + 1, self.max_size))
        self._store_direction(0, problem.start)

    def extend(self) -> None:
        """Take one Arnoldi step."""
        product = self.problem.apply(self.basis[self.size])
        self.size += 1
        self.projection[: self.size + 1, self.size - 1] = self._store_direction(self.size, product)

    def find_converged(self) -> tuple[Complexes, Complexes, float]:
        """Return the leading converged Ritz values, their coefficients, and the next residual."""
        matrix = self._get_square_part()
        decompose: Any = np.linalg.eigh if self.problem.is_symmetric else np.linalg.eig
        values, vectors = (array.astype(complex) for array in decompose(matrix))
        order = np.argsort(compute_sort_key(values, self.problem.which), kind="stable")
        values, coefficients = values[order], vectors.T[order]
        residuals = np.abs(coefficients @ self.projection[self.size, : self.size])
        residuals = np.append(residuals, np.inf)
        count = int((residuals >= self.problem.atol).argmax())
        return values[:count], coefficients[:count], float(residuals[count])

    def restart(self, retained_count: int) -> bool:
        """Keep the leading Schur vectors. Return False if LAPACK cannot separate them."""
        matrix = self._get_square_part()
        schur, _, real, imaginary, rotation, _, info = lapack.dgees(lambda *_: False, matrix)
        order = np.argsort(
            compute_sort_key(real + 1j * imaginary, self.problem.which), kind="stable"
        )
        is_selected = np.zeros(self.size, np.int32)
        # A conjugate pair is selected together, which may add one vector.
        is_selected[order[: max(min(retained_count, self.size - 2), 1)]] = 1
        schur, rotation, _, _, size, _, _, reorder_info = lapack.dtrsen(
            is_selected, schur, rotation, job="N"
        )
        if self.comm.max(abs(info) + abs(reorder_info)):
            return False
        rotation = rotation[:, :size]
        for start in range(0, self.basis.shape[1], _ROTATION_COLUMNS):
            columns = self.basis[: self.size, start : start + _ROTATION_COLUMNS]
            columns[:size] = combine_rows(rotation.T, columns)
        self.basis[size] = self.basis[self.size]
        coupling = self.projection[self.size, : self.size] @ rotation
        self.projection[:] = 0
        self.projection[:size, :size], self.projection[size, :size] = schur[:size, :size], coupling
        self.size = size
        return True

    def _get_square_part(self) -> Floats:
        matrix = self.projection[: self.size, : self.size]
        return (matrix + matrix.T) / 2 if self.problem.is_symmetric else matrix

    def _store_direction(self, index: int, vector: Any) -> Floats:
        """Orthonormalise `vector` into row `index`, and return its coordinates in the basis."""
        previous, row = self.basis[:index], self.basis[index]
        row[...] = vector
        coordinates = np.zeros(index + 1)
        for _ in range(2 if index else 0):  # Classical Gram-Schmidt is stable when repeated.
            overlaps = self.comm.sum(previous @ row)
            row -= combine_rows(overlaps, previous)
            coordinates[:index] += overlaps
        norm = np.sqrt(self.comm.sum(row @ row))
        if norm > max(EPSILON * np.linalg.norm(coordinates), 1e-100):
            row /= norm
            coordinates[index] = norm
        elif index < self.problem.layout.size:  # The rows span an invariant subspace.
            self._store_direction(index, self.problem.layout.create_random(seed=index))
        return coordinates
