"""The valid range of the relative tolerance."""

from numbers import Real
from typing import Any

from .errors import ConvergenceError, InputError

MIN_TOL = 1e-12


def check_tolerance(tol: Any, method: str = "auto") -> None:
    """Raise `InputError` if a solve would reject this tolerance.

    Parameters
    ----------
    tol, method
        As for `stationary`.
    """
    low, high = (1e-100, 0.1) if method == "truncated" else (MIN_TOL, 1e-2)
    if not isinstance(tol, Real) or not low <= float(tol) <= high:
        raise InputError(f"tol must be between {low:g} and {high:g}, not {tol!r}")


def create_direct_method_error(method: str, error: float, tol: float) -> ConvergenceError:
    return ConvergenceError(
        f"the {method} method has a relative error of {error:.1g} for this network, above "
        f"tol={tol:g}; increase tol, or use method='auto'"
    )
