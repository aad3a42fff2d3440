"""The MPI communicator of a calculation. A single process does not initialise MPI."""

import hashlib
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from ..arrays import Floats, move_to_host
from ..errors import Error, InputError, LaunchError
from .cgroups import limit_blas_to_cpu_quota
from .launcher import launched_rank, launched_size

REAL_PETSC_HINT = "install one with `conda install -c conda-forge 'petsc=*=real*' slepc4py`"


@dataclass(frozen=True)
class Communicator:
    """The ranks that share a calculation, and the device on which each computes.

    Methods are collective unless they state otherwise. Reductions return host values.

    Attributes
    ----------
    comm
        An mpi4py communicator, or None for this process alone.
    device
        ``"cpu"`` or ``"cuda"``.
    """

    comm: Any = None
    device: str = "cpu"

    @property
    def xp(self) -> Any:
        """The array namespace of `device`: NumPy or CuPy."""
        return np if self.device == "cpu" else sys.modules["cupy"]

    @property
    def size(self) -> int:
        return 1 if self.comm is None else self.comm.size

    @property
    def rank(self) -> int:
        return 0 if self.comm is None else self.comm.rank

    def get_ownership_range(self, item_count: int, rank: int | None = None) -> range:
        """Return the items that `rank`, by default this one, owns. Not collective."""
        rank = self.rank if rank is None else rank
        return range(item_count * rank // self.size, item_count * (rank + 1) // self.size)

    def get_local_rows(self, replicated: Any) -> Any:
        """Return this rank's rows of a replicated array. Not collective."""
        rows = self.get_ownership_range(replicated.shape[0])
        return replicated[rows.start : rows.stop]

    def allgather_object(self, value: Any) -> list[Any]:
        """Return every rank's `value`, a small Python object."""
        return [value] if self.size == 1 else self.comm.allgather(value)

    def allgather_large(self, value: Any) -> list[Any]:
        """As `allgather_object`, for pickles that may exceed MPI's 2 GiB limit on a message."""
        if self.size == 1:
            return [value]
        from mpi4py.util import pkl5

        return pkl5.Intracomm(self.comm).allgather(value)

    def sum(self, values: Any) -> Any:
        """Return the entrywise sum over the ranks."""
        return self._allreduce(values, "SUM")

    def max(self, values: Any) -> Any:
        """Return the entrywise maximum over the ranks."""
        return self._allreduce(values, "MAX")

    def logsumexp(self, log_values: Floats) -> Floats:
        """Return the entrywise log Σ exp over the ranks."""
        log_values = move_to_host(log_values)
        if self.size == 1:
            return log_values
        shifts = np.maximum(self.max(log_values), -1e300)
        with np.errstate(divide="ignore"):
            return shifts + np.log(self.sum(np.exp(log_values - shifts)))

    def max_entry(self, vector: Any) -> float:
        """Return the largest entry of a distributed vector."""
        # A rank without entries must reduce the same dtype as the others.
        return float(self.max(float(vector.max()) if vector.size else -np.inf))

    def logsumexp_entries(self, log_vector: Floats) -> float:
        """Return log Σ exp over the entries of a distributed vector."""
        shift = self.max_entry(log_vector)
        return shift + float(np.log(self.sum(np.exp(log_vector - shift).sum())))

    def synchronize_errors(self) -> AbstractContextManager[None]:
        """Raise on all ranks an `Error` that the body raises on any. It must not communicate."""
        return nullcontext() if self.size == 1 else self._broadcast_errors()

    def check_same(self, description: str, *values: Any) -> None:
        """Raise `LaunchError`, which names `description`, unless all ranks hold equal `values`."""
        if self.size == 1:
            return
        digest = hashlib.sha256()
        for value in values:
            digest.update(
                value.tobytes() if isinstance(value, np.ndarray) else repr(value).encode()
            )
        digests = self.allgather_object(digest.digest())
        for rank, rank_digest in enumerate(digests):
            if rank_digest != digests[0]:
                raise LaunchError(
                    f"ranks 0 and {rank} hold different {description}; use the same random seed "
                    "on all ranks, or pass comm=MPI.COMM_SELF for independent solves"
                )

    @contextmanager
    def _broadcast_errors(self) -> Iterator[None]:
        local_error = None
        try:
            yield
        except Error as error:
            local_error = error
        for rank_error in self.allgather_object(local_error):
            if rank_error is not None:
                raise local_error or rank_error

    def _allreduce(self, values: Any, operation: str) -> Any:
        values = move_to_host(values)
        if self.size == 1:
            return values
        from mpi4py import MPI

        result = np.array(values, order="C")
        self.comm.Allreduce(MPI.IN_PLACE, result, getattr(MPI, operation))
        return result[()]


def ranks_of(comm: Any = None) -> Communicator:
    """Return the ranks of a communicator, as an object with the attributes `rank` and `size`.

    Parameters
    ----------
    comm
        An mpi4py or petsc4py communicator; by default all the ranks that the launcher started.
    """
    limit_blas_to_cpu_quota()  # Every calculation begins here.
    if isinstance(comm, Communicator):
        return Communicator(comm.comm)
    if comm is None:
        comm = _get_world()
    elif hasattr(comm, "tompi4py"):
        comm = comm.tompi4py()
    elif not hasattr(comm, "Allreduce"):
        raise InputError(f"comm must be an mpi4py communicator, not {type(comm).__name__}")
    if comm is not None and comm.size > 1:
        _abort_on_uncaught_errors()
    return Communicator(comm)


def create_missing_dependency_error(rank_count: int | None, packages: str) -> LaunchError:
    """Return the error for a run on `rank_count` ranks without the required `packages`."""
    return LaunchError(
        f"running on {rank_count} ranks needs {packages}; install them with `conda install -c "
        "conda-forge mpi4py slepc4py`, or compile them with pip (the extra petsc), or run without "
        "the launcher"
    )


def _get_world() -> Any:
    launched_count = launched_size()
    if launched_count is None and "mpi4py.MPI" not in sys.modules:
        return None
    launched_count = max(launched_count, launched_rank() + 1) if launched_count else 1
    try:
        from mpi4py import MPI
    except ImportError, RuntimeError:  # The second if mpi4py finds no MPI library.
        if launched_count > 1:
            packages = "mpi4py with an MPI library, petsc4py and slepc4py"
            raise create_missing_dependency_error(launched_count, packages) from None
        return None

    if launched_count > 1 and MPI.COMM_WORLD.size == 1:
        raise LaunchError(
            f"the launcher started {launched_count} processes, but MPI sees each alone; use the "
            "mpiexec that belongs to mpi4py's MPI library, or srun --mpi=pmix"
        )
    return MPI.COMM_WORLD


@cache
def _abort_on_uncaught_errors() -> None:
    """A rank that only exits would leave the others in a deadlock."""
    from mpi4py import MPI

    previous_hook = sys.excepthook

    def report_and_abort(*exception_info: Any) -> None:
        try:
            previous_hook(*exception_info)
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            MPI.COMM_WORLD.Abort(1)

    sys.excepthook = report_and_abort
