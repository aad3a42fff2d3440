"""Self-transition probabilities P(y, y).

Each unit contributes a *cost*: −log of its stay probability with synchronous updates, and its term
of the exit probability with single-unit updates. P(y, y) > p exactly when the costs sum to less
than a *budget*. Both are stored as logarithms, to resolve exit probabilities below 1e-308.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..arrays import Booleans, Floats, Integers
from ..errors import ConvergenceError, InputError
from .network import Network, validate_network
from .patterns import find_nearest_patterns, name_by_nearest_pattern, parse_patterns
from .states import iterate_batches

TOLERANCE = 1e-9
_LOG_RESOLUTION_MARGIN = 20.0  # A budget must exceed the tails' resolution by e to this power.


@dataclass(frozen=True, eq=False, repr=False)
class HeldStates:
    """States and their self-transition probabilities. Arrays have an entry or a row per state.

    Attributes
    ----------
    network
        The network.
    spins
        The states as ±1, whatever the coding.
    log_holding, log_leaving
        The logarithms of P(y, y) and of 1 − P(y, y), each computed without cancellation.
    patterns
        The stored patterns as rows of ±1, if any were given.
    epsilon
        If these are all the states with P(y, y) > 1 − ε, that ε; 0 for the absorbing states.
    """

    network: Network
    spins: NDArray[np.int8]
    log_holding: Floats
    log_leaving: Floats
    patterns: Floats | None = None
    epsilon: float | None = None

    def __len__(self) -> int:
        return len(self.spins)

    @property
    def holding(self) -> Floats:
        """The self-transition probabilities P(y, y)."""
        return np.exp(self.log_holding)

    @property
    def leaving(self) -> Floats:
        """The exit probabilities 1 − P(y, y)."""
        return np.exp(self.log_leaving)

    @cached_property
    def states(self) -> list[str]:
        """The states as text, in the network's coding."""
        down, up = b"01" if self.network.coding == "01" else b"-+"
        return [row.tobytes().decode() for row in np.where(self.spins > 0, up, down).astype("u1")]

    @property
    def nearest(self) -> Integers:
        """The row of `patterns` that is nearest, up to a global spin flip."""
        return self._nearest[0]

    @property
    def distance(self) -> Integers:
        """The Hamming distance to that pattern or to its reverse."""
        return self._nearest[2]

    @cached_property
    def kinds(self) -> list[str]:
        """``"stored"``, ``"reversed"``, or ``"spurious"`` for any other state."""
        _, is_reversed, distance = self._nearest
        return np.where(
            distance > 0, "spurious", np.where(is_reversed, "reversed", "stored")
        ).tolist()

    @cached_property
    def names(self) -> list[str]:
        """Names such as ``"pattern 2"`` or ``"2 from reversed pattern 1"``, numbered from 1."""
        return name_by_nearest_pattern(self.spins, self._patterns)

    def outranks_stored(self, tolerance: float = TOLERANCE) -> Booleans:
        """Return which states are spurious in Zaharie's sense.

        Such a state is neither stored nor reversed, and its odds of a self-transition exceed the
        minimum over the stored patterns.

        Parameters
        ----------
        tolerance
            The relative margin by which the odds must exceed that minimum.
        """
        min_log_odds = compute_log_odds_to_outrank(self.network, self._patterns, tolerance)
        return (self.distance > 0) & (self.log_holding - self.log_leaving > min_log_odds)

    @property
    def _patterns(self) -> Floats:
        if self.patterns is None:
            raise InputError("classifying states as stored or spurious needs patterns=")
        return self.patterns

    @cached_property
    def _nearest(self) -> tuple[Integers, Booleans, Integers]:
        return find_nearest_patterns(self.spins, self._patterns)

    def __repr__(self) -> str:
        epsilon = "" if self.epsilon is None else f", epsilon={self.epsilon:g}"
        return f"HeldStates({len(self)} states of {self.network.size} units{epsilon})"


def holding(network: Network, states: Any, *, patterns: Any = None) -> HeldStates:
    """Return the self-transition probabilities of some states, for any number of units.

    Parameters
    ----------
    network
        The network.
    states
        One state or several, in any form that `hebbian` accepts for patterns.
    patterns
        The stored patterns, by which the result classifies and names the states.
    """
    spins = parse_patterns(states, validate_network(network).names, "states").astype(np.int8)
    if patterns is not None:
        patterns = parse_patterns(patterns, network.names)
    log_stay, log_exit = compute_log_stay_and_exit(network, spins)
    return HeldStates(network, spins, log_stay, log_exit, patterns)


def compute_log_stay_and_exit(network: Network, spins: Any) -> Floats:
    """Return log P(y, y) and log(1 − P(y, y)) in two rows, for the rows y of `spins`."""
    logs = np.empty((2, len(spins)))
    for batch_slice, _ in iterate_batches(range(len(spins))):
        batch = spins[batch_slice].astype(float)
        logs[:, batch_slice] = network.schedule.compute_log_stay_and_exit(
            network.conditionals, batch
        )
    return np.minimum(logs, 0)


def compute_log_odds_to_outrank(network: Network, patterns: Floats, tolerance: float) -> float:
    """Return the log odds of a self-transition above which a state outranks a stored pattern."""
    if not isinstance(tolerance, int | float) or not 0 <= tolerance < math.inf:
        raise InputError(f"tolerance must be finite and not negative, not {tolerance!r}")
    log_stay, log_exit = compute_log_stay_and_exit(network, patterns)
    return float((log_stay - log_exit).min()) + math.log1p(tolerance)


def compute_log_costs(network: Network, scaled_fields: Floats, spins: Any) -> Floats:
    """Return the logarithm of each unit's cost, with the units along the last axis."""
    spins = np.broadcast_to(spins, scaled_fields.shape)
    log_flips = network.conditionals.compute_log_flips_at_fields(
        scaled_fields, spins, network.alpha
    )
    return network.schedule.compute_log_costs(*log_flips)


def compute_log_budget(network: Network, log_odds: float) -> float:
    """Return the logarithm of the total cost at which P(y, y) has these log odds."""
    log_budget = network.schedule.compute_log_budget(log_odds)
    log_resolution = max(network.response.log_resolution)
    if -math.inf < log_budget < log_resolution + _LOG_RESOLUTION_MARGIN:
        raise ConvergenceError(
            "the response's tails do not resolve probabilities below "
            f"{math.exp(log_resolution):.1g}; give them as logarithms, with from_tails(log=True)"
        )
    return log_budget
