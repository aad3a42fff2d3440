"""The contracted operator. Run as a script, this file checks it on the ranks of an MPI launcher."""

import sys
from functools import reduce

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp

import accuracy_suite
import ergonet as en
import reference
from ergonet import planning
from ergonet.linalg.arithmetic import (
    DOUBLE_PRECISION,
    REDUCED_PRECISION,
    LinearArithmetic,
    LogArithmetic,
)
from ergonet.linalg.partition import Partition
from ergonet.operators.contracted import operator as contracted
from ergonet.operators.contracted import order, tiling
from ergonet.operators.factored import planning as factored
from ergonet.runtime import threads

TINY_TENSOR_BYTES = 2**9
ARITHMETICS = {"single": REDUCED_PRECISION, "double": DOUBLE_PRECISION, "log": LogArithmetic(1e5)}
BETAS_AND_PRECISIONS = [(2, "single"), (20, "double"), (900, "log")]


def build_operator(network, is_stationary_only=False, module=contracted):
    return module.plan_operator(network, en.ranks_of(), is_stationary_only).build()


def get_parameters(network):
    return {name: getattr(network, name) for name in ("weights", "thresholds", "beta", "alpha")}


def build_ring_weights(unit_count, shift):
    return np.roll(np.eye(unit_count) + en.gallery.ring(unit_count).weights, shift, axis=0)


def multiply_with_one_aggregate(operator, vector, arithmetic, exclude_dominant=False):
    partition = Partition(np.zeros(vector.size, dtype=np.int64), 1)
    product = operator.prepare_partitioned_product(
        partition, arithmetic, exclude_dominant=exclude_dominant
    )
    return product(vector).combine_blocks(np.full(1, arithmetic.one))


def check_products(parameters):
    matrix = reference.build_transition_matrix(**parameters)
    operator = build_operator(en.Network(**parameters))
    vector = np.random.default_rng(0).standard_normal(len(matrix)) * 1e20
    get_local = operator.layout.get_local_entries
    local_vector = get_local(vector)
    assert_allclose(operator.rmatvec(local_vector), get_local(vector @ matrix), atol=1e8, rtol=0)
    assert_allclose(operator.matvec(local_vector), get_local(matrix @ vector), atol=1e8, rtol=0)


def check_partitioned_product(network, precision, exclude_dominant):
    operator = build_operator(network)
    get_local = operator.layout.get_local_entries
    mantissas, exponents = reference.build_extended_matrix(**get_parameters(network))
    log_matrix = np.log(mantissas) + np.log(2) * exponents
    rng = np.random.default_rng(1)
    labels = rng.integers(0, 3, operator.size)
    log_vector = -9 * rng.random(operator.size)
    log_weights = np.array([-1, -9, 0.0])

    arithmetic = ARITHMETICS[precision]
    product = operator.prepare_partitioned_product(
        Partition(get_local(labels), 3), arithmetic, exclude_dominant=exclude_dominant
    )
    result = product(arithmetic.encode_logs(get_local(log_vector)))
    log_coarse_matrix = arithmetic.decode_logs(result.coarse_matrix)
    log_output = arithmetic.decode_logs(result.combine_blocks(arithmetic.encode_logs(log_weights)))

    if exclude_dominant:
        dominant = operator.split_dominant()
        assert_allclose(dominant.log_probability, get_local(log_matrix.max(axis=1)), atol=1e-12)
        log_matrix[np.arange(operator.size), operator.layout.allgather(dominant.targets)] = -np.inf
        assert_allclose(dominant.log_remainder, get_local(logsumexp(log_matrix, 1)), atol=1e-10)
    log_joint = log_vector[:, None] + log_matrix
    tolerance = 1e-5 if precision == "single" else 1e-10
    expected_output = logsumexp(log_weights[labels, None] + log_joint, axis=0)
    assert_allclose(log_output, get_local(expected_output), rtol=0, atol=tolerance)
    expected_coarse_matrix = [
        [logsumexp(log_joint[labels == g][:, labels == h]) for h in range(3)] for g in range(3)
    ]
    assert_allclose(log_coarse_matrix, expected_coarse_matrix, rtol=0, atol=tolerance)


def check_rotated_ring(unit_count, beta):
    rotated, ring = (en.Network(build_ring_weights(unit_count, k), beta=beta) for k in (3, 0))
    result = en.stationary(rotated, method="contracted")
    expected = en.stationary(ring, method="closed-form").probabilities()
    assert (
        reference.compute_relative_error(result.probabilities(), expected) <= result.error <= 1e-8
    )


@pytest.fixture(params=["default", "small tiles", "sliced"])
def size_limits(request, monkeypatch):
    """Make small networks take the code paths of large ones."""
    if request.param != "default":
        monkeypatch.setattr(order, "MIN_LANE_BITS", 2)
        monkeypatch.setattr(order, "MAX_ROW_BITS", 3)
        monkeypatch.setattr(tiling, "MIN_LANE_BITS", 2)
        monkeypatch.setattr(tiling, "TILE_BITS", 4)
    if request.param == "sliced":
        monkeypatch.setattr(contracted, "TENSOR_BYTES", TINY_TENSOR_BYTES)
        monkeypatch.setattr(contracted, "count_cached_aggregates", lambda *_: 1)


