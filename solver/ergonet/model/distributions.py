"""Storage forms of a probability distribution over the states. io/schema.py maps their fields."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, reduce
from itertools import accumulate, combinations, islice, product
from typing import ClassVar

import numpy as np

from ..arrays import Floats, Integers, compute_log
from ..errors import TooLarge
from .states import build_distinguishing_states, decode_spins, encode_states, iterate_batches

MAX_LISTED_UNITS = 28
OverlapDistribution = dict[tuple[int, ...], float]

_LOG_MIN_RESOLVED = math.log(1e-280)
_RANKING_DECIMALS = 7  # Equal log probabilities must not be ordered by their rounding errors.
_MAX_COUNT_TERMS = 2**22
_MAX_PRODUCT_TERMS = 2**19


class Distribution(ABC):
    """A distribution over the states of some units. Subclasses are frozen dataclasses of arrays."""

    is_enumerable: ClassVar[bool] = False  # Whether it implements `iterate_batches`.

    @property
    @abstractmethod
    def unit_count(self) -> int: ...

    @abstractmethod
    def compute_marginals(self) -> Floats:
        """Return the probabilities that each unit is −1 and that it is +1, in two rows."""

    @abstractmethod
    def compute_log_probabilities(self, spins: Floats) -> Floats:
        """Return the log probability of each row of `spins`."""

    @abstractmethod
    def likeliest(self, count: int) -> list[tuple[int, float]]:
        """Return the indices and log probabilities of at most `count` most probable states."""

    def iterate_batches(self) -> Iterator[tuple[Floats, Floats]]:
        """Yield the stored states as rows of spins, with their probabilities."""
        raise NotImplementedError

    def compute_overlap_distribution(self, patterns: Floats) -> OverlapDistribution:
        """Return the joint distribution of the sums ξ·y, for the rows ξ of `patterns`."""
        result: OverlapDistribution = defaultdict(float)
        for spins, probabilities in self.iterate_batches():
            sums = (spins @ patterns.T).round().astype(np.int64)
            first_indices, labels = find_distinct_rows(list(sums.T))
            totals = np.bincount(labels, probabilities)
            for outcome, total in zip(sums[first_indices].tolist(), totals.tolist(), strict=True):
                result[tuple(outcome)] += total
        return result

    def get_exchangeable_classes(self) -> tuple[Integers, Floats]:
        """Return each unit's class and sign; signed swaps within a class are symmetries."""
        return np.arange(self.unit_count), np.ones(self.unit_count)

    def build_fixed_states(self) -> Floats:
        """Return rows of spins such that any signed permutation that fixes them is a symmetry."""
        labels, signs = self.get_exchangeable_classes()
        return build_distinguishing_states(int(labels.max()) + 1)[:, labels] * signs

    def to_dense(self) -> Floats:
        """Return all 2^N probabilities."""
        probabilities = _allocate_dense(self.unit_count)
        for batch_slice, states in iterate_batches(range(probabilities.size)):
            spins = decode_spins(states, self.unit_count)
            probabilities[batch_slice] = np.exp(self.compute_log_probabilities(spins))
        return probabilities


@dataclass(frozen=True, eq=False)
class DenseDistribution(Distribution):
    """The `probabilities` of all states."""

    is_enumerable = True
    probabilities: Floats

    @property
    def unit_count(self) -> int:
        return self.probabilities.size.bit_length() - 1

    def compute_marginals(self) -> Floats:
        marginals = np.empty((2, self.unit_count))
        joint = self.probabilities
        for unit in reversed(range(self.unit_count)):
            down, up = joint.reshape(2, -1)
            marginals[:, unit] = float(down.sum()), float(up.sum())
            joint = down + up
        return marginals

    def compute_log_probabilities(self, spins: Floats) -> Floats:
        return compute_log(self.probabilities[encode_states(spins > 0)])

    def likeliest(self, count: int) -> list[tuple[int, float]]:
        logs = compute_log(self.probabilities)
        return [(int(state), float(logs[state])) for state in find_top_indices(logs, count)]

    def iterate_batches(self) -> Iterator[tuple[Floats, Floats]]:
        for batch_slice, states in iterate_batches(range(self.probabilities.size)):
            yield decode_spins(states, self.unit_count), self.probabilities[batch_slice]

    def to_dense(self) -> Floats:
        view = self.probabilities.view()
        view.setflags(write=False)
        return view


