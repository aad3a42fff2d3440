"""Sums over each state's neighbours, whose indices differ from its own by the bits of a mask."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial, reduce
from itertools import pairwise
from typing import Any

import numpy as np

from ...arrays import Booleans, Floats, Integers
from ...linalg.halo import Halo
from ...linalg.vector import VectorLayout
from ...model.states import iterate_batches
from ...runtime.buffers import BufferPool, allocate_aligned
from ...runtime.communicator import Communicator
from ...runtime.threads import ThreadPool
from .aggregate_transitions import (
    CHUNK_SIZE,
    SparseAggregateTransitions,
    add_to_coarse_matrix,
    build_aggregate_transitions,
)
from .kernels import HaloLayout, apply_factored_rates, apply_tabulated_rates
from .rates import LANES, FactoredRates, evaluate_rates

FLOPS_PER_TERM = 10.0
_HALO_BLOCK_SIZE = 4096  # states that are fetched from another rank together
_EMPTY_TABLE, _EMPTY_VECTOR = np.empty((0, 0)), np.empty(0)

Rates = FactoredRates | Floats  # Each stencil defines the axes of its tables.
LogRateFunction = Callable[[Integers], Floats]  # Maps states to log rates by state and unit.
_Chunk = tuple[slice, SparseAggregateTransitions]


class Stencil(ABC):
    """The kernels of single-unit updates on one kind of device. All methods are collective."""

    def __init__(self, comm: Communicator, state_count: int, masks: Integers) -> None:
        self.comm = comm
        self.masks = masks
        self.layout = VectorLayout(comm, state_count)
        self.block_size = min(_HALO_BLOCK_SIZE, state_count)
        block_masks = np.append(masks // self.block_size, 0)
        self.halo = Halo(
            comm, state_count, self.block_size, lambda blocks: blocks[:, None] ^ block_masks
        )

    @abstractmethod
    def load_factored_rates(self, rates: FactoredRates) -> Rates:
        """Return host `rates` in the form that `apply_rates` takes."""

    @abstractmethod
    def load_diagonal(self, diagonal: Floats) -> Floats:
        """Return a distributed vector in the form that `apply_rates` takes."""

    @abstractmethod
    def tabulate_rates(
        self, compute_log_rates: LogRateFunction, is_log: bool
    ) -> tuple[Rates, Floats]:
        """Return a table of the local rates, and the minimum log rate of each unit in it."""

    @abstractmethod
    def apply_rates(
        self, rates: Rates, diagonal: Floats | None, vector: Floats, is_log: bool = False
    ) -> Floats:
        """Return each state's sum of neighbours times `rates`, plus its value times `diagonal`."""

    @abstractmethod
    def prepare_coarse_matrix(
        self,
        inward_rates: Rates,
        labels: Any,
        aggregate_count: int,
        include_diagonal: bool,
        is_log: bool,
    ) -> Callable[[Floats], Floats]:
        """Return a function that maps a vector to this rank's term of its coarse matrix."""


