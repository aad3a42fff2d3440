"""Networks of up to 62 units at low noise, solved on the states near their attractors."""

from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np

from ...arrays import Floats, Integers
from ...errors import ConvergenceError, InputError
from ...linalg.eigensolvers import get_solver_name
from ...model.labelled_states import align_states
from ...model.network import Network
from ...model.states import parse_state_index
from ...notebook import HtmlReprMixin
from ...operators.truncated.states import RetainedStates
from ...planning import DEFAULT_TRUNCATION_BYTES, plan_truncation, validate_collective_call
from ...runtime.communicator import Communicator
from ...runtime.threads import limit_blas_to_one_thread
from ...tolerance import check_tolerance
from ..monitor import ProgressCallback, ProgressMonitor
from ..stationary.result import Law
from .basin import Basin, TruncationProblem, solve_basin
from .global_distribution import (
    check_known_attractors,
    find_missed_attractors,
    list_restart_states,
    solve_with_error_bound,
)
from .return_time import ReturnTimeBound, prove_return_time
from .walks import find_attractor_representatives, find_metastable_attractors, sample_search_starts

_MAX_BASINS = 64
_MAX_EXTENSIONS = 4
_TRIAL_MEMORY_FRACTION = 1 / 16  # For the search for paths between basins.


@dataclass(frozen=True, eq=False, repr=False)
class Truncation(HtmlReprMixin):
    """The result of `truncate`. No attribute or method communicates.

    Attributes
    ----------
    network
        The network that was solved.
    basins
        Each basin's distribution and lifetime, in the order of the seeds or most frequent first.
    law
        The stationary distribution, with an L1 `error`; None unless that error is proved.
    reason
        The basis of that proof, or why there is none.
    lost
        The probability lost per step under `law`, or without one the maximum over the basins.
    kept, reach
        The index of each row's state, and the inverse of its drop tolerance: the row retains its
        largest entry and those of at least 1/`reach`.
    nonzeros
        The number of entries between the retained states.
    tol, memory
        The arguments of `truncate`.
    solver
        The library that solved the eigenproblems: ``"slepc"`` or ``"scipy"``.
    steps
        The number of matrix-vector products.
    """

    network: Network
    basins: tuple[Basin, ...]
    law: Law | None
    reason: str
    lost: float
    kept: Integers
    reach: Floats
    nonzeros: int
    tol: float
    memory: float
    solver: str
    steps: int

    @property
    def states(self) -> int:
        """The number of retained states."""
        return self.kept.size

    def __repr__(self) -> str:
        status = f"error={self.law.error:.1e}" if self.law else "no global distribution"
        return (
            f"Truncation({len(self.basins)} basins, {self.states} states, "
            f"{self.nonzeros} nonzeros, lost={self.lost:.1e}, {status})"
        )


def truncate(
    network: Network,
    *,
    seeds: Any = None,
    tol: float = 1e-6,
    memory: float | None = None,
    comm: Any = None,
    progress: ProgressCallback = None,
) -> Truncation:
    """Solve a network at low noise on the states near its attractors. Collective.

    Parameters
    ----------
    network
        A network of at most 62 units.
    seeds
        The states whose basins are retained, each as text, values or an index. By default, up to 64
        attractors that a seeded search or the proof finds and that outlast a few dozen steps.
    tol
        The L1 error that truncation may cause in each distribution. A basin that exhausts `memory`
        first has a larger `error`. Lower values also tighten the bounds on the lifetimes.
    memory
        The bytes for the matrix and its vectors, summed over all ranks; by default 2e9.
    comm, progress
        As for `stationary`.

    Returns
    -------
    Truncation
        Each basin's quasi-stationary distribution and lifetime, and the stationary distribution if
        its error is proved. The proof covers all other basins; see the manual's page on truncation.

    Raises
    ------
    TooLarge
        Above 62 units, or if `memory` is not available or exceeds PETSc's 32-bit indices.
    ConvergenceError
        If the network has no short noiseless attractors.
    """
    comm = validate_collective_call(network, comm, "cpu", tol, memory)
    check_tolerance(tol, "truncated")
    memory = DEFAULT_TRUNCATION_BYTES if memory is None else memory
    plan_truncation(network, comm, memory)
    solver = get_solver_name(comm)
    monitor = ProgressMonitor(progress, "attractors")
    problem = TruncationProblem(network, comm, tol, memory, monitor)
    with limit_blas_to_one_thread():
        attractors = _select_attractors(network, seeds, comm)
        law, reason, return_bound = None, "", None
        try:
            if seeds is not None or attractors.size == _MAX_BASINS:
                check_known_attractors(network, sample_search_starts(network), attractors, comm)
            attractors, return_bound = _prove_return_and_extend_attractors(
                problem, attractors, seeds is None
            )
        except ConvergenceError as error:
            reason = str(error)
        basins, retained, used_bytes = _solve_basins(problem, attractors)
        leakage = max(basin.lost for basin in basins)

        monitor.stage = "weights of the basins"
        monitor.fraction = attractors.size / (attractors.size + 1)
        if return_bound:
            trial_memory = used_bytes + _TRIAL_MEMORY_FRACTION * memory
            try:
                law, retained, leakage, reason = solve_with_error_bound(
                    problem, retained, attractors, return_bound, trial_memory
                )
            except ConvergenceError as error:
                reason = str(error)
        nonzero_count = retained.count_nonzeros(network, comm)
    matrix_fields = retained.states, retained.inverse_tolerances, nonzero_count
    fields = tuple(basins), law, reason, leakage, *matrix_fields
    return Truncation(network, *fields, float(tol), float(memory), solver, monitor.product_count)


