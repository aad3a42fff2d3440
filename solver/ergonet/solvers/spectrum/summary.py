"""The conversion of eigenvalue estimates to the ranges of a `Spectrum`."""

from dataclasses import replace

import numpy as np

from ...arrays import Complexes, Floats, Integers
from ...model.recurrence import RecurrentClass
from .estimates import MAX_ERROR, Eigensolver, EigenvalueEstimates
from .result import Range, Spectrum

_UNKNOWN_LOWEST = -1.0, 1.0


def build_spectrum(
    solver: Eigensolver, k: int, state_count: int, method: str, include_extremal: bool = True
) -> Spectrum:
    """Return the spectrum, with extremal solves only if the `k` leading eigenvalues require it."""
    leading = _remove_unit_eigenvalue(solver.compute_leading(k))
    gap, real_gap = _bound_gaps(leading)
    has_omitted = 0 < leading.values.size < state_count - 1
    max_omitted_modulus = np.abs(leading.values[-1]) if has_omitted else 0.0
    is_accurate = leading.values.size > 0 and leading.errors.max() < MAX_ERROR
    may_omit_rightmost = max_omitted_modulus > 0 and (
        leading.values.real.max() < max_omitted_modulus - leading.errors.max()
    )
    if not is_accurate or may_omit_rightmost:
        real_gap = gap[0], real_gap[1]
        if include_extremal:
            _, real_gap = _bound_gaps(_remove_unit_eigenvalue(solver.compute_rightmost()))
    lowest = _bound_lowest(leading) if is_accurate else _UNKNOWN_LOWEST
    if not lowest[1] < 0:
        low, high = _UNKNOWN_LOWEST
        if include_extremal:
            low, high = _bound_lowest(solver.compute_leftmost())
        lowest = max(low, gap[0] - 1), min(high, lowest[1])
    return Spectrum(
        *_list_resolved_eigenvalues(leading), gap, real_gap, lowest, method, solver.name
    )


def build_truncated_spectrum(slow_modes: EigenvalueEstimates, solver_name: str) -> Spectrum:
    """Return the spectrum from `slow_modes`; the omitted modes are bounded only by the slowest."""
    slow_modes = _remove_unit_eigenvalue(slow_modes)
    gap, real_gap = _bound_gaps(slow_modes)
    ranges = gap, (gap[0], real_gap[1]), (gap[0] - 1, _bound_lowest(slow_modes)[1])
    return Spectrum(*_list_resolved_eigenvalues(slow_modes), *ranges, "truncated", solver_name)


def is_resolved(spectrum: Spectrum, include_extremal: bool, requires_lowest: bool = True) -> bool:
    """Return whether `gap` is a number, and with `include_extremal` `real_gap` and `lowest` too."""
    extremal = [spectrum.real_gap, spectrum.lowest] if requires_lowest else [spectrum.real_gap]
    return spectrum.gap is not None and not (include_extremal and None in extremal)


def apply_class_structure(spectrum: Spectrum, classes: list[RecurrentClass]) -> Spectrum:
    """Set the ranges that the number and the periods of the recurrent `classes` determine."""
    periods = [recurrent_class.period for recurrent_class in classes]
    if len(periods) > 1:
        spectrum = replace(spectrum, gap_range=(0.0, 0.0), real_gap_range=(0.0, 0.0))
    if any(period > 1 for period in periods):
        spectrum = replace(spectrum, gap_range=(0.0, 0.0))
    if any(period % 2 == 0 for period in periods):
        spectrum = replace(spectrum, lowest_range=(-1.0, -1.0))
    return spectrum


def add_feedforward_units(spectrum: Spectrum, state_count: int, alpha: Floats, k: int) -> Spectrum:
    """Extend the `spectrum` of a chain of `state_count` states by feed-forward units.

    Each unit adds the previous eigenvalues times 1 − α.
    """
    values, errors = spectrum.eigenvalues, spectrum.errors
    max_omitted_modulus = abs(values[-1]) if values.size < state_count else 0.0
    for factor in 1 - alpha:
        values, errors = np.append(values, factor * values), np.append(errors, factor * errors)
        order = np.argsort(-np.abs(values).round(12), kind="stable")[:k]
        order = order[np.abs(values[order]) >= max_omitted_modulus - 1e-9]
        values, errors = values[order], errors[order]
    max_gap, min_factor = float(alpha.min(initial=2)), float(np.prod(1 - alpha))
    lowest = np.array(spectrum.lowest_range)
    return replace(
        spectrum,
        eigenvalues=values[:k] + 0,  # Adding 0 removes −0.
        errors=errors[:k],
        gap_range=_convert_to_range(np.minimum(spectrum.gap_range, max_gap)),
        real_gap_range=_convert_to_range(np.minimum(spectrum.real_gap_range, max_gap)),
        lowest_range=_convert_to_range(np.minimum(lowest, min_factor * lowest) + 0),
    )


def sort_by_modulus(values: Complexes) -> Integers:
    """Return the indices by decreasing modulus, then real part, then imaginary part."""
    return np.lexsort((-values.imag, -values.real.round(9), -np.abs(values).round(12)))


def _remove_unit_eigenvalue(estimates: EigenvalueEstimates) -> EigenvalueEstimates:
    """Remove the eigenvalue 1, which is absent if others on the unit circle have displaced it."""
    distances = np.abs(estimates.values - 1)
    if not distances.min(initial=1) < 1e-3:
        return estimates
    return estimates.select(np.arange(distances.size) != distances.argmin())


def _list_resolved_eigenvalues(estimates: EigenvalueEstimates) -> tuple[Complexes, Floats]:
    """Return 1 and the eigenvalues before the first unresolved one, and their errors."""
    resolved = estimates.select(~np.logical_or.accumulate(estimates.errors > MAX_ERROR))
    order = sort_by_modulus(resolved.values)
    return np.append(1, resolved.values[order]), np.append(0, resolved.errors[order])


def _bound_gaps(estimates: EigenvalueEstimates) -> tuple[Range, Range]:
    """Return bounds on 1 − max |λ| and on 1 − max Re λ."""
    if not estimates.values.size:
        return (0.0, 1.0), (0.0, 2.0)

    def bound_gap(parts: Floats, max_gap: float) -> Range:
        upper, lower = (parts + estimates.outer_bounds).max(), (parts - estimates.errors).max()
        return _convert_to_range(np.clip([1 - upper, 1 - lower], 0, max_gap))

    return bound_gap(np.abs(estimates.values), 1.0), bound_gap(estimates.values.real, 2.0)


def _bound_lowest(estimates: EigenvalueEstimates) -> Range:
    """Return bounds on the lowest real eigenvalue, if `estimates` include all to its left."""
    values, errors = estimates.values, estimates.errors
    if not values.size:
        return _UNKNOWN_LOWEST
    may_be_real = np.abs(values.imag) <= errors
    is_last = values.real == values.real.max()
    low = (values.real - estimates.outer_bounds)[may_be_real | is_last].min()
    high = (values.real + errors)[may_be_real & (errors < MAX_ERROR)].min(initial=1.0)
    return float(max(low, -1.0)), float(high)


def _convert_to_range(bounds: Floats) -> Range:
    return float(bounds[0]), float(bounds[1])
