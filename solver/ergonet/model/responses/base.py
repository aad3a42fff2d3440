"""Response functions: a unit with scaled field v = βu is +1 with probability (1 + g(v))/2.

Each is defined once, by the logarithms of its two tails and by g itself, and serves both the
stochastic and the analog network.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, SupportsIndex

import numpy as np

from ...arrays import Floats, compute_log, move_like, move_to_host
from ...errors import InputError

Curve = Callable[[Floats], Floats]
CUSTOM = "custom"  # The name of a response that a name cannot reconstruct.


@dataclass(frozen=True, eq=False)
class Response:
    """The probability that a redrawn unit is +1, as a function of its scaled field v = βu.

    Attributes
    ----------
    name
        The name that results files store.
    log_up, log_down
        The log probabilities of +1 and −1. Neither is derived from the other, since 1 − p loses
        the rare flips that determine the stationary distribution at low noise.
    mean
        g(v), the mean of the redrawn unit.
    gain
        The maximum slope of g, or None unless g is known to be smooth and strictly increasing.
    odd
        Whether g(−v) = −g(v), with the maximum slope at 0.
    edges
        The scaled fields at which a tail reaches zero. Nearby fields are rounded to them.
    positive
        Whether both tails are known to be positive everywhere, however small.
    log_resolution
        For each tail, up and down, the logarithm of the absolute error with which it is computed.
    tanh_rate
        c if g(v) = tanh(cv), the family whose symmetric networks have a closed form.
    """

    name: str
    log_up: Curve = field(repr=False)
    log_down: Curve = field(repr=False)
    mean: Curve = field(repr=False)
    gain: float | None = None
    odd: bool = False
    edges: tuple[float, ...] = ()
    positive: bool = False
    log_resolution: tuple[float, float] = (-math.inf, -math.inf)
    tanh_rate: float | None = None

    def compute_log_tails(self, scaled_fields: Floats) -> tuple[Floats, Floats]:
        """Return `log_down` and `log_up` at `scaled_fields`; for tanh they share most terms."""
        if self.tanh_rate:
            return _compute_logistic_log_tails(2 * self.tanh_rate * scaled_fields)
        if BUILT_IN.get(self.name) is self:
            return self.log_down(scaled_fields), self.log_up(scaled_fields)
        host_fields = move_to_host(scaled_fields)  # Custom functions need not accept GPU arrays.
        log_down, log_up = self.log_down(host_fields), self.log_up(host_fields)
        return move_like(log_down, scaled_fields), move_like(log_up, scaled_fields)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """Pickle a built-in response by name, as the solvers recognise it by identity."""
        for name, response in BUILT_IN.items():
            if response is self:
                return _get_built_in, (name,)
        return super().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Response:
        return self  # immutable


def is_piecewise_monotone(response: Response) -> bool:
    """Return whether g is known to be nondecreasing, except for jumps at its edges."""
    return response.name != CUSTOM or response.gain is not None


def _get_built_in(name: str) -> Response:
    return BUILT_IN[name]


def _compute_logistic_log_tails(log_odds: Floats) -> tuple[Floats, Floats]:
    log_normalizer = np.log1p(np.exp(-np.abs(log_odds)))
    return -np.maximum(log_odds, 0) - log_normalizer, np.minimum(log_odds, 0) - log_normalizer


def _create_odd_response(name: str, log_up: Curve, mean: Curve, **attributes: Any) -> Response:
    return Response(
        name, log_up, partial(_evaluate_reflected, log_up), mean, odd=True, **attributes
    )


def _evaluate_reflected(curve: Curve, v: Floats) -> Floats:
    return curve(-v)


def _create_tanh_response(name: str, rate: float) -> Response:
    return _create_odd_response(
        name,
        lambda v: _compute_logistic_log_tails(2 * rate * v)[1],
        lambda v: np.tanh(rate * v),
        gain=rate,
        positive=True,
        tanh_rate=rate,
    )


def _evaluate_laplace_log_up(v: Floats) -> Floats:
    return np.where(v < 0, v - math.log(2), np.log1p(-0.5 * np.exp(-np.abs(v))))


def _evaluate_gaussian_log_up(v: Floats) -> Floats:
    from scipy.special import log_ndtr

    return log_ndtr(v)


def _evaluate_gaussian_mean(v: Floats) -> Floats:
    from scipy.special import erf

    return erf(v / math.sqrt(2))


def _evaluate_arctan_log_up(v: Floats) -> Floats:
    smaller_tail = np.arctan2(1, np.pi / 2 * np.abs(v)) / np.pi
    return np.where(v < 0, np.log(smaller_tail), np.log1p(-smaller_tail))


def plateau(delta: float = 0.1) -> Response:
    """Return Zaharie's plateau response: ±1 within `delta` of v = ±1, and tanh v elsewhere.

    Parameters
    ----------
    delta
        The half-width of the plateaus, in (0, 1).
    """
    if not 0 < delta < 1:
        raise InputError(f"the plateau's half-width must be in (0, 1), not {delta!r}")
    low, high = 1 - delta, 1 + delta
    return _create_odd_response(
        f"plateau:{float(delta)!r}",
        partial(_evaluate_plateau, "log_up", low, high),
        partial(_evaluate_plateau, "mean", low, high),
        edges=(-high, -low, low, high),
    )


def _evaluate_plateau(curve_name: str, low: float, high: float, v: Floats) -> Floats:
    """Return that curve of `SIGN` where `low` ≤ |v| ≤ `high`, and that of `TANH` elsewhere."""
    is_flat = (low <= np.abs(v)) & (np.abs(v) <= high)
    return np.where(is_flat, getattr(SIGN, curve_name)(v), getattr(TANH, curve_name)(v))


TANH = _create_tanh_response("tanh", 1.0)
SIGN = _create_odd_response("sign", lambda v: compute_log((1 + np.sign(v)) / 2), np.sign)
_SMOOTH_RESPONSES = (  # name, log_up, mean, gain
    ("laplace", _evaluate_laplace_log_up, lambda v: -np.sign(v) * np.expm1(-np.abs(v)), 1.0),
    ("gaussian", _evaluate_gaussian_log_up, _evaluate_gaussian_mean, math.sqrt(2 / math.pi)),
    ("arctan", _evaluate_arctan_log_up, lambda v: 2 / np.pi * np.arctan(np.pi / 2 * v), 1.0),
)
BUILT_IN = {
    "tanh": TANH,
    "logistic": _create_tanh_response("logistic", 0.5),
    **{
        name: _create_odd_response(name, log_up, mean, gain=gain, positive=True)
        for name, log_up, mean, gain in _SMOOTH_RESPONSES
    },
    "linear": _create_odd_response(
        "linear",
        lambda v: compute_log((1 + np.clip(v, -1, 1)) / 2),
        lambda v: np.clip(v, -1, 1),
        edges=(-1.0, 1.0),
    ),
    "sign": SIGN,
    "plateau": plateau(),
}
