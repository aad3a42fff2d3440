"""The memory bandwidth of sequential and contracted products, relative to that of an array copy.

Bandwidth is bytes read plus bytes written, over the minimum time of several rounds. The traffic is:

- sequential: the input, the self-transition probabilities and the output, once each; and N flip
  rates per state if those are tabulated, which for tanh units they are not;
- contracted: each pass's source read once and its target written once, in the actual program.

Less traffic makes a product faster and this ratio lower, so two more ratios are printed: one with
the traffic of the baseline algorithm (a table of rates; one unit's factor per pass), and the
product's multiplications per second relative to DGEMM's.

The copy transfers 0.8 GB between resident arrays. It and DGEMM run on the operator's threads.

Usage: ./run benchmark step_rates
"""

from functools import cache, partial

import numpy as np
from timing import print_result, time_call

import ergonet as en
from ergonet.operators.contracted import operator as contracted
from ergonet.operators.contracted.order import find_live_variables
from ergonet.operators.sequential import operator as sequential
from ergonet.runtime.threads import limit_blas_to_one_thread

SEED = 211
UNIT_COUNT = 22
ROUND_COUNT = 9
COPY_BYTES = 3 * 2**27
GEMM_SIZE = 800


def add_disorder(network):
    rng = np.random.default_rng(SEED)
    weights = network.weights * rng.standard_normal(network.weights.shape)
    return en.Network(weights, thresholds=0.1 * rng.standard_normal(network.size), beta=1.5)


@cache
def get_copy_arrays():
    return np.ones((2, COPY_BYTES // 8))


def measure_product(operator, product, traffic_bytes, baseline_bytes, multiplication_count):
    """Return a product's time and its ratios, given its memory traffic and the baseline's."""
    vector = np.random.default_rng(SEED).random(operator.size) / operator.size
    source, target = get_copy_arrays()
    pool = operator.thread_pool
    square = np.ones((GEMM_SIZE, GEMM_SIZE))
    target_chunks = np.array_split(target, pool.size)
    chunk_pairs = list(zip(target_chunks, np.array_split(source, pool.size), strict=True))
    functions = [
        partial(product, vector),
        partial(pool.map, lambda pair, stop: np.copyto(*pair), chunk_pairs),
        partial(pool.map, lambda task, stop: square @ square, range(pool.size)),
    ]
    with limit_blas_to_one_thread():
        times = [[time_call(function) for function in functions] for _ in range(ROUND_COUNT + 1)]
    product_seconds, copy_seconds, gemm_seconds = np.min(times, axis=0).tolist()
    copy_rate = 2 * source.nbytes / copy_seconds
    gemm_rate = pool.size * GEMM_SIZE**3 / gemm_seconds
    return {
        "seconds": product_seconds,
        "ratio": traffic_bytes / product_seconds / copy_rate,
        "copy_rate": copy_rate,
        "baseline_ratio": baseline_bytes / product_seconds / copy_rate,
        "gemm_ratio": multiplication_count / product_seconds / gemm_rate,
    }


def measure_sequential_product(response, product_name):
    options = {"beta": 1.5, "seed": SEED, "update": "sequential", "response": response}
    network = en.gallery.asymmetric_glass(UNIT_COUNT, **options)
    operator = sequential.plan_operator(network, en.ranks_of(), is_stationary_only=False).build()
    vector_bytes = 8 * 3 * operator.size
    term_count = UNIT_COUNT * operator.size
    baseline_bytes = vector_bytes + 8 * term_count
    product = getattr(operator, product_name)
    if response == "tanh":  # Each rate is a product of factors, not a table entry.
        return measure_product(operator, product, vector_bytes, baseline_bytes, 4 * term_count)
    return measure_product(operator, product, baseline_bytes, baseline_bytes, term_count)


def measure_contracted_product(network):
    operator = contracted.plan_operator(network, en.ranks_of(), is_stationary_only=False).build()
    slice_plan = operator.get_contraction().plan
    order = operator.order
    assert slice_plan.slice_count == 1
    term_count = 0
    for plan in slice_plan.passes:
        row_counts = np.diff(plan.block_starts) * plan.block_heights
        term_count += (
            plan.tile_count * plan.lane_count * int(row_counts @ np.diff(plan.term_starts))
        )
    tensors = find_live_variables(order.scopes, order.old_variables, order.new_variables, ())
    sizes = [2 ** len(tensor) for tensor in tensors]
    traffic_bytes = 16 * sum(slice_plan.source_sizes)
    baseline_bytes = 16 * sum(sizes[1:])
    return measure_product(operator, operator.rmatvec, traffic_bytes, baseline_bytes, term_count)


def build_contracted_networks():
    diluted = en.gallery.diluted(UNIT_COUNT, beta=1.5, seed=SEED)
    return {
        f"a disordered ring of {UNIT_COUNT}": add_disorder(en.gallery.ring(UNIT_COUNT)),
        f"three inputs per unit, N = {UNIT_COUNT}": diluted,
        "a disordered 4 by 5 torus": add_disorder(en.gallery.torus(4, 5)),
    }


def measure_all_cases():
    """Return each case's result of `measure_product`. The target is a `ratio` of ½."""
    sequential_cases = [
        ("x·P", "tanh", "rmatvec"),
        ("P·v", "tanh", "matvec"),
        ("x·P", "laplace", "rmatvec"),
    ]
    results = {}
    for name, response, product_name in sequential_cases:
        label = f"sequential {name}, a {response} glass of {UNIT_COUNT}"
        results[label] = measure_sequential_product(response, product_name)
    for name, network in build_contracted_networks().items():
        results[f"contracted x·P, {name}"] = measure_contracted_product(network)
    return results


if __name__ == "__main__":
    for case, measurements in measure_all_cases().items():
        seconds = measurements["seconds"]
        copy_rate = measurements["copy_rate"] / 1e9
        label = f"{case} ({seconds:.3f} s), over a copy at {copy_rate:.0f} GB/s"
        print_result(label, measurements["ratio"], 0.5)
        print_result("  with the baseline's memory traffic", measurements["baseline_ratio"])
        print_result("  multiplications per second, over DGEMM's", measurements["gemm_ratio"])
