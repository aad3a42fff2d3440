"""A comparison of each CUDA kernel with dense NumPy products, before its first use in a process.

A driver, compiler or library may be faulty on a GPU that Ergonet was never tested on.
"""

from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from ..arrays import Floats, move_to_host
from ..errors import ConvergenceError
from ..linalg.arithmetic import DOUBLE_PRECISION, REDUCED_PRECISION, LogArithmetic
from ..linalg.partition import Partition
from ..model.gallery import asymmetric_glass
from ..model.transitions import build_log_transition_matrix
from ..runtime.communicator import Communicator
from .registry import OPERATORS

_UNIT_COUNT = 7
_AGGREGATE_COUNT = 3
_DOUBLE_RTOL = 1e-11


@cache
def verify_cuda_kernels(method: str) -> None:
    """Raise `ConvergenceError` unless the kernels of `method` agree with the CPU."""
    update = "sequential" if method == "sequential" else "parallel"
    module = import_module(OPERATORS[method], __package__)
    comm = Communicator(device="cuda")
    generator = np.random.default_rng(0)
    vector = generator.uniform(0.1, 1, 1 << _UNIT_COUNT) / (1 << _UNIT_COUNT)
    labels = generator.integers(0, _AGGREGATE_COUNT, vector.size)
    for response in ("tanh", "laplace"):  # Sequential rates: factored, and then tabulated.
        network = asymmetric_glass(_UNIT_COUNT, thresholds=0.1, response=response, update=update)
        operator = module.plan_operator(network, comm, False).build()
        matrix = np.exp(build_log_transition_matrix(network))
        device_vector = comm.xp.asarray(vector)
        _check_close(f"{method} x·P", operator.rmatvec(device_vector), vector @ matrix)
        _check_close(f"{method} P·v", operator.matvec(device_vector), matrix @ vector)
        targets = move_to_host(operator.split_dominant().targets)
        sources = np.arange(vector.size)
        matrix[sources, sources if targets is None else targets] = 0
        _check_partitioned_products(method, operator, matrix, vector, labels)


def _check_partitioned_products(
    method: str, operator: Any, remainder: Floats, vector: Floats, labels: Any
) -> None:
    """`remainder` is P without its dominant transitions."""
    xp = operator.comm.xp
    membership = labels == np.arange(_AGGREGATE_COUNT)[:, None]
    blocks = (membership * vector) @ remainder
    weights = np.array([0.2, 0.3, 0.5])
    is_off_diagonal = ~np.eye(_AGGREGATE_COUNT, dtype=bool)
    expected = np.append(weights @ blocks, (blocks @ membership.T)[is_off_diagonal])
    partition = Partition(xp.asarray(labels), _AGGREGATE_COUNT)
    for name, arithmetic, rtol in (
        ("double precision", DOUBLE_PRECISION, _DOUBLE_RTOL),
        ("reduced precision", REDUCED_PRECISION, 2 * operator.cost_model.reduced_precision_error),
        ("logarithms", LogArithmetic(1e3), _DOUBLE_RTOL),
    ):
        product = operator.prepare_partitioned_product(partition, arithmetic, exclude_dominant=True)
        result = product(xp.asarray(arithmetic.encode_logs(np.log(vector))))
        output = move_to_host(result.combine_blocks(arithmetic.encode_logs(np.log(weights))))
        actual = arithmetic.decode_logs(np.append(output, result.coarse_matrix[is_off_diagonal]))
        _check_close(f"{method} partitioned product in {name}", np.exp(actual), expected, rtol)


def _check_close(operation: str, actual: Any, expected: Floats, rtol: float = _DOUBLE_RTOL) -> None:
    error = np.abs(move_to_host(actual) / expected - 1).max()
    if not error <= rtol:
        raise ConvergenceError(
            f"the GPU's {operation} differs from the CPU's by a relative {error:.1g}, above "
            f"{rtol:.1g}; check the NVIDIA driver and CuPy, or use device='cpu'"
        )
