"""Eigenvalues of P with error estimates.

P is far from normal at low noise, so a small residual does not imply a small error. Each eigenvalue
is therefore computed with both a right and a left eigenvector. Its error is the residual over the
cosine between the two, or the difference between the two values if that is larger. The solvers use
D P D⁻¹, where D² approximates the stationary distribution, which is much closer to normal than P.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from ...arrays import EPSILON, Complexes, Floats, Integers
from ...linalg.eigenproblem import Which, compute_sort_key
from ...runtime.communicator import Communicator

Product = Callable[[Floats], Floats]
Eigenpairs = tuple[Complexes, Complexes]  # Eigenvalues, and unit eigenvectors as rows.

MAX_ERROR = 1e-6  # Eigenvalues with a larger error are not reported.
ROUNDING_ERROR = 16 * EPSILON
MIN_WEIGHT = 1e-200  # The lower limit of D².
_MAX_RELATIVE_GAP_ERROR = 4e-7  # Resolves a gap to six digits.


@dataclass(frozen=True, eq=False)
class EigenvalueEstimates:
    """Eigenvalues, in the requested order, with estimates of their absolute errors.

    Rounding scatters ill-conditioned eigenvalues around the exact ones. So however large `errors`
    are, the exact eigenvalues lie outside the computed ones by at most `outer_bounds`.
    """

    values: Complexes
    errors: Floats
    outer_bounds: Floats

    def select(self, mask: Any) -> EigenvalueEstimates:
        return EigenvalueEstimates(self.values[mask], self.errors[mask], self.outer_bounds[mask])


class Eigensolver(Protocol):
    """Each method's result includes the eigenvalue 1 if that is among those requested."""

    name: str

    def compute_leading(self, count: int) -> EigenvalueEstimates:
        """Return the `count` eigenvalues of largest modulus."""

    def compute_rightmost(self) -> EigenvalueEstimates:
        """Return at least two eigenvalues of largest real part."""

    def compute_leftmost(self) -> EigenvalueEstimates:
        """Return the eigenvalues of smallest real part, up to the first real one."""


def compute_balancing(rmatvec: Product, uniform: Floats, state_count: int) -> Floats:
    """Return D, after enough steps from `uniform` to give transient states low weights."""
    distribution = uniform
    for _ in range(state_count.bit_length() + 4):
        distribution = rmatvec(distribution)
    return np.sqrt(np.maximum(distribution, MIN_WEIGHT))


def select_first_indices(values: Complexes, which: Which, count: int) -> Integers:
    """Return the first `count` indices in the order `which`; one more to keep a conjugate pair."""
    order = np.argsort(compute_sort_key(values, which), kind="stable")
    splits_pair = values[order[:count]].imag.sum() != 0
    return order[: count + 1 if splits_pair else count]


def select_leftmost_indices(values: Complexes) -> Integers:
    """Return the indices of `values` by increasing real part, up to the first real one."""
    order = np.argsort(values.real, kind="stable")
    return order[: np.append(values.imag[order] == 0, True).argmax() + 1]


def estimate_errors(
    right_pairs: Eigenpairs, residuals: Floats, left_pairs: Eigenpairs, comm: Communicator
) -> EigenvalueEstimates:
    """Estimate the errors of `right_pairs` from the eigenpairs of the transpose. Collective."""
    values, vectors = right_pairs
    left_values, left_vectors = left_pairs
    errors, outer_bounds = np.full((2, values.size), 2.0)
    for index, value in enumerate(values if left_values.size else []):
        residual = residuals[index] + ROUNDING_ERROR
        distances = np.abs(left_values - value)
        min_distance = distances.min()
        # For a repeated eigenvalue, use the best-aligned combination of its left eigenvectors.
        matches = left_vectors[distances <= max(2 * min_distance, 100 * residual)]
        overlaps = comm.sum(matches @ vectors[index])
        inverse_gram = np.linalg.pinv(comm.sum(matches @ matches.conj().T), 1e-10, hermitian=True)
        cosine = np.sqrt(max((overlaps.conj() @ inverse_gram @ overlaps).real, 1e-200))
        error = 4 * max(residual / cosine, min_distance)
        # A defective eigenvalue scatters the computed ones by a multiple of the first-order error.
        errors[index] = min(4 * error, 2) if error > MAX_ERROR else error
        outer_bounds[index] = min(errors[index], max(4 * min_distance, 100 * residual, 0.01))
    return EigenvalueEstimates(values, errors, outer_bounds)


def estimate_simple_errors(
    right_pairs: Eigenpairs,
    residuals: Floats,
    left_pairs: Eigenpairs,
    left_atol: float,
    comm: Communicator,
) -> EigenvalueEstimates | None:
    """As `estimate_errors`, for well separated eigenvalues and left residuals up to `left_atol`.

    Returns None unless all are well conditioned. The cosine requires few digits. For a defective
    eigenvalue, the left error would exceed the right by the square root of the residuals' ratio.
    """
    values, vectors = right_pairs
    left_values, left_vectors = left_pairs
    if not left_values.size:
        return None
    matches = np.abs(values[:, None] - left_values).argmin(axis=1)
    distances = np.abs(values - left_values[matches])
    cosines = np.abs(comm.sum((left_vectors[matches] * vectors).sum(axis=1)))
    if distances.max() > 3 * left_atol or cosines.min() < 1e3 * left_atol:
        return None
    residuals = residuals + ROUNDING_ERROR
    errors = 4 * np.maximum(residuals / cosines, distances * np.sqrt(residuals / left_atol))
    is_one = np.abs(values - 1) < 1e-9
    is_accurate = is_one | (errors < _MAX_RELATIVE_GAP_ERROR * (1 - np.abs(values)))
    return EigenvalueEstimates(values, errors, errors) if is_accurate.all() else None
