"""The refinement of gaps that are too small to resolve from eigenvalues in double precision.

For a dense P they come from repeated squaring, and for an operator from its resolvent:

A chain that restarts from μ with the probability s in each step has the stationary distribution μR,
where R = s(I − (1 − s)P)⁻¹. An eigenvalue 1 − ε of P is one of R at s/(s + (1 − s)ε). So with the
shift s near the gap, the slow modes lie between 0 and 1, and all others are near 0. Each product
with R is an aggregation solve, accurate in every entry, and a few give ε to as many digits.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from ...arrays import LOG_TINY, Complexes, Floats, combine_rows
from ...errors import ConvergenceError, TooLarge
from ...model.network import Network
from ...model.noiseless import find_cycle_representatives, label_cycles
from ...model.transitions import estimate_rounding_error
from ...operators.base import AggregableOperator, Operator
from ...operators.derived import CyclicProductOperator, RestartedOperator
from ...planning import FULL_CHAIN_REQUIREMENTS
from ...runtime.cuda import check_device_memory
from ...runtime.memory import check_memory
from ..monitor import ProgressMonitor
from ..stationary.aggregation import AggregationSolution, solve_by_aggregation
from .result import MIN_GAP, Range, Spectrum
from .squaring import compute_gap_range, compute_real_gap_range

MAX_TINY_GAP = 1e-3  # A larger gap is unresolved for other reasons than its size.
MAX_PERIOD = 256
_MAX_BASIS_SIZE = 40
_PRODUCT_TOL, _LOOSE_TOL, _RITZ_TOL = 2e-9, 1e-2, 2e-8
_MIN_LOG_SHIFT, _MAX_LOG_SHIFT = math.log(MIN_GAP), math.log(1e-2)
_LOG_SHIFT_TOL = math.log(8)  # The accepted distance of log s from its optimum.
_MAX_LOG_SHIFT_UPDATE = math.log(1e6)  # A projection locates ε only this close to s.
_MAX_SHIFT_COUNT = 60


def refine_by_squaring(
    spectrum: Spectrum, network: Network, get_log_matrix: Callable[[], Floats]
) -> Spectrum:
    """Return `spectrum` with its tiny gaps resolved from the dense log P of its chain."""
    if not _has_tiny_gap(spectrum):
        return spectrum
    spectrum = widen_cluster_ranges(spectrum)
    entry_error = estimate_rounding_error(network, -LOG_TINY)
    gap, real_gap = spectrum.gap_range, spectrum.real_gap_range
    if _is_refinable(spectrum.gap, gap):
        gap = _merge_ranges(gap, compute_gap_range(get_log_matrix(), entry_error))
    if _is_refinable(spectrum.real_gap, real_gap) and gap[0] < MAX_TINY_GAP:
        has_equal_gaps = _has_single_slow_mode(spectrum.eigenvalues)
        new_range = gap if has_equal_gaps else compute_real_gap_range(get_log_matrix(), entry_error)
        real_gap = _merge_ranges(real_gap, new_range)
    return replace(spectrum, gap_range=gap, real_gap_range=real_gap)


def refine_by_resolvent(
    spectrum: Spectrum,
    operator: Operator,
    compute_outermost: Callable[[], Complexes | None],
    max_period_sum: int,
    monitor: ProgressMonitor,
) -> Spectrum:
    """Return `spectrum` with its tiny gaps resolved from the resolvent. Collective.

    `compute_outermost` returns the distinct eigenvalues near the unit circle, or None. The gap
    remains unresolved if the possible periods of slow modes add up to more than `max_period_sum`.
    """
    spectrum = widen_cluster_ranges(spectrum)
    if not _has_tiny_gap(spectrum):
        return spectrum
    gap, real_gap = spectrum.gap_range, spectrum.real_gap_range
    requires_gap = _is_refinable(spectrum.gap, gap)
    monitor.stage = "resolving the gap"
    with suppress(ConvergenceError, TooLarge):  # The previous ranges remain valid.
        state = _find_probable_state(operator, monitor)
        mode_gaps = []
        if real_gap[0] < MAX_TINY_GAP:
            mode_gap, mode_real_gap = _bound_slowest_mode(operator, state, monitor)
            mode_gaps.append(mode_gap)
            real_gap = _merge_ranges(real_gap, mode_real_gap)
            gap = _merge_ranges(gap, (0.0, mode_gap[1]))
        if requires_gap:
            max_distance = 2 * min(gap[1], MAX_TINY_GAP) + 1e-5
            periods = _list_periods(operator, compute_outermost(), max_distance)
            if sum(periods) <= max_period_sum:
                for period in periods:
                    cyclic = _create_cyclic_product(operator, period)
                    mode_gaps.append(_bound_slowest_mode(cyclic, state * period, monitor)[0])
                low, high = np.min(mode_gaps or [gap], axis=0).tolist()
                gap = _merge_ranges(gap, (low, high))
    return replace(spectrum, gap_range=gap, real_gap_range=real_gap)


def widen_cluster_ranges(spectrum: Spectrum) -> Spectrum:
    """Widen the ranges of unresolved tiny gaps by 10 times their width on each side.

    Within a cluster of slow modes, the eigensolver's errors are only orders of magnitude.
    """

    def widen_range(value: float | None, bounds: Range) -> Range:
        low, high = bounds
        if not _is_refinable(value, bounds) or high > MAX_TINY_GAP:
            return bounds
        return max(low - 10 * (high - low), 0.0), high + 10 * (high - low)

    gap = widen_range(spectrum.gap, spectrum.gap_range)
    real_gap = widen_range(spectrum.real_gap, spectrum.real_gap_range)
    return replace(spectrum, gap_range=gap, real_gap_range=real_gap)


def _is_refinable(value: float | None, bounds: Range) -> bool:
    """Return whether a gap is unresolved, may be tiny, and may be within the range of a double."""
    return value is None and bounds[0] < MAX_TINY_GAP and bounds[1] > MIN_GAP


def _has_tiny_gap(spectrum: Spectrum) -> bool:
    gaps = (spectrum.gap, spectrum.gap_range), (spectrum.real_gap, spectrum.real_gap_range)
    return spectrum.gap_range[0] < MAX_TINY_GAP and any(_is_refinable(*gap) for gap in gaps)


def _has_single_slow_mode(values: Complexes) -> bool:
    """Return whether the second eigenvalue is near 1, and the third is not near the unit circle."""
    if values.size < 3:
        return False
    return bool(abs(values[1] - 1) < MAX_TINY_GAP / 2 and abs(values[2]) < 1 - MAX_TINY_GAP)


def _merge_ranges(old: Range, new: Range) -> Range:
    """Return the intersection, or if that is empty the convex hull. `new` counts only if tiny."""
    if new[1] >= 2 * MAX_TINY_GAP:
        return old
    low, high = max(old[0], new[0]), min(old[1], new[1])
    return (low, high) if low <= high else (min(old[0], new[0]), max(old[1], new[1]))


def _list_periods(
    operator: Operator, outermost: Complexes | None, max_distance: float
) -> list[int]:
    """Return periods above 1 whose roots of unity include all that a slow mode may be near.

    Collective.
    """
    if outermost is not None:
        phases = np.angle(outermost[np.abs(outermost) > 1 - max_distance]) / (2 * np.pi)
        periods = {Fraction(phase).limit_denominator(MAX_PERIOD).denominator for phase in phases}
    else:  # An almost periodic set contains a noiseless cycle with that period.
        successors = operator.layout.gather_to_host(operator.find_successors())
        representatives = find_cycle_representatives(successors)
        is_on_cycle = representatives == np.arange(operator.size)
        cycle_labels = label_cycles(successors, representatives)[is_on_cycle]
        periods = set(np.unique_counts(cycle_labels).counts.tolist())
    return sorted(p for p in periods - {1} if not any(q > p and q % p == 0 for q in periods))


def _create_cyclic_product(operator: Operator, period: int) -> CyclicProductOperator:
    """Return P ⊗ the cyclic shift of length `period`, or raise `TooLarge`. Collective."""
    comm, operation = operator.comm, f"a slow mode of period {period}"
    vectors_per_rank = (FULL_CHAIN_REQUIREMENTS.vector_count + _MAX_BASIS_SIZE) / comm.size + 8
    required_bytes = 8 * period * operator.size * vectors_per_rank
    if comm.device == "cuda":
        check_device_memory(comm, required_bytes, operation)
    else:
        check_memory(comm, required_bytes, operation, "use fewer units")
    return CyclicProductOperator(operator, period)


@dataclass(frozen=True)
class _RatioEstimate:
    """ε/s, and its absolute error."""

    ratio: complex
    error: float

    @property
    def log_shift_update(self) -> float:
        """The change in log s that would make s equal to |ε|/2."""
        update = math.log(abs(self.ratio) / 2 + 1e-300)
        return min(max(update, -_MAX_LOG_SHIFT_UPDATE), _MAX_LOG_SHIFT_UPDATE)

    def compute_gap_ranges(self, shift: float) -> tuple[Range, Range]:
        epsilon, error = self.ratio * shift, self.error * shift
        real_gap = epsilon.real
        gap = -math.expm1(math.log1p(max(abs(epsilon) ** 2 - 2 * real_gap, -0.99)) / 2)
        return (max(gap - error, 0), gap + error), (max(real_gap - error, 0), real_gap + error)


def _find_probable_state(operator: AggregableOperator, monitor: ProgressMonitor) -> int:
    """Return a state whose stationary probability is about the largest. Collective."""
    log_floor = -math.log(100 * operator.size)
    solution = solve_by_aggregation(
        operator,
        _LOOSE_TOL,
        monitor.create_child_monitor(),
        lambda log_distribution: np.maximum(log_distribution, log_floor),
    )
    return int(operator.layout.allgather(solution.log_distribution).argmax())


def _bound_slowest_mode(
    operator: AggregableOperator, probable_state: int, monitor: ProgressMonitor
) -> tuple[Range, Range]:
    """Return bounds on 1 − |λ| and 1 − Re λ, for the slowest mode near 1. Collective.

    The chain must have one recurrent class.
    """
    log_shift = -_estimate_log_hitting_time(operator, probable_state, monitor)
    for _ in range(_MAX_SHIFT_COUNT):
        log_shift = min(max(log_shift, _MIN_LOG_SHIFT), _MAX_LOG_SHIFT)
        estimate = _run_arnoldi(_Resolvent(operator, log_shift, monitor))
        if log_shift == _MIN_LOG_SHIFT and abs(estimate.ratio) + estimate.error < 1:
            return (0.0, MIN_GAP), (0.0, MIN_GAP)
        update = estimate.log_shift_update
        if abs(update) < _LOG_SHIFT_TOL or (update > 0 and log_shift == _MAX_LOG_SHIFT):
            return estimate.compute_gap_ranges(math.exp(log_shift))
        log_shift += update
    return (0.0, 1.0), (0.0, 2.0)


def _estimate_log_hitting_time(
    operator: AggregableOperator, target: int, monitor: ProgressMonitor
) -> float:
    """Return the log mean time from a random state to `target`, about −log gap. Collective."""
    is_target = operator.layout.create_indices() == target

    def compute_log_time(log_distribution: Floats) -> Floats:
        log_time = -operator.comm.max_entry(log_distribution[is_target])
        return np.array([min(log_time, -_MIN_LOG_SHIFT)])

    log_rates = np.where(is_target, 0, -np.inf)
    log_uniform = operator.layout.create_full(-math.log(operator.size))
    restarted = RestartedOperator(operator, log_rates, log_uniform, operator.min_log_probability)
    child_monitor = monitor.create_child_monitor()
    solution = solve_by_aggregation(restarted, _LOOSE_TOL, child_monitor, compute_log_time)
    return float(compute_log_time(solution.log_distribution)[0])


class _Resolvent:
    """R in the variables x/`scale`, where `scale` has mass on every set with a lifetime of 1/s.

    All methods are collective.
    """

    def __init__(
        self, operator: AggregableOperator, log_shift: float, monitor: ProgressMonitor
    ) -> None:
        self.operator = operator
        self.comm = operator.comm
        self.log_shift = log_shift
        self._monitor = monitor
        uniform = operator.layout.create_full(1 / operator.size)
        solution = self._solve_restarted_chain(uniform, _LOOSE_TOL, None)
        self.scale = (uniform + np.exp(solution.log_distribution)) / 2
        self._last_solution = self._solve_restarted_chain(
            self.scale, _PRODUCT_TOL, solution.discard_condition_estimate()
        )
        self._product_of_ones = np.exp(self._last_solution.log_distribution) / self.scale

    def apply(self, vector: Floats) -> tuple[Floats, float]:
        """Return the product with a `vector` of mean zero, and the norm of its absolute error."""
        norm = 2 * self.comm.max_entry(np.abs(vector))
        self._last_solution = self._solve_restarted_chain(
            self.scale * (1 + vector / norm), _PRODUCT_TOL, self._last_solution
        )
        product = np.exp(self._last_solution.log_distribution) / self.scale
        error = 2 * self._last_solution.error * norm * np.sqrt(self.comm.sum(product @ product))
        return self.subtract_mean(norm * (product - self._product_of_ones)), float(error)

    def subtract_mean(self, vector: Floats) -> Floats:
        """Project out the eigenvector of 1."""
        return vector - self.comm.sum(self.scale @ vector) / self.comm.sum(self.scale.sum())

    def _solve_restarted_chain(
        self, start: Floats, tol: float, guess: AggregationSolution | None
    ) -> AggregationSolution:
        min_log_start = math.log(0.25 / self.operator.size)
        restarted = RestartedOperator(
            self.operator,
            np.full_like(start, self.log_shift),
            np.log(start / self.comm.sum(start.sum())),
            max(self.operator.min_log_probability, self.log_shift + min_log_start),
        )
        return solve_by_aggregation(
            restarted,
            tol,
            self._monitor.create_child_monitor(),
            lambda log_distribution: np.maximum(log_distribution, min_log_start - 30),
            guess,
        )


def _run_arnoldi(resolvent: _Resolvent) -> _RatioEstimate:
    """Return ε/s of the slowest mode, testing convergence after each product. Collective."""
    comm, layout = resolvent.comm, resolvent.operator.layout
    vector = resolvent.subtract_mean(layout.create_random(seed=layout.size))
    basis = vector[None] / np.sqrt(comm.sum(vector @ vector))
    hessenberg = np.zeros((_MAX_BASIS_SIZE + 1, _MAX_BASIS_SIZE))
    product_errors = []
    for size in range(1, _MAX_BASIS_SIZE + 1):
        vector, error = resolvent.apply(basis[-1])
        product_errors.append(error)
        for _ in range(2):
            coefficients = comm.sum(basis @ vector)
            hessenberg[:size, size - 1] += coefficients
            vector = vector - combine_rows(coefficients, basis)
        hessenberg[size, size - 1] = norm = np.sqrt(comm.sum(vector @ vector))
        result = _estimate_ratio(hessenberg[: size + 1, :size], product_errors, resolvent.log_shift)
        estimate, residual = comm.allgather_object(result)[0]
        is_located = size > 2 and residual < _LOOSE_TOL
        requires_new_shift = is_located and abs(estimate.log_shift_update) > _LOG_SHIFT_TOL
        if residual < _RITZ_TOL or requires_new_shift or norm < error:
            break
        basis = np.vstack([basis, resolvent.subtract_mean(vector / norm)])
    return estimate


def _estimate_ratio(
    hessenberg: Floats, product_errors: list[float], log_shift: float
) -> tuple[_RatioEstimate, float]:
    """Return ε/s of the slowest mode, and its relative residual times its condition number."""
    values, vectors = np.linalg.eig(hessenberg[:-1])
    values = np.where(values == 0, 1e-300, values)
    survival = -math.expm1(log_shift)
    ratios = (1 / values - 1) / survival
    # Ritz values near 0 belong to the fast modes, which the projection does not resolve.
    index = np.where(np.abs(values) > np.abs(values).max() / 30, ratios.real, np.inf).argmin()
    condition = np.linalg.norm(np.linalg.pinv(vectors, 1e-15)[index])
    residual = condition * abs(hessenberg[-1] @ vectors[:, index])
    error = 2 * residual + condition * (np.abs(vectors[:, index]) @ product_errors)
    modulus = max(abs(values[index]), 1e-100)
    ratio_error = float(error / modulus**2 / survival)
    return _RatioEstimate(complex(ratios[index]), ratio_error), residual / modulus
