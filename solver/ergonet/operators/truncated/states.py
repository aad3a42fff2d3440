"""The states that a truncation retains, and their closure under the retained transitions."""

from collections.abc import Callable

import numba
import numpy as np

from ...arrays import Booleans, Floats, Integers
from ...linalg.vector import VectorLayout
from ...model.network import Network
from ...runtime.communicator import Communicator
from .rows import MemoryBudgetExceeded, iterate_large_entries

ENTRY_BYTES, STATE_BYTES = 32, 320  # At the peak of assembly and of the solve.
MIN_FLUX = 1e-120  # Keeps the product of two fluxes in range.
_MAX_MESSAGE_STATES = 2**26


class RetainedStates:
    """Distinct states, replicated on all ranks, each with the inverse of its row's drop tolerance.

    Row lengths differ by factors of 1e6, so the states are sorted by hash to balance the ranks.
    """

    def __init__(self, states: Integers, inverse_tolerances: Floats) -> None:
        hashes = _hash_states(states)
        order = np.argsort(hashes, kind="stable")
        self.states = states[order]
        self.inverse_tolerances = inverse_tolerances[order]
        self.size = states.size
        bucket_bits = states.size.bit_length()
        self._shift = np.uint64(64 - bucket_bits)
        buckets = (hashes >> self._shift).astype(np.int64)
        bucket_sizes = np.bincount(buckets + 1, minlength=2**bucket_bits + 1)
        self._bucket_offsets = bucket_sizes.cumsum(dtype=np.int32)

    def find_indices(self, states: Integers) -> np.ndarray:
        """Return the index of each of `states`, or −1 if it is not retained."""
        return _find_indices(states, self.states, self._bucket_offsets, self._shift)

    def build_union(self, states: Integers, inverse_tolerances: Floats) -> RetainedStates:
        """Return the union with `states`. Those already retained keep their tolerances."""
        is_new = self.find_indices(states) < 0
        inverse_tolerances = np.append(self.inverse_tolerances, inverse_tolerances[is_new])
        return RetainedStates(np.append(self.states, states[is_new]), inverse_tolerances)

    def tighten_tolerances(self, inverse_tolerances: Floats) -> RetainedStates:
        """Return a copy whose inverse drop tolerances are at least `inverse_tolerances`."""
        return RetainedStates(self.states, np.maximum(self.inverse_tolerances, inverse_tolerances))

    def count_nonzeros(self, network: Network, comm: Communicator) -> int:
        """Return the number of retained entries, without storing them. Collective."""
        local_rows = comm.get_local_rows(self.states), comm.get_local_rows(self.inverse_tolerances)
        batches = iterate_large_entries(network, *local_rows)
        local_count = sum(int((self.find_indices(batch.targets) >= 0).sum()) for batch in batches)
        return int(comm.sum(local_count))


def compute_closure(
    network: Network,
    retained: RetainedStates,
    comm: Communicator,
    memory: float,
    is_admissible: Callable[[Integers], Booleans] | None = None,
) -> tuple[RetainedStates, float]:
    """Add the admissible targets of the retained entries, breadth first. Collective.

    A new state's inverse drop tolerance is the flux into it, with those of its sources as masses.
    Also returns the bytes that the matrix requires; raises `MemoryBudgetExceeded` above `memory`.
    """
    frontier, masses = retained.states, retained.inverse_tolerances
    used_bytes = 0.0
    while frontier.size:
        used_bytes += STATE_BYTES * frontier.size
        max_entry_count = (memory - used_bytes) / ENTRY_BYTES
        local_frontier = comm.get_local_rows(frontier), comm.get_local_rows(masses)
        entry_count, targets, fluxes = _expand_frontier(
            network, retained, *local_frontier, max_entry_count
        )
        used_bytes += ENTRY_BYTES * comm.sum(entry_count)
        if used_bytes > memory or comm.sum(targets.size) > _MAX_MESSAGE_STATES:
            raise MemoryBudgetExceeded
        frontier, masses = _sum_fluxes_by_state(comm.allgather_object((targets, fluxes)))
        if is_admissible:
            with comm.synchronize_errors():
                local_mask = is_admissible(comm.get_local_rows(frontier))
            mask = VectorLayout(comm, frontier.size).allgather(local_mask)
            frontier, masses = frontier[mask], masses[mask]
        if frontier.size:
            retained = retained.build_union(frontier, masses)
    return retained, float(used_bytes)


def _expand_frontier(
    network: Network,
    retained: RetainedStates,
    frontier: Integers,
    masses: Floats,
    max_entry_count: float,
) -> tuple[float, Integers, Floats]:
    """Return the rows' entry count (∞ above the maximum), their new targets and their fluxes."""
    entry_count = 0.0
    parts = [(frontier[:0], masses[:0])]
    try:
        for batch in iterate_large_entries(network, frontier, masses, max_entry_count):
            entry_count += batch.targets.size
            if entry_count > max_entry_count:
                raise MemoryBudgetExceeded
            is_new = retained.find_indices(batch.targets) < 0
            source_masses = np.repeat(masses[batch.row_slice], batch.row_lengths)[is_new]
            fluxes = source_masses * batch.probabilities[is_new]
            parts.append(_sum_fluxes_by_state([(batch.targets[is_new], fluxes)]))
    except MemoryBudgetExceeded:
        return np.inf, *parts[0]
    return entry_count, *_sum_fluxes_by_state(parts)


def _sum_fluxes_by_state(parts: list[tuple[Integers, Floats]]) -> tuple[Integers, Floats]:
    states, fluxes = map(np.concatenate, zip(*parts, strict=True))
    unique_states, inverse = np.unique(states, return_inverse=True)
    return unique_states, np.maximum(np.bincount(inverse, fluxes), MIN_FLUX)


@numba.njit(cache=True)
def _hash_states(states: Integers) -> np.ndarray:
    """A bijection, so that the sorted order does not depend on the order of insertion."""
    multiplier = np.uint64(0x9E3779B97F4A7C15)
    products = states.astype(np.uint64) * multiplier
    return (products ^ (products >> np.uint64(32))) * multiplier


@numba.njit(cache=True)
def _find_indices(
    queries: Integers, states: Integers, bucket_offsets: np.ndarray, shift: np.uint64
) -> np.ndarray:
    indices = np.full(queries.size, -1, np.int32)
    for query_index, bucket in enumerate(_hash_states(queries) >> shift):
        for index in range(bucket_offsets[bucket], bucket_offsets[np.int64(bucket) + 1]):
            if states[index] == queries[query_index]:
                indices[query_index] = index
                break
    return indices
