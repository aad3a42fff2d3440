"""The outer eigenvalues of a dense P, from a partial reduction to Hessenberg form.

In the Arnoldi basis, whose rows are orthonormal, D P D⁻¹ is [[H, B], [h, C]] with one entry in h.
The first basis vector is the eigenvector of 1, which deflates that eigenvalue exactly. The outer
eigenvalues of H converge to those of P long before the reduction is complete. Power iteration with
C on a random vector then verifies two conditions:

- None is missing. An eigenvalue outside the Krylov space, such as a repeated one, belongs to C.
- They are well conditioned. If u is a left eigenvector of H, that of P continues as u B (λ − C)⁻¹.
"""

import math
from functools import cache

import numba
import numpy as np

from ...arrays import EPSILON, Booleans, Complexes, Floats, Integers
from .dense import PrecomputedEigensolver, compute_dense_balancing
from .estimates import ROUNDING_ERROR, EigenvalueEstimates, select_leftmost_indices

_LEADING_ATOL, _EXTREMAL_ATOL = 1e-11, 1e-10
_MAX_LEADING_ERROR, _MAX_EXTREMAL_ERROR = 1e-8, 1e-7
_MISS_PROBABILITY = 1e-7  # That the random vector is nearly orthogonal to a missing eigenvector.
_MIN_MODULUS = 1e-4
_MIN_STEPS, _MAX_STEPS = 16, 112
_MAX_POWER_STEPS = 64
_FASTMATH_FLAGS = {"reassoc", "contract"}


class HessenbergEigensolver(PrecomputedEigensolver):
    """The eigenvalue 1, followed by `values`."""

    def __init__(self, values: Complexes, errors: Floats) -> None:
        self.values = np.append(1, values)
        self.errors = np.append(0, errors)

    def _estimate_errors(self, indices: Integers) -> EigenvalueEstimates:
        return EigenvalueEstimates(self.values[indices], self.errors[indices], self.errors[indices])


