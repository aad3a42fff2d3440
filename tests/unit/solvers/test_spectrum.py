"""Eigenvalues and gaps, against dense and high-precision references and closed forms."""

import sys

import mpmath as mp
import numpy as np
import pytest

import accuracy_suite
import ergonet as en
import reference
from ergonet.operators.dense import DenseOperator
from ergonet.solvers.spectrum.hessenberg import solve_by_hessenberg
from hard_cases import CASES

METHODS = ["direct", "factored"]


def is_within(bounds, value, atol=1e-12):
    return bounds[0] - atol <= value <= bounds[1] + atol


def assert_consistent(spectrum, expected, atol):
    """Assert that each eigenvalue and range of `spectrum` agrees with the `expected` values."""
    others = np.delete(expected, abs(expected - 1).argmin())
    assert is_within(spectrum.gap_range, 1 - abs(others).max(), atol)
    assert is_within(spectrum.real_gap_range, 1 - others.real.max(), atol)
    assert is_within(spectrum.lowest_range, expected.real[abs(expected.imag) < 1e-9].min(), atol)
    values = spectrum.eigenvalues
    assert (abs(values[:, None] - expected).min(axis=1) <= spectrum.errors + atol).all()
    np.testing.assert_allclose(abs(values), np.sort(abs(expected))[::-1][: values.size], atol=1e-6)


@pytest.mark.parametrize("seed", range(12))
def test_against_high_precision_eigenvalues(seed):
    parameters = accuracy_suite.generate_network_options(seed, max_units=4)
    with mp.workdps(120):
        expected = mp.eig(
            mp.matrix(reference.build_transition_matrix(**parameters)), left=False, right=False
        )
    assert_consistent(
        en.spectrum(en.Network(**parameters)), np.array(expected, dtype=complex), 1e-7
    )


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    "parameters",
    [
        {"weights": en.gallery.asymmetric_glass(8).weights, "beta": 1.5, "thresholds": 0.1},
        {"weights": en.gallery.asymmetric_glass(8).weights, "beta": 1.5, "alpha": 0.3},
        {"weights": en.gallery.glass(8).weights, "beta": 2, "thresholds": 0.1},
        {"weights": en.gallery.ring(8).weights, "beta": 1, "response": "laplace"},
        {"weights": en.gallery.torus(2, 4).weights, "beta": 0.4},
    ],
    ids=["complex", "lazy", "reversible", "ring", "torus"],
)
def test_against_dense_eigenvalues(parameters, method, solver):
    spectrum = en.spectrum(en.Network(**parameters), k=9, method=method)
    assert_consistent(
        spectrum, np.linalg.eigvals(reference.build_transition_matrix(**parameters)), 1e-11
    )
    assert spectrum.eigenvalues.size == 9
    assert None not in (spectrum.gap, spectrum.real_gap, spectrum.lowest)
    assert spectrum.solver == ("lapack" if method == "direct" else solver)


@pytest.mark.parametrize(("response", "mean"), [("tanh", np.tanh(2)), ("laplace", 1 - np.exp(-2))])
def test_repeated_eigenvalues_keep_their_multiplicity(response, mean, solver):
    spectrum = en.spectrum(en.Network(np.eye(6), beta=2, response=response), 8, method="factored")
    np.testing.assert_allclose(spectrum.eigenvalues, [1, *[mean] * 6, mean**2], atol=1e-10)
    assert spectrum.lowest == pytest.approx(mean**6)


@pytest.mark.parametrize("method", ["factored", "contracted"])
def test_the_rightmost_of_eigenvalues_on_a_nearly_vertical_line(method, solver):
    shift = np.roll(np.eye(7), 1, axis=0)
    parameters = {"weights": shift.T - shift - np.eye(7) / 2, "beta": 1.2, "alpha": 0.05}
    expected = np.linalg.eigvals(reference.build_transition_matrix(**parameters))
    spectrum = en.spectrum(en.Network(**parameters), k=1, method=method)
    assert_consistent(spectrum, expected, 1e-11)
    assert spectrum.real_gap == pytest.approx(1 - np.sort(expected.real)[-2], rel=1e-6)


def test_a_partial_result_from_arpack_omits_no_real_eigenvalue(monkeypatch):
    monkeypatch.setitem(sys.modules, "slepc4py", None)
    column = [
        0.3813035591012826,
        -0.3180356202622687,
        0.8886615887911603,
        -0.3833498445959392,
        0.4399735820504605,
        -0.5732735247211287,
        -0.028804130834913965,
        -0.43002395372275387,
    ]
    weights = np.transpose([np.roll(column, shift) for shift in range(8)])
    parameters = {"weights": weights, "thresholds": 0.1, "beta": 0.1423763162781832}
    parameters |= {"response": "arctan", "alpha": 0.9}
    spectrum = en.spectrum(en.Network(**parameters), k=9, method="contracted")
    assert_consistent(
        spectrum, np.linalg.eigvals(reference.build_transition_matrix(**parameters)), 1e-9
    )


