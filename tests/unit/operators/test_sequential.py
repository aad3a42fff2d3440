"""Sequential updates. Run as a script, this checks the operator on the ranks of a launcher."""

import sys

import numpy as np
import pytest

import accuracy_suite
import ergonet as en
import reference
from ergonet.linalg.partition import Partition
from ergonet.operators.sequential import operator as sequential
from ergonet.operators.sequential import stencil
from ergonet.runtime import threads
from hard_cases import SEQUENTIAL_START
from operator_conformance import ARITHMETICS, check_operator


def draw_network(seed, max_unit_count):
    return accuracy_suite.generate_network_options(seed, max_unit_count) | {"update": "sequential"}


@pytest.mark.parametrize("method", ["auto", "direct", "sequential"])
def test_a_start_on_the_attractors_does_not_stall_the_iteration(method):
    result = en.stationary(en.Network(**SEQUENTIAL_START), method=method)
    expected = reference.solve_stationary(**SEQUENTIAL_START)
    assert expected.min() == pytest.approx(0.014209336618611, rel=1e-12)
    assert reference.compute_relative_error(result.probabilities(), expected) <= result.error


@pytest.mark.parametrize("seed", range(60))
def test_a_subset_of_the_accuracy_suite(seed):
    parameters = draw_network(seed, max_unit_count=8)
    expected = reference.solve_stationary(**parameters)
    for method in ("auto", "sequential"):
        outcome, _ = accuracy_suite.compare_with_reference(parameters, expected, method)
        assert outcome in ("correct", "not unique")


@pytest.mark.parametrize("seed", range(10))
def test_products_match_the_reference_matrix(seed):
    parameters = draw_network(seed, max_unit_count=7)
    matrix = reference.build_transition_matrix(**parameters)
    operator = en.transition_operator(en.Network(**parameters))
    vector = np.random.default_rng(seed).standard_normal(len(matrix))
    np.testing.assert_allclose(vector @ operator, vector @ matrix, atol=1e-12)
    np.testing.assert_allclose(operator @ vector, matrix @ vector, atol=1e-12)


@pytest.mark.parametrize("block_size", [16, 32, 4096])
@pytest.mark.parametrize(
    ("unit_count", "beta"), [(1, 3), (4, 3), (6, 0.5), (7, 25), (7, 60), (7, 120)]
)
def test_every_rate_has_a_small_relative_error(unit_count, beta, block_size, monkeypatch):
    """The last β is beyond the range of factored rates. Thread boundaries fall inside blocks."""
    monkeypatch.setattr(stencil, "_HALO_BLOCK_SIZE", block_size)
    monkeypatch.setattr(
        threads.ThreadPool, "create_for_flops", lambda *_, **__: threads.ThreadPool(3, False)
    )
    rng = np.random.default_rng(unit_count)
    parameters = {
        "weights": rng.uniform(-1, 1, (unit_count, unit_count)) * 5 / (unit_count + 1),
        "thresholds": rng.uniform(-0.2, 0.2, unit_count),
        "alpha": np.where(beta < 1, rng.random(unit_count), 1),
        "beta": beta,
        "update": "sequential",
    }
    matrix = reference.build_transition_matrix(**parameters)
    operator = sequential.plan_operator(en.Network(**parameters), en.ranks_of(), False).build()
    identity = np.eye(len(matrix))
    tolerances = {"rtol": 1e-11, "atol": 1e-300}
    np.testing.assert_allclose([operator.rmatvec(row) for row in identity], matrix, **tolerances)
    np.testing.assert_allclose([operator.matvec(row) for row in identity], matrix.T, **tolerances)
    exit_probabilities = (matrix * (1 - identity)).sum(axis=1)
    np.testing.assert_allclose(
        np.exp(operator.split_dominant().log_remainder), exit_probabilities, **tolerances
    )


def check_conformance(response, beta, thresholds, unit_count=7):
    """Without thresholds, each state is lumped with its spin flip. Collective."""
    network = en.gallery.asymmetric_glass(
        unit_count, response=response, beta=beta, thresholds=thresholds, update="sequential"
    )
    operator = sequential.plan_operator(network, en.ranks_of(), True).build()
    check_operator(operator)
    # The interface leaves the diagonal undefined, but this operator must save its cost.
    partition = Partition(operator.layout.create_indices() % 3, 3)
    for arithmetic in ARITHMETICS:
        product = operator.prepare_partitioned_product(partition, arithmetic, exclude_dominant=True)
        result = product(operator.layout.create_full(arithmetic.one))
        np.testing.assert_array_equal(result.coarse_matrix.diagonal(), arithmetic.zero)


