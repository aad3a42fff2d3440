"""The spectrum of one sector of a network with exchangeable units. All solves are collective.

A sector's block A = diag(r) Q + diag(s) has the eigenvalues of sign(r) √|r| Q √|r| + diag(s).
Balancing Q makes that matrix as nearly normal as Q, and symmetric if Q is reversible and r has one
sign. A sector's `Spectrum` is that of diag(1, A).
"""

from dataclasses import replace
from functools import cache, cached_property, partial

import numpy as np

from ...arrays import Floats
from ...linalg.gth import compute_log_stationary
from ...operators.populations.count_operator import CountOperator
from ...operators.populations.sectors import PairCounts, SectorMatrix, Sectors, build_count_operator
from ...planning import build_spectrum_requirements
from ...runtime.communicator import Communicator
from ...runtime.memory import check_memory
from ..monitor import ProgressMonitor
from .dense import (
    DenseEigensolver,
    PrecomputedEigensolver,
    SymmetricEigensolver,
    check_dense_memory,
)
from .estimates import Eigensolver, EigenvalueEstimates
from .krylov import BalancedOperator, KrylovEigensolver, fits_krylov_solver
from .operator_spectrum import MAX_DENSE_STATES, DenseFallback, solve_operator_spectrum
from .result import Range, Spectrum
from .squaring import compute_gap_range
from .summary import build_spectrum
from .tiny_gaps import widen_cluster_ranges

METHOD = "populations"
_MAX_ASYMMETRY = 1e-10  # The Frobenius norm of B − Bᵀ up to which B is solved as symmetric.
# Above these sizes, a Krylov solve of a block is faster than LAPACK.
_MAX_SYMMETRIC_STATES = 1024
_MAX_NONSYMMETRIC_STATES, _MAX_NONSYMMETRIC_EXTREMAL_STATES = 256, 512
# The cost model, in seconds on one core.
_SECONDS_PER_SECTOR = 5e-3
_SYMMETRIC_SECONDS_PER_CUBE, _NONSYMMETRIC_SECONDS_PER_CUBE = 2.5e-10, 5e-9
_SECONDS_PER_STATE, _SECONDS_PER_PRODUCT = 4e-8, 2e-4  # The solver's cost for each product.


class _BalancedSector(BalancedOperator):
    """The balanced block of a sector. All methods are collective."""

    def __init__(self, sector: SectorMatrix, has_one_sign: bool, monitor: ProgressMonitor) -> None:
        super().__init__(sector.operator, monitor)
        self.is_symmetric = self.is_symmetric and has_one_sign
        self._row_scale, self._column_scale = _split_row_factors(sector)
        self._diagonal = sector.diagonal

    def matvec(self, vector: Floats) -> Floats:
        product = super().matvec(self._column_scale * vector)
        return self._row_scale * product + self._diagonal * vector

    def rmatvec(self, vector: Floats) -> Floats:
        product = super().rmatvec(self._row_scale * vector)
        return self._column_scale * product + self._diagonal * vector

    def rmatvec_single(self, vector: Floats) -> Floats:
        """Use double precision: eigenvectors may be supported on states improbable under Q."""
        return self.rmatvec(vector)

    @cached_property
    def unit_eigenspace(self) -> Floats:
        return np.empty((0, self.scale.size))


class _AugmentedEigensolver:
    """The eigenvalues of diag(1, A), so that `build_spectrum` can treat the block A as a chain."""

    def __init__(self, solver: Eigensolver, state_count: int) -> None:
        self._solver = solver
        self._state_count = state_count
        self.name = solver.name

    def compute_leading(self, count: int) -> EigenvalueEstimates:
        return _prepend_unit_eigenvalue(self._solver.compute_leading(count - 1))

    def compute_rightmost(self) -> EigenvalueEstimates:
        return _prepend_unit_eigenvalue(self._solver.compute_rightmost())

    def compute_leftmost(self) -> EigenvalueEstimates:
        estimates = self._solver.compute_leftmost()
        is_complete = estimates.values.size == self._state_count
        return _prepend_unit_eigenvalue(estimates) if is_complete else estimates


