"""Simulate an analog network from many initial states, and classify the attractors reached."""

from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np

from ..arrays import Floats, Integers
from ..errors import InputError
from ..model.validation import parse_choice, parse_integer
from ..notebook import HtmlReprMixin
from ..runtime.communicator import ranks_of
from ..solvers.monitor import Progress, ProgressCallback
from .initial_states import InitialStates
from .integrators.convergence import ConvergenceResult, get_periods, run_until_converged
from .integrators.maps import AsynchronousStepper, SynchronousStepper
from .integrators.recorder import TrajectoryRecorder
from .integrators.stepper import Stepper
from .network import AnalogNetwork
from .validation import parse_positive_per_unit, parse_positive_scalar, parse_step_count

UPDATES = ("parallel", "sequential", "flow")
ORDERS = ("cyclic", "random")
_MAX_STALLED_PROJECTIONS = 8
_CLUSTER_GAP_FACTOR = 30  # orbits are distinct if their projections differ by this multiple of tol


@dataclass(frozen=True, eq=False)
class Orbit:
    """A fixed point or cycle.

    Attributes
    ----------
    states
        Shape (period, N).
    starts
        The number of trajectories that converged to it.
    energy
        The mean energy of its states, or None for asymmetric weights.
    """

    states: Floats = field(repr=False)
    starts: int
    energy: float | None = None

    @property
    def period(self) -> int:
        """The number of states: 1 for a fixed point."""
        return len(self.states)


@dataclass(frozen=True, eq=False, repr=False)
class Simulation(HtmlReprMixin):
    """The result of `simulate`. The first axis of each array except `times` is the trajectory.

    Attributes
    ----------
    update
        The update schedule, followed by the order if it is sequential.
    periods
        1 for a fixed point, the period of a cycle, or 0 if the trajectory did not converge.
    final, steps
        The final state, and the number of steps to it.
    orbits, labels
        The distinct orbits, most frequent first, and each trajectory's index into them, or −1.
    times, energy, states
        The record times, the energies then (None for asymmetric weights), and the states if
        `keep_states`. A trajectory that converged early is extended periodically.
    """

    update: str
    periods: Integers
    final: Floats
    steps: Integers
    orbits: tuple[Orbit, ...]
    labels: Integers
    times: Floats
    energy: Floats | None = None
    states: Floats | None = None

    @property
    def outcomes(self) -> list[str]:
        """By trajectory: ``"fixed point"``, ``"3-cycle"`` and so on, or ``"did not settle"``."""
        names = {0: "did not settle", 1: "fixed point"}
        return [names.get(period, f"{period}-cycle") for period in self.periods.tolist()]

    def __repr__(self) -> str:
        names, counts = np.unique(self.outcomes, return_counts=True)
        summary = ", ".join(f"{name}: {count}" for name, count in zip(names, counts, strict=True))
        return f"Simulation({self.final.shape[1]} units, {self.update}; {summary})"


