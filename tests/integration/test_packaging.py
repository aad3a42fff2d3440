"""The wheel's contents and dependencies. tests/deployment/test_install.py installs a wheel."""

import ast
import re
import sys
import tomllib
from fnmatch import fnmatch
from importlib.metadata import packages_distributions

from paths import REPOSITORY_ROOT
from unit.jobs.test_command_line import ergonet  # noqa: F401  (a fixture)

PYPROJECT = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())
PROJECT = PYPROJECT["project"]
PACKAGES = [REPOSITORY_ROOT / "solver/ergonet", REPOSITORY_ROOT / "jobs/ergonet_jobs"]


def get_package_names(requirements):
    return {
        re.match(r"[\w-]+", requirement)[0].lower().replace("_", "-")
        for requirement in requirements
    }


def test_the_wheel_includes_every_package_file():
    patterns = ["*.py", *PYPROJECT["tool"]["setuptools"]["package-data"]["*"]]
    for package in PACKAGES:
        assert (package / "py.typed").exists()
        for path in package.rglob("*"):
            if path.is_file() and "__pycache__" not in path.parts:
                assert any(fnmatch(path.name, pattern) for pattern in patterns), path


def test_every_import_is_a_declared_dependency_and_mpi_is_optional():
    imported_modules = set()
    for path in (path for package in PACKAGES for path in package.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported_modules |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported_modules.add(node.module.partition(".")[0])
    extras = PROJECT["optional-dependencies"]
    required = get_package_names(PROJECT["dependencies"])
    optional = get_package_names(extras["mpi"] + extras["petsc"])
    assert {"mpi4py", "petsc4py", "slepc4py"} <= optional - required
    providers = packages_distributions()
    # llvmlite is a dependency of numba.
    for module in imported_modules - sys.stdlib_module_names - {"ergonet", "llvmlite"}:
        assert get_package_names(providers.get(module, [module])) & (required | optional), module


def test_the_version_and_the_licence_agree_everywhere(ergonet):  # noqa: F811
    assert ergonet("--version")[:2] == (0, f"ergonet {PROJECT['version']}\n")
    citation = (REPOSITORY_ROOT / "CITATION.cff").read_text().splitlines()
    assert {f"version: {PROJECT['version']}", f"license: {PROJECT['license']}"} <= set(citation)
    assert (REPOSITORY_ROOT / "LICENSE").read_text().startswith(PROJECT["license"])
