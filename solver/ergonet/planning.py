"""The selection of methods, and their estimated time and memory.

`plan` and the solvers take their method from the same sequence of candidates.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from importlib import import_module
from numbers import Real
from typing import Any

import numpy as np

from .arrays import LOG_TINY, Floats
from .errors import InputError, TooLarge
from .model.closed_form import find_closed_form_obstacle
from .model.distributions import Distribution
from .model.graph import label_components, remove_feedforward_units
from .model.network import Network, validate_network
from .model.states import build_distinguishing_states
from .model.validation import parse_choice, parse_integer
from .operators import closed_form
from .operators.base import OperatorPlan
from .operators.registry import DEVICES, METHODS, OPERATORS
from .runtime.communicator import Communicator, ranks_of
from .runtime.cuda import check_device_memory, select_device
from .runtime.memory import check_memory
from .runtime.threads import get_threads_per_rank
from .tolerance import MIN_TOL, check_tolerance

MAX_TINY_UNITS = 8  # Up to here, the dense matrix is fastest for every task.
MAX_DENSE_SPECTRUM_UNITS = 10  # Up to here, it is fastest for a spectrum with well separated modes.
MAX_DIRECT_UNITS = 12
MAX_EIGENVALUES = 4096
MAX_TRUNCATED_UNITS = 62
MAX_SQUARING_UNITS = 11  # Up to here, `evolve` may square the dense matrix.
MAX_DIRECT_CLASS_STATES = 512  # Up to here, a recurrent class is solved by elimination.
MAX_DENSE_OBSERVABLE_STATES = 1024  # Up to here, observables use P restricted to the support.
OBSERVABLE_VECTOR_COUNT = 12
DEFAULT_TRUNCATION_BYTES = 2e9
_NEGLIGIBLE_SECONDS = 0.1  # Planning and importing another method could not save more.
_MAX_UNLUMPED_SECONDS = 3600.0  # Up to here, an operator with all eigenvalues is preferred.
# The solver's own cost for each product: seconds per state, and latency.
_HOST_SECONDS_PER_STATE, _HOST_LATENCY = 4e-8, 2e-4
_GPU_SECONDS_PER_STATE, _GPU_LATENCY = 2e-10, 2e-3


@dataclass(frozen=True, eq=False)
class SolveRequirements:
    """What a computation requires of an operator.

    Attributes
    ----------
    is_stationary_only, fixed_states
        Which states may be lumped; see `OperatorPlan`.
    vector_count
        The number of distributed vectors that the solver holds.
    product_count
        The typical number of matrix-vector products, for parallel updates.
    is_spectrum
        Whether the eigenvalues that lumping omits will be computed too.
    allows_reduction
        Whether `OperatorPlan.reduced` is sufficient.
    """

    is_stationary_only: bool
    vector_count: int
    product_count: int
    fixed_states: Floats | None = None
    is_spectrum: bool = False
    allows_reduction: bool = False

    @property
    def allows_closed_form(self) -> bool:
        """Whether the network's own stationary distribution is the only result."""
        return self.is_stationary_only and self.fixed_states is None


FULL_CHAIN_REQUIREMENTS = SolveRequirements(True, vector_count=65, product_count=60)
STATIONARY_REQUIREMENTS = replace(FULL_CHAIN_REQUIREMENTS, allows_reduction=True)


@dataclass(frozen=True)
class Plan:
    """How a computation would be done.

    Attributes
    ----------
    method
        The method; for independent components, their methods joined by ``+``.
    states
        The number of states of the chain that is solved.
    memory
        The bytes that each rank requires on `device`.
    seconds
        A rough estimate of the run time.
    device
        ``"cuda"`` if any component uses a GPU, and otherwise ``"cpu"``.
    """

    method: str
    states: float
    memory: float
    seconds: float
    device: str = "cpu"


@dataclass(frozen=True, eq=False)
class Candidate(Plan):
    """A plan that can be executed, on the ranks for which it was made."""

    operator_plan: Any = None  # An OperatorPlan, except for the closed form.
    is_reduced: bool = False
    compute_closed_form: Callable[[], Distribution] | None = None
    closed_form_error: float = 0.0
    matrix_free_plan: OperatorPlan | None = None  # See `choose_spectrum_plan`.

    @property
    def is_iterative(self) -> bool:
        return self.method in OPERATORS

    @cached_property
    def operator(self) -> Any:
        """The operator, built on first use. Collective."""
        return self.operator_plan.build()

    def estimate_direct_error(self) -> float:
        """Return the error of the stationary distribution from a method that is not iterative."""
        if self.compute_closed_form:
            return self.closed_form_error
        return self.operator.stationary[1] if self.operator.stationary else 0.0


