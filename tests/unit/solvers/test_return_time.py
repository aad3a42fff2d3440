"""The proofs behind a truncation's global distribution, against exact solves and hidden basins."""

import numpy as np
import pytest

import accuracy_suite
import ergonet as en
import reference
from ergonet.model.noiseless import find_successors
from ergonet.model.states import decode_spins
from ergonet.solvers.monitor import ProgressMonitor
from ergonet.solvers.truncation.field_bounds import ShellFieldBounds
from ergonet.solvers.truncation.return_time import (
    ReturnTimeBound,
    bound_by_paths,
    bound_by_products,
)
from ergonet.solvers.truncation.shell_bound import compute_shell_bound
from ergonet.solvers.truncation.subcube_search import search_subcubes
from ergonet.solvers.truncation.walks import find_attractor_representatives
from rank_agreement import assert_ranks_agree


def build_random_network(seed):
    keywords = accuracy_suite.generate_network_options(seed, 7)
    keywords["update"] = "parallel" if seed % 3 else "sequential"
    if seed % 2:
        keywords["beta"] = np.minimum(keywords["beta"], 3)
    return en.Network(**keywords)


def compute_log_times(network, targets):
    return en.passage_times(network, set(map(int, targets)), log=True, tol=1e-4)


@pytest.mark.parametrize("seed", range(6))
def test_field_bounds_hold_for_every_state(seed):
    network = en.gallery.hebbian(11, 1 + seed % 2, asymmetry=0.1 * seed, thresholds=0.2, seed=seed)
    centre = en.gallery.random_patterns(11, 1, seed=seed)[0]
    spins = decode_spins(np.arange(2048), 11)
    fields = (spins @ network.weights.T - network.thresholds) * centre
    distances = (spins != centre).sum(axis=1)
    bounds = ShellFieldBounds.build(network, centre)
    assert (np.sort(fields, axis=1) >= bounds.bound_order_statistics()[distances]).all()
    midpoints = np.linspace(1, -1, 12)
    deviations = np.sort(np.abs(fields - midpoints[distances, None]), axis=1)[:, ::-1]
    assert (deviations <= bounds.bound_deviations(midpoints)[distances]).all()


def test_shell_bound_holds_for_every_state_and_dropped_flux():
    finite_count = 0
    for seed in range(80):
        network = build_random_network(seed)
        states = np.arange(2**network.size)
        includes_spin_flip = seed % 5 < 3
        centre = int(find_attractor_representatives(network, states)[seed % states.size])
        shells = compute_shell_bound(network, centre, includes_spin_flip)
        if shells.times[-1] > 1e100:
            continue
        finite_count += 1
        targets = {centre, centre ^ states[-1]} if includes_spin_flip else {centre}
        times = np.exp(compute_log_times(network, targets))
        assert times.max() <= shells.times[-1], seed

        bound = ReturnTimeBound(shells.times[-1], "", shells, states[:0])
        source = states[[seed % states.size]]
        row = np.array([en.step_probability(network, source[0], state) for state in states])
        dropped = np.where(row < row.max(), row, 0)
        leakage = dropped.sum(keepdims=True)
        if leakage[0] > 1e-100:
            mean_bound = bound.bound_mean_time(source, np.ones(1), leakage, en.ranks_of())
            assert dropped @ times / leakage[0] <= mean_bound, seed
    assert finite_count > 40


@pytest.mark.parametrize("prove", [search_subcubes, bound_by_paths, bound_by_products])
def test_uniform_bounds_hold_for_every_state(prove):
    options = () if prove is search_subcubes else (en.ranks_of(), 5e7, ProgressMonitor(None, ""))
    finite_count = 0
    for seed in range(70):
        network = build_random_network(seed)
        attractors = np.unique(find_attractor_representatives(network, np.arange(2**network.size)))
        targets = attractors[: 1 + seed % 4]
        result = prove(network, targets, *options)
        time_bound = np.inf if result is None else result[0]
        if time_bound < np.inf:
            finite_count += 1
            assert compute_log_times(network, targets).max() <= np.log(time_bound) + 1e-9, seed
    assert finite_count > 10


def build_latch(key_size, strength=45.0, noise=0.0, seed=0):
    """A gate that one key pattern sets, and that then sustains it. Its basin is very small."""
    key = np.arange(key_size) % 3 > 0
    signs = np.where(key, 1.0, -1.0)
    gate = key_size + 2
    weights, thresholds = np.zeros((gate + 1, gate + 1)), np.zeros(gate + 1)
    weights[:key_size, gate], thresholds[:key_size] = strength * signs, signs
    for detector, inputs in enumerate(np.array_split(np.arange(key_size), 2), key_size):
        weights[detector, inputs] = strength * signs[inputs]
        thresholds[detector] = strength * (key[inputs].sum() - 1) + 1
    weights[gate, key_size:], thresholds[gate] = strength, 2 * strength + 1
    weights += noise * np.random.default_rng(seed).standard_normal(weights.shape)
    return {"weights": weights, "thresholds": thresholds, "beta": 4, "coding": "01"}


def test_hidden_dominant_basin_is_found_and_no_incorrect_distribution_is_returned():
    network = en.Network(**build_latch(18))
    exact = en.stationary(network)
    assert exact.mean[-1] == pytest.approx(1)
    truncation = en.truncate(network, memory=5e7)
    assert truncation.law is None
    (mode,) = exact.likeliest(1)
    assert mode in [en.state_text(basin.attractor[0], 21, "01") for basin in truncation.basins]
    seeded = en.truncate(network, seeds=[truncation.basins[0].attractor[0]], memory=5e7)
    assert seeded.law is None and mode in seeded.reason


