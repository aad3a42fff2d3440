"""Entropies, entropy production and correlations, against dense references."""

import math
import sys
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import binom

import accuracy_suite
import ergonet as en
import reference
from ergonet import planning
from ergonet.io.schema import SCHEMAS
from ergonet.model.distributions import DenseDistribution, SparseDistribution
from ergonet.solvers.observables import expectations
from hard_cases import CASES
from paths import TESTS_DIRECTORY
from reference_observables import (
    SCALARS,
    assert_observables_match,
    compute_multiprecision_scalars,
    compute_observables,
    create_disconnected_parameters,
    create_low_noise_parameters,
)


@pytest.fixture(params=["dense", "products"])
def code_path(request, monkeypatch):
    """Run a test with the dense matrix, and again with matrix-free products and small batches."""
    if request.param == "products":
        monkeypatch.setattr(planning, "MAX_DENSE_OBSERVABLE_STATES", 0)
        monkeypatch.setattr(expectations, "_BATCH_ENTRIES", 100)
    return request.param


def solve_stationary(parameters, method="auto"):
    return en.stationary(en.Network(**parameters), method=method)


@pytest.mark.parametrize("update", ["parallel", "sequential"])
def test_random_networks_match_dense_reference(update, code_path):
    is_infinite = []
    for seed in range(30):
        parameters = accuracy_suite.generate_network_options(seed, 5) | {"update": update}
        if (exact := reference.solve_stationary(**parameters)) is not None:
            result = solve_stationary(parameters)
            assert_observables_match(result, compute_observables(parameters, exact))
            is_infinite.append(math.isinf(result.entropy_production()))
    assert len(is_infinite) > 20 and (any(is_infinite) or update == "sequential")


@pytest.mark.parametrize("seed", range(12))
def test_count_distributions_match_dense_reference(seed):
    parameters = accuracy_suite.generate_exchangeable_options(seed, 6)
    result = solve_stationary(parameters, "populations")
    assert_observables_match(result, compute_observables(parameters))


@pytest.mark.parametrize("update", ["parallel", "sequential"])
def test_independent_components_match_dense_reference(update):
    parameters = create_disconnected_parameters(update, alpha=0.7, coding="01")
    result = solve_stationary(parameters)
    assert SCHEMAS[type(result.distribution)].form == "product"
    exact = solve_stationary(parameters, "direct").probabilities()
    assert_observables_match(result, compute_observables(parameters, exact), 1e-10)


def test_independent_units_with_sequential_updates_match_closed_form():
    """A selected unit flips with the marginal probability of the opposite spin."""
    n = 60
    for field in (0.4, 20.0):
        up, down = 1 / (1 + np.exp(np.array([-2, 2]) * field))
        result = en.stationary(en.Network(np.zeros((n, n)), -field, update="sequential"))
        down_counts = np.arange(n + 1)
        exits = (down_counts * up + (n - down_counts) * down) / n
        stay_entropies = -(1 - exits) * np.log1p(-exits.clip(max=1 - 1e-16))
        flip_entropy = -up * down * (np.log(up / n) + np.log(down / n))
        rate = flip_entropy + binom.pmf(down_counts, n, down) @ stay_entropies
        assert result.entropy_rate() == pytest.approx(rate, rel=1e-11, abs=0)
        variance = 4 * up * down * (1 - 1 / n) ** 7
        np.testing.assert_allclose(result.covariance(7), variance * np.eye(n), rtol=1e-9)


@pytest.mark.parametrize(
    "parameters",
    [
        create_low_noise_parameters("parallel"),
        create_low_noise_parameters("parallel", alpha=0.8),
        create_low_noise_parameters("sequential"),
    ],
)
def test_observables_of_truncated_distribution_are_within_their_errors(parameters):
    result = solve_stationary(parameters, "truncated")
    assert_observables_match(result, compute_observables(parameters), 1e-3)


