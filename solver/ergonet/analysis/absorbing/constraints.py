"""Integer constraints on the scaled fields of an almost absorbing state.

A unit's *margin* is its scaled field times its spin. Weights are fixed-point numbers of 59 bits,
far finer than the tolerance for a tie, so that the search adds exactly and can distinguish a tie
from a small margin. A first axis of length 2 indexes the spins −1 and +1. Costs and their budget
are defined in `model.self_transitions`.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numba
import numpy as np

from ...arrays import EPSILON, Floats, Integers
from ...errors import TooLarge
from ...model.conditionals import MAX_QUICKLY_ENUMERATED_UNITS
from ...model.network import Network
from ...model.responses.base import is_piecewise_monotone
from ...model.self_transitions import compute_log_costs
from ...model.transitions import is_monotone_on_grid, round_to_breakpoints

BIN_COUNT = 128
_SPINS = np.array([[-1.0], [1.0]])
_FIXED_POINT_SCALE = 2.0**59
_SIMD_WIDTH = 8
_BISECTION_STEPS = 64
_RTOL = 1e-9  # Relaxes the constraints, so that rounding cannot exclude a state.


class Constraints(NamedTuple):
    """The input of the search. A literal is 2·unit for the spin −1, and 2·unit + 1 for +1."""

    columns: Integers  # columns[j, i] is the coupling from j to i; the diagonal is in `min_margins`
    offsets: Integers
    min_margins: Integers  # what the other units and the offset must contribute
    costs: Floats  # lower bounds on the fraction of the budget used, by bins of slack
    bin_scales: Floats  # convert a slack to a bin index
    implied_literals: Integers  # the implication graph of the literals, in CSR format
    implication_indptr: Integers
    rows: np.ndarray  # each unit's input couplings, normalised, in float32, padded for SIMD
    row_scales: Floats  # convert an integer margin to the scale of `rows`


def build_constraints(network: Network, log_budget: float) -> Constraints:
    """Return constraints that every state with a total cost of at most e^`log_budget` satisfies."""
    unit_count, field_bounds = network.size, network.scaled_field_bounds
    couplings, offsets = network.conditionals.couplings, network.conditionals.offsets
    # Bounds the difference between the exact field and that of the final floating-point test.
    field_error = 0.75 * (unit_count + 2) * EPSILON * field_bounds
    bound_log_cost = _create_log_cost_bound(network)
    if math.isfinite(log_budget):
        log_budget += _RTOL * (1 + abs(log_budget))

    min_margins = _bisect_margins(bound_log_cost, log_budget, field_bounds)
    log_negligible_cost = log_budget - math.log(1000 * unit_count)
    max_margins = _bisect_margins(bound_log_cost, log_negligible_cost, field_bounds)
    bin_widths = np.maximum(max_margins - min_margins, _RTOL * field_bounds) / (BIN_COUNT - 1)
    costs = np.zeros((2, unit_count, BIN_COUNT))
    if math.isfinite(log_budget):
        bin_ends = min_margins + np.arange(1, BIN_COUNT)[:, None, None] * bin_widths
        log_fractions = bound_log_cost(bin_ends + 2 * field_error) - log_budget
        costs[..., :-1] = np.moveaxis(np.exp(np.minimum(log_fractions, 1)), 0, -1)

    has_field = field_bounds > 0
    scales = np.where(has_field, field_bounds, 1.0)
    off_diagonal = couplings - np.diag(couplings.diagonal())
    # If a unit's field is identically 0, only the sign of its minimum margin matters.
    input_margins = min_margins - field_error - couplings.diagonal()
    input_margins = np.where(has_field, input_margins, np.sign(min_margins))

    def quantize_fields(values: Floats) -> Integers:
        return np.ascontiguousarray(np.rint(values / scales * _FIXED_POINT_SCALE), dtype=np.int64)

    columns = quantize_fields(off_diagonal.T)
    premises, conclusions = np.nonzero(_find_implications(off_diagonal, offsets, input_margins))
    norms = np.maximum(np.linalg.norm(columns.T.astype(float), axis=1), 1e-6 * _FIXED_POINT_SCALE)
    rows = np.pad(columns.T / norms[:, None], ((0, 0), (0, -unit_count % _SIMD_WIDTH)))
    bin_scales = np.divide(scales, bin_widths, out=np.zeros_like(bin_widths), where=bin_widths > 0)
    return Constraints(
        columns=columns,
        offsets=quantize_fields(offsets),
        min_margins=quantize_fields(input_margins),
        costs=costs,
        bin_scales=bin_scales / _FIXED_POINT_SCALE,
        implied_literals=np.ascontiguousarray(conclusions),
        implication_indptr=np.searchsorted(premises, np.arange(2 * unit_count + 1)),
        rows=rows.astype(np.float32, order="C"),
        row_scales=1 / norms,
    )


def _create_log_cost_bound(network: Network) -> Callable[[Floats], Floats]:
    """Return a function of m that bounds each unit's log cost from below over all margins ≤ m."""
    if not is_piecewise_monotone(network.response):
        if network.size <= MAX_QUICKLY_ENUMERATED_UNITS:
            return lambda margins: np.full(margins.shape, -np.inf)
        if not is_monotone_on_grid(network):
            raise TooLarge(
                "the response is not monotone, which requires enumerating all states; that "
                f"supports at most {MAX_QUICKLY_ENUMERATED_UNITS} units, not {network.size}"
            )
    # Where the response jumps down, the minimum cost is at the breakpoint or just below it.
    breakpoints = [_SPINS * edge + np.zeros(network.size) for edge in network.response.edges]
    breakpoints += [np.nextafter(margins, -np.inf) for margins in breakpoints]
    breakpoint_costs = [compute_log_costs(network, _SPINS * m, _SPINS) for m in breakpoints]

    def bound_log_cost(margins: Floats) -> Floats:
        scaled_fields = round_to_breakpoints(network, _SPINS * margins, network.scaled_field_bounds)
        bound = compute_log_costs(network, scaled_fields, _SPINS)
        for position, log_cost in zip(breakpoints, breakpoint_costs, strict=True):
            bound = np.where(position <= margins, np.minimum(bound, log_cost), bound)
        return bound

    return bound_log_cost


