"""A results file passed as weights supplies all parameters of its network."""

import json
from pathlib import Path

import h5py
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

import ergonet as en
import ergonet_jobs
from job_support import get_point_keys, invoke_cli, working_directory, write_job  # noqa: F401

WEIGHTS = np.array([[0, -3.0, 1], [-3, 0.5, 2], [1, 2, 0]])
NETWORK = en.Network(
    WEIGHTS, [0.1, -0.2, 0.3], [2, 3, 4], "logistic", "sequential", [1, 0.5, 0.8],
    tie="keep", coding="01", names=["c", "a", "b"],
)  # fmt: skip
DEFAULTS = {
    "beta": 1, "thresholds": 0, "alpha": 1, "response": "tanh", "update": "parallel",
    "tie": "random", "coding": "pm1",
}  # fmt: skip
# The mean dynamics of 0/1 units x = (1 + y)/2, in terms of y.
ANALOG = {"gain": NETWORK.beta / 2, "bias": WEIGHTS.sum(axis=1) / 2 - NETWORK.thresholds}
STORED_WEIGHTS_OPTION = 'weights = "result.h5"'


@pytest.fixture(autouse=True)
def save_results(working_directory):  # noqa: F811
    """The observables add square matrices that are not the weights."""
    stationary = en.stationary(NETWORK)
    en.save("result.h5", en.Results(NETWORK, stationary, observables=stationary.observables()))


def assert_networks_equal(actual, expected):
    assert_equal(actual.fingerprint(), expected.fingerprint())


def run_command(*arguments):
    assert invoke_cli(*arguments, "--out", "new.h5").exit_code == 0
    results = en.load("new.h5")
    Path("new.h5").unlink()
    return results


def load_points():
    return [en.load(f"out/points/{key}.h5") for key in get_point_keys("job.toml")]


def test_read_network_returns_the_stored_network():
    assert_networks_equal(en.read_network("result.h5"), NETWORK)
    assert_networks_equal(en.read_network("result.h5", variable="/network/weights"), NETWORK)
    assert_networks_equal(en.read_stored_network("result.h5"), NETWORK)
    assert en.read_stored_network("w.npy") is None
    assert en.read_weights("result.h5").names == NETWORK.names
    covariance = en.read_network("result.h5", variable="observables/covariance")
    assert_array_equal(covariance.weights, en.load("result.h5").observables.covariance)
    assert covariance.beta.tolist() == [1, 1, 1]


def test_overrides_are_matched_to_the_stored_names():
    Path("beta.txt").write_text("a 5\nb 6\nc 7\n")
    network = en.read_network("result.h5", beta="beta.txt", names="abc")
    assert (network.beta.tolist(), network.thresholds.tolist()) == ([5, 6, 7], [-0.2, 0.3, 0.1])
    assert network.weights[0].tolist() == [0.5, 2, -3]


@pytest.mark.parametrize("name", [None, *DEFAULTS])
def test_an_explicit_default_overrides_only_its_parameter(name):
    changes = {name: DEFAULTS[name]} if name else {}
    expected = NETWORK.replace(**changes)
    assert_networks_equal(en.read_network("result.h5", **changes), expected)
    options = [f"--{key}={value}" for key, value in changes.items()]
    assert_networks_equal(run_command("solve", "result.h5", "-k0", *options).network, expected)
    lines = [
        STORED_WEIGHTS_OPTION,
        *(f"{key} = {json.dumps(value)}" for key, value in changes.items()),
    ]
    ergonet_jobs.run(write_job("", "\n".join(lines), ["stationary"]), "out")
    assert_networks_equal(load_points()[0].network, expected)


def test_the_memories_command_uses_the_stored_network():
    assert_networks_equal(run_command("memories", "result.h5", "--skip=landscape").network, NETWORK)


