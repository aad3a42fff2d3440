import mpmath as mp
import networkx as nx
import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats

import accuracy_suite
import ergonet as en
import reference
from ergonet.model.noiseless import find_cycle_representatives
from ergonet.model.responses.parsing import parse_response
from ergonet.model.states import parse_state_index, state_text
from ergonet.model.transitions import build_log_transition_matrix

W = np.array([[0.0, 2.0, 0.0], [0.0, 0.5, -1.0], [3.0, 0.0, 0.0]])


@pytest.mark.parametrize("seed", range(60))
def test_transition_matrix_is_the_product_of_the_unit_probabilities(seed):
    keywords = accuracy_suite.generate_network_options(seed, max_units=5)
    actual = np.exp(build_log_transition_matrix(en.Network(**keywords)))
    np.testing.assert_allclose(
        actual, reference.build_transition_matrix(**keywords), rtol=1e-9, atol=1e-300
    )


@pytest.mark.parametrize("name", reference.UP_PROBABILITY_FUNCTIONS)
def test_tails_are_accurate_far_beyond_double_range(name):
    scaled_fields = np.array([-900.0, -41.0, -1.05, -0.3, 0.0, 1e-9, 2.5, 900.0])
    expected = [
        float(mp.log(reference.UP_PROBABILITY_FUNCTIONS[name](mp.mpf(v)))) for v in scaled_fields
    ]
    np.testing.assert_allclose(
        parse_response(name).log_up(scaled_fields), expected, rtol=1e-12, atol=1e-15
    )


@pytest.mark.parametrize(
    "response",
    ["tanh", "logistic", "laplace", "gaussian", "arctan", stats.t(3, 0.4), stats.Normal(sigma=2)],
)
def test_gain_is_the_maximum_slope_of_the_mean(response):
    parsed, scaled_fields = parse_response(response), np.linspace(-3, 3, 600_001)
    mean = parsed.mean(scaled_fields)
    np.testing.assert_allclose(mean, 2 * np.exp(parsed.log_up(scaled_fields)) - 1, atol=1e-14)
    assert parsed.gain == pytest.approx(np.gradient(mean, scaled_fields).max(), rel=1e-4)


@pytest.mark.parametrize(
    "response",
    [
        stats.logistic(scale=0.5),
        "scipy:logistic:0,0.5",
        (lambda v: 1 / (1 + np.exp(-2 * v)), lambda v: 1 / (1 + np.exp(2 * v))),
        en.from_tails(
            lambda v: -np.logaddexp(0, -2 * v), lambda v: -np.logaddexp(0, 2 * v), log=True
        ),
    ],
)
def test_equivalent_specifications_of_tanh_agree(response):
    distribution = en.stationary(en.Network(W, 0.1, 9, response))
    expected = reference.solve_stationary(weights=W, thresholds=0.1, beta=9)
    assert reference.compute_relative_error(distribution.probabilities(), expected) < 1e-11


def compute_tanh_tail(v):
    return 1 / (1 + np.exp(-2 * v))


class OnlyCdf(stats.rv_continuous):
    def _cdf(self, v):
        return compute_tanh_tail(v)

    def _ppf(self, probability):
        return np.arctanh(2 * probability - 1)


@pytest.mark.parametrize("method", ["auto", "factored"])
@pytest.mark.parametrize(
    ("response", "resolved_beta", "unresolved_beta"),
    [
        ((compute_tanh_tail, lambda v: compute_tanh_tail(-v)), 45, 200),
        ((compute_tanh_tail, lambda v: 1 - compute_tanh_tail(v)), 0.5, 2.5),
        (OnlyCdf()(), 0.5, 30),
    ],
    ids=["underflow", "subtraction", "subtraction in scipy"],
)
def test_tails_with_insufficient_resolution_raise(response, resolved_beta, unresolved_beta, method):
    network = en.Network([[3, 0], [-0.1, 6.3]], [0.1, 0], resolved_beta, response)
    expected = reference.solve_stationary(
        weights=network.weights, thresholds=[0.1, 0], beta=resolved_beta
    )
    distribution = en.stationary(network, method=method)
    assert (
        reference.compute_relative_error(distribution.probabilities(), expected)
        <= distribution.error
    )
    with pytest.raises(en.ConvergenceError, match="logarithms of both its tails"):
        en.stationary(network.replace(beta=unresolved_beta), method=method)


