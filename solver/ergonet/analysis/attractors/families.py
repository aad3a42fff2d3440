"""The noiseless attractors of a network of any size, as states of its chain of counts.

A vector of counts represents all states with those counts. An attractor of the lumped chain may
therefore be a *family* of attractors that differ by permutations of exchangeable units. It is a
single attractor if it contains a *uniform* state, in which the units of each class agree, because
every permutation fixes that state.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ...arrays import Booleans, Floats, Integers
from ...errors import InputError, TooLarge
from ...model.distributions import compute_log_binomials
from ...model.exchangeable import ExchangeablePartition, find_exchangeable_partition
from ...model.network import Network
from ...model.state_sets import HammingShell, StateSet
from ...model.states import iterate_batches
from ...operators.state_spaces import CountSpace
from ...operators.unit_operator import check_unit_count
from ...runtime.communicator import Communicator
from ...solvers.recurrence import enumerate_recurrent_classes


@dataclass(frozen=True, eq=False)
class LumpedAttractors:
    """A list whose *entries* are attractors or families, with their `states` concatenated.

    `labels` holds the entry of each state, and is sorted. The period of a family is that of its
    counts. An entry `is_stochastic` if it is a recurrent class other than a fixed point or a cycle.
    """

    space: CountSpace
    states: Integers
    labels: Integers
    periods: Integers
    is_stochastic: Booleans

    @classmethod
    def from_members(
        cls, space: CountSpace, members: list[Integers], periods: Sequence[int | None]
    ) -> LumpedAttractors:
        """Return an entry for each array of states. A period of None marks a non-attractor."""
        sizes = np.array([len(states) for states in members])
        labels = np.repeat(np.arange(len(members)), sizes)
        is_attractor = np.array([period is not None for period in periods])
        period_array = np.array([1 if period is None else period for period in periods])
        is_stochastic = is_attractor & (sizes > period_array)
        return cls(space, np.concatenate(members), labels, period_array, is_stochastic)

    def __len__(self) -> int:
        return self.periods.size

    @cached_property
    def first_rows(self) -> Integers:
        """The index in `states` of each entry's first state."""
        return np.searchsorted(self.labels, np.arange(len(self)))

    @cached_property
    def is_uniform(self) -> Booleans:
        """Whether each of `states` represents a single state of the units."""
        return ~find_split_classes(self.space, self.states).any(axis=1)

    def iterate_spins(self) -> Iterator[tuple[slice, Floats]]:
        """Yield a representative of each of `states`, in batches."""
        for batch_slice, _ in iterate_batches(range(self.states.size)):
            yield batch_slice, self.space.decode_spins(self.states[batch_slice])

    def decode_first_states(self) -> Floats:
        """Return a representative of each entry's first state."""
        return self.space.decode_spins(self.states[self.first_rows])

    def select_entries(self, indices: Integers, *sort_keys: np.ndarray) -> LumpedAttractors:
        """Return the entries at `indices`, with their states sorted as by `numpy.lexsort`."""
        new_indices = np.full(len(self), -1)
        new_indices[indices] = np.arange(len(indices))
        labels = new_indices[self.labels]
        rows = np.lexsort((*sort_keys, labels))[np.count_nonzero(labels < 0) :]
        attributes = self.periods[indices], self.is_stochastic[indices]
        return LumpedAttractors(self.space, self.states[rows], labels[rows], *attributes)

    def prepend_state(self, spins: Floats) -> LumpedAttractors:
        """Return a copy with a new first entry, which contains only the uniform state `spins`."""
        states = np.append(self.space.find_indices(spins[None]), self.states)
        attributes = np.append(1, self.periods), np.append(False, self.is_stochastic)
        return LumpedAttractors(self.space, states, np.append(0, self.labels + 1), *attributes)

    @cached_property
    def has_constant_count(self) -> Booleans:
        """For each entry and class, whether the count is the same in all of the entry's states."""
        counts, rows = self.space.classes.decode_counts(self.states), self.first_rows
        return np.minimum.reduceat(counts, rows) == np.maximum.reduceat(counts, rows)

    @cached_property
    def has_fixed_split(self) -> Booleans:
        """For each entry and class, whether its units stay in two fixed groups, as in a family.

        That holds for a class that is always split, unless sequential updates change its count.
        """
        is_split = find_split_classes(self.space, self.states)
        is_always_split = np.logical_and.reduceat(is_split, self.first_rows)
        if self.space.network.schedule.is_single_unit:
            return is_always_split & self.has_constant_count
        return is_always_split

    def compute_log_family_sizes(self) -> Floats:
        """Return for each entry the log number of ways to choose its fixed splits."""
        classes = self.space.classes
        counts = classes.decode_counts(self.states[self.first_rows])
        pairs = zip(classes.sizes.tolist(), counts.T, strict=True)
        log_binomials = np.transpose([compute_log_binomials(n)[k] for n, k in pairs])
        return np.where(self.has_fixed_split, log_binomials, 0.0).sum(axis=1)

    def build_invariant_sets(self) -> list[StateSet]:
        """Return a uniform state of each attractor; fixing it makes the attractor invariant."""
        network = self.space.network
        rows = np.flatnonzero(self.is_uniform)
        _, first_indices = np.unique(self.labels[rows], return_index=True)
        fixed_states = self.space.decode_spins(self.states[rows[first_indices]])
        if len(fixed_states) < self.states.size:
            fixed_states = np.vstack([fixed_states, _build_tie_states(network)])
        return [StateSet(network.size, (HammingShell(spins, 0, 0),)) for spins in fixed_states]


