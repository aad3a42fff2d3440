"""Update schedules: which units are selected in one step, and the rows of P that result.

To add a schedule, derive a class from `UpdateSchedule`, implement `build_log_transition_matrix`,
and add an instance to `SCHEDULES`.
"""

import math
from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np

from ..arrays import EPSILON, Booleans, Floats, Integers, compute_log
from ..errors import InputError, TooLarge
from .conditionals import Conditionals, ThresholdConditionals
from .states import decode_spins, encode_states

MAX_DENSE_MATRIX_UNITS = 12
_DOMINANCE_MARGIN = 1e-9  # Rounding must not decide which of two equal probabilities is dominant.
_LOG_TIE_TOLERANCE = 8 * EPSILON
_LOG_LINEAR_LIMIT = -40.0  # For p below e to this power, −log(1 − p) equals p in double precision.


class UpdateSchedule(ABC):
    """The rule that selects the units to redraw from their `Conditionals`.

    The selection must not depend on the state, and must be able to select every unit. Positive
    conditionals then give an ergodic chain, and spin-flip symmetric ones a symmetric chain.

    The default methods derive their results from the dense matrix, so they limit the network to
    `MAX_DENSE_MATRIX_UNITS` units. Override them with formulas to lift that limit.

    Attributes
    ----------
    has_standard_form
        Whether the schedule is synchronous or single-unit. Most algorithms require one of these
        forms, so `is_synchronous` and `is_single_unit` raise `InputError` if this is false.
    has_product_rows
        Whether each row of P is a product over the units. Unlike `is_synchronous` it never raises,
        so use it where the alternative is valid for every schedule.
    """

    has_standard_form: ClassVar[bool] = False
    has_product_rows: ClassVar[bool] = False

    @abstractmethod
    def build_log_transition_matrix(self, conditionals: Conditionals) -> Floats:
        """Return log P, with a row for each source state. Requires 4^N doubles."""

    @property
    def name(self) -> str:
        """The key in `SCHEDULES`."""
        return next((key for key, value in SCHEDULES.items() if value is self), type(self).__name__)

    @property
    def is_synchronous(self) -> bool:
        """Whether all units are selected at once."""
        raise self._create_form_error()

    @property
    def is_single_unit(self) -> bool:
        """Whether one uniformly random unit is selected in each step."""
        raise self._create_form_error()

    def check_standard_form(self) -> None:
        """Raise `InputError` unless the schedule is synchronous or single-unit."""
        if not self.has_standard_form:
            raise self._create_form_error()

    def get_selection_probability(self, unit_count: int) -> float:
        """Return the probability that a given unit is selected in a step, before α applies."""
        return 1 / unit_count if self.is_single_unit else 1.0

    def build_log_rows(self, conditionals: Conditionals, states: Integers) -> Floats:
        """Return the rows of log P for `states`."""
        self._check_dense_size(conditionals)
        return self.build_log_transition_matrix(conditionals)[states]

    def build_log_submatrix(self, conditionals: Conditionals, states: Integers) -> Floats:
        """Return the rows and columns of log P for `states`."""
        return self.build_log_rows(conditionals, states)[:, states]

    def compute_log_probability(
        self, conditionals: Conditionals, source: Floats, target: Floats
    ) -> float:
        """Return log P(`source`, `target`) for two vectors of spins."""
        log_row, _ = self._build_log_row(conditionals, source)
        return float(log_row[encode_states(target[None] > 0)[0]])

    def find_dominant_transitions(
        self, conditionals: Conditionals, states: Integers
    ) -> tuple[Integers, Floats, Floats]:
        """Return each state's dominant successor, its log probability, and that of the others."""
        log_rows = self.build_log_rows(conditionals, states)
        is_maximal = log_rows >= log_rows.max(axis=1, keepdims=True) - _DOMINANCE_MARGIN
        targets = is_maximal.argmax(axis=1)
        return targets, *_split_log_rows(log_rows, targets)

    def compute_log_stay_and_exit(
        self, conditionals: Conditionals, spins: Floats
    ) -> tuple[Floats, Floats]:
        """Return log P(y, y) and log(1 − P(y, y)) for the rows y of `spins`."""
        self._check_dense_size(conditionals)
        states = encode_states(spins > 0)
        return _split_log_rows(self.build_log_rows(conditionals, states), states)

    def compute_mean_spins(self, conditionals: Conditionals, spins: Floats) -> Floats:
        """Return the mean of the next state, for a vector of `spins`."""
        log_row, targets = self._build_log_row(conditionals, spins)
        return np.exp(log_row) @ targets

    def compute_up_probabilities(self, conditionals: Conditionals, spins: Floats) -> Floats:
        """Return the probability that each unit is +1 after a step, without cancellation."""
        log_row, targets = self._build_log_row(conditionals, spins)
        return np.exp(log_row) @ (targets > 0)

    def find_most_probable_successor(
        self, conditionals: Conditionals, spins: Floats, tie: str, rng: np.random.Generator
    ) -> Floats:
        """Return the spins of a most probable next state; `tie` selects among equal ones."""
        log_row, targets = self._build_log_row(conditionals, spins)
        candidates = targets[
            log_row >= log_row.max() - conditionals.unit_count * _LOG_TIE_TOLERANCE
        ]
        if tie == "random":
            return candidates[rng.integers(len(candidates))]
        preferred_spins = spins if tie == "keep" else np.ones(spins.size)
        return candidates[(candidates @ preferred_spins).argmax()]

    def encode_successors(
        self, conditionals: Conditionals, states: Integers
    ) -> tuple[Integers, Integers]:
        """Return the origin and mask of each state's set of successors; see `recurrence`."""
        raise self._create_form_error()

    def compute_log_costs(self, log_flip: Floats, log_stay: Floats) -> Floats:
        """Return the logarithm of each unit's cost; see `self_transitions`."""
        raise self._create_form_error()

    def compute_log_budget(self, log_odds: float) -> float:
        """Return the logarithm of the total cost at which P(y, y) has these log odds."""
        raise self._create_form_error()

    def find_feedback_units(self, conditionals: Conditionals) -> Booleans:
        """Return which units remain after the feed-forward reduction; see `graph`."""
        return np.ones(conditionals.unit_count, dtype=bool)

    def find_closed_form_obstacle(self, conditionals: ThresholdConditionals) -> str | None:
        """Return why `compute_log_closed_form` fails even for a symmetric tanh network, or None."""
        return f"update={self.name!r} has no closed form"

    def compute_log_closed_form(self, spins: Floats, fields: Floats, biases: Floats) -> Floats:
        """Return log π up to a constant, given cβu and −cβθ for the response tanh(cβu)."""
        raise self._create_form_error()

    def _build_log_row(self, conditionals: Conditionals, spins: Floats) -> tuple[Floats, Floats]:
        """Return the row of log P for a vector of `spins`, and the spins of its columns."""
        self._check_dense_size(conditionals)
        log_row = self.build_log_rows(conditionals, encode_states(spins[None] > 0))[0]
        return log_row, decode_spins(np.arange(log_row.size), spins.size)

    def _check_dense_size(self, conditionals: Conditionals) -> None:
        if conditionals.unit_count > MAX_DENSE_MATRIX_UNITS:
            raise TooLarge(
                f"update={self.name!r} requires the dense transition matrix, which allows at most "
                f"{MAX_DENSE_MATRIX_UNITS} units, not {conditionals.unit_count}"
            )

    def _create_form_error(self) -> InputError:
        return InputError(
            "this computation requires synchronous or single-unit updates, "
            f"not update={self.name!r}"
        )


