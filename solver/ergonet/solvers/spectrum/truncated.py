"""The slow modes of a truncated chain, with errors that include the leaked probability."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from ...errors import ConvergenceError
from ...operators.base import Operator
from ...operators.truncated.rows import MemoryBudgetExceeded
from ...operators.truncated.states import RetainedStates, compute_closure
from ...runtime.communicator import Communicator
from ..monitor import ProgressMonitor
from ..truncation.global_distribution import (
    Excursions,
    add_spin_flipped_states,
    check_known_attractors,
    create_restarted_operator,
    list_restart_states,
)
from ..truncation.return_time import prove_return_time
from ..truncation.solve import Truncation
from ..truncation.walks import sample_search_starts
from .estimates import EigenvalueEstimates
from .operator_spectrum import create_eigensolver
from .result import Spectrum
from .summary import build_truncated_spectrum

_SAFETY_FACTOR = 10.0


def solve_truncated_spectrum(
    truncation: Truncation, k: int, comm: Communicator, monitor: ProgressMonitor
) -> Spectrum:
    """Return the spectrum as far as the `k` slowest modes determine it. Collective."""
    with create_truncated_operator(truncation, comm, monitor) as (operator, add_errors):
        solver = create_eigensolver(operator, k, False, monitor)
        return build_truncated_spectrum(add_errors(solver.compute_leading(k)), solver.name)


@contextmanager
def create_truncated_operator(
    truncation: Truncation, comm: Communicator, monitor: ProgressMonitor
) -> Iterator[tuple[Operator, Callable[[EigenvalueEstimates], EigenvalueEstimates]]]:
    """Yield the truncated chain, and a function that makes its estimates valid for the full chain.

    A mode that is slower than the return of leaked probability is supported on the attractors, and
    is perturbed by about their largest leakage. Faster modes may be supported on dropped states,
    and are discarded. A mode on those states is no slower than the proved return time, which the
    errors include. Raises `ConvergenceError` if a basin is known to be missing. Collective.
    """
    network = truncation.network
    retained = RetainedStates(truncation.kept, truncation.reach)
    basin_states = np.array([basin.attractor[0] for basin in truncation.basins])
    attractor_states = add_spin_flipped_states(network, basin_states)
    check_known_attractors(network, sample_search_starts(network), attractor_states, comm)
    if attractor_states.size > basin_states.size:
        retained = retained.build_union(
            retained.states ^ ((1 << network.size) - 1), retained.inverse_tolerances
        )
    try:
        retained = compute_closure(network, retained, comm, truncation.memory)[0]
    except MemoryBudgetExceeded:
        raise ConvergenceError(
            f"the paths between the basins exceed memory={truncation.memory:.3g}; raise memory"
        ) from None
    excursions = Excursions(network, retained, attractor_states, comm, monitor)
    return_time = excursions.estimate_return_time()
    nearest = excursions.find_nearest_restarts()
    perturbation = _SAFETY_FACTOR * excursions.leakages.max() * return_time
    del excursions
    min_modulus = 1 - 1 / (_SAFETY_FACTOR * return_time)
    restart_states = list_restart_states(network, basin_states)
    return_bound = prove_return_time(network, restart_states, comm, truncation.memory, monitor)
    max_omitted_modulus = 1 - 1 / (_SAFETY_FACTOR * max(return_bound.max_time, 1))

    def add_truncation_errors(estimates: EigenvalueEstimates) -> EigenvalueEstimates:
        slow = estimates.select(np.logical_and.accumulate(np.abs(estimates.values) > min_modulus))
        margins = np.maximum(perturbation, max_omitted_modulus - np.abs(slow.values))
        return EigenvalueEstimates(slow.values, slow.errors + margins, slow.outer_bounds + margins)

    with create_restarted_operator(network, retained, attractor_states, nearest, comm) as operator:
        yield operator, add_truncation_errors
