"""The correspondence between the indices of an operator and the states of the units."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce

import numpy as np

from ..arrays import Booleans, Floats, Integers, compute_log
from ..errors import InputError
from ..linalg.vector import VectorLayout
from ..model.distributions import (
    CountDistribution,
    DenseDistribution,
    Distribution,
    compute_log_binomials,
)
from ..model.exchangeable import ExchangeablePartition
from ..model.network import Network
from ..model.recurrence import (
    CLASS_SEARCH_BYTES_PER_STATE,
    RecurrentClass,
    find_recurrent_classes,
    mark_successors,
)
from ..model.state_sets import DistributionStart, StateSet
from ..model.states import decode_spins, encode_states, iterate_batches
from ..runtime.communicator import Communicator
from ..runtime.memory import check_memory
from .lumping import Orbits, SpinFlipLumping


class StateSpace(ABC):
    """The meaning of an operator's indices, in terms of the units. Methods are collective."""

    network: Network

    @abstractmethod
    def gather_distribution(self, layout: VectorLayout, log_distribution: Floats) -> Distribution:
        """Return a distributed log distribution in terms of the units, replicated on all ranks."""

    def find_recurrent_classes(
        self, comm: Communicator, min_log_probability: float
    ) -> list[RecurrentClass]:
        """Return the network's recurrent classes; a single class need not list its states.

        `min_log_probability` is the operator's. If it is finite, the chain is irreducible.
        """
        return [RecurrentClass(np.empty(0, dtype=np.int64), 1)]


class IndexedStateSpace(StateSpace):
    """A space in which sets of states can be located. Vectors are replicated on all ranks.

    States may be lumped, but only by symmetries that fix the `fixed_states` of those sets.
    """

    @property
    @abstractmethod
    def size(self) -> int: ...

    @abstractmethod
    def find_indices(self, spins: Floats) -> Integers:
        """Return the index of each row of ±1."""

    @abstractmethod
    def decode_spins(self, states: Integers) -> Floats:
        """Return a representative row of ±1 for each index in `states`."""

    @abstractmethod
    def compute_distances(self, centre: Floats) -> Integers:
        """Return each state's Hamming distance from `centre`, which the lumping must fix."""

    @abstractmethod
    def compute_log_multiplicities(self) -> Floats:
        """Return the logarithm of the number of the units' states that each index lumps."""

    @abstractmethod
    def build_distribution(self, log_distribution: Floats) -> Distribution:
        """Return a replicated log distribution in terms of the units."""

    @abstractmethod
    def _mark_successors(self, states: Integers, mask: Booleans) -> None:
        """Set `mask` at every state that can follow one of `states`."""

    @property
    def is_fully_connected(self) -> bool:
        """Whether every state can follow every other."""
        return self.network.schedule.has_product_rows and self.network.response.positive

    def build_mask(self, state_set: StateSet) -> Booleans:
        """Return whether each state belongs to `state_set`."""
        mask = np.zeros(self.size, dtype=bool)
        mask[self._find_explicit_indices(state_set)] = True
        for shell in state_set.shells:
            if shell.max_distance:
                distances = self.compute_distances(shell.centre)
                mask |= (shell.min_distance <= distances) & (distances <= shell.max_distance)
        return mask

    def compute_log_start(self, start: StateSet) -> Floats:
        """Return the log distribution of `start`, which is uniform on a set without weights."""
        if isinstance(start, DistributionStart):
            log_masses = self._lump_start(start)
        elif start.weights is None:
            log_masses = np.where(
                self.build_mask(start), self.compute_log_multiplicities(), -np.inf
            )
        else:
            indices = self._find_explicit_indices(start)
            weights = start.weights / start.weights.max()
            log_masses = compute_log(np.bincount(indices, weights, self.size))
        shifted = log_masses - log_masses.max()
        return shifted - np.log(np.exp(shifted).sum())

    def iterate_spins(self) -> Iterator[Floats]:
        """Yield the representatives of all states as rows of ±1, in batches."""
        return (self.decode_spins(states) for _, states in iterate_batches(range(self.size)))

    def compute_log_masses(
        self, distribution: Distribution, unit_indices: Integers | slice = slice(None)
    ) -> Floats:
        """Return each lumped state's log probability, if its members are equally probable."""
        batches = [
            distribution.compute_log_probabilities(spins[:, unit_indices])
            for spins in self.iterate_spins()
        ]
        return np.concatenate(batches) + self.compute_log_multiplicities()

    def find_one_step_targets(self, source_mask: Booleans) -> Booleans:
        """Return a mask of the states one step from `source_mask`; it may include the sources."""
        target_mask = np.full(self.size, self.is_fully_connected)
        if not self.is_fully_connected:
            self._mark_successors(np.flatnonzero(source_mask), target_mask)
        return target_mask

    def find_reachable_states(self, source_mask: Booleans, absorbing_mask: Booleans) -> Booleans:
        """Return a mask of the states that the chain can visit from `source_mask`."""
        visited = source_mask.copy()
        frontier = np.flatnonzero(source_mask & ~absorbing_mask)
        if self.is_fully_connected and frontier.size:
            visited[:] = True
        while frontier.size and not visited.all():
            unexplored = ~(visited | absorbing_mask)
            self._mark_successors(frontier, visited)
            frontier = np.flatnonzero(visited & unexplored)
        return visited

    def _find_explicit_indices(self, state_set: StateSet) -> Integers:
        """Return the indices of the states that `state_set` lists individually."""
        centres = [shell.centre for shell in state_set.shells if not shell.max_distance]
        spins = np.reshape(centres, (-1, self.network.size))
        return np.append(self.find_indices(spins), state_set.indices)

    def _lump_start(self, start: DistributionStart) -> Floats:
        if not start.distribution.is_enumerable:
            return self.compute_log_masses(start.distribution, start.unit_indices)
        masses = np.zeros(self.size)
        columns = np.argsort(start.unit_indices)
        for spins, probabilities in start.distribution.iterate_batches():
            np.add.at(masses, self.find_indices(spins[:, columns]), probabilities)
        return compute_log(masses)


