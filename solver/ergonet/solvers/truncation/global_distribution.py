"""The stationary distribution of a truncation, if the weights of its basins can be bounded.

Let the leakage be restarted at some states, and let ℓ be its flux under the resulting stationary
distribution. If the untruncated chain takes at most H steps on average to reach one reference
state, both from the true targets of the leakage and from the restart states, that distribution is
within 2ℓH of the true one in L1.

Each attractor has a restart state. `return_time` proves how soon the leakage reaches one, which is
then assumed to be the worst. From there on, H is bounded by the retained entries alone. Under
spin-flip symmetry a state and its spin flip are equally probable, so reaching either suffices.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from ...arrays import Booleans, Floats, Integers, compute_log
from ...errors import ConvergenceError
from ...linalg.eigensolvers import get_solver_name
from ...linalg.gth import compute_log_stationary
from ...linalg.sparse_matrix import assemble_sparse_matrix
from ...model.distributions import SparseDistribution
from ...model.network import Network
from ...model.noiseless import find_successors
from ...model.states import state_text
from ...model.transitions import is_spin_flip_symmetric
from ...operators.truncated.operator import TruncatedOperator, assemble_truncated_matrix
from ...operators.truncated.rows import MemoryBudgetExceeded
from ...operators.truncated.states import MIN_FLUX, RetainedStates, compute_closure
from ...runtime.communicator import Communicator
from ..monitor import ProgressMonitor
from ..stationary.aggregation import solve_by_aggregation
from ..stationary.result import Law
from .basin import INITIAL_INVERSE_TOLERANCE, MAX_GROWTH, MIN_GROWTH, TruncationProblem
from .return_time import ReturnTimeBound
from .walks import (
    SAMPLE_COUNT,
    compute_update_interval,
    estimate_mean_time,
    find_attractor_representatives,
    find_metastable_attractors,
    sample_hitting_times,
    sample_search_starts,
)

_MIN_TOL = 1e-8
_TRUNCATION_TOL_FRACTION = 0.7
_MAX_JUMPS = 3000
_EXCURSION_RTOL = 1e-3  # The unfinished flux, relative to the leakage.
_MAX_REDUCIBLE_ERROR_RATIO = 1e7  # Relative to `tol`.
_MAX_RETURN_TIME = 1e140  # Keeps its product with another time in range.
_SLOW_RETURN_SWEEPS = 1e4
_MIN_LOG_RATE = -5000


def solve_with_error_bound(
    problem: TruncationProblem,
    retained: RetainedStates,
    attractors: Integers,
    return_bound: ReturnTimeBound,
    trial_memory: float,
) -> tuple[Law, RetainedStates, float, str]:
    """Refine `retained` until the L1 error is within `tol`, or raise `ConvergenceError`.

    Returns the stationary distribution, its states, its leakage per step and the basis of its error
    bound. `return_bound` must be for `list_restart_states` of `attractors`. While the error far
    exceeds `tol` or stagnates, the budget is `trial_memory` instead of `memory`. Collective.
    """
    network, comm, monitor = problem.network, problem.comm, problem.monitor
    tol = max(problem.tol, _MIN_TOL)
    restart_states = list_restart_states(network, attractors)
    check_known_attractors(network, return_bound.slow_states, restart_states, comm)
    if return_bound.max_time > _MAX_RETURN_TIME:
        raise _create_return_time_error(return_bound)
    excursions, return_time = _refine_excursions(
        replace(problem, tol=tol), retained, restart_states, return_bound, trial_memory
    )
    retained = excursions.matrix.retained
    hitting_time = excursions.bound_hitting_time(return_time)
    nearest = excursions.find_nearest_restarts()
    del excursions  # Two matrices would exceed `memory`.

    with create_restarted_operator(network, retained, restart_states, nearest, comm) as operator:
        solution = solve_by_aggregation(operator, tol / 4, monitor.create_child_monitor())
    masses = np.exp(solution.log_distribution)
    leakage = float(comm.sum(masses @ operator.leakage))
    # This distribution also leaks from states that the excursions did not reach.
    local_states = comm.get_local_rows(retained.states)
    final_time = return_bound.bound_mean_time(local_states, masses, masses * operator.leakage, comm)
    hitting_time += max(final_time - return_time, 0)
    error = float(2 * leakage * hitting_time + solution.error)
    if error > tol:
        raise _create_tolerance_error(error, tol)

    states, probabilities = retained.states, operator.layout.allgather(masses)
    justification = (
        f"a probability of {leakage:.1e} is lost per step, and returns within {hitting_time:.1e} "
        f"steps on average; the return from every state is proved by {return_bound.method}"
    )
    if _has_symmetric_distribution(network):
        states = np.append(states, _flip_spins(network, states))
        probabilities = np.tile(probabilities, 2)
        justification = f"spin-flipped states are equally probable by symmetry; {justification}"
    distribution = SparseDistribution.from_weights(network.size, states, probabilities)
    solver = get_solver_name(comm)
    law = Law(network, distribution, error, "truncated", solver, monitor.product_count, norm="l1")
    return law, retained, leakage, justification


def _refine_excursions(
    problem: TruncationProblem,
    retained: RetainedStates,
    restart_states: Integers,
    return_bound: ReturnTimeBound,
    trial_memory: float,
) -> tuple[Excursions, float]:
    """Return excursions that meet `tol`, and a bound on their leakage's return time. Collective."""
    network, comm, tol, memory = problem.network, problem.comm, problem.tol, problem.memory
    scales = np.full(restart_states.size, INITIAL_INVERSE_TOLERANCE)
    retained = retained.build_union(restart_states, scales)
    scales = np.maximum(retained.inverse_tolerances[retained.find_indices(restart_states)], scales)
    has_one_attractor = restart_states.size == list_restart_states(network, restart_states[:1]).size
    truncation_tol = _TRUNCATION_TOL_FRACTION * tol
    error = reference_error = np.inf
    reference_size = 0
    is_return_slow = is_stalled = False
    while True:
        is_reducible = error < _MAX_REDUCIBLE_ERROR_RATIO * tol
        can_converge = is_reducible or (has_one_attractor and not is_return_slow)
        budget = memory if can_converge and not is_stalled else min(trial_memory, memory)
        try:
            retained, _ = compute_closure(network, retained, comm, budget)
        except MemoryBudgetExceeded:
            break
        excursions = Excursions(network, retained, restart_states, comm, problem.monitor)
        return_time = excursions.bound_return_time(return_bound)
        error = excursions.bound_error(return_time)
        if error <= truncation_tol:
            return excursions, return_time
        is_return_slow = return_time > _SLOW_RETURN_SWEEPS * compute_update_interval(network)
        if error < reference_error / 2:
            reference_size, reference_error = retained.size, error
        is_stalled = is_return_slow and retained.size > 4 * reference_size
        growth = np.clip(2 * error / tol, MIN_GROWTH, MAX_GROWTH)
        scales[excursions.select_for_refinement(return_time, truncation_tol)] *= growth
        if scales.max() > 1 / MIN_FLUX:
            break
        masses = (scales[:, None] * excursions.occupations).max(axis=0)
        retained = retained.tighten_tolerances(excursions.matrix.layout.allgather(masses))
        del excursions  # Two matrices would exceed `memory`.
    if is_return_slow:
        raise _create_return_time_error(return_bound)
    raise _create_tolerance_error(error, tol)


