"""A job of version 0.1.0 recomputes the results of corrected methods, and reuses all others."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ergonet as en
import ergonet_jobs as jobs
import reference
from ergonet_jobs.tasks.registry import TASKS
from job_support import ReportPage, invoke_cli
from paths import TESTS_DIRECTORY

ARCHIVE = TESTS_DIRECTORY / "fixtures/jobs_0_1_0.zip"


@pytest.fixture(autouse=True)
def unpack_archive(tmp_path, monkeypatch):
    shutil.unpack_archive(ARCHIVE, tmp_path)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def computed_tasks(monkeypatch):
    """The names of the tasks that are run from now on."""
    names = []
    for name, task in TASKS.items():

        def run_task(context, name=name, task=task):
            names.append(name)
            return task.run(context)

        monkeypatch.setitem(TASKS, name, replace(task, run=run_task))
    return names


@pytest.fixture
def transpose_on_reading(monkeypatch):
    def read_transposed(*arguments, read_network=en.read_network, **options):
        network = read_network(*arguments, **options)
        return network.replace(weights=network.weights.T)

    monkeypatch.setattr(en, "read_network", read_transposed)


def edit_job(name, old_text, new_text):
    path = Path(f"{name}.toml")
    assert old_text in path.read_text()
    path.write_text(path.read_text().replace(old_text, new_text))


def read_point_files(name):
    return [Path(name, "points", f"{key}.h5").read_bytes() for key in jobs.collect(name).point]


@pytest.mark.parametrize(
    ("name", "row", "expected_tasks", "column"),
    [
        ("populations", 0, ["spectrum"], "gap"),
        ("cycles", 1, ["metastable", "retrieval"], "retrieval"),
        ("two_cycles", 0, ["metastable", "retrieval"], "retrieval"),
        ("named_values", 0, ["simulate"], "outcome"),
        ("truncated", 0, ["stationary", "spectrum", "observables"], "entropy"),
        ("anneal", 0, ["anneal"], "best_energy"),
        ("analog", 0, ["simulate"], "outcome"),
    ],
)
def test_only_outdated_tasks_are_pending_and_recomputed(
    name, row, expected_tasks, column, computed_tasks
):
    original_files = read_point_files(name)
    table = jobs.collect(name)
    status = jobs.status(name)
    assert (status.done, status.pending, status.outdated) == (1, 1, 1)
    assert (table.status[row], table.status[1 - row]) == ("pending", "done")
    assert pd.isna(table[column][row]) and pd.notna(table[column][1 - row])
    assert table.reason[row].startswith(f"{', '.join(expected_tasks)}: the result of version 0.1.0")
    path = Path(name, "points", f"{table.point[row]}.h5")
    original_fields = {field for field, value in vars(en.load(path)).items() if value is not None}

    run = jobs.run(f"{name}.toml", name)
    assert (run.solved, run.reused, run.status.done, run.status.outdated) == (1, 1, 2, 0)
    assert jobs.run(f"{name}.toml", name).reused == 2 and computed_tasks == expected_tasks
    assert read_point_files(name)[1 - row] == original_files[1 - row]
    assert path.with_suffix(".outdated").read_bytes() == original_files[row]
    assert all(getattr(en.load(path), field) is not None for field in original_fields)


def test_the_commands_show_outdated_results_as_pending():
    assert "1 point of an earlier version" in invoke_cli("status", "populations").stdout
    assert (
        "1 stored" in invoke_cli("run", "populations.toml", "--plan", "--out", "populations").stdout
    )
    invoke_cli("collect", "populations")
    assert list(pd.read_csv("populations/results.csv").status) == ["pending", "done"]
    text = ReportPage(jobs.report("populations")).text
    assert "1 pending" in text and "is outdated" in text


def test_an_outdated_truncation_is_not_reused_by_the_task_that_replaces_it(monkeypatch):
    def raise_too_large(*arguments, **options):
        raise en.TooLarge("recomputed")

    monkeypatch.setattr(en, "truncate", raise_too_large)
    assert jobs.run("truncated.toml", "truncated").failed == 1
    table = jobs.collect("truncated")
    assert table.reason[0] == "stationary, spectrum, observables: recomputed"
    results = en.load(f"truncated/points/{table.point[0]}.h5")
    assert results.memories and not (results.truncation or results.stationary)


def test_only_valid_results_are_copied_to_another_point(computed_tasks):
    edit_job(
        "populations", "'spectrum']\n[network]", "'spectrum', 'memories']\n[network]\nlimit = 9"
    )
    assert jobs.run("populations.toml", "populations").status.done == 2
    assert computed_tasks == ["spectrum", "memories", "memories"]
    table = jobs.collect("populations", everything=True)
    assert sorted(table.status[~table.current]) == ["done", "pending"]


def test_a_network_that_is_read_as_before_is_reused(computed_tasks):
    assert jobs.run("reading.toml", "reading").reused == 4 and not computed_tasks


def test_a_network_that_is_now_read_differently_outdates_every_task(
    transpose_on_reading, computed_tasks
):
    assert list(jobs.collect("reading").status) == ["pending", "pending", "done", "done"]
    edit_job("reading", ", 'spectrum'", "")
    jobs.run("reading.toml", "reading")
    # The files now hold the new network, for which the old spectra are not valid.
    edit_job("reading", "'stationary'", "'stationary', 'spectrum'")
    jobs.run("reading.toml", "reading")
    assert computed_tasks == ["stationary", "stationary", "spectrum", "spectrum"]
    distribution = en.load(f"reading/points/{jobs.collect('reading').point[0]}.h5").stationary
    expected = reference.solve_stationary(weights=np.loadtxt("directed.txt").T, thresholds=0.3)
    np.testing.assert_allclose(distribution.probabilities(), expected, rtol=1e-10)


def test_an_input_that_is_now_rejected_outdates_its_results(monkeypatch):
    def raise_input_error(*arguments, **options):
        raise en.InputError("ambiguous header")

    monkeypatch.setattr(en, "read_network", raise_input_error)
    assert jobs.status("reading").outdated == 4


def test_deleting_an_option_that_is_now_rejected_recomputes_nothing(computed_tasks):
    with pytest.raises(en.InputError, match="memory would have no effect"):
        jobs.run("unread_option.toml", "unread_option")
    edit_job("unread_option", "memory = 1", "")
    assert jobs.run("unread_option.toml", "unread_option").status.done == 1 and not computed_tasks
