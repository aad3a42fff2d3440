"""Partitions into classes of exchangeable units.

Two units are exchangeable if swapping their values, possibly with both negated, leaves the dynamics
invariant. Each unit has the sign that aligns it with the first of its class. The numbers of aligned
+1 units in the classes, the *counts*, then form a Markov chain.
"""

import math
from dataclasses import dataclass

import numba
import numpy as np

from ..arrays import EPSILON, Floats, Integers
from ..errors import InputError, TooLarge
from .network import Network

MAX_STATES = 2**31 - 1  # PETSc's indices have 32 bits.
_RTOL = 8 * EPSILON  # Larger relative differences are not rounding errors.


@dataclass(frozen=True, eq=False)
class ExchangeablePartition:
    """The classes, largest first. In the index of a combination of counts, the last varies fastest.

    An aligned unit z of class c has the scaled field
    ``couplings[c] @ sums + self_excess[c] * z - offsets[c]``, where `sums` are the sums of the
    aligned units of each class.

    Attributes
    ----------
    labels, signs
        Each unit's class, and the sign that aligns it.
    self_excess
        For each class, the self-coupling minus the coupling between two of its units.
    bounds
        For each class, a bound on the magnitude of the scaled field.
    field_error
        A bound on the difference, due to rounded weights, between the scaled field of a unit and
        that of its class.
    """

    labels: Integers
    signs: Floats
    sizes: Integers
    couplings: Floats
    self_excess: Floats
    offsets: Floats
    alpha: Floats
    bounds: Floats
    field_error: float

    @property
    def state_count(self) -> int:
        return math.prod((self.sizes + 1).tolist())

    def decode_counts(self, states: Integers) -> Integers:
        """Return the counts, with a row per state."""
        return np.column_stack(np.unravel_index(states, tuple(self.sizes + 1)))

    def encode_counts(self, counts: Integers) -> Integers:
        return np.asarray(np.ravel_multi_index(tuple(counts.T), tuple(self.sizes + 1)))

    def compute_class_fields(self, counts: Integers | Floats) -> Floats:
        """Return the scaled fields without the term in `self_excess`, with a row per state."""
        return (2.0 * counts - self.sizes) @ self.couplings.T - self.offsets


def find_exchangeable_partition(
    network: Network, fixed_states: Floats | None = None
) -> ExchangeablePartition:
    """Return the partition, in O(N²). Each row of `fixed_states` is aligned within each class.

    Raises `InputError` if all classes are single units, and `TooLarge` beyond `MAX_STATES`.
    """
    network.schedule.check_standard_form()  # Other schedules may distinguish the units.
    # The couplings are formed entry by entry, which avoids an N × N copy.
    weights, bounds = np.ascontiguousarray(network.weights), network.scaled_field_bounds
    gains = network.beta * (0.5 if network.coding == "01" else 1.0)
    offsets = network.conditionals.offsets
    labels, signs = np.full(network.size, -1), np.ones(network.size)
    classes: list[Integers] = []
    state_count = 1
    while (labels < 0).any() and state_count <= MAX_STATES:
        first = int((labels < 0).argmax())
        # Comparing the strongest coupling first rejects most units at once, also if W is sparse.
        strengths = np.abs(gains[first] * weights[first]) + np.abs(gains * weights[:, first])
        order = np.roll(np.arange(network.size), -strengths.argmax())
        for sign in (1.0, -1.0) if network.response.odd else (1.0,):
            is_candidate = (labels < 0) & (network.alpha == network.alpha[first])
            is_candidate &= np.abs(sign * offsets - offsets[first]) <= _RTOL * bounds[first]
            if fixed_states is not None:
                is_candidate &= (sign * fixed_states == fixed_states[:, [first]]).all(axis=0)
            candidates = np.flatnonzero(is_candidate)
            units = _filter_exchangeable(weights, gains, bounds, first, sign, candidates, order)
            labels[units] = len(classes)
            signs[units] = sign
        classes.append(np.flatnonzero(labels == len(classes)))
        state_count *= classes[-1].size + 1

    if all(units.size == 1 for units in classes):
        scope = f" among the first {len(classes)}" if len(classes) < network.size else ""
        raise InputError(f"no two units are interchangeable{scope}")
    if state_count > MAX_STATES:
        raise TooLarge(
            f"the classes of interchangeable units have at least {state_count:.3g} combinations of "
            "counts, and PETSc's 32-bit indices reach only 2^31; use fewer units"
        )

    classes.sort(key=len, reverse=True)
    for label, units in enumerate(classes):
        labels[units] = label
    first_units, last_units = np.array([(units[0], units[-1]) for units in classes]).T
    class_weights = weights[np.ix_(first_units, last_units)]
    couplings = gains[first_units, None] * class_weights * signs[last_units]
    self_excess = gains[first_units] * weights[first_units, first_units] - couplings.diagonal()
    self_excess[np.abs(self_excess) <= _RTOL * np.abs(couplings.diagonal())] = 0
    field_errors = _compute_row_errors(weights, gains, labels, signs, couplings, self_excess)
    field_errors += np.abs(signs * offsets - offsets[first_units][labels])
    parameters = offsets[first_units], network.alpha[first_units], bounds[first_units]
    field_error = float(field_errors.max())
    return ExchangeablePartition(
        labels, signs, np.bincount(labels), couplings, self_excess, *parameters, field_error
    )


@numba.njit(cache=True, inline="always")
def _is_close(expected: float, actual: float, scale: float) -> bool:
    return abs(expected - actual) <= _RTOL * (abs(expected) + scale)


@numba.njit(cache=True)
def _filter_exchangeable(
    weights: Floats,
    gains: Floats,
    bounds: Floats,
    first: int,
    sign: float,
    candidates: Integers,
    order: Integers,
) -> Integers:
    """Return the `candidates` that, times `sign`, are exchangeable with the unit `first`."""
    scales = bounds / bounds.size
    expected_row = gains[first] * weights[first]
    match_count = 0
    for unit in candidates:  # Compare the rows, with the two units' own entries swapped.
        for source in order:
            swapped = unit if source == first else first if source == unit else source
            factor = gains[unit] if source in (first, unit) else sign * gains[unit]
            if not _is_close(expected_row[source], factor * weights[unit, swapped], scales[first]):
                break
        else:
            candidates[match_count] = unit
            match_count += 1
    for target in order:  # Compare the columns.
        expected = gains[target] * weights[target, first]
        remaining = candidates[:match_count]
        match_count = 0
        for unit in remaining:
            actual = sign * gains[target] * weights[target, unit]
            if target in (first, unit) or _is_close(expected, actual, scales[target]):
                candidates[match_count] = unit
                match_count += 1
    return candidates[:match_count]


@numba.njit(cache=True)
def _compute_row_errors(
    weights: Floats,
    gains: Floats,
    labels: Integers,
    signs: Floats,
    couplings: Floats,
    self_excess: Floats,
) -> Floats:
    """Return the 1-norm distance between each unit's couplings and those of its class."""
    errors = np.zeros(labels.size)
    for unit, label in enumerate(labels):
        for source in range(labels.size):
            aligned = signs[unit] * signs[source] * gains[unit] * weights[unit, source]
            excess = self_excess[label] if source == unit else 0.0
            errors[unit] += abs(aligned - (couplings[label, labels[source]] + excess))
    return errors
