"""device="cuda" against the GPU's own GEMM rate, and at its largest sizes.

Usage: gpu.py [CASE...], where a case is ``step:N``, ``sequential_step:N``, or
``FAMILY:UPDATE:N:BETA`` for a full solve of a gallery family. A symmetric family is compared
with its closed form.
"""

import sys
from functools import partial

import cupy
import numpy as np
from timing import print_result, time_call

import ergonet as en
from ergonet import planning
from ergonet.linalg.arithmetic import DOUBLE_PRECISION, REDUCED_PRECISION
from ergonet.linalg.partition import Partition
from ergonet.model.closed_form import compute_log_closed_form, find_closed_form_obstacle

METHODS = {"parallel": "factored", "sequential": "sequential"}
DEFAULT_CASES = [
    "step:22",
    "asymmetric_glass:parallel:22:1.5",
    "asymmetric_glass:parallel:22:6",
    "glass:parallel:22:1.5",
    "asymmetric_glass:parallel:24:1.5",
    "sequential_step:29",
    "asymmetric_glass:sequential:29:1.5",
    "glass:sequential:29:0.7",
]


def measure_seconds(function):
    synchronize = cupy.cuda.Device().synchronize
    synchronize()
    return time_call(lambda: (function(), synchronize()))


def build_operator(unit_count, update, requirements):
    network = en.gallery.asymmetric_glass(unit_count, beta=1.5, thresholds=0.1, update=update)
    comm = planning.validate_collective_call(network, None, "cuda")
    return planning.choose_plan(network, comm, METHODS[update], requirements).operator


def measure_product(operator, repeat_count, arithmetic=DOUBLE_PRECISION, **options):
    vector = cupy.random.random(operator.size) / operator.size
    partition = Partition.create_trivial(operator.layout)
    product = operator.prepare_partitioned_product(partition, arithmetic, **options)

    def multiply():
        return product(vector).combine_blocks(np.ones(1))

    return min(measure_seconds(multiply) for _ in range(repeat_count))


def report_dense_product(unit_count):
    matrix = cupy.random.random((8192, 8192))
    gemm_rate = 2 * 8192**3 / min(measure_seconds(lambda: matrix @ matrix) for _ in range(4))
    print_result("DGEMM, TFLOP/s", gemm_rate / 1e12)
    operator = build_operator(unit_count, "parallel", planning.SolveRequirements(False, 4, 1))
    measure = partial(measure_product, operator, 2 if unit_count < 24 else 1)
    product_seconds = measure()
    print_result(f"N = {unit_count}, double-precision product, s", product_seconds)
    print_result("  fraction of DGEMM's rate", 2 * 4**unit_count / product_seconds / gemm_rate, 0.8)
    print_result("  product on tensor cores, s", measure(REDUCED_PRECISION))
    if unit_count < 24:
        remainder_seconds = measure(REDUCED_PRECISION, exclude_dominant=True)
        print_result("  the same without the dominant transitions, s", remainder_seconds)


def report_sequential_product(unit_count):
    operator = build_operator(unit_count, "sequential", planning.STATIONARY_REQUIREMENTS)
    product_seconds = measure_product(operator, 3, exclude_dominant=True)
    print_result(f"N = {unit_count}, two half-steps, s", product_seconds)


def report_solve(family, update, unit_count, beta):
    build_network = partial(getattr(en.gallery, family), beta=beta, thresholds=0.1, update=update)
    solve = partial(en.stationary, method=METHODS[update], device="cuda")
    solve(build_network(13))  # CuPy compiles each kernel once, and caches it on disk.
    network, results, peak_bytes = build_network(unit_count), [], [0]
    pool = cupy.get_default_memory_pool()

    def record_memory(progress):
        peak_bytes[0] = max(peak_bytes[0], pool.total_bytes())

    elapsed = time_call(lambda: results.append(solve(network, progress=record_memory)))
    result, plan = results[0], en.plan(network, method=METHODS[update], device="cuda")
    print_result(f"{family}, {update}, N = {unit_count}, beta = {beta:g}, s", elapsed)
    print(
        f"  {result.steps} products, stated error {result.error:.1e}, {peak_bytes[0] / 1e9:.1f} GB;"
        f" planned {plan.seconds:.0f} s, {plan.memory / 1e9:.1f} GB"
    )
    if not find_closed_form_obstacle(network):
        expected = compute_log_closed_form(network, range(2**unit_count), cupy)
        expected = cupy.exp(expected - expected.max())
        ratios = cupy.asarray(result.probabilities()) / (expected / expected.sum())
        print_result(
            "  largest relative error", float(abs(ratios - 1).max()), 1e-8, is_lower_bound=False
        )


if __name__ == "__main__":
    for case in sys.argv[1:] or DEFAULT_CASES:
        match case.split(":"):
            case ["step", unit_count]:
                report_dense_product(int(unit_count))
            case ["sequential_step", unit_count]:
                report_sequential_product(int(unit_count))
            case [family, update, unit_count, beta]:
                report_solve(family, update, int(unit_count), float(beta))
        cupy.get_default_memory_pool().free_all_blocks()
