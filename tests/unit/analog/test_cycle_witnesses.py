"""Witness cycles of the cycle-free check, and near-cycles that it must reject."""

import numpy as np
import pytest
from scipy import sparse

import ergonet as en
import reference_analog as reference
from ergonet.analog.cycles.search import refine_cycle
from ergonet.analog.integrators.maps import SynchronousStepper
from ergonet.analog.network import AnalogNetwork


@pytest.mark.parametrize(
    ("weights", "keywords", "period", "orbit_state"),
    [
        ([[-12]], {"alpha": 0.5, "bias": 8}, 3, [0.040952]),
        (
            [[0, 5, -17], [5, 0, 4], [-17, 4, 0]],
            {"alpha": 0.8, "bias": [10, 7, 11]},
            3,
            [0.71985, 0.99819, 0.71997],
        ),
        ([[2, 4], [4, -7]], {"alpha": 0.5}, 4, [0.99805, 0.11497]),
    ],
)
def test_symmetric_networks_have_periods_above_two(weights, keywords, period, orbit_state):
    check = en.cycle_free(weights, **keywords)
    assert (check.verdict, check.basis) == ("cycles", "orbit")
    assert reference.is_cycle(check.witness, np.array(weights), **keywords)
    (orbit,) = en.simulate(weights, **keywords, starts=orbit_state).orbits
    assert orbit.period == period and abs(orbit.states - orbit_state).max(axis=1).min() < 1e-5


def test_the_three_cycle_is_the_witness_and_chaos_has_an_unstable_one():
    witness = en.cycle_free([[-12]], alpha=0.5, bias=8).witness
    np.testing.assert_allclose(np.sort(witness[:, 0]), [0.040952, 0.520476, 0.731169], atol=1e-6)
    chaos = en.cycle_free([[-9]], alpha=0.5, bias=6)
    assert reference.is_cycle(chaos.witness, np.array([[-9]]), alpha=0.5, bias=6)


def test_a_large_hebb_matrix_without_its_diagonal_has_a_witness():
    patterns = np.random.default_rng(0).choice([-1, 1], (3, 3000))
    weights = en.low_rank_hebb(patterns, diagonal=False)
    check = en.cycle_free(weights, gain=1500)
    assert reference.is_cycle(check.witness, weights.matrix, gain=1500)


@pytest.mark.parametrize("gain", [1, 1 + 1e-14, 1 - 1e-14])
def test_the_boundary_is_undecided(gain):
    check = en.cycle_free([[-1]], gain)
    assert (check.verdict, check.basis, check.witness) == ("undecided", None, None)
    assert "singular" in check.reason


@pytest.mark.parametrize("excess", [0, -1e-9, -1e-6, -1e-3])
def test_a_slowly_decaying_oscillation_is_not_a_witness(excess):
    # The fixed point is ½, with the multiplier −1 − excess; the condition fails by a wide margin.
    weight = -(1 + excess) / 0.75
    check = en.cycle_free([[weight]], bias=np.arctanh(0.5) - weight / 2)
    assert check.verdict == "undecided" and "sufficient condition fails" in check.reason


@pytest.mark.parametrize("amplitude", [0.1, 1e-3, 1e-4, 1e-6, 1e-9])
def test_a_state_near_a_marginal_fixed_point_is_not_refined_into_a_cycle(amplitude):
    network = AnalogNetwork.from_arguments([[-1]], 1, 1, 0, "tanh", False, en.ranks_of())
    stepper = SynchronousStepper(network, uses_numba=False)
    assert refine_cycle(stepper, np.array([amplitude]), 2) is None


@pytest.mark.parametrize("unit_count", [6000, 6001])
def test_a_long_ring_just_past_the_boundary_has_a_witness(unit_count):
    ring = reference.create_ring(unit_count)
    witness = en.cycle_free(ring, 0.5001).witness
    assert reference.is_cycle(witness, ring, gain=0.5001)
    assert (witness[0] * np.roll(witness[0], 1) > 0).sum() <= 1


def test_a_witness_at_the_gain_of_sign_units():
    weights = en.gallery.glass(30).weights
    check = en.cycle_free(weights, 1e12, 0.3)
    assert reference.is_cycle(check.witness, weights, gain=1e12, alpha=0.3)


@pytest.mark.parametrize("gain", [1e3, 1e6, 1e9, 1e12, 1e30])
@pytest.mark.parametrize("unit_count", [40, 450])
@pytest.mark.parametrize("self_coupling", [0, 1])
def test_units_whose_inputs_cancel_do_not_mask_the_orbit_at_a_high_gain(
    self_coupling, unit_count, gain
):
    graph = abs(reference.create_random_graph(unit_count, 6 * unit_count)).toarray()
    np.fill_diagonal(graph, self_coupling)
    check = en.cycle_free(sparse.csr_array(graph), gain)
    assert abs(check.witness).max() == 1
    assert reference.is_cycle_to_rounding(check.witness, graph, gain=gain)


def test_a_weak_bias_does_not_mask_an_unstable_orbit():
    weights, keywords = en.gallery.glass(30).weights, {"gain": 3, "alpha": 0.5, "bias": 1e-3}
    assert not (en.simulate(weights, **keywords, starts=32).periods > 1).any()
    assert reference.is_cycle(en.cycle_free(weights, **keywords).witness, weights, **keywords)
