"""Proved bounds on the mean time until the untruncated chain reaches a target, from any state.

Sampling cannot supply these: a basin that no sample enters may have nearly all the probability.
If every state reaches a target within T steps with probability at least p, the mean time is at most
T/p. Products with P, single paths and `subcube_search` find such T and p; `shell_bound` solves a
dominating chain instead.
"""

from dataclasses import dataclass

import numpy as np

from ... import planning
from ...arrays import EPSILON, Booleans, Floats, Integers
from ...errors import TooLarge
from ...linalg.vector import VectorLayout
from ...model.network import Network
from ...model.states import decode_spins, encode_states, iterate_batches
from ...model.transitions import compute_log_flips, find_dominant_transitions
from ...operators.unit_operator import MAX_UNITS
from ...runtime.communicator import Communicator
from ...runtime.memory import check_memory
from ..monitor import ProgressMonitor
from .field_bounds import has_monotone_response
from .shell_bound import ShellBound, compute_shell_bound
from .subcube_search import MIN_LOG_PROBABILITY, search_subcubes
from .walks import SEARCH_START_COUNT, compute_update_interval

_SECONDS_PER_BYTE = 1e-8  # `memory` limits the time too.
_SUFFICIENT_SWEEPS = 100.0  # Below this bound, no other proof is attempted.
_RELEVANT_LEVELS = 6  # A truncation rarely leaks at a larger distance.

# The proof by products.
_SECONDS_PER_STATE = 2e-8
_SECONDS_PER_PRODUCT = 2e-4
_MIN_SWEEPS, _MAX_SWEEPS = 8, 1024
_SUFFICIENT_PROBABILITY = 0.25
_STALLED_RATIO = 0.8
_TRAPPED_PROBABILITY = 1e-6

# The proof by paths.
_MAX_PATH_TARGETS = 2  # With more, the retained paths rarely determine the basins' weights.
_SECONDS_PER_STATE_AND_UNIT = 4e-8
_BYTES_PER_STATE = 80
_MIN_ALPHA = 0.6  # Below about 1/2, the dominant transition is the self-transition.
_DOUBLING_COUNT = 9
_MAX_ROUNDS = 6
_LOG_SUFFICIENT_PROBABILITY = -14.0


@dataclass(frozen=True, eq=False)
class ReturnTimeBound:
    """`max_time` bounds the mean time from every state, and is infinite if nothing was proved.

    `method` names the proof, and `shells` refines it by distance. `slow_states` did not return
    during the proof, and may lie in a basin that is not retained.
    """

    max_time: float
    method: str
    shells: ShellBound | None
    slow_states: Integers

    def bound_mean_time(
        self, states: Integers, masses: Floats, leakages: Floats, comm: Communicator
    ) -> float:
        """Bound the mean time from the targets of the flux `leakages`. Collective.

        `masses` and `leakages` are distributed over `states`. The part of that flux that enters a
        level is bounded by its total, and by the flux of `masses` into that level.
        """
        if self.shells is None or self.max_time == np.inf:
            return self.max_time
        distances = np.bitwise_count(states ^ self.shells.centre)
        shell_masses, shell_leakages = (
            comm.sum(np.bincount(distances, weights, len(self.shells.tails)).astype(np.float64))
            for weights in (masses, leakages)
        )
        fluxes = np.minimum(shell_leakages[:, None], shell_masses[:, None] * self.shells.tails)
        increments = np.diff(np.minimum(self.shells.times, self.max_time), prepend=0)
        return float(fluxes.sum(axis=0) / shell_leakages.sum() @ increments)


