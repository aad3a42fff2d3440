"""The outermost eigenvalues of an operator, with multiplicities, by Krylov methods."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from ...arrays import Complexes, Floats, combine_rows
from ...linalg.arithmetic import REDUCED_PRECISION
from ...linalg.eigenproblem import Eigenproblem, Which, compute_sort_key
from ...linalg.eigensolvers import compute_eigenpairs, get_solver_name
from ...linalg.partition import Partition
from ...operators import base
from ..checkpoint_entry import CheckpointEntry
from ..monitor import ProgressMonitor
from .estimates import (
    MAX_ERROR,
    MIN_WEIGHT,
    ROUNDING_ERROR,
    Eigenpairs,
    EigenvalueEstimates,
    Product,
    compute_balancing,
    estimate_errors,
    estimate_simple_errors,
    select_first_indices,
    select_leftmost_indices,
)

Subspace = tuple[Floats, int]  # A basis, and how many of its eigenvalues are valid results.
_LOOSE_ATOL, _SINGLE_PRECISION_ATOL = 1e-4, 1e-6
_MAX_EXTREMAL_COUNT = 24  # The limit on additional eigenvalues in a search for the extremal ones.
# Smaller eigenvalues may depend on states that single precision drops.
_MIN_SINGLE_PRECISION_MODULUS = 0.05
_RANK_TOLERANCE = 1e-7  # The norm below which a projected unit vector is linearly dependent.


def fits_krylov_solver(eigenvalue_count: int, state_count: int) -> bool:
    """Return whether the Krylov basis would be much smaller than the state space."""
    return 4 * eigenvalue_count + 8 <= state_count


class BalancedOperator:
    """D P D⁻¹, where D² is the stationary distribution or an approximation. Collective.

    `scale` is D. A `basis` has real orthonormal rows, which are distributed vectors.
    """

    def __init__(self, operator: base.Operator, monitor: ProgressMonitor) -> None:
        self.operator = operator
        self.comm = operator.comm
        self.monitor = monitor
        self.is_symmetric = False
        if (log_weights := operator.compute_log_reversible_weights()) is not None:
            log_weights = log_weights - self.comm.max_entry(log_weights)
            self.is_symmetric = self.comm.max_entry(-log_weights) < -np.log(MIN_WEIGHT)
            self.scale = np.exp(log_weights / 2)
        if not self.is_symmetric:
            # In double precision, or a checkpoint's vectors would depend on the rank count.
            uniform = operator.layout.create_full(1 / operator.size)
            self.scale = compute_balancing(operator.rmatvec, uniform, operator.size)
        # Single precision drops the least probable states. Those have no slow mode if a few steps
        # have emptied them, but under the exact stationary distribution they may.
        min_scale = -self.comm.max_entry(-self.scale) if self.is_symmetric else np.inf
        self._allows_single_precision = (
            min_scale > 1e6 * base.SINGLE_PRECISION_FLOOR
            and operator.cost_model.reduced_precision_error <= base.SINGLE_PRECISION_ERROR
            and not operator.cost_model.always_excludes_dominant  # That omits part of P.
        )

    def matvec(self, vector: Floats) -> Floats:
        self.monitor.record_product()
        return self.scale * self.operator.matvec(vector / self.scale)

    def rmatvec(self, vector: Floats) -> Floats:
        self.monitor.record_product()
        return self.operator.rmatvec(vector * self.scale) / self.scale

    def rmatvec_single(self, vector: Floats) -> Floats:
        """As `rmatvec`, in single precision if the operator allows it."""
        if not self._allows_single_precision:
            return self.rmatvec(vector)
        self.monitor.record_product()
        vector = vector * self.scale
        norm = self.comm.max_entry(np.abs(vector)) or 1.0
        return self._single_product(vector / norm).combine_blocks(np.ones(1)) * norm / self.scale

    def compute_ritz_pairs(self, basis: Floats) -> tuple[Complexes, Complexes, Floats]:
        """Return the eigenvalues in an invariant subspace, their vectors and residual norms."""
        products = np.vstack([basis[:0], *(self.matvec(row) for row in basis)])
        projection = self.comm.sum(basis @ products.T)
        pairs = np.linalg.eigh(projection) if self.is_symmetric else np.linalg.eig(projection)
        values, coefficients = pairs[0], pairs[1].astype(complex).T
        vectors: Any = combine_rows(coefficients, basis)
        scaled_vectors = self.comm.xp.asarray(values[:, None]) * vectors
        squares = np.abs(combine_rows(coefficients, products) - scaled_vectors) ** 2
        return values.astype(complex), vectors, np.sqrt(self.comm.sum(squares.sum(axis=1)))

    def build_basis(self, vectors: Complexes, basis: Floats | None = None) -> Floats:
        """Return `basis`, by default empty, extended to span `vectors`."""
        basis = self.comm.xp.empty((0, self.scale.size)) if basis is None else basis
        for vector in (*vectors.real, *vectors.imag):
            remainder = self.project_out(basis, self.project_out(basis, vector))
            if (norm := np.sqrt(self.comm.sum(remainder @ remainder))) > _RANK_TOLERANCE:
                basis = np.vstack([basis, remainder / norm])
        return basis

    def project_out(self, basis: Floats, vector: Floats) -> Floats:
        return vector - combine_rows(self.comm.sum(basis @ vector), basis)

    def deflate_product(self, basis: Floats, product: Product) -> Product:
        """Return `product` with `basis` projected out of its input and its output."""
        return lambda vector: self.project_out(basis, product(self.project_out(basis, vector)))

    @cached_property
    def unit_eigenspace(self) -> Floats:
        """The right eigenvector of the eigenvalue 1 as a basis; empty if P is not stochastic."""
        return self.build_basis(self.scale[None].astype(complex))

    @cached_property
    def _single_product(self) -> base.PartitionedProduct:
        partition = Partition.create_trivial(self.operator.layout)
        return self.operator.prepare_partitioned_product(partition, REDUCED_PRECISION)


class KrylovEigensolver:
    """An `Eigensolver` for a few eigenvalues of `matrix`. All methods are collective.

    With `include_extremal`, the solve for the leading eigenvalues continues for a limited number of
    products, in case the rightmost and leftmost eigenvalues converge too.
    """

    def __init__(self, matrix: BalancedOperator, include_extremal: bool = False) -> None:
        self.matrix = matrix
        self.include_extremal = include_extremal
        self.name = get_solver_name(matrix.comm)
        self._next_seed = 0
        self._history: list[bytes] = []  # Each solve's eigenvalues, on which the next may depend.
        # All eigenpairs above some modulus, each at least once, if `compute_leading` verified that.
        self._outer_pairs = np.empty(0, dtype=complex), np.empty((0, 0), dtype=complex)

    def compute_leading(self, count: int) -> EigenvalueEstimates:
        problem = self._create_problem("modulus", count, 1e-11)
        if self.name == "slepc" and not self.matrix.is_symmetric:  # Only this solver can continue.
            stopping_test = self._create_stopping_test(count)
            problem = replace(
                problem, is_sufficient=stopping_test, basis_size=problem.basis_size + 20
            )
        return self._solve_or_bound(problem, self._find_leading_subspace)

    def compute_rightmost(self) -> EigenvalueEstimates:
        problem = self._create_problem("rightmost", 1 + len(self.matrix.unit_eigenspace), 1e-10)
        return self._solve_or_bound(problem, self._find_rightmost_subspace)

    def compute_leftmost(self) -> EigenvalueEstimates:
        problem = replace(self._create_problem("leftmost", 1, 1e-9), max_stalled_restarts=8)
        return self._solve_or_bound(problem, self._find_leftmost_subspace)

    def compute_outermost(self) -> Complexes | None:
        """Return the eigenvalues near the unit circle, each cluster at least once, or None."""
        for count in (8, 32):
            if not fits_krylov_solver(count, self.matrix.operator.size):
                break
            problem = self._create_problem("modulus", count, 1e-6)
            values, _ = self._solve_eigenproblem(replace(problem, max_stalled_restarts=2))
            if values.size and abs(values[-1]) < 1 - 1e-2:
                return values
            if values.size < count:
                break
        return None

    def _create_problem(self, which: Which, count: int, atol: float) -> Eigenproblem:
        return Eigenproblem(
            self.matrix.matvec,
            self.matrix.operator.layout,
            self._create_start_vector(),
            which,
            atol,
            count,
            basis_size=2 * count + 28,
            max_stalled_restarts=15,
            is_symmetric=self.matrix.is_symmetric,
        )

    def _create_start_vector(self) -> Floats:
        # A repeated eigenvalue requires a new start vector. A resumed run must use the same seeds.
        self._next_seed += 1
        return self.matrix.operator.layout.create_random(seed=self._next_seed - 1)

    def _create_stopping_test(self, count: int) -> Callable[[Complexes], bool]:
        """Return the test that stops a solve which continues past `count` eigenvalues.

        One more eigenvalue costs a few products, whereas a separate solve costs over 100.
        """
        monitor = self.matrix.monitor
        initial_product_count = monitor.product_count
        max_product_count = 0.0

        def should_stop(values: Complexes) -> bool:
            nonlocal max_product_count
            product_count = monitor.product_count - initial_product_count
            if not max_product_count:
                max_product_count = 1.5 * product_count
            if product_count >= max_product_count or values.size >= count + _MAX_EXTREMAL_COUNT:
                return True
            moduli = np.sort(np.abs(values))
            if moduli[-count] - moduli[0] <= 100 * _LOOSE_ATOL:  # Too close to rule out repeats.
                return False
            is_left_done = _has_real_eigenvalue(values, -1) or values.real.min() > -moduli[0] / 2
            return not self.include_extremal or (is_left_done and _has_real_eigenvalue(values, 1))

        return should_stop

    def _solve_eigenproblem(self, problem: Eigenproblem) -> Eigenpairs:
        """Solve `problem`, unless a checkpoint holds eigenpairs that pass a residual test."""
        options = problem.which, problem.count, problem.atol, problem.basis_size
        options_key = "eigenpairs", *options, problem.max_stalled_restarts, *self._history
        entry = CheckpointEntry(self.matrix.monitor, self.matrix.operator, *options_key)
        if state := entry.saved_state:
            values = np.array(state.numbers["real"]) + 1j * np.array(state.numbers["imaginary"])
            rows = np.vstack([problem.start[None][:0], *state.vectors])
            real_rows, imaginary_rows = rows.reshape(2, values.size, problem.start.size)
            vectors = real_rows + 1j * imaginary_rows
        if not state or not _has_small_residuals(problem, values, vectors):
            values, vectors = compute_eigenpairs(problem)
            real, imaginary = values.real.tolist(), values.imag.tolist()
            entry.save_state(*vectors.real, *vectors.imag, real=real, imaginary=imaginary)
        self._history.append((values + 0j).tobytes())  # Adding 0 removes −0.
        return values, vectors

    def _solve_or_bound(
        self, problem: Eigenproblem, find_subspace: Callable[[Eigenproblem], Subspace]
    ) -> EigenvalueEstimates:
        """Solve `problem`; if too few eigenvalues converge, bound them with a loose tolerance."""
        min_count = min(problem.count, 2)
        estimates = self._estimate_eigenvalues(problem, *find_subspace(problem))
        if estimates.values.size >= min_count:
            return estimates
        problem = replace(problem, count=min_count, atol=_LOOSE_ATOL, is_sufficient=None)
        estimates = self._estimate_eigenvalues(problem, *find_subspace(problem))
        # Such a Ritz value is an average over a cluster, whose edge lies further out.
        return replace(estimates, outer_bounds=np.maximum(estimates.outer_bounds, 30 * _LOOSE_ATOL))

    def _find_leading_subspace(self, problem: Eigenproblem) -> Subspace:
        """Deflate and restart until no larger eigenvalue appears.

        A Krylov space contains only one vector of each eigenspace, so one solve misses repeats.
        """
        matrix = self.matrix
        values, vectors = self._solve_eigenproblem(problem)
        count = min(problem.count, values.size)
        # Deflating additional eigenvalues widens the margin below the cutoff.
        deflated, basis = matrix.build_basis(vectors), matrix.build_basis(vectors[: count + 1])
        while count:
            cutoff = np.sort(np.abs(values))[-count] + 10 * problem.atol
            start = matrix.project_out(deflated, self._create_start_vector())
            restarted = replace(problem, start=start, count=1, is_sufficient=None)
            atol = min(max((cutoff - np.abs(values).min()) / 100, _LOOSE_ATOL), 30 * _LOOSE_ATOL)
            product = matrix.deflate_product(deflated, matrix.rmatvec_single)
            probes, _ = self._solve_eigenproblem(
                replace(restarted, apply=product, atol=atol, basis_size=20)
            )
            if probes.size and abs(probes[0]) < cutoff - 90 * atol:
                has_all_vectors = count == problem.count and len(vectors) == len(values)
                if problem.atol < _LOOSE_ATOL and has_all_vectors:
                    self._outer_pairs = values, vectors
                break
            product = matrix.deflate_product(deflated, matrix.matvec)
            new_values, new_vectors = self._solve_eigenproblem(replace(restarted, apply=product))
            if not new_values.size:  # Accept only eigenvalues above a bound on the others.
                bound = abs(probes[0]) + 10 * atol if probes.size else 1.0
                return basis, min(count, int((np.abs(values) > bound).sum()))
            larger_indices = np.flatnonzero(np.abs(new_values) > cutoff)[: count + 1]
            extended = matrix.build_basis(new_vectors[larger_indices], deflated)
            if len(extended) == len(deflated):
                break
            values = np.append(values, new_values[larger_indices])
            basis = deflated = extended
        return basis, count

    def _find_rightmost_subspace(self, problem: Eigenproblem) -> Subspace:
        """Shift the eigenvalue 1 to −1, or it would mask another within rounding error of it."""
        matrix, unit_basis = self.matrix, self.matrix.unit_eigenspace

        def apply_shifted(basis: Floats, vector: Floats) -> Floats:
            remainder = matrix.project_out(basis, vector)
            return matrix.project_out(basis, matrix.matvec(remainder)) - (vector - remainder)

        values, vectors = self._outer_pairs
        if len(unit_basis) and _has_real_eigenvalue(values, 1):
            return matrix.build_basis(vectors[np.argsort(values.real)[-2:-1]], unit_basis), 2
        shifted = replace(problem, apply=partial(apply_shifted, unit_basis), count=1)
        values, vectors = self._solve_eigenproblem(shifted)
        basis = matrix.build_basis(vectors[:2], unit_basis)
        if not values.size or not values[0].imag or problem.atol >= _LOOSE_ATOL:
            return basis, problem.count if values.size else 0

        # On a nearly vertical line the outer eigenvalues converge first, rightmost or not. So
        # deflate them until the next has a clearly smaller real part.
        cutoff = values[0].real - (1 - values[0].real) / 100 - 10 * _LOOSE_ATOL
        for _ in range(_MAX_EXTREMAL_COUNT // 2):
            start = matrix.project_out(basis, self._create_start_vector())
            shifted = replace(shifted, apply=partial(apply_shifted, basis), start=start)
            for atol in (_LOOSE_ATOL, problem.atol):
                values, vectors = self._solve_eigenproblem(replace(shifted, atol=atol))
                if values.size and values[0].real < cutoff:
                    return basis, problem.count
            if not values.size:
                break
            basis = matrix.build_basis(vectors[values.real >= cutoff], basis)
        return unit_basis, 0

    def _find_leftmost_subspace(self, problem: Eigenproblem) -> Subspace:
        def should_stop(values: Complexes) -> bool:
            return bool((values.imag == 0).any() or values.size >= _MAX_EXTREMAL_COUNT)

        values, vectors = self._outer_pairs
        if not _has_real_eigenvalue(values, -1):
            enlarged = replace(
                problem, basis_size=2 * _MAX_EXTREMAL_COUNT + 40, is_sufficient=should_stop
            )
            has_complex_on_left = (values.imag[values.real < 0] != 0).any()
            values, vectors = self._solve_eigenproblem(enlarged if has_complex_on_left else problem)
            for count in (8, _MAX_EXTREMAL_COUNT):
                if not values.size or should_stop(values):
                    break
                new_values, new_vectors = self._solve_eigenproblem(replace(enlarged, count=count))
                if self.name == "scipy" and new_values.size < count:
                    break  # ARPACK's partial results skip eigenvalues.
                if new_values.size > values.size:
                    values, vectors = new_values, new_vectors
        indices = select_leftmost_indices(values)
        return self.matrix.build_basis(vectors[indices]), indices.size

    def _estimate_eigenvalues(
        self, problem: Eigenproblem, basis: Floats, count: int
    ) -> EigenvalueEstimates:
        """Return the first `count` eigenvalues in the invariant subspace `basis`, with errors."""
        matrix = self.matrix
        values, vectors, residuals = matrix.compute_ritz_pairs(basis)
        order = select_first_indices(values, problem.which, count)
        values, vectors, residuals = values[order], vectors[order], residuals[order]
        if matrix.is_symmetric or not values.size:
            errors = 4 * (residuals + ROUNDING_ERROR)
            return EigenvalueEstimates(values, errors, errors)

        is_unmatched = np.ones(values.size, dtype=bool)
        left_count = _count_distinct(values, problem.atol)

        def solve_transposed(product: Product, deflated: Floats, atol: float) -> Eigenpairs:
            # This start has a component along a left vector for each right one, even for repeats.
            weights = np.random.default_rng(0).uniform(1, 2, (2, values.size)) * is_unmatched
            start = combine_rows(weights[0], vectors.real) + combine_rows(weights[1], vectors.imag)
            transposed = replace(
                self._create_problem(problem.which, left_count, atol),
                apply=matrix.deflate_product(deflated, product),
                start=matrix.project_out(deflated, start),
                basis_size=max(2 * left_count + 28, 4 * left_count),
                max_stalled_restarts=problem.max_stalled_restarts,
            )
            return self._solve_eigenproblem(transposed)

        right_pairs = values, vectors
        is_simple = _count_distinct(values, 1e3 * _SINGLE_PRECISION_ATOL) == values.size
        if (
            problem.atol < _LOOSE_ATOL
            and is_simple
            and np.abs(values).min() > _MIN_SINGLE_PRECISION_MODULUS
        ):
            # Left vectors are orthogonal to the other right ones; deflating those saves products.
            outer_values, outer_vectors = self._outer_pairs
            is_other = np.abs(outer_values[:, None] - values).min(axis=1) > _LOOSE_ATOL
            deflated = matrix.build_basis(outer_vectors[is_other])
            left_pairs = solve_transposed(matrix.rmatvec_single, deflated, _SINGLE_PRECISION_ATOL)
            if result := estimate_simple_errors(
                right_pairs, residuals, left_pairs, _SINGLE_PRECISION_ATOL, matrix.comm
            ):
                return result

        left_pairs = np.empty(0, dtype=complex), vectors[:0]
        for _ in range(2):
            new_values, new_vectors = solve_transposed(matrix.rmatvec, basis[:0], problem.atol)
            left_pairs = (
                np.append(left_pairs[0], new_values),
                np.vstack([left_pairs[1], new_vectors]),
            )
            # Rounding errors may introduce repeats, which displace the last eigenvalues.
            last_key = compute_sort_key(new_values, problem.which).max(initial=-np.inf)
            is_unmatched = (
                np.abs(values[:, None] - left_pairs[0]).min(axis=1, initial=1) > MAX_ERROR
            )
            is_unmatched &= compute_sort_key(values, problem.which) > last_key - MAX_ERROR
            if new_values.size < left_count or not is_unmatched.any():
                break
            left_count = values.size + 2
        return estimate_errors(right_pairs, residuals, left_pairs, matrix.comm)


def _has_real_eigenvalue(values: Complexes, sign: int) -> bool:
    """Return whether `values` contain 1 exactly once, and another real value of this `sign`."""
    is_one = np.abs(values - 1) < MAX_ERROR
    is_match = (values.imag == 0) & (sign * values.real > 0) & ~is_one
    return bool(is_one.sum() == 1 and is_match.any())


def _count_distinct(values: Complexes, atol: float) -> int:
    return int((~np.tril(np.abs(values[:, None] - values) < atol, -1).any(axis=1)).sum())


def _has_small_residuals(problem: Eigenproblem, values: Complexes, vectors: Complexes) -> bool:
    """Return whether all residuals of the eigenpairs are below 4·`problem.atol`. Collective."""
    for value, vector in zip(values, vectors, strict=True):
        # One product per vector: its conjugate tests the other part.
        get_part = np.imag if value.imag < 0 else np.real
        residual = problem.apply(get_part(vector).copy()) - get_part(value * vector)
        if not problem.layout.comm.sum(residual @ residual) < (4 * problem.atol) ** 2:
            return False
    return True