def test_a_directed_ring_has_slow_modes_at_the_cube_roots_of_unity():
    spectrum = en.spectrum(en.gallery.ring(3, directed=True, beta=2), k=4)
    roots = np.exp(2j * np.pi / 3 * np.array([0, 1, -1]))
    np.testing.assert_allclose(spectrum.eigenvalues[1:], np.tanh(2) * roots, atol=1e-12)


@pytest.mark.parametrize("method", ["auto", "factored"])
def test_a_feed_forward_chain_has_gap_one(method):
    chain = en.Network(np.eye(10, k=-1), beta=3)
    spectrum = en.spectrum(chain, method=method)
    assert (spectrum.gap, spectrum.real_gap, spectrum.lowest) == (1, 1, 0)
    assert spectrum.eigenvalues.tolist() == [1, 0, 0, 0, 0, 0]
    assert en.spectrum(chain.replace(alpha=0.25), method=method).gap == 0.25


def test_units_downstream_of_a_loop_only_add_multiples_of_its_eigenvalues():
    parameters = {"weights": np.tril(np.ones((4, 4)), -1), "alpha": [0.9, 0.8, 0.7, 0.35]}
    parameters["weights"][0, 1] = -2
    spectrum = en.spectrum(en.Network(**parameters), k=16)
    assert spectrum.eigenvalues.size == 16
    assert_consistent(
        spectrum, np.linalg.eigvals(reference.build_transition_matrix(**parameters)), 1e-10
    )


def test_a_defective_eigenvalue_is_not_reported_as_resolved(solver):
    # A negligible feedback weight prevents the removal of feed-forward units. gap = 1 − 1e-30.
    weights = np.eye(10, k=-1)
    weights[0, 9] = 1e-300
    spectrum = en.spectrum(en.Network(weights, beta=3))
    assert is_within(spectrum.gap_range, 1)
    assert spectrum.gap is None or spectrum.gap == pytest.approx(1)
    assert abs(spectrum.eigenvalues[1:]).max(initial=0) < 1e-6


@pytest.mark.parametrize("method", METHODS)
def test_tiny_gaps_have_six_digits(method, solver):
    def solve_case(name):
        return en.spectrum(en.Network(**CASES[name]), method=method)

    assert solve_case("asym8_beta1").gap == pytest.approx(0.34511151, rel=1e-7)
    for name, gap in [("one8_beta8", 1.221483e-17), ("hebb8_beta12", 1.5047711e-11)]:
        spectrum = solve_case(name)
        assert spectrum.gap == pytest.approx(gap, rel=1e-7, abs=0)
        assert spectrum.real_gap == pytest.approx(gap, rel=1e-7, abs=0)
        assert spectrum.relaxation_time == pytest.approx(1 / gap, rel=1e-7)


@pytest.mark.parametrize(("unit_count", "beta"), [(3, 25), (3, 350), (5, 9), (6, 100)])
@pytest.mark.parametrize("method", METHODS)
def test_a_directed_ring_has_slow_modes_at_the_roots_of_unity(unit_count, beta, method):
    # The eigenvalues are powers of tanh β times roots of unity; a negative link removes the root 1.
    ring = np.roll(np.eye(unit_count), 1, axis=0)
    gap = 2 * np.exp(-2 * beta) / (1 + np.exp(-2 * beta))
    for sign, real_gap in ((1, gap), (-1, gap * (2 - gap))):
        ring[0, -1] = sign
        spectrum = en.spectrum(en.Network(ring, beta=beta), method=method)
        assert spectrum.gap == pytest.approx(gap, rel=1e-7, abs=0)
        assert spectrum.real_gap == pytest.approx(real_gap, rel=1e-7, abs=0)


@pytest.mark.parametrize("method", ["direct", "sequential"])
def test_sequential_units_that_almost_always_flip_have_a_slow_parity_mode(method):
    network = en.Network(-np.eye(6), beta=30, update="sequential")
    spectrum = en.spectrum(network, method=method)
    assert spectrum.gap == pytest.approx(2 * np.exp(-60), rel=1e-7, abs=0)


@pytest.mark.parametrize("method", METHODS)
def test_a_gap_below_the_range_of_a_double_is_a_bound(method):
    spectrum = en.spectrum(en.Network(np.ones((6, 6)), beta=40), method=method)
    assert spectrum.gap is None and spectrum.gap_range == (0, 1e-308)


