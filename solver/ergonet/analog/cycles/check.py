"""The cycle-free condition for symmetric analog networks (Wang, Jagota, Botelho and Garzon).

Each step of x' = (1 − α) x + α σ(W x + bias) lowers an energy by at least ½ ΔxᵀQΔx, where

    Q = W + diag((2 − α)/(α μ))

and μ is the maximum slope of σ. So a positive definite Q excludes all cycles. For asynchronous
updates, a positive diagonal of Q is sufficient.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ...arrays import Floats
from ...linalg.lanczos import FAILURE_PROBABILITY
from ...linalg.smallest_eigenpair import MAX_DENSE_SIZE, SmallestEigenpairSolver
from ...model.network import Network
from ...model.validation import parse_choice, parse_integer
from ...model.weights import Weights
from ...notebook import HtmlReprMixin
from ...runtime.communicator import ranks_of
from ..integrators.maps import AsynchronousStepper, SynchronousStepper
from ..network import AnalogNetwork
from ..validation import MIN_MAGNITUDE, parse_positive_scalar
from .eigenvalue_bounds import (
    BOUNDARY_RTOL,
    EigenvalueCache,
    certify_lower_bound,
    certify_upper_bound,
    compute_boundary_tolerance,
    compute_max_alpha,
)
from .search import MAX_DENSE_NEWTON_UNITS, refine_cycle, search_cycle
from .two_cycle import construct_two_cycle

_MIN_COMPILED_UNITS = 48  # a smaller search finishes before numba has been imported
_MAX_REPLICATED_WEIGHTS = 10**5  # smaller products are faster on every rank than distributed
_REASON_BY_BASIS = {
    "diagonal dominance": "Q is positive definite, being diagonally dominant",
    "low rank": "Q is positive definite, being a semidefinite matrix plus a positive diagonal",
    "inertia": "Q is positive definite, as all pivots of its factorisation are positive",
    "lanczos": "Q is positive definite, by a Lanczos bound with a failure probability of "
    f"{FAILURE_PROBABILITY:g}",
    "diagonal": "the diagonal of Q is positive, which is sufficient for asynchronous updates",
}


@dataclass(frozen=True, eq=False)
class CycleCheck(HtmlReprMixin):
    """The result of `cycle_free`. Attributes that were not computed are None.

    Attributes
    ----------
    verdict, reason
        ``"cycle-free"``, ``"cycles"`` or ``"undecided"``, and an explanation. For the mean dynamics
        of a network that violates the theorem's hypotheses, ``"not applicable"`` with no numbers.
    basis, failure_probability
        The certificate, and the probability that it is wrong: positive for ``"lanczos"``, and 0
        for ``"diagonal dominance"``, ``"low rank"``, ``"inertia"``, ``"diagonal"`` and ``"orbit"``.
    lowest_eigenvalue, error, solver
        The lowest eigenvalue of Q, its absolute error bound, and the eigensolver's name.
    max_alpha
        Every uniform α below this satisfies the condition with the given gains. At most 1.
    max_gain
        Every uniform gain below this satisfies the condition with the given α. May be infinite.
    witness
        For ``"cycles"``, a verified orbit of shape (period, N).
    lowest_weight_eigenvalue, corollary
        The lowest eigenvalue λ of W, and whether every (2 − α)/(α μ) exceeds −λ (Corollary 1).
    sign_units
        Whether W is certified positive definite, which is the condition for infinite gain.
    lowest_self_coupling, lowest_diagonal, sequential
        The minimum w_ii, the minimum Q_ii, and whether the latter is positive (Proposition 2).
    gain_range, alpha_range
        The minimum and maximum over the units.
    """

    verdict: str
    reason: str
    lowest_eigenvalue: float | None = None
    max_alpha: float | None = None
    witness: Floats | None = field(default=None, repr=False)
    solver: str = "none"
    basis: str | None = None
    failure_probability: float | None = field(default=None, repr=False)
    error: float | None = field(default=None, repr=False)
    max_gain: float | None = None
    lowest_weight_eigenvalue: float | None = field(default=None, repr=False)
    corollary: bool | None = field(default=None, repr=False)
    sign_units: bool | None = field(default=None, repr=False)
    lowest_self_coupling: float | None = field(default=None, repr=False)
    lowest_diagonal: float | None = field(default=None, repr=False)
    sequential: bool | None = field(default=None, repr=False)
    gain_range: tuple[float, ...] | None = field(default=None, repr=False)
    alpha_range: tuple[float, ...] | None = field(default=None, repr=False)


def cycle_free(
    weights: Any,
    gain: Any = 1.0,
    alpha: Any = 1.0,
    bias: Any = 0.0,
    *,
    activation: Any = "tanh",
    update: str = "parallel",
    symmetrize: bool = False,
    tol: float = 1e-6,
    proof: bool = False,
    witness: bool = True,
    seed: int = 0,
    comm: Any = None,
) -> CycleCheck:
    """Decide whether x' = (1 − α) x + α σ(W x + bias) is free of cycles. Collective.

    Parameters
    ----------
    weights
        The symmetric matrix W, in any form that `Network` accepts, or from `read_weights` or
        `low_rank_hebb`.
    gain, alpha, bias
        Each is one number or one per unit. `gain` is the activation's maximum slope μ.
    activation
        Any smooth, increasing response, or ``"sigmoid"``, whose range is 0 to 1.
    update
        ``"parallel"`` for synchronous updates, or ``"sequential"`` for asynchronous ones. A
        sequential witness updates the units in index order, and has one row per sweep.
    symmetrize
        Whether to use (W + Wᵀ)/2. Otherwise asymmetric weights raise `InputError`.
    tol
        The eigenvalue tolerance, relative to the terms of Q. The verdict does not depend on it.
    proof
        Whether to reject the probabilistic Lanczos bound, and factorise even if that takes minutes.
    witness
        Whether to search for a cycle if the condition fails.
    seed
        The seed of the eigensolver's start vector and of the search's initial states.
    comm
        The MPI communicator.

    Returns
    -------
    CycleCheck
    """
    comm = ranks_of(comm)
    with comm.synchronize_errors():
        update = parse_choice(update, "update", ("parallel", "sequential"))
        seed = parse_integer(seed, "seed", 0)
        tol = parse_positive_scalar(tol, "tol", upper_bound=1)
    comm.check_same("options", update, tol, proof, witness, seed)
    if comm.size == 1 and hasattr(weights, "toarray") and max(weights.shape) <= MAX_DENSE_SIZE:
        weights = weights.toarray()  # the overhead of scipy.sparse would double the run time
    network = AnalogNetwork.from_arguments(weights, gain, alpha, bias, activation, symmetrize, comm)
    network.check_symmetric("the cycle-free condition")
    return _check_condition(network, update == "parallel", tol, proof, witness, seed)


def mean_cycle_free(network: Network, *, comm: Any = None) -> CycleCheck:
    """Apply `cycle_free` to the map that sets each updated unit to its mean. Collective.

    Parameters
    ----------
    network
        The stochastic network. The map and the witness use the ±1 coding.
    comm
        The MPI communicator.

    Returns
    -------
    CycleCheck
        Its verdict is ``"not applicable"`` if the network violates the theorem's hypotheses.
    """
    is_synchronous = network.schedule.is_synchronous
    response = network.response
    if response.gain is None:
        reason = f"the response {response.name} is not known to be smooth and increasing"
        return CycleCheck("not applicable", reason)
    if (network.beta * network.alpha * response.gain < MIN_MAGNITUDE).any():
        return CycleCheck("not applicable", "at beta = 0 the response is not increasing")
    weights = Weights(network.spin_weights, network.names)
    gain = network.beta * response.gain
    analog = AnalogNetwork.from_arguments(
        weights, gain, network.alpha, -network.spin_thresholds, response, False, ranks_of(comm)
    )
    if analog.asymmetry:
        return CycleCheck("not applicable", f"the weights are not symmetric: {analog.asymmetry}")
    return _check_condition(analog, is_synchronous, tol=1e-9, proof=False, witness=True, seed=0)


def _check_condition(
    network: AnalogNetwork, is_synchronous: bool, tol: float, proof: bool, witness: bool, seed: int
) -> CycleCheck:
    with network.matrix:
        if is_synchronous:
            cache = EigenvalueCache(network.matrix, tol, seed)
            result = _check_synchronous(network, cache, proof, witness)
        else:
            result = _check_asynchronous(network, witness, seed)
        return _add_diagonal_statistics(result, network)


def _check_synchronous(
    network: AnalogNetwork, cache: EigenvalueCache, proof: bool, witness: bool
) -> CycleCheck:
    # Scaling Q to a unit diagonal term preserves its inertia, and keeps units with a tiny α or gain
    # from dominating the norm.
    squared_scales = network.damping * network.gain
    eigenpair, factor, congruence = cache.solve_congruent(squared_scales)
    threshold = -1 / factor
    basis = certify_lower_bound(eigenpair, threshold, proof)
    if basis:
        result = _create_certified_result(basis)
    elif not certify_upper_bound(eigenpair, threshold):
        result = CycleCheck("undecided", _explain_undecided(eigenpair, threshold, proof))
    elif not witness:
        result = _create_violated_result(None, was_searched=False)
    else:
        direction = eigenpair.get_vector() * np.sqrt(congruence)
        violation = -1 - factor * eigenpair.value
        with network.matrix.limit_blas_threads():
            orbit = _find_witness(network, direction, violation, cache.seed)
        result = _create_violated_result(orbit)

    eigenvalue, error = cache.solve_shifted(1 / squared_scales)
    weight_eigenpair, max_scale = cache.solve_scaled(squared_scales.max(keepdims=True))
    gain_eigenpair, gain_factor = cache.solve_scaled(network.gain)
    damping_eigenpair, damping_factor = cache.solve_scaled(network.damping)
    max_alpha = compute_max_alpha(gain_eigenpair.lower_bound * gain_factor)
    max_gain = _compute_max_gain(damping_eigenpair.lower_bound * damping_factor)
    is_corollary_met = basis is not None
    if is_corollary_met and squared_scales.min() != max_scale:
        is_corollary_met = certify_lower_bound(weight_eigenpair, -1 / max_scale, proof) is not None
    return replace(
        result,
        lowest_eigenvalue=eigenvalue,
        error=error,
        max_alpha=max_alpha,
        max_gain=max_gain,
        lowest_weight_eigenvalue=weight_eigenpair.value,
        corollary=is_corollary_met,
        sign_units=certify_lower_bound(weight_eigenpair, 0.0, proof) is not None,
        solver=eigenpair.solver_name,
    )


def _explain_undecided(eigenpair: SmallestEigenpairSolver, threshold: float, proof: bool) -> str:
    if eigenpair.value <= threshold + compute_boundary_tolerance(eigenpair, threshold):
        return "Q is singular to within rounding"
    if proof and eigenpair.lower_bound > threshold:
        return "Q seems positive definite, but no factorisation within the cost limit proves it"
    return "Q is too close to singular to certify the sign of its lowest eigenvalue"


def _find_witness(
    network: AnalogNetwork, direction: Floats, violation: float, seed: int
) -> Floats | None:
    """Return a cycle, or None. The arguments are as for `construct_two_cycle`. Collective."""
    if network.matrix.entry_count <= _MAX_REPLICATED_WEIGHTS:
        network = network.to_local()
    is_odd = network.activation.is_odd
    has_bias = network.bias.any()
    if is_odd and not has_bias:
        orbit = construct_two_cycle(network, direction, violation)
        if orbit is not None:
            return orbit
    stepper = SynchronousStepper(network, uses_numba=network.unit_count >= _MIN_COMPILED_UNITS)
    orbit = search_cycle(stepper, direction, seed)
    if orbit is None and is_odd and has_bias and network.unit_count <= MAX_DENSE_NEWTON_UNITS:
        # A weak bias only perturbs the orbit of the unbiased network.
        unbiased = construct_two_cycle(network.replace_parameters(bias=0.0), direction, violation)
        return None if unbiased is None else refine_cycle(stepper, unbiased[0], 2)
    return orbit


def _check_asynchronous(network: AnalogNetwork, witness: bool, seed: int) -> CycleCheck:
    matrix = network.matrix
    diagonal = matrix.layout.allgather(np.ascontiguousarray(matrix.statistics.diagonal))
    scaled_diagonal = diagonal * network.damping * network.gain
    if scaled_diagonal.min() > -1 + BOUNDARY_RTOL:
        result = _create_certified_result("diagonal")
    elif scaled_diagonal.min() >= -1 - BOUNDARY_RTOL:
        result = CycleCheck("undecided", "a diagonal entry of Q is zero to within rounding")
    elif witness and matrix.replicated is not None:
        uses_numba = network.unit_count >= _MIN_COMPILED_UNITS
        stepper = AsynchronousStepper(network.to_local(), uses_numba)
        direction = (scaled_diagonal < -1).astype(float)
        result = _create_violated_result(search_cycle(stepper, direction, seed))
    else:
        result = _create_violated_result(None, was_searched=False)
    return replace(
        result,
        max_alpha=compute_max_alpha(float((diagonal * network.gain).min())),
        max_gain=_compute_max_gain(float((diagonal * network.damping).min())),
    )


def _compute_max_gain(eigenvalue: float) -> float:
    """Return sup {μ : 1 + μ λ > 0}, for the lowest `eigenvalue` λ of damping^½ W damping^½."""
    return -1 / eigenvalue if eigenvalue < 0 else math.inf


def _add_diagonal_statistics(result: CycleCheck, network: AnalogNetwork) -> CycleCheck:
    comm = network.matrix.comm
    self_couplings = network.matrix.statistics.diagonal
    diagonal_term = comm.get_local_rows((2 - network.alpha) / (network.alpha * network.gain))
    diagonal = self_couplings + diagonal_term
    return replace(
        result,
        lowest_self_coupling=0 - comm.max_entry(-self_couplings),  # negation would give −0.0
        lowest_diagonal=0 - comm.max_entry(-diagonal),
        sequential=comm.max_entry(-diagonal / diagonal_term) < -BOUNDARY_RTOL,
        gain_range=(float(network.gain.min()), float(network.gain.max())),
        alpha_range=(float(network.alpha.min()), float(network.alpha.max())),
    )


def _create_certified_result(basis: str) -> CycleCheck:
    """Return the verdict ``"cycle-free"`` for the certificate `basis`."""
    probability = FAILURE_PROBABILITY if basis == "lanczos" else 0.0
    reason = _REASON_BY_BASIS[basis]
    return CycleCheck("cycle-free", reason, basis=basis, failure_probability=probability)


def _create_violated_result(witness: Floats | None, was_searched: bool = True) -> CycleCheck:
    """Return the verdict for a violated condition: ``"cycles"`` only if there is a `witness`."""
    if witness is None:
        outcome = "found" if was_searched else "searched for"
        reason = f"the sufficient condition fails, but no cycle was {outcome}"
        return CycleCheck("undecided", reason)
    reason = f"the condition fails, and the witness is a verified {len(witness)}-cycle"
    return CycleCheck("cycles", reason, witness=witness, basis="orbit", failure_probability=0.0)