def plan(
    network: Network,
    k: int | None = None,
    *,
    tol: float = 1e-8,
    method: str = "auto",
    memory: float | None = None,
    device: str = "cpu",
    comm: Any = None,
) -> Plan:
    """Return the method that `stationary` or `spectrum` would use, and its cost. Collective.

    Parameters
    ----------
    network
        The network.
    k
        The number of eigenvalues, to plan `spectrum`; None to plan `stationary`.
    tol, method, device, comm
        As for `stationary`.
    memory
        As for `truncate`. The figures for ``"truncated"`` are the largest that it allows.

    Raises
    ------
    TooLarge
        If the computation would raise it before it starts.
    """
    comm = validate_collective_call(network, comm, device, k, tol, method, memory)
    method = parse_choice(method, "method", METHODS)
    check_device(method, comm)
    check_tolerance(tol, method)
    k = None if k is None else parse_eigenvalue_count(k)
    if method == "truncated":
        return plan_truncation(network, comm, memory)
    if k is None:
        components, component_tol = split_into_components(network, method, tol)
        plans = [
            next(iterate_stationary_candidates(component, comm, method, component_tol))
            for component in components
        ]
    else:
        recurrent_part = remove_feedforward_units(network)[0]
        if recurrent_part is None:
            return Plan("closed-form", 1, 0, 0)
        plans = [choose_spectrum_plan(recurrent_part, comm, method, k)]
    return Plan(
        join_names([part.method for part in plans]),
        sum(part.states for part in plans),
        max(part.memory for part in plans),
        sum(part.seconds for part in plans),
        "cuda" if any(part.device == "cuda" for part in plans) else "cpu",
    )


def validate_collective_call(
    network: Network, comm: Any, device: str = "cpu", *options: Any
) -> Communicator:
    """Return the communicator, once its ranks agree on `network` and `options`. Collective."""
    comm = ranks_of(comm)
    with comm.synchronize_errors():
        validate_network(network)
        device = parse_choice(device, "device", DEVICES)
    if comm.size > 1:
        comm.check_same("networks or options", *network.fingerprint(), device, *options)
    if device == "cuda":
        select_device(comm)
    return replace(comm, device=device)


def parse_eigenvalue_count(k: Any) -> int:
    """Validate `k`, and return the number of eigenvalues to compute: the gap requires two."""
    k = parse_integer(k, "k", 1)
    if k > MAX_EIGENVALUES:
        raise TooLarge(f"k must be at most {MAX_EIGENVALUES}, not {k}")
    return max(k, 2)


def build_spectrum_requirements(k: int) -> SolveRequirements:
    """Return the requirements of a spectrum with `k` eigenvalues."""
    return SolveRequirements(False, 170 + 12 * k, 300 + 30 * k, is_spectrum=True)


def split_into_components(network: Network, method: str, tol: float) -> tuple[list[Network], float]:
    """Return the subnetworks that are solved separately, and the tolerance of each."""
    # Without full support, components with unique distributions may keep their relative phase.
    may_split = method in ("auto", "contracted") and network.response.positive
    if not may_split or network.size <= MAX_TINY_UNITS:
        return [network], tol
    labels = label_components(network)
    count = int(labels.max()) + 1
    if count == 1:
        return [network], tol
    components = [
        network.extract_subnetwork(np.flatnonzero(labels == label)) for label in range(count)
    ]
    return components, max(tol / count, MIN_TOL)


def join_names(names: list[str]) -> str:
    """Join the distinct `names` with ``+``."""
    return "+".join(dict.fromkeys(names))


def iterate_stationary_candidates(
    network: Network, comm: Communicator, method: str, tol: float
) -> Iterator[Candidate]:
    """Yield the plans for the stationary distribution, in the order to try them. Collective.

    All have the same method. Only a reduced chain is followed by another candidate.
    """
    candidate = choose_plan(network, comm, method, STATIONARY_REQUIREMENTS)
    if method == "auto" and not candidate.is_iterative and candidate.estimate_direct_error() > tol:
        # An iteration carries only the range that matters, so its rounding error is smaller.
        candidate = choose_plan(network, comm, "iterative", FULL_CHAIN_REQUIREMENTS)
    yield candidate
    if candidate.is_reduced:
        yield choose_plan(network, comm, candidate.method, FULL_CHAIN_REQUIREMENTS)


