"""Passage times, committors, recurrent classes and transient distributions."""

import math

import numpy as np
import pandas as pd
import pytest
from scipy.special import comb, logsumexp

import ergonet as en
import passage_suite
import reference
from hard_cases import CASES
from reference_passage import compute_log_passages

METHODS = ["auto", "factored"]


def approx_relative(value, rel=1e-8):
    return pytest.approx(value, rel=rel, abs=0)


@pytest.mark.parametrize("method", METHODS)
def test_passage_time_of_one_unit_is_inverse_flip_probability(method):
    network = en.Network([[1]], beta=20)
    assert en.passage_time(network, "+", "-", method=method) == approx_relative(1 + math.exp(40))
    assert en.passage_time(network, "+", "+", method=method) == 0


@pytest.mark.parametrize("method", METHODS)
def test_times_beyond_double_range_require_logarithms(method):
    time = en.passage_time(en.Network([[1]], beta=354), 1, 0, method=method)
    assert time == approx_relative(math.exp(708))
    low_noise = en.Network([[1]], beta=1000)
    with pytest.raises(en.TooLarge, match="log=True"):
        en.passage_time(low_noise, "+", "-", method=method)
    log_time = en.passage_time(low_noise, "+", "-", log=True, method=method)
    assert log_time == pytest.approx(2000, abs=1e-8)


@pytest.mark.parametrize("method", [*METHODS, "contracted"])
def test_passage_times_match_known_values(method, solver):
    times = {"one8_beta8": 8.24477318823e21, "hebb8_beta12": 3.07265869938e17}
    for name, time in (times | {"asym8_beta1": 182.032013217}).items():
        actual = en.passage_time(en.Network(**CASES[name]), "+" * 8, "-" * 8, method=method)
        assert actual == approx_relative(time, 1e-9)


@pytest.mark.parametrize("method", ["direct", "factored", "sequential", "populations"])
@pytest.mark.parametrize("quantity", passage_suite.QUANTITIES)
def test_subset_of_randomized_suite(quantity, method):
    max_units, seeds = (4, range(6)) if quantity == "gap" else (7, range(12))
    for seed in seeds:
        parameters = passage_suite.create_network_parameters(seed, max_units, method)
        expected = passage_suite.compute_reference(quantity, seed, parameters)
        outcome, _ = passage_suite.compare_with_reference(
            quantity, seed, parameters, expected, method
        )
        assert outcome in passage_suite.ACCEPTED_OUTCOMES


@pytest.mark.parametrize("seed", range(40))
def test_passage_times_and_committors_from_all_states(seed):
    parameters = passage_suite.create_network_parameters(seed, 6, "direct")
    network = en.Network(**parameters)
    arguments, index_sets = passage_suite.create_state_sets(seed, network.size)
    (_, target, avoid), (_, target_indices, avoid_indices) = arguments, index_sets
    log_times = en.passage_times(network, target, log=True, tol=1e-6)
    expected = compute_log_passages(target_indices, **parameters)[0]
    assert log_times == pytest.approx(expected, abs=1e-8)
    log_committors = en.committors(network, target, avoid, log=True, tol=1e-6)
    expected = compute_log_passages(target_indices, avoid_indices, **parameters)[1]
    assert log_committors == pytest.approx(expected, abs=1e-8)


def test_reference_matches_linear_solve_at_high_noise():
    matrix, free = reference.build_transition_matrix(**CASES["asym8_beta1"]), slice(1, 255)
    rhs = np.c_[np.ones(254), matrix[free, 0]]
    expected = np.linalg.solve(np.eye(254) - matrix[free, free], rhs)
    actual = np.exp(compute_log_passages([0], [255], **CASES["asym8_beta1"]))
    assert actual[:, free] == approx_relative(expected.T, 1e-10)


@pytest.mark.parametrize("method", METHODS)
def test_start_set_has_stationary_weights_by_default(method):
    parameters = CASES["hebb8_beta12"]
    network, stationary = en.Network(**parameters), reference.solve_stationary(**parameters)
    times, starts = np.exp(compute_log_passages([0], **parameters)[0]), [3, 77, 200, 255]

    def compute_time(start, **options):
        return en.passage_time(network, start, 0, method=method, **options)

    expected = np.average(times[starts], weights=stationary[starts])
    assert compute_time(starts) == approx_relative(expected)
    assert compute_time(starts, weights="uniform") == approx_relative(times[starts].mean())
    assert compute_time({3: 1, "+" * 8: 3}) == approx_relative((times[3] + 3 * times[255]) / 4)
    assert compute_time(stationary) == approx_relative(stationary @ times)
    assert compute_time(en.stationary(network)) == approx_relative(stationary @ times)


