"""A response, an operator, a task or a schedule requires one definition and its registration."""

import inspect
import json
import sys
from annotationlib import Format
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import ergonet as en
import ergonet_jobs as jobs
import reference
from ergonet.model.responses.base import BUILT_IN
from ergonet.model.schedules import SCHEDULES, UpdateSchedule
from ergonet.model.states import decode_spins
from ergonet_jobs.batch.job_file import read_job
from ergonet_jobs.tasks.option_types import PositiveInt
from ergonet_jobs.tasks.registry import TASKS
from ergonet_jobs.tasks.task import Column, Task
from job_support import ReportPage, invoke_cli, working_directory, write_job  # noqa: F401  (a fixture)


def test_a_new_response_needs_only_its_registration(monkeypatch):
    def compute_mean(v):
        return v / np.hypot(1, v)

    def compute_log_up(v):
        smaller_tail = 1 / (2 * np.hypot(1, v) * (np.hypot(1, v) + abs(v)))
        return np.where(v < 0, np.log(smaller_tail), np.log1p(-smaller_tail))

    toy = en.Response(
        "toy",
        compute_log_up,
        lambda v: compute_log_up(-v),
        compute_mean,
        gain=1.0,
        odd=True,
        positive=True,
    )
    monkeypatch.setitem(BUILT_IN, "toy", toy)

    tasks = ["stationary", "spectrum", "cycle-free", "memories", "metastable"]
    assert not jobs.run(write_job('response = "Toy"\nbeta = [1, 30]', tasks=tasks), "out").failed
    table = jobs.collect("out")
    assert_allclose(table.gap, 1 - compute_mean(table.beta / 2), rtol=1e-9)
    assert en.load(f"out/points/{table.point[0]}.h5").network.response is toy

    network = en.gallery.asymmetric_glass(9, beta=3, thresholds=0.1, response="toy")
    distributions = (
        en.stationary(network, method=m).probabilities() for m in ("factored", "direct")
    )
    assert reference.compute_relative_error(*distributions) < 1e-8

    result = invoke_cli("simulate", "w.npy", "--activation", "toy", "--gain", "4", "--json")
    final = json.loads(result.stdout)["simulation"]["final"]
    assert_allclose(np.abs(final), np.sqrt(3) / 2)  # x = 2x / √(1 + 4x²)


# The list of methods is copied on import, so this registration needs a separate process.
TOY_OPERATOR_SCRIPT = """
from ergonet.operators import registry
registry.OPERATORS["toy"] = "toy_operator"
registry.METHODS += ("toy",)
from ergonet_jobs.cli import main
main()
"""


def test_a_new_operator_needs_only_its_registration(launch):
    weights = en.gallery.asymmetric_glass(6).weights
    np.save("w.npy", weights)
    network = 'weights = "w.npy"\nthresholds = 0.1\nstart = "++++++"\ntarget = "------"'
    sweep = 'method = ["toy", "direct"]\nbeta = [2, 150]'
    path = write_job(sweep, network, ["stationary", "spectrum", "passage"])
    result = launch(sys.executable, "-c", TOY_OPERATOR_SCRIPT, "run", path, "--out", "out")
    assert result.returncode == 0, result.stdout + result.stderr

    table = pd.read_csv("out/results.csv")
    toy, direct = table[:2], table[2:]
    assert set(toy.stationary_method) == set(toy.spectrum_method) == {"toy"}
    for column in ("gap", "log10_passage_time"):
        assert_allclose(toy[column], direct[column], rtol=1e-6)
    for beta, point in zip(toy.beta, toy.point, strict=True):
        actual = en.load(Path(f"out/points/{point}.h5")).stationary.probabilities()
        expected = reference.solve_stationary(weights=weights, thresholds=0.1, beta=beta)
        assert reference.compute_relative_error(actual, expected) < 1e-8


def test_a_new_task_needs_only_its_registration(monkeypatch):
    @dataclass(frozen=True)
    class FieldOptions:
        power: PositiveInt = 1

    def run_task(context):
        return {"max_field": context.network.scaled_field_bounds.max() ** context.options.power}

    columns = {"max_field": Column("The largest scaled field")}
    monkeypatch.setitem(TASKS, "toy", Task(run_task, columns, FieldOptions))
    path = write_job("beta = [2, 4]\npower = [1, 3]", tasks=["stationary", "toy"])
    assert "not estimated" in invoke_cli("run", path, "--plan").stdout
    assert invoke_cli("run", path, "--out", "out").exit_code == 0
    assert list(pd.read_csv("out/results.csv").max_field) == [1, 1, 2, 8]
    assert jobs.run(path, "out").reused == 4
    assert "max_field against beta and power" in ReportPage(jobs.report("out")).images
    with pytest.raises(en.InputError, match="power: should be greater than or equal to 1"):
        read_job(write_job("power = 0", tasks="toy"))


