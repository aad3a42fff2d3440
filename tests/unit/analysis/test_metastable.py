"""Metastable sets, compared with the chain on pairs of the last visited core and the state."""

import math

import numpy as np
import pytest

import ergonet as en
import passage_suite
import reference


def solve_last_core_chain(matrix, labels):
    """Return the weights and rates, by GTH elimination on the chain of (last core, state)."""
    core_count = labels.max() + 1
    pairs = [(k, y) for k in range(core_count) for y in range(len(matrix)) if labels[y] in (-1, k)]
    last_cores, states = np.array(sorted(pairs, key=lambda pair: labels[pair[1]] < 0)).T
    is_allowed = (labels[states] >= 0) | (last_cores[:, None] == last_cores)
    transitions = np.where(is_allowed, matrix[np.ix_(states, states)], 0.0)
    mantissas, exponents = np.frexp(transitions)
    exponents = np.where(transitions > 0, exponents.astype(np.int64), reference.ZERO_EXPONENT)
    mantissas, exponents = reference.solve_gth_extended(mantissas, exponents)
    distribution = reference.convert_to_double(mantissas, exponents - exponents.max())
    indicators = np.eye(core_count)[last_cores]
    weights = distribution @ indicators
    fluxes = (indicators.T * distribution) @ transitions @ indicators * (1 - np.eye(core_count))
    return weights / weights.sum(), fluxes / weights[:, None]


def compute_reference_labels(landscape, network):
    """Return the index of the set whose core contains each state, or −1."""
    states, attractors = np.arange(1 << network.size), en.attractors(network)
    distances = []
    for metastable_set in landscape.sets:
        index = int(metastable_set.state[::-1].translate(str.maketrans("+-", "10")), 2)
        (centres,) = (attractor.states for attractor in attractors if index in attractor.states)
        distances.append(np.bitwise_count(states[:, None] ^ centres).min(axis=1))
    nearest_sets, min_distances = np.argmin(distances, axis=0), np.min(distances, axis=0)
    radii = np.array([s.radius for s in landscape.sets])
    is_unique = (distances == min_distances).sum(axis=0) == 1
    return np.where(is_unique & (min_distances <= radii[nearest_sets]), nearest_sets, -1)


@pytest.mark.parametrize("method", ["direct", "factored", "sequential", "populations"])
def test_weights_and_rates_are_exact(method):
    multistable_count = 0
    for seed in range(16):
        keywords = passage_suite.create_network_parameters(seed, 5, method) | {"response": "tanh"}
        keywords["beta"] = np.minimum(keywords["beta"], 8)
        network = en.Network(**keywords)
        try:
            landscape = en.metastable_sets(network, count=5, method=method)
        except en.InputError as error:
            assert "does not apply" in str(error)
            continue
        if len(landscape.sets) > 1:
            multistable_count += 1
        labels = compute_reference_labels(landscape, network)
        weights, rates = solve_last_core_chain(
            reference.build_transition_matrix(**keywords), labels
        )
        assert [s.weight for s in landscape.sets] == pytest.approx(weights, rel=1e-8, abs=0)
        assert landscape.rates == pytest.approx(rates, rel=1e-8, abs=0)
        exit_rates = [1 / s.lifetime for s in landscape.sets]
        assert exit_rates == pytest.approx(rates.sum(1), rel=1e-8, abs=0)
    assert multistable_count > 4


@pytest.mark.parametrize("method", ["auto", "factored"])
@pytest.mark.parametrize("beta", [20, 340])
def test_one_unit_has_two_sets(beta, method):
    network = en.Network([[1]], thresholds=-0.01, beta=beta)
    landscape = en.metastable_sets(network, ["+"], method=method)
    assert [s.name for s in landscape.sets] == ["pattern 1", "reversed pattern 1"]
    lifetimes = [1 + math.exp(2 * beta * field) for field in (1.01, 0.99)]
    assert [s.lifetime for s in landscape.sets] == pytest.approx(lifetimes, rel=1e-8)
    assert landscape.sets[0].weight == pytest.approx(lifetimes[0] / sum(lifetimes), rel=1e-8)


def test_weights_are_accurate_where_lifetimes_overflow():
    network = en.Network([[1]], thresholds=-0.001, beta=500)
    landscape = en.metastable_sets(network, method="factored")
    assert [s.lifetime for s in landscape.sets] == [math.inf, math.inf]
    assert landscape.sets[1].weight == pytest.approx(1 / (1 + math.exp(2)), rel=1e-8)


def test_lifetime_at_high_noise_excludes_the_passage_time_to_the_exact_pattern():
    pattern = np.random.default_rng(0).choice([-1, 1], 100)
    network = en.hebbian([pattern], beta=1.2)
    landscape = en.metastable_sets(network, [pattern])
    assert [s.radius for s in landscape.sets] == [17, 17]  # m = tanh 1.2m = 0.6586
    assert landscape.sets[0].lifetime == pytest.approx(2 / en.spectrum(network).gap, rel=0.1)
    assert en.passage_time(network, pattern, -pattern) > 1000 * landscape.sets[0].lifetime


def test_stored_patterns_always_get_a_set_and_states_can_be_specified():
    patterns = ["++++++----", "+-+-+-+-+-", "++--++--+-"]
    network = en.hebbian(patterns, beta=6)
    landscape = en.metastable_sets(network, patterns, count=1)
    assert len(landscape.sets) == 6 and landscape.omitted == 2
    assert sum(s.weight for s in landscape.sets) == pytest.approx(1)
    two_sets = en.metastable_sets(network, states=patterns[:2])
    lifetimes = {s.state: s.lifetime for s in two_sets.sets}
    assert lifetimes[patterns[0]] == pytest.approx(en.passage_time(network, *patterns[:2]))


def test_invalid_input_raises():
    network = en.Network(np.eye(3))
    with pytest.raises(en.InputError, match="twice"):
        en.metastable_sets(network, states=["+++", 7])
    with pytest.raises(en.InputError, match="must be a list"):
        en.metastable_sets(network, states="+++")
    with pytest.raises(en.NotErgodic):
        en.metastable_sets(network.replace(response="sign"))


def test_unstable_mixtures_get_no_set_and_max_seconds_is_enforced():
    patterns = en.gallery.random_patterns(27, 3, seed=1)
    network = en.hebbian(patterns, beta=2)
    assert len(en.absorbing_states(network.replace(response="sign"))) > 6
    assert all("from" not in s.name for s in en.metastable_sets(network, patterns).sets)
    with pytest.raises(en.TooLarge, match="minutes"):
        en.metastable_sets(en.gallery.asymmetric_glass(20), max_seconds=60)
    with pytest.raises(en.TooLarge, match=r"\d s or more, and the limit is 0 s"):
        en.metastable_sets(network, max_seconds=0)


@pytest.mark.parametrize("method", ["factored", "populations"])
def test_reusing_the_stationary_distribution_gives_the_same_rates(method):
    network = en.gallery.hebbian(9, patterns=2, beta=2, seed=1)
    automatic = en.metastable_sets(network, method=method)
    explicit = en.metastable_sets(network, states=[s.state for s in automatic.sets], method=method)
    assert len(automatic.sets) > 1 and automatic.steps < explicit.steps
    np.testing.assert_allclose(automatic.rates, explicit.rates, rtol=1e-8)
