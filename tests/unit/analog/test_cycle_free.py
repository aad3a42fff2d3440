import sys
from collections import Counter

import numpy as np
import pytest
from scipy import sparse
from scipy.sparse.linalg import eigsh

import analog_suite
import ergonet as en
import reference_analog as reference
from ergonet.analog.cycles import eigenvalue_bounds
from ergonet.linalg import inertia
from ergonet.runtime.threads import limit_blas_to_one_thread


@pytest.mark.parametrize("seed", range(60))
def test_verdicts_follow_dense_eigenvalues(seed):
    rng = np.random.default_rng(seed)
    unit_count = rng.integers(1, 12)
    activation = rng.choice(["tanh", "arctan"])
    weights = rng.standard_normal((unit_count, unit_count))
    weights += weights.T
    gain = 10 ** rng.uniform(-1, 0.3, unit_count)
    alpha = rng.uniform(0.2, 1, unit_count if seed % 2 else 1) * np.ones(unit_count)
    check = en.cycle_free(weights, gain, alpha, activation=activation)

    lowest = np.linalg.eigvalsh(weights + np.diag((2 - alpha) / (alpha * gain)))[0]
    scaled_lowest = np.linalg.eigvalsh(np.sqrt(np.outer(gain, gain)) * weights)[0]
    assert check.lowest_eigenvalue == pytest.approx(lowest, abs=1e-9)
    assert check.max_alpha == pytest.approx(1 if scaled_lowest > -1 else 2 / (1 - scaled_lowest))
    assert check.verdict == ("cycle-free" if lowest > 0 else "cycles")
    if lowest < 0:
        first, second = check.witness
        assert abs(first - second).max() > 1e-3
        for x, successor in [(first, second), (second, first)]:
            np.testing.assert_allclose(
                reference.apply_step(x, weights, gain, alpha, 0, activation), successor, atol=1e-10
            )


def test_nonuniform_alpha_is_not_decided_by_the_eigenvalues_of_w():
    check = en.cycle_free([[0, 2], [2, 0]], alpha=[0.5, 1])
    assert check.lowest_eigenvalue == pytest.approx(2 - np.sqrt(5))
    np.testing.assert_allclose(abs(check.witness[0]), [0.234716, 0.437740], atol=1e-6)
    assert en.cycle_free([[0, 2], [2, 0]], alpha=[1, 0.2]).verdict == "cycle-free"


@pytest.mark.parametrize(
    ("gain", "verdict"), [(0.4999, "cycle-free"), (0.5, "undecided"), (0.5001, "cycles")]
)
def test_a_large_sparse_ring_at_the_boundary(gain, verdict, solver):
    check = en.cycle_free(sparse.csr_array(en.gallery.ring(300).weights), gain)
    assert (check.verdict, check.solver) == (verdict, solver)
    assert check.lowest_eigenvalue == pytest.approx(1 / gain - 2, abs=1e-10)


@pytest.mark.parametrize("tiny_alpha", [1e-4, 1e-15, 1e-90])
def test_tiny_alpha_does_not_degrade_the_eigenvalue_accuracy(tiny_alpha, solver):
    check = en.cycle_free(1 - np.eye(3), alpha=[1, tiny_alpha, 2 / 3])
    assert check.lowest_eigenvalue == pytest.approx((3 - np.sqrt(5)) / 2, abs=tiny_alpha + 1e-10)


def test_alphas_that_span_many_orders_of_magnitude(solver):
    weights, alpha = en.gallery.glass(300).weights, np.geomspace(1e-6, 1, 300)
    expected = np.linalg.eigvalsh(weights + np.diag(2 / alpha - 1))[0]
    assert en.cycle_free(weights, alpha=alpha).lowest_eigenvalue == pytest.approx(
        expected, abs=1e-8
    )


def test_a_failed_condition_proves_nothing_where_there_is_bias():
    contraction = en.cycle_free([[-2]], bias=5)
    assert (contraction.verdict, contraction.witness) == ("undecided", None)


