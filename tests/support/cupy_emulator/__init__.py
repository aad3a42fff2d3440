"""An emulator of CuPy that runs the GPU code on the CPU, so that it is tested without a GPU.

Its arrays raise where CuPy's do, in particular when mixed with host arrays. The CUDA kernels
are compiled as C++ for one thread. `install` makes it the module ``cupy``.
"""

import ctypes
import subprocess
import sys
import tempfile
from functools import cache, partial
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np

from .arrays import DeviceArray, unwrap_arrays, wrap_arrays

MEMORY_BYTES = 2**33
_CONSTRUCTORS = ["arange", "asarray", "ascontiguousarray", "empty", "full", "ones", "zeros"]
_BFLOAT16, _FLOAT32, _FLOAT64 = 14, 0, 1
_CUDA_BUILTINS = """
#include <bit>
#include <cmath>
#define __device__
#define __global__
const struct { unsigned x; } blockIdx{0}, threadIdx{0}, blockDim{1}, gridDim{1};
#define __longlong_as_double std::bit_cast<double>
#define __double_as_longlong std::bit_cast<long long>
#define __float_as_uint std::bit_cast<unsigned>
#define __uint_as_float std::bit_cast<float>
#define __popcll __builtin_popcountll
#define atomicCAS __sync_val_compare_and_swap
static void atomicAdd(double* address, double value) { *address += value; }
"""


@cache
def _compile_library(code):
    with tempfile.TemporaryDirectory() as directory:
        library = Path(directory, "kernels.so")
        command = ["c++", "-std=c++20", "-O1", "-shared", "-fPIC", "-xc++", "-", "-o", library]
        subprocess.run(command, input=_CUDA_BUILTINS + code, text=True, check=True)
        return ctypes.CDLL(str(library))


def _convert_argument(value):
    if isinstance(value, DeviceArray):
        return ctypes.c_void_p(value.data.ptr)
    return {np.int64: ctypes.c_int64, np.float64: ctypes.c_double}[type(value)](value)


class RawModule:
    def __init__(self, code, options):
        self.library = _compile_library(code)

    def get_function(self, name):
        return lambda grid, block, arguments: self.library[name](*map(_convert_argument, arguments))


def _view_matrix(address, data_type, shape):
    c_types = {_BFLOAT16: ctypes.c_uint16, _FLOAT32: ctypes.c_float, _FLOAT64: ctypes.c_double}
    matrix = np.ctypeslib.as_array(ctypes.cast(address, ctypes.POINTER(c_types[data_type])), shape)
    return (matrix.astype(np.uint32) << 16).view(np.float32) if data_type == _BFLOAT16 else matrix


def _multiply_matrices(handle, op_a, op_b, m, n, k, alpha, a, a_type, lda, *other_arguments):
    b, b_type, ldb, _, c, c_type, ldc, _, _ = other_arguments
    assert (op_a, op_b, lda, ldb, ldc) == ("N", "T", m, n, m)
    product = _view_matrix(b, b_type, (k, n)).T @ _view_matrix(a, a_type, (k, m))
    _view_matrix(c, c_type, (n, m))[...] += product


def _construct_array(name, *arguments, **keywords):
    return wrap_arrays(getattr(np, name)(*unwrap_arrays(arguments, allows_host=True), **keywords))


def _update_maxima(array, indices, values):
    np.maximum.at(*unwrap_arrays((array, indices, values)))


def build_module():
    module = ModuleType("cupy")
    for name in _CONSTRUCTORS:
        setattr(module, name, partial(_construct_array, name))
    device = SimpleNamespace(use=int, pci_bus_id="0", compute_capability="90", cublas_handle=0)
    runtime = SimpleNamespace(getDeviceCount=lambda: 1, memGetInfo=lambda: (MEMORY_BYTES,) * 2)
    vars(runtime).update(CUDA_R_16BF=_BFLOAT16, CUDA_R_32F=_FLOAT32, CUDA_R_64F=_FLOAT64)
    cublas = SimpleNamespace(gemmEx=_multiply_matrices, CUBLAS_OP_N="N", CUBLAS_OP_T="T")
    vars(cublas).update(CUBLAS_COMPUTE_32F=0, CUBLAS_COMPUTE_64F=0, CUBLAS_GEMM_DEFAULT=0)
    module.cuda = SimpleNamespace(Device=lambda index=0: device, runtime=runtime, cublas=cublas)
    module.get_default_memory_pool = lambda: SimpleNamespace(free_bytes=int, get_limit=int)
    module.maximum = SimpleNamespace(at=_update_maxima)
    module.RawModule = RawModule
    return module


def install():
    sys.modules["cupy"] = build_module()