def choose_spectrum_plan(network: Network, comm: Communicator, method: str, k: int) -> Candidate:
    """Return the plan for `k` eigenvalues of a network without feed-forward units. Collective.

    A direct plan that replaces the factored method has that method's plan as its
    `matrix_free_plan`. The solve continues with it where LAPACK would be required, which is slower.
    """
    requirements = build_spectrum_requirements(k)
    candidate = choose_plan(network, comm, method, requirements)
    if method != "auto" or candidate.method != "factored":
        return candidate
    # With α < 1 or impossible transitions, the eigenvalues are rarely well separated.
    is_separated = network.response.positive and (network.alpha == 1).all()
    if network.size <= MAX_DENSE_SPECTRUM_UNITS and is_separated:
        with suppress(TooLarge):
            direct = _plan_direct(network, comm, requirements)
            host_comm = replace(comm, device="cpu")
            factored = _plan_iterative(network, host_comm, candidate.method, requirements)
            return replace(
                direct, seconds=factored.seconds, matrix_free_plan=factored.operator_plan
            )
    return candidate


def choose_plan(
    network: Network, comm: Communicator, method: str, requirements: SolveRequirements
) -> Candidate:
    """Return the plan for `method`. Collective.

    ``"auto"`` selects the fastest method that fits, and ``"iterative"`` the fastest of `OPERATORS`.
    """
    if method == "auto" and _is_tiny(network, requirements):
        has_formula = requirements.allows_closed_form and not find_closed_form_obstacle(network)
        method = "closed-form" if has_formula else "direct"
    else:
        check_device(method, comm)
    if method in ("auto", "iterative"):
        return list_candidates(network, comm, method, requirements)[0]
    try:
        return _plan_method(network, comm, method, requirements)
    except InputError as error:
        raise InputError(f"the method {method} does not apply, as {error}") from None


def list_candidates(
    network: Network, comm: Communicator, method: str, requirements: SolveRequirements
) -> list[Candidate]:
    """Return the plans that apply and fit, best first, or raise `TooLarge`. Collective."""
    candidates, size_errors = [], []
    for name in ("closed-form", *OPERATORS) if method == "auto" else OPERATORS:
        try:
            candidates.append(_plan_method(network, comm, name, requirements))
        except InputError:
            continue
        except TooLarge as error:
            size_errors.append(error)
            continue
        if _is_unbeatable(candidates[-1], network, requirements):
            break
    if not candidates and not size_errors:  # No iterative operator supports the schedule.
        if method == "iterative":
            raise InputError(f"no iterative method supports update={network.update!r}")
        return [_plan_method(network, comm, "direct", requirements)]
    if not candidates:  # The last method that applies is the most specialised.
        message = f"no exact method fits: {size_errors[-1]}"
        if network.size <= MAX_TRUNCATED_UNITS and requirements.fixed_states is None:
            message += ", or at low noise the method truncated"
        raise TooLarge(message)

    def get_sort_key(candidate: Candidate) -> tuple[bool, float]:
        if requirements.is_stationary_only or requirements.is_spectrum:
            return False, candidate.seconds
        is_slow = candidate.seconds >= _MAX_UNLUMPED_SECONDS
        return candidate.operator_plan.is_lumped or is_slow, candidate.seconds

    return sorted(candidates, key=get_sort_key)


