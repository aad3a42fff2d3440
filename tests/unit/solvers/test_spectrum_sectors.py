"""The spectrum of a network with exchangeable units is that of the full chain."""

import json
import sys
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import binom

import accuracy_suite
import ergonet as en
import ergonet_jobs
import reference
import reference_passage
from ergonet.operators.populations import operator as populations
from ergonet.operators.populations.sectors import Sectors
from ergonet.runtime.communicator import Communicator
from ergonet.solvers.spectrum import sector_search, sector_solver
from unit.solvers.test_spectrum import assert_consistent

WINNER_TAKE_ALL_GAP = 0.005497059066  # N = 24, beta = 3
VARIANTS = [
    {},
    {"response": "laplace"},
    {"alpha": 0.4},
    {"alpha": 0.9},
    {"update": "sequential"},
    {"update": "sequential", "alpha": 0.5, "response": "laplace"},
]


def create_winner_take_all(unit_count, **parameters):
    return {"weights": np.eye(unit_count) - 1 / unit_count, "beta": 3} | parameters


def create_hebb(unit_count, pattern_count, **parameters):
    weights = en.gallery.hebbian(unit_count, pattern_count, diagonal=False).weights
    return {"weights": weights, "beta": 1.5} | parameters


def create_two_classes(sizes, self_couplings, **parameters):
    labels = np.repeat([0, 1], sizes)
    weights = np.array([[0.1, -0.25], [0.3, -0.15]])[np.ix_(labels, labels)]
    weights += np.diag(np.array(self_couplings)[labels])
    return {"weights": weights, "thresholds": 0.05 * labels} | parameters


def assert_matches_dense(parameters, k=12, method="populations", is_resolved=True):
    spectrum = en.spectrum(en.Network(**parameters), k, method=method)
    expected = np.linalg.eigvals(reference.build_transition_matrix(**parameters))
    assert_consistent(spectrum, expected, 1e-9)
    assert not spectrum.lumped
    if is_resolved:
        assert spectrum.eigenvalues.size == k
        assert None not in (spectrum.gap, spectrum.real_gap, spectrum.lowest)
    return spectrum


def force_krylov_sectors(monkeypatch):
    for name in ("SYMMETRIC", "NONSYMMETRIC", "NONSYMMETRIC_EXTREMAL"):
        monkeypatch.setattr(sector_solver, f"_MAX_{name}_STATES", 0)
    monkeypatch.setattr(sector_search, "MAX_DENSE_STATES", 0)


def build_tagged_unit_matrix(unit_count, coupling, self_weight, beta, alpha=1.0):
    """Return parallel P on (value of unit 0, count of the others), for one class of tanh units."""
    other_count = unit_count - 1
    matrix = np.empty((2, unit_count, 2, unit_count))
    for tagged, count in np.ndindex(2, unit_count):
        spins = np.array([-1, 1])
        total = 2 * (count + tagged) - unit_count
        updated_up = (1 + np.tanh(beta * (coupling * (total - spins) + self_weight * spins))) / 2
        up = alpha * updated_up + (1 - alpha) * (spins > 0)
        counts = np.convolve(
            binom.pmf(np.arange(count + 1), count, up[1]),
            binom.pmf(np.arange(other_count - count + 1), other_count - count, up[0]),
        )
        matrix[tagged, count] = np.outer([1 - up[tagged], up[tagged]], counts)
    return matrix.reshape(2 * unit_count, -1)


def test_the_winner_take_all_gap_is_the_full_chains():
    spectrum = en.spectrum(en.Network(**create_winner_take_all(24)), k=26)
    assert spectrum.method == "populations" and not spectrum.lumped
    assert spectrum.gap == pytest.approx(WINNER_TAKE_ALL_GAP, rel=1e-9)
    assert spectrum.real_gap == pytest.approx(WINNER_TAKE_ALL_GAP, rel=1e-9)
    assert np.isclose(spectrum.eigenvalues, 1 - WINNER_TAKE_ALL_GAP, rtol=1e-10).sum() == 23
    assert spectrum.eigenvalues.size == 26


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
@pytest.mark.parametrize(
    "parameters",
    [
        create_winner_take_all(7, beta=1.5),
        create_hebb(7, 2),
        create_two_classes([4, 3], [0.8, -1.2]),
        create_two_classes([5, 2], [-1.5, 0.0]),
    ],
    ids=["winner-take-all", "hebb", "opposite signs", "negative and zero"],
)
def test_every_number_matches_the_dense_spectrum(parameters, variant):
    assert_matches_dense(parameters | variant)


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_krylov_sectors_match_the_dense_spectrum(variant, solver, monkeypatch):
    force_krylov_sectors(monkeypatch)
    parameters = create_two_classes([4, 4], [0.3, -1.2], **variant)
    spectrum = assert_matches_dense(parameters, k=6, is_resolved=False)
    assert spectrum.eigenvalues.size == 6 and None not in (spectrum.gap, spectrum.real_gap)


