"""Pivot tables and graphs follow the rules of edge lists in files."""

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ergonet as en
from reading_support import NAMES, WEIGHTS

EDGES = [("a", "b", 0.5), ("b", "c", -1.5), ("c", "a", 2)]


def build_graph(**attributes):
    graph = nx.DiGraph()
    for index, (source, target, _) in enumerate(EDGES):
        values = {key: column[index] for key, column in attributes.items()}
        graph.add_edge(source, target, **{key: v for key, v in values.items() if v is not None})
    return graph


@pytest.mark.parametrize(
    "endpoints", [("source", "target"), ("From", "To"), ("bodyId_pre", "bodyId_post")]
)
def test_a_pivot_table_is_oriented_by_its_axis_names(endpoints):
    edges = pd.DataFrame(EDGES, columns=[*endpoints, "weight"])
    for index, columns in (endpoints, endpoints[::-1]):
        pivot = edges.pivot(index=index, columns=columns, values="weight")
        network = en.Network(pivot.fillna(0))
        assert_array_equal(network.weights, WEIGHTS)
        assert network.names == NAMES
        with pytest.raises(en.InputError, match=r"NaN in row 'a' and column 'a'.*fillna"):
            en.Network(pivot)


def test_a_pivot_table_may_omit_units_from_either_axis():
    edges = pd.DataFrame([(1, 0, 3), (2, 1, 4)], columns=["source", "target", "weight"])
    pivot = edges.pivot_table("weight", "source", "target", aggfunc="sum", fill_value=0)
    assert_array_equal(en.Network(pivot).weights, [[0, 3, 0], [0, 0, 4], [0, 0, 0]])
    assert_allclose(en.simulate(pivot, starts=[1, 1, 0], steps=1).final, [np.tanh([3, 0, 0])])


def test_frames_that_may_be_transposed_or_are_edge_lists_are_rejected(tmp_path):
    frame = pd.DataFrame(WEIGHTS, NAMES, NAMES)
    assert_array_equal(en.Network(frame.rename_axis("target")).weights, WEIGHTS)
    for label in ("source", "from/to", "bodyId_pre"):
        frame.rename_axis(label).to_csv(tmp_path / "w.csv")
        with pytest.raises(en.InputError, match="rows are sources"):
            en.read_weights(tmp_path / "w.csv")
        with pytest.raises(en.InputError, match="rows are sources"):
            en.Network(frame.rename_axis(label))
    with pytest.raises(en.InputError, match="rows are sources"):
        en.Network(frame.rename_axis(columns="target"))
    with pytest.raises(en.InputError, match="edge list"):
        en.Network(pd.DataFrame([[0, 1, 2], [1, 2, 3], [2, 0, 4]], columns=["from", "to", "w"]))


@pytest.mark.parametrize("key", ["weight", "Weight", "w", "sign", "Strength (nS)", "edge_weight"])
def test_edge_attributes_give_the_weights_as_columns_do(write, key):
    graph = build_graph(**{key: [0.5, -1.5, 2]}, id=[7, 8, 9], colour=["red", "blue", "red"])
    assert_array_equal(en.Network(graph).weights, WEIGHTS)
    path = write(nx.to_pandas_edgelist(graph).to_csv(index=False))
    assert_array_equal(en.read_weights(path).dense(), WEIGHTS)
    assert_array_equal(en.Network(graph.to_undirected()).weights, WEIGHTS + WEIGHTS.T)
    doubled = nx.MultiDiGraph(2 * list(graph.edges(data=True)))
    assert_array_equal(en.Network(doubled).weights, 2 * WEIGHTS)


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"weight": [1, 2, 3], "W": [1, 2, 4]}, "mean the same"),
        ({"score": [0.5, 1, 2]}, "'score' holds numbers"),
        ({"score": ["0.5", "1", "2"]}, "'score' holds numbers"),
        ({"weight": [1, 2, 3], "sign": [1, -1, 1]}, "says that the edge inhibits"),
        ({"type": ["excitatory", "inhibitory", "excitatory"]}, "says that the edge inhibits"),
        ({"sign": ["+", "-", "+"]}, "number"),
        ({"w": [1, None, 3]}, "lacks the attribute 'w'|cell is empty"),
    ],
)
def test_graphs_and_files_raise_the_same_errors(write, attributes, message):
    graph = build_graph(**attributes)
    with pytest.raises(en.InputError, match=message):
        en.Network(graph)
    with pytest.raises(en.InputError, match=message):
        en.read_weights(write(nx.to_pandas_edgelist(graph).to_csv(index=False)))


def test_a_missing_weight_is_one_as_in_networkx():
    assert_array_equal(en.Network(build_graph(weight=[None, -1, None])).weights, np.sign(WEIGHTS))
    assert_array_equal(en.Network(build_graph(known=[True, False, True])).weights, WEIGHTS != 0)
