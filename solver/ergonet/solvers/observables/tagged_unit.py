"""Chains in which one unit is tagged, for the observables that require products with P."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from ... import planning
from ...arrays import Booleans, Floats, Integers, get_namespace, move_like
from ...linalg.vector import VectorLayout
from ...model.distributions import MAX_LISTED_UNITS, DenseDistribution, SparseDistribution
from ...model.states import decode_spins
from ...model.transitions import compute_log_flips_at_fields, round_to_breakpoints
from ...operators.base import Operator
from ...operators.lumping import SpinFlipLumping
from ...runtime.communicator import Communicator
from ...runtime.memory import check_memory
from .expectations import UNRESOLVED_MASS, CountEvaluator, ExpectationEvaluator, StateEvaluator

_MAX_SPARSE_ENTRIES = 2**25
_LOOKUP_UNITS = 12  # The number of units whose configurations form a small lookup table.


@dataclass(frozen=True, eq=False)
class TaggedUnitChain:
    """A chain whose states determine the spin of one unit of a class. Vectors are distributed.

    Attributes
    ----------
    spins, log_flip, log_stay
        For each configuration, the unit's aligned spin, and the log probabilities that it flips
        and that it stays if it is selected.
    compute_marginals
        Returns two rows: a vector's sums over the states where a unit is −1, and +1. There is a
        column for an untagged unit of each class, and then one for the tagged unit. Collective.
    leakage
        The mass that `distribution` loses in one step.
    configurations
        Each state's configuration. States share one if they agree in the unit and its inputs.
    """

    operator: Operator | SparseTransitionMatrix
    distribution: Floats
    spins: Floats
    log_flip: Floats
    log_stay: Floats
    compute_marginals: Callable[[Floats], Floats]
    leakage: float = 0.0
    configurations: Integers | slice = field(default_factory=lambda: slice(None))


class SparseTransitionMatrix:
    """P on the states of a sparse distribution, with a leakage below that distribution's error.

    `states` is replicated; `rows` and `distribution` are distributed. Construction is collective.
    """

    def __init__(self, evaluator: StateEvaluator, comm: Communicator) -> None:
        from ...operators.truncated.operator import assemble_truncated_matrix
        from ...operators.truncated.states import RetainedStates

        states, probabilities = evaluator.sparse_states, evaluator.probabilities
        assert states is not None
        max_leakage = max(evaluator.error if evaluator.is_truncated else 0, UNRESOLVED_MASS)
        min_flux = max_leakage / 1e4  # Entries with a smaller flux π(y) P(y, y') are dropped.
        while True:
            retained = RetainedStates(states, np.maximum(probabilities / min_flux, 1))
            self.states = retained.states
            self.layout = VectorLayout(comm, self.states.size)
            local_states = self.layout.get_local_entries(self.states)
            self.distribution = probabilities[np.searchsorted(states, local_states)]
            matrix = assemble_truncated_matrix(evaluator.network, retained, comm)
            self.rows = matrix.rows
            dropped, escaped = comm.sum(
                np.array([matrix.dropped_mass, matrix.exit_mass]) @ self.distribution
            )
            is_accurate = dropped <= max(max_leakage, escaped)
            if is_accurate or comm.sum(self.rows.nnz) > _MAX_SPARSE_ENTRIES:
                break
            min_flux /= 10
        self.leakage = float(dropped + escaped)

    def matvec(self, vector: Floats) -> Floats:
        return self.rows @ self.layout.allgather(vector)


def requires_sparse_matrix(evaluator: StateEvaluator) -> bool:
    """Return whether no matrix-free operator has the states of the distribution."""
    is_too_large = evaluator.network.size > MAX_LISTED_UNITS
    return evaluator.sparse_states is not None and (evaluator.is_truncated or is_too_large)


def iterate_tagged_chains(
    evaluator: ExpectationEvaluator, comm: Communicator
) -> Iterator[TaggedUnitChain]:
    """Yield the chain that tags the representative of each class. Collective."""
    if evaluator.xp is np:
        comm = replace(comm, device="cpu")
    if isinstance(evaluator, CountEvaluator):
        labels = range(evaluator.class_sizes.size)
        return (_build_count_chain(evaluator, label, comm) for label in labels)
    assert isinstance(evaluator, StateEvaluator)
    return _iterate_state_chains(evaluator, comm)


def _iterate_state_chains(
    evaluator: StateEvaluator, comm: Communicator
) -> Iterator[TaggedUnitChain]:
    network, conditionals = evaluator.network, evaluator.network.conditionals
    operator: Operator | SparseTransitionMatrix
    if requires_sparse_matrix(evaluator):
        operator = SparseTransitionMatrix(evaluator, comm)
        states = operator.layout.get_local_entries(operator.states)
        distribution, leakage = operator.distribution, operator.leakage
    else:
        operator = planning.plan_observable_products(network, comm).operator
        states = operator.layout.create_indices()
        distribution = operator.layout.scatter_from_host(evaluator.distribution.to_dense())
        leakage = 0.0

    def compute_marginals(unit: int, vector: Floats) -> Floats:
        if isinstance(operator, SparseTransitionMatrix):
            sums = comm.sum(SparseDistribution(network.size, states, vector).compute_marginals())
        else:
            sums = DenseDistribution(operator.layout.allgather(vector)).compute_marginals()
        return np.column_stack([sums, sums[:, unit]])

    for unit, couplings in enumerate(conditionals.couplings):
        input_mask = (couplings != 0) | (np.arange(network.size) == unit)
        example_states, configurations = _index_configurations(input_mask, states)
        spins = np.where((example_states >> unit) & 1, 1.0, -1.0)
        with comm.synchronize_errors():
            fields = _compute_weighted_sums(couplings, example_states) - conditionals.offsets[unit]
            fields = round_to_breakpoints(network, fields, network.scaled_field_bounds[unit])
            log_flips = compute_log_flips_at_fields(network, fields, spins, network.alpha[[unit]])
        marginals = partial(compute_marginals, unit)
        yield TaggedUnitChain(
            operator, distribution, spins, *log_flips, marginals, leakage, configurations
        )


def _index_configurations(
    unit_mask: Booleans, states: Integers
) -> tuple[Integers, Integers | slice]:
    """Return a state for each configuration of the units of `unit_mask`, and each state's index."""
    units = np.flatnonzero(unit_mask)
    if units.size > _LOOKUP_UNITS or 1 << units.size >= states.size:
        return states, slice(None)
    example_states = (decode_spins(np.arange(1 << units.size), units.size) > 0) @ (1 << units)
    # Bit k of an index is worth 2^k (y + 1)/2.
    half_bit_values = np.where(unit_mask, 2.0 ** (np.cumsum(unit_mask) - 2), 0)
    indices = _compute_weighted_sums(half_bit_values, states) + half_bit_values.sum()
    return move_like(example_states, states), indices.astype(np.int64)


