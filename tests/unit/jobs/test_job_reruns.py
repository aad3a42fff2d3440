"""Running a job again: after changes, failures, damage and signals."""

import os
import resource
import signal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ergonet as en
import ergonet_jobs as jobs
from ergonet_jobs.batch import inputs, runner, worker
from ergonet_jobs.batch.coordination import WorkQueue
from ergonet_jobs.batch.directory import JobDirectory
from ergonet_jobs.batch.job_file import read_job
from job_support import (
    GLASS,
    get_point_mtimes,
    invoke_cli,
    spy_on_task,
    working_directory,  # noqa: F401  (a fixture)
    write_job,
)


def test_reruns_compute_only_missing_tasks_and_keep_all_results(monkeypatch):
    stationary_betas = spy_on_task(monkeypatch, "stationary")
    spectrum_betas = spy_on_task(monkeypatch, "spectrum")
    jobs.run(write_job(tasks=["stationary"]), "out")
    path = write_job("beta = [2, 3]", tasks=["stationary"])
    assert "1 stored" in invoke_cli("run", path, "--plan", "--out", "out").stdout
    jobs.run(write_job("beta = [2, 3]"), "out")
    original_mtimes = get_point_mtimes()
    assert jobs.run(write_job("beta = [3]", tasks=["spectrum"]), "out").reused == 1
    assert stationary_betas == [1, 2, 3]
    assert spectrum_betas == [2, 3]
    assert get_point_mtimes() == original_mtimes

    assert list(jobs.collect("out").beta) == [3] and jobs.status("out").others == 2
    table = jobs.collect("out", everything=True).set_index("beta").sort_index()
    assert list(table.current) == [False, False, True] and table.largest_probability.notna().all()
    merged = en.load(f"out/points/{table.point[2]}.h5")
    assert merged.stationary and merged.spectrum


def test_a_plan_includes_the_time_to_store_small_points():
    output = invoke_cli("run", write_job("beta = {from = 1, to = 300}"), "--plan").stdout
    assert "direct, under 1 ms, under 1 MB" in output and "roughly 1.2 s" in output


def test_a_new_task_with_its_own_options_recomputes_no_other_task(monkeypatch):
    stationary_betas = spy_on_task(monkeypatch, "stationary")
    jobs.run(write_job("beta = 2\ntol = 1e-6", tasks=["stationary"]), "out")
    jobs.run(write_job("beta = 2\ntol = [1e-6, 1e-7]\neigenvalues = [2, 3]"), "out")
    table = jobs.collect("out")
    assert len(stationary_betas) == 3 and table.largest_probability.notna().all()
    assert en.load(f"out/points/{table.point[1]}.h5").stationary.probability("+") == 0.5


def test_a_changed_option_recomputes_only_the_tasks_that_read_it(monkeypatch):
    stationary_betas = spy_on_task(monkeypatch, "stationary")
    spectrum_betas = spy_on_task(monkeypatch, "spectrum")
    for sweep, expected_counts in [
        ("eigenvalues = 3", (1, 1)),
        ("eigenvalues = 4", (1, 2)),
        ("", (1, 3)),
        ("eigenvalues = 3\ntol = 1e-6", (2, 3)),
        ("eigenvalues = 3\nthresholds = 0.5", (3, 4)),
    ]:
        assert jobs.run(write_job(sweep, GLASS), "out").status.done == 1
        assert (len(stationary_betas), len(spectrum_betas)) == expected_counts


