"""The input of the eigensolvers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ..arrays import Complexes, Floats
from .vector import VectorLayout

Which = Literal["modulus", "rightmost", "leftmost"]


@dataclass(frozen=True, eq=False)
class Eigenproblem:
    """A request for `count` unit vectors v with ‖A v − λ v‖ < `atol`, where ‖A‖ is about 1.

    A repeated eigenvalue may be returned only once.

    Attributes
    ----------
    apply, layout, start
        The product with A, the layout of its distributed vectors, and the initial vector.
    basis_size, retained_fraction
        The dimension of the Krylov subspace, and the fraction of it that a restart retains.
    max_stalled_restarts
        The solver stops after this many restarts that gain neither a digit nor an eigenvalue.
    accept_after_restarts
        If set, SLEPc returns its best pair after about this many restarts, converged or not, and
        ARPACK after the first. The GPU solver ignores it.
    is_sufficient
        For a nonsymmetric A, SLEPc continues beyond `count` until this holds for the converged
        eigenvalues, or they fill half of the basis. It is tested only at restarts.
    tests_every_step
        Whether the GPU solver stops between restarts, as soon as the first pair converges.
    """

    apply: Callable[[Floats], Floats]
    layout: VectorLayout
    start: Floats
    which: Which
    atol: float
    count: int = 1
    basis_size: int = 20
    max_stalled_restarts: int = 100
    retained_fraction: float = 0.7
    is_symmetric: bool = False
    accept_after_restarts: int | None = None
    is_sufficient: Callable[[Complexes], bool] | None = None
    tests_every_step: bool = False


def compute_sort_key(values: Complexes, which: Which) -> Floats:
    """Return a key that sorts the eigenvalues that `which` requests first."""
    return {"modulus": -np.abs(values), "rightmost": -values.real, "leftmost": values.real}[which]
