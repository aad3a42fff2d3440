"""Responses from a name, a noise distribution, or two custom tails.

Curves are instances or partial applications of module-level definitions, because closures cannot
be pickled.
"""

import copyreg
import io
import math
import pickle
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ...arrays import Floats, compute_log
from ...errors import InputError
from ..validation import parse_choice, parse_real_array
from .base import BUILT_IN, CUSTOM, Curve, Response, plateau

# A tail that drops to zero from below these values has underflowed, or cancelled in 1 − p.
_LOG_UNDERFLOW_LIMIT = -650.0
_LOG_CANCELLATION_LIMIT = -25.0
_EDGE_REFINEMENTS = 14  # Each divides the interval that contains the edge by 16.
# A scaled field that is rounded to this far below an atom of discrete noise has reached it.
_ATOM_TOLERANCE = 1e-11


def parse_response(response: Any) -> Response:
    """Return the `Response` for any value of the parameter `response` of `Network`."""
    if isinstance(response, Response):
        return response
    if isinstance(response, str):
        return _parse_response_name(response)
    if hasattr(response, "logcdf"):
        return _create_noise_response(response)
    if isinstance(response, tuple | list) and len(response) == 2 and all(map(callable, response)):
        return from_tails(*response)
    raise InputError(
        "response must be a name, a scipy.stats distribution or a pair of functions "
        f"(the probabilities of +1 and of −1), not {type(response).__name__}"
    )


def from_tails(up: Curve, down: Curve, *, log: bool = False, gain: float | None = None) -> Response:
    """Return a custom response. It can be pickled if `up` and `down` can.

    Parameters
    ----------
    up, down
        The probabilities of +1 and of −1, as functions of an array of scaled fields βu.
    log
        Whether the functions return logarithms. Otherwise, a result that depends on probabilities
        below 1e-300 raises `ConvergenceError`.
    gain
        The maximum slope of up − down. Supply it only if that is smooth and strictly increasing.
    """
    if gain is not None and not 0 < gain < math.inf:
        raise InputError(f"gain must be positive and finite, not {gain!r}")
    log_up, log_down = (partial(_evaluate_log_tail, tail, log) for tail in (up, down))
    return _create_response(CUSTOM, log_up, log_down, gain=gain)


def get_stored_response(name: str) -> Response:
    """Return the response that a results file names. Custom functions are not stored."""
    if name != CUSTOM:
        return parse_response(name)
    return Response(CUSTOM, _raise_not_stored, _raise_not_stored, _raise_not_stored)


def _raise_not_stored(scaled_fields: Floats) -> Floats:
    raise InputError(
        "a custom response is not stored with the results; "
        "restore it with network.replace(response=...)"
    )


def _evaluate_log_tail(tail: Curve, is_log: bool, scaled_fields: Floats) -> Floats:
    with np.errstate(all="ignore"):
        values = parse_real_array(tail(scaled_fields), "the tails")
        values = np.broadcast_to(values, scaled_fields.shape)
        return values if is_log else compute_log(values)


def _evaluate_clamped(log_tail: Curve, minimum: float, scaled_fields: Floats) -> Floats:
    return np.maximum(log_tail(scaled_fields), minimum)


def _evaluate_mean(log_up: Curve, log_down: Curve, scaled_fields: Floats) -> Floats:
    return np.exp(log_up(scaled_fields)) - np.exp(log_down(scaled_fields))


def _create_response(
    name: str, log_up: Curve, log_down: Curve, gain: float | None, edges: tuple[float, ...] = ()
) -> Response:
    up_edge, up_resolution = _find_tail_end(log_up, -1)
    down_edge, down_resolution = _find_tail_end(log_down, 1)
    # With known edges the zeros are exact. Otherwise a zero is a value below the resolution.
    return Response(
        name,
        partial(_evaluate_clamped, log_up, -np.inf if edges else up_resolution),
        partial(_evaluate_clamped, log_down, -np.inf if edges else down_resolution),
        partial(_evaluate_mean, log_up, log_down),
        gain=gain,
        edges=edges or tuple(edge for edge in (up_edge, down_edge) if edge is not None),
        log_resolution=(up_resolution, down_resolution),
    )


def _find_tail_end(log_tail: Curve, direction: int) -> tuple[float | None, float]:
    """Follow a tail towards `direction` · ∞, and return its edge and its log resolution.

    A computed zero may be exact, or due to underflow or to cancellation in 1 − p. At low noise the
    difference determines the stationary distribution. An exact zero gives the scaled field at which
    it begins, and −∞; the others give None, and the log of the smallest nonzero value.
    """
    magnitudes = np.geomspace(1e-6, 1e12, 100)
    grid = direction * np.concatenate([-magnitudes[::-1], [0], magnitudes])
    for _ in range(_EDGE_REFINEMENTS):
        is_nonzero = log_tail(grid) > -np.inf
        drops = np.flatnonzero(is_nonzero[:-1] & ~is_nonzero[1:])
        if not drops.size:
            return None, -np.inf
        last_nonzero, first_zero = grid[drops[0] : drops[0] + 2]
        grid = np.linspace(last_nonzero, first_zero, 17)
    step = direction * 1e-10 * (1 + abs(last_nonzero))
    log_last, log_previous = log_tail(np.array([last_nonzero, last_nonzero - step]))
    # After cancellation the last value is locally constant, whereas at an edge it still decreases.
    has_cancelled = log_last < _LOG_CANCELLATION_LIMIT and log_previous == log_last
    if has_cancelled or log_last < _LOG_UNDERFLOW_LIMIT:
        return None, float(max(log_last, -1e200))
    return float(first_zero) if abs(first_zero) > 1e-20 else None, -np.inf


