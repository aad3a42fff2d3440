"""The solvers and the command line under mpiexec."""

import json
import sys

import numpy as np
import pytest

import ergonet as en
from paths import REPOSITORY_ROOT, TESTS_DIRECTORY

RANK_SCRIPT_COMMAND = (sys.executable, TESTS_DIRECTORY / "mpi/solvers_on_ranks.py")


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_results_match_the_reference_and_use_slepc(launch, ranks):
    process = launch(*RANK_SCRIPT_COMMAND, "check_solvers", ranks=ranks)
    assert (process.returncode, process.stdout) == (0, f"passed on {ranks} ranks\n"), process.stderr


def test_subcommunicators_work_and_inconsistent_inputs_raise(launch):
    process = launch(*RANK_SCRIPT_COMMAND, "check_communicators", ranks=3)
    assert (process.returncode, process.stdout) == (0, "passed on all communicators\n"), (
        process.stderr
    )


@pytest.mark.parametrize("stage", ["stationary", "estimating"])
def test_an_exception_on_one_rank_aborts_all_ranks(launch, stage):
    process = launch(*RANK_SCRIPT_COMMAND, "raise_at_stage", stage, ranks=2)
    assert process.returncode == 1 and "only on rank 1" in process.stderr


def test_the_command_prints_one_document_and_stores_one_file(launch, tmp_path):
    network = en.gallery.hebbian(10, asymmetry=0.2, beta=6, thresholds=0.02)
    np.save(tmp_path / "w.npy", network.weights)
    options = ["--beta", 6, "--thresholds", 0.02, "--json", "--out", "r.h5"]
    process = launch("ergonet", "solve", "w.npy", *options, ranks=2)
    assert process.returncode == 0, process.stderr
    summary = json.loads(process.stdout)["stationary"]
    stored = en.load(tmp_path / "r.h5")
    assert (summary["solver"], stored.provenance["ranks"]) == ("slepc", 2)
    expected = en.stationary(network, method="direct")
    np.testing.assert_allclose(summary["mean"], expected.mean, atol=1e-8)
    np.testing.assert_allclose(
        stored.stationary.probabilities(), expected.probabilities(), rtol=1e-8
    )


@pytest.mark.parametrize(
    ("unit_count", "options", "cause"),
    [
        (4, ["--beta", "nan"], "beta"),
        (4, ["--out", "nowhere/r.h5"], "cannot write"),
        (4, ["--bogus"], "--bogus"),
        (30, [], "memory"),
    ],
)
def test_invalid_input_prints_one_error_line_on_three_ranks(
    launch, tmp_path, unit_count, options, cause
):
    np.save(tmp_path / "w.npy", en.gallery.asymmetric_glass(unit_count).weights)
    process = launch("ergonet", "solve", "w.npy", *options, ranks=3)
    (line,) = [line for line in process.stderr.splitlines() if line.startswith("ergonet")]
    assert process.returncode in (1, 2) and cause in line and "Traceback" not in process.stderr


@pytest.mark.parametrize("variable", ["PMI_SIZE", "SLURM_STEP_NUM_TASKS"])
def test_a_launcher_that_starts_unconnected_processes_is_detected(launch, tmp_path, variable):
    np.save(tmp_path / "w.npy", np.eye(2))
    process = launch("ergonet", "solve", "w.npy", **{variable: "4"})
    assert (process.returncode, process.stdout) == (1, "")
    assert "started 4 processes" in process.stderr and process.stderr.count("\n") == 1


@pytest.mark.parametrize("module_name", ["mpi4py", "slepc4py"])
def test_a_missing_library_is_reported_once_with_a_remedy(launch, tmp_path, module_name):
    np.save(tmp_path / "w.npy", en.gallery.asymmetric_glass(11).weights)
    code = f"import sys; sys.modules[{module_name!r}] = None; "
    code += "from ergonet_jobs.cli import main; main()"
    process = launch(sys.executable, "-c", code, "solve", "w.npy", ranks=2)
    assert (process.returncode, process.stdout, process.stderr.count("ergonet:")) == (1, "", 1)
    assert (
        "conda-forge" in process.stderr
        and module_name in process.stderr
        and "Traceback" not in process.stderr
    )


def test_the_demo_shows_the_error_of_a_plain_eigensolver(launch):
    process = launch(REPOSITORY_ROOT / "run", "demo")
    assert process.returncode == 0, process.stderr
    text = " ".join(process.stdout.split())
    assert "on 2 ranks" in text and "by slepc" in text and "00001000100" in text
    assert float(text.split("L1 error is ")[1][:4]) > 0.1
