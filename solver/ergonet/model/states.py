"""States as indices, spins and text.

Bit i of an index is set when unit i is +1. In text unit 0 comes first, so ``"+--"`` is index 1.
"""

from collections.abc import Iterator
from numbers import Integral
from typing import Any

import numpy as np

from ..arrays import Floats, Integers, get_namespace, is_on_gpu
from ..errors import InputError
from .validation import parse_real_array

_SYMBOLS = {"+": 1.0, "1": 1.0, "-": -1.0, "−": -1.0, "0": 0.0}
_BATCH_SIZE = 2048  # The spins of a batch fit in the CPU cache.
_GPU_BATCH_SIZE = 2**19


def decode_spins(states: Integers, unit_count: int) -> Floats:
    """Return the ±1 values of the units, with a row per state."""
    if is_on_gpu(states):
        bit_masks = 1 << get_namespace(states).arange(unit_count)
        return np.where(states[:, None] & bit_masks, 1.0, -1.0)
    as_bytes = np.ascontiguousarray(states, dtype="<i8").view(np.uint8).reshape(-1, 8)
    bits = np.unpackbits(as_bytes, axis=1, count=unit_count, bitorder="little").view(np.int8)
    return (2 * bits - 1).astype(np.float64)


def encode_states(is_up: Any) -> Integers:
    """Return the index of each row of booleans."""
    if is_on_gpu(is_up):  # cuBLAS has no 64-bit integer product; doubles are exact to 53 units
        return (is_up @ 2.0 ** get_namespace(is_up).arange(is_up.shape[1])).astype(np.int64)
    return is_up @ (1 << np.arange(is_up.shape[1]))


def iterate_batches(states: range, xp: Any = np) -> Iterator[tuple[slice, Integers]]:
    """Yield the states in batches, each as a slice of `states` and as an array of `xp`."""
    batch_size = _BATCH_SIZE if xp is np else _GPU_BATCH_SIZE
    for start in range(0, len(states), batch_size):
        batch = slice(start, start + batch_size)
        yield batch, xp.arange(states[batch].start, states[batch].stop)


def parse_spins(state: Any) -> Floats:
    """Return ±1 values from text, or from a sequence of ±1 or of 0/1."""
    if isinstance(state, str):
        values = np.array([_SYMBOLS.get(symbol, np.nan) for symbol in state.strip()])
    else:
        values = parse_real_array(state, "a state's values")
    distinct = set(values.flat)
    is_binary = distinct <= {-1, 1} or distinct <= {0, 1}
    if values.ndim != 1 or not values.size or not is_binary:
        description = state if isinstance(state, str) else values.tolist()
        raise InputError(f"a state is a row of + and -, of ±1 or of 0 and 1, not {description!r}")
    return np.where(values > 0, 1.0, -1.0)


def parse_state_spins(state: Any, unit_count: int) -> Floats:
    """Return the ±1 values of a state given as an index, as text or as a sequence."""
    if isinstance(state, Integral):
        if not 0 <= int(state) < 1 << unit_count:
            raise InputError(f"state {state} is not between 0 and 2^{unit_count} − 1")
        state = state_text(int(state), unit_count)
    spins = parse_spins(state)
    if spins.size != unit_count:
        raise InputError(f"the state has {spins.size} units, but the network has {unit_count}")
    return spins


def parse_state_index(state: Any, unit_count: int) -> int:
    """Return the index of a state in any form that `parse_state_spins` accepts."""
    return sum(1 << int(unit) for unit in np.flatnonzero(parse_state_spins(state, unit_count) > 0))


def state_text(index: int, units: int, coding: str = "pm1") -> str:
    """Return a state as text, with unit 0 first.

    Parameters
    ----------
    index
        The state index, whose bit i is set if unit i is +1.
    units
        The number of units.
    coding
        ``"pm1"`` for text such as ``"+--"``, or ``"01"`` for ``"100"``.
    """
    symbols = "01" if coding == "01" else "-+"
    return "".join(symbols[(int(index) >> unit) & 1] for unit in range(units))


def format_spins(spins: Floats, coding: str = "pm1") -> str:
    """Return a vector of spins as `state_text`."""
    return state_text(parse_state_index(spins, spins.size), spins.size, coding)


def build_distinguishing_states(unit_count: int) -> Floats:
    """Return rows of spins that no signed permutation of the units fixes, except the identity."""
    # The last row is all −1, so that no column is the negative of another.
    bits = np.arange(unit_count) >> np.arange(unit_count.bit_length() + 1)[:, None]
    return np.where(bits & 1, 1.0, -1.0)
