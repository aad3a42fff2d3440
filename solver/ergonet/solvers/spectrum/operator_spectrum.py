"""The spectrum of one operator: Krylov solves, then fallbacks for what they leave unresolved."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from ...arrays import Floats
from ...operators.base import Operator
from ..monitor import ProgressMonitor
from .dense import DenseEigensolver, PrecomputedEigensolver, check_dense_memory
from .krylov import BalancedOperator, KrylovEigensolver, fits_krylov_solver
from .result import Spectrum
from .summary import apply_class_structure, build_spectrum, is_resolved
from .tiny_gaps import MAX_PERIOD, refine_by_resolvent, refine_by_squaring

MAX_DENSE_STATES = 1024  # Squaring P, or computing all its eigenvalues, then takes seconds at most.
_MAX_PERIOD_BEFORE_SQUARING = 4


@dataclass(frozen=True, eq=False)
class DenseFallback:
    """The dense form of an operator with at most `MAX_DENSE_STATES` states.

    Unless `is_preferred`, P is never squared, and an unresolved `lowest` alone does not trigger
    `compute_all_eigenvalues`.
    """

    get_log_matrix: Callable[[], Floats]
    compute_all_eigenvalues: Callable[[], PrecomputedEigensolver]
    is_preferred: bool


def solve_operator_spectrum(
    operator: Operator,
    fallback: DenseFallback | None,
    method: str,
    k: int,
    include_extremal: bool,
    monitor: ProgressMonitor,
) -> Spectrum:
    """Return the spectrum of the chain on the operator's states. Collective."""
    comm, size = operator.comm, operator.size
    classes = operator.space.find_recurrent_classes(comm, operator.min_log_probability)
    k = min(k, size)
    solver = create_eigensolver(operator, k, include_extremal, monitor)
    spectrum = build_spectrum(solver, k, size, method, include_extremal)
    spectrum = comm.allgather_object(apply_class_structure(spectrum, classes))[0]

    # Squaring is faster than a cyclic product with a long period, and has fewer limits.
    max_period = _MAX_PERIOD_BEFORE_SQUARING if fallback and fallback.is_preferred else MAX_PERIOD
    spectrum = refine_by_resolvent(
        spectrum, operator, solver.compute_outermost, max_period, monitor
    )
    if fallback is None:
        return spectrum
    if fallback.is_preferred:
        spectrum = refine_by_squaring(spectrum, operator.network, fallback.get_log_matrix)
        spectrum = comm.allgather_object(spectrum)[0]

    is_complete = is_resolved(spectrum, include_extremal, requires_lowest=fallback.is_preferred)
    if is_complete or isinstance(solver, DenseEigensolver):
        return spectrum
    dense_spectrum = build_spectrum(fallback.compute_all_eigenvalues(), k, size, method)
    return replace(
        apply_class_structure(dense_spectrum, classes),
        gap_range=min(spectrum.gap_range, dense_spectrum.gap_range, key=np.ptp),
        real_gap_range=min(spectrum.real_gap_range, dense_spectrum.real_gap_range, key=np.ptp),
    )


def create_eigensolver(
    operator: Operator, k: int, include_extremal: bool, monitor: ProgressMonitor
) -> DenseEigensolver | KrylovEigensolver:
    """Return a solver for `k` eigenvalues of `operator`. Collective."""
    if fits_krylov_solver(k, operator.size):
        return KrylovEigensolver(BalancedOperator(operator, monitor), include_extremal)
    check_dense_memory(operator.comm, operator.size)
    layout = operator.layout
    columns = (operator.matvec(layout.scatter_from_host(row)) for row in np.eye(operator.size))
    return DenseEigensolver(np.array([layout.gather_to_host(column) for column in columns]).T)
