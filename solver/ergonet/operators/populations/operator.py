"""P on the S = ∏(n_c + 1) count vectors of classes of n_c exchangeable units.

States with the same counts are equally probable, so the distribution of the counts determines that
of the units. The modes that are not symmetric under exchange are missing here; see `sectors`.
"""

from functools import partial

import numpy as np

from ...arrays import Floats
from ...model.exchangeable import ExchangeablePartition, find_exchangeable_partition
from ...model.network import Network
from ...model.transitions import is_spin_flip_symmetric
from ...runtime.communicator import Communicator
from ..base import OperatorPlan
from ..lumping import SpinFlipLumping
from ..state_spaces import CountSpace, create_impossible_transitions_error
from .count_operator import compute_log_odds
from .parallel import ParallelCountOperator
from .sequential import SequentialCountOperator

_SECTOR_PRODUCT_RATIO = 0.3  # products in a sector with one pair, per product in the count chain
_FIELD_SAMPLE_COUNT = 257


def plan_operator(
    network: Network,
    comm: Communicator,
    is_stationary_only: bool,
    fixed_states: Floats | None = None,
) -> OperatorPlan:
    """Plan the operator on count vectors; see `OperatorPlan`."""
    classes = find_exchangeable_partition(network, fixed_states)
    _check_full_support(network, classes)
    uses_spin_flip = is_stationary_only and fixed_states is None and is_spin_flip_symmetric(network)
    lumping = SpinFlipLumping(classes.state_count, uses_spin_flip)
    operator_type = get_operator_type(network)
    memory, seconds, iteration_factor = operator_type.estimate_costs(comm, classes, lumping)
    sector_count = np.count_nonzero(classes.self_excess[classes.sizes > 1])
    return OperatorPlan(
        method="populations",
        state_count=lumping.size,
        memory=memory,
        product_seconds=seconds,
        build=partial(operator_type, network, comm, classes, lumping),
        space=CountSpace(network, classes),
        iteration_factor=iteration_factor,
        is_lumped=True,
        spectrum_cost_factor=1 + _SECTOR_PRODUCT_RATIO * float(sector_count),
    )


def get_operator_type(network: Network) -> type[ParallelCountOperator | SequentialCountOperator]:
    return ParallelCountOperator if network.schedule.is_synchronous else SequentialCountOperator


def _check_full_support(network: Network, classes: ExchangeablePartition) -> None:
    """Raise `InputError` if a transition is impossible at a sample of the scaled fields.

    The operator evaluates the response at all of them when it is built.
    """
    if network.response.positive:
        return
    scaled_fields = np.linspace(-1, 1, _FIELD_SAMPLE_COUNT)[:, None] * classes.bounds
    log_odds = compute_log_odds(network, scaled_fields, np.zeros(1), np.ones(1))
    if network.response.edges or not np.isfinite(log_odds).all():
        raise create_impossible_transitions_error(network)
