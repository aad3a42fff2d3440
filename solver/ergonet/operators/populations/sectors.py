"""The blocks of P on the irreducible representations of the permutations within each class.

A sector has j_c ≤ n_c/2 disjoint pairs (a, b) of units in class c. Its functions are
∏(y_a − y_b) · h(m), where m holds the counts of the unpaired units. They vanish unless each pair is
unequal, and an unequal pair adds nothing to any other field. So P acts on h as

    A = diag(∏ d_c^j_c) Q                  with parallel updates,
    A = Q + diag(Σ j_c (1 + d_c)/N)        with sequential updates.

Q is the chain of the unpaired units' counts, and d_c is the probability that a pair keeps its
values when both units are selected, minus the probability that it swaps them. The eigenvalues of
P are those of all A, each repeated ∏[C(n_c, j_c) − C(n_c, j_c − 1)] times.

With one more pair, |A| is entrywise at most a principal submatrix of the previous |A|, because |d|
is at most the probability that a pair stays unequal. So the spectral radius of |A| bounds the
eigenvalues of every sector with at least those pairs.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ...arrays import LOG_TINY, Floats, compute_log
from ...model.closed_form import find_closed_form_obstacle
from ...model.exchangeable import ExchangeablePartition
from ...model.network import Network
from ...runtime.communicator import Communicator
from ..lumping import SpinFlipLumping
from .count_operator import CountOperator
from .operator import get_operator_type

PairCounts = tuple[int, ...]  # j_c for each class
_NEGLIGIBLE_CONTRAST = 1e-15  # Below this, the sign of d may be a rounding error.
_RATE_UPPER_BOUND = 2.0  # exceeds every |d| and decay rate


@dataclass(frozen=True, eq=False)
class SectorMatrix:
    """A = diag(`row_factors`) Q + diag(`diagonal`), with Q as `operator`; all distributed."""

    operator: CountOperator
    row_factors: Floats
    diagonal: Floats


class Sectors:
    """The sectors of the network whose count chain is `operator`. Construction is collective.

    Attributes
    ----------
    min_decay_rates
        For each class, the minimum over all states of a pair's decay rate.
    contrast_signs
        For each class, 1 if d is never negative, else −1 if it is never positive, else 0.
    relative_error
        The rounding error of `min_decay_rates`.
    """

    def __init__(self, operator: CountOperator) -> None:
        self.network = operator.network
        self.classes = operator.classes
        self.comm = operator.comm
        self.is_sequential = self.network.schedule.is_single_unit
        self.is_reversible = find_closed_form_obstacle(self.network) is None
        self.relative_error = operator.estimate_rounding_error(-LOG_TINY)

        counts = operator.get_local_counts()
        contrasts, decay_rates = _compute_pair_rates(operator)
        has_unequal_pair = (counts > 0) & (counts < self.classes.sizes)

        def compute_class_minima(values: Floats) -> Floats:
            local_minima = values.min(axis=0, where=has_unequal_pair, initial=_RATE_UPPER_BOUND)
            return -self.comm.max(-local_minima)

        self.min_decay_rates = compute_class_minima(decay_rates)
        is_nonnegative = compute_class_minima(contrasts) >= 0
        is_nonpositive = compute_class_minima(-contrasts) >= 0
        self.contrast_signs = np.select([is_nonnegative, is_nonpositive], [1, -1])

    def count_states(self, pairs: PairCounts) -> int:
        return self.remove_pairs(pairs).state_count

    def compute_multiplicity(self, pairs: PairCounts) -> int:
        """Return how many times each eigenvalue of the sector occurs in P."""
        sizes = self.classes.sizes.tolist()
        return math.prod(
            math.comb(n, j) * (n - 2 * j + 1) // (n - j + 1)
            for n, j in zip(sizes, pairs, strict=True)
        )

    def iterate_children(self, pairs: PairCounts) -> Iterator[PairCounts]:
        """Yield the sectors that have one more pair."""
        for label, size in enumerate(self.classes.sizes):
            if 2 * (pairs[label] + 1) <= size:
                yield (*pairs[:label], pairs[label] + 1, *pairs[label + 1 :])

    def iterate_parents(self, pairs: PairCounts) -> Iterator[PairCounts]:
        """Yield the sectors that have one pair fewer."""
        for label in np.flatnonzero(pairs):
            yield (*pairs[:label], pairs[label] - 1, *pairs[label + 1 :])

    def is_zero(self, pairs: PairCounts) -> bool:
        """Return whether A = 0, because some pair is always redrawn from one distribution."""
        labels = np.flatnonzero(pairs)
        is_memoryless = (self.classes.self_excess[labels] == 0) & (self.classes.alpha[labels] == 1)
        return not self.is_sequential and bool(is_memoryless.any())

    def get_sign(self, pairs: PairCounts) -> int:
        """Return 1 if A is non-negative, −1 if it is non-positive, and 0 if it may be neither."""
        if self.is_sequential:
            return 1
        return int(self.contrast_signs[np.array(pairs) % 2 == 1].prod())

    def has_constant_row_sums(self, pairs: PairCounts) -> bool:
        """Return whether all paired units have their partner's field, so that d = 1 − α."""
        return not self.classes.self_excess[np.flatnonzero(pairs)].any()

    def compute_gap_bound(self, pairs: PairCounts) -> float:
        """Return a lower bound on 1 − ρ(|A|), which is exact if `has_constant_row_sums`."""
        network = self.network
        if self.has_constant_row_sums(pairs):
            rates = self.classes.alpha * network.schedule.get_selection_probability(network.size)
        else:
            rates = self.min_decay_rates * (1 - self.relative_error)
        return float(self._combine_decay_rates(rates, pairs))

    def estimate_costs(
        self, classes: ExchangeablePartition, comm: Communicator
    ) -> tuple[float, float, float]:
        """Return `CountOperator.estimate_costs` for the count chain of `classes`."""
        lumping = SpinFlipLumping(classes.state_count, False)
        return get_operator_type(self.network).estimate_costs(comm, classes, lumping)

    def build_matrix(self, pairs: PairCounts, comm: Communicator) -> SectorMatrix:
        """Return the block of a sector, distributed over `comm`. Collective on `comm`."""
        operator = build_count_operator(self.network, self.remove_pairs(pairs), comm)
        contrasts, _ = _compute_pair_rates(operator)
        ones = np.ones(len(contrasts))
        if self.is_sequential:
            return SectorMatrix(operator, ones, (1 + contrasts) @ pairs / self.network.size)
        return SectorMatrix(operator, (contrasts**pairs).prod(axis=1), np.zeros_like(ones))

    def build_absorbing_log_matrix(self, pairs: PairCounts) -> Floats:
        """Return log P of the chain |A|, completed by an absorbing last state."""
        sector = self.build_matrix(pairs, Communicator())
        log_row_factors = compute_log(np.abs(sector.row_factors))
        log_block = log_row_factors[:, None] + sector.operator.build_log_matrix()
        log_diagonal = np.logaddexp(log_block.diagonal(), compute_log(sector.diagonal))
        np.fill_diagonal(log_block, log_diagonal)
        _, decay_rates = _compute_pair_rates(sector.operator)
        log_matrix = np.pad(log_block, (0, 1), constant_values=-np.inf)
        log_matrix[:, -1] = compute_log(np.append(self._combine_decay_rates(decay_rates, pairs), 1))
        return log_matrix

    def split_classes(self, pairs: PairCounts) -> ExchangeablePartition:
        """Return the classes with j_c units of each moved to a new class.

        Their counts form a Markov chain with the eigenvalues of all sectors up to `pairs`.
        """
        classes = self.classes
        split_labels = np.flatnonzero(pairs)
        labels = classes.labels.copy()
        for new_label, label in enumerate(split_labels, start=len(pairs)):
            labels[np.flatnonzero(labels == label)[: pairs[label]]] = new_label
        parents = np.append(np.arange(len(pairs)), split_labels)
        return replace(
            classes,
            labels=labels,
            sizes=np.bincount(labels),
            couplings=classes.couplings[np.ix_(parents, parents)],
            self_excess=classes.self_excess[parents],
            offsets=classes.offsets[parents],
            alpha=classes.alpha[parents],
            bounds=classes.bounds[parents],
        )

    def remove_pairs(self, pairs: PairCounts) -> ExchangeablePartition:
        return replace(self.classes, sizes=self.classes.sizes - 2 * np.array(pairs))

    def _combine_decay_rates(self, rates: Floats, pairs: PairCounts) -> Floats:
        """Return 1 − the row sums of |A| without cancellation, from a rate for each class."""
        labels = np.flatnonzero(pairs)
        rates, pair_counts = rates[..., labels], np.array(pairs)[labels]
        if self.is_sequential:
            return rates @ pair_counts
        with np.errstate(divide="ignore"):
            return -np.expm1((np.log1p(-np.minimum(rates, 1)) * pair_counts).sum(axis=-1))


def build_count_operator(
    network: Network, classes: ExchangeablePartition, comm: Communicator
) -> CountOperator:
    """Return the chain of the counts of `classes`, without spin-flip lumping. Collective."""
    lumping = SpinFlipLumping(classes.state_count, False)
    operator = get_operator_type(network)(network, comm, classes, lumping)
    operator.factory_arguments = "populations", classes.sizes, classes.labels
    return operator


def _compute_pair_rates(operator: CountOperator) -> tuple[Floats, Floats]:
    """Return d and a pair's decay rate, by local state and class. Collective.

    The rate is 1 − |d|, or (1 − d)/N with sequential updates, and is summed without cancellation.
    """
    network = operator.network
    flips, stays = np.exp(operator.compute_local_log_flips())
    contrasts = stays.prod(axis=0) - flips.prod(axis=0)
    contrasts[np.abs(contrasts) < _NEGLIGIBLE_CONTRAST] = 0.0
    if network.schedule.is_single_unit:
        return contrasts, flips.sum(axis=0) / network.size
    return contrasts, np.minimum(flips.sum(axis=0), stays.sum(axis=0))