def plan_truncation(network: Network, comm: Communicator, memory: float | None) -> Plan:
    """Return the largest cost of a truncation to `memory` bytes, or raise an error. Collective."""
    from .linalg.sparse_matrix import MAX_INDEX
    from .operators.truncated.states import ENTRY_BYTES, STATE_BYTES

    memory = DEFAULT_TRUNCATION_BYTES if memory is None else memory
    if not isinstance(memory, Real) or not 0 < memory < np.inf:
        raise InputError(f"memory must be a positive number of bytes, not {memory!r}")
    if network.size > MAX_TRUNCATED_UNITS:
        raise TooLarge(
            f"a truncation takes at most {MAX_TRUNCATED_UNITS} units, not {network.size}; "
            "use the method populations, or simulate"
        )
    # The entries are distributed only roughly evenly.
    max_bytes = MAX_INDEX * min(ENTRY_BYTES * max(1, 0.8 * comm.size), STATE_BYTES)
    if memory > max_bytes:
        raise TooLarge(
            f"memory={memory:.3g} allows a matrix beyond PETSc's 32-bit indices; "
            f"lower it to {max_bytes:.2g}, or use more ranks"
        )
    untruncated_bytes = ENTRY_BYTES * 4.0**network.size + STATE_BYTES * 2.0**network.size
    # The list of states is replicated.
    required_bytes = min(memory, untruncated_bytes) * max(1 / comm.size, 0.25)
    check_memory(comm, required_bytes, f"a truncation to {memory:.3g} bytes", "lower memory")
    state_count = min(2.0**network.size, memory // STATE_BYTES)
    return Plan("truncated", state_count, required_bytes, 2e-8 * required_bytes)


def plan_passage(
    network: Network, comm: Communicator, method: str, fixed_states: Floats
) -> Candidate:
    """Return the plan for a chain whose lumping fixes each of `fixed_states`. Collective."""
    requirements = FULL_CHAIN_REQUIREMENTS
    vector_count = requirements.vector_count + 6 * comm.size  # Six vectors are replicated.
    requirements = replace(requirements, fixed_states=fixed_states, vector_count=vector_count)
    return choose_plan(network, comm, method, requirements)


def plan_passage_fallback(network: Network, comm: Communicator, method: str) -> Candidate | None:
    """Return the plan to use if the direct method misses its tolerance, or None. Collective.

    It lumps no states, so that they keep the indices of the direct method.
    """
    if method != "auto":
        return None
    return plan_passage(network, comm, "iterative", build_distinguishing_states(network.size))


def is_class_solved_directly(state_count: int, method: str) -> bool:
    """Return whether to try elimination first on a recurrent class of `state_count` states."""
    return method == "auto" and state_count <= MAX_DIRECT_CLASS_STATES


def is_evolved_by_squaring(network: Network, method: str, step_count: int) -> bool:
    """Return whether `evolve` selects the direct method. A squaring costs about 2^N products."""
    is_small = network.size <= MAX_SQUARING_UNITS
    return method == "auto" and is_small and step_count > 8 * 2**network.size


def is_start_lumped(network: Network, method: str, step_count: int) -> bool:
    """Return whether `evolve` lumps an enumerable initial distribution into counts.

    That is exact if the first step depends on the counts alone, and pays if they are far fewer.
    """
    if step_count == 0 or method not in ("auto", "populations") or not network.response.positive:
        return False
    if not network.schedule.has_product_rows or (network.alpha != 1).any():
        return False
    from .model.exchangeable import find_exchangeable_partition

    try:
        classes = find_exchangeable_partition(network)
    except InputError, TooLarge:
        return False
    is_cheaper = method == "populations" or classes.state_count**2 < 2**network.size
    return is_cheaper and not classes.self_excess[classes.sizes > 1].any()


def plan_observable_products(network: Network, comm: Communicator) -> Candidate:
    """Return the plan for products with P on all 2^N states, or raise `TooLarge`. Collective."""
    vector_count = OBSERVABLE_VECTOR_COUNT + 2 * comm.size
    requirements = SolveRequirements(False, vector_count, product_count=1)
    method = "sequential" if network.schedule.is_single_unit else "iterative"
    candidate = choose_plan(network, comm, method, requirements)
    if candidate.operator_plan.is_lumped:
        raise TooLarge(
            f"products with P on all 2^{network.size} states exceed the limits; "
            "compute the distribution with method='populations'"
        )
    return candidate


def check_device(method: str, comm: Communicator) -> None:
    """Raise `InputError` if `method` names a method that does not run on the device of `comm`."""
    if method not in ("auto", "iterative") and comm.device not in _get_devices(method):
        raise InputError(
            f"method={method!r} does not run on device={comm.device!r}; "
            "use the method auto, factored or sequential, or device='cpu'"
        )


def check_enumeration_memory(network: Network, comm: Communicator, bytes_per_state: float) -> None:
    """Raise `TooLarge` unless each rank can hold `bytes_per_state` for 2^N states. Collective."""
    required_bytes = bytes_per_state * 2.0 ** min(network.size, 900)
    operation = f"listing 2^{network.size} states"
    check_memory(comm, required_bytes, operation, "each unit fewer halves it")


def _is_tiny(network: Network, requirements: SolveRequirements) -> bool:
    if network.size <= MAX_TINY_UNITS:
        return True
    if network.size > MAX_TINY_UNITS + 1 or not network.schedule.has_product_rows:
        return False
    if not requirements.is_stationary_only:
        return False
    # Elimination is fastest for one more unit, unless it requires logarithms.
    response, bounds = network.response, network.scaled_field_bounds
    return bool(np.minimum(response.log_down(bounds), response.log_up(-bounds)).sum() > LOG_TINY)


def _is_unbeatable(candidate: Candidate, network: Network, requirements: SolveRequirements) -> bool:
    """Return whether planning further methods would cost more than it could save."""
    if candidate.seconds >= _NEGLIGIBLE_SECONDS:
        return False
    if not candidate.is_iterative:
        return True
    if candidate.operator_plan.is_lumped:
        return requirements.is_stationary_only
    # So many symmetries imply exchangeable units, whose counts are much faster than orbits.
    return candidate.states * 16 * network.size >= 2.0**network.size


def _plan_method(
    network: Network, comm: Communicator, method: str, requirements: SolveRequirements
) -> Candidate:
    """Raise `InputError` if `method` does not apply, and `TooLarge` if it does not fit."""
    if method == "closed-form":
        return _plan_closed_form(network, comm, requirements)
    if method == "direct":
        return _plan_direct(network, comm, requirements)
    if comm.device not in _get_devices(method):
        comm = replace(comm, device="cpu")
    return _plan_iterative(network, comm, method, requirements)


def _plan_closed_form(
    network: Network, comm: Communicator, requirements: SolveRequirements
) -> Candidate:
    if not requirements.allows_closed_form:
        raise InputError("it gives only the stationary distribution")
    term_count, error, compute = closed_form.plan_closed_form(network, comm)
    memory = closed_form.BYTES_PER_STATE * term_count
    check_memory(comm, memory, f"the closed form over {term_count:.3g} states", "use fewer units")
    estimates = "closed-form", term_count, memory, 5e-7 * term_count / comm.size
    return Candidate(*estimates, compute_closed_form=compute, closed_form_error=error)


def _plan_direct(
    network: Network, comm: Communicator, requirements: SolveRequirements
) -> Candidate:
    if network.size > MAX_DIRECT_UNITS:
        raise TooLarge(
            f"the direct method stores P and takes at most {MAX_DIRECT_UNITS} units, "
            f"not {network.size}; use the method auto"
        )
    from .operators import dense

    state_count = 2.0**network.size
    matrix_count = 6 if requirements.is_stationary_only else 12
    check_enumeration_memory(network, comm, 8 * matrix_count * state_count)
    memory, seconds = 8 * matrix_count * state_count**2, 5e-11 * matrix_count * state_count**3
    operator_plan = dense.plan_operator(network, comm, requirements.is_stationary_only)
    return Candidate("direct", state_count, memory, seconds, operator_plan=operator_plan)


def _plan_iterative(
    network: Network, comm: Communicator, method: str, requirements: SolveRequirements
) -> Candidate:
    lumping_options = requirements.is_stationary_only, requirements.fixed_states
    module = _import_operator_module(method)
    operator_plan: OperatorPlan = module.plan_operator(network, comm, *lumping_options)
    reduced = operator_plan.reduced if requirements.allows_reduction else None
    operator_plan = reduced or operator_plan
    state_count, build = operator_plan.state_count, operator_plan.build
    vector_count = min(requirements.vector_count, operator_plan.max_vector_count)
    memory = operator_plan.memory + 8 * vector_count * state_count / comm.size
    operation = f"N = {network.size} by the method {method}"
    if comm.device == "cpu":
        check_memory(comm, memory, operation, "use fewer units, or more nodes")
        kernel_seconds = operator_plan.product_seconds / comm.sum(get_threads_per_rank(comm))
        # The solver's own vector operations are not threaded.
        vector_seconds = _HOST_SECONDS_PER_STATE * state_count / comm.size + _HOST_LATENCY
    else:
        check_device_memory(comm, memory, operation)
        check_enumeration_memory(network, comm, 16)  # The result is gathered on the host.
        kernel_seconds = operator_plan.product_seconds / comm.size
        vector_seconds = _GPU_SECONDS_PER_STATE * state_count / comm.size + _GPU_LATENCY

    def build_operator() -> Any:
        if comm.device == "cuda":
            from .operators.self_test import verify_cuda_kernels

            with comm.synchronize_errors():
                verify_cuda_kernels(method)
        operator = build()
        operator.factory_arguments = method, *lumping_options
        return operator

    product_count = requirements.product_count * operator_plan.iteration_factor
    seconds = float(product_count * (kernel_seconds + vector_seconds))
    if requirements.is_spectrum:
        seconds *= operator_plan.spectrum_cost_factor
    estimates = method, state_count, memory, seconds, comm.device
    operator_plan = replace(operator_plan, build=build_operator)
    return Candidate(*estimates, operator_plan, is_reduced=reduced is not None)


def _get_devices(method: str) -> tuple[str, ...]:
    if method not in OPERATORS:
        return ("cpu",)
    return getattr(_import_operator_module(method), "DEVICES", ("cpu",))


def _import_operator_module(method: str) -> Any:
    return import_module(OPERATORS[method], f"{__package__}.operators")