def _bisect_margins(
    bound_log_cost: Callable[[Floats], Floats], log_budget: float, field_bounds: Floats
) -> Floats:
    """Return the margins below which one unit's cost exceeds the budget, possibly unattainable."""
    upper = np.tile(1.5 * field_bounds, (2, 1))
    lower = -upper
    is_infeasible = bound_log_cost(upper) > log_budget
    for _ in range(_BISECTION_STEPS):
        middle = (lower + upper) / 2
        is_within_budget = bound_log_cost(middle) <= log_budget
        lower = np.where(is_within_budget, lower, middle)
        upper = np.where(is_within_budget, middle, upper)
    return np.where(is_infeasible & (field_bounds == 0), 1.0, lower)


@numba.njit(cache=True)
def _find_implications(off_diagonal: Floats, offsets: Floats, min_margins: Floats) -> np.ndarray:
    """Return the adjacency matrix of the implications between literals.

    Similar inputs of two units cancel in the bound on the sum of their normalised margins, which
    can exclude a pair of spins. This links the units of a Hebb network that agree in all patterns.
    """
    unit_count = offsets.size
    implies = np.zeros((2 * unit_count, 2 * unit_count), dtype=np.bool_)
    norms, rows = np.ones(unit_count), off_diagonal.copy()
    for i in range(unit_count):
        norm = 0.0
        for k in range(unit_count):
            norm += abs(off_diagonal[i, k])
        if norm > 0:
            norms[i] = norm
        for k in range(unit_count):
            rows[i, k] /= norms[i]
    for i in range(unit_count):
        for j in range(i):
            sum_norm = difference_norm = 0.0
            for k in range(unit_count):
                if k != i and k != j:
                    sum_norm += abs(rows[i, k] + rows[j, k])
                    difference_norm += abs(rows[i, k] - rows[j, k])
            mutual_coupling = rows[i, j] + rows[j, i]
            for bit_i in range(2):
                for bit_j in range(2):
                    required_i = (min_margins[bit_i, i] + (2 * bit_i - 1) * offsets[i]) / norms[i]
                    required_j = (min_margins[bit_j, j] + (2 * bit_j - 1) * offsets[j]) / norms[j]
                    if bit_i == bit_j:
                        max_sum = sum_norm * (1 + _RTOL) + mutual_coupling
                    else:
                        max_sum = difference_norm * (1 + _RTOL) - mutual_coupling
                    if max_sum + 2 * EPSILON < required_i + required_j:
                        implies[2 * i + bit_i, 2 * j + 1 - bit_j] = True
                        implies[2 * j + bit_j, 2 * i + 1 - bit_i] = True
    return implies
