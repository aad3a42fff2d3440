"""The cost of the factored operator on each device."""

from functools import partial

from ...arrays import Floats
from ...errors import InputError
from ...model.network import Network
from ...runtime.communicator import Communicator
from ...runtime.threads import get_threads_per_rank
from ..base import OperatorPlan
from ..blocked_product import get_output_bytes
from ..lumping import Orbits, find_orbits
from ..state_spaces import UnitSpace
from ..unit_operator import check_unit_count
from .cuda import GPU_FACTOR_BYTES, CudaFactoredOperator
from .operator import FactoredOperator

DEVICES = ("cpu", "cuda")
_HOST_FLOP_RATE = 4e10
_HOST_SECONDS_PER_TARGET = 3e-9
_GPU_FLOP_RATE = 2e14  # an average over products in double precision and on tensor cores


def plan_operator(
    network: Network,
    comm: Communicator,
    is_stationary_only: bool,
    fixed_states: Floats | None = None,
) -> OperatorPlan:
    """Return the plan of a `FactoredOperator`; see `OperatorPlan`."""
    if not network.schedule.is_synchronous:
        raise InputError(f"it requires update='parallel', not {network.update!r}")
    check_unit_count(network)
    orbits = find_orbits(network, fixed_states) if is_stationary_only else Orbits(network.size)
    source_count, target_count = orbits.estimate_size(), 2.0**network.size
    entry_count = source_count * target_count
    table_bytes = 3 * 8 * network.size * source_count / comm.size
    output_bytes = min(get_output_bytes(comm), 8 * entry_count)
    if comm.device == "cpu":
        vector_count = 8 + 3 * get_threads_per_rank(comm)
        memory = table_bytes + 8 * vector_count * target_count + 2 * output_bytes
        seconds = 2 * entry_count / _HOST_FLOP_RATE + _HOST_SECONDS_PER_TARGET * target_count
    else:
        vector_count = 40
        factor_bytes = min(GPU_FACTOR_BYTES, 8 * entry_count)
        memory = table_bytes + 8 * vector_count * target_count + 3 * (output_bytes + factor_bytes)
        seconds = 2 * entry_count / _GPU_FLOP_RATE
    operator_type = FactoredOperator if comm.device == "cpu" else CudaFactoredOperator
    build = partial(operator_type, network, comm, orbits)
    space = UnitSpace(network, orbits)
    return OperatorPlan("factored", source_count, memory, seconds, build, space)