@contextmanager
def create_restarted_operator(
    network: Network,
    retained: RetainedStates,
    restart_states: Integers,
    nearest_restarts: Integers,
    comm: Communicator,
) -> Iterator[TruncatedOperator]:
    """Yield the chain on `retained` whose leakage goes to `restart_states`. Collective."""
    matrix = assemble_truncated_matrix(network, retained, comm)
    restart_indices = retained.find_indices(restart_states)
    with assemble_sparse_matrix(matrix.rows, comm) as products:
        yield TruncatedOperator(matrix, products, restart_indices, nearest_restarts)


def list_restart_states(network: Network, attractors: Integers) -> Integers:
    """As `add_spin_flipped_states`, plus each spin flip that is its state's noiseless successor."""
    flipped = _flip_spins(network, attractors)
    is_successor = find_successors(network, attractors) == flipped
    return np.union1d(add_spin_flipped_states(network, attractors), flipped[is_successor])


def add_spin_flipped_states(network: Network, states: Integers) -> Integers:
    """Return `states` sorted, with their spin flips if symmetry makes those equally probable."""
    if _has_symmetric_distribution(network):
        return np.union1d(states, _flip_spins(network, states))
    return np.unique(states)


def find_missed_attractors(
    network: Network, states: Integers, attractors: Integers, comm: Communicator
) -> Integers:
    """Return the metastable attractors reached from `states`, except `attractors`. Collective."""
    if not states.size:
        return states
    reached = comm.allgather_object(find_metastable_attractors(network, states))[0]
    known = find_attractor_representatives(network, add_spin_flipped_states(network, attractors))
    return reached[~np.isin(reached, known)]


