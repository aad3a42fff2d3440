"""First passages, from the stationary distribution of a chain that restarts at each absorption.

That distribution is computed without subtraction, so the results have a small relative error
however rare the event is.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ... import planning
from ...arrays import LOG_TINY, Booleans, Floats, Integers
from ...linalg.arithmetic import LogArithmetic
from ...linalg.partition import Partition, compute_log_sums_by_label
from ...model.network import Network
from ...model.recurrence import RecurrentClass
from ...model.state_sets import StateSet
from ...model.transitions import has_full_support
from ...model.validation import parse_choice
from ...operators.base import Operator
from ...operators.dense import DenseOperator
from ...operators.derived import RestartedOperator
from ...operators.registry import METHODS
from ...operators.state_spaces import IndexedStateSpace, UnitSpace
from ...runtime.communicator import Communicator
from ...runtime.threads import limit_blas_to_one_thread
from ...tolerance import check_tolerance, create_direct_method_error
from ..monitor import ProgressMonitor
from ..recurrence import enumerate_recurrent_classes
from ..stationary.aggregation import solve_by_aggregation
from ..stationary.iteration import Measure

PASSAGE_METHODS = tuple(name for name in METHODS if name not in ("closed-form", "truncated"))
LOG_RANGE = 746.0  # Beyond e^±LOG_RANGE, a double is 0 or infinite.
_STEP_ARITHMETIC = LogArithmetic(4 * LOG_RANGE)
_MIN_LINEAR_LOG_PROBABILITY = LOG_TINY + 60  # Above this, terms that underflow are negligible.


@dataclass(frozen=True, eq=False)
class PassageResult:
    """The log mean time to absorption, and the log probability of absorption in each target.

    `error` estimates the largest relative error of the time and the probabilities.
    """

    log_time: float
    log_probabilities: Floats
    error: float


class PassageProblem:
    """A network's chain, lumped only by symmetries that fix each row of `fixed_states`.

    All methods are collective. Vectors are replicated on every rank, and indexed by `space`.
    """

    def __init__(
        self,
        network: Network,
        comm: Communicator,
        fixed_states: Floats,
        method: str,
        tol: float,
        monitor: ProgressMonitor,
    ) -> None:
        self.network = network
        self.comm = comm
        self.requested_method = method
        self.tol = tol
        self.monitor = monitor
        self.plan = planning.plan_passage(network, comm, method, fixed_states)
        self.space: IndexedStateSpace = self.plan.operator_plan.space

    @property
    def operator(self) -> Operator:
        """The operator of `plan`, which `_solve_restarted` may replace by a fallback."""
        return self.plan.operator

    @property
    def solver_name(self) -> str:
        from ...linalg.eigensolvers import get_solver_name

        if not self.plan.is_iterative:
            return "gth"
        return get_solver_name(replace(self.comm, device=self.plan.device))

    @cached_property
    def recurrent_classes(self) -> list[RecurrentClass]:
        """The recurrent classes, with the indices of `space`."""
        space = self.space
        if not isinstance(space, UnitSpace):
            # Raises if lumping into counts could merge several classes.
            space.find_recurrent_classes(self.comm, self.operator.min_log_probability)
        elif not has_full_support(self.network):
            return [
                RecurrentClass(space.orbits.find_indices(recurrent.states), recurrent.period)
                for recurrent in enumerate_recurrent_classes(self.network, self.comm)
            ]
        return [RecurrentClass(np.arange(space.size), 1)]

    def find_trapped_states(self, absorbing_mask: Booleans) -> Booleans:
        """Return the mask of the recurrent classes that are disjoint from `absorbing_mask`."""
        trapped_mask = np.zeros_like(absorbing_mask)
        for recurrent in self.recurrent_classes:
            trapped_mask[recurrent.states] = not absorbing_mask[recurrent.states].any()
        return trapped_mask

    def advance_log_distribution(self, log_distribution: Floats) -> Floats:
        """Return the logarithm of x·P, given that of x, accurate far below a double's range."""
        operator = self.operator
        if isinstance(operator, DenseOperator):
            return operator.advance_log_distribution(log_distribution)
        layout = operator.layout
        log_input = layout.scatter_from_host(log_distribution)
        self.monitor.record_product()
        is_in_range = operator.min_log_probability > _MIN_LINEAR_LOG_PROBABILITY
        if self.space.is_fully_connected and is_in_range:
            return np.log(layout.gather_to_host(operator.rmatvec(np.exp(log_input))))

        requires_splitting = operator.cost_model.always_excludes_dominant
        dominant = operator.split_dominant() if requires_splitting else None
        product = operator.prepare_partitioned_product(
            Partition.create_trivial(layout), _STEP_ARITHMETIC, exclude_dominant=bool(dominant)
        )
        log_output = layout.gather_to_host(product(log_input).combine_blocks(np.zeros(1)))
        # The product has a positive floor, even for impossible transitions.
        log_output[~self.space.find_one_step_targets(log_distribution > -np.inf)] = -np.inf
        if dominant is None:
            return log_output
        log_fluxes = log_input + dominant.log_probability
        if dominant.targets is None:
            return np.logaddexp(log_output, layout.gather_to_host(log_fluxes))
        log_inflows = Partition(dominant.targets, layout.size).compute_log_sums(log_fluxes)
        return np.logaddexp(log_output, layout.comm.logsumexp(log_inflows))

    def solve_class(self, states: Integers, measure: Measure | None = None) -> tuple[Floats, float]:
        """Return the log stationary distribution on a recurrent class, and its relative error."""
        class_mask = np.zeros(self.space.size, dtype=bool)
        class_mask[states] = True
        log_start = np.where(class_mask, -np.log(class_mask.sum()), -np.inf)
        return self._solve_restarted(log_start, ~class_mask, class_mask, measure)

    def solve_passage(
        self,
        log_start: Floats,
        target_labels: Integers,
        target_count: int,
        *,
        requires_time: bool,
        log_range: float,
    ) -> PassageResult:
        """Solve for the first passage from the distribution e^`log_start` to any of the targets.

        `target_labels` is the index of each state's target, or −1. The time is defined only if
        `requires_time`, and is infinite if absorption is not certain. A logarithm outside
        ±`log_range` is only known to lie outside it.
        """
        trapped_label, free_label = target_count, target_count + 1
        label_count = target_count + 2
        labels = np.where(target_labels < 0, free_label, target_labels)
        labels[self.find_trapped_states(target_labels >= 0)] = trapped_label
        absorbing_mask = labels != free_label
        reachable_mask = self.space.find_reachable_states(log_start > -np.inf, absorbing_mask)
        is_reached = np.bincount(labels[reachable_mask], minlength=label_count) > 0
        solves_time = requires_time and is_reached[free_label] and not is_reached[trapped_label]
        default_log_time = np.inf if is_reached[trapped_label] else -np.inf

        def compute_result(log_distribution: Floats, error: float = 0.0) -> PassageResult:
            log_reachable = np.where(reachable_mask, log_distribution, -np.inf)
            log_masses = compute_log_sums_by_label(log_reachable, labels, label_count)
            log_masses = log_masses - np.logaddexp.reduce(log_masses[:free_label])
            log_time = log_masses[free_label] if solves_time else default_log_time
            return PassageResult(log_time, log_masses[:target_count], error)

        def measure_results(log_distribution: Floats) -> Floats:
            result = compute_result(log_distribution)
            log_rate = -result.log_time if solves_time else 0.0
            log_probabilities = result.log_probabilities[is_reached[:target_count]]
            return np.maximum(np.append(log_rate, log_probabilities), -log_range)

        if not is_reached[free_label]:  # The start is already absorbed.
            return compute_result(log_start)
        if not solves_time and is_reached[:free_label].sum() == 1:  # Only one outcome is possible.
            return compute_result(np.zeros(self.space.size))
        log_distribution, error = self._solve_restarted(
            log_start, absorbing_mask, reachable_mask, measure_results
        )
        return compute_result(log_distribution, 2 * error)

    def _solve_restarted(
        self,
        log_start: Floats,
        absorbing_mask: Booleans,
        reachable_mask: Booleans,
        measure: Measure | None,
    ) -> tuple[Floats, float]:
        """As `DenseOperator.solve_restarted`, for any operator.

        `measure` is as for `solve_by_aggregation`, but takes a replicated vector.
        """
        tol = self.tol / 2  # The results are ratios.
        if isinstance(self.operator, DenseOperator):
            log_distribution, error = self.operator.solve_restarted(
                log_start, absorbing_mask, reachable_mask
            )
            if error <= tol:
                return log_distribution, error
            method = self.requested_method
            fallback = planning.plan_passage_fallback(self.network, self.comm, method)
            if fallback is None:
                raise create_direct_method_error("direct", error, self.tol)
            self.plan = fallback

        layout = self.operator.layout
        # Absorbing states may block the shortest paths, unless those are single transitions.
        min_log_probability = -np.inf
        if self.space.is_fully_connected:
            min_log_probability = self.operator.min_log_probability + log_start.max()
        restart_mask = layout.scatter_from_host(absorbing_mask | ~reachable_mask)
        log_rates = np.where(restart_mask, 0.0, -np.inf)
        restarted = RestartedOperator(
            self.operator, log_rates, layout.scatter_from_host(log_start), min_log_probability
        )
        local_measure = (lambda logs: measure(layout.gather_to_host(logs))) if measure else None
        monitor = self.monitor.create_child_monitor()
        solution = solve_by_aggregation(restarted, tol, monitor, local_measure)
        log_distribution = layout.gather_to_host(solution.log_distribution)
        return np.where(reachable_mask, log_distribution, -np.inf), solution.error


@contextmanager
def create_passage_problem(
    network: Network,
    comm: Communicator,
    sets: list[StateSet],
    method: str,
    tol: float,
    monitor: ProgressMonitor,
) -> Iterator[PassageProblem]:
    """Yield a problem whose lumping preserves `sets`, once all ranks agree on them. Collective."""
    fingerprint = [value for state_set in sets for value in state_set.fingerprint()]
    comm.check_same("states or options", method, tol, *fingerprint)
    check_tolerance(tol)
    method = parse_choice(method, "method", PASSAGE_METHODS)
    rows = [state_set.fixed_states for state_set in sets]
    fixed_states = np.vstack([np.empty((0, network.size)), *rows])
    with limit_blas_to_one_thread():
        yield PassageProblem(network, comm, fixed_states, method, tol, monitor)
