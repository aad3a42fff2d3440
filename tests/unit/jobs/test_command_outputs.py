"""The commands replace only their own files, and write each part as it finishes."""

import json
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import sparse

import ergonet as en
import ergonet_jobs as jobs
import reference_analog
from ergonet_jobs.cli import costs
from job_support import invoke_cli, write_job
from unit.jobs.test_command_line import WEIGHTS, ergonet  # noqa: F401  (a fixture)

TRUNCATE = "solve w.csv --beta 9 --method truncated -k 0"


@pytest.fixture
def run_command(ergonet):  # noqa: F811
    return ergonet


def write_unrelated_file(name):
    """Write a valid file of the format that the suffix names, as another program would."""
    match Path(name).suffix:
        case ".h5":
            with h5py.File(name, "w") as file:
                file["data"] = [1.0]
        case ".npz":
            sparse.save_npz(name, sparse.csr_array(WEIGHTS))
        case ".petsc":
            reference_analog.write_petsc(Path(name), sparse.csr_array(WEIGHTS))
        case ".png" | ".pdf" | ".svg":
            Figure().savefig(name)
        case ".parquet":
            pd.DataFrame({"point": [1]}).to_parquet(name)
        case _:
            Path(name).write_text("notes")
    return Path(name).read_bytes()


@pytest.mark.parametrize(
    "command_line",
    [
        "solve w.csv --out notes.txt",
        "memories w.csv --skip landscape --out data.h5",
        "cycle-free w.csv --out notes.txt",
        "simulate w.csv --out notes.txt",
        "cycle-free w.csv --plot figure.png",
        "cycle-free w.csv --plot figure.pdf",
        "cycle-free w.csv --plot figure.svg",
        f"{TRUNCATE} --export matrix.npz",
        f"{TRUNCATE} --export matrix.petsc",
        f"{TRUNCATE} --export notes.txt",
    ],
)
def test_an_output_replaces_an_earlier_one_but_no_unrelated_file(run_command, command_line):
    path = Path(command_line.split()[-1])
    original = write_unrelated_file(path.name)
    status, stdout, stderr = run_command(command_line)
    assert (status, stdout, path.read_bytes()) == (1, "", original)
    assert f"{path} is not an Ergonet" in stderr
    path.write_bytes(b"")  # as from mktemp
    assert run_command(command_line)[0] == run_command(command_line)[0] == 0 and path.stat().st_size


@pytest.mark.parametrize(
    ("name", "command_line"),
    [
        ("out/results.csv", "run job.toml --out out"),
        ("out/results.csv", "collect out"),
        ("out/results.parquet", "collect out --parquet"),
        ("out/report.html", "report out"),
        ("index.html", "report out --out index.html"),
    ],
)
def test_a_job_replaces_no_unrelated_file(run_command, name, command_line):
    jobs.run(write_job("beta = 1", 'weights = "w.csv"', "stationary"), "out")
    assert run_command(command_line)[0] == run_command(command_line)[0] == 0
    original = write_unrelated_file(name)
    status, _, stderr = run_command(command_line)
    assert (status, Path(name).read_bytes()) == (1, original) and "overwritten" in stderr


def test_a_changed_job_does_not_move_an_unrelated_report(run_command):
    jobs.run(write_job("beta = 1", 'weights = "w.csv"', "stationary"), "out")
    original = write_unrelated_file("out/report.html")
    invoke_cli("run", write_job("beta = 2", 'weights = "w.csv"', "stationary"), "--out", "out")
    assert Path("out/report.html").read_bytes() == original


def request_stop(*arguments, **options):
    raise en.Stopped("stopped")


def test_a_stop_during_the_spectrum_keeps_the_distribution(run_command, monkeypatch):
    complete_output = run_command("solve w.csv --out complete.h5")[1]
    assert "partial" not in en.load("complete.h5").provenance
    monkeypatch.setattr(en, "spectrum", request_stop)
    status, stdout, _ = run_command("solve w.csv --out r.h5")
    assert status == 75 and complete_output.startswith(stdout + "\nSpectrum")
    assert run_command("solve w.csv --json --out j.h5")[:2] == (75, "")
    for results in map(en.load, ("r.h5", "j.h5")):
        assert results.provenance["partial"] and results.spectrum is None
        assert results.stationary.likeliest() == en.load("complete.h5").stationary.likeliest()


