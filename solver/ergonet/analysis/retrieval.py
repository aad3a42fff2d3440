"""The probability of retrieving a pattern from a corrupted cue."""

import math
from typing import Any

import numpy as np

from .. import planning
from ..arrays import Floats, Integers
from ..errors import InputError
from ..model.network import Network
from ..model.state_sets import HammingShell, StateSet, parse_single_state, parse_state_set, sphere
from ..model.validation import parse_integer
from ..operators.state_spaces import IndexedStateSpace
from ..runtime.communicator import Communicator
from ..solvers.monitor import ProgressCallback, ProgressMonitor
from ..solvers.passage.evolution import evolve
from ..solvers.passage.renewal import LOG_RANGE, create_passage_problem
from ..solvers.stationary.result import Law
from .attractors.cores import estimate_core_radii, estimate_radius, label_cores, transfer_labels
from .attractors.families import LumpedAttractors, find_lumped_attractors

_RETRIEVED, _FAILED = 0, 1  # the labels of the absorbing states


def retrieval(
    network: Network,
    pattern: Any,
    flips: Any,
    *,
    radius: int | None = None,
    steps: int | None = None,
    avoid: Any = None,
    tol: float = 1e-8,
    method: str = "auto",
    device: str = "cpu",
    comm: Any = None,
    progress: ProgressCallback = None,
) -> Any:
    """Return the probability of retrieving `pattern` from a randomly corrupted cue. Collective.

    The pattern is retrieved if the chain comes within Hamming distance `radius` of it before it
    reaches the core of any other attractor that is stable under the mean field.

    Parameters
    ----------
    network
        The network.
    pattern
        One state.
    flips
        The number of units that are flipped in the cue. For a list, an array is returned.
    radius
        By default the mean-field estimate d of the mean distance from `pattern`. With `steps` the
        default is d + 3√d, which includes typical fluctuations, but at most N/4.
    steps
        Return instead the probability of being within `radius` after this number of steps.
    avoid
        A set of states that replaces the cores of the other attractors. Not allowed with `steps`.
    tol, method, device, comm, progress
        As for `stationary`.
    """
    comm = planning.validate_collective_call(network, comm, device, steps, radius, avoid is None)
    with comm.synchronize_errors():
        pattern = parse_single_state(pattern, network)
        flip_counts = np.ravel(flips)
        cues = [parse_state_set(sphere(pattern, k), network, "flips") for k in flip_counts.tolist()]
        radius = None if radius is None else parse_integer(radius, "radius", 0)
        avoid = None if avoid is None else parse_state_set(avoid, network, "the set to avoid")
        if steps is not None and avoid:
            raise InputError("specify steps or avoid, not both")
    comm.check_same("patterns or flips", pattern, flip_counts)
    options: dict[str, Any] = {"method": method, "device": device, "comm": comm}

    probabilities = []
    if steps is not None:
        if radius is None:
            mean_distance = estimate_radius(network, pattern)
            radius = int(min(mean_distance + 3 * math.sqrt(mean_distance), network.size / 4))
        for cue in cues:
            result = evolve(network, cue.shells, steps, tol=tol, progress=progress, **options)
            probabilities.append(_compute_ball_probability(result, pattern, radius))
    else:
        sets = [StateSet(network.size, (HammingShell(pattern, 0, 0),))]
        if avoid:
            sets.append(avoid)
        else:
            planning.plan(network, **options)  # Raises before the costly search for attractors.
            attractors = _find_competing_attractors(network, comm, pattern, radius or 0)
            sets += attractors.build_invariant_sets()
        monitor = ProgressMonitor(progress, "retrieval")
        with create_passage_problem(network, comm, sets, method, tol, monitor) as problem:
            distances = problem.space.compute_distances(pattern)
            if avoid:
                core_radius = estimate_radius(network, pattern) if radius is None else 0
                labels = np.where(distances <= core_radius, _RETRIEVED, -1)
                labels[problem.space.build_mask(avoid)] = _FAILED
            else:
                labels = _label_outcomes(attractors, problem.space, has_radius=radius is not None)
            labels[distances <= (radius or 0)] = _RETRIEVED
            for cue in cues:
                log_initial = problem.space.compute_log_start(cue)
                passage = problem.solve_passage(
                    log_initial, labels, 2, requires_time=False, log_range=LOG_RANGE
                )
                probabilities.append(math.exp(passage.log_probabilities[_RETRIEVED]))
    return np.array(probabilities) if np.ndim(flips) else probabilities[0]


def _compute_ball_probability(result: Law, centre: Floats, radius: int) -> float:
    overlaps = result.overlaps([centre]).items()
    terms = (p for (overlap,), p in overlaps if round(centre.size * (1 - overlap) / 2) <= radius)
    return min(math.fsum(terms), 1.0)


def _find_competing_attractors(
    network: Network, comm: Communicator, pattern: Floats, radius: int
) -> LumpedAttractors:
    """Return `pattern`, followed by the stable attractors with no state within `radius` of it."""
    hint = "specify the competing states with avoid="
    attractors = find_lumped_attractors(network, comm, [pattern], hint)
    _, is_competing = estimate_core_radii(attractors)
    is_near = attractors.space.compute_distances(pattern)[attractors.states] <= radius
    is_competing[attractors.labels[is_near]] = False
    return attractors.select_entries(np.flatnonzero(is_competing)).prepend_state(pattern)


def _label_outcomes(
    attractors: LumpedAttractors, space: IndexedStateSpace, has_radius: bool
) -> Integers:
    """Label the pattern's core `_RETRIEVED`, the other cores `_FAILED` and other states −1."""
    radii, _ = estimate_core_radii(attractors)
    if has_radius:  # The caller's radius replaces the estimate.
        radii[0] = 0
    labels = np.minimum(label_cores(attractors, radii), _FAILED)
    return transfer_labels(labels, attractors.space, space)