def find_split_classes(space: CountSpace, states: Integers) -> Booleans:
    """Return, for each state and class, whether the units of the class disagree."""
    counts = space.classes.decode_counts(states)
    return (counts > 0) & (counts < space.classes.sizes)


def build_count_space(network: Network, fixed_states: Floats | None = None) -> CountSpace:
    """Return the count space in which `fixed_states` are uniform; at worst, all 2^N states."""
    try:
        return CountSpace(network, find_exchangeable_partition(network, fixed_states))
    except InputError:  # No two units are exchangeable.
        check_unit_count(network)
    # Unit 0 is the last class, so that states keep their indices.
    classes = ExchangeablePartition(
        labels=np.arange(network.size)[::-1],
        signs=np.ones(network.size),
        sizes=np.ones(network.size, dtype=np.int64),
        couplings=network.conditionals.couplings[::-1, ::-1].copy(),
        self_excess=np.zeros(network.size),
        offsets=network.conditionals.offsets[::-1],
        alpha=network.alpha[::-1],
        bounds=network.scaled_field_bounds[::-1],
        field_error=0.0,
    )
    return CountSpace(network, classes)


def find_lumped_attractors(
    network: Network, comm: Communicator, fixed_states: list[Floats], hint: str
) -> LumpedAttractors:
    """Return all noiseless attractors, in the order of their lowest states. Collective.

    Each of `fixed_states` is uniform in their space. A `TooLarge` message ends with `hint`.
    """
    from .count_chain import find_count_attractors

    noiseless = network.replace(response="sign")
    # With synchronous updates and α < 1, enumeration follows about 3^N transitions.
    has_few_transitions = network.schedule.is_single_unit or (network.alpha == 1).all()
    try:
        space = build_count_space(network, np.vstack([*fixed_states, _build_tie_states(network)]))
        uses_enumeration = has_few_transitions and space.classes.sizes.size == network.size
        if uses_enumeration:
            classes = enumerate_recurrent_classes(noiseless, comm)
        else:
            classes = find_count_attractors(noiseless, space.classes, comm)
    except TooLarge as error:
        raise TooLarge(f"the attractors cannot be enumerated ({error}); {hint}") from None
    members = [recurrent_class.states for recurrent_class in classes]
    periods = [recurrent_class.period for recurrent_class in classes]
    attractors = LumpedAttractors.from_members(space, members, periods)
    return attractors if uses_enumeration else _sort_by_state_index(attractors)


def _build_tie_states(network: Network) -> Floats:
    """Return states to fix: under ``tie="up"``, a unit is not exchangeable with a reversed unit."""
    return np.ones((1 if network.tie == "up" else 0, network.size))


def _sort_by_state_index(attractors: LumpedAttractors) -> LumpedAttractors:
    batches = attractors.iterate_spins()
    packed_spins = np.vstack([np.packbits(y > 0, axis=1, bitorder="little") for _, y in batches])
    sort_indices = np.argsort(np.lexsort(packed_spins.T))
    min_indices = np.minimum.reduceat(sort_indices, attractors.first_rows)
    return attractors.select_entries(np.argsort(min_indices), sort_indices)
