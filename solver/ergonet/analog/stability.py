"""Linear stability of a fixed point, in the synchronous map and in the flow.

With S the diagonal matrix of the activations' slopes, the Jacobians are Id + A (S W − Id) for
A = diag α, and T⁻¹ (S W − Id) for T = diag τ. If W is symmetric, both are similar to symmetric
matrices.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..arrays import Complexes, Floats
from ..errors import InputError, TooLarge
from ..linalg.distributed_matrix import ScaledMatrix
from ..linalg.smallest_eigenpair import SmallestEigenpairSolver
from ..notebook import HtmlReprMixin
from ..runtime.communicator import ranks_of
from .cycles.eigenvalue_bounds import BOUNDARY_RTOL
from .network import AnalogNetwork
from .validation import parse_positive_per_unit

_MAX_DENSE_UNITS = 1000  # up to this size, all eigenvalues are computed
_FIXED_POINT_ATOL = 1e-6


@dataclass(frozen=True, eq=False)
class Stability(HtmlReprMixin):
    """The result of `stability`.

    Attributes
    ----------
    in_map, in_flow
        ``"stable"``, ``"unstable"``, or ``"marginal"`` if the eigenvalues are inconclusive.
    map_radius, flow_rate
        The spectral radius of the map's Jacobian, and the spectral abscissa of the flow's.
    map_eigenvalues, flow_eigenvalues
        By decreasing real part. Above 1000 units, only the extreme ones that decide stability.
    solver
        The eigensolver's name.
    map_unstable, flow_unstable
        The number of unstable directions, if all eigenvalues were computed.
    """

    in_map: str
    in_flow: str
    map_radius: float
    flow_rate: float
    map_eigenvalues: Complexes = field(repr=False)
    flow_eigenvalues: Complexes = field(repr=False)
    solver: str
    map_unstable: int | None = None
    flow_unstable: int | None = None


def stability(
    weights: Any,
    gain: Any = 1.0,
    alpha: Any = 1.0,
    bias: Any = 0.0,
    *,
    state: Any,
    activation: Any = "tanh",
    tau: Any = 1.0,
    symmetrize: bool = False,
    comm: Any = None,
) -> Stability:
    """Linearise the synchronous map and the flow about a fixed point. Collective.

    Parameters
    ----------
    weights, gain, alpha, bias, activation, symmetrize
        The network, as for `cycle_free`. Up to 1000 units, the weights may be asymmetric.
    state
        The fixed point x. Each entry of σ(W x + bias) − x must be within 1e-6 of zero.
    tau
        The flow's time constant: one number or one per unit.
    comm
        The MPI communicator.

    Returns
    -------
    Stability
    """
    comm = ranks_of(comm)
    network = AnalogNetwork.from_arguments(weights, gain, alpha, bias, activation, symmetrize, comm)
    with comm.synchronize_errors():
        states = network.parse_states(state, "the state")
        rates = 1 / parse_positive_per_unit(tau, "tau", network.unit_count, network.matrix.names)
        if len(states) > 1:
            raise InputError(f"the state must be one fixed point, not {len(states)} states")
    comm.check_same("states", states, rates)
    scaled_fields = network.gain * (network.matrix.multiply_vector(states[0]) + network.bias)
    residuals = np.abs(network.activation.function(scaled_fields) - states[0])
    if residuals.max() > _FIXED_POINT_ATOL:
        raise InputError(
            f"the state is not a fixed point: unit {residuals.argmax()} has the residual "
            f"{residuals.max():.3g}, but the tolerance is {_FIXED_POINT_ATOL:g}"
        )
    slopes = network.gain * network.activation.compute_slope(scaled_fields)
    # The state only approximates the fixed point, which perturbs the slopes.
    evaluation_error = 1e-8 if network.activation.kernel_code is None else BOUNDARY_RTOL
    slope_error = 10 * float(residuals.max()) + evaluation_error
    is_dense = network.unit_count <= _MAX_DENSE_UNITS
    if not is_dense and network.asymmetry:
        raise TooLarge(
            f"stability requires symmetric weights above {_MAX_DENSE_UNITS} units, "
            f"but {network.asymmetry}"
        )
    with network.matrix:
        # The map's eigenvalues are 1 + increments.
        increments, map_error, solver = _compute_eigenvalues(network, slopes, network.alpha, True)
        exponents, flow_error, _ = _compute_eigenvalues(network, slopes, rates, False)
    map_tol = map_error + slope_error * max(np.abs(increments).max(), network.alpha.max())
    flow_tol = flow_error + slope_error * rates.min() + BOUNDARY_RTOL * np.abs(exponents).max()
    # |1 + m| − 1, without cancellation for a small increment m.
    map_growth = (2 * increments.real + np.abs(increments) ** 2) / (np.abs(1 + increments) + 1)
    return Stability(
        in_map=_classify_growth(map_growth.max(), map_tol),
        in_flow=_classify_growth(exponents.real.max(), flow_tol),
        map_radius=float(np.abs(1 + increments).max()),
        flow_rate=float(exponents.real.max()),
        map_eigenvalues=1 + increments,
        flow_eigenvalues=exponents,
        solver=solver,
        map_unstable=int((map_growth > map_tol).sum()) if is_dense else None,
        flow_unstable=int((exponents.real > flow_tol).sum()) if is_dense else None,
    )


def _compute_eigenvalues(
    network: AnalogNetwork, slopes: Floats, rates: Floats, include_lowest: bool
) -> tuple[Complexes, float, str]:
    """Return eigenvalues of diag(`rates`) (S W − Id), their error bound and the solver's name.

    Above `_MAX_DENSE_UNITS` they are only the highest and, if `include_lowest`, the lowest.
    """
    scales = np.sqrt(rates * slopes)
    values: Any
    if network.unit_count > _MAX_DENSE_UNITS:
        signs = (-1, 1) if include_lowest else (-1,)
        matrices = [ScaledMatrix(network.matrix, scales, -sign * rates, sign) for sign in signs]
        eigenpairs = [SmallestEigenpairSolver(m).solve_to_rtol(1e-6, rates.max()) for m in matrices]
        values = [sign * pair.value for sign, pair in zip(signs, eigenpairs, strict=True)]
        error = max(pair.error for pair in eigenpairs)
        return np.array(values, dtype=complex), error, eigenpairs[0].solver_name
    if network.asymmetry:
        weights = ScaledMatrix(network.matrix).to_dense()
        values = np.linalg.eigvals((rates * slopes)[:, None] * weights - np.diag(rates))
    else:
        values = np.linalg.eigvalsh(ScaledMatrix(network.matrix, scales, -rates).to_dense())
    return np.sort_complex(values)[::-1], 0.0, "lapack"


def _classify_growth(growth_rate: float, tolerance: float) -> str:
    if growth_rate > tolerance:
        return "unstable"
    return "stable" if growth_rate < -tolerance else "marginal"
