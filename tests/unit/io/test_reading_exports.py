"""Files as NumPy, R, Octave, pandas and networkx write them."""

import gzip

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

import ergonet as en
from reading_support import EDGES, NAMES, assert_reads, parametrize_format_variants

WEIGHTS = np.array([[0, 0, 2], [0.5, 0, 3], [0, -1.25, 0]])
NAMES_FROM_ZERO, NAMES_FROM_ONE = ("0", "1", "2"), ("1", "2", "3")
ENTRIES = "1 0 0.5\n2 1 -1.25\n0 2 2\n1 2 3\n"
ENTRIES_FROM_ONE = "2 1 0.5\n3 2 -1.25\n1 3 2\n2 3 3\n"
OCTAVE = "# Created by Octave 9.2.0\n"
OCTAVE_DENSE = (
    "# name: W\n# type: matrix\n# rows: 3\n# columns: 3\n 0 0 2\n 0.5 0 3\n 0 -1.25 0\n\n\n"
)
OCTAVE_SPARSE = "# name: S\n# type: sparse matrix\n# nnz: 4\n# rows: 3\n# columns: 3\n"
OCTAVE_SPARSE += ENTRIES_FROM_ONE


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("# row col data\n" + ENTRIES, None),
        ("# rows, cols, vals\n" + ENTRIES, None),
        ("Row_Index Column_Index Weight\n" + ENTRIES_FROM_ONE, None),
        ("value,col,row,note\n0.5,0,1,a\n-1.25,1,2,b\n2,2,0,c\n1,2,1,d\n2,2,1,e\n", None),
        ('"","i","j","x"\n"1",2,1,0.5\n"2",3,2,-1.25\n"3",1,3,2\n"4",2,3,3\n', None),
        ("i j x\n1 2 1 0.5\n2 3 2 -1.25\n3 1 3 2\n4 2 3 3\n", None),
        ("% i j v\n" + ENTRIES_FROM_ONE, None),
        ("# post_idx pre_idx weight\n" + ENTRIES, NAMES_FROM_ZERO),
        ("target_index source_index w\n" + ENTRIES, NAMES_FROM_ZERO),
        ("pre_idx,post_idx,nsyn\n0,1,0.5\n1,2,-1.25\n2,0,2\n2,1,3\n", NAMES_FROM_ZERO),
        ("w,pre_idx,post_idx,note\n0.5,0,1,a\n-1.25,1,2,b\n2,2,0,c\n3,2,1,d\n", NAMES_FROM_ZERO),
        ("# row col data\n# saved last night\n\n" + ENTRIES, None),
        ("# target source weight\n# Exported: today\n" + ENTRIES, NAMES_FROM_ZERO),
        ("# rows from experiment\n0 1 0.5\n1 2 -1.25\n2 0 2\n2 1 3\n", NAMES_FROM_ZERO),
        ("from to weight\n1 1 2 0.5\n2 2 3 -1.25\n3 3 1 2\n4 3 2 3\n", NAMES_FROM_ONE),
        ("to from weight\n7 b a 0.5\n2 c b -1.25\n3 a c 2\n4 b c 3\n", NAMES),
        (
            '"from" "to" "w"\n"2" "a" "b" 0.5\n"5" "b" "c" -1.25\n"7" "c" "a" 2\n"9" "c" "b" 3',
            NAMES,
        ),
        ("0,0.0,0.0,2.0\n1,0.5,0.0,3.0\n2,0.0,-1.25,0.0\n", NAMES_FROM_ZERO),
        ('"1" 0 0 2\n"2" 0.5 0 3\n"3" 0 -1.25 0\n', NAMES_FROM_ONE),
        ("0,a,b,0.5\n1,b,c,-1.25\n2,c,a,2\n3,c,b,3\n", NAMES),
        (OCTAVE + OCTAVE_DENSE, None),
        (OCTAVE + OCTAVE_SPARSE, None),
        (OCTAVE_SPARSE, None),
        ("# name: ring\n# type: directed\na b 0.5\nb c -1.25\nc a 2\nc b 3\n", NAMES),
    ],
)
def test_exports_of_one_matrix(write, text, names):
    assert_reads(write(text, "w.txt"), WEIGHTS, names)


