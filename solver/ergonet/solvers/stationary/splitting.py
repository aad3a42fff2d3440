"""Exact solves with I − D, where P = D + R and D holds the dominant entry of each row.

The stationary distribution satisfies π = πR (I − D)⁻¹. D is a map, so the inverse is a pass down
its trees and a geometric series around each cycle, without subtraction. An aggregation cycle then
advances the chain from one non-dominant transition to the next, however long it waits between
them. Transients, periods and shallow attractors cost no iterations.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numba
import numpy as np

from ...arrays import Floats, Integers, get_namespace, is_on_gpu, move_like, move_to_host
from ...linalg.arithmetic import Arithmetic
from ...linalg.partition import Partition
from ...linalg.vector import VectorLayout
from ...model.noiseless import find_cycle_representatives
from ...operators.base import DominantTransitions, PartitionedProduct, PartitionedResult


class DominantSplitting:
    """D and (I − D)⁻¹. All methods are collective.

    `log_leakage` is the log probability of a further non-dominant transition from every state.
    """

    def __init__(
        self, dominant: DominantTransitions, log_leakage: float, layout: VectorLayout
    ) -> None:
        self.dominant, self.layout = dominant, layout
        self.log_remainder = np.logaddexp(dominant.log_remainder, log_leakage)
        self._map_solver: _MapSolver | None = None
        targets = dominant.targets
        if targets is not None and layout.comm.max(int((targets != layout.create_indices()).any())):
            vectors = targets, dominant.log_probability, self.log_remainder
            self._map_solver = _MapSolver(*map(layout.allgather, vectors))

    def solve(self, flux: Floats, is_log: bool = False) -> Floats:
        """Return flux·(I − D)⁻¹; may overwrite `flux`. With `is_log`, both are logarithms."""
        if self._map_solver:
            solution = self._map_solver.solve(self.layout.allgather(flux), is_log)
            return self.layout.get_local_entries(solution)
        if is_log:
            return self.layout.map(np.subtract, flux, self.log_remainder, out=flux)
        return self.layout.map(np.divide, flux, self._remainder, out=flux)

    def add_dominant_flows(
        self, product: PartitionedProduct, partition: Partition, arithmetic: Arithmetic
    ) -> PartitionedProduct:
        """Given a `product` with R, return one whose coarse matrix includes that of D."""
        count, comm = partition.count, self.layout.comm
        if not self._map_solver or count == 1:
            return product
        target_labels = self.layout.allgather(partition.labels)[self.dominant.targets]
        sources = np.flatnonzero(target_labels != partition.labels)
        if not comm.sum(sources.size):
            return product
        pairs = Partition(partition.labels[sources] * count + target_labels[sources], count**2)
        probabilities = arithmetic.encode_logs(self.dominant.log_probability[sources])

        def compute_product(vector: Floats) -> PartitionedResult:
            result = product(vector)
            terms = arithmetic.multiply(vector[sources], probabilities)
            flows = arithmetic.sum_over_ranks(comm, arithmetic.sum_by_aggregate(pairs, terms))
            coarse_matrix = arithmetic.add(result.coarse_matrix, flows.reshape(count, count))
            return PartitionedResult(coarse_matrix, result.combine_blocks)

        return compute_product

    @cached_property
    def _remainder(self) -> Floats:
        return np.exp(self.log_remainder)


class _MapSolver:
    """(I − D)⁻¹ for replicated vectors. On a GPU, only the cycles of D are left to the host."""

    def __init__(
        self, targets: Integers, log_probabilities: Floats, log_remainders: Floats
    ) -> None:
        self._forest = _Forest(targets, log_probabilities) if is_on_gpu(targets) else None
        if self._forest:
            states = self._forest.cycle_states
            targets = move_to_host(np.searchsorted(states, targets[states]))
            log_probabilities = move_to_host(log_probabilities[states])
            log_remainders = move_to_host(log_remainders[states])
        self._targets, self._log_entries = targets, (log_probabilities, log_remainders)
        self._order: Any = np.empty(targets.size, dtype=np.int32)
        self._tree_state_count = _sort_topologically(targets, self._order)

    def solve(self, flux: Floats, is_log: bool) -> Floats:
        if not self._forest:
            return self._solve_in_place(flux.copy(), is_log)
        result, states = self._forest.solve(flux, is_log), self._forest.cycle_states
        on_cycles = self._solve_in_place(move_to_host(result[states]), is_log)
        result[states] = move_like(on_cycles, result)
        return result

    def _solve_in_place(self, flux: Floats, is_log: bool) -> Floats:
        entries = self._log_entries if is_log else self._entries
        _substitute(flux, self._targets, *entries, self._order, self._tree_state_count, is_log)
        return flux

    @cached_property
    def _entries(self) -> tuple[Floats, Floats]:
        return np.exp(self._log_entries[0]), np.exp(self._log_entries[1])


@dataclass(frozen=True, eq=False)
class _ForestPower:
    """The nonzero rows of a power of F: their indices, log entries and columns."""

    sources: Integers
    log_probabilities: Floats
    columns: Partition


class _Forest:
    """F, the rows of D for the states off its cycles, on a GPU, where substitution would be serial.

    F is nilpotent, so (I − F)⁻¹ = (I + F)(I + F²)(I + F⁴)... has few factors.
    """

    def __init__(self, targets: Integers, log_probabilities: Floats) -> None:
        size = targets.size
        is_active = find_cycle_representatives(targets) != get_namespace(targets).arange(size)
        self.cycle_states = np.flatnonzero(~is_active)
        self._powers = []
        while (sources := np.flatnonzero(is_active)).size:
            columns = Partition(targets[sources], size)
            self._powers.append(_ForestPower(sources, log_probabilities[sources], columns))
            is_active = is_active & is_active[targets]
            log_probabilities = log_probabilities + log_probabilities[targets]
            targets = targets[targets]

    def solve(self, flux: Floats, is_log: bool) -> Floats:
        """Return flux·(I − F)⁻¹ as a new array. With `is_log`, both are logarithms."""
        result = flux.copy()
        for power in self._powers:
            if is_log:
                log_terms = result[power.sources] + power.log_probabilities
                result = np.logaddexp(result, power.columns.compute_log_sums(log_terms))
            else:
                terms = result[power.sources] * np.exp(power.log_probabilities)
                result += power.columns.compute_sums(terms)
        return result


@numba.njit(cache=True)
def _sort_topologically(targets: Integers, order: Any) -> int:
    """Fill `order` with the states off the cycles, each before its target, and then each cycle.

    Returns the number of states off the cycles.
    """
    in_degrees = np.zeros(targets.size, dtype=np.int32)
    for target in targets:
        in_degrees[target] += 1
    sorted_count = tree_state_count = 0
    for in_degree in (0, 1):  # Once the trees are removed, each state has the in-degree 1.
        tree_state_count = sorted_count
        for start in range(targets.size):
            state = start
            while in_degrees[state] == in_degree:
                order[sorted_count] = state
                sorted_count += 1
                in_degrees[state] = -1
                state = targets[state]
                in_degrees[state] -= 1 - in_degree
    return tree_state_count


@numba.njit(cache=True, inline="always")
def _multiply_add(total: float, left: float, right: float, is_log: bool) -> float:
    return np.logaddexp(total, left + right) if is_log else total + left * right


@numba.njit(cache=True)
def _substitute(
    vector: Floats,
    targets: Integers,
    probabilities: Floats,
    remainders: Floats,
    order: Integers,
    tree_state_count: int,
    is_log: bool,
) -> None:
    """Overwrite `vector` with its product with (I − D)⁻¹, by forward substitution in `order`."""
    for state in order[:tree_state_count]:
        target = targets[state]
        vector[target] = _multiply_add(vector[target], vector[state], probabilities[state], is_log)
    position = tree_state_count
    while position < order.size:
        # The cycle's last state gets the inflow of one period, over the exit probability in one.
        first = last = order[position]
        inflow, exit_probability = vector[first], remainders[first]
        while targets[last] != first:
            probability = probabilities[last]
            last = targets[last]
            inflow = _multiply_add(vector[last], inflow, probability, is_log)
            exit_probability = _multiply_add(
                remainders[last], exit_probability, probabilities[last], is_log
            )
            position += 1
        position += 1
        vector[last] = inflow - exit_probability if is_log else inflow / exit_probability
        state = last
        while targets[state] != last:
            target = targets[state]
            vector[target] = _multiply_add(
                vector[target], vector[state], probabilities[state], is_log
            )
            state = target
