"""The conditional probability tables whose product is P. Variables are numbered as in `order`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import chain

import numpy as np

from ...arrays import Booleans, Floats, Integers
from ...model.network import Network
from ...model.responses.base import SIGN
from ...model.states import decode_spins, encode_states
from ...model.transitions import compute_log_flips_at_fields, round_to_breakpoints
from .order import ContractionOrder, Variables


@dataclass(frozen=True, eq=False)
class Factor:
    """A table of log probabilities, in which bit k of an index is the value of ``variables[k]``.

    `is_dominant` is true where every new unit in the table takes its more probable value.
    """

    variables: tuple[int, ...]
    log_values: Floats
    is_dominant: Booleans

    def broadcast_to(self, variables: Sequence[int]) -> Factor:
        """Return the same function as a table over `variables`, which include this factor's."""
        indices = compute_offsets(variables, compute_strides(self.variables))
        return Factor(tuple(variables), self.log_values[indices], self.is_dominant[indices])


def compute_strides(layout: Sequence[int]) -> dict[int, int]:
    """Return each variable's stride in a tensor in which the first variable varies fastest."""
    return {variable: 1 << bit for bit, variable in enumerate(layout)}


def compute_offsets(variables: Sequence[int], strides: Mapping[int, int]) -> Integers:
    """Return the offset of each assignment of `variables`. A missing stride counts as 0."""
    offsets = np.zeros(1 << len(variables), dtype=np.int64)
    for bit, variable in enumerate(variables):
        offsets[1 << bit : 2 << bit] = offsets[: 1 << bit] + strides.get(variable, 0)
    return offsets


def build_dependency_matrix(network: Network) -> Booleans:
    """Return whether unit i's next value depends on unit j's current value, at ``[i, j]``."""
    # The planner calls this for networks of any size, so it avoids allocating the couplings.
    is_coupled = (network.weights != 0) & (network.beta[:, None] > 0)
    has_self_dependence = (network.alpha < 1) | (network.response is SIGN and network.tie == "keep")
    return is_coupled | np.diag(has_self_dependence)


def build_unit_factors(network: Network) -> list[Factor]:
    """Return each unit's distribution given its inputs. Its new value is the last variable."""
    conditionals = network.conditionals
    factors = []
    for unit, is_input in enumerate(build_dependency_matrix(network)):
        inputs = np.flatnonzero(is_input)
        spins = decode_spins(np.arange(1 << inputs.size), inputs.size)
        fields = spins @ conditionals.couplings[unit, inputs] - conditionals.offsets[unit]
        fields = round_to_breakpoints(network, fields, network.scaled_field_bounds[unit])
        old_spins = spins[:, is_input[:unit].sum()] if is_input[unit] else np.ones(fields.size)
        alpha = network.alpha[[unit]]
        log_flip, log_stay = compute_log_flips_at_fields(network, fields, old_spins, alpha)
        log_down, log_up = np.where(old_spins > 0, [log_flip, log_stay], [log_stay, log_flip])
        is_up_dominant = np.where(old_spins > 0, log_up >= log_down, log_up > log_down)
        is_dominant = np.append(~is_up_dominant, is_up_dominant)
        variables = (*inputs.tolist(), network.size + unit)
        factors.append(Factor(variables, np.append(log_down, log_up), is_dominant))
    return factors


def find_dominant_entries(
    unit_factors: Sequence[Factor], states: Integers
) -> tuple[Integers, Floats, Floats]:
    """As `find_dominant_transitions`, for the entries that `remove_dominant_entries` removes.

    The two differ at a tie, where a unit that does not read itself cannot prefer its old value.
    """
    is_up = ((states[:, None] >> np.arange(len(unit_factors))) & 1).astype(bool)
    is_next_up = np.empty_like(is_up)
    log_probability = np.zeros(states.size)
    log_remainder = np.full(states.size, -np.inf)
    for unit, factor in enumerate(unit_factors):
        up_bit = factor.log_values.size // 2
        down_indices = encode_states(is_up[:, list(factor.variables[:-1])])
        is_next_up[:, unit] = factor.is_dominant[down_indices + up_bit]
        indices = np.where(is_next_up[:, unit], down_indices + up_bit, down_indices)
        log_first_deviation = log_probability + factor.log_values[indices ^ up_bit]
        log_remainder = np.logaddexp(log_remainder, log_first_deviation)
        log_probability += factor.log_values[indices]
    return encode_states(is_next_up), log_probability, log_remainder


def fuse_factors(unit_factors: Sequence[Factor], order: ContractionOrder) -> list[Factor]:
    """Return the product of the factors of each stage of `order`."""

    def get_factor(scope: Variables) -> Factor:
        if max(scope) in order.new_variables:
            return unit_factors[max(scope) - order.unit_count]
        return Factor(tuple(scope), np.zeros(2), np.ones(2, dtype=bool))  # Sums out an unread unit.

    factors = [get_factor(scope) for scope in order.scopes]
    return [reduce(_multiply_factors, factors[s.start : s.stop]) for s in chain(*order.passes)]


def _multiply_factors(left: Factor, right: Factor) -> Factor:
    variables = tuple(sorted({*left.variables, *right.variables}))
    left, right = left.broadcast_to(variables), right.broadcast_to(variables)
    is_dominant = left.is_dominant & right.is_dominant
    return Factor(variables, left.log_values + right.log_values, is_dominant)


def restrict_to_sources(factor: Factor, states: Integers, unit_count: int) -> Factor:
    """Return `factor` with probability 0 wherever its old units match none of `states`."""
    strides = {variable: 1 << variable for variable in factor.variables if variable < unit_count}
    is_matched = np.zeros(1 << unit_count, dtype=bool)
    is_matched[states & sum(strides.values())] = True
    is_retained = is_matched[compute_offsets(factor.variables, strides)]
    log_values = np.where(is_retained, factor.log_values, -np.inf)
    return Factor(factor.variables, log_values, factor.is_dominant)


def remove_dominant_entries(factors: Sequence[Factor]) -> list[Factor]:
    """Return factors whose product omits the entries in which every unit takes its dominant value.

    They propagate one more variable, the *deviation flag* "some unit has taken its other value",
    which starts false and must end true. Its copy before factor k is variable −k.
    """
    result = []
    for index, factor in enumerate(factors):
        log_dominant = np.where(factor.is_dominant, factor.log_values, -np.inf)
        log_deviating = np.where(factor.is_dominant, -np.inf, factor.log_values)
        log_zeros = np.full(factor.log_values.size, -np.inf)
        # The axes are the flag after the factor, the flag before it, and the factor's variables.
        table = np.array([[log_dominant, log_zeros], [log_deviating, factor.log_values]])
        flags = [-index, -index - 1]
        if index == 0:
            table, flags = table[:, :1], flags[1:]
        if index == len(factors) - 1:
            table, flags = table[1:], flags[:-1]
        variables = (*factor.variables, *flags)
        result.append(Factor(variables, table.ravel(), np.zeros(table.size, dtype=bool)))
    return result