@parametrize_format_variants
def test_format_variants_do_not_change_coordinates(write, apply_variant):
    assert_reads(
        write(apply_variant(("row col value\n" + ENTRIES).replace(" ", ","))), WEIGHTS, None
    )


@pytest.mark.parametrize("size", [2, 3, 4, 5, 60])
def test_random_matrices_from_each_writer(tmp_path, size):
    rng, path = np.random.default_rng(size), tmp_path / "w.txt"
    matrix = rng.normal(size=(size, size)) * (rng.random((size, size)) < 0.4)
    matrix[0, -1] = 1.5
    entries = sparse.coo_array(matrix)
    table = np.column_stack([entries.row, entries.col, entries.data])
    np.savetxt(path, table, header="row col data")
    for layout in ("auto", "edges", "matrix"):
        assert_reads(path, matrix, None, layout=layout)
    pd.DataFrame(matrix).to_csv(path, header=False)
    assert_array_equal(en.read_weights(path).dense(), matrix)
    graph = nx.DiGraph(matrix.T)
    nx.write_adjlist(graph, path)
    assert_array_equal(en.read_weights(path).dense(), matrix != 0)
    for unit in range(size):  # an edge list has no other way to name a unit without edges
        graph.add_edge(unit, unit, weight=matrix[unit, unit])
    for delimiter in " ,\t":
        nx.write_edgelist(graph, path, delimiter=delimiter)
        assert_array_equal(en.read_weights(path).dense(), matrix)


def test_coordinates_keep_units_without_entries(write):
    assert_reads(write("row col\n0 2\n2 2\n"), [[0, 0, 1], [0, 0, 0], [0, 0, 1]], None)
    with pytest.raises(en.TooLarge, match="units"):
        en.read_weights(write("row col data\n0 9000000000 1\n"))


def test_three_edges_under_a_header_are_not_a_matrix(write):
    expected = [[0, 0, 0], [1, 0, 0], [2, 0, 0]]
    assert_reads(
        write("# post_idx pre_idx weight\n0 1 0\n1 0 1\n2 0 2\n"), expected, NAMES_FROM_ZERO
    )


@pytest.mark.parametrize(
    "comment", ["rows=target, cols=source", "target by source", "row i, column j", "W[i, j]"]
)
def test_a_comment_on_the_convention_leaves_a_matrix_unchanged(write, comment):
    for matrix in ([[0, 1], [2, 0]], [[0, 1, 1], [2, 0, 1], [1, 3, 0]]):
        rows = "\n".join(" ".join(map(str, row)) for row in matrix)
        assert_reads(write(f"# {comment}\n{rows}"), matrix, None)


def test_indices_i_and_j_are_read_where_their_order_is_unambiguous(write):
    path = write("i j w\n" + ENTRIES)
    assert_reads(path, WEIGHTS.T, NAMES_FROM_ZERO, layout="edges")
    assert_reads(
        write("i j\n0 1\n1 2\n2 2\n"),
        [[0, 1, 0], [1, 0, 1], [0, 1, 1]],
        NAMES_FROM_ZERO,
        undirected=True,
    )
    assert_reads(write("# i j w\n0 1 2\n1 0 2\n"), [[0, 2], [2, 0]], ("0", "1"))
    assert_reads(write("i,j,w\na,b,2\n"), [[0, 0], [2, 0]], ("a", "b"))


