"""Solves that are stopped, killed or run on a full disk, and resumed."""

import json
import resource
import signal
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
from typer.testing import CliRunner

import ergonet as en
from ergonet.io.checkpoints import open_checkpoint
from ergonet.solvers.monitor import SolverState
from ergonet_jobs.cli import app
from mpi.checkpoints_on_ranks import (
    SOLVE_FUNCTIONS,
    StepCounter,
    build_hebbian_network,
    resume_solve,
    solve_spectrum,
    solve_stationary,
    stop_solve,
)


@pytest.fixture(autouse=True)
def change_to_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def solve_and_save(solve, path):
    """Solve, and save the final state, as the next solve of a longer calculation would."""
    checkpoints = en.Checkpoints(path, every=0)
    result = solve(checkpoints)
    checkpoints.poll()
    return result


def test_stopped_solves_resume_on_other_ranks_in_fewer_steps(launch):
    for directory in ("from", "to", "copies2", "copies3"):
        Path(directory).mkdir()
    for solve in SOLVE_FUNCTIONS:
        result = solve(counter := StepCounter())
        np.savez(solve.__name__, result=result, steps=counter.steps)
        stop_solve(solve, f"from/{solve.__name__}", int(0.7 * counter.steps))
    run = launch(sys.executable, "-m", "mpi.checkpoints_on_ranks", ranks=3)
    assert run.returncode == 0, run.stderr
    assert not list(Path().glob("copies*/*"))
    for solve in SOLVE_FUNCTIONS:
        expected = np.load(f"{solve.__name__}.npz")
        actual, steps = resume_solve(solve, f"to/{solve.__name__}")
        np.testing.assert_allclose(actual, expected["result"], rtol=2e-8)
        assert steps < 0.8 * expected["steps"]


