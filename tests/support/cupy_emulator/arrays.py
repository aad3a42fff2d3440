"""An array that behaves as CuPy's does where that differs from NumPy's."""

from functools import partial
from types import SimpleNamespace

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

# The functions and methods that have been run on real CuPy arrays. Verify additions on a GPU.
SUPPORTED_FUNCTIONS = frozenset(
    """append argsort array_split broadcast_to clip column_stack concatenate copyto cumsum diff
    empty_like flatnonzero full_like imag ones_like real roll searchsorted split unique vstack
    where zeros_like""".split()  # noqa: SIM905
)
SUPPORTED_ATTRIBUTES = frozenset(
    """T all any argmax argmin astype conj copy cumsum dtype flags imag itemsize max min ndim prod
    ravel real repeat reshape shape size sum tolist""".split()  # noqa: SIM905
)
transferred_sizes = []  # The size of every array that was copied to the host.


def wrap_arrays(value):
    if isinstance(value, list | tuple):
        return type(value)(map(wrap_arrays, value))
    return DeviceArray(np.asarray(value)) if isinstance(value, np.ndarray | np.generic) else value


def unwrap_arrays(value, allows_host=False):
    if isinstance(value, list | tuple):
        return type(value)(unwrap_arrays(item, allows_host) for item in value)
    if isinstance(value, np.ndarray) and not allows_host:
        raise TypeError("a host array was mixed with device arrays")
    return value.values if isinstance(value, DeviceArray) else value


def call_on_values(function, *arguments, **keywords):
    if "initial" in keywords or ("where" in keywords and function is not np.copyto):
        raise TypeError(f"CuPy does not support {keywords.keys()}")
    keywords = {name: unwrap_arrays(value) for name, value in keywords.items()}
    with np.errstate(all="ignore"):
        return wrap_arrays(function(*unwrap_arrays(arguments), **keywords))


class DeviceArray(NDArrayOperatorsMixin):
    __cuda_array_interface__ = None

    def __init__(self, values):
        self.values = values

    @property
    def data(self):
        return SimpleNamespace(ptr=self.values.ctypes.data)

    def get(self):
        transferred_sizes.append(self.values.size)
        return self.values.copy()

    def __array__(self, *_, **__):
        raise TypeError("a device array was converted to a host array implicitly")

    def __array_ufunc__(self, ufunc, method, *arguments, **keywords):
        if method != "__call__":
            return NotImplemented
        return call_on_values(ufunc, *arguments, **keywords)

    def __array_function__(self, function, types, arguments, keywords):
        if function.__name__ not in SUPPORTED_FUNCTIONS:
            return NotImplemented
        return call_on_values(function, *arguments, **keywords)

    def __getattr__(self, name):
        if name not in SUPPORTED_ATTRIBUTES:
            raise AttributeError(name)
        attribute = getattr(self.values, name)
        return partial(call_on_values, attribute) if callable(attribute) else wrap_arrays(attribute)

    def __getitem__(self, index):
        return wrap_arrays(self.values[unwrap_arrays(index, allows_host=True)])

    def __setitem__(self, index, value):
        self.values[unwrap_arrays(index, allows_host=True)] = unwrap_arrays(value)

    def __iter__(self):
        return map(wrap_arrays, self.values)

    def __len__(self):
        return len(self.values)

    def __bool__(self):
        return bool(self.values)

    def __int__(self):
        return int(self.values)

    def __float__(self):
        return float(self.values)
