"""The results of Zaharie's paper, and the counterexamples to its errors."""

import math
import runpy

import numpy as np
import pytest
from scipy.linalg import hadamard
from scipy.stats import binom

import ergonet as en
import reference
from paths import REPOSITORY_ROOT

PROBABILITIES = (0.5, 0.6, 0.7, 0.8, 0.9, 0.99, 0.999)
TABLE_ONE = {
    "logistic": (2.524982, 2.840438, 3.208274, 3.684742, 4.441733, 6.796815, 9.104424),
    "laplace": (1.908851, 2.204049, 2.554758, 3.016389, 3.760292, 6.104785, 8.411388),
}
PATTERNS = ["+-+--++-+"]


def compute_self_loop(network, state):
    return en.step_probability(network, state, state)


def approx_digits(value, digits=4):
    return pytest.approx(value, abs=0.51 * 10**-digits)


@pytest.mark.parametrize("response", TABLE_ONE)
def test_table_one_is_the_exact_minimum_beta_of_one_pattern(response):
    network = en.hebbian(PATTERNS, response=response)
    for probability, bound in zip(PROBABILITIES, TABLE_ONE[response], strict=True):
        assert en.beta_bound(9, probability, response) == approx_digits(bound, 6)
        assert en.memory_beta(network, PATTERNS, probability) == approx_digits([bound], 6)
        for factor, state_count in ((0.9999, 0), (1.0001, 2)):
            scaled_network = network.replace(beta=bound * factor)
            assert len(en.almost_absorbing_states(scaled_network, 1 - probability)) == state_count
        for unit_count in (8, 10):
            assert 0.09 < abs(en.beta_bound(unit_count, probability, response) - bound) < 0.13


def test_the_example_prints_the_table_and_draws_both_figures(tmp_path, capsys):
    example = runpy.run_path(REPOSITORY_ROOT / "jobs/examples/zaharie.py")
    example["main"](tmp_path)
    lines = capsys.readouterr().out.splitlines()
    for line, bounds in zip(lines[2:4], TABLE_ONE.values(), strict=True):
        assert tuple(map(float, line.split()[1:])) == bounds
    for name in ("zaharie-g1.png", "zaharie-g2.png"):
        assert (tmp_path / name).read_bytes().startswith(b"\x89PNG")
    curves = example["plot_figure"]("1", "logistic").axes[0].lines
    for pattern_count, curve in zip(range(2, 7), curves, strict=True):
        patterns, (betas, min_probabilities) = example["PATTERNS"][:pattern_count], curve.get_data()
        margins = patterns * (patterns @ patterns.T @ patterns) / 9
        expected = (1 / (1 + np.exp(-betas[:, None, None] * margins))).prod(axis=2).min(axis=1)
        np.testing.assert_allclose(min_probabilities, expected, rtol=1e-11)


def test_proposition_3_2_gives_the_stationary_distribution_of_a_symmetric_network():
    network = en.gallery.glass(5, beta=2)
    assert en.is_ergodic(network) and en.is_reversible(network) and en.meets_condition_six(network)
    expected = reference.solve_stationary(weights=network.weights, beta=2)
    np.testing.assert_allclose(en.cosh_law(network).probabilities(), expected, rtol=1e-12)


def test_proposition_4_2_orthogonal_patterns_absorb_where_g_reaches_them():
    patterns = hadamard(64)[1:5]
    network = en.hebbian(patterns, response="plateau", thresholds=0.05)
    kinds = en.absorbing_states(network, patterns=patterns).kinds
    assert (kinds.count("stored"), kinds.count("reversed")) == (4, 4)
    assert len(en.absorbing_states(network.replace(thresholds=0.15))) == 0
    assert len(en.absorbing_states(network.replace(response="tanh", beta=1e6))) == 0


def test_z1_the_cosh_formula_omits_thresholds():
    network = en.Network([[0]], thresholds=1)
    assert en.stationary(network).probabilities() == approx_digits([0.8808, 0.1192])
    assert en.is_reversible(network) and not en.meets_condition_six(network)
    assert en.cosh_law(network) is None


def test_z2_symmetry_is_not_sufficient():
    network = en.Network([[1, 1], [1, 0]], response="laplace")
    formula = np.array([(1 - en.mean_successor(network, y) ** 2).prod() ** -0.5 for y in range(4)])
    assert formula[3] / formula.sum() == approx_digits(0.3328)
    assert en.stationary(network).probability("++") == approx_digits(0.3440)
    assert not en.meets_condition_six(network) and not en.is_reversible(network)


def test_z3_beta_has_two_meanings():
    assert compute_self_loop(en.Network([[1]], response="logistic"), "+") == approx_digits(0.7311)
    assert compute_self_loop(en.Network([[1]]), "+") == approx_digits(0.8808)
    assert en.beta_bound(9, 0.9, "tanh") == approx_digits(4.441733 / 2, 6)


def test_z4_the_misprinted_bound_is_too_small():
    assert compute_self_loop(
        en.hebbian(PATTERNS, response="laplace", beta=3.7062), PATTERNS[0]
    ) == approx_digits(0.8947)