def solve_by_hessenberg(
    matrix: Floats, count: int, include_extremal: bool
) -> HessenbergEigensolver | None:
    """Return the `count` leading eigenvalues, or None unless they converge and are verified."""
    size = len(matrix)
    max_steps = min(size - 1, _MAX_STEPS)
    if count > (size if max_steps < _MAX_STEPS else _MAX_STEPS // 4):
        return None
    scale = compute_dense_balancing(matrix)
    matrix = _balance_matrix(matrix, scale)
    random_rows = _create_random_rows(size)
    basis = np.empty((max_steps + 2, size))
    basis[0] = scale / np.sqrt(scale @ scale)
    basis[1] = random_rows[0] - (random_rows[0] @ basis[0]) * basis[0]
    basis[1] /= np.sqrt(basis[1] @ basis[1])
    projection = np.zeros((max_steps + 1, max_steps + 2))

    completed_steps = 0
    steps = max_steps if max_steps < 2 * _MIN_STEPS else _MIN_STEPS + count
    while completed_steps < steps:
        _extend_arnoldi(matrix, basis, projection, random_rows, completed_steps + 1, steps + 1)
        completed_steps = steps
        hessenberg = np.ascontiguousarray(projection[1 : steps + 1, 1 : steps + 1].T)
        subdiagonal = projection.diagonal(1)[1 : steps + 1]
        values, is_leading = _select_ritz_values(hessenberg, count - 1, include_extremal)
        vectors = _compute_eigenvectors(hessenberg, values)
        residuals = subdiagonal[-1] * np.abs(vectors[:, -1])
        moduli = np.maximum(np.abs(values), _MIN_MODULUS)
        residual_ratios = residuals / np.where(is_leading, _LEADING_ATOL, _EXTREMAL_ATOL)
        if residual_ratios.max() > 1:
            # Each step reduces a residual by about the subdiagonal entry over the eigenvalue.
            log_rates = np.log(np.maximum(moduli / subdiagonal[-4:].mean(), 1.01))
            missing_steps = int((np.log(np.maximum(residual_ratios, 1)) / log_rates).max())
            steps = min(steps + min(missing_steps + 2, 3 * steps // 2), max_steps)
            continue

        tail_norms = np.zeros(values.size)  # Bounds on ‖B (λ − C)⁻¹‖.
        if steps < size - 1:
            if moduli.min() == _MIN_MODULUS:
                return None
            cutoff, start = moduli[is_leading].min(), random_rows[-1]
            accurate_basis = basis[: 1 + _count_accurate_vectors(subdiagonal, cutoff)]
            if not _iterate_deflated(matrix, accurate_basis, start, cutoff, _MISS_PROBABILITY).size:
                return None
            couplings = _iterate_deflated(matrix, basis[: steps + 1], start, moduli.min(), 0.1)
            if not couplings.size:
                return None
            tail_norms = moduli[:, None] ** -np.arange(1.0, couplings.size + 1) @ couplings
        residuals += ROUNDING_ERROR * np.abs(projection).max()
        errors = _bound_errors(hessenberg, values, vectors, residuals, tail_norms)
        is_accurate = errors < np.where(is_leading, _MAX_LEADING_ERROR, _MAX_EXTREMAL_ERROR)
        return HessenbergEigensolver(values, errors) if is_accurate.all() else None
    return None


@cache
def _create_random_rows(size: int) -> Floats:
    return np.random.default_rng(0).standard_normal((min(size, _MAX_STEPS) + 2, size))


def _select_ritz_values(
    hessenberg: Floats, count: int, include_extremal: bool
) -> tuple[Complexes, Booleans]:
    """Return the required eigenvalues, and a mask of the `count` leading ones among them."""
    values = np.linalg.eigvals(hessenberg).astype(complex)
    moduli = np.abs(values)
    is_required = is_leading = moduli >= np.sort(moduli)[-count]
    if include_extremal:
        is_required = is_leading | (values.real == values.real.max())
        is_required[select_leftmost_indices(values)] = True
    return values[is_required], is_leading[is_required]


def _count_accurate_vectors(subdiagonal: Floats, cutoff: float) -> int:
    """Count the basis vectors before rounding errors can grow into a repeat's eigenvector."""
    indices = np.flatnonzero(np.cumprod(subdiagonal / cutoff) < 1e-10)
    return int(min(3 * subdiagonal.size // 4, indices[0] + 1 if indices.size else subdiagonal.size))


def _bound_errors(
    hessenberg: Floats, values: Complexes, right: Complexes, residuals: Floats, tail_norms: Floats
) -> Floats:
    """Return the residuals times bounds on the condition numbers; ∞ if possibly defective."""
    left = _compute_eigenvectors(np.ascontiguousarray(hessenberg.T[::-1, ::-1]), values)[:, ::-1]
    defects = np.abs([right @ hessenberg.T, left @ hessenberg] - values[:, None] * [right, left])
    cosines = np.maximum(np.abs((left * right).sum(axis=1)), 1e-100)
    residuals = residuals + ROUNDING_ERROR + np.sqrt((defects**2).sum(axis=(0, 2)))
    errors = 4 * residuals * (1 + tail_norms) / cosines
    separations = (np.abs(values[:, None] - values) + np.eye(values.size)).min(axis=1)
    return np.where(separations > 100 * errors, errors, np.inf)


@numba.njit(cache=True, fastmath=_FASTMATH_FLAGS)
def _balance_matrix(matrix: Floats, scale: Floats) -> Floats:
    """Return D P D⁻¹, without the negligible entries that would lead to subnormal numbers."""
    result, inverse = np.empty_like(matrix), 1 / scale
    for row in range(scale.size):
        for column in range(scale.size):
            value = matrix[row, column] * (scale[row] * inverse[column])
            result[row, column] = value if value > 1e-60 else 0.0
    return result


@numba.njit(cache=True, fastmath=_FASTMATH_FLAGS)
def _orthogonalize_vector(basis: Floats, vector: Floats, coefficients: Floats) -> float:
    """Run modified Gram-Schmidt in place, adding to `coefficients`. Return the remaining norm."""
    for row in range(len(basis)):
        coefficient = 0.0
        for index in range(vector.size):
            coefficient += basis[row, index] * vector[index]
        for index in range(vector.size):
            vector[index] -= coefficient * basis[row, index]
        coefficients[row] += coefficient
    return math.sqrt(np.dot(vector, vector))


@numba.njit(cache=True)
def _extend_arnoldi(
    matrix: Floats, basis: Floats, projection: Floats, random_rows: Floats, start: int, stop: int
) -> None:
    """Compute A·basis[j] = Σ projection[j, i] basis[i], for j in ``range(start, stop)``.

    After a breakdown at step j, the basis continues with ``random_rows[j]``.
    """
    for step in range(start, stop):
        previous, vector = basis[: step + 1], basis[step + 1]
        np.dot(matrix, basis[step], vector)
        _orthogonalize_vector(previous, vector, projection[step])
        norm = _orthogonalize_vector(previous, vector, projection[step])
        if norm > EPSILON:
            projection[step, step + 1] = norm
        elif step + 1 < vector.size:
            for index in range(vector.size):
                vector[index] = random_rows[step, index]
            for _ in range(2):
                norm = _orthogonalize_vector(previous, vector, np.zeros(step + 1))
        for index in range(vector.size):
            vector[index] /= max(norm, EPSILON)


@numba.njit(cache=True)
def _iterate_deflated(
    matrix: Floats, basis: Floats, start: Floats, rate: float, threshold: float
) -> Floats:
    """Run power iteration orthogonally to `basis`; return each product's norm within `basis`.

    Stops once the iterate's norm is below ``threshold · rate^steps``. Returns an empty array if
    that takes more than `_MAX_POWER_STEPS`.
    """
    vector, couplings = start.copy(), np.empty(_MAX_POWER_STEPS)
    _orthogonalize_vector(basis, vector, np.zeros(len(basis)))
    for step in range(couplings.size):
        vector = np.dot(matrix, vector)
        coefficients = np.zeros(len(basis))
        norm = _orthogonalize_vector(basis, vector, coefficients)
        couplings[step] = math.sqrt(np.dot(coefficients, coefficients))
        threshold *= rate
        if norm < threshold:
            return couplings[: step + 1]
    return couplings[:0]


@numba.njit(cache=True, fastmath=_FASTMATH_FLAGS)
def _compute_eigenvectors(hessenberg: Floats, values: Complexes) -> Complexes:
    """Return a unit right eigenvector for each eigenvalue, by one step of inverse iteration."""
    size = len(hessenberg)
    vectors = np.empty((values.size, size), np.complex128)
    upper, solution = np.empty((size, size), np.complex128), np.empty(size, np.complex128)
    for index in range(values.size):
        for row in range(size):  # Gaussian elimination with partial pivoting.
            current = upper[row]
            for column in range(max(row - 1, 0), size):
                current[column] = hessenberg[row, column]
            current[row] -= values[index]
            if row and current[row - 1] != 0:
                previous = upper[row - 1]
                if abs(current[row - 1]) > abs(previous[row - 1]):
                    for column in range(row - 1, size):
                        previous[column], current[column] = current[column], previous[column]
                factor = current[row - 1] / previous[row - 1]
                for column in range(row, size):
                    current[column] -= factor * previous[column]
        squared_norm, rhs = 0.0, 1.0
        for row in range(size - 1, -1, -1):  # Back substitution, rescaled to avoid overflow.
            total, pivot = rhs + 0j, upper[row, row]
            for column in range(row + 1, size):
                total -= upper[row, column] * solution[column]
            solution[row] = total / (pivot if abs(pivot) > EPSILON**2 else EPSILON**2 + 0j)
            squared_norm += solution[row].real ** 2 + solution[row].imag ** 2
            if squared_norm > 1e100:
                for column in range(row, size):
                    solution[column] *= 1e-50
                squared_norm *= 1e-100
                rhs *= 1e-50
        for column in range(size):
            vectors[index, column] = solution[column] * (1 / math.sqrt(squared_norm))
    return vectors
