"""All eigenvalues of a dense matrix, by LAPACK.

With `uses_spin_flip`, the matrix is invariant under reversing the order of the states, and is split
into blocks for even and odd vectors.
"""

from abc import ABC, abstractmethod

import numpy as np

from ...arrays import Complexes, Floats, Integers
from ...runtime.communicator import Communicator
from ...runtime.memory import check_memory
from .estimates import (
    ROUNDING_ERROR,
    Eigenpairs,
    EigenvalueEstimates,
    compute_balancing,
    estimate_errors,
    select_first_indices,
    select_leftmost_indices,
)


class PrecomputedEigensolver(ABC):
    """An `Eigensolver` whose `values` include every eigenvalue that may be requested."""

    name = "lapack"
    values: Complexes

    def compute_leading(self, count: int) -> EigenvalueEstimates:
        return self._estimate_errors(select_first_indices(self.values, "modulus", count))

    def compute_rightmost(self) -> EigenvalueEstimates:
        return self._estimate_errors(select_first_indices(self.values, "rightmost", 3)[:3])

    def compute_leftmost(self) -> EigenvalueEstimates:
        return self._estimate_errors(select_leftmost_indices(self.values))

    @abstractmethod
    def _estimate_errors(self, indices: Integers) -> EigenvalueEstimates: ...


class DenseEigensolver(PrecomputedEigensolver):
    """The eigenvalues of a nonsymmetric matrix, which is stochastic unless `is_balanced`."""

    def __init__(
        self, matrix: Floats, uses_spin_flip: bool = False, is_balanced: bool = False
    ) -> None:
        scale = np.ones(len(matrix)) if is_balanced else compute_dense_balancing(matrix)
        self.matrix = scale[:, None] * _remove_one_way_transitions(matrix) / scale
        self.values, self.vectors = _compute_all_eigenpairs(self.matrix, uses_spin_flip)
        left_pairs = _compute_all_eigenpairs(self.matrix.T, uses_spin_flip)
        left_blocks = (np.split(array, 2 if uses_spin_flip else 1) for array in left_pairs)
        self._left_pairs_by_block = list(zip(*left_blocks, strict=True))

    def compute_leading(self, count: int) -> EigenvalueEstimates:
        # Include one more, whose error may be large enough to change the order.
        return self._estimate_errors(np.argsort(-np.abs(self.values), kind="stable")[: count + 1])

    def compute_outermost(self) -> Complexes:
        return self.values

    def _estimate_errors(self, indices: Integers) -> EigenvalueEstimates:
        values, vectors = self.values[indices], self.vectors[indices]
        residuals = np.linalg.norm(vectors @ self.matrix.T - values[:, None] * vectors, axis=1)
        errors, outer_bounds = np.empty((2, indices.size))
        # An even eigenvector must not be matched with an odd one of the same eigenvalue.
        for block, left_pairs in enumerate(self._left_pairs_by_block):
            mask = indices // left_pairs[0].size == block
            right_pairs = values[mask], vectors[mask]
            estimates = estimate_errors(right_pairs, residuals[mask], left_pairs, Communicator())
            errors[mask], outer_bounds[mask] = estimates.errors, estimates.outer_bounds
        return EigenvalueEstimates(values, errors, outer_bounds)


class SymmetricEigensolver(PrecomputedEigensolver):
    """The eigenvalues of a matrix within `perturbation` of a symmetric one."""

    def __init__(self, matrix: Floats, perturbation: float, uses_spin_flip: bool = False) -> None:
        blocks = _split_into_blocks(matrix, uses_spin_flip)
        self.values = np.linalg.eigvalsh(blocks).ravel().astype(complex)
        self._error = 4 * ROUNDING_ERROR + perturbation

    def _estimate_errors(self, indices: Integers) -> EigenvalueEstimates:
        errors = np.full(indices.size, self._error)
        return EigenvalueEstimates(self.values[indices], errors, errors)


def check_dense_memory(comm: Communicator, state_count: int) -> None:
    """Raise `TooLarge` unless a `DenseEigensolver` fits on every rank. Collective."""
    operation = f"a dense eigensolve of {state_count} states"
    check_memory(comm, 96.0 * state_count**2, operation, "lower k")


def compute_dense_balancing(matrix: Floats) -> Floats:
    """Return D for the stochastic `matrix`; see `compute_balancing`."""
    size = len(matrix)
    return compute_balancing(lambda vector: vector @ matrix, np.full(size, 1 / size), size)


def _remove_one_way_transitions(matrix: Floats) -> Floats:
    """Return `matrix` without the transitions between strongly connected components.

    They change no eigenvalue, but may make some defective.
    """
    if matrix.all():
        return matrix
    from scipy.sparse.csgraph import connected_components

    _, labels = connected_components(matrix != 0, connection="strong")
    return matrix * (labels[:, None] == labels)


def _split_into_blocks(matrix: Floats, uses_spin_flip: bool) -> Floats:
    """Return a stack of `matrix`, or of its action on the first half of even and odd vectors."""
    if not uses_spin_flip:
        return matrix[None]
    left, right = np.hsplit(matrix[: len(matrix) // 2], 2)
    return np.array([left + right[:, ::-1], left - right[:, ::-1]])


def _compute_all_eigenpairs(matrix: Floats, uses_spin_flip: bool) -> Eigenpairs:
    values, columns = np.linalg.eig(_split_into_blocks(matrix, uses_spin_flip))
    rows = columns.mT.astype(complex)
    if uses_spin_flip:
        rows = np.concatenate([rows, [rows[0, :, ::-1], -rows[1, :, ::-1]]], axis=2) / np.sqrt(2)
    return values.ravel().astype(complex), rows.reshape(matrix.shape)
