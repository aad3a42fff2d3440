"""Plain pip, in a new environment outside the checkout, with no MPI, PETSc or compiler."""

import json
import shutil
import sys
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pytest

import ergonet as en
from support import PYTEST_MARKERS, REPOSITORY_ROOT, run_command

pytestmark = PYTEST_MARKERS


def create_repository():
    """Return a new repository with the files of the working tree that git does not ignore."""
    listing = run_command("git", "-C", REPOSITORY_ROOT, "ls-files", "-co", "--exclude-standard")
    for name in listing.splitlines():
        if (REPOSITORY_ROOT / name).exists():
            destination = Path("source", name)
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPOSITORY_ROOT / name, destination)
    author = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for arguments in (["init"], ["add", "."], [*author, "commit", "--message=test"]):
        run_command("git", "-C", "source", *arguments)
    return Path("source").absolute()


def build_wheel(source):
    run_command("venv/bin/pip", "wheel", "--no-deps", "--wheel-dir=dist", source)
    (wheel_path,) = Path("dist").glob("ergonet-*-py3-none-any.whl")
    file_names = {Path(name).name for name in ZipFile(wheel_path).namelist()}
    assert {"LICENSE", "py.typed", "__init__.pyi", "report.html"} <= file_names
    return wheel_path


@pytest.mark.parametrize(
    "get_requirement", [build_wheel, lambda path: f"git+{path.as_uri()}"], ids=["wheel", "git"]
)
def test_pip_installs_a_working_command(get_requirement):
    run_command(sys.executable, "-m", "venv", "venv")
    requirement = get_requirement(create_repository())
    run_command("venv/bin/pip", "install", "--only-binary=:all:", requirement, timeout=900)
    shutil.rmtree("source")
    assert "4py" not in run_command("venv/bin/pip", "list")
    clean_environment = "env", "--unset=PYTHONPATH", f"PATH={Path('venv/bin').absolute()}"

    def run_ergonet(*arguments, launcher=(), exit_code=0):
        return run_command(
            *launcher, *clean_environment, "ergonet", *arguments, exit_code=exit_code, timeout=600
        )

    network = en.gallery.asymmetric_glass(11, beta=2, thresholds=0.1)
    np.save("w.npy", network.weights)
    solve_arguments = "solve", "w.npy", "--beta=2", "--thresholds=0.1", "--quiet"
    output = run_ergonet(*solve_arguments, "--json", "--out=r.h5", "--plot=r.svg")
    summary = json.loads(output)["stationary"]
    assert (summary["method"], summary["solver"]) == ("factored", "scipy")
    expected = en.stationary(network, method="direct")
    np.testing.assert_allclose(summary["mean"], expected.mean, atol=1e-8)

    run_ergonet("run", "job.toml", "--out=out")
    run_ergonet("report", "out")
    assert "data:image/svg+xml" in Path("out/report.html").read_text()
    assert "pip install pyarrow" in run_ergonet("collect", "out", "--parquet", exit_code=1)
    output = run_ergonet(
        *solve_arguments, launcher=["mpiexec", "--oversubscribe", "-n", "3"], exit_code=1
    )
    assert output.count("ergonet:") == 1 and "needs mpi4py" in output
