"""Weights for analog networks from files: in one process, on ranks, and from the command line."""

import json
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
from scipy import sparse

import ergonet as en
import reference_analog as reference
from paths import TESTS_DIRECTORY
from unit.jobs.test_command_line import ergonet  # noqa: F401

GRAPH = reference.create_random_graph(300, 1800)
ASYMMETRIC = sparse.csr_array(
    GRAPH + sparse.coo_array(([7.0], np.int32([[3], [290]])), GRAPH.shape)
)
TRIANGLE = [[0, 1, -2, 0], [1, 0, 1, 0], [-2, 1, 0, 0], [0, 0, 0, 0]]


def store_sparse(group, matrix, **attributes):
    group.update(data=matrix.data, indices=matrix.indices, indptr=matrix.indptr)
    group.attrs.update(shape=matrix.shape, **attributes)


@pytest.fixture
def input_directory(tmp_path):
    for name, matrix in [("w", GRAPH), ("asymmetric", ASYMMETRIC)]:
        sparse.save_npz(tmp_path / f"{name}.npz", matrix)
        reference.write_petsc(tmp_path / f"{name}.petsc", matrix)
    with h5py.File(tmp_path / "w.h5", "w") as file:
        file.update(dense=GRAPH.toarray(), asymmetric=ASYMMETRIC.toarray())
        store_sparse(file.create_group("csr"), GRAPH)
        store_sparse(file.create_group("csc"), GRAPH.tocsc(), format="csc")
        store_sparse(
            file.create_group("nested/group"), ASYMMETRIC.tocsc(), **{"encoding-type": "csc_matrix"}
        )
    return tmp_path


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_ranks_agree_and_store_only_their_rows(launch, input_directory, ranks):
    reference.write_petsc(
        input_directory / "large.petsc", reference.create_random_graph(12_000, 110_000)
    )
    run = launch(sys.executable, TESTS_DIRECTORY / "mpi/analog_on_ranks.py", ranks=ranks)
    assert (run.returncode, run.stdout) == (0, f"passed on {ranks} ranks\n"), run.stderr


def test_the_command_runs_on_ranks(launch, input_directory):
    options = ["--symmetrize", "--gain", 0.4, "--json", "--out", "r.h5"]
    run = launch("ergonet", "cycle-free", "asymmetric.petsc", *options, ranks=2)
    check = json.loads(run.stdout)["cycle_free"]
    assert (check["verdict"], check["solver"], check["period"]) == ("cycles", "slepc", 2)
    witness = en.load(input_directory / "r.h5").cycle_free.witness
    assert reference.is_cycle(witness, (ASYMMETRIC + ASYMMETRIC.T) / 2, gain=0.4)


def test_stored_matrices_are_not_transposed(input_directory):
    reference.write_petsc(input_directory / "int64_indices", ASYMMETRIC, ">i8")
    for name, variable in [
        ("asymmetric.petsc", None),
        ("int64_indices", None),
        ("w.h5", "asymmetric"),
        ("w.h5", "/nested/group"),
    ]:
        weights = en.read_weights(input_directory / name, variable=variable)
        assert (weights.dense() == ASYMMETRIC.toarray()).all()
    with pytest.raises(en.InputError, match="several square matrices"):
        en.read_weights(input_directory / "w.h5")


def test_files_written_by_petsc_are_read(tmp_path):
    from ergonet.linalg.slepc import MPI, PETSc

    comm_self = MPI.COMM_SELF
    stored = PETSc.Mat().createAIJ(
        ASYMMETRIC.shape,
        csr=(ASYMMETRIC.indptr, ASYMMETRIC.indices, ASYMMETRIC.data),
        comm=comm_self,
    )
    for matrix in (stored, stored.convert("dense", PETSc.Mat())):
        viewer = PETSc.Viewer().createBinary(str(tmp_path / "a.dat"), "w", comm=comm_self)
        viewer.pushFormat(PETSc.Viewer.Format.NATIVE)
        matrix.view(viewer)
        matrix.createVecRight().view(viewer)
        viewer.destroy()
        assert (en.read_weights(tmp_path / "a.dat").dense() == ASYMMETRIC.toarray()).all()


@pytest.mark.parametrize(
    ("index", "value", "message"),
    [
        (1, 2**30, "square"),
        (3, 2**30, "truncated"),
        (9, 77, "add up"),
        (400, 300, "index"),
        (400, -1, "index"),
    ],
)
def test_a_corrupt_petsc_file_raises(input_directory, index, value, message):
    integers = np.fromfile(input_directory / "w.petsc", ">i4")
    integers[index] = value
    integers.tofile(input_directory / "bad")
    with pytest.raises(en.InputError, match=message):
        en.read_weights(input_directory / "bad")