def test_gain_is_the_largest_slope_of_any_activation():
    assert en.cycle_free([[-1]], gain=0.75, activation="sigmoid").verdict == "cycle-free"
    logistic = en.mean_cycle_free(en.Network([[-1]], beta=3, response="logistic"))
    assert logistic.lowest_eigenvalue == pytest.approx(-1 + 1 / 1.5)
    state = logistic.witness[0, 0]
    assert np.tanh(-1.5 * state) == pytest.approx(-state)


def test_the_mean_dynamics_does_not_depend_on_the_coding():
    weights = en.gallery.glass(5).weights
    spins = en.mean_cycle_free(en.Network(weights, 0.3, alpha=0.6))
    bits = en.mean_cycle_free(en.Network(2 * weights, 0.3 + weights.sum(1), alpha=0.6, coding="01"))
    assert bits.lowest_eigenvalue == pytest.approx(spins.lowest_eigenvalue)


@pytest.mark.parametrize(
    ("network", "expected_reason"),
    [
        (en.Network([[0, 1], [2, 0]], names="ab"), "b → a has the weight 1 and a → b has 2"),
        *[(en.gallery.ring(3, response=r), "smooth") for r in ("sign", "linear", "plateau")],
        (en.gallery.ring(3, response="scipy:uniform"), "smooth"),
        (en.gallery.ring(3, beta=0), "increasing"),
    ],
)
def test_condition_is_not_applicable_if_its_hypotheses_fail(network, expected_reason):
    check = en.mean_cycle_free(network)
    assert (check.verdict, check.lowest_eigenvalue) == ("not applicable", None)
    assert expected_reason in check.reason


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"weights": sparse.csr_array([[0, 1], [0, 0]])}, "symmetric"),
        ({"gain": 0}, "gain"),
        ({"alpha": 1e-320}, "alpha"),
        ({"alpha": 2}, "alpha"),
        ({"bias": [1, 2, 3]}, "bias"),
        ({"activation": "sign"}, "smooth"),
        ({"weights": [[1e308, 1e308], [1e308, 0]]}, "absolute row sums"),
        ({"update": "flow"}, "update"),
        ({"tol": 0}, "tol"),
        ({"seed": -1}, "seed"),
    ],
)
def test_invalid_input_raises(keywords, message):
    with pytest.raises(en.InputError, match=message):
        en.cycle_free(**({"weights": np.eye(2)} | keywords))


def test_randomized_suite_subset(solver):
    with limit_blas_to_one_thread():
        outcomes = Counter(analog_suite.check_case(seed, large_fraction=0) for seed in range(60))
        outcomes.update(
            analog_suite.check_case(seed, large_fraction=1) for seed in range(1000, 1003)
        )
        outcomes.update(
            analog_suite.check_high_gain_case(seed, large_fraction=0)
            for seed in (35, 57, 73, 107, 134)
        )
    assert not [outcome for outcome in outcomes if outcome.startswith("incorrect")], outcomes
    assert {"cycles, constructed", "cycles, searched for", "cycle-free, inertia"} <= set(outcomes)


def test_corollary_one_is_sufficient_but_not_necessary():
    weights = [[0, 2], [2, 0]]
    check = en.cycle_free(weights, alpha=[1, 0.2])
    assert (check.verdict, check.corollary) == ("cycle-free", False)
    assert check.lowest_eigenvalue == pytest.approx(5 - np.sqrt(20))
    assert en.cycle_free(weights, alpha=[0.6, 0.2]).corollary
    assert (check.lowest_weight_eigenvalue, check.max_alpha) == pytest.approx((-2, 2 / 3))
    assert check.max_gain == pytest.approx(1.5)


def test_the_hebb_matrix_without_its_diagonal_cycles():
    check = en.cycle_free(en.low_rank_hebb([[1, 1]], diagonal=False, scale=1), gain=2)
    np.testing.assert_allclose(abs(check.witness), 0.9575, atol=1e-4)
    assert check.witness[0, 0] * check.witness[0, 1] < 0 and not check.sign_units