@pytest.mark.parametrize("seed", range(30))
def test_random_networks_match_the_dense_spectrum(seed):
    parameters = accuracy_suite.generate_exchangeable_options(seed, max_units=6)
    rng = np.random.default_rng(seed)
    # LAPACK is inaccurate for the defective eigenvalues of feed-forward units.
    self_coupling = rng.normal()
    parameters["weights"] += self_coupling * np.eye(len(parameters["weights"]))
    if parameters["coding"] == "01":
        parameters["thresholds"] += self_coupling / 2
    parameters["beta"] = rng.uniform(0.2, 1.5)
    assert_matches_dense(parameters, k=int(rng.integers(2, 20)), is_resolved=False)


def test_the_automatic_method_matches_the_dense_spectrum():
    parameters = create_hebb(11, 2)
    roots = np.sqrt(reference.build_transition_matrix(**parameters))
    spectrum = en.spectrum(en.Network(**parameters), k=70)
    assert spectrum.method == "populations" and spectrum.eigenvalues.size == 70
    assert None not in (spectrum.gap, spectrum.real_gap, spectrum.lowest)
    assert_consistent(spectrum, np.linalg.eigvalsh(roots * roots.T), 1e-12)


@pytest.mark.parametrize("variant", [{}, {"alpha": 0.9}, {"update": "sequential"}], ids=str)
def test_all_eigenvalues_have_their_multiplicities(variant):
    assert_matches_dense(create_two_classes([4, 2], [0.8, -1.2], **variant), k=64)


@pytest.mark.parametrize("update", ["parallel", "sequential"])
def test_an_extra_pair_never_raises_the_spectral_radius(update):
    network = en.Network(**create_two_classes([6, 4], [0.8, -1.2], alpha=0.8, update=update))
    sectors = Sectors(
        populations.plan_operator(network, Communicator(), is_stationary_only=False).build()
    )
    radii = np.ones((4, 3))
    dimension = 0
    for pairs in np.ndindex(radii.shape):
        dimension += sectors.count_states(pairs) * sectors.compute_multiplicity(pairs)
        matrix = np.exp(sectors.build_absorbing_log_matrix(pairs))
        np.testing.assert_allclose(matrix.sum(axis=1), 1, rtol=1e-13)
        radii[pairs] = abs(np.linalg.eigvals(matrix[:-1, :-1])).max()
        assert radii[pairs] <= 1 - sectors.compute_gap_bound(pairs) + 1e-13
    assert dimension == 2**10
    assert (np.diff(radii, axis=0) < 0).all() and (np.diff(radii, axis=1) < 0).all()


@pytest.mark.parametrize(("unit_count", "alpha"), [(200, 1.0), (257, 0.5), (258, 0.5)])
def test_hundreds_of_competing_units_match_the_chain_with_a_tagged_unit(unit_count, alpha):
    matrix = build_tagged_unit_matrix(unit_count, -1 / unit_count, 1 - 1 / unit_count, 3, alpha)
    expected_gap = 1 - np.sort(abs(np.linalg.eigvals(matrix)))[-2]
    network = en.Network(**create_winner_take_all(unit_count, alpha=alpha))
    spectrum = en.spectrum(network, ends=False)
    assert spectrum.gap == pytest.approx(expected_gap, rel=1e-7)
    np.testing.assert_allclose(spectrum.eigenvalues, [1] + 5 * [1 - expected_gap], atol=1e-9)


def test_the_lowest_eigenvalue_of_a_large_hebb_network_without_a_diagonal():
    roots = np.sqrt(build_tagged_unit_matrix(300, 1 / 300, 0.0, 1.2))
    expected = np.linalg.eigvalsh(roots * roots.T)[0]
    spectrum = en.spectrum(en.Network(**create_hebb(300, 1, beta=1.2)))
    assert expected < -1e-3 and spectrum.lowest == pytest.approx(expected, abs=1e-10)


@pytest.mark.parametrize("unit_count", [1025, 1026])
def test_independent_units_on_both_sides_of_the_dense_limit(unit_count):
    spectrum = en.spectrum(en.Network(-np.eye(unit_count), beta=0.5), method="populations")
    np.testing.assert_allclose(spectrum.eigenvalues, [1] + 5 * [-np.tanh(0.5)], atol=1e-9)
    assert spectrum.real_gap == pytest.approx(1 - np.tanh(0.5) ** 2)
    assert spectrum.lowest == pytest.approx(-np.tanh(0.5))


