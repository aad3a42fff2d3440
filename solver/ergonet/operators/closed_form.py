"""The closed-form stationary distribution of a symmetric tanh network, over states or counts."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np

from ..errors import InputError, TooLarge
from ..linalg.vector import VectorLayout
from ..model.closed_form import (
    compute_log_closed_form,
    estimate_closed_form_error,
    find_closed_form_obstacle,
)
from ..model.distributions import DenseDistribution, Distribution
from ..model.exchangeable import ExchangeablePartition, find_exchangeable_partition
from ..model.network import Network
from ..runtime.communicator import Communicator
from .state_spaces import CountSpace

BYTES_PER_STATE = 32
_MAX_ENUMERATED_UNITS = 16  # Searching for exchangeable units would take longer than enumeration.


def plan_closed_form(
    network: Network, comm: Communicator
) -> tuple[float, float, Callable[[], Distribution]]:
    """Return the number of terms, the relative error, and a collective function that sums them."""
    if obstacle := find_closed_form_obstacle(network):
        raise InputError(obstacle)
    state_count, error = 2.0 ** min(network.size, 900), estimate_closed_form_error(network)
    if network.size > _MAX_ENUMERATED_UNITS:
        with suppress(InputError, TooLarge):
            classes = find_exchangeable_partition(network)
            if classes.state_count < state_count / 4:
                error += 4 * network.size * classes.field_error
                compute_distribution = partial(_compute_over_counts, network, comm, classes)
                return classes.state_count, error, compute_distribution
    return state_count, error, partial(_compute_over_states, network, comm)


def _compute_over_states(network: Network, comm: Communicator) -> Distribution:
    layout = VectorLayout(comm, 1 << network.size)
    weights = compute_log_closed_form(network, layout.local_range)
    weights -= comm.max_entry(weights)
    np.exp(weights, out=weights)
    weights /= comm.sum(weights.sum())
    return DenseDistribution(layout.allgather(weights))


def _compute_over_counts(
    network: Network, comm: Communicator, classes: ExchangeablePartition
) -> Distribution:
    from .populations.count_operator import compute_log_count_closed_form

    layout = VectorLayout(comm, classes.state_count)
    log_weights = compute_log_count_closed_form(network, classes, layout.local_range)
    log_weights -= comm.logsumexp_entries(log_weights)
    return CountSpace(network, classes).gather_distribution(layout, log_weights)
