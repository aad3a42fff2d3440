"""`stationary` against reference elimination, closed forms and published values."""

from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import accuracy_suite
import ergonet as en
import reference
from ergonet.linalg.partition import Partition
from ergonet.solvers.stationary import aggregation
from ergonet.solvers.stationary.partitioning import InitialPartition
from hard_cases import CASES, MIN_PROBABILITIES


@cache
def solve_hard_case_reference(name):
    return reference.solve_stationary(**CASES[name])


def assert_matches_reference(result, expected):
    assert (
        reference.compute_relative_error(result.probabilities(), expected) <= result.error <= 1e-8
    )


@pytest.mark.parametrize("name", MIN_PROBABILITIES)
def test_the_reference_matches_independently_computed_values(name):
    assert solve_hard_case_reference(name).min() == pytest.approx(
        MIN_PROBABILITIES[name], rel=1e-12, abs=0
    )


@pytest.mark.parametrize("method", ["auto", "direct"])
@pytest.mark.parametrize("name", CASES)
def test_hard_cases_without_iteration(name, method):
    result = en.stationary(en.Network(**CASES[name]), method=method)
    assert_matches_reference(result, solve_hard_case_reference(name))
    assert result.steps == 0


@pytest.mark.parametrize("name", CASES)
def test_hard_cases_by_iteration(name, solver):
    result = en.stationary(en.Network(**CASES[name]), method="factored")
    assert_matches_reference(result, solve_hard_case_reference(name))
    assert (result.method, result.solver) == ("factored", solver)


