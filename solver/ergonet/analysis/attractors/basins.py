"""The attractors of the noiseless dynamics, and the sizes of their basins."""

from typing import Any

import numpy as np

from ... import planning
from ...arrays import Floats, Integers
from ...errors import ConvergenceError
from ...model.network import MAX_SCALED_FIELD, Network
from ...runtime.communicator import Communicator
from ...solvers.monitor import ProgressCallback, ProgressMonitor
from ...solvers.recurrence import (
    MAX_ENUMERATED_TRANSITIONS,
    Attractor,
    build_sign_table,
    check_enumeration_cost,
    find_cycles,
    is_deterministic,
)

_MAX_DIRECT_UNITS = 11
_MAX_SWEEPS_BEFORE_DIRECT = 500
_SWEEP_OVERHEAD = 2000  # the fixed cost of a sweep, in transitions
_MASS_TOLERANCE = 1e-11  # also a relative tolerance, because every basin has a mass of at least 1


def attractors(
    network: Network, *, comm: Any = None, progress: ProgressCallback = None
) -> list[Attractor]:
    """Return the attractors of ``network.replace(response="sign")``, largest basin first.

    Random ties, α < 1 and sequential updates make those dynamics stochastic. The attractors are
    then the recurrent classes. Collective; every rank enumerates all 2^N states.

    Parameters
    ----------
    network
        The network.
    comm, progress
        As for `stationary`.
    """
    from ...model.recurrence import find_recurrent_classes

    comm = planning.validate_collective_call(network, comm)
    # `build_sign_table` ignores the response, so the network is copied only for validation:
    # `Network` raises if β is so small that nonzero fields would be treated as ties.
    if network.beta.min() < 1 / MAX_SCALED_FIELD:
        network = network.replace(response="sign")
    successors, tie_masks = build_sign_table(network, comm)
    if is_deterministic(network, tie_masks):
        return find_cycles(successors, comm)
    noiseless = network.replace(response="sign")
    check_enumeration_cost(noiseless, comm)
    classes = find_recurrent_classes(noiseless)
    monitor = ProgressMonitor(progress, "basins")
    basin_sizes = _compute_basin_sizes(noiseless, classes, successors, tie_masks, monitor)
    result = []
    for recurrent_class, basin_size in zip(classes, basin_sizes.tolist(), strict=True):
        states = recurrent_class.states.copy()
        if states.size == recurrent_class.period > 2:  # List a cycle in the order of its orbit.
            for index in range(1, states.size):
                states[index] = successors[states[index - 1]]
        result.append(Attractor(states, recurrent_class.period, basin_size))
    return sorted(result, key=lambda attractor: -float(f"{attractor.basin_size:.9g}"))


def _compute_basin_sizes(
    network: Network, classes: list, successors: Integers, tie_masks: Any, monitor: ProgressMonitor
) -> Floats:
    """Propagate a mass of 1 per state until the transient mass is below `_MASS_TOLERANCE`."""
    from ...solvers.sign_kernels import propagate_mass

    state_count = successors.size
    if len(classes) == 1:
        return np.array([float(state_count)])
    labels = np.full(state_count, -1)
    for label, recurrent_class in enumerate(classes):
        labels[recurrent_class.states] = label
    transient_states = np.flatnonzero(labels < 0)
    mass = np.ones(state_count)
    transition_count = 0
    dynamics = successors, tie_masks, network.alpha.copy(), network.schedule.is_single_unit
    drop_tolerance = _MASS_TOLERANCE / 2 / state_count
    while (transient_mass := mass[transient_states].sum()) > _MASS_TOLERANCE:
        if network.size <= _MAX_DIRECT_UNITS and monitor.product_count > _MAX_SWEEPS_BEFORE_DIRECT:
            return _solve_basin_sizes_directly(network, labels, len(classes))
        if transition_count > MAX_ENUMERATED_TRANSITIONS:
            raise ConvergenceError(
                f"after {transition_count:.1g} transitions, a mass of {transient_mass:.3g} states "
                "has not reached an attractor; recurrent_classes lists them without their basins"
            )
        # Alternate the direction: mass follows a path in one sweep if both are ordered alike.
        transient_states = transient_states[::-1].copy()
        transition_count += propagate_mass(mass, transient_states, *dynamics, drop_tolerance)
        transition_count += transient_states.size + _SWEEP_OVERHEAD
        log_reduction = np.log(state_count / transient_mass)
        monitor.fraction = float(log_reduction / np.log(state_count / _MASS_TOLERANCE))
        monitor.record_product()
    return np.bincount(labels + 1, mass)[1:]


def _solve_basin_sizes_directly(network: Network, labels: Integers, class_count: int) -> Floats:
    from ...solvers.passage.renewal import PassageProblem

    fixed_states, monitor = np.empty((0, network.size)), ProgressMonitor(None, "")
    problem = PassageProblem(network, Communicator(), fixed_states, "direct", 1e-8, monitor)
    log_uniform = np.full(labels.size, -np.log(labels.size))
    passage = problem.solve_passage(
        log_uniform, labels, class_count, requires_time=False, log_range=np.inf
    )
    return labels.size * np.exp(passage.log_probabilities)
