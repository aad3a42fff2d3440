"""Symmetries, independent components, very many attractors, and the choice of method."""

from itertools import permutations

import networkx as nx
import numpy as np
import pytest
from scipy.linalg import block_diag

import ergonet as en
import reference
from ergonet.linalg.vector import VectorLayout
from ergonet.model.states import decode_spins, encode_states
from ergonet.operators.base import DominantTransitions
from ergonet.operators.lumping import SpinFlipLumping, find_orbits
from ergonet.runtime.communicator import Communicator
from ergonet.solvers.stationary.splitting import DominantSplitting


def assert_matches_reference(result, expected):
    assert (
        reference.compute_relative_error(result.probabilities(), expected) <= result.error <= 1e-8
    )


@pytest.mark.parametrize(
    ("network", "order"),
    [
        (en.gallery.ring(24, thresholds=0.1), 48),
        (en.gallery.ring(9, directed=True), 18),
        (en.gallery.torus(4), 768),
        (en.Network(nx.petersen_graph(), thresholds=1), 120),
        (en.gallery.ring(6, thresholds=[1, 0, 0, 0, 0, 0]), 2),
        (en.gallery.glass(12, thresholds=0.1), 1),
    ],
    ids=repr,
)
def test_known_symmetry_groups_are_found_completely(network, order):
    assert find_orbits(network).order == order


@pytest.mark.parametrize("seed", range(20))
def test_orbits_match_an_exhaustive_search_of_permutations(seed):
    rng = np.random.default_rng(seed)
    weights = 1.0 * (rng.random((5, 5)) < 0.15)
    weights = np.maximum(weights, weights.T) if seed % 2 else weights
    states = np.arange(32)
    permuted_states = [
        encode_states(decode_spins(states, 5)[:, order] > 0)
        for order in permutations(range(5))
        if (weights[np.ix_(order, order)] == weights).all()
    ]
    orbits = find_orbits(en.Network(weights, thresholds=0.1))
    np.testing.assert_array_equal(
        orbits.get_representatives(orbits.find_indices(states)), np.min(permuted_states, 0)
    )


@pytest.mark.parametrize("is_active", [False, True])
@pytest.mark.parametrize("state_count", [1, 2, 7, 8])
def test_spin_flip_restriction_and_prolongation_match_the_labels(state_count, is_active):
    lumping = SpinFlipLumping(state_count, is_active)
    labels = lumping.find_indices(np.arange(state_count))
    values = np.random.default_rng(0).random(state_count)
    sums = np.bincount(labels, values)
    np.testing.assert_allclose(lumping.restrict(values), sums)
    np.testing.assert_allclose(lumping.restrict(np.log(values), is_log=True), np.log(sums))
    np.testing.assert_array_equal(lumping.prolong(sums), sums[labels])
    log_multiplicities = lumping.compute_log_multiplicities(np.arange(lumping.size))
    np.testing.assert_allclose(log_multiplicities, np.log(np.bincount(labels)))


@pytest.mark.parametrize("is_log", [False, True])
@pytest.mark.parametrize("seed", range(8))
def test_the_splitting_inverts_identity_minus_the_dominant_part(seed, is_log):
    rng = np.random.default_rng(seed)
    targets = rng.integers(0, 30, 30) if seed % 2 else rng.permutation(30)
    probabilities, rhs = rng.random(30), rng.random(30)
    matrix = np.zeros((30, 30))
    matrix[np.arange(30), targets] = probabilities
    dominant = DominantTransitions(targets, np.log(probabilities), np.log1p(-probabilities))
    splitting = DominantSplitting(dominant, -np.inf, VectorLayout(Communicator(), 30))
    actual = np.exp(splitting.solve(np.log(rhs), True)) if is_log else splitting.solve(rhs, False)
    np.testing.assert_allclose(actual, np.linalg.solve((np.eye(30) - matrix).T, rhs), rtol=1e-12)


