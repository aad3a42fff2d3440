"""The recurrent classes of a chain, by enumeration of its states."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import planning
from ..arrays import EPSILON, Booleans, Integers
from ..errors import NotErgodic, TooLarge
from ..model.network import Network
from ..model.responses.base import SIGN
from ..model.states import decode_spins, encode_states, state_text
from ..model.transitions import compute_log_flips, has_full_support
from ..runtime.communicator import Communicator
from ..runtime.memory import check_memory
from ..runtime.signals import run_interruptibly
from ..runtime.threads import ThreadPool

if TYPE_CHECKING:
    from ..model.recurrence import RecurrentClass

MAX_ENUMERATED_TRANSITIONS = 2e10  # one to two minutes of enumeration
_MAX_UNITS = 30
_SAMPLE_COUNT = 2**13
_BLOCKS_PER_TASK = 256
_MAX_INLINE_STATES = 2**20  # Below this, a kernel finishes too soon to require interruption.
_SIGN_TABLE_BYTES_PER_STATE = 44
_BYTES_PER_ATTRACTOR = 500


@dataclass(frozen=True, eq=False)
class Attractor:
    """A fixed point or a cycle, or a recurrent class if the noiseless dynamics are still random.

    Attributes
    ----------
    states
        The indices: for a cycle in the order visited, from the lowest; otherwise ascending.
    period
        The period; 1 for a fixed point or an aperiodic class.
    basin_size
        How many of the 2^N initial states lead to it: an `int` for deterministic dynamics, and
        otherwise the expected number.
    """

    states: Integers
    period: int
    basin_size: float


def recurrent_classes(network: Network, *, comm: Any = None) -> list[RecurrentClass]:
    """Return the closed communicating classes, in the order of their lowest states. Collective.

    The stationary distribution is unique exactly when there is one.

    Parameters
    ----------
    network, comm
        As for `stationary`.
    """
    from ..model.recurrence import RecurrentClass

    classes = enumerate_recurrent_classes(network, planning.validate_collective_call(network, comm))
    return [RecurrentClass(np.sort(recurrent.states), recurrent.period) for recurrent in classes]


def is_ergodic(network: Network, *, comm: Any = None) -> bool:
    """Return whether every initial distribution converges to the same limit. Collective.

    That holds if there is one recurrent class and its period is 1; there may be transient states.
    A single periodic class has a unique stationary distribution, but is not ergodic. All states
    are enumerated only if some transition is impossible.

    Parameters
    ----------
    network, comm
        As for `stationary`.
    """
    comm = planning.validate_collective_call(network, comm)
    if has_full_support(network):
        return True
    classes = enumerate_recurrent_classes(network, comm)
    return len(classes) == 1 and classes[0].period == 1


def enumerate_recurrent_classes(
    network: Network, comm: Communicator
) -> Sequence[RecurrentClass | Attractor]:
    """Return the recurrent classes sorted by lowest state, or raise `TooLarge`. Collective."""
    from ..model.recurrence import find_recurrent_classes

    if network.response is SIGN and network.schedule.has_standard_form:
        successors, tie_masks = build_sign_table(network, comm)
        if is_deterministic(network, tie_masks):
            return sorted(find_cycles(successors, comm), key=lambda cycle: cycle.states[0])
    check_enumeration_cost(network, comm)
    return find_recurrent_classes(network)


def get_unique_class(
    classes: Sequence[RecurrentClass | Attractor],
    network: Network,
    hint: str = "or solve each class with class_laws",
) -> Integers:
    """Return the states of the only recurrent class, or raise `NotErgodic` ending with `hint`."""
    if len(classes) > 1:
        first, second = (state_text(c.states[0], network.size, network.coding) for c in classes[:2])
        raise NotErgodic(
            f"the stationary distribution is not unique: the chain has {len(classes)} recurrent "
            f"classes, such as those of {first} and {second}; use a response with noise at every "
            f"field, {hint}"
        )
    return classes[0].states


def check_enumeration_cost(network: Network, comm: Communicator) -> None:
    """Raise `TooLarge` if `find_recurrent_classes` would exceed the limits. Collective.

    It visits each vertex of each distinct subcube of successors. Their number is sampled.
    """
    from ..model.recurrence import CLASS_SEARCH_BYTES_PER_STATE

    _check_enumeration_size(network, comm, CLASS_SEARCH_BYTES_PER_STATE)
    state_count = 1 << network.size
    is_cheap = not network.schedule.has_product_rows or network.response.positive
    if is_cheap or state_count**2 < MAX_ENUMERATED_TRANSITIONS:
        return
    states = np.random.default_rng(0).integers(state_count, size=_SAMPLE_COUNT)
    can_flip, can_stay = (logs > -np.inf for logs in compute_log_flips(network, states))
    free_bits = encode_states(can_flip & can_stay)
    fixed_bits = (states ^ encode_states(~can_stay)) & ~free_bits
    subcubes, occurrences = np.unique(fixed_bits * state_count + free_bits, return_counts=True)
    # A subcube that was sampled only once represents others that were not sampled.
    multiplicities = np.where(occurrences > 1, 1, state_count / _SAMPLE_COUNT)
    transition_count = 2.0 ** np.bitwise_count(subcubes % state_count) @ multiplicities
    max_transition_count = MAX_ENUMERATED_TRANSITIONS / 4
    if transition_count > max_transition_count:
        raise TooLarge(
            f"finding the recurrent classes would visit about {transition_count:.1g} transitions "
            f"between states, and the limit is {max_transition_count:g}; use fewer units"
        )


def is_deterministic(network: Network, tie_masks: np.ndarray) -> bool:
    """Return whether each state has one successor, given the result of `build_sign_table`."""
    updates_all_units = network.schedule.is_synchronous or network.size == 1
    return bool(updates_all_units and (network.alpha == 1).all() and not tie_masks.any())


def build_sign_table(network: Network, comm: Communicator) -> tuple[Integers, np.ndarray]:
    """Return each state's synchronous noiseless successor, and its bit mask of random ties.

    Collective.
    """
    from .sign_kernels import fill_sign_table

    _check_enumeration_size(network, comm, _SIGN_TABLE_BYTES_PER_STATE)
    unit_count, couplings = network.size, network.conditionals.couplings
    low_count = min(unit_count, 8 if unit_count < 16 else 10)
    high_count = unit_count - low_count
    low_spins = decode_spins(np.arange(1 << low_count), low_count)
    high_spins = decode_spins(np.arange(1 << high_count), high_count)
    low_fields = np.ascontiguousarray(couplings[:, :low_count] @ low_spins.T)
    high_fields = high_spins @ couplings[:, low_count:].T
    high_fields -= network.conditionals.offsets
    tie_tolerances = (unit_count + 2) * EPSILON * network.scaled_field_bounds
    tie_rule = tie_tolerances, network.tie == "up", network.tie == "random"
    successors = np.zeros(1 << unit_count, dtype=np.int64)
    tie_masks = np.zeros(1 << unit_count, dtype=np.int32)

    def fill_blocks(first_block: int, stop_requested: Booleans) -> None:
        if not stop_requested[0]:
            block_fields = high_fields[first_block : first_block + _BLOCKS_PER_TASK]
            fill_sign_table(low_fields, block_fields, first_block, *tie_rule, successors, tie_masks)

    thread_pool = ThreadPool.create_for_flops(comm, unit_count * 2.0**unit_count)
    thread_pool.map(fill_blocks, range(0, len(high_fields), _BLOCKS_PER_TASK))
    return successors, tie_masks


def find_cycles(successors: Integers, comm: Communicator) -> list[Attractor]:
    """Return the cycles of the map `successors`, by descending basin size. Collective."""
    from ..model.noiseless import find_cycle_representatives, label_cycles
    from .sign_kernels import concatenate_cycles

    labels = run_interruptibly(
        lambda: label_cycles(successors, find_cycle_representatives(successors)),
        is_inline=successors.size < _MAX_INLINE_STATES,
    )
    basin_sizes = np.bincount(labels)
    first_states = np.flatnonzero(basin_sizes)
    operation = f"listing {first_states.size:,} attractors"
    check_memory(comm, _BYTES_PER_ATTRACTOR * first_states.size, operation, "use fewer units")
    first_states = first_states[np.argsort(-basin_sizes[first_states], kind="stable")]
    offsets = np.zeros(first_states.size + 1, dtype=np.int64)
    states = concatenate_cycles(successors, first_states, offsets)
    cycles = zip(pairwise(offsets.tolist()), basin_sizes[first_states].tolist(), strict=True)
    return [Attractor(states[start:stop], stop - start, size) for (start, stop), size in cycles]


def _check_enumeration_size(network: Network, comm: Communicator, bytes_per_state: int) -> None:
    if network.size > _MAX_UNITS:
        raise TooLarge(f"listing all states takes at most {_MAX_UNITS} units, not {network.size}")
    planning.check_enumeration_memory(network, comm, bytes_per_state)