def test_all_representations_of_a_set_are_equivalent():
    network, indices = en.gallery.asymmetric_glass(7, beta=2), np.arange(128)
    mask = np.bitwise_count(indices) <= 4
    texts = [en.state_text(index, 7) for index in indices[mask]]
    rows = np.array([[1 if sign == "+" else -1 for sign in text] for text in texts])
    forms = [indices[mask], list(indices[mask]), set(texts), texts, rows, rows > 0, en.ball(0, 4)]
    forms.append([en.sphere("-" * 7, flips) for flips in range(5)])
    expected = en.passage_time(network, "+" * 7, mask)
    times = [en.passage_time(network, np.ones(7), form) for form in forms]
    assert times == approx_relative([expected] * len(forms))


@pytest.mark.parametrize(
    ("start", "target", "message"),
    [
        ("++", "---", "the start: the state has 2 units"),
        ([1, 1], "---", "has 2 units"),
        ("+++", [], "the target holds no state"),
        ("+++", 8, "not between 0 and"),
        ("+++", None, "neither a state nor"),
        ("+++", en.sphere("+++", 4), "4 units cannot be flipped among 3"),
        ({"+++": -1}, "---", "not negative"),
    ],
)
def test_invalid_sets_raise_descriptive_errors(start, target, message):
    with pytest.raises(en.InputError, match=message):
        en.passage_time(en.Network(np.eye(3)), start, target)


def test_containers_are_parsed_by_their_contents():
    names, state = list("abcde"), [1, 0, 1, 1, 0]
    network = en.Network(en.gallery.asymmetric_glass(5).weights, beta=2, names=names)
    series = pd.Series(state, names)[::-1]
    forms = [
        iter(state),
        np.array(state, dtype=object),
        np.c_[state],
        b"+-++-",
        series,
        dict(series),
    ]
    forms += [pd.DataFrame([state]), pd.DataFrame([series]), np.array(state)[None]]
    expected = en.passage_time(network, 0, "+-++-")
    times = [en.passage_time(network, 0, form) for form in forms]
    assert times == approx_relative([expected] * len(forms))
    counts = np.arange(32) % 3
    expected = en.passage_time(network, counts / 7, 0)
    assert en.passage_time(network, counts, 0) == approx_relative(expected)
    uncoupled = en.Network(np.eye(7), beta=4)
    assert en.passage_time(uncoupled, 0, en.almost_absorbing_states(uncoupled)) == 0
    with pytest.raises(en.InputError, match="'0', '1', which the network lacks"):
        en.passage_time(network, 0, {0: 1, 1: -1})


def test_retrieval_at_high_noise_does_not_require_the_exact_pattern():
    pattern = np.random.default_rng(0).choice([-1, 1], 100)
    network = en.hebbian([pattern], beta=1.3)
    from_25_flips, from_50_flips = en.retrieval(network, pattern, [25, 50])
    assert from_25_flips > 0.99 and from_50_flips == approx_relative(0.5)
    assert en.retrieval(network, pattern, 25, steps=30) > 0.9


def test_invalid_or_oversized_arguments_raise():
    with pytest.raises(en.InputError, match="one state or two indices"):
        en.passage_time(en.Network(np.eye(2)), "++", [0, 1])
    with pytest.raises(en.InputError, match="share a state"):
        en.committor(en.Network(np.eye(3)), "+-+", en.ball("+++", 2), en.ball("---", 1))
    with pytest.raises(en.TooLarge, match="at most 12 units"):
        en.committors(en.Network(np.eye(13)), 0, 1)
    with pytest.raises(en.TooLarge, match="at most 1e\\+06 steps"):
        en.evolve(en.gallery.glass(13), 0, 10**9)


def test_passage_time_of_100_unit_hebb_network_matches_count_chain():
    unit_count, beta = 100, 1.5
    counts = np.arange(unit_count + 1)
    scaled_fields = 2 * beta * (2 * counts - unit_count) / unit_count
    log_up, log_down = -np.logaddexp(0, -scaled_fields), -np.logaddexp(0, scaled_fields)
    log_powers = np.outer(log_up, counts) + np.outer(log_down, counts[::-1])
    matrix = comb(unit_count, counts) * np.exp(log_powers)
    free = counts > 50
    # The pivots are sums of exit probabilities, as in GTH.
    submatrix, exits, rhs = matrix[np.ix_(free, free)], matrix[free][:, ~free].sum(1), np.ones(50)
    for k in range(49):
        multipliers = submatrix[k + 1 :, k] / (submatrix[k, k + 1 :].sum() + exits[k])
        submatrix[k + 1 :] += np.outer(multipliers, submatrix[k])
        exits[k + 1 :] += multipliers * exits[k]
        rhs[k + 1 :] += multipliers * rhs[k]
    pattern = np.random.default_rng(0).choice([-1, 1], unit_count)
    actual = en.passage_time(en.hebbian([pattern], beta=beta), pattern, en.ball(-pattern, 50))
    assert actual == approx_relative(rhs[-1] / exits[-1])


