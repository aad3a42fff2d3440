"""P for sparse connectivity, as a product of one conditional probability table per unit.

A product introduces the new units one at a time, and sums out each old unit after its last reader.
With at most N + w variables in each tensor, it takes about N·2^(N + w) multiplications.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from ...arrays import Floats, Integers
from ...errors import InputError
from ...linalg.arithmetic import DOUBLE_PRECISION, Arithmetic
from ...linalg.partition import Partition
from ...model.network import Network
from ...runtime.communicator import Communicator
from ..base import CostModel, DominantTransitions, OperatorPlan, PartitionedProduct
from ..lumping import Orbits, find_orbits
from ..state_spaces import UnitSpace
from ..unit_operator import UnitOperator, check_unit_count
from .factors import (
    build_dependency_matrix,
    build_unit_factors,
    find_dominant_entries,
    fuse_factors,
    remove_dominant_entries,
    restrict_to_sources,
)
from .order import ContractionOrder, plan_contraction_order
from .product import AggregateTransitions, Contraction, Workspace
from .tiling import plan_slice

TENSOR_BYTES = 2**31  # per rank, for the tensors that passes read and write
_MAX_INPUTS = 14
_BYTES_PER_ENTRY = 32  # Two tensors of doubles, each of which `exclude_dominant` doubles in size.
_AGGREGATE_CACHE_BYTES = 2**29  # per rank
_MIN_CACHED_AGGREGATES = 32  # at any size, since the solver itself holds more vectors than this
# The time to spend on a new partition, which costs one product per aggregate.
_CHEAP_PARTITION_SECONDS = 2e-3
_MAX_PARTITION_SECONDS = 60.0
# Costs per state on one core.
_VECTOR_SECONDS = 5e-10
_LUMPING_SECONDS = 2e-9
_COMMUNICATION_SECONDS = 4e-9
# Each pass wakes the threads again, so only a tenth of a product's flops count towards threading.
_EFFECTIVE_FLOP_RATE = 4e9


def plan_operator(
    network: Network,
    comm: Communicator,
    is_stationary_only: bool,
    fixed_states: Floats | None = None,
) -> OperatorPlan:
    """Plan the contracted operator; see `OperatorPlan`."""
    if not network.schedule.is_synchronous:
        raise InputError(f"it requires update='parallel', not {network.update!r}")
    dependencies = build_dependency_matrix(network)
    if (input_count := dependencies.sum(axis=1).max()) > _MAX_INPUTS:
        raise InputError(
            f"it requires sparse connectivity, with at most {_MAX_INPUTS} inputs per unit, "
            f"not {input_count}"
        )
    check_unit_count(network)
    max_tensor_size = max(TENSOR_BYTES // _BYTES_PER_ENTRY, 1)
    order = plan_contraction_order(dependencies, max_tensor_size, comm.size)
    orbits = find_orbits(network, fixed_states) if is_stationary_only else Orbits(network.size)
    orbit_count, state_count = orbits.estimate_size(), 2.0**network.size

    memory = _BYTES_PER_ENTRY * order.max_tensor_size + 8 * (5 * state_count + 8 * orbit_count)
    if is_stationary_only:
        cached_count = min(count_cached_aggregates(orbit_count, comm), orbit_count)
        memory += 8 * orbit_count / comm.size * cached_count

    slice_seconds = order.slice_seconds
    if orbits.automorphism_generators:
        # Few states are representatives, so the early tensors are mostly zero; but lumping is slow.
        slice_seconds = slice_seconds / 2 + _LUMPING_SECONDS * state_count
    rank_seconds = order.slices_per_rank * slice_seconds + _VECTOR_SECONDS * orbit_count
    if comm.size > 1:
        rank_seconds += _COMMUNICATION_SECONDS * orbit_count
    seconds = comm.size * rank_seconds
    # Aggregates and `exclude_dominant` are free in a factored product, and here double the cost.
    iteration_factor = 2.0 if is_stationary_only else 1.0
    build = partial(ContractedOperator, network, comm, orbits, order, seconds)
    space = UnitSpace(network, orbits)
    return OperatorPlan("contracted", orbit_count, memory, seconds, build, space, iteration_factor)


def count_cached_aggregates(state_count: float, comm: Communicator) -> int:
    """Return the maximum number of columns that `AggregateTransitions` may cache."""
    return max(int(_AGGREGATE_CACHE_BYTES * comm.size / (8 * state_count)), _MIN_CACHED_AGGREGATES)


class ContractedOperator(UnitOperator):
    """During a product, each rank holds the replicated vector and contracts some of the slices."""

    checkpoint_name = "ContractedOperator"

    def __init__(
        self,
        network: Network,
        comm: Communicator,
        orbits: Orbits,
        order: ContractionOrder,
        product_seconds: float,
    ) -> None:
        flops_per_state = _EFFECTIVE_FLOP_RATE * product_seconds / orbits.size
        super().__init__(network, comm, orbits, flops_per_state)
        self.order = order
        self.workspace = Workspace(orbits, self.layout, self.thread_pool)
        with comm.synchronize_errors():
            self.unit_factors = build_unit_factors(network)
        self.min_log_probability = float(sum(f.log_values.min() for f in self.unit_factors))
        self._max_cached_count = count_cached_aggregates(self.size, comm)
        cheap_count = _CHEAP_PARTITION_SECONDS / product_seconds
        cheap_count = np.clip(cheap_count, 1, CostModel.cheap_aggregate_count)
        max_count = min(self._max_cached_count, _MAX_PARTITION_SECONDS / product_seconds)
        max_count = np.clip(max_count, 2 * _MIN_CACHED_AGGREGATES, CostModel.max_aggregate_count)
        self.cost_model = replace(
            self.cost_model,
            cheap_aggregate_count=int(cheap_count),
            max_aggregate_count=int(max_count),
            has_cheap_coarse_matrix=True,
        )
        self._contractions: dict[tuple[bool, ...], Contraction] = {}
        self._aggregate_transitions: dict[tuple[bool, ...], AggregateTransitions] = {}

    def rmatvec(self, vector: Floats) -> Floats:
        return self.get_contraction().rmatvec(vector, self.workspace.find_max_exponent(vector))

    def matvec(self, vector: Floats) -> Floats:
        exponent = self.workspace.find_max_exponent(vector)
        return self.get_contraction(is_transposed=True).matvec(vector, exponent)

    def prepare_partitioned_product(
        self,
        partition: Partition,
        arithmetic: Arithmetic,
        *,
        exclude_dominant: bool = False,
        **_: bool,
    ) -> PartitionedProduct:
        # The solver prepares several products for one partition, which can share the transitions.
        key = exclude_dominant, arithmetic.is_log
        transitions = self._aggregate_transitions.get(key)
        if transitions is None or transitions.partition.labels is not partition.labels:
            full_precision = arithmetic if arithmetic.is_log else DOUBLE_PRECISION
            transposed = self.get_contraction(full_precision, exclude_dominant, is_transposed=True)
            transitions = AggregateTransitions(transposed, partition, self._max_cached_count)
            self._aggregate_transitions = {key: transitions}
        contraction = self.get_contraction(arithmetic, exclude_dominant)
        return partial(transitions.compute_product, contraction.rmatvec)

    def split_dominant(self) -> DominantTransitions:
        targets = np.empty(self.layout.local_size, dtype=np.int64)
        log_probability, log_remainder = np.empty((2, self.layout.local_size))

        def fill_batch(batch: slice, states: Integers) -> None:
            entries = find_dominant_entries(self.unit_factors, states)
            targets[batch], log_probability[batch], log_remainder[batch] = entries

        self.map_local_states(fill_batch)
        orbit_targets = self.orbits.find_indices(targets)
        return DominantTransitions(orbit_targets, log_probability, log_remainder)

    def get_contraction(
        self,
        arithmetic: Arithmetic = DOUBLE_PRECISION,
        exclude_dominant: bool = False,
        *,
        is_transposed: bool = False,
    ) -> Contraction:
        """Return the cached contraction for x·P, or for P·v if `is_transposed`."""
        # A contraction does not depend on the `log_range` of its arithmetic.
        is_single_precision = arithmetic.allows_reduced_precision
        key = is_transposed, exclude_dominant, arithmetic.is_log, is_single_precision
        if key in self._contractions:
            return self._contractions[key]
        order = self.order
        stage_counts = [len(stages) for stages in order.passes]
        factors = fuse_factors(self.unit_factors, order)
        source, target = order.old_variables, order.new_variables
        if is_transposed:
            # Only the rows of the representatives are required, and the kernels skip zeros.
            states = self.workspace.representatives
            factors = [restrict_to_sources(f, states, order.unit_count) for f in reversed(factors)]
            stage_counts.reverse()
            source, target = target, source
        if exclude_dominant:
            factors = remove_dominant_entries(factors)
        plan = plan_slice(factors, stage_counts, source, target, order.sliced_variables)
        self._contractions[key] = Contraction(plan, self.workspace, arithmetic)
        return self._contractions[key]