@pytest.mark.parametrize(
    ("stopped_function", "last_line", "get_last_part"),
    [
        ("evolve", "passage time", lambda results: results.journey.log_passage_time),
        ("almost_absorbing_states", "minimum beta", lambda results: results.memories.least_beta),
        ("attractors", "condition (6)", lambda results: results.memories.condition_six),
        ("retrieval", "Metastable sets", lambda results: results.landscape),
    ],
)
def test_a_stop_of_memories_keeps_the_earlier_parts(
    run_command, monkeypatch, stopped_function, last_line, get_last_part
):
    Path("p.txt").write_text("++-\n")
    command_line = "memories --patterns p.txt --beta 3 --start ++- --target=--+ --steps 1 --flips 1"
    complete_output = run_command(command_line)[1]
    monkeypatch.setattr(en, stopped_function, request_stop)
    status, stdout, _ = run_command(f"{command_line} --out r.h5")
    assert status == 75 and last_line in stdout and complete_output.startswith(stdout)
    assert get_last_part(en.load("r.h5")) is not None


def test_a_failed_save_does_not_end_the_calculation(run_command, monkeypatch):
    def raise_disk_full(*arguments):
        raise en.InputError("the disk is full")

    complete_output = run_command("solve w.csv")[1]
    monkeypatch.setattr(en, "save", raise_disk_full)
    assert run_command("solve w.csv --out r.h5") == (
        1,
        complete_output,
        "ergonet: the disk is full\n",
    )


def test_a_closed_pipe_does_not_end_the_calculation(run_command, launch):
    process = launch("bash", "-c", "ergonet solve w.csv --out r.h5 | true")
    assert process.stderr == "" and en.load("r.h5").cycle_free


def test_a_spectrum_that_would_take_minutes_runs_only_on_request(run_command, monkeypatch):
    np.save("w.npy", en.gallery.glass(19).weights)
    monkeypatch.setattr(en, "spectrum", request_stop)
    status, stdout, _ = run_command("solve w.npy --json")
    assert status == 0 and "with -k 6" in json.loads(stdout)["provenance"]["refused"]["spectrum"]
    assert "skipped" in json.loads(run_command("solve w.npy --plan --json")[1])["spectrum"]
    assert run_command("solve w.npy -k 6")[0] == 75


def test_slow_parts_of_memories_run_only_on_request(run_command, monkeypatch):
    monkeypatch.setattr(costs, "MAX_UNREQUESTED_SECONDS", 0)
    command_line = (
        "memories w.csv --response linear --beta 9 --update sequential --skip landscape --json"
    )
    parts = ["ergodic", "reversible", "attractors", "recurrence"]
    errors = json.loads(run_command(command_line)[1])["provenance"]["refused"]
    assert list(errors) == parts
    assert all(errors[part].endswith(f"--include {part}") for part in parts)
    document = json.loads(run_command(f"{command_line} --include {','.join(parts)}")[1])
    assert all(document[part] is not None for part in parts)

    np.save("ring.npy", en.gallery.ring(5, directed=True).weights)
    command_line = "memories ring.npy --response laplace --skip landscape --json"
    assert list(json.loads(run_command(command_line)[1])["provenance"]["refused"]) == [
        "condition_six"
    ]
    assert (
        json.loads(run_command(f"{command_line} --include condition_six")[1])["condition_six"]
        is True
    )


@pytest.mark.parametrize(("unit_count", "is_slow"), [(24, False), (25, True), (31, False)])
def test_enumeration_is_slow_only_for_large_networks_with_random_transitions(unit_count, is_slow):
    glass = en.gallery.glass(unit_count)
    with_ties = glass.replace(weights=np.zeros_like(glass.weights))
    assert costs.estimate_enumeration_seconds(glass, noiseless=True) == 0
    assert costs.estimate_enumeration_seconds(with_ties) == 0  # tanh makes every step possible
    seconds = costs.estimate_enumeration_seconds(with_ties, noiseless=True)
    assert (seconds > costs.MAX_UNREQUESTED_SECONDS) == is_slow


def test_slow_metastable_sets_run_only_on_request(run_command, monkeypatch):
    monkeypatch.setattr(costs, "MAX_UNREQUESTED_SECONDS", 0)
    command_line = "memories w.csv --beta 3 --json"
    errors = json.loads(run_command(command_line)[1])["provenance"]["refused"]
    assert errors["landscape"].endswith("the limit is 0 s; request it with --sets 12")
    for option in ("--sets 12", "--include landscape"):
        assert json.loads(run_command(f"{command_line} {option}")[1])["landscape"]["sets"]


@pytest.mark.parametrize(
    ("function_name", "part"),
    [("metastable_sets", "landscape"), ("meets_condition_six", "condition_six")],
)
def test_only_a_time_limit_suggests_requesting_a_part(
    run_command, monkeypatch, function_name, part
):
    message = "too large, whatever the seconds or minutes"

    def raise_too_large(*args, **kwargs):
        raise en.TooLarge(message)

    monkeypatch.setattr(en, function_name, raise_too_large)
    document = json.loads(run_command("memories w.csv --beta 3 --json")[1])
    assert document["provenance"]["refused"][part] == message