def test_hebb_weights_of_many_units_are_never_expanded(solver):
    pattern_count, unit_count = 4, 100_000  # the matrix would take 80 GB
    patterns = np.random.default_rng(0).choice([-1, 1], (pattern_count, unit_count))
    with_diagonal = en.cycle_free(en.low_rank_hebb(patterns), gain=1e6)
    assert (with_diagonal.verdict, with_diagonal.basis) == ("cycle-free", "low rank")
    assert with_diagonal.max_gain == np.inf
    zero_diagonal = en.low_rank_hebb(patterns, diagonal=False, scale=1)
    check = en.cycle_free(zero_diagonal, gain=2, alpha=0.2)
    assert (check.verdict, check.solver) == ("cycle-free", solver)
    assert check.lowest_weight_eigenvalue == pytest.approx(-pattern_count)
    assert check.max_alpha == pytest.approx(2 / (1 + 2 * pattern_count))


def test_lowest_eigenvalue_of_a_bipartite_graph_with_a_constant_eigenvector(solver):
    block = sparse.csr_array(sum(np.roll(np.eye(200), shift, 0) for shift in (0, 7, 61)))
    check = en.cycle_free(sparse.block_array([[None, block], [block.T, None]]), gain=0.5)
    assert check.lowest_eigenvalue == pytest.approx(2 - 3) and check.verdict == "cycles"


def test_each_verdict_reports_its_certificate(solver):
    side = 40
    lattice, spectral_radius = reference.create_square_lattice(side), 4 * np.cos(np.pi / (side + 1))
    for gain, basis in [(0.24, "diagonal dominance"), ((1 - 1e-9) / spectral_radius, "inertia")]:
        check = en.cycle_free(lattice, gain)
        assert (check.verdict, check.basis, check.failure_probability) == ("cycle-free", basis, 0)
        assert abs(check.lowest_eigenvalue - (1 / gain - spectral_radius)) <= check.error < 1e-8
    assert en.cycle_free(lattice, 1 / spectral_radius, tol=0.1).verdict == "undecided"
    assert en.cycle_free(lattice, (1 + 1e-6) / spectral_radius, tol=0.1).verdict == "cycles"


def test_a_graph_with_too_much_fill_in_uses_the_lanczos_bound(solver):
    weights = reference.create_random_graph(20_000, 120_000)
    (lowest,) = eigsh(weights, 1, which="SA", tol=1e-10, return_eigenvectors=False)
    check = en.cycle_free(weights, -0.999 / lowest)
    assert (check.basis, check.failure_probability, check.solver) == ("lanczos", 1e-10, solver)
    assert check.lowest_weight_eigenvalue == pytest.approx(lowest, abs=1e-8)
    assert reference.is_cycle(
        en.cycle_free(weights, -1.1 / lowest).witness, weights, gain=-1.1 / lowest
    )
    assert "searched for" in en.cycle_free(weights, 1, witness=False).reason


def test_proof_option_rejects_the_lanczos_bound(monkeypatch):
    weights = reference.create_random_graph(600, 6000)
    monkeypatch.setattr(eigenvalue_bounds, "_CHEAP_FACTORIZATION_FLOPS", 0)
    assert en.cycle_free(weights, 0.1).basis == "lanczos"
    assert en.cycle_free(weights, 0.1, proof=True).basis == "inertia"
    monkeypatch.setattr(eigenvalue_bounds, "_MAX_FACTORIZATION_FLOPS", 0)
    check = en.cycle_free(weights, 0.1, proof=True)
    assert check.verdict == "undecided" and "no factorisation" in check.reason


def test_sign_units_require_a_positive_definite_matrix():
    assert en.cycle_free([[2, -1], [-1, 2]]).sign_units
    assert not en.cycle_free([[1, -1], [-1, 1]]).sign_units


def test_asynchronous_updates_require_only_a_positive_diagonal():
    assert en.cycle_free([[0, 9], [9, 0]]).sequential
    check = en.mean_cycle_free(en.Network([[0, 9], [9, -0.5]], update="sequential"))
    assert (check.verdict, check.basis, check.lowest_diagonal) == ("cycle-free", "diagonal", 0.5)
    assert (check.max_alpha, check.max_gain) == (1, 2)
    weights = np.array([[0, 0.5], [0.5, -3]])
    check = en.cycle_free(weights, update="sequential")
    assert reference.is_cycle(check.witness, weights, update="sequential")
    assert en.cycle_free([[-1]], update="sequential").verdict == "undecided"