@pytest.mark.parametrize("beta", [4, 40])
@pytest.mark.parametrize("sign", [1, -1])
def test_few_products_suffice_when_every_state_is_an_attractor(sign, beta):
    """8,192 attractors are twice as many as the maximum number of aggregates."""
    network = en.Network(sign * np.eye(13) + 0.1 * en.gallery.glass(13).weights, 0.02, beta)
    result = en.stationary(network, method="factored")
    assert_matches_reference(result, en.stationary(network).probabilities())
    assert result.steps < 400


def test_a_ring_of_seventeen_units_at_low_noise_is_solved():
    ring = en.Network(np.eye(17) + en.gallery.ring(17).weights, beta=8)
    result = en.stationary(
        ring.replace(weights=np.roll(ring.weights, 1, axis=0)), method="factored"
    )
    assert_matches_reference(result, en.stationary(ring).probabilities())


@pytest.mark.parametrize("update", ["parallel", "sequential"])
def test_independent_components_give_a_product_distribution(update):
    order = np.random.default_rng(0).permutation(9)
    blocks = [en.gallery.asymmetric_glass(n, seed=n).weights for n in (4, 3, 2)]
    parameters = {"weights": block_diag(*blocks)[np.ix_(order, order)], "update": update}
    parameters |= {"thresholds": np.linspace(-0.2, 0.3, 9), "beta": 5}
    result = en.stationary(en.Network(**parameters))
    expected = reference.solve_stationary(**parameters)
    assert_matches_reference(result, expected)
    assert result.steps == 0

    spins = decode_spins(np.arange(512), 9)
    np.testing.assert_allclose(result.mean, expected @ spins, atol=1e-12)
    np.testing.assert_allclose(list(result.likeliest(20).values()), np.sort(expected)[::-1][:20])
    assert all(
        result.probability(state) == pytest.approx(p) for state, p in result.likeliest().items()
    )
    direct_result = en.stationary(result.network, method="direct")
    for overlaps in (result.overlaps(spins[[5, 77]]), direct_result.overlaps(spins[[5, 77]])):
        assert sum(overlaps.values()) == pytest.approx(1)
        for outcome, probability in overlaps.items():
            matches = np.isclose(spins @ spins[[5, 77]].T / 9, outcome).all(axis=1)
            assert probability == pytest.approx(expected[matches].sum())


def test_hundreds_of_units_in_small_components_are_solved_and_stored(tmp_path):
    pair = en.Network([[0, 1], [0, 0]], [0, -0.5])
    network = en.Network(np.kron(np.eye(100), pair.weights), np.tile(pair.thresholds, 100))
    en.save(tmp_path / "r.h5", en.Results(network, en.stationary(network)))
    result = en.load(tmp_path / "r.h5").stationary
    np.testing.assert_allclose(result.mean, np.tile([0.351946, 0.462117], 100), atol=1e-6)
    assert result.log_probability("+" * 200) == pytest.approx(
        100 * en.stationary(pair).log_probability("++")
    )
    with pytest.raises(en.TooLarge, match="too many to list"):
        result.probabilities()
    with pytest.raises(en.TooLarge, match="too many terms"):
        result.overlaps(en.gallery.random_patterns(200, 6))
    with pytest.raises(en.ConvergenceError, match="add up"):
        en.stationary(network, tol=1e-12)


def test_components_that_keep_their_relative_phase_are_not_ergodic():
    with pytest.raises(en.NotErgodic):
        en.stationary(en.Network(-np.eye(9), response="sign"))


@pytest.mark.parametrize(
    ("network", "method"),
    [
        (en.gallery.asymmetric_glass(7), "direct"),
        (en.gallery.glass(20), "closed-form"),
        (en.gallery.asymmetric_glass(16), "factored"),
        (en.gallery.asymmetric_glass(20, update="sequential"), "sequential"),
        (en.gallery.diluted(20), "contracted"),
        (en.gallery.hebbian(300, 2, response="laplace"), "populations"),
    ],
    ids=repr,
)
def test_auto_selects_the_method_specialised_for_the_network(network, method):
    assert en.plan(network).method == method
