"""The results on which the tutorials on lifetimes and entropy production depend."""

import math

import mpmath
import numpy as np
import pytest

import ergonet as en
import ergonet_jobs as jobs
from ergonet.model.transitions import build_log_submatrix
from ergonet_jobs.tasks.states import normalize_state_set, parse_state_set


@pytest.mark.parametrize("symmetry", [-1, -0.4, 0, 0.5, 0.9, 1])
def test_a_glass_has_the_stated_variance_and_symmetry(symmetry):
    weights = en.gallery.glass(300, symmetry=symmetry, seed=2).weights
    upper_indices = np.triu_indices(300, 1)
    pairs = weights[upper_indices], weights.T[upper_indices]
    np.testing.assert_allclose(300 * np.cov(pairs), [[1, symmetry], [symmetry, 1]], atol=0.03)
    assert not weights.diagonal().any()


def test_a_seed_gives_one_family_with_exact_endpoints():
    def make_weights(symmetry):
        return en.gallery.glass(6, symmetry=symmetry, seed=3).weights

    np.testing.assert_array_equal(make_weights(1), make_weights(1).T)
    np.testing.assert_array_equal(make_weights(-1), -make_weights(-1).T)
    np.testing.assert_array_equal(make_weights(0), en.gallery.asymmetric_glass(6, seed=3).weights)
    np.testing.assert_allclose(make_weights(0.5), make_weights(0.501), atol=0.01)


@pytest.mark.parametrize("symmetry", [1.01, -2, np.nan, "0.5", None, [0.5], 1j])
def test_a_symmetry_that_is_not_a_correlation_raises(symmetry):
    with pytest.raises(en.InputError, match="symmetry must be a number from -1 to 1"):
        en.gallery.glass(4, symmetry=symmetry)


@pytest.mark.parametrize("symmetry", [-1, 0, 0.9])
def test_entropy_production_at_high_temperature_is_quadratic_in_the_asymmetry(symmetry):
    network = en.gallery.glass(7, symmetry=symmetry, beta=1e-3)
    leading_order = 1e-6 * ((network.weights - network.weights.T) ** 2).sum() / 2
    assert en.stationary(network).entropy_production() == pytest.approx(leading_order, rel=1e-5)


@pytest.mark.parametrize("beta", [1.5, 24])
def test_a_lifetime_is_that_of_the_binomial_chain_in_extended_precision(beta):
    n = 40
    half = n // 2
    with mpmath.workdps(500):
        transitions = mpmath.matrix(half)
        for k in range(half):
            odds = mpmath.exp(-2 * mpmath.mpf(beta) * (n - 2 * k) / n)
            for j in range(half):
                transitions[k, j] = mpmath.binomial(n, j) * odds**j / (1 + odds) ** n
        passage_times = mpmath.lu_solve(mpmath.eye(half) - transitions, mpmath.ones(half, 1))
        expected = mpmath.log(passage_times[0])
    network = en.hebbian(["+" * n], beta=beta)
    log_time = en.passage_time(network, "+" * n, en.ball("-" * n, half), log=True)
    assert log_time == pytest.approx(float(expected), abs=1e-8)


@pytest.mark.parametrize(
    ("percent", "unit_count", "radius"),
    [("50", 10, 5), ("50", 11, 5), ("29", 100, 29), ("12.5", 16, 2), ("0", 7, 0), ("100", 7, 7)],
)
def test_a_radius_may_be_a_percentage_of_the_units(percent, unit_count, radius):
    text = normalize_state_set(f"within {percent}% of {'+' * unit_count}")
    (shell,) = parse_state_set(text, unit_count)
    assert (shell.min_distance, shell.max_distance) == (0, radius)


def test_an_exact_percentage_must_be_an_integer_number_of_units():
    assert parse_state_set("exactly 25% from ++++++++", 8)[0].min_distance == 2
    with pytest.raises(en.InputError, match="30% of 8 units is not an integer"):
        parse_state_set("exactly 30% from ++++++++", 8)
    with pytest.raises(en.InputError, match="16 units cannot be flipped among 8"):
        parse_state_set("exactly 200% from ++++++++", 8)


def test_state_sets_are_normalized():
    assert normalize_state_set("Within 050.0 % of -pattern1") == "within 50% of reversed pattern 1"
    assert normalize_state_set("exactly 100 of 101, pattern 2") == "exactly 100 from +-+, pattern 2"
    for invalid_text in (
        "within 2.5 of ++",
        "within -5% of ++",
        "within % of ++",
        "within nan% of ++",
    ):
        with pytest.raises(en.InputError, match="names no state"):
            normalize_state_set(invalid_text)


@pytest.mark.parametrize(
    ("beta", "plotted_column"), [(3, "passage_time"), (40, "log10_passage_time")]
)
def test_one_job_sweeps_the_size_and_plots_every_lifetime(beta, plotted_column, tmp_path):
    (tmp_path / "job.toml").write_text(f"""
        tasks = ["passage"]
        network = {{ gallery = "hebbian", patterns = 1, beta = {beta} }}
        options = {{ target = "within 50% of reversed pattern 1" }}
        sweep = {{ n = [6, 21] }}
    """)
    jobs.run(tmp_path / "job.toml", tmp_path / "out")
    for row in jobs.collect(tmp_path / "out").itertuples():
        network = en.hebbian(["+" * row.n], beta=beta)
        target = en.ball("-" * row.n, row.n // 2)
        log_time = en.passage_time(network, "+" * row.n, target, log=True)
        assert row.log10_passage_time == pytest.approx(log_time / math.log(10), abs=1e-8)
    html = jobs.report(tmp_path / "out").read_text()
    assert f"<h3>{plotted_column}<" in html and html.count("<img") == 1 and "No value" not in html


@pytest.mark.parametrize("state_count", [1, 2, 5, 40, 128])
@pytest.mark.parametrize("response", ["tanh", "linear"])
def test_transition_probabilities_among_states_are_products_over_units(state_count, response):
    network = en.gallery.glass(7, symmetry=0.3, beta=2, alpha=[0.5] + [1] * 6, response=response)
    states = np.random.default_rng(state_count).permutation(128)[:state_count]
    expected_rows = [[en.log_step_probability(network, y, z) for z in states] for y in states[:3]]
    np.testing.assert_allclose(build_log_submatrix(network, states)[:3], expected_rows, rtol=1e-13)
