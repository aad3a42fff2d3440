"""Sequential updates of count vectors: a step changes at most one count, by ±1."""

import numpy as np

from ...arrays import Floats, Integers, compute_log
from ...linalg.arithmetic import DOUBLE_PRECISION, Arithmetic
from ...linalg.partition import Partition
from ...model.exchangeable import ExchangeablePartition
from ...model.network import Network
from ...runtime.communicator import Communicator
from ..base import CostModel, DominantTransitions, PartitionedProduct, PartitionedResult
from ..lumping import SpinFlipLumping
from .count_operator import CountOperator

_SECONDS_PER_NONZERO = 1e-8
_MAX_BLOCK_COUNT = 256
_BLOCK_LOG_EXIT = -9.0  # Low enough for the solver to make each block an aggregate.


class SequentialCountOperator(CountOperator):
    """The chain of count vectors under sequential updates.

    `targets`, `rates` and `log_rates` have a column for each local state, and a row for each move:
    the increments of each count, then the decrements. `log_diagonal` is the diagonal of log P.
    """

    checkpoint_name = "SequentialCounts"
    cost_model = CostModel(always_excludes_dominant=True)

    def __init__(
        self,
        network: Network,
        comm: Communicator,
        classes: ExchangeablePartition,
        lumping: SpinFlipLumping,
    ) -> None:
        super().__init__(network, comm, classes, lumping)
        sizes = classes.sizes
        counts = self.get_local_counts()
        log_flip, log_stay = self.compute_local_log_flips()
        log_selection = compute_log(np.stack([sizes - counts, counts]) / network.size)
        self.log_diagonal = np.logaddexp.reduce(np.logaddexp(*(log_selection + log_stay)), axis=1)
        log_rates = (log_selection + log_flip).transpose(0, 2, 1)
        self.log_rates = log_rates.reshape(2 * sizes.size, -1).copy()
        self.rates = np.exp(self.log_rates)
        moves = np.kron([[1], [-1]], np.eye(sizes.size, dtype=np.int64))
        self.targets = np.array([self._find_indices(np.clip(counts + m, 0, sizes)) for m in moves])
        min_log_flips = -comm.max(-log_flip.min(axis=(0, 1), initial=0))
        self.min_log_probability = float(sizes @ (min_log_flips - np.log(network.size)))
        self._block_width = self._choose_block_width()

    @staticmethod
    def estimate_costs(
        comm: Communicator, classes: ExchangeablePartition, lumping: SpinFlipLumping
    ) -> tuple[float, float, float]:
        nonzero_count = 2.0 * classes.sizes.size * lumping.size
        memory = 8 * (10 * nonzero_count / comm.size + 5 * classes.state_count)
        return memory, _SECONDS_PER_NONZERO * nonzero_count, 2 * np.sqrt(classes.labels.size)

    def rmatvec(self, vector: Floats) -> Floats:
        off_diagonal = self._multiply_off_diagonal(vector, DOUBLE_PRECISION)
        return off_diagonal + np.exp(self.log_diagonal) * vector

    def matvec(self, vector: Floats) -> Floats:
        off_diagonal = (self.rates * self.layout.allgather(vector)[self.targets]).sum(axis=0)
        return off_diagonal + np.exp(self.log_diagonal) * vector

    def build_log_matrix(self) -> Floats:
        log_matrix = np.full((self.size, self.size), -np.inf)
        log_matrix[np.arange(self.size), self.targets] = self.log_rates
        np.fill_diagonal(log_matrix, self.log_diagonal)
        return log_matrix

    def prepare_partitioned_product(
        self,
        partition: Partition,
        arithmetic: Arithmetic,
        *,
        exclude_dominant: bool = False,
        **_: bool,
    ) -> PartitionedProduct:
        assert exclude_dominant
        count = partition.count
        target_labels = self.layout.allgather(partition.labels)[self.targets]
        pair_labels = partition.labels * np.int64(count) + target_labels
        by_aggregate_pair = Partition(pair_labels.ravel(), count**2)

        def compute_product(vector: Floats) -> PartitionedResult:
            def combine_blocks(weights: Floats) -> Floats:
                weighted = arithmetic.multiply(vector, partition.prolong(weights))
                return self._multiply_off_diagonal(weighted, arithmetic)

            local_sums = self._sum_fluxes(vector, by_aggregate_pair, arithmetic)
            coarse_matrix = arithmetic.sum_over_ranks(self.comm, local_sums.reshape(count, count))
            return PartitionedResult(coarse_matrix, combine_blocks)

        return compute_product

    def split_dominant(self) -> DominantTransitions:
        states = self.layout.create_indices()
        return DominantTransitions(states, self.log_diagonal, np.logaddexp.reduce(self.log_rates))

    def find_successors(self) -> Integers:
        """The chain is diffusive, so small blocks of counts are better aggregates than basins."""
        width = self._block_width
        if width is None:
            return super().find_successors()
        return self.classes.encode_counts(self.get_local_counts() // width * width)

    def estimate_exit_transitions(self, states: Integers) -> tuple[Integers, Floats]:
        if self._block_width is None:
            return super().estimate_exit_transitions(states)
        return states, np.full(states.size, _BLOCK_LOG_EXIT)

    def _choose_block_width(self) -> int | None:
        """Return the minimum width that gives at most `_MAX_BLOCK_COUNT` blocks after lumping."""
        sizes = self.classes.sizes
        max_count = 2 * _MAX_BLOCK_COUNT if self.lumping.is_active else _MAX_BLOCK_COUNT
        # A block that spans more than about a quarter of a class would merge basins.
        widths = range(1, 2 + sizes.min() // 4)
        return next((width for width in widths if (sizes // width + 1).prod() <= max_count), None)

    def _multiply_off_diagonal(self, vector: Floats, arithmetic: Arithmetic) -> Floats:
        by_target = Partition(self.targets.ravel(), self.size)
        local_term = self._sum_fluxes(vector, by_target, arithmetic)
        return arithmetic.reduce_scatter(self.layout, local_term)

    def _sum_fluxes(self, vector: Floats, moves: Partition, arithmetic: Arithmetic) -> Floats:
        """Return the sums of `vector` times the rates, over a partition of the local moves."""
        rates = self.log_rates if arithmetic.is_log else self.rates
        return arithmetic.sum_by_aggregate(moves, arithmetic.multiply(vector, rates).ravel())