@pytest.mark.parametrize("dynamics", [{}, {"alpha": 0.7}, {"update": "sequential"}], ids=str)
def test_stated_error_contains_the_exact_distribution_at_every_strength(dynamics):
    """As the strength increases, the probability of the latched state goes from 0 to 1."""
    has_distribution, gate_means = [], []
    for seed, strength in enumerate([1.0, 1.5, 2.5, 4.0, 8.0, 45.0]):
        keywords = build_latch(4, strength, noise=0.02, seed=seed) | dynamics
        expected = reference.solve_stationary(**keywords)
        result = en.truncate(en.Network(**keywords), seeds=[9], memory=2e7).law
        has_distribution.append(result is not None)
        gate_means.append(expected[64:].sum())
        assert result is None or np.abs(result.probabilities() - expected).sum() <= result.error
    assert has_distribution[0] and gate_means[0] < 0.01
    assert not has_distribution[-1] and gate_means[-1] > 0.99


@pytest.mark.parametrize(
    ("key_size", "dynamics"),
    [(18, {}), (38, {}), (58, {}), (28, {"alpha": 0.7}), (22, {"update": "sequential"})],
    ids=str,
)
def test_hidden_latch_without_exchangeable_units_gets_no_incorrect_distribution(key_size, dynamics):
    """Setting has a probability of about e^(−8) per key unit, and resetting e^(−1592)."""
    network = en.Network(**build_latch(key_size, 200.0, noise=0.01), **dynamics)
    truncation = en.truncate(network, memory=1e7)
    assert truncation.law is None and truncation.basins[0].error < 1e-2


def test_gap_range_covers_a_basin_that_is_not_ruled_out():
    """The added bistable unit flips at a rate of 7e-4, but the latch relaxes at far below 1e-30."""
    latch = build_latch(36, 200.0, noise=0.01)
    weights = np.pad(latch["weights"], (0, 1))
    weights[-1, -1] = 2
    network = en.Network(weights, np.append(latch["thresholds"], 1), 4, coding="01")
    spectrum = en.spectrum(en.truncate(network, memory=2e7))
    assert spectrum.gap is None and spectrum.gap_range[0] < 1e-30 < spectrum.gap_range[1]


PATTERN = en.gallery.random_patterns(40, 1)[0]
PROVED_CASES = {
    "Hamming": [
        en.gallery.hebbian(40, 1, asymmetry=0.1, beta=6),
        en.gallery.hebbian(40, 1, asymmetry=0.1, beta=6, alpha=0.8),
        en.gallery.hebbian(30, 1, asymmetry=0.1, beta=8, update="sequential"),
        en.gallery.hebbian(40, 1, asymmetry=0.1, beta=4, thresholds=-1.2 * PATTERN),
        en.Network(-en.gallery.hebbian(40, 1, asymmetry=0.1).weights, 0.01, 6),
    ],
    "products": [en.gallery.hebbian(13, 1, asymmetry=0.3, beta=6)],
    "subcubes": [
        en.gallery.diluted(32, 2, beta=30, thresholds=1.0),
        en.gallery.diluted(32, 2, seed=2, beta=30, thresholds=1.0, update="sequential"),
    ],
    "a path": [en.gallery.hebbian(18, 1, asymmetry=0.25, beta=6)],
}


@pytest.mark.parametrize(
    ("proof", "network"),
    [(proof, network) for proof, networks in PROVED_CASES.items() for network in networks],
)
def test_ordinary_networks_have_a_global_distribution(proof, network):
    truncation = en.truncate(network, memory=2e8)
    assert truncation.law.error <= 1e-6 and proof in truncation.reason


def compute_results():
    networks = [PROVED_CASES[proof][0] for proof in PROVED_CASES]
    results = [en.truncate(network, tol=1e-2, memory=2e8) for network in networks]
    return [value for result in results for value in (result.states, result.law.error)]


@pytest.mark.parametrize("rank_count", [2, 3])
def test_proofs_are_independent_of_rank_count(launch, rank_count):
    assert_ranks_agree(launch, compute_results, rank_count, rtol=1e-2)


@pytest.mark.parametrize("seed", range(4))
def test_rounding_does_not_choose_among_equally_opposed_units(seed):
    """Otherwise a state's successor depends on its batch, and `truncate` can loop forever."""
    rng = np.random.default_rng(seed)
    signs = rng.choice([-1, 1], 9)
    coupling = rng.uniform(0.5, 1)
    weights = -coupling * np.outer(signs, signs) - rng.uniform(0.1, 0.2) * np.eye(9)
    network = en.Network(weights, 0.23 * signs, beta=2, update="sequential")
    states = np.arange(512)
    spins = decode_spins(states, 9)
    strengths = (-spins * (spins @ weights.T - 0.23 * signs)).round(9)
    expected = np.where(strengths.max(axis=1) > 0, states ^ (1 << strengths.argmax(axis=1)), states)

    np.testing.assert_array_equal(find_successors(network, states), expected)
    unbatched = [find_successors(network, state)[0] for state in states[:, None]]
    np.testing.assert_array_equal(unbatched, expected)