def test_the_sigmoid_has_a_quarter_of_its_rate_as_its_gain():
    # 1/(1 + exp(−3u)) about its midpoint; with a gain of 3 the condition would fail.
    keywords = {"gain": 0.75, "activation": "sigmoid"}
    assert en.cycle_free([[-1.3]], bias=0.65, **keywords).verdict == "cycle-free"
    x, successor = en.cycle_free([[-1.4]], bias=0.7, **keywords).witness[:, 0]
    assert 1 / (1 + np.exp(-3 * (0.7 - 1.4 * x))) == pytest.approx(successor)


@pytest.mark.parametrize("unit_count", [50, 20_000])
def test_asymmetry_error_names_the_most_asymmetric_pair(unit_count):
    weights = reference.create_random_graph(unit_count, 6 * unit_count).tolil()
    weights[3, 40], weights[40, 3], weights[7, 9], weights[9, 7] = 5, 4.75, 1 + 1e-9, 1
    for matrix in [weights.tocsr(), weights.toarray()] if unit_count < 100 else [weights.tocsr()]:
        with pytest.raises(
            en.InputError, match=r"40 → 3 has the weight 5 and 3 → 40 has 4.75, .* 4 entries"
        ):
            en.cycle_free(matrix, 0.01)
        mean = en.cycle_free((matrix + matrix.T) / 2, 0.01).lowest_eigenvalue
        assert en.cycle_free(matrix, 0.01, symmetrize=True).lowest_eigenvalue == pytest.approx(mean)


def test_asymmetry_from_rounding_is_accepted():
    basis = np.linalg.qr(np.random.default_rng(0).standard_normal((60, 60)))[0]
    weights = basis * np.linspace(-0.5, 3, 60) @ basis.T
    assert (weights != weights.T).any()
    assert en.cycle_free(weights).lowest_eigenvalue == pytest.approx(0.5)


def test_zero_weight_matrix(solver):
    check = en.cycle_free(sparse.csr_array((300, 300)), gain=4)
    assert (check.verdict, check.lowest_eigenvalue, check.max_gain) == ("cycle-free", 0.25, np.inf)


def test_a_small_check_imports_neither_mpi_nor_numba(launch):
    code = (
        "import sys, ergonet as en; "
        "en.mean_cycle_free(en.gallery.ring(8, beta=2, thresholds=0.1)); "
        "print({'mpi4py', 'numba', 'scipy.sparse'} & set(sys.modules))"
    )
    assert launch(sys.executable, "-c", code).stdout == "set()\n"


@pytest.mark.parametrize(("other", "verdict"), [(-0.5, "cycle-free"), (-2, "cycles")])
@pytest.mark.parametrize(("weight", "gain"), [(1e15, 1), (1, 1e15)])
def test_a_huge_self_coupling_does_not_mask_the_other_units(weight, gain, other, verdict):
    weights = np.diag([weight, other])
    check = en.cycle_free(weights, [gain, 1])
    assert check.verdict == verdict
    assert check.witness is None or reference.is_cycle(check.witness, weights, gain=[gain, 1])


def test_hebb_weights_with_their_diagonal_are_cycle_free_at_any_gain():
    assert en.cycle_free(en.low_rank_hebb(["++--", "+-+-"]), 1e100).basis == "low rank"


def test_lowest_eigenvalue_of_weights_whose_squares_underflow():
    check = en.cycle_free(1e-200 * reference.create_square_lattice(20))
    assert 1e200 * check.lowest_weight_eigenvalue == pytest.approx(-4 * np.cos(np.pi / 21), 1e-9)


def test_only_an_expander_graph_skips_the_ordering():
    assert inertia._has_wide_levels(reference.create_random_graph(20_000, 200_000), 2000)
    assert not inertia._has_wide_levels(reference.create_square_lattice(100), 100)
    star = sparse.csr_array((np.ones(999), (np.zeros(999, int), np.arange(1, 1000))), (1000, 1000))
    assert not inertia._has_wide_levels(star + star.T, 100)
