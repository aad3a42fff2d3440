"""Absorbing states, attractors and reversibility, compared with brute force on a dense matrix."""

import itertools
import math

import numpy as np
import pytest
from scipy.special import logsumexp

import ergonet as en
import reference


def generate_keywords(seed, max_units=6):
    """Half of the networks have round weights, and so ties, breakpoints and exchangeable units."""
    rng = np.random.default_rng(seed)
    unit_count = int(rng.integers(1, max_units + 1))
    weights = rng.normal(size=(unit_count, unit_count))
    if rng.random() < 0.5:
        weights = np.round(weights) * rng.choice([1, 0.5, 0.1])
    if rng.random() < 0.25:
        patterns = rng.choice([-1, 1], (2, unit_count))
        weights = patterns.T @ patterns / unit_count
    if rng.random() < 0.6:
        weights = np.triu(weights) + np.triu(weights, 1).T
    if rng.random() < 0.4:
        np.fill_diagonal(weights, 0)
    beta = rng.choice([0.3, 1, 1, 4, 20, 400])
    return {
        "weights": weights,
        "thresholds": rng.choice([0, 0, 1]) * np.round(rng.normal(size=unit_count)) / 2,
        "beta": beta * (rng.choice([0.5, 1, 2], unit_count) if rng.random() < 0.2 else 1),
        "response": str(
            rng.choice([*list(reference.UP_PROBABILITY_FUNCTIONS)[:9], "sign", "sign", "tanh"])
        ),
        "alpha": [1, 1, 1, 0.5, rng.choice([0.25, 1], unit_count)][rng.integers(5)],
        "update": str(rng.choice(["parallel", "parallel", "sequential"])),
        "tie": str(rng.choice(["random", "up", "keep"])),
        "coding": str(rng.choice(["pm1", "pm1", "01"])),
    }


def build_log_matrix(keywords):
    mantissas, exponents = reference.build_extended_matrix(**keywords)
    with np.errstate(divide="ignore"):
        return np.log(mantissas) + exponents * math.log(2)


def decode_states(states, unit_count):
    return 2 * (np.asarray(states)[:, None] >> np.arange(unit_count) & 1) - 1


def list_state_indices(result):
    return [sum(1 << int(i) for i in np.flatnonzero(row > 0)) for row in result.spins]


def compute_period(adjacency):
    power = adjacency
    cycle_lengths = []
    for length in range(1, 2 * len(adjacency) + 1):
        if power.diagonal().any():
            cycle_lengths.append(length)
        power = power.astype(float) @ adjacency > 0
    return math.gcd(*cycle_lengths)


def evaluate_kolmogorov_criterion(log_matrix):
    """Return whether the log ratios of a class are potential differences; None if inconclusive."""
    adjacency = log_matrix > -np.inf
    if (adjacency != adjacency.T).any():
        return False
    rows, columns = np.nonzero(adjacency)
    log_ratios = log_matrix[rows, columns] - log_matrix[columns, rows]
    incidence = np.eye(len(log_matrix))[columns] - np.eye(len(log_matrix))[rows]
    residual = abs(incidence @ np.linalg.lstsq(incidence, log_ratios)[0] - log_ratios).max()
    residual /= 1 - log_matrix[adjacency].min()
    return None if 2e-15 < residual < 1e-11 else bool(residual <= 2e-15)


def check_one_step(network, log_matrix, rng):
    state_count = len(log_matrix)
    source = int(rng.integers(state_count))
    row = [en.log_step_probability(network, source, target) for target in range(state_count)]
    np.testing.assert_allclose(row, log_matrix[source], rtol=1e-10, atol=1e-12)
    values = decode_states(range(state_count), network.size)
    values = (values + 1) / 2 if network.coding == "01" else values
    expected_mean = np.exp(log_matrix[source]) @ values
    np.testing.assert_allclose(en.mean_successor(network, source), expected_mean, atol=1e-12)
    is_mode = (values == en.likeliest_successor(network, source)).all(axis=1)
    assert log_matrix[source, is_mode][0] > log_matrix[source].max() - 1e-12


