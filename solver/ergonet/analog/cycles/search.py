"""A search for cycles by simulation and Newton's method, where none can be constructed.

A slowly decaying oscillation is almost periodic, so a small residual is not sufficient. Every
witness has a residual below 1e-10 of its width, and passes a second, independent test.
"""

from collections.abc import Callable

import numpy as np

from ...arrays import EPSILON, Floats
from ..integrators.convergence import run_until_converged
from ..integrators.stepper import Stepper

RESIDUAL_RTOL = 1e-10  # relative to the orbit's width, as is the next constant
_CORRECTION_RTOL = 1e-6
_MIN_RELATIVE_WIDTH = 1e-4
MAX_DENSE_NEWTON_UNITS = 400  # up to this size, Newton's method assembles its matrix
_MAX_EXTENDED_SEARCH_UNITS = 100
_EXTENDED_SEARCH_PERIODS = (2, 3, 4)
_BATCH_MULTIPLICATIONS = 2e7  # per step of all initial states
_TRAJECTORY_MULTIPLICATIONS = 2e10
_MAX_GMRES_BASIS_ENTRIES = 2e7
_FAILED_CORRECTION = 4.0  # exceeds the diameter of the state space


def search_cycle(stepper: Stepper, direction: Floats, seed: int) -> Floats | None:
    """Return a cycle of `stepper`, or None. Collective.

    Up to four initial states lie along `direction`, and the others are random from `seed`.
    """
    network = stepper.network
    step_cost = network.matrix.entry_count + 30 * network.unit_count
    start_count = int(np.clip(_BATCH_MULTIPLICATIONS / step_cost, 2, 32))
    max_steps = int(np.clip(_TRAJECTORY_MULTIPLICATIONS / step_cost, 300, 1000))
    midpoint = (1 + network.activation.lower_bound) / 2
    radius = (1 - network.activation.lower_bound) / 2
    starts = network.generate_random_states(range(start_count), seed)
    amplitudes = np.array([1, -1, 0.3, -0.3])[: start_count // 2, None]
    starts[: len(amplitudes)] = midpoint + radius * amplitudes * direction / np.abs(direction).max()
    result = run_until_converged(stepper, starts.copy(), max_steps, tol=1e-9)

    cycles = [orbit for orbit in result.orbits if orbit is not None and len(orbit) > 1]
    guesses = [(orbit[0], len(orbit)) for orbit in sorted(cycles, key=len)[:4]]
    # Newton's method also finds cycles that are unstable or attract too slowly.
    unconverged = result.final_states[[orbit is None for orbit in result.orbits]]
    if network.unit_count <= _MAX_EXTENDED_SEARCH_UNITS:
        for period in _EXTENDED_SEARCH_PERIODS:
            guesses += [(state, period) for state in unconverged[:4]]
        guesses += [(state, 2) for state in starts[:6]]
    else:
        guesses += [(state, 2) for state in unconverged[:1]]
    for state, period in guesses:
        orbit = refine_cycle(stepper, state, period)
        if orbit is not None:
            return orbit
    return None


def refine_cycle(stepper: Stepper, state: Floats, period: int) -> Floats | None:
    """Return the cycle of minimal `period` that Newton's method reaches from `state`, or None.

    The next correction estimates the distance to an exact cycle, and must be far below the orbit's
    width. For a decaying oscillation the two are comparable.
    """
    network = stepper.network
    perturbation = EPSILON * np.random.default_rng(0).choice([-1.0, 1.0], state.size)

    def compute_residuals(states: Floats) -> Floats:
        return stepper.compute_trajectories(states, period)[:, -1] - states

    max_iterations = 12 if state.size <= MAX_DENSE_NEWTON_UNITS else 5
    for _ in range(max_iterations):
        trajectory = stepper.compute_trajectories(state[None], period)[0]
        residual = trajectory[-1] - state
        magnitude = np.abs(trajectory).max()
        width = np.abs(trajectory[:-1] - state).max(axis=1).min()
        if width < _MIN_RELATIVE_WIDTH * max(magnitude, network.alpha.max()):
            return None
        # The perturbation models the part of the residual that is lost to rounding.
        perturbed_residual = residual + magnitude * perturbation
        correction = _compute_newton_step(compute_residuals, state, perturbed_residual)
        min_width = max(
            np.abs(residual).max() / RESIDUAL_RTOL, np.abs(correction).max() / _CORRECTION_RTOL
        )
        if width > min_width:
            return np.vstack([state, trajectory[:-1]])
        state = np.clip(state + correction, network.activation.lower_bound, 1)
    return None


def _compute_newton_step(
    function: Callable[[Floats], Floats], point: Floats, residual: Floats
) -> Floats:
    """Return −J⁻¹ `residual`, with J by central differences, or `_FAILED_CORRECTION` entries."""
    step = 1e-6 * max(np.abs(point).max(), 1e-100)

    def differentiate_along(directions: Floats) -> Floats:
        values = function(np.vstack([point + step * directions, point - step * directions]))
        return (values[: len(directions)] - values[len(directions) :]) / (2 * step)

    if point.size <= MAX_DENSE_NEWTON_UNITS:
        try:
            return -np.linalg.solve(differentiate_along(np.eye(point.size)).T, residual)
        except np.linalg.LinAlgError:
            return np.full(point.size, _FAILED_CORRECTION)
    from scipy.sparse.linalg import LinearOperator, gmres

    def apply_jacobian(vector: Floats) -> Floats:
        scale = np.abs(vector).max() or 1.0
        return scale * differentiate_along(vector[None] / scale)[0]

    jacobian = LinearOperator((point.size, point.size), apply_jacobian, dtype=float)
    restart = int(np.clip(_MAX_GMRES_BASIS_ENTRIES / point.size, 10, 100))
    correction, _ = gmres(jacobian, -residual, rtol=1e-3, restart=restart, maxiter=4)
    if np.linalg.norm(apply_jacobian(correction) + residual) <= 0.1 * np.linalg.norm(residual):
        return correction
    return np.full(point.size, _FAILED_CORRECTION)