def _select_attractors(network: Network, seeds: Any, comm: Communicator) -> Integers:
    """Return the lowest state of each attractor whose basin is retained. Collective."""
    if seeds is None:
        attractors = find_metastable_attractors(network, sample_search_starts(network))
        return comm.allgather_object(attractors)[0][:_MAX_BASINS]
    with comm.synchronize_errors():
        seeds = align_states(seeds, network.names, "seeds")
        if isinstance(seeds, str | Integral):
            seeds = [seeds]
        if hasattr(seeds, "__iter__"):
            seeds = list(seeds)
        if not isinstance(seeds, list) or not seeds:
            raise InputError(f"seeds must be one or more states, not {seeds!r}")
        has_unit_values = all(np.isscalar(seed) and seed in (-1, 0, 1) for seed in seeds)
        if has_unit_values and len(seeds) == network.size:
            seeds = [seeds]
        states = np.array([parse_state_index(seed, network.size) for seed in seeds])
    comm.check_same("seeds", states)
    return np.array(list(dict.fromkeys(find_attractor_representatives(network, states).tolist())))


def _prove_return_and_extend_attractors(
    problem: TruncationProblem, attractors: Integers, can_extend: bool
) -> tuple[Integers, ReturnTimeBound]:
    """Return `attractors` and the bound on the return time to them. Collective.

    If `can_extend`, attractors that the proof finds are appended, and the proof is repeated.
    """
    network, comm = problem.network, problem.comm
    extension_count = 0
    while True:
        restart_states = list_restart_states(network, attractors)
        bound = prove_return_time(network, restart_states, comm, problem.memory, problem.monitor)
        if not can_extend or attractors.size == _MAX_BASINS or extension_count == _MAX_EXTENSIONS:
            return attractors, bound
        missed = find_missed_attractors(network, bound.slow_states, attractors, comm)
        if not missed.size:
            return attractors, bound
        attractors = np.append(attractors, missed)[:_MAX_BASINS]
        extension_count += 1


def _solve_basins(
    problem: TruncationProblem, attractors: Integers
) -> tuple[list[Basin], RetainedStates, float]:
    """As `solve_basin` for all `attractors`, dividing the remaining `memory` evenly. Collective."""
    basins, parts = [], []
    free_bytes = float(problem.memory)
    for index, attractor in enumerate(attractors.tolist()):
        problem.monitor.stage = f"basin {index + 1}"
        problem.monitor.fraction = index / (attractors.size + 1)
        budget = free_bytes / (attractors.size - index)
        basin, retained, used_bytes = solve_basin(replace(problem, memory=budget), attractor)
        basins.append(basin)
        parts.append((retained.states, retained.inverse_tolerances))
        free_bytes -= used_bytes
    union = RetainedStates(*map(np.concatenate, zip(*parts, strict=True)))
    return basins, union, problem.memory - free_bytes