@dataclass(frozen=True, eq=False)
class SparseDistribution(Distribution):
    """The `probabilities` of some sorted `states` of `size` units. All other states have 0."""

    is_enumerable = True
    size: int
    states: Integers
    probabilities: Floats

    @classmethod
    def from_weights(cls, unit_count: int, states: Integers, weights: Floats) -> SparseDistribution:
        """Normalise the `weights`, summing those of repeated states."""
        distinct_states, labels = np.unique(states, return_inverse=True)
        return cls(unit_count, distinct_states, np.bincount(labels, weights) / weights.sum())

    @property
    def unit_count(self) -> int:
        return self.size

    def compute_marginals(self) -> Floats:
        marginals = np.zeros((2, self.size))
        for spins, probabilities in self.iterate_batches():
            marginals += [probabilities @ (spins < 0), probabilities @ (spins > 0)]
        return marginals

    def compute_log_probabilities(self, spins: Floats) -> Floats:
        states = encode_states(spins > 0)
        indices = np.searchsorted(self.states[:-1], states)
        return compute_log(np.where(self.states[indices] == states, self.probabilities[indices], 0))

    def likeliest(self, count: int) -> list[tuple[int, float]]:
        logs = compute_log(self.probabilities)
        indices = find_top_indices(logs, count)
        return list(zip(self.states[indices].tolist(), logs[indices].tolist(), strict=True))

    def iterate_batches(self) -> Iterator[tuple[Floats, Floats]]:
        for batch_slice, _ in iterate_batches(range(self.states.size)):
            yield decode_spins(self.states[batch_slice], self.size), self.probabilities[batch_slice]

    def build_fixed_states(self) -> Floats:
        if self.states.size > self.size:
            return super().build_fixed_states()
        return decode_spins(self.states, self.size)

    def to_dense(self) -> Floats:
        probabilities = _allocate_dense(self.size)
        probabilities[self.states] = self.probabilities
        return probabilities


