"""The public result of a solve for a distribution."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ...arrays import Floats
from ...errors import ConvergenceError, InputError
from ...model.distributions import Distribution
from ...model.labelled_states import parse_state
from ...model.network import Network
from ...model.patterns import parse_patterns
from ...model.states import state_text
from ...model.validation import parse_choice, parse_integer
from ...notebook import HtmlReprMixin, get_public_fields
from ..monitor import ProgressCallback
from ..observables.cache import SCALARS, ObservableCache, Observables, check_observables, parse_lag

_MAX_REPR_UNITS = 60


@dataclass(frozen=True, eq=False, repr=False)
class Law(HtmlReprMixin):
    """The stationary distribution of a network. Only methods that take `comm` communicate.

    Observables are computed on first use, and cached. Entropies are in nats.

    Attributes
    ----------
    network
        The network.
    distribution
        The probabilities, in the storage form that the method produced.
    error
        An estimate of the largest relative error of any probability above 1e-280.
    method
        The method; for independent components, their methods joined by ``+``.
    solver
        ``"slepc"``, ``"scipy"`` or ``"cupy"`` for the eigensolver inside the aggregation, ``"gth"``
        for elimination, ``"none"`` for a closed form.
    steps
        The number of matrix-vector products of the solve.
    norm
        ``"relative"``, or ``"l1"`` for a truncated distribution, whose `error` bounds the sum of
        all absolute errors instead.
    time
        For a transient distribution from `evolve`, the number of steps since its start.
    device
        The device of the solve and of the observables. It is ``"cpu"`` after loading or
        unpickling; ``dataclasses.replace(law, device="cuda")`` changes it.
    """

    network: Network
    distribution: Distribution
    error: float
    method: str
    solver: str
    steps: int = 0
    norm: str = "relative"
    time: float | None = None
    device: str = "cpu"

    @cached_property
    def mean(self) -> Floats:
        """Each unit's mean, in the network's coding."""
        down, up = self.distribution.compute_marginals()
        return up if self.network.coding == "01" else up - down

    def probabilities(self) -> Floats:
        """Return all 2^N probabilities. Bit i of an index is set when unit i is +1."""
        return self.distribution.to_dense()

    def probability(self, state: Any) -> float:
        """Return the probability of one state.

        Parameters
        ----------
        state
            Text such as ``"+-+"``, the units' values, or an index.
        """
        return math.exp(self._compute_log_probability(state))

    def log_probability(self, state: Any) -> float:
        """Return the log probability of one state, which does not underflow in a large network.

        Parameters
        ----------
        state
            As for `probability`.

        Raises
        ------
        ConvergenceError
            If the state may be possible, but its probability was not resolved.
        """
        log_probability = self._compute_log_probability(state)
        if log_probability == -math.inf:
            if self.norm == "l1":
                raise ConvergenceError("the state was not retained, so its probability is unknown")
            if self.network.response.positive and self.time != 0:
                raise ConvergenceError("the state's probability is below 1e-280 and not resolved")
        return log_probability

    def likeliest(self, count: int = 10) -> dict[str, float]:
        """Return the most probable states, as text, with their probabilities.

        Impossible states are omitted, and any below 1e-280 may be.

        Parameters
        ----------
        count
            The maximum number of states.
        """
        top_states = self.distribution.likeliest(parse_integer(count, "count", 1))
        unit_count, coding = self.network.size, self.network.coding
        return {state_text(state, unit_count, coding): math.exp(log) for state, log in top_states}

    def overlaps(self, patterns: Any) -> dict[tuple[float, ...], float]:
        """Return the joint distribution of the overlaps ξ·y/N, in the ±1 coding.

        Parameters
        ----------
        patterns
            One pattern ξ or several, as text or as rows of values.
        """
        joint = self.distribution.compute_overlap_distribution(
            parse_patterns(patterns, self.network.names)
        )
        return {
            tuple(product / self.network.size for product in inner_products): probability
            for inner_products, probability in sorted(joint.items())
            if probability
        }

    def mean_overlaps(self, patterns: Any) -> Floats:
        """Return the mean of ξ·y/N for each pattern, in the ±1 coding.

        Parameters
        ----------
        patterns
            As for `overlaps`.
        """
        spins = 2 * self.mean - 1 if self.network.coding == "01" else self.mean
        return parse_patterns(patterns, self.network.names) @ spins / self.network.size

    def correlation(self, lag: int = 0, *, comm: Any = None) -> Floats:
        """Return the mean of y_i(t + lag) y_j(t) at ``[i, j]``, in the network's coding.

        Parameters
        ----------
        lag
            The number of steps. From 2 on, the call takes N (lag − 1) matrix-vector products, and
            is collective.
        comm
            As for `stationary`.
        """
        correlation = self.covariance(lag, comm=comm) + np.outer(self.mean, self.mean)
        return correlation.clip(0 if self.network.coding == "01" else -1, 1)

    def covariance(self, lag: int = 0, *, comm: Any = None) -> Floats:
        """Return `correlation` minus the product of the means.

        Parameters
        ----------
        lag, comm
            As for `correlation`.
        """
        return self._compute_covariance(lag, comm)[0]

    def entropy(self) -> float:
        """Return −Σ π ln π."""
        return self._cache.entropy[0]

    def entropy_rate(self) -> float:
        """Return the conditional entropy of the next state, given the current one."""
        return self._stationary_cache.entropy_rate[0]

    def mutual_information(self) -> float:
        """Return the mutual information of successive states; 0 if within `error_of` of zero."""
        return self._stationary_cache.mutual_information[0]

    def entropy_production(self, *, comm: Any = None) -> float:
        """Return the mean of ln(P(y, y')/P(y', y)) per step; 0 if within `error_of` of zero.

        It is infinite if a possible transition has an impossible reverse. Collective: it takes
        about N matrix-vector products, unless updates are sequential or g is tanh with α = 1.

        Parameters
        ----------
        comm
            As for `stationary`.
        """
        return self._stationary_cache.compute_entropy_production(comm)[0]

    def error_of(self, name: str, lag: int = 0, *, comm: Any = None) -> float:
        """Return the absolute error of an observable. Collective if its method is.

        Parameters
        ----------
        name
            ``"entropy"``, ``"entropy_rate"``, ``"mutual_information"``, ``"entropy_production"``,
            ``"correlation"`` or ``"covariance"``.
        lag, comm
            As for `correlation`.
        """
        name = parse_choice(name, "name", (*SCALARS, "correlation", "covariance"))
        if name == "entropy":
            return self._cache.entropy[1]
        if name == "entropy_production":
            return self._stationary_cache.compute_entropy_production(comm)[1]
        if name in SCALARS:
            return getattr(self._stationary_cache, name)[1]
        return self._compute_covariance(lag, comm)[1]

    def observables(
        self,
        lag: int = 1,
        patterns: Any = None,
        *,
        comm: Any = None,
        progress: ProgressCallback = None,
    ) -> Observables:
        """Return all observables with their errors, as a record that can be saved. Collective.

        Parameters
        ----------
        lag
            The number of steps of the lagged correlation and covariance.
        patterns
            As for `overlaps`, or None to omit the mean overlaps.
        comm, progress
            As for `stationary`.
        """
        cache = self._stationary_cache
        lag, patterns = check_observables(self.network, lag, patterns)
        lagged_covariance, correlation_error = cache.compute_covariance(lag, comm, progress)
        return Observables(
            *cache.entropy,
            *cache.entropy_rate,
            *cache.mutual_information,
            *cache.compute_entropy_production(comm, progress),
            correlation=self.correlation(),
            covariance=self.covariance(),
            lag=lag,
            lagged_correlation=self.correlation(lag, comm=comm),
            lagged_covariance=lagged_covariance,
            correlation_error=correlation_error,
            patterns=patterns,
            mean_overlaps=None if patterns is None else self.mean_overlaps(patterns),
        )

    def _compute_log_probability(self, state: Any) -> float:
        spins = parse_state(state, self.network.names)
        return float(self.distribution.compute_log_probabilities(spins[None])[0])

    def _compute_covariance(self, lag: int, comm: Any) -> tuple[Floats, float]:
        lag = parse_lag(lag)
        cache = self._stationary_cache if lag > 0 else self._cache
        return cache.compute_covariance(lag, comm)

    @cached_property
    def _cache(self) -> ObservableCache:
        is_truncated = self.norm == "l1"
        return ObservableCache(
            self.network, self.distribution, self.error, is_truncated, self.device
        )

    @property
    def _stationary_cache(self) -> ObservableCache:
        """`_cache`, for the observables that involve transitions."""
        if self.time is not None:
            raise InputError(f"this requires a stationary distribution, but time={self.time:g}")
        return self._cache

    def __getstate__(self) -> dict[str, Any]:
        """Omit the cache, which may be much larger than the distribution."""
        state = {name: value for name, value in vars(self).items() if name != "_cache"}
        return state | {"device": "cpu"}

    def _get_display_fields(self) -> dict[str, Any]:
        means = dict(zip(self.network.names, self.mean.round(6).tolist(), strict=True))
        fields = get_public_fields(self, excluded=["distribution", "network"])
        return {"likeliest": self.likeliest(8), "mean": means, **fields, "network": self.network}

    def __repr__(self) -> str:
        mode = ""
        for state, probability in self.likeliest(1).items():
            ellipsis = "..." if len(state) > _MAX_REPR_UNITS else ""
            mode = f"likeliest {state[:_MAX_REPR_UNITS]}{ellipsis} at {probability:.6g}, "
        return (
            f"Law({self.network.size} units, {mode}{self.norm} error={self.error:.1e}, "
            f"method={self.method!r}, solver={self.solver!r})"
        )