def check_absorbing_states(network, log_matrix):
    log_exit = logsumexp(np.where(np.eye(len(log_matrix)), -np.inf, log_matrix), axis=1)
    absorbing_indices = list_state_indices(en.absorbing_states(network))
    assert absorbing_indices == np.flatnonzero(log_exit == -np.inf).tolist()
    for epsilon in (1e-300, 1e-20, 0.0101, 0.301, 0.901):
        result = en.almost_absorbing_states(network, epsilon)
        indices = list_state_indices(result)
        assert sorted(indices) == np.flatnonzero(log_exit < math.log(epsilon)).tolist()
        np.testing.assert_allclose(result.log_leaving, log_exit[indices], rtol=1e-10, atol=1e-12)
        expected_diagonal = np.exp(log_matrix.diagonal()[indices])
        np.testing.assert_allclose(result.holding, expected_diagonal, rtol=1e-10)
        assert (np.diff(result.leaving) > -1e-9).all()


def check_ergodicity_and_balance(network, log_matrix, keywords):
    classes = reference.find_recurrent_classes(log_matrix > -np.inf)
    blocks = [log_matrix[np.ix_(states, states)] for states in classes]
    is_ergodic = len(classes) == 1 and compute_period(blocks[0] > -np.inf) == 1
    assert en.is_ergodic(network) == is_ergodic
    is_balanced = [evaluate_kolmogorov_criterion(block) for block in blocks]
    if None not in is_balanced:
        assert en.is_reversible(network) == all(is_balanced)
    if network.update == "sequential" or not np.isfinite(log_matrix).all():
        assert not en.meets_condition_six(network)
        return
    # This is log R: reversing the target complements every unit's probability.
    log_ratios = (log_matrix - log_matrix[:, ::-1]) / 2
    log_row_sums = logsumexp(log_ratios, axis=1)
    residual = abs(logsumexp(log_ratios, axis=0) - log_row_sums).max() / (1 - log_matrix.min())
    formula = np.exp(log_row_sums - logsumexp(log_ratios))
    error = reference.compute_relative_error(formula, reference.solve_stationary(**keywords))
    if residual > 1e-11 or error > 1e-7:
        assert not en.meets_condition_six(network)
    elif residual < 2e-15 and error < 1e-14:
        assert en.meets_condition_six(network)


def check_attractors(keywords):
    matrix = reference.build_transition_matrix(**keywords | {"response": "sign"})
    classes = reference.find_recurrent_classes(matrix > 0)
    transient = np.setdiff1d(range(len(matrix)), np.concatenate(classes))
    system = np.eye(transient.size) - matrix[np.ix_(transient, transient)]
    absorbed_mass = 1 + np.linalg.solve(system.T, np.ones(transient.size)) @ matrix[transient]
    attractors = en.attractors(en.Network(**keywords))
    assert (np.diff([attractor.basin_size for attractor in attractors]) < 1e-6).all()
    attractors.sort(key=lambda attractor: attractor.states[0])
    for attractor, states in zip(attractors, classes, strict=True):
        assert sorted(attractor.states) == states.tolist()
        assert attractor.period == compute_period(matrix[np.ix_(states, states)] > 0)
        assert attractor.basin_size == pytest.approx(absorbed_mass[states].sum(), rel=1e-9)
        if attractor.period == states.size:
            assert (matrix[attractor.states, np.roll(attractor.states, -1)] > 1 - 1e-15).all()


@pytest.mark.parametrize("seed", range(70))
def test_small_networks_agree_with_brute_force(seed):
    keywords = generate_keywords(seed)
    network, log_matrix = en.Network(**keywords), build_log_matrix(keywords)
    check_one_step(network, log_matrix, np.random.default_rng(seed))
    check_absorbing_states(network, log_matrix)
    check_ergodicity_and_balance(network, log_matrix, keywords)
    check_attractors(keywords)


