"""The factored operator, and the dense algorithms that it is compared with."""

import numpy as np
import pytest
from scipy.special import logsumexp

import accuracy_suite
import ergonet as en
import reference
from ergonet.linalg.gth import compute_log_stationary
from ergonet.model.transitions import build_log_transition_matrix
from ergonet.operators import blocked_product
from ergonet.operators.factored.kernels import find_cancellation_indices
from ergonet.operators.factored.operator import FactoredOperator
from ergonet.operators.lumping import Orbits
from ergonet.runtime.communicator import Communicator
from operator_conformance import check_operator


@pytest.mark.parametrize("seed", range(25))
def test_products_match_the_reference_matrix(seed):
    parameters = accuracy_suite.generate_network_options(seed, 7)
    matrix = reference.build_transition_matrix(**parameters)
    operator = en.transition_operator(en.Network(**parameters))
    vector = np.random.default_rng(seed).standard_normal(len(matrix)) * 1e20
    np.testing.assert_allclose(vector @ operator, vector @ matrix, atol=1e8, rtol=0)
    np.testing.assert_allclose(operator @ vector, matrix @ vector, atol=1e8, rtol=0)


@pytest.mark.parametrize("unit_count", [1, 8, 9, 11, 12])
def test_products_are_accurate_in_every_entry_with_and_without_threads(unit_count):
    network = en.gallery.asymmetric_glass(unit_count, beta=4, thresholds=0.1)
    matrix = np.exp(build_log_transition_matrix(network))
    operator = en.transition_operator(network)
    vector = np.random.default_rng(0).random(2**unit_count)
    np.testing.assert_allclose(vector @ operator, vector @ matrix, rtol=1e-12)
    np.testing.assert_allclose(operator @ vector, matrix @ vector, rtol=1e-12)


@pytest.mark.parametrize("unit_count", [12, 13])
def test_the_spin_flip_product_is_accurate_at_improbable_targets(unit_count):
    network = en.gallery.asymmetric_glass(unit_count, beta=2.5, seed=2)
    operator = FactoredOperator(network, Communicator(), Orbits(unit_count, uses_spin_flip=True))
    distribution = 2 * en.stationary(network).probabilities()[: operator.size]
    assert find_cancellation_indices(distribution, unit_count).size > 10
    log_distribution = np.log(distribution)
    vector = distribution * np.sign(log_distribution - distribution @ log_distribution) / 2
    actual = operator.prepare_product_near(distribution)(vector).combine_blocks(np.ones(1))
    assert (abs(actual - operator.rmatvec(vector)) / distribution).max() < 2e-5
    assert operator.prepare_product_near(distribution**4) is None


@pytest.mark.parametrize("output_bytes", [0, 2**20], ids=["second product", "stored outputs"])
@pytest.mark.parametrize("alpha", [1, 0.01])
@pytest.mark.parametrize("beta", [2, 20, 900])
def test_conformance_with_and_without_stored_outputs(beta, alpha, output_bytes, monkeypatch):
    monkeypatch.setattr(blocked_product, "OUTPUT_BYTES", output_bytes)
    network = en.gallery.asymmetric_glass(7, beta=beta, alpha=alpha, thresholds=0.1)
    check_operator(FactoredOperator(network, Communicator(), Orbits(7)))


@pytest.mark.parametrize("log_range", [1, 200, 1e5])
@pytest.mark.parametrize("state_count", [1, 2, 33, 100])
def test_gth_elimination_finds_a_gibbs_distribution_in_any_range(state_count, log_range):
    rng = np.random.default_rng(state_count)
    energies, barriers = (
        log_range * rng.random(state_count),
        log_range * (1 + rng.random((state_count, state_count))),
    )
    log_rates = energies[:, None] - np.maximum(barriers, barriers.T)
    expected = -energies - logsumexp(-energies)
    np.testing.assert_allclose(
        compute_log_stationary(log_rates), expected, rtol=0, atol=1e-14 * (log_range + 9)
    )


@pytest.mark.parametrize("seed", range(40))
def test_recurrent_classes_and_periods_match_the_transition_graph(seed):
    parameters = accuracy_suite.generate_network_options(seed, 6) | {
        "response": ["sign", "linear"][seed % 2]
    }
    adjacency = reference.build_extended_matrix(**parameters)[0] > 0
    actual = en.recurrent_classes(en.Network(**parameters))
    expected = reference.find_recurrent_classes(adjacency)
    assert [c.states.tolist() for c in actual] == [c.tolist() for c in expected]
    for recurrent_class in actual:
        start = recurrent_class.states[0]
        reachable = adjacency[start]
        return_times = []
        for step in range(1, 200):
            if reachable[start]:
                return_times.append(step)
            reachable = reachable @ adjacency
        assert recurrent_class.period == np.gcd.reduce(return_times)
