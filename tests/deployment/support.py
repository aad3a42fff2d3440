"""Helpers for the deployment tests, which run as root, by ``./run test -m deployment``."""

import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import pandas as pd
import pytest

import ergonet as en
import ergonet_jobs as jobs

REPOSITORY_ROOT = Path(__file__).parents[2]
PYTEST_MARKERS = [pytest.mark.deployment, pytest.mark.timeout(1800)]
HOST_TMP_VOLUME = f"--volume={tempfile.gettempdir()}:{tempfile.gettempdir()}"
JOB_TEXT = """tasks = ["stationary", "spectrum"]
[network]
gallery = "asymmetric_glass"
thresholds = 0.1
beta = 2
[sweep]
n = [4, 6, 9]
"""


def require_tools(*tools):
    if os.geteuid():
        pytest.skip("requires root")
    for tool in tools:
        if not shutil.which(tool):
            pytest.skip(f"{tool} is not installed")


def run_command(*command, exit_code=0, timeout=200, **options):
    """Run a command and return its output. Assert its `exit_code`, unless that is None."""
    process = subprocess.run(
        ["timeout", "--kill-after=5", str(timeout), *map(str, command)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        **options,
    )
    assert exit_code in (None, process.returncode), process.stdout
    return process.stdout.strip()


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"timed out after {timeout} s"
        time.sleep(0.2)


def get_task_rank_counts(output_directory):
    """Return the sizes of the communicators that solved the stored points."""
    metadata_records = map(en.read_seal, Path(output_directory).glob("points/*.h5"))
    return {task["ranks"] for metadata in metadata_records for task in metadata["tasks"].values()}


def assert_table_matches_serial_run(job_path, output_directory):
    """Compare the results table with that of the same job in this process."""
    jobs.run(job_path, "serial")
    expected, actual = (pd.read_csv(f"{name}/results.csv") for name in ("serial", output_directory))
    assert set(actual.status) == {"done"} and (actual.pop("error") < 1e-8).all()
    pd.testing.assert_frame_equal(expected.drop(columns="error"), actual, rtol=1e-6, atol=1e-9)
