"""Truncations against the full chain, and against chains lumped over exchangeable units."""

import io
import itertools
import json
from functools import reduce

import numpy as np
import pytest
from rich.console import Console
from scipy.sparse import load_npz
from scipy.special import comb, expit

import accuracy_suite
import ergonet as en
import reference
from ergonet.model.noiseless import find_successors
from ergonet.model.transitions import build_log_transition_matrix
from ergonet.operators.truncated.rows import iterate_large_entries, sample_dropped_transitions
from ergonet.solvers.monitor import ProgressMonitor
from ergonet.solvers.spectrum.krylov import BalancedOperator, KrylovEigensolver
from ergonet.solvers.spectrum.truncated import create_truncated_operator
from ergonet_jobs.cli.printing.solve import print_truncation
from ergonet_jobs.tasks.serialization import summarize_truncation
from rank_agreement import assert_ranks_agree


def solve_quasi_stationary(matrix, mask):
    """Return a set's quasi-stationary distribution and lifetime, by subtraction-free squaring."""
    power = matrix[np.ix_(mask, mask)]
    power = power / power.max() + 0.1 * np.eye(len(power))
    for _ in range(30):
        power = power @ power
        power /= power.max()
    distribution = np.zeros(len(matrix))
    distribution[mask] = power.sum(axis=0) / power.sum()
    return distribution, 1 / max(distribution @ matrix[:, ~mask].sum(axis=1), 1e-300)


def compute_basin_mask(successors, attractor):
    for _ in range(12):
        successors = successors[successors]
    return np.isin(successors, attractor)


def assert_bounds_hold(basin, l1_error, lifetime):
    lower, upper = basin.lifetime_range
    assert l1_error <= basin.error
    assert lower <= lifetime * (1 + 1e-13) and lifetime <= upper
    assert basin.lifetime is None or 0.5 < basin.lifetime / lifetime < 2


class CountChain:
    """Classes of exchangeable tanh units, whose fields are `couplings` times the class means."""

    def __init__(self, sizes, couplings, thresholds, beta):
        self.sizes = np.array(sizes)
        self.labels = np.repeat(np.arange(len(sizes)), sizes)
        weights = (np.array(couplings) / self.sizes)[np.ix_(self.labels, self.labels)]
        self.network = en.Network(weights, np.array(thresholds)[self.labels], beta)
        counts = np.array(list(itertools.product(*(range(size + 1) for size in sizes))))
        fields = (2 * counts / self.sizes - 1) @ np.transpose(couplings) - thresholds
        self.multiplicities = comb(self.sizes, counts).prod(axis=1)
        self.successors = self._encode_counts((fields > 0) * self.sizes)
        p_up = expit(2 * beta * fields).T[:, :, None]
        p_down = expit(-2 * beta * fields).T[:, :, None]
        factors = (
            p_up[label] ** up_counts * p_down[label] ** (sizes[label] - up_counts)
            for label, up_counts in enumerate(counts.T)
        )
        self.matrix = reduce(np.multiply, factors, self.multiplicities)

    def solve_stationary(self):
        mantissas, exponents = np.frexp(self.matrix + 1e-300)
        weights = np.ldexp(*reference.solve_gth_extended(mantissas, exponents.astype(np.int64)))
        return weights / weights.sum()

    def evaluate_basin(self, basin):
        """Return the L1 error of a basin's distribution, and the exact lifetime."""
        mask = compute_basin_mask(self.successors, self.lump_states(basin.attractor))
        expected, lifetime = solve_quasi_stationary(self.matrix, mask)
        return self.compute_l1_error(basin.distribution, expected), lifetime

    def compute_l1_error(self, distribution, count_distribution):
        expected = (count_distribution / self.multiplicities)[self.lump_states(distribution.states)]
        return np.abs(distribution.probabilities - expected).sum() + 1 - expected.sum()

    def lump_states(self, states):
        masks = [sum(1 << np.flatnonzero(self.labels == label)) for label in range(self.sizes.size)]
        return self._encode_counts(np.bitwise_count(states[:, None] & np.array(masks)))

    def _encode_counts(self, counts):
        return np.ravel_multi_index(counts.T, self.sizes + 1)