class _StandardSchedule(UpdateSchedule):
    """A schedule that selects each unit with equal probability, and at most once per step."""

    has_standard_form = True

    def compute_mean_spins(self, conditionals: Conditionals, spins: Floats) -> Floats:
        selection_probability = self.get_selection_probability(conditionals.unit_count)
        return conditionals.compute_mean_spins(spins, selection_probability)

    def compute_up_probabilities(self, conditionals: Conditionals, spins: Floats) -> Floats:
        flip, stay = np.exp(conditionals.compute_log_flips(spins))
        selection = self.get_selection_probability(conditionals.unit_count)
        return np.where(spins > 0, 1 - selection + selection * stay, selection * flip)


class SynchronousSchedule(_StandardSchedule):
    """All units are selected in each step, and are redrawn independently."""

    is_synchronous = True
    is_single_unit = False
    has_product_rows = True

    def build_log_transition_matrix(self, conditionals: Conditionals) -> Floats:
        states = np.arange(1 << conditionals.unit_count)
        table = _tabulate_flip_masks(*_compute_log_flips(conditionals, states))
        return np.take_along_axis(table, states[:, None] ^ states, axis=1)

    def build_log_submatrix(self, conditionals: Conditionals, states: Integers) -> Floats:
        log_flip, log_stay = _compute_log_flips(conditionals, states)
        flip_masks = states[:, None] ^ states
        log_matrix = np.zeros(flip_masks.shape)
        # The table for this many units is about as large as the result.
        block_size = max(states.size, 2).bit_length() - 1
        for start in range(0, conditionals.unit_count, block_size):
            block = slice(start, start + block_size)
            table = _tabulate_flip_masks(log_flip[:, block], log_stay[:, block])
            block_masks = (flip_masks >> start) & (table.shape[1] - 1)
            log_matrix += np.take_along_axis(table, block_masks, axis=1)
        return log_matrix

    def compute_log_probability(
        self, conditionals: Conditionals, source: Floats, target: Floats
    ) -> float:
        return float(np.where(source != target, *conditionals.compute_log_flips(source)).sum())

    def find_dominant_transitions(
        self, conditionals: Conditionals, states: Integers
    ) -> tuple[Integers, Floats, Floats]:
        log_flip, log_stay = _compute_log_flips(conditionals, states)
        is_flipped = is_flip_dominant(log_flip, log_stay)
        log_dominant = np.where(is_flipped, log_flip, log_stay)
        # Partition the other transitions by the first unit that deviates from the dominant one.
        log_deviations = np.where(is_flipped, log_stay, log_flip)
        log_deviations[:, 1:] += log_dominant[:, :-1].cumsum(axis=1)
        targets = states ^ encode_states(is_flipped)
        return targets, log_dominant.sum(axis=1), _sum_log_rows(log_deviations)

    def compute_log_stay_and_exit(
        self, conditionals: Conditionals, spins: Floats
    ) -> tuple[Floats, Floats]:
        log_flip, log_stay = conditionals.compute_log_flips(spins)
        log_prefixes = _refine_log_stay(log_flip, log_stay).cumsum(axis=1)
        log_flip[:, 1:] += log_prefixes[:, :-1]  # Partition the exits by the first unit that flips.
        return log_prefixes[:, -1], np.logaddexp.reduce(log_flip, axis=1)

    def find_most_probable_successor(
        self, conditionals: Conditionals, spins: Floats, tie: str, rng: np.random.Generator
    ) -> Floats:
        means = self.compute_mean_spins(conditionals, spins)
        random_spins = rng.choice([-1.0, 1.0], spins.size)
        tie_spins = {"up": np.ones(spins.size), "keep": spins, "random": random_spins}[tie]
        is_tied = np.abs(means) <= conditionals.get_tie_tolerance()
        return np.where(is_tied, tie_spins, np.sign(means))

    def encode_successors(
        self, conditionals: Conditionals, states: Integers
    ) -> tuple[Integers, Integers]:
        can_flip, can_stay = (logs > -np.inf for logs in _compute_log_flips(conditionals, states))
        free_masks = encode_states(can_flip & can_stay)
        return (states ^ encode_states(~can_stay)) & ~free_masks, free_masks

    def compute_log_costs(self, log_flip: Floats, log_stay: Floats) -> Floats:
        log_costs = compute_log(-_refine_log_stay(log_flip, log_stay))
        return np.where(log_flip < _LOG_LINEAR_LIMIT, log_flip, log_costs)

    def compute_log_budget(self, log_odds: float) -> float:
        if log_odds > -_LOG_LINEAR_LIMIT:
            return -float(np.logaddexp(0, log_odds))
        return math.log(np.logaddexp(0, -log_odds))

    def find_feedback_units(self, conditionals: Conditionals) -> Booleans:
        dependencies = conditionals.build_dependency_matrix()
        is_retained = np.ones(conditionals.unit_count, dtype=bool)
        while (is_retained != (is_read := dependencies[is_retained].any(axis=0))).any():
            is_retained = is_read
        return is_retained

    def find_closed_form_obstacle(self, conditionals: ThresholdConditionals) -> str | None:
        return "alpha is below 1" if (conditionals.alpha < 1).any() else None

    def compute_log_closed_form(self, spins: Floats, fields: Floats, biases: Floats) -> Floats:
        magnitudes = np.abs(fields)
        leading_terms = spins @ biases + magnitudes.sum(axis=1)
        return leading_terms + np.log((1 + np.exp(-2 * magnitudes)).prod(axis=1))


