"""The bifurcation diagram of the synchronous map, as a function of a uniform α."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..arrays import Floats, Integers
from ..errors import InputError
from ..model.validation import parse_integer
from ..notebook import HtmlReprMixin
from ..runtime.communicator import ranks_of
from ..runtime.memory import check_memory
from ..solvers.monitor import Progress, ProgressCallback
from .cycles.eigenvalue_bounds import EigenvalueCache, compute_max_alpha
from .initial_states import InitialStates
from .integrators.convergence import get_periods, run_until_converged
from .integrators.maps import SynchronousStepper
from .network import AnalogNetwork
from .validation import parse_count_or_values, parse_step_count

_SAMPLE_COUNT = 64


@dataclass(frozen=True, eq=False, repr=False)
class AlphaScan(HtmlReprMixin):
    """The result of `scan_alpha`.

    Attributes
    ----------
    alphas
        The values of α.
    periods
        By α and trajectory: 1 for a fixed point, the period of a cycle, or 0 if not converged.
    unit, samples
        The name of the sampled unit, and its last 64 values by α and trajectory.
    max_alpha
        The cycle-free condition holds below this α. None for asymmetric weights.
    """

    alphas: Floats
    periods: Integers
    samples: Floats
    unit: str
    max_alpha: float | None = None

    @property
    def onset(self) -> float | None:
        """The smallest α at which a trajectory converged to a cycle."""
        cycle_alphas = self.alphas[(self.periods > 1).any(axis=1)]
        return float(cycle_alphas.min()) if cycle_alphas.size else None

    def __repr__(self) -> str:
        return f"AlphaScan(unit={self.unit!r}, max_alpha={self.max_alpha}, onset={self.onset})"


def scan_alpha(
    weights: Any,
    gain: Any = 1.0,
    alphas: Any = 100,
    bias: Any = 0.0,
    *,
    activation: Any = "tanh",
    starts: Any = 4,
    steps: int = 5000,
    unit: int | str | None = None,
    symmetrize: bool = False,
    seed: int = 0,
    comm: Any = None,
    progress: ProgressCallback = None,
) -> AlphaScan:
    """Simulate the synchronous map from the same initial states at each α. Collective.

    Parameters
    ----------
    weights, gain, bias, activation, symmetrize
        The network, as for `cycle_free`. The weights may be asymmetric.
    alphas
        The values of α, or their number, for an even spacing over (0, 1].
    starts, steps, seed, progress
        As for `simulate`.
    unit
        The index or name of the unit to sample. By default it is the largest component of the
        first mode to become unstable, or unit 0 for asymmetric weights.
    comm
        The MPI communicator. The values of α are divided among its ranks.

    Returns
    -------
    AlphaScan
    """
    comm = ranks_of(comm)
    network = AnalogNetwork.from_arguments(weights, gain, 1.0, bias, activation, symmetrize, comm)
    with comm.synchronize_errors():
        steps = parse_step_count(steps)
        seed = parse_integer(seed, "seed", 0)
        unit_index = None if unit is None else _find_unit_index(network, unit)
        alpha_count, alphas = parse_count_or_values(alphas, "alphas", 1)
    comm.check_same("options", alpha_count, alphas, steps, seed, unit_index)
    initial = InitialStates(network, starts, seed)
    initial.check_memory(7 * network.unit_count + steps / 2)
    sample_bytes = 24 * _SAMPLE_COUNT * alpha_count * initial.trajectory_count
    check_memory(comm, sample_bytes, "the scan", "reduce the number of alphas")
    if alphas is None:
        alphas = np.arange(1, alpha_count + 1) / alpha_count

    max_alpha = None
    default_unit_index = 0
    if not network.asymmetry:
        with network.matrix:
            cache = EigenvalueCache(network.matrix, tol=1e-6, seed=seed)
            eigenpair, factor = cache.solve_scaled(network.gain)
        max_alpha = compute_max_alpha(eigenpair.lower_bound * factor)
        magnitudes = np.abs(eigenpair.get_vector())
        # The margin selects the first of tied components, regardless of rounding.
        default_unit_index = int((magnitudes > 0.99 * magnitudes.max()).argmax())
    if unit_index is None:
        unit_index = default_unit_index

    # Large values of α take longest, so they are distributed round-robin.
    rank_count = initial.batch_comm.size
    local_alphas = alphas[initial.batch_comm.rank :: rank_count]
    local_network = network.to_local()
    local_rows = []
    with local_network.matrix.limit_blas_threads():
        for alpha in local_alphas:
            stepper = SynchronousStepper(local_network.replace_parameters(alpha=alpha))
            states = initial.create_states(range(initial.trajectory_count))
            result = run_until_converged(stepper, states, steps, tol=1e-9)
            unit_samples = _sample_unit(stepper, result.final_states, unit_index)
            local_rows.append((get_periods(result.orbits), unit_samples))
            if progress:
                progress(Progress("scanning", len(local_rows), len(local_rows) / local_alphas.size))
    rows_by_rank = initial.batch_comm.allgather_large(local_rows)
    rows = [rows_by_rank[index % rank_count][index // rank_count] for index in range(alpha_count)]
    periods, samples = (np.array(column) for column in zip(*rows, strict=True))
    names = network.matrix.names
    unit_name = names[unit_index] if names else str(unit_index)
    return AlphaScan(alphas, periods, samples, unit_name, max_alpha)


def _sample_unit(stepper: SynchronousStepper, states: Floats, unit_index: int) -> Floats:
    """Return the next `_SAMPLE_COUNT` values of one unit, for each row of `states`."""
    chunk_length = _SAMPLE_COUNT if states.size < 2**14 else 1
    chunks = []
    for _ in range(_SAMPLE_COUNT // chunk_length):
        trajectories = stepper.compute_trajectories(states, chunk_length)
        states = trajectories[:, -1]
        chunks.append(trajectories[:, :, unit_index].copy())
    return np.hstack(chunks)


def _find_unit_index(network: AnalogNetwork, unit: int | str) -> int:
    """Return the index of `unit`. A string is an index only if the units have no names."""
    names = network.matrix.names
    if names and isinstance(unit, str):
        if unit in names:
            return names.index(unit)
    elif str(unit).isdecimal() and int(unit) < network.unit_count:
        return int(unit)
    raise InputError(f"the network has no unit {unit!r}")
