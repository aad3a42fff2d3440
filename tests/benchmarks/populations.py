"""Hebbian networks of exchangeable units, against a dense solve of 16 units.

Usage: ./run benchmark populations [hebb] [closed-form] [classes]
"""

from contextlib import suppress
from functools import partial

from timing import measure_min_seconds, print_result, run_benchmarks, time_call

import ergonet as en
from ergonet.operators.populations import operator as populations


def benchmark_hebbian():
    networks = {
        f"N = {unit_count}, {pattern_count} patterns": en.gallery.hebbian(
            unit_count, pattern_count, response="laplace", beta=2
        )
        for unit_count, pattern_count in ((300, 2), (60, 3))
    }
    # Two patterns give two independent classes, which only method="auto" solves separately.
    solvers = {
        f"{name}, {method}": partial(en.stationary, network, method=method)
        for name, network in networks.items()
        for method in ("auto", "populations")
    }
    dense = partial(en.stationary, en.gallery.asymmetric_glass(16, beta=1.5))
    times = measure_min_seconds(3, dense=dense, **solvers)
    for name in solvers:
        label = f"{name} ({times[name]:.2f} s): time over dense N = 16 ({times['dense']:.2f} s)"
        print_result(label, times[name] / times["dense"], 2, is_lower_bound=False)


def benchmark_closed_form():
    solve = partial(en.stationary, en.gallery.hebbian(200, 3, beta=2))
    seconds = measure_min_seconds(2, solve=solve)["solve"]
    print_result("N = 200, 3 patterns, tanh: seconds for the closed form", seconds)


def benchmark_class_detection():
    def plan_operator(network):
        with suppress(en.InputError):
            populations.plan_operator(network, en.ranks_of(), is_stationary_only=True)

    plan_operator(en.gallery.hebbian(10))
    for name, build_network in (
        ("2 patterns", partial(en.gallery.hebbian, patterns=2)),
        ("ring", en.gallery.ring),
    ):
        seconds = time_call(plan_operator, build_network(8192))
        print_result(f"N = 8192, {name}: seconds to find the exchangeable classes", seconds)


BENCHMARKS = {
    "hebb": benchmark_hebbian,
    "closed-form": benchmark_closed_form,
    "classes": benchmark_class_detection,
}

if __name__ == "__main__":
    run_benchmarks(BENCHMARKS)
