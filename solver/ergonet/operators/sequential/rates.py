"""The flip rates of tanh units, without an exponential or a table entry for each state.

States are grouped into *vector blocks* of `LANES` states, and those into *halo blocks*. The odds
against a flip are the exponential of a sum over the units, and so a product of three factors: for
the lane, for the vector block's index in its halo block, and for the halo block.
"""

from typing import Any, NamedTuple

import numpy as np

from ...arrays import Floats, Integers
from ...linalg.simd import compile_kernel
from ...model.network import Network
from ...model.states import decode_spins, iterate_batches

LANE_BITS = 4
LANES = 1 << LANE_BITS
_MAX_LOG_RANGE = 650.0  # Keeps all factors, odds, rates and denominators normal doubles.


class FactoredRates(NamedTuple):
    """A unit's rate is 1/(update_interval + low·middle·high).

    Attributes
    ----------
    low, middle, high
        The axes of `low` are the unit, its bit and the lane. Those of the others are the index of
        the block, the unit and its bit.
    update_intervals
        N/α, the mean number of steps between two updates of each unit.
    division_mask
        A bit for each unit that ends a run whose inverse rates can be multiplied within range.
    parity_stride
        After even-odd reduction, `low` holds a second table at this flat offset, for the vector
        blocks whose index has an odd number of set bits. Otherwise 0.
    """

    low: Floats
    middle: Floats
    high: Floats
    update_intervals: Floats
    division_mask: int
    parity_stride: int

    def compute_log_minima(self) -> Floats:
        """Return the logarithm of each unit's minimum rate."""
        max_products = self.low.max(axis=2) * self.middle.max(axis=0) * self.high.max(axis=0)
        return np.log(1 / (self.update_intervals + max_products.max(axis=1)))


def has_factored_rates(network: Network) -> bool:
    """Return whether the rates of `network` factorise within the range of a double."""
    return bool(network.response.tanh_rate and _bound_log_ranges(network).max() <= _MAX_LOG_RANGE)


def build_factored_rates(
    network: Network, is_inward: bool, block_size: int, parity: int | None = None
) -> FactoredRates:
    """Return the rates of entering or leaving each state. Requires `has_factored_rates`.

    Given a `parity`, they are those of the first N − 1 units in the states of that parity.
    """
    assert block_size >= LANES
    unit_count = network.size if parity is None else network.size - 1
    division_mask = 1 << (unit_count - 1)
    run_log_range = 0.0
    for unit, log_range in enumerate(_bound_log_ranges(network)[:unit_count]):
        run_log_range += log_range
        if run_log_range > _MAX_LOG_RANGE:
            division_mask |= 1 << (unit - 1)
            run_log_range = log_range

    couplings, self_couplings, offsets = (
        array[:unit_count] for array in _scale_to_log_odds(network)
    )
    source_spins = np.array([1.0, -1.0] if is_inward else [-1.0, 1.0])
    parts = np.hsplit(couplings[:, :unit_count], [LANE_BITS, block_size.bit_length() - 1])
    low, middle, high = (_tabulate_fields(part)[:, :, None] * source_spins for part in parts)
    high += self_couplings[:, None] - np.outer(offsets, source_spins)
    low = low.transpose(1, 2, 0)
    parity_stride = 0
    if parity is not None:
        last_spins = 2.0 * (compute_parity(np.arange(LANES)) ^ parity) - 1
        last_terms = np.outer(couplings[:, -1], source_spins)[:, :, None] * last_spins
        parity_stride = low.size
        low = np.concatenate([low + last_terms, low - last_terms])
    intervals = (network.size / network.alpha)[:unit_count]
    tables = np.ascontiguousarray(np.exp(low)), np.exp(middle), np.exp(high) * intervals[:, None]
    return FactoredRates(*tables, intervals, division_mask, parity_stride)


