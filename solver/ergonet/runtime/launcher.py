"""Detect mpiexec or srun from the environment, without initialising MPI.

Importing this module also configures the cache directories and installs the kernel cache.
"""

import os

from .cache_directories import configure_cache_directories
from .numba_cache import install_kernel_cache

# A launcher's variables take precedence over those that it may inherit from a Slurm step.
_SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE", "PMI_SIZE")
_LOCAL_SIZE_VARIABLES = ("MPI_LOCALNRANKS", "PALS_LOCAL_SIZE")
_RANK_VARIABLES = (
    "OMPI_COMM_WORLD_RANK",
    "MV2_COMM_WORLD_RANK",
    "PMI_RANK",
    "PMI_ID",
    "PALS_RANKID",
    "PMIX_RANK",
    "SLURM_PROCID",
)
_LOCAL_RANK_VARIABLES = (
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MV2_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "PALS_LOCAL_RANKID",
    "SLURM_LOCALID",
)
# Set by some implementations of mpiexec, and never by srun.
_MPIEXEC_VARIABLES = (
    "OMPI_COMM_WORLD_SIZE",
    "MV2_COMM_WORLD_SIZE",
    "MPI_LOCALNRANKS",
    "PMI_ID",
    "PALS_RANKID",
)


def launched_size() -> int | None:
    """Return the number of processes that mpiexec or srun started, without initialising MPI.

    Returns
    -------
    int or None
        None outside a launcher. A lower bound if the launcher does not report the total.
    """
    if _is_in_srun_shell():
        return None
    if size := _read_first_integer(_SIZE_VARIABLES):
        return size
    if "PMI_ID" in os.environ or "PALS_RANKID" in os.environ:
        return _read_first_integer(_LOCAL_SIZE_VARIABLES) or 1
    if size := _read_first_integer(("SLURM_STEP_NUM_TASKS",)):
        return size
    return 1 if "PMIX_RANK" in os.environ else None


def launched_rank() -> int:
    """Return this process's rank according to the launcher, or 0, without initialising MPI."""
    return _read_first_integer(_RANK_VARIABLES) or 0


def get_local_rank() -> int:
    """Return this process's rank among those that the launcher started on its host."""
    local_rank = _read_first_integer(_LOCAL_RANK_VARIABLES)
    return launched_rank() if local_rank is None else local_rank


def _read_first_integer(names: tuple[str, ...]) -> int | None:
    values = (os.environ.get(name, "") for name in names)
    return next((int(value) for value in values if value.isdecimal()), None)


def _is_in_srun_shell() -> bool:
    """Return whether this is a command of an ``srun --pty`` shell, not a task of its step."""
    if "SLURM_PTY_PORT" not in os.environ or launched_rank() > 0:
        return False
    if any(name in os.environ for name in _MPIEXEC_VARIABLES):
        return False
    task_pid = _read_first_integer(("SLURM_TASK_PID",))
    if task_pid is None:
        return True
    if task_pid == os.getpid():
        return False
    import psutil

    # A nested srun inherits SLURM_PTY_PORT, but its tasks have no terminal.
    try:
        return psutil.Process(task_pid).terminal() is not None
    except psutil.Error:  # The shell has exited, or is outside this container.
        return True


def _detach_from_srun_step() -> None:
    """MPI_Init would otherwise wait for the other tasks of the shell's step."""
    for name in list(os.environ):
        if name.startswith(("PMI_", "PMIX_")) and not name.startswith("PMIX_MCA_"):
            del os.environ[name]


if _is_in_srun_shell():
    _detach_from_srun_step()

if launched_size():
    # A rank's standard output appears to be a terminal, so numba would append colour codes to it.
    os.environ.setdefault("NUMBA_DISABLE_ERROR_MESSAGE_HIGHLIGHTING", "1")

install_kernel_cache(is_enabled=configure_cache_directories())
