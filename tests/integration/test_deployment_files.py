"""Fast deployment checks: the batch scripts parse, and cache directories are private."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from ergonet.runtime import cache_directories
from paths import REPOSITORY_ROOT

UNCREATABLE_DIRECTORY = os.devnull + "/directory"  # Even for root.


@pytest.mark.parametrize(
    "script", sorted(REPOSITORY_ROOT.glob("jobs/examples/*.sbatch")), ids=lambda p: p.name
)
def test_a_slurm_script_parses_and_its_signal_matches_its_launcher(script):
    subprocess.run(["bash", "-n", script], check=True)
    text = script.read_text()
    (batch_only_prefix,) = re.findall(r"^#SBATCH --signal=(B:)?USR1@\d+$", text, re.MULTILINE)
    assert ("\ntrap " if batch_only_prefix else "\nsrun --mpi=pmix ") in text


@pytest.fixture
def private_directory(tmp_path, monkeypatch):
    """Emulate the container image, with no home. Return the expected private cache directory."""
    (tmp_path / "kernels/linalg").mkdir(parents=True)
    (tmp_path / "kernels/linalg/kernel.nbi").write_text("compiled")
    variables = {
        "HOME": UNCREATABLE_DIRECTORY,
        "TMPDIR": tmp_path,
        "ERGONET_KERNELS": tmp_path / "kernels",
    }
    monkeypatch.setattr(os, "environ", {name: str(value) for name, value in variables.items()})
    monkeypatch.delitem(sys.modules, "numba", raising=False)
    (tmp_path / "other").mkdir()
    monkeypatch.setattr(cache_directories, "_TEMPORARY_ROOTS", [tmp_path / "other"])
    return tmp_path / f"ergonet-cache-{os.geteuid()}"


def test_precompiled_kernels_are_copied_to_a_private_directory(private_directory):
    cache_directories.configure_cache_directories()
    cache = Path(os.environ["NUMBA_CACHE_DIR"])
    assert (cache / "linalg/kernel.nbi").read_text() == "compiled"
    assert list(private_directory.iterdir()) == [cache]
    assert private_directory.stat().st_mode & 0o777 == 0o700
    assert Path(os.environ["MPLCONFIGDIR"]).parent == private_directory
    assert Path(os.environ["CUPY_CACHE_DIR"]).parent == private_directory


def test_writable_cache_directories_are_unchanged(private_directory, tmp_path):
    os.environ |= {"NUMBA_CACHE_DIR": str(tmp_path / "custom"), "HOME": str(tmp_path)}
    original_environment = dict(os.environ)
    cache_directories.configure_cache_directories()
    assert os.environ == original_environment and not private_directory.exists()


@pytest.mark.parametrize("fault", ["world-writable", "symlink", "other owner"])
def test_a_directory_that_other_users_could_write_is_not_used(private_directory, tmp_path, fault):
    if fault == "other owner" and os.geteuid():
        pytest.skip("requires root")
    target = tmp_path / "target" if fault == "symlink" else private_directory
    target.mkdir(mode=0o700)
    if fault == "symlink":
        private_directory.symlink_to(target)
    elif fault == "world-writable":
        target.chmod(0o777)
    else:
        os.chown(target, 54321, 54321)
    os.environ["NUMBA_CACHE_DIR"] = str(private_directory / "inherited")
    cache_directories.configure_cache_directories()
    assert Path(os.environ["NUMBA_CACHE_DIR"]).parents[1] == tmp_path / "other"
    assert not list(target.iterdir())