class RandomSequentialSchedule(_StandardSchedule):
    """One uniformly random unit is selected in each step."""

    is_synchronous = False
    is_single_unit = True

    def build_log_transition_matrix(self, conditionals: Conditionals) -> Floats:
        unit_count = conditionals.unit_count
        states = np.arange(1 << unit_count)
        log_flip, log_stay = _compute_log_flips(conditionals, states)
        log_matrix = np.full((states.size, states.size), -np.inf)
        neighbours = states[:, None] ^ (1 << np.arange(unit_count))
        np.put_along_axis(log_matrix, neighbours, log_flip - np.log(unit_count), axis=1)
        np.fill_diagonal(log_matrix, _sum_log_rows(log_stay) - np.log(unit_count))
        return log_matrix

    def build_log_submatrix(self, conditionals: Conditionals, states: Integers) -> Floats:
        log_flip, log_stay = _compute_log_flips(conditionals, states)
        flip_masks = states[:, None] ^ states
        log_matrix = np.full(flip_masks.shape, -np.inf)
        for unit in range(conditionals.unit_count):
            np.copyto(log_matrix, log_flip[:, [unit]], where=flip_masks == 1 << unit)
        np.fill_diagonal(log_matrix, np.logaddexp.reduce(log_stay, axis=1))
        return log_matrix - np.log(conditionals.unit_count)

    def compute_log_probability(
        self, conditionals: Conditionals, source: Floats, target: Floats
    ) -> float:
        log_flip, log_stay = conditionals.compute_log_flips(source)
        is_flipped = source != target
        if is_flipped.sum() > 1:
            return -math.inf
        log_terms = log_flip[is_flipped] if is_flipped.any() else log_stay
        return float(np.logaddexp.reduce(log_terms) - math.log(source.size))

    def find_dominant_transitions(
        self, conditionals: Conditionals, states: Integers
    ) -> tuple[Integers, Floats, Floats]:
        """The self-transition is taken as dominant, whatever its probability."""
        log_flip, log_stay = _compute_log_flips(conditionals, states)
        log_count = np.log(conditionals.unit_count)
        return states, _sum_log_rows(log_stay) - log_count, _sum_log_rows(log_flip) - log_count

    def compute_log_stay_and_exit(
        self, conditionals: Conditionals, spins: Floats
    ) -> tuple[Floats, Floats]:
        log_sums = np.logaddexp.reduce(conditionals.compute_log_flips(spins), axis=2)
        log_exit, log_stay = log_sums - math.log(conditionals.unit_count)
        return log_stay, log_exit

    def find_most_probable_successor(
        self, conditionals: Conditionals, spins: Floats, tie: str, rng: np.random.Generator
    ) -> Floats:
        log_flip, log_stay = conditionals.compute_log_flips(spins)
        log_weights = np.append(np.logaddexp.reduce(log_stay), log_flip)
        is_maximal = log_weights >= log_weights.max() - _LOG_TIE_TOLERANCE
        flipped_units = np.flatnonzero(is_maximal) - 1  # −1 is the self-transition.
        if tie == "up":
            unit = flipped_units[np.append(0.0, -spins)[is_maximal].argmax()]
        else:
            unit = flipped_units[0] if tie == "keep" else rng.choice(flipped_units)
        return np.where(np.arange(spins.size) == unit, -spins, spins)

    def encode_successors(
        self, conditionals: Conditionals, states: Integers
    ) -> tuple[Integers, Integers]:
        self_loop_bit = 1 << conditionals.unit_count
        if conditionals.is_positive:
            return states, np.full_like(states, 2 * self_loop_bit - 1)
        can_flip, can_stay = (logs > -np.inf for logs in _compute_log_flips(conditionals, states))
        return states, encode_states(can_flip) | np.where(can_stay.any(axis=1), self_loop_bit, 0)

    def compute_log_costs(self, log_flip: Floats, log_stay: Floats) -> Floats:
        return log_flip - math.log(log_flip.shape[-1])

    def compute_log_budget(self, log_odds: float) -> float:
        return -float(np.logaddexp(0, log_odds))

    def find_closed_form_obstacle(self, conditionals: ThresholdConditionals) -> str | None:
        has_self_coupling = conditionals.weights.diagonal().any()
        return (
            "updates are sequential and a self-coupling is nonzero" if has_self_coupling else None
        )

    def compute_log_closed_form(self, spins: Floats, fields: Floats, biases: Floats) -> Floats:
        return (spins * (fields + biases)).sum(axis=1) / 2