def test_oversized_or_external_hdf5_datasets_raise(tmp_path):
    np.eye(2).tofile(tmp_path / "other")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("huge", (10**6, 10**6), float, chunks=(8, 8))
        file.create_dataset("outside", (2, 2), float, external=str(tmp_path / "other"))
    for variable, message in [("huge", "declares"), ("outside", "other files")]:
        with pytest.raises(en.Error, match=message):
            en.read_weights(tmp_path / "a.h5", variable=variable)


@pytest.mark.parametrize(
    "text",
    [
        "4 3 \n1 2 1\n1 3 -2\n2 3 1\n",
        "# G0\r\n4,3\r\n2,1,1\r\n1,3,-2.0\r\n2,3,1\r\n",
        "4 4\n1 2 1\n2 1 1\n1 3 -2\n2 3 1\n",
        "%%MatrixMarket matrix coordinate real symmetric\n"
        "4 4 6\n1 2 1\n2 1 1\n1 3 -2\n3 1 -2\n2 3 1\n3 2 1\n",
    ],
)
def test_each_pair_counts_once_in_gset_and_matrix_market(tmp_path, text):
    (tmp_path / "G").write_text(text)
    assert en.read_weights(tmp_path / "G").dense().tolist() == TRIANGLE


@pytest.mark.parametrize(
    ("text", "layout", "message"),
    [
        ("4 3\n1 2 1\n1 3 1\n", "auto", "declares 3 edges"),
        ("4 1\n0 2 1\n", "auto", "line 2: units are numbered from 1"),
        ("4 1\n1 2 1\n1 3 1\n", "auto", "declares 1 edges, but there are 2"),
        ("4 2\n1 2 1\n1 5 1\n", "auto", "line 3: units are numbered from 1 to 4"),
        ("4 2\n1 2 1\n1 x 1\n", "auto", "line 3, column 2"),
        ("4 3\n1 2\n1 3 1\n2 3 1\n", "auto", "line 2: a cell"),
        ("1 2\n2 3 1\n3 1 1\n", "auto", "read as a Gset graph"),
        ("4 2\n1 2 1\n2 1 3\n", "auto", "symmetric"),
        ("1 2 1\n", "gset", "numbers of units and edges"),
        ("99999999999 1\n1 2 1\n", "gset", "declares"),
    ],
)
def test_a_malformed_gset_file_raises(tmp_path, text, layout, message):
    (tmp_path / "G").write_text(text)
    with pytest.raises(en.Error, match=message):
        en.read_weights(tmp_path / "G", layout=layout)


def test_starts_are_matched_to_the_units_by_their_header(ergonet):  # noqa: F811
    Path("e.csv").write_text("source,target,weight\na,a,4\nb,b,4\nc,c,4\n")
    Path("s.csv").write_text(",C,A,B\n0,-0.5,0.5,0.5\n")
    assert ergonet("simulate e.csv --gain 1 --starts s.csv --out r.h5")[0] == 0
    assert np.sign(en.load("r.h5").simulation.final).tolist() == [[1, 1, -1]]


def run_json(run, command):
    status, stdout, error = run(f"{command} --json")
    assert status == 0, error
    return json.loads(stdout)


def test_one_type_of_edge_is_checked_by_name(ergonet, tmp_path):  # noqa: F811
    text = "Source,Target,Weight,Type\na,[b],2,electrical\n[b],a,1,Electrical.\nc,a,9,chemical\n"
    (tmp_path / "e.csv").write_text(text)
    status, _, error = ergonet("cycle-free e.csv --edge-type Electrical")
    assert status == 1 and "a → [b] has 2" in error and "--symmetrize" in error
    output = run_json(ergonet, "cycle-free e.csv --edge-type electrical --symmetrize --gain 0.5")
    assert output["network"]["names"] == ["a", "[b]", "c"]
    assert output["cycle_free"]["lowest_eigenvalue"] == pytest.approx(0.5)
    assert "chemical, electrical" in ergonet("cycle-free e.csv --edge-type x")[2]


