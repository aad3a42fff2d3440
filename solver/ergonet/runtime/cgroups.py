"""The limits of this process's Linux control groups, as set by containers and batch systems."""

import math
import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path

MEMBERSHIP_FILE = Path("/proc/self/cgroup")
MOUNT_POINT = Path("/sys/fs/cgroup")
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


def list_cgroups(controller: str) -> Iterator[tuple[int, Path]]:
    """Yield the version, 1 or 2, and the directory of each enclosing group, innermost first."""
    for line in read_cgroup_file(MEMBERSHIP_FILE).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            for group in (Path(path), *Path(path).parents):
                yield 1 if controllers else 2, Path(f"{MOUNT_POINT}/{controllers}{group}")


def read_cgroup_file(path: Path) -> str:
    """Return the file's text, or an empty string if the system has no such file."""
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


@cache
def read_cpu_quotas() -> dict[int, int]:
    """Return the CPU quota, rounded up to an integer core count, of each limited group by inode.

    Separate containers see their own groups under the same path, but not the same inode.
    """
    quotas = {}
    for version, directory in list_cgroups("cpu"):
        names = ["cpu.max"] if version == 2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        values = " ".join(read_cgroup_file(directory / name) for name in names).split()
        if len(values) == 2 and values[0].isdecimal():
            quotas[directory.stat().st_ino] = math.ceil(int(values[0]) / int(values[1]))
    return quotas


@cache
def limit_blas_to_cpu_quota() -> None:
    """Lower BLAS's default of one thread per core of the host, which the quota would throttle."""
    quota = min(read_cpu_quotas().values(), default=None)
    if quota is None or any(name in os.environ for name in _THREAD_VARIABLES):
        return
    if quota >= (os.process_cpu_count() or 1):
        return
    import scipy.linalg  # noqa: F401  (threadpoolctl detects only loaded libraries)
    from threadpoolctl import ThreadpoolController

    for library in ThreadpoolController().select(user_api="blas").lib_controllers:
        library.set_num_threads(min(library.num_threads, quota))
