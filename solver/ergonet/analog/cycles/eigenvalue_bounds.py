"""Lowest eigenvalues of the diagonally scaled weights, and certified bounds on them.

An eigensolver's Ritz value is only an upper bound on the lowest eigenvalue, so a lower bound
requires a separate certificate.
"""

import math
from functools import partial

import numpy as np

from ...arrays import Floats
from ...linalg import inertia
from ...linalg.distributed_matrix import DistributedMatrix, ScaledMatrix
from ...linalg.smallest_eigenpair import SmallestEigenpairSolver

BOUNDARY_RTOL = 1e-12  # relative to the norm and the threshold; a closer eigenvalue is undecided
_CHEAP_FACTORIZATION_FLOPS = 2e10
_MAX_FACTORIZATION_FLOPS = 1e13
_FLOPS_PER_NONZERO = 40  # factorisation flops that take as long as one entry of a sparse product
_MAX_SCALED_SELF_COUPLING = 1e3


class EigenvalueCache:
    """Lowest eigenpairs of S W S for diagonal S, solved once for all multiples of an S."""

    def __init__(self, matrix: DistributedMatrix, tol: float, seed: int) -> None:
        self.matrix = matrix
        self.tol = tol
        self.seed = seed
        self._create_solver = partial(SmallestEigenpairSolver, seed=seed)
        self._entries: list[tuple[Floats, SmallestEigenpairSolver]] = []

    def solve_scaled(self, squared_scales: Floats) -> tuple[SmallestEigenpairSolver, float]:
        """Return an eigenpair and a factor, whose product is that for S² = `squared_scales`.

        The product is accurate relative to its magnitude or to 1, with which it will be compared.
        Collective.
        """
        factor = float(squared_scales.max())
        normalized = np.ones(1) if squared_scales.min() == factor else squared_scales / factor
        for key, eigenpair in self._entries:
            if key.size == normalized.size and (abs(key - normalized) <= 1e-15 * normalized).all():
                return eigenpair, factor
        scaled_matrix = ScaledMatrix(self.matrix, np.sqrt(normalized))
        eigenpair = self._create_solver(scaled_matrix).solve_to_rtol(self.tol, 1 / factor)
        self._entries.append((normalized, eigenpair))
        return eigenpair, factor

    def solve_congruent(
        self, squared_scales: Floats
    ) -> tuple[SmallestEigenpairSolver, float, Floats]:
        """Return the lowest eigenpair of a matrix A, a factor and S², with S Q S = factor · A + Id.

        Q is W + diag(1/`squared_scales`). A huge self-coupling would dominate the norm of A, so S
        then also absorbs the positive part of the diagonal of W. Collective.
        """
        matrix, comm = self.matrix, self.matrix.comm
        scaled_diagonal = matrix.statistics.diagonal * comm.get_local_rows(squared_scales)
        if matrix.is_low_rank or comm.max_entry(scaled_diagonal) < _MAX_SCALED_SELF_COUPLING:
            return *self.solve_scaled(squared_scales), squared_scales
        positive_diagonal = matrix.layout.allgather(np.maximum(matrix.statistics.diagonal, 0))
        squared_scales = 1 / (1 / squared_scales + positive_diagonal)
        scaled_matrix = ScaledMatrix(
            matrix, np.sqrt(squared_scales), -positive_diagonal * squared_scales
        )
        return self._create_solver(scaled_matrix).solve_to_rtol(self.tol, 1.0), 1.0, squared_scales

    def solve_shifted(self, diagonal: Floats) -> tuple[float, float]:
        """Return the lowest eigenvalue of W + diag(`diagonal`), and its error bound. Collective."""
        matrix, comm = self.matrix, self.matrix.comm
        shift = float(diagonal.min())
        excess = diagonal - shift
        unshifted, _ = self.solve_scaled(np.array([1 / shift]))
        if not excess.any():
            return shift + unshifted.value, unshifted.error
        radius = 3 * unshifted.norm + 1e-8 * shift
        if excess.max() < 50 * radius:
            scaled_matrix = ScaledMatrix(matrix, diagonal=excess)
            atol = self.tol * max(abs(unshifted.value), min(shift, unshifted.norm))
            eigenpair = self._create_solver(scaled_matrix).solve_to_atol(atol)
            return shift + eigenpair.value, eigenpair.error
        # A few huge entries would dominate the norm, so scale by the diagonal minus an estimate of
        # the eigenvalue. The Rayleigh quotient is the next estimate; they decrease quadratically.
        estimate = -comm.max_entry(-(comm.get_local_rows(excess) + matrix.statistics.diagonal))
        while True:
            scales = (excess + radius - estimate) ** -0.5
            scaled_matrix = ScaledMatrix(matrix, scales, -radius * scales**2)
            eigenpair = self._create_solver(scaled_matrix).solve_to_rtol(self.tol / 10)
            vector = scales * eigenpair.get_vector()
            product = matrix.multiply_vector(vector) + excess * vector
            quotient = float(vector @ product / (vector @ vector))
            decrease = float(comm.max(estimate - quotient))
            if decrease < 1e-3 * self.tol * radius:
                return shift + min(estimate, quotient), abs(decrease) + 2 * radius * eigenpair.error
            estimate = quotient


