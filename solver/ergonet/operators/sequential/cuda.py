"""The kernels of single-unit updates on a GPU, with one thread for each state."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ...arrays import Floats, Integers, move_to_host
from ...model.states import iterate_batches
from ...runtime.communicator import Communicator
from ...runtime.cuda import check_device_memory, launch_kernel
from .rates import FactoredRates
from .stencil import LogRateFunction, Rates, Stencil

_launch = partial(launch_kernel, Path(__file__).with_name("neighbours.cu"))
_COARSE_MATRIX_ENTRIES = 2**22  # in all copies of the coarse matrix


class CudaStencil(Stencil):
    def __init__(self, comm: Communicator, state_count: int, masks: Integers) -> None:
        super().__init__(comm, state_count, masks)
        slots = comm.xp.asarray(self.halo.slots) if comm.size > 1 else None
        block_bits = self.block_size.bit_length() - 1
        first_state = self.layout.local_range.start
        self._halo_layout = first_state, masks.size, block_bits, comm.xp.asarray(masks), slots

    def load_factored_rates(self, rates: FactoredRates) -> Rates:
        names = "low", "middle", "high", "update_intervals"
        tables = {name: self.comm.xp.asarray(getattr(rates, name)) for name in names}
        return rates._replace(**tables)

    def load_diagonal(self, diagonal: Floats) -> Floats:
        return diagonal

    def tabulate_rates(
        self, compute_log_rates: LogRateFunction, is_log: bool
    ) -> tuple[Rates, Floats]:
        """The table's axes are the unit and the local state."""
        shape = self.masks.size, self.layout.local_size
        check_device_memory(self.comm, 8.0 * shape[0] * shape[1], "a table of transition rates")
        table, log_minima = self.comm.xp.empty(shape), np.zeros(self.masks.size)
        with self.comm.synchronize_errors():
            for batch, states in iterate_batches(self.layout.local_range, self.comm.xp):
                log_rates = compute_log_rates(states)
                table[:, batch] = (log_rates if is_log else np.exp(log_rates)).T
                log_minima = np.minimum(log_minima, move_to_host(log_rates.min(axis=0)))
        return table, log_minima

    def apply_rates(
        self, rates: Rates, diagonal: Floats | None, vector: Floats, is_log: bool = False
    ) -> Floats:
        xp = self.comm.xp
        halo, output = self.halo(xp.ascontiguousarray(vector)), xp.empty(self.layout.local_size)
        arguments = output, diagonal, halo, *self._halo_layout, *_unpack_rates(rates), is_log
        _launch("sum_neighbours", output.size, *arguments)
        return output

    def prepare_coarse_matrix(
        self,
        inward_rates: Rates,
        labels: Any,
        aggregate_count: int,
        include_diagonal: bool,
        is_log: bool,
    ) -> Callable[[Floats], Floats]:
        xp, halo_labels = self.comm.xp, self.halo(labels)
        max_copy_count = _COARSE_MATRIX_ENTRIES // aggregate_count**2
        copy_count = max(min(max_copy_count, self.layout.local_size), 1)
        shape = copy_count, aggregate_count, aggregate_count

        def compute_coarse_matrix(vector: Floats) -> Floats:
            matrices = xp.full(shape, -np.inf if is_log else 0.0)
            _launch(
                "add_to_coarse_matrix", self.layout.local_size, matrices,
                self.halo(xp.ascontiguousarray(vector)), halo_labels, *self._halo_layout,
                *_unpack_rates(inward_rates), is_log, include_diagonal, aggregate_count, copy_count,
            )  # fmt: skip
            if not is_log:
                return matrices.sum(axis=0)
            maxima = np.maximum(matrices.max(axis=0), -1e300)
            with np.errstate(divide="ignore"):
                return maxima + np.log(np.exp(matrices - maxima).sum(axis=0))

        return compute_coarse_matrix


def _unpack_rates(rates: Rates) -> tuple[Any, ...]:
    if isinstance(rates, FactoredRates):
        tables = rates.low, rates.middle, rates.high, rates.update_intervals
        return None, *tables, rates.parity_stride
    return rates, None, None, None, None, 0
