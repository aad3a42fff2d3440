"""Distributed vectors: a local NumPy or CuPy array on each rank, and a layout that they share.

The layout's `map`, `sum` and `max` fuse an array expression: they evaluate it one cache-sized chunk
at a time, on all threads, so its intermediate values never take a full-length vector.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import chain
from typing import Any

import numpy as np

from ..arrays import Booleans, Floats, Integers, move_like, move_to_host
from ..runtime.communicator import Communicator
from ..runtime.threads import ThreadPool

_CHUNK_SIZES = {"cpu": 2**16, "cuda": 2**22}
_FLOPS_PER_ENTRY = 100  # GEMM flops that take as long as one entry of a memory-bound operation.


@dataclass(frozen=True)
class VectorLayout:
    """Which entries of a vector each rank owns, and on which device; like PETSc's layout.

    Attributes
    ----------
    comm
        The ranks, which own consecutive ranges in rank order.
    size
        The global number of entries.
    block_size
        The ranges begin at multiples of this.
    """

    comm: Communicator
    size: int
    block_size: int = 1

    @property
    def xp(self) -> Any:
        """The array namespace of the local arrays: NumPy or CuPy."""
        return self.comm.xp

    @cached_property
    def local_range(self) -> range:
        """The global indices of this rank's entries."""
        return self.get_ownership_range(self.comm.rank)

    @property
    def local_size(self) -> int:
        return self.local_range.stop - self.local_range.start

    def get_ownership_range(self, rank: int) -> range:
        """Return the global indices of the entries that `rank` owns."""
        blocks = self.comm.get_ownership_range(self.size // self.block_size, rank)
        return range(blocks.start * self.block_size, blocks.stop * self.block_size)

    def get_local_entries(self, replicated: Any) -> Any:
        """Return a view of this rank's entries of a replicated vector."""
        return replicated[self.local_range.start : self.local_range.stop]

    def scatter_from_host(self, replicated: Any) -> Any:
        """Return this rank's entries of a replicated host vector, on the device."""
        return self.xp.asarray(self.get_local_entries(replicated))

    def create_full(self, value: float, dtype: Any = np.float64) -> Any:
        """Return a distributed vector whose entries all equal `value`."""
        return self.xp.full(self.local_size, value, dtype)

    def create_indices(self) -> Integers:
        """Return the distributed vector 0, 1, ..., ``size − 1``."""
        return self.xp.arange(self.local_range.start, self.local_range.stop)

    def create_random(self, seed: int) -> Floats:
        """Return a distributed vector from U(−½, ½) that does not depend on the rank count."""
        bit_generator = np.random.PCG64(seed).advance(self.local_range.start)
        return self.xp.asarray(np.random.Generator(bit_generator).random(self.local_size)) - 0.5

    def map(self, function: Callable[..., Floats], *vectors: Any, out: Any = None) -> Floats:
        """Return the elementwise ``function(*vectors)``. Collective.

        A vector may be a scalar. The result may reuse the memory of `out`, which may be an input.
        """
        if self._is_one_chunk:
            return function(*vectors)
        result = self.xp.empty(self.local_size) if out is None else out

        def store(result_chunk: Floats, *chunks: Any) -> None:
            result_chunk[...] = function(*chunks)

        self._evaluate_chunks(store, result, *vectors)
        return result

    def sum(self, function: Callable[..., Any], *vectors: Any) -> Any:
        """Return the sum of the scalars that `function` gives for all chunks. Collective."""
        if self._is_one_chunk:
            return self.comm.sum(function(*vectors))
        return self.comm.sum(sum(self._evaluate_chunks(function, *vectors)))

    def max(self, function: Callable[..., Floats], *vectors: Any) -> float:
        """Return the largest entry of the elementwise ``function(*vectors)``. Collective."""
        if self._is_one_chunk:
            return self.comm.max_entry(function(*vectors))
        maxima = self._evaluate_chunks(lambda *chunks: function(*chunks).max(), *vectors)
        return float(self.comm.max(reduce(np.maximum, maxima, -np.inf)))

    def dot(self, left: Floats, right: Floats) -> Any:
        """Return the inner product of two distributed vectors. Collective."""
        return self.sum(np.matmul, left, right)

    def logsumexp(self, function: Callable[..., Floats], *vectors: Any) -> float:
        """Return log Σ exp over the elementwise ``function(*vectors)``. Collective."""
        if self._is_one_chunk:
            return self.comm.logsumexp_entries(function(*vectors))
        shift = self.max(function, *vectors)
        total = self.sum(lambda *chunks: np.exp(function(*chunks) - shift).sum(), *vectors)
        return shift + float(np.log(total))

    def allgather(self, vector: Any) -> Any:
        """Return a distributed vector replicated on every rank, on its device. Collective."""
        if self.comm.size == 1:
            return vector
        result = np.empty(self.size, dtype=vector.dtype)
        send_buffer = np.ascontiguousarray(move_to_host(vector))
        self.comm.comm.Allgatherv(send_buffer, [result, self._list_local_sizes()])
        return move_like(result, vector)

    def gather_to_host(self, vector: Any) -> Any:
        """Return a distributed vector replicated on every rank, as a NumPy array. Collective."""
        return self.allgather(move_to_host(vector))

    def reduce_scatter(self, term: Floats) -> Floats:
        """Return the sum of every rank's full-length `term` as a distributed vector. Collective."""
        if self.comm.size == 1:
            return term
        result = np.empty(self.local_size)
        self.comm.comm.Reduce_scatter(move_to_host(term), result, self._list_local_sizes())
        return move_like(result, term)

    def _list_local_sizes(self) -> list[int]:
        return [len(self.get_ownership_range(rank)) for rank in range(self.comm.size)]

    @cached_property
    def _is_one_chunk(self) -> bool:
        return self.size <= self.comm.size * _CHUNK_SIZES[self.comm.device]

    @cached_property
    def _thread_pool(self) -> ThreadPool:
        host_flops = _FLOPS_PER_ENTRY * self.local_size if self.comm.device == "cpu" else 0
        return ThreadPool.create_for_flops(self.comm, host_flops)

    def _evaluate_chunks(self, function: Callable[..., Any], *vectors: Any) -> list[Any]:
        """Return the value of `function` for each chunk, in order."""
        chunk_size, error_settings = _CHUNK_SIZES[self.comm.device], np.geterr()
        starts = np.arange(0, self.local_size, chunk_size)

        def slice_vectors(start: int) -> list[Any]:
            chunk = slice(start, start + chunk_size)
            return [vector[chunk] if getattr(vector, "ndim", 0) else vector for vector in vectors]

        def evaluate(thread_starts: Integers, stop: Booleans) -> list[Any]:
            with np.errstate(**error_settings):  # These settings are thread-local.
                return [function(*slice_vectors(start)) for start in thread_starts.tolist()]

        pool = self._thread_pool
        return list(chain.from_iterable(pool.map(evaluate, np.array_split(starts, pool.size))))