def _solve_dense_sector(sector: SectorMatrix) -> PrecomputedEigensolver:
    """Return all eigenvalues of a block that is not distributed."""
    log_matrix = sector.operator.build_log_matrix()
    log_weights = sector.operator.compute_log_reversible_weights()
    if log_weights is None:
        log_weights = compute_log_stationary(log_matrix)
    matrix = np.exp(log_matrix + (log_weights[:, None] - log_weights) / 2)
    row_scale, column_scale = _split_row_factors(sector)
    matrix = row_scale[:, None] * matrix * column_scale + np.diag(sector.diagonal)
    asymmetry = float(np.linalg.norm(matrix - matrix.T))
    if asymmetry < _MAX_ASYMMETRY:
        return SymmetricEigensolver(matrix, asymmetry)
    return DenseEigensolver(matrix, is_balanced=True)


def _split_row_factors(sector: SectorMatrix) -> tuple[Floats, Floats]:
    roots = np.sqrt(np.abs(sector.row_factors))
    return np.sign(sector.row_factors) * roots, roots


def _prepend_unit_eigenvalue(estimates: EigenvalueEstimates) -> EigenvalueEstimates:
    errors, outer_bounds = np.append(0, estimates.errors), np.append(0, estimates.outer_bounds)
    return EigenvalueEstimates(np.append(1, estimates.values), errors, outer_bounds)


def solve_count_chain(
    operator: CountOperator, k: int, include_extremal: bool, monitor: ProgressMonitor
) -> Spectrum:
    """Return the spectrum of a chain of counts, without its other sectors. Collective."""
    build_serial = partial(build_count_operator, operator.network, operator.classes, Communicator())

    def compute_all_eigenvalues() -> PrecomputedEigensolver:
        ones = np.ones(operator.size)
        return _solve_dense_sector(SectorMatrix(build_serial(), ones, np.zeros_like(ones)))

    fallback = None
    if operator.size <= MAX_DENSE_STATES:
        get_log_matrix = cache(lambda: build_serial().build_log_matrix())
        fallback = DenseFallback(get_log_matrix, compute_all_eigenvalues, is_preferred=True)
    spectrum = solve_operator_spectrum(operator, fallback, METHOD, k, include_extremal, monitor)
    return operator.comm.allgather_object(spectrum)[0]


