"""The CUDA device of this rank: selection, memory, kernel launches and GEMM, through CuPy."""

import socket
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import InputError, TooLarge
from .communicator import Communicator
from .launcher import get_local_rank, launched_size

BFLOAT16 = np.uint16  # CuPy's dtype for the bits of a bfloat16
_THREADS_PER_BLOCK, _MAX_BLOCKS = 256, 2**20
_PRELUDE = Path(__file__).with_name("prelude.cu")


def select_device(comm: Communicator) -> None:
    """Assign each host's visible GPUs to its launched processes, round-robin. Collective.

    A single process keeps CuPy's current device.
    """
    with comm.synchronize_errors():
        device_count = _count_devices()
    if (launched_size() or 1) > 1:  # `comm` may be one of several groups on the host.
        _load_cupy().cuda.Device(get_local_rank() % device_count).use()


def get_device_memory() -> int:
    """Return the total bytes of the current GPU."""
    return int(_load_cupy().cuda.runtime.memGetInfo()[1])


def check_device_memory(comm: Communicator, required_bytes: float, operation: str) -> None:
    """Raise `TooLarge` on all ranks unless `required_bytes` fit on each rank's GPU. Collective."""
    cupy = _load_cupy()
    pool = cupy.get_default_memory_pool()
    device = socket.gethostname(), cupy.cuda.Device().pci_bus_id
    free_bytes = cupy.cuda.runtime.memGetInfo()[0]
    ranks_per_device = comm.allgather_object(device).count(device)
    available_bytes = free_bytes / ranks_per_device + pool.free_bytes()
    if pool.get_limit():
        available_bytes = min(available_bytes, pool.get_limit() - pool.used_bytes())
    for required, available in comm.allgather_object((required_bytes, available_bytes)):
        if required > available:
            raise TooLarge(
                f"{operation} requires about {required / 1e9:.3g} GB of GPU memory for each rank, "
                f"but {available / 1e9:.3g} GB is available; use fewer units, or more GPUs"
            )


def has_bfloat16() -> bool:
    """Return whether the current GPU's tensor cores multiply bfloat16 matrices."""
    return int(_load_cupy().cuda.Device().compute_capability) >= 80


def launch_kernel(source: Path, name: str, item_count: int, *arguments: Any) -> None:
    """Run the kernel `name` of the file `source` for each of `item_count` work items.

    The kernel receives `item_count` and then `arguments`: a contiguous array as a pointer, None as
    a null pointer, an integer or boolean as ``Index``, and any other number as ``double``.
    """
    if item_count:
        block_count = min(-(-item_count // _THREADS_PER_BLOCK), _MAX_BLOCKS)
        values = tuple(map(_convert_argument, (item_count, *arguments)))
        _compile_kernel(source, name)((block_count,), (_THREADS_PER_BLOCK,), values)


def add_transposed_product(output: Any, left: Any, right: Any) -> None:
    """Add leftᵀ · right to `output`. All three are contiguous matrices.

    Either all are float64, or the factors are `BFLOAT16` and `output` is float32.
    """
    cuda = _load_cupy().cuda
    cublas, runtime = cuda.cublas, cuda.runtime
    if left.dtype == BFLOAT16:
        factor_type, output_type = runtime.CUDA_R_16BF, runtime.CUDA_R_32F
        compute_type = cublas.CUBLAS_COMPUTE_32F
    else:
        factor_type, output_type = runtime.CUDA_R_64F, runtime.CUDA_R_64F
        compute_type = cublas.CUBLAS_COMPUTE_64F
    one = np.ones(1, output.dtype)
    row_count, column_count = output.shape
    # cuBLAS is column-major, so request outputᵀ += rightᵀ · left.
    cublas.gemmEx(
        cuda.Device().cublas_handle, cublas.CUBLAS_OP_N, cublas.CUBLAS_OP_T,
        column_count, row_count, len(left),
        one.ctypes.data, right.data.ptr, factor_type, column_count,
        left.data.ptr, factor_type, row_count,
        one.ctypes.data, output.data.ptr, output_type, column_count,
        compute_type, cublas.CUBLAS_GEMM_DEFAULT,
    )  # fmt: skip


def _load_cupy() -> Any:
    try:
        return import_module("cupy")
    except ImportError as error:
        raise InputError(
            "device='cuda' requires CuPy, which cannot be imported; in Ergonet's directory run "
            "`pip install '.[cuda]'`, or use device='cpu'"
        ) from error


def _count_devices() -> int:
    runtime = _load_cupy().cuda.runtime
    try:
        return int(runtime.getDeviceCount())
    except RuntimeError as error:  # also raised when the count is zero
        raise InputError(
            f"device='cuda' requires an NVIDIA GPU and its driver, but CuPy finds none ({error}); "
            "check nvidia-smi and CUDA_VISIBLE_DEVICES, start containers with --gpus all or --nv, "
            "or use device='cpu'"
        ) from error


@cache
def _compile_kernel(source: Path, name: str) -> Any:
    code = _PRELUDE.read_text(encoding="utf-8") + source.read_text(encoding="utf-8")
    return _load_cupy().RawModule(code=code, options=("--std=c++17",)).get_function(name)


def _convert_argument(value: Any) -> Any:
    if value is None or isinstance(value, int | np.integer | np.bool_):
        return np.int64(value or 0)
    if isinstance(value, float):
        return np.float64(value)
    assert value.flags.c_contiguous
    return value
