"""The spectrum of P for exchangeable units, by branch and bound over its sectors.

Every sector is either solved or has at least the pairs of an unsolved one, whose bounds cover it.
For each quantity, the sector with the weakest bound is refined until the quantity is resolved, or
until that sector has no refinement left within the budget. The ranges hold at every stage.

Two theorems locate the lowest real eigenvalue:

- With sequential updates, reversing the sign of odd states makes I − P non-negative. Its Perron
  vector can be averaged over all exchanges, so the lowest eigenvalue is the count chain's.
- With parallel updates in detailed balance, a sector with a pair in a class with the scaled
  self-coupling w is tanh(2w) times a compression of P. If w ≥ 0, a negative lowest eigenvalue is
  therefore not in that sector.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from operator import ge
from typing import Any

import numpy as np

from ...arrays import EPSILON, Complexes, Floats
from ...errors import TooLarge
from ...operators.populations.count_operator import CountOperator
from ...operators.populations.sectors import PairCounts, Sectors
from ..monitor import ProgressMonitor
from .operator_spectrum import MAX_DENSE_STATES
from .result import MIN_GAP, Range, Spectrum
from .sector_solver import METHOD, SectorSolver, apply_perron_theorem, solve_count_chain
from .summary import sort_by_modulus
from .tiny_gaps import MAX_TINY_GAP

# Budgets are in modelled seconds, so that a result does not depend on the machine's load.
_MIN_BUDGET_SECONDS = 10.0
_BUDGET_PER_CLASS = 6.0  # In solves of the count chain.
_SPECULATIVE_BUDGET_SECONDS = 0.3  # For a `lowest` that probably lies in a cluster near 0.
_MAX_SQUARED_STATES = 2048
_MODULUS_TOLERANCE = 1e-12
_RANGE_NAMES = "gap_range", "real_gap_range", "lowest_range"


def solve_exchangeable_spectrum(
    build_operator: Callable[[], CountOperator],
    k: int,
    include_extremal: bool,
    monitor: ProgressMonitor,
) -> Spectrum:
    """Return the spectrum of the full chain, from the operator on its counts. Collective."""
    operator = build_operator()
    count_spectrum = solve_count_chain(operator, k, include_extremal, monitor)
    search = _SectorSearch(SectorSolver(Sectors(operator), k, monitor), count_spectrum)
    del operator  # A sector's operator is nearly as large.

    search.resolve_eigenvalues()
    search.resolve_range("gap", _Stage.LEADING, _Stage.SQUARING, _Stage.SPLIT_CHAIN, _Stage.DENSE)
    if include_extremal:
        search.resolve_range("real_gap", *_Stage)
        search.resolve_lowest()
    return search.combine_estimates()


class _Stage(Enum):
    LEADING = auto()  # The eigenvalues of largest modulus.
    EXTREMAL = auto()  # Also the rightmost and the lowest real one.
    SQUARING = auto()  # A tiny 1 − ρ(|A|), from the dense block.
    SPLIT_CHAIN = auto()  # Other tiny gaps.
    DENSE = auto()  # All eigenvalues, if a Krylov solve was not accurate enough.


@dataclass(eq=False)
class _SectorEstimate:
    """The current bounds on one sector's spectrum.

    The lower bound of each range holds for this sector, and while it is unsolved, for all with more
    pairs. The upper bound holds for P. `gap_bound` is a lower bound on 1 − ρ(|A|).
    """

    pairs: PairCounts
    multiplicity: int
    state_count: int
    spectrum: Spectrum
    gap_bound: float = 0.0
    completed_stages: set[_Stage] = field(default_factory=set)

    @property
    def is_solved(self) -> bool:
        return _Stage.LEADING in self.completed_stages

    @property
    def max_omitted_modulus(self) -> float:
        """A bound on the eigenvalues that `spectrum` omits; −1 if there are none."""
        values = self.spectrum.eigenvalues
        if self.is_solved and values.size > self.state_count:
            return -1.0
        return min(abs(values[-1]), 1 - self.spectrum.gap_range[0])

    def merge_spectrum(self, other: Spectrum) -> None:
        """Intersect the ranges, and keep the longer list of eigenvalues."""
        ranges: dict[str, Any] = {}
        for name in _RANGE_NAMES:
            lows, highs = zip(getattr(self.spectrum, name), getattr(other, name), strict=True)
            ranges[name] = max(lows), min(highs)
        longer = max(self.spectrum, other, key=lambda spectrum: spectrum.eigenvalues.size)
        self.spectrum = replace(longer, **ranges)


class _SectorSearch:
    """The sectors' estimates and the remaining budget. Methods that refine are collective."""

    def __init__(self, solver: SectorSolver, count_spectrum: Spectrum) -> None:
        self.solver = solver
        self.sectors = solver.sectors
        self.k = solver.k
        self.count_spectrum = count_spectrum
        no_pairs = (0,) * self.sectors.classes.sizes.size
        count_chain_seconds = solver.estimate_seconds(no_pairs, is_dense=False)
        self.remaining_seconds = max(
            _MIN_BUDGET_SECONDS, _BUDGET_PER_CLASS * len(no_pairs) * count_chain_seconds
        )
        # Like every sector, the count chain is counted without the eigenvalue 1.
        state_count = self.sectors.count_states(no_pairs) - 1
        root = _SectorEstimate(no_pairs, 1, state_count, count_spectrum, 0.0, set(_Stage))
        self.estimates = {no_pairs: root}
        self._add_children(root)

    def resolve_eigenvalues(self) -> None:
        """Refine sectors until the list has `k` eigenvalues."""
        while self.combine_estimates().eigenvalues.size < self.k:
            estimate = max(
                self.estimates.values(),
                key=lambda sector: (sector.max_omitted_modulus, not sector.is_solved),
            )
            if estimate.max_omitted_modulus < 0:
                return
            if not self._refine_sector(estimate, _Stage.LEADING, _Stage.DENSE):
                return

    def resolve_range(self, name: str, *stages: _Stage) -> None:
        """Refine sectors by `stages` until the attribute `name` of the spectrum is a number."""
        while estimate := self._find_limiting_sector(name):
            if not self._refine_sector(estimate, *stages):
                return

    def resolve_lowest(self) -> None:
        """Solve for the Perron roots of negative blocks, then all sectors if the budget allows."""
        while estimate := self._find_limiting_sector("lowest"):
            if self.sectors.get_sign(estimate.pairs) >= 0:
                break
            if not self._refine_sector(estimate, _Stage.LEADING, _Stage.DENSE):
                return
        if estimate and self._has_budget_for_lowest():
            self.resolve_range("lowest", _Stage.EXTREMAL, _Stage.DENSE)

    def combine_estimates(self) -> Spectrum:
        """Return the current spectrum of P."""
        values, errors = _combine_eigenvalues(list(self.estimates.values()), self.k)
        ranges: dict[str, Any] = {name: self._combine_ranges(name) for name in _RANGE_NAMES}
        return replace(self.count_spectrum, eigenvalues=values, errors=errors, **ranges)

    def _combine_ranges(self, name: str) -> Range:
        ranges = [getattr(estimate.spectrum, name) for estimate in self.estimates.values()]
        low, high = sorted(np.min(ranges, axis=0).tolist())  # Rounding can swap them.
        return low, high

    def _find_limiting_sector(self, name: str) -> _SectorEstimate | None:
        """Return the sector with the lowest bound on `name`, or None if that is resolved."""
        range_name = f"{name}_range"
        combined: dict[str, Any] = {range_name: self._combine_ranges(range_name)}
        if getattr(replace(self.count_spectrum, **combined), name) is not None:
            return None
        return min(
            self.estimates.values(),
            key=lambda sector: (getattr(sector.spectrum, range_name)[0], sum(sector.pairs)),
        )

    def _has_budget_for_lowest(self) -> bool:
        """Return whether the budget covers all sectors that may have a lower real eigenvalue."""
        budget = self.remaining_seconds
        classes = self.sectors.classes
        has_only_damped_chains = not classes.self_excess[classes.sizes > 1].any()  # A = (1 − α)^j Q
        if self.count_spectrum.lowest is None or has_only_damped_chains:
            budget = min(budget, _SPECULATIVE_BUDGET_SECONDS)
        min_modulus = max(-self._combine_ranges("lowest_range")[1], 1e-6)
        level = {next(iter(self.estimates))}
        while level and budget >= 0:
            children = {child for pairs in level for child in self.sectors.iterate_children(pairs)}
            level = {
                pairs
                for pairs in children
                if 1 - self.sectors.compute_gap_bound(pairs) > min_modulus
                and self._bound_lowest(pairs) < 0
            }
            for pairs in sorted(level):
                is_dense = self.solver.prefers_dense(pairs, include_extremal=True)
                budget -= self.solver.estimate_seconds(pairs, is_dense)
        return budget >= 0

    def _refine_sector(self, estimate: _SectorEstimate, *stages: _Stage) -> bool:
        """Run the first of `stages` that can improve `estimate`; return False if there is none."""
        for stage in stages:
            if stage in estimate.completed_stages:
                continue
            if stage is _Stage.SQUARING:
                has_run = self._solve_by_squaring(estimate)
            elif stage is _Stage.SPLIT_CHAIN:
                has_run = self._solve_split_chain(estimate)
            else:
                has_run = self._solve_block(estimate, stage)
            if has_run:
                return True
        return False

    def _solve_block(self, estimate: _SectorEstimate, stage: _Stage) -> bool:
        pairs = estimate.pairs
        if stage is _Stage.DENSE and estimate.state_count > MAX_DENSE_STATES:
            return False
        is_extremal = stage is _Stage.EXTREMAL
        is_dense = stage is _Stage.DENSE or self.solver.prefers_dense(pairs, is_extremal)
        if self.sectors.is_zero(pairs):
            zeros = np.zeros(min(estimate.state_count, self.k))
            spectrum = replace(
                estimate.spectrum, eigenvalues=np.append(1 + 0j, zeros), errors=np.append(0, zeros)
            )
            gap_bound = 1.0
        else:
            seconds = self.solver.estimate_seconds(pairs, is_dense)
            if seconds > self.remaining_seconds:
                return False
            self.remaining_seconds -= seconds
            spectrum, gap_bound = self.solver.solve(pairs, is_dense or is_extremal, is_dense)

        estimate.completed_stages |= {_Stage.LEADING, stage}
        if is_dense:
            estimate.completed_stages |= {_Stage.EXTREMAL, _Stage.DENSE}
        estimate.merge_spectrum(spectrum)
        self._tighten_gap_bound(estimate, gap_bound)
        self._add_children(estimate)
        return True

    def _solve_by_squaring(self, estimate: _SectorEstimate) -> bool:
        if not self._may_have_tiny_gap(estimate) or estimate.state_count > _MAX_SQUARED_STATES:
            return False
        estimate.completed_stages.add(_Stage.SQUARING)
        gap_range = self.solver.solve_by_squaring(estimate.pairs)
        if sign := self.sectors.get_sign(estimate.pairs):
            spectrum = replace(_create_bounded_spectrum(gap_range[0]), gap_range=gap_range)
            estimate.merge_spectrum(apply_perron_theorem(spectrum, sign))
        self._tighten_gap_bound(estimate, gap_range[0])
        return True

    def _may_have_tiny_gap(self, estimate: _SectorEstimate) -> bool:
        if self._combine_ranges("real_gap_range")[1] <= MIN_GAP:  # The gap underflows.
            return False
        return estimate.is_solved and estimate.spectrum.gap_range[0] < MAX_TINY_GAP

    def _solve_split_chain(self, estimate: _SectorEstimate) -> bool:
        if not self._may_have_tiny_gap(estimate):
            return False
        estimate.completed_stages.add(_Stage.SPLIT_CHAIN)
        with suppress(TooLarge):  # The previous ranges remain valid.
            spectrum = self.solver.solve_split_chain(estimate.pairs)
            # Its eigenvalues are not all this sector's, so only the gaps carry over.
            gap, real_gap = spectrum.gap_range, spectrum.real_gap_range
            gaps_only = replace(estimate.spectrum, gap_range=gap, real_gap_range=real_gap)
            estimate.merge_spectrum(gaps_only)
            if sign := self.sectors.get_sign(estimate.pairs):
                perron_gap = real_gap if sign > 0 else gap
                self._tighten_gap_bound(estimate, perron_gap[0])
        return True

    def _tighten_gap_bound(self, estimate: _SectorEstimate, gap_bound: float) -> None:
        """Apply a lower bound on 1 − ρ(|A|) to this sector and those with more pairs."""
        for other in self.estimates.values():
            is_descendant = all(map(ge, other.pairs, estimate.pairs, strict=True))
            if is_descendant and gap_bound > other.gap_bound:
                other.gap_bound = gap_bound
                other.merge_spectrum(_create_bounded_spectrum(gap_bound))

    def _add_children(self, parent: _SectorEstimate) -> None:
        """Add the sectors with one more pair, once all that have one pair fewer are solved."""
        for pairs in self.sectors.iterate_children(parent.pairs):
            parents = list(map(self.estimates.get, self.sectors.iterate_parents(pairs)))
            bounds = [sector.gap_bound for sector in parents if sector and sector.is_solved]
            if pairs not in self.estimates and len(bounds) == len(parents):
                self.estimates[pairs] = self._create_estimate(pairs, max(bounds))

    def _create_estimate(self, pairs: PairCounts, inherited_gap_bound: float) -> _SectorEstimate:
        sectors = self.sectors
        gap_bound = sectors.compute_gap_bound(pairs)
        if sectors.has_constant_row_sums(pairs):
            spectrum = _create_perron_spectrum(gap_bound)
        else:
            gap_bound = max(gap_bound, inherited_gap_bound)
            spectrum = _create_bounded_spectrum(gap_bound)
        low, high = spectrum.lowest_range
        spectrum = replace(spectrum, lowest_range=(max(low, self._bound_lowest(pairs)), high))
        multiplicity, state_count = sectors.compute_multiplicity(pairs), sectors.count_states(pairs)
        return _SectorEstimate(pairs, multiplicity, state_count, spectrum, gap_bound)

    def _bound_lowest(self, pairs: PairCounts) -> float:
        """Return a value below which the lowest eigenvalue of P is not in this sector."""
        if self.sectors.is_sequential:
            return 1.0
        self_couplings = self.sectors.classes.self_excess[np.flatnonzero(pairs)]
        return 0.0 if self.sectors.is_reversible and (self_couplings >= 0).any() else -1.0


