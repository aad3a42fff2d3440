"""Bounds on the scaled fields βu over sets of states, and on the resulting conditionals."""

from dataclasses import dataclass, replace

import numpy as np

from ...arrays import EPSILON, Floats
from ...model.network import Network
from ...model.responses.base import is_piecewise_monotone
from ...model.transitions import is_monotone_on_grid

_GRID_SIZE = 256


def has_monotone_response(network: Network) -> bool:
    """Return whether `bound_conditionals` applies to the network's response."""
    return is_piecewise_monotone(network.response) or is_monotone_on_grid(network)


def compute_field_tolerances(network: Network) -> Floats:
    """Return a margin for each scaled field that covers rounding, and both sides of a tie."""
    return 4 * (network.size + 2) * EPSILON * network.scaled_field_bounds + 1e-150


def bound_conditionals(network: Network, lower: Floats, upper: Floats) -> tuple[Floats, Floats]:
    """Return the minima and maxima of the conditionals for scaled fields in [`lower`, `upper`].

    Each result has a first axis for the values −1 and +1. The response is monotone except at its
    edges, so its extrema are at the endpoints of the interval or adjacent to an edge.
    """
    response = network.response
    at_lower = np.exp(response.compute_log_tails(lower))
    at_upper = np.exp(response.compute_log_tails(upper))
    minima, maxima = np.minimum(at_lower, at_upper), np.maximum(at_lower, at_upper)
    edges = np.array(response.edges)
    for point in np.r_[edges, np.nextafter(edges, -np.inf), np.nextafter(edges, np.inf)]:
        is_inside = (lower <= point) & (point <= upper)
        probabilities = np.exp(response.compute_log_tails(np.array([point])))
        minima[:, is_inside] = np.minimum(minima[:, is_inside], probabilities)
        maxima[:, is_inside] = np.maximum(maxima[:, is_inside], probabilities)
    return minima, maxima


@dataclass(frozen=True, eq=False)
class ShellFieldBounds:
    """Values in [`lower`, `upper`] with Σ ((value − `means`) / `scales`)² ≤ `squared_radii`.

    With x_j = 1 where unit j differs from a centre c, the aligned field c_i βu_i is b_i − 2(Ax)_i.
    On the Hamming shell Σx = d each lies in an interval, given by the d largest and d smallest
    entries of its row. Together they lie in an ellipsoid, since ‖x − d/N‖² = d(N − d)/N. So few can
    be extreme at once, which bounds their order statistics. Row d of an array is for the shell d.
    """

    lower: Floats
    upper: Floats
    means: Floats
    scales: Floats
    squared_radii: Floats
    tolerance: float

    @classmethod
    def build(cls, network: Network, centre: Floats) -> ShellFieldBounds:
        """Return the bounds on the scaled fields, aligned with the spins `centre`."""
        unit_count = network.size
        couplings = centre[:, None] * network.conditionals.couplings * centre
        centre_fields = couplings.sum(axis=1) - centre * network.conditionals.offsets
        ascending = np.sort(couplings, axis=1).T
        lower, upper = (
            centre_fields - 2 * np.cumulative_sum(rows, axis=0, include_initial=True)
            for rows in (ascending[::-1], ascending)
        )
        distances = np.arange(unit_count + 1)
        row_means = couplings.mean(axis=1)
        means = centre_fields - 2 * np.outer(distances, row_means)
        residuals = couplings - row_means[:, None]
        tolerances = compute_field_tolerances(network)
        scales = np.linalg.norm(residuals, axis=1) + tolerances
        norm = np.linalg.norm(residuals / scales[:, None], 2) * (1 + 1e-9)
        squared_radii = 4 * norm**2 * distances * (unit_count - distances) / unit_count
        return cls(lower, upper, means, scales, squared_radii, float(tolerances.max()))

    def bound_order_statistics(self) -> Floats:
        """Return lower bounds on the values in ascending order."""
        grids = np.linspace(self.lower.min(axis=1), self.means.max(axis=1), _GRID_SIZE, axis=1)
        bounds = np.sort(self.lower, axis=1)
        for distance, grid in enumerate(grids):
            deviations = np.maximum(self.means[distance] - grid[:, None], 0) / self.scales
            is_feasible = self.lower[distance] <= grid[:, None]
            costs = np.sort(np.where(is_feasible, deviations, np.inf), axis=1) ** 2
            # At most this many values can be at or below each point of the grid.
            max_counts = (costs.cumsum(axis=1) <= self.squared_radii[distance]).sum(axis=1)
            indices = np.searchsorted(max_counts, np.arange(self.scales.size), side="right")
            np.maximum(bounds[distance], np.append(-np.inf, grid)[indices], out=bounds[distance])
        return bounds - self.tolerance

    def bound_deviations(self, midpoints: Floats) -> Floats:
        """Return upper bounds on |value − `midpoints`| in descending order."""
        shifts = midpoints[:, None]
        lower = np.minimum(self.lower - shifts, -(self.upper - shifts))
        means = -np.abs(self.means - shifts)
        negated = replace(self, lower=lower, upper=np.zeros_like(lower), means=means)
        return -negated.bound_order_statistics()
