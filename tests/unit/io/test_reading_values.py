"""Text tables of values, patterns and initial states."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ergonet as en
from ergonet import read_values
from reading_support import EDGES, LABELLED, MATRIX, NAMES, WEIGHTS, parametrize_format_variants


@parametrize_format_variants
@pytest.mark.parametrize("header", ["", "unit,threshold\n"])
def test_format_variants_do_not_change_named_values(write, apply_variant, header):
    values = read_values(write(apply_variant(header + "b,0.5\nNA,-1\na,2\n")))
    assert list(values.items()) == [("b", 0.5), ("NA", -1), ("a", 2)]


@pytest.mark.parametrize(
    "text",
    [
        ",0\n0,0.5\n1,-1\n2,2\n",
        '"","x"\n"1",0.5\n"2",-1\n"3",2\n',
        "θ\n0,5\n-1,0\n2\n",
        "0.5 -1 2",
        "0.5,-1,2,",
        "0,5;-1;2",
        "0.5\n-1\n2\n",
        "Run 3\ntheta\n0,5\n−1\n2\n",
    ],
)
def test_values_in_a_row_or_a_column(write, text):
    assert_array_equal(read_values(write(text)), [0.5, -1, 2])


@pytest.mark.parametrize(
    "text",
    [
        "a,b\n1,2.5",
        ",0\na,1\nb,2.5",
        ",name,beta\n0,a,1\n1,b,2.5",
        ",a,b\n0,1,2.5",
        "beta,name\n1,a\n2.5,b",
        "name,beta,note\na,1,x\nb,2.5,",
    ],
)
def test_values_with_names(write, text):
    assert read_values(write(text)) == {"a": 1, "b": 2.5}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("0,5\n1,5\n", "line 1: '0,5' may be one number"),
        ("x\n0,5\n1,25\n", "line 2: '0,5' may be one number"),
        ("a 1\na 2\n", "named 'a'"),
        ("a,\nb,1\nc,2\n", "line 1"),
        ("a,NA\nb,1\nc,2\n", "line 1"),
        ("name,beta\na,high\nb,1\nc,2\n", "line 2"),
        ("beta\nabout 1\n1\n2\n", "line 2"),
        ("a,1\nb,2.5\nTotal,3.5\n", "line 3 is the sum"),
        ("name,beta,alpha\na,1,1\nb,2,1\n", "2 by 3"),
        ("nan\n1\n2\n", "line 1"),
        ("0.5x\n1\n2\n", "line 1"),
        ('theta\n1\n""\n2\n', "line 3"),
        (MATRIX, "3 by 3"),
    ],
)
def test_invalid_values_are_rejected(write, text, cause):
    with pytest.raises(en.InputError, match=cause):
        read_values(write(text))


def test_named_thresholds_order_the_units_and_add_isolated_ones(write):
    network = en.read_network(
        write(EDGES),
        thresholds=write("c 3\nlone 4\nb 2\na 1\n", "nodes.txt"),
        beta=str(write("a 1\nb 2\nc 3\nlone 0\n", "beta.txt")),
        alpha=write("1 1 0.5 1", "alpha.txt"),
        coding="01",
    )
    assert (network.names, network.coding) == (("c", "lone", "b", "a"), "01")
    assert_array_equal(network.weights, np.pad(WEIGHTS, (0, 1))[np.ix_([2, 3, 1, 0], [2, 3, 1, 0])])
    assert_array_equal(network.thresholds, [3, 4, 2, 1])
    assert_array_equal(network.beta, [3, 0, 2, 1])
    assert_array_equal(network.alpha, [1, 1, 0.5, 1])


def test_a_matrix_keeps_its_unit_order(write):
    network = en.read_network(write(LABELLED), thresholds=write("c 3\nb 2\na 1\n", "nodes.txt"))
    assert_array_equal(network.thresholds, [1, 2, 3])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a 1\nb 2\n", "line 2: .* unit 'c'"),
        ("1\n2\n", "nodes.txt: .* length 2"),
        ("0\n1\n2\n3\n", "pandas"),
    ],
)
def test_mismatched_thresholds_are_rejected(write, text, cause):
    with pytest.raises(en.InputError, match=cause):
        en.read_network(write(EDGES), thresholds=write(text, "nodes.txt"))


@pytest.mark.parametrize("read", [en.read_patterns, en.read_states])
def test_labels_headers_and_totals_are_not_read_as_states(write, read):
    for text in ("1.0,-1.0,1.0\n", ",0,1,2\n0,1,-1,1\n", "# c a b\n1 1 -1\n", "Run 1,1,-1,1\n"):
        assert read(write(text), NAMES).tolist() == [[1, -1, 1]]
    with pytest.raises(en.InputError, match="line 4 is the sum"):
        read(write("p,1,1\nq,-1,1\nr,1,-1\nTotal,1,1\n"))


def test_a_header_of_patterns_may_have_special_characters(write):
    assert en.read_patterns(write("name;Ä;=1+1;<b>\nm1;1;0;1\n")).tolist() == [[1, -1, 1]]


def test_a_pattern_may_exceed_the_csv_field_size_limit(write):
    assert en.read_patterns(write("+-" * 10**5)).shape == (1, 2 * 10**5)