def check_known_attractors(
    network: Network, states: Integers, attractors: Integers, comm: Communicator
) -> None:
    """Raise `ConvergenceError` if `find_missed_attractors` returns any. Collective."""
    missed = find_missed_attractors(network, states, attractors, comm)
    if missed.size:
        raise ConvergenceError(
            f"the basin of {state_text(missed[0], network.size, network.coding)} is not retained "
            "and may have any probability; add it to the seeds"
        )


class Excursions:
    """The retained paths from each restart state to the next. All methods are collective.

    Arrays have a row for each of the sorted `restart_states`, and fluxes are per step.

    Attributes
    ----------
    occupations
        The distributed fraction of the excursion's time that is spent in each state.
    unfinished_fluxes
        The distributed flux that was not propagated further, and counts as leakage.
    rates, leakages
        The flux into each other restart state, and the flux that leaks before reaching one.
    weights
        The fraction of time in these excursions, if leakage is restarted uniformly.
    is_reference
        Whether this is the restart state of the largest weight, or its equivalent spin flip.
    """

    def __init__(
        self,
        network: Network,
        retained: RetainedStates,
        restart_states: Integers,
        comm: Communicator,
        monitor: ProgressMonitor,
    ) -> None:
        self.network, self.restart_states, self.comm = network, restart_states, comm
        self.matrix = assemble_truncated_matrix(network, retained, comm, include_diagonal=False)
        self.local_states = comm.get_local_rows(retained.states)
        self.occupations = (restart_states[:, None] == self.local_states).astype(float)
        self.unfinished_fluxes = np.zeros_like(self.occupations)
        arrivals, leaked_masses = self._propagate_excursions(monitor)
        durations = comm.sum(self.occupations.sum(axis=1))
        self.occupations /= durations[:, None]
        self.unfinished_fluxes /= durations[:, None]
        self.leakages = leaked_masses / durations
        self.rates = comm.sum(arrivals) / durations[:, None]
        np.fill_diagonal(self.rates, 0)
        self.weights = _solve_stationary(self.rates + self.leakages[:, None] / restart_states.size)
        reference = restart_states[[self.weights.astype(np.float32).argmax()]]
        self.is_reference = np.isin(restart_states, add_spin_flipped_states(network, reference))

    def find_nearest_restarts(self) -> Integers:
        """Return for each local state the row of the restart state with the largest occupation."""
        indices = self.matrix.retained.find_indices(self.restart_states).astype(np.int64)
        return indices[self.occupations.argmax(axis=0)]

    def bound_return_time(self, return_bound: ReturnTimeBound) -> float:
        """Bound the mean time in which any one excursion's leakage reaches a restart state."""
        states, leakage = self.local_states, self.matrix.leakage
        return 2 + max(
            return_bound.bound_mean_time(states, masses + flux, masses * leakage + flux, self.comm)
            for masses, flux in zip(self.occupations, self.unfinished_fluxes, strict=True)
        )

    def estimate_return_time(self) -> float:
        """Estimate by sampled walks how soon leakage or a random state reaches a restart state."""
        network, restart_states = self.network, self.restart_states
        check_known_attractors(network, self.matrix.retained.states, restart_states, self.comm)
        rng = np.random.default_rng(3)
        # Sample the stationary leakage, and then that of all excursions equally.
        starts = [
            self.matrix.sample_dropped_targets(weights @ self.occupations, SAMPLE_COUNT, rng)
            for weights in (self.weights, self.leakages.min() / self.leakages)
        ]
        offsets = np.cumsum([sample.size for sample in starts])
        starts.append(sample_search_starts(network))
        local_result = sample_hitting_times(
            network, np.concatenate(starts), lambda states: np.isin(states, restart_states), rng
        )
        times, final_states = self.comm.allgather_object(local_result)[0]
        if times.max() == np.inf:
            raise _create_trap_error(network, final_states[times.argmax()])
        return max(1 + estimate_mean_time(sample + 1, times) for sample in np.split(times, offsets))

    def bound_hitting_time(self, return_time: float) -> float:
        """Bound H, if the leakage reaches some restart state in `return_time` steps on average."""
        is_other = ~self.is_reference
        arrival_rates = self.rates[is_other][:, self.is_reference].sum(axis=1)
        leakages = self.leakages[is_other]
        max_time = 0.0
        for start in range(leakages.size):
            # If this restart state is the worst, sending all leakage to it gives an upper bound.
            rates = self.rates[np.ix_(is_other, is_other)]
            rates[:, start] += arrival_rates + leakages
            weights = _solve_stationary(rates)
            arrival_rate = max(weights @ arrival_rates, 1e-150)
            max_time = max(max_time, (1 + return_time * weights @ leakages) / arrival_rate)
        return return_time + max_time

    def bound_error(self, return_time: float) -> float:
        """Return 2ℓH."""
        return float(2 * self.weights @ self.leakages * self.bound_hitting_time(return_time))

    def select_for_refinement(self, return_time: float, tol: float) -> Booleans:
        """Return which excursions leak too much, relative to `tol` or to their retained flux."""
        errors = 2 * self.weights * self.leakages * self.bound_hitting_time(return_time)
        is_leakage_dominant = self.leakages > self.rates.sum(axis=1)
        return (errors > tol / errors.size) | (~self.is_reference & is_leakage_dominant)

    def _propagate_excursions(self, monitor: ProgressMonitor) -> tuple[Floats, Floats]:
        """Accumulate the unnormalised `occupations` and `unfinished_fluxes` along the jump chain.

        Returns this rank's term of the arrival probabilities, and each excursion's leaked mass.
        """
        matrix, leakage = self.matrix, self.matrix.leakage
        exit_probabilities = matrix.rows.sum(axis=1) + leakage
        local_restarts = np.flatnonzero(np.isin(self.local_states, self.restart_states))
        columns = np.searchsorted(self.restart_states, self.local_states[local_restarts])
        leaked_masses = np.zeros(self.restart_states.size)
        arrivals = np.zeros((leaked_masses.size, leaked_masses.size))
        with assemble_sparse_matrix(matrix.rows, self.comm) as products:
            for source, occupation in enumerate(self.occupations):
                increment = occupation
                for _ in range(_MAX_JUMPS):
                    monitor.record_product()
                    flux = products.rmatvec(increment)
                    arrivals[source, columns] += flux[local_restarts]
                    flux[local_restarts] = 0
                    unfinished_mass, leaked_mass = self.comm.sum([flux.sum(), occupation @ leakage])
                    if unfinished_mass <= _EXCURSION_RTOL * leaked_mass:
                        break
                    increment = flux / exit_probabilities
                    occupation += increment
                else:
                    trap_index = matrix.layout.allgather(flux).argmax()
                    raise _create_trap_error(self.network, matrix.retained.states[trap_index])
                leaked_masses[source] = leaked_mass + unfinished_mass
                self.unfinished_fluxes[source] = flux
        return arrivals, leaked_masses


