"""The base class of operators on the 2^N states of the units, or on their orbits."""

from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any

import numpy as np

from ..arrays import Booleans, Floats, Integers
from ..errors import TooLarge
from ..linalg.vector import VectorLayout
from ..model.closed_form import compute_log_closed_form, find_closed_form_obstacle
from ..model.network import Network
from ..model.noiseless import estimate_exit_transitions, find_successors
from ..model.states import iterate_batches
from ..model.transitions import estimate_rounding_error, find_dominant_transitions
from ..runtime.communicator import Communicator
from ..runtime.threads import ThreadPool
from .base import CostModel, DominantTransitions, Operator
from .lumping import Orbits
from .state_spaces import UnitSpace

MAX_UNITS = 30  # PETSc's indices have 32 bits.


def check_unit_count(network: Network) -> None:
    """Raise `TooLarge` if `network` has more than `MAX_UNITS` units."""
    if network.size > MAX_UNITS:
        raise TooLarge(
            f"{network.size} units have 2^{network.size} states, and PETSc's 32-bit indices "
            f"reach only 2^{MAX_UNITS}; use fewer units"
        )


class UnitOperator(Operator):
    """An orbit's row is that of its representative, with the columns summed over each orbit."""

    def __init__(
        self, network: Network, comm: Communicator, orbits: Orbits, flops_per_state: float
    ) -> None:
        self.network = network
        self.orbits = orbits
        self.layout = VectorLayout(comm, orbits.size)
        self.space = UnitSpace(network, orbits)
        host_flops = flops_per_state * self.layout.local_size if comm.device == "cpu" else 0.0
        self.thread_pool = ThreadPool.create_for_flops(comm, host_flops)
        self.cost_model = CostModel(always_excludes_dominant=bool((network.alpha < 1).any()))

    def iterate_local_states(self) -> Iterator[tuple[slice, Integers]]:
        """Yield each batch's slice of a local vector, and its representative states."""
        for batch, indices in iterate_batches(self.layout.local_range, self.comm.xp):
            yield batch, self.orbits.get_representatives(indices)

    def map_local_states(self, function: Callable[[slice, Integers], Any]) -> list[Any]:
        """Return ``function(batch, states)`` for those batches, in any order, using all threads."""
        thread_count = self.thread_pool.size

        def run_thread(thread: int, stop: Booleans) -> list[Any]:
            batches = islice(self.iterate_local_states(), thread, None, thread_count)
            return [function(batch, states) for batch, states in batches if not stop[0]]

        return list(chain.from_iterable(self.thread_pool.map(run_thread, range(thread_count))))

    def split_dominant(self) -> DominantTransitions:
        xp, local_size = self.comm.xp, self.layout.local_size
        is_synchronous = self.network.schedule.is_synchronous
        targets = xp.empty(local_size, dtype=np.int64) if is_synchronous else None
        log_probability, log_remainder = xp.empty((2, local_size))

        def fill_batch(batch: slice, states: Integers) -> None:
            transitions = find_dominant_transitions(self.network, states)
            target_states, log_probability[batch], log_remainder[batch] = transitions
            if targets is not None:
                targets[batch] = self.orbits.find_indices(target_states)

        self.map_local_states(fill_batch)
        return DominantTransitions(targets, log_probability, log_remainder)

    def find_successors(self) -> Integers:
        successors = self.comm.xp.empty(self.layout.local_size, dtype=np.int64)

        def fill_batch(batch: slice, states: Integers) -> None:
            successors[batch] = self.orbits.find_indices(find_successors(self.network, states))

        self.map_local_states(fill_batch)
        return successors

    def estimate_exit_transitions(self, states: Integers) -> tuple[Integers, Floats]:
        targets, log_probabilities = np.empty_like(states), np.empty(states.size)
        for batch, _ in iterate_batches(range(states.size)):
            sources = self.orbits.get_representatives(states[batch])
            exits, log_probabilities[batch] = estimate_exit_transitions(self.network, sources)
            targets[batch] = self.orbits.find_indices(exits)
        return targets, log_probabilities

    def estimate_rounding_error(self, log_range: float) -> float:
        return estimate_rounding_error(self.network, log_range)

    def compute_log_reversible_weights(self) -> Floats | None:
        if find_closed_form_obstacle(self.network) or self.orbits.order > 1:
            return None
        return compute_log_closed_form(self.network, self.layout.local_range, self.comm.xp)
