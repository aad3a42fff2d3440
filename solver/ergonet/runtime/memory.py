"""Check that a calculation fits in memory, before it allocates any."""

import math
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from ..errors import TooLarge
from .cgroups import list_cgroups, read_cgroup_file
from .communicator import Communicator

_MIN_CHECKED_BYTES = 2**26
# By cgroup version: the file with the limit, and the keys of unreclaimable memory in memory.stat.
_CGROUP_ACCOUNTING = {
    2: ("memory.max", ("anon", "shmem")),
    1: ("memory.limit_in_bytes", ("total_rss", "total_shmem")),
}
_memory_limits = [math.inf]


@contextmanager
def limit_memory_per_rank(comm: Communicator) -> Iterator[None]:
    """Limit each rank to its fraction of the available memory, in any subgroup. Collective."""
    _memory_limits.append(_get_available_bytes_per_rank(comm))
    try:
        yield
    finally:
        _memory_limits.pop()


def check_memory(comm: Communicator, required_bytes: float, operation: str, hint: str) -> None:
    """Raise `TooLarge` on all ranks if `required_bytes` exceeds any rank's available memory.

    Collective. The message starts with `operation` and ends with `hint`.
    """
    if comm.max(float(required_bytes)) < _MIN_CHECKED_BYTES:
        return
    available_bytes = min(
        _get_available_bytes_per_rank(comm), _get_rlimit_available_bytes(), *_memory_limits
    )
    requests = comm.allgather_object((required_bytes, available_bytes))
    for rank, (required, available) in enumerate(requests):
        if required > available:
            location = f" on rank {rank}" if comm.size > 1 else ""
            raise TooLarge(
                f"{operation} requires {required / 1e9:.3g} GB of memory{location}, "
                f"but {max(available, 0) / 1e9:.3g} GB is available; {hint}"
            )


def _get_available_bytes_per_rank(comm: Communicator) -> float:
    host = socket.gethostname()
    return _get_host_available_bytes() / comm.allgather_object(host).count(host)


def _get_host_available_bytes() -> float:
    """Containers and batch jobs are limited by their control groups, which psutil ignores."""
    available_bytes = psutil.virtual_memory().available
    for version, directory in list_cgroups("memory"):
        limit_file, usage_keys = _CGROUP_ACCOUNTING[version]
        limit = read_cgroup_file(directory / limit_file).strip()
        if limit.isdecimal():
            usage = dict(map(str.split, read_cgroup_file(directory / "memory.stat").splitlines()))
            used_bytes = sum(int(usage.get(key, 0)) for key in usage_keys)
            if used_bytes == 0:
                used_bytes = psutil.Process().memory_info().rss
            available_bytes = min(available_bytes, int(limit) - used_bytes)
    return available_bytes


def _get_rlimit_available_bytes() -> float:
    """Return the bytes left under ``ulimit -v`` and ``ulimit -d``, where they are enforced."""
    process = psutil.Process()
    available_bytes = math.inf
    if hasattr(process, "rlimit"):
        usage = process.memory_info()
        for resource, field in ((psutil.RLIMIT_AS, "vms"), (psutil.RLIMIT_DATA, "data")):
            soft_limit, _ = process.rlimit(resource)
            if soft_limit != psutil.RLIM_INFINITY:
                available_bytes = min(available_bytes, soft_limit - getattr(usage, field, 0))
    return available_bytes
