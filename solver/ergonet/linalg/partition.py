"""Partitions of a vector's entries into aggregates, and sums over them, on any device."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numba
import numpy as np

from ..arrays import Floats, Integers, get_namespace, is_on_gpu, move_like
from ..runtime.cuda import launch_kernel
from .vector import VectorLayout

_SOURCE = Path(__file__).with_suffix(".cu")
_MAX_RUN_LENGTH = 32
_MAX_INTERLEAVED_COUNT = 4096
_NEGLIGIBLE_LOG_RATIO = 60


class Partition:
    """The aggregate of each local entry, as `labels` from 0 to ``count − 1``. Does not communicate.

    Values and results are on the device of `labels`.
    """

    def __init__(self, labels: Integers, count: int) -> None:
        self.labels, self.count = labels, count

    @classmethod
    def create_trivial(cls, layout: VectorLayout) -> Partition:
        """Return the partition with one aggregate."""
        return cls(layout.create_full(0, np.int8), 1)

    def prolong(self, values: Floats) -> Any:
        """Return each entry's value from the host array `values`; a scalar for one aggregate."""
        return values[0] if self.count == 1 else move_like(values, self.labels)[self.labels]

    def compute_sums(self, values: Floats) -> Floats:
        """Return the sum of `values` over each aggregate."""
        if self.count == 1:
            return values.sum(dtype=np.float64).reshape(1)
        if is_on_gpu(values):
            return self._reduce_on_gpu(values, is_log=False)
        return _sum_by_label(values, self.labels, self.count)

    def compute_log_sums(self, log_values: Floats) -> Floats:
        """Return log Σ exp over each aggregate; −∞ for an empty one."""
        if self.count == 1 and log_values.size:
            shift = np.maximum(log_values.max(), -1e300)
            with np.errstate(divide="ignore"):
                return (shift + np.log(np.exp(log_values - shift).sum())).reshape(1)
        if is_on_gpu(log_values):
            return self._reduce_on_gpu(log_values, is_log=True)
        return compute_log_sums_by_label(log_values, self.labels, self.count)

    def _reduce_on_gpu(self, values: Floats, is_log: bool) -> Floats:
        """Sum by a fixed tree. Atomic additions would serialise, and absorb small terms."""
        xp = get_namespace(values)
        values = xp.ascontiguousarray(values, dtype=np.float64)
        for order, offsets in self._levels:
            sums = xp.empty(offsets.size - 1)
            launch_kernel(_SOURCE, "sum_runs", sums.size, sums, values, order, offsets, is_log)
            values = sums
        return values

    @cached_property
    def _levels(self) -> list[tuple[Any, Integers]]:
        """For each level of the tree, the order of its inputs and the offsets of its runs."""
        xp = get_namespace(self.labels)
        order: Any = np.argsort(self.labels, kind="stable")
        offsets = np.searchsorted(self.labels[order], xp.arange(self.count + 1))
        levels = []
        while int((lengths := np.diff(offsets)).max()) > _MAX_RUN_LENGTH:
            run_counts = (lengths + _MAX_RUN_LENGTH - 1) // _MAX_RUN_LENGTH
            first_runs = np.concatenate([xp.zeros(1, np.int64), run_counts.cumsum()])
            runs = xp.arange(int(first_runs[-1]))
            owners = np.searchsorted(first_runs, runs, side="right") - 1
            starts = offsets[owners] + (runs - first_runs[owners]) * _MAX_RUN_LENGTH
            levels.append((order, np.concatenate([starts, offsets[-1:]])))
            order, offsets = None, first_runs
        return [*levels, (order, offsets)]


@numba.njit(cache=True, nogil=True)
def _sum_by_label(values: Floats, labels: Integers, count: int) -> Floats:
    # Adjacent entries often share a label; interleaved accumulators avoid a dependency chain.
    mask = 3 if count <= _MAX_INTERLEAVED_COUNT else 0
    sums = np.zeros((mask + 1, count))
    for index in range(values.size):
        sums[index & mask, np.uint64(labels[index])] += values[index]
    return sums.sum(axis=0)


@numba.njit(cache=True, nogil=True)
def compute_log_sums_by_label(log_values: Floats, labels: Integers, label_count: int) -> Floats:
    """Return log Σ exp over the entries with each label; −∞ for an unused label."""
    maxima = np.full(label_count, -np.inf)
    for index in range(log_values.size):
        if log_values[index] > maxima[labels[index]]:
            maxima[labels[index]] = log_values[index]
    sums = np.zeros(label_count)
    for index in range(log_values.size):
        if log_values[index] > maxima[labels[index]] - _NEGLIGIBLE_LOG_RATIO:
            sums[labels[index]] += np.exp(log_values[index] - maxima[labels[index]])
    return maxima + np.log(sums)
