"""Aligned memory for kernels."""

import weakref
from collections import deque
from typing import Any

import numpy as np

from ..arrays import Floats

LINE_BYTES = 64  # The size of a cache line.
HUGE_PAGE_BYTES = 2**21


def allocate_aligned(byte_count: int, alignment: int = LINE_BYTES) -> Any:
    """Return an uninitialised ``uint8`` array whose address is a multiple of `alignment`."""
    buffer = np.empty(byte_count + alignment, dtype=np.uint8)
    offset = -buffer.ctypes.data % alignment
    return buffer[offset : offset + byte_count]


class BufferPool:
    """Provides aligned vectors of one size, and reuses their memory once nothing refers to it.

    The system zeroes each new page on first use, which takes up to a quarter of a sparse product.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._free_buffers = deque[Any](maxlen=2)

    def __reduce__(self) -> Any:
        """A copy of the free buffers would not be aligned."""
        return BufferPool, (self.size,)

    def get_vector(self) -> Floats:
        """Return an uninitialised vector."""
        free_buffers = self._free_buffers
        buffer = free_buffers.pop() if free_buffers else allocate_aligned(8 * self.size)
        # Views refer to this array, because NumPy cannot see through the memoryview to its owner.
        vector = np.frombuffer(memoryview(buffer))
        weakref.finalize(vector, free_buffers.append, buffer)
        return vector