@pytest.mark.parametrize(
    "linear",
    [
        stats.uniform(-1, 2),
        (lambda v: np.clip(1 + v, 0, 2) / 2, lambda v: np.clip(1 - v, 0, 2) / 2),
    ],
)
def test_tails_with_exact_zeros_make_states_absorbing(linear):
    network = en.Network(np.full((10, 10), 0.1), response=linear)
    assert [c.states.tolist() for c in en.recurrent_classes(network)] == [[0], [1023]]


def test_a_field_within_rounding_of_a_noise_atom_is_rounded_to_it():
    for fractional, integral in [
        (([[1.4]], 0.4, 1), ([[14]], 4, 0.1)),
        (([[-0.2]], -0.1, 10), ([[-2]], -1, 1)),
    ]:
        distributions = [
            en.stationary(en.Network(*arguments, stats.dlaplace(0.8)))
            for arguments in (fractional, integral)
        ]
        assert distributions[0].probability("+") == pytest.approx(
            distributions[1].probability("+"), rel=1e-13
        )
    distribution = en.stationary(en.Network([[1.4]], 0.4, response=stats.dlaplace(0.8)))
    assert distribution.probability("+") == pytest.approx(0.5)


def test_tails_that_do_not_sum_to_one_are_rejected():
    with pytest.raises(en.InputError, match="sum to 1"):
        en.stationary(en.Network(W, response=(np.exp, np.exp)))


def test_a_field_within_rounding_of_zero_is_a_tie():
    weights = np.zeros((3, 3))
    weights[0] = 0.1, 0.2, -0.3
    assert weights[0].sum() != 0
    all_up_row = np.exp(build_log_transition_matrix(en.Network(weights, response="sign")))[7]
    np.testing.assert_allclose(all_up_row, 1 / 8)


def test_every_container_gives_the_same_weights():
    graph = nx.DiGraph()
    graph.add_nodes_from("abc")
    graph.add_weighted_edges_from([("b", "a", 2), ("b", "b", 0.5), ("c", "b", -1), ("a", "c", 3)])
    frame = pd.DataFrame(W, index=list("abc"), columns=list("abc"))[["c", "a", "b"]]
    for source in (W.tolist(), sparse.coo_matrix(W), sparse.csc_array(W), frame, graph):
        np.testing.assert_array_equal(en.Network(source).weights, W)
    assert en.Network(frame).names == en.Network(graph).names == ("a", "b", "c")


def test_numbered_graph_nodes_keep_their_numbers():
    network = en.Network(nx.DiGraph([(2, 0), (1, 2)]))
    np.testing.assert_array_equal(np.argwhere(network.weights), [[0, 2], [2, 1]])


def test_values_given_by_name_follow_the_names():
    values = {"c": 3.0, "a": 1.0, "b": 2.0}
    network = en.Network(W, values, pd.Series(values), names="abc")
    assert network.thresholds.tolist() == network.beta.tolist() == [1, 2, 3]


def test_a_network_copies_its_weights():
    weights = W.copy()
    network = en.Network(weights)
    weights[0, 0] = 9
    assert network.weights[0, 0] == 0
    with pytest.raises(ValueError, match="read-only"):
        network.weights[0, 0] = 9


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"weights": np.ones((2, 3))}, "square"),
        ({"weights": [[1, 2], [3]]}, "real numbers"),
        ({"weights": np.empty((0, 0))}, "empty"),
        ({"weights": [[1, np.nan], [0, 0]]}, r"weights\[0, 1\] is nan"),
        ({"weights": sparse.csr_array([[0, 0], [np.inf, 0]])}, r"weights\[1, 0\] is inf"),
        ({"weights": W * 1j}, "complex"),
        ({"thresholds": [1, 2]}, "length 2, but the network has 3"),
        ({"thresholds": W}, "one per unit"),
        ({"thresholds": {"x": 1}}, "'x'"),
        ({"beta": -1}, "beta"),
        ({"beta": [1, np.nan, 1]}, "nan for unit 1"),
        ({"beta": np.inf}, "sign"),
        ({"beta": 1e300}, "exceeds"),
        ({"alpha": 0}, r"\(0, 1\]"),
        ({"alpha": 1.5}, r"\(0, 1\]"),
        ({"response": "relu"}, "one of tanh"),
        ({"response": "plateau:2"}, "half-width"),
        ({"response": "scipy:ttest_ind"}, "no continuous distribution"),
        ({"response": stats.t}, "df"),
        ({"response": stats.norm(0, -1)}, "valid arguments"),
        ({"tie": "down"}, "tie"),
        ({"coding": 1}, "coding"),
        ({"update": "sometimes"}, "update"),
        ({"names": "aab"}, "named 'a'"),
    ],
)
def test_invalid_input_raises_a_specific_error(keywords, message):
    with pytest.raises(en.InputError, match=message):
        en.Network(**({"weights": W} | keywords))


