"""Groups of ranks that solve independent problems concurrently."""

import math
import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from threadpoolctl import threadpool_limits

from .communicator import Communicator
from .memory import limit_memory_per_rank
from .threads import get_threads_per_rank

_POLL_INTERVAL_SECONDS = 0.002


@dataclass(frozen=True)
class Crew:
    """The group of ranks that this process belongs to, from `crews`.

    Attributes
    ----------
    ranks
        The group's ranks, as from `ranks_of`. Pass ``ranks.comm`` as `comm` to solve on them.
    """

    ranks: Communicator
    _control_comm: Any = None  # Remains usable after an exception interrupts a collective call.

    def wait_for_ranks(self, timeout: float | None = None) -> bool:
        """Wait at a barrier for all ranks of the group. Collective.

        Parameters
        ----------
        timeout
            The maximum wait in seconds; unlimited by default.

        Returns
        -------
        bool
            False if the timeout expired.
        """
        if self.ranks.size == 1:
            return True
        request = self._control_comm.Ibarrier()
        if timeout is None:
            request.Wait()
            return True
        return _wait_for_request(request, timeout)

    def abort(self) -> None:
        """Terminate every process of the job; for a group that is deadlocked."""
        sys.stdout.flush()
        sys.stderr.flush()
        self._control_comm.Abort(1)


@contextmanager
def crews(world: Communicator, size: int) -> Iterator[Crew]:
    """Split ranks into groups that solve independent problems. Collective.

    Within the context each rank is limited to its fraction of the host's cores and memory, which a
    solver cannot infer from its group alone. Exiting the context waits for all groups.

    Parameters
    ----------
    world
        The ranks to split, from `ranks_of`.
    size
        The minimum number of consecutive ranks per group. There are as many groups as possible,
        and at least one.

    Yields
    ------
    Crew
        This rank's group.
    """
    if world.size == 1:
        yield Crew(world)
        return
    group_count = max(1, world.size // size)
    group_comm = world.comm.Split(world.rank * group_count // world.size)
    control_comm = group_comm.Dup()
    with limit_memory_per_rank(world), _limit_threads(get_threads_per_rank(world)):
        yield Crew(Communicator(group_comm), control_comm)
    _wait_for_request(world.comm.Ibarrier(), math.inf)
    control_comm.Free()
    group_comm.Free()


def _wait_for_request(request: Any, timeout: float) -> bool:
    """Return True if the MPI `request` completes within `timeout` seconds.

    Polls with `Test`, because `Wait` busy-waits on a core that another rank may need.
    """
    deadline = time.monotonic() + timeout
    while not request.Test():
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_INTERVAL_SECONDS)
    return True


@contextmanager
def _limit_threads(thread_count: int) -> Iterator[None]:
    """threadpoolctl limits loaded libraries; the variable limits later ones and `ThreadPool`."""
    variable = "OMP_NUM_THREADS"
    with ExitStack() as cleanup:
        if variable in os.environ:
            cleanup.callback(os.environ.__setitem__, variable, os.environ[variable])
        else:
            cleanup.callback(os.environ.pop, variable)
        os.environ[variable] = str(thread_count)
        cleanup.enter_context(threadpool_limits(thread_count))
        yield