def simulate(
    weights: Any,
    gain: Any = 1.0,
    alpha: Any = 1.0,
    bias: Any = 0.0,
    *,
    activation: Any = "tanh",
    update: str = "parallel",
    order: str = "cyclic",
    starts: Any = 1,
    steps: int = 10_000,
    tol: float = 1e-10,
    tau: Any = 1.0,
    dt: float = 1.0,
    every: int | None = None,
    keep_states: bool = False,
    symmetrize: bool = False,
    seed: int = 0,
    comm: Any = None,
    progress: ProgressCallback = None,
) -> Simulation:
    """Iterate x' = (1 − α) x + α σ(W x + bias) until each trajectory converges. Collective.

    Parameters
    ----------
    weights, gain, alpha, bias, activation, symmetrize
        The network, as for `cycle_free`. The weights may be asymmetric.
    update
        ``"parallel"`` for synchronous updates; ``"sequential"``, where a step is N single-unit
        updates; or ``"flow"``, for τ dx/dt = −x + σ(W x + bias).
    order
        The order of sequential updates: ``"cyclic"``, or ``"random"`` with replacement.
    starts
        The number of uniformly random initial states, or the states, one per row.
    steps
        The maximum number of steps.
    tol
        The Euclidean distance within which a state counts as recurring.
    tau, dt
        For the flow: the time constant τ, one number or one per unit, and the time per step.
    every
        The number of steps between records. By default they are spaced geometrically.
    keep_states
        Whether to record the states as well as the energies.
    seed
        The seed of the random initial states and update orders.
    comm
        The MPI communicator. The trajectories are divided among its ranks.
    progress
        A callback that receives a `Progress`.

    Returns
    -------
    Simulation
    """
    comm = ranks_of(comm)
    network = AnalogNetwork.from_arguments(weights, gain, alpha, bias, activation, symmetrize, comm)
    with comm.synchronize_errors():
        update = parse_choice(update, "update", UPDATES)
        order = parse_choice(order, "order", ORDERS)
        steps = parse_step_count(steps)
        seed = parse_integer(seed, "seed", 0)
        every = None if every is None else parse_integer(every, "every", 1)
        tol = parse_positive_scalar(tol, "tol", upper_bound=1e-2)
        dt = parse_positive_scalar(dt, "dt")
        tau = parse_positive_per_unit(tau, "tau", network.unit_count, network.matrix.names)
        _check_update_options(network, update, order, tau, dt)
    comm.check_same("options", update, order, steps, seed, every, tol, dt, tau, keep_states)
    initial = InitialStates(network, starts, seed)
    record_steps = _plan_records(initial, update, steps, every, keep_states)

    has_energy = not network.asymmetry
    local_network = network.to_local()
    stepper: Stepper = SynchronousStepper(local_network)
    if update == "flow":
        from .integrators.ode import OdeStepper  # imports numba and scipy.integrate

        stepper = OdeStepper(local_network, tau, dt, initial.trajectory_count)
    elif update == "sequential":
        stepper = AsynchronousStepper(local_network, seed=seed if order == "random" else None)
    states = initial.create_states(initial.local_indices)

    def report_progress(step: int) -> None:
        if progress:
            progress(Progress("simulating", step, step / steps))

    with local_network.matrix.limit_blas_threads():
        with comm.synchronize_errors():
            recorder = TrajectoryRecorder(
                local_network, record_steps, states, has_energy, keep_states
            )
            callbacks = recorder.record_states, report_progress
            result = run_until_converged(
                stepper, states, steps, tol, initial.local_indices.start, record_steps, *callbacks
            )
            orbit_energies = recorder.compute_orbit_energies(result.orbits)
        last_step = int(comm.max(result.step_counts.max(initial=0)))
        recorder.finalize_records(result, last_step, orbit_energies)

    final_states, orbits = _allgather_orbits(initial, result)
    orbit_energies = list(chain(*initial.batch_comm.allgather_large(orbit_energies)))
    labels, distinct_orbits = _find_distinct_orbits(orbits, orbit_energies, tol)
    return Simulation(
        update=f"sequential, {order}" if update == "sequential" else update,
        periods=get_periods(orbits),
        final=final_states,
        steps=initial.allgather_rows(result.step_counts),
        orbits=distinct_orbits,
        labels=labels,
        times=np.asarray(recorder.record_steps * dt, dtype=float),
        energy=initial.allgather_rows(recorder.energies) if has_energy else None,
        states=initial.allgather_rows(recorder.states) if keep_states else None,
    )


def _check_update_options(
    network: AnalogNetwork, update: str, order: str, tau: Floats, dt: float
) -> None:
    """Reject options that have no effect on `update`, because they are probably mistakes."""
    if update != "flow" and ((tau != 1).any() or dt != 1):
        raise InputError("tau and dt apply only to the update flow")
    if update == "flow" and (network.alpha != 1).any():
        raise InputError("the flow has no alpha; set its time constants with tau")
    if update != "sequential" and order != "cyclic":
        raise InputError("order applies only to the update sequential")
    if update == "sequential" and network.matrix.replicated is None:
        raise InputError(
            "sequential updates require all weights on every rank; read them without comm"
        )


