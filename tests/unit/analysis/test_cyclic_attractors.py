"""Cycles and other recurrent classes as metastable sets and as competitors in retrieval."""

from functools import reduce

import numpy as np
import pytest
from quantecon import gth_solve
from scipy.special import expit
from scipy.stats import binom, hypergeom

import accuracy_suite
import ergonet as en
import reference
from ergonet.analysis.attractors.families import find_lumped_attractors
from rank_agreement import assert_ranks_agree
from unit.analysis.test_metastable import compute_reference_labels, solve_last_core_chain


def build_two_cycle_network(unit_count, **options):
    """The fixed points ±a, and the heavier 2-cycle between ±b."""
    a, b = np.ones(unit_count), np.repeat([1, -1], unit_count // 2)
    return en.Network((np.outer(a, a) - 1.3 * np.outer(b, b)) / unit_count, **options)


def build_count_matrix(couplings, class_size, beta):
    """Return P on the counts of equal classes whose fields are `couplings` times their means."""
    counts = np.indices((class_size + 1,) * len(couplings)).reshape(len(couplings), -1)
    up_probabilities = expit(2 * beta * np.array(couplings) @ (2 * counts / class_size - 1))
    pairs = zip(counts, up_probabilities, strict=True)
    factors = (binom.pmf(k, class_size, p[:, None]) for k, p in pairs)
    return counts, reduce(np.multiply, factors)


def assert_matches_reference(landscape, matrix, labels):
    weights, rates = solve_last_core_chain(matrix, labels)
    np.testing.assert_allclose([s.weight for s in landscape.sets], weights, rtol=1e-8)
    np.testing.assert_allclose(landscape.rates, rates, rtol=1e-8)


@pytest.mark.parametrize("unit_count", [22, 24, 60])
def test_two_cycle_competes_at_any_size(unit_count):
    class_size = unit_count // 2
    flip_count = 10 * unit_count // 24
    network = build_two_cycle_network(unit_count, beta=4)
    counts, matrix = build_count_matrix([[-0.15, 1.15], [1.15, -0.15]], class_size, 4)
    is_corner = (counts % class_size == 0).all(axis=0)
    committors = np.zeros(len(matrix))
    system = np.eye((~is_corner).sum()) - matrix[np.ix_(~is_corner, ~is_corner)]
    committors[~is_corner] = np.linalg.solve(system, matrix[~is_corner, -1])
    is_cue = counts.sum(axis=0) == unit_count - flip_count
    cue = is_cue * hypergeom.pmf(class_size - counts[0], unit_count, class_size, flip_count)
    actual = en.retrieval(network, np.ones(unit_count), flip_count)
    assert actual == pytest.approx(cue @ committors, rel=1e-8)
    if unit_count == 24:
        assert actual == pytest.approx(0.3518655089, rel=1e-9)

    landscape = en.metastable_sets(network)
    assert [s.period for s in landscape.sets] == [2, 1, 1] and landscape.omitted == 0
    assert landscape.core_mass == pytest.approx(gth_solve(matrix)[is_corner].sum(), rel=1e-8)
    if unit_count < 60:
        labels = np.full(len(matrix), -1)
        labels[is_corner] = [1, 0, 0, 2]
        assert_matches_reference(landscape, matrix, labels)


def test_long_cycle_at_hundreds_of_units():
    network = en.Network(np.kron([[0, -1], [1, 0]], np.ones((100, 100)) / 100), beta=4)
    (cycle,) = en.metastable_sets(network).sets
    assert (cycle.period, cycle.weight) == (4, 1)


def test_cycles_are_found_above_22_units_without_exchangeable_units():
    weights = build_two_cycle_network(24).weights + 0.05 * en.gallery.asymmetric_glass(24).weights
    lumped = find_lumped_attractors(en.Network(weights[:23, :23]), en.ranks_of(), [], "")
    cycle = lumped.states[lumped.periods[lumped.labels] == 2]
    assert {2**12 - 1, 2**23 - 2**12} <= set(cycle.tolist())


DYNAMICS = [{}, {"update": "sequential"}, {"alpha": 0.5}]


def build_gated_oscillator(class_size, **options):
    """Two classes rotate while a self-exciting gate is on, and stay at −1 while it is off."""
    labels = np.repeat([0, 1, 2], [class_size, class_size, 1])
    couplings = np.array([[0, -1, 1.5], [1, 0, 1.5], [0, 0, 1]]) / np.bincount(labels)
    thresholds = np.array([1.5, 1.5, -0.3])[labels]
    return {"weights": couplings[np.ix_(labels, labels)], "thresholds": thresholds, **options}


@pytest.mark.parametrize("dynamics", DYNAMICS, ids=str)
@pytest.mark.parametrize("method", ["direct", "populations", "operator"])
def test_oscillation_matches_dense_reference(dynamics, method):
    keywords = build_gated_oscillator(3, beta=3, **dynamics)
    network = en.Network(**keywords)
    if method == "operator":
        methods = ["sequential"] if network.update == "sequential" else ["factored", "contracted"]
    else:
        methods = [method]
    for name in methods:
        landscape = en.metastable_sets(network, method=name)
        assert len(landscape.sets) == 2 and landscape.sets[0].state.endswith("+")
        labels = compute_reference_labels(landscape, network)
        assert_matches_reference(landscape, reference.build_transition_matrix(**keywords), labels)


@pytest.mark.parametrize("dynamics", DYNAMICS, ids=str)
def test_oscillation_of_41_units_has_the_weight_of_its_gate(dynamics):
    network = en.Network(**build_gated_oscillator(20, beta=12, **dynamics))
    oscillation, fixed_point = en.metastable_sets(network).sets
    assert fixed_point.state == "-" * 41
    odds = expit(-24 * 0.7) / expit(-24 * 1.3)
    assert oscillation.weight / fixed_point.weight == pytest.approx(odds, rel=1e-4)
    assert en.retrieval(network, 0, 10) == pytest.approx(31 / 41, rel=1e-4)


@pytest.mark.parametrize("dynamics", DYNAMICS, ids=str)
def test_attractors_of_counts_match_enumeration(dynamics):
    multistate_count = 0
    for seed in range(40):
        rng = np.random.default_rng(seed)
        labels = rng.integers(3, size=6) if seed % 4 else np.arange(6)
        signs = rng.choice([-1, 1], 6)
        weights = rng.integers(-2, 3, (6, 6))[np.ix_(labels, labels)] * np.outer(signs, signs)
        keywords = {
            "weights": weights + np.diag(rng.integers(-2, 3, 6)[labels]),
            "thresholds": rng.integers(-1, 2, 6)[labels] * signs,
            "tie": ("random", "up", "keep")[seed % 3],
            **dynamics,
        }
        lumped = find_lumped_attractors(en.Network(**keywords), en.ranks_of(), [], "")
        spins = 2.0 * (np.arange(64)[:, None] >> np.arange(6) & 1) - 1
        lumped_states = lumped.space.find_indices(spins)
        attractors = en.attractors(en.Network(**keywords))
        members = list(map(frozenset, np.split(lumped.states, lumped.first_rows[1:])))
        expected = {frozenset(lumped_states[attractor.states]) for attractor in attractors}
        assert set(members) == expected, seed
        for attractor in attractors:
            index = members.index(frozenset(lumped_states[attractor.states]))
            if lumped.is_uniform[lumped.labels == index].any():
                assert lumped.periods[index] == attractor.period, seed
            if attractor.states.size > 1:
                multistate_count += 1
    assert multistate_count > 10


@pytest.mark.parametrize("seed", range(8))
def test_families_of_attractors_match_dense_reference(seed):
    keywords = accuracy_suite.generate_exchangeable_options(seed, 5) | {
        "response": "tanh",
        "beta": 3.0,
    }
    keywords["weights"] = keywords["weights"] + 2 * np.eye(len(keywords["weights"]))
    network = en.Network(**keywords)
    landscape = en.metastable_sets(network, count=5)
    labels = compute_reference_labels(landscape, network)
    assert_matches_reference(landscape, reference.build_transition_matrix(**keywords), labels)


def test_winner_take_all_states_of_exchangeable_units_get_separate_sets():
    network = en.Network(np.eye(30) - 1, thresholds=-0.5, beta=16, coding="01", alpha=0.5)
    landscape = en.metastable_sets(network, count=4)
    assert len({s.state for s in landscape.sets}) == 4
    assert all(s.state.count("1") == 1 for s in landscape.sets)
    assert landscape.core_mass == pytest.approx(4 / 30, rel=0.01)


@pytest.mark.parametrize("unit_count", [12, 13, 22, 24])
def test_unstable_two_cycles_without_self_coupling_do_not_compete(unit_count):
    pattern = np.ones(unit_count)
    network = en.hebbian([pattern], diagonal=False, beta=2.5)
    expected = en.committor(network, en.sphere(pattern, 5), pattern, -pattern, weights="uniform")
    assert en.retrieval(network, pattern, 5) == pytest.approx(expected, rel=1e-8)
    assert [s.period for s in en.metastable_sets(network).sets] == [1, 1]


@pytest.mark.parametrize("unit_count", [8, 24])
def test_stable_two_cycles_without_self_coupling_compete(unit_count):
    pattern = np.ones(unit_count)
    network = en.hebbian([pattern], diagonal=False, beta=4 * unit_count)
    assert en.retrieval(network, pattern, unit_count // 2) == 0
    assert [s.period for s in en.metastable_sets(network, count=3).sets] == [1, 1, 2]


def test_attractor_that_outweighs_the_selected_sets_is_added():
    landscape = en.metastable_sets(build_two_cycle_network(24, beta=4), [np.ones(24)], count=2)
    assert [s.period for s in landscape.sets] == [2, 1, 1] and landscape.core_mass > 0.99


def test_mass_outside_all_cores_is_an_error():
    """The offset of the noise makes −1 the deeper well, though only +1 is a noiseless attractor."""
    network = en.Network(np.ones((30, 30)) / 30, -1.5, 10, response="scipy:logistic:20,0.5")
    with pytest.raises(en.ConvergenceError, match=f"peaks at {'-' * 30}; .*states="):
        en.metastable_sets(network)
    heaviest = en.metastable_sets(network, states=["+" * 30, "-" * 30]).sets[0]
    assert heaviest.state == "-" * 30 and heaviest.weight == pytest.approx(1)


def compute_results():
    network = build_two_cycle_network(24, beta=4, alpha=0.9)
    lifetimes = [s.lifetime for s in en.metastable_sets(network).sets]
    resumed = en.evolve(network, en.evolve(network, en.sphere(0, 9), 1), 1)
    return [en.retrieval(network, np.ones(24), 10), *lifetimes, resumed.correlation()[0, 1]]


@pytest.mark.parametrize("rank_count", [2, 3])
def test_results_are_independent_of_rank_count(launch, rank_count):
    assert_ranks_agree(launch, compute_results, rank_count, rtol=1e-8)
