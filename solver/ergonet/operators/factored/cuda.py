"""The factored operator on a GPU: a kernel writes each factor, and cuBLAS multiplies them."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ...arrays import Booleans, Floats, Integers
from ...linalg.arithmetic import DOUBLE_PRECISION, Arithmetic, LogArithmetic
from ...model.network import Network
from ...runtime.communicator import Communicator
from ...runtime.cuda import BFLOAT16, add_transposed_product, has_bfloat16, launch_kernel
from ..base import CostModel
from ..blocked_product import NEGLIGIBLE_LOG_RATIO, LinearKernel, LogKernel
from ..lumping import Orbits
from .operator import FactoredOperator

_launch = partial(launch_kernel, Path(__file__).with_name("products.cu"))
GPU_FACTOR_BYTES = 2**29  # for each factor of a block of sources
_MAX_LANE_BITS = 5  # One warp writes consecutive entries.
_RUN_LENGTH = 64
_MAX_LOG_BLOCK = 4096  # sources; keeps each launch short, and its factors in the cache
# Each bfloat16 factor is scaled up by this, so that their products use float32's full range.
_BFLOAT16_SCALE = 2.0**62
_SOURCES_PER_FREE_AGGREGATE = 20_000


class CudaFactoredOperator(FactoredOperator):
    def __init__(self, network: Network, comm: Communicator, orbits: Orbits) -> None:
        super().__init__(network, comm, orbits)
        free_count = max(CostModel.free_aggregate_count, self.size // _SOURCES_PER_FREE_AGGREGATE)
        self.cost_model = replace(self.cost_model, free_aggregate_count=free_count)
        self._low_count = network.size // 2
        self._high_count = network.size - self._low_count
        self._uses_bfloat16 = bool(comm.sum(int(has_bfloat16())) == comm.size)
        if self._uses_bfloat16:
            # A factor underflows at 2^−188 of the square root of its source's fraction of the mass.
            self.cost_model = replace(
                self.cost_model, reduced_precision_error=2.0**-8, reduced_precision_floor=1e-48
            )

    def matvec(self, vector: Floats) -> Floats:
        multiply = self._multiply_right
        return self._compute_matvec(multiply, self.layout.local_size, self.orbits, vector)

    def prepare_product_near(self, distribution: Floats) -> None:
        return None

    def _create_kernel(
        self, arithmetic: Arithmetic, exclude_dominant: bool
    ) -> LinearKernel | LogKernel:
        target_count = 1 << self.network.size
        if isinstance(arithmetic, LogArithmetic):
            multiply = partial(self._multiply_left_in_logs, exclude_dominant, arithmetic.log_floor)
            return LogKernel(multiply, target_count, arithmetic)
        uses_bfloat16 = arithmetic.allows_reduced_precision and self._uses_bfloat16
        multiply = partial(self._multiply_left, exclude_dominant, uses_bfloat16)
        return LinearKernel(multiply, target_count, DOUBLE_PRECISION, is_scaled=False)

    def _multiply_left(
        self,
        exclude_dominant: bool,
        uses_bfloat16: bool,
        output: Floats,
        sources: Integers,
        vector: Floats,
        _: Booleans,
    ) -> None:
        """Set `output` to x·P for the entries of x = `vector` at `sources`."""
        xp = self.comm.xp
        if exclude_dominant:
            excluded_rows = self._dominant_targets[sources] >> self._low_count
            sources = sources[np.argsort(excluded_rows, kind="stable")]
        high_scales, low_scales, output_scale = vector[sources], xp.ones(sources.size), 1.0
        if uses_bfloat16:
            magnitudes = np.abs(high_scales)
            norm = np.maximum(magnitudes.sum(), 1e-300)
            low_scales = np.sqrt(magnitudes / norm) * _BFLOAT16_SCALE
            high_scales, output_scale = np.copysign(low_scales, high_scales), norm
        output[...] = 0.0
        shape = 1 << self._high_count, 1 << self._low_count
        product = xp.zeros(shape, np.float32) if uses_bfloat16 else output.reshape(shape)
        dtype = BFLOAT16 if uses_bfloat16 else np.float64
        for block, high, low in self._build_factors(sources, high_scales, low_scales, dtype):
            if exclude_dominant:
                self._add_excluded_rows(output, high, low, self._dominant_targets[sources[block]])
            add_transposed_product(product, high, low)
        if uses_bfloat16:
            output += product.ravel()
            output *= _BFLOAT16_SCALE**-2
            output *= output_scale

    def _add_excluded_rows(self, output: Floats, high: Any, low: Any, excluded: Integers) -> None:
        """Move the row of each `excluded` target from the factors to `output`, omitting it."""
        suffix, source_count, low_count = _get_suffix(high), excluded.size, self._low_count
        extracted = self.comm.xp.empty(source_count)
        extract_arguments = high, extracted, excluded, self._high_count, low_count
        _launch(f"extract_rows_{suffix}", source_count, *extract_arguments)
        item_count = -(-source_count // _RUN_LENGTH) << low_count
        arguments = output, low, extracted, excluded, source_count, _RUN_LENGTH, low_count
        _launch(f"restore_rows_{suffix}", item_count, *arguments)

    def _multiply_right(
        self, output: Floats, sources: Integers, vector: Floats, _: Booleans
    ) -> None:
        """Set the entries of `output` at `sources` to those of P·v, for a replicated v."""
        values, ones = vector.reshape(-1, 1 << self._low_count), self.comm.xp.ones(sources.size)
        for block, high, low in self._build_factors(sources, ones, ones, np.float64):
            low *= high @ values
            output[sources[block]] = low.sum(axis=1)

    def _build_factors(
        self, sources: Integers, high_scales: Floats, low_scales: Floats, dtype: Any
    ) -> Iterator[tuple[slice, Any, Any]]:
        """Yield each block of `sources` with its factors, which the next block overwrites."""
        block_size = GPU_FACTOR_BYTES // (np.dtype(dtype).itemsize << self._high_count)
        halves = (self._low_count, self._high_count), (0, self._low_count)
        shapes = [(min(block_size, sources.size), 1 << half_count) for _, half_count in halves]
        buffers = [self.comm.xp.empty(shape, dtype) for shape in shapes]
        for start in range(0, sources.size, block_size):
            block = slice(start, start + block_size)
            high, low = (buffer[: sources.size - start] for buffer in buffers)
            for factor, scales, (first_unit, half_count) in (
                (high, high_scales, halves[0]),
                (low, low_scales, halves[1]),
            ):
                lane_bits = min(half_count, _MAX_LANE_BITS)
                _launch(
                    f"fill_factor_{_get_suffix(factor)}", len(factor) << lane_bits,
                    factor, self.table, sources[block], scales[block],
                    self.network.size, first_unit, half_count, lane_bits,
                )  # fmt: skip
            yield block, high, low
            float(high[0, 0])  # Waiting for the block keeps Ctrl-C responsive.

    def _multiply_left_in_logs(
        self,
        exclude_dominant: bool,
        log_floor: float,
        output: Floats,
        sources: Integers,
        vector: Floats,
        _: Any,
    ) -> None:
        """As `_multiply_left`, in logarithms, and with e^`log_floor` added to every entry."""
        xp, high_count, low_count = self.comm.xp, self._high_count, self._low_count
        # With the largest entries first, most terms of the later sources are negligible.
        sources = sources[np.argsort(-vector[sources], kind="stable")]
        sums = xp.ones((output.size, 2))
        sums[:, 0] = log_floor
        for start in range(0, sources.size, _MAX_LOG_BLOCK):
            block = sources[start : start + _MAX_LOG_BLOCK]
            if vector[block[0]] < log_floor - NEGLIGIBLE_LOG_RATIO:
                break
            high, low = xp.empty(block.size << high_count), xp.empty(block.size << low_count)
            table, unit_count = self._log_table, self.network.size
            high_arguments = vector[block], unit_count, low_count, high_count
            _launch("fill_log_factor", high.size, high, table, block, *high_arguments)
            _launch("fill_log_factor", low.size, low, table, block, None, unit_count, 0, low_count)
            excluded = self._dominant_targets[block] if exclude_dominant else None
            arguments = sums, high, low, excluded, block.size, high_count, low_count
            _launch("add_log_products", output.size, *arguments)
        output[...] = sums[:, 0] + np.log(sums[:, 1])


def _get_suffix(factor: Any) -> str:
    return "bfloat16" if factor.dtype == BFLOAT16 else "double"
