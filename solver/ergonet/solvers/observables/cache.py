"""The observables of a distribution, computed for each independent component and cached."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from ...arrays import Floats
from ...errors import TooLarge
from ...model.distributions import Distribution
from ...model.network import Network
from ...model.patterns import parse_patterns
from ...model.validation import parse_choice, parse_integer
from ...notebook import HtmlReprMixin
from ...operators.registry import DEVICES
from ...runtime.communicator import Communicator
from ...runtime.cuda import select_device
from ..monitor import ProgressCallback, ProgressMonitor

if TYPE_CHECKING:
    from .expectations import Estimate

MAX_LAG = 10**9
SCALARS = ("entropy", "entropy_rate", "mutual_information", "entropy_production")


@dataclass(frozen=True, eq=False)
class Observables(HtmlReprMixin):
    """The result of `Law.observables`.

    Attributes
    ----------
    entropy, entropy_rate, mutual_information, entropy_production
        The results of the methods of `Law` with these names.
    entropy_error, entropy_rate_error, mutual_information_error, entropy_production_error
        Their absolute errors.
    correlation, covariance
        The matrices at equal times.
    lag, lagged_correlation, lagged_covariance
        A number of steps, and the matrices at that lag.
    correlation_error
        The absolute error of any entry of the four matrices.
    patterns, mean_overlaps
        The patterns as rows of ±1, and the mean overlap with each; or None.
    """

    entropy: float
    entropy_error: float
    entropy_rate: float
    entropy_rate_error: float
    mutual_information: float
    mutual_information_error: float
    entropy_production: float
    entropy_production_error: float
    correlation: Floats
    covariance: Floats
    lag: int
    lagged_correlation: Floats
    lagged_covariance: Floats
    correlation_error: float
    patterns: Floats | None = None
    mean_overlaps: Floats | None = None


def check_observables(
    network: Network, lag: int = 1, patterns: Any = None
) -> tuple[int, Floats | None]:
    """Return the validated arguments of `Law.observables`, to detect errors before a solve.

    Parameters
    ----------
    network
        The network.
    lag, patterns
        As for `Law.observables`.
    """
    return parse_lag(lag), None if patterns is None else parse_patterns(patterns, network.names)


def parse_lag(lag: Any) -> int:
    step_count = parse_integer(lag, "lag", 0)
    if step_count > MAX_LAG:
        raise TooLarge(f"lag must be at most {MAX_LAG:,}, not {step_count:,}")
    return step_count


class ObservableCache:
    """Observables with their absolute errors. Only matrix-vector products communicate."""

    def __init__(
        self,
        network: Network,
        distribution: Distribution,
        error: float,
        is_truncated: bool,
        device: str,
    ) -> None:
        from .expectations import create_evaluators

        self.network = network
        self.device = parse_choice(device, "device", DEVICES)
        if self.device == "cuda":
            select_device(Communicator())
        xp = Communicator(device=self.device).xp
        self.components = create_evaluators(network, distribution, error, is_truncated, xp)
        self.evaluators = [evaluator for _, evaluator in self.components]
        self._results: dict[tuple[Any, ...], Any] = {}

    @cached_property
    def entropy(self) -> Estimate:
        from .entropies import compute_entropy

        return _sum_estimates([compute_entropy(evaluator) for evaluator in self.evaluators])

    @cached_property
    def entropy_rate(self) -> Estimate:
        from .entropies import compute_entropy_rate

        return compute_entropy_rate(self.evaluators)

    @property
    def mutual_information(self) -> Estimate:
        (entropy, entropy_error), (rate, rate_error) = self.entropy, self.entropy_rate
        return _round_to_zero(entropy - rate, entropy_error + rate_error)

    def compute_entropy_production(self, comm: Any, progress: ProgressCallback = None) -> Estimate:
        from .entropies import compute_production_by_products, compute_production_locally

        estimates = []
        for index, evaluator in enumerate(self.evaluators):
            compute = partial(compute_production_locally, evaluator)
            estimates.append(self._get_or_compute(("local entropy production", index), compute))
        if (math.inf, 0.0) in estimates:
            return math.inf, 0.0
        monitor = ProgressMonitor(progress, "entropy production")
        for index, evaluator in enumerate(self.evaluators):
            if estimates[index] is None:
                solve = partial(compute_production_by_products, evaluator, monitor=monitor)
                estimates[index] = self._get_or_solve(("entropy production", index), solve, comm)
        return _round_to_zero(*_sum_estimates(estimates))

    def compute_covariance(
        self, lag: int, comm: Any, progress: ProgressCallback = None
    ) -> tuple[Floats, float]:
        from .covariances import compute_covariance_by_products, compute_covariance_locally

        matrix, error = np.zeros((self.network.size, self.network.size)), 0.0
        for index, (units, evaluator) in enumerate(self.components):
            compute = partial(compute_covariance_locally, evaluator, lag)
            estimate = self._get_or_compute(("local covariance", index, lag), compute)
            if estimate is None:
                monitor = ProgressMonitor(progress, "lagged correlations")
                solve = partial(compute_covariance_by_products, evaluator, lag, monitor=monitor)
                estimate = self._get_or_solve(("covariance", index, lag), solve, comm)
            block, block_error = estimate
            matrix[np.ix_(units, units)] = block
            error = max(error, block_error)
        return matrix / 4 if self.network.coding == "01" else matrix, error

    def _get_or_compute(self, key: tuple[Any, ...], compute: Callable[[], Any]) -> Any:
        if key not in self._results:
            self._results[key] = compute()
        return self._results[key]

    def _get_or_solve(
        self, key: tuple[Any, ...], solve: Callable[[Communicator], Any], comm: Any
    ) -> Any:
        """Return the result for `key`, calling `solve` unless all ranks cached it. Collective."""
        from ...planning import validate_collective_call
        from ...runtime.threads import limit_blas_to_one_thread

        comm = validate_collective_call(self.network, comm, self.device, *key)
        # A rank that cached the result on another communicator must still take part.
        if not all(comm.allgather_object(key in self._results)):
            with limit_blas_to_one_thread():
                self._results[key] = solve(comm)
        return self._results[key]


def _sum_estimates(estimates: list[Estimate]) -> Estimate:
    values, errors = zip(*estimates, strict=True)
    return math.fsum(values), math.fsum(errors)


def _round_to_zero(value: float, error: float) -> Estimate:
    """Replace a value without a significant digit by 0, with its upper bound as the error."""
    if value == math.inf:
        return value, 0.0
    return (value, error) if value > error else (0.0, max(value, 0.0) + error)
