"""Kernels on the rows [begin, end) of a CSR matrix W. Unsigned indices avoid wraparound checks."""

from typing import Any

import numba
import numpy as np

from ..arrays import Floats

CsrArrays = tuple[Any, Any, Floats]  # indptr, indices, values
compile_kernel: Any = numba.njit(cache=True, nogil=True, fastmath={"contract"}, error_model="numpy")


@numba.njit(inline="always")
def _multiply_row(csr: CsrArrays, row: Any, vector: Floats) -> float:
    indptr, indices, values = csr
    total = 0.0
    for entry in range(indptr[row], indptr[row + np.uint64(1)]):
        total += values[entry] * vector[indices[entry]]
    return total


@compile_kernel
def multiply_rows(csr: CsrArrays, begin: int, end: int, vectors: Floats, out: Floats) -> None:
    """Set ``out[k]`` to W ``vectors[k]`` for each k."""
    for index in range(len(vectors)):
        vector, product = vectors[index], out[index]
        for row in range(np.uint64(begin), np.uint64(end)):
            product[row] = _multiply_row(csr, row, vector)


@compile_kernel
def apply_recurrence_step(
    csr: CsrArrays, begin: int, end: int, x: Floats, y: Floats, z: Floats, a: Any, b: Any, c: float
) -> None:
    """Set z = a ∘ (W x) + b ∘ y + c z. The arrays `a` and `b` have one entry, or one per row."""
    a_stride, b_stride = np.uint64(a.size > 1), np.uint64(b.size > 1)
    for row in range(np.uint64(begin), np.uint64(end)):
        product = _multiply_row(csr, row, x)
        z[row] = a[row * a_stride] * product + b[row * b_stride] * y[row] + c * z[row]


@compile_kernel
def _mix_bits(word: Any) -> Any:
    """SplitMix64's finaliser: a bijection in which each input bit affects every output bit."""
    word = (word ^ (word >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    word = (word ^ (word >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return word ^ (word >> np.uint64(31))


@compile_kernel
def compute_row_statistics(
    csr: CsrArrays, begin: int, end: int, row_offset: int, diagonal: Floats, row_norms: Floats
) -> Any:
    """Write each row's diagonal entry and 1-norm. Row 0 has the global index `row_offset`.

    Returns the hash of the upper triangle minus that of the lower. For a symmetric matrix its sum
    over all rows is 0 modulo 2^64, which tests symmetry without a transpose.
    """
    indptr, indices, values = csr
    value_bits = values.view(np.uint64)
    hash_difference = np.uint64(0)
    for row in range(begin, end):
        global_row = np.uint64(row + row_offset)
        norm = 0.0
        for entry in range(indptr[row], indptr[row + 1]):
            column = np.uint64(indices[entry])
            norm += abs(values[entry])
            if column == global_row:
                diagonal[row] = values[entry]
            elif values[entry] != 0:
                pair_key = min(global_row, column) << np.uint64(32) | max(global_row, column)
                sign = np.uint64(2) * np.uint64(column > global_row) - np.uint64(1)  # Branchless.
                hash_difference += sign * _mix_bits(_mix_bits(pair_key) ^ value_bits[entry])
        row_norms[row] = norm
    return hash_difference