@pytest.mark.parametrize("is_low_noise", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_hard_cases_do_not_depend_on_the_initial_partition(name, is_low_noise, monkeypatch):
    def build_trivial_partition(operator):
        all_states_mask = np.ones(operator.size, dtype=bool)
        partition = Partition(np.zeros(operator.size, dtype=int), 1)
        return InitialPartition(partition, all_states_mask, is_low_noise)

    monkeypatch.setattr(aggregation, "partition_by_basins", build_trivial_partition)
    result = en.stationary(en.Network(**CASES[name]), method="factored")
    assert_matches_reference(result, solve_hard_case_reference(name))


@cache
def solve_random_case_reference(seed):
    return reference.solve_stationary(**accuracy_suite.generate_network_options(seed, max_units=9))


@pytest.mark.parametrize("seed", range(100))
def test_a_subset_of_the_accuracy_suite(seed, solver):
    options = accuracy_suite.generate_network_options(seed, max_units=9)
    outcome, _ = accuracy_suite.compare_with_reference(options, solve_random_case_reference(seed))
    assert outcome in ("correct", "not unique")


@pytest.mark.parametrize(
    "network",
    [
        en.gallery.hebbian(12, beta=10, thresholds=0.03),
        en.gallery.hebbian(12, beta=150, thresholds=0.03),
        en.gallery.glass(12, beta=6, response="logistic"),
        en.gallery.glass(12, beta=0.8),
        en.gallery.glass(13, beta=0.8),
        en.gallery.torus(3, 4, beta=3, thresholds=0.01),
        en.gallery.ring(11, beta=2, thresholds=1.2, coding="01"),
        en.Network(en.gallery.glass(10).weights / np.arange(1, 11)[:, None], 0.1, np.arange(1, 11)),
    ],
    ids=repr,
)
def test_iteration_agrees_with_the_closed_form(network):
    closed_form = en.stationary(network)
    assert closed_form.method == "closed-form"
    assert_matches_reference(en.stationary(network, method="factored"), closed_form.probabilities())


@pytest.mark.parametrize(("beta", "method"), [(3, "direct"), (200, "factored")])
def test_nine_units_use_the_direct_method_unless_it_requires_logarithms(beta, method):
    options = {"weights": en.gallery.asymmetric_glass(9).weights, "beta": beta}
    result = en.stationary(en.Network(**options))
    assert result.method == en.plan(result.network).method == method
    assert_matches_reference(result, reference.solve_stationary(**options))


def test_a_chain_too_small_for_arpack_with_tiny_entries(solver):
    options = accuracy_suite.generate_network_options(429)
    expected = reference.solve_stationary(**options)
    assert accuracy_suite.compare_with_reference(options, expected)[0] == "correct"


def test_rotating_a_ring_makes_it_asymmetric_and_preserves_its_distribution():
    ring = en.Network(en.gallery.ring(11).weights + np.eye(11), thresholds=0.05, beta=2)
    result = en.stationary(ring.replace(weights=np.roll(ring.weights, 2, axis=0)))
    assert result.method == "factored"
    assert_matches_reference(result, en.stationary(ring).probabilities())


@pytest.mark.parametrize("method", ["auto", "direct", "factored"])
def test_published_values(method, solver):
    def solve_stationary(*arguments, **options):
        return en.stationary(en.Network(*arguments, **options), method=method)

    assert solve_stationary([[0]], 1).probability("-") == pytest.approx(0.8808, abs=5e-5)
    result = solve_stationary([[1, 1], [1, 0]], response="laplace")
    assert result.probability("++") == pytest.approx(0.344, abs=5e-5)
    result = solve_stationary([[0, 1], [1, 0]], alpha=0.5)
    assert result.probability("--") == pytest.approx(0.4074, abs=5e-5)
    result = solve_stationary([[0, 1], [0, 0]], [0, -0.5])
    np.testing.assert_allclose(result.mean, [0.351946, 0.462117], atol=1e-6)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(seed=st.integers(0, 10**6), permutation=st.permutations(range(6)), beta=st.floats(0.1, 30))
def test_the_result_is_invariant_under_permuting_and_recoding_the_units(seed, permutation, beta):
    network = en.gallery.asymmetric_glass(6, seed=seed, beta=beta, thresholds=0.2, alpha=0.7)
    weights = network.weights[np.ix_(permutation, permutation)]
    transformed = en.Network(2 * weights, 0.2 + weights.sum(axis=1), beta, alpha=0.7, coding="01")
    mean = en.stationary(transformed, method="factored").mean
    np.testing.assert_allclose(2 * mean - 1, en.stationary(network).mean[permutation], atol=1e-8)


@pytest.mark.parametrize("method", ["direct", "factored"])
def test_a_nonunique_distribution_raises_not_ergodic(method):
    network = en.Network([[0, 1], [1, 0]], response="sign")
    with pytest.raises(en.NotErgodic, match="3 recurrent classes"):
        en.stationary(network, method=method)
    classes = [(item.states.tolist(), item.period) for item in en.recurrent_classes(network)]
    assert classes == [([0], 1), ([1, 2], 2), ([3], 1)]


@pytest.mark.parametrize("method", ["direct", "factored"])
def test_a_periodic_chain_is_solved_and_transient_states_have_zero_probability(method):
    result = en.stationary(en.Network([[-1, 0], [0, 0]], [0, 1], response="sign"), method=method)
    np.testing.assert_allclose(result.probabilities(), [0.5, 0.5, 0, 0], rtol=1e-12, atol=0)
    assert list(result.likeliest()) == ["--", "+-"]


def test_a_tighter_tolerance_is_met_or_raises_convergence_error():
    network = en.Network(**CASES["asym8_beta1"])
    result = en.stationary(network, tol=1e-11, method="factored")
    error = reference.compute_relative_error(
        result.probabilities(), solve_hard_case_reference("asym8_beta1")
    )
    assert error <= result.error <= 1e-11
    with pytest.raises(en.ConvergenceError, match="rounding"):
        en.stationary(en.Network([[1, 0.3], [0.2, 1]], 1e-9, 1e9))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tol": 0}, "tol"),
        ({"tol": "small"}, "tol"),
        ({"method": "magic"}, "method"),
        ({"method": "closed-form"}, "not symmetric"),
        ({"device": "abacus"}, "device"),
        ({"comm": 2}, "communicator"),
    ],
)
def test_invalid_options_raise_input_error(options, cause):
    with pytest.raises(en.InputError, match=cause):
        en.stationary(en.gallery.asymmetric_glass(3), **options)


@pytest.mark.parametrize(("unit_count", "method"), [(64, "auto"), (30, "factored"), (13, "direct")])
def test_oversized_networks_raise_too_large(unit_count, method):
    with pytest.raises(en.TooLarge):
        en.stationary(en.gallery.asymmetric_glass(unit_count), method=method)


def test_an_interrupt_inside_the_eigensolver_propagates_unchanged(solver):
    def raise_interrupt(progress):
        if progress.stage.startswith("estimating"):
            raise KeyboardInterrupt

    network = en.gallery.asymmetric_glass(10)
    with pytest.raises(KeyboardInterrupt):
        en.stationary(network, progress=raise_interrupt)
    progress_reports = []
    assert (
        en.stationary(network, progress=progress_reports.append).steps
        == progress_reports[-1].steps
        == len(progress_reports)
    )
