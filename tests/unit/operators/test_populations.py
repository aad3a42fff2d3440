"""The operators on count vectors. Run as a script, this file checks them on several ranks."""

import sys
from functools import reduce
from itertools import product

import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import gammaln, logsumexp

import accuracy_suite
import ergonet as en
import reference
from accuracy_suite import generate_exchangeable_options
from ergonet.io.schema import SCHEMAS
from ergonet.linalg.arithmetic import DOUBLE_PRECISION, REDUCED_PRECISION, LogArithmetic
from ergonet.linalg.partition import Partition
from ergonet.model.distributions import CountDistribution, DenseDistribution
from ergonet.model.exchangeable import find_exchangeable_partition
from ergonet.model.states import decode_spins
from ergonet.model.transitions import build_log_transition_matrix
from ergonet.operators import blocked_product
from ergonet.operators.populations.operator import plan_operator
from ergonet.operators.populations.parallel import compute_log_count_distributions
from ergonet.runtime.communicator import Communicator

ARITHMETICS = {"single": REDUCED_PRECISION, "double": DOUBLE_PRECISION, "log": LogArithmetic(1e5)}


def assert_matches_elimination(parameters):
    outcome, _ = accuracy_suite.compare_with_reference(
        parameters, reference.solve_stationary(**parameters), "populations"
    )
    assert outcome == "correct", parameters


def assert_within_error_bound(distribution, error_bound, log_expected):
    error = reference.compute_relative_error(
        np.exp(distribution.log_distribution), np.exp(log_expected)
    )
    assert error <= error_bound <= 1e-8


def solve_closed_form(network):
    result = en.stationary(network, method="closed-form")
    assert SCHEMAS[type(result.distribution)].form == "counts"
    return result.distribution, result.error


def check_single_pattern(unit_count, beta, threshold, has_diagonal):
    """Compare the distribution of the count of a network of one class with that from mpmath."""
    pattern = np.random.default_rng(unit_count).choice([-1.0, 1.0], unit_count)
    pattern *= pattern[0]
    network = en.hebbian(pattern, diagonal=has_diagonal, beta=beta, thresholds=threshold * pattern)
    with mp.workdps(30):
        weights = []
        for up_count in range(unit_count + 1):
            spin_sum = mp.mpf(2 * up_count - unit_count)
            weight = mp.binomial(unit_count, up_count)
            for spin, spin_count in ((1, up_count), (-1, unit_count - up_count)):
                field = (spin_sum if has_diagonal else spin_sum - spin) / unit_count - threshold
                unit_weight = mp.cosh(beta * field) * mp.exp(-mp.mpf(beta) * threshold * spin)
                weight *= unit_weight**spin_count
            weights.append(weight)
        total = mp.fsum(weights)
        log_expected = np.array([float(mp.log(weight / total)) for weight in weights])
    result = en.stationary(network, method="populations")
    assert_within_error_bound(result.distribution, result.error, log_expected)
    assert_within_error_bound(*solve_closed_form(network), log_expected)


def check_products(seed, comm):
    """Compare x·P and P·v with the lumped transition matrix of the units."""
    network = en.Network(**generate_exchangeable_options(seed, max_units=6))
    operator = plan_operator(network, comm, is_stationary_only=False).build()
    matrix = np.exp(build_lumped_log_matrix(operator))
    vector = np.random.default_rng(seed).standard_normal(operator.size) * 1e20
    get_local = operator.layout.get_local_entries
    local_vector = get_local(vector)
    assert_allclose(operator.rmatvec(local_vector), get_local(vector @ matrix), atol=1e8, rtol=0)
    assert_allclose(operator.matvec(local_vector), get_local(matrix @ vector), atol=1e8, rtol=0)


def build_lumped_log_matrix(operator):
    classes = operator.classes
    unit_count = operator.network.size
    is_aligned = decode_spins(np.arange(2**unit_count), unit_count) == classes.signs
    counts = is_aligned @ np.eye(classes.sizes.size, dtype=int)[classes.labels]
    labels = operator.lumping.find_indices(classes.encode_counts(counts))
    _, representatives = np.unique(labels, return_index=True)
    log_rows = build_log_transition_matrix(operator.network)[representatives]
    return np.column_stack([logsumexp(log_rows[:, labels == t], 1) for t in range(operator.size)])


@pytest.mark.parametrize("seed", range(40))
def test_stationary_distribution_matches_elimination(seed):
    assert_matches_elimination(generate_exchangeable_options(seed, max_units=9 if seed < 8 else 7))


@pytest.mark.parametrize("seed", range(12))
def test_products_match_the_lumped_matrix(seed):
    check_products(seed, Communicator())


