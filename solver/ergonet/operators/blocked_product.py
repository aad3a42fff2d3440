"""Partitioned products from a kernel that multiplies P by any subset of a vector's entries.

With the sources sorted by aggregate, the product of each aggregate comes from the same dense matrix
products that x·P requires anyway.
"""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numba
import numpy as np

from ..arrays import (
    Booleans,
    Floats,
    Integers,
    combine_rows,
    compute_log,
    is_on_gpu,
    move_like,
    move_to_host,
)
from ..linalg.arithmetic import DOUBLE_PRECISION, LinearArithmetic, LogArithmetic
from ..linalg.partition import Partition
from ..linalg.vector import VectorLayout
from ..runtime.communicator import Communicator
from ..runtime.cuda import get_device_memory
from ..runtime.threads import ThreadPool
from .base import Operator, PartitionedProduct, PartitionedResult
from .lumping import Orbits, SpinFlipLumping

# The limit on stored outputs. The smallest aggregates beyond it are multiplied a second time.
OUTPUT_BYTES = 2**27
NO_EXCLUDED_TARGETS = np.empty(0, dtype=np.int64)
NEGLIGIBLE_LOG_RATIO = 50.0  # A term this far below the largest does not change a sum.

# ``multiply(output, sources, vector, stop)`` fills `output`, or returns early once ``stop[0]``.
MultiplyFunction = Callable[[Floats, Integers, Floats, Booleans], None]
Lumping = Orbits | SpinFlipLumping


class BlockedOperator(Operator):
    """An operator whose products come from kernels that run on its `thread_pool`."""

    thread_pool: ThreadPool

    def rmatvec(self, vector: Floats) -> Floats:
        scale = _choose_scale(self.comm.max_entry(np.abs(vector)))
        return self._plain_product(vector / scale).combine_blocks(np.ones(1)) * scale

    def _compute_matvec(
        self, multiply: MultiplyFunction, row_count: int, lumping: Lumping, vector: Floats
    ) -> Floats:
        """Return P·v for this rank's `row_count` rows. `multiply` reads an unlumped vector."""
        replicated = self.layout.allgather(vector)
        scale = _choose_scale(float(np.abs(replicated).max()))
        unlumped = lumping.prolong(replicated / scale)
        output = self.comm.xp.empty(row_count)
        thread_rows = np.array_split(self.comm.xp.arange(row_count), self.thread_pool.size)
        self.thread_pool.map(lambda rows, stop: multiply(output, rows, unlumped, stop), thread_rows)
        return output * scale

    @cached_property
    def _plain_product(self) -> PartitionedProduct:
        partition = Partition.create_trivial(self.layout)
        return self.prepare_partitioned_product(partition, DOUBLE_PRECISION)


def _choose_scale(max_magnitude: float) -> float:
    return 1.0 if max_magnitude == 0 else max_magnitude


@numba.njit(cache=True, nogil=True)
def get_factor_scaling(prototype: Floats) -> Floats:
    """Return, in the dtype of `prototype`, the scale of each factor and its drop tolerance.

    Subnormal numbers are slow on many processors. After scaling, only negligible entries have to
    be dropped to avoid them.
    """
    is_double = prototype.itemsize == 8
    return np.array((2.0**490, 1e-300) if is_double else (2.0**48, 1e-36), prototype.dtype)


def get_output_bytes(comm: Communicator) -> int:
    """Return the memory in which one partitioned product may store its kernel's outputs."""
    return OUTPUT_BYTES if comm.device == "cpu" else get_device_memory() // 20


class LinearKernel:
    """A kernel with linear outputs. If `is_scaled`, both factors have `get_factor_scaling`."""

    def __init__(
        self,
        multiply: MultiplyFunction,
        target_count: int,
        arithmetic: LinearArithmetic,
        is_scaled: bool = True,
    ) -> None:
        self.multiply = multiply
        self.target_count = target_count
        self.arithmetic = arithmetic
        self.dtype: type = np.float32 if arithmetic.allows_reduced_precision else np.float64
        factor_scale = float(get_factor_scaling(np.empty(0, self.dtype))[0]) if is_scaled else 1.0
        self._inverse_scale = factor_scale**-2

    def sum_by_aggregate(self, partition: Partition, output: Floats) -> Floats:
        return partition.compute_sums(output) * self._inverse_scale

    def combine_outputs(self, weights: Floats, outputs: Floats) -> Floats:
        combine = combine_rows if is_on_gpu(outputs) else _combine_host_rows
        return combine(weights, outputs) * self._inverse_scale


class LogKernel:
    """A kernel whose outputs are logarithms: slower, but accurate down to `log_floor`."""

    dtype = np.float64

    def __init__(
        self, multiply: MultiplyFunction, target_count: int, arithmetic: LogArithmetic
    ) -> None:
        self.multiply = multiply
        self.target_count = target_count
        self.arithmetic = arithmetic

    def sum_by_aggregate(self, partition: Partition, output: Floats) -> Floats:
        return partition.compute_log_sums(output)

    def combine_outputs(self, weights: Floats, outputs: Floats) -> Floats:
        if not is_on_gpu(outputs):
            return _combine_host_log_rows(weights, outputs)
        terms = outputs + move_like(weights[:, None], outputs)
        shifts = np.maximum(terms.max(axis=0), -1e300)  # Finite, also if all weights are −∞.
        terms -= shifts
        return shifts + compute_log(np.exp(terms, out=terms).sum(axis=0))