def _solve_stationary(rates: Floats) -> Floats:
    return np.exp(compute_log_stationary(np.maximum(compute_log(rates), _MIN_LOG_RATE)))


def _has_symmetric_distribution(network: Network) -> bool:
    # Without full support, spin-flipped states could lie in two recurrent classes of any weights.
    return is_spin_flip_symmetric(network) and network.response.positive


def _flip_spins(network: Network, states: Integers) -> Integers:
    return states ^ ((1 << network.size) - 1)


def _create_trap_error(network: Network, state: int) -> ConvergenceError:
    return ConvergenceError(
        f"the chain is trapped near {state_text(state, network.size, network.coding)}, away from "
        "the retained attractors; add that state to the seeds, or raise beta"
    )


def _create_return_time_error(return_bound: ReturnTimeBound) -> ConvergenceError:
    time = return_bound.max_time
    bound = f"only bounded by {time:.1g} steps" if time < np.inf else "not bounded"
    return ConvergenceError(
        "another basin could not be ruled out, as the time to return to the retained ones from an "
        f"arbitrary state is {bound}; raise memory, or use each basin's distribution or an exact "
        "method"
    )


def _create_tolerance_error(error: float, tol: float) -> ConvergenceError:
    change = f"by {error:.1g} in L1, more than tol={tol:g}" if error < 1 else "completely"
    return ConvergenceError(
        f"the dropped transitions could change the weights of the basins {change}; "
        "raise memory or tol, or use each basin's distribution"
    )
