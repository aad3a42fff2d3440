"""Probabilistic eigenvalue bounds from one unrestarted Lanczos run with a random start x.

Lanczos vector k + 1 is p(A) x/‖x‖, where p(t) = Π (t − θ_j)/β_j over the Ritz values θ and the
subdiagonal β. It is a unit vector, so any eigenpair (λ, u) has |u·x| ≤ ‖x‖/|p(λ)|, and |p| grows
away from the Ritz values. So where |p(t)| > ‖x‖/δ, an eigenvalue at or beyond t requires
|u·x| < δ. For x uniform in the unit cube that has probability at most 2√2 δ, since no section of
the cube has a volume above √2 (Ball).

The event |u·x| < δ does not depend on the run, so the bound holds for any stopping rule, and for
all t at once. It does not assume that the vectors stay orthogonal.
"""

import math

import numpy as np

from ..arrays import Floats
from ..runtime.communicator import Communicator
from .distributed_matrix import ScaledMatrix

FAILURE_PROBABILITY = 1e-10
_UPPER_BOUND_FAILURE_PROBABILITY = 1e-6
_SINGLE_PRECISION_RTOL = 1e-5  # A residual that a single-precision basis can attain.
_STEPS_PER_TEST = 4
_MIN_SQUARED_NORM = 1e-250
_UNDERFLOW_SCALE = 2.0**600
_BREAKDOWN_NORM = 1e-300  # The reciprocal of a smaller norm could overflow.


def compute_norm(vector: Floats, comm: Communicator) -> float:
    """Return the 2-norm of a distributed vector, even if its square underflows. Collective."""
    squared_norm = comm.sum(vector @ vector)
    if squared_norm > _MIN_SQUARED_NORM:
        return math.sqrt(squared_norm)
    scaled = vector * _UNDERFLOW_SCALE
    return math.sqrt(comm.sum(scaled @ scaled)) / _UNDERFLOW_SCALE


class Lanczos:
    """The three-term recurrence. It stores two vectors, and its methods are collective."""

    def __init__(self, matrix: ScaledMatrix, seed: int) -> None:
        self.matrix, self.comm = matrix, matrix.comm
        self.diagonal: list[float] = []
        self.subdiagonal: list[float] = []
        self._vector = matrix.layout.create_random(seed)
        self._previous = np.zeros_like(self._vector)
        self._start_norm = math.sqrt(self.comm.sum(self._vector @ self._vector))
        self._vector /= self._start_norm

    def estimate_smallest_eigenvector(self, max_steps: int) -> tuple[Floats, float, float]:
        """Run the first steps; return the smallest Ritz pair's vector, residual and gap."""
        basis = np.empty((max_steps, self._vector.size), dtype=np.float32)
        for step_count in range(1, max_steps + 1):
            basis[step_count - 1] = self._vector
            self._advance_to(step_count)
            if step_count % _STEPS_PER_TEST == 0 or step_count == max_steps:
                values, vectors = np.linalg.eigh(self._build_tridiagonal())
                coefficients = vectors[:, 0].astype(np.float32)
                residual = self.subdiagonal[-1] * abs(vectors[-1, 0])
                if self.comm.max(float(residual <= _SINGLE_PRECISION_RTOL * np.abs(values).max())):
                    break
        gap = values[min(1, values.size - 1)] - values[0]
        residual, gap = self.comm.max(np.array([residual, gap]))
        ritz_vector = coefficients @ basis[: coefficients.size]
        return ritz_vector.astype(float), float(residual), float(gap)

    def certify_lower_bound(self, threshold: float, max_steps: int) -> bool:
        """Return True if all eigenvalues exceed `threshold`, up to `FAILURE_PROBABILITY`."""
        log_growth = 0.0
        schur_update = 0.0
        for step in range(max_steps):
            self._advance_to(step + 1)
            beta = self.subdiagonal[step]
            # All pivots of T − t are positive if and only if all Ritz values exceed t.
            pivot = self.diagonal[step] - threshold - schur_update
            if pivot <= 0:
                return False
            log_growth += math.log(pivot / beta) if beta else math.inf
            if log_growth > self._compute_required_log_growth(FAILURE_PROBABILITY):
                return True
            schur_update = beta * (beta / pivot)
        return False

    def estimate_extreme_eigenvalues(self) -> tuple[float, float, float]:
        """Return the smallest and largest Ritz values, and an upper bound on the eigenvalues."""
        betas = np.array(self.subdiagonal)
        ritz_values = np.linalg.eigvalsh(self._build_tridiagonal())
        smallest, largest = float(ritz_values[0]), float(ritz_values[-1])
        if betas[-1] == 0:
            return smallest, largest, largest
        margins = np.abs([*ritz_values, *betas]).max() * np.geomspace(1e-9, 10, 200)
        log_distances = np.log(largest - ritz_values + margins[:, None])
        log_growth = log_distances.sum(axis=1) - np.log(betas).sum()
        required = self._compute_required_log_growth(_UPPER_BOUND_FAILURE_PROBABILITY)
        index = min(np.searchsorted(log_growth, required), margins.size - 1)
        return smallest, largest, float(largest + margins[index])

    def _advance_to(self, step_count: int) -> None:
        """Run until `step_count` steps are complete, or the Krylov subspace is invariant."""
        from scipy.linalg.blas import daxpy

        while len(self.diagonal) < step_count and self.subdiagonal[-1:] != [0]:
            vector, next_vector = self._vector, self._previous
            previous_beta = self.subdiagonal[-1] if self.subdiagonal else 0.0
            self.matrix.apply_recurrence_step(vector, next_vector, 1.0, 0.0, -previous_beta)
            self.diagonal.append(float(self.comm.sum(vector @ next_vector)))
            if vector.size:
                daxpy(vector, next_vector, a=-self.diagonal[-1])
            beta = compute_norm(next_vector, self.comm)
            if beta < _BREAKDOWN_NORM:
                beta = 0.0
            else:
                next_vector *= 1 / beta
            self.subdiagonal.append(beta)
            self._vector, self._previous = next_vector, vector

    def _build_tridiagonal(self) -> Floats:
        """Return the lower triangle of T."""
        return np.diag(self.diagonal) + np.diag(self.subdiagonal[:-1], -1)

    def _compute_required_log_growth(self, failure_probability: float) -> float:
        return math.log(2 * math.sqrt(2) * self._start_norm / failure_probability)
