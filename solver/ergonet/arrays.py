"""Array types for signatures, and transfers between the host and a GPU.

NumPy's functions dispatch to CuPy, so most code runs on either kind of array. Only creating an
array needs its namespace, which is called ``xp`` as in the array API standard.
"""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]
Complexes = NDArray[np.complex128]
Booleans = NDArray[np.bool_]

EPSILON = float(np.finfo(np.float64).eps)
LOG_TINY = -690.0  # Probabilities above e^LOG_TINY, about 1e-300, do not underflow as doubles.


def is_on_gpu(array: Any) -> bool:
    return hasattr(type(array), "__cuda_array_interface__")


def get_namespace(array: Any) -> Any:
    """Return the module, NumPy or CuPy, that creates arrays on the device of `array`."""
    return sys.modules["cupy"] if is_on_gpu(array) else np


def move_to_host(array: Any) -> Any:
    """Return a GPU array as a NumPy array or scalar, and anything else unchanged."""
    return array.get()[()] if is_on_gpu(array) else array


def move_like(array: Any, reference: Any) -> Any:
    """Return a host `array` on the device of `reference`."""
    return get_namespace(reference).asarray(array)


def combine_rows(coefficients: Any, rows: Any) -> Any:
    """Return ``coefficients @ rows`` for host `coefficients` and `rows` on any device."""
    return move_like(coefficients, rows) @ rows


def compute_log(probabilities: Any) -> Any:
    """Return the logarithm, which is −∞ for an impossible event."""
    with np.errstate(divide="ignore"):
        return np.log(probabilities)