class SweepSchedule(UpdateSchedule):
    """One step redraws the odd units in turn and then the even ones."""

    def build_log_transition_matrix(self, conditionals):
        unit_count = conditionals.unit_count
        states = np.arange(1 << unit_count)
        log_flip, log_stay = conditionals.compute_log_flips(decode_spins(states, unit_count))
        log_matrix = np.zeros((states.size, states.size))
        current = np.broadcast_to(states[:, None], log_matrix.shape)
        for unit in list_sweep_order(unit_count):
            flip_masks = (current ^ states) & (1 << unit)
            log_matrix += np.where(flip_masks, log_flip[current, unit], log_stay[current, unit])
            current = current ^ flip_masks
        return log_matrix


def list_sweep_order(unit_count):
    return [*range(1, unit_count, 2), *range(0, unit_count, 2)]


def list_spins(unit_count):
    return 2.0 * (np.arange(1 << unit_count)[:, None] >> np.arange(unit_count) & 1) - 1


def build_sweep_matrix(network):
    """Multiply the matrices of the single-unit updates. Shares no code with the solver."""
    spins, states = list_spins(network.size), np.arange(1 << network.size)
    fields = network.beta * (spins @ network.weights.T - network.thresholds)
    means = {"tanh": np.tanh, "sign": np.sign}[network.response.name](fields)
    flip_probabilities = network.alpha * (1 - spins * means) / 2
    matrix = np.eye(states.size)
    for unit in list_sweep_order(network.size):
        update = np.diag(1 - flip_probabilities[:, unit])
        update[states, states ^ (1 << unit)] = flip_probabilities[:, unit]
        matrix = matrix @ update
    return matrix


def solve_stationary(matrix):
    return np.linalg.solve(np.eye(len(matrix)) - matrix.T + 1, np.ones(len(matrix)))


def solve_absorbing(matrix, absorbing_states, rhs):
    """Return x with x = rhs + P x outside `absorbing_states`, and x = 0 on them."""
    is_transient = ~np.isin(np.arange(len(matrix)), absorbing_states)
    return np.linalg.solve(np.eye(len(matrix)) - is_transient[:, None] * matrix, is_transient * rhs)


def solve_committors(matrix, target, avoid):
    committors = solve_absorbing(matrix, [target, avoid], matrix[:, target])
    committors[target] = 1
    return committors


# All but the first have a structure whose reduction is invalid for the sweep.
SWEEP_NETWORKS = {
    "small": en.gallery.asymmetric_glass(4, beta=2, thresholds=0.1, alpha=[1, 0.5, 1, 0.8]),
    "symmetric": en.gallery.glass(5, beta=1.5),
    "feed-forward": en.Network(np.tril(en.gallery.glass(5).weights), thresholds=0.2),
    "components": en.Network(np.kron(np.eye(3), [[0.3, 1, -1], [0.2, 0, 0.7], [1, -0.5, 0]])),
    "exchangeable": en.Network(np.full((9, 9), 0.15), thresholds=0.05),
}
NOISELESS_SWEEP_NETWORKS = {
    "periodic": en.gallery.ring(5, -1.0, directed=True, response="sign"),
    "ties": en.gallery.ring(4, response="sign"),
    "large": en.gallery.asymmetric_glass(9, response="sign"),
    "unique": en.Network([[0, 1], [0, 0]], [0, -1], response="sign"),
}


@pytest.fixture
def create_sweep(monkeypatch):
    """Register the schedule; return a function that gives a named network and its matrix."""
    monkeypatch.setitem(SCHEDULES, "sweep", SweepSchedule())

    def create(name):
        network = (SWEEP_NETWORKS | NOISELESS_SWEEP_NETWORKS)[name].replace(update="sweep")
        return network, build_sweep_matrix(network)

    return create


