"""A Galerkin preconditioner for high noise, from the means and pair products of the units.

Where nothing is metastable, the slowest modes are close to polynomials of degree one and two in the
units. Parallel updates redraw units independently, so P maps y_i y_j to m_i m_j, where m is the
conditional mean of the next state. The chain projected on those polynomials therefore needs no
product with P. Solving it leaves only the faster modes, and saves about two products in five.
"""

from dataclasses import dataclass
from functools import reduce

import numpy as np

from ...arrays import Booleans, Floats, combine_rows, get_namespace, is_on_gpu, move_like
from ...linalg.arithmetic import REDUCED_PRECISION
from ...linalg.partition import Partition
from ...operators.base import AggregableOperator
from ...runtime.communicator import Communicator
from ...runtime.threads import ThreadPool
from ..monitor import ProgressMonitor

_POWER_ITERATION_COUNT = 3
_MAX_RELAXATION_TIME = 20.0  # Aggregates handle a slower mode better.
_HOST_BATCH_SIZE, _GPU_BATCH_SIZE = 512, 2**17  # On the host, the products stay in the cache.


@dataclass(frozen=True, eq=False)
class MomentPreconditioner:
    """Maps a distributed vector r of relative changes to about (I − J)⁻¹ r. Collective.

    `spins` and `conditional_means` have a row for each unit. `pair_means` are the means of the
    pair products under `distribution`, and `inverse` is that of the projection of I − P.
    """

    comm: Communicator
    spins: Floats
    conditional_means: Floats
    distribution: Floats
    pair_means: Floats
    inverse: Floats

    def __call__(self, residual: Floats) -> Floats:
        means, pairs = self.conditional_means, np.tril_indices(len(self.spins), -1)
        weighted = self.distribution * residual
        moments = self.comm.sum((means * weighted.astype(np.float32)) @ means.T)[pairs]
        coefficients = self.inverse @ (moments - self.comm.sum(weighted.sum()) * self.pair_means)
        quadratic_form = np.zeros((len(self.spins),) * 2, np.float32)
        quadratic_form[pairs] = coefficients
        terms = combine_rows(quadratic_form, self.spins)
        terms *= self.spins
        return residual + (terms.sum(axis=0) - coefficients @ self.pair_means)


def build_moment_preconditioner(
    operator: AggregableOperator, monitor: ProgressMonitor, log_default: Floats
) -> tuple[Floats, MomentPreconditioner | None]:
    """Return an initial log iterate, and the preconditioner there unless a mode is slow.

    If the operator has no conditional means, the iterate is `log_default`. Collective.
    """
    functions = operator.compute_conditional_means()
    if functions is None:
        return log_default, None
    layout, comm = operator.layout, operator.comm
    distribution = layout.create_full(1 / layout.size)
    partition = Partition.create_trivial(layout)
    general_product = operator.prepare_partitioned_product(partition, REDUCED_PRECISION)
    for _ in range(_POWER_ITERATION_COUNT):
        # The iterate is not yet near its product with P, but this is only an initial guess.
        product = operator.prepare_product_near(distribution) or general_product
        distribution = product(distribution).combine_blocks(np.ones(1))
        distribution = np.maximum(distribution, operator.cost_model.reduced_precision_floor)
        monitor.record_product()

    moments = comm.sum(_sum_pair_moments(*functions, distribution, comm))
    pair_means = moments[-1, :-1]
    centered = moments[:-1, :-1] - np.outer(moments[:-1, -1], pair_means)
    lagged_covariance, covariance = np.split(centered, 2)
    # A product that hardly varies under the distribution is too poorly known to correct.
    covariance = covariance + 1e-4 * np.eye(len(covariance))
    inverse = np.linalg.inv(covariance - lagged_covariance)
    if comm.max(_estimate_spectral_radius(inverse @ covariance)) > _MAX_RELAXATION_TIME:
        return np.log(distribution), None
    preconditioner = MomentPreconditioner(comm, *functions, distribution, pair_means, inverse)
    return np.log(distribution), preconditioner


def _sum_pair_moments(
    spins: Floats, means: Floats, distribution: Floats, comm: Communicator
) -> Floats:
    """Return this rank's second moments of the pair products of `means`, of `spins`, and of 1.

    The rows are all three kinds, and the columns the last two. Collective.
    """
    xp, is_gpu = get_namespace(distribution), is_on_gpu(distribution)
    batch_size = _GPU_BATCH_SIZE if is_gpu else _HOST_BATCH_SIZE
    left, right = (move_like(units, distribution) for units in np.tril_indices(len(spins), -1))
    pair_count = left.size
    host_flops = 0.0 if is_gpu else 4.0 * pair_count**2 * distribution.size
    thread_pool = ThreadPool.create_for_flops(comm, host_flops)

    def sum_batches(thread: int, stop: Booleans) -> Floats:
        sums = xp.zeros((2 * pair_count + 1, pair_count + 1))
        for start in range(thread * batch_size, distribution.size, thread_pool.size * batch_size):
            if stop[0]:
                break
            batch = slice(start, start + batch_size)
            weights = distribution[batch].astype(np.float32)
            products = [values[left, batch] * values[right, batch] for values in (means, spins)]
            rows = np.concatenate([*products, np.ones_like(weights)[None]])
            sums += rows @ (rows[pair_count:] * weights).T
        return sums

    return reduce(np.add, thread_pool.map(sum_batches, range(thread_pool.size)))


def _estimate_spectral_radius(matrix: Floats) -> float:
    """Gelfand's formula, with the 32nd power."""
    scale = np.abs(matrix).sum(axis=1).max()
    return float(scale * np.abs(np.linalg.matrix_power(matrix / scale, 32)).max() ** (1 / 32))