def build_driven_chain(beta=7.0):
    """Five biased, bistable units drive 35 others, which feed back weakly."""
    return CountChain((5, 35), [[0.45, 0.02], [6.0, 0.0]], [0.01, 0.0], beta)


def build_small_hebbian():
    return en.gallery.hebbian(8, 2, asymmetry=0.2, beta=6, thresholds=0.05, seed=1)


@pytest.mark.parametrize("update", ["parallel", "sequential"])
def test_large_entries_are_enumerated_and_dropped_entries_summed_and_sampled(update):
    network = en.gallery.asymmetric_glass(6, beta=2, alpha=0.8, update=update)
    matrix = np.exp(build_log_transition_matrix(network))
    states = np.arange(64)
    is_large = (matrix >= 1 / 20) | (matrix == matrix.max(axis=1, keepdims=True))
    (batch,) = iterate_large_entries(network, states, np.full(64, 20.0))
    actual = np.zeros_like(matrix)
    np.add.at(actual, (np.repeat(states, batch.row_lengths), batch.targets), batch.probabilities)
    np.testing.assert_allclose(actual, np.where(is_large, matrix, 0), rtol=1e-12)
    dropped = np.where(is_large, 0, matrix)
    np.testing.assert_allclose(batch.dropped_mass, dropped.sum(axis=1), rtol=1e-12)

    row = batch.dropped_mass.argmax()
    sample_count = 40_000
    sources = np.full(sample_count, row), np.full(sample_count, 20.0)
    samples = sample_dropped_transitions(network, *sources, 64, np.random.default_rng(0))
    frequencies = np.bincount(samples, minlength=64) / sample_count
    np.testing.assert_allclose(frequencies, dropped[row] / batch.dropped_mass[row], atol=0.01)


@pytest.mark.parametrize("seed", [2, 3, 4, 5, 6, 9, 11, 12, 13, 14, 151, 179, 2061])
def test_bounds_contain_the_reference_for_random_networks(seed):
    keywords = accuracy_suite.generate_network_options(seed, 9 if seed > 100 else 7)
    network = en.Network(**keywords, update="sequential" if seed % 4 == 3 else "parallel")
    truncation = en.truncate(network, tol=10.0 ** -(3 + 3 * (seed % 3)))
    matrix = np.exp(build_log_transition_matrix(network))
    successors = find_successors(network, np.arange(len(matrix)))
    for basin in truncation.basins:
        mask = compute_basin_mask(successors, basin.attractor)
        expected, lifetime = solve_quasi_stationary(matrix, mask)
        assert_bounds_hold(basin, np.abs(basin.distribution.to_dense() - expected).sum(), lifetime)
    if truncation.law and network.schedule.is_synchronous:
        l1_error = np.abs(
            truncation.law.probabilities() - reference.solve_stationary(**keywords)
        ).sum()
        assert l1_error <= truncation.law.error


def test_retained_paths_determine_the_weights_of_unequal_basins_at_40_units(solver):
    chain = build_driven_chain()
    truncation = en.truncate(chain.network)
    assert (truncation.solver, truncation.law.method) == (solver, "truncated")
    l1_error = chain.compute_l1_error(truncation.law.distribution, chain.solve_stationary())
    assert l1_error <= truncation.law.error <= 1e-6
    assert 0.01 < truncation.law.probability("+" * 40) < 0.45
    for basin in truncation.basins:
        assert_bounds_hold(basin, *chain.evaluate_basin(basin))
        assert 1e3 < basin.lifetime_range[0] < basin.lifetime_range[1] < 2 * basin.lifetime


