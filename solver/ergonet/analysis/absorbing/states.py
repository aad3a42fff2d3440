"""Absorbing and almost absorbing states, found without enumerating all states."""

import math
from collections.abc import Callable
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from ... import planning
from ...arrays import EPSILON, Booleans, Floats
from ...errors import InputError, TooLarge
from ...model.network import Network
from ...model.patterns import find_nearest_patterns, parse_patterns
from ...model.self_transitions import (
    TOLERANCE,
    HeldStates,
    compute_log_budget,
    compute_log_odds_to_outrank,
    compute_log_stay_and_exit,
)
from ...model.transitions import has_full_support, is_spin_flip_symmetric
from ...model.validation import parse_integer
from ...runtime.communicator import Communicator
from ...runtime.memory import check_memory
from ...runtime.threads import ThreadPool, limit_blas_to_one_thread
from ...solvers.monitor import ProgressCallback, ProgressMonitor

MAX_UNITS = 2048
_DEFAULT_LIMIT = 100_000
_DEFAULT_EFFORT = 3e10  # about a minute on one core
_MAX_ROUND_EFFORT = 2**26  # per thread; about 0.1 s
_MAX_ROUND_STATES = 2**12  # per thread
_OPERATION = "the search for almost absorbing states"

type _Batch = tuple[np.ndarray, Floats]  # rows of spins, and their `compute_log_stay_and_exit`


def absorbing_states(network: Network, **options: Any) -> HeldStates:
    """Return all states with P(y, y) = 1. Collective.

    Parameters
    ----------
    network
        The network.
    **options
        `patterns`, `limit`, `effort`, `comm` and `progress`, as for `almost_absorbing_states`.
    """
    return almost_absorbing_states(network, 0.0, **options)


def almost_absorbing_states(
    network: Network,
    epsilon: float = 0.1,
    *,
    patterns: Any = None,
    limit: int = _DEFAULT_LIMIT,
    effort: float = _DEFAULT_EFFORT,
    comm: Any = None,
    progress: ProgressCallback = None,
) -> HeldStates:
    """Return all states with P(y, y) > 1 − ε, in decreasing order of P(y, y). Collective.

    Parameters
    ----------
    network
        The network.
    epsilon
        ε, in [0, 1). With 0, the absorbing states are returned.
    patterns
        The stored patterns, after which the states are named.
    limit
        The maximum number of states.
    effort
        The maximum number of updates of a unit's bounds, summed over all ranks and threads.
    comm, progress
        As for `stationary`.

    Raises
    ------
    TooLarge
        If `limit` or `effort` is exceeded. A partial list is never returned.
    """
    comm, patterns = _validate_arguments(network, patterns, comm, epsilon, limit, effort)
    if not isinstance(epsilon, Real) or not 0 <= epsilon < 1:
        raise InputError(f"epsilon must be in [0, 1), not {epsilon!r}")
    min_log_odds = math.log1p(-epsilon) - math.log(epsilon) if epsilon else math.inf

    def is_almost_absorbing(_: np.ndarray, log_odds: Floats) -> Booleans:
        # The inequality is strict, and 1 − ε may equal a P(y, y) such as ¼ exactly.
        return log_odds >= min_log_odds + 8 * EPSILON * (1 + abs(min_log_odds))

    result = _find_states(network, comm, min_log_odds, is_almost_absorbing, limit, effort, progress)
    return replace(result, patterns=patterns, epsilon=float(epsilon))


def spurious_states(
    network: Network,
    patterns: Any,
    *,
    tolerance: float = TOLERANCE,
    limit: int = _DEFAULT_LIMIT,
    effort: float = _DEFAULT_EFFORT,
    comm: Any = None,
    progress: ProgressCallback = None,
) -> HeldStates:
    """Return the states that are spurious in Zaharie's sense. Collective.

    Such a state is neither a pattern nor its reverse, and its odds P(y, y)/(1 − P(y, y)) exceed
    the minimum over the patterns.

    Parameters
    ----------
    network
        The network.
    patterns
        The stored patterns, one per row.
    tolerance
        The relative amount by which the odds must exceed that minimum.
    limit, effort, comm, progress
        As for `almost_absorbing_states`.
    """
    comm, patterns = _validate_arguments(network, patterns, comm, tolerance, limit, effort)
    if patterns is None:
        raise InputError("patterns must contain at least one pattern, not None")
    min_log_odds = compute_log_odds_to_outrank(network, patterns, tolerance)
    if min_log_odds == math.inf:  # All patterns are absorbing.
        return replace(_merge_batches(network, []), patterns=patterns)

    def is_spurious(spins: np.ndarray, log_odds: Floats) -> Booleans:
        _, _, distances = find_nearest_patterns(spins, patterns)
        return (log_odds > min_log_odds) & (distances > 0)

    result = _find_states(network, comm, min_log_odds, is_spurious, limit, effort, progress)
    return replace(result, patterns=patterns)