def test_patterns_give_hebb_weights(ergonet, tmp_path):  # noqa: F811
    (tmp_path / "p.txt").write_text("++--\n+-+-\n")
    check = run_json(ergonet, "cycle-free p.txt --patterns --gain 3")["cycle_free"]
    assert (check["basis"], check["max_gain"]) == ("low rank", None)
    _, stdout, _ = ergonet("cycle-free p.txt --patterns --no-diagonal --gain 3 --plot c.svg")
    assert "verified 2-cycle" in stdout and "Safe steps" in (tmp_path / "c.svg").read_text()
    recalled = run_json(ergonet, "simulate p.txt --patterns --gain 9 --starts 1,.5,-1,-1")
    np.testing.assert_allclose(recalled["simulation"]["final"], [[1, 1, -1, -1]], atol=1e-6)
    assert recalled["stability"]["in_map"] == "stable"


def test_the_header_of_patterns_names_the_units_for_other_files(ergonet, tmp_path):  # noqa: F811
    (tmp_path / "p.csv").write_text("a,b,c,d\n1,1,0,0\n1,0,1,0\n")
    (tmp_path / "s.csv").write_text("d,c,b,a\n-1,-1,.5,1\n")
    (tmp_path / "t.txt").write_text("d 3\nc 0\nb 0\na 0\n")
    recalled = run_json(ergonet, "simulate p.csv --patterns --gain 9 --starts s.csv")
    np.testing.assert_allclose(recalled["simulation"]["final"], [[1, 1, -1, -1]], atol=1e-6)
    network = run_json(ergonet, "memories --patterns p.csv --thresholds t.txt")["network"]
    assert (network["names"], network["thresholds"]) == (list("abcd"), [0, 0, 0, 3])


def test_solve_applies_the_condition_for_asynchronous_updates(ergonet):  # noqa: F811
    check = run_json(ergonet, "solve w.csv --beta 3 --update sequential -k 0")["cycle_free"]
    assert (check["verdict"], check["basis"]) == ("cycle-free", "diagonal")
    assert "lowest diagonal entry of Q" in ergonet("cycle-free w.csv --update sequential")[1]


@pytest.mark.parametrize(
    ("options", "field_name", "expected_text"),
    [
        ("--gain 3 --starts 9 --keep-states", "simulation", "2-cycle"),
        ("--gain 3 --starts s.txt --update flow --tau 2", "stability", "largest real part"),
        ("--gain 3 --scan 0.1:1:4 --unit 1", "scan", "cycle-free below"),
        ("--max-cut --gains 1:9:5", "annealing", "cut  "),
    ],
)
def test_simulate_prints_stores_and_draws(ergonet, tmp_path, options, field_name, expected_text):  # noqa: F811
    (tmp_path / "s.txt").write_text("1 0 0 0\n0 1 0 -1\n")
    status, stdout, error = ergonet(f"simulate w.csv {options} --out r.h5 --plot p.svg")
    assert status == 0 and expected_text in stdout, error
    printed = run_json(ergonet, f"simulate w.csv {options}")[field_name]
    stored = getattr(en.load("r.h5"), field_name)
    keys = {"simulation": "final", "stability": "flow_rate", "scan": "periods", "annealing": "cut"}
    name = keys[field_name]
    np.testing.assert_allclose(printed[name], getattr(stored, name))
    assert "<svg" in (tmp_path / "p.svg").read_text() and "<table" in stored._repr_html_()


def test_the_scan_is_drawn_point_by_point():
    from matplotlib.figure import Figure

    scan = en.scan_alpha([[-3]], alphas=[0.4, 1])
    cycle, fixed = en.plots.alpha_scan(scan, ax=Figure().add_subplot()).lines
    np.testing.assert_allclose(cycle.get_xydata(), [[1, -0.9949], [1, 0.9949]], atol=1e-4)
    np.testing.assert_allclose(fixed.get_xydata(), [[0.4, 0]], atol=1e-9)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("cycle-free w.csv --gain 0", "gain"),
        ("cycle-free w.csv --no-diagonal", "--patterns"),
        ("cycle-free w.csv --out w.csv", "overwrite"),
        ("cycle-free w.csv --plot a.txt", ".png"),
        ("simulate w.csv --scan 5 --alpha 0.5", "--alpha does not apply to --scan"),
        ("simulate w.csv --scan 1:2", "FIRST:LAST:COUNT"),
        ("simulate w.csv --scan 5 --anneal", "choose one"),
        ("simulate w.csv --starts 1,1", "4 units"),
    ],
)
def test_invalid_options_print_a_one_line_error(ergonet, command, message):  # noqa: F811
    status, stdout, error = ergonet(command)
    assert (status, stdout, error.count("\n")) == (1, "", 1) and message in error
