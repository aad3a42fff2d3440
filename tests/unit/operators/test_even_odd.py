"""Solves by even-odd reduction. `test_conformance` runs `check_reduced_chain`."""

import numpy as np
import pytest

import ergonet as en
import reference
from ergonet import planning
from ergonet.operators.sequential import operator as sequential
from ergonet.operators.sequential.even_odd import EvenOddOperator
from operator_conformance import check_even_odd_operator


def draw_network(seed, unit_count):
    generator = np.random.default_rng(seed)
    return {
        "weights": generator.standard_normal((unit_count, unit_count)) / unit_count**0.5,
        "thresholds": generator.uniform(-0.3, 0.3, unit_count),
        "beta": generator.uniform(0.2, 0.8, unit_count),
        "alpha": generator.uniform(0.3, 1, unit_count),
        "response": ["tanh", "logistic"][seed % 2],
        "coding": ["pm1", "01"][seed // 2 % 2],
        "update": "sequential",
    }


def check_reduced_chain(parameters, device="cpu"):
    """Run the conformance checks, and extend the stationary distribution. Collective."""
    network = en.Network(**parameters)
    comm = planning.validate_collective_call(network, None, device)
    operator = sequential.plan_operator(network, comm, True).reduced.build()
    check_even_odd_operator(operator)
    indices = np.arange(operator.size)
    even = indices + operator.size * (np.bitwise_count(indices) % 2).astype(int)
    expected = reference.solve_stationary(**parameters)
    log_even = operator.layout.scatter_from_host(np.log(expected[even]))
    actual = operator.space.gather_distribution(operator.layout, log_even)
    np.testing.assert_allclose(actual.to_dense(), expected, rtol=1e-12)


@pytest.mark.parametrize(("unit_count", "state_count"), [(4, 16), (5, 16), (9, 256)])
def test_high_noise_is_solved_on_half_the_states(unit_count, state_count, solver, monkeypatch):
    parameters = draw_network(unit_count, unit_count)
    network = en.Network(**parameters)
    assert en.plan(network, method="sequential").states == state_count
    if unit_count > 4:
        monkeypatch.delattr(sequential.SequentialOperator, "__init__")
    result = en.stationary(network, method="sequential")
    expected = reference.solve_stationary(**parameters)
    assert (
        reference.compute_relative_error(result.probabilities(), expected) <= result.error <= 1e-8
    )


@pytest.mark.parametrize("self_coupling", [4, 25])
def test_a_metastable_set_at_high_noise_falls_back_on_the_full_chain(self_coupling):
    parameters = draw_network(0, 9) | {"beta": 0.8}
    parameters["weights"][0, 0] = self_coupling
    network = en.Network(**parameters)
    reduced = sequential.plan_operator(network, en.ranks_of(), True).reduced
    assert isinstance(reduced.build(), EvenOddOperator)
    result = en.stationary(network, method="sequential")
    expected = reference.solve_stationary(**parameters)
    assert (
        reference.compute_relative_error(result.probabilities(), expected) <= result.error <= 1e-8
    )
