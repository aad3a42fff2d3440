"""Each unit's conditional distribution, given the current state.

`Conditionals` defines how a selected unit is redrawn; an `UpdateSchedule` selects the units.
Spins are ±1 whatever the network's coding, with the units along the last axis.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..arrays import EPSILON, Booleans, Floats, move_like, move_to_host
from ..errors import InputError
from .responses.base import SIGN, Response, is_piecewise_monotone
from .states import decode_spins, iterate_batches

# Up to this size, states are enumerated rather than a custom response assumed to be monotone.
MAX_QUICKLY_ENUMERATED_UNITS = 20
_NORMALIZATION_TOLERANCE = 1e-10
_MONOTONICITY_TOLERANCE = 1e-12
# The rounding estimate examines all states up to these sizes, and otherwise a sample.
_MAX_PROBED_UNITS = 14
_MAX_PROBED_UNITS_WITH_EDGES = 24
_SAMPLED_FIELD_COUNT = 2**18


class Conditionals(ABC):
    """The probabilities that each unit flips and stays when it is selected. Immutable.

    Attributes
    ----------
    alpha
        The probability that a selected unit is redrawn. The methods' results include it.
    """

    alpha: Floats

    @property
    def unit_count(self) -> int:
        return self.alpha.size

    @abstractmethod
    def compute_log_flips(self, spins: Floats) -> tuple[Floats, Floats]:
        """Return the log flip and log stay probabilities, as new arrays shaped like `spins`."""

    @abstractmethod
    def build_dependency_matrix(self) -> Booleans:
        """Return a matrix that is true at [i, j] if the redrawn unit i may depend on unit j."""

    @abstractmethod
    def estimate_rounding_error(self, log_range: float) -> float:
        """Estimate the relative rounding error of path probabilities above e^−`log_range`."""

    # The following defaults are always valid. Overriding them enables faster algorithms.

    @property
    def is_spin_flip_symmetric(self) -> bool:
        """Whether the dynamics is known to be invariant under y → −y."""
        return False

    @property
    def is_positive(self) -> bool:
        """Whether all flip and stay probabilities are positive, whatever the parameters."""
        return False

    def has_full_support(self) -> bool:
        """Return True if they are positive for these parameters, without enumerating states."""
        return self.is_positive

    def compute_mean_spins(self, spins: Floats, selection_probability: float) -> Floats:
        """Return each unit's mean after a step that selects it with `selection_probability`."""
        log_flip, _ = self.compute_log_flips(spins)
        return spins * (1 - 2 * selection_probability * np.exp(log_flip))

    def get_tie_tolerance(self) -> Floats | float:
        """Return the magnitude up to which a mean from `compute_mean_spins` counts as zero."""
        return 4 * EPSILON