@pytest.mark.parametrize(
    ("response", "published_beta", "attained_probability", "required_beta"),
    [("logistic", 2.6972, 0.7939, 4.3944), ("laplace", 2.1094, 0.8259, 3.2189)],
)
def test_z5_thresholds_divide_the_bound(
    response, published_beta, attained_probability, required_beta
):
    network = en.Network([[1]], thresholds=0.5, response=response)
    assert 0.5 + en.beta_bound(1, 0.9, response) == approx_digits(published_beta)
    assert compute_self_loop(network.replace(beta=published_beta), "+") == approx_digits(
        attained_probability
    )
    assert en.memory_beta(network, "+") == approx_digits([required_beta])
    assert en.sufficient_beta(network, "+") == approx_digits([required_beta])

    patterns, thresholds = hadamard(8)[:3], np.linspace(-0.3, 0.6, 8)
    network = en.hebbian(patterns, thresholds=thresholds, response=response)
    expected_beta = en.beta_bound(8, 0.9, response) / (1 - (patterns * thresholds).max(axis=1))
    np.testing.assert_allclose(en.sufficient_beta(network, patterns), expected_beta)
    assert (en.memory_beta(network, patterns) < expected_beta).all()


def test_z6_the_plateau():
    assert compute_self_loop(en.Network([[1]], 0.2, response="plateau"), "+") == approx_digits(
        0.832, 3
    )
    assert len(en.absorbing_states(en.hebbian(hadamard(8)[:4], response="plateau"))) == 16
    off_diagonal = en.hebbian(hadamard(4)[:2], diagonal=False, response="plateau")
    assert len(en.absorbing_states(off_diagonal)) == 0


def test_z7_low_noise_and_saturation_do_not_imply_absorption():
    network = en.Network([[-1]], beta=10, response="logistic")
    assert en.holding(network, ["+", "-"]).holding == approx_digits([0.000045] * 2, 6)
    assert len(en.almost_absorbing_states(network, 0.5)) == 0
    assert en.memory_beta(network, "+", 0.51) == en.sufficient_beta(network, "+") == [math.inf]
    uncoupled = en.Network(np.zeros((2, 2)), response="linear")
    assert en.is_ergodic(uncoupled)
    assert [en.step_probability(uncoupled, 1, y) for y in range(4)] == pytest.approx([0.25] * 4)


def test_z8_the_mean_map_is_exact_for_one_step_only():
    network, iterate = en.Network([[2]]), 1.0
    matrix = [[en.step_probability(network, y, z) for z in "-+"] for y in "-+"]
    assert en.mean_successor(network, "+") == pytest.approx([math.tanh(2)])
    assert np.linalg.matrix_power(matrix, 100)[1] @ [-1, 1] == approx_digits(0.0256)
    for _ in range(100):
        iterate = network.response.mean(2 * iterate)
    assert iterate == approx_digits(0.9575)


def test_z9_three_patterns_can_have_a_spurious_state():
    patterns = ["-+----++-", "--++--++-", "-------+-"]
    network = en.hebbian(patterns, response="logistic", beta=10)
    assert en.holding(network, patterns).holding == approx_digits([0.752, 0.932, 0.752], 3)
    spurious = en.spurious_states(network, patterns)
    assert sorted(spurious.states) == ["++++++--+", "------++-"]
    assert spurious.holding == approx_digits([0.992] * 2, 3)
    assert spurious.outranks_stored().all() and not spurious.outranks_stored(tolerance=100).any()


# For p = 2 to 6, frequencies among 1,000 random pattern sets.
Z9_FREQUENCIES = {
    ("logistic", 3): (0, 0.08, 0.33, 0.79, 0.95),
    ("laplace", 3): (0, 0.08, 0.37, 0.81, 0.95),
    ("logistic", 10): (0, 0.08, 0.43, 0.84, 0.95),
    "negatives counted": (0, 0.87, 0.98, 1, 1),
    "other fixed point": (0, 0.74, 0.89, 0.98, 0.99),
    "positive margins": (1, 0.97, 0.79, 0.73, 0.49),
}


@pytest.mark.parametrize("pattern_count", range(2, 7))
def test_z9_spurious_states_become_frequent_gradually(pattern_count, trial_count=20):
    rng, outcomes = np.random.default_rng(pattern_count), []
    for _ in range(trial_count):
        pattern_indices = rng.choice(256, pattern_count, replace=False)  # distinct up to sign
        patterns = 2 * (pattern_indices[:, None] >> np.arange(9) & 1) - 1
        networks = [
            en.hebbian(patterns, response=g, beta=beta) for g, beta in list(Z9_FREQUENCIES)[:3]
        ]
        outcome = [len(en.spurious_states(network, patterns)) > 0 for network in networks]
        outcome.append(outcome[-1] or np.ptp(en.holding(networks[-1], patterns).holding) > 1e-9)
        noiseless_kinds = en.absorbing_states(
            networks[0].replace(response="sign"), patterns=patterns
        ).kinds
        outcomes.append(
            [
                *outcome,
                "spurious" in noiseless_kinds,
                noiseless_kinds.count("stored") == pattern_count,
            ]
        )
    frequencies = np.array([row[pattern_count - 2] for row in Z9_FREQUENCIES.values()])
    # The frequencies are themselves sampled, and rounded.
    sampling_error = 0.005 + 2 * np.sqrt(frequencies * (1 - frequencies) / 1000)
    tolerance = sampling_error if pattern_count > 2 else 0.0
    observed_counts = np.sum(outcomes, axis=0)
    assert (
        binom.ppf(0.001, trial_count, np.maximum(frequencies - tolerance, 0)) <= observed_counts
    ).all()
    assert (
        observed_counts <= binom.ppf(0.999, trial_count, np.minimum(frequencies + tolerance, 1))
    ).all()
