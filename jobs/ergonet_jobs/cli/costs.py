"""Time estimates, by which a command skips slow parts that the user did not request."""

from typing import Any

import ergonet as en

from ..tasks.memories import MAX_ENUMERATED_UNITS

MAX_UNREQUESTED_SECONDS = 120.0
_ENUMERATION_SECONDS_PER_STATE_AND_UNIT = 2.5e-7
_TRUNCATED_SPECTRUM_SECONDS_PER_NONZERO = 7e-7
_MAX_ELIMINATED_STATES = 4096
_TIE_SAMPLE_COUNT = 4096
_TIE_RTOL = 1e-14


def check_duration(seconds: float, option: str) -> None:
    """Raise `TimeLimitExceeded`, naming the `option` that requests a part, if it is too slow."""
    if seconds > MAX_UNREQUESTED_SECONDS:
        raise en.TimeLimitExceeded(
            f"skipped, as it would take roughly {seconds / 60:,.0f} minutes; "
            f"request it with {option}"
        )


def estimate_truncated_spectrum_seconds(truncation: en.Truncation, comm: Any) -> float:
    return _TRUNCATED_SPECTRUM_SECONDS_PER_NONZERO * truncation.nonzeros / en.ranks_of(comm).size


def estimate_enumeration_seconds(network: en.Network, *, noiseless: bool = False) -> float:
    """Return the time to find the recurrent classes by enumerating all states.

    It is 0 if no states are enumerated, or if a deterministic map makes the enumeration fast.
    `noiseless` selects the noiseless chain, whose recurrent classes are the attractors.
    """
    import numpy as np

    if network.size > MAX_ENUMERATED_UNITS:
        return 0.0
    if noiseless or network.response.name == "sign":
        is_fast = _is_noiseless_map_deterministic(network)
    else:
        response, bounds = network.response, network.scaled_field_bounds
        is_fast = bool(np.isfinite([response.log_up(-bounds), response.log_down(bounds)]).all())
    if is_fast:
        return 0.0
    return _ENUMERATION_SECONDS_PER_STATE_AND_UNIT * network.size * 2.0**network.size


def estimate_class_solve_seconds(network: en.Network, classes: list[Any], comm: Any) -> float:
    """Return the time to compute the stationary distribution of each class. Collective."""
    large_classes = [
        entry for entry in classes if entry.states.size > max(entry.period, _MAX_ELIMINATED_STATES)
    ]
    if not large_classes:
        return 0.0
    return len(large_classes) * en.plan(network, 1, comm=comm).seconds


def _is_noiseless_map_deterministic(network: en.Network) -> bool:
    """Random ties are detected in a sample of states."""
    import numpy as np

    if network.update != "parallel" or (network.alpha < 1).any():
        return False
    if network.tie != "random":
        return True
    spins = np.random.default_rng(0).choice([-1.0, 1.0], (_TIE_SAMPLE_COUNT, network.size))
    scaled_fields = network.beta * (spins @ network.spin_weights.T - network.spin_thresholds)
    return bool((np.abs(scaled_fields) > _TIE_RTOL * network.scaled_field_bounds).all())
