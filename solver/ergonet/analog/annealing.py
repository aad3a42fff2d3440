"""Mean-field annealing: increase a uniform gain in stages, each with an α that excludes cycles.

For the gain μ the condition is α < 2/(1 + μ |λ|), where λ < 0 is the lowest eigenvalue of W. So one
eigensolve serves all stages. The dynamics omit the diagonal of W; see `_remove_self_couplings`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from operator import neg
from typing import Any

import numpy as np

from ..arrays import Floats
from ..linalg.distributed_matrix import DistributedMatrix, ScaledMatrix
from ..linalg.smallest_eigenpair import SmallestEigenpairSolver
from ..model.validation import parse_integer
from ..model.weights import LowRank, Weights, parse_weights
from ..notebook import HtmlReprMixin
from ..runtime.communicator import ranks_of
from ..solvers.monitor import Progress, ProgressCallback
from .initial_states import InitialStates
from .integrators.maps import SynchronousStepper
from .network import AnalogNetwork
from .validation import (
    MAX_MAGNITUDE,
    parse_count_or_values,
    parse_positive_scalar,
    parse_step_count,
)

_DEFAULT_STEP_FRACTION = 0.9  # at 1, the lowest mode would oscillate without decaying
_PERTURBATION = 1e-2  # separates the trajectories, which converge to one point at a low gain
_DEFAULT_GAIN_RATIO = 30
_DESCENT_RTOL = 1e-12  # of a unit's largest field; a smaller decrease may be rounding error


@dataclass(frozen=True, eq=False)
class Annealing(HtmlReprMixin):
    """The result of `anneal` or `max_cut`.

    Attributes
    ----------
    best, best_energy
        A binary state s (±1, or 0 and 1 for ``sigmoid``) and its energy −½ sᵀWs − bias·s. It is the
        local minimum that single flips reach from the rounded state of lowest energy.
    cut
        From `max_cut`, the total weight of the edges between units of opposite sign in `best`.
    gains, alphas
        The gain and α of each stage.
    energy
        The energy of the rounded state, by trajectory and stage.
    final
        The final analog state of each trajectory.
    lowest_weight_eigenvalue, solver
        The lowest eigenvalue of W without its diagonal, and the eigensolver's name.
    """

    best: Floats = field(repr=False)
    best_energy: float
    gains: Floats = field(repr=False)
    alphas: Floats = field(repr=False)
    energy: Floats = field(repr=False)
    final: Floats = field(repr=False)
    lowest_weight_eigenvalue: float
    solver: str
    cut: float | None = None

    @property
    def cuts(self) -> Floats | None:
        """From `max_cut`, the cut of the rounded state, by trajectory and stage."""
        return None if self.cut is None else self.cut - (self.energy - self.best_energy) / 2


def anneal(
    weights: Any,
    gains: Any = 40,
    bias: Any = 0.0,
    *,
    activation: Any = "tanh",
    starts: Any = 8,
    steps: int = 50,
    stride: float = _DEFAULT_STEP_FRACTION,
    symmetrize: bool = False,
    seed: int = 0,
    comm: Any = None,
    progress: ProgressCallback = None,
) -> Annealing:
    """Minimise −½ sᵀWs − bias·s over binary states s, by mean-field annealing. Collective.

    Parameters
    ----------
    weights, bias, activation, symmetrize
        The network, as for `cycle_free`. Self-couplings enter the energy but not the dynamics.
    gains
        The gain of each stage, or the number of stages. The gains then increase geometrically by a
        factor of 30, from the value at which the unpolarised state becomes unstable.
    starts, seed, comm, progress
        As for `simulate`. `seed` also determines the perturbations between stages.
    steps
        The number of steps per stage.
    stride
        Each α is this fraction of the cycle-free limit, and at most 1.

    Returns
    -------
    Annealing
        No single flip improves its best state, which need not be the global minimum.
    """
    comm = ranks_of(comm)
    network = AnalogNetwork.from_arguments(weights, 1.0, 1.0, bias, activation, symmetrize, comm)
    network.check_symmetric("annealing")
    return _run_annealing(network, gains, starts, steps, stride, seed, progress)


def max_cut(
    graph: Any,
    gains: Any = 40,
    *,
    starts: Any = 8,
    steps: int = 50,
    stride: float = _DEFAULT_STEP_FRACTION,
    symmetrize: bool = False,
    seed: int = 0,
    comm: Any = None,
    progress: ProgressCallback = None,
) -> Annealing:
    """Approximate the maximum cut of a weighted graph, by annealing W = −`graph`. Collective.

    Parameters
    ----------
    graph
        The symmetric weighted adjacency matrix, in any form that `anneal` accepts as `weights`.
    gains, starts, steps, stride, symmetrize, seed, comm, progress
        As for `anneal`.

    Returns
    -------
    Annealing
        The signs of `best` define the partition, and `cut` is its weight.
    """
    network = AnalogNetwork.from_arguments(graph, 1.0, 1.0, 0.0, "tanh", symmetrize, ranks_of(comm))
    network.check_symmetric("a cut")
    weight_sum = float(network.matrix.multiply_vector(np.ones(network.unit_count)).sum())
    network = _transform_weights(network, neg)
    result = _run_annealing(network, gains, starts, steps, stride, seed, progress)
    return replace(result, cut=weight_sum / 4 - result.best_energy / 2)


def _run_annealing(
    network: AnalogNetwork,
    gains: Any,
    starts: Any,
    steps: int,
    step_fraction: float,
    seed: int,
    progress: ProgressCallback,
) -> Annealing:
    comm = network.matrix.comm
    with comm.synchronize_errors():
        steps = parse_step_count(steps)
        seed = parse_integer(seed, "seed", 0)
        step_fraction = parse_positive_scalar(step_fraction, "stride")
        stage_count, gains = parse_count_or_values(gains, "gains", MAX_MAGNITUDE)
    comm.check_same("options", stage_count, gains, steps, step_fraction, seed)
    network, energy_offset = _remove_self_couplings(network)
    initial = InitialStates(network, starts, seed)
    initial.check_memory(2 * stage_count + 2 * steps)
    with network.matrix:
        eigenpair = SmallestEigenpairSolver(ScaledMatrix(network.matrix), seed).solve_to_rtol(1e-3)
    if gains is None:
        # Rounded to two digits, so that the schedule does not depend on the number of ranks.
        scale = float(f"{max(eigenpair.largest_value, 0.05 * eigenpair.norm):.2g}") or 1.0
        gains = np.geomspace(1 / scale, _DEFAULT_GAIN_RATIO / scale, stage_count)
    alphas = np.minimum(step_fraction * 2 / (1 + gains * max(-eigenpair.lower_bound, 0.0)), 1.0)

    network = network.to_local()
    lower_bound = network.activation.lower_bound
    states = initial.create_states(initial.local_indices)
    start_indices = np.array(initial.local_indices)
    energies = np.empty((len(states), stage_count))
    local_best = (np.inf, 0, 0, np.empty(0))  # energy, stage and start index to break ties, state
    with network.matrix.limit_blas_threads():
        for stage in range(stage_count if len(states) else 0):
            if stage > 0:
                noise = network.generate_random_states(initial.local_indices, seed + stage)
                states += _PERTURBATION * (noise - states)
            stage_network = network.replace_parameters(gain=gains[stage], alpha=alphas[stage])
            SynchronousStepper(stage_network).take_steps(states, start_indices, steps)
            rounded = np.where(states >= (1 + lower_bound) / 2, 1.0, lower_bound)
            energies[:, stage] = _compute_binary_energies(network, rounded)
            row = int(energies[:, stage].argmin())
            stage_best = energies[row, stage], stage, start_indices[row], rounded[row].copy()
            local_best = min(local_best, stage_best)
            if progress:
                progress(Progress("annealing", (stage + 1) * steps, (stage + 1) / stage_count))
        candidates = initial.batch_comm.allgather_large(local_best)
        best_energy, *_, best_rounded = min(candidates, key=lambda candidate: candidate[:3])
        # Rounding maps all unpolarised units to one value, which can be far from any minimum.
        best_state = _descend_to_local_minimum(network, best_rounded)
        if (best_state != best_rounded).any():
            best_energy = _compute_binary_energies(network, best_state[None])[0]
    best_energy, best_state = initial.batch_comm.allgather_large((best_energy, best_state))[0]
    return Annealing(
        best=best_state,
        best_energy=float(best_energy + energy_offset),
        gains=gains,
        alphas=alphas,
        energy=initial.allgather_rows(energies + energy_offset),
        final=initial.allgather_rows(states),
        lowest_weight_eigenvalue=eigenpair.value,
        solver=eigenpair.solver_name,
    )


def _compute_binary_energies(network: AnalogNetwork, states: Floats) -> Floats:
    """Return −½ sᵀWs − bias·s for each row s of `states`. Collective."""
    return -(states * (network.matrix.multiply_batch(states) / 2 + network.bias)).sum(axis=1)


def _transform_weights(network: AnalogNetwork, transform: Callable[[Any], Any]) -> AnalogNetwork:
    """Return the network with `transform` applied to the rows that this rank stores. Collective."""
    matrix = network.matrix
    if matrix.replicated is None:
        weights = Weights(transform(matrix.local_rows), matrix.names, matrix.local_range)
    else:
        weights = Weights(transform(matrix.replicated), matrix.names)
    return replace(network, matrix=DistributedMatrix(parse_weights(weights), matrix.comm))


def _remove_self_couplings(network: AnalogNetwork) -> tuple[AnalogNetwork, float]:
    """Return a network with a zero diagonal, and the offset from its energy to the original's.

    On binary states w_ii s_i² is a constant, or w_ii s_i for 0/1 units. On analog states it is a
    spurious quadratic term: if negative it keeps a unit from saturating, and if positive it freezes
    the unit. Collective.
    """
    matrix = network.matrix
    diagonal = matrix.layout.allgather(matrix.statistics.diagonal)
    if not diagonal.any():
        return network, 0.0
    first_row = matrix.local_range.start if matrix.replicated is None else 0
    network = _transform_weights(network, partial(_zero_diagonal, first_row=first_row))
    if network.activation.lower_bound == 0:
        return replace(network, bias=network.bias + diagonal / 2), 0.0
    return network, -float(diagonal.sum()) / 2


def _descend_to_local_minimum(network: AnalogNetwork, state: Floats) -> Floats:
    """Return a binary state, of no higher energy, that no single flip improves. Collective.

    The diagonal must be zero. Each trial flips the units with the largest energy decreases.
    It costs one product. Their number doubles if the energy decreases, and halves otherwise.
    """
    matrix = network.matrix
    field_bounds = matrix.layout.allgather(matrix.statistics.row_norms) + np.abs(network.bias)
    tolerances = _DESCENT_RTOL * field_bounds
    fields = matrix.multiply_vector(state) + network.bias
    flip_count = matrix.size
    while True:
        changes = 1 + network.activation.lower_bound - 2 * state
        decreases = changes * fields
        candidates = np.flatnonzero(decreases > tolerances)
        if not candidates.size:
            return state
        units = candidates[np.argsort(-decreases[candidates], kind="stable")[:flip_count]]
        trial = state.copy()
        trial[units] += changes[units]
        trial_fields = matrix.multiply_vector(trial) + network.bias
        decrease = (changes * (fields + trial_fields))[units].sum() / 2
        if units.size == 1 or decrease > tolerances[units].sum():
            state, fields = trial, trial_fields
            flip_count = 2 * units.size
        else:
            flip_count = units.size // 2


def _zero_diagonal(matrix: Any, first_row: int) -> Any:
    """Return a copy of the rows from `first_row` on, without their self-couplings."""
    if isinstance(matrix, LowRank):
        return replace(matrix, shift=-matrix.weight * len(matrix.patterns))
    matrix = matrix.copy()
    if isinstance(matrix, np.ndarray):
        np.fill_diagonal(matrix[:, first_row:], 0)
        return matrix
    entries = matrix.tocoo(copy=False)
    matrix.data[entries.row + first_row == entries.col] = 0
    matrix.eliminate_zeros()
    return matrix