RESPONSES_AND_BETAS = [("tanh", 1), ("tanh", 40), ("laplace", 9), ("tanh", 900)]


@pytest.mark.parametrize("thresholds", [0, 0.1])
@pytest.mark.parametrize(("response", "beta"), RESPONSES_AND_BETAS)
def test_conformance_with_several_blocks_and_chunks(response, beta, thresholds, monkeypatch):
    monkeypatch.setattr(stencil, "_HALO_BLOCK_SIZE", 32)
    monkeypatch.setattr(stencil, "CHUNK_SIZE", 50)
    check_conformance(response, beta, thresholds)


@pytest.mark.parametrize("magnitude", [1e-280, 1e100, 1e305])
def test_products_are_accurate_at_any_magnitude(magnitude):
    parameters = {
        "weights": en.gallery.asymmetric_glass(7).weights,
        "beta": 9,
        "update": "sequential",
    }
    matrix = reference.build_transition_matrix(**parameters)
    operator = en.transition_operator(en.Network(**parameters))
    vector = -magnitude * np.random.default_rng(0).uniform(1, 2, 128)
    np.testing.assert_allclose(vector @ operator, vector @ matrix, rtol=1e-12)
    np.testing.assert_allclose(operator @ vector, matrix @ vector, rtol=1e-12)


def test_a_product_with_streaming_stores_preserves_the_gibbs_distribution():
    network = en.gallery.glass(21, beta=3, thresholds=0.1, update="sequential")
    operator = sequential.plan_operator(network, en.ranks_of(), False).build()
    log_weights = operator.compute_log_reversible_weights()
    weights = np.exp(log_weights - log_weights.max())
    assert abs(operator.rmatvec(weights) / weights - 1).max() < 1e-12


@pytest.mark.parametrize(("beta", "thresholds"), [(0.7, 0), (3, 0.05), (30, 0.05)])
def test_iteration_finds_the_gibbs_distribution(beta, thresholds):
    network = en.gallery.glass(15, beta=beta, thresholds=thresholds, update="sequential")
    expected = en.stationary(network, method="closed-form").probabilities()
    result = en.stationary(network, method="sequential")
    assert reference.compute_relative_error(result.probabilities(), expected) <= result.error


def test_the_critical_ising_torus_has_its_published_second_eigenvalue(solver):
    torus = en.gallery.torus(4, beta=np.log(1 + np.sqrt(2)) / 2, update="sequential")
    spectrum = en.spectrum(torus, k=2)
    assert (spectrum.method, spectrum.solver) == ("sequential", solver)
    assert spectrum.eigenvalues[1] == pytest.approx(0.999245567376454, abs=1e-13)


def test_an_asymmetric_spectrum_matches_dense_eigenvalues():
    parameters = {
        "weights": en.gallery.asymmetric_glass(7).weights,
        "beta": 2,
        "update": "sequential",
    }
    moduli = np.sort(abs(np.linalg.eigvals(reference.build_transition_matrix(**parameters))))[::-1]
    actual = en.spectrum(en.Network(**parameters), method="sequential").eigenvalues
    np.testing.assert_allclose(abs(actual), moduli[:6], atol=1e-9)


@pytest.mark.parametrize("seed", range(20))
def test_recurrent_classes_match_the_transition_graph(seed):
    parameters = draw_network(seed, max_unit_count=6) | {"response": "sign"}
    expected = reference.find_recurrent_classes(
        reference.build_extended_matrix(**parameters)[0] > 0
    )
    actual = en.recurrent_classes(en.Network(**parameters))
    assert [c.states.tolist() for c in actual] == [c.tolist() for c in expected]


def test_units_that_must_all_flip_alternate_parity():
    (recurrent_class,) = en.recurrent_classes(
        en.Network(-np.eye(3), response="sign", update="sequential")
    )
    assert (recurrent_class.states.size, recurrent_class.period) == (8, 2)


def test_rank_boundaries_inside_vector_blocks(launch):
    run = launch(sys.executable, __file__, ranks=3, OMP_NUM_THREADS="1")
    assert (run.returncode, run.stdout) == (0, "passed on 3 ranks\n"), run.stderr


def run_on_ranks():
    stencil._HALO_BLOCK_SIZE = 32
    stencil.CHUNK_SIZE = 25
    for response, beta in RESPONSES_AND_BETAS:
        for thresholds, unit_count in [(0, 8), (0.1, 7), (0.1, 3), (0, 5)]:
            check_conformance(response, beta, thresholds, unit_count)
    for seed in range(10):
        test_products_match_the_reference_matrix(seed)
    comm = en.ranks_of()
    if comm.rank == 0:
        print(f"passed on {comm.size} ranks")


if __name__ == "__main__":
    run_on_ranks()