class BlockedProduct:
    """A `PartitionedProduct`. Kernel outputs are unlumped, and are restricted once combined.

    A *run* is the sources of one aggregate that one thread multiplies. If `sources` selects some
    local states, input vectors have entries for only those.
    """

    def __init__(
        self,
        kernel: LinearKernel | LogKernel,
        partition: Partition,
        lumping: Lumping,
        layout: VectorLayout,
        thread_pool: ThreadPool,
        sources: Integers | slice = slice(None),
    ) -> None:
        self.kernel = kernel
        self.lumping = lumping
        self.layout = layout
        self.thread_pool = thread_pool
        self.target_partition = None
        if partition.count > 1:
            target_labels = lumping.prolong(layout.allgather(partition.labels))
            self.target_partition = Partition(target_labels, partition.count)
        labels = partition.labels[sources]
        self.source_partition = Partition(labels, partition.count)

        self.runs: list[Integers] = []
        self.runs_by_thread = []
        for thread_sources in np.array_split(np.argsort(labels, kind="stable"), thread_pool.size):
            first_run = len(self.runs)
            if thread_sources.size:
                boundaries = np.flatnonzero(np.diff(labels[thread_sources])) + 1
                self.runs += np.split(thread_sources, boundaries.tolist())
            self.runs_by_thread.append(range(first_run, len(self.runs)))
        first_sources = np.concatenate([layout.xp.empty(0, int), *(run[:1] for run in self.runs)])
        self.run_labels = move_to_host(labels[first_sources])

        row_bytes = kernel.target_count * np.dtype(kernel.dtype).itemsize
        capacity = max(get_output_bytes(layout.comm) // row_bytes, thread_pool.size)
        descending_runs = np.argsort([-run.size for run in self.runs], kind="stable")
        self.stored_runs, unstored_runs = np.split(descending_runs, [capacity])
        self.output_rows = {run: row for row, run in enumerate(self.stored_runs.tolist())}
        # The other runs share one scratch output per thread.
        self.unstored_sources = []
        if unstored_runs.size:
            unstored_sources = np.concatenate([self.runs[run] for run in unstored_runs])
            self.unstored_sources = np.array_split(unstored_sources, thread_pool.size)
        row_count = self.stored_runs.size + len(self.unstored_sources)
        self.outputs: Floats = layout.xp.empty((row_count, kernel.target_count), kernel.dtype)

    def __call__(self, vector: Floats) -> PartitionedResult:
        arithmetic, aggregate_count = self.kernel.arithmetic, self.source_partition.count
        run_sums = np.full((len(self.runs), aggregate_count), arithmetic.zero)

        def multiply_runs(thread: int, stop: Booleans) -> None:
            for run in self.runs_by_thread[thread]:
                output = self.outputs[self.output_rows.get(run, self.stored_runs.size + thread)]
                self.kernel.multiply(output, self.runs[run], vector, stop)
                if self.target_partition is not None:
                    sums = self.kernel.sum_by_aggregate(self.target_partition, output)
                    run_sums[run] = move_to_host(sums)

        self.thread_pool.map(multiply_runs, range(self.thread_pool.size))
        local_matrix = np.full((aggregate_count, aggregate_count), arithmetic.zero)
        for runs in self.runs_by_thread:
            rows = self.run_labels[runs.start : runs.stop]
            local_matrix[rows] = arithmetic.add(
                local_matrix[rows], run_sums[runs.start : runs.stop]
            )
        coarse_matrix = arithmetic.sum_over_ranks(self.layout.comm, local_matrix)
        return PartitionedResult(coarse_matrix, partial(self._combine_blocks, vector))

    def _combine_blocks(self, vector: Floats, weights: Floats) -> Floats:
        arithmetic = self.kernel.arithmetic
        row_weights: Any = weights[self.run_labels[self.stored_runs]]
        if self.unstored_sources:
            weighted = arithmetic.multiply(vector, self.source_partition.prolong(weights))

            def multiply_unstored(thread: int, stop: Booleans) -> None:
                output = self.outputs[self.stored_runs.size + thread]
                self.kernel.multiply(output, self.unstored_sources[thread], weighted, stop)

            self.thread_pool.map(multiply_unstored, range(self.thread_pool.size))
            row_weights = np.append(row_weights, [arithmetic.one] * self.thread_pool.size)
        combined = self.kernel.combine_outputs(row_weights, self.outputs)
        lumped = self.lumping.restrict(combined, arithmetic.is_log)
        return arithmetic.reduce_scatter(self.layout, lumped)


@numba.njit(cache=True, nogil=True)
def _combine_host_rows(weights: Floats, rows: Floats) -> Floats:
    sums = np.zeros(rows.shape[1])
    for row in range(weights.size):
        for state in range(sums.size):
            sums[state] += weights[row] * rows[row, state]
    return sums


@numba.njit(cache=True, nogil=True)
def _combine_host_log_rows(log_weights: Floats, log_rows: Floats) -> Floats:
    maxima = np.full(log_rows.shape[1], -np.inf)
    for row in range(log_weights.size):
        for state in range(maxima.size):
            maxima[state] = max(maxima[state], log_weights[row] + log_rows[row, state])
    sums = np.zeros(maxima.size)
    for row in range(log_weights.size):
        for state in range(maxima.size):
            log_ratio = log_weights[row] + log_rows[row, state] - maxima[state]
            if log_ratio > -NEGLIGIBLE_LOG_RATIO:
                sums[state] += np.exp(log_ratio)
    return maxima + np.log(sums)