def test_spin_flip_symmetry_determines_the_weights_unless_a_bias_breaks_it():
    symmetric, biased = (CountChain((62,), [[1.0]], [bias], 45.0) for bias in (0.0, 1e-3))
    truncation = en.truncate(symmetric.network, seeds="+" * 62)
    assert "symmetry" in truncation.reason
    assert truncation.law.likeliest(2) == pytest.approx({"-" * 62: 0.5, "+" * 62: 0.5})
    assert truncation.law.overlaps(["+" * 62])[(1.0,)] == pytest.approx(0.5)
    assert np.abs(truncation.law.mean).max() < 1e-15
    assert truncation.basins[0].lifetime_range[0] > 1e36

    truncation = en.truncate(biased.network, memory=2e7)
    assert truncation.law is None and "weights of the basins" in truncation.reason


def test_reason_names_a_basin_missing_from_the_seeds():
    truncation = en.truncate(build_driven_chain().network, seeds=[np.ones(40)])
    assert truncation.law is None and "-" * 40 in truncation.reason


def test_search_finds_a_metastable_basin_that_random_states_miss():
    chain = CountChain((40,), [[1.0]], [0.87], 60.0)
    assert len(en.truncate(chain.network, memory=2e7).basins) == 2


def test_basin_that_exhausts_memory_reports_a_valid_error():
    chain = CountChain((40,), [[1.0]], [0.0], 3.0)
    truncation = en.truncate(chain.network, seeds="+" * 40, memory=3e6)
    assert truncation.law is None and truncation.basins[0].error > 1e-6
    assert 32 * truncation.nonzeros + 320 * truncation.states <= 3e6
    assert_bounds_hold(truncation.basins[0], *chain.evaluate_basin(truncation.basins[0]))


@pytest.mark.parametrize(
    ("unit_count", "options", "error_type", "message"),
    [
        (63, {}, en.TooLarge, "at most 62"),
        (40, {"memory": 1e12}, en.TooLarge, "32-bit"),
        (40, {"memory": 10}, en.TooLarge, "raise memory"),
        (40, {"memory": "1 GB"}, en.InputError, "bytes"),
        (40, {"tol": 0}, en.InputError, "tol"),
        (40, {"seeds": []}, en.InputError, "one or more"),
        (40, {"seeds": ["+-"]}, en.InputError, "2 units"),
    ],
)
def test_invalid_arguments_raise(unit_count, options, error_type, message):
    with pytest.raises(error_type, match=message):
        en.truncate(en.gallery.hebbian(unit_count, 1, beta=9), **options)


@pytest.mark.parametrize("response", ["plateau", "scipy:logistic:0.3,0.5"])
def test_no_response_requires_enumerating_all_states(response):
    truncation = en.truncate(en.gallery.hebbian(40, 1, beta=12, response=response), seeds=[0])
    assert truncation.basins[0].error < 1e-6


def test_chaotic_network_raises():
    with pytest.raises(en.ConvergenceError, match="reach no attractor"):
        en.truncate(en.gallery.asymmetric_glass(62, beta=20), seeds=[0])


def test_slow_eigenvalues_lie_within_their_widened_errors():
    network = build_small_hebbian()
    expected = np.linalg.eigvals(np.exp(build_log_transition_matrix(network)))
    monitor = ProgressMonitor(None, "spectrum")
    truncation = en.truncate(network)
    with create_truncated_operator(truncation, en.ranks_of(), monitor) as (operator, widen_errors):
        modes = widen_errors(
            KrylovEigensolver(BalancedOperator(operator, monitor)).compute_leading(12)
        )
    assert 1 < (modes.errors < 1e-6).sum() < 12
    assert (np.abs(modes.values[:, None] - expected).min(axis=1) <= modes.errors).all()
    moduli = np.sort(np.abs(expected))[::-1][: modes.values.size]
    assert (moduli <= np.abs(modes.values) + modes.outer_bounds).all()


def test_stationary_and_spectrum_accept_the_method_truncated():
    network = build_small_hebbian()
    eigenvalues = np.linalg.eigvals(np.exp(build_log_transition_matrix(network)))
    spectrum = en.spectrum(network, method="truncated")
    lower, upper = spectrum.gap_range
    assert spectrum.method == "truncated"
    assert lower - 1e-14 <= 1 - np.sort(abs(eigenvalues))[-2] <= upper + 1e-14

    network = en.gallery.hebbian(12, 1, asymmetry=0.1, beta=6)
    result = en.stationary(network, method="truncated")
    l1_error = abs(result.probabilities() - en.stationary(network).probabilities()).sum()
    assert l1_error <= result.error <= 1e-8
    assert result.norm == "l1"


