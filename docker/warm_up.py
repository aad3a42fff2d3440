"""Use every method once on a small network, so that numba's cache contains its kernels."""

from contextlib import suppress

import numpy as np
from scipy import sparse

import ergonet as en
from ergonet import gallery


def compile_method(network: en.Network, method: str) -> None:
    result = en.stationary(network, method=method)
    result.likeliest(3)
    result.entropy_production()
    en.spectrum(network, method="auto" if method == "closed-form" else method)
    en.mean_cycle_free(network)


def compile_analog() -> None:
    """Compile the kernels of ``cycle-free`` and ``simulate``, which depend on the size."""
    unit_count = 250_000
    dense_weights = gallery.glass(50).weights
    path_weights = sparse.diags_array([np.ones(unit_count - 1)] * 2, offsets=[-1, 1], format="csr")
    low_rank_weights = en.low_rank_hebb(gallery.random_patterns(50, 2))
    for weights in (dense_weights, sparse.csr_array(dense_weights), low_rank_weights, path_weights):
        for update in ("parallel", "sequential", "flow"):
            en.simulate(weights, 2.0, update=update, starts=2, steps=2)
    en.simulate(dense_weights, update="sequential", order="random", steps=2)
    en.cycle_free(path_weights, 0.1, tol=0.1)
    en.cycle_free(dense_weights, 2.0, bias=0.1)
    en.scan_alpha(dense_weights, alphas=2, steps=2)
    en.anneal(dense_weights, gains=2, steps=2)


def compile_stationary_and_spectrum() -> None:
    for thresholds in (0.0, 0.1):  # Zero thresholds give spin-flip symmetry.
        for beta in (1.0, 12.0):  # Low noise requires aggregation.
            options = {"beta": beta, "thresholds": thresholds}
            compile_method(gallery.asymmetric_glass(5, **options), "direct")
            compile_method(gallery.asymmetric_glass(10, **options), "factored")
            compile_method(gallery.asymmetric_glass(10, alpha=0.5, **options), "factored")
            compile_method(
                gallery.asymmetric_glass(10, update="sequential", **options), "sequential"
            )
            compile_method(gallery.glass(10, **options), "closed-form")
            compile_method(gallery.diluted(10, **options), "contracted")
            compile_method(gallery.ring(10, **options), "contracted")
            compile_method(gallery.hebbian(12, 2, response="laplace", **options), "populations")
    # Probabilities that underflow a double require logarithmic products.
    for thresholds in (0.0, 0.02):
        options = {"beta": 400.0, "thresholds": thresholds}
        for update, method in (("parallel", "factored"), ("sequential", "sequential")):
            network = gallery.hebbian(10, 1, asymmetry=0.1, update=update, **options)
            en.stationary(network, method=method)
        en.stationary(gallery.ring(10, **options), method="contracted")
        en.stationary(gallery.hebbian(20, 1, response="laplace", **options), method="populations")
    en.stationary(gallery.asymmetric_glass(10, beta=0.5, thresholds=0.1, update="sequential"))
    for thresholds in (0.0, 0.1):
        en.stationary(gallery.asymmetric_glass(13, beta=1.5, thresholds=thresholds))
    en.stationary(gallery.hebbian(60, 2, beta=2.0))
    en.spectrum(en.truncate(gallery.hebbian(16, 1, asymmetry=0.1, beta=6.0)))


def compile_analyses() -> None:
    for unit_count in (6, 10):
        network = gallery.hebbian(unit_count, 2, asymmetry=0.2, beta=2.0)
        en.passage_time(network, "+" * unit_count, "-" * unit_count)
        en.attractors(network)
        en.is_reversible(network)
        en.almost_absorbing_states(network, 0.1)
        en.memory_beta(network, gallery.random_patterns(unit_count, 2))
        for update in ("parallel", "sequential"):
            for response in ("sign", "linear"):
                network = gallery.asymmetric_glass(unit_count, response=response, update=update)
                en.recurrent_classes(network)
                en.absorbing_states(network)
                en.attractors(network)
                en.is_reversible(network)
                with suppress(en.NotErgodic):
                    en.stationary(network).entropy_production()


if __name__ == "__main__":
    compile_stationary_and_spectrum()
    compile_analyses()
    compile_analog()
