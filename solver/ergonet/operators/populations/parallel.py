"""Parallel updates of count vectors: at most 2·S² flops per product, for S count vectors.

Each row of P is a Kronecker product with one factor per class, the distribution of its next count.
That count is the sum of two binomial variables, for the class's +1 units and its −1 units. Their
odds differ if α < 1, or if a unit's self-coupling differs from its coupling to the rest of its
class. Sources with equal scaled fields share their factors, and often their row. Those with the
same row and aggregate are summed before a product.
"""

from dataclasses import dataclass
from functools import cached_property, partial

import numba
import numpy as np

from ...arrays import EPSILON, Floats, Integers
from ...linalg.arithmetic import Arithmetic, LogArithmetic
from ...linalg.partition import Partition
from ...model.distributions import find_distinct_rows
from ...model.exchangeable import ExchangeablePartition
from ...model.network import Network
from ...runtime.communicator import Communicator
from ...runtime.threads import ThreadPool, get_threads_per_rank
from ..base import CostModel, DominantTransitions, PartitionedProduct
from ..blocked_product import (
    NEGLIGIBLE_LOG_RATIO,
    NO_EXCLUDED_TARGETS,
    OUTPUT_BYTES,
    BlockedOperator,
    BlockedProduct,
    LinearKernel,
    LogKernel,
)
from ..lumping import SpinFlipLumping
from .count_operator import CountOperator, compute_log_odds
from .kernels import (
    BLOCK_ROWS,
    KroneckerFactors,
    multiply_left,
    multiply_left_in_logs,
    multiply_right,
)

_MIN_LOG_DOMINANT = np.log(0.3)  # P is split only if some row's largest entry reaches this.
_FIELD_TOLERANCE = 4 * EPSILON  # relative to the bound on the scaled fields
_GEMM_FLOP_RATE = 4e10
_SECONDS_PER_HALF_ENTRY = 1e-9
_SECONDS_PER_TARGET = 3e-9
_ITERATION_FACTOR = 1.2  # Mean-field basins are slightly worse aggregates than noiseless ones.


class ParallelCountOperator(CountOperator, BlockedOperator):
    """The chain of count vectors under parallel updates."""

    checkpoint_name = "ParallelCounts"

    def __init__(
        self,
        network: Network,
        comm: Communicator,
        classes: ExchangeablePartition,
        lumping: SpinFlipLumping,
    ) -> None:
        super().__init__(network, comm, classes, lumping)
        with comm.synchronize_errors():
            self.rows = rows = _build_distinct_rows(network, classes, self.get_local_counts())
        self.thread_pool = ThreadPool.create_for_flops(comm, 2.0 * rows.count * classes.state_count)
        # A factor is log-concave, so its minimum is at one of its ends.
        log_minima = np.minimum(rows.get_log_entries(0), rows.get_log_entries(classes.sizes))
        self.min_log_probability = -comm.max_entry(-log_minima.sum(axis=1))
        self.field_error += comm.max(rows.field_error)
        self.cost_model = CostModel(always_excludes_dominant=bool((classes.alpha < 1).any()))

    @staticmethod
    def estimate_costs(
        comm: Communicator, classes: ExchangeablePartition, lumping: SpinFlipLumping
    ) -> tuple[float, float, float]:
        source_count, target_count = lumping.size, classes.state_count
        lengths = classes.sizes + 1
        high_count = _count_high_classes(lengths)
        half_entries = float(lengths[:high_count].prod() + lengths[high_count:].prod())
        # The number of shared rows and factors is not known yet, so assume none.
        row_entries = (3.0 * lengths.sum() + 10 * lengths.size) * source_count / comm.size
        block_entries = 2 * BLOCK_ROWS * half_entries
        thread_entries = get_threads_per_rank(comm) * (3 * target_count + block_entries)
        output_bytes = 2 * min(OUTPUT_BYTES, 8 * source_count * target_count)
        memory = 8 * (row_entries + 8 * target_count + thread_entries) + output_bytes
        gemm_seconds = 2 * source_count * target_count / _GEMM_FLOP_RATE
        half_seconds = _SECONDS_PER_HALF_ENTRY * source_count * half_entries
        seconds = gemm_seconds + half_seconds + _SECONDS_PER_TARGET * target_count
        return memory, seconds, _ITERATION_FACTOR

    def matvec(self, vector: Floats) -> Floats:
        kernel = partial(multiply_right, self._create_factors(self.rows.values))
        row_products = self._compute_matvec(kernel, self.rows.count, self.lumping, vector)
        return row_products[self.rows.source_rows]

    def build_log_matrix(self) -> Floats:
        starts = self.rows.starts[self.rows.source_rows]
        log_matrix = np.zeros((self.size, self.size))
        for label, target_counts in enumerate(self.get_local_counts().T):
            log_matrix += self.rows.log_values[starts[:, [label]] + target_counts]
        return log_matrix

    def prepare_partitioned_product(
        self,
        partition: Partition,
        arithmetic: Arithmetic,
        *,
        exclude_dominant: bool = False,
        **_: bool,
    ) -> PartitionedProduct:
        rows = self.rows
        sources, merged_labels = find_distinct_rows([partition.labels, rows.source_rows])
        merging = Partition(merged_labels, sources.size)
        excluded_targets = (
            self.classes.encode_counts(rows.modes) if exclude_dominant else NO_EXCLUDED_TARGETS
        )
        factors = self._create_factors(rows.log_values if arithmetic.is_log else rows.values)
        arguments = factors, rows.source_rows[sources], excluded_targets
        kernel: LinearKernel | LogKernel
        if isinstance(arithmetic, LogArithmetic):
            multiply = partial(multiply_left_in_logs, *arguments, arithmetic.log_floor)
            kernel = LogKernel(multiply, self.classes.state_count, arithmetic)
        else:
            multiply = partial(multiply_left, *arguments)
            kernel = LinearKernel(multiply, self.classes.state_count, arithmetic)
        product = BlockedProduct(
            kernel, partition, self.lumping, self.layout, self.thread_pool, sources
        )
        return lambda vector: product(arithmetic.sum_by_aggregate(merging, vector))

    def split_dominant(self) -> DominantTransitions | None:
        rows = self.rows
        log_modes = rows.get_log_entries(rows.modes)
        log_probability = log_modes.sum(axis=1)
        if self.comm.max_entry(log_probability) < _MIN_LOG_DOMINANT:
            return None
        # Sum the remainder by the first class whose count differs from its mode.
        log_terms = rows.log_remainders.copy()
        log_terms[:, 1:] += log_modes[:, :-1].cumsum(axis=1)
        return DominantTransitions(
            targets=self._find_indices(rows.modes)[rows.source_rows],
            log_probability=log_probability[rows.source_rows],
            log_remainder=np.logaddexp.reduce(log_terms, axis=1)[rows.source_rows],
        )

    def _create_factors(self, values: Floats) -> KroneckerFactors:
        lengths = self.classes.sizes + 1
        return KroneckerFactors(values, self.rows.starts, lengths, _count_high_classes(lengths))


