"""P when each step updates one random unit: N + 1 entries per row.

Each rank sums over the neighbours of its local states, whose values it fetches for each product.
The rates of tanh units are computed on demand, and other rates are tabulated.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache, cached_property, partial

import numpy as np

from ...arrays import Floats, Integers, move_like
from ...errors import InputError
from ...linalg.arithmetic import Arithmetic
from ...linalg.partition import Partition
from ...model.network import Network
from ...model.states import decode_spins
from ...model.transitions import (
    compute_log_flips_at_fields,
    compute_scaled_fields,
    round_to_breakpoints,
)
from ...runtime.communicator import Communicator
from ..base import (
    CostModel,
    DominantTransitions,
    OperatorPlan,
    PartitionedProduct,
    PartitionedResult,
)
from ..lumping import Orbits, find_orbits
from ..state_spaces import UnitSpace
from ..unit_operator import UnitOperator, check_unit_count
from .cuda import CudaStencil
from .even_odd import EvenOddOperator
from .rates import LANES, build_factored_rates, has_factored_rates
from .stencil import FLOPS_PER_TERM, HostStencil, Rates, Stencil

DEVICES = ("cpu", "cuda")
_COST_MODEL = CostModel(
    cheap_aggregate_count=256,
    aggregates_at_high_noise=False,  # They cost more than the products that they save.
    has_cheap_coarse_matrix=True,
    always_excludes_dominant=True,
    smoothing_step_count=3,
)
_SECONDS_PER_FACTORED_TERM = 2.5e-10
_SECONDS_PER_TABULATED_TERM = 6e-10
_GPU_SECONDS_PER_TERM = 4e-12
_REPLICATED_VECTOR_COUNT = 5  # for finding the basins, and for the result
_EVEN_ODD_MAX_VECTOR_COUNT = 32
_EVEN_ODD_ITERATION_FACTOR = 2.5


def plan_operator(
    network: Network,
    comm: Communicator,
    is_stationary_only: bool,
    fixed_states: Floats | None = None,
) -> OperatorPlan:
    """Return the plan of a `SequentialOperator`, and of its even-odd reduction if that applies."""
    if not network.schedule.is_single_unit:
        raise InputError(f"it requires update='sequential', not {network.update!r}")
    check_unit_count(network)
    orbits = Orbits(network.size)
    if is_stationary_only:
        orbits = find_orbits(network, fixed_states, uses_automorphisms=False)
    is_tabulated = not has_factored_rates(network)
    is_host = comm.device == "cpu"

    halo_vectors = 2 * min(2 + 2 * math.log2(comm.size), comm.size)
    distributed_vectors = halo_vectors
    if is_tabulated:  # P·v requires a second table.
        distributed_vectors += network.size if is_stationary_only else 2 * network.size
    if is_stationary_only and is_host:  # 10 bytes for each state and adjacent aggregate
        distributed_vectors += network.size / 2
    memory = 8 * orbits.size * (distributed_vectors / comm.size + _REPLICATED_VECTOR_COUNT)
    host_term_seconds = _SECONDS_PER_TABULATED_TERM if is_tabulated else _SECONDS_PER_FACTORED_TERM
    term_seconds = host_term_seconds if is_host else _GPU_SECONDS_PER_TERM
    seconds = orbits.size * (network.size + 2) * term_seconds
    build = partial(SequentialOperator, network, comm, orbits)
    space = UnitSpace(network, orbits)
    iteration_factor = math.sqrt(network.size)
    plan = OperatorPlan("sequential", orbits.size, memory, seconds, build, space, iteration_factor)
    if is_tabulated or orbits.uses_spin_flip or orbits.size < 2 * LANES:
        return plan

    even_count = orbits.size // 2
    result_vectors = 3 if is_host else 0  # The result is never on a GPU.
    reduced = replace(
        plan,
        state_count=even_count,
        memory=8 * even_count * ((2 + halo_vectors) / comm.size + result_vectors),
        build=partial(_build_even_odd_operator, network, comm),
        iteration_factor=_EVEN_ODD_ITERATION_FACTOR,
        max_vector_count=_EVEN_ODD_MAX_VECTOR_COUNT,
    )
    return replace(plan, reduced=reduced)


def _build_even_odd_operator(network: Network, comm: Communicator) -> EvenOddOperator:
    stencil_type = HostStencil if comm.device == "cpu" else CudaStencil
    masks = 1 << np.arange(network.size - 1)
    return EvenOddOperator(network, stencil_type(comm, 1 << masks.size, masks))


class SequentialOperator(UnitOperator):
    """A *rate* is the probability of the transition that flips one unit."""

    checkpoint_name = "SequentialOperator"

    def __init__(self, network: Network, comm: Communicator, orbits: Orbits) -> None:
        super().__init__(network, comm, orbits, flops_per_state=FLOPS_PER_TERM * network.size)
        self.cost_model = _COST_MODEL
        # Orbits under y → −y are numbered so that a unit's flip still toggles fixed bits.
        masks = orbits.find_indices(1 << np.arange(network.size))
        self._uses_factored_rates = self.size >= LANES and has_factored_rates(network)
        self._stencil: Stencil
        if comm.device == "cpu":
            stencil = HostStencil(
                comm, self.size, masks, partial(_compute_log_rates, network, False)
            )
            if self._uses_factored_rates:
                stencil.outward_rates = build_factored_rates(network, False, stencil.block_size)
            self._stencil = stencil
        else:
            self._stencil = CudaStencil(comm, self.size, masks)
        self._inward_rates, log_minima = self._build_rates(is_inward=True)
        self.min_log_probability = -float(comm.max(-log_minima).sum())

    def rmatvec(self, vector: Floats) -> Floats:
        return self._stencil.apply_rates(self._inward_rates, self._diagonal, vector)

    def matvec(self, vector: Floats) -> Floats:
        return self._stencil.apply_rates(self._outward_rates, self._diagonal, vector)

    def split_dominant(self) -> DominantTransitions:
        stencil = self._stencil
        if isinstance(stencil, HostStencil) and stencil.outward_rates:
            idle_probability = (1 - self.network.alpha).mean()
            log_totals = stencil.compute_log_stay_and_exit(stencil.outward_rates, idle_probability)
            return DominantTransitions(None, *log_totals)
        return super().split_dominant()

    def prepare_partitioned_product(
        self,
        partition: Partition,
        arithmetic: Arithmetic,
        *,
        exclude_dominant: bool = False,
        include_diagonal: bool = False,
    ) -> PartitionedProduct:
        assert exclude_dominant
        stencil, is_log = self._stencil, arithmetic.is_log
        rates = self._log_inward_rates if is_log else self._inward_rates

        @cache
        def prepare_coarse_matrix() -> Callable[[Floats], Floats]:
            labels = partition.labels.astype(np.int16)
            return stencil.prepare_coarse_matrix(
                rates, labels, partition.count, include_diagonal, is_log
            )

        def compute_product(vector: Floats) -> PartitionedResult:
            def combine_blocks(weights: Floats) -> Floats:
                weighted = vector
                if partition.count > 1 or weights[0] != arithmetic.one:
                    weighted = arithmetic.multiply(vector, partition.prolong(weights))
                return stencil.apply_rates(rates, None, weighted, is_log)

            if partition.count == 1:
                return PartitionedResult(np.zeros((1, 1)), combine_blocks)
            local_matrix = prepare_coarse_matrix()(vector)
            return PartitionedResult(
                arithmetic.sum_over_ranks(self.comm, local_matrix), combine_blocks
            )

        return compute_product

    def _build_rates(self, is_inward: bool, is_log: bool = False) -> tuple[Rates, Floats]:
        """Return the rates of entering or leaving each state, and each unit's minimum log rate."""
        stencil = self._stencil
        if self._uses_factored_rates and not is_log:
            rates = build_factored_rates(self.network, is_inward, stencil.block_size)
            return stencil.load_factored_rates(rates), rates.compute_log_minima()
        return stencil.tabulate_rates(partial(_compute_log_rates, self.network, is_inward), is_log)

    @cached_property
    def _outward_rates(self) -> Rates:
        return self._build_rates(is_inward=False)[0]

    @cached_property
    def _log_inward_rates(self) -> Rates:
        return self._build_rates(is_inward=True, is_log=True)[0]

    @cached_property
    def _diagonal(self) -> Floats:
        return self._stencil.load_diagonal(np.exp(self.split_dominant().log_probability))


def _compute_log_rates(network: Network, is_inward: bool, states: Integers) -> Floats:
    """Return the log rates of entering or leaving `states`, by state and unit."""
    spins = decode_spins(states, network.size)
    scaled_fields = compute_scaled_fields(network, spins)
    if is_inward:  # The source is the neighbour, in which the unit has the opposite spin.
        scaled_fields -= move_like(2 * network.conditionals.couplings.diagonal(), spins) * spins
        scaled_fields = round_to_breakpoints(network, scaled_fields, network.scaled_field_bounds)
        spins = -spins
    log_flips, _ = compute_log_flips_at_fields(network, scaled_fields, spins, network.alpha)
    return log_flips - math.log(network.size)
