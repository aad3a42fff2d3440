"""Every public method of `Law`, and every use as a start, on every kind of distribution."""

import math
from collections import defaultdict
from functools import cache

import numpy as np
import pytest
from scipy.linalg import block_diag
from scipy.special import expit
from scipy.stats import binom

import accuracy_suite
import ergonet as en
import reference
from ergonet.io.schema import SCHEMAS
from ergonet.model.distributions import ProductDistribution
from reference_observables import (
    assert_observables_match,
    compute_observables,
    create_disconnected_parameters,
    create_low_noise_parameters,
)

PATTERNS = np.array([[1, 1, 1, -1, -1, -1], [1, 1, -1, -1, 1, 1]])
HEBB = {"weights": PATTERNS.T @ PATTERNS / 6, "beta": 1.5}
GLASS = {"weights": en.gallery.asymmetric_glass(6).weights, "thresholds": 0.2, "beta": 1.5}
REDUCIBLE = {
    "weights": np.array([[2, 0, 0], [0.3, 0.1, -0.4], [0.2, 0.3, 0]]),
    "response": "linear",
}


def solve_stationary(parameters, method="auto"):
    result = en.stationary(en.Network(**parameters), method=method)
    return parameters, result, reference.solve_stationary(**parameters)


def solve_evolution(parameters, method, step_count=3):
    unit_count = len(parameters["weights"])
    start = np.bitwise_count(np.arange(2**unit_count) ^ 5) == 1
    result = en.evolve(en.Network(**parameters), en.sphere(5, 1), step_count, method=method)
    power = np.linalg.matrix_power(reference.build_transition_matrix(**parameters), step_count)
    return parameters, result, start @ power / unit_count