@pytest.mark.parametrize("seed", range(20))
def test_products_match_the_dense_matrix(seed, size_limits):
    check_products(accuracy_suite.generate_network_options(seed, max_units=7))


@pytest.mark.parametrize("weights", [[[1.0]], np.zeros((5, 5)), np.eye(6)[[0] * 6]])
def test_units_without_inputs_or_outputs_are_supported(weights, size_limits):
    check_products({"weights": weights, "thresholds": 0.2})


@pytest.mark.parametrize(("alpha", "exclude_dominant"), [(1, False), (1, True), (0.01, True)])
@pytest.mark.parametrize(("beta", "precision"), BETAS_AND_PRECISIONS)
def test_partitioned_product_is_accurate_in_every_entry(
    beta, precision, alpha, exclude_dominant, size_limits
):
    network = en.gallery.diluted(7, 2, beta=beta, alpha=alpha, thresholds=0.1)
    check_partitioned_product(network, precision, exclude_dominant)


def test_excluded_entries_match_split_dominant_at_ties(size_limits):
    check_partitioned_product(en.gallery.ring(7, beta=9), "double", exclude_dominant=True)


@pytest.mark.parametrize("is_stationary_only", [False, True])
@pytest.mark.parametrize(
    "network", [en.gallery.diluted(14, beta=2), en.gallery.torus(3, 4, beta=0.4, alpha=0.7)]
)
def test_full_tiles_on_threads_match_the_factored_product(network, is_stationary_only, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    monkeypatch.setattr(threads, "_MIN_THREADED_FLOPS", 0)
    operator = build_operator(network, is_stationary_only)
    factored_operator = build_operator(network, is_stationary_only, factored)
    vector = np.random.default_rng(0).random(operator.size)
    assert_allclose(operator.rmatvec(vector), factored_operator.rmatvec(vector), rtol=1e-12)
    assert_allclose(operator.matvec(vector), factored_operator.matvec(vector), rtol=1e-12)
    partition = Partition(np.arange(operator.size) % 3, 3)
    result = operator.prepare_partitioned_product(partition, DOUBLE_PRECISION)(vector)
    expected = factored_operator.prepare_partitioned_product(partition, DOUBLE_PRECISION)(vector)
    assert_allclose(result.coarse_matrix, expected.coarse_matrix, rtol=1e-11)


@pytest.mark.parametrize("magnitude", [1e-300, 1e-100, 1e300])
def test_products_are_accurate_at_any_magnitude(magnitude):
    network = en.gallery.diluted(6, 2, thresholds=0.1)
    matrix = reference.build_transition_matrix(**get_parameters(network))
    operator = build_operator(network)
    vector = -magnitude * np.random.default_rng(0).uniform(1, 2, 64)
    assert_allclose(operator.rmatvec(vector), vector @ matrix, rtol=1e-13)
    assert_allclose(operator.matvec(vector), matrix @ vector, rtol=1e-13)


@pytest.mark.parametrize(("precision", "tolerance"), [("double", 1e-13), ("single", 1e-5)])
def test_product_is_accurate_for_tensors_larger_than_the_caches(precision, tolerance):
    """Each unit depends only on its predecessor, so independent units stay independent."""
    unit_count = 23
    rng = np.random.default_rng(0)
    couplings = rng.uniform(-1, 1, unit_count)
    marginals = rng.uniform(0.3, 0.7, unit_count)
    weights = couplings[:, None] * np.roll(np.eye(unit_count), 1, axis=0)
    next_marginals = (1 + np.tanh(couplings) * np.roll(2 * marginals - 1, 1)) / 2
    distribution = reduce(np.kron, [[1 - p, p] for p in marginals[::-1]])
    expected = reduce(np.kron, [[1 - p, p] for p in next_marginals[::-1]])
    operator = build_operator(en.Network(weights, beta=1))
    output = multiply_with_one_aggregate(operator, distribution, ARITHMETICS[precision])
    assert abs(output / expected - 1).max() < tolerance


@pytest.mark.parametrize("seed", range(12))
def test_every_tile_copy_path_matches_the_factored_product(seed, monkeypatch):
    """Covers vectorised transposes, slices and symmetry, in each arithmetic."""
    monkeypatch.setattr(tiling, "TILE_BITS", 8 + seed % 5)
    monkeypatch.setattr(contracted, "TENSOR_BYTES", 2**16 if seed % 3 == 2 else 2**31)
    threshold = 0.1 if seed < 6 else 0.0
    network = en.gallery.diluted(12, 2 + seed % 2, beta=2, thresholds=threshold, seed=seed)
    operator = build_operator(network, is_stationary_only=True)
    factored_operator = build_operator(network, is_stationary_only=True, module=factored)
    rng = np.random.default_rng(seed)
    vector = rng.random(operator.size)
    vector[(rng.random(operator.size // 256) >= 0.7).repeat(256)] = 0.0
    assert_allclose(operator.matvec(vector), factored_operator.matvec(vector), rtol=1e-12)

    expected = factored_operator.rmatvec(vector)
    dominant = operator.split_dominant()
    dominant_terms = vector * np.exp(dominant.log_probability)
    dominant_output = np.bincount(dominant.targets, dominant_terms, operator.size)
    for exclude_dominant in (False, True):
        for is_single_precision in (False, True):
            arithmetic = LinearArithmetic(is_single_precision)
            output = multiply_with_one_aggregate(operator, vector, arithmetic, exclude_dominant)
            if exclude_dominant:
                output += dominant_output
            assert_allclose(output, expected, rtol=1e-5 if is_single_precision else 1e-12)
    log_vector = np.log(vector, out=np.full(operator.size, -np.inf), where=vector > 0)
    log_output = multiply_with_one_aggregate(operator, log_vector, LogArithmetic(1000.0))
    assert_allclose(np.exp(log_output), expected, rtol=1e-12)


def test_later_products_do_not_overwrite_earlier_results():
    operator = build_operator(en.gallery.diluted(8))
    vectors = np.random.default_rng(0).random((6, 256))
    copies = [operator.rmatvec(vector)[1::2].copy() for vector in vectors]
    np.testing.assert_array_equal([operator.rmatvec(vector)[1::2] for vector in vectors], copies)


def test_tensors_respect_the_memory_limit(monkeypatch):
    monkeypatch.setattr(contracted, "TENSOR_BYTES", 2**16)
    operator = build_operator(en.gallery.diluted(12))
    product = operator.prepare_partitioned_product(
        Partition(np.arange(4096) % 2, 2), DOUBLE_PRECISION, exclude_dominant=True
    )
    product(np.ones(4096)).combine_blocks(np.ones(2))
    buffer_bytes = [operator.workspace.get_buffer(key, 0, np.uint8).base.size for key in (0, 1)]
    assert operator.order.sliced_variables
    assert sum(buffer_bytes) <= 2**16 + 128


@pytest.mark.parametrize("seed", range(300, 320))
def test_stationary_distribution_matches_elimination(seed):
    parameters = accuracy_suite.generate_network_options(seed, max_units=7)
    outcome, _ = accuracy_suite.compare_with_reference(
        parameters, reference.solve_stationary(**parameters), "contracted"
    )
    assert outcome in ("correct", "not unique"), parameters


@pytest.mark.parametrize("beta", [1, 4])
def test_rotated_ring_matches_the_closed_form(beta):
    check_rotated_ring(12, beta)


def test_spectrum_matches_the_dense_matrix():
    network = en.gallery.diluted(8, beta=1.5, thresholds=0.1, alpha=0.8)
    moduli = np.sort(
        abs(np.linalg.eigvals(reference.build_transition_matrix(**get_parameters(network))))
    )[::-1]
    result = en.spectrum(network, 5, method="contracted")
    assert_allclose(abs(result.eigenvalues[:5]), moduli[:5], atol=1e-8)


def test_planner_selects_contraction_only_for_sparse_connectivity():
    def choose_method(network):
        requirements = planning.FULL_CHAIN_REQUIREMENTS
        return planning.choose_plan(network, en.ranks_of(), "auto", requirements).method

    assert choose_method(en.gallery.diluted(18)) == "contracted"
    assert {choose_method(en.gallery.asymmetric_glass(n)) for n in (10, 14, 18)} == {"factored"}
    with pytest.raises(en.InputError, match="sparse connectivity"):
        en.stationary(en.gallery.asymmetric_glass(18), method="contracted")


@pytest.mark.parametrize("rank_count", [2, 3])
def test_slices_are_distributed_over_ranks(launch, rank_count):
    process = launch(sys.executable, __file__, ranks=rank_count, OMP_NUM_THREADS="1")
    expected_output = f"passed on {rank_count} ranks\n"
    assert (process.returncode, process.stdout) == (0, expected_output), process.stderr


def run_distributed_checks():
    check_products({"weights": [[1.0]], "thresholds": 0.1})
    check_rotated_ring(9, beta=2)
    for is_sliced in (False, True):
        if is_sliced:
            contracted.TENSOR_BYTES = TINY_TENSOR_BYTES
            contracted.count_cached_aggregates = lambda *_: 1
        check_products(accuracy_suite.generate_network_options(7, max_units=7))
        for beta, precision in BETAS_AND_PRECISIONS:
            network = en.gallery.diluted(6, 2, beta=beta, thresholds=0.1)
            check_partitioned_product(network, precision, exclude_dominant=True)
    comm = en.ranks_of()
    if comm.rank == 0:
        print(f"passed on {comm.size} ranks")


if __name__ == "__main__":
    run_distributed_checks()
