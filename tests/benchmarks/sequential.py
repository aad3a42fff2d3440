"""Sequential updates at N = 24, against a dense solve at N = 18.

Usage: ./run benchmark sequential [solve] [ranks]
"""

from functools import partial

from timing import get_peak_gigabytes, print_result, run_benchmarks, run_in_new_process, run_timed

import ergonet as en


def measure_solve(unit_count, update):
    """Return the seconds, the peak GB per rank and the matrix-vector products of a solve."""
    build_glass = partial(en.gallery.asymmetric_glass, beta=1.5, seed=101, update=update)
    en.stationary(build_glass(12))
    result, seconds = run_timed(lambda: en.stationary(build_glass(unit_count)))
    return seconds, float(en.ranks_of().max(get_peak_gigabytes())), result.steps


measure_in_new_process = partial(run_in_new_process, "sequential", "measure_solve")


def benchmark_solve():
    dense_seconds, _, _ = measure_in_new_process(18, "parallel")
    seconds, gigabytes, product_count = measure_in_new_process(24, "sequential")
    print(
        f"  N = 24: {seconds:.0f} s, {product_count} products; dense N = 18: {dense_seconds:.0f} s"
    )
    ratio = seconds / dense_seconds
    print_result("N = 24: time over a dense N = 18 solve", ratio, 10, is_lower_bound=False)
    print_result("N = 24: peak memory in GB", gigabytes, 8, is_lower_bound=False)


def benchmark_ranks():
    for rank_count in (1, 2):
        seconds, gigabytes, _ = measure_in_new_process(22, "sequential", ranks=rank_count)
        print_result(f"N = 22 on {rank_count} ranks ({seconds:.0f} s): peak GB per rank", gigabytes)


if __name__ == "__main__":
    run_benchmarks({"solve": benchmark_solve, "ranks": benchmark_ranks})
