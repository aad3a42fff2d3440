"""BLAS's GEMM for numba kernels. Unlike ``np.dot``, it accumulates and accepts submatrices."""

from typing import Any

import numba
import numpy as np
from llvmlite.binding import add_symbol
from numba.extending import get_cython_function_address

from ..arrays import Floats

_TRANSPOSE, _NO_TRANSPOSE = b"TN"


def _declare_gemm(name: str) -> Any:
    add_symbol(f"ergonet_{name}", get_cython_function_address("scipy.linalg.cython_blas", name))
    return numba.types.ExternalFunction(f"ergonet_{name}", numba.void(*[numba.types.voidptr] * 13))


_dgemm, _sgemm = _declare_gemm("dgemm"), _declare_gemm("sgemm")


@numba.njit(cache=True, nogil=True)
def add_product(
    out: Floats, left: Floats, transpose_left: bool, right: Floats, transpose_right: bool
) -> None:
    """Add left · right to `out`, with either factor optionally transposed.

    All three have the same precision, single or double, and contiguous rows.
    """
    # BLAS is column-major, so it computes outᵀ += rightᵀ · leftᵀ.
    n, m = out.shape
    k = left.shape[0] if transpose_left else left.shape[1]
    right_flag = _TRANSPOSE if transpose_right else _NO_TRANSPOSE
    left_flag = _TRANSPOSE if transpose_left else _NO_TRANSPOSE
    flags = np.array([right_flag, left_flag], dtype=np.uint8)
    sizes = np.array((m, n, k, right.strides[0], left.strides[0], out.strides[0]))
    sizes[3:] //= out.itemsize
    dims = sizes.astype(np.int32)
    one = np.ones(1, dtype=out.dtype)
    arguments = (
        flags[0:].ctypes, flags[1:].ctypes, dims[0:].ctypes, dims[1:].ctypes, dims[2:].ctypes,
        one.ctypes, right.ctypes, dims[3:].ctypes, left.ctypes, dims[4:].ctypes,
        one.ctypes, out.ctypes, dims[5:].ctypes,
    )  # fmt: skip
    if out.itemsize == 8:
        _dgemm(*arguments)
    else:
        _sgemm(*arguments)