@pytest.mark.parametrize("seed", range(15))
def test_pruning_loses_no_state(seed):
    unit_count = 14  # large enough to exercise every kind of pruning
    rng = np.random.default_rng(seed)
    options = {
        "beta": rng.choice([1, 3, 10]),
        "thresholds": rng.choice([0, 0.1]) * rng.normal(size=unit_count),
        "response": rng.choice(["tanh", "laplace", "linear", "plateau", "sign", "arctan"]),
        "update": rng.choice(["parallel", "sequential"]),
        "tie": rng.choice(["random", "up", "keep"]),
        "seed": seed,
    }
    network = [
        en.gallery.glass(unit_count, **options),
        en.gallery.hebbian(unit_count, 4, diagonal=seed % 2, **options),
        en.gallery.hebbian(unit_count, 2, asymmetry=0.2, **options),
        en.gallery.diluted(unit_count, **options),
        en.gallery.hebbian(unit_count, 3, **options),
    ][seed % 5]
    spins = decode_states(range(2**unit_count), unit_count)
    margins = spins * (spins @ network.weights.T - network.thresholds) * network.beta
    for edge in (0, *network.response.edges):
        margins[abs(margins - edge) < 1e-12] = edge
    if network.response.name == "sign" and network.tie != "random":
        margins = np.where(margins, margins, 1 if network.tie == "keep" else spins)
    flip_probabilities = (1 - network.response.mean(margins)) / 2
    if network.update == "sequential":
        exit_probabilities = flip_probabilities.mean(axis=1)
    else:
        exit_probabilities = 1 - (1 - flip_probabilities).prod(axis=1)
    for epsilon in (0.0011, 0.11, 0.61 if network.update == "parallel" else 0.031):
        indices = sorted(list_state_indices(en.almost_absorbing_states(network, epsilon)))
        assert indices == np.flatnonzero(exit_probabilities < epsilon).tolist()


@pytest.mark.parametrize("diagonal", [True, False])
def test_patterns_and_mixtures_of_200_hebb_units_are_almost_absorbing(diagonal):
    patterns = en.gallery.random_patterns(200, 3)
    network = en.hebbian(patterns, diagonal=diagonal, beta=1000)
    result = en.almost_absorbing_states(network, 1e-100, patterns=patterns)
    signs = np.array(list(itertools.product([-1, 1], repeat=3)))
    expected = np.vstack([patterns, -patterns, np.sign(signs @ patterns)])
    assert sorted(map(tuple, result.spins)) == sorted(map(tuple, expected))
    assert [result.kinds.count(k) for k in ("stored", "reversed", "spurious")] == [3, 3, 8]
    margins = result.spins * (result.spins @ network.weights)
    np.testing.assert_allclose(result.log_leaving, logsumexp(-2000 * margins, axis=1), rtol=1e-11)


def test_ties_are_pruned_on_a_long_ring():
    ring = en.gallery.ring(150, response="sign")
    assert en.absorbing_states(ring, effort=1e8).states == ["-" * 150, "+" * 150]
    with pytest.raises(en.TooLarge, match="more than 500 states"):
        en.absorbing_states(ring.replace(tie="keep"), limit=500)
    assert len(en.absorbing_states(en.Network(np.zeros((90, 90)), response="sign"))) == 0


def test_exceeded_limits_and_invalid_input_raise():
    glass = en.gallery.glass(70, beta=10)
    with pytest.raises(en.TooLarge, match="exceeded effort=1e"):
        en.almost_absorbing_states(glass, effort=1e6)
    for function in (en.attractors, lambda net: en.is_ergodic(net.replace(response="sign"))):
        with pytest.raises(en.TooLarge, match="at most 30 units"):
            function(glass)
    with pytest.raises(en.TooLarge, match="transitions between states"):
        en.attractors(en.gallery.glass(22, alpha=0.5))
    for epsilon in (-0.1, 1, math.nan, "0.1"):
        with pytest.raises(en.InputError, match="epsilon"):
            en.almost_absorbing_states(glass, epsilon)
    with pytest.raises(en.InputError, match="have 2 units, but the network has 70"):
        en.memory_beta(glass, ["+-"])
    with pytest.raises(en.InputError, match="probability"):
        en.memory_beta(glass, ["+" * 70], 0)
    with pytest.raises(en.InputError, match="needs patterns"):
        _ = en.holding(glass, ["+" * 70]).kinds


