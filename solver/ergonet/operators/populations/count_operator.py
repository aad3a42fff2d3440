"""The base class of the operators on count vectors, for either update schedule."""

from abc import abstractmethod
from typing import Any

import numpy as np

from ...arrays import EPSILON, Floats, Integers
from ...linalg.vector import VectorLayout
from ...model.closed_form import find_closed_form_obstacle
from ...model.distributions import compute_log_binomials
from ...model.exchangeable import ExchangeablePartition
from ...model.network import Network
from ...model.states import iterate_batches
from ...model.transitions import compute_log_flips_at_fields, estimate_rounding_error
from ...runtime.communicator import Communicator
from ..base import Operator
from ..lumping import SpinFlipLumping
from ..state_spaces import CountSpace

_MEAN_FIELD_STEPS = 9  # Odd, so that the two phases of a 2-cycle still map to each other.
_MIN_MINORITY_FRACTION = 1e-300


class CountOperator(Operator):
    """A chain on the number of +1 units in each of `classes`, lumped by `lumping`.

    `field_error` bounds the difference between any unit's scaled field and the one used for it.
    """

    def __init__(
        self,
        network: Network,
        comm: Communicator,
        classes: ExchangeablePartition,
        lumping: SpinFlipLumping,
    ) -> None:
        self.network = network
        self.classes = classes
        self.lumping = lumping
        self.field_error = classes.field_error
        self.layout = VectorLayout(comm, lumping.size)
        self.space = CountSpace(network, classes)

    @staticmethod
    @abstractmethod
    def estimate_costs(
        comm: Communicator, classes: ExchangeablePartition, lumping: SpinFlipLumping
    ) -> tuple[float, float, float]:
        """Return `memory`, `product_seconds` and `iteration_factor` of an `OperatorPlan`."""

    @abstractmethod
    def build_log_matrix(self) -> Floats:
        """Return log P as a dense matrix. Requires one rank and an inactive `lumping`."""

    def find_successors(self) -> Integers:
        """Take several mean-field steps, since rounding after each creates spurious attractors."""
        means: Any = self.get_local_counts()
        with self.comm.synchronize_errors():
            for _ in range(_MEAN_FIELD_STEPS):
                means = self._advance_mean_field(means)
        return self._find_indices(np.rint(means).astype(np.int64))

    def estimate_exit_transitions(self, states: Integers) -> tuple[Integers, Floats]:
        """An exit reverses the majority of a class, with the probability of a Chernoff bound."""
        sizes = self.classes.sizes
        means = self._advance_mean_field(self.classes.decode_counts(states))
        minority = np.maximum(np.minimum(means, sizes - means) / sizes, _MIN_MINORITY_FRACTION)
        log_reversals = np.log(minority) + (sizes - 1) / 2 * np.log(4 * minority * (1 - minority))
        is_reversed = np.arange(sizes.size) == log_reversals.argmax(axis=1)[:, None]
        target_counts = np.rint(np.where(is_reversed, sizes - means, means)).astype(np.int64)
        log_exits = np.minimum(np.logaddexp.reduce(log_reversals, axis=1), 0)
        return self._find_indices(target_counts), log_exits

    def estimate_rounding_error(self, log_range: float) -> float:
        # The estimate for single units assumes this error in the scaled fields.
        assumed_field_error = 2 * EPSILON * self.classes.bounds.max()
        error_ratio = self.field_error / (assumed_field_error if assumed_field_error else 1.0)
        unit_error = estimate_rounding_error(self.network, log_range) * (2 + error_ratio)
        return unit_error + 2 * EPSILON * log_range * np.sqrt(self.classes.sizes.max())

    def compute_log_reversible_weights(self) -> Floats | None:
        if find_closed_form_obstacle(self.network):
            return None
        states = self.layout.local_range
        log_weights = compute_log_count_closed_form(self.network, self.classes, states)
        return log_weights + self.lumping.compute_log_multiplicities(self.layout.create_indices())

    def get_local_counts(self) -> Integers:
        """Return the count vector of each local state, as a row."""
        return self.classes.decode_counts(self.layout.create_indices())

    def compute_local_log_flips(self) -> tuple[Floats, Floats]:
        """Return the log probabilities that a selected unit flips, and that it does not.

        The axes are the unit's value (−1, +1), the local state and the unit's class. Collective.
        """
        classes = self.classes
        spins = np.array([-1, 1])[:, None, None]
        with self.comm.synchronize_errors():
            scaled_fields = (
                classes.compute_class_fields(self.get_local_counts()) + spins * classes.self_excess
            )
            return compute_log_flips_at_fields(self.network, scaled_fields, spins, classes.alpha)

    def _find_indices(self, counts: Integers) -> Integers:
        return self.lumping.find_indices(self.classes.encode_counts(counts))

    def _advance_mean_field(self, counts: Any) -> Floats:
        """Return the mean counts after every unit has been redrawn."""
        classes = self.classes
        log_odds = compute_log_odds(
            self.network, classes.compute_class_fields(counts), classes.self_excess, np.ones(1)
        )
        up_from_up, up_from_down = np.exp(-np.logaddexp(0, np.negative(log_odds)))
        return counts * up_from_up + (classes.sizes - counts) * up_from_down


def compute_log_odds(
    network: Network, class_fields: Floats, self_couplings: Floats, alpha: Floats
) -> tuple[Floats, Floats]:
    """Return the log odds of +1 after a step, for units that are +1 and for units that are −1.

    A unit with the value y has the scaled field ``class_fields + self_couplings * y``.
    """
    up_fields, down_fields = class_fields + self_couplings, class_fields - self_couplings
    up_flip, up_stay = compute_log_flips_at_fields(network, up_fields, np.ones(1), alpha)
    down_flip, down_stay = compute_log_flips_at_fields(network, down_fields, -np.ones(1), alpha)
    return up_stay - up_flip, down_flip - down_stay


def compute_log_count_closed_form(
    network: Network, classes: ExchangeablePartition, states: range
) -> Floats:
    """Return `compute_log_closed_form`, summed over the unit states of each count vector."""
    rate = network.response.tanh_rate
    assert rate is not None
    log_weights = np.empty(len(states))
    for batch, batch_states in iterate_batches(states):
        counts = classes.decode_counts(batch_states)
        class_fields = classes.compute_class_fields(counts)
        sizes_and_counts = zip(classes.sizes.tolist(), counts.T, strict=True)
        log_weights[batch] = sum(compute_log_binomials(n)[k] for n, k in sizes_and_counts)
        for spin, unit_counts in ((1, counts), (-1, classes.sizes - counts)):
            fields = rate * (class_fields + spin * classes.self_excess)
            threshold_terms = -spin * rate * classes.offsets
            if network.schedule.is_single_unit:
                log_unit_weights = (spin * fields + threshold_terms) / 2
            else:
                log_unit_weights = np.logaddexp(fields, -fields) + threshold_terms
            log_weights[batch] += (unit_counts * log_unit_weights).sum(axis=1)
    return log_weights