@pytest.mark.parametrize("method", METHODS)
def test_two_units_that_copy_each_other_have_three_classes(method):
    network = en.Network([[0, 1], [1, 0]], response="sign")
    classes = en.recurrent_classes(network)
    assert [(c.states.tolist(), c.period) for c in classes] == [([0], 1), ([1, 2], 2), ([3], 1)]
    results = en.class_laws(network, method=method)
    distributions = [result.probabilities().tolist() for result in results]
    assert distributions == [[1, 0, 0, 0], [0, 0.5, 0.5, 0], [0, 0, 0, 1]]
    assert en.ending_chances(network, ["++", "+-"], method=method) == approx_relative([0, 0.5, 0.5])
    assert en.passage_time(network, "+-", "++", method=method) == math.inf
    assert en.passage_time(network, "+-", "-+", method=method) == approx_relative(1)
    with pytest.raises(en.NotErgodic):
        en.stationary(network, method=method)


@pytest.mark.parametrize("method", METHODS)
def test_class_distributions_and_absorption_match_matrix_power(method):
    reducible_count = 0
    for seed in range(30):
        parameters = passage_suite.create_network_parameters(seed, 7, "factored")
        parameters |= {"response": ["sign", "linear"][seed % 2], "beta": 2.5}
        parameters["alpha"] = np.maximum(parameters["alpha"], 0.3)
        network, matrix = en.Network(**parameters), reference.build_transition_matrix(**parameters)
        limit = (matrix + np.eye(len(matrix))) / 2
        for _ in range(60):
            limit = limit @ limit
            limit /= limit.sum(axis=1, keepdims=True)
        classes, start = reference.find_recurrent_classes(matrix > 0), seed % len(matrix)
        if len(classes) > 1:
            reducible_count += 1
        expected = [limit[start, states].sum() for states in classes]
        assert en.ending_chances(network, start, method=method) == approx_relative(expected)
        for result, states in zip(en.class_laws(network, method=method), classes, strict=True):
            assert result.probabilities() == approx_relative(limit[states[0]])
    assert reducible_count > 10


@pytest.mark.parametrize("method", ["direct", "factored", "contracted", "sequential"])
def test_transient_distribution_matches_matrix_power(method):
    update = "sequential" if method == "sequential" else "parallel"
    parameters = CASES["hebb8_beta12"] | {"update": update}
    matrix, start = (
        reference.build_transition_matrix(**parameters),
        (np.bitwise_count(np.arange(256) ^ 9) == 2) / 28,
    )
    for steps in (0, 1, 13):
        result = en.evolve(en.Network(**parameters), en.sphere(9, 2), steps, method=method)
        expected = start @ np.linalg.matrix_power(matrix, steps)
        error = reference.compute_relative_error(result.probabilities(), expected)
        assert error <= max(result.error, 1e-15) < 1e-8
    with pytest.raises(en.InputError, match="stationary"):
        result.entropy_production()


def test_mean_of_one_unit_decays_exponentially_over_1e17_steps():
    result = en.evolve(en.Network([[1]], beta=20), "+", 1e17)
    assert result.mean == approx_relative([math.exp(-2e17 / (1 + math.exp(40)))])
    assert result.time == 1e17
    assert en.evolve(en.Network([[1]]), "+", 1e30).probability("+") == approx_relative(0.5)


@pytest.mark.parametrize("method", [*METHODS, "populations"])
def test_retrieval_is_a_committor_from_a_sphere(method):
    patterns = np.array([[1] * 7, [1] * 3 + [-1] * 4])
    parameters = {"weights": patterns.T @ patterns / 7, "beta": 3}
    network, distances = en.Network(**parameters), 7 - np.bitwise_count(np.arange(128))
    competitors = [
        s for attractor in en.attractors(network) for s in attractor.states.tolist() if s != 127
    ]
    log_committors = compute_log_passages([127], competitors, **parameters)[1]
    expected = [np.exp(logsumexp(log_committors[distances == d])) / comb(7, d) for d in range(8)]
    actual = en.retrieval(network, patterns[0], range(8), avoid=competitors, method=method)
    assert actual == approx_relative(expected)
    low_noise = network.replace(beta=30)
    expected = en.committor(low_noise, en.sphere(127, 3), 127, competitors, weights="uniform")
    assert en.retrieval(low_noise, 127, 3) == approx_relative(expected)
    power = np.linalg.matrix_power(reference.build_transition_matrix(**parameters), 3)
    expected = power[distances == 2][:, distances <= 1].sum() / 21
    actual = en.retrieval(network, patterns[0], 2, radius=1, steps=3, method=method)
    assert actual == approx_relative(expected)


def test_a_step_count_beyond_the_range_of_a_double_is_too_large():
    with pytest.raises(en.TooLarge, match=r"not 1\.00e\+400"):
        en.evolve(en.gallery.ring(3), 0, 10**400)
