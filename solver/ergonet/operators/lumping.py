"""Lumping by the symmetries of the dynamics: automorphisms of the network, and y → −y.

The states of one orbit have the same stationary probability, so each orbit can be one state of a
lumped chain. That greatly reduces the states and attractors of a ring or a lattice.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numba
import numpy as np

from ..arrays import Booleans, Floats, Integers, is_on_gpu, move_like
from ..linalg.partition import Partition
from ..model.network import Network
from ..model.transitions import is_spin_flip_symmetric

_MAX_SEARCH_NODES = 20_000  # Symmetries only save time, so the search may be incomplete.

Permutation = tuple[int, ...]


@dataclass(frozen=True)
class SpinFlipLumping:
    """If `is_active`, lumps the state i with its spin flip, the state ``state_count − 1 − i``."""

    state_count: int
    is_active: bool

    @property
    def size(self) -> int:
        return (self.state_count + 1) // 2 if self.is_active else self.state_count

    def find_indices(self, states: Integers) -> Integers:
        """Return the lumped index of each state."""
        return np.minimum(states, self.state_count - 1 - states) if self.is_active else states

    def compute_log_multiplicities(self, indices: Integers) -> Floats:
        return np.where(indices < self.state_count - self.size, np.log(2), 0.0)

    def prolong(self, values: Any) -> Any:
        """Copy each lumped state's value to its members."""
        if not self.is_active:
            return values
        return np.concatenate([values, values[: self.state_count // 2][::-1]])

    def restrict(self, values: Floats, is_log: bool = False) -> Floats:
        """Sum `values` over the members of each lumped state."""
        if not self.is_active:
            return values
        add = np.logaddexp if is_log else np.add
        sums = add(values[: self.size], values[::-1][: self.size])
        if self.state_count % 2:  # The middle state is its own spin flip.
            sums[-1] = values[self.size - 1]
        return sums


@dataclass(frozen=True, eq=False)
class Orbits:
    """The orbits under `automorphism_generators` and, if `uses_spin_flip`, under y → −y.

    They are numbered in the order of their lowest states, which represent them. `order` is that of
    the symmetry group, or a lower bound on it. Only automorphisms require enumerating the states.
    """

    unit_count: int
    uses_spin_flip: bool = False
    automorphism_generators: tuple[Permutation, ...] = ()
    order: float = 1.0
    _device_tables: dict[bool, tuple[Partition, Integers]] = field(default_factory=dict, init=False)

    @property
    def size(self) -> int:
        return self._host_tables[1].size if self.automorphism_generators else self._spin_flip.size

    def estimate_size(self) -> float:
        """Estimate `size` without enumerating the states."""
        if not self.automorphism_generators:
            return self.size
        return max(2.0**self.unit_count / self.order, self.unit_count + 1.0)

    def get_representatives(self, indices: Integers) -> Integers:
        """Return the lowest state of each orbit in `indices`."""
        return self._get_tables(indices)[1][indices] if self.automorphism_generators else indices

    def find_indices(self, states: Integers) -> Integers:
        """Return the orbit of each state."""
        if not self.automorphism_generators:
            return self._spin_flip.find_indices(states)
        return self._get_tables(states)[0].labels[states].astype(np.int64)

    def prolong(self, values: Any) -> Any:
        """Copy each orbit's value to its states."""
        if not self.automorphism_generators:
            return self._spin_flip.prolong(values)
        return values[self._get_tables(values)[0].labels]

    def restrict(self, values: Floats, is_log: bool = False) -> Floats:
        """Sum `values` over each orbit."""
        if not self.automorphism_generators:
            return self._spin_flip.restrict(values, is_log)
        partition = self._get_tables(values)[0]
        return partition.compute_log_sums(values) if is_log else partition.compute_sums(values)

    def disaggregate(self, probabilities: Floats) -> Floats:
        """Divide each orbit's probability equally among its states."""
        if self.automorphism_generators:
            return self.prolong(probabilities / np.bincount(self._host_tables[0]))
        return self.prolong(probabilities / 2) if self.uses_spin_flip else probabilities

    @cached_property
    def _spin_flip(self) -> SpinFlipLumping:
        return SpinFlipLumping(1 << self.unit_count, self.uses_spin_flip)

    def _get_tables(self, reference: Any) -> tuple[Partition, Integers]:
        """Return `_host_tables` on the device of the array `reference`."""
        key = is_on_gpu(reference)
        if key not in self._device_tables:
            labels, representatives = (move_like(table, reference) for table in self._host_tables)
            self._device_tables[key] = Partition(labels, self.size), representatives
        return self._device_tables[key]

    @cached_property
    def _host_tables(self) -> tuple[Integers, Integers]:
        """Each state's orbit, and each orbit's representative."""

        def tabulate_permuted_bits(masks: Integers) -> Integers:
            bit_count = masks.shape[1]
            return masks @ ((np.arange(1 << bit_count) >> np.arange(bit_count)[:, None]) & 1)

        # A permutation acts separately on each half of an index, so two small tables describe it.
        masks = np.hsplit(1 << np.array(self.automorphism_generators), [self.unit_count // 2])
        low_table, high_table = map(tabulate_permuted_bits, masks)
        labels: np.ndarray = np.full(1 << self.unit_count, -1, dtype=np.int32)
        return labels, _label_orbits(low_table, high_table, self.uses_spin_flip, labels)


def find_orbits(
    network: Network, fixed_states: Floats | None = None, uses_automorphisms: bool = True
) -> Orbits:
    """Return the orbits under the symmetries that fix each row of `fixed_states`."""
    uses_spin_flip = fixed_states is None and network.size > 1 and is_spin_flip_symmetric(network)
    generators, order = (
        _find_automorphisms(network, fixed_states) if uses_automorphisms else ([], 1)
    )
    spin_flip_order = 2.0 if uses_spin_flip else 1.0
    return Orbits(network.size, uses_spin_flip, tuple(generators), order * spin_flip_order)


def _find_automorphisms(
    network: Network, fixed_states: Floats | None
) -> tuple[list[Permutation], float]:
    """Return generators of the automorphism group and its order, from a stabiliser chain.

    For each unit, backtracking finds the permutations that move it and fix all earlier units.
    ``candidates[i, j]`` is whether the unit i may be mapped to the unit j.
    """
    # Comparisons are exact, so they use the parameters and not the rounded `conditionals`.
    weights, unit_count = network.weights, network.size
    invariants = [network.thresholds, network.beta, network.alpha, weights.diagonal()]
    invariants += [np.sort(weights, axis=1), np.sort(weights.T, axis=1)]
    if fixed_states is not None:
        invariants.extend(fixed_states)
    signatures = np.column_stack(invariants)
    remaining_nodes = _MAX_SEARCH_NODES

    def assign_unit(candidates: Booleans, unit: int, target: Any) -> Booleans:
        """Return the candidates that are consistent with mapping `unit` to `target`."""
        consistent = candidates & (weights[unit, :, None] == weights[target])
        consistent &= weights[:, unit, None] == weights[:, target]
        consistent[unit] = consistent[:, target] = False
        consistent[unit, target] = candidates[unit, target]
        return consistent

    def search_permutation(candidates: Booleans) -> Permutation | None:
        nonlocal remaining_nodes
        remaining_nodes -= 1
        candidate_counts = candidates.sum(axis=1)
        if remaining_nodes < 0 or not candidate_counts.all():
            return None
        if (candidate_counts == 1).all():
            targets = candidates.argmax(axis=1)
            is_bijection = len(set(targets)) == unit_count
            if is_bijection and (weights[np.ix_(targets, targets)] == weights).all():
                return tuple(targets.tolist())
            return None
        unit = int(np.where(candidate_counts > 1, candidate_counts, unit_count + 1).argmin())
        for target in np.flatnonzero(candidates[unit]):
            if permutation := search_permutation(assign_unit(candidates, unit, target)):
                return permutation
        return None

    candidates = (signatures[:, None] == signatures).all(axis=2)
    generators: list[Permutation] = []
    order = 1.0
    for unit in range(unit_count):
        orbit = {unit}
        permutations = []
        for target in np.flatnonzero(candidates[unit]):
            if target in orbit:
                continue
            if permutation := search_permutation(assign_unit(candidates, unit, target)):
                permutations.append(permutation)
                while added := {mapping[i] for mapping in permutations for i in orbit} - orbit:
                    orbit |= added
        generators += permutations
        order *= len(orbit)
        candidates = assign_unit(candidates, unit, unit)
    return generators, order


@numba.njit(cache=True)
def _label_orbits(
    low_table: Integers, high_table: Integers, uses_spin_flip: bool, labels: np.ndarray
) -> Integers:
    """Replace each −1 in `labels` by the state's orbit, and return each orbit's lowest state."""
    generator_count, low_size = low_table.shape
    symmetry_count = generator_count + 1 if uses_spin_flip else generator_count
    stack = np.empty(labels.size, dtype=np.int32)
    representatives: list[int] = []
    for start in range(labels.size):
        if labels[start] >= 0:
            continue
        labels[start] = len(representatives)
        stack[0] = start
        stack_size = 1
        while stack_size:
            stack_size -= 1
            state = stack[stack_size]
            high, low = divmod(state, low_size)
            for symmetry in range(symmetry_count):
                if symmetry < generator_count:
                    mapped = low_table[symmetry, low] | high_table[symmetry, high]
                else:
                    mapped = labels.size - 1 - state
                if labels[mapped] < 0:
                    labels[mapped] = len(representatives)
                    stack[stack_size] = mapped
                    stack_size += 1
        representatives.append(start)
    return np.array(representatives)
