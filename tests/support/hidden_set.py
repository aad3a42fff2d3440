"""An iterate that is incorrect by a factor of 2 on a metastable set, with a negligible residual."""

import itertools

import numpy as np

import ergonet as en
from ergonet import planning
from ergonet.arrays import EPSILON, LOG_TINY, move_to_host
from ergonet.linalg.partition import Partition
from ergonet.linalg.vector import VectorLayout
from ergonet.solvers.monitor import ProgressMonitor
from ergonet.solvers.stationary.cycle import AggregationCycle, CycleParameters
from ergonet.solvers.stationary.iteration import Iteration, IterationState

UNIT_COUNT = 10
# A uniform right-hand side has a smaller component along a given mode with probability ≤ 1e-4.
UNLIKELY_PROJECTION = 1e-4 / np.sqrt(2)


def build_iteration(update, device):
    """Return the iteration, with one aggregate, and the unit left eigenvector of the slow mode."""
    weights = np.array(en.gallery.asymmetric_glass(UNIT_COUNT).weights)
    weights[-1], weights[-1, -1] = 0, 25
    network = en.Network(weights, 0.1, update=update)
    comm = planning.validate_collective_call(network, None, device)
    method = "factored" if update == "parallel" else "sequential"
    operator = planning.choose_plan(
        network, comm, method, planning.FULL_CHAIN_REQUIREMENTS
    ).operator
    probabilities = en.stationary(network, method="direct").probabilities().reshape(2, -1)
    log_iterate = comm.xp.asarray(np.log(probabilities * [[1], [2]]).ravel())
    dominant = operator.split_dominant() if operator.cost_model.always_excludes_dominant else None
    parameters = CycleParameters(operator, dominant, -LOG_TINY, ProgressMonitor(None, "check"))
    cycle = AggregationCycle(parameters, Partition.create_trivial(operator.layout))
    flux = (probabilities.ravel() * np.exp(move_to_host(cycle.log_jump_probability))).reshape(2, -1)
    mode = (flux / flux.sum(axis=1, keepdims=True) * [[1], [-1]]).ravel()
    return Iteration(cycle, log_iterate, 1e-8, IterationState()), mode / np.linalg.norm(mode)


def estimate_condition(monkeypatch, update, device, projections):
    """Return the condition estimate after trials whose right-hand sides have these `projections`.

    They are the components along the slow mode, and the last one repeats.
    """
    iteration, mode = build_iteration(update, device)
    assert iteration.residual < 1e-12
    change = move_to_host(iteration.result.log_output - iteration.log_iterate)
    scaled_change = change / (iteration.residual + EPSILON)
    remaining = itertools.chain(projections, itertools.repeat(projections[-1]))

    def draw_adversarial_vector(layout, seed):
        noise = np.random.default_rng(seed).uniform(-1, 1, layout.size)
        noise += (next(remaining) - mode @ (noise + scaled_change)) * mode
        return layout.xp.asarray(noise / 2)

    monkeypatch.setattr(VectorLayout, "create_random", draw_adversarial_vector)
    iteration._estimate_condition()
    return iteration.condition_estimate