def test_custom_response_need_not_be_monotone():
    sinusoidal = (lambda v: 0.5 + 0.49 * np.sin(3 * v), lambda v: 0.5 - 0.49 * np.sin(3 * v))
    network = en.gallery.glass(8, beta=3, response=sinusoidal)
    spins = decode_states(range(256), 8)
    diagonal = sinusoidal[0](3 * spins * (spins @ network.weights)).prod(axis=1)
    indices = sorted(list_state_indices(en.almost_absorbing_states(network, 0.97)))
    assert indices == np.flatnonzero(diagonal > 0.03).tolist() != []
    beta = en.memory_beta(en.Network([[1]], response=sinusoidal), ["+"], 0.98)
    assert beta == pytest.approx([math.asin(0.48 / 0.49) / 3], rel=1e-12)
    with pytest.raises(en.TooLarge, match="not monotone"):
        en.almost_absorbing_states(en.gallery.glass(30, beta=3, response=sinusoidal))


def test_states_are_named_after_the_nearest_pattern():
    patterns = ["++++++++", "++++----"]
    states = ["++++----", "--------", "++++--++", "-----+++"]
    result = en.holding(en.hebbian(patterns), states, patterns=patterns)
    assert result.names == [
        "pattern 2",
        "reversed pattern 1",
        "2 from pattern 1",
        "1 from reversed pattern 2",
    ]
    assert result.kinds == ["stored", "reversed", "spurious", "spurious"]
    assert (result.nearest.tolist(), result.distance.tolist()) == ([1, 0, 0, 1], [0, 0, 2, 1])


def test_ties_in_likeliest_successor_follow_the_tie_option():
    network = en.Network(np.zeros((80, 80)))
    state = np.resize([1, -1], 80)
    assert (en.likeliest_successor(network.replace(tie="up"), state) == 1).all()
    assert (en.likeliest_successor(network.replace(tie="keep"), state) == state).all()
    assert 20 < (en.likeliest_successor(network, state) != state).sum() < 60
    assert en.log_step_probability(network, state, 2**79) == pytest.approx(-80 * math.log(2))


@pytest.mark.parametrize("seed", range(20))
def test_memory_beta_is_the_first_crossing(seed):
    keywords = generate_keywords(seed, max_units=4) | {"beta": 1}
    network, rng = en.Network(**keywords), np.random.default_rng(seed)
    state = int(rng.integers(2**network.size))
    probability = rng.choice([0.21, 0.41, 0.61, 0.91])
    (beta,) = en.memory_beta(network, decode_states([state], network.size), probability)

    def compute_diagonal(trial_beta):
        return reference.build_transition_matrix(**keywords | {"beta": trial_beta})[state, state]

    if beta < math.inf:
        assert max(map(compute_diagonal, [beta * (1 + 1e-10), beta + 1e-12])) >= probability
    if beta > 0:
        max_beta = min(beta * (1 - 1e-9), 100)
        assert max(map(compute_diagonal, np.linspace(0, max_beta, 12))) < probability


def test_memory_beta_with_nonmonotone_self_transition_probability():
    unimodal = en.Network(np.diag([1, -0.1]))  # P(y, y) has its maximum near β = 1.6.
    betas = np.linspace(0, 5, 500_001)
    diagonal = 1 / (1 + np.exp(-2 * betas)) / (1 + np.exp(0.2 * betas))
    for probability in (0.3, diagonal.max() - 1e-6):
        expected = betas[(diagonal >= probability).argmax()]
        assert en.memory_beta(unimodal, "++", probability) == pytest.approx([expected], abs=1e-5)
    assert en.memory_beta(unimodal, "++", diagonal.max() + 1e-6) == [math.inf]
    assert en.memory_beta(unimodal, "++", 0.25) == [0]
    tied = en.Network(np.diag([1, 0]))  # P(y, y) tends to ½ from below.
    assert en.memory_beta(tied, "++", 0.5) == [math.inf]
    assert en.memory_beta(tied, "++", 0.45) == pytest.approx([math.log(9) / 2], rel=1e-13)
    for response, beta in {"plateau": 0.45, "linear": 0.5, "sign": 0, "tanh": math.inf}.items():
        assert en.memory_beta(en.Network([[2]], response=response), "+", 1) == pytest.approx([beta])


