"""The orbit x → −x → x, for an odd activation without bias and a Q with a negative eigenvalue.

With the damping c = α/(2 − α) and the scaled fields u = −μ W x, the state x = c σ(u) lies on such
an orbit. These states are the stationary points of ½ xᵀWx + Σ c G(x/c)/μ, whose Hessian at 0 is Q.
So descent along a direction of negative curvature ends at one. The orbit is often unstable, and
simulation would miss it.

At a high gain each step is implicit in σ, so that the step size does not shrink with the gain.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice

import numpy as np

from ...arrays import EPSILON, Floats
from ...linalg.distributed_matrix import DistributedMatrix, ScaledMatrix
from ...linalg.smallest_eigenpair import SmallestEigenpairSolver
from ..activation import Activation
from ..network import AnalogNetwork
from .search import MAX_DENSE_NEWTON_UNITS, RESIDUAL_RTOL

_FIELD_ROUNDING = 8 * EPSILON  # relative to Σ|w| times max |x|
_MIN_EXPLICIT_LEAK = 0.05
_MAX_DESCENT_STEPS = 100_000
_MAX_NEWTON_STEPS = 12
_SHRINK_FACTOR, _MAX_SHRINK_STEPS = 0.7, 45
_MAX_PROXIMAL_ITERATIONS = 60
# The gradient at a unit whose inputs cancel is of order 1/gain. So a high gain is reached by
# continuation, through these multiples of the critical gain.
_CONTINUATION_RATIOS = (30, 1e3, 1e5)
_MAX_CONTINUATION_STEPS = 5000
_MAX_ALIGNED_MEAN_DEGREE = 5


def construct_two_cycle(
    network: AnalogNetwork, direction: Floats, violation: float
) -> Floats | None:
    """Return the orbit [x, −x] of `network`, or None if the descent fails. Collective.

    Along `direction`, xᵀQx is −`violation` times the quadratic form of the diagonal term of Q.
    """
    matrix = network.matrix
    squared_scales = network.damping * network.gain
    row_norms = matrix.layout.allgather(matrix.statistics.row_norms)
    scales = (row_norms + 1 / squared_scales) ** -0.5
    equilibrated = SmallestEigenpairSolver(ScaledMatrix(matrix, scales))
    # diag(1/step_sizes) − W is positive semidefinite.
    step_sizes = scales**2 / max(equilibrated.spectrum_upper_bound, 0.1 * equilibrated.norm)

    def compute_gain_ratio(x: Floats) -> float:
        """Return the ratio of the gain to the critical gain, at which xᵀQx = 0."""
        x = x / np.abs(x).max()
        return -float(x @ matrix.multiply_vector(x) / (x @ (x / squared_scales)))

    direction = max(direction, scales * equilibrated.get_vector(), key=compute_gain_ratio)
    direction = _align_signs_on_spanning_tree(matrix, direction, 1 / squared_scales)
    gain_ratio = compute_gain_ratio(direction)
    ratios = [ratio for ratio in _CONTINUATION_RATIOS if 3 * ratio < gain_ratio]
    gains = [network.gain * (ratio / gain_ratio) for ratio in ratios] + [network.gain]
    solvers = [_ProximalDescent(replace(network, gain=gain), step_sizes) for gain in gains]
    state = solvers[0].shrink_state(direction / np.abs(direction / network.damping).max())
    for solver in solvers[:-1]:
        minimizer = solver.find_minimizer(state, 1e-6, _MAX_CONTINUATION_STEPS)
        if minimizer is not None:
            state = minimizer
    # A state that is merely close to the fixed point 0 has a relative residual near `violation`.
    rtol = min(RESIDUAL_RTOL, 1e-3 * violation)
    max_steps = min(equilibrated.max_matvecs, _MAX_DESCENT_STEPS)
    minimizer = solvers[-1].find_minimizer(state, rtol, max_steps)
    return None if minimizer is None else np.array([minimizer, -minimizer])


def _align_signs_on_spanning_tree(
    matrix: DistributedMatrix, direction: Floats, diagonal: Floats
) -> Floats:
    """Return `direction` with the signs that minimise xᵀWx on a maximum spanning tree. Collective.

    On chains and lattices an approximate eigenvector changes sign over long distances. Descent
    turns each change into a domain wall, and walls attract each other too weakly to annihilate.
    `direction` is returned unchanged unless W + diag(`diagonal`) is negative along the result.
    """
    max_entries = _MAX_ALIGNED_MEAN_DEGREE * matrix.size
    if not matrix.is_sparse or matrix.replicated is None or matrix.entry_count > max_entries:
        return direction
    from scipy.sparse import csgraph

    magnitudes = np.abs(direction)
    edge_weights = (abs(matrix.replicated) * magnitudes * magnitudes[:, None]).tocsr()
    edge_weights.eliminate_zeros()
    tree = csgraph.minimum_spanning_tree(-edge_weights)
    root = int(magnitudes.argmax())
    order, parents = csgraph.breadth_first_order(tree, root, directed=False)
    descendants = order[1:]
    if not descendants.size:
        return direction
    units = np.arange(matrix.size)
    ancestors = units.copy()
    ancestors[descendants] = parents[descendants]
    signs = np.sign(direction)
    signs[root] = 1
    signs[descendants] = -np.sign(matrix.replicated[descendants, parents[descendants]])
    # Pointer jumping: each pass doubles the path over which a sign is the product.
    while (ancestors != ancestors[ancestors]).any():
        signs = np.where(ancestors == units, signs, signs * signs[ancestors])
        ancestors = ancestors[ancestors]
    aligned = signs * magnitudes
    curvature = aligned @ (matrix.multiply_vector(aligned) + diagonal * aligned)
    return aligned if curvature < 0 else direction


class _ProximalDescent:
    """The accelerated proximal gradient method with restarts and occasional Newton steps."""

    def __init__(self, network: AnalogNetwork, step_sizes: Floats) -> None:
        self.network = network
        self.matrix = matrix = network.matrix
        self.step_sizes = step_sizes
        self.damping = network.damping
        self._leak = step_sizes / (self.damping * network.gain)
        row_norms = matrix.layout.allgather(matrix.statistics.row_norms)
        self._field_rounding = _FIELD_ROUNDING * row_norms * network.gain

    def shrink_state(self, state: Floats) -> Floats:
        """Return a multiple of `state` at which the objective still decreases outwards."""
        for _ in range(_MAX_SHRINK_STEPS):
            residual = self.network.compute_response(-state[None])[0] - state / self.damping
            if (state / self.network.gain) @ residual > 0:
                break
            state = _SHRINK_FACTOR * state
        return state

    def find_minimizer(self, state: Floats, rtol: float, max_steps: int) -> Floats | None:
        """Descend from `state` until the residual is below `rtol` or due to rounded fields."""
        iterates = self._generate_iterates(state, max_steps)
        allow_rounding = self._field_rounding.max() > rtol
        for iterate in iterates:
            if self._compute_residual(iterate, allow_rounding) < rtol:
                if not allow_rounding or self._compute_residual(iterate) < rtol:
                    return iterate
                # One of the next iterates may have a smaller rounding error.
                candidates = chain([iterate], islice(iterates, _MAX_NEWTON_STEPS))
                best = min(candidates, key=self._compute_residual)
                return best if self._compute_residual(best, allow_rounding) < rtol else iterate
        return None

    def _compute_residual(self, state: Floats, allow_rounding: bool = False) -> float:
        """Return the relative residual of x/c = σ(u); u may be perturbed if `allow_rounding`."""
        if not state.any():
            return np.inf
        network = self.network
        response = state / self.damping
        if allow_rounding:
            fields = -network.gain * self.matrix.multiply_vector(state)
            field_error = self._field_rounding * np.abs(state).max()
            lower = network.activation.function(fields - field_error)
            upper = network.activation.function(fields + field_error)
            residual = response - np.clip(response, lower, upper)
        else:
            residual = response - network.compute_response(-state[None])[0]
        return max(
            np.abs(weight * residual).max() / np.abs(weight * response).max()
            for weight in (1.0, network.alpha)
        )

    def _generate_iterates(self, state: Floats, max_steps: int) -> Iterator[Floats]:
        """Yield every eighth gradient iterate, and all Newton iterates."""
        extrapolated = state
        fields = np.zeros_like(state)
        steps_since_restart = 0
        metric = 1 / self.step_sizes
        relaxation = self._leak / (1 + self._leak)
        is_stiff = self._leak.min() < _MIN_EXPLICIT_LEAK
        next_newton_step = 256 if is_stiff else 4096
        if state.size <= MAX_DENSE_NEWTON_UNITS:
            next_newton_step = 32
        for step in range(1, max_steps):
            previous = state
            if is_stiff or step == next_newton_step:
                state, fields = self._take_implicit_step(extrapolated, fields)
                update = state - extrapolated
            else:  # an explicit step is equally long, and cheaper
                update = self.network.compute_response(extrapolated[None])[0]
                update *= -self.damping
                update -= extrapolated
                update *= relaxation
                state = extrapolated + update
            if step % 8 == 0:
                yield state
            if step == next_newton_step:
                next_newton_step *= 2
                yield from self._generate_newton_iterates(state, fields, step // 8)
            momentum = state - previous
            is_descending = np.einsum("i,i,i", metric, update, momentum) > 0
            steps_since_restart = steps_since_restart + 1 if is_descending else 0
            momentum *= steps_since_restart / (steps_since_restart + 3)
            extrapolated = np.add(momentum, state, out=momentum)

    def _take_implicit_step(self, state: Floats, field_guess: Floats) -> tuple[Floats, Floats]:
        """Return the next state and its scaled fields."""
        rhs = (state - self.step_sizes * self.matrix.multiply_vector(state)) / self.damping
        response, fields = _solve_proximal(self.network.activation, self._leak, rhs, field_guess)
        return self.damping * response, fields

    def _generate_newton_iterates(
        self, state: Floats, fields: Floats, max_matvecs: int
    ) -> Iterator[Floats]:
        network, matrix = self.network, self.matrix
        initial_norm = np.abs(state).max()
        positive_diagonal = matrix.layout.allgather(np.maximum(matrix.statistics.diagonal, 0))
        for _ in range(_MAX_NEWTON_STEPS):
            # The Hessian is W + diag(1/slopes). Scaling by its diagonal decouples saturated units.
            slopes = self.damping * network.gain * network.activation.compute_slope(fields)
            diagonal = 1 / (1 + slopes * positive_diagonal)
            scales = np.sqrt(slopes * diagonal)
            gradient = scales * (fields / network.gain + matrix.multiply_vector(state))
            correction = self._solve_newton_system(scales, diagonal, gradient, max_matvecs)
            state, fields = self._take_implicit_step(state - scales * correction, fields)
            if not np.abs(state).max() > 0.1 * initial_norm:
                return
            yield state

    def _solve_newton_system(
        self, scales: Floats, diagonal: Floats, rhs: Floats, max_matvecs: int
    ) -> Floats:
        """Solve (S W S + diag(`diagonal`)) y = `rhs`, inexactly if the system is large."""
        if rhs.size <= MAX_DENSE_NEWTON_UNITS:
            try:
                return np.linalg.solve(ScaledMatrix(self.matrix, scales, diagonal).to_dense(), rhs)
            except np.linalg.LinAlgError:
                return np.zeros_like(rhs)
        from scipy.sparse.linalg import LinearOperator, minres

        def apply_hessian(vector: Floats) -> Floats:
            return scales * self.matrix.multiply_vector(scales * vector) + diagonal * vector

        rhs_norm = np.abs(rhs).max() or 1.0
        hessian = LinearOperator((rhs.size, rhs.size), apply_hessian, dtype=float)
        return rhs_norm * minres(hessian, rhs / rhs_norm, rtol=1e-12, maxiter=max_matvecs)[0]


def _solve_proximal(
    activation: Activation, leak: Floats, rhs: Floats, guess: Floats
) -> tuple[Floats, Floats]:
    """Return σ(u) and u, where σ(u) + `leak` · u = `rhs`, by Newton's method from `guess`.

    Where σ is concave, the iterates increase monotonically to the root after the first step.
    """
    signs = np.sign(rhs)
    rhs = np.abs(rhs)
    lower_bounds = np.maximum(rhs / (1 + leak), (rhs - 1) / leak)
    fields = np.maximum(signs * guess, lower_bounds)
    responses = np.empty_like(rhs)
    active: slice | np.ndarray = slice(None)
    for _ in range(_MAX_PROXIMAL_ITERATIONS):
        u = fields[active]
        value = activation.function(u)
        slope = activation.compute_slope(u)
        residual = rhs[active] - value - leak[active] * u
        next_u = np.maximum(u + residual / (slope + leak[active]), lower_bounds[active])
        update = next_u - u
        responses[active] = value + slope * update
        fields[active] = next_u
        # The next update would be about the square of this one.
        is_unconverged = np.abs(update) > 1e-3
        if not is_unconverged.any():
            break
        if isinstance(active, slice):
            active = np.flatnonzero(is_unconverged)
        else:
            active = active[is_unconverged]
    return signs * np.clip(responses, 0, 1), signs * fields
