"""./run with a stub for micromamba: a working environment is never deleted."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from paths import REPOSITORY_ROOT

MICROMAMBA_STUB = """#!/bin/sh
[ -z "$FAIL_BUILD" ] || exit 1
mkdir -p "$5/bin" && printf '#!/bin/sh\\necho "$0"\\n' > "$5/bin/python" && chmod +x "$5/bin/python"
"""


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    directory = tmp_path / "checkout"
    directory.mkdir()
    for name in ("run", "environment.yml", "pyproject.toml"):
        shutil.copy(REPOSITORY_ROOT / name, directory)
    (tmp_path / "micromamba").write_text(MICROMAMBA_STUB)
    (tmp_path / "micromamba").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    return directory


def get_interpreter(script):
    return Path(subprocess.check_output([script, "python"], text=True).strip())


def change_requirements(checkout):
    with (checkout / "environment.yml").open("a") as stream:
        stream.write("# changed\n")


@pytest.mark.parametrize("target", ["", "run"])
def test_a_symbolic_link_reuses_the_environment(checkout, tmp_path, monkeypatch, target):
    expected = get_interpreter(checkout / "run")
    link = tmp_path / "link"
    link.symlink_to(checkout / target)
    monkeypatch.setenv("FAIL_BUILD", "1")
    assert get_interpreter(link if target else link / "run") == expected


def test_a_rebuild_keeps_the_previous_environment(checkout):
    previous = get_interpreter(checkout / "run")
    change_requirements(checkout)
    current = get_interpreter(checkout / "run")
    assert current != previous and previous.exists()
    assert (checkout / ".conda/bin/python").resolve() == current


def test_a_failed_rebuild_leaves_the_previous_environment_linked(checkout, monkeypatch):
    previous = get_interpreter(checkout / "run")
    change_requirements(checkout)
    monkeypatch.setenv("FAIL_BUILD", "1")
    with pytest.raises(subprocess.CalledProcessError):
        get_interpreter(checkout / "run")
    assert (checkout / ".conda/bin/python").resolve(strict=True) == previous


def test_a_directory_named_conda_is_moved_and_not_deleted(checkout):
    (checkout / ".conda").mkdir()
    (checkout / ".conda/marker").touch()
    assert get_interpreter(checkout / "run") == (checkout / ".conda/bin/python").resolve()
    assert len(list(checkout.glob(".environments/previous-*/.conda/marker"))) == 1


def test_every_file_names_the_same_python_version():
    version = (REPOSITORY_ROOT / ".python-version").read_text().strip()
    assert f"- python {version}.*" in (REPOSITORY_ROOT / "environment.yml").read_text()
    assert f'requires-python = ">={version},' in (REPOSITORY_ROOT / "pyproject.toml").read_text()
    assert f"python{version} -m venv" in (REPOSITORY_ROOT / "README.md").read_text()
