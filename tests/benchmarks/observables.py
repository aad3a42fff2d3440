"""The cost of each observable, in matrix-vector products of the stationary solve's operator."""

from dataclasses import replace

import numpy as np
from timing import print_result, time_call

import ergonet as en
from ergonet import planning
from ergonet.runtime.threads import limit_blas_to_one_thread

NETWORKS = {
    "dense, alpha 0.5": en.gallery.asymmetric_glass(14, thresholds=0.1, alpha=0.5),
    "sparse, laplace": en.gallery.diluted(18, thresholds=0.1, response="laplace"),
    "sequential": en.gallery.asymmetric_glass(18, thresholds=0.1, update="sequential"),
    "counts, laplace": en.gallery.hebbian(200, 2, beta=2, diagonal=False, response="laplace"),
}
OBSERVABLES = {
    "entropy": lambda result: result.entropy(),
    "entropy rate": lambda result: result.entropy_rate(),
    "lag 0": lambda result: result.correlation(),
    "lag 1": lambda result: result.correlation(1),
    "lag 2": lambda result: result.correlation(2),
    "entropy production": lambda result: result.entropy_production(),
}


def time_product(network, method):
    requirements = planning.SolveRequirements(
        is_stationary_only=False, vector_count=4, product_count=1
    )
    with limit_blas_to_one_thread():
        plan = planning.choose_plan(network, en.ranks_of(), method, requirements)
        operator = plan.operator_plan.build()
        local_size = len(operator.comm.get_ownership_range(operator.size))
        vector = np.full(local_size, 1 / operator.size)
        return min(time_call(operator.rmatvec, vector) for _ in range(5))


def main():
    for name, network in NETWORKS.items():
        result = en.stationary(network)
        product_seconds = time_product(network, result.method)
        print(f"{name}: N = {network.size}, {result.method}, {product_seconds:.2g} s per product")
        for label, compute_observable in OBSERVABLES.items():
            # `replace` returns a copy with an empty cache.
            seconds = min(time_call(compute_observable, replace(result)) for _ in range(2))
            print_result(f"  {label}, in N products", seconds / product_seconds / network.size)


if __name__ == "__main__":
    main()
