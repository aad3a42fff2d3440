"""Expectations under a distribution, as sums over batches of its states.

Units are counted by exchangeable class, and in a distribution over individual states each unit is
its own class. So one formula serves both states and counts.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ... import planning
from ...arrays import (
    EPSILON,
    Booleans,
    Floats,
    Integers,
    compute_log,
    is_on_gpu,
    move_like,
    move_to_host,
)
from ...model.distributions import (
    CountDistribution,
    DenseDistribution,
    Distribution,
    ProductDistribution,
    SparseDistribution,
)
from ...model.network import Network
from ...model.states import decode_spins
from ...model.transitions import (
    compute_log_flips_at_fields,
    compute_scaled_fields,
    round_to_breakpoints,
)
from ...runtime.communicator import Communicator
from ...runtime.launcher import launched_size
from ...runtime.threads import ThreadPool, limit_blas_to_one_thread

Estimate = tuple[float, float]  # A value and its absolute error.

UNRESOLVED_MASS = 1e-270  # A bound on the sum of all probabilities below 1e-280.
_BATCH_ENTRIES = 2**16  # The entries of each array of a batch, which then stays in cache.
_GPU_BATCH_ENTRIES = 2**23
_FLOPS_PER_ENTRY = 100.0
_GROUP_SPINS = np.array([-1.0, 1.0])[:, None, None]


@dataclass(frozen=True, eq=False)
class StateBatch:
    """The states at `indices` of a distribution. A *group* is the units of a class with one spin.

    `group_sizes`, `spins` and `scaled_fields` have the axes (group, state, class). If the classes
    are single units, each has one group.
    """

    network: Network
    alpha: Floats
    indices: Integers
    probabilities: Floats
    group_sizes: Floats
    spins: Floats
    scaled_fields: Floats

    def compute_log_flips(self) -> tuple[Floats, Floats]:
        """Return the log probabilities that a selected unit of each group flips, and stays."""
        return compute_log_flips_at_fields(self.network, self.scaled_fields, self.spins, self.alpha)

    def sum_by_class(self, values: Floats) -> Floats:
        """Sum over the units of each class, given the value for one unit of each group."""
        return values[0] if len(values) == 1 else (self.group_sizes * values).sum(axis=0)

    def sum_over_units(self, values: Floats) -> Floats:
        """Sum over all units of each state, given the value for one unit of each group."""
        return self.sum_by_class(values) @ move_like(np.ones(values.shape[2]), values)


class ExpectationEvaluator(ABC):
    """The distribution of a connected component. Its `error` is relative, or L1 if `is_truncated`.

    Attributes
    ----------
    labels, signs, class_sizes, couplings, perturbation_bound
        As in `ExchangeablePartition`.
    self_couplings
        For each class, the total coupling of a unit to its own scaled field.
    xp
        The array namespace of the batches.
    """

    probabilities: Floats
    labels: Integers
    signs: Floats
    class_sizes: Integers
    couplings: Floats
    self_couplings: Floats
    perturbation_bound = 0.0
    xp: Any = np

    def __init__(
        self, network: Network, distribution: Distribution, error: float, is_truncated: bool
    ) -> None:
        self.network = network
        self.distribution = distribution
        self.error = error
        self.is_truncated = is_truncated
        rounding_error = 16 * EPSILON * (network.size + 4)
        self.relative_error = rounding_error if is_truncated else 2 * error + rounding_error
        self.selection_probability = network.schedule.get_selection_probability(network.size)

    @abstractmethod
    def build_batch(self, indices: Integers) -> StateBatch: ...

    @abstractmethod
    def get_log_state_probabilities(self, indices: Integers) -> Floats:
        """Return the log probability of one unlumped state at each of `indices`."""

    @abstractmethod
    def get_log_flipped_probabilities(self, batch: StateBatch) -> Floats:
        """Return the log probability of each unlumped state after a unit of each group flips."""

    @cached_property
    def representatives(self) -> Integers:
        """The first unit of each class."""
        return np.unique(self.labels, return_index=True)[1]

    @cached_property
    def device_probabilities(self) -> Floats:
        return self.xp.asarray(self.probabilities)

    @cached_property
    def log_range(self) -> float:
        """An estimate of the largest |ln P(y, y')| of any possible transition."""
        network = self.network
        fields = np.linspace(-1, 1, 65)[:, None] * network.scaled_field_bounds
        logs = np.array(compute_log_flips_at_fields(network, fields, _GROUP_SPINS, network.alpha))
        unit_ranges = -np.where(logs > -np.inf, logs, 0).min(axis=(0, 1, 2))
        if network.schedule.is_synchronous:
            return float(unit_ranges.sum())
        return float(unit_ranges.max() - np.log(self.selection_probability))

    def compute_log_reverse_flips(self, batch: StateBatch) -> Floats:
        """Return the log probability that a unit of each group flips back after it alone flips."""
        bounds = self.network.scaled_field_bounds[self.representatives]
        fields = batch.scaled_fields - 2 * self.xp.asarray(self.self_couplings) * batch.spins
        fields = round_to_breakpoints(self.network, fields, bounds)
        return compute_log_flips_at_fields(self.network, fields, -batch.spins, batch.alpha)[0]

    def sum_over_batches(self, compute_terms: Callable[[StateBatch], Any]) -> Any:
        """Return the sum of `compute_terms` over the batches of the support. Not collective."""
        entry_count = _BATCH_ENTRIES if self.xp is np else _GPU_BATCH_ENTRIES
        batch_size = max(entry_count // self.class_sizes.size, 1)
        probabilities = self.device_probabilities
        offsets = range(0, probabilities.size, batch_size)
        # Under a launcher, the other cores run other ranks.
        is_serial = launched_size() or self.xp is not np
        flops = 0 if is_serial else _FLOPS_PER_ENTRY * probabilities.size * self.class_sizes.size
        thread_pool = ThreadPool.create_for_flops(Communicator(), flops)

        def sum_in_thread(thread_index: int, stop_requested: Booleans) -> Any:
            total = 0.0
            for offset in offsets[thread_index :: thread_pool.size]:
                if stop_requested[0]:
                    break
                indices = offset + np.flatnonzero(probabilities[offset : offset + batch_size])
                if indices.size:
                    total = np.add(total, compute_terms(self.build_batch(indices)))
            return total

        with nullcontext() if thread_pool.is_inline else limit_blas_to_one_thread():
            return move_to_host(sum(thread_pool.map(sum_in_thread, range(thread_pool.size))))

    def estimate_error(self, mean_magnitude: float, max_magnitude: float) -> float:
        """Return the absolute error of an expectation, given the magnitudes of its terms."""
        rounding_error = 8 * EPSILON * abs(np.log(mean_magnitude + UNRESOLVED_MASS))
        missing_mass = self.error if self.is_truncated else UNRESOLVED_MASS
        relative_error = self.relative_error + rounding_error
        return float(relative_error * mean_magnitude + missing_mass * max_magnitude)


class StateEvaluator(ExpectationEvaluator):
    """For a distribution over individual states. `sparse_states` is None if it is dense."""

    def __init__(
        self,
        network: Network,
        distribution: DenseDistribution | SparseDistribution,
        error: float,
        is_truncated: bool,
        xp: Any,
    ) -> None:
        super().__init__(network, distribution, error, is_truncated)
        self.sparse_states: Integers | None = None
        if isinstance(distribution, SparseDistribution):
            self.sparse_states = distribution.states
        else:
            self.xp = xp
        self.probabilities = distribution.probabilities
        self.labels = np.arange(network.size)
        self.signs = np.ones(network.size)
        self.class_sizes = np.ones(network.size, dtype=np.int64)
        self.couplings = network.conditionals.couplings
        self.self_couplings = self.couplings.diagonal()

    @property
    def has_small_closed_support(self) -> bool:
        """Whether no transition leaves the support, and a dense P on it is cheap."""
        support_size = int(np.count_nonzero(self.probabilities))
        is_small = support_size <= planning.MAX_DENSE_OBSERVABLE_STATES
        return is_small and not self.is_truncated

    def get_states(self, indices: Integers) -> Integers:
        return indices if self.sparse_states is None else self.sparse_states[indices]

    def build_batch(self, indices: Integers) -> StateBatch:
        network = self.network
        spins = decode_spins(self.get_states(indices), network.size)
        groups = self.xp.ones((1, 1, 1)), spins[None], compute_scaled_fields(network, spins)[None]
        probabilities = self.device_probabilities[indices]
        return StateBatch(network, network.alpha, indices, probabilities, *groups)

    def get_log_state_probabilities(self, indices: Integers) -> Floats:
        probabilities = self.device_probabilities if is_on_gpu(indices) else self.probabilities
        return compute_log(probabilities[indices])

    def get_log_flipped_probabilities(self, batch: StateBatch) -> Floats:
        targets = self.get_states(batch.indices)[None, :, None] ^ self.xp.asarray(1 << self.labels)
        if self.sparse_states is None:
            return self.get_log_state_probabilities(targets)
        indices = np.searchsorted(self.sparse_states[:-1], targets)
        is_present = self.sparse_states[indices] == targets
        return np.where(is_present, self.get_log_state_probabilities(indices), -np.inf)


class CountEvaluator(ExpectationEvaluator):
    """For a distribution over counts. Spins are aligned with the first unit of their class."""

    def __init__(
        self, network: Network, distribution: CountDistribution, error: float, is_truncated: bool
    ) -> None:
        from ...model.exchangeable import find_exchangeable_partition

        super().__init__(network, distribution, error, is_truncated)
        # The start of a transient distribution refines the network's own classes.
        classes = find_exchangeable_partition(network, distribution.build_fixed_states())
        self.classes = classes
        self.probabilities = np.exp(distribution.log_distribution).ravel()
        self._log_state_probabilities = distribution.compute_log_state_probabilities()
        self.labels, self.signs, self.class_sizes = classes.labels, classes.signs, classes.sizes
        self.couplings = classes.couplings
        self.perturbation_bound = classes.field_error
        self.self_couplings = classes.self_excess + classes.couplings.diagonal()

    def build_batch(self, indices: Integers) -> StateBatch:
        classes = self.classes
        counts = classes.decode_counts(indices)
        group_sizes = np.stack([classes.sizes - counts, counts]).astype(np.float64)
        groups = (
            group_sizes,
            _GROUP_SPINS,
            classes.compute_class_fields(counts) + _GROUP_SPINS * classes.self_excess,
        )
        probabilities = self.probabilities[indices]
        return StateBatch(self.network, classes.alpha, indices, probabilities, *groups)

    def get_log_state_probabilities(self, indices: Integers) -> Floats:
        return self._log_state_probabilities[indices]

    def get_log_flipped_probabilities(self, batch: StateBatch) -> Floats:
        strides = self.classes.encode_counts(np.eye(self.class_sizes.size, dtype=np.int64))
        count_changes = np.where(batch.group_sizes > 0, -batch.spins, 0).astype(np.int64)
        return self.get_log_state_probabilities(batch.indices[:, None] + count_changes * strides)


def create_evaluators(
    network: Network, distribution: Distribution, error: float, is_truncated: bool, xp: Any
) -> list[tuple[Integers, ExpectationEvaluator]]:
    """Return the units and the evaluator of each independent component."""
    if isinstance(distribution, ProductDistribution):
        components = []
        for units, factor in distribution.list_parts():
            subnetwork = network.extract_subnetwork(units)
            if network.schedule.is_single_unit:  # Some steps select a unit of another component.
                unit_fraction = units.size / network.size
                subnetwork = subnetwork.replace(alpha=subnetwork.alpha * unit_fraction)
            nested = create_evaluators(subnetwork, factor, error, is_truncated, xp)
            components += [(units[indices], evaluator) for indices, evaluator in nested]
        return components
    units = np.arange(network.size)
    if isinstance(distribution, CountDistribution):
        return [(units, CountEvaluator(network, distribution, error, is_truncated))]
    assert isinstance(distribution, DenseDistribution | SparseDistribution)
    return [(units, StateEvaluator(network, distribution, error, is_truncated, xp))]