SCHEDULES: dict[str, UpdateSchedule] = {
    "parallel": SynchronousSchedule(),
    "sequential": RandomSequentialSchedule(),
}


def is_flip_dominant(log_flip: Floats, log_stay: Floats) -> Booleans:
    """Return where flipping is more probable than staying. A near tie counts as staying."""
    return log_flip > log_stay + _DOMINANCE_MARGIN


def _compute_log_flips(conditionals: Conditionals, states: Integers) -> tuple[Floats, Floats]:
    return conditionals.compute_log_flips(decode_spins(states, conditionals.unit_count))


def _sum_log_rows(logs: Floats) -> Floats:
    shifts = np.maximum(logs.max(axis=1), -1e300)  # Finite, also for a row of −∞.
    return shifts + compute_log(np.exp(logs - shifts[:, None]).sum(axis=1))


def _split_log_rows(log_rows: Floats, columns: Integers) -> tuple[Floats, Floats]:
    """Return each row's entry in its column of `columns`, and the log sum of its other entries."""
    is_selected = np.arange(log_rows.shape[1]) == columns[:, None]
    log_remainders = _sum_log_rows(np.where(is_selected, -np.inf, log_rows))
    return _refine_log_stay(log_remainders, log_rows[is_selected]), log_remainders


def _tabulate_flip_masks(log_flip: Floats, log_stay: Floats) -> Floats:
    """Return for each row the log probability that exactly the units of each bit mask flip."""
    table = np.zeros((len(log_flip), 1))
    for unit in range(log_flip.shape[1]):
        table = np.hstack([table + log_stay[:, [unit]], table + log_flip[:, [unit]]])
    return table


def _refine_log_stay(log_flip: Floats, log_stay: Floats) -> Floats:
    """Recompute `log_stay` near 0, where α < 1 or a custom response leaves it inaccurate."""
    return np.where(log_flip < -1, np.log1p(-np.exp(np.minimum(log_flip, -1))), log_stay)
