"""Text tables: matrices and edge lists in their common format variants."""

import gzip
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

import ergonet as en
from ergonet import read_values
from ergonet.io import input_files
from reading_support import (
    EDGES,
    EDGES_WITH_HEADER,
    LABELLED,
    MATRIX,
    NAMES,
    WEIGHTS,
    assert_reads,
    parametrize_format_variants,
)


@parametrize_format_variants
@pytest.mark.parametrize("text", [EDGES, EDGES_WITH_HEADER, LABELLED, "a,b,c\n" + MATRIX, MATRIX])
def test_format_variants_do_not_change_the_weights(write, apply_variant, text):
    assert_reads(write(apply_variant(text)), WEIGHTS, None if text == MATRIX else NAMES)


@pytest.mark.parametrize(
    "text",
    [
        "WEIGHT,Type,To,From\n0.5,x,b,a\n-1.5,,c,b\n2,y,a,c\n",
        ",source,target,weight\n0,a,b,0.5\n1,b,c,-1.5\n2,c,a,2\n",
        "0,1,2\n" + EDGES,
        ",0,1,2\n0,a,b,0.5\n1,b,c,-1.5\n2,c,a,2\n",
        ",Unnamed: 0,tf,gene,effect\n0,4,a,b,0.5\n1,7,b,c,-1.5\n2,9,c,a,2\n",
        '"from" "to" "w"\n"1" "a" "b" 0.5\n"2" "b" "c" -1.5\n"3" "c" "a" 2\n',
        ",unit,a,b,c\n0,a,0,0,2\n1,b,0.5,0,0\n2,c,0,-1.5,0\n",
        "Neuron 1,Neuron 2,Nbr\n" + EDGES,
        "pre_id,post_id,Strength (nS)\n" + EDGES,
        "# target source weight\nb a 0.5\nc b -1.5\na c 2\n",
        "Edges from run 3 to run 4\n" + EDGES_WITH_HEADER.replace(",", " "),
        "# source -> target\n" + EDGES,
        "# columns: source target\n" + EDGES.replace(",", " "),
        "note weight target source\nx 0.5 b a\ny -1.5 c b\nz 2 a c\n",
        "a b 0.5 x\nb c -1.5 y\nc a 2 x\n",
        "a\t\tb\t0.5\nb\tc\t-1.5\nc a\t2\n",
        "source,target,weight,note\na,b,0.5,x;y\nb,c,-1.5,x;y\nc,a,2,x;y\n",
        "a,b,0.25\nb,c,-1.5\nc,a,2\na,b,0.25\n",
        "unit,c,a,b\na,2,0,0\nb,0,0.5,0\nc,0,0,-1.5\n",
        '"a" "b" "c"\n"a" 0 0 2\n"b" 0.5 0 0\n"c" 0 -1.5 0\n',
        '"","a","b","c"\n"1",0,0,2\n"2",0.5,0,0\n"3",0,-1.5,0\n',
        ",A,B,C" + LABELLED[6:],
        "a,0,0,2\nb,0.5,0,0\nc,0,-1.5,0\n",
    ],
)
def test_equivalent_layouts_give_the_same_network(write, text):
    assert_reads(write(text), WEIGHTS, NAMES)


@pytest.mark.parametrize("index", [True, False])
@pytest.mark.parametrize("labels", [None, NAMES, ("NA", "nan", "x"), ("pre", "post", "w")])
def test_matrices_from_pandas(tmp_path, index, labels):
    pd.DataFrame(WEIGHTS, labels, labels).to_csv(tmp_path / "w.csv", index=index)
    layout = "matrix" if labels and "pre" in labels and not index else "auto"
    assert_reads(tmp_path / "w.csv", WEIGHTS, labels or ("0", "1", "2"), layout=layout)


