"""The closed-form stationary distribution of networks with g = tanh and diag(β)W symmetric.

With synchronous updates and α = 1, the chain is reversible and

    π(y) ∝ exp(−Σ β_i θ_i y_i) ∏ cosh(β_i u_i(y)).

With single-unit updates, any α and no self-coupling, π is the Gibbs distribution

    π(y) ∝ exp(Σ β_i y_i (u_i(y) − θ_i)/2).
"""

import math
from typing import Any

import numpy as np

from ..arrays import EPSILON, Floats
from .network import Network
from .states import decode_spins, iterate_batches
from .weights import find_asymmetric_pair


def find_closed_form_obstacle(network: Network) -> str | None:
    """Return the reason why the closed form does not apply, or None if it applies."""
    if network.response.tanh_rate is None:
        return f"the response is {network.response.name}, not tanh or logistic"
    if obstacle := network.schedule.find_closed_form_obstacle(network.conditionals):
        return obstacle
    beta, weights = network.beta, network.weights
    # One pair of entries rejects most asymmetric networks in constant time.
    is_corner_symmetric = math.isclose(beta[0] * weights[0, -1], beta[-1] * weights[-1, 0])
    if not is_corner_symmetric or find_asymmetric_pair(network.conditionals.couplings):
        return "beta times the weights is not symmetric"
    return None


def compute_log_closed_form(network: Network, states: range, xp: Any = np) -> Floats:
    """Return log π on `states`, up to a constant, as an array of the namespace `xp`."""
    conditionals, rate = network.conditionals, network.response.tanh_rate or 0.0
    biases = xp.asarray(-rate * conditionals.offsets)
    log_weights = xp.empty(len(states))
    for batch_slice, batch in iterate_batches(states, xp):
        spins = decode_spins(batch, network.size)
        fields = rate * conditionals.compute_scaled_fields(spins)
        log_weights[batch_slice] = network.schedule.compute_log_closed_form(spins, fields, biases)
    return log_weights


def estimate_closed_form_error(network: Network) -> float:
    """Estimate the largest relative error of the closed form in double precision."""
    return 8 * EPSILON * float(network.scaled_field_bounds.sum() + network.size)
