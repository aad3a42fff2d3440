"""Low-noise networks with thousands of attractors and no symmetry, against their closed form.

Usage: ./run benchmark many_attractors [NAME ...]
"""

import sys

import numpy as np
from timing import get_peak_gigabytes, run_in_new_process, run_timed

import ergonet as en
from ergonet.model.noiseless import find_cycle_representatives, find_successors


def add_symmetric_disorder(weights):
    factors = np.triu(1 + 0.2 * np.random.default_rng(0).standard_normal(weights.shape))
    return weights * (factors + np.triu(factors, 1).T)


def build_cases():
    """Return the weights, β, update schedule and method of each case, by name."""
    gallery = en.gallery
    return {
        "latches": (np.eye(16) + 0.1 * gallery.glass(16).weights, 15, "parallel", "factored"),
        "glass": (gallery.glass(16).weights, 10, "parallel", "factored"),
        "ring": (
            add_symmetric_disorder(np.eye(16) + gallery.ring(16).weights),
            4,
            "parallel",
            "contracted",
        ),
        "torus": (
            add_symmetric_disorder(np.eye(16) + gallery.torus(4).weights),
            4,
            "parallel",
            "factored",
        ),
        "glass-in-turn": (gallery.glass(18).weights, 10, "sequential", "sequential"),
    }


def benchmark_case(name):
    weights, beta, update, method = build_cases()[name]
    network = en.Network(weights, 0.02, beta, update=update)
    en.stationary(network.extract_subnetwork(np.arange(10)), method=method)
    result, seconds = run_timed(en.stationary, network, method=method)
    peak_gigabytes = get_peak_gigabytes()
    expected = en.stationary(network, method="closed-form").probabilities()
    is_guaranteed = expected > 1e-280
    error = abs(result.probabilities()[is_guaranteed] / expected[is_guaranteed] - 1).max()
    states = np.arange(expected.size)
    representatives = find_cycle_representatives(find_successors(network, states))
    attractor_state_count = (representatives == states).sum()
    return (
        f"N = {network.size}, β = {beta}, {attractor_state_count} states on attractors: "
        f"{seconds:.0f} s, {result.steps} products, {peak_gigabytes:.2f} GB, "
        f"error {error:.0e} (estimate {result.error:.0e})"
    )


if __name__ == "__main__":
    for name in sys.argv[1:] or build_cases():
        print(
            f"{name}: {run_in_new_process('many_attractors', 'benchmark_case', name)}", flush=True
        )