def _plan_records(
    initial: InitialStates, update: str, max_steps: int, every: int | None, keep_states: bool
) -> Integers:
    """Check that the simulation fits in memory, and return the steps to record. Collective."""
    unit_count = initial.network.unit_count
    if every:
        record_count = max_steps // every + 2
    else:
        record_count = 60 if initial.trajectory_count * unit_count <= 4000 else 6
    floats_per_record = 3 + 2 * unit_count if keep_states else 3
    record_floats = min(record_count, max_steps + 1) * floats_per_record
    stage_floats = 36 * unit_count if update == "flow" else 0
    initial.check_memory(record_floats + stage_floats + max_steps / 2)
    if every:
        steps = np.arange(0, max_steps, every)
    else:
        steps = (max_steps ** (np.arange(record_count) / (record_count - 1))).astype(int)
    return np.union1d(steps, [0, max_steps])


def _allgather_orbits(
    initial: InitialStates, result: ConvergenceResult
) -> tuple[Floats, list[Floats | None]]:
    """Return the final states and orbits of all trajectories. Collective."""
    final_states = initial.allgather_rows(result.final_states)
    # An orbit begins with the final state, which need not be sent twice.
    local_tails = [None if orbit is None else orbit[1:] for orbit in result.orbits]
    tails = chain(*initial.batch_comm.allgather_large(local_tails))
    return final_states, [
        None if tail is None else np.vstack([state, tail])
        for state, tail in zip(final_states, tails, strict=True)
    ]


def _find_distinct_orbits(
    orbits: list[Floats | None], energies: list[Floats | None], tol: float
) -> tuple[Integers, tuple[Orbit, ...]]:
    """Return `Simulation.labels` and `Simulation.orbits`, from each trajectory's orbit."""
    labels = np.full(len(orbits), -1)
    converged = {row: orbit for row, orbit in enumerate(orbits) if orbit is not None}
    if not converged:
        return labels, ()
    rows = list(converged)
    clusters = _cluster_orbits(list(converged.values()), tol)
    _, first_members, counts = np.unique(clusters, return_index=True, return_counts=True)
    ranking = np.lexsort((first_members, -counts))
    labels[rows] = np.argsort(ranking)[clusters]
    distinct_orbits = []
    for cluster in ranking:
        row = rows[first_members[cluster]]
        energy = energies[row]
        mean_energy = None if energy is None else float(energy.mean())
        distinct_orbits.append(Orbit(converged[row], int(counts[cluster]), mean_energy))
    return labels, tuple(distinct_orbits)


def _cluster_orbits(orbits: list[Floats], tol: float) -> Integers:
    """Return a cluster index for each orbit, shared by orbits that are equal up to phase.

    The minimum projection of an orbit's states on a random direction does not depend on the phase.
    Distinct orbits can have close projections, so directions are drawn until
    `_MAX_STALLED_PROJECTIONS` consecutive ones split no cluster.
    """
    periods = np.array([len(orbit) for orbit in orbits])
    states = np.vstack(orbits)
    offsets = np.cumsum(periods) - periods
    clusters = np.unique(periods, return_inverse=True)[1]
    rng = np.random.default_rng(0)
    stalled_count = 0
    while stalled_count < _MAX_STALLED_PROJECTIONS and clusters.max() < clusters.size - 1:
        previous_max = clusters.max()
        keys = np.minimum.reduceat(states @ rng.uniform(-1, 1, states.shape[1]), offsets)
        order = np.lexsort((keys, clusters))
        is_gap = np.diff(keys[order]) > _CLUSTER_GAP_FACTOR * tol
        is_boundary = is_gap | (np.diff(clusters[order]) > 0)
        clusters[order] = np.concatenate([[0], np.cumsum(is_boundary)])
        stalled_count = stalled_count + 1 if clusters.max() == previous_max else 0
    return clusters