class SectorSolver:
    """Solves the sectors of one network, for a list of `k` eigenvalues of P."""

    def __init__(self, sectors: Sectors, k: int, monitor: ProgressMonitor) -> None:
        self.sectors = sectors
        self.comm = sectors.comm
        self.k = k
        self.monitor = monitor

    def prefers_dense(self, pairs: PairCounts, include_extremal: bool) -> bool:
        """Return whether LAPACK is the first choice for a sector."""
        state_count = self.sectors.count_states(pairs)
        if not fits_krylov_solver(self._count_eigenvalues(pairs), state_count):
            return True
        if self.sectors.is_reversible:
            return state_count <= _MAX_SYMMETRIC_STATES
        if include_extremal:
            return state_count <= _MAX_NONSYMMETRIC_EXTREMAL_STATES
        return state_count <= _MAX_NONSYMMETRIC_STATES

    def estimate_seconds(self, pairs: PairCounts, is_dense: bool) -> float:
        """Return the modelled time of `solve`, which does not depend on the number of ranks."""
        state_count = self.sectors.count_states(pairs)
        if is_dense:
            is_symmetric = self.sectors.is_reversible
            rate = _SYMMETRIC_SECONDS_PER_CUBE if is_symmetric else _NONSYMMETRIC_SECONDS_PER_CUBE
            return _SECONDS_PER_SECTOR + rate * float(state_count) ** 3
        classes = self.sectors.remove_pairs(pairs)
        _, product_seconds, iteration_factor = self.sectors.estimate_costs(classes, Communicator())
        requirements = build_spectrum_requirements(self._count_eigenvalues(pairs))
        product_count = requirements.product_count * iteration_factor
        return product_count * (
            product_seconds + _SECONDS_PER_STATE * state_count + _SECONDS_PER_PRODUCT
        )

    def solve(
        self, pairs: PairCounts, include_extremal: bool, is_dense: bool
    ) -> tuple[Spectrum, float]:
        """Return a sector's spectrum, and a lower bound on 1 − ρ(|A|)."""
        sign = self.sectors.get_sign(pairs)
        sector = self.sectors.build_matrix(pairs, Communicator() if is_dense else self.comm)
        k = self._count_eigenvalues(pairs)
        spectrum = self._solve_matrix(sector, k, sign != 0, include_extremal, is_dense)
        if sign:
            return apply_perron_theorem(spectrum, sign), spectrum.gap_range[0]
        absolute = replace(sector, row_factors=np.abs(sector.row_factors))
        return spectrum, self._solve_matrix(absolute, 1, True, False, is_dense).gap_range[0]

    def solve_by_squaring(self, pairs: PairCounts) -> Range:
        """Return bounds on 1 − ρ(|A|), to high relative accuracy."""
        check_dense_memory(self.comm, self.sectors.count_states(pairs))
        log_matrix = self.sectors.build_absorbing_log_matrix(pairs)
        gap_range = compute_gap_range(log_matrix, self.sectors.relative_error)
        return self.comm.allgather_object(gap_range)[0]

    def solve_split_chain(self, pairs: PairCounts) -> Spectrum:
        """Return the gaps of a Markov chain that has the eigenvalues of all sectors up to `pairs`.

        The resolvent method requires a stochastic operator, which a sector's block is not.
        """
        classes = self.sectors.split_classes(pairs)
        operator_bytes = self.sectors.estimate_costs(classes, self.comm)[0]
        vector_count = build_spectrum_requirements(2).vector_count
        vector_bytes = 8 * vector_count * classes.state_count / self.comm.size
        operation = "a tiny gap of exchangeable units"
        check_memory(self.comm, operator_bytes + vector_bytes, operation, "use fewer units")
        operator = build_count_operator(self.sectors.network, classes, self.comm)
        return solve_count_chain(operator, 2, False, self.monitor)

    def _count_eigenvalues(self, pairs: PairCounts) -> int:
        """Return how many eigenvalues of a sector can be among the first `k` of P."""
        max_count = -(-(self.k - 1) // self.sectors.compute_multiplicity(pairs))
        return min(max_count, self.sectors.count_states(pairs))

    def _solve_matrix(
        self, sector: SectorMatrix, k: int, has_sign: bool, include_extremal: bool, is_dense: bool
    ) -> Spectrum:
        operator = sector.operator
        solver: Eigensolver
        if is_dense:
            check_dense_memory(self.comm, operator.size)
            solver = _solve_dense_sector(sector)
        else:
            solver = KrylovEigensolver(_BalancedSector(sector, has_sign, self.monitor))
        augmented = _AugmentedEigensolver(solver, operator.size)
        spectrum = build_spectrum(augmented, k + 1, operator.size + 1, METHOD, include_extremal)
        return self.comm.allgather_object(widen_cluster_ranges(spectrum))[0]


def apply_perron_theorem(spectrum: Spectrum, sign: int) -> Spectrum:
    """Use that `sign` times the spectral radius is an eigenvalue of a block with that sign."""
    if sign > 0:
        return replace(spectrum, real_gap_range=spectrum.gap_range)
    low, high = spectrum.gap_range
    return replace(spectrum, lowest_range=(low - 1, high - 1))