def test_edge_lists_stay_sparse_and_may_be_compressed(write):
    weights = en.read_weights(write(gzip.compress(EDGES.encode()), "net.csv.gz"))
    assert sparse.issparse(weights.matrix)
    assert_array_equal(weights.dense(), WEIGHTS)


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("NA,nan\nnan,x\n", ("NA", "nan", "x")),
        ("node1,node2\nz,y\ny,x\n", ("z", "y", "x")),
        ("node1,node2\nnode2,node3\n", ("node1", "node2", "node3")),
        ("=1+1,<b>\n<b>,@x\n", ("=1+1", "<b>", "@x")),
        (",tf,gene\n0,z,y\n1,y,x\n", ("z", "y", "x")),
        ("1,2,1\n2,9007199254740993,1\n", ("1", "2", "9007199254740993")),
        ("1 b\nb a\n", ("1", "b", "a")),
        ('é 1,"x, y"\n"x, y",e\u0301\n', ("é 1", "x, y", "é")),
    ],
)
def test_names_are_preserved_in_order_of_appearance(write, text, names):
    assert_reads(write(text), np.eye(3, k=-1), names)


@pytest.mark.parametrize("header", ["", "u v\n", "Edges\n"])
def test_numbered_units_are_in_numeric_order_without_filling_gaps(write, header):
    assert_reads(write(header + "10 200\n9 10\n09 200\n"), np.tri(3, k=-1), ("9", "10", "200"))


def test_unit_numbers_saved_as_floats(tmp_path):
    np.savetxt(tmp_path / "e.txt", [[3, 1, 2], [1, 2, 0.5], [2, 3, -1], [2, 3, -0.5]])
    assert_reads(tmp_path / "e.txt", WEIGHTS, ("1", "2", "3"))


def test_an_ambiguous_table_requires_a_layout(write):
    path = write("0 1 0.5\n1 2 -1.5\n2 0 2\n")
    with pytest.raises(en.InputError, match="layout"):
        en.read_weights(path)
    assert_reads(path, WEIGHTS, ("0", "1", "2"), layout="edges")
    assert_reads(path, np.loadtxt(path), None, layout="matrix")
    assert_reads(write("0 1 1\n1 0 1\n1 1 0\n"), 1 - np.eye(3), None)


@pytest.mark.parametrize("text", ["2 1 0\n1 2 1\n0 1 2\n", "1 1\n1 1\n", "1 1 1\n1 1 2\n1 2 1\n"])
def test_a_zero_weight_or_a_repeated_pair_makes_a_small_square_a_matrix(write, text):
    assert_reads(write(text), np.loadtxt(write(text)), None)


def test_thresholds_distinguish_an_isolated_first_edge_from_a_header(write):
    network = en.read_network(
        write("a b\nc d\n"), thresholds=write("a 0\nb 0\nc 0\nd 0\n", "t.txt")
    )
    assert_array_equal(np.argwhere(network.weights), [[1, 0], [3, 2]])


def test_names_match_across_files_in_any_case_and_unicode_normalization(write):
    edges, names = write("é,Öl,1\nÖl,b,2\n"), ["e\u0301", "O\u0308l", "b"]
    thresholds = write("B,E\u0301,ÖL\n3,1,2\n", "t.csv")
    network = en.read_network(edges, thresholds=thresholds)
    assert dict(zip(network.names, network.thresholds, strict=True)) == {"é": 1, "Öl": 2, "b": 3}
    network = en.read_network(write(MATRIX), thresholds=thresholds, names=names)
    assert_array_equal(network.thresholds, [1, 2, 3])
    assert_array_equal(en.read_states(thresholds, names), [[1, 2, 3]])