@pytest.mark.parametrize("threshold", [0.0, 0.1], ids=["spin-flip symmetric", "asymmetric"])
@pytest.mark.parametrize(("alpha", "exclude_dominant"), [(1, False), (1, True), (0.01, True)])
@pytest.mark.parametrize(("beta", "precision"), [(3, "single"), (20, "double"), (900, "log")])
def test_partitioned_product_is_accurate_in_every_entry(
    beta, precision, alpha, exclude_dominant, threshold
):
    patterns = np.array([[1, -1, 1, 1, 1, 1, 1, 1], [1, -1, 1, 1, -1, -1, -1, -1]])
    network = en.hebbian(patterns, beta=beta, alpha=alpha, thresholds=threshold * patterns[0])
    operator = plan_operator(network, Communicator(), is_stationary_only=True).build()
    labels = np.arange(operator.size) % 3
    log_vector = -5 - 9 * np.random.default_rng(1).random(operator.size)
    log_weights = np.array([-1, -9, 0.0])
    arithmetic = ARITHMETICS[precision]
    compute_product = operator.prepare_partitioned_product(
        Partition(labels, 3), arithmetic, exclude_dominant=exclude_dominant
    )
    result = compute_product(arithmetic.encode_logs(log_vector))
    log_coarse_matrix = arithmetic.decode_logs(result.coarse_matrix)
    log_output = arithmetic.decode_logs(result.combine_blocks(arithmetic.encode_logs(log_weights)))

    log_weighted = log_vector + log_weights[labels]
    log_matrix = build_lumped_log_matrix(operator)
    assert log_matrix.min() >= operator.min_log_probability - 1e-9
    if exclude_dominant:
        dominant = operator.split_dominant()
        assert abs(np.logaddexp(dominant.log_probability, dominant.log_remainder)).max() < 1e-14
        expected_log_mass = logsumexp(log_weighted + dominant.log_remainder)
        assert logsumexp(log_output) == pytest.approx(expected_log_mass, abs=1e-5)
        # Add the excluded entries.
        np.logaddexp.at(log_output, dominant.targets, log_weighted + dominant.log_probability)
        label_pairs = labels, labels[dominant.targets]
        np.logaddexp.at(log_coarse_matrix, label_pairs, log_vector + dominant.log_probability)
    tolerance = 1e-5 if precision == "single" else 1e-10
    expected_output = logsumexp(log_weighted[:, None] + log_matrix, 0)
    assert_allclose(log_output, expected_output, rtol=0, atol=tolerance)
    expected_entry = logsumexp((log_vector[:, None] + log_matrix)[np.ix_(labels == 2, labels == 0)])
    assert log_coarse_matrix[2, 0] == pytest.approx(expected_entry, abs=tolerance)


@pytest.mark.parametrize(
    "log_odds", [(0.3, 0.3), (2, -1), (-3, 4), (900, -2), (1e-9, 0), (-5e3, -9)]
)
def test_sum_of_two_binomials_is_accurate_in_its_tails(log_odds):
    def compute_log_pmf(n, log_odds):
        k = np.arange(n + 1)
        log_binomials = gammaln(n + 1) - gammaln(k + 1) - gammaln(n - k + 1)
        return log_binomials - k * np.logaddexp(0, -log_odds) - (n - k) * np.logaddexp(0, log_odds)

    counts = np.array([0, 1, 77, 199, 200])
    log_table, _, _ = compute_log_count_distributions(200, counts, np.outer(log_odds, np.ones(5)))
    for count, log_distribution in zip(counts, log_table, strict=True):
        log_up_pmf = compute_log_pmf(count, log_odds[0])
        log_terms = log_up_pmf[::-1, None] + compute_log_pmf(200 - count, log_odds[1])
        expected = [logsumexp(log_terms.diagonal(total - count)) for total in range(201)]
        assert_allclose(log_distribution, expected, rtol=1e-14, atol=1e-12)


@pytest.mark.parametrize(
    ("unit_count", "beta", "threshold", "has_diagonal"),
    [(1000, 6, 0.002, True), (1000, 1.02, 0.001, False), (300, 6, 0.05, False), (301, 2, 0, True)],
)
def test_single_pattern_matches_the_closed_form(unit_count, beta, threshold, has_diagonal):
    check_single_pattern(unit_count, beta, threshold, has_diagonal)


@pytest.mark.parametrize("update", ["parallel", "sequential"])
@pytest.mark.parametrize(
    ("unit_count", "pattern_count", "beta"), [(36, 3, 6), (120, 2, 2), (400, 1, 6)]
)
def test_hebbian_networks_match_the_closed_form(unit_count, pattern_count, beta, update):
    has_diagonal = pattern_count == 3 and update == "parallel"
    network = en.gallery.hebbian(
        unit_count, pattern_count, beta=beta, diagonal=has_diagonal, update=update
    )
    result = en.stationary(network, method="populations")
    expected, _ = solve_closed_form(network)
    assert_within_error_bound(result.distribution, result.error, expected.log_distribution)


