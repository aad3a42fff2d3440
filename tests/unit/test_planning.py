"""`plan` reports the method and the device that `stationary` and `spectrum` use."""

import numpy as np
import pytest

import ergonet as en
from ergonet import gallery, planning

THRESHOLD_SIZES = sorted(
    {planning.MAX_TINY_UNITS + offset for offset in (0, 1, 2)}
    | {planning.MAX_DENSE_SPECTRUM_UNITS + offset for offset in (0, 1)}
)


def create_glass(unit_count, **parameters):
    return gallery.asymmetric_glass(unit_count, seed=unit_count, thresholds=0.1, **parameters)


def create_components(unit_count):
    """Return a symmetric component of 3 units, and an asymmetric one."""
    weights = np.pad(create_glass(unit_count - 3).weights, (0, 3))
    weights[-3:, -3:] = gallery.glass(3).weights
    return en.Network(weights)


def add_readouts(network, readout_count):
    weights = np.pad(network.weights, (0, readout_count))
    weights[network.size :, : network.size] = 0.3
    return en.Network(weights, thresholds=0.1)


FACTORIES = {
    "asymmetric": create_glass,
    "symmetric": lambda size: gallery.glass(size, seed=size),
    "low noise": lambda size: create_glass(size, beta=6),
    "lazy": lambda size: create_glass(size, alpha=0.9),
    "laplace": lambda size: create_glass(size, response="laplace"),
    "sequential": lambda size: create_glass(size, update="sequential"),
    "sequential symmetric": lambda size: gallery.glass(size, update="sequential"),
    "ring": gallery.ring,
    "diluted": lambda size: gallery.diluted(size, seed=size),
    "exchangeable": lambda size: gallery.hebbian(size, 1),
    "asymmetric hebbian": lambda size: gallery.hebbian(size, 2, asymmetry=0.2, thresholds=0.05),
    "components": create_components,
    "readouts": lambda size: add_readouts(create_glass(size - 1), 1),
    "feed-forward": lambda size: en.Network(np.eye(size, k=-1), thresholds=0.1),
}


def check_stationary_plan(network, **options):
    """Assert that the plan matches the result, and return their method."""
    plan, result = en.plan(network, **options), en.stationary(network, **options)
    assert (plan.method, plan.device) == (result.method, result.device)
    return plan.method


def check_spectrum_plan(network, k=3, ends=False, **options):
    """As `check_stationary_plan`. A `Spectrum` has no device, but its solver identifies one."""
    plan, result = en.plan(network, k, **options), en.spectrum(network, k, ends=ends, **options)
    device = "cuda" if result.solver == "cupy" else "cpu"
    assert (plan.method, plan.device) == (result.method, device)
    return plan.method


@pytest.mark.parametrize("unit_count", THRESHOLD_SIZES)
@pytest.mark.parametrize("kind", FACTORIES)
def test_the_automatic_method_matches_the_plan(kind, unit_count):
    network = FACTORIES[kind](unit_count)
    check_stationary_plan(network)
    check_spectrum_plan(network)


@pytest.mark.parametrize("method", ["direct", "factored", "contracted", "populations"])
def test_an_explicit_method_matches_the_plan(method):
    network = gallery.hebbian(9, 2)
    assert check_stationary_plan(network, method=method) == method
    assert check_spectrum_plan(network, method=method) == method


@pytest.mark.parametrize("ends", [False, True])
@pytest.mark.parametrize("k", [1, 6, 40])
def test_the_spectrum_is_direct_up_to_its_threshold(k, ends):
    size = planning.MAX_DENSE_SPECTRUM_UNITS
    assert check_spectrum_plan(create_glass(size), k, ends) == "direct"
    assert en.plan(create_glass(size + 1), k).method == "factored"


def test_the_spectrum_of_a_lazy_or_noiseless_network_is_not_direct():
    size = planning.MAX_TINY_UNITS + 1
    assert check_spectrum_plan(create_glass(size, alpha=0.5)) == "factored"
    assert check_spectrum_plan(create_glass(size, response="sign"), k=2) == "factored"