def test_the_lowest_eigenvalue_of_a_small_lazy_network_is_resolved():
    parameters = {"weights": en.gallery.asymmetric_glass(9).weights, "alpha": 0.5}
    expected = np.linalg.eigvals(reference.build_transition_matrix(**parameters))
    spectrum = en.spectrum(en.Network(**parameters))
    assert spectrum.lowest == pytest.approx(expected.real[expected.imag == 0].min())


@pytest.mark.parametrize("unit_count", [9, 10])
def test_a_well_separated_spectrum_of_a_small_network_uses_the_dense_matrix(unit_count):
    parameters = {"weights": en.gallery.asymmetric_glass(unit_count).weights, "thresholds": 0.1}
    expected = np.linalg.eigvals(reference.build_transition_matrix(**parameters))
    actual = en.spectrum(en.Network(**parameters))
    assert actual.method == "direct"
    np.testing.assert_allclose(abs(actual.eigenvalues), np.sort(abs(expected))[:-7:-1], atol=1e-9)
    assert actual.lowest == pytest.approx(expected.real[expected.imag == 0].min())
    assert actual.real_gap == pytest.approx(1 - np.sort(expected.real)[-2])


@pytest.mark.parametrize(
    "network",
    [
        en.gallery.ring(9),
        en.gallery.hebbian(9, asymmetry=0.2, beta=3, thresholds=0.05),
        en.gallery.hebbian(9, asymmetry=0.2, beta=12, thresholds=0.05),
        en.gallery.glass(9, beta=12),
        en.gallery.glass(10, beta=2),
    ],
    ids=["repeats", "nonsymmetric", "tiny gap", "tiny gap of period 2", "matrix-free"],
)
def test_the_direct_method_continues_with_krylov_solves(network, solver):
    actual, expected = (en.spectrum(network, method=method) for method in ("auto", "factored"))
    assert (actual.method, actual.solver) == ("direct", solver) and actual.steps > 0
    np.testing.assert_allclose(abs(actual.eigenvalues), abs(expected.eigenvalues), atol=1e-9)
    assert actual.gap == pytest.approx(expected.gap, rel=1e-6, abs=0)
    assert actual.real_gap == pytest.approx(expected.real_gap, rel=1e-6, abs=0)
    assert actual.lowest == pytest.approx(expected.lowest, abs=1e-6)


def test_a_large_network_constructs_no_dense_operator(monkeypatch):
    monkeypatch.setattr(DenseOperator, "__init__", lambda *_: pytest.fail("constructed"))
    assert en.spectrum(en.gallery.asymmetric_glass(11), 2, ends=False).gap > 0


def test_the_edge_of_a_cluster_stays_inside_its_range(solver):
    weights = np.eye(5, k=-1)
    weights[0, 4] = 0.1
    expected = en.spectrum(en.Network(weights, alpha=0.9), method="direct").lowest_range
    for _ in range(5):
        actual = en.spectrum(en.Network(weights, alpha=0.9), 2, method="factored").lowest_range
        assert actual[0] <= expected[1] and expected[0] <= actual[1]


@pytest.mark.parametrize("k", [2, 3])
@pytest.mark.parametrize("beta", [2, 30])
def test_a_second_eigenvalue_at_one_is_not_masked_by_those_at_minus_one(k, beta, solver):
    network = en.Network(-np.eye(6) + 0.01 * en.gallery.asymmetric_glass(6).weights, beta=beta)
    low, high = en.spectrum(network, k, method="factored").real_gap_range
    expected_low, expected_high = en.spectrum(network, method="direct").real_gap_range
    assert low <= expected_high and expected_low <= high < 0.1


def test_recurrent_classes_determine_the_gap_exactly():
    periodic = en.spectrum(en.Network([[-1]], response="sign"))
    assert (periodic.gap, periodic.lowest) == (0, -1)
    assert periodic.real_gap == pytest.approx(2)
    reducible = en.spectrum(en.gallery.yeast(response="sign"))
    assert reducible.gap == reducible.real_gap == 0


def test_an_eigenvalue_near_minus_one_sets_the_gap_but_not_the_real_gap():
    spectrum = en.spectrum(en.Network([[-1]], beta=3))
    assert spectrum.lowest == pytest.approx(-np.tanh(3))
    assert spectrum.gap == pytest.approx(1 - np.tanh(3))
    assert spectrum.real_gap == pytest.approx(1 + np.tanh(3))


@pytest.mark.parametrize("k", [0, -1, 2.5, 10**9])
def test_an_invalid_k_raises_an_error(k):
    with pytest.raises(en.Error, match="k must"):
        en.spectrum(en.gallery.ring(3), k)