def test_balance_is_decided_for_large_networks_and_at_low_noise():
    for update in ("parallel", "sequential"):
        ring = en.gallery.ring(100, beta=500, response="gaussian", update=update)
        assert en.is_reversible(ring)  # an odd function of two ±1 inputs is linear in them
        assert not en.is_reversible(ring.replace(thresholds=0.1))
        glass = en.gallery.glass(300, beta=500, update=update)
        assert en.is_reversible(glass) and en.is_ergodic(glass)
        assert not en.is_reversible(glass.replace(response="laplace"))
        assert not en.is_reversible(glass.replace(weights=glass.weights + 1e-9 * np.eye(300, k=1)))
    assert en.is_ergodic(en.gallery.glass(300, beta=0.01, response="linear"))


@pytest.mark.parametrize("update", ["parallel", "sequential"])
def test_violation_of_balance_in_few_states_is_detected(update):
    def compute_log_up(v):
        return -np.logaddexp(0, -2 * v - 0.5 * (abs(v) > 1.31) * np.sign(v))

    discontinuous = en.from_tails(compute_log_up, lambda v: compute_log_up(-v), log=True, gain=2)
    weights = 1 - np.eye(14)
    weights[0, 1] = weights[1, 0] = 1.2
    network = en.Network(weights, beta=0.1, response=discontinuous, update=update)
    assert not en.is_reversible(network)  # only where all 13 inputs agree
    assert en.is_reversible(network.replace(beta=0.09))


@pytest.mark.parametrize("beta", [0.7, 300])
def test_condition_six_can_hold_without_detailed_balance(beta):
    weights = en.gallery.ring(7, directed=True).weights
    weights = weights - weights.T
    for response in ("tanh", "laplace"):
        network = en.Network(weights, beta=beta, response=response)
        assert en.meets_condition_six(network) and not en.is_reversible(network)
        assert not en.meets_condition_six(network.replace(thresholds=1e-4))
    keywords = {"weights": [[0, 1, -1], [-1, 0, 1], [1, -1, 0]], "beta": min(beta, 20)}
    for response in ("tanh", "gaussian"):
        solution = en.cosh_law(en.Network(**keywords, response=response))
        expected = reference.solve_stationary(**keywords, response=response)
        assert (
            reference.compute_relative_error(solution.probabilities(), expected)
            <= solution.error
            < 1e-8
        )


def test_a_small_residual_does_not_meet_condition_six():
    """All states are almost absorbing, so any distribution has a small residual."""
    network = en.Network([[1, 0.1, 0.2], [0, 1, 0], [0, 0, 1]], beta=40)
    assert not en.meets_condition_six(network) and en.cosh_law(network) is None
    assert en.meets_condition_six(en.gallery.ring(100, directed=True))


def test_basins_are_accurate_for_long_absorption_times():
    """Two units follow a cycle, and are absorbed only if one of them is not updated."""
    keywords = {"weights": np.array([[0, 1, 0], [1, 0, 0], [1, 0, 0]]), "alpha": [0.999, 0.9995, 1]}
    check_attractors(keywords)


def test_deterministic_map_of_20_units_has_integer_basin_sizes():
    attractors = en.attractors(en.gallery.ring(20, directed=True))
    assert len(attractors) == 52_488  # binary necklaces of length 20
    assert all(a.basin_size == a.period and type(a.basin_size) is int for a in attractors)