@dataclass(frozen=True, eq=False)
class UnitSpace(IndexedStateSpace):
    """An index is one of the `orbits` of the 2^N states."""

    network: Network
    orbits: Orbits

    @property
    def size(self) -> int:
        return self.orbits.size

    def find_indices(self, spins: Floats) -> Integers:
        return self.orbits.find_indices(encode_states(spins > 0))

    def decode_spins(self, states: Integers) -> Floats:
        return decode_spins(self.orbits.get_representatives(states), self.network.size)

    def compute_distances(self, centre: Floats) -> Integers:
        states = self.orbits.get_representatives(np.arange(self.size))
        return np.bitwise_count(states ^ encode_states(centre[None] > 0)).astype(np.int64)

    def compute_log_multiplicities(self) -> Floats:
        return np.log(self.orbits.restrict(np.ones(1 << self.network.size)))

    def build_distribution(self, log_distribution: Floats) -> Distribution:
        return DenseDistribution(self.orbits.disaggregate(np.exp(log_distribution)))

    def gather_distribution(self, layout: VectorLayout, log_distribution: Floats) -> Distribution:
        probabilities = layout.gather_to_host(np.exp(log_distribution))
        return DenseDistribution(self.orbits.disaggregate(probabilities))

    def find_recurrent_classes(
        self, comm: Communicator, min_log_probability: float
    ) -> list[RecurrentClass]:
        if min_log_probability > -np.inf:
            return super().find_recurrent_classes(comm, min_log_probability)
        required_bytes = CLASS_SEARCH_BYTES_PER_STATE * 2.0**self.network.size
        hint = "use a response whose probabilities are positive at every field"
        check_memory(comm, required_bytes, "finding the recurrent classes", hint)
        return find_recurrent_classes(self.network)

    def _mark_successors(self, states: Integers, mask: Booleans) -> None:
        unlumped_mask = np.zeros(1 << self.network.size, dtype=bool)
        mark_successors(self.network, self.orbits.get_representatives(states), unlumped_mask)
        mask[self.orbits.find_indices(np.flatnonzero(unlumped_mask))] = True


@dataclass(frozen=True, eq=False)
class CountSpace(IndexedStateSpace):
    """An index encodes, for each of the `classes`, how many of its units equal their signs."""

    network: Network
    classes: ExchangeablePartition

    @property
    def size(self) -> int:
        return self.classes.state_count

    def find_indices(self, spins: Floats) -> Integers:
        return self.classes.encode_counts(self._count_aligned_units(spins))

    def decode_spins(self, states: Integers) -> Floats:
        labels = self.classes.labels
        index_in_class = np.tril(labels[:, None] == labels, -1).sum(axis=1)
        is_aligned = index_in_class < self.classes.decode_counts(states)[:, labels]
        return np.where(is_aligned, 1.0, -1.0) * self.classes.signs

    def compute_distances(self, centre: Floats) -> Integers:
        centre_counts = self._count_aligned_units(centre[None])[0]
        class_distances = [
            np.abs(np.arange(class_size + 1) - centre_count)
            for class_size, centre_count in zip(self.classes.sizes, centre_counts, strict=True)
        ]
        return reduce(np.add.outer, class_distances).ravel()

    def compute_log_multiplicities(self) -> Floats:
        return reduce(np.add.outer, map(compute_log_binomials, self.classes.sizes.tolist())).ravel()

    def build_distribution(self, log_distribution: Floats) -> CountDistribution:
        log_table = log_distribution.reshape(tuple(self.classes.sizes + 1))
        return CountDistribution(self.classes.labels, self.classes.signs, log_table)

    def gather_distribution(self, layout: VectorLayout, log_distribution: Floats) -> Distribution:
        log_lumped = layout.allgather(log_distribution)
        lumping = SpinFlipLumping(self.size, is_active=layout.size < self.size)
        log_multiplicities = lumping.compute_log_multiplicities(np.arange(layout.size))
        return self.build_distribution(lumping.prolong(log_lumped - log_multiplicities))

    def find_recurrent_classes(
        self, comm: Communicator, min_log_probability: float
    ) -> list[RecurrentClass]:
        if min_log_probability == -np.inf and not self.network.response.positive:
            raise create_impossible_transitions_error(self.network)
        return super().find_recurrent_classes(comm, min_log_probability)

    def _count_aligned_units(self, spins: Floats) -> Integers:
        membership = np.eye(self.classes.sizes.size, dtype=int)[self.classes.labels]
        return (spins == self.classes.signs) @ membership

    def _mark_successors(self, states: Integers, mask: Booleans) -> None:
        """The response allows every transition of the counts, so only the schedule limits them."""
        if not self.network.schedule.is_single_unit:
            mask[:] = True
            return
        classes = self.classes
        counts = classes.decode_counts(states)
        for increment in np.kron([[1], [-1]], np.eye(classes.sizes.size, dtype=np.int64)):
            mask[classes.encode_counts(np.clip(counts + increment, 0, classes.sizes))] = True


def create_impossible_transitions_error(network: Network) -> InputError:
    return InputError(
        f"the response {network.response.name} may make transitions impossible, so the counts of "
        "exchangeable units can have one stationary distribution where the units have several"
    )
