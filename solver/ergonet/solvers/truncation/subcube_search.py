"""A proof that every state soon reaches a restart state, by branch and bound over subcubes.

A subcube is a row of ±1, with 0 for a free unit. Interval bounds on the fields give a subcube for
the next state, and a lower bound on the probability of being in it. A subcube whose images do not
reach a restart state is split. This suits sparse weights, and units that few others control.
"""

from dataclasses import dataclass

import numpy as np

from ...arrays import Floats, Integers
from ...model.network import Network
from ...model.states import encode_states
from .field_bounds import bound_conditionals, compute_field_tolerances

MIN_LOG_PROBABILITY = -600.0  # Keeps T/p in range.
_MAX_SUBCUBE_STEPS = 2**16
_MAX_STALLED_STEPS = 8
_MAX_DESCENT_STEPS = 512
_RELIABLE_PROBABILITY = 0.99
_LIKELY_PROBABILITY = 0.499


@dataclass(eq=False)
class _Subcubes:
    """Rows of `values`, each reached in `step_counts` steps with at least its log probability."""

    values: Floats
    step_counts: Floats
    log_probabilities: Floats

    def select_rows(self, indices: np.ndarray) -> _Subcubes:
        return _Subcubes(*(array[indices] for array in vars(self).values()))


def search_subcubes(network: Network, targets: Integers) -> tuple[float, Integers]:
    """Return a bound on the mean time to `targets` from any state, which may be infinite.

    Also returns any states that were shown not to descend to a target.
    """
    search = _SubcubeSearch(network, targets)
    subcubes = search.fix_controlled_units(_RELIABLE_PROBABILITY)
    if network.schedule.is_single_unit or (network.alpha < 1).any():
        search.record_arrivals(search.fix_controlled_units(_LIKELY_PROBABILITY))
        if search.max_step_count or network.schedule.is_single_unit:
            return search.get_time_bound(), targets[:0]
    while subcubes.values.size:
        subcubes = search.iterate_images(subcubes)
        is_state = subcubes.values.all(axis=1)
        if is_state.any() or search.subcube_step_count > _MAX_SUBCUBE_STEPS:
            return np.inf, encode_states(subcubes.values[is_state] > 0)
        subcubes = search.split_subcubes(subcubes)
    return search.get_time_bound(), targets[:0]


