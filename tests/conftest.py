import os
import subprocess
import sys
from pathlib import Path

import pytest

REPOSITORY_ROOT = Path(__file__).parents[1]
IMPORT_PATH = os.pathsep.join(
    str(REPOSITORY_ROOT / name) for name in ("solver", "jobs", "tests", "tests/support")
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "launch" in item.fixturenames or item.path.name == "test_jobs_parallel.py":
            item.add_marker("launches")


@pytest.fixture(params=["slepc", "scipy"])
def solver(request, monkeypatch):
    """Run a test with SLEPc, and again as if it were not installed."""
    if request.param == "scipy":
        monkeypatch.setitem(sys.modules, "slepc4py", None)
    return request.param


@pytest.fixture
def write(tmp_path):
    """Return a function that writes text or bytes to a file in `tmp_path`, and returns its path."""

    def write_file(text, name="net.csv"):
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return tmp_path / name

    return write_file


@pytest.fixture
def launch(tmp_path):
    """Return a function that runs a command in `tmp_path`, under mpiexec if `ranks` is given."""

    def run_command(*command, ranks=None, **variables):
        launcher = ["mpiexec", "--oversubscribe", "-n", str(ranks)] if ranks else []
        environment = dict(os.environ) | {"PYTHONPATH": IMPORT_PATH} | variables
        return subprocess.run(
            ["timeout", "--kill-after=5", "150", *launcher, *map(str, command)],
            cwd=tmp_path,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )

    return run_command
