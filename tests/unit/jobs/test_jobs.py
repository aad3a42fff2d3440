"""The results of each task in a batch job."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ergonet as en
import ergonet_jobs as jobs
from ergonet_jobs.cli.memories import analyze_memories
from ergonet_jobs.cli.solve import solve_network
from job_support import (
    GLASS,
    HEBBIAN,
    get_point_keys,
    invoke_cli,
    working_directory,  # noqa: F401  (a fixture)
    write_job,
)


def test_a_sweep_of_one_unit_matches_its_closed_forms():
    path = write_job(
        "beta = [1, 3]\nalpha = [0.5, 1]", tasks=["stationary", "spectrum", "cycle-free"]
    )
    assert invoke_cli("run", path, "--out", "out").exit_code == 0
    table = pd.read_csv("out/results.csv")
    assert list(zip(table.beta, table.alpha, strict=True)) == [(1, 0.5), (1, 1), (3, 0.5), (3, 1)]
    assert set(table.status) == {"done"}
    np.testing.assert_allclose(table.gap, table.alpha * (1 - np.tanh(table.beta / 2)), rtol=1e-9)
    expected_eigenvalue = 0.5 + (2 - table.alpha) / (table.alpha * table.beta)
    np.testing.assert_allclose(table.lowest_eigenvalue, expected_eigenvalue, rtol=1e-12)

    results = en.load(f"out/points/{table.point[2]}.h5")
    assert results.spectrum.gap == table.gap[2] == jobs.collect("out").gap[2]
    assert (results.network.beta, results.provenance["ranks"]) == (3, 1)
    assert results.provenance["tasks"]["spectrum"]["seconds"] > 0
    invoke_cli("collect", "out", "--parquet")
    assert list(pd.read_parquet("out/results.parquet").gap) == list(table.gap)
    assert json.loads(invoke_cli("status", "out", "--json").stdout)["done"] == 4


def test_the_plan_has_the_methods_of_the_run_at_each_tolerance():
    network = 'gallery = "asymmetric_glass"\nn = 4\nbeta = 1000\nthresholds = 5'
    path = write_job("tol = [1e-8, 1e-10]", network, ["stationary", "observables"])
    point_plans = json.loads(invoke_cli("run", path, "--plan", "--json").stdout)["points"]
    jobs.run(path, "out")
    expected_methods = ["direct", "factored"]
    assert list(jobs.collect("out").stationary_method) == expected_methods
    for task in ("stationary", "observables"):
        assert [plan["tasks"][task]["method"] for plan in point_plans] == expected_methods


@pytest.mark.parametrize(
    ("planned_device", "expected_device"),
    [("cuda", "cuda"), ("cpu+cuda", "cuda"), ("cpu", "cpu"), (None, "cpu")],
)
def test_observables_of_a_stored_distribution_use_the_device_of_a_new_solve(
    monkeypatch, planned_device, expected_device
):
    def plan_solve(*arguments, **options):
        if planned_device is None:
            raise en.TooLarge("no method fits")
        return en.Plan("factored", 8, 0, 0, planned_device)

    def record_device(distribution, *arguments, **options):
        devices.append(distribution.device)
        return compute_observables(replace(distribution, device="cpu"), *arguments, **options)

    devices = []
    compute_observables = en.Law.observables
    jobs.run(write_job("", GLASS, "stationary"), "out")
    monkeypatch.setattr(en, "plan", plan_solve)
    monkeypatch.setattr(en.Law, "observables", record_device)
    assert not jobs.run(write_job('device = "cuda"', GLASS, "observables"), "out").failed
    assert devices == [expected_device]


def test_a_gain_checks_the_analog_network_which_may_be_too_large_for_a_stochastic_one():
    Path("edges.csv").write_text("".join(f"{i},{i + 1},-1\n" for i in range(0, 8200, 2)))
    network = 'weights = "edges.csv"\nundirected = true\nalpha = 0.5'
    jobs.run(write_job("gain = [2, 4]", network, ["cycle_free"]), "out")
    table = jobs.collect("out")
    np.testing.assert_allclose(table.lowest_eigenvalue, 3 / table.gain - 1)
    assert list(table.verdict) == ["cycle-free", "cycles"]


def test_analog_tasks_on_an_inhibiting_pair_and_a_square():
    np.save("w.npy", [[0, -3], [1, 0]])
    network = 'weights = "w.npy"\nsymmetrize = true\nproof = true\nstarts = 20'
    sweep = 'gain = [0.5, 4]\nupdate = ["parallel", "sequential"]'
    assert not jobs.run(write_job(sweep, network, ["cycle-free", "simulate"]), "out").failed
    table = jobs.collect("out")
    assert list(table.verdict) == ["cycle-free", "cycle-free", "cycles", "cycle-free"]
    assert list(table.cycling > 0) == list(table.verdict == "cycles")
    np.testing.assert_allclose(table.lowest_eigenvalue[::2], 1 / table.gain[::2] - 1)
    assert len(en.load(f"out/points/{table.point[2]}.h5").simulation.periods) == 20

    Path("square.txt").write_text("4 4\n1 2 1\n2 3 1\n3 4 1\n4 1 1\n")
    network = 'weights = "square.txt"\nlayout = "gset"'
    jobs.run(write_job("max_cut = [true, false]", network, "anneal"), "out")
    table = jobs.collect("out")
    assert table.cut[0] == 4 and list(table.best_energy) == [-4, -4]


@pytest.mark.parametrize("tasks", [["simulate", "cycle-free"], ["cycle-free", "simulate"]])
def test_a_flow_is_simulated_and_its_verdict_is_not_applicable(tasks):
    np.save("w.npy", [[-3.0]])
    assert not jobs.run(
        write_job('gain = 1\nupdate = ["parallel", "flow"]', tasks=tasks), "out"
    ).failed
    table = jobs.collect("out")
    assert list(table.verdict) == ["cycles", "not applicable"] and list(table.cycling) == [1, 0]


def test_a_scan_finds_the_onset_of_cycling_of_one_inhibited_unit():
    np.save("w.npy", [[-1.0]])
    jobs.run(write_job("gain = [0.5, 2.5]\nalphas = 10", tasks="scan"), "out")
    np.testing.assert_allclose(jobs.collect("out").onset, [np.nan, 0.6])  # past 2/(1 + gain)


def test_a_scan_selects_a_gallery_unit_by_name_or_index():
    for network, unit in (('gallery = "yeast"\nsymmetrize = true', "Cln3"), (GLASS, 1)):
        path = write_job(
            f"gain = 1\nalphas = 2\nsteps = 20\nunit = {json.dumps(unit)}", network, "scan"
        )
        assert not jobs.run(path, "out").failed
        assert en.load(f"out/points/{get_point_keys(path)[0]}.h5").scan.unit == str(unit)


def test_one_workbook_holds_all_values_of_an_analog_network_in_any_letter_case():
    with pd.ExcelWriter("net.xlsx") as workbook:
        pd.DataFrame({"from": ["A", "B"], "to": ["B", "A"], "w": -1}).to_excel(
            workbook, sheet_name="weights", index=False
        )
        for name, values in {"gain": [4, 1], "alpha": [1, 0.5]}.items():
            pd.Series(values, ["b", "a"], name=name).to_excel(workbook, sheet_name=name)
    expected_eigenvalue = np.linalg.eigvalsh([[3, -1], [-1, 0.25]])[0]
    files = "\n".join(f'{name} = "net.xlsx"' for name in ("weights", "gain", "alpha"))
    jobs.run(write_job("", files, "cycle-free"), "out")
    assert jobs.collect("out").lowest_eigenvalue[0] == pytest.approx(expected_eigenvalue)
    result = invoke_cli(
        "cycle-free", "net.xlsx", "--gain", "net.xlsx", "--alpha", "net.xlsx", "--json"
    )
    assert json.loads(result.stdout)["cycle_free"]["lowest_eigenvalue"] == pytest.approx(
        expected_eigenvalue
    )


def test_unavailable_memory_columns_are_empty_and_have_a_reason():
    assert not jobs.run(write_job("n = 40\npatterns = 1", HEBBIAN, "memories"), "out").failed
    row = jobs.collect("out").iloc[0]
    assert np.isnan(row.attractors) and row.holding > 0 and "at most 30 units" in row.reason


def test_passage_times_of_independent_units_and_of_a_memory():
    np.save("w.npy", np.zeros((3, 3)))
    jobs.run(
        write_job("flips = [0, 1, 2, 3, 4]", 'weights = "w.npy"\nstart = [1, 0, 1]', "passage"),
        "out",
    )
    np.testing.assert_allclose(jobs.collect("out").passage_time, [0, 8 / 7, 2, 8, np.nan])

    jobs.run(
        write_job('target = "-Pattern 2"', 'gallery = "hebbian"\nn = 5\nseed = 3', "passage"), "out"
    )
    first, second, _ = en.gallery.random_patterns(5, seed=3)
    expected_time = en.passage_time(en.gallery.hebbian(5, seed=3), first, -second)
    assert jobs.collect("out").passage_time[0] == expected_time > 1


def test_committors_and_transient_distributions_of_independent_units():
    np.save("w.npy", np.zeros((3, 3)))
    network = 'weights = "w.npy"\nstart = "101"\ntarget = "Within 1 of 010"\nsteps = 1'
    jobs.run(
        write_job('avoid = ["+++", "111", "+++,+-+"]\nthresholds = [0, 1]', network, "passage"),
        "out",
    )
    table = jobs.collect("out")
    assert list(table.avoid) == ["+++", "+++", "+++, +-+", "+++, +-+"]
    np.testing.assert_allclose([table.passage_time[0], *table.committor[::2]], [2, 4 / 5, 0])
    np.testing.assert_allclose(table.later_activity, [0, -np.tanh(1)] * 2, atol=1e-12)


def test_job_results_match_the_commands():
    tasks = ["metastable", "retrieval", "recurrence"]
    assert not jobs.run(
        write_job("cue_flips = 2", 'gallery = "hebbian"\nn = 7\nbeta = 3', tasks), "out"
    ).failed
    row = jobs.collect("out").iloc[0]
    expected = analyze_memories(
        en.gallery.hebbian(7, beta=3), en.gallery.random_patterns(7), flips=[2], skip=["held"]
    )
    assert row.longest_lifetime == max(
        metastable_set.lifetime for metastable_set in expected.landscape.sets
    )
    assert row.least_retrieval == expected.memories.retrieval.min()
    assert row.recurrent_classes == 1 and "basins" not in row

    network = 'gallery = "hebbian"\nn = 8\npatterns = 1\nmethod = "truncated"'
    assert not jobs.run(write_job("beta = 5", network), "out").failed
    row = jobs.collect("out").iloc[0]
    point = en.load(f"out/points/{row.point}.h5")
    expected = solve_network(point.network, method="truncated")
    assert (point.truncation.tol, point.truncation.states) == (1e-6, expected.truncation.states)
    assert row.basins == len(expected.truncation.basins)
    assert row.gap_bound == expected.spectrum.gap_bound


def test_observables_reuse_the_stored_distribution_and_memories_read_a_patterns_file(monkeypatch):
    Path("p.txt").write_text("+\n")
    network = 'weights = "w.npy"\npatterns = "p.txt"'
    jobs.run(write_job(network=network, tasks="stationary"), "out")
    monkeypatch.setattr(en, "stationary", None)
    assert not jobs.run(write_job(network=network, tasks=["observables", "memories"]), "out").failed
    table = jobs.collect("out")
    np.testing.assert_allclose(table.entropy, np.log(2))
    np.testing.assert_allclose(table.holding, (1 + np.tanh(table.beta / 2)) / 2)
    np.testing.assert_allclose(table.memory_beta, np.log(9))
    assert en.load(f"out/points/{table.point[0]}.h5").memories.attractor_count == 2