def _combine_eigenvalues(estimates: list[_SectorEstimate], k: int) -> tuple[Complexes, Floats]:
    """Return up to `k` eigenvalues of P and their errors, as far as no omitted one is larger."""
    spectra = [estimate.spectrum for estimate in estimates]
    values = np.concatenate([spectrum.eigenvalues[1:] for spectrum in spectra])
    errors = np.concatenate([spectrum.errors[1:] for spectrum in spectra])
    multiplicities = [min(estimate.multiplicity, k) for estimate in estimates]
    repeats = np.repeat(multiplicities, [spectrum.errors.size - 1 for spectrum in spectra])
    order = sort_by_modulus(values)
    cutoff = max(estimate.max_omitted_modulus for estimate in estimates) - _MODULUS_TOLERANCE
    order = order[np.logical_and.accumulate((np.abs(values) + errors)[order] >= cutoff)]
    order = order[: np.searchsorted(repeats[order].cumsum(), k) + 1]
    order = np.repeat(order, repeats[order])[: k - 1]
    return np.append(1, values[order]), np.append(0, errors[order])


def _create_bounded_spectrum(gap_bound: float) -> Spectrum:
    """Return the ranges that follow from a spectral radius of at most 1 − `gap_bound`."""
    ranges = (gap_bound, 1.0), (gap_bound, 2.0), (gap_bound - 1, 1.0)
    return Spectrum(np.ones(1, dtype=complex), np.zeros(1), *ranges, METHOD, "none")


def _create_perron_spectrum(gap: float) -> Spectrum:
    """Return the partial spectrum of a non-negative block whose rows sum to 1 − `gap`."""
    root = 1 - gap
    values, errors = np.array([1, root], dtype=complex), np.array([0, EPSILON * root])
    return Spectrum(values, errors, (gap, gap), (gap, gap), (gap - 1, root), METHOD, "none")