@pytest.mark.parametrize("update", ["parallel", "sequential"])
def test_distribution_on_one_recurrent_class(update, code_path):
    """Unit 0 is constant; the others are stochastic."""
    weights = np.array([[2, 0, 0], [0.3, 0.1, -0.4], [0.2, 0.3, 0]])
    parameters = {"weights": weights, "response": "linear", "update": update}
    states, exact = np.array([1, 3, 5, 7]), np.zeros(8)
    matrix = reference.build_transition_matrix(**parameters)[np.ix_(states, states)]
    exact[states] = np.linalg.matrix_power(matrix, 400)[0]
    for form in (DenseDistribution(exact), SparseDistribution(3, states, exact[states])):
        result = en.Law(en.Network(**parameters), form, 1e-13, "direct", "gth")
        assert_observables_match(result, compute_observables(parameters, exact))
        assert 0 < result.entropy_production() < math.inf

    # The same chain, embedded in 40 units of which the others are constant.
    embedding_weights = 2.0 * np.eye(40)
    embedding_weights[:3, :3] = weights
    network = en.Network(embedding_weights, response="linear", update=update)
    distribution = SparseDistribution(40, states, exact[states])
    embedded = en.Law(network, distribution, 1e-13, "direct", "gth")
    selection_fraction = 3 / 40 if update == "sequential" else 1
    expected = selection_fraction * result.entropy_production()
    assert embedded.entropy_production() == pytest.approx(expected)
    if update == "parallel":
        block = embedded.correlation(3)[:3, :3]
        np.testing.assert_allclose(block, result.correlation(3), atol=1e-12)


def test_deterministic_cycles(code_path):
    swap = en.Network([[0, 1], [1, 0]], response="sign")
    result = en.Law(swap, DenseDistribution(np.array([0, 0.5, 0.5, 0])), 0.0, "direct", "gth")
    assert (result.entropy_production(), result.entropy_rate()) == (0, 0)
    assert result.mutual_information() == pytest.approx(math.log(2))
    np.testing.assert_allclose(result.correlation(3), [[-1, 1], [1, -1]], atol=1e-14)
    for update in ("parallel", "sequential"):
        rotation = en.Network([[0, 1], [-1, 0]], response="sign", update=update)
        assert en.stationary(rotation).entropy_production() == math.inf


def test_one_way_transition_is_detected_if_its_probability_underflows(code_path):
    # Unit 0 is −1 with the probability e^−1000, and then forces unit 1 to +1.
    network = en.Network([[0, 0], [-0.5, 0]], [-500, -0.5], response="plateau")
    result = en.stationary(network)
    assert np.count_nonzero(result.probabilities()) == 2 and result.entropy_production() == math.inf


@pytest.mark.parametrize("method", ["auto", "factored"])
@pytest.mark.parametrize(
    ("name", "expected"), [("one8_beta8", 0), ("hebb8_beta12", 0), ("asym8_beta1", 0.383320611401)]
)
def test_known_entropy_productions(name, expected, method):
    result = solve_stationary(CASES[name], method)
    assert result.entropy_production() == pytest.approx(expected, rel=1e-8, abs=0)


ASYMMETRIC = np.array([[0, 1, 0], [-1, 0, 0.5], [0.3, 0, 0]])
SYMMETRIC = np.array([[0, 1, 0.4], [1, 0, -0.6], [0.4, -0.6, 0]])


@pytest.mark.parametrize(
    "overrides", [{}, {"update": "sequential"}, {"alpha": 0.5}, {"response": "laplace"}]
)
@pytest.mark.parametrize(
    ("weights", "thresholds", "beta"),
    [
        (SYMMETRIC + 1e-8 * ASYMMETRIC, 0.1, 1),
        (ASYMMETRIC, -3, 10),
        (ASYMMETRIC, -3, 30),
        (ASYMMETRIC, 0.1, 1e-7),
    ],
    ids=["nearly reversible", "low noise", "very low noise", "high noise"],
)
def test_tiny_values_are_accurate_or_within_their_errors(
    weights, thresholds, beta, overrides, code_path
):
    parameters = {"weights": weights.tolist(), "thresholds": thresholds, "beta": beta} | overrides
    result, expected = solve_stationary(parameters), compute_multiprecision_scalars(parameters)
    for name in SCALARS:
        value, error = getattr(result, name)(), result.error_of(name)
        assert abs(value - expected[name]) <= error < 1e-10, name
        assert value == 0 or value > error
    assert result.entropy() == pytest.approx(expected["entropy"], rel=1e-10, abs=0)
    assert result.entropy_rate() == pytest.approx(expected["entropy_rate"], rel=1e-10, abs=0)
    if beta == 30:  # Opposite fluxes agree to more digits than a double has.
        assert result.error_of("entropy_production") < 1e-35
    elif code_path == "dense" or "update" in overrides:
        production = expected["entropy_production"]
        assert result.entropy_production() == pytest.approx(production, rel=1e-5, abs=0)