def _compute_weighted_sums(weights: Floats, states: Integers) -> Floats:
    """Return Σ w·y by table lookup, so that all N fields cost about N passes instead of N²."""
    sums = get_namespace(states).zeros(states.size)
    for first_unit in range(0, weights.size, _LOOKUP_UNITS):
        block = weights[first_unit : first_unit + _LOOKUP_UNITS]
        if block.any():
            table = move_like(decode_spins(np.arange(1 << block.size), block.size) @ block, states)
            sums += table[(states >> first_unit) & (table.size - 1)]
    return sums


def _build_count_chain(
    evaluator: CountEvaluator, label: int, comm: Communicator
) -> TaggedUnitChain:
    """Move one unit of the class `label` into its own class, which doubles the state count."""
    from ...operators.populations.parallel import ParallelCountOperator
    from ...operators.populations.sequential import SequentialCountOperator

    network, original = evaluator.network, evaluator.classes
    class_count, class_size = original.sizes.size, original.sizes[label]
    parents, tag = np.arange(class_count), label
    if class_size > 1:
        parents, tag = np.append(parents, label), class_count
    labels = original.labels.copy()
    labels[evaluator.representatives[label]] = tag
    classes = replace(
        original,
        labels=labels,
        sizes=np.bincount(labels),
        couplings=original.couplings[np.ix_(parents, parents)],
        self_excess=original.self_excess[parents],
        offsets=original.offsets[parents],
        alpha=original.alpha[parents],
        bounds=original.bounds[parents],
    )

    is_synchronous = network.schedule.is_synchronous
    operator_class = ParallelCountOperator if is_synchronous else SequentialCountOperator
    lumping = SpinFlipLumping(classes.state_count, False)
    vector_bytes = 8 * planning.OBSERVABLE_VECTOR_COUNT * classes.state_count / comm.size
    required_bytes = operator_class.estimate_costs(comm, classes, lumping)[0] + vector_bytes
    check_memory(comm, required_bytes, "the chain of counts with a tagged unit", "use more nodes")
    operator = operator_class(network, comm, classes, lumping)

    counts = classes.decode_counts(operator.layout.create_indices())
    spins = np.where(counts[:, tag], 1.0, -1.0)
    original_counts = counts[:, :class_count].copy()
    if class_size > 1:
        original_counts[:, label] += counts[:, tag]
    up_counts = original_counts[:, label]
    group_sizes = np.where(spins > 0, up_counts, class_size - up_counts)
    probabilities = evaluator.probabilities[original.encode_counts(original_counts)]
    distribution = probabilities * group_sizes / class_size
    with comm.synchronize_errors():
        fields = classes.compute_class_fields(counts)[:, tag] + spins * classes.self_excess[tag]
        log_flips = compute_log_flips_at_fields(network, fields, spins, classes.alpha[[tag]])

    def compute_marginals(vector: Floats) -> Floats:
        sums = np.array([vector @ (classes.sizes - counts), vector @ counts]) / classes.sizes
        return comm.sum(sums)[:, [*range(class_count), tag]]

    return TaggedUnitChain(operator, distribution, spins, *log_flips, compute_marginals)