def test_a_cascade_of_latches_has_the_gap_of_its_first():
    network = en.Network(np.eye(9) + 0.3 * np.eye(9, k=-1), beta=20)
    spectrum = en.spectrum(network, 2, method="factored")
    assert spectrum.gap == pytest.approx(2 * np.exp(-40), rel=1e-6, abs=0)


@pytest.mark.parametrize("seed", range(4))
def test_ranges_are_valid_without_the_extremal_solves(seed):
    network = en.gallery.asymmetric_glass(7, beta=1.5, thresholds=0.1, seed=seed)
    actual = en.spectrum(network, 2, ends=False, method="factored")
    expected = en.spectrum(network, 2)
    assert actual.gap == pytest.approx(expected.gap)
    assert is_within(actual.real_gap_range, expected.real_gap)
    assert is_within(actual.lowest_range, expected.lowest)


def create_coupled_copies(seed, coupling):
    """Return the weights of two copies of a network, whose double eigenvalues `coupling` splits."""
    weights = np.kron(np.eye(2), en.gallery.asymmetric_glass(4, seed=seed).weights)
    return weights + coupling * en.gallery.asymmetric_glass(8, seed=seed).weights


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("coupling", [0, 1e-13, 1e-9, 1e-5])
def test_nearly_repeated_eigenvalues_are_all_listed(coupling, method):
    parameters = {"weights": create_coupled_copies(3, coupling), "beta": 1.5, "thresholds": 0.1}
    spectrum = en.spectrum(en.Network(**parameters), method=method)
    assert spectrum.eigenvalues.size == 6
    assert_consistent(
        spectrum, np.linalg.eigvals(reference.build_transition_matrix(**parameters)), 1e-12
    )


@pytest.mark.parametrize("seed", range(6))
def test_a_partial_hessenberg_reduction_matches_lapack(seed):
    network = en.gallery.asymmetric_glass(7, seed=seed, beta=1 + seed, thresholds=0.1)
    matrix = reference.build_transition_matrix(
        weights=network.weights, beta=1 + seed, thresholds=0.1
    )
    actual = solve_by_hessenberg(matrix, 6, include_extremal=True)
    expected = np.linalg.eigvals(matrix)
    assert actual.values.size < 64
    assert (abs(actual.values[:, None] - expected).min(axis=1) <= actual.errors + 1e-13).all()
    assert_consistent(en.spectrum(network), expected, 1e-13)


def test_a_partial_hessenberg_reduction_returns_none_for_repeated_eigenvalues():
    for seed in range(8):
        matrix = reference.build_transition_matrix(
            weights=create_coupled_copies(seed, 0), beta=0.5 + seed / 2, thresholds=0.1
        )
        assert solve_by_hessenberg(matrix, 6, include_extremal=False) is None


@pytest.mark.parametrize("seed", [2, 5])
def test_extremal_eigenvalues_of_small_modulus_are_resolved(seed, solver):
    parameters = {"weights": en.gallery.asymmetric_glass(8, seed=seed).weights, "beta": 1.5}
    spectrum = en.spectrum(en.Network(**parameters), 2, method="factored")
    assert None not in (spectrum.real_gap, spectrum.lowest)
    assert_consistent(
        spectrum, np.linalg.eigvals(reference.build_transition_matrix(**parameters)), 1e-12
    )


@pytest.mark.parametrize("update", ["parallel", "sequential"])
@pytest.mark.parametrize("thresholds", [0, 0.1])
def test_all_eigenvalues_of_a_reversible_chain(update, thresholds):
    weights = en.gallery.ring(7).weights
    parameters = {"weights": weights, "beta": 0.7, "thresholds": thresholds, "update": update}
    spectrum = en.spectrum(en.Network(**parameters), 128)
    assert spectrum.eigenvalues.size == 128
    assert_consistent(
        spectrum, np.linalg.eigvals(reference.build_transition_matrix(**parameters)), 1e-10
    )


def test_the_extremal_solves_stop_once_the_krylov_space_is_exhausted(solver):
    parameters = accuracy_suite.generate_network_options(25, max_units=5)
    spectrum = en.spectrum(en.Network(**parameters), 2, method="factored")
    assert_consistent(
        spectrum, np.linalg.eigvals(reference.build_transition_matrix(**parameters)), 1e-7
    )


def test_an_extremal_eigenvalue_near_zero_is_not_verified_in_single_precision():
    network = en.Network(**accuracy_suite.generate_network_options(4295, max_units=5))
    actual, expected = (en.spectrum(network, method=method) for method in ("factored", "direct"))
    assert is_within(actual.real_gap_range, expected.real_gap)
    assert is_within(actual.lowest_range, expected.lowest)