@pytest.mark.parametrize(
    "network",
    [
        en.Network(-np.ones((5, 5)), beta=10),
        en.gallery.ring(9, beta=5, alpha=0.5),
        en.gallery.torus(3, beta=15, thresholds=0.02, alpha=0.5, update="sequential"),
        en.gallery.diluted(
            9, 2, seed=71, beta=5, thresholds=0.1, response="linear", update="sequential"
        ),
    ],
    ids=repr,
)
def test_spectral_ranges_cover_modes_on_dropped_states(network):
    actual = en.spectrum(network, method="truncated")
    expected = en.spectrum(network, method="direct")
    for name in ("gap_range", "real_gap_range", "lowest_range"):
        lower, upper = getattr(actual, name)
        expected_lower, expected_upper = getattr(expected, name)
        assert lower <= expected_upper and expected_lower <= upper


def test_exports_contain_the_entries_of_the_transition_matrix(tmp_path):
    from ergonet.linalg.slepc import PETSc

    chain = build_driven_chain()
    truncation = en.truncate(chain.network)
    matrix = en.truncated_matrix(truncation)
    for name in ("p.npz", "p.bin"):
        en.export_matrix(tmp_path / name, truncation)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["p.bin", "p.npz"]
    stored = np.load(tmp_path / "p.npz")
    assert matrix.nnz == truncation.nonzeros and (load_npz(tmp_path / "p.npz") != matrix).nnz == 0
    np.testing.assert_allclose(matrix.sum(axis=1) + stored["lost"], 1, rtol=1e-13)
    entries = matrix.tocoo()
    rows, columns = (chain.lump_states(stored["states"][indices]) for indices in entries.coords)
    expected = (chain.matrix / chain.multiplicities)[rows, columns]
    np.testing.assert_allclose(entries.data, expected, rtol=1e-10)

    viewer = PETSc.Viewer().createBinary(str(tmp_path / "p.bin"), "r", comm=PETSc.COMM_SELF)
    loaded = PETSc.Mat().create(PETSc.COMM_SELF).load(viewer)
    leakage, high_bits, low_bits = (
        PETSc.Vec().create(PETSc.COMM_SELF).load(viewer).array for _ in range(3)
    )
    assert (loaded.getValuesCSR()[2] == matrix.data).all() and (leakage == stored["lost"]).all()
    assert (high_bits.astype(np.int64) * 2**31 + low_bits.astype(np.int64) == truncation.kept).all()
    with pytest.raises(en.InputError, match="cannot write"):
        en.export_matrix(tmp_path / "absent" / "p.npz", truncation)


def test_summary_is_json_and_printed_output_reports_a_missing_distribution():
    truncation = en.truncate(en.gallery.hebbian(30, 1, beta=9, thresholds=0.01), memory=2e7)
    document = json.loads(json.dumps(summarize_truncation(truncation), allow_nan=False))
    console = Console(file=io.StringIO(), width=120)
    print_truncation(document, console)
    output = console.file.getvalue()
    assert "no global distribution" in output and "at least" in output


def compute_results():
    values = []
    low_noise_network = en.gallery.hebbian(30, 1, beta=30)  # Retains fewer states than ranks.
    for network in (build_driven_chain().network, low_noise_network):
        truncation = en.truncate(network)
        values += [truncation.states, truncation.nonzeros, truncation.lost]
        values += [truncation.law.error, *truncation.law.mean + 2]
        values += [basin.lifetime_range[0] for basin in truncation.basins]
    return values


@pytest.mark.parametrize("rank_count", [2, 3])
def test_results_are_independent_of_rank_count(launch, rank_count):
    assert_ranks_agree(launch, compute_results, rank_count, rtol=1e-2)
