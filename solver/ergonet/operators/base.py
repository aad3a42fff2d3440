"""The interface between the solvers and a transition matrix P, whose rows are source states.

States are numbered from 0 to ``size − 1``; they need not be the 2^N states of the units. Vectors
are distributed by the operator's `layout`. Arrays with an entry for each aggregate are on the
host. Operators are immutable apart from caches, and all their methods are collective.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..arrays import Floats, Integers
from ..linalg.arithmetic import Arithmetic
from ..linalg.partition import Partition
from ..linalg.vector import VectorLayout
from ..model.network import Network
from ..runtime.communicator import Communicator
from .state_spaces import IndexedStateSpace, StateSpace

SINGLE_PRECISION_ERROR = 1e-6
SINGLE_PRECISION_FLOOR = 1e-30
# Noise is low if some state's log exit probability, per update of every unit, is below this.
LOG_METASTABLE_EXIT = float(np.log(0.25))


@dataclass(frozen=True, eq=False)
class PartitionedResult:
    """The products x_g·P, where x_g is the restriction of a vector x to the aggregate g.

    Attributes
    ----------
    coarse_matrix
        At ``[g, h]``, the sum of x_g·P over the aggregate h. Replicated on all ranks.
    combine_blocks
        Maps a weight w_g for each aggregate to the distributed vector Σ w_g x_g·P.
    """

    coarse_matrix: Floats
    combine_blocks: Callable[[Floats], Floats]


PartitionedProduct = Callable[[Floats], PartitionedResult]  # A result is valid until the next call.


@dataclass(frozen=True, eq=False)
class DominantTransitions:
    """The splitting P = D + R, where D has one entry of each row. All vectors are distributed.

    Attributes
    ----------
    targets
        The column of each row's entry, or None if D is the diagonal. Then only derived operators
        read `log_probability`.
    log_probability
        The logarithm of that entry.
    log_remainder
        The logarithm of each row sum of R, computed without subtraction.
    """

    targets: Integers | None
    log_probability: Floats
    log_remainder: Floats


@dataclass(frozen=True)
class CostModel:
    """The relative costs of an operator's products, from which the solver takes its parameters.

    Attributes
    ----------
    free_aggregate_count, cheap_aggregate_count, max_aggregate_count
        How many aggregates a partitioned product takes at negligible cost, at moderate cost, and
        at all.
    aggregates_at_high_noise
        Whether aggregates reduce the solve time when no attractor is metastable.
    has_cheap_coarse_matrix
        Whether nearly all the cost of a partitioned product is in `combine_blocks`.
    always_excludes_dominant
        Whether the splitting P = D + R is used even at high noise. Partitioned products may then
        require `exclude_dominant`.
    smoothing_step_count
        The number of plain products to add to each Krylov iteration, if they cost less than it.
    basis_sizes
        The sizes of the Krylov basis to try, in order.
    reduced_precision_error, reduced_precision_floor
        The relative error of a product in reduced precision, and the minimum result it applies to.
    """

    free_aggregate_count: int = 12
    cheap_aggregate_count: int = 512
    max_aggregate_count: int = 4096
    aggregates_at_high_noise: bool = True
    has_cheap_coarse_matrix: bool = False
    always_excludes_dominant: bool = False
    smoothing_step_count: int = 0
    basis_sizes: tuple[int, ...] = (12, 24, 40)
    reduced_precision_error: float = SINGLE_PRECISION_ERROR
    reduced_precision_floor: float = SINGLE_PRECISION_FLOOR


class AggregableOperator(ABC):
    """A transition matrix, as far as the aggregation solver requires it.

    Attributes
    ----------
    network
        The network from which the chain is derived.
    layout
        The distribution of vectors over the ranks.
    min_log_probability
        A lower bound on the log probability of the shortest path between any two states, which for
        parallel updates is an entry of P; −∞ if no bound is known, as when some are impossible.
    cost_model
        The solver's tuning values.
    checkpoint_name, factory_arguments
        The stored name of the class, and the arguments besides `network` from which a factory
        built the operator. The factory sets the latter.
    """

    network: Network
    layout: VectorLayout
    min_log_probability: float
    cost_model = CostModel()
    checkpoint_name = ""
    factory_arguments: tuple[Any, ...] | None = None

    @property
    def size(self) -> int:
        return self.layout.size

    @property
    def comm(self) -> Communicator:
        return self.layout.comm

    @abstractmethod
    def prepare_partitioned_product(
        self,
        partition: Partition,
        arithmetic: Arithmetic,
        *,
        exclude_dominant: bool = False,
        include_diagonal: bool = False,
    ) -> PartitionedProduct:
        """Prepare products of P with the restrictions of a vector to each aggregate.

        Vectors and weights have a magnitude of at most 1, and in linear arithmetic may be signed.
        Without negative entries, results have a small relative error down to 1e-300, or down to the
        floor of `arithmetic` or of `cost_model`.

        Parameters
        ----------
        partition
            The aggregate of each local state.
        arithmetic
            The representation of vectors, weights and results.
        exclude_dominant
            Multiply by R of `split_dominant` instead of P, without subtraction.
        include_diagonal
            Also compute the diagonal of the coarse matrix, if there are several aggregates.
            Otherwise it is undefined.
        """

    @abstractmethod
    def estimate_rounding_error(self, log_range: float) -> float:
        """Estimate the relative error that rounding P causes in paths above e^−`log_range`."""

    def split_dominant(self) -> DominantTransitions | None:
        """Return the splitting P = D + R, or None if `exclude_dominant` is unsupported."""
        return None

    def compute_fingerprint(self) -> list[Any] | None:
        """Return the values that determine P and its numbering, or None to disable checkpoints.

        Checkpoint keys hash these values, so they and their order must not change.
        """
        if self.factory_arguments is None:
            return None
        # A user's response is known only by its values.
        log_samples = self.network.response.log_up(np.sinh(np.linspace(-5, 5, 101)))
        network_values = *self.network.fingerprint(), np.maximum(log_samples, -1e30).astype("f4")
        return [self.checkpoint_name, self.size, *network_values, *self.factory_arguments]

    def find_successors(self) -> Integers:
        """Return each state's noiseless successor. A poor estimate costs time, not accuracy.

        This and `estimate_exit_transitions` are required unless `max_aggregate_count` is 1.
        """
        raise NotImplementedError

    def estimate_exit_transitions(self, states: Integers) -> tuple[Integers, Floats]:
        """Estimate how the chain leaves the noiseless trajectory through each of `states`.

        Returns the target of the most probable non-dominant transition, and the log probability
        of any such transition. All ranks pass the same states. All arrays are on the host.
        """
        raise NotImplementedError

    def prepare_product_near(self, distribution: Floats) -> PartitionedProduct | None:
        """Return a faster reduced-precision product with P for one aggregate, or None.

        Its input and the product of `distribution` with P must be bounded by about `distribution`.
        Each result may then have an error of 5e-5 times that bound.
        """
        return None

    def compute_conditional_means(self) -> tuple[Floats, Floats] | None:
        """Return ±1 functions of the state and their conditional means after a step, or None.

        The functions should be conditionally independent. Both arrays are in single precision,
        with a column for each local state.
        """
        return None


class Operator(AggregableOperator):
    """The transition matrix of a network, on the states of `space`."""

    space: StateSpace

    @abstractmethod
    def rmatvec(self, vector: Floats) -> Floats:
        """Return x·P, which advances a distribution x by one step."""

    @abstractmethod
    def matvec(self, vector: Floats) -> Floats:
        """Return P·v, the conditional mean of a function v after one step."""

    def compute_log_reversible_weights(self) -> Floats | None:
        """Return log π up to a constant, if detailed balance is known to hold."""
        return None


@dataclass(frozen=True)
class OperatorPlan:
    """The cost of an operator, and its factory. Creating one allocates nothing large.

    Each registered module has ``plan_operator(network, comm, is_stationary_only, fixed_states)``.
    It raises `InputError` for an unsuitable network, and `TooLarge` for one past its limits. With
    `is_stationary_only`, states that must be equally probable may be lumped, but only by symmetries
    that fix each row of `fixed_states`.

    Attributes
    ----------
    method
        The name in the registry.
    state_count
        The operator's size.
    memory
        The bytes that each rank requires on its device, without the solver's distributed vectors.
    product_seconds
        The time of a product on one core that does 4e10 flops in GEMM and moves 1e10 bytes per
        second, or on one H100 if the device is a GPU.
    build
        Constructs the operator. Collective.
    space
        The numbering of its states, if `fixed_states` was given.
    iteration_factor
        The number of its products that is equivalent to one product for synchronous updates.
    is_lumped
        Whether some eigenvalues of the network's chain are missing from this one.
    spectrum_cost_factor
        The time of a spectrum that includes those, over the time on this operator alone.
    reduced
        A smaller chain that gives the stationary distribution unless it raises `ConvergenceError`.
    max_vector_count
        A bound on the number of vectors that the solver holds, if the operator imposes one.
    """

    method: str
    state_count: float
    memory: float
    product_seconds: float
    build: Callable[[], Any]
    space: IndexedStateSpace
    iteration_factor: float = 1.0
    is_lumped: bool = False
    spectrum_cost_factor: float = 1.0
    reduced: OperatorPlan | None = None
    max_vector_count: float = np.inf
