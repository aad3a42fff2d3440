"""Tests of device="cuda", on the CuPy emulator and, if available, on a GPU."""

import json
import pickle
import shutil
import sys
from dataclasses import replace
from functools import cache, partial

import numpy as np
import pytest
from typer.testing import CliRunner

import accuracy_suite
import cupy_emulator
import ergonet as en
import ergonet_jobs
import operator_conformance as conformance
import reference
from cupy_emulator.arrays import transferred_sizes
from ergonet import planning
from ergonet.arrays import move_to_host
from ergonet.linalg import vector
from ergonet.linalg.eigenproblem import Eigenproblem
from ergonet.linalg.eigensolvers import compute_eigenpairs
from ergonet.linalg.partition import Partition
from ergonet.linalg.vector import VectorLayout
from ergonet.model.noiseless import find_cycle_representatives
from ergonet.model.transitions import build_log_transition_matrix
from ergonet.operators import blocked_product, self_test
from ergonet.operators.base import DominantTransitions
from ergonet.operators.factored import cuda as factored_cuda
from ergonet.operators.sequential import stencil
from ergonet.runtime import cuda
from ergonet.runtime.communicator import Communicator
from ergonet.solvers.stationary.splitting import DominantSplitting
from ergonet_jobs.cli import app
from hard_cases import CASES
from hidden_set import UNLIKELY_PROJECTION, estimate_condition
from mpi.checkpoints_on_ranks import StepCounter, resume_solve, stop_solve
from unit.operators.test_even_odd import check_reduced_chain, draw_network

METHODS = {"parallel": "factored", "sequential": "sequential"}
DOUBLE, REDUCED, LOG = conformance.ARITHMETICS
for_each_update = pytest.mark.parametrize("update", METHODS)


@cache
def import_cupy_with_gpu():
    try:
        import cupy

        cupy.cuda.runtime.getDeviceCount()
    except ImportError, RuntimeError:
        return None
    return cupy


def clear_kernel_caches():
    cuda._compile_kernel.cache_clear()
    self_test.verify_cuda_kernels.cache_clear()


@pytest.fixture(scope="module", params=["emulator", "gpu"])
def xp(request):
    """The module ``cupy``."""
    real_module = import_cupy_with_gpu()
    if request.param == "gpu" and not real_module:
        pytest.skip("requires CuPy and a GPU")
    if request.param == "emulator" and not shutil.which("c++"):
        pytest.skip("requires a C++ compiler")
    with pytest.MonkeyPatch.context() as patch:
        module = real_module if request.param == "gpu" else cupy_emulator.build_module()
        patch.setitem(sys.modules, "cupy", module)
        clear_kernel_caches()
        yield module


def assert_matches_reference(result, expected):
    error = reference.compute_relative_error(result.probabilities(), expected)
    assert error <= result.error <= 1e-8


def check_gpu_operator(network, arithmetic):
    """Run the conformance suite on the network's GPU operator. Collective."""
    comm = planning.validate_collective_call(network, None, "cuda")
    method = METHODS[network.update]
    plan = planning.choose_plan(network, comm, method, planning.FULL_CHAIN_REQUIREMENTS)
    operator = plan.operator
    expected = conformance.build_expected_chain(operator, build_log_transition_matrix(network))
    conformance.check_operator(operator, expected, [arithmetic])


@for_each_update
@pytest.mark.parametrize(("beta", "arithmetic"), [(4, REDUCED), (20, DOUBLE), (900, LOG)], ids=str)
@pytest.mark.parametrize("thresholds", [0, 0.1])
@pytest.mark.parametrize("unit_count", [3, 7, 10])
def test_operator_conformance(xp, unit_count, thresholds, beta, arithmetic, update, monkeypatch):
    monkeypatch.setattr(factored_cuda, "GPU_FACTOR_BYTES", 2**14)  # several blocks of sources
    monkeypatch.setattr(factored_cuda, "_MAX_LOG_BLOCK", 100)
    monkeypatch.setattr(factored_cuda, "_MAX_LANE_BITS", 1)  # reaches the kernel's outer loop
    monkeypatch.setattr(stencil, "_HALO_BLOCK_SIZE", 32)
    parameters = {"beta": beta, "thresholds": thresholds, "update": update}
    check_gpu_operator(en.gallery.asymmetric_glass(unit_count, **parameters), arithmetic)