def _count_high_classes(lengths: Integers) -> int:
    """Return the number of classes in the high half that minimises the size of both halves."""
    high_sizes = np.append(1, lengths[:-1].cumprod())
    return int((high_sizes + lengths.prod() // high_sizes).argmin())


@dataclass(frozen=True, eq=False)
class _DistinctRows:
    """The distinct rows of P for some source states.

    Attributes
    ----------
    source_rows
        The row of each source.
    log_values, starts
        The concatenated factors, and the start of the factor of each row and class.
    modes, log_remainders
        For each row and class, the most probable count and the log probability of any other.
    field_error
        The maximum change of a scaled field that sharing the factors has caused.
    """

    source_rows: Integers
    log_values: Floats
    starts: Integers
    modes: Integers
    log_remainders: Floats
    field_error: float

    @property
    def count(self) -> int:
        return len(self.starts)

    @cached_property
    def values(self) -> Floats:
        return np.exp(self.log_values)

    def get_log_entries(self, next_counts: Integers | int) -> Floats:
        """Return the log probability of `next_counts`, for each row and class."""
        return self.log_values[self.starts + next_counts]


def _build_distinct_rows(
    network: Network, classes: ExchangeablePartition, counts: Integers
) -> _DistinctRows:
    """Return the rows of the sources whose count vectors are the rows of `counts`."""
    factor_indices, log_tables, modes, log_remainders = [], [], [], []
    field_error = 0.0
    for label, fields in enumerate(classes.compute_class_fields(counts).T):
        self_coupling, alpha = classes.self_excess[label], classes.alpha[[label]]
        keys = [_label_close_values(fields, _FIELD_TOLERANCE * classes.bounds[label])]
        if self_coupling != 0 or alpha < 1:
            keys.append(counts[:, label])
        sources, indices = find_distinct_rows(keys)
        field_error = max(field_error, np.abs(fields - fields[sources][indices]).max(initial=0))
        log_odds = compute_log_odds(network, fields[sources], self_coupling, alpha)
        log_table, table_modes, table_remainders = compute_log_count_distributions(
            classes.sizes[label], counts[sources, label], log_odds
        )
        factor_indices.append(indices)
        log_tables.append(log_table.ravel())
        modes.append(table_modes[indices])
        log_remainders.append(table_remainders[indices])
    sources, source_rows = find_distinct_rows(factor_indices)
    table_starts = np.cumsum([0, *map(len, log_tables[:-1])])
    starts = table_starts + np.column_stack(factor_indices)[sources] * (classes.sizes + 1)
    by_row = starts, np.column_stack(modes)[sources], np.column_stack(log_remainders)[sources]
    return _DistinctRows(source_rows, np.concatenate(log_tables), *by_row, float(field_error))


def _label_close_values(values: Floats, tolerance: float) -> Integers:
    """Label `values` in increasing order; neighbours within `tolerance` share a label."""
    order = np.argsort(values)
    labels = np.empty(values.size, dtype=np.int64)
    labels[order] = np.cumsum(np.diff(values[order], prepend=-np.inf) > tolerance)
    return labels


def compute_log_count_distributions(
    class_size: int, counts: Integers, log_odds: tuple[Floats, Floats]
) -> tuple[Floats, Integers, Floats]:
    """Return the log distribution of a class's next count, for each of its current `counts`.

    `log_odds` is the result of `compute_log_odds`. Also returns the mode of each distribution, and
    the log probability of any other count.
    """
    log_table = np.empty((counts.size, class_size + 1))
    modes = np.empty(counts.size, dtype=np.int64)
    log_remainders = np.full(counts.size, -np.inf)
    _fill_distributions(log_table, modes, log_remainders, counts, np.array(log_odds))
    return log_table, modes, log_remainders


@numba.njit(cache=True)
def _fill_distributions(
    log_table: Floats, modes: Integers, log_remainders: Floats, counts: Integers, log_odds: Floats
) -> None:
    """Accumulate outwards from the mode, so that each logarithm has a small relative error."""
    class_size = log_table.shape[1] - 1
    log_ratios = np.empty(class_size)
    for row in range(counts.size):
        log_up, log_down = log_odds[0, row], log_odds[1, row]
        high_count = counts[row] if log_up >= log_down else class_size - counts[row]
        _fill_log_ratios(log_ratios, high_count, max(log_up, log_down), min(log_up, log_down))
        mode = modes[row] = (log_ratios > 0).sum()
        log_weights = log_table[row]
        log_weights[mode] = 0.0
        for count in range(mode, class_size):
            log_weights[count + 1] = log_weights[count] + log_ratios[count]
        for count in range(mode, 0, -1):
            log_weights[count - 1] = log_weights[count] - log_ratios[count - 1]
        log_weights[mode] = -np.inf
        log_max = log_weights.max()
        if log_max > -np.inf:
            log_terms = log_weights[log_weights > log_max - NEGLIGIBLE_LOG_RATIO]
            log_remainders[row] = log_max + np.log(np.exp(log_terms - log_max).sum())
        log_weights[mode] = 0.0
        log_total = np.log1p(np.exp(log_remainders[row]))
        log_weights -= log_total
        log_remainders[row] -= log_total


@numba.njit(cache=True)
def _fill_log_ratios(log_ratios: Floats, high_count: int, log_high: float, log_low: float) -> None:
    """Set `log_ratios` to log(f[m + 1]/f[m]), where f is the distribution of the next count.

    Of n units, k = `high_count` have the odds a = e^`log_high`, and the others b = e^`log_low` ≤ a.
    So f is proportional to the coefficients of (1 + az)^k (1 + bz)^(n − k), and

        (m + 1) f[m + 1] = ((k − m) a + (n − k − m) b) f[m] + (n − m + 1) ab f[m − 1].

    This has no cancellation until the coefficient of f[m] becomes negative. The remaining ratios
    follow in the same way from the other end, by counting the −1 units.
    """
    size = log_ratios.size
    odds_ratio = np.exp(log_low - log_high) if log_low < log_high else 1.0
    sign_change = int((high_count + (size - high_count) * odds_ratio) / (1 + odds_ratio) + 0.5)
    for is_forward in (True, False):
        k = high_count if is_forward else size - high_count
        ratio = np.inf
        for m in range(sign_change if is_forward else size - sign_change):
            coefficient = k - m + (size - k - m) * odds_ratio
            ratio = (coefficient + (size - m + 1) * odds_ratio / ratio) / (m + 1)
            if is_forward:
                log_ratios[m] = log_high + np.log(ratio)
            else:
                log_ratios[size - 1 - m] = log_low - np.log(ratio)
