"""Batch jobs under mpiexec, stopped and killed. ERGONET_KILLS=20 runs the long version."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest

import ergonet_jobs as jobs
from job_support import get_point_mtimes
from paths import TESTS_DIRECTORY

RANK_SCRIPT_COMMAND = (sys.executable, TESTS_DIRECTORY / "mpi/jobs_on_ranks.py")
KILL_COUNT = int(os.environ.get("ERGONET_KILLS", 3))
MPI_LAUNCHER = ["mpiexec", "--oversubscribe", "-n", "2"]
JOB_TEMPLATE = (
    'tasks = ["stationary", "{}"]\n[network]\ngallery = "asymmetric_glass"\nthresholds = 0.1\n'
)


@pytest.fixture(autouse=True)
def write_job_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("job.toml").write_text(
        JOB_TEMPLATE.format("spectrum") + "[sweep]\nbeta = 1\nn = [11, 3, 4, 5, 6, 2]"
    )
    Path("small.toml").write_text(
        JOB_TEMPLATE.format("cycle-free") + "[sweep]\nbeta = [1, 2]\nn = [11, 3]"
    )


@pytest.mark.parametrize("ranks", [2, 3])
def test_the_table_is_independent_of_the_rank_groups(launch, ranks):
    process = launch(*RANK_SCRIPT_COMMAND, ranks=ranks)
    if ranks == 2:  # The last check raises on one rank only, which aborts the run.
        assert process.returncode == 1 and "failed alone" in process.stderr, process.stderr
        assert "only on rank 1" in jobs.collect("aborted").reason[0]
    else:
        assert process.returncode == 0, process.stderr
    jobs.run("job.toml", "serial")
    for output_directory in ("single_ranks", "sized_groups", "pairs"):
        serial_table, parallel_table = (
            pd.read_csv(f"{name}/results.csv") for name in ("serial", output_directory)
        )
        assert (parallel_table.pop("error") < 1e-8).all()
        pd.testing.assert_frame_equal(
            serial_table.drop(columns="error"), parallel_table, rtol=1e-8, atol=1e-10
        )


def get_completed_files():
    completed_names = set(jobs.collect("out").query("status == 'done'").point + ".h5")
    return {item for item in get_point_mtimes().items() if item[0] in completed_names}


@contextmanager
def start_run(launcher, new_point_count=1):
    """Start a run, yield its process after `new_point_count` more points, then kill it."""
    target_count = len(get_point_mtimes()) + new_point_count
    command = ["ergonet", "run", "job.toml", "--out", "out"]
    with psutil.Popen([*launcher, *command], stdin=subprocess.DEVNULL) as process:
        try:
            while len(get_point_mtimes()) < target_count:
                assert process.poll() is None
                time.sleep(0.002)
            yield process
        finally:
            with suppress(psutil.NoSuchProcess):
                for descendant in [*process.children(recursive=True), process]:
                    descendant.kill()


def test_a_stopped_and_killed_sweep_gives_the_uninterrupted_table():
    sweep = f"n = 5\n[sweep]\nseed = {{from = 1, to = {30 * (KILL_COUNT + 1)}}}"
    Path("job.toml").write_text(JOB_TEMPLATE.format("cycle-free") + sweep)
    with start_run(MPI_LAUNCHER) as process:
        process.send_signal(signal.SIGUSR1)
        assert process.wait(60) == 75
    assert set(pd.read_csv("out/results.csv").status) == {"done", "pending"}

    rng = np.random.default_rng(0)
    completed_files = get_completed_files()
    for kill_index in range(KILL_COUNT):
        is_killed_at_start = kill_index % 5 == 2
        launcher = MPI_LAUNCHER if kill_index % 2 else []
        with start_run(launcher, 0 if is_killed_at_start else rng.integers(1, 10)):
            time.sleep(rng.uniform(0, 0.5 if is_killed_at_start else 0.02))
        status = jobs.status("out")
        assert status.pending > 0 == status.damaged and completed_files <= get_completed_files()
        completed_files = get_completed_files()

    assert jobs.run("job.toml", "out").reused == len(completed_files)
    assert completed_files <= get_completed_files()
    jobs.run("job.toml", "uninterrupted")
    assert Path("out/results.csv").read_bytes() == Path("uninterrupted/results.csv").read_bytes()
