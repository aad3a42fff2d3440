"""Products with P by contraction. Slices are distributed over ranks, and tiles over threads."""

import threading
from collections.abc import Callable
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csc_array

from ...arrays import Booleans, Floats, Integers
from ...linalg.arithmetic import Arithmetic
from ...linalg.partition import Partition
from ...linalg.simd import compile_kernel
from ...linalg.vector import VectorLayout
from ...runtime.buffers import HUGE_PAGE_BYTES, BufferPool, allocate_aligned
from ...runtime.threads import ThreadPool
from ..base import PartitionedResult
from ..lumping import Orbits
from .kernels import MAX_BLOCK_BITS, ROW_PADDING, PassPlan, run_pass
from .tiling import SlicePlan

# Inputs are scaled up to these exponents, since subnormal numbers are slow on many processors.
_INPUT_EXPONENTS: dict[type, int] = {np.float64: 900, np.float32: 90}
_MAX_SCALE_EXPONENT = 1000  # The scale and its inverse must be normal numbers.
_MAX_TASKS_PER_THREAD = 8  # Zero tiles make tasks of equal size take unequal times.
_MIN_TASK_ENTRIES = 2**18  # The call overhead dominates smaller tasks.
_NO_FLAGS = np.empty(0, dtype=np.bool_)
_thread_local = threading.local()


class Workspace:
    """The state that all products of an operator share.

    That includes the tensor buffers, since the first access to newly allocated memory is slow.
    """

    def __init__(self, orbits: Orbits, layout: VectorLayout, thread_pool: ThreadPool) -> None:
        self.orbits = orbits
        self.layout = layout
        self.thread_pool = thread_pool
        self.state_count = 1 << orbits.unit_count
        self.representatives = orbits.get_representatives(np.arange(orbits.size))
        self.representative_index = (
            self.representatives if orbits.automorphism_generators else slice(orbits.size)
        )
        self.outputs = BufferPool(self.state_count)
        self._buffers: dict[int, np.ndarray] = {}
        self._padded_vectors: dict[float, Floats] = {}

    def get_buffer(self, key: int, size: int, dtype: type) -> Floats:
        """Return `size` uninitialised entries of the buffer `key`, aligned to a cache line."""
        byte_count = size * np.dtype(dtype).itemsize
        if key not in self._buffers or self._buffers[key].size < byte_count:
            self._buffers[key] = allocate_aligned(byte_count)
        return self._buffers[key][:byte_count].view(dtype)

    def scatter_to_representatives(self, values: Floats, zero: float) -> Floats:
        """Return a vector over all states, with each orbit's value at its representative."""
        if values.size == self.state_count:
            return values
        if zero not in self._padded_vectors:
            self._padded_vectors = {zero: np.full(self.state_count, zero)}
        self._padded_vectors[zero][self.representative_index] = values
        return self._padded_vectors[zero]

    def find_max_exponent(self, vector: Floats) -> int:
        """Return an e such that a distributed vector's entries lie within ±2^e. Collective."""
        bit_patterns = np.ascontiguousarray(vector, float).view(np.int64)
        chunks = np.array_split(bit_patterns, self.thread_pool.size)
        exponents = self.thread_pool.map(lambda chunk, stop: _find_max_exponent(chunk), chunks)
        return int(self.layout.comm.max(max(exponents)))


