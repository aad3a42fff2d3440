"""A few eigenpairs of a large real matrix: by SLEPc or SciPy on the CPU, by CuPy on a GPU."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from ..arrays import Complexes
from ..errors import LaunchError
from ..runtime.communicator import REAL_PETSC_HINT, Communicator, create_missing_dependency_error
from .eigenproblem import Eigenproblem, compute_sort_key


def get_solver_name(comm: Communicator) -> str:
    """Return the name of the library that `compute_eigenpairs` uses."""
    if comm.device == "cuda":
        return "cupy"
    if not (find_spec("slepc4py") and find_spec("mpi4py")):
        if comm.size > 1:
            raise create_missing_dependency_error(comm.size, "petsc4py and slepc4py")
        return "scipy"
    if _has_real_double_scalars():
        return "slepc"
    if comm.size > 1:
        raise LaunchError(
            f"running on {comm.size} ranks requires a PETSc with real double-precision scalars, "
            f"unlike this build; {REAL_PETSC_HINT}, or run without the launcher"
        )
    return "scipy"


@cache
def _has_real_double_scalars() -> bool:
    """Read PETSc's build configuration, as loading the library takes longer than a small solve."""
    import petsc4py

    config = petsc4py.get_config()
    header = Path(config["PETSC_DIR"], config["PETSC_ARCH"], "include", "petscconf.h")
    if not header.is_file():  # The module `slepc` checks the loaded library.
        return True
    macros = header.read_bytes().split()
    return b"PETSC_USE_REAL_DOUBLE" in macros and b"PETSC_USE_COMPLEX" not in macros


def compute_eigenpairs(problem: Eigenproblem) -> tuple[Complexes, Complexes]:
    """Return the converged eigenvalues, sorted by `problem.which`, and their vectors as rows.

    There may be fewer than `problem.count`, or none. Collective.
    """
    name = get_solver_name(problem.layout.comm)
    if name == "cupy":
        from .krylov_schur import solve
    elif name == "slepc":
        from .slepc import solve
    else:
        from .arpack import solve
    values, vectors = solve(problem)
    order = np.argsort(compute_sort_key(values, problem.which), kind="stable")
    return values[order], vectors[order]
