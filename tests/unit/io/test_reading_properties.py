"""Property-based tests of text tables."""

import numpy as np
import pandas as pd
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import ergonet as en
from ergonet import read_values
from ergonet.io.tables import table
from reading_support import assert_reads

deterministic_settings = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)


finite_floats = st.floats(allow_nan=False, allow_infinity=False)
unit_names = st.sampled_from(["NA", "nan", "é", "a b", "x,y", "7", "1e5", "p53", "-", "A", "a"])


@deterministic_settings
@given(
    st.integers(1, 5).flatmap(lambda n: arrays(float, (n, n), elements=finite_floats)), st.data()
)
def test_any_matrix_is_read_back_exactly(tmp_path, matrix, data):
    np.savetxt(tmp_path / "w.txt", matrix, delimiter=data.draw(st.sampled_from(",; \t")))
    assert_reads(tmp_path / "w.txt", matrix, None, layout="matrix")


@deterministic_settings
@given(st.dictionaries(st.tuples(unit_names, unit_names), finite_floats, min_size=1), st.data())
def test_any_edge_list_is_read_back_exactly(tmp_path, edges, data):
    frame = pd.DataFrame([(*pair, w) for pair, w in edges.items()], columns=["From", "To", "W"])
    order = data.draw(st.permutations(list(frame)))
    frame[order].to_csv(tmp_path / "e.csv", sep=data.draw(st.sampled_from(",;\t")), index=False)
    weights = en.read_weights(tmp_path / "e.csv", case_sensitive=True)
    for (source, target), weight in edges.items():
        assert weights.matrix[weights.names.index(target), weights.names.index(source)] == weight
    assert weights.matrix.count_nonzero() == np.count_nonzero(list(edges.values()))


@settings(deterministic_settings, max_examples=150)
@given(st.lists(st.sampled_from([*'01a,; \t"#-.', "\n", "\n", "NA", "to", "from"]), max_size=25))
def test_any_text_is_read_or_rejected_in_one_line(write, tokens):
    path = write("".join(tokens))
    for read in (en.read_weights, read_values, en.read_patterns, en.read_states):
        try:
            read(path)
        except en.InputError as error:
            assert str(error).startswith(str(path))
            assert "\n" not in str(error)


def test_loading_columns_agrees_with_splitting_rows(write, monkeypatch):
    def read_weights_or_error(path):
        try:
            weights = en.read_weights(path)
        except en.InputError as error:
            return str(error)
        return weights.names, weights.dense().tolist()

    rng = np.random.default_rng(0)
    irregular_cells = [
        "",
        " a",
        '"a"',
        ' "b"',
        '"a,b"',
        "nan",
        "1e5",
        "+1",
        "01",
        "2.0",
        "1_0",
        "−1",
        "e",
        '"',
    ]
    for _ in range(400):
        rows = rng.choice(["1", "2", "3", "4"], (rng.integers(1, 6), 3)).astype(object)
        rows.flat[rng.integers(0, rows.size, 2)] = rng.choice(irregular_cells, 2)
        path = write("\n".join(map(str(rng.choice([*",; \t"])).join, rows)))
        with monkeypatch.context() as patch:
            patch.setattr(table, "load_columns", lambda *_: table.Columns())
            expected = read_weights_or_error(path)
        assert read_weights_or_error(path) == expected, path.read_text()