@pytest.mark.parametrize(
    ("irregular_row", "expected"),
    [
        ("7,8,0.25,", ("7", "8")),
        ('7, "8",0.25', ("7", "8")),
        ("7,x,0.25", ("7", "x")),
        ("-7,8.5,0.25", ("-7", "8.5")),
        ("nan,8,0.25", ("nan", "8")),
        ("7,8", "line 152: a cell"),
        ("7,8,0,25", "line 152"),
        ("7,8,inf", "line 152, column 3"),
        ('7,"8,1', "line 152: a quotation"),
    ],
)
def test_an_irregular_row_outside_the_head_and_tail_is_detected(write, irregular_row, expected):
    rows = [f"{unit},{unit},1.5" for unit in range(300)]
    path = write("\n".join([*rows[:151], irregular_row, *rows[151:]]))
    if isinstance(expected, str):
        with pytest.raises(en.InputError, match=expected):
            en.read_weights(path)
    else:
        weights = en.read_weights(path)
        source, target = map(weights.names.index, expected)
        assert (weights.matrix[target, source], weights.matrix.sum()) == (0.25, 450.25)


def test_columns_consistent_with_the_weights_and_their_order_are_accepted(write):
    assert_reads(write("bodyId_pre,bodyId_post,weight\n" + EDGES), WEIGHTS, NAMES)
    text = "source,target,weight,sign,target_type\na,b,.5,1,inhibitory\nb,c,-1.5,-1,\nc,a,2,+,\n"
    assert_reads(write(text), WEIGHTS, NAMES)
    typed_edges = write("source,target,type\na,b,inhibitory\nb,a,excitatory\n")
    assert_reads(typed_edges, [[0, 0], [1, 0]], ("a", "b"), edge_type="inhibitory")