@for_each_update
@pytest.mark.parametrize("response", ["logistic", "laplace", "gaussian", "arctan", "scipy:t:3"])
def test_operator_conformance_for_each_response(xp, response, update):
    alpha = np.linspace(0.1, 1, 6)
    parameters = {"response": response, "alpha": alpha, "update": update, "thresholds": 0.1}
    check_gpu_operator(en.gallery.asymmetric_glass(6, beta=3, **parameters), DOUBLE)


@pytest.mark.parametrize(("beta", "arithmetic"), [(2, REDUCED), (9, DOUBLE), (400, LOG)], ids=str)
def test_operator_conformance_on_orbits_with_a_second_product(xp, beta, arithmetic, monkeypatch):
    monkeypatch.setattr(blocked_product, "get_output_bytes", lambda comm: 0)
    check_gpu_operator(en.gallery.ring(7, beta=beta, thresholds=0.1), arithmetic)


@for_each_update
@pytest.mark.parametrize("beta", [0.8, 6])
def test_a_solve_with_vector_operations_in_chunks(xp, beta, update, monkeypatch):
    monkeypatch.setitem(vector._CHUNK_SIZES, "cuda", 48)
    network = en.gallery.hebbian(8, 2, asymmetry=0.3, beta=beta, thresholds=0.05, update=update)
    result = en.stationary(network, method=METHODS[update], device="cuda")
    assert_matches_reference(result, en.stationary(network, method="direct").probabilities())


@pytest.mark.parametrize("unit_count", [5, 8])
def test_operator_conformance_after_even_odd_reduction(xp, unit_count, monkeypatch):
    monkeypatch.setattr(stencil, "_HALO_BLOCK_SIZE", 32)
    check_reduced_chain(draw_network(unit_count, unit_count), "cuda")


@for_each_update
def test_a_hidden_set_is_found_unless_two_trials_miss_it(xp, update, monkeypatch):
    assert estimate_condition(monkeypatch, update, "cuda", [0, UNLIKELY_PROJECTION]) >= 3000


@pytest.mark.parametrize("aggregate_count", [1, 3, 700])
@pytest.mark.parametrize("size", [0, 31, 33, 40_000])
def test_aggregate_sums_match_numpy(xp, size, aggregate_count):
    generator = np.random.default_rng(size)
    labels = (aggregate_count * generator.random(size) ** 4).astype(int)
    values = generator.random(size)
    partition = Partition(xp.asarray(labels), aggregate_count)
    expected = np.bincount(labels, values, aggregate_count)
    sums = partition.compute_sums(xp.asarray(values)).get()
    np.testing.assert_allclose(sums, expected, rtol=1e-12)
    log_sums = partition.compute_log_sums(xp.asarray(np.log(values) - 2000)).get()
    np.testing.assert_allclose(np.exp(log_sums + 2000), expected, rtol=1e-11)


@pytest.mark.parametrize("seed", range(6))
def test_pointer_doubling_matches_the_cpu_and_a_dense_solve(xp, seed):
    generator, size = np.random.default_rng(seed), 200
    chain = np.minimum(np.arange(size) + 1, size - 1)
    targets = [generator.integers(0, size, size), generator.permutation(size), chain][seed % 3]
    np.testing.assert_array_equal(
        find_cycle_representatives(xp.asarray(targets)).get(), find_cycle_representatives(targets)
    )
    probabilities, flux = generator.random((2, size))
    matrix = np.eye(size)
    matrix[np.arange(size), targets] -= probabilities
    dominant_arrays = targets, np.log(probabilities), np.log1p(-probabilities)
    solver = DominantSplitting(
        DominantTransitions(*map(xp.asarray, dominant_arrays)),
        -np.inf,
        VectorLayout(Communicator(device="cuda"), size),
    )
    expected = np.linalg.solve(matrix.T, flux)
    np.testing.assert_allclose(solver.solve(xp.asarray(flux), False).get(), expected, rtol=1e-11)
    log_solution = solver.solve(xp.asarray(np.log(flux)), True).get()
    np.testing.assert_allclose(np.exp(log_solution), expected, rtol=1e-11)


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("which", ["modulus", "rightmost", "leftmost"])
@pytest.mark.parametrize("size", [3, 24, 150])
def test_krylov_schur_matches_dense_eigenvalues(xp, size, which, symmetric):
    matrix = np.random.default_rng(size).standard_normal((size, size)) / np.sqrt(size)
    matrix = (matrix + matrix.T) / 2 if symmetric else matrix
    layout = VectorLayout(Communicator(device="cuda"), size)
    matvec = xp.asarray(matrix).__matmul__
    problem = Eigenproblem(matvec, layout, layout.create_random(0), which, 1e-11)
    values, vectors = compute_eigenpairs(
        replace(problem, count=3, basis_size=24, is_symmetric=symmetric)
    )
    key = {"modulus": lambda z: -abs(z), "rightmost": lambda z: -z.real, "leftmost": np.real}[which]
    np.testing.assert_allclose(key(values[:3]), np.sort(key(np.linalg.eigvals(matrix)))[:3])
    vectors = move_to_host(vectors)
    np.testing.assert_allclose(vectors @ matrix.T, values[:, None] * vectors, atol=2e-11)


