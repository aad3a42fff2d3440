"""The two halves of the argument that a hidden set escapes with a probability below 1e-8."""

import numpy as np
import pytest

import accuracy_suite
import ergonet as en
from ergonet.solvers.stationary import iteration
from hidden_set import UNLIKELY_PROJECTION, estimate_condition


@pytest.mark.parametrize("update", ["parallel", "sequential"])
@pytest.mark.parametrize("projections", [[UNLIKELY_PROJECTION], [0, UNLIKELY_PROJECTION]], ids=str)
def test_a_hidden_set_is_found_unless_two_trials_miss_it(projections, update, solver, monkeypatch):
    assert estimate_condition(monkeypatch, update, "cpu", projections) >= iteration._MAX_CONDITION


def test_the_set_is_hidden_from_trials_that_are_orthogonal_to_it(monkeypatch):
    assert estimate_condition(monkeypatch, "sequential", "cpu", [0]) < 30


@pytest.mark.parametrize("seed", range(12))
def test_the_trials_of_the_accepted_check_bound_the_miss_probability(seed, monkeypatch):
    def record_trial(self):
        displacement, miss_probability = run_trial(self)
        bounds.setdefault(self.cycle, []).append(miss_probability)
        return displacement, miss_probability

    run_trial, bounds = iteration.Iteration._run_random_trial, {}
    monkeypatch.setattr(iteration.Iteration, "_run_random_trial", record_trial)
    monkeypatch.setattr(iteration, "predict_amplification", lambda *_: np.inf)  # Skip the proof.
    network = en.Network(**accuracy_suite.generate_network_options(seed, 9) | {"response": "tanh"})
    en.stationary(network, method="factored")
    accepted = list(bounds.values())[-1]
    assert len(accepted) >= 2 and 0 < np.prod(accepted) < 1e-8