def prove_return_time(
    network: Network, targets: Integers, comm: Communicator, memory: float, monitor: ProgressMonitor
) -> ReturnTimeBound:
    """Bound the mean time to any of `targets`, trying the cheapest proof first. Collective."""
    bounds = {"none": np.inf}
    shells, slow_states = None, targets[:0]
    has_interval_bounds = has_monotone_response(network)
    if has_interval_bounds:
        includes_spin_flip = (targets[0] ^ ((1 << network.size) - 1)) in targets
        local_shells = compute_shell_bound(network, int(targets[0]), includes_spin_flip)
        shells = comm.allgather_object(local_shells)[0]
        bounds["bounds on the fields at each Hamming distance"] = shells.times[-1]
    sufficient_time = _SUFFICIENT_SWEEPS * compute_update_interval(network)
    if shells is None or shells.times[:_RELEVANT_LEVELS][-1] > sufficient_time:
        arguments = network, targets, comm, memory, monitor
        if result := bound_by_products(*arguments):
            bounds["products with the full transition matrix"], slow_states = result
        else:
            subcube_time = np.inf
            if has_interval_bounds:
                subcube_time, slow_states = comm.allgather_object(
                    search_subcubes(network, targets)
                )[0]
                bounds["a complete search over subcubes"] = subcube_time
            uses_paths = subcube_time == np.inf and targets.size <= _MAX_PATH_TARGETS
            if uses_paths and (result := bound_by_paths(*arguments)):
                bounds["a path from each of the 2^N states"], slow_states = result
    method = min(bounds, key=bounds.__getitem__)
    return ReturnTimeBound(float(bounds[method]), method, shells, slow_states)


def bound_by_products(
    network: Network, targets: Integers, comm: Communicator, memory: float, monitor: ProgressMonitor
) -> tuple[float, Integers] | None:
    """Return a bound on the mean time to `targets` from any state, and states that seem trapped.

    T products with P give each state's probability of arriving within T steps, at far less cost
    than a solve. Returns None if they would exceed the time that `memory` allows, as modelled for
    one core so that the result does not depend on the machine. Collective.
    """
    spins = decode_spins(targets, network.size)
    vector_count = 8 + 3 * comm.size  # Three vectors are replicated.
    requirements = planning.SolveRequirements(
        is_stationary_only=True, fixed_states=spins, vector_count=vector_count, product_count=100
    )
    try:
        plan = planning.choose_plan(network, comm, "iterative", requirements).operator_plan
    except TooLarge:
        return None
    seconds = plan.product_seconds + _SECONDS_PER_STATE * plan.state_count + _SECONDS_PER_PRODUCT
    interval = compute_update_interval(network)
    max_step_count = int(min(_SECONDS_PER_BYTE * memory / seconds, _MAX_SWEEPS * interval))
    if max_step_count < _MIN_SWEEPS * interval:
        return None

    operator, space = plan.build(), plan.space
    layout = VectorLayout(comm, space.size)
    is_target = np.isin(layout.create_indices(), space.find_indices(spins))
    probabilities = is_target.astype(np.float64)
    time_bound = previous_bound = np.inf
    next_stall_check = _MIN_SWEEPS * interval
    for step_count in range(1, max_step_count + 1):
        monitor.record_product()
        probabilities = np.where(is_target, 1.0, operator.matvec(probabilities))
        rounding = 16 * EPSILON * network.size * step_count
        min_probability = -comm.max_entry(-probabilities) * (1 - 1e-3) - rounding
        if min_probability > 0:
            time_bound = min(time_bound, step_count / min_probability)
        if min_probability >= _SUFFICIENT_PROBABILITY:
            break
        if step_count >= next_stall_check:
            # While the bound is infinite, a long transient may still be in progress.
            can_stop = time_bound < np.inf or step_count > network.size * interval
            if can_stop and time_bound >= _STALLED_RATIO * previous_bound:
                break
            next_stall_check *= 2
            previous_bound = time_bound

    probabilities = layout.allgather(probabilities)
    indices = np.argsort(probabilities, kind="stable")[:SEARCH_START_COUNT]
    is_slow = probabilities[indices] < _TRAPPED_PROBABILITY
    return time_bound, encode_states(space.decode_spins(indices) > 0)[is_slow]


