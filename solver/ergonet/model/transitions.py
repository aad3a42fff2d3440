"""One step of a network: functions of a `Network` over its conditionals and its schedule."""

import math
from typing import Any

import numpy as np

from ..arrays import Floats, Integers
from ..errors import ConvergenceError
from .labelled_states import parse_state
from .network import Network, validate_network
from .states import decode_spins

_MAX_LOG_TAIL_ERROR = -23.0  # A relative error of 1e-10.


def step_probability(network: Network, source: Any, target: Any) -> float:
    """Return the transition probability P(`source`, `target`), for any number of units.

    Parameters
    ----------
    network
        The network.
    source, target
        States: text such as ``"+-+"``, indices, sequences of values, or mappings by unit name.
    """
    return math.exp(log_step_probability(network, source, target))


def log_step_probability(network: Network, source: Any, target: Any) -> float:
    """Return log P(`source`, `target`), which does not underflow.

    Parameters
    ----------
    network, source, target
        As for `step_probability`.
    """
    names = validate_network(network).names
    source, target = parse_state(source, names, "source"), parse_state(target, names, "target")
    return network.schedule.compute_log_probability(network.conditionals, source, target)


def mean_successor(network: Network, state: Any) -> Floats:
    """Return E[y' | y] in the network's coding. Iterating it does not give later means.

    Parameters
    ----------
    network
        The network.
    state
        The state y, in any form that `step_probability` accepts.
    """
    spins = parse_state(state, validate_network(network).names)
    if network.coding == "01":
        return network.schedule.compute_up_probabilities(network.conditionals, spins)
    return compute_mean_spins(network, spins)


def likeliest_successor(network: Network, state: Any, *, seed: Any = 0) -> Floats:
    """Return the units' values, in the network's coding, in a most probable next state.

    With synchronous updates and α = 1 this is sgn g(βu). The network's `tie` selects among equally
    probable states: ``"up"`` prefers +1, ``"keep"`` prefers no change, and ``"random"`` samples.

    Parameters
    ----------
    network, state
        As for `mean_successor`.
    seed
        An integer or a NumPy generator, for random ties.
    """
    spins = parse_state(state, validate_network(network).names)
    successor = network.schedule.find_most_probable_successor(
        network.conditionals, spins, network.tie, np.random.default_rng(seed)
    )
    return (successor + 1) / 2 if network.coding == "01" else successor


def compute_log_flips(network: Network, states: Integers) -> tuple[Floats, Floats]:
    """Return each selected unit's log flip and stay probabilities, with a row per state."""
    return network.conditionals.compute_log_flips(decode_spins(states, network.size))


def check_tail_resolution(network: Network, log_range: Any) -> Any:
    """Return the relative error of the response's tails at e^−`log_range`; raise if it is large."""
    log_error = max(network.response.log_resolution) + log_range
    if np.max(log_error) > _MAX_LOG_TAIL_ERROR:
        raise ConvergenceError(
            "the response's tails do not resolve the smallest flip probabilities, which determine "
            "the result; give them as logarithms, with from_tails(log=True)"
        )
    return np.exp(log_error)


# Shorthands for the members of `UpdateSchedule` and `ThresholdConditionals`, which document them.


def build_log_transition_matrix(network: Network) -> Floats:
    return network.schedule.build_log_transition_matrix(network.conditionals)


def build_log_submatrix(network: Network, states: Integers) -> Floats:
    return network.schedule.build_log_submatrix(network.conditionals, states)


def find_dominant_transitions(
    network: Network, states: Integers
) -> tuple[Integers, Floats, Floats]:
    return network.schedule.find_dominant_transitions(network.conditionals, states)


def compute_mean_spins(network: Network, spins: Floats) -> Floats:
    return network.schedule.compute_mean_spins(network.conditionals, spins)


def compute_log_flips_of_spins(network: Network, spins: Floats) -> tuple[Floats, Floats]:
    return network.conditionals.compute_log_flips(spins)


def compute_log_flips_at_fields(
    network: Network, scaled_fields: Floats, spins: Floats, alpha: Floats
) -> tuple[Floats, Floats]:
    return network.conditionals.compute_log_flips_at_fields(scaled_fields, spins, alpha)


def compute_scaled_fields(network: Network, spins: Floats) -> Floats:
    return network.conditionals.compute_scaled_fields(spins)


def round_to_breakpoints(network: Network, scaled_fields: Floats, bounds: Floats) -> Floats:
    return network.conditionals.round_to_breakpoints(scaled_fields, bounds)


def compute_field_ranges(network: Network) -> Floats:
    return network.conditionals.compute_field_ranges()


def estimate_rounding_error(network: Network, log_range: float) -> float:
    return network.conditionals.estimate_rounding_error(log_range)


def is_spin_flip_symmetric(network: Network) -> bool:
    return network.conditionals.is_spin_flip_symmetric


def has_full_support(network: Network) -> bool:
    return network.conditionals.has_full_support()


def is_monotone_on_grid(network: Network) -> bool:
    return network.conditionals.is_monotone_on_grid()
