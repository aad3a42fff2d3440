"""The aggregation cycle, linearised in relative variables, and linear solves with it."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np

from ...arrays import EPSILON, Floats
from ...linalg.arithmetic import DOUBLE_PRECISION, REDUCED_PRECISION, Arithmetic
from ...linalg.eigenproblem import Eigenproblem
from ...linalg.eigensolvers import compute_eigenpairs
from ...linalg.gth import compute_log_stationary
from ...linalg.partition import Partition
from ...operators.base import SINGLE_PRECISION_ERROR
from .cycle import AggregationCycle, CycleResult

LinearMap = Callable[[Floats], Floats]
_STALLED_RESTARTS = 6
_DAMPING = 0.9  # Single-unit updates have the eigenvalue −1.
_SCALED_RHS = 1e-4  # Keeps the eigenvector near 1, however large a solution the caller accepts.
_MIN_REFINEMENT_GAIN = 10.0


class Linearization:
    """The relative Jacobian J of `cycle`, at the rescaled input of its latest `result`.

    J is applied in reduced precision if `allows_reduced_precision` and the range permits.
    `basis_index` selects from the operator's `basis_sizes`, and grows when a solve fails. All
    methods are collective.
    """

    def __init__(
        self,
        cycle: AggregationCycle,
        result: CycleResult,
        allows_reduced_precision: bool,
        basis_index: int,
    ) -> None:
        self.cycle, self.result, self.basis_index = cycle, result, basis_index
        self.comm, self.layout = cycle.comm, cycle.operator.layout
        self.costs = cycle.operator.cost_model
        self._moments = None
        if allows_reduced_precision and cycle.partition.count == 1:
            self._moments = cycle.parameters.preconditioner
        self.flux = self.layout.map(
            _multiply_logs, result.log_rescaled_input, cycle.log_jump_probability
        )
        self._growth = self.layout.map(
            lambda y, x: np.exp(y - x), result.log_output, result.log_rescaled_input
        )
        self._log_coarse = np.where(np.eye(cycle.partition.count), np.inf, result.log_coarse_matrix)
        log_minimum = min(result.log_min_flux, self._log_coarse.min())
        is_in_range = log_minimum > np.log(self.costs.reduced_precision_floor)
        self._is_reduced = allows_reduced_precision and is_in_range
        self._noise = cycle.estimate_rounding_noise(result)
        self._difference_step = 4 * np.sqrt(self._noise)  # Balances rounding and curvature.

    @property
    def relative_error(self) -> float:
        """The error of an entry of J v, relative to the largest entry of v."""
        if self.cycle.arithmetic.is_log:
            return self._difference_step
        return self.costs.reduced_precision_error if self._is_reduced else self._noise

    @property
    def uses_tensor_cores(self) -> bool:
        return self._is_reduced and self.costs.reduced_precision_error > SINGLE_PRECISION_ERROR

    def solve(self, rhs: Floats, rtol: float, may_enlarge_basis: bool = True) -> Floats | None:
        """Return δ with δ = rhs + J δ to a relative residual `rtol`, or None on stagnation.

        With the cycle's own relative change as `rhs`, the rescaled input times 1 + δ is the
        stationary distribution. `rhs` is overwritten by its deviation from its mean.
        """
        rhs -= self.compute_mean(rhs)
        sizes = self.costs.basis_sizes
        while True:
            size = sizes[self.basis_index]
            if not self.basis_index:  # SLEPc tests for convergence only once its basis is full.
                size = int(np.clip(-1.6 * np.log10(rtol), 5, size))
            # A small basis gains little in each restart, and may be the only one that is tried.
            restart_count = _STALLED_RESTARTS if may_enlarge_basis else 3 * _STALLED_RESTARTS
            solution = self._solve_eigenproblem(rhs, rtol, size, restart_count)
            if solution is not None or not may_enlarge_basis or self.basis_index + 1 == len(sizes):
                return solution
            self.basis_index += 1

    def solve_scaled(
        self, rhs: Floats, atol: float, min_rtol: float = 0.0, may_enlarge_basis: bool = True
    ) -> Floats | None:
        """As `solve`, for `rhs` of any size, to a residual of 2-norm `atol` or else `min_rtol`."""
        rhs -= self.compute_mean(rhs)
        scale = _SCALED_RHS / (self.layout.max(np.abs, rhs) or 1.0)
        rtol = min(atol / (self._compute_norm(rhs) or 1.0), 0.1)
        rhs *= scale
        solution = self.solve(rhs, max(rtol, min_rtol), may_enlarge_basis)
        rhs /= scale
        return None if solution is None else solution / scale

    def solve_accurately(self, rhs: Floats, atol: float) -> tuple[Floats | None, float]:
        """Return δ with a residual of 2-norm `atol`, and the rounding error in each residual entry.

        A solve on tensor cores is refined with residuals in double precision, until that rounding
        error is below `atol` too. `rhs` is overwritten.
        """
        solution: Floats | None = None
        while True:
            min_rtol = self.relative_error / 30 if self.uses_tensor_cores else 0.0
            increment = self.solve_scaled(rhs, atol, min_rtol)
            if increment is None:
                return None, np.inf
            solution = increment if solution is None else solution + increment
            rounding = self.relative_error * self.layout.max(np.abs, increment)
            if not self.uses_tensor_cores:
                return solution, rounding
            norm = self._compute_norm(rhs)
            if max(min_rtol * norm, rounding) <= atol:
                return solution, rounding
            rhs += self.apply_jacobian(increment, is_exact=True)
            rhs -= increment
            self._is_reduced = self._compute_norm(rhs) < norm / _MIN_REFINEMENT_GAIN

    def apply_jacobian(self, vector: Floats, is_exact: bool) -> Floats:
        """Return J v: in double precision if `is_exact`, and otherwise as in `solve`."""
        arithmetic = REDUCED_PRECISION if self._is_reduced and not is_exact else DOUBLE_PRECISION
        return self._apply_derivative(self._build_derivative(arithmetic), vector)

    def _solve_eigenproblem(
        self, rhs: Floats, rtol: float, basis_size: int, max_stalled_restarts: int
    ) -> Floats | None:
        """A cycle ignores scale, so 1 + δ is the fixed point of v ↦ (1 + rhs)⟨v⟩ + J v."""
        cycle, layout = self.cycle, self.layout
        derivative = self._build_derivative(
            REDUCED_PRECISION if self._is_reduced else DOUBLE_PRECISION
        )
        inverse = self._get_preconditioner() if cycle.parameters.is_preconditioned else None

        def precondition(vector: Floats, mean: float) -> Floats:
            if not inverse:
                return vector
            changes = inverse(layout.map(np.subtract, vector, mean))
            return layout.map(np.add, changes, mean - self.compute_mean(changes), out=changes)

        def apply(vector: Floats) -> Floats:
            # With a preconditioner M the unknown is M⁻¹δ, whose residual is that of δ.
            mean = self.compute_mean(vector)
            preconditioned = precondition(vector, mean)
            product = self._apply_derivative(derivative, preconditioned)
            operands = product, rhs, vector, preconditioned
            return layout.map(
                lambda p, r, v, w: p + r * mean + mean + (v - w), *operands, out=product
            )

        atol = max(rtol * self._compute_norm(rhs) / np.sqrt(layout.size), 4 * EPSILON)
        start = np.broadcast_to(layout.xp.ones(1), rhs.shape)
        problem = Eigenproblem(apply, layout, start, "rightmost", atol)
        problem = replace(
            problem,
            basis_size=basis_size,
            max_stalled_restarts=max_stalled_restarts,
            tests_every_step=True,
        )
        if self._moments:  # A few expensive products suffice, so SLEPc should test often too.
            problem = replace(
                problem, retained_fraction=0.9, max_stalled_restarts=2 * _STALLED_RESTARTS
            )
        values, vectors = compute_eigenpairs(problem)
        has_failed = abs(values[0] - 1) > 1e-3 if values.size else self._moments is not None
        if inverse and has_failed:
            cycle.parameters = replace(cycle.parameters, is_preconditioned=False)
            return self._solve_eigenproblem(rhs, rtol, basis_size, max_stalled_restarts)
        if not len(vectors) or abs(mean := self.compute_mean(vectors[0])) < 1e-100:
            return None
        eigenvector = layout.map(lambda vector: (vector / mean).real, vectors[0])
        del vectors
        return precondition(eigenvector, self.compute_mean(eigenvector)) - 1

    def _apply_derivative(self, derivative: LinearMap, vector: Floats) -> Floats:
        layout = self.layout
        maximum, minimum = layout.max(np.positive, vector), -layout.max(np.negative, vector)
        span = maximum - minimum
        if span <= 8 * EPSILON * abs(maximum):  # J is zero on constants.
            return np.zeros_like(vector)
        change = derivative(layout.map(lambda v: (v - minimum) / span, vector))
        mean = layout.sum(lambda f, c, g: f @ (c * g), self.flux, change, self._growth)
        return layout.map(lambda c, g: (c - mean) * span * g, change, self._growth, out=change)

    def _get_preconditioner(self) -> LinearMap | None:
        """Return an approximation of (I − J)⁻¹, if one is cheap enough."""
        if self._moments:
            return self._moments
        if self.cycle.arithmetic.is_log or not self.costs.smoothing_step_count:
            return None
        return self._build_neumann_series()

    def _build_neumann_series(self) -> LinearMap:
        """Return the first terms of (I − J)⁻¹ for the cycle without a coarse correction."""
        cycle, layout = self.cycle, self.layout
        partition, distribution = cycle.partition, self._conditionals
        if partition.count > 1:
            partition = Partition.create_trivial(layout)
            distribution = np.exp(self.result.log_rescaled_input + self.result.log_total_flux)
        product = cycle.operator.prepare_partitioned_product(
            partition, DOUBLE_PRECISION, exclude_dominant=cycle.splitting is not None
        )

        def apply_series(residual: Floats) -> Floats:
            # With its largest entry known, the residual stays clear of underflow and overflow.
            scale = 16 * layout.max(np.abs, residual) or 1.0
            total = residual
            for _ in range(self.costs.smoothing_step_count):
                cycle.monitor.record_product()
                total = layout.map(lambda t, x: t / scale * x, total, distribution)
                total = self._divide_by_output(product(total).combine_blocks(np.ones(1)))
                total = layout.map(
                    lambda t, r: _DAMPING * scale * t + r, total, residual, out=total
                )
            return total

        return apply_series

    def _build_derivative(self, arithmetic: Arithmetic) -> LinearMap:
        """Return the derivative of the cycle's log output, up to a constant, for inputs in [0, 1].

        It overwrites its input.
        """
        cycle, base, step = self.cycle, self.result, self._difference_step
        if cycle.arithmetic.is_log:  # Logarithms cannot represent a signed product.
            origin = base.log_rescaled_input
            return lambda direction: (
                (cycle(origin + step * direction).log_output - base.log_output) / step
            )
        partition, weights = cycle.partition, np.exp(base.log_weights)
        product = None
        if arithmetic.allows_reduced_precision and partition.count == 1 and not cycle.splitting:
            product = cycle.operator.prepare_product_near(np.exp(base.log_output))
        product = product or cycle.get_second_product(arithmetic)

        def differentiate_flux(direction: Floats) -> Floats:
            if partition.count == 1:
                means = self.layout.dot(self._conditionals, direction)
            else:
                sums = partition.compute_sums(self._conditionals * direction)
                means = partition.prolong(self.comm.sum(sums))
            operands = direction, means, self._conditionals
            direction = self.layout.map(lambda d, m, x: (d - m) * x, *operands, out=direction)
            result = product(direction)
            if partition.count == 1:
                return result.combine_blocks(weights)
            # Differencing the elimination is stable where solving with the coarse chain is not.
            coarse_change = step * result.coarse_matrix * np.exp(-self._log_coarse)
            log_weights = compute_log_stationary(base.log_coarse_matrix + coarse_change)
            shifts = (log_weights - base.log_weights) / step
            scale = 1 + np.abs(shifts).max()
            if self.costs.has_cheap_coarse_matrix:
                shifted = (direction + self._conditionals * partition.prolong(shifts)) / scale
                return scale * product(shifted).combine_blocks(weights)
            coarse_term = scale * base.product.combine_blocks(weights * shifts / scale)
            return result.combine_blocks(weights) + coarse_term

        def differentiate(direction: Floats) -> Floats:
            cycle.monitor.record_product()
            return self._divide_by_output(differentiate_flux(direction))

        return differentiate

    def _divide_by_output(self, flux: Floats) -> Floats:
        """Complete the cycle on the product `flux`, which it overwrites, in relative variables."""
        if self.cycle.splitting:
            flux = self.cycle.splitting.solve(flux)
        return self.layout.map(np.multiply, flux, self._inverse_output, out=flux)

    @cached_property
    def _conditionals(self) -> Floats:
        """The cycle's input, normalised within each aggregate."""
        log_scales = self.result.log_total_flux - self.result.log_weights
        return self.layout.map(
            _multiply_logs, self.result.log_rescaled_input, self.cycle.partition.prolong(log_scales)
        )

    @cached_property
    def _inverse_output(self) -> Floats:
        return self.layout.map(
            lambda y: np.exp(-y - self.result.log_total_flux), self.result.log_output
        )

    def compute_mean(self, vector: Floats) -> float:
        """Return the mean of `vector` under `flux`, that of the non-dominant transitions."""
        return self.layout.dot(self.flux, vector)

    def _compute_norm(self, vector: Floats) -> float:
        return float(np.sqrt(self.layout.dot(vector, vector)))


def _multiply_logs(log_left: Floats, log_right: Floats) -> Floats:
    return np.exp(log_left + log_right)
