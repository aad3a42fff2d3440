"""The number systems of products with P: double precision, reduced precision and logarithms."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from ..arrays import Floats, compute_log
from ..runtime.communicator import Communicator
from .partition import Partition
from .vector import VectorLayout


@dataclass(frozen=True)
class LinearArithmetic:
    """Values represent themselves. Vectors are in double precision even if products are not.

    Attributes
    ----------
    allows_reduced_precision
        Whether a product may use single precision or tensor cores.
    """

    allows_reduced_precision: bool = False
    is_log: ClassVar = False
    zero: ClassVar = 0.0
    one: ClassVar = 1.0
    add: ClassVar[Any] = np.add
    multiply: ClassVar[Any] = np.multiply

    def encode_logs(self, log_values: Floats) -> Floats:
        """Return the representation of the values with the logarithms `log_values`."""
        return np.exp(log_values)

    def decode_logs(self, values: Floats) -> Floats:
        """Return the logarithms of the represented `values`."""
        return compute_log(values)

    def sum_by_aggregate(self, partition: Partition, values: Floats) -> Floats:
        """Return this rank's sum of `values` over each aggregate."""
        return partition.compute_sums(values)

    def sum_over_ranks(self, comm: Communicator, values: Floats) -> Floats:
        """Return the entrywise sum of every rank's `values`, on the host. Collective."""
        return comm.sum(values)

    def reduce_scatter(self, layout: VectorLayout, term: Floats) -> Floats:
        """Return the sum of every rank's full-length `term` as a distributed vector. Collective."""
        return layout.reduce_scatter(term)


@dataclass(frozen=True)
class LogArithmetic:
    """Values are represented by their logarithms. The methods are those of `LinearArithmetic`.

    Attributes
    ----------
    log_range
        Results must be accurate down to e^−`log_range`.
    """

    log_range: float
    allows_reduced_precision: ClassVar = False
    is_log: ClassVar = True
    zero: ClassVar = -np.inf
    one: ClassVar = 0.0
    add: ClassVar[Any] = np.logaddexp
    multiply: ClassVar[Any] = np.add

    @property
    def log_floor(self) -> float:
        """A log probability so small that even its sum over all states is negligible."""
        return -self.log_range - 60

    def encode_logs(self, log_values: Floats) -> Floats:
        return log_values

    def decode_logs(self, values: Floats) -> Floats:
        return values

    def sum_by_aggregate(self, partition: Partition, values: Floats) -> Floats:
        return partition.compute_log_sums(values)

    def sum_over_ranks(self, comm: Communicator, values: Floats) -> Floats:
        return comm.logsumexp(values)

    def reduce_scatter(self, layout: VectorLayout, term: Floats) -> Floats:
        if layout.comm.size == 1:
            return term
        return layout.scatter_from_host(layout.comm.logsumexp(term))


Arithmetic = LinearArithmetic | LogArithmetic
DOUBLE_PRECISION = LinearArithmetic()
REDUCED_PRECISION = LinearArithmetic(allows_reduced_precision=True)