@pytest.mark.parametrize("name", SWEEP_NETWORKS)
def test_a_new_schedule_needs_only_its_registration(create_sweep, name):
    network, matrix = create_sweep(name)
    last_state = len(matrix) - 1

    distribution = en.stationary(network)
    assert_allclose(distribution.probabilities(), solve_stationary(matrix), rtol=1e-8)
    assert en.plan(network).method == distribution.method == "direct"

    spectrum = en.spectrum(network, 3)
    moduli = np.sort(np.abs(np.linalg.eigvals(matrix)))[::-1]
    if name != "feed-forward":  # Its eigenvalues are defective, so the reference is inaccurate.
        assert_allclose(np.abs(spectrum.eigenvalues[:3]), moduli[:3], atol=1e-7)
    assert en.plan(network, 3).method == spectrum.method == "direct"

    assert_allclose([en.step_probability(network, 5, y) for y in (0, 5, 6)], matrix[5, [0, 5, 6]])
    assert [(len(c.states), c.period) for c in en.recurrent_classes(network)] == [(len(matrix), 1)]
    expected_time = solve_absorbing(matrix, [last_state], 1.0)[0]
    assert en.passage_time(network, 0, last_state) == pytest.approx(expected_time, rel=1e-8)
    for steps in (3, 10_000):
        expected = np.linalg.matrix_power(matrix, steps)[5]
        assert_allclose(en.evolve(network, 5, steps).probabilities(), expected, rtol=1e-8)
    resumed = en.evolve(network, en.evolve(network, 5, 1), 1)
    assert_allclose(resumed.probabilities(), matrix[5] @ matrix, rtol=1e-8)


@pytest.mark.parametrize("name", NOISELESS_SWEEP_NETWORKS)
def test_a_new_schedule_with_impossible_transitions(create_sweep, name):
    network, matrix = create_sweep(name)
    classes = en.recurrent_classes(network)
    expected_classes = reference.find_recurrent_classes(matrix > 0)
    assert [c.states.tolist() for c in classes] == [states.tolist() for states in expected_classes]
    for recurrent_class in classes:
        eigenvalues = np.linalg.eigvals(matrix[np.ix_(*[recurrent_class.states] * 2)])
        assert recurrent_class.period == np.isclose(np.abs(eigenvalues), 1).sum()
    assert_allclose(en.evolve(network, 1, 2).probabilities(), matrix[1] @ matrix)
    recurrent_states = np.concatenate(expected_classes)
    expected_time = solve_absorbing(matrix, recurrent_states, 1.0)[1]
    assert en.passage_time(network, 1, classes) == pytest.approx(expected_time)
    if len(classes) == 1:
        assert_allclose(
            en.stationary(network).probabilities(), solve_stationary(matrix), atol=1e-14
        )
    else:
        with pytest.raises(en.NotErgodic):
            en.stationary(network)


