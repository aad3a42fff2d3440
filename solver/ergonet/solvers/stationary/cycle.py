"""One aggregation-disaggregation cycle, whose fixed point is the stationary distribution.

A cycle multiplies each aggregate's conditional distribution by P, solves the coarse chain by GTH
elimination, and recombines. Nothing is subtracted, so small entries are as accurate as large ones.
Iterates are logarithms, scaled so that the total flux of non-dominant transitions is 1.
"""

from dataclasses import dataclass

import numpy as np

from ...arrays import EPSILON, LOG_TINY, Floats
from ...linalg.arithmetic import DOUBLE_PRECISION, Arithmetic, LogArithmetic
from ...linalg.gth import compute_log_stationary
from ...linalg.partition import Partition
from ...operators.base import (
    AggregableOperator,
    DominantTransitions,
    PartitionedProduct,
    PartitionedResult,
)
from ..monitor import ProgressMonitor
from .moments import MomentPreconditioner
from .splitting import DominantSplitting

_LOG_MARGIN = 60.0  # The regularisation does not affect a logarithm that is this far above it.


@dataclass(frozen=True, eq=False)
class CycleParameters:
    """What a cycle depends on besides its partition.

    Attributes
    ----------
    operator, monitor
        The chain, and the counter of its products.
    dominant
        The splitting P = D + R, if the cycle uses it.
    log_range, log_perturbation
        Every state also jumps to each state t with the probability
        exp(``log_perturbation[t]`` − `log_range`). This regularisation keeps all numbers in range;
        the caller measures its effect by changing `log_perturbation`.
    preconditioner
        Accelerates Newton's method while there is one aggregate.
    is_preconditioned
        False once a preconditioner has caused a failure.
    """

    operator: AggregableOperator
    dominant: DominantTransitions | None
    log_range: float
    monitor: ProgressMonitor
    preconditioner: MomentPreconditioner | None = None
    log_perturbation: Floats | float = 0.0
    is_preconditioned: bool = True


@dataclass(frozen=True, eq=False)
class CycleResult:
    """A cycle's output, and the intermediate values that its derivative requires.

    Attributes
    ----------
    product
        The partitioned product of the conditional distributions.
    log_coarse_matrix, log_weights
        The coarse chain, and its stationary distribution.
    log_total_flux, log_min_flux
        The total flux of the input with those weights, and the least flux out of any state.
    log_rescaled_input
        That input, divided by its total flux.
    log_output
        The next iterate.
    """

    product: PartitionedResult
    log_coarse_matrix: Floats
    log_weights: Floats
    log_total_flux: float
    log_min_flux: float
    log_rescaled_input: Floats
    log_output: Floats


class AggregationCycle:
    """The cycle for one partition. All methods are collective.

    Attributes
    ----------
    log_jump_probability
        For each state, the log probability of a non-dominant transition; 0 without a splitting.
    """

    def __init__(self, parameters: CycleParameters, partition: Partition) -> None:
        operator, log_range = parameters.operator, parameters.log_range
        self.parameters, self.partition = parameters, partition
        self.operator, self.comm, self.monitor = operator, operator.comm, parameters.monitor
        self.arithmetic: Arithmetic = DOUBLE_PRECISION
        if log_range > -LOG_TINY:
            self.arithmetic = LogArithmetic(log_range)
        self.may_depend_on_regularization = operator.min_log_probability < _LOG_MARGIN - log_range
        self._log_regularization = parameters.log_perturbation - log_range
        self._log_coarse_regularization = self._compute_log_masses(
            self._log_regularization + operator.layout.create_full(0.0)
        )
        self.splitting = None
        self.log_jump_probability: Floats | float = 0.0
        if parameters.dominant:
            log_leakage = np.logaddexp.reduce(self._log_coarse_regularization)
            self.splitting = DominantSplitting(parameters.dominant, log_leakage, operator.layout)
            self.log_jump_probability = self.splitting.log_remainder
        self._product = self._prepare_product(self.arithmetic)
        self._second_products: dict[Arithmetic, PartitionedProduct] = {}

    def __call__(self, log_iterate: Floats) -> CycleResult:
        encode, decode = self.arithmetic.encode_logs, self.arithmetic.decode_logs
        layout, log_range = self.operator.layout, self.parameters.log_range
        log_masses = self._compute_log_masses(log_iterate)
        operands = log_iterate, self.partition.prolong(log_masses)
        product = self._product(layout.map(lambda x, mass: encode(x - mass), *operands))
        log_coarse = np.logaddexp(decode(product.coarse_matrix), self._log_coarse_regularization)
        log_weights = compute_log_stationary(log_coarse)
        log_output = layout.map(decode, product.combine_blocks(encode(log_weights)))
        if layout.max(np.negative, log_output) > log_range - _LOG_MARGIN:
            log_output = layout.map(
                np.logaddexp, log_output, self._log_regularization, out=log_output
            )
        self.monitor.record_product()
        log_total = layout.logsumexp(np.positive, log_output)
        log_output -= log_total
        if self.splitting:
            flux = layout.map(encode, log_output, out=log_output)
            log_output = layout.map(
                decode, self.splitting.solve(flux, self.arithmetic.is_log), out=flux
            )
        log_minimum = -layout.max(lambda y, jump: -y - jump, log_output, self.log_jump_probability)
        log_minimum = max(log_total + log_minimum, -log_range)
        log_scales = self.partition.prolong(log_weights - log_masses - log_total)
        log_rescaled = layout.map(np.add, log_iterate, log_scales)
        return CycleResult(
            product, log_coarse, log_weights, log_total, log_minimum, log_rescaled, log_output
        )

    def get_second_product(self, arithmetic: Arithmetic) -> PartitionedProduct:
        """Return a product whose use leaves that of the last `CycleResult` valid."""
        if arithmetic not in self._second_products:
            self._second_products.clear()  # Free the other's memory first.
            self._second_products[arithmetic] = self._prepare_product(arithmetic)
        return self._second_products[arithmetic]

    def normalize_flux(self, log_iterate: Floats) -> Floats:
        """Return `log_iterate`, scaled to a total flux of 1."""
        return log_iterate - self.operator.layout.logsumexp(
            np.add, log_iterate, self.log_jump_probability
        )

    def estimate_rounding_noise(self, result: CycleResult) -> float:
        """Return how much rounding alone changed an entry of the log iterate in `result`."""
        magnitude = max(-result.log_min_flux, -result.log_total_flux)
        if self.partition.count > 1:  # The logarithms of the coarse matrix are rounded too.
            coarse_range = min(-self.operator.min_log_probability, self.parameters.log_range)
            magnitude = max(magnitude, coarse_range)
        return 4 * EPSILON * (magnitude + 10)

    def _prepare_product(self, arithmetic: Arithmetic) -> PartitionedProduct:
        product = self.operator.prepare_partitioned_product(
            self.partition, arithmetic, exclude_dominant=self.splitting is not None
        )
        if self.splitting:
            return self.splitting.add_dominant_flows(product, self.partition, arithmetic)
        return product

    def _compute_log_masses(self, log_vector: Floats) -> Floats:
        if self.partition.count == 1:
            return np.array([self.operator.layout.logsumexp(np.positive, log_vector)])
        return self.comm.logsumexp(self.partition.compute_log_sums(log_vector))