class Contraction:
    """A `SlicePlan` with its tables in one arithmetic.

    `rmatvec` requires a plan from the old units to the new, and `matvec` the reverse. Both are
    collective, and take a distributed vector over the orbits with entries within ±2^`exponent`.
    """

    def __init__(self, plan: SlicePlan, workspace: Workspace, arithmetic: Arithmetic) -> None:
        self.plan = plan
        self.workspace = workspace
        self.arithmetic = arithmetic
        self.dtype: type = np.float32 if arithmetic.allows_reduced_precision else np.float64
        tables = map(arithmetic.encode_logs, plan.log_tables)
        self.tables: list[Floats] = [np.asarray(table, self.dtype) for table in tables]
        self.nonzero_masks = [_pack_block_masks(table != arithmetic.zero) for table in self.tables]

    def rmatvec(self, vector: Floats, exponent: int = 0) -> Floats:
        workspace, arithmetic = self.workspace, self.arithmetic
        replicated = workspace.layout.allgather(vector)
        values = workspace.scatter_to_representatives(replicated, arithmetic.zero)
        local_term = self._contract_local_slices(values, self._representative_flags, exponent)
        lumped_term = workspace.orbits.restrict(local_term, arithmetic.is_log)
        return arithmetic.reduce_scatter(workspace.layout, lumped_term)

    def matvec(self, vector: Floats, exponent: int = 0) -> Floats:
        workspace = self.workspace
        values = workspace.orbits.prolong(workspace.layout.allgather(vector))
        local_term = self._contract_local_slices(values, _NO_FLAGS, exponent)
        lumped_term = local_term[workspace.representative_index]
        return self.arithmetic.reduce_scatter(workspace.layout, lumped_term)

    @cached_property
    def _representative_flags(self) -> Booleans:
        """True at the start of each row group of the first pass that contains a representative."""
        if self.workspace.orbits.order == 1:
            return _NO_FLAGS
        flags = np.zeros(self.workspace.state_count, np.bool_)
        flags[self.workspace.representatives & ~self.plan.input_group_mask] = True
        return flags

    def _contract_local_slices(self, vector: Floats, flags: Booleans, exponent: int) -> Floats:
        """Return the contribution of this rank's slices to every state."""
        plan, workspace = self.plan, self.workspace
        vector = np.require(vector, np.float64, ["C", "W"])
        scale_exponent = min(_INPUT_EXPONENTS[self.dtype] - exponent, _MAX_SCALE_EXPONENT)
        scale = 1.0 if self.arithmetic.is_log else 2.0**scale_exponent
        result = workspace.outputs.get_vector()
        local_slices = workspace.layout.comm.get_ownership_range(plan.slice_count)
        if plan.has_overlapping_slices or len(local_slices) < plan.slice_count:
            result.fill(self.arithmetic.zero)
        vector_arguments = vector, result, scale, plan.has_overlapping_slices
        no_tensor = self.tables[0][:0]
        for slice_index in local_slices:
            source = no_tensor, flags
            for index, pass_plan in enumerate(plan.passes):
                is_last = index == len(plan.passes) - 1
                target = (no_tensor, _NO_FLAGS) if is_last else self._create_source(index + 1)
                run_task = partial(self._run_task, index, (*target, *source, *vector_arguments))
                workspace.thread_pool.map(run_task, self._split_tiles(pass_plan, slice_index))
                source = target
        return result

    def _run_task(
        self, pass_index: int, arguments: Any, tile_range: tuple[int, int], stop: Booleans
    ) -> None:
        plan = self.plan.passes[pass_index]
        tables = self.tables[pass_index], self.nonzero_masks[pass_index], self.arithmetic.is_log
        buffers = _get_tile_buffers(plan, self.dtype)
        run_pass(*(plan, *tables, *arguments, buffers, tile_range, stop))

    def _create_source(self, pass_index: int) -> tuple[Floats, Booleans]:
        """Return the source tensor of a pass and its row flags, which are all false."""
        size = self.plan.source_sizes[pass_index]
        flags = np.zeros(size // self.plan.passes[pass_index].lane_count, np.bool_)
        return self.workspace.get_buffer(pass_index % 2, size, self.dtype), flags

    def _split_tiles(self, plan: PassPlan, slice_index: int) -> list[tuple[int, int]]:
        """Return the range of tile indices of each task."""
        thread_count = self.workspace.thread_pool.size
        task_count = 1
        if thread_count > 1:
            thread_entries = plan.tile_count * plan.max_row_count * plan.lane_count // thread_count
            per_thread = min(max(thread_entries // _MIN_TASK_ENTRIES, 1), _MAX_TASKS_PER_THREAD)
            task_count = min(plan.tile_count, per_thread * thread_count)
        start = slice_index * plan.tile_count
        boundaries = (start + plan.tile_count * k // task_count for k in range(task_count + 1))
        return list(pairwise(boundaries))


class AggregateTransitions:
    """The probability of a transition from each state to each aggregate. Collective.

    Unlike a factored product, a contraction cannot separate its sources by aggregate. So these
    probabilities are computed once, by one product P·v per aggregate. The coarse matrix is then a
    sum over them, and only `combine_blocks` takes a contraction. Beyond the first
    `max_cached_count` aggregates, they are recomputed for each coarse matrix.
    """

    def __init__(
        self, transposed: Contraction, partition: Partition, max_cached_count: int
    ) -> None:
        self.transposed = transposed
        self.partition = partition
        self.arithmetic = transposed.arithmetic
        self.comm = transposed.workspace.layout.comm
        cached_count = min(partition.count, max_cached_count) if partition.count > 1 else 0
        self.cached_columns = np.empty((partition.labels.size, cached_count))
        for aggregate in range(cached_count):
            self.cached_columns[:, aggregate] = self._compute_column(aggregate)

    def compute_product(
        self, rmatvec: Callable[[Floats], Floats], vector: Floats
    ) -> PartitionedResult:
        """A `PartitionedProduct`, once `rmatvec` is bound to the product x·P."""

        def combine_blocks(weights: Floats) -> Floats:
            if weights.size == 1 and weights[0] == self.arithmetic.one:
                return rmatvec(vector)
            return rmatvec(self.arithmetic.multiply(vector, self.partition.prolong(weights)))

        return PartitionedResult(self._compute_coarse_matrix(vector), combine_blocks)

    def _compute_column(self, aggregate: int) -> Floats:
        is_member = self.partition.labels == aggregate
        indicator = np.where(is_member, self.arithmetic.one, self.arithmetic.zero)
        return self.transposed.matvec(indicator)

    def _compute_coarse_matrix(self, vector: Floats) -> Floats:
        if self.partition.count == 1:
            return np.full((1, 1), self.arithmetic.zero)
        blocks = [self._sum_by_aggregate(vector, self.cached_columns)]
        for aggregate in range(self.cached_columns.shape[1], self.partition.count):
            blocks.append(self._sum_by_aggregate(vector, self._compute_column(aggregate)[:, None]))
        return self.arithmetic.sum_over_ranks(self.comm, np.hstack(blocks))

    def _sum_by_aggregate(self, vector: Floats, columns: Floats) -> Floats:
        """Return the local sums over each aggregate of `vector` times each of `columns`."""
        partition = self.partition
        if self.arithmetic.is_log:
            return np.column_stack([partition.compute_log_sums(vector + c) for c in columns.T])
        csc_arrays = vector, partition.labels, np.arange(vector.size + 1)
        return csc_array(csc_arrays, shape=(partition.count, vector.size)) @ columns


def _get_tile_buffers(plan: PassPlan, dtype: type) -> Floats:
    """Return the calling thread's two tile buffers."""
    byte_count = 2 * plan.max_row_count * (plan.lane_count + ROW_PADDING) * np.dtype(dtype).itemsize
    if len(getattr(_thread_local, "tile_bytes", ())) < byte_count:
        # On small pages the tiles would conflict in the cache.
        capacity = max(byte_count, HUGE_PAGE_BYTES)
        _thread_local.tile_bytes = allocate_aligned(capacity, HUGE_PAGE_BYTES)
    return _thread_local.tile_bytes[:byte_count].view(dtype).reshape(2, -1)


@compile_kernel
def _find_max_exponent(bit_patterns: Integers) -> int:
    """Return the maximum `frexp` exponent of the doubles with `bit_patterns`; at least −1022."""
    biased_exponent = np.int32(0)
    for index in range(bit_patterns.size):
        biased_exponent = max(biased_exponent, np.int32((bit_patterns[index] >> 52) & 0x7FF))
    return int(biased_exponent) - 1022


def _pack_block_masks(flags: Booleans) -> NDArray[np.uint8]:
    """Return masks in which bit r of entry e is ``flags[e + r]``, for each row r of a block."""
    masks = np.zeros(flags.size, dtype=np.uint8)
    for row in range(min(1 << MAX_BLOCK_BITS, flags.size)):
        masks[: flags.size - row] |= flags[row:].astype(np.uint8) << row
    return masks