def _validate_arguments(
    network: Network, patterns: Any, comm: Any, threshold: Any, limit: Any, effort: Any
) -> tuple[Communicator, Floats | None]:
    """Return the communicator and the parsed `patterns`. Collective."""
    comm = planning.validate_collective_call(network, comm, "cpu", threshold, limit, effort)
    parse_integer(limit, "limit", 1)
    if not isinstance(effort, Real) or not float(effort) > 0:
        raise InputError(f"effort must be a positive number, not {effort!r}")
    with comm.synchronize_errors():
        patterns = None if patterns is None else parse_patterns(patterns, network.names)
    comm.check_same("patterns", patterns)
    return comm, patterns


def _find_states(
    network: Network,
    comm: Communicator,
    min_log_odds: float,
    predicate: Callable[[np.ndarray, Floats], Booleans],
    limit: int,
    max_effort: float,
    progress: ProgressCallback,
) -> HeldStates:
    """Return the states for which ``predicate(spins, log_odds)`` holds. Collective.

    `predicate` must imply ``log_odds >= min_log_odds``. Each round distributes the unexplored
    subtrees cyclically over the threads of all ranks.
    """
    from .constraints import build_constraints
    from .search import search_subtrees

    unit_count = network.size
    if min_log_odds == math.inf and has_full_support(network):
        return _merge_batches(network, [])
    if unit_count > MAX_UNITS:
        raise TooLarge(f"{_OPERATION} supports at most {MAX_UNITS} units, not {unit_count}")
    result_bytes = min(limit, 2**unit_count) * (4 * unit_count + 64)
    check_memory(comm, 100 * unit_count**2 + result_bytes, _OPERATION, "decrease limit")
    constraints = build_constraints(network, compute_log_budget(network, min_log_odds))
    thread_pool = ThreadPool.create_for_flops(comm, 2.0 ** min(unit_count + 8, 99))
    pool_sizes = comm.allgather_object(thread_pool.size)
    local_workers = range(sum(pool_sizes[: comm.rank]), sum(pool_sizes[: comm.rank + 1]))

    roots, depths = np.zeros((1, unit_count), dtype=np.int8), np.zeros(1, dtype=np.int64)
    uses_spin_flip = is_spin_flip_symmetric(network)
    if uses_spin_flip:
        roots[0, 0] = 1
    batches: list[_Batch] = []
    monitor = ProgressMonitor(progress, "almost absorbing states")
    total_effort = state_count = 0
    round_effort = 16 * unit_count**2
    max_round_effort = max(_MAX_ROUND_EFFORT, round_effort)

    def run_worker(worker_index: int, _stop_requested: Booleans) -> tuple[Any, ...]:
        rows = slice(worker_index, None, sum(pool_sizes))
        subtrees = roots[rows].copy(), depths[rows].copy()
        return search_subtrees(constraints, *subtrees, round_effort, _MAX_ROUND_STATES)

    while len(roots):
        if total_effort > max_effort:
            raise TooLarge(
                f"{_OPERATION} exceeded effort={max_effort:g} after finding {state_count} states; "
                "increase effort, or require a larger self-transition probability"
            )
        with comm.synchronize_errors(), limit_blas_to_one_thread():
            results = thread_pool.map(run_worker, local_workers)
            spins = np.concatenate([result[0] for result in results])
            log_probabilities = compute_log_stay_and_exit(network, spins)
            is_accepted = predicate(spins, log_probabilities[0] - log_probabilities[1])
        local_batch = spins[is_accepted], log_probabilities[:, is_accepted]
        local_frontiers = [result[1:] for result in results]
        frontiers = []
        for batch, rank_frontiers in comm.allgather_object((local_batch, local_frontiers)):
            batches.append(batch)
            state_count += len(batch[0]) * (2 if uses_spin_flip else 1)
            frontiers += rank_frontiers
        if state_count > limit:
            raise TooLarge(
                f"{_OPERATION} found more than {limit:,} states; increase limit, or require a "
                "larger self-transition probability"
            )
        worker_roots, worker_depths, worker_efforts = zip(*frontiers, strict=True)
        depths = np.concatenate(worker_depths)
        order = np.argsort(depths, kind="stable")
        roots, depths = np.concatenate(worker_roots)[order], depths[order]
        total_effort += sum(worker_efforts)
        round_effort = min(2 * round_effort, max_round_effort)
        monitor.fraction = 1 - float(np.ldexp(1.0, -depths).sum())
        monitor.record_product()
    if uses_spin_flip:
        batches += [(-spins, log_probabilities) for spins, log_probabilities in batches]
    return _merge_batches(network, batches)


def _merge_batches(network: Network, batches: list[_Batch]) -> HeldStates:
    """Sort by exit probability and then by index, so that the rank count does not matter."""
    spins = np.vstack([np.empty((0, network.size), np.int8), *(batch[0] for batch in batches)])
    log_stay, log_exit = np.hstack([np.empty((2, 0)), *(batch[1] for batch in batches)])
    packed_spins = np.packbits(spins > 0, axis=1, bitorder="little")
    order = np.lexsort([*packed_spins.T, np.round(log_exit - log_stay, 9)])
    return HeldStates(network, spins[order], log_stay[order], log_exit[order])