def test_200_exchangeable_units_match_count_chain():
    """All fields depend only on the count of +1 units, which is a small Markov chain."""
    n, counts = 200, np.arange(201)
    network = en.Network(np.full((n, n), 1 / n), -0.05, 1.2, response="arctan")
    result, means = en.stationary(network), 2 * counts / n - 1
    up = 0.5 + np.arctan(np.pi / 2 * 1.2 * (means + 0.05)) / np.pi
    matrix = binom.pmf(counts, n, up[:, None])
    stationary = np.linalg.matrix_power(matrix, 4096)[n]
    log_matrix = np.outer(np.log(up), counts) + np.outer(np.log1p(-up), n - counts)
    flux = stationary[:, None] * matrix
    assert result.entropy_rate() == pytest.approx(-(flux * log_matrix).sum(), rel=1e-8)
    production = (flux * (log_matrix - log_matrix.T)).sum()
    assert result.entropy_production() == pytest.approx(production, abs=1e-8)
    assert result.entropy_production() > 0
    np.testing.assert_allclose(result.correlation(2), means @ flux @ matrix @ means, rtol=1e-8)
    assert result.mean_overlaps(np.ones(n)) == pytest.approx([stationary @ means])


def test_observables_are_lazy_cached_and_take_few_products(monkeypatch):
    plans, reports, choose_plan = [], [], planning.choose_plan
    networks = [en.gallery.asymmetric_glass(11, update=u) for u in ("parallel", "sequential")]
    *product_free, product_based = map(en.stationary, [*networks, networks[0].replace(alpha=0.5)])

    def record_plan(*arguments):
        plans.append(arguments)
        return choose_plan(*arguments)

    monkeypatch.setattr(planning, "choose_plan", record_plan)
    assert "_cache" not in vars(product_based)
    for result in product_free:
        result.observables(progress=reports.append)
    assert not plans and not reports

    first = product_based.observables(3, progress=reports.append)
    assert len(reports) == 11 * 2 + 11
    first.lagged_covariance[:] = 7
    second = product_based.observables(3, progress=reports.append)
    assert len(plans) == 2 and len(reports) == 33 and second.lagged_covariance.max() < 1


def test_contracted_operator_matches_dense_reference(monkeypatch):
    parameters = {"weights": en.gallery.diluted(6).weights, "alpha": 0.5, "thresholds": 0.2}
    result = solve_stationary(parameters)
    monkeypatch.setattr(planning, "MAX_DENSE_OBSERVABLE_STATES", 0)
    monkeypatch.setattr(planning, "OPERATORS", {"contracted": planning.OPERATORS["contracted"]})
    assert_observables_match(result, compute_observables(parameters))


def test_long_lags_and_overlaps():
    result = en.stationary(en.Network([[1.0]], beta=8))
    expected = math.exp(10**7 * math.log1p(-2 / (1 + math.exp(16))))
    error = abs(result.correlation(10**7)[0, 0] - expected)
    assert error < result.error_of("correlation", 10**7) < 1e-7
    for coding in ("pm1", "01"):
        result = en.stationary(en.gallery.glass(4, thresholds=0.3, coding=coding))
        patterns = ["++-+", "----"]
        joint = result.overlaps(patterns)
        expected = list(joint.values()) @ np.array(list(joint))
        np.testing.assert_allclose(result.mean_overlaps(patterns), expected)
        assert replace(result).observables(0, patterns).mean_overlaps.shape == (2,)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda result: result.correlation(-1), "lag"),
        (lambda result: result.covariance(1.5), "lag"),
        (lambda result: result.correlation(10**12), "at most"),
        (lambda result: result.error_of("energy"), "entropy_rate"),
        (lambda result: result.observables(patterns="+-+"), "3 units"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises(en.Error, match=message):
        call(en.stationary(en.Network(np.eye(2))))


@pytest.mark.parametrize(
    "method",
    ["auto", "closed-form", "direct", "factored", "contracted", "populations", "truncated"],
)
def test_stationary_distribution_with_an_eigenvalue_near_minus_one(method):
    parameters = {"weights": np.eye(4) - 1, "thresholds": 0.05, "beta": 8}
    result, exact = solve_stationary(parameters, method), reference.solve_stationary(**parameters)
    assert (
        np.linalg.eigvals(reference.build_transition_matrix(**parameters)).real.min() < -1 + 1e-12
    )
    if method == "truncated":
        assert np.abs(result.probabilities() - exact).sum() <= result.error <= 1e-6
    else:
        assert reference.compute_relative_error(result.probabilities(), exact) < 1e-8


@pytest.mark.parametrize("rank_count", [1, 2, 3])
def test_observables_on_several_ranks(launch, rank_count):
    script = TESTS_DIRECTORY / "support/reference_observables.py"
    run = launch(sys.executable, script, ranks=rank_count)
    assert (run.returncode, run.stdout) == (0, f"passed on {rank_count} ranks\n"), run.stderr