def solve_product_with_counts():
    parameters = {"weights": block_diag(HEBB["weights"], [[0.5]]), "thresholds": [0] * 6 + [0.3]}
    network = en.Network(**parameters)
    factors = [
        en.stationary(network.extract_subnetwork(np.arange(6)), method="populations").distribution,
        en.stationary(network.extract_subnetwork([6])).distribution,
    ]
    result = en.Law(
        network,
        ProductDistribution(np.arange(7) // 6, tuple(factors)),
        1e-10,
        "populations",
        "slepc",
    )
    return parameters, result, reference.solve_stationary(**parameters)


def solve_recurrent_class(parameters):
    result = en.class_laws(en.Network(**parameters))[1]
    return (
        parameters,
        result,
        np.linalg.matrix_power(reference.build_transition_matrix(**parameters), 500)[1],
    )


SEQUENTIAL = {"update": "sequential"}
KINDS = {
    "stationary table": lambda: solve_stationary(GLASS),
    "stationary table 01": lambda: solve_stationary(GLASS | {"coding": "01"} | SEQUENTIAL),
    "stationary counts": lambda: solve_stationary(HEBB | {"alpha": 0.7}, "populations"),
    "stationary counts signed": lambda: solve_stationary(
        accuracy_suite.generate_exchangeable_options(1, 7), "populations"
    ),
    "stationary product": lambda: solve_stationary(
        create_disconnected_parameters("parallel", coding="01")
    ),
    "stationary product sequential": lambda: solve_stationary(
        create_disconnected_parameters("sequential")
    ),
    "stationary product with counts": solve_product_with_counts,
    "class listed": lambda: solve_recurrent_class(REDUCIBLE),
    "class listed sequential": lambda: solve_recurrent_class(REDUCIBLE | SEQUENTIAL),
    "truncated listed": lambda: solve_stationary(
        create_low_noise_parameters("parallel"), "truncated"
    ),
    "evolved table": lambda: solve_evolution(GLASS | {"coding": "01"}, "factored"),
    "evolved table sequential": lambda: solve_evolution(GLASS | SEQUENTIAL, "sequential", 1),
    "evolved counts": lambda: solve_evolution(HEBB | {"alpha": 0.7}, "populations"),
    "evolved counts sequential": lambda: solve_evolution(HEBB | SEQUENTIAL, "populations", 1),
    "evolved counts at step 0": lambda: solve_evolution(HEBB, "populations", 0),
}


@cache
def solve_kind(name):
    return KINDS[name]()


@pytest.fixture(params=KINDS)
def kind(request):
    parameters, result, expected = solve_kind(request.param)
    assert SCHEMAS[type(result.distribution)].form == request.param.split()[1]
    return parameters, result, expected


def list_spins(unit_count):
    return 2 * (np.arange(2**unit_count)[:, None] >> np.arange(unit_count) & 1) - 1


def assert_static_methods_match(result, expected):
    unit_count, coding = result.network.size, result.network.coding
    spins = list_spins(unit_count)
    values = (spins + 1) / 2 if coding == "01" else spins
    atol = 4 * result.error + 1e-13
    rtol, probability_atol = (0, result.error) if result.norm == "l1" else (1e-8, 0)

    np.testing.assert_allclose(result.probabilities(), expected, rtol, probability_atol)
    probabilities = [result.probability(state) for state in range(expected.size)]
    np.testing.assert_allclose(probabilities, expected, rtol, probability_atol)
    mode = int(expected.argmax())
    assert result.log_probability(spins[mode]) == pytest.approx(math.log(expected[mode]), abs=1e-7)
    likeliest = result.likeliest(3)
    np.testing.assert_allclose(list(likeliest.values()), np.sort(expected)[:-4:-1], atol=atol)
    assert likeliest == pytest.approx({text: result.probability(text) for text in likeliest})

    mean, correlation = expected @ values, (values.T * expected) @ values
    np.testing.assert_allclose(result.mean, mean, atol=atol)
    for name, matrix in (
        ("correlation", correlation),
        ("covariance", correlation - np.outer(mean, mean)),
    ):
        assert np.abs(getattr(result, name)() - matrix).max() <= result.error_of(name) < 1e-6
    support = expected[expected > 0]
    assert (
        abs(result.entropy() + support @ np.log(support))
        <= result.error_of("entropy") + 1e-14
        < 1e-6
    )

    patterns = np.random.default_rng(0).choice([-1, 1], (2, unit_count))
    overlaps, joint = spins @ patterns.T / unit_count, defaultdict(float)
    for row, probability in zip(overlaps.tolist(), expected, strict=True):
        joint[tuple(row)] += probability
    actual = dict.fromkeys(joint, 0.0) | result.overlaps(patterns)
    assert actual == pytest.approx(joint, abs=atol)
    np.testing.assert_allclose(result.mean_overlaps(patterns), expected @ overlaps, atol=atol)
    assert f"{unit_count} units" in repr(result) and next(iter(likeliest)) in result._repr_html_()


DYNAMIC_METHODS = [
    lambda result: result.correlation(1),
    lambda result: result.covariance(2),
    lambda result: result.error_of("entropy_rate"),
    en.Law.entropy_rate,
    en.Law.mutual_information,
    en.Law.entropy_production,
    en.Law.observables,
]


@pytest.mark.parametrize("is_loaded", [False, True])
def test_methods_match_dense_reference(kind, is_loaded, tmp_path):
    parameters, result, expected = kind
    if is_loaded:
        en.save(tmp_path / "result.h5", en.Results(result.network, result))
        result = en.load(tmp_path / "result.h5").stationary
    assert_static_methods_match(result, expected)
    if result.time is not None:
        for method in DYNAMIC_METHODS:
            with pytest.raises(en.InputError, match="requires a stationary distribution"):
                method(result)
        return
    expected_observables = compute_observables(parameters, expected)
    assert_observables_match(result, expected_observables, 1e-3 if result.norm == "l1" else 1e-6)
    record = result.observables(lag=2)
    assert record.entropy_production == result.entropy_production()
    np.testing.assert_allclose(
        record.lagged_covariance,
        expected_observables[2] - np.outer(result.mean, result.mean),
        atol=1e-6,
    )


def test_every_public_method_is_covered():
    assert {name for name in dir(en.Law) if not name.startswith("_")} == {
        "correlation", "covariance", "entropy", "entropy_production", "entropy_rate", "error_of",
        "likeliest", "log_probability", "mean", "mean_overlaps", "mutual_information", "norm",
        "observables", "overlaps", "probabilities", "probability", "steps", "time",
        "device",
    }  # fmt: skip


def test_log_probability_is_infinite_only_for_impossible_states():
    network = en.Network(**HEBB)
    assert en.evolve(network, "++++++", 0).log_probability(0) == -math.inf
    plateau = en.Network(np.zeros((12, 12)), -4, response="plateau")
    with pytest.raises(en.ConvergenceError, match="not retained"):
        en.truncate(plateau).law.log_probability(0)
    with pytest.raises(en.ConvergenceError, match="below 1e-280"):
        en.evolve(network.replace(beta=900), PATTERNS[0], 1).log_probability("-++---")


@pytest.mark.parametrize("method", ["direct", "factored", "auto"])
def test_every_kind_is_accepted_as_start(kind, method):
    result = kind[1]
    unit_count, start = result.network.size, result.probabilities()
    parameters = {"weights": np.ones((unit_count, unit_count)) / unit_count, "thresholds": 0.1}
    network, matrix = en.Network(**parameters), reference.build_transition_matrix(**parameters)
    for step_count in (0, 2):
        expected = start @ np.linalg.matrix_power(matrix, step_count)
        actual = en.evolve(network, result, step_count, method=method).probabilities()
        np.testing.assert_allclose(actual, expected, rtol=1e-9)

    last = start.size - 1
    times = np.linalg.solve(np.eye(last) - matrix[1:, 1:], np.ones(last))
    assert en.passage_time(network, result, 0, method=method) == pytest.approx(start[1:] @ times)
    committors = np.linalg.solve(np.eye(last - 1) - matrix[1:-1, 1:-1], matrix[1:-1, 0])
    expected = start[0] + start[1:-1] @ committors
    assert en.committor(network, result, 0, last, method=method) == pytest.approx(expected)
    uncoupled = en.Network(np.eye(unit_count), response="sign")
    np.testing.assert_allclose(en.ending_chances(uncoupled, result), start, rtol=1e-9)


@pytest.mark.parametrize("update", ["parallel", "sequential"])
def test_evolution_of_counts_composes_at_30_units(update):
    pattern = en.gallery.random_patterns(30, 1)[0]
    network = en.hebbian([pattern], beta=1.5, alpha=0.6, update=update)
    start = np.where(np.arange(30) < 9, -pattern, pattern)
    uninterrupted = en.evolve(network, start, 5)
    resumed = en.evolve(network, en.evolve(network, start, 2), 3)
    assert SCHEMAS[type(resumed.distribution)].form == "counts"
    np.testing.assert_allclose(resumed.correlation(), uninterrupted.correlation(), rtol=1e-10)


def test_correlation_after_one_step_of_30_unit_hebb_network():
    patterns = en.gallery.random_patterns(30, 2)
    network = en.hebbian(patterns, beta=2)
    start = np.where(np.arange(30) < 7, -patterns[0], patterns[0])
    mean = np.tanh(2 * network.weights @ start)
    expected = np.outer(mean, mean) + np.diag(1 - mean**2)
    np.testing.assert_allclose(en.evolve(network, start, 1).correlation(), expected, atol=1e-12)


def test_starts_with_too_many_states_to_list():
    network, counts = en.Network(np.ones((40, 40)) / 40, beta=1.2), np.arange(41)
    matrix = binom.pmf(counts, 40, expit(2.4 * (counts / 20 - 1))[:, None])
    times = np.linalg.solve(np.eye(20) - matrix[21:, 21:], np.ones(20))
    starts = [
        en.stationary(network.replace(thresholds=-0.1)),
        en.stationary(en.Network(np.zeros((40, 40)), -0.5)),
        en.stationary(network.replace(thresholds=-1.5, beta=2), method="truncated", tol=1e-4),
    ]
    assert [SCHEMAS[type(result.distribution)].form for result in starts] == [
        "counts",
        "product",
        "listed",
    ]
    for result in starts:
        masses = np.zeros(41)
        for (overlap,), probability in result.overlaps(np.ones(40)).items():
            masses[round(20 * (1 + overlap))] = probability
        expected_mean = masses @ matrix @ matrix @ (counts / 20 - 1)
        np.testing.assert_allclose(en.evolve(network, result, 2).mean, expected_mean, rtol=1e-9)
        time = en.passage_time(network, result, en.ball(0, 20))
        assert time == pytest.approx(masses[21:] @ times, rel=1e-8)


def test_records_that_contain_a_distribution_are_starts():
    network = en.Network(**create_low_noise_parameters("parallel"))
    truncation = en.truncate(network)
    basin = truncation.basins[0]
    for start, expected in [
        (truncation, truncation.law.probabilities()),
        (basin, basin.distribution.to_dense()),
        (basin.distribution, basin.distribution.to_dense()),
    ]:
        np.testing.assert_allclose(en.evolve(network, start, 0).probabilities(), expected)


@pytest.mark.parametrize("method", ["direct", "populations"])
def test_start_is_aligned_by_unit_name(method):
    weights = np.kron(np.eye(2), np.ones((2, 2)))
    source = en.Network(weights, [1, 1, -0.5, -0.5], names="abcd")
    result = en.stationary(source, method=method)
    network = en.Network(np.ones((4, 4)), names="cabd")
    np.testing.assert_allclose(en.evolve(network, result, 0).mean, result.mean[[2, 0, 1, 3]])
    with pytest.raises(en.InputError, match=r"'d', which the network lacks.* unit 'e'"):
        en.evolve(network.replace(names="cabe"), result, 1)
    with pytest.raises(en.InputError, match="4 units, but the network has 3"):
        en.evolve(en.Network(np.eye(3)), result, 1)


def test_basin_start_is_aligned_by_unit_name(tmp_path):
    source = en.Network(np.zeros((3, 3)), [1, -1, -1], beta=10, names="abc")
    truncation = en.truncate(source)
    en.save(tmp_path / "result.h5", en.Results(truncation=truncation))
    network = en.Network(np.ones((3, 3)), names="BCA")
    for record in (truncation, en.load(tmp_path / "result.h5").truncation):
        mean = en.evolve(network, record.basins[0], 0).mean
        np.testing.assert_allclose(mean, [1, 1, -1], atol=1e-6)