def test_a_changed_job_archives_the_previous_outputs(monkeypatch):
    def raise_interrupt(context):
        raise KeyboardInterrupt

    jobs.run(write_job(), "out")
    invoke_cli("collect", "out", "--parquet")
    jobs.report("out")
    jobs.run(write_job("beta = [1, 2]  # the same job"), "out")
    outputs = {path.name: path.read_bytes() for path in Path("out").glob("re*")}
    np.save("w.npy", [[1.0]])
    spy_on_task(monkeypatch, "stationary", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        jobs.run(write_job(), "out")
    assert len(outputs) == 3 and not list(Path("out").glob("re*"))
    assert {path.name: path.read_bytes() for path in Path("out/outdated").iterdir()} == outputs


def test_the_solved_content_is_the_hashed_content(monkeypatch):
    spy_on_task(monkeypatch, "stationary", lambda context: np.save("w.npy", [[1.0]]))
    monkeypatch.setattr(inputs, "_INPUT_CACHE_SIZE", 1)
    np.save("v.npy", [[0.25]])
    path = write_job('beta = [1, 2]\nweights = ["w.npy", "v.npy"]', "")
    for weight, expected_solved in ((0.5, 4), (1.0, 2)):
        assert jobs.run(path, "out").solved == expected_solved
        scaled_fields = np.outer([1, 2], [weight, 0.25]).ravel()
        np.testing.assert_allclose(jobs.collect("out").gap, 1 - np.tanh(scaled_fields))


def test_an_input_that_changes_before_it_is_copied_is_rejected():
    job = read_job(write_job())
    np.save("w.npy", [[1.0]])
    with pytest.raises(en.InputError, match="changed while"):
        JobDirectory("out").initialize(job)


def test_failures_are_recorded_and_retried_last(monkeypatch):
    def raise_error(context):
        if context.network.beta[0] == 2:
            raise ZeroDivisionError("a\nbug")

    with monkeypatch.context() as patched:
        spy_on_task(patched, "spectrum", raise_error)
        result = invoke_cli("run", write_job("beta = [-1, 2, 3]"), "--out", "out")
    table = jobs.collect("out")
    assert result.exit_code == 1 and "2 failed" in result.stdout
    assert list(table.status) == ["failed", "failed", "done"]
    assert table.reason[0].startswith("stationary, spectrum: beta must be")
    assert table.reason[1] == "spectrum: unexpected ZeroDivisionError: a bug"

    stationary_betas = spy_on_task(monkeypatch, "stationary")
    spectrum_betas = spy_on_task(monkeypatch, "spectrum")
    assert jobs.run(write_job("beta = [2, 3, 4]"), "out").failed == 0
    assert (stationary_betas, spectrum_betas) == ([4], [4, 2])


def test_damaged_files_are_detected_and_rewritten():
    jobs.run(write_job("beta = {from = 1, to = 6}"), "out")
    table = Path("out/results.csv").read_text()
    files = sorted(Path("out/points").iterdir())
    data = files[0].read_bytes()
    for offset in [*range(0, len(data), 97), *range(len(data) - 40, len(data))]:
        files[0].write_bytes(data[:offset] + bytes([data[offset] ^ 1]) + data[offset + 1 :])
        assert JobDirectory("out").read_record(files[0].stem) is None
    files[1].write_bytes(files[1].read_bytes()[:-1])
    files[2].write_bytes(b"")
    files[3].write_bytes(files[4].read_bytes())
    for age in (0, 7200):
        Path(temporary_path := f"out/points/.ergonet-{age}.part").write_bytes(data[:100])
        os.utime(temporary_path, (files[4].stat().st_mtime - age,) * 2)
    next(Path("out/inputs").iterdir()).write_bytes(b"invalid")
    assert jobs.status("out").damaged == 4 == jobs.collect("out").gap.isna().sum()

    manifest = Path("out/ergonet-job.json")
    manifest.write_text(manifest.read_text().replace("5.0", "5.5"))
    with pytest.raises(en.InputError, match="damaged"):
        jobs.status("out")
    assert jobs.run("job.toml", "out").solved == 4
    assert Path("out/results.csv").read_text() == table
    assert [path.name for path in Path("out/points").glob(".*")] == [".ergonet-0.part"]


def test_unrelated_directories_and_newer_formats_are_rejected():
    Path("results.csv").write_text("unrelated")
    Path("points").mkdir()
    with pytest.raises(en.InputError, match="overwritten"):
        jobs.run(write_job(), ".")
    Path("ergonet-job.json").write_text('{"format_version": 2}')
    with pytest.raises(en.InputError, match="upgrade"):
        jobs.run(write_job(), ".")
    with pytest.raises(en.InputError, match="not a job directory"):
        jobs.status("nowhere")


def test_a_full_disk_is_reported_and_preserves_stored_points():
    jobs.run(write_job(tasks=["stationary"]), "out")
    original_mtimes = get_point_mtimes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (6000, limits[1]))
    try:
        with pytest.raises(en.InputError, match=r"cannot write .*File too large.*safe"):
            jobs.run(write_job(), "out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert get_point_mtimes() == original_mtimes and len(list(Path("out/points").iterdir())) == 2
    assert jobs.run(write_job(), "out").status.done == 2


def test_a_slow_point_resumes_after_its_completed_task(monkeypatch):
    def raise_interrupt(context):
        raise KeyboardInterrupt

    monkeypatch.setattr(worker, "STORE_INTERVAL_SECONDS", 0)
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        spy_on_task(patched, "spectrum", raise_interrupt)
        jobs.run(write_job(), "out")
    stationary_betas = spy_on_task(monkeypatch, "stationary")
    assert jobs.status("out").pending == 2
    assert jobs.run(write_job(), "out").status.done == 2 and stationary_betas == [2]


def test_sigusr1_stops_inside_a_solve_and_keeps_completed_tasks(monkeypatch):
    path = write_job(network=GLASS.replace("3", "10"))
    spectrum_betas = spy_on_task(
        monkeypatch, "spectrum", lambda context: signal.raise_signal(signal.SIGUSR1)
    )
    run = jobs.run(path, "out")
    assert (run.stopped, spectrum_betas, run.status.pending) == (True, [1], 2)
    assert list(jobs.collect("out").largest_probability.notna()) == [True, False]
    assert not jobs.run(
        write_job(network=GLASS.replace("3", "10"), tasks=["stationary"]), "out"
    ).stopped


def test_a_long_task_resumes_from_its_checkpoint_and_removes_it():
    def record_progress(progress):
        steps.append(progress.steps)
        if len(steps) == stop_count:
            signal.raise_signal(signal.SIGUSR1)

    path = write_job("", 'gallery = "asymmetric_glass"\nn = 11', "spectrum")
    steps = []
    stop_count = None
    jobs.run(path, "uninterrupted", progress=record_progress)
    steps, stop_count = [], len(steps) - 1
    assert jobs.run(path, "out", progress=record_progress).stopped
    assert [path.suffix for path in Path("out/unfinished").iterdir()] == [".spectrum"]
    steps = []
    uninterrupted_count = stop_count
    stop_count = None
    assert jobs.run(path, "out", progress=record_progress).status.done == 1
    assert len(steps) < 0.7 * uninterrupted_count
    assert jobs.collect("out").gap[0] == pytest.approx(
        jobs.collect("uninterrupted").gap[0], rel=1e-9
    )
    assert not list(Path("out/unfinished").iterdir())


def test_points_that_crash_the_run_are_scheduled_last(monkeypatch):
    def raise_interrupt(context):
        if context.network.beta[0] in (1, 3):
            raise KeyboardInterrupt  # Like SIGKILL, this is not recorded.

    stationary_betas = spy_on_task(monkeypatch, "stationary", raise_interrupt)
    for _ in range(5):
        with pytest.raises(KeyboardInterrupt):
            jobs.run(write_job("beta = [1, 2, 3, 4]"), "out")
    assert stationary_betas == [1, 2, 3, 4, 1, 3, 1] and jobs.status("out").done == 2


def test_slurm_array_tasks_share_a_job_directory(monkeypatch, caplog):
    path = write_job("beta = {from = 1, to = 5}")
    stationary_betas = spy_on_task(monkeypatch, "stationary")
    for name, value in {"ID": 12, "MIN": 10, "MAX": 14, "STEP": 2, "COUNT": 3}.items():
        monkeypatch.setenv(f"SLURM_ARRAY_TASK_{name}", str(value))
    assert jobs.run(path, "out").status.pending == 3
    assert "runs only part 2 of 3, 2 of the job's 5 points" in caplog.text
    assert "only when all 3 parts have run" in invoke_cli("run", path, "--out", "out").stdout
    assert jobs.run(path, "out", part="1/3").status.pending == 1
    assert jobs.run(path, "out", part="3/3").status.done == 5
    assert stationary_betas == [2, 5, 1, 4, 3]
    monkeypatch.setenv("SLURM_ARRAY_TASK_COUNT", "2")
    for part, message in ((None, "give --part"), ("0/3", "from 1 to N")):
        with pytest.raises(en.InputError, match=message):
            jobs.run(path, "out", part=part)


def test_the_last_table_written_is_complete(monkeypatch):
    def write_after_concurrent_run(path, **options):
        if Path(path).name == "results.csv":
            monkeypatch.undo()
            os.chdir(original_directory)
            runner.run("job.toml", "out", part="2/2")
        return write_atomically(path, **options)

    original_directory = Path.cwd()
    write_atomically = en.drafted
    monkeypatch.setattr(en, "drafted", write_after_concurrent_run)
    jobs.run(write_job(), "out", part="1/2")
    assert set(pd.read_csv("out/results.csv").status) == {"done"}


def test_each_work_queue_index_is_claimed_once(tmp_path):
    queues = [WorkQueue(tmp_path) for _ in range(30)]
    queue_indices = np.random.default_rng(0).integers(30, size=300)
    assert [queues[index].claim_next_index() for index in queue_indices] == list(range(300))
    queues[0].close()
    assert queues[1].claim_next_index() is None
