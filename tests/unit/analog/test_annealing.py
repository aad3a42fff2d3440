"""Annealing minimises the energy of binary states, whatever the diagonal of W."""

import itertools

import numpy as np
import pytest
from scipy import sparse

import ergonet as en

LOWER_BOUNDS = {"tanh": -1.0, "sigmoid": 0.0}


def compute_energies(weights, bias, states):
    return -((states @ weights / 2 + bias) * states).sum(axis=-1)


def list_states(unit_count, activation="tanh"):
    return np.array(list(itertools.product([LOWER_BOUNDS[activation], 1], repeat=unit_count)))


def create_glass(unit_count, seed):
    """Return symmetric weights with large self-couplings of both signs, and a bias."""
    rng = np.random.default_rng(seed)
    couplings = rng.standard_normal((unit_count, unit_count))
    diagonal = np.diag(20 * rng.standard_normal(unit_count))
    return couplings + couplings.T + diagonal, rng.standard_normal(unit_count)


@pytest.mark.parametrize("activation", LOWER_BOUNDS)
@pytest.mark.parametrize(("unit_count", "bias"), [(10, 4), (100, 40), (300, 100), (300, 4)])
def test_uniform_inhibition_reaches_its_optimum(unit_count, bias, activation):
    result = en.anneal(-np.ones((unit_count, unit_count)), bias=bias, activation=activation)
    assert (result.best_energy, result.best.sum()) == (-(bias**2) / 2, bias)


@pytest.mark.parametrize("container", [np.array, sparse.csr_array])
@pytest.mark.parametrize("activation", LOWER_BOUNDS)
@pytest.mark.parametrize("seed", range(4))
def test_self_couplings_do_not_mask_the_optimum(seed, activation, container):
    weights, bias = create_glass(8, seed)
    # Unfrustrated couplings, so that a heuristic can be required to find the optimum.
    pattern = np.sign(bias)
    weights = np.where(np.eye(8, dtype=bool), weights, abs(weights) * np.outer(pattern, pattern))
    matrix = container(weights)
    result = en.anneal(matrix, bias=bias, activation=activation)
    optimum = compute_energies(weights, bias, list_states(8, activation)).min()
    assert result.best_energy == pytest.approx(optimum)
    assert compute_energies(weights, bias, result.best) == pytest.approx(optimum)
    np.testing.assert_array_equal(matrix.diagonal(), weights.diagonal())


@pytest.mark.parametrize("activation", LOWER_BOUNDS)
def test_equal_binary_energies_give_equal_dynamics(activation):
    weights, bias = create_glass(20, seed=0)
    diagonal = weights.diagonal()
    equivalent_bias = bias + diagonal / 2 if activation == "sigmoid" else bias
    result = en.anneal(weights, bias=bias, activation=activation)
    expected = en.anneal(weights - np.diag(diagonal), bias=equivalent_bias, activation=activation)
    np.testing.assert_array_equal(result.final, expected.final)
    lower_bound = LOWER_BOUNDS[activation]
    rounded = np.where(result.final >= (1 + lower_bound) / 2, 1, lower_bound)
    np.testing.assert_allclose(result.energy[:, -1], compute_energies(weights, bias, rounded))


@pytest.mark.parametrize("activation", LOWER_BOUNDS)
@pytest.mark.parametrize("seed", range(5))
def test_no_single_flip_improves_the_result_of_a_short_run(seed, activation):
    weights, bias = create_glass(60, seed)
    result = en.anneal(weights, gains=1, bias=bias, activation=activation, steps=1)
    flipped = 1 + LOWER_BOUNDS[activation] - result.best
    neighbours = np.where(np.eye(60, dtype=bool), flipped, result.best)
    assert result.best_energy == pytest.approx(compute_energies(weights, bias, result.best))
    assert result.best_energy < compute_energies(weights, bias, neighbours).min()
    assert result.best_energy < result.energy.min()


@pytest.mark.parametrize("activation", LOWER_BOUNDS)
@pytest.mark.parametrize("diagonal", [True, False])
@pytest.mark.parametrize("scale", [-1.0, 0.5])
def test_low_rank_weights_reach_the_optimum(scale, diagonal, activation):
    patterns, bias = en.gallery.random_patterns(10, 2), np.linspace(1, 3, 10)
    weights = scale * (patterns.T @ patterns - (0 if diagonal else 2) * np.eye(10))
    low_rank = en.low_rank_hebb(patterns, diagonal=diagonal, scale=scale)
    result = en.anneal(low_rank, bias=bias, activation=activation)
    optimum = compute_energies(weights, bias, list_states(10, activation)).min()
    assert result.best_energy == pytest.approx(optimum)
    assert result.energy.min() == pytest.approx(optimum)


@pytest.mark.parametrize("unit_count", [1, 400])
def test_diagonal_weights_leave_only_the_bias(unit_count):
    bias = np.linspace(-1, 1, unit_count)
    result = en.anneal(-3 * sparse.eye_array(unit_count), bias=bias)
    assert result.best_energy == pytest.approx(1.5 * unit_count - abs(bias).sum())


@pytest.mark.parametrize("container", [np.array, sparse.csr_array])
def test_self_loops_do_not_change_a_cut(container):
    is_bipartite_edge = np.add.outer(range(10), range(10)) % 2 == 1
    graph = abs(create_glass(10, seed=1)[0]) * (is_bipartite_edge + np.eye(10))
    states = list_states(10)
    maximum = (graph.sum() - (states @ graph * states).sum(axis=1)).max() / 4
    result = en.max_cut(container(graph))
    assert result.cut == pytest.approx(maximum) and result.cuts.max() == pytest.approx(maximum)
    assert graph[result.best > 0][:, result.best < 0].sum() == pytest.approx(maximum)
