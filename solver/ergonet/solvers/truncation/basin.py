"""One basin's quasi-stationary distribution and lifetime, on a subset that grows by flux.

With P restricted to the basin, the distribution ν has νP = λν, and the lifetime is 1/(1 − λ).
Dropping entries can only decrease λ, and 1 − λ is the flux that leaks from ν, so the lifetime has a
lower bound that requires no subtraction.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ...arrays import EPSILON, Booleans, Floats, Integers
from ...errors import TooLarge
from ...linalg.eigenproblem import Eigenproblem
from ...linalg.eigensolvers import compute_eigenpairs
from ...linalg.sparse_matrix import SparseProducts, assemble_sparse_matrix
from ...model.distributions import SparseDistribution
from ...model.network import Network
from ...operators.truncated.operator import assemble_truncated_matrix, estimate_entry_error
from ...operators.truncated.rows import MemoryBudgetExceeded
from ...operators.truncated.states import MIN_FLUX, RetainedStates, compute_closure
from ...runtime.communicator import Communicator
from ..monitor import ProgressMonitor
from .walks import (
    SAMPLE_COUNT,
    estimate_mean_time,
    find_attractor_representatives,
    sample_hitting_times,
    sample_search_starts,
    trace_cycle,
)

# Not a round number, so that no entry of a simple network equals the drop tolerance.
INITIAL_INVERSE_TOLERANCE = 737.3
MIN_GROWTH, MAX_GROWTH = 2.3, 47.0  # Of the inverse drop tolerances, per refinement.
_GROWTH_EXPONENT = 1.3
_INITIAL_RETURN_TIME = 6.0
_RESIDUAL_TOL = 1e-11
_MAX_EIGENSOLVES = 5
_POWER_STEP_COUNT = 3
_MAX_LIFETIME_ERROR = 0.1


@dataclass(frozen=True, eq=False, repr=False)
class Basin:
    """The states that descend to one noiseless attractor, and the chain until it leaves them.

    Attributes
    ----------
    attractor
        The indices of the attractor's states, in order from the lowest.
    distribution
        The quasi-stationary distribution: the long-run distribution conditioned on not leaving.
    error
        An estimate of its L1 error; 2 if it is unknown.
    lost
        The probability that it loses per step, through dropped entries and exits from the basin.
    lifetime_range
        Bounds on the mean number of steps until the first exit. The upper bound is infinite unless
        retained entries leave the basin.
    lifetime
        An estimate from those entries and from sampled walks of the dropped flux; None if too few
        of them leave.
    network
        The network, whose names label the units.
    """

    attractor: Integers
    distribution: SparseDistribution
    error: float
    lost: float
    lifetime_range: tuple[float, float]
    lifetime: float | None
    network: Network

    def __repr__(self) -> str:
        lower, upper = self.lifetime_range
        return (
            f"Basin({self.distribution.states.size} states, period {self.attractor.size}, "
            f"error={self.error:.1e}, lifetime in [{lower:.3g}, {upper:.3g}])"
        )


@dataclass(frozen=True, eq=False)
class TruncationProblem:
    """The validated arguments of `truncate`, or of one of its stages."""

    network: Network
    comm: Communicator
    tol: float
    memory: float
    monitor: ProgressMonitor


def solve_basin(problem: TruncationProblem, attractor: int) -> tuple[Basin, RetainedStates, float]:
    """Return a basin, its retained states and the bytes that they use.

    `attractor` is the lowest state of the basin's attractor.

    Refines until the dropped entries add at most `tol` to the error, or up to `memory`. Collective.
    """
    network, comm, tol, memory = problem.network, problem.comm, problem.tol, problem.memory
    cycle = trace_cycle(network, attractor)

    def is_in_basin(states: Integers) -> Booleans:
        return find_attractor_representatives(network, states) == attractor

    retained = RetainedStates(cycle, np.full(cycle.size, INITIAL_INVERSE_TOLERANCE))
    try:
        retained, used_bytes = compute_closure(network, retained, comm, memory, is_in_basin)
    except MemoryBudgetExceeded:
        raise TooLarge(
            f"a basin's most probable transitions alone exceed its budget of {memory:.3g} bytes; "
            "raise memory or beta, or give fewer seeds"
        ) from None
    scale = INITIAL_INVERSE_TOLERANCE * cycle.size
    max_growth = MAX_GROWTH
    return_time = _INITIAL_RETURN_TIME
    while True:
        solution = _PerronSolution(problem, retained, cycle)
        basin = None
        if 2 * solution.dropped_flux * return_time <= tol:
            basin, return_time = solution.build_basin(is_in_basin)
            if 2 * solution.dropped_flux * return_time <= tol or return_time == np.inf:
                return basin, retained, used_bytes
        error_ratio = 4 * solution.dropped_flux * return_time / tol
        growth = np.clip(error_ratio**_GROWTH_EXPONENT, MIN_GROWTH, max_growth)
        while growth >= MIN_GROWTH and scale * growth < 1 / MIN_FLUX:
            refined = retained.tighten_tolerances(solution.global_distribution * scale * growth)
            try:
                retained, used_bytes = compute_closure(network, refined, comm, memory, is_in_basin)
                break
            except MemoryBudgetExceeded:
                growth = max_growth = np.sqrt(growth)
        else:
            if basin is None:
                basin, _ = solution.build_basin(is_in_basin)
            return basin, retained, used_bytes
        scale *= growth
        del solution, refined  # Two matrices would exceed `memory`.


class _PerronSolution:
    """The left Perron vector of a basin's truncated matrix, and its fluxes. Collective."""

    def __init__(
        self, problem: TruncationProblem, retained: RetainedStates, cycle: Integers
    ) -> None:
        self.comm, self.monitor, self.cycle = problem.comm, problem.monitor, cycle
        self.matrix = matrix = assemble_truncated_matrix(problem.network, retained, self.comm)
        with assemble_sparse_matrix(matrix.rows, self.comm) as products:
            self.distribution, self.residuals = self._compute_perron_vector(products)
        self.global_distribution = matrix.layout.allgather(self.distribution)
        self.dropped_flux = float(self.comm.sum(self.distribution @ matrix.dropped_mass))
        self.exit_flux = float(self.comm.sum(self.distribution @ matrix.exit_mass))

    def build_basin(self, is_in_basin: Callable[[Integers], Booleans]) -> tuple[Basin, float]:
        """Return rank 0's result, and its estimate of the dropped flux's mean return time."""
        matrix, comm, network = self.matrix, self.comm, self.matrix.network
        leakage = self.dropped_flux + self.exit_flux + MIN_FLUX
        return_time, max_time, exit_count = self._sample_walks(is_in_basin, leakage)

        rounding = estimate_entry_error(network) + 16 * EPSILON
        mean_residual = comm.sum(self.distribution @ self.residuals)
        truncation_error = 2 * return_time * (self.dropped_flux + MIN_FLUX)
        error = float(min(truncation_error + 2 * max_time * (mean_residual + rounding), 2.0))
        # The fluxes depend on the smallest probabilities, so they have the entrywise error.
        flux_error = 10 * max_time * (comm.max_entry(self.residuals) + rounding)
        row_sum_bound = (1 - rounding) / comm.max_entry(matrix.leakage)
        min_lifetime = max(1.0, (1 - flux_error) / leakage, row_sum_bound)
        attractor_mass = self.global_distribution[matrix.retained.find_indices(self.cycle[:1])[0]]
        min_exit_rate = self.exit_flux * max(1 - flux_error - error / attractor_mass, 0)
        max_lifetime = 1 / min_exit_rate if min_exit_rate > MIN_FLUX else np.inf
        bounds = float(min_lifetime), float(max_lifetime)

        exit_rate = self.exit_flux + self.dropped_flux * exit_count / SAMPLE_COUNT
        sampling_error = 6 * self.dropped_flux * np.sqrt(exit_count + 1) / SAMPLE_COUNT
        lifetime = None
        if exit_rate > max(sampling_error, MIN_FLUX) and flux_error < _MAX_LIFETIME_ERROR:
            lifetime = float(np.clip(1 / exit_rate, *bounds))
        states = matrix.retained.states
        distribution = SparseDistribution.from_weights(
            network.size, states, self.global_distribution
        )
        basin = Basin(self.cycle, distribution, error, leakage, bounds, lifetime, network)
        return comm.allgather_object((basin, return_time))[0]

    def _sample_walks(
        self, is_in_basin: Callable[[Integers], Booleans], leakage: float
    ) -> tuple[float, float, int]:
        """Return the dropped flux's mean return time, the longest time, and its sampled exits."""
        matrix, network, representative = self.matrix, self.matrix.network, self.cycle[0]

        def is_terminal(states: Integers) -> Booleans:
            return (states == representative) | ~is_in_basin(states)

        rng = np.random.default_rng(2)
        dropped_targets = matrix.sample_dropped_targets(self.distribution, SAMPLE_COUNT, rng)
        search_starts = sample_search_starts(network)
        search_starts = search_starts[is_in_basin(search_starts)][:SAMPLE_COUNT]
        samples = rng.choice(matrix.retained.states, SAMPLE_COUNT, p=self.global_distribution)
        starts = np.concatenate([dropped_targets, search_starts, samples])
        times, final_states = sample_hitting_times(network, starts, is_terminal, rng, leakage)
        # Normalisation restarts the dropped flux from the distribution itself. Flux that leaves
        # the basin is lost without truncation too.
        restart_times = np.where(is_in_basin(dropped_targets), 1 + times[-SAMPLE_COUNT:].mean(), 0)
        return_time = estimate_mean_time(times[: dropped_targets.size] + restart_times, times)
        exit_count = (final_states[: dropped_targets.size] != representative).sum()
        return return_time, max(return_time, 3 + times.max(initial=0)), exit_count

    def _compute_perron_vector(self, products: SparseProducts) -> tuple[Floats, Floats]:
        """Return the distribution, and the relative change of each entry in one step."""
        comm, layout = self.comm, self.matrix.layout

        def rmatvec(vector: Floats) -> Floats:
            self.monitor.record_product()
            return products.rmatvec(vector)

        def apply_power_step(vector: Floats) -> tuple[Floats, float]:
            product = np.maximum(rmatvec(vector), MIN_FLUX**2)
            total = comm.sum(product.sum())
            return product / total, total

        def apply_scaled_matrix(ratios: Floats) -> Floats:
            # Scaled by the current iterate, the eigenvector is as accurate in its small entries.
            return rmatvec(distribution * ratios) / (distribution * eigenvalue)

        distribution = layout.get_local_entries(self.matrix.retained.inverse_tolerances)
        for solve_count in range(_MAX_EIGENSOLVES + 1):
            for _ in range(_POWER_STEP_COUNT):
                distribution, _ = apply_power_step(distribution)
            next_distribution, eigenvalue = apply_power_step(distribution)
            residuals = np.abs(next_distribution / distribution - 1)
            if comm.max_entry(residuals) < _RESIDUAL_TOL or solve_count == _MAX_EIGENSOLVES:
                break
            problem = Eigenproblem(
                apply_scaled_matrix,
                layout,
                np.ones(distribution.size),
                "rightmost",
                atol=max(_RESIDUAL_TOL / np.sqrt(layout.size) / 10, 1e-14),
                basis_size=min(14 + 2 * self.cycle.size + 8 * solve_count, 100),
            )
            _, eigenvectors = compute_eigenpairs(problem)
            if len(eigenvectors):
                ratios = np.abs(eigenvectors[0])
                distribution = distribution * np.maximum(ratios, 1e-12) / comm.max_entry(ratios)
        return distribution, residuals