@for_each_update
@pytest.mark.parametrize("seed", range(20))
def test_a_subset_of_the_accuracy_suite(xp, seed, update):
    keywords = accuracy_suite.generate_network_options(seed, max_units=8) | {"update": update}
    outcome, _ = accuracy_suite.compare_with_reference(
        keywords, reference.solve_stationary(**keywords), METHODS[update], "cuda"
    )
    assert outcome in ("correct", "not unique")


@pytest.mark.parametrize("name", CASES)
def test_hard_cases(xp, name):
    result = en.stationary(en.Network(**CASES[name]), method="factored", device="cuda")
    assert result.solver == "cupy"
    assert_matches_reference(result, reference.solve_stationary(**CASES[name]))


@for_each_update
@pytest.mark.parametrize("beta", [0.8, 5])
def test_vectors_stay_on_the_device(xp, beta, update):
    network = en.gallery.hebbian(11, 2, diagonal=False, beta=beta, thresholds=0.1, update=update)
    self_test.verify_cuda_kernels(METHODS[update])
    transferred_sizes.clear()
    result = en.stationary(network, method=METHODS[update], device="cuda")
    assert_matches_reference(result, en.stationary(network, method="closed-form").probabilities())
    # The result, and at most one matrix of the moment preconditioner.
    assert sum(size >= 2**10 for size in transferred_sizes) <= 2


@for_each_update
@pytest.mark.parametrize(
    "network",
    [
        en.gallery.asymmetric_glass(7, beta=2, thresholds=0.1),
        en.gallery.glass(7, beta=1, thresholds=0.1),
        en.gallery.hebbian(7, 1, asymmetry=0.1, beta=12, thresholds=0.02),
        en.Network(-en.gallery.hebbian(6, 1, asymmetry=0.1).weights, 0.02, beta=12),
        en.gallery.ring(2, beta=1, thresholds=0.1),
    ],
    ids=["asymmetric", "reversible", "tiny gap", "slow cycle", "four states"],
)
def test_the_spectrum_matches_the_dense_one(xp, network, update):
    network = network.replace(update=update)
    actual = en.spectrum(network, 3, method=METHODS[update], device="cuda")
    expected = en.spectrum(network, 3, method="direct")
    np.testing.assert_allclose(abs(actual.eigenvalues), abs(expected.eigenvalues), atol=1e-6)
    assert actual.gap == pytest.approx(expected.gap, rel=2e-6, abs=0)
    assert actual.real_gap == pytest.approx(expected.real_gap, rel=2e-6, abs=0)


@for_each_update
@pytest.mark.parametrize("devices", [("cpu", "cuda"), ("cuda", "cpu")], ids="-".join)
@pytest.mark.parametrize("beta", [1, 6])
def test_a_checkpoint_resumes_on_the_other_device(xp, beta, devices, update, tmp_path):
    network = en.gallery.hebbian(8, 2, asymmetry=0.3, beta=beta, thresholds=0.05, update=update)

    def solve_on(device, progress, comm=None):
        return en.stationary(network, method=METHODS[update], device=device, progress=progress)

    first_solve, second_solve = (partial(solve_on, device) for device in devices)
    first_solve(first_counter := StepCounter())
    second_solve(second_counter := StepCounter())
    stop_solve(first_solve, tmp_path / "checkpoint", first_counter.steps - 1)
    result, step_count = resume_solve(second_solve, tmp_path / "checkpoint")
    assert_matches_reference(result, en.stationary(network, method="direct").probabilities())
    assert step_count < second_counter.steps