def test_small_tables_whose_first_column_is_an_index_range(write):
    assert_reads(write("0,1,0.5\n1,0,2\n"), [[0, 2], [0.5, 0]], ("0", "1"))
    assert_reads(write("0,0,1\n1,1,0\n"), [[0, 1], [1, 0]], ("0", "1"))
    assert_reads(
        write("0,1,1,2\n1,1,2,3\n2,2,0,1\n"),
        [[1, 1, 2], [1, 2, 3], [2, 0, 1]],
        NAMES_FROM_ZERO,
        layout="matrix",
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("i j w\n" + ENTRIES, "'i' and 'j' above the data"),
        ('"","i","j"\n"1",2,1\n"2",3,2\n"3",1,3\n', "'i' and 'j' above the data"),
        ("# entries: (row, col, value), from 0\n" + ENTRIES, "'row' and 'col' above the data"),
        ("# bodyId_post bodyId_pre weight\n" + ENTRIES, "order of the columns"),
        ("# post_idx pre_idx weight (nS)\n" + ENTRIES, "order of the columns"),
        ("post_idx,pre_idx,weight\n1,0,\n2,1,\n0,2,\n", "cell is empty"),
        ("# weight bodyId_pre bodyId_post\n1 0 1\n2 1 0\n", "order of the columns"),
        ("row col data\n" + ENTRIES + "1.5 0 1\n", "line 6: row and column indices"),
        ("row col data\n" + ENTRIES + "-1 0 1\n", "line 6: row and column indices"),
        ("row col real imag\n0 1 2 3\n", "'real' holds numbers"),
        ("from to\n1 1 2\n2 2 3\n3 3 1\n4 3 2\n", "names 2 of 3 columns"),
        ("source,target,weight\n1,2,0,5\n2,3,1,5\n", "too many cells"),
        ("0,0,1,0.5\n1,1,2,-1.25\n2,2,0,2.0\n3,2,1,3.0\n", "edge list with row numbers"),
        ("0,0,1,0.5\n1,1,2,-1.25\n2,2,0,2.0\n", "edge list with row numbers"),
        ("tf gene effect\n1 1 2 5\n2 2 3 1\n3 3 1 2\n4 3 2 3\n", "edge list with row numbers"),
        ("0 1 {'score': 0.5}\n", "'score' holds numbers"),
        ("0 1 {'weight': 2, 'sign': -1}\n", "line 1: '-1' says that the edge inhibits"),
        ("0 1 {'weight': 2}\n1 0 {'weight': 1+1}\n", "line 2"),
        ("0 1 {'weight': 2}\n1 0 {'weight': float('2')}\n", "line 2: cannot parse"),
        ("0 1 {'weight': 2}\n1 0 3\n", "line 2: expected networkx's form"),
        ("left eye b {}\n", "names contain spaces"),
        ("a,RIM,1\nRIM.,a,2\n", "'RIM' and 'RIM.' differ only in a final period"),
        ("A, !C\nB, A\nC, B\n", "Boolean rules"),
        ("targets, factors\nA, C\nB, A\nC, B\n", "Boolean rules"),
        ("# model\nA, B | C\nB, A & C\nC, B\n", "Boolean rules"),
        (OCTAVE + OCTAVE_DENSE + OCTAVE_SPARSE, r"several square matrices \(W, S\)"),
        (OCTAVE + OCTAVE_SPARSE.replace("nnz: 4", "nnz: 5"), "5 lines of data, but has 4"),
        (OCTAVE + OCTAVE_SPARSE.replace("3 2 -", "4 2 -"), "line 8: units are numbered"),
        (OCTAVE + OCTAVE_DENSE.replace("0.5", "NaN"), "line 7, column 1"),
        (OCTAVE + OCTAVE_DENSE.replace("matrix", "complex matrix"), "Octave complex matrix"),
        (OCTAVE + OCTAVE_DENSE.replace("rows: 3", "rows: x"), "non-negative integer"),
    ],
)
def test_ambiguous_and_invalid_exports_are_rejected(write, text, cause):
    with pytest.raises(en.InputError, match=cause):
        en.read_weights(write(text))


def test_formats_are_detected_by_their_suffix(write):
    for name, cause in [("m.bnet", "bnet"), ("m.BNET.gz", "bnet"), ("m.sif", "SIF")]:
        with pytest.raises(en.InputError, match=f"{cause}.* not read"):
            en.read_weights(write("A, C\nB, A\nC, B\n", name))
    ring = np.roll(np.eye(4), 1, axis=0) + np.roll(np.eye(4), 2, axis=0)
    text = b"0 1 2\n1 2 3\n2 3 0\n3 0 1\n"
    for path in (write(text, "ring.adjlist"), write(gzip.compress(text), "ring.adjlist.gz")):
        assert_reads(path, ring, (*NAMES_FROM_ZERO, "3"))
    with pytest.raises(en.InputError, match="multiline"):
        en.read_weights(write("0 1\n1 {}\n1 0\n", "g.adjlist"))
    assert_reads(write("source,target\na,R&D\n"), [[0, 0], [1, 0]], ("a", "R&D"))


