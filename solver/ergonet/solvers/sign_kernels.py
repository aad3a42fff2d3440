"""Kernels over all states of a network with the response sign."""

import numba
import numpy as np

from ..arrays import Floats, Integers


@numba.njit(cache=True, nogil=True)
def fill_sign_table(
    low_fields: Floats,
    high_fields: Floats,
    first_block: int,
    tie_tolerances: Floats,
    is_tie_up: bool,
    is_tie_random: bool,
    successors: Integers,
    tie_masks: np.ndarray,
) -> None:
    """Fill `successors` and `tie_masks` for one block of states per row of `high_fields`.

    The states of a block share their high bits. A scaled field is the sum of the terms
    ``low_fields[unit, offset]`` and ``high_fields[block, unit]``.
    """
    unit_count, block_size = low_fields.shape
    up_bits, tie_bits = np.empty(block_size, dtype=np.int64), np.empty(block_size, dtype=np.int64)
    for block in range(len(high_fields)):
        up_bits[:], tie_bits[:] = 0, 0
        for unit in range(unit_count):
            low_terms, high_term = low_fields[unit], high_fields[block, unit]
            tolerance = tie_tolerances[unit]
            bit = 1 << unit
            for offset in range(block_size):
                scaled_field = low_terms[offset] + high_term
                up_bits[offset] |= bit if scaled_field > tolerance else 0
                tie_bits[offset] |= bit if abs(scaled_field) <= tolerance else 0
        for offset in range(block_size):
            state = (first_block + block) * block_size + offset
            ties = tie_bits[offset]
            successors[state] = up_bits[offset] | (ties if is_tie_up else ties & state)
            if is_tie_random and ties:
                tie_masks[state] = ties


@numba.njit(cache=True)
def concatenate_cycles(successors: Integers, first_states: Integers, offsets: Integers) -> Integers:
    """Return the cycles through `first_states`, and write their end offsets to ``offsets[1:]``."""
    states = np.empty(successors.size, dtype=np.int64)
    state_count = 0
    for cycle, first_state in enumerate(first_states):
        state = first_state
        while state_count == offsets[cycle] or state != first_state:
            states[state_count] = state
            state_count += 1
            state = successors[state]
        offsets[cycle + 1] = state_count
    return states[:state_count].copy()


@numba.njit(cache=True)
def propagate_mass(
    mass: Floats,
    sources: Integers,
    successors: Integers,
    tie_masks: np.ndarray,
    alpha: Floats,
    is_single_unit: bool,
    drop_tolerance: float,
) -> int:
    """Move the `mass` of each source by one transition of the jump chain, in place.

    Skips sources whose mass is at most `drop_tolerance`. Returns the number of transitions and
    units visited.
    """
    capacity = alpha.size + 1 if is_single_unit else mass.size
    targets, probabilities = np.empty(capacity, dtype=np.int64), np.empty(capacity)
    operation_count = 0
    for state in sources:
        if mass[state] <= drop_tolerance:
            continue
        unstable_bits = successors[state] ^ state
        targets[0], probabilities[0] = state, 1.0
        target_count = 1
        for unit in range(alpha.size):
            if not (unstable_bits | tie_masks[state]) >> unit & 1:
                continue
            flip_probability = alpha[unit] if unstable_bits >> unit & 1 else alpha[unit] / 2
            if is_single_unit:
                targets[target_count] = state ^ (1 << unit)
                probabilities[target_count] = flip_probability
                target_count += 1
            elif flip_probability == 1:
                for index in range(target_count):
                    targets[index] ^= 1 << unit
            else:
                for index in range(target_count):
                    targets[target_count + index] = targets[index] ^ (1 << unit)
                    probabilities[target_count + index] = probabilities[index] * flip_probability
                    probabilities[index] *= 1 - flip_probability
                target_count *= 2
        first_exit = 1 if targets[0] == state else 0
        exit_probability = 0.0
        for index in range(first_exit, target_count):
            exit_probability += probabilities[index]
        source_mass = mass[state]
        mass[state] = 0.0
        for index in range(first_exit, target_count):
            mass[targets[index]] += source_mass * (probabilities[index] / exit_probability)
        operation_count += target_count + alpha.size
    return operation_count