def test_a_huge_sparse_network_is_rejected_before_it_is_expanded():
    with pytest.raises(en.TooLarge):
        en.Network(sparse.eye_array(10**6))


def test_unit_zero_comes_first_in_text_and_lowest_in_an_index():
    assert {
        parse_state_index(s, 3) for s in ("+--", "100", [1, -1, -1], [True, False, False], 1)
    } == {1}
    assert (state_text(6, 3), state_text(6, 3, "01")) == ("-++", "011")
    for invalid_state in ("+-", "+x-", [1, 0, -1], 8, -1):
        with pytest.raises(en.InputError):
            parse_state_index(invalid_state, 3)


def test_hebb_rule_reproduces_orthogonal_patterns():
    patterns = np.array([[1, 1, -1, -1], [1, -1, 1, -1]])
    for source in (patterns, patterns > 0, ["++--", "+-+-"]):
        np.testing.assert_array_equal(patterns @ en.hebbian(source).weights, patterns)
    off_diagonal = en.hebbian(patterns, diagonal=False).weights
    np.testing.assert_array_equal(patterns @ off_diagonal, (1 - 2 / 4) * patterns)
    with pytest.raises(en.InputError, match="one length"):
        en.hebbian(["++", "+++"])


def test_gallery_networks_have_their_stated_shape():
    gallery = en.gallery
    assert np.array_equal(gallery.glass(9, seed=4).weights, gallery.glass(9, seed=4).weights.T)
    assert not np.array_equal(gallery.glass(9, seed=4).weights, gallery.glass(9, seed=5).weights)
    assert gallery.asymmetric_glass(300).weights.var() == pytest.approx(1 / 300, rel=0.03)
    assert (np.count_nonzero(gallery.diluted(12, 3).weights, axis=1) == 3).all()
    assert nx.is_isomorphic(nx.Graph(gallery.ring(7).weights), nx.cycle_graph(7))
    lattice = nx.grid_2d_graph(3, 4, periodic=True)
    assert nx.is_isomorphic(nx.Graph(gallery.torus(3, 4).weights), lattice)
    hebb_network = en.hebbian(gallery.random_patterns(10, 2, seed=3))
    np.testing.assert_array_equal(gallery.hebbian(10, 2, seed=3).weights, hebb_network.weights)


@pytest.mark.parametrize("persistence", [0, 0.5])
def test_yeast_has_the_published_basins(persistence):
    noiseless = en.gallery.yeast(response="sign", persistence=persistence)
    representatives = find_cycle_representatives(
        build_log_transition_matrix(noiseless).argmax(axis=1)
    )
    fixed_points, sizes = np.unique(representatives, return_counts=True)
    assert sorted(sizes, reverse=True) == [1764, 151, 109, 9, 7, 7, 1]
    largest_attractor = fixed_points[sizes.argmax()]
    assert {n for i, n in enumerate(noiseless.names) if largest_attractor >> i & 1} == {
        "Cdh1",
        "Sic1",
    }


@pytest.mark.parametrize("seed", range(10))
def test_states_share_a_representative_exactly_when_their_orbits_merge(seed):
    successor = np.random.default_rng(seed).integers(0, 40, 40)
    iterates = np.arange(40)
    for _ in range(40):
        iterates = successor[iterates]
    representatives = find_cycle_representatives(successor)
    np.testing.assert_array_equal(
        representatives[:, None] == representatives, iterates[:, None] == iterates
    )
