"""The search for almost absorbing states, and attractors against a plain numba enumeration."""

import numba
import numpy as np
from timing import measure_min_seconds, print_result, run_timed

import ergonet as en
from ergonet.model.noiseless import find_cycle_representatives, label_cycles


@numba.njit(parallel=True, fastmath=True)
def enumerate_successors(weights):
    unit_count = len(weights)
    successors = np.zeros(1 << unit_count, dtype=np.int64)
    for state in numba.prange(successors.size):
        for unit in range(unit_count):
            field = 0.0
            for source in range(unit_count):
                field += weights[unit, source] * (2 * ((state >> source) & 1) - 1)
            successors[state] |= (field > 0) << unit
    return successors


def compute_basin_sizes(network):
    successors = enumerate_successors(network.weights)
    return np.bincount(label_cycles(successors, find_cycle_representatives(successors)))


def benchmark_search(name, network):
    states, seconds = run_timed(en.almost_absorbing_states, network, 0.1)
    print_result(f"{name}, {len(states)} states, seconds", seconds)


def main():
    small = en.gallery.glass(12, beta=10)
    large = en.gallery.glass(24)
    for function in (en.almost_absorbing_states, en.attractors, compute_basin_sizes):
        function(small)  # Compile the kernels.
    times = measure_min_seconds(
        1, ergonet=lambda: en.attractors(large), baseline=lambda: compute_basin_sizes(large)
    )
    print_result("attractors of a glass, N = 24, seconds", times["ergonet"])
    print_result("times as fast as a plain enumeration", times["baseline"] / times["ergonet"])
    for unit_count, pattern_count in ((200, 5), (1000, 4), (200, 6)):
        benchmark_search(
            f"Hebb, N = {unit_count}, p = {pattern_count}",
            en.gallery.hebbian(unit_count, pattern_count, beta=10),
        )
    benchmark_search(
        "Hebb, N = 36, p = 3, asymmetry 0.1", en.gallery.hebbian(36, asymmetry=0.1, beta=10)
    )
    benchmark_search("glass, N = 40", en.gallery.glass(40, beta=10))


if __name__ == "__main__":
    main()