def bound_by_paths(
    network: Network, targets: Integers, comm: Communicator, memory: float, monitor: ProgressMonitor
) -> tuple[float, Integers] | None:
    """As `bound_by_products`, by one path from each state, for synchronous updates. Collective.

    A path takes the dominant transitions, except that one unit deviates where that leaves another
    attractor or improves an improbable path. This costs N·2^N; a product with a dense P costs 4^N.
    """
    state_count = 1 << network.size
    seconds = _SECONDS_PER_STATE_AND_UNIT * network.size * state_count
    is_supported = network.schedule.is_synchronous and network.alpha.min() >= _MIN_ALPHA
    if not is_supported or network.size > MAX_UNITS or seconds > _SECONDS_PER_BYTE * memory:
        return None
    try:
        check_memory(comm, _BYTES_PER_STATE * state_count, "a path from each state", "")
    except TooLarge:
        return None

    successors, log_steps = _list_dominant_transitions(network, VectorLayout(comm, state_count))
    successors[targets] = targets
    log_steps[targets] = 0
    is_target = np.zeros(state_count, dtype=bool)
    is_target[targets] = True
    time_bound, slow_states = np.inf, targets[:0]
    for _ in range(_MAX_ROUNDS):
        monitor.record_product()
        final_states, log_arrivals, lengths = _extend_paths(successors, log_steps, is_target)
        has_arrived = is_target[final_states]
        log_arrivals[~has_arrived] = -np.inf
        min_log_arrival = log_arrivals.min()
        if min_log_arrival > MIN_LOG_PROBABILITY:
            time_bound = min(time_bound, max(lengths.max(), 1) * np.exp(1e-6 - min_log_arrival))
        trapped = np.unique(final_states[~has_arrived]).astype(np.int64)
        improbable = np.flatnonzero(has_arrived & (log_arrivals < _LOG_SUFFICIENT_PROBABILITY))
        states = np.append(trapped, improbable)
        if not 0 < states.size <= max(state_count // 4, SEARCH_START_COUNT):
            break
        deviations, log_deviations = _choose_deviations(network, states, log_arrivals, comm)
        is_better = log_deviations + log_arrivals[deviations] > log_arrivals[states] + 1e-6
        successors[states[is_better]] = deviations[is_better]
        log_steps[states[is_better]] = log_deviations[is_better]
        is_slow = log_deviations[: trapped.size] < _LOG_SUFFICIENT_PROBABILITY
        slow_states = np.union1d(slow_states, trapped[is_slow])[:SEARCH_START_COUNT]
        if not is_better.any():
            break
    return float(time_bound), slow_states


def _list_dominant_transitions(network: Network, layout: VectorLayout) -> tuple[np.ndarray, Floats]:
    """Return every state's dominant target and its log probability, replicated. Collective."""
    targets, log_steps = np.empty(layout.local_size, np.int32), np.empty(layout.local_size)
    with layout.comm.synchronize_errors():
        for batch, states in iterate_batches(layout.local_range):
            targets[batch], log_steps[batch], _ = find_dominant_transitions(network, states)
    return layout.allgather(targets), layout.allgather(log_steps)


def _extend_paths(
    successors: np.ndarray, log_steps: Floats, is_target: Booleans
) -> tuple[np.ndarray, Floats, np.ndarray]:
    """Return each path's end, log probability and length, by pointer doubling up to 512 steps."""
    final_states, log_probabilities = successors.copy(), log_steps.copy()
    lengths = (~is_target).astype(np.int32)
    active = np.flatnonzero(~is_target[final_states])
    for _ in range(_DOUBLING_COUNT):
        midpoints = final_states[active]
        log_probabilities[active] += log_probabilities[midpoints]
        lengths[active] += lengths[midpoints]
        final_states[active] = final_states[midpoints]
        active = active[~is_target[final_states[active]]]
    return final_states, log_probabilities, lengths


def _choose_deviations(
    network: Network, states: Integers, log_arrivals: Floats, comm: Communicator
) -> tuple[Integers, Floats]:
    """Return each state's single deviation that most probably arrives, and its log probability.

    Collective.
    """
    layout = VectorLayout(comm, states.size)
    local_states = layout.get_local_entries(states)
    targets, log_steps = np.empty_like(local_states), np.empty(local_states.size)
    for batch, _ in iterate_batches(range(local_states.size)):
        log_flip, log_stay = compute_log_flips(network, local_states[batch])
        successors = local_states[batch] ^ encode_states(log_flip > log_stay)
        candidates = successors[:, None] ^ (1 << np.arange(network.size))
        log_dominant = np.maximum(log_flip, log_stay).sum(axis=1, keepdims=True)
        log_deviations = log_dominant - np.abs(log_flip - log_stay)
        log_deviations[log_arrivals[candidates] == -np.inf] = -np.inf
        best_units = (log_deviations + log_arrivals[candidates]).argmax(axis=1)
        rows = np.arange(best_units.size)
        targets[batch] = candidates[rows, best_units]
        log_steps[batch] = log_deviations[rows, best_units]
    return layout.allgather(targets), layout.allgather(log_steps)