def test_octave_variables_and_types(write):
    other_variables = (
        "# name: n\n# type: scalar\n3\n\n# name: s\n# type: string\n# elements: 1\n# length: 1\nx\n"
    )
    assert_reads(write(OCTAVE + other_variables + OCTAVE_DENSE, "w.mat"), WEIGHTS, None)
    assert_reads(write((OCTAVE + OCTAVE_DENSE).replace("\n", "\r\n"), "w.mat"), WEIGHTS, None)
    two_matrices = OCTAVE + OCTAVE_DENSE.replace("0.5", "9") + OCTAVE_SPARSE
    assert_reads(write(two_matrices, "w.mat"), WEIGHTS, None, variable="S")
    for text, expected in [
        ("bool matrix\n# ndims: 2\n 2 2\n 0\n 1\n 0\n 0\n", [[0, 0], [1, 0]]),
        ("diagonal matrix\n# rows: 2\n# columns: 2\n3\n4\n", [[3, 0], [0, 4]]),
        ("sparse matrix\n# nnz: 0\n# rows: 2\n# columns: 2\n", np.zeros((2, 2))),
    ]:
        assert_reads(write(f"{OCTAVE}# name: A\n# type: {text}", "w.mat"), expected, None)


def test_networkx_attributes_follow_the_rules_of_columns(write):
    text = (
        "a b {'Weight': np.float64(0.5), 'note': 'x, y: {z}', 'at': (1, 2)}\nb a {'Weight': -2}\n"
    )
    assert_reads(write(text), [[0, -2], [0.5, 0]], ("a", "b"))
    assert_reads(write("a b {}\nb a {'weight': -2}\n"), [[0, -2], [1, 0]], ("a", "b"))
    assert_reads(write("a b {}\n"), [[0, 0], [1, 0]], ("a", "b"))


@pytest.mark.parametrize(
    "text",
    [
        "# c b a\n0.5 -1 2\n",
        "# c b a\n# Exported: today\n\n0.5 -1 2\n",
        '"x" \n"c" 0.5\n"b" -1\n"a" 2\n',
        "# C,B,A\n0.5,-1,2\n",
        "# c b a\n0.5\n-1\n2\n",
        '"x"\n"c" 0.5\n"b" -1\n"a" 2\n',
        '"h"\n"c" 0.5\n"b" -1\n"a" 2\n',
        "x\nc 0.5\nb -1\na 2\n",
        "x\n1 2\n2 -1\n3 0.5\n",
        "# my fitted thresholds\n2 -1 0.5\n",
        "# a first guess\n2\n-1\n0.5\n",
        "# 2.5 -1 0\n2 -1 0.5\n",
    ],
)
def test_thresholds_from_numpy_and_r(write, text):
    path, expected = write(text, "theta.txt"), {"a": 2, "b": -1, "c": 0.5}
    networks = [
        en.read_network(write(EDGES), thresholds=path),
        en.Network(WEIGHTS, en.read_values(path), names=NAMES),
    ]
    for network in networks:
        assert dict(zip(network.names, network.thresholds, strict=True)) == expected


def test_a_comment_with_a_misspelt_name_is_rejected(write):
    path = write("# c b x\n1 -1 1\n", "values.txt")
    with pytest.raises(en.InputError, match=r"'x'.*'a'"):
        en.Network(WEIGHTS, en.read_values(path), names=NAMES)
    with pytest.raises(en.InputError, match=r"'x'.*'a'"):
        en.read_patterns(path, NAMES)
    assert en.read_patterns(write("# 1 0 1\n1 1 0\n"), NAMES_FROM_ZERO).tolist() == [[1, 1, -1]]
    assert en.read_patterns(write("# pattern 1\n1 -1\n"), ("0", "1")).tolist() == [[1, -1]]


def test_names_that_differ_only_in_case_need_confirmation(write):
    path = write("source,target,weight\nAVAL,RIM,0.5\nRIM,aval,2\n")
    with pytest.raises(en.InputError, match=r"'AVAL' and 'aval'.*case_sensitive"):
        en.read_weights(path)
    names = "AVAL", "RIM", "aval"
    assert_reads(path, [[0, 0, 0], [0.5, 0, 0], [0, 2, 0]], names, case_sensitive=True)
    assert (
        en.read_network(path, thresholds=write("AVAL 0\nRIM 0\naval 0\n", "t.txt")).names == names
    )
    with pytest.raises(en.InputError, match="case_sensitive"):
        en.read_network(path, thresholds=write("AVAL 0\nRIM 0\n", "t.txt"))