def test_undirected_weights_are_never_doubled(write):
    expected = [[3, 1, 0], [1, 0, 2], [0, 2, 0]]
    assert_reads(write("a a 3\na b 1\nb a 1\nb c 2\n"), expected, NAMES, undirected=True)
    assert_reads(write("3 1 0\n0 0 2\n0 0 0\n"), expected, None, layout="matrix", undirected=True)
    gephi = "Source,Target,Type\na,b,Undirected\nb,c,Directed\n"
    assert_reads(write(gephi), [[0, 1, 0], [1, 0, 0], [0, 1, 0]], NAMES)
    with pytest.raises(en.InputError, match=r"from b to a is 2\.0 and back is 1\.0"):
        en.read_weights(write("a b 1\nb a 2\n"), undirected=True)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "empty"),
        ("# nothing\n\n", "no data"),
        ("source,target\n", "no data"),
        ("é,b,1\n".encode("latin-1"), "UTF-8"),
        (EDGES.encode("utf-16-le"), "UTF-8"),
        (EDGES_WITH_HEADER + "\na,c,\n", "line 6, column 3: the cell is empty"),
        (EDGES_WITH_HEADER + "a,,1\n", "line 5, column 2"),
        (EDGES_WITH_HEADER + "a,c,0,5\n", "line 5: too many cells"),
        (EDGES_WITH_HEADER + EDGES_WITH_HEADER, "line 5 repeats the header"),
        (EDGES + EDGES_WITH_HEADER, "line 1 looks like an edge"),
        (EDGES + "a,c,NaN\n", "line 4, column 3: 'NaN'"),
        (EDGES + "a,c,1e999\n", "line 4"),
        (EDGES + "a,c,1_0\n", "line 4"),
        (EDGES + "a,c\n", "line 4"),
        ('"' + EDGES, "line 1: a quotation mark"),
        *[(f"x,y,{weight}\n" + EDGES, "line 1") for weight in ("", "NA", "1O", "#DIV/0!")],
        ("a,c,oops\n" + EDGES, "line 1"),
        ("a,b,0,5\nb,c,1,5\n", "several columns"),
        ("a\tb 1\nb\tc 2\n", "mix separators"),
        ("a\tb\t1,500\nb\tc\t2\n", "line 1, column 3: the comma"),
        ("a;b;1,5\nb;c;2.500\n", "the comma"),
        ("source,target,year\na,b,2001\n", "'year' holds numbers"),
        ("source,target,weight,Weight\na,b,1,2\n", "keep one"),
        ("target,tf,weight\n" + EDGES, "order of the columns"),
        ("# target source weight (nS)\n" + EDGES, "order of the columns"),
        ("target,tf\na,b\nb,c\n", "order of the columns"),
        ("tf,gene\na,b\nb,c\n", "line 1: 'tf' and 'gene' occur nowhere else"),
        ("a,b\nc,d\n1,2\n2,3\n3,1\n", "line 1: 'a' and 'b' occur nowhere else"),
        ("id,i,j\n1,1,2\n2,2,3\n", "order of the columns"),
        ("c,a,2\n,source,target,weight\n0,a,b,1\n", "line 1 looks like an edge"),
        ("w,i,j\n1,1,2\n1,2,3\n", "order of the columns"),
        ("0,1,2\n" + "1,2,0.5\n" * 4, "header that pandas"),
        ("0,1\n0,2\n1,0\n", "2 by 2 matrix or an edge list"),
        ("1 2\n2 1\n", "2 by 2 matrix or an edge list"),
        ("4 3\n1 2\n1 3\n2 3\n", 'line 1 may be an edge or count .* "gset"'),
        ("3 3 1\n1 2 0.5\n", "Matrix Market"),
        ("a,#2,1\n#2,a,1\n", "'#2' would make a line"),
        ("a,b,1\nａ,c,1\n", "look alike"),
        (EDGES + 'a,c,"1', "line 4: a quotation mark"),
        ("0,nan\nnan,0\n", "line 1, column 2"),
        ("0,0,2\n0.5,,0\n0,-1.5,0\n", "line 2, column 2: the cell is empty"),
        ("0,0,2\n0.5,0\n0,-1.5,0\n", "line 2"),
        ("0,0,2\n#N/A,0,0\n0,-1.5,0\n", "line 2"),
        ("0,0,2\n0.5,0,0\n", "square"),
        ("a 0\nb 1\nc 0\n", "square"),
        (LABELLED.replace("c\n", "d\n"), "labels"),
        (LABELLED.replace(",a,b,c", "c,b"), "line 1"),
        (LABELLED.replace("c", "b"), "named 'b'"),
        ("from/to" + LABELLED, "transpose"),
        ("source → target" + LABELLED, "transpose"),
        (",c,b,a\nunits,,,\n" + LABELLED[7:], "line 2 stands between"),
        ("0 1.5; 2 0\n", "several numbers"),
        *[
            (f"{endpoints},weight\n" + EDGES, "order of the columns")
            for endpoints in ("bodyId_post,bodyId_pre", "target_name,source_name", "row,col")
        ],
        ("source,target,weight,sign\na,b,3,1\nb,a,2,-1\n", "line 3: '-1' says that the edge inh"),
        ("source,target,effect\na,b,+\nb,a,-\n", "line 3: '-' says"),
        ("tf,gene,score,Mode\na,b,1,Repression\n", "line 2: 'Repression' says"),
        ("source,target,size\na,b,0.5 mV\nb,a,20%\n", "'size' holds numbers"),
    ],
)
def test_invalid_tables_are_rejected_with_their_cause(write, text, cause):
    path = write(text)
    with pytest.raises(en.InputError, match=cause) as error:
        en.read_weights(path)
    assert str(error.value).startswith(str(path))


@pytest.mark.parametrize("read", [en.read_weights, en.read_network, read_values])
def test_paths_that_are_not_files_are_rejected(tmp_path, read):
    for path, cause in [(tmp_path, "directory"), (tmp_path / "x", "x: No such"), (3, "path")]:
        with pytest.raises(en.InputError, match=cause):
            read(path)


def test_text_over_the_limit_is_rejected_during_decompression(write, monkeypatch):
    monkeypatch.setattr(input_files, "MAX_TEXT_BYTES", 1000)
    with pytest.raises(en.TooLarge, match="limited"):
        en.read_weights(write(gzip.compress(b"a b\n" * 1000), "net.txt.gz"))


def test_reading_a_text_matrix_imports_no_large_library(write):
    script = (
        f"import sys, ergonet; ergonet.read_weights({str(write(LABELLED))!r});"
        "assert not {'pandas', 'scipy', 'h5py', 'openpyxl'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