@dataclass(frozen=True, eq=False)
class ThresholdConditionals(Conditionals):
    """A `response` to the scaled fields βu = `couplings` @ y − `offsets`.

    `weights` and `thresholds` are those of ±1 units. The other fields are as in `Network`.
    """

    weights: Floats
    thresholds: Floats
    beta: Floats
    alpha: Floats
    response: Response
    tie: str
    scaled_field_bounds: Floats

    @cached_property
    def couplings(self) -> Floats:
        """diag(β) W. Read-only."""
        couplings = self.beta[:, None] * self.weights
        couplings.setflags(write=False)
        return couplings

    @cached_property
    def offsets(self) -> Floats:
        """βθ. Read-only."""
        offsets = self.beta * self.thresholds
        offsets.setflags(write=False)
        return offsets

    @property
    def is_spin_flip_symmetric(self) -> bool:
        has_upward_ties = self.response is SIGN and self.tie == "up"
        return self.response.odd and not has_upward_ties and not self.thresholds.any()

    @property
    def is_positive(self) -> bool:
        return self.response.positive

    def compute_scaled_fields(self, spins: Floats) -> Floats:
        """Return βu for each row of `spins`, after `round_to_breakpoints`."""
        scaled_fields = spins @ move_like(self.couplings.T, spins)
        scaled_fields -= move_like(self.offsets, spins)
        return self.round_to_breakpoints(scaled_fields, self.scaled_field_bounds)

    def round_to_breakpoints(self, scaled_fields: Floats, bounds: Floats) -> Floats:
        """Set fields within rounding error of zero or of a response edge to that value, in place.

        `bounds` are the `scaled_field_bounds` of the corresponding units.
        """
        tolerance = move_like((self.alpha.size + 2) * EPSILON * bounds, scaled_fields)
        for value in (0.0, *self.response.edges):
            np.copyto(scaled_fields, value, where=np.abs(scaled_fields - value) <= tolerance)
        return scaled_fields

    def compute_log_flips(self, spins: Floats) -> tuple[Floats, Floats]:
        scaled_fields = self.compute_scaled_fields(spins)
        return self.compute_log_flips_at_fields(scaled_fields, spins, self.alpha)

    def compute_log_flips_at_fields(
        self, scaled_fields: Floats, spins: Floats, alpha: Floats
    ) -> tuple[Floats, Floats]:
        """As `compute_log_flips`, for any units with these scaled fields, spins and α."""
        scaled_fields = self._break_ties(scaled_fields, spins)
        if self.response.odd:
            log_flip, log_stay = self.response.compute_log_tails(spins * scaled_fields)
        else:
            log_down, log_up = self.response.compute_log_tails(scaled_fields)
            _check_normalization(scaled_fields, log_down, log_up)
            log_flip = np.where(spins > 0, log_down, log_up)
            log_stay = np.where(spins > 0, log_up, log_down)
        if (alpha < 1).any():
            alpha = move_like(alpha, scaled_fields)
            with np.errstate(divide="ignore"):
                log_flip = log_flip + np.log(alpha)
                log_stay = np.logaddexp(log_stay + np.log(alpha), np.log1p(-alpha))
        return log_flip, log_stay

    def compute_mean_spins(self, spins: Floats, selection_probability: float) -> Floats:
        """With means in place of `spins`, this is the mean-field map."""
        scaled_fields = self.compute_scaled_fields(spins)
        redrawn_means = self.response.mean(scaled_fields)
        if self._has_deterministic_ties:
            redrawn_means = np.where(scaled_fields == 0, self._get_tie_spins(spins), redrawn_means)
        update_probability = self.alpha * selection_probability
        return (1 - update_probability) * spins + update_probability * redrawn_means

    def get_tie_tolerance(self) -> Floats | float:
        # With α = 1, an odd response has no cancellation: its mean is zero only at a zero field.
        is_exact = (self.alpha == 1) & self.response.odd
        return np.where(is_exact, 0.0, 4 * EPSILON)

    def build_dependency_matrix(self) -> Booleans:
        dependencies = (self.weights != 0) & (self.beta > 0)[:, None]
        if self.response is SIGN and self.tie == "keep":
            np.fill_diagonal(dependencies, True)
        return dependencies

    def compute_field_ranges(self) -> Floats:
        """Return each unit's minimum and maximum scaled field, in two rows."""
        row_norms = np.abs(self.weights).sum(axis=1)
        ranges = self.beta * (np.array([-row_norms, row_norms]) - self.thresholds)
        return self.round_to_breakpoints(ranges, self.scaled_field_bounds)

    def has_full_support(self) -> bool:
        if self.is_positive:
            return True
        is_enumerable = self.unit_count <= MAX_QUICKLY_ENUMERATED_UNITS
        if is_enumerable and not is_piecewise_monotone(self.response):
            return False
        if self._has_deterministic_ties:
            return False
        return bool(np.isfinite(self._evaluate_log_tails_on_grid()).all())

    def is_monotone_on_grid(self) -> bool:
        """Return whether the response is nondecreasing on a fine grid of the scaled fields."""
        log_up, log_down = self._evaluate_log_tails_on_grid()
        is_up_monotone = (log_up[1:] >= log_up[:-1] - _MONOTONICITY_TOLERANCE).all()
        is_down_monotone = (log_down[1:] <= log_down[:-1] + _MONOTONICITY_TOLERANCE).all()
        return bool(is_up_monotone and is_down_monotone)

    def estimate_rounding_error(self, log_range: float) -> float:
        """Sum the errors of the logarithms, of the scaled fields and of a custom response.

        The error of a scaled field is amplified by the slope of the log tails.
        """
        response, unit_count = self.response, self.unit_count
        field_error = 2 * EPSILON * self.scaled_field_bounds.max()
        log_error = 4 * EPSILON * (log_range + unit_count)
        if response.tanh_rate:  # The slope of a log tail is at most twice the rate.
            return unit_count * 2 * response.tanh_rate * field_error + log_error
        log_tails = response.log_up, response.log_down
        max_error = 0.0
        for fields in self._iterate_field_samples():
            fields = fields[~np.isin(fields, (0.0, *response.edges))]
            for log_tail, log_resolution in zip(log_tails, response.log_resolution, strict=True):
                left, right = log_tail(fields - field_error / 2), log_tail(fields + field_error / 2)
                is_in_range = (left > -log_range) & (right > -log_range)
                differences = np.abs(left[is_in_range] - right[is_in_range])
                max_error = max(max_error, differences.max(initial=0))
                if log_resolution > -log_range:
                    min_log_tail = left[left > -np.inf].min(initial=0)
                    max_error = max(max_error, np.exp(log_resolution - min_log_tail))
        return unit_count * max_error + log_error

    @property
    def _has_deterministic_ties(self) -> bool:
        return self.response is SIGN and self.tie != "random"

    def _get_tie_spins(self, spins: Floats) -> Floats | float:
        return spins if self.tie == "keep" else 1.0

    def _break_ties(self, scaled_fields: Floats, spins: Floats) -> Floats:
        if not self._has_deterministic_ties:
            return scaled_fields
        return np.where(scaled_fields == 0, self._get_tie_spins(spins), scaled_fields)

    def _evaluate_log_tails_on_grid(self) -> tuple[Floats, Floats]:
        ranges = self.compute_field_ranges()
        low, high = ranges.min(), ranges.max()
        uniform, geometric = np.linspace(low, high, 2**14), np.geomspace(1e-6, 1e6, 2**13)
        grid = np.unique(
            np.r_[uniform, -geometric, 0.0, geometric, self.response.edges].clip(low, high)
        )
        return self.response.log_up(grid), self.response.log_down(grid)

    def _iterate_field_samples(self) -> Iterator[Floats]:
        """Yield a grid of scaled fields, and attained ones if the response has edges or jumps."""
        grid = np.geomspace(1e-3, 1, 200) * self.scaled_field_bounds.max()
        yield from (-grid, grid)
        if self.response.odd and not self.response.edges:
            return
        unit_count = self.unit_count
        max_units = _MAX_PROBED_UNITS_WITH_EDGES if self.response.edges else _MAX_PROBED_UNITS
        if unit_count <= max_units:
            for _, states in iterate_batches(range(1 << unit_count)):
                yield self.compute_scaled_fields(decode_spins(states, unit_count))
        else:  # A sample suffices, because many states attain the field of a jump.
            shape = _SAMPLED_FIELD_COUNT // unit_count + 1, unit_count
            spins = np.random.default_rng(0).choice(np.array([-1.0, 1.0]), shape)
            yield self.compute_scaled_fields(spins)


def _check_normalization(scaled_fields: Floats, log_down: Floats, log_up: Floats) -> None:
    with np.errstate(over="ignore"):
        is_invalid = ~(np.abs(np.exp(log_up) + np.exp(log_down) - 1) < _NORMALIZATION_TOLERANCE)
    if is_invalid.any():
        field, log_up, log_down = (
            move_to_host(values[is_invalid])[0] for values in (scaled_fields, log_up, log_down)
        )
        raise InputError(
            "the response's tails must be probabilities that sum to 1, but at the scaled field "
            f"{field:g} they are {np.exp(log_up):g} and {np.exp(log_down):g}"
        )