def test_feed_forward_units_do_not_count_towards_a_threshold():
    assert check_spectrum_plan(add_readouts(create_glass(10), 30)) == "direct"
    assert check_spectrum_plan(add_readouts(create_glass(11), 30)) == "factored"
    chain = FACTORIES["feed-forward"](40)
    assert check_spectrum_plan(chain) == check_spectrum_plan(chain, method="factored")


def test_a_lumped_chain_matches_the_plan():
    network = gallery.hebbian(40, 1, alpha=0.5)
    assert check_spectrum_plan(network) == check_stationary_plan(network) == "populations"


def test_a_truncation_matches_the_plan():
    network = gallery.hebbian(12, 1, asymmetry=0.1, beta=6)
    assert check_stationary_plan(network, method="truncated") == "truncated"
    assert check_spectrum_plan(network, method="truncated") == "truncated"


def test_the_direct_method_matches_the_plan_at_its_size_limit():
    network = gallery.asymmetric_glass(planning.MAX_DIRECT_UNITS)
    assert check_stationary_plan(network, method="direct") == "direct"
    assert check_spectrum_plan(network, method="direct") == "direct"


@pytest.mark.parametrize(
    ("unit_count", "method"),
    [(planning.MAX_DIRECT_UNITS + 1, "direct"), (planning.MAX_TRUNCATED_UNITS + 1, "truncated")],
)
def test_the_plan_and_the_solves_raise_above_a_size_limit(unit_count, method):
    network = create_glass(unit_count)
    for function in (en.plan, en.stationary):
        with pytest.raises(en.TooLarge, match="at most"):
            function(network, method=method)
    for function in (en.plan, en.spectrum):
        with pytest.raises(en.TooLarge, match="at most"):
            function(network, 2, method=method)


@pytest.mark.parametrize("function", [en.plan, en.spectrum])
def test_the_plan_and_the_spectrum_raise_above_the_limit_on_k(function):
    with pytest.raises(en.TooLarge, match="k must be at most"):
        function(gallery.ring(3), planning.MAX_EIGENVALUES + 1)


def test_the_plan_for_one_eigenvalue_includes_the_second():
    assert en.plan(create_glass(12), 1) == en.plan(create_glass(12), 2)


@pytest.mark.parametrize(("beta", "method"), [(1, "direct"), (100, "factored")])
def test_one_more_unit_is_direct_unless_it_requires_logarithms(beta, method):
    assert check_stationary_plan(create_glass(planning.MAX_TINY_UNITS + 1, beta=beta)) == method


@pytest.mark.parametrize("unit_count", [5, 8])
@pytest.mark.parametrize("beta", [300, 3000])
def test_a_tolerance_below_the_direct_error_selects_an_iterative_method(beta, unit_count):
    network = gallery.asymmetric_glass(unit_count, beta=beta, thresholds=5)
    error = en.stationary(network, method="direct").error
    assert check_stationary_plan(network, tol=1.05 * error) == "direct"
    assert check_stationary_plan(network, tol=0.95 * error) == "factored"


@pytest.mark.parametrize("unit_count", [8, 9])
@pytest.mark.parametrize("beta", [30, 3000])
def test_a_tolerance_below_the_closed_form_error_selects_an_iterative_method(beta, unit_count):
    network = gallery.glass(unit_count, beta=beta, thresholds=5)
    error = en.stationary(network, method="closed-form").error
    assert check_stationary_plan(network, tol=1.05 * error) == "closed-form"
    assert en.plan(network, tol=0.95 * error).method == "factored"
    with pytest.raises(en.ConvergenceError, match="rounding alone"):  # From the iterative solver.
        en.stationary(network, tol=0.95 * error)


def test_components_on_different_devices_report_the_gpu(monkeypatch):
    plans = iter([planning.Plan("factored", 1, 1, 1, "cuda"), planning.Plan("direct", 1, 1, 1)])
    monkeypatch.setattr(planning, "iterate_stationary_candidates", lambda *_: plans)
    plan = en.plan(create_components(12))
    assert (plan.method, plan.device) == ("factored+direct", "cuda")
