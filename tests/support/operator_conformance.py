"""Checks of the operator interface against the independent dense matrix of `reference`.

They run on any device and any number of ranks. Every check is collective.
"""

from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product

import numpy as np
import pytest
from scipy.sparse.csgraph import csgraph_from_dense, floyd_warshall

import ergonet as en
import reference
from ergonet.arrays import compute_log, move_to_host
from ergonet.linalg.arithmetic import DOUBLE_PRECISION, REDUCED_PRECISION, LogArithmetic
from ergonet.linalg.partition import Partition
from ergonet.operators.derived import CyclicProductOperator, RestartedOperator
from ergonet.operators.state_spaces import CountSpace

LINEAR_ARITHMETICS = (DOUBLE_PRECISION, REDUCED_PRECISION)
LOG_ARITHMETIC = LogArithmetic(1e5)
ARITHMETICS = (*LINEAR_ARITHMETICS, LOG_ARITHMETIC)
DOUBLE_RTOL = 1e-10
DOUBLE_FLOOR = 1e-300
LOG_WEIGHTS = np.array([-1, -9, 0.0])


@dataclass(frozen=True)
class ExpectedChain:
    """The transitions that an operator must represent.

    Attributes
    ----------
    log_transitions, column_targets
        A row for each of the operator's states, and the target state of each column. Several
        columns may have one target, because a dominant transition can be part of a lumped entry.
    disaggregation
        Maps a distribution to unnormalised probabilities of the 2^N states, if there is a `space`.
    is_synchronous
        Whether `min_log_probability` bounds every entry, and each row's maximum is dominant.
    """

    log_transitions: np.ndarray
    column_targets: np.ndarray
    disaggregation: np.ndarray | None = None
    is_synchronous: bool = False

    def build_log_matrix(self, excluded_columns=None):
        """Return log P, or log R if `excluded_columns` holds each row's dominant column."""
        log_transitions = self.log_transitions.copy()
        if excluded_columns is not None:
            log_transitions[np.arange(len(log_transitions)), excluded_columns] = -np.inf
        return sum_log_columns(log_transitions, self.column_targets, len(log_transitions))


def sum_log_columns(log_matrix, labels, label_count):
    sums = np.full((label_count, len(log_matrix)), -np.inf)
    np.logaddexp.at(sums, labels, log_matrix.T)
    return sums.T


def build_reference_log_matrix(network):
    """Return log P on the 2^N states."""
    names = "weights", "thresholds", "beta", "alpha", "tie", "coding", "update"
    parameters = {name: getattr(network, name) for name in names}
    mantissas, exponents = reference.build_extended_matrix(
        response=network.response.name, **parameters
    )
    return compute_log(mantissas) + np.log(2) * exponents


def build_expected_chain(operator, log_matrix=None):
    """Return the chain of an operator on orbits or counts, from log P on the 2^N states."""
    network, space = operator.network, operator.space
    if log_matrix is None:
        log_matrix = build_reference_log_matrix(network)
    bits = np.arange(len(log_matrix))[:, None] >> np.arange(network.size) & 1
    labels = column_targets = space.find_indices(2.0 * bits - 1)
    representatives = np.unique(labels, return_index=True)[1][: operator.size]
    if isinstance(space, CountSpace):  # A dominant transition leads to counts, not to one state.
        log_matrix = sum_log_columns(log_matrix, labels, space.size)
        column_targets = np.arange(space.size)
        if operator.size < space.size:  # The operator also lumps each state with its spin flip.
            column_targets = np.minimum(column_targets, column_targets[::-1])
        labels = column_targets[labels]
    # The partition must be lumpable: all members of a lumped state have the same lumped row.
    lumped_rows = sum_log_columns(log_matrix, column_targets, operator.size)
    np.testing.assert_allclose(lumped_rows, lumped_rows[representatives][labels], 1e-12, 1e-12)
    membership = labels == np.arange(operator.size)[:, None]
    return ExpectedChain(
        log_matrix[representatives],
        column_targets,
        membership / membership.sum(axis=1, keepdims=True),
        network.schedule.is_synchronous,
    )


