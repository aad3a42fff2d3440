"""The leading eigenvalues of P, its gaps and its lowest real eigenvalue."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ... import planning
from ...model.closed_form import estimate_closed_form_error, find_closed_form_obstacle
from ...model.graph import remove_feedforward_units
from ...model.network import Network
from ...model.transitions import is_spin_flip_symmetric
from ...model.validation import parse_choice
from ...operators.dense import DenseOperator
from ...operators.registry import METHODS
from ...runtime.communicator import Communicator
from ...runtime.threads import limit_blas_to_one_thread
from ..monitor import ProgressCallback, ProgressMonitor
from .dense import DenseEigensolver, PrecomputedEigensolver, SymmetricEigensolver
from .hessenberg import solve_by_hessenberg
from .operator_spectrum import MAX_DENSE_STATES, DenseFallback, solve_operator_spectrum
from .result import Spectrum
from .summary import add_feedforward_units, apply_class_structure, build_spectrum, is_resolved
from .tiny_gaps import refine_by_squaring


def spectrum(
    network: Any,
    k: int = 6,
    *,
    ends: bool = True,
    method: str = "auto",
    device: str = "cpu",
    comm: Any = None,
    progress: ProgressCallback = None,
) -> Spectrum:
    """Return the leading eigenvalues of P, its gaps and its lowest real eigenvalue. Collective.

    Parameters
    ----------
    network
        The network, or a `Truncation` for the slow modes of its retained states.
    k
        The number of eigenvalues of largest modulus, including 1; at most 4096.
    ends
        Whether to search for the real gap and the lowest real eigenvalue, which takes most of the
        time if their moduli are small. If False, they may have only ranges.
    method, device, comm, progress
        As for `stationary`. ``plan(network, k)`` reports the method.

    Returns
    -------
    Spectrum
        The eigenvalues with error estimates, and bounds on the gaps and the lowest real eigenvalue.

    Raises
    ------
    TooLarge
        If `k` exceeds its limit, or the problem does not fit in memory.
    """
    truncation = network if hasattr(network, "basins") else None
    network = truncation.network if truncation else network
    comm = planning.validate_collective_call(network, comm, device, k, method, ends)
    method = parse_choice(method, "method", METHODS)
    eigenvalue_count = planning.parse_eigenvalue_count(k)
    planning.check_device("truncated" if truncation else method, comm)
    if method == "truncated" and not truncation:
        from ..truncation.solve import truncate

        truncation = truncate(network, comm=comm, progress=progress)

    monitor = ProgressMonitor(progress, "spectrum")
    recurrent_part, alpha = network, np.empty(0)
    if not truncation:
        recurrent_part, alpha = remove_feedforward_units(network)
    if recurrent_part is None:  # A chain of one state.
        values = np.ones(1, dtype=complex)
        result = Spectrum(values, np.zeros(1), (1, 1), (2, 2), (1, 1), "closed-form", "none")
    else:
        with limit_blas_to_one_thread():
            if truncation:
                from .truncated import solve_truncated_spectrum

                result = solve_truncated_spectrum(truncation, eigenvalue_count, comm, monitor)
            else:
                result = _solve_network_spectrum(
                    recurrent_part, eigenvalue_count, ends, method, comm, monitor
                )
    result = add_feedforward_units(result, 2 ** (network.size - alpha.size), alpha, k)
    result = replace(result, steps=monitor.product_count)
    return comm.allgather_object(result)[0]  # LAPACK may round differently on different nodes.


def _solve_network_spectrum(
    network: Network,
    k: int,
    include_extremal: bool,
    method: str,
    comm: Communicator,
    monitor: ProgressMonitor,
) -> Spectrum:
    """Return the spectrum of a network without feed-forward units. Collective."""
    candidate = planning.choose_spectrum_plan(network, comm, method, k)
    if not candidate.is_iterative:
        return _solve_directly(candidate, k, include_extremal, comm, monitor)
    if candidate.operator_plan.is_lumped:
        from .sector_search import solve_exchangeable_spectrum

        build_operator = candidate.operator_plan.build
        return solve_exchangeable_spectrum(build_operator, k, include_extremal, monitor)
    operator, fallback = candidate.operator, None
    if operator.size <= MAX_DENSE_STATES:
        fallback = _create_fallback(DenseOperator(network), is_preferred=method == "auto")
    return solve_operator_spectrum(
        operator, fallback, candidate.method, k, include_extremal, monitor
    )


def _solve_directly(
    candidate: planning.Candidate,
    k: int,
    include_extremal: bool,
    comm: Communicator,
    monitor: ProgressMonitor,
) -> Spectrum:
    """Try a partial Hessenberg reduction; then Krylov solves if planned, and otherwise LAPACK."""
    dense: DenseOperator = candidate.operator
    method, k = candidate.method, min(k, dense.size)
    solver = solve_by_hessenberg(dense.matrix, k, include_extremal)
    result = build_spectrum(solver, k, dense.size, method, include_extremal) if solver else None
    if candidate.matrix_free_plan is None:
        if result is None:
            result = build_spectrum(_compute_all_eigenvalues(dense), k, dense.size, method)
        result = apply_class_structure(result, dense.recurrent_classes)
        return refine_by_squaring(result, dense.network, lambda: dense.log_matrix)
    result = comm.allgather_object(result)[0]  # All ranks must take the same branch.
    if result and is_resolved(result, include_extremal):
        return result
    operator, fallback = candidate.matrix_free_plan.build(), _create_fallback(dense, True)
    return solve_operator_spectrum(operator, fallback, method, k, include_extremal, monitor)


def _create_fallback(operator: DenseOperator, is_preferred: bool) -> DenseFallback:
    compute_all_eigenvalues = partial(_compute_all_eigenvalues, operator)
    return DenseFallback(lambda: operator.log_matrix, compute_all_eigenvalues, is_preferred)


def _compute_all_eigenvalues(operator: DenseOperator) -> PrecomputedEigensolver:
    network = operator.network
    uses_spin_flip = is_spin_flip_symmetric(network)
    if find_closed_form_obstacle(network):
        return DenseEigensolver(operator.matrix, uses_spin_flip)
    roots = np.sqrt(operator.matrix)  # In detailed balance, P is similar to √(P(y, z) P(z, y)).
    error = estimate_closed_form_error(network)
    return SymmetricEigensolver(roots * roots.T, error, uses_spin_flip)
