"""The coarse matrix, from a sparse list of each state's probability of entering each aggregate.

Most flips stay within an aggregate, and a state's other flips reach few, so the list is several
times shorter than P. It is sorted by pair of aggregates, so each sum accumulates in a register.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...arrays import Floats
from ...linalg.simd import compile_inline, compile_kernel
from ..blocked_product import NEGLIGIBLE_LOG_RATIO
from .kernels import HaloLayout, locate_neighbours

CHUNK_SIZE = 2**15  # states; their values stay in the cache, and their indices fit in 16 bits
_MAX_UNCOMPENSATED_TERMS = 128
ShortIntegers = NDArray[np.int16]


class SparseAggregateTransitions(NamedTuple):
    """One chunk's entries. Those between the aggregates ``pairs[k]`` start at ``offsets[k]``."""

    pairs: ShortIntegers
    offsets: NDArray[np.int32]
    sources: ShortIntegers
    probabilities: Floats


def build_aggregate_transitions(
    rates: Floats,
    first_state: int,
    labels: ShortIntegers,
    halo_labels: ShortIntegers,
    layout: HaloLayout,
    include_diagonal: bool,
    is_log: bool,
) -> SparseAggregateTransitions:
    """List the transitions of the chunk from `first_state`, given its rates by unit and state."""
    sources, target_labels = np.empty((2, rates.size), np.int16)
    probabilities = np.empty(rates.size)
    entries = sources, target_labels, probabilities
    entry_count = _merge_entries(
        entries, rates, first_state, labels, halo_labels, layout, include_diagonal, is_log
    )
    pairs = np.stack([labels[sources[:entry_count]], target_labels[:entry_count]])
    order = np.lexsort(pairs)
    pairs = pairs[:, order]
    starts = np.flatnonzero(np.diff(pairs, prepend=np.int16(-1)).any(axis=0))
    offsets = np.append(starts, entry_count).astype(np.int32)
    distinct_pairs = pairs.T[starts].copy()
    return SparseAggregateTransitions(distinct_pairs, offsets, sources[order], probabilities[order])


@compile_kernel
def _merge_entries(
    entries: tuple[ShortIntegers, ShortIntegers, Floats],
    rates: Floats,
    first_state: int,
    labels: ShortIntegers,
    halo_labels: ShortIntegers,
    layout: HaloLayout,
    include_diagonal: bool,
    is_log: bool,
) -> int:
    """Fill `entries` with one for each source and target aggregate, and return their number."""
    sources, target_labels, probabilities = entries
    starts = np.empty(len(rates), np.int64)
    entry_count = 0
    for source in range(labels.size):
        block, offset = divmod(first_state + source, layout.block_size)
        if source == 0 or offset == 0:
            locate_neighbours(starts, layout, block)
        first_entry = entry_count
        for unit in range(starts.size):
            target_label = halo_labels[np.uint64(starts[unit] ^ offset)]
            if target_label == labels[source] and not include_diagonal:
                continue
            rate = rates[unit, source]
            entry = first_entry
            while entry < entry_count and target_labels[entry] != target_label:
                entry += 1
            if entry == entry_count:
                sources[entry] = source
                target_labels[entry] = target_label
                probabilities[entry] = rate
                entry_count += 1
            elif is_log:
                probabilities[entry] = np.logaddexp(probabilities[entry], rate)
            else:
                probabilities[entry] += rate
    return entry_count


@compile_kernel
def add_to_coarse_matrix(
    matrix: Floats,
    compensations: Floats,
    transitions: SparseAggregateTransitions,
    vector: Floats,
    is_log: bool,
) -> None:
    """Add the terms of one chunk's `vector` to `matrix`.

    Linear sums use Kahan summation, because millions of terms may each be below the rounding error.
    """
    pairs, offsets, sources, probabilities = transitions
    for run in range(len(pairs)):
        pair = pairs[run, 0], pairs[run, 1]
        for start in range(offsets[run], offsets[run + 1], _MAX_UNCOMPENSATED_TERMS):
            stop = min(start + _MAX_UNCOMPENSATED_TERMS, offsets[run + 1])
            if not is_log:
                term = (
                    _compute_dot(vector, sources, probabilities, start, stop) + compensations[pair]
                )
                total = matrix[pair] + term
                compensations[pair] = term - (total - matrix[pair])
                matrix[pair] = total
                continue
            max_term = matrix[pair]
            for entry in range(start, stop):
                max_term = max(max_term, probabilities[entry] + vector[sources[entry]])
            if max_term > -np.inf:
                total = 0.0
                for entry in range(start, stop):
                    log_ratio = probabilities[entry] + vector[sources[entry]] - max_term
                    total += np.exp(log_ratio) if log_ratio > -NEGLIGIBLE_LOG_RATIO else 0.0
                matrix[pair] = max_term + np.log(total + np.exp(matrix[pair] - max_term))


@compile_inline
def _compute_dot(
    vector: Floats, sources: ShortIntegers, values: Floats, start: int, stop: int
) -> float:
    """A sparse dot product. Four accumulators avoid a dependency chain."""
    sum_0 = sum_1 = sum_2 = sum_3 = 0.0
    for entry in range(start, stop - 3, 4):
        sum_0 += values[np.uint64(entry)] * vector[np.uint16(sources[np.uint64(entry)])]
        sum_1 += values[np.uint64(entry + 1)] * vector[np.uint16(sources[np.uint64(entry + 1)])]
        sum_2 += values[np.uint64(entry + 2)] * vector[np.uint16(sources[np.uint64(entry + 2)])]
        sum_3 += values[np.uint64(entry + 3)] * vector[np.uint16(sources[np.uint64(entry + 3)])]
    for entry in range(stop - (stop - start) % 4, stop):
        sum_0 += values[entry] * vector[sources[entry]]
    return (sum_0 + sum_1) + (sum_2 + sum_3)
