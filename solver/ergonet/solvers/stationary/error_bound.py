"""A deterministic bound on the error, for a chain without strongly metastable sets.

Let B be the time reversal of the chain about the iterate x, and h a state. The relative error
w = (π/x)/(π_h/x_h) − 1 satisfies w = B w + ρ off h, where ρ is the relative residual. If a vector T
has (I − B) T ≥ c > 0 off h, the maximum principle gives |w| ≤ ‖ρ‖∞ (T − T_h)/c. The mean times to
hit h are such a vector, and a solve to one digit is enough to find them.
"""

import numpy as np

from .cycle import CycleResult
from .newton import Linearization

_MIN_MARGIN = 0.5  # The smallest c to accept, where an exact solve gives 1.
_RMS_RESIDUAL = 0.02
_MAX_SOLVE_COUNT = 3
_REDUCED_PRECISION_ERROR = 1e-4  # of J v, relative to the range of v; see `prepare_product_near`
_MAX_MARGIN_ERROR = 0.1
# Without a coarse correction, more or slower metastable sets delay the Krylov solve too much.
_MAX_AGGREGATE_COUNT, _MAX_COARSE_HITTING_TIME = 16, 1e3


def predict_amplification(result: CycleResult, log_max_flux: float) -> float:
    """Estimate the result of `bound_amplification`, or return ∞ if its solve would be too slow.

    `log_max_flux` is the log of the largest fraction of the total flux that leaves one state.
    """
    hitting_time = np.exp(-log_max_flux)  # Kac's formula
    aggregate_count = len(result.log_weights)
    if aggregate_count > _MAX_AGGREGATE_COUNT:
        return np.inf
    if aggregate_count > 1:
        coarse_time = _compute_coarse_hitting_time(result)
        if coarse_time > _MAX_COARSE_HITTING_TIME:
            return np.inf
        hitting_time += coarse_time
    return 3 * float(hitting_time)


def bound_amplification(linearization: Linearization, residual: float) -> float:
    """Return a bound on the ratio of the error to the residual, or ∞ on failure. Collective.

    `linearization` is of a cycle with one aggregate, and `residual` bounds its relative change.
    """
    comm, layout, flux = linearization.comm, linearization.layout, linearization.flux
    indices = layout.create_indices()
    max_flux = comm.max_entry(flux)
    # The reduction requires the same dtype on all ranks, including those without a maximum.
    is_target = indices == comm.max_entry(np.where(flux == max_flux, indices, -np.inf))
    del indices
    times, margins = layout.create_full(0.0), layout.create_full(0.0)
    atol = _RMS_RESIDUAL * np.sqrt(max(layout.size, 100))
    for _ in range(_MAX_SOLVE_COUNT):
        rhs = np.where(is_target, 0.0, 1 - margins)
        del margins
        # The entry at h makes the mean zero, so that the singular system has a solution.
        rhs[is_target] = -linearization.compute_mean(rhs) / max_flux
        increment = linearization.solve_scaled(rhs, atol, may_enlarge_basis=False)
        if increment is None:
            break
        times += increment
        del rhs, increment
        times -= linearization.compute_mean(times)  # J acts as B on vectors of mean zero.
        max_time = comm.max_entry(times) + comm.max_entry(-times)
        is_exact = (
            linearization.uses_tensor_cores
            or _REDUCED_PRECISION_ERROR * max_time > _MAX_MARGIN_ERROR
        )
        margins = times - linearization.apply_jacobian(times, is_exact)
        # The rows of B sum to 1 only up to the residual, which includes the rounding errors.
        error = 4 * residual + (0 if is_exact else _REDUCED_PRECISION_ERROR)
        margin = -comm.max_entry(np.where(is_target, -np.inf, -margins)) - error * max_time
        if margin >= _MIN_MARGIN:
            # The iterate is within two residuals of x, and normalisation may double both errors.
            return 2 * (max_time / min(margin, 1.0) + 2)
        atol /= 4
    return np.inf


def _compute_coarse_hitting_time(result: CycleResult) -> float:
    """Return the longest mean time in which the coarse chain hits its heaviest aggregate."""
    rates = np.exp(np.minimum(result.log_coarse_matrix - result.log_total_flux, 0))
    np.fill_diagonal(rates, 0)
    others = np.delete(np.arange(len(rates)), result.log_weights.argmax())
    # The shift keeps the system well conditioned, and caps the times far above the limit.
    system = np.diag(rates.sum(axis=1) + 1e-9) - rates
    return float(np.linalg.solve(system[np.ix_(others, others)], np.ones(others.size)).max())
