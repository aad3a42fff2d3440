"""Conversion of results to JSON-compatible values."""

import math
from collections.abc import Callable
from dataclasses import fields
from typing import Any

import ergonet as en

MAX_ARRAY_SIZE = 100_000  # A larger array is null in JSON; the results file stores it.

Summary = dict[str, Any]


def serialize_value(value: Any) -> Any:
    """Return `value` with an array as a list, and an infinite scalar as None.

    Complex entries of an array become [real, imaginary] pairs.
    """
    import numpy as np

    if isinstance(value, np.ndarray):
        if np.iscomplexobj(value):
            value = np.stack([value.real, value.imag], axis=-1)
        return value.tolist() if value.size <= MAX_ARRAY_SIZE else None
    return None if isinstance(value, float) and math.isinf(value) else value


def serialize_attributes(result: Any, *names: str) -> Summary:
    """Return the attributes `names`, by default all fields, converted by `serialize_value`."""
    if not names:
        names = tuple(field.name for field in fields(result))
    return {name: serialize_value(getattr(result, name)) for name in names}


def summarize_parts(results: en.Results, **summarizers: Callable[[Any], Summary]) -> Summary:
    """Return the summary of each named part, or None if it is absent, and the provenance."""
    summary: Summary = {}
    for name, summarize in summarizers.items():
        part = getattr(results, name)
        summary[name] = None if part is None else summarize(part)
    return summary | {"provenance": results.provenance}


def summarize_network(network: en.Network) -> Summary:
    """Return the parameters of a network, without its weights."""
    return {
        "units": network.size,
        "names": list(network.names),
        "response": network.response.name,
        **serialize_attributes(network, "thresholds", "beta", "alpha", "update", "tie", "coding"),
    }


def summarize_distribution(distribution: Any, max_entries: int) -> Summary:
    """Return the most probable states, the unit means, the error and the method."""
    metadata = serialize_attributes(distribution, "error", "norm", "method", "solver", "steps")
    return _summarize_most_probable_states(distribution, max_entries) | metadata


def summarize_truncation(truncation: en.Truncation, max_entries: int = 8) -> Summary:
    """Return the size, the leakage and the basins of a truncation."""
    names = "states", "nonzeros", "lost", "reason", "tol", "memory", "solver", "steps"
    return serialize_attributes(truncation, *names) | {
        "vouched": truncation.law is not None,
        "basins": [
            _summarize_basin(basin, truncation.network, max_entries) for basin in truncation.basins
        ],
    }


def _summarize_basin(basin: en.Basin, network: en.Network, max_entries: int) -> Summary:
    distribution = en.Law(network, basin.distribution, basin.error, "truncated", "none")
    return {
        **_summarize_most_probable_states(distribution, max_entries),
        **serialize_attributes(basin, "attractor", "error", "lost", "lifetime"),
        "states": basin.distribution.states.size,
        "lifetime_range": [serialize_value(bound) for bound in basin.lifetime_range],
    }


def _summarize_most_probable_states(distribution: Any, max_entries: int) -> Summary:
    states = [
        {"state": state, "probability": probability}
        for state, probability in distribution.likeliest(max_entries).items()
    ]
    return {"likeliest": states, "mean": distribution.mean.tolist()}