@pytest.mark.parametrize("update", ["parallel", "sequential"])
def test_closed_form_on_counts_matches_that_on_units(update, monkeypatch):
    patterns = en.gallery.random_patterns(14, 3)
    thresholds = 0.1 * patterns[1]
    network = en.hebbian(patterns, diagonal=False, beta=3, thresholds=thresholds, update=update)
    expected = en.stationary(network, method="closed-form").probabilities()
    monkeypatch.setattr("ergonet.operators.closed_form._MAX_ENUMERATED_UNITS", 0)
    distribution, error_bound = solve_closed_form(network)
    assert reference.compute_relative_error(distribution.to_dense(), expected) < error_bound


def test_response_without_spin_flip_symmetry_supports_hundreds_of_units():
    network = en.hebbian(np.ones(200), beta=0.8, thresholds=-0.05)
    result = en.stationary(network.replace(response="scipy:logistic:0,0.5"))
    assert_allclose(result.mean, en.stationary(network).mean, rtol=1e-8)


def test_count_distribution_is_saved_and_loaded(tmp_path):
    network = en.gallery.hebbian(40, 3, beta=3, thresholds=0.01)
    result = en.stationary(network)
    en.save(tmp_path / "r.h5", en.Results(network, result))
    loaded = en.load(tmp_path / "r.h5").stationary
    assert (loaded.likeliest(), SCHEMAS[type(loaded.distribution)].form) == (
        result.likeliest(),
        "counts",
    )


@pytest.mark.parametrize("update", ["parallel", "sequential"])
@pytest.mark.parametrize("alpha", [1, 0.3, [1, 1, 1, 0.8, 0.8, 1, 0.05]])
@pytest.mark.parametrize("beta", [0.3, 2])
def test_spectrum_is_complete_if_the_units_of_a_class_share_their_field(update, alpha, beta):
    patterns = np.array([[1, 1, -1, 1, 1, 1, 1], [1, 1, -1, -1, -1, 1, -1]])
    parameters = {"weights": -(patterns.T @ (patterns * [[-1], [0.6]])) / 7, "response": "laplace"}
    parameters |= {"beta": beta, "alpha": alpha, "update": update}
    result = en.spectrum(en.Network(**parameters), 12, method="populations")

    eigenvalues = np.linalg.eigvals(reference.build_transition_matrix(**parameters))
    moduli = np.sort(abs(eigenvalues))[::-1]
    min_real = eigenvalues.real[abs(eigenvalues.imag) < 1e-7].min()
    assert not result.lumped and result.eigenvalues.size > 4
    assert_allclose(abs(result.eigenvalues), moduli[: result.eigenvalues.size], atol=1e-6)
    assert result.gap == pytest.approx(1 - moduli[1], rel=1e-6)
    assert result.real_gap == pytest.approx(1 - np.sort(eigenvalues.real)[-2], rel=1e-6)
    assert result.lowest_range[0] - 1e-7 <= min_real <= result.lowest_range[1] + 1e-7


@pytest.mark.parametrize("options", [{}, {"alpha": 0.5}])
def test_planner_selects_populations_for_a_hebbian_spectrum(options):
    assert en.plan(en.gallery.hebbian(17, 3, **options), 6).method == "populations"
    assert en.plan(en.gallery.hebbian(17, 3, diagonal=False, **options), 6).method == "populations"


@pytest.mark.parametrize("has_diagonal", [True, False])
def test_classes_tolerate_rounding_errors_but_not_larger_differences(has_diagonal):
    def count_classes(network):
        return find_exchangeable_partition(network).sizes.size

    patterns = en.gallery.random_patterns(30, 3)
    weights = reduce(np.add, (np.outer(pattern, pattern) / 30 for pattern in patterns))
    weights *= 1 + 2e-16 * np.random.default_rng(0).integers(-1, 2, (30, 30))
    if not has_diagonal:
        np.fill_diagonal(weights, 0.0)
    network = en.Network(weights, beta=2)
    assert count_classes(network) == 4
    assert count_classes(network.replace(response="scipy:logistic:0.3,0.5")) > 4
    perturbation = 1e-11 * np.eye(30)[3]
    for changes in (
        {"weights": weights + np.diag(perturbation)},
        {"thresholds": perturbation},
        {"beta": 2 + perturbation},
        {"alpha": 1 - perturbation},
    ):
        assert count_classes(network.replace(**changes)) == 5
    weights[3, 17] += 1e-11  # Changes the inputs of unit 3 and the outputs of unit 17.
    assert count_classes(en.Network(weights)) == 6


