"""Activation functions: responses rescaled to a maximum slope of 1."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ..arrays import EPSILON, Floats
from ..errors import InputError
from ..model.responses.base import BUILT_IN, Curve, Response
from ..model.responses.parsing import parse_response

TANH, SIGMOID, LAPLACE, ARCTAN, GAUSSIAN = range(5)  # values of `Activation.kernel_code`


@dataclass(frozen=True, eq=False)
class Activation:
    """A smooth, increasing σ with values in [`lower_bound`, 1]. A unit applies σ(gain · field).

    `kernel_code` selects σ in the compiled kernels, and is None if they do not implement it.
    """

    name: str
    function: Curve
    lower_bound: float = -1.0
    kernel_code: int | None = None

    @cached_property
    def is_odd(self) -> bool:
        points = np.geomspace(1e-3, 30, 24)
        return bool(np.abs(self.function(points) + self.function(-points)).max() < 1e-14)

    def compute_slope(self, scaled_fields: Floats) -> Floats:
        """Return σ′ at `scaled_fields`, by central differences if there is no closed form."""
        if self.kernel_code is not None:
            return _SLOPES[self.kernel_code](np.abs(scaled_fields))
        step = 1e-5 * (1 + np.abs(scaled_fields))
        difference = self.function(scaled_fields + step) - self.function(scaled_fields - step)
        return np.maximum(difference, 0) / (2 * step)

    def integrate_inverse(self, states: Floats) -> Floats:
        """Return G(x), the integral of σ⁻¹ from 0 to x, for each x in `states`."""
        if self.kernel_code is None:
            return self._interpolated_integral(states)
        return _INTEGRALS[self.kernel_code](np.minimum(np.abs(states), 1 - EPSILON / 2))

    @cached_property
    def _interpolated_integral(self) -> Curve:
        """G from integrating u dσ(u) by parts, interpolated with the known derivative G′ = u."""
        from scipy.integrate import cumulative_simpson
        from scipy.interpolate import CubicHermiteSpline

        grid = np.linspace(-20, 20, 40001)
        origin = grid.size // 2
        fields = np.sinh(grid)
        states = self.function(fields)
        integrand = states * np.cosh(grid)
        left = -cumulative_simpson(integrand[origin::-1], dx=1e-3, initial=0)
        right = cumulative_simpson(integrand[origin:], dx=1e-3, initial=0)
        values = states * fields - np.concatenate([left[:0:-1], right])
        is_knot = np.diff(np.maximum.accumulate(states), prepend=states[0]) > 1e-13
        spline = CubicHermiteSpline(states[is_knot], values[is_knot], fields[is_knot])
        return lambda x: spline(np.clip(x, spline.x[0], spline.x[-1])) - spline(0.0)


def parse_activation(activation: Any) -> Activation:
    """Convert `activation`, a response or ``"sigmoid"`` (range 0 to 1), to an `Activation`."""
    if isinstance(activation, str) and activation.strip().lower() == "sigmoid":
        log_logistic = BUILT_IN["logistic"].log_up
        return Activation("sigmoid", lambda v: np.exp(log_logistic(4 * v)), 0.0, SIGMOID)
    response = parse_response(activation)
    gain = response.gain
    if gain is None:
        raise InputError(f"activation must be smooth and increasing, but {response.name} is not")
    function = response.mean if gain == 1 else lambda v: response.mean(v / gain)
    return Activation(response.name, function, kernel_code=_KERNEL_CODES.get(response))


def _integrate_gaussian_inverse(x: Floats) -> Floats:
    from scipy.special import erfinv

    return -2 / math.pi * np.expm1(-np.square(erfinv(x)))


_KERNEL_CODES: dict[Response, int] = {
    BUILT_IN["tanh"]: TANH,
    BUILT_IN["logistic"]: TANH,
    BUILT_IN["laplace"]: LAPLACE,
    BUILT_IN["arctan"]: ARCTAN,
    BUILT_IN["gaussian"]: GAUSSIAN,
}
# The functions in both tables take absolute values.
_SLOPES: dict[int, Callable[[Floats], Floats]] = {
    TANH: lambda v: np.square(2 * np.exp(-v) / (1 + np.exp(-2 * v))),
    SIGMOID: lambda v: _SLOPES[TANH](2 * v),
    LAPLACE: lambda v: np.exp(-v),
    ARCTAN: lambda v: np.hypot(1, math.pi / 2 * v) ** -2,
    GAUSSIAN: lambda v: np.exp(-math.pi / 4 * np.square(np.minimum(v, 100))),
}
_INTEGRALS: dict[int, Callable[[Floats], Floats]] = {
    TANH: lambda x: ((1 + x) * np.log(1 + x) + (1 - x) * np.log(1 - x)) / 2,
    SIGMOID: lambda x: (x * np.log(np.maximum(x, 1e-300)) + (1 - x) * np.log1p(-x)) / 4,
    LAPLACE: lambda x: (1 - x) * np.log1p(-x) + x,
    ARCTAN: lambda x: -4 / math.pi**2 * np.log(np.cos(math.pi / 2 * x)),
    GAUSSIAN: _integrate_gaussian_inverse,
}