def check_operator(operator, expected=None, arithmetics=ARITHMETICS, rtol=DOUBLE_RTOL):
    """Run every check that applies to `operator`, by default against `build_expected_chain`."""
    if expected is None:
        expected = build_expected_chain(operator)
    log_matrix = expected.build_log_matrix()
    if hasattr(operator, "matvec"):
        check_plain_products(operator, np.exp(log_matrix), rtol)
    if hasattr(operator, "space"):
        check_min_log_probability(operator, log_matrix, expected.is_synchronous)
        check_gather_distribution(operator, expected.disaggregation)
    dominant_columns = check_dominant_transitions(operator, expected)
    log_matrices = {}  # by the value of exclude_dominant
    if dominant_columns is not None:
        log_matrices[True] = expected.build_log_matrix(dominant_columns)
    if dominant_columns is None or not operator.cost_model.always_excludes_dominant:
        log_matrices[False] = log_matrix
    check_partitioned_products(operator, log_matrices, arithmetics, rtol)
    check_signed_partitioned_products(operator, log_matrices, rtol)


def check_plain_products(operator, matrix, rtol):
    """Check `rmatvec` and `matvec` for zero, positive and signed vectors."""
    layout = operator.layout
    generator = np.random.default_rng(0)
    positive = np.exp(-5 - 9 * generator.random(operator.size))
    vectors = [0 * positive, positive, 1e20 * generator.standard_normal(operator.size)]
    inputs = [layout.scatter_from_host(vector).copy() for vector in vectors]
    outputs = [(operator.rmatvec(local), operator.matvec(local)) for local in inputs]
    for vector, local, (left, right) in zip(vectors, inputs, outputs, strict=True):
        assert_unmodified(layout, local, vector)
        assert_product_close(layout.gather_to_host(left), vector, matrix, rtol)
        assert_product_close(layout.gather_to_host(right), vector, matrix.T, rtol)


def check_min_log_probability(operator, log_matrix, is_synchronous):
    if is_synchronous:
        minimum = log_matrix.min()
    else:
        graph = csgraph_from_dense(np.abs(log_matrix), null_value=np.inf)
        minimum = -floyd_warshall(graph).max()
    assert operator.min_log_probability <= minimum + DOUBLE_RTOL


def check_gather_distribution(operator, disaggregation):
    layout = operator.layout
    distribution = np.random.default_rng(0).dirichlet(np.ones(operator.size))
    local = layout.scatter_from_host(np.log(distribution)).copy()
    actual = operator.space.gather_distribution(layout, local).to_dense()
    expected = distribution @ disaggregation
    np.testing.assert_allclose(actual, expected / expected.sum(), rtol=1e-12)
    assert_unmodified(layout, local, np.log(distribution))


def check_dominant_transitions(operator, expected):
    """Check `split_dominant`, and return the column of each dominant transition, or None."""
    dominant = operator.split_dominant()
    if dominant is None:
        return None
    gather, sources = operator.layout.gather_to_host, np.arange(operator.size)
    targets = sources if dominant.targets is None else gather(dominant.targets)
    log_probability = gather(dominant.log_probability)
    log_remainder = gather(dominant.log_remainder)
    if dominant.targets is None and np.isnan(log_probability).all():  # The interface allows this.
        log_probability = np.log1p(-np.exp(log_remainder))
    # Ties leave a choice, so select the column to `targets` with the closest probability.
    distances = abs(expected.log_transitions.clip(-1e300) - log_probability.clip(-1e300)[:, None])
    is_candidate = expected.column_targets == targets[:, None]
    columns = np.where(is_candidate, distances, np.inf).argmin(axis=1)
    log_transitions = expected.log_transitions.copy()
    np.testing.assert_allclose(log_probability, log_transitions[sources, columns], 1e-10, 1e-12)
    if expected.is_synchronous:
        np.testing.assert_allclose(log_probability, log_transitions.max(axis=1), 1e-10, 1e-12)
    log_transitions[sources, columns] = -np.inf
    expected_remainder = np.logaddexp.reduce(log_transitions, axis=1)
    np.testing.assert_allclose(log_remainder, expected_remainder, rtol=0, atol=DOUBLE_RTOL)
    return columns


