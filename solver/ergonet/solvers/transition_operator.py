"""The transition matrix P as a SciPy linear operator."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy.sparse.linalg import LinearOperator

from .. import planning
from ..arrays import Floats
from ..errors import TooLarge
from ..model.network import Network
from ..operators.base import Operator
from ..runtime.threads import limit_blas_to_one_thread


def transition_operator(
    network: Network, *, device: str = "cpu", comm: Any = None
) -> LinearOperator:
    """Return P as a matrix-free operator. This call and every product are collective.

    ``x @ P`` advances a distribution by one step, and ``P @ v`` is the conditional mean of a
    function after one step. Vectors are NumPy arrays, replicated on every rank, on any `device`.

    Parameters
    ----------
    network, device, comm
        As for `stationary`.
    """
    comm = planning.validate_collective_call(network, comm, device)
    requirements = planning.SolveRequirements(False, vector_count=4 * comm.size, product_count=1)
    candidate = planning.choose_plan(network, comm, "iterative", requirements)
    if candidate.operator_plan.is_lumped:
        raise TooLarge(f"vectors of 2^{network.size} entries are too large for products with P")
    with limit_blas_to_one_thread():
        operator: Operator = candidate.operator

    def multiply(product: Callable[[Floats], Floats], vector: np.ndarray) -> np.ndarray:
        if np.iscomplexobj(vector):
            return multiply(product, vector.real) + 1j * multiply(product, vector.imag)
        with limit_blas_to_one_thread():
            result = product(operator.layout.scatter_from_host(np.ravel(vector).astype(float)))
        return operator.layout.gather_to_host(result)

    matvec, rmatvec = partial(multiply, operator.matvec), partial(multiply, operator.rmatvec)
    return LinearOperator((operator.size, operator.size), matvec, rmatvec, dtype=float)
