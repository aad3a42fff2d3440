"""Halo exchange: fetch the blocks of a distributed vector that a rank's entries depend on."""

from collections.abc import Callable
from itertools import chain
from typing import Any

import numpy as np

from ..arrays import Integers, move_like, move_to_host
from ..runtime.communicator import Communicator


class Halo:
    """The blocks of a vector that this rank reads, packed so that block b has index ``slots[b]``.

    `find_dependencies` maps the indices of the blocks that overlap a rank's ownership range to the
    indices of the blocks that it reads.
    """

    def __init__(
        self,
        comm: Communicator,
        size: int,
        block_size: int,
        find_dependencies: Callable[[Integers], Integers],
    ) -> None:
        self.comm = comm
        self.block_size = block_size
        self.slots = np.arange(size // block_size)
        if comm.size == 1:
            return
        ranges = [comm.get_ownership_range(size, rank) for rank in range(comm.size)]
        owned_blocks = [np.arange(r.start // block_size, -(-r.stop // block_size)) for r in ranges]
        required_blocks = [np.unique(find_dependencies(blocks)) for blocks in owned_blocks]
        halo_blocks = required_blocks[comm.rank]
        self.slots[halo_blocks] = np.arange(halo_blocks.size)
        sends = [self._intersect_range(blocks, ranges[comm.rank]) for blocks in required_blocks]
        receives = [self._intersect_range(halo_blocks, owned_range) for owned_range in ranges]
        self._send_slices = list(chain(*sends))
        self._send_counts = [sum(s.stop - s.start for s in slices) for slices in sends]
        self._receive_counts = [sum(s.stop - s.start for s in slices) for slices in receives]

    def __call__(self, vector: Any) -> Any:
        """Return the packed blocks of the distributed `vector`. Collective."""
        if self.comm.size == 1:
            return vector
        segments = [vector[:0], *(vector[indices] for indices in self._send_slices)]
        send_buffer = move_to_host(np.concatenate(segments))
        halo = np.empty(sum(self._receive_counts), dtype=vector.dtype)
        self.comm.comm.Alltoallv([send_buffer, self._send_counts], [halo, self._receive_counts])
        return move_like(halo, vector)

    def _intersect_range(self, blocks: Integers, owned_range: range) -> list[slice]:
        """Return the slices of `owned_range`, relative to its start, within the sorted `blocks`."""
        runs = np.split(blocks, np.flatnonzero(np.diff(blocks) > 1) + 1) if blocks.size else []
        bounds = self.block_size * np.reshape([(run[0], run[-1] + 1) for run in runs], (-1, 2))
        local_bounds = np.clip(bounds - owned_range.start, 0, len(owned_range)).astype(int)
        return [slice(start, stop) for start, stop in local_bounds.tolist() if stop > start]