def test_a_job_distinguishes_an_explicit_default_from_the_stored_value():
    assert get_point_keys(write_job("beta = [1]", STORED_WEIGHTS_OPTION)) != get_point_keys(
        write_job("", STORED_WEIGHTS_OPTION)
    )
    ergonet_jobs.run(write_job('weights = ["result.h5", "w.npy"]', "", ["stationary"]), "out")
    stored, without_results = load_points()
    assert_networks_equal(stored.network, NETWORK)
    assert_networks_equal(without_results.network, en.Network([[0.5]]))
    assert ergonet_jobs.collect("out").status.tolist() == ["done", "done"]


def test_analog_commands_and_tasks_run_the_mean_dynamics():
    keywords = ANALOG | {"alpha": NETWORK.alpha, "update": "sequential"}
    expected = en.simulate(WEIGHTS / 2, **keywords, steps=4).final
    assert_allclose(run_command("simulate", "result.h5", "--steps=4").simulation.final, expected)
    lowest = en.mean_cycle_free(NETWORK).lowest_diagonal
    assert run_command("cycle-free", "result.h5").cycle_free.lowest_diagonal == lowest
    scan = en.scan_alpha(WEIGHTS / 2, **ANALOG, alphas=2, steps=4).samples
    assert_allclose(
        run_command("simulate", "result.h5", "--scan=2", "--steps=4").scan.samples, scan
    )
    annealing = en.anneal(WEIGHTS / 2, 2, ANALOG["bias"], steps=4).final

    tasks = ["simulate", "cycle-free", "scan", "anneal"]
    ergonet_jobs.run(
        write_job("", f"{STORED_WEIGHTS_OPTION}\nsteps = 4\nalphas = 2\ngains = 2", tasks), "out"
    )
    (point,) = load_points()
    assert_allclose(point.simulation.final, expected)
    assert_allclose(point.scan.samples, scan)
    assert_allclose(point.annealing.final, annealing)
    assert point.cycle_free.lowest_diagonal == lowest


def test_analog_options_override_the_stored_ones():
    expected = en.simulate(WEIGHTS / 2, ANALOG["gain"], update="flow", steps=2).final
    options = "--bias=0", "--update=flow", "--steps=2"
    assert_allclose(run_command("simulate", "result.h5", *options).simulation.final, expected)
    ergonet_jobs.run(
        write_job(
            "", f'{STORED_WEIGHTS_OPTION}\nbias = 0\nupdate = "flow"\nsteps = 2', ["simulate"]
        ),
        "out",
    )
    assert_allclose(load_points()[0].simulation.final, expected)
    assert run_command("simulate", "result.h5", "--max-cut").annealing.cut == 3.0


def test_results_that_lack_a_part_of_the_network_are_rejected():
    en.save("analog.h5", en.Results(simulation=en.simulate(WEIGHTS, starts=3, steps=2)))
    with pytest.raises(en.InputError, match=r"analog\.h5: .* holds no network"):
        en.read_network("analog.h5")
    response = en.from_tails(lambda v: (1 + np.tanh(v)) / 2, lambda v: (1 - np.tanh(v)) / 2)
    en.save("custom.h5", en.Results(NETWORK.replace(response=response)))
    with pytest.raises(en.InputError, match="give response"):
        en.read_network("custom.h5")
    assert_networks_equal(en.read_network("custom.h5", response="logistic"), NETWORK)
    with h5py.File("result.h5", "r+") as file:
        file.attrs["format_version"] = 99
    with pytest.raises(en.InputError, match="upgrade"):
        en.read_network("result.h5")


def test_commands_and_jobs_accept_case_sensitive():
    Path("e.csv").write_text("source,target\nwg,WG\nWG,x\n")
    assert run_command("solve", "e.csv", "--case-sensitive").network.names == ("wg", "WG", "x")
    with pytest.raises(en.InputError, match="case_sensitive"):
        ergonet_jobs.run(write_job("", 'weights = "e.csv"'), "out")
    ergonet_jobs.run(
        write_job("", 'weights = "e.csv"\ncase_sensitive = true', ["stationary"]), "out"
    )
    assert load_points()[0].network.names == ("wg", "WG", "x")
    without_results = 'weights = "w.npy"'
    assert get_point_keys(write_job("", without_results)) == get_point_keys(
        write_job("", f"{without_results}\ncase_sensitive = true")
    )