def _parse_response_name(text: str) -> Response:
    """Parse ``tanh``, ``plateau:0.2`` or ``scipy:t:3,0,2`` (shapes, then location and scale)."""
    name, _, suffix = text.partition(":")
    name = parse_choice(name, "response", [*BUILT_IN, "scipy"])
    if name == "scipy":
        from scipy import stats

        family, _, argument_text = suffix.partition(":")
        if not isinstance(getattr(stats, family, None), stats.rv_continuous):
            raise InputError(f"scipy.stats has no continuous distribution {family!r}")
        tokens = argument_text.split(",") if argument_text else []
        arguments = parse_real_array(tokens, f"the arguments in {text}")
        return _create_noise_response(getattr(stats, family), *arguments)
    if name == "plateau" and suffix:
        return plateau(float(parse_real_array(suffix, "the plateau's half-width")))
    if suffix:
        raise InputError(f"the response {name} takes no arguments, but got {suffix!r}")
    return BUILT_IN[name]


def _create_noise_response(noise: Any, *arguments: float) -> Response:
    """A unit becomes +1 if the noise is at most its scaled field."""
    from scipy import stats

    if isinstance(noise, stats.rv_continuous | stats.rv_discrete):
        try:
            noise = noise(*arguments)
        except TypeError:
            shapes = f"{noise.shapes}, " if noise.shapes else ""
            raise InputError(
                f"the distribution {noise.name} takes the arguments ({shapes}[location, scale])"
            ) from None
    support = np.array(noise.support(), dtype=float)
    if support.shape != (2,) or np.isnan(support).any():
        raise InputError("the noise must be one distribution, with valid arguments")
    is_discrete = hasattr(noise, "pmf") and noise.pmf(noise.median()) > 0
    offset = _ATOM_TOLERANCE if is_discrete else 0.0
    return _create_response(
        _format_noise_name(noise),
        _NoiseTail(noise, "logcdf", offset),
        _NoiseTail(noise, "logsf" if hasattr(noise, "logsf") else "logccdf", offset),
        gain=_compute_max_slope(noise) if np.isinf(support).all() and not is_discrete else None,
        edges=tuple(support[np.isfinite(support)]),
    )


@dataclass(frozen=True, eq=False)
class _NoiseTail:
    """A `method` of `noise`, evaluated at a relative `offset` above the scaled fields."""

    noise: Any
    method: str
    offset: float

    def __call__(self, scaled_fields: Floats) -> Floats:
        with np.errstate(all="ignore"):
            shifted = scaled_fields + self.offset * (1 + abs(scaled_fields))
            return getattr(self.noise, self.method)(shifted)

    def __getstate__(self) -> bytes:
        """SciPy 1.18 unpickles any ``stats.Normal`` as the standard normal, through its __new__."""
        from scipy import stats

        stream = io.BytesIO()
        pickler = pickle.Pickler(stream)
        pickler.dispatch_table = {**copyreg.dispatch_table, stats.Normal: _reduce_without_new}
        pickler.dump(vars(self))
        return stream.getvalue()

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(pickle.loads(state))


def _reduce_without_new(instance: Any) -> Any:
    return object.__new__, (type(instance),), vars(instance)


def _format_noise_name(noise: Any) -> str:
    """Return the text that `_parse_response_name` maps to this distribution, or `CUSTOM`."""
    from scipy import stats

    family = getattr(noise, "dist", noise)
    standard = getattr(stats, getattr(family, "name", ""), None)
    if not isinstance(standard, stats.rv_continuous) or type(family) is not type(standard):
        return CUSTOM
    keys = [*(family.shapes or "").replace(",", " ").split(), "loc", "scale"]
    values = {"loc": 0, "scale": 1} | dict(zip(keys, noise.args, strict=False)) | noise.kwds
    return f"scipy:{family.name}:" + ",".join(repr(float(values[key])) for key in keys)


def _compute_max_slope(noise: Any) -> float | None:
    """Return twice the maximum density, or None if the density has a zero or a pole."""
    from scipy.optimize import minimize_scalar

    quantile = noise.ppf if hasattr(noise, "ppf") else noise.icdf
    grid = quantile(np.linspace(0, 1, 2049)[1:-1])
    with np.errstate(all="ignore"):
        density = noise.pdf(grid)
        if not (np.isfinite(density) & (density > 0)).all():
            return None
        peak_index = int(np.clip(density.argmax(), 1, grid.size - 2))
        low, high = grid[peak_index - 1], grid[peak_index + 1]
        optimum = minimize_scalar(
            lambda v: -noise.pdf(v), bounds=(low, high), options={"xatol": 1e-10 * (high - low)}
        )
    max_density = max(-optimum.fun, density.max())
    return 2 * float(max_density) if max_density < 2 * density.max() else None