def list_sweep_checks(network, matrix):
    """Return for each function a call and its expected result, or None if it must raise."""
    spins, last_state = list_spins(network.size), len(matrix) - 1
    pattern = spins[last_state]
    classes = reference.find_recurrent_classes(matrix > 0)
    recurrent_states = np.concatenate(classes)
    class_distributions = np.zeros((len(classes), len(matrix)))
    absorption_probabilities = []
    for row, states in zip(class_distributions, classes, strict=True):
        row[states] = solve_stationary(matrix[np.ix_(states, states)])
        rhs = matrix[:, states].sum(axis=1)
        absorption_probabilities.append(
            solve_absorbing(matrix, recurrent_states, rhs)[1] + (1 in states)
        )
    checks = {
        "absorbing_states": (
            lambda: len(en.absorbing_states(network)),
            np.count_nonzero(matrix.diagonal() == 1),
        ),
        "almost_absorbing_states": (
            lambda: len(en.almost_absorbing_states(network, 0.7)),
            np.count_nonzero(matrix.diagonal() > 0.3),
        ),
        "class_laws": (
            lambda: [result.probabilities() for result in en.class_laws(network)],
            class_distributions,
        ),
        "ending_chances": (lambda: en.ending_chances(network, 1), absorption_probabilities),
        "holding": (lambda: en.holding(network, spins).leaving, 1 - matrix.diagonal()),
        "is_ergodic": (
            lambda: en.is_ergodic(network),
            np.linalg.matrix_power(matrix, 1000).min() > 0,
        ),
        "likeliest_successor": (
            lambda: matrix[1, (spins == en.likeliest_successor(network, 1)).all(axis=1)],
            matrix[1].max(),
        ),
        "log_step_probability": (
            lambda: np.exp(en.log_step_probability(network, 1, 2)),
            matrix[1, 2],
        ),
        "mean_successor": (lambda: en.mean_successor(network, 1), matrix[1] @ spins),
        "transition_operator": (lambda: en.transition_operator(network) @ spins, matrix @ spins),
        "attractors": (lambda: en.attractors(network), None),
        "is_reversible": (lambda: en.is_reversible(network), None),
        "mean_cycle_free": (lambda: en.mean_cycle_free(network), None),
        "memory_beta": (lambda: en.memory_beta(network, pattern), None),
        "metastable_sets": (lambda: en.metastable_sets(network), None),
        "spurious_states": (
            lambda: len(en.spurious_states(network, pattern)),
            np.count_nonzero(matrix.diagonal()[1:] > matrix[-1, -1]),
        ),
        "sufficient_beta": (lambda: en.sufficient_beta(network, pattern), None),
        "truncate": (lambda: en.truncate(network), None),
        "cosh_law": (lambda: en.cosh_law(network), None),
        "meets_condition_six": (lambda: en.meets_condition_six(network), None),
    }
    if network.response.name == "sign":
        return checks

    distribution = class_distributions[0]
    flux = distribution[:, None] * matrix
    committors = solve_committors(matrix, last_state, 0)
    neighbours = last_state ^ (1 << np.arange(network.size))
    return checks | {
        "check_observables": (lambda: en.check_observables(network, 1)[0], 1),
        "committor": (lambda: en.committor(network, 1, last_state, 0), committors[1]),
        "committors": (lambda: en.committors(network, last_state, 0), committors),
        "passage_times": (lambda: en.passage_times(network, 0), solve_absorbing(matrix, [0], 1.0)),
        "retrieval": (
            lambda: en.retrieval(network, pattern, 1, radius=0, steps=1),
            matrix[neighbours, last_state].mean(),
        ),
        "Law.mean": (lambda: en.stationary(network).mean, distribution @ spins),
        "Law.entropy": (
            lambda: en.stationary(network).entropy(),
            -distribution @ np.log(distribution),
        ),
        "Law.entropy_rate": (
            lambda: en.stationary(network).entropy_rate(),
            -np.sum(flux * np.log(matrix)),
        ),
        "Law.entropy_production": (
            lambda: en.stationary(network).entropy_production(),
            np.sum(flux * np.log(flux / flux.T)),
        ),
        "Law.correlation": (
            lambda: en.stationary(network).correlation(1),
            spins.T @ flux.T @ spins,
        ),
        "Law.mutual_information": (
            lambda: en.stationary(network).mutual_information(),
            np.sum(flux * np.log(matrix / distribution)),
        ),
        **{
            f"stationary by {method}": (
                lambda method=method: en.stationary(network, method=method).probabilities(),
                distribution,
            )
            for method in en.METHODS
        },
    }


@pytest.mark.parametrize("name", ["small", "symmetric", "exchangeable", "periodic", "ties"])
def test_other_functions_are_correct_for_a_new_schedule_or_reject_it(create_sweep, name):
    failures = {}
    for function, (call, expected) in list_sweep_checks(*create_sweep(name)).items():
        try:
            actual = call()
        except en.InputError:
            continue
        if expected is None or not np.allclose(actual, expected, rtol=1e-7, atol=1e-12):
            failures[function] = actual
    assert not failures, str(failures)


def test_every_public_function_of_a_network_is_checked_with_the_new_schedule(create_sweep):
    functions = {name: getattr(en, name) for name in en.__all__}
    network_functions = {
        name
        for name, function in functions.items()
        if inspect.isfunction(function)
        and "network" in inspect.signature(function, annotation_format=Format.STRING).parameters
    }
    required = {"stationary", "spectrum", "step_probability", "recurrent_classes", "passage_time"}
    required |= {"evolve", "plan"}
    assert network_functions - list_sweep_checks(*create_sweep("small")).keys() == required


def test_a_new_schedule_is_named_in_errors(create_sweep):
    network, _ = create_sweep("small")
    schedule = network.schedule
    for call in (
        lambda: schedule.is_synchronous,
        lambda: schedule.is_single_unit,
        lambda: schedule.get_selection_probability(4),
    ):
        with pytest.raises(en.InputError, match="update='sweep'"):
            call()
    with pytest.raises(en.TooLarge, match=r"update='sweep'.*at most 12 units, not 70"):
        en.step_probability(en.gallery.ring(70, update="sweep"), 0, 1)