@for_each_update
@pytest.mark.parametrize("beta", [1.5, 30])
def test_passages_and_evolution_match_the_dense_method(xp, beta, update):
    patterns = ["+++----", "+-+-+-+"]
    network = en.hebbian(patterns, beta=beta, thresholds=0.03, update=update)
    for compute in (
        partial(en.passage_time, network, *patterns, log=True),
        partial(en.committor, network, "++++---", *patterns, log=True),
        lambda **options: np.log(en.evolve(network, patterns[0], 9, **options).probability(0)),
        lambda **options: np.log(en.retrieval(network, patterns[0], 2, **options)),
        lambda **options: np.log(en.metastable_sets(network, count=2, **options).sets[0].lifetime),
    ):
        actual = compute(method=METHODS[update], device="cuda")
        assert actual == pytest.approx(compute(method="direct"), abs=2e-8)


@for_each_update
def test_recurrent_classes_match_the_dense_method(xp, update):
    network = en.gallery.ring(5, response="sign", update=update)
    options = {"method": METHODS[update], "device": "cuda"}
    actual = en.ending_chances(network, "+++--", **options)
    np.testing.assert_allclose(actual, en.ending_chances(network, "+++--"), rtol=1e-8)
    for result, expected in zip(
        en.class_laws(network, **options), en.class_laws(network), strict=True
    ):
        np.testing.assert_allclose(result.probabilities(), expected.probabilities(), rtol=1e-8)


@for_each_update
@pytest.mark.parametrize("component_count", [1, 2])
@pytest.mark.parametrize("response", ["tanh", "laplace"])
def test_observables_match_those_on_the_cpu(xp, response, component_count, update, monkeypatch):
    monkeypatch.setattr(planning, "_GPU_LATENCY", 0)  # The planner then prefers the GPU.
    weights = np.kron(np.eye(component_count), en.gallery.asymmetric_glass(11).weights)
    network = en.Network(weights, 0.1, response=response, update=update)
    result = en.stationary(network, device="cuda")
    assert result.device == "cuda"
    actual, expected = result.observables(3), replace(result, device="cpu").observables(3)
    assert all(evaluator.xp is xp for _, evaluator in result._cache.components)
    for name, value in vars(expected).items():
        if value is not None and not name.endswith("error"):
            np.testing.assert_allclose(getattr(actual, name), value, 1e-9, 1e-13, err_msg=name)


def test_a_result_from_the_gpu_loads_without_one(xp, tmp_path, monkeypatch):
    network = en.gallery.asymmetric_glass(7, thresholds=0.1)
    result = en.stationary(network, method="factored", device="cuda")
    en.save(tmp_path / "result.h5", en.Results(network, result))
    entropy_production = result.entropy_production()
    monkeypatch.setitem(sys.modules, "cupy", None)
    for copy in (en.load(tmp_path / "result.h5").stationary, pickle.loads(pickle.dumps(result))):
        assert (copy.device, copy.solver) == ("cpu", "cupy")
        assert copy.entropy_production() == pytest.approx(entropy_production, rel=1e-10)