class _SubcubeSearch:
    """The steps of the search, and the worst T and log p among the arrivals so far."""

    def __init__(self, network: Network, targets: Integers) -> None:
        self.network, self.targets = network, targets
        self.couplings, self.offsets = network.conditionals.couplings, network.conditionals.offsets
        self.tolerances = compute_field_tolerances(network)
        self.subcube_step_count = 0
        self.max_step_count, self.min_log_probability = 0.0, 0.0

    def get_time_bound(self) -> float:
        """Return T/p over the recorded arrivals."""
        if not self.max_step_count or self.min_log_probability < MIN_LOG_PROBABILITY:
            return np.inf
        return float(self.max_step_count * np.exp(-self.min_log_probability))

    def record_arrivals(self, subcubes: _Subcubes) -> np.ndarray:
        """Record the subcubes that are single target states, and return their mask."""
        values = subcubes.values
        has_arrived = values.all(axis=1) & np.isin(encode_states(values > 0), self.targets)
        if has_arrived.any():
            arrived = subcubes.select_rows(has_arrived)
            self.max_step_count = max(self.max_step_count, arrived.step_counts.max(), 1)
            self.min_log_probability = min(self.min_log_probability, *arrived.log_probabilities)
        return has_arrived

    def compute_min_conditionals(self, values: Floats) -> Floats:
        """Return lower bounds on the probabilities that each updated unit is −1 and +1."""
        means = values @ self.couplings.T - self.offsets
        radii = (values == 0) @ np.abs(self.couplings.T) + self.tolerances
        return bound_conditionals(self.network, means - radii, means + radii)[0]

    def fix_controlled_units(self, min_probability: float) -> _Subcubes:
        """Return the subcube that any state reaches as units are fixed by those fixed earlier.

        Each stage lasts until its units have probably been updated, and no fixed unit deviates.
        """
        network = self.network
        is_synchronous = network.schedule.is_synchronous
        rates = network.alpha if is_synchronous else network.alpha / network.size
        values = np.zeros(network.size)
        step_count = log_probability = 0.0
        while True:
            p_down, p_up = self.compute_min_conditionals(values)
            is_up = np.where(values == 0, p_up > p_down, values > 0)
            probabilities = np.where(is_up, p_up, p_down)
            is_new = (values == 0) & (probabilities >= min_probability)
            if not is_new.any():
                return _Subcubes(values[None], np.array([step_count]), np.array([log_probability]))
            values = np.where(is_new, np.where(is_up, 1.0, -1.0), values)
            deviations = (rates * (1 - probabilities))[values != 0]
            no_deviation = np.prod(1 - deviations) if is_synchronous else 1 - deviations.sum()
            # Given no deviation, a unit is updated at least at this rate in each step.
            rate = (rates * probabilities)[is_new].min()
            is_certain = is_synchronous and (rates[is_new] == 1).all()
            # This duration updates all new units with a probability of at least 0.99.
            duration = 1 if is_certain else np.ceil(np.log(100 * is_new.sum()) / rate)
            step_count += duration
            log_probability += duration * np.log(no_deviation) + (0 if is_certain else np.log(0.99))

    def iterate_images(self, subcubes: _Subcubes) -> _Subcubes:
        """Iterate synchronous updates; return the smallest image of each that reaches no target."""
        smallest = subcubes.select_rows(np.arange(len(subcubes.values)))
        indices = np.arange(len(smallest.values))
        is_unresolved = np.ones(indices.size, dtype=bool)
        while indices.size:
            has_arrived = self.record_arrivals(subcubes)
            is_unresolved[indices[has_arrived]] = False
            fixed_counts = np.count_nonzero(subcubes.values, axis=1)
            is_smaller = fixed_counts > np.count_nonzero(smallest.values[indices], axis=1)
            for name, array in vars(smallest).items():
                array[indices[is_smaller]] = getattr(subcubes, name)[is_smaller]
            limits = np.where(subcubes.values.all(axis=1), _MAX_DESCENT_STEPS, _MAX_STALLED_STEPS)
            is_active = subcubes.step_counts - smallest.step_counts[indices] < limits
            is_active &= ~has_arrived & (self.subcube_step_count <= _MAX_SUBCUBE_STEPS)
            indices, subcubes = indices[is_active], subcubes.select_rows(is_active)
            images = self.compute_images(subcubes)
            has_changed = (images.values != subcubes.values).any(axis=1)
            indices, subcubes = indices[has_changed], images.select_rows(has_changed)
        return smallest.select_rows(is_unresolved)

    def compute_images(self, subcubes: _Subcubes) -> _Subcubes:
        """Return the subcubes that probably contain the next state."""
        alpha = self.network.alpha
        self.subcube_step_count += len(subcubes.values)
        p_down, p_up = self.compute_min_conditionals(subcubes.values)
        values = np.where(p_up > p_down, 1.0, -1.0)
        probabilities = np.maximum(p_down, p_up)
        values[probabilities < _LIKELY_PROBABILITY] = 0
        probabilities = alpha * probabilities + np.where(values == subcubes.values, 1 - alpha, 0)
        log_probabilities = np.log(np.where(values == 0, 1, probabilities)).sum(axis=1)
        return _Subcubes(
            values, subcubes.step_counts + 1, subcubes.log_probabilities + log_probabilities
        )

    def split_subcubes(self, subcubes: _Subcubes) -> _Subcubes:
        """Merge equal subcubes, and bisect each along its most influential free unit."""
        values, inverse = np.unique(subcubes.values, axis=0, return_inverse=True)
        merged = _Subcubes(values, np.zeros(len(values)), np.zeros(len(values)))
        np.maximum.at(merged.step_counts, inverse, subcubes.step_counts)
        np.minimum.at(merged.log_probabilities, inverse, subcubes.log_probabilities)
        is_free = values == 0
        influences = np.abs(self.couplings) / (self.network.scaled_field_bounds[:, None] + 1e-150)
        units = np.where(is_free, is_free @ influences, -1).argmax(axis=1)
        halves = merged.select_rows(np.arange(len(values)).repeat(2))
        halves.values[np.arange(2 * len(values)), units.repeat(2)] = np.tile([-1, 1], len(values))
        return halves
