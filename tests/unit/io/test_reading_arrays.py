"""NumPy, MATLAB and Matrix Market files."""

import gzip
import io

import h5py
import numpy as np
import pytest
import scipy.io
from numpy.testing import assert_array_equal
from scipy import sparse

import ergonet as en
from ergonet import read_values

WEIGHTS = np.array([[0, 0, 2], [0.5, 0, 0], [0, -1.5, 3]])
COORDINATE_BANNER = "%%MatrixMarket matrix coordinate "


def save_hdf5_mat(path, variables):
    """Write what MATLAB's ``save -v7.3`` writes."""
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, matrix in variables.items():
            if sparse.issparse(matrix):
                matrix = sparse.csc_array(matrix)
                file[f"{name}/data"] = matrix.data
                file[f"{name}/ir"] = matrix.indices.astype(np.uint64)
                file[f"{name}/jc"] = matrix.indptr.astype(np.uint64)
                file[name].attrs["MATLAB_sparse"] = np.uint64(matrix.shape[0])
            else:
                file[name] = np.atleast_2d(matrix).T
            file[name].attrs["MATLAB_class"] = np.bytes_("double")
    with path.open("r+b") as stream:
        stream.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")


def save_compressed_matrix_market(path, matrix):
    stream = io.BytesIO()
    scipy.io.mmwrite(stream, matrix)
    path.write_bytes(gzip.compress(stream.getvalue()))


ARCHIVE_WRITERS = {
    "w.npz": lambda path, variables: np.savez_compressed(path, **variables),
    "w.mat": scipy.io.savemat,
    "v4.mat": lambda path, variables: scipy.io.savemat(path, variables, format="4"),
    "v73.mat": save_hdf5_mat,
}
WRITERS = {
    name: lambda path, matrix, save=save: save(path, {"W": matrix, "n": 3, "theta": np.ones(3)})
    for name, save in ARCHIVE_WRITERS.items()
} | {"w.mtx": scipy.io.mmwrite, "w.mtx.gz": save_compressed_matrix_market}
DENSE_WRITERS = WRITERS | {"w.npy": np.save}
SPARSE_WRITERS = WRITERS | {"w.npz": sparse.save_npz}
CASES = [(name, save, WEIGHTS) for name, save in DENSE_WRITERS.items()] + [
    (name, save, sparse.csr_array(WEIGHTS)) for name, save in SPARSE_WRITERS.items()
]


@pytest.mark.parametrize(("name", "save", "matrix"), CASES)
def test_every_format_keeps_orientation_and_sparsity(tmp_path, name, save, matrix):
    save(tmp_path / name, matrix)
    weights = en.read_weights(tmp_path / name)
    assert_array_equal(weights.dense(), WEIGHTS)
    assert sparse.issparse(weights.matrix) == sparse.issparse(matrix)


@pytest.mark.parametrize(("name", "save", "matrix"), CASES)
def test_truncated_files_and_other_formats_are_rejected(tmp_path, name, save, matrix):
    path = tmp_path / name
    save(path, matrix)
    original = path.read_bytes()
    for content in (original[:5], original[: len(original) // 3], bytes(range(256))):
        path.write_bytes(content)
        with pytest.raises(en.Error, match=name):
            en.read_weights(path)


@pytest.mark.parametrize("name", ARCHIVE_WRITERS)
def test_several_matrices_need_a_variable(tmp_path, name):
    path = tmp_path / name
    ARCHIVE_WRITERS[name](path, {"J": np.eye(2), "W": WEIGHTS})
    with pytest.raises(en.InputError, match=r"\(J, W\).*variable"):
        en.read_weights(path)
    with pytest.raises(en.InputError, match=r"'X'.*J \(2, 2\), W \(3, 3\)"):
        en.read_weights(path, variable="X")
    assert_array_equal(en.read_network(path, variable="W").weights, WEIGHTS)


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.array([[{}]]), "pickled"),
        (WEIGHTS * 1j, "real"),
        (np.array([["1"]]), "real"),
        (np.ones((2, 3)), "square"),
        (np.full((2, 2), np.nan), "finite"),
    ],
)
def test_invalid_weight_arrays_are_rejected(tmp_path, array, cause):
    np.save(tmp_path / "w.npy", array)
    with pytest.raises(en.InputError, match=f"w.npy: .*{cause}"):
        en.read_weights(tmp_path / "w.npy")


def test_sparse_indices_out_of_range_are_rejected(tmp_path):
    arrays = {"data": [1.0], "indices": [10**6], "indptr": [0, 1, 1]}
    np.savez(tmp_path / "w.npz", format="csc", shape=[2, 2], **arrays)
    with pytest.raises(en.InputError, match="damaged"):
        en.read_weights(tmp_path / "w.npz")


@pytest.mark.parametrize("shape", [(3,), (3, 1), (1, 3)])
def test_values_from_npy(tmp_path, shape):
    np.save(tmp_path / "theta.npy", np.arange(3).reshape(shape))
    assert_array_equal(read_values(tmp_path / "theta.npy"), [0, 1, 2])


@pytest.mark.parametrize("container", [np.array, sparse.coo_array])
@pytest.mark.parametrize("symmetry", ["symmetric", "skew-symmetric"])
def test_matrix_market_triangles_are_completed(tmp_path, container, symmetry):
    matrix = WEIGHTS + WEIGHTS.T if symmetry == "symmetric" else WEIGHTS - WEIGHTS.T
    scipy.io.mmwrite(tmp_path / "w.mtx", container(matrix), symmetry=symmetry)
    assert_array_equal(en.read_weights(tmp_path / "w.mtx").dense(), matrix)


@pytest.mark.parametrize(
    "text",
    [
        COORDINATE_BANNER + "real symmetric\n2 2 3\n1 1 1\n2 1 1\n1 2 1\n",
        COORDINATE_BANNER + "pattern symmetric\n% note\n\n2 2 2\n1 1\n\n1 2",
        COORDINATE_BANNER + "pattern symmetric\r2 2 2\r1 1\r2 1\r",
        "\ufeff"
        + COORDINATE_BANNER.upper()
        + "INTEGER SYMMETRIC\r\n2 2 2\r\n1\t1\t+1\r\n 2 1 1\r\n",
    ],
)
def test_symmetric_matrix_market_files_are_never_doubled(tmp_path, text):
    (tmp_path / "w.txt").write_bytes(text.encode())
    assert_array_equal(en.read_weights(tmp_path / "w.txt").dense(), [[1, 1], [1, 0]])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("real symmetric\n2 2 2\n2 1 1\n1 2 3\n", "from 2 to 1 is 3.0 and back is 1.0"),
        ("real general\n2 2 3\n1 1 1\n2 1 1,500\n2 2 1\n", "line 4"),
        ("real general\n2 2 1\n2 1 1.5D+02\n", "line 3"),
        ("real general\n2 2 2\n1 1 1\n% note\n2 1 nan\n", "line 5"),
        ("real general\n2 2 1\n0 1 1\n", "line 3: .* from 1 to 2"),
        ("real general\n2 2 2\n1 1 1\n", "declares 2 entries"),
        ("real general\n2 3 0\n", "square"),
        ("pattern general\n2 2 1\n1 1 5\n", "line 3"),
        ("complex general\n2 2 1\n1 1 1 1\n", "complex"),
    ],
)
def test_invalid_matrix_market_files_are_rejected(tmp_path, text, cause):
    (tmp_path / "w.mtx").write_text(COORDINATE_BANNER + text)
    with pytest.raises(en.InputError, match=cause):
        en.read_weights(tmp_path / "w.mtx")