def compute_last_unit_rates(
    network: Network, is_inward: bool, parity: int, indices: range, xp: Any
) -> Floats:
    """Return the last unit's rates in the states of one `parity`, as an array of `xp`."""
    couplings, self_coupling, offset = (array[-1] for array in _scale_to_log_odds(network))
    low_count = (network.size - 1) // 2
    parts = np.split(couplings[:-1], [low_count])
    low_fields, high_fields = (xp.asarray(_tabulate_fields(part)) for part in parts)
    source_parity = 1 - parity if is_inward else parity
    rates = xp.empty(len(indices))
    for batch, states in iterate_batches(indices, xp):
        fields = low_fields[states & (low_fields.size - 1)] + high_fields[states >> low_count]
        is_source_up = compute_parity(states) != source_parity
        log_odds = np.where(is_source_up, fields - offset, offset - fields) + self_coupling
        rates[batch] = network.alpha[-1] / network.size / (1 + np.exp(log_odds))
    return rates


def compute_parity(indices: Integers) -> Integers:
    """Return 1 where an index has an odd number of set bits, and 0 elsewhere."""
    return np.bitwise_count(indices) & 1


def _get_log_odds_scale(network: Network) -> float:
    assert network.response.tanh_rate
    return 2 * network.response.tanh_rate


def _bound_log_ranges(network: Network) -> Floats:
    """Return an upper bound on −log of each unit's rates."""
    max_log_odds = _get_log_odds_scale(network) * network.scaled_field_bounds
    return np.logaddexp(0, max_log_odds) - np.log(network.alpha / network.size)


def _scale_to_log_odds(network: Network) -> tuple[Floats, Floats, Floats]:
    """Return the off-diagonal couplings, the self-couplings and the offsets of the log odds."""
    scale = _get_log_odds_scale(network)
    couplings = scale * network.conditionals.couplings
    diagonal = couplings.diagonal()
    return couplings - np.diagflat(diagonal), diagonal, scale * network.conditionals.offsets


def _tabulate_fields(couplings: Floats) -> Floats:
    """Return `couplings` @ y for every state y of the units on its last axis."""
    unit_count = couplings.shape[-1]
    return decode_spins(np.arange(1 << unit_count), unit_count) @ couplings.T


@compile_kernel
def evaluate_rates(
    table: Floats, stay: Floats, leave: Floats, rates: FactoredRates, first_state: int
) -> None:
    """Set `table` to the rates by unit and state, for complete vector blocks from `first_state`.

    If `table` is empty, add the probability that any unit flips to `leave`, and that a unit is
    updated without flipping to `stay`.
    """
    low, middle, high, update_intervals, _, _ = rates
    block_size = len(middle) * LANES
    stop_state = first_state + max(table.shape[1], stay.size)
    products = np.empty(block_size)
    for block in range(first_state // block_size, -(-stop_state // block_size)):
        start = max(first_state, block * block_size)
        stop = min(stop_state, (block + 1) * block_size)
        columns = slice(start - first_state, stop - first_state)
        for unit in range(update_intervals.size):
            for state in range(start, stop, LANES):
                vector_block = state // LANES - block * len(middle)
                offset = np.uint64(state - start)
                down_factor = middle[vector_block, unit, 0] * high[block, unit, 0]
                up_factor = middle[vector_block, unit, 1] * high[block, unit, 1]
                for lane in range(LANES):
                    down, up = low[unit, 0, lane] * down_factor, low[unit, 1, lane] * up_factor
                    products[offset + np.uint64(lane)] = (
                        up if (state + lane) & (1 << unit) else down
                    )
            interval = update_intervals[unit]
            if table.size:
                row = table[unit, columns]
                for index in range(stop - start):
                    row[index] = 1 / (interval + products[index])
                continue
            block_stay, block_leave = stay[columns], leave[columns]
            update_probability = 1 / interval
            for index in range(stop - start):
                rate = 1 / (interval + products[index])
                block_stay[index] += rate * products[index] * update_probability
                block_leave[index] += rate
