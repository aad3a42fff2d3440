"""Thread pools for blocked kernels. Threaded BLAS gains nothing on blocks that fit in cache."""

import os
import socket
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from .cgroups import read_cpu_quotas
from .communicator import Communicator

_MIN_THREADED_FLOPS = 2e7
_MIN_INTERRUPTIBLE_FLOPS = 1e9


def get_threads_per_rank(comm: Communicator) -> int:
    """Return OMP_NUM_THREADS, or else this rank's fraction of the cores and quota. Collective."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = os.sched_getaffinity(0) if has_affinity else set(range(os.cpu_count() or 1))
    host = socket.gethostname()
    quotas = read_cpu_quotas()
    resources = comm.allgather_object((host, cores, quotas))
    local_ranks = [resource for resource in resources if resource[0] == host]
    requested = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
    if requested.isdecimal() and int(requested) > 0:
        return min(int(requested), len(cores))
    sharing_rank_count = sum(1 for _, rank_cores, _ in local_ranks if cores & rank_cores)
    thread_count = len(cores) // sharing_rank_count
    for group, quota in quotas.items():
        member_count = sum(1 for _, _, rank_quotas in local_ranks if group in rank_quotas)
        thread_count = min(thread_count, quota // member_count)
    return max(1, thread_count)


@contextmanager
def limit_blas_to_one_thread() -> Iterator[None]:
    """Run BLAS in the calling thread; its idle workers would busy-wait on a pool's cores."""
    with _get_library_controller().limit(limits=1):
        yield


@dataclass(frozen=True)
class ThreadPool:
    """The worker threads of one rank.

    Attributes
    ----------
    size
        The number of threads.
    is_inline
        Whether all tasks run in the calling thread.
    uses_calling_thread
        Whether the caller runs the first task. That saves waking a thread, but delays Ctrl-C.
    """

    size: int
    is_inline: bool
    uses_calling_thread: bool = False

    @classmethod
    def create_for_flops(cls, comm: Communicator, flops: float) -> ThreadPool:
        """Return a pool for `map` calls of about `flops` operations. Collective."""
        thread_count = get_threads_per_rank(comm)
        is_inline = flops < _MIN_THREADED_FLOPS
        return cls(1 if is_inline else thread_count, is_inline, flops < _MIN_INTERRUPTIBLE_FLOPS)

    def map(self, function: Callable[[Any, Any], Any], tasks: Sequence[Any]) -> list[Any]:
        """Return ``function(task, stop_flag)`` for each task.

        In a long call the caller only waits, so it receives Ctrl-C. ``stop_flag[0]`` then becomes
        true, and `function` should return early.
        """
        stop_flag = np.zeros(1, dtype=np.bool_)
        if self.is_inline:
            return [function(task, stop_flag) for task in tasks]
        try:
            executor = _get_executor(self.size, os.getpid())
            inline_count = 1 if self.uses_calling_thread and len(tasks) <= self.size else 0
            futures = [executor.submit(function, task, stop_flag) for task in tasks[inline_count:]]
            inline_results = [function(task, stop_flag) for task in tasks[:inline_count]]
            return inline_results + [future.result() for future in futures]
        finally:
            stop_flag[0] = True


@cache
def _get_library_controller() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401  (threadpoolctl detects only loaded libraries)

    return ThreadpoolController()


@cache
def _get_executor(thread_count: int, process_id: int) -> ThreadPoolExecutor:
    """`process_id` is part of the cache key, because threads do not survive a fork."""
    # OpenMP's limit is thread-local, so each worker sets it.
    openmp = _get_library_controller().select(user_api="openmp")
    return ThreadPoolExecutor(thread_count, "ergonet", initializer=lambda: openmp.limit(limits=1))
