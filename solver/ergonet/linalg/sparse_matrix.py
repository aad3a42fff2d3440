"""An assembled sparse square matrix, distributed by rows: PETSc's AIJ, or else SciPy's CSR."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..arrays import Floats
from ..runtime.communicator import Communicator
from .eigensolvers import get_solver_name

MAX_INDEX = 2**31 - 1  # The limit on the row count, and on the entry count per rank.


@dataclass(frozen=True)
class SparseProducts:
    """x·A and A·v, on distributed vectors. Both are collective."""

    rmatvec: Callable[[Floats], Floats]
    matvec: Callable[[Floats], Floats]


@contextmanager
def assemble_sparse_matrix(rows: Any, comm: Communicator) -> Iterator[SparseProducts]:
    """Assemble each rank's `rows`, a CSR array with sorted 32-bit indices. Collective."""
    if get_solver_name(comm) == "scipy":
        yield SparseProducts(rows.T.dot, rows.dot)
        return
    from .slepc import MPI, PETSc

    mpi_comm: Any = comm.comm or MPI.COMM_SELF
    with ExitStack() as cleanup:
        csr = rows.indptr, rows.indices, rows.data
        matrix = PETSc.Mat().createAIJ((rows.shape, rows.shape), csr=csr, comm=mpi_comm)
        operand, result = matrix.createVecRight(), matrix.createVecRight()
        for petsc_object in (matrix, operand, result):
            cleanup.callback(petsc_object.destroy)

        def compute_product(multiply: Any, vector: Floats) -> Floats:
            operand.array_w[:] = vector
            multiply(operand, result)
            return result.array_r.astype(float)

        rmatvec = partial(compute_product, matrix.multTranspose)
        yield SparseProducts(rmatvec, partial(compute_product, matrix.mult))