class HostStencil(Stencil):
    """Coarse matrices come from `outward_rates` if set, else `compute_log_outward_rates`."""

    def __init__(
        self,
        comm: Communicator,
        state_count: int,
        masks: Integers,
        compute_log_outward_rates: LogRateFunction | None = None,
    ) -> None:
        super().__init__(comm, state_count, masks)
        local_range = self.layout.local_range
        flops = FLOPS_PER_TERM * masks.size * len(local_range)
        self.thread_pool = ThreadPool.create_for_flops(comm, flops)
        self.compute_log_outward_rates = compute_log_outward_rates
        self.outward_rates: FactoredRates | None = None
        # Kernels take complete vector blocks, so they may cover a few states of other ranks.
        self._lane_count = lane_count = min(LANES, state_count)
        first_block = local_range.start // lane_count
        stop_block = -(-local_range.stop // lane_count)
        self._padded_range = range(first_block * lane_count, stop_block * lane_count)
        self._outputs = BufferPool(len(self._padded_range))  # Streaming stores need alignment.
        padding = local_range.start - self._padded_range.start
        self._local_slice = slice(padding, padding + len(local_range))
        self._halo_layout = HaloLayout(
            masks, self.halo.slots, self.block_size, self._padded_range.start
        )
        boundaries = np.linspace(first_block, stop_block, self.thread_pool.size + 1).astype(int)
        self._thread_spans = list(pairwise((boundaries * lane_count).tolist()))
        self._chunk_cache: tuple[Any, Any, list[_Chunk]] = None, None, []

    def load_factored_rates(self, rates: FactoredRates) -> Rates:
        return rates

    def load_diagonal(self, diagonal: Floats) -> Floats:
        padded = np.zeros(len(self._padded_range))
        padded[self._local_slice] = diagonal
        return padded

    def tabulate_rates(
        self, compute_log_rates: LogRateFunction, is_log: bool
    ) -> tuple[Rates, Floats]:
        """The table's axes are the vector block, the unit and the lane."""
        unit_count, lane_count = self.masks.size, self._lane_count
        table = allocate_aligned(8 * unit_count * len(self._padded_range)).view(float)
        table = table.reshape(-1, unit_count, lane_count)

        def fill_span(span: tuple[int, int], stop: Booleans) -> Floats:
            log_minima = np.zeros(unit_count)
            for _, states in iterate_batches(range(*span)):
                if stop[0]:
                    break
                log_rates = compute_log_rates(states)
                entries = log_rates if is_log else np.exp(log_rates)
                blocks = entries.reshape(-1, lane_count, unit_count).transpose(0, 2, 1)
                first_block = (states[0] - self._padded_range.start) // lane_count
                table[first_block : first_block + len(blocks)] = blocks
                log_minima = np.minimum(log_minima, log_rates.min(axis=0))
            return log_minima

        with self.comm.synchronize_errors():
            thread_minima = self.thread_pool.map(fill_span, self._thread_spans)
        return table, np.min(thread_minima, axis=0)

    def apply_rates(
        self, rates: Rates, diagonal: Floats | None, vector: Floats, is_log: bool = False
    ) -> Floats:
        halo = self.halo(np.require(vector, float, ["C", "W"]))
        output = self._outputs.get_vector()
        if isinstance(rates, FactoredRates):
            kernel = apply_factored_rates
        else:
            kernel = partial(apply_tabulated_rates, is_log=is_log)
        diagonal = _EMPTY_VECTOR if diagonal is None else diagonal
        arguments = output, diagonal, halo, rates, self._halo_layout
        self.thread_pool.map(lambda span, _: kernel(*arguments, span), self._thread_spans)
        return output[self._local_slice]

    def compute_log_stay_and_exit(self, rates: FactoredRates, idle_probability: float) -> Floats:
        """Return the log probabilities of staying in each state and of leaving it, in two rows.

        `idle_probability` is that of a step in which no unit is updated.
        """
        first_state = self._padded_range.start
        totals = np.zeros((2, len(self._padded_range)))
        totals[0] = idle_probability

        def fill_span(span: tuple[int, int], stop: Booleans) -> None:
            stay, leave = totals[:, span[0] - first_state : span[1] - first_state]
            evaluate_rates(_EMPTY_TABLE, stay, leave, rates, span[0])
            np.log(stay, out=stay)
            np.log(leave, out=leave)

        self.thread_pool.map(fill_span, self._thread_spans)
        return totals[:, self._local_slice]

    def prepare_coarse_matrix(
        self,
        inward_rates: Rates,
        labels: Any,
        aggregate_count: int,
        include_diagonal: bool,
        is_log: bool,
    ) -> Callable[[Floats], Floats]:
        chunks = self._build_chunks(labels, include_diagonal, is_log)
        thread_count = self.thread_pool.size

        def compute_coarse_matrix(vector: Floats) -> Floats:
            def sum_chunks(thread: int, stop: Booleans) -> Floats:
                matrix = np.full((aggregate_count, aggregate_count), -np.inf if is_log else 0.0)
                compensations = np.zeros(matrix.shape)
                for chunk_slice, transitions in chunks[thread::thread_count]:
                    values = np.ascontiguousarray(vector[chunk_slice])
                    add_to_coarse_matrix(matrix, compensations, transitions, values, is_log)
                return matrix

            thread_matrices = self.thread_pool.map(sum_chunks, range(thread_count))
            return reduce(np.logaddexp if is_log else np.add, thread_matrices)

        return compute_coarse_matrix

    def _build_chunks(self, labels: Any, include_diagonal: bool, is_log: bool) -> list[_Chunk]:
        """The last result is cached, as the solver prepares several products for one partition."""
        halo_labels = self.halo(labels)
        options = include_diagonal, is_log
        if self._chunk_cache[0] == options and np.array_equal(self._chunk_cache[1], halo_labels):
            return self._chunk_cache[2]

        def build_chunk(start: int, stop: Booleans) -> _Chunk:
            chunk_slice = slice(start, start + CHUNK_SIZE)
            states = self.layout.local_range[chunk_slice]
            rates = np.ascontiguousarray(self._compute_outward_rates(states, is_log))
            return chunk_slice, build_aggregate_transitions(
                rates, states.start, labels[chunk_slice], halo_labels, self._halo_layout, *options
            )

        self._chunk_cache = None, None, []  # Free the old chunks before building new ones.
        chunks = self.thread_pool.map(build_chunk, range(0, labels.size, CHUNK_SIZE))
        self._chunk_cache = options, halo_labels, chunks
        return chunks

    def _compute_outward_rates(self, states: range, is_log: bool) -> Floats:
        """Return the rates by unit and state."""
        if self.outward_rates and not is_log:
            start, stop = states.start // LANES * LANES, -(-states.stop // LANES) * LANES
            table = np.empty((self.masks.size, stop - start))
            evaluate_rates(table, _EMPTY_VECTOR, _EMPTY_VECTOR, self.outward_rates, start)
            return table[:, states.start - start : states.stop - start]
        assert self.compute_log_outward_rates
        batches = [self.compute_log_outward_rates(batch) for _, batch in iterate_batches(states)]
        log_rates = np.vstack(batches).T
        return log_rates if is_log else np.exp(log_rates)