def check_partitioned_products(operator, log_matrices, arithmetics, rtol):
    """Check each entry for every combination of options.

    All products are prepared and applied before any result is read, and all blocks are combined
    before any output is read, so a product that overwrites another's data fails.
    """
    layout, cost_model = operator.layout, operator.cost_model
    generator = np.random.default_rng(1)
    max_count = min(LOG_WEIGHTS.size, operator.size, cost_model.max_aggregate_count)
    pending = []
    for count, include_diagonal in [(max_count, False), (max_count, True), (1, False)]:
        labels = generator.permutation(operator.size) % count
        partition = Partition(layout.scatter_from_host(labels).copy(), count)
        for arithmetic, exclude_dominant in product(arithmetics, log_matrices):
            options = {"exclude_dominant": exclude_dominant, "include_diagonal": include_diagonal}
            log_vector = -5 - 9 * generator.random(operator.size)
            local = layout.scatter_from_host(arithmetic.encode_logs(log_vector)).copy()
            compute_product = operator.prepare_partitioned_product(partition, arithmetic, **options)
            # A later call must not depend on this one.
            compute_product(layout.create_full(arithmetic.one))
            result = compute_product(local)
            pending.append((result, partition, labels, arithmetic, options, local, log_vector))

    outputs = []
    for result, partition, _, arithmetic, *_ in pending:
        combinations = []
        for log_weights in (LOG_WEIGHTS[: partition.count], np.zeros(partition.count)):
            weights = arithmetic.encode_logs(log_weights).copy()
            combinations.append((log_weights, result.combine_blocks(weights)))
            np.testing.assert_array_equal(weights, arithmetic.encode_logs(log_weights))
        outputs.append(combinations)

    for case, combinations in zip(pending, outputs, strict=True):
        result, partition, labels, arithmetic, options, local, log_vector = case
        log_terms = log_vector[:, None] + log_matrices[options["exclude_dominant"]]
        log_blocks = sum_log_columns(log_terms.T, labels, partition.count).T
        tolerances = get_tolerances(arithmetic, cost_model, rtol)
        with annotate_failures(f"{partition.count} aggregates, {arithmetic}, {options}"):
            assert_unmodified(layout, local, arithmetic.encode_logs(log_vector))
            assert_unmodified(layout, partition.labels, labels)
            for log_weights, output in combinations:
                actual = arithmetic.decode_logs(layout.gather_to_host(output))
                expected = np.logaddexp.reduce(log_weights[:, None] + log_blocks)
                assert_logs_close(actual, expected, *tolerances)
            if partition.count > 1:
                is_defined = ~np.eye(partition.count, dtype=bool) | options["include_diagonal"]
                actual = arithmetic.decode_logs(result.coarse_matrix[is_defined])
                expected = sum_log_columns(log_blocks, labels, partition.count)[is_defined]
                assert_logs_close(actual, expected, *tolerances)


def check_signed_partitioned_products(operator, log_matrices, rtol):
    """Check signed vectors and weights, as a Krylov solver passes them, in double precision."""
    layout = operator.layout
    generator = np.random.default_rng(2)
    count = min(LOG_WEIGHTS.size, operator.size, operator.cost_model.max_aggregate_count)
    labels = generator.permutation(operator.size) % count
    partition = Partition(layout.scatter_from_host(labels), count)
    vector = generator.uniform(-1, 1, operator.size)
    weights = np.array([-0.7, 0.2, 1])[:count]
    for exclude_dominant, log_matrix in log_matrices.items():
        matrix = np.exp(log_matrix)
        result = operator.prepare_partitioned_product(
            partition, DOUBLE_PRECISION, exclude_dominant=exclude_dominant, include_diagonal=True
        )(layout.scatter_from_host(vector))
        output = layout.gather_to_host(result.combine_blocks(weights))
        assert_product_close(output, vector * weights[labels], matrix, rtol)
        if count > 1:
            membership = labels == np.arange(count)[:, None]
            coarse_matrix = result.coarse_matrix
            assert_product_close(coarse_matrix, membership * vector, matrix @ membership.T, rtol)