@pytest.mark.parametrize("max_squared_states", [2048, 0], ids=["squaring", "split chain"])
@pytest.mark.parametrize(
    "parameters",
    [
        create_winner_take_all(4, beta=40),
        create_winner_take_all(4, beta=25, alpha=0.5),
        create_winner_take_all(4, beta=40, update="sequential"),
        {"weights": 0.2 - np.eye(4), "beta": 30},
        {"weights": 0.1 - np.eye(3), "beta": 30},
        create_hebb(4, 1, beta=0.5, alpha=1e-12),
    ],
    ids=["parallel", "lazy", "sequential", "oscillating", "no second pair", "tiny alpha"],
)
def test_tiny_gaps_keep_six_digits(parameters, max_squared_states, monkeypatch):
    monkeypatch.setattr(sector_search, "_MAX_SQUARED_STATES", max_squared_states)
    spectrum = en.spectrum(en.Network(**parameters), method="populations")
    gap, real_gap = reference_passage.compute_gaps(**parameters)
    assert gap < 1e-10
    assert spectrum.gap == pytest.approx(gap, rel=1e-6, abs=0)
    assert spectrum.real_gap == pytest.approx(real_gap, rel=1e-6, abs=0)


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_ranges_are_valid_with_a_zero_budget(variant, monkeypatch):
    monkeypatch.setattr(sector_search, "_MIN_BUDGET_SECONDS", 0)
    monkeypatch.setattr(sector_search, "_BUDGET_PER_CLASS", 0)
    spectrum = assert_matches_dense(create_winner_take_all(6, **variant), is_resolved=False)
    assert spectrum.gap is None and spectrum.gap_range[0] > 0


def test_a_feed_forward_readout_multiplies_every_sector():
    weights = np.pad(create_winner_take_all(5)["weights"], (0, 1))
    weights[5, :5] = [1, -2, 0.5, 0, 3]
    assert_matches_dense({"weights": weights, "beta": 2, "alpha": [1] * 5 + [0.1]}, k=30)


def test_a_stored_lumped_spectrum_keeps_its_label(tmp_path):
    network = en.Network(**create_winner_take_all(4))
    stored = replace(en.spectrum(network), lumped=True)
    en.save(tmp_path / "result.h5", en.Results(network, spectrum=stored))
    loaded = en.load(tmp_path / "result.h5").spectrum
    assert loaded.lumped and loaded.gap == stored.gap and "lumped chain" in repr(loaded)


def test_the_command_and_a_job_report_the_full_chains_gap(launch, tmp_path):
    np.save(tmp_path / "weights.npy", create_winner_take_all(24)["weights"])
    run = launch("ergonet", "solve", "weights.npy", "--beta", "3", "-k", "6", "--json")
    assert json.loads(run.stdout)["spectrum"]["gap"] == pytest.approx(WINNER_TAKE_ALL_GAP)
    job = tmp_path / "job.toml"
    job.write_text('tasks = ["spectrum"]\n[network]\nweights = "weights.npy"\nbeta = 3\n')
    ergonet_jobs.run(job, tmp_path / "output")
    row = ergonet_jobs.collect(tmp_path / "output").iloc[0]
    assert row["gap"] == pytest.approx(WINNER_TAKE_ALL_GAP) and not row["lumped"]


def check_on_ranks():
    for variant in VARIANTS[::2]:
        assert_matches_dense(create_winner_take_all(3, **variant), k=8)  # Fewer states than ranks.
    with pytest.MonkeyPatch.context() as monkeypatch:
        force_krylov_sectors(monkeypatch)
        for variant in ({"alpha": 0.9}, {"update": "sequential"}):
            parameters = create_two_classes([4, 3], [0.3, -1.2], **variant)
            assert assert_matches_dense(parameters, k=4, is_resolved=False).gap
        for max_squared_states in (2048, 0):
            parameters = create_winner_take_all(4, beta=40)
            test_tiny_gaps_keep_six_digits(parameters, max_squared_states, monkeypatch)
    for network in (en.gallery.ring(9), en.gallery.glass(9, beta=12)):  # Each rank solves alone.
        spectrum = en.spectrum(network)
        assert spectrum.method == en.plan(network, 6).method == "direct" and spectrum.gap
    if en.ranks_of().rank == 0:
        print("passed")


@pytest.mark.parametrize("rank_count", [2, 3])
def test_ranks_give_the_full_spectrum(launch, rank_count):
    code = "import unit.solvers.test_spectrum_sectors as tests; tests.check_on_ranks()"
    run = launch(sys.executable, "-c", code, ranks=rank_count, OMPI_MCA_mpi_yield_when_idle="1")
    assert (run.returncode, run.stdout) == (0, "passed\n"), run.stderr