@pytest.mark.parametrize("beta", [1, 6, 150])
def test_the_stationary_distribution_is_accurate_after_a_stop_at_any_step(beta, solver):
    solve = partial(solve_stationary, beta=beta)
    expected = en.stationary(build_hebbian_network(beta), method="direct").probabilities()
    solve(counter := StepCounter())
    for stop_step in range(1, counter.steps + 1, counter.steps // 5):
        stop_solve(solve, "saved", stop_step)
        np.testing.assert_allclose(
            resume_solve(solve, "saved")[0], expected, rtol=1e-8, atol=1e-280
        )


def test_repeated_eigenvalues_are_found_after_a_stop_at_any_step(solver):
    component = en.Network(en.gallery.asymmetric_glass(3, seed=2).weights, 0.1)
    second_modulus = abs(en.spectrum(component, 2).eigenvalues[1])
    solve_spectrum(counter := StepCounter())
    for stop_step in range(1, counter.steps, counter.steps // 5):
        stop_solve(solve_spectrum, "saved", stop_step)
        np.testing.assert_allclose(
            resume_solve(solve_spectrum, "saved")[0], [1, *[second_modulus] * 3], rtol=1e-8
        )


def test_a_short_solve_writes_nothing_and_saving_does_not_change_the_result():
    expected = solve_stationary(None)
    np.testing.assert_array_equal(solve_stationary(en.Checkpoints("short")), expected)
    np.testing.assert_array_equal(solve_and_save(solve_stationary, "long"), expected)
    assert [path.name for path in Path().iterdir()] == ["long"]
    assert resume_solve(solve_stationary, "long")[1] == 1 and not Path("long").exists()


@pytest.mark.parametrize("solve", [solve_stationary, solve_spectrum])
def test_no_result_depends_on_the_saved_vectors(solve):
    class CorruptingCheckpoints(en.Checkpoints):
        def load_state(self, problem):
            state = super().load_state(problem)
            if state is None:
                return None
            return SolverState(state.numbers, [state.vectors[0][::-1], *state.vectors[1:]])

    expected = solve_and_save(solve, "saved")
    np.testing.assert_allclose(solve(CorruptingCheckpoints("saved")), expected, rtol=2e-8)


def test_the_checkpoint_of_another_problem_or_version_is_not_used(monkeypatch):
    solve_and_save(solve_stationary, "saved")
    for network, options, overwrite in [
        (build_hebbian_network(4.000001), {}, True),
        (build_hebbian_network(4).replace(update="sequential"), {}, True),
        (build_hebbian_network(4), {"tol": 1e-9}, False),
    ]:
        checkpoints = en.Checkpoints("saved", overwrite=overwrite)
        actual = en.stationary(network, **options, progress=checkpoints)
        assert actual.steps == en.stationary(network, **options).steps
    Path("saved").write_bytes(Path("saved").read_bytes().replace(b"point 1\n", b"point 2\n"))
    _, step_count = resume_solve(solve_stationary, "saved")
    assert step_count == en.stationary(build_hebbian_network(4)).steps


def test_the_checkpoint_of_another_network_is_rejected_and_unchanged():
    solve_and_save(solve_stationary, "saved")
    original = Path("saved").read_bytes()
    with pytest.raises(en.InputError, match="saved is the checkpoint of another network"):
        resume_solve(partial(solve_stationary, beta=4.000001), "saved", every=0)
    with en.Checkpoints("saved", every=0) as checkpoints:  # solved without iterating
        en.stationary(en.gallery.ring(3), progress=checkpoints)
    np.save("w.npy", build_hebbian_network(4).weights)
    command = ["solve", "w.npy", "-k", "0", "--checkpoint", "saved", "--method"]
    assert "another network" in str(CliRunner().invoke(app, [*command, "factored"]).exception)
    assert CliRunner().invoke(app, [*command, "direct"]).exit_code == 0
    assert Path("saved").read_bytes() == original


def test_one_context_handles_several_networks_and_removes_only_their_states():
    def solve_all(progress, comm=None, betas=(3, 4)):
        return [solve_stationary(progress, beta) for beta in betas]

    expected = solve_and_save(solve_all, "saved")
    original = Path("saved").read_bytes()
    actual, step_count = resume_solve(solve_all, "saved")
    np.testing.assert_allclose(actual, expected, rtol=2e-8)
    assert step_count == 2 and not Path("saved").exists()

    Path("saved").write_bytes(original)
    assert resume_solve(partial(solve_all, betas=[4]), "saved")[1] == 1 and Path("saved").exists()
    assert resume_solve(partial(solve_all, betas=[3]), "saved")[1] == 1
    assert not Path("saved").exists()


def test_passage_problems_are_distinguished_by_their_starts_and_targets():
    def compute_passage_times(endpoint_pairs, progress):
        return [
            en.passage_time(build_hebbian_network(4), *pair, progress=progress)
            for pair in endpoint_pairs
        ]

    start, other = en.gallery.random_patterns(10, 2, seed=1)
    saved_pairs = [(start, -start)]
    other_pairs = [(other, -start), (start, other)]
    solve_and_save(partial(compute_passage_times, saved_pairs), "saved")
    for endpoint_pairs, is_reused in ((saved_pairs, True), (other_pairs, False)):
        expected = compute_passage_times(endpoint_pairs, baseline := StepCounter())
        actual = compute_passage_times(
            endpoint_pairs, en.Checkpoints("saved", progress=(counter := StepCounter()))
        )
        assert counter.steps < baseline.steps / 2 if is_reused else counter.steps == baseline.steps
        np.testing.assert_allclose(actual, expected, rtol=2e-8)


def test_corrupt_members_are_never_used():
    def read_members():
        with open_checkpoint(path) as reader:
            return {(name, data) for name in reader.names if (data := reader.read(name))}

    path = Path("saved")
    expected = solve_and_save(solve_stationary, path)
    original, original_members = path.read_bytes(), read_members()
    for offset in [
        *range(300),
        *range(300, len(original), 61),
        *range(len(original) - 400, len(original)),
    ]:
        path.write_bytes(
            original[:offset] + bytes([original[offset] ^ 129]) + original[offset + 1 :]
        )
        assert read_members() <= original_members
    for corrupted in (
        b"",
        original[:5],
        original[:-30],
        original[:2000] + bytes(99) + original[2099:],
    ):
        path.write_bytes(corrupted)
        actual, steps = resume_solve(solve_stationary, path, every=0)
        assert steps > 1 and (actual == expected).all()


def test_other_files_and_invalid_options_are_rejected():
    Path("user_file").write_text("user data")
    for path, every, message in [
        ("user_file", 1, "not a checkpoint"),
        (".", 1, "not a checkpoint"),
        ("no/directory", 1, "cannot write"),
        ("saved", float("nan"), "0 or more"),
    ]:
        with pytest.raises(en.InputError, match=message), en.Checkpoints(path, every=every):
            pass
    assert Path("user_file").read_text() == "user data"


def test_a_full_disk_preserves_the_last_checkpoint_and_the_solve(caplog):
    expected = solve_stationary(counter := StepCounter())
    stop_solve(solve_stationary, "saved", counter.steps // 2)
    original = Path("saved").read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(original) // 2, limits[1]))
    try:
        stop_solve(solve_stationary, "saved", 3)
        actual = solve_stationary(en.Checkpoints("saved", every=0))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    np.testing.assert_allclose(actual, expected, rtol=2e-8)
    assert "File too large; continuing" in caplog.text and "is not saved" in caplog.text
    assert {path.name: path.read_bytes() for path in Path().iterdir()} == {"saved": original}


def test_the_command_is_stopped_then_killed_and_resumes():
    def interrupt_command(signal_number, min_checkpoint_bytes):
        with psutil.Popen([*command, "--checkpoint-every", "0"]) as process:
            while not path.exists() or path.stat().st_size < min_checkpoint_bytes:
                assert process.poll() is None
                time.sleep(0.001)
            process.send_signal(signal_number)
            return process.wait(60)

    network = en.gallery.asymmetric_glass(11, beta=2, thresholds=0.1)
    path = Path("saved")
    np.save("w.npy", network.weights)
    options = ["--beta", "2", "--thresholds", "0.1", "--json", "--checkpoint", "saved"]
    command = ["ergonet", "solve", "w.npy", *options]
    assert interrupt_command(signal.SIGUSR1, 0) == 75
    assert interrupt_command(signal.SIGKILL, 3 * path.stat().st_size) == -signal.SIGKILL
    run = CliRunner().invoke(app, command[1:], catch_exceptions=False)
    actual, expected = json.loads(run.stdout), en.spectrum(network)
    # Three products set up the preconditioner, and one verifies the distribution.
    assert actual["stationary"]["steps"] <= 4 and actual["spectrum"]["steps"] < expected.steps
    np.testing.assert_allclose(actual["stationary"]["mean"], en.stationary(network).mean, atol=1e-8)
    assert actual["spectrum"]["gap"] == pytest.approx(expected.gap, rel=1e-8)
    assert not path.exists()