def check_restarted_operator(inner, expected):
    """Check a chain that restarts from `inner`, with rates that include 0 and 1."""
    generator = np.random.default_rng(3)
    rates = generator.choice([0, 1e-9, 0.3, 1], inner.size)
    start = generator.dirichlet(np.ones(inner.size)) * (np.arange(inner.size) % 4 == 0)
    log_rates, log_start = compute_log(rates), compute_log(start / start.sum())
    local_logs = map(inner.layout.scatter_from_host, (log_rates, log_start))
    operator = RestartedOperator(inner, *local_logs, inner.min_log_probability)
    log_surviving = compute_log(1 - rates)[:, None] + expected.log_transitions
    log_transitions = np.hstack([log_surviving, log_rates[:, None] + log_start])
    column_targets = np.append(expected.column_targets, np.arange(inner.size))
    check_operator(operator, ExpectedChain(log_transitions, column_targets))


def check_cyclic_product_operator(inner, expected, period):
    """Check the product of `inner` with a cyclic shift."""
    log_shift = compute_log(np.roll(np.eye(period), 1, axis=1))
    log_transitions = expected.log_transitions[:, None, :, None] + log_shift[:, None, :]
    column_targets = (period * expected.column_targets[:, None] + np.arange(period)).ravel()
    expected = ExpectedChain(log_transitions.reshape(inner.size * period, -1), column_targets)
    check_operator(CyclicProductOperator(inner, period), expected)


def check_even_odd_operator(operator):
    """Check the chain of two flips between even states, and its extension to the odd states."""
    indices = np.arange(operator.size)
    even = indices + operator.size * (np.bitwise_count(indices) % 2).astype(int)
    matrix = np.exp(build_reference_log_matrix(operator.network))
    rates = matrix * (1 - np.eye(len(matrix)))
    exit_probabilities = rates.sum(axis=1)
    two_flips = (rates @ (rates / exit_probabilities[:, None]))[np.ix_(even, even)]
    transitions = np.hstack([two_flips, np.diag(matrix.diagonal()[even])])
    disaggregation = (np.eye(len(matrix)) + rates / exit_probabilities)[even]
    expected = ExpectedChain(compute_log(transitions), np.tile(indices, 2), disaggregation)
    check_operator(operator, expected, LINEAR_ARITHMETICS, rtol=1e-12)
    check_log_arithmetic_raises(operator)


def check_log_arithmetic_raises(operator):
    partition = Partition.create_trivial(operator.layout)
    exclude_dominant = operator.cost_model.always_excludes_dominant
    with pytest.raises(en.ConvergenceError):
        operator.prepare_partitioned_product(
            partition, LOG_ARITHMETIC, exclude_dominant=exclude_dominant
        )


def get_tolerances(arithmetic, cost_model, double_rtol):
    """Return the relative tolerance, and the logarithm of the least value that it applies to."""
    if arithmetic.is_log:
        return double_rtol, -arithmetic.log_range
    if arithmetic.allows_reduced_precision:
        return 2 * cost_model.reduced_precision_error, np.log(cost_model.reduced_precision_floor)
    return double_rtol, np.log(DOUBLE_FLOOR)


def assert_logs_close(actual, expected, tolerance, log_floor):
    actual, expected = np.maximum(actual, log_floor), np.maximum(expected, log_floor)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=False)


def assert_product_close(actual, left, right, rtol):
    """Compare with `left` @ `right` by the componentwise error bound, for a nonnegative `right`."""
    bound = rtol * (abs(left) @ right) + DOUBLE_FLOOR * max(1, abs(left).max())
    assert np.max(abs(actual - left @ right) / bound) <= 1


def assert_unmodified(layout, local, replicated):
    np.testing.assert_array_equal(move_to_host(local), layout.get_local_entries(replicated))


@contextmanager
def annotate_failures(description):
    try:
        yield
    except Exception as error:
        error.add_note(description)
        raise