@dataclass(frozen=True, eq=False)
class CountDistribution(Distribution):
    """A distribution of exchangeable units: states with equal counts are equally probable.

    Attributes
    ----------
    labels, signs
        Each unit's class and sign. A class's count is the number of units that equal their sign.
    log_distribution
        The log probability of each combination of counts, with an axis per class; −∞ where the
        probability is below 1e-280 and unresolved.
    """

    labels: Integers
    signs: Floats
    log_distribution: Floats

    @property
    def unit_count(self) -> int:
        return self.labels.size

    def compute_marginals(self) -> Floats:
        joint = np.exp(self.log_distribution)
        marginals = np.empty((2, joint.ndim))
        for label, length in enumerate(joint.shape):
            count_probabilities = joint.sum(axis=tuple(set(range(joint.ndim)) - {label}))
            fractions = np.arange(length) / (length - 1)
            marginals[0, label] = count_probabilities @ fractions[::-1]
            marginals[1, label] = count_probabilities @ fractions
        return np.where(self.signs > 0, marginals[:, self.labels], marginals[::-1, self.labels])

    def compute_log_probabilities(self, spins: Floats) -> Floats:
        counts = [
            (spins[:, units] == self.signs[units]).sum(axis=1) for units in self._list_classes()
        ]
        log_binomials = map(np.take, self._list_log_binomials(), counts, strict=True)
        return self.log_distribution[tuple(counts)] - sum(log_binomials)

    def compute_log_state_probabilities(self) -> Floats:
        """Return the log probability of one state with each combination of counts, flattened."""
        return self.log_distribution.ravel() - self._compute_log_multiplicities()

    def likeliest(self, count: int) -> list[tuple[int, float]]:
        log_multiplicities = self._compute_log_multiplicities()
        logs = self.log_distribution.ravel() - log_multiplicities
        # An unresolved combination of low multiplicity may contain states up to this probability.
        log_bound = _LOG_MIN_RESOLVED - log_multiplicities[logs == -np.inf].min(initial=np.inf)
        entries = (
            (state, float(logs[index]))
            for index in find_top_indices(logs, count)
            if logs[index] >= log_bound
            for state in self._list_states(int(index), count)
        )
        return list(islice(entries, count))

    def compute_overlap_distribution(self, patterns: Floats) -> OverlapDistribution:
        from scipy.sparse import csr_array

        # Sum out one class at a time. Rows of `joint` are the remaining counts, columns the `sums`.
        joint = np.exp(self.log_distribution).reshape(-1, 1)
        sums = np.zeros((1, len(patterns)), np.int64)
        max_terms = max(_MAX_COUNT_TERMS, joint.size)
        for units in reversed(self._list_classes()):
            sum_count = len(sums)
            aligned = (patterns[:, units] * self.signs[units]).astype(np.int64)
            counts, increments, probabilities = _list_cell_counts(aligned, max_terms // sum_count)
            sums, columns = _add_all_pairs(increments, sums)
            joint = joint.reshape(-1, (units.size + 1) * sum_count)
            _check_term_count(len(joint) * len(sums), 4 * max_terms)
            rows = (counts[:, None] * sum_count + np.arange(sum_count)).ravel()
            entries = probabilities.repeat(sum_count), (rows, columns)
            joint = joint @ csr_array(entries, (joint.shape[1], len(sums)))
        return dict(zip(map(tuple, sums.tolist()), joint[0].tolist(), strict=True))

    def get_exchangeable_classes(self) -> tuple[Integers, Floats]:
        return self.labels, self.signs

    def _list_classes(self) -> list[Integers]:
        return [np.flatnonzero(self.labels == label) for label in range(self.log_distribution.ndim)]

    def _list_log_binomials(self) -> list[Floats]:
        return [compute_log_binomials(length - 1) for length in self.log_distribution.shape]

    def _compute_log_multiplicities(self) -> Floats:
        return reduce(np.add.outer, self._list_log_binomials()).ravel()

    def _list_states(self, flat_index: int, max_states: int) -> list[int]:
        """Return at most `max_states` states with the combination of counts at `flat_index`."""
        zero_count_state = sum(1 << unit for unit in np.flatnonzero(self.signs < 0).tolist())
        counts = np.unravel_index(flat_index, self.log_distribution.shape)
        masks_by_class = []
        for units, count in zip(self._list_classes(), counts, strict=True):
            subsets = islice(combinations(units.tolist(), int(count)), max_states)
            masks_by_class.append([sum(1 << unit for unit in subset) for subset in subsets])
        return [
            zero_count_state ^ sum(masks) for masks in islice(product(*masks_by_class), max_states)
        ]


@dataclass(frozen=True, eq=False)
class ProductDistribution(Distribution):
    """Independent `parts`; part p is the distribution of the units whose label is p."""

    labels: Integers
    parts: tuple[Distribution, ...]

    @property
    def unit_count(self) -> int:
        return self.labels.size

    def list_parts(self) -> list[tuple[Integers, Distribution]]:
        """Return the units and the distribution of each part."""
        return [(np.flatnonzero(self.labels == p), part) for p, part in enumerate(self.parts)]

    def compute_marginals(self) -> Floats:
        marginals = np.empty((2, self.unit_count))
        for units, part in self.list_parts():
            marginals[:, units] = part.compute_marginals()
        return marginals

    def compute_log_probabilities(self, spins: Floats) -> Floats:
        logs = [
            part.compute_log_probabilities(spins[:, units]) for units, part in self.list_parts()
        ]
        return np.sum(logs, axis=0)

    def likeliest(self, count: int) -> list[tuple[int, float]]:
        entries = [(0, 0.0)]
        for units, part in self.list_parts():
            part_entries = [
                (sum(1 << int(unit) for bit, unit in enumerate(units) if state >> bit & 1), log)
                for state, log in part.likeliest(count)
            ]
            # At least i·j − 1 pairs precede the pair of the i-th and j-th most probable states.
            pairs = [
                (state | part_state, log + part_log)
                for position, (state, log) in enumerate(entries, start=1)
                for part_state, part_log in part_entries[: count // position]
            ]
            top_indices = find_top_indices(np.array([log for _, log in pairs]), count)
            entries = [pairs[index] for index in top_indices]
        return entries

    def compute_overlap_distribution(self, patterns: Floats) -> OverlapDistribution:
        sums = np.zeros((1, len(patterns)), dtype=np.int64)
        probabilities = np.ones(1)
        for units, part in self.list_parts():
            part_overlaps = part.compute_overlap_distribution(patterns[:, units])
            _check_term_count(len(part_overlaps) * len(sums), _MAX_PRODUCT_TERMS)
            sums, labels = _add_all_pairs(np.array(list(part_overlaps)), sums)
            products = np.outer(list(part_overlaps.values()), probabilities)
            probabilities = np.bincount(labels, products.ravel())
        return dict(zip(map(tuple, sums.tolist()), probabilities.tolist(), strict=True))

    def get_exchangeable_classes(self) -> tuple[Integers, Floats]:
        labels, signs = np.empty(self.unit_count, dtype=np.int64), np.empty(self.unit_count)
        labels_by_marginal: dict[tuple[float, ...], int] = {}
        for units, part in self.list_parts():
            part_labels, signs[units] = part.get_exchangeable_classes()
            labels[units] = units[part_labels]
            if units.size == 1:  # Isolated units with equal or reversed marginals are exchangeable.
                down, up = part.compute_marginals()[:, 0]
                signs[units] = 1.0 if up >= down else -1.0
                labels[units] = labels_by_marginal.setdefault(tuple(sorted((down, up))), units[0])
        return np.unique(labels, return_inverse=True)[1], signs


@cache
def compute_log_binomials(size: int) -> Floats:
    """Return log C(size, k) for each k, from exact integers, because log-gamma loses digits."""
    binomials = accumulate(range(size), lambda value, k: value * (size - k) // (k + 1), initial=1)
    return np.array([math.log(value) for value in binomials])


def find_top_indices(logs: Floats, count: int) -> Integers:
    """Return the indices of the `count` largest finite entries, in descending order of value."""
    cutoff = -np.inf
    if count < logs.size:
        cutoff = np.partition(logs, -count)[-count] - 10.0**-_RANKING_DECIMALS
    indices = np.flatnonzero((logs >= cutoff) & (logs > -np.inf))
    return indices[np.argsort(-logs[indices].round(_RANKING_DECIMALS), kind="stable")[:count]]


def find_distinct_rows(columns: list[Integers]) -> tuple[Integers, Integers]:
    """Return the index and inverse that ``np.unique(rows, axis=0)`` would, but faster."""
    labels = first_indices = np.zeros(columns[0].size, dtype=np.int64)
    for column in columns:
        radix = column.max(initial=0) - column.min(initial=0) + 1
        keys = labels * radix + column
        _, first_indices, labels = np.unique(keys, return_index=True, return_inverse=True)
    return first_indices, labels


def _allocate_dense(unit_count: int) -> Floats:
    if unit_count > MAX_LISTED_UNITS:
        raise TooLarge(
            f"2^{unit_count} probabilities are too many to list; "
            "use probability, likeliest, mean or overlaps instead"
        )
    return np.zeros(1 << unit_count)


def _add_all_pairs(left: Integers, right: Integers) -> tuple[Integers, Integers]:
    """Return the distinct sums of a row of `left` and one of `right`, and each pair's index."""
    sums = (left[:, None] + right).reshape(-1, right.shape[1])
    first_indices, labels = find_distinct_rows(list(sums.T))
    return sums[first_indices], labels


def _list_cell_counts(patterns: Integers, max_terms: int) -> tuple[Integers, Integers, Floats]:
    """Enumerate the counts in the cells of a class, which are its units with equal pattern bits.

    Returns each combination's total count, its sums ξ·y, and its multivariate hypergeometric
    probability given that total.
    """
    cells, sizes = np.unique(patterns.T, axis=0, return_counts=True)
    _check_term_count(math.prod((sizes + 1).tolist()), max_terms)
    cell_counts = np.indices(tuple(sizes + 1)).reshape(sizes.size, -1).T
    totals = cell_counts.sum(axis=1)
    log_multiplicities = reduce(np.add.outer, map(compute_log_binomials, sizes.tolist())).ravel()
    probabilities = np.exp(log_multiplicities - compute_log_binomials(patterns.shape[1])[totals])
    return totals, (2 * cell_counts - sizes) @ cells, probabilities


def _check_term_count(term_count: int, max_terms: int) -> None:
    if term_count > max_terms:
        raise TooLarge(
            "the joint distribution of these overlaps has too many terms; "
            "pass fewer patterns per call"
        )
