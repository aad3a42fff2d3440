"""Even-odd reduction: the chain of single-unit updates, observed only in its even states.

Each flip changes the parity of the number of units that are +1. So two half-steps, from even to
odd states and back, give a chain on half as many states, without the eigenvalue −1 of the jumps.
A state's index is that of its first N − 1 units; the parity determines the last.

The reduced chain has no coarse matrix, so it applies only at high noise. It raises
`ConvergenceError` where the solver would require aggregates or logarithms.
"""

import numpy as np

from ...arrays import Floats
from ...errors import ConvergenceError
from ...linalg.arithmetic import Arithmetic
from ...linalg.partition import Partition
from ...linalg.vector import VectorLayout
from ...model.distributions import DenseDistribution, Distribution
from ...model.network import Network
from ...model.transitions import estimate_rounding_error
from ..base import (
    LOG_METASTABLE_EXIT,
    AggregableOperator,
    CostModel,
    DominantTransitions,
    PartitionedProduct,
    PartitionedResult,
)
from ..state_spaces import StateSpace
from .rates import build_factored_rates, compute_last_unit_rates, compute_parity
from .stencil import Rates, Stencil

_EVEN, _ODD = 0, 1


class EvenOddOperator(AggregableOperator, StateSpace):
    """Requires `has_factored_rates`. `stencil` is that of the first N − 1 units."""

    checkpoint_name = "EvenOddOperator"
    cost_model = CostModel(
        max_aggregate_count=1,
        always_excludes_dominant=True,
        smoothing_step_count=1,
        basis_sizes=(8,),
    )

    def __init__(self, network: Network, stencil: Stencil) -> None:
        self.network = network
        self.layout = stencil.layout
        self._stencil = stencil
        ones = self.layout.create_full(1.0)
        even_exits, odd_exits = (
            stencil.apply_rates(*self._build_half_step(parity, is_inward=False), ones)
            for parity in (_EVEN, _ODD)
        )
        min_exit = -max(self.comm.max_entry(-even_exits), self.comm.max_entry(-odd_exits))
        if np.log(min_exit * network.size / network.alpha.mean()) < LOG_METASTABLE_EXIT:
            raise ConvergenceError("even-odd reduction requires high noise")
        self._log_even_exits = np.log(even_exits)
        self._odd_holding_times = 1 / odd_exits
        self._odd_to_even = self._build_half_step(_EVEN, is_inward=True)
        self._even_to_odd = self._build_half_step(_ODD, is_inward=True)
        full_rates = build_factored_rates(network, True, stencil.block_size)
        self.min_log_probability = float(full_rates.compute_log_minima().sum())

    @property
    def space(self) -> StateSpace:
        """Not an attribute: that reference cycle would delay freeing the rates after a fallback."""
        return self

    def prepare_partitioned_product(
        self,
        partition: Partition,
        arithmetic: Arithmetic,
        *,
        exclude_dominant: bool = False,
        **_: bool,
    ) -> PartitionedProduct:
        assert exclude_dominant and partition.count == 1
        if arithmetic.is_log:
            raise ConvergenceError("even-odd reduction does not support log arithmetic")

        def compute_product(vector: Floats) -> PartitionedResult:
            def combine_blocks(weights: Floats) -> Floats:
                odd_values = self._compute_odd_values(vector)
                if weights[0] != 1:
                    odd_values *= weights[0]
                return self._stencil.apply_rates(*self._odd_to_even, odd_values)

            return PartitionedResult(np.zeros((1, 1)), combine_blocks)

        return compute_product

    def split_dominant(self) -> DominantTransitions:
        unused = np.broadcast_to(self.comm.xp.full(1, np.nan), self._log_even_exits.shape)
        return DominantTransitions(None, unused, self._log_even_exits)

    def estimate_rounding_error(self, log_range: float) -> float:
        return estimate_rounding_error(self.network, log_range)

    def gather_distribution(self, layout: VectorLayout, log_distribution: Floats) -> Distribution:
        """Return the distribution on all states, given that on the even ones. Collective."""
        # An odd neighbour of an unresolved state might still be resolvable.
        if self.comm.max_entry(-log_distribution) == np.inf:
            raise ConvergenceError("even-odd reduction requires every probability to be resolved")
        even = np.exp(log_distribution)
        odd = self._compute_odd_values(even)
        total = self.comm.sum(even.sum() + odd.sum())
        is_index_odd = compute_parity(layout.create_indices())
        probabilities = np.empty((2, self.size))  # by the last unit's bit and the index
        probabilities[0] = layout.gather_to_host(np.where(is_index_odd, odd, even) / total)
        probabilities[1] = layout.gather_to_host(np.where(is_index_odd, even, odd) / total)
        return DenseDistribution(probabilities.ravel())

    def _compute_odd_values(self, even_values: Floats) -> Floats:
        odd_values = self._stencil.apply_rates(*self._even_to_odd, even_values)
        odd_values *= self._odd_holding_times
        return odd_values

    def _build_half_step(self, parity: int, is_inward: bool) -> tuple[Rates, Floats]:
        """Return the rates for the states of one `parity`: of N − 1 units, and of the last.

        Flipping the last unit keeps the index, so its rates are the stencil's diagonal.
        """
        network, stencil, layout = self.network, self._stencil, self.layout
        rates = build_factored_rates(network, is_inward, stencil.block_size, parity)
        indices = layout.local_range
        diagonal = compute_last_unit_rates(network, is_inward, parity, indices, layout.xp)
        return stencil.load_factored_rates(rates), stencil.load_diagonal(diagonal)
