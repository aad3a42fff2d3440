"""Detailed balance on the recurrent classes of a chain with impossible transitions.

A spanning tree of each class determines a candidate distribution, which every other transition
must balance.
"""

import numba
import numpy as np

from ..arrays import EPSILON, Floats, Integers
from ..errors import TooLarge
from ..model.network import Network
from ..model.states import encode_states, iterate_batches
from ..model.transitions import check_tail_resolution, compute_log_flips
from ..runtime.communicator import Communicator
from ..runtime.memory import check_memory
from ..solvers.recurrence import enumerate_recurrent_classes

_MAX_TRANSITIONS = 10**9
_VIOLATION = -1  # a sentinel value of the transition count


def is_reversible_on_classes(network: Network, comm: Communicator) -> bool:
    """Return whether the chain is reversible on each of its recurrent classes. Collective."""
    # A class of one or two states is always reversible.
    classes = [c for c in enumerate_recurrent_classes(network, comm) if c.states.size > 2]
    if not classes:
        return True
    if any(recurrent_class.period > 2 for recurrent_class in classes):
        return False
    states = np.concatenate([recurrent_class.states for recurrent_class in classes])
    required_bytes = (16 * network.size + 40) * states.size + (8 << network.size)
    check_memory(comm, required_bytes, "checking detailed balance", "use fewer units")
    log_factors = np.empty((states.size, network.size, 2))
    masks = np.empty((states.size, 2), dtype=np.int64)
    log_range = 0.0
    for batch_slice, _ in iterate_batches(range(states.size)):
        log_flip, log_stay = compute_log_flips(network, states[batch_slice])
        log_factors[batch_slice, :, 0], log_factors[batch_slice, :, 1] = log_stay, log_flip
        masks[batch_slice, 0] = encode_states(log_stay > -np.inf)
        masks[batch_slice, 1] = encode_states(log_flip > -np.inf)
        log_range = max(log_range, -log_flip[log_flip > -np.inf].min(initial=0))
    rtol = 4 * (network.size + 2) * EPSILON
    rtol += network.size * float(check_tail_resolution(network, log_range))
    rows = np.empty(1 << network.size, dtype=np.int64)
    rows[states] = np.arange(states.size)
    is_single_unit = network.schedule.is_single_unit
    transition_count = _check_transitions(states, rows, log_factors, masks, is_single_unit, rtol)
    if transition_count > _MAX_TRANSITIONS:
        raise TooLarge(
            f"no violation of detailed balance was found within the limit of {_MAX_TRANSITIONS:g} "
            "transitions; use fewer units"
        )
    return transition_count != _VIOLATION


@numba.njit(cache=True)
def _check_transitions(
    states: Integers,
    rows: Integers,
    log_factors: Floats,
    masks: Integers,
    is_single_unit: bool,
    rtol: float,
) -> int:
    """Return `_VIOLATION`, or the number of transitions that a breadth-first search checked.

    `rows` inverts `states`. The last axis of `log_factors` and of `masks` is stay, flip.
    """
    unit_count = log_factors.shape[1]
    log_weights = np.zeros(states.size)
    errors = np.full(states.size, -1.0)  # negative until the state is visited
    queue = np.empty(states.size, dtype=np.int64)
    head = tail = transition_count = 0
    for root in range(states.size):
        if errors[root] < 0:
            errors[root] = 0.0
            queue[tail] = root
            tail += 1
        while head < tail and transition_count <= _MAX_TRANSITIONS:
            source = queue[head]
            head += 1
            stay_mask, flip_mask = masks[source, 0], masks[source, 1]
            optional_flips = flip_mask if is_single_unit else flip_mask & stay_mask
            submask = optional_flips
            while submask >= 0:
                if is_single_unit:  # Iterate over the bits.
                    flips = submask & -submask
                    submask = submask ^ flips if submask != flips else -1
                else:  # Iterate over the submasks.
                    flips = submask | (flip_mask & ~stay_mask)
                    submask = (submask - 1) & optional_flips if submask else -1
                target = rows[states[source] ^ flips]
                log_forward = log_backward = 0.0
                for unit in range(unit_count):
                    bit = flips >> unit & 1
                    if bit or not is_single_unit:
                        log_forward += log_factors[source, unit, bit]
                        log_backward += log_factors[target, unit, bit]
                if log_backward == -np.inf:
                    return _VIOLATION
                transition_count += 1
                log_weight = log_weights[source] + log_forward - log_backward
                error = errors[source] + rtol * (unit_count - log_forward - log_backward)
                if errors[target] < 0:
                    log_weights[target], errors[target] = log_weight, error
                    queue[tail] = target
                    tail += 1
                elif abs(log_weight - log_weights[target]) > error + errors[target]:
                    return _VIOLATION
    return transition_count