@pytest.mark.parametrize(
    ("network", "error_type", "message"),
    [
        (en.gallery.asymmetric_glass(9), en.InputError, "no two units are interchangeable"),
        (en.gallery.ring(500), en.InputError, "no two units are interchangeable"),
        (en.gallery.hebbian(200, 5), en.TooLarge, "32-bit"),
        # The count has a unique stationary distribution, but no unit ever changes its sign.
        (en.Network(np.eye(3), response="sign"), en.InputError, "impossible"),
        (en.Network(2 * np.eye(3), response="linear"), en.InputError, "impossible"),
    ],
)
def test_unsupported_networks_raise(network, error_type, message):
    with pytest.raises(error_type, match=message):
        en.stationary(network, method="populations")


def test_count_distribution_matches_the_dense_distribution():
    rng = np.random.default_rng(0)
    log_probabilities = np.log(rng.dirichlet(np.ones(60))).reshape(5, 4, 3)
    labels = rng.permutation(np.repeat([0, 1, 2], [4, 3, 2]))
    distribution = CountDistribution(labels, rng.choice([-1.0, 1], 9), log_probabilities)
    dense = DenseDistribution(distribution.to_dense())
    assert dense.probabilities.sum() == pytest.approx(1)
    assert_allclose(distribution.compute_marginals(), dense.compute_marginals(), rtol=1e-13)
    for state_count in (1, 25, 600):
        states, log_values = zip(*distribution.likeliest(state_count), strict=True)
        _, expected_log_values = zip(*dense.likeliest(state_count), strict=True)
        assert len(set(states)) == min(state_count, 512)
        assert_allclose(log_values, expected_log_values, rtol=1e-13)
        assert_allclose(np.exp(log_values), dense.probabilities[list(states)], rtol=1e-13)
    random_patterns = [rng.choice([-1.0, 1], (pattern_count, 9)) for pattern_count in (1, 3, 40)]
    for patterns in (distribution.signs[None], *random_patterns):
        assert distribution.compute_overlap_distribution(patterns) == pytest.approx(
            dense.compute_overlap_distribution(patterns), rel=1e-12
        )


def test_large_hebbian_network_is_queried_without_enumerating_its_states():
    stored, unstored = np.split(en.gallery.random_patterns(200, 8), [2])
    result = en.stationary(en.hebbian(stored, beta=3, response="laplace"), method="populations")
    expected_states = {
        "".join(np.where(sign * pattern > 0, "+", "-"))
        for pattern, sign in product(stored, (1, -1))
    }
    assert set(result.likeliest(4)) == expected_states
    for patterns in (stored, unstored[:1]):
        assert sum(result.overlaps(patterns).values()) == pytest.approx(1)
    with pytest.raises(en.TooLarge, match="fewer patterns"):
        result.overlaps(unstored)


def test_most_probable_state_is_not_reported_below_the_accurate_range():
    network = en.hebbian(np.ones(1500), beta=0.2, thresholds=-0.1)
    result = en.stationary(network, method="populations")
    assert result.likeliest() == {}
    with pytest.raises(en.ConvergenceError, match="below 1e-280"):
        result.log_probability("+" * 1500)
    assert en.stationary(network).log_probability("+" * 1500) < -280 * np.log(10)


def test_products_do_not_depend_on_the_thread_count(monkeypatch):
    network = en.gallery.hebbian(40, 3, beta=2, alpha=0.5)
    products = []
    for thread_count in ("1", "2"):
        monkeypatch.setenv("OMP_NUM_THREADS", thread_count)
        operator = plan_operator(network, Communicator(), is_stationary_only=True).build()
        vector = np.random.default_rng(0).random(operator.size)
        products.append([operator.rmatvec(vector), operator.matvec(vector)])
    assert_allclose(*products, rtol=1e-12)


def run_distributed_checks():
    comm = en.ranks_of()
    for seed in range(100, 112):
        parameters = generate_exchangeable_options(seed, max_units=6)
        if "scipy" in parameters["response"]:
            continue  # Importing scipy.stats would take longer than all these checks.
        blocked_product.OUTPUT_BYTES = 2**27 if seed % 3 else 0
        check_products(seed, comm)
        assert_matches_elimination(parameters)
    for update in ("parallel", "sequential"):
        # This chain has fewer states than there are ranks.
        assert_matches_elimination({"weights": np.ones((2, 2)), "update": update})
    check_single_pattern(300, 6, 0.01, has_diagonal=False)
    if comm.rank == 0:
        print("passed")


@pytest.mark.parametrize("rank_count", [2, 3])
def test_results_are_accurate_on_several_ranks(launch, rank_count):
    process = launch(sys.executable, __file__, ranks=rank_count, OMPI_MCA_mpi_yield_when_idle="1")
    assert (process.returncode, process.stdout) == (0, "passed\n"), process.stderr


if __name__ == "__main__":
    run_distributed_checks()