def test_commands_accept_the_device_option(xp, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(planning, "_GPU_LATENCY", 0)
    network = en.gallery.asymmetric_glass(11, thresholds=0.1)
    np.save("w.npy", network.weights)

    def run_command(arguments):
        options = "w.npy --thresholds 0.1 --device cuda --json --quiet"
        result = CliRunner().invoke(app, f"{arguments} {options}", catch_exceptions=False)
        return json.loads(result.stdout)

    assert run_command("solve --plan")["stationary"]["device"] == "cuda"
    document = run_command("solve -k 2 --no-ends --observables")
    assert document["stationary"]["solver"] == document["spectrum"]["solver"] == "cupy"
    np.testing.assert_allclose(document["stationary"]["mean"], en.stationary(network).mean, 0, 1e-8)
    assert run_command("memories --sets 2")["landscape"]["solver"] == "cupy"


def test_a_job_keeps_its_points_when_the_device_changes(xp, tmp_path):
    def run_job(device):
        (tmp_path / "job.toml").write_text(
            'tasks = ["stationary", "observables"]\n[network]\ngallery = "asymmetric_glass"\n'
            f'n = 6\n[options]\nmethod = "factored"\ndevice = "{device}"'
        )
        ergonet_jobs.run(tmp_path / "job.toml", tmp_path / "output")
        (path,) = tmp_path.glob("output/points/*.h5")
        return en.load(path).stationary.solver

    assert run_job("cuda") == run_job("cpu") == "cupy"


def test_the_plan_uses_the_gpu_where_it_is_faster(xp):
    dense = en.gallery.asymmetric_glass(18, thresholds=0.1)
    plan = en.plan(dense, device="cuda")
    assert (plan.method, plan.device) == ("factored", "cuda")
    assert pickle.loads(pickle.dumps(plan)) == plan
    assert plan.seconds < en.plan(dense).seconds / 20
    assert en.plan(en.gallery.hebbian(200, 2), device="cuda").device == "cpu"


def test_a_problem_that_exceeds_gpu_memory_is_rejected(xp):
    with pytest.raises(en.TooLarge, match="GB of GPU memory"):
        en.stationary(en.gallery.asymmetric_glass(30, thresholds=0.1), device="cuda")


@pytest.mark.parametrize("method", ["direct", "contracted", "truncated"])
def test_a_method_without_gpu_support_is_rejected(xp, method):
    for function in (en.stationary, en.spectrum, en.plan):
        with pytest.raises(en.InputError, match="does not run on device='cuda'"):
            function(en.gallery.ring(9), method=method, device="cuda")


def test_the_self_test_detects_an_inaccurate_product(xp, monkeypatch):
    def add_product_twice(*matrices):
        cuda.add_transposed_product(*matrices)
        cuda.add_transposed_product(*matrices)

    clear_kernel_caches()
    monkeypatch.setattr(factored_cuda, "add_transposed_product", add_product_twice)
    with pytest.raises(en.ConvergenceError, match="differs from the CPU's"):
        en.stationary(en.gallery.asymmetric_glass(6), method="factored", device="cuda")


def test_missing_cupy_and_a_missing_gpu_have_different_errors(monkeypatch):
    def raise_no_device():
        raise RuntimeError("cudaErrorNoDevice")

    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(en.InputError, match=r"requires CuPy.*pip install"):
        en.stationary(en.gallery.ring(4), device="cuda")
    monkeypatch.setitem(sys.modules, "cupy", module := cupy_emulator.build_module())
    module.cuda.runtime.getDeviceCount = raise_no_device
    with pytest.raises(en.InputError, match=r"requires an NVIDIA GPU.*cudaErrorNoDevice"):
        en.stationary(en.gallery.ring(4), device="cuda")


@pytest.mark.parametrize("rank_count", [2, 3])
def test_several_ranks_need_no_petsc(xp, rank_count, launch):
    backend = "gpu" if xp is import_cupy_with_gpu() else "emulator"
    run = launch(sys.executable, __file__, backend, ranks=rank_count, OMP_NUM_THREADS="1")
    assert (run.returncode, run.stdout) == (0, f"passed on {rank_count} ranks\n"), run.stderr


def run_on_ranks():
    sys.modules["slepc4py"] = sys.modules["petsc4py"] = None
    if sys.argv[1] == "emulator":
        cupy_emulator.install()
    stencil._HALO_BLOCK_SIZE = 32
    for update, method in METHODS.items():
        for beta, arithmetic in [(1, REDUCED), (8, DOUBLE), (400, LOG)]:
            network = en.gallery.asymmetric_glass(7, beta=beta, thresholds=0.1, update=update)
            check_gpu_operator(network, arithmetic)
        for beta in (6, 1):
            network = en.gallery.hebbian(6, 1, asymmetry=0.3, beta=beta, thresholds=0.1)
            network = network.replace(update=update)
            expected = en.stationary(network, method="direct").probabilities()
            assert_matches_reference(en.stationary(network, method=method, device="cuda"), expected)
        gap = en.spectrum(network, 2, ends=False, method=method, device="cuda").gap
        assert gap == pytest.approx(en.spectrum(network, method="direct").gap, rel=1e-6)
    if en.ranks_of().rank == 0:
        print(f"passed on {en.ranks_of().size} ranks")


if __name__ == "__main__":
    run_on_ranks()
