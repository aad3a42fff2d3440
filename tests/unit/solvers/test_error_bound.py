"""The deterministic error bound, against hitting times from the dense matrix."""

import numpy as np
import pytest

import ergonet as en
import reference
from ergonet.solvers.stationary import iteration
from ergonet.solvers.stationary.error_bound import bound_amplification
from hidden_set import build_iteration


@pytest.fixture
def bounds(monkeypatch):
    """The results of all calls of `bound_amplification`."""
    results = []

    def record_bound(*arguments):
        results.append(bound_amplification(*arguments))
        return results[-1]

    monkeypatch.setattr(iteration, "bound_amplification", record_bound)
    return results


def compute_max_hitting_time(matrix, distribution):
    """Return the longest mean time in which the reversed chain hits its most probable state."""
    reversed_matrix = matrix.T * distribution / distribution[:, None]
    others = np.delete(np.arange(len(matrix)), distribution.argmax())
    system = np.eye(others.size) - reversed_matrix[np.ix_(others, others)]
    return np.linalg.solve(system, np.ones(others.size)).max()


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("update", ["parallel", "sequential"])
def test_the_bound_is_within_a_small_factor_above_twice_the_hitting_time(
    update, seed, solver, bounds
):
    weights = en.gallery.asymmetric_glass(8, seed=seed).weights
    keywords = {"weights": weights, "thresholds": 0.1, "beta": 0.6, "update": update}
    keywords["response"] = "laplace"  # It has no even-odd reduction.
    method = "factored" if update == "parallel" else "sequential"
    result = en.stationary(en.Network(**keywords), method=method)
    matrix, expected = (
        reference.build_transition_matrix(**keywords),
        reference.solve_stationary(**keywords),
    )
    assert (
        reference.compute_relative_error(result.probabilities(), expected) <= result.error <= 1e-8
    )
    if update == "sequential":  # The solver works with the jump chain.
        np.fill_diagonal(matrix, 0)
        expected = expected * matrix.sum(axis=1)
        matrix /= matrix.sum(axis=1, keepdims=True)
    (bound,) = bounds
    assert 1 <= bound / (2 * compute_max_hitting_time(matrix, expected)) < 2.1


@pytest.mark.parametrize("update", ["parallel", "sequential"])
def test_no_bound_is_proved_if_a_metastable_set_is_hidden(update, solver, bounds):
    hidden, _ = build_iteration(update, "cpu")
    assert not hidden._prove_bound()
    assert bounds == [np.inf]


@pytest.mark.parametrize(("beta", "is_proved"), [(1, True), (8, False)])
def test_random_trials_replace_the_proof_for_metastable_memories(beta, is_proved, bounds):
    network = en.gallery.hebbian(9, 1, asymmetry=0.2, beta=beta, thresholds=0.05)
    result = en.stationary(network, method="factored")
    expected = en.stationary(network, method="direct").probabilities()
    assert (
        reference.compute_relative_error(result.probabilities(), expected) <= result.error <= 1e-8
    )
    assert np.isfinite(bounds).tolist() == ([True] if is_proved else [])


def test_the_regularization_check_uses_the_proved_bound(monkeypatch, bounds):
    amplifications = []
    iterate_to_tolerance = iteration.Iteration._iterate_to_tolerance

    def record_amplification(self):
        if np.ndim(self.cycle.parameters.log_perturbation):
            amplifications.append(self.amplification)
        iterate_to_tolerance(self)

    monkeypatch.setattr(iteration.Iteration, "_iterate_to_tolerance", record_amplification)
    weights = np.array(en.gallery.asymmetric_glass(8).weights)
    weights[-1] = 0
    network = en.Network(weights, [0.1] * 7 + [400.0])  # Half of the states underflow.
    en.stationary(network, method="factored", tol=1e-6)
    assert len(bounds) == 1
    assert amplifications == bounds


def test_the_proof_survives_slow_restarts_of_a_small_basis(bounds):
    weights = np.eye(11) + 0.1 * en.gallery.glass(11, seed=1).weights
    network = en.Network(weights, 0.02, 15)
    result = en.stationary(network, method="factored")
    expected = en.stationary(network, method="closed-form").probabilities()
    assert reference.compute_relative_error(result.probabilities(), expected) <= result.error
    assert np.isfinite(bounds).tolist() == [True]