def compute_max_alpha(eigenvalue: float) -> float:
    """Return sup {α ≤ 1 : α (1 − λ) < 2}, for the lowest `eigenvalue` λ of gain^½ W gain^½."""
    return 2 / max(1 - eigenvalue, 2.0)


def compute_boundary_tolerance(eigenpair: SmallestEigenpairSolver, threshold: float) -> float:
    """Return the distance from `threshold` within which an eigenvalue counts as equal to it."""
    return BOUNDARY_RTOL * (eigenpair.norm + abs(threshold))


def certify_lower_bound(
    eigenpair: SmallestEigenpairSolver, threshold: float, require_proof: bool
) -> str | None:
    """Return the name of a certificate that all eigenvalues exceed `threshold`, or None.

    The matrix of `eigenpair` is factorised if that is cheap, or cheaper than the probabilistic
    Lanczos bound, or if `require_proof` excludes that bound. Collective.
    """
    matrix = eigenpair.matrix.base
    bound = threshold + compute_boundary_tolerance(eigenpair, threshold)
    enclosure_bound = bound
    if matrix.is_low_rank and matrix.local_rows.weight >= 0:
        # A semidefinite term only raises the eigenvalues, whatever its norm.
        enclosure_bound = threshold + BOUNDARY_RTOL * abs(threshold)
    if eigenpair.spectrum_lower_bound > enclosure_bound:
        return "low rank" if matrix.is_low_rank else "diagonal dominance"
    if eigenpair.value <= bound:
        return None
    condition_number = (eigenpair.spectrum_upper_bound - bound) / (eigenpair.value - bound)
    lanczos_steps = 16 * math.sqrt(condition_number)
    lanczos_flops = lanczos_steps * matrix.entry_count * _FLOPS_PER_NONZERO
    max_flops = max(_CHEAP_FACTORIZATION_FLOPS, lanczos_flops)
    if require_proof or lanczos_steps > eigenpair.max_matvecs:
        max_flops = _MAX_FACTORIZATION_FLOPS
    if inertia.is_factorization_feasible(matrix, max_flops):
        return "inertia" if inertia.has_eigenvalues_above(eigenpair.matrix, bound) else None
    if require_proof or lanczos_steps > 10 * eigenpair.max_matvecs:
        return None
    with matrix.limit_blas_threads():
        is_certified = eigenpair.lanczos.certify_lower_bound(bound, eigenpair.max_matvecs)
    return "lanczos" if is_certified else None


def certify_upper_bound(eigenpair: SmallestEigenpairSolver, threshold: float) -> bool:
    """Refine `eigenpair`, and return whether it falls below `threshold` by more than rounding.

    A small residual does not exclude a lower eigenvalue: a cluster just above the threshold can
    mask a localised eigenvector. So refinement continues until it stalls. Collective.
    """
    bound = threshold - compute_boundary_tolerance(eigenpair, threshold)
    previous_error = math.inf
    is_attainable = eigenpair.spectrum_lower_bound < bound
    while is_attainable and eigenpair.value >= bound and eigenpair.error < previous_error:
        previous_error = eigenpair.error
        eigenpair.refine_eigenpair(previous_error / 100)
    return eigenpair.value < bound
