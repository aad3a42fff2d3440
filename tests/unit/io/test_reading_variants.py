"""Random networks in random format variants are read correctly, or occasionally rejected."""

import csv
import io
import random
import unicodedata

import numpy as np
import openpyxl
import pytest

import ergonet as en

CASE_COUNT = 200
NAMES = [
    *["Cln3", "p53", "wg", "WG", "Café", "Ångström", "Дуну", "督共", "cdk-2/cyclinE", "x_1", "NA"],
    *["=1+1", "<b>", "@home", "left eye", "a,b", "a;b", 'the "one"', "O'Neil", "5HT", "7"],
]
TITLES = [
    "Weights",
    "A small network",
    "Run 3 of the model",
    "Lab book, page twelve",
    "Réseau (2024)",
]


class VariantWriter:
    """Writes a header and rows of names and numbers in a randomly chosen format variant."""

    def __init__(self, seed, directory):
        self.random = random.Random(seed)
        self.directory = directory

    def draw_bool(self, probability=0.25):
        return self.random.random() < probability

    def draw_names(self):
        size = self.random.choice([2, 3, 4, 5, 8, 12])
        if self.draw_bool():
            first = self.random.choice([0, 1])
            return [str(first + unit) for unit in range(size)]
        return self.random.sample(NAMES, size)

    def draw_numbers(self, *shape):
        choices = self.random.choice(
            [[-1, 1, 2], [0.5, -1.25, 3, 1e-7], [self.random.gauss() for _ in range(20)]]
        )
        return np.reshape(self.random.choices(choices, k=np.prod(shape)), shape).tolist()

    def draw_header(self, *choices):
        case = self.random.choice([str.lower, str.upper, str.title])
        return [case(word) for word in self.random.choice(choices).split()]

    def write(self, header, rows, may_index=True):
        if header and may_index and self.draw_bool():
            first, corner = self.random.choice([(0, ""), (1, ""), (0, "Unnamed: 0")])
            header, rows = [corner, *header], [[first + n, *row] for n, row in enumerate(rows)]
        rows = [header, *rows] if header else rows
        left = ["", ""] if self.draw_bool(0.15) else []
        right = [""] if self.draw_bool(0.15) else []
        rows = [[*left, *row, *right] for row in rows]
        if header and self.draw_bool():
            title_indent = left if self.draw_bool(0.5) else []
            rows.insert(0, [*title_indent, self.random.choice(TITLES)])
        for _ in range(self.random.choice([0, 0, 1, 3])):
            rows.insert(self.random.randint(0, len(rows)), [""] * self.random.choice([0, 3]))
        if self.draw_bool():
            rows.insert(0, ["# saved today, by hand"])
        rows = [[self._vary_name(c) if isinstance(c, str) else c for c in row] for row in rows]
        return self._write_workbook(rows) if self.draw_bool(0.08) else self._write_text(rows)

    def _vary_name(self, cell):
        cell = unicodedata.normalize(self.random.choice(["NFC", "NFD"]), cell)
        return f" {cell}\xa0" if cell and self.draw_bool(0.1) and "#" not in cell else cell

    def _write_text(self, rows):
        separator, stream = self.random.choice(",,;;\t|"), io.StringIO()
        decimal_mark = "," if separator in ";\t" and self.draw_bool(0.6) else "."
        rows = [
            [str(c).replace(".", decimal_mark) if type(c) is float else c for c in r] for r in rows
        ]
        csv.writer(
            stream,
            delimiter=separator,
            lineterminator=self.random.choice(["\n", "\r\n", "\r"]),
            quoting=self.random.choice([csv.QUOTE_MINIMAL] * 3 + [csv.QUOTE_ALL]),
        ).writerows(rows)
        path = self.directory / "variant.csv"
        path.write_bytes(stream.getvalue().encode(self.random.choice(["utf-8", "utf-8-sig"])))
        return path

    def _write_workbook(self, rows):
        workbook, as_text = openpyxl.Workbook(), self.draw_bool()
        for row, cells in enumerate(rows, 1):
            for column, value in enumerate(cells, 1):
                if value != "":
                    cell = workbook.active.cell(row, column, str(value))
                    cell.data_type = "s" if as_text or isinstance(value, str) else "n"
        workbook.save(self.directory / "variant.xlsx")
        return self.directory / "variant.xlsx"


def get_edges(weights):
    matrix, names = weights.dense(), weights.names or list(map(str, range(weights.size)))
    return {(names[j], names[i]): matrix[i, j] for i, j in zip(*matrix.nonzero(), strict=True)}


def make_edge_list_case(writer):
    names = writer.draw_names()
    pairs = [(source, target) for source in names for target in names]
    pairs = writer.random.sample(pairs, writer.random.randint(len(names) + 1, len(pairs)))
    is_weighted = writer.draw_bool(0.75)
    width = 3 if is_weighted else 2
    weights = writer.draw_numbers(len(pairs)) if is_weighted else [1] * len(pairs)
    rows = [[*pair, weight][:width] for pair, weight in zip(pairs, weights, strict=True)]
    header = writer.draw_header("source target weight", "from to w", "pre post strength")
    header = header[:width]
    if writer.draw_bool():
        order = writer.random.sample(range(len(header)), len(header))
        header, *rows = [[row[index] for index in order] for row in [header, *rows]]
    elif writer.draw_bool(0.5):
        header = writer.draw_header("", "", "node1 node2 weight", "tf gene effect")[:width]
    path = writer.write(header, rows)
    expected = dict(zip(pairs, weights, strict=True))
    return lambda: get_edges(en.read_weights(path, case_sensitive=True)), expected


def make_matrix_case(writer):
    names = writer.draw_names()
    values = writer.draw_numbers(len(names), len(names))
    expected = get_edges(en.Weights(np.array(values), tuple(names)))
    if writer.draw_bool(0.6):
        order = writer.random.sample(range(len(names)), len(names))
        header, *rows = [[row[index] for index in order] for row in [names, *values]]
        rows = [[name, *row] for name, row in zip(names, rows, strict=True)]
        path = writer.write([writer.random.choice(["", "unit"]), *header], rows, may_index=False)
    elif writer.draw_bool(0.5):
        path = writer.write(names, values, may_index=not names[0].isdecimal())
    else:
        path, expected = writer.write([], values), get_edges(en.Weights(np.array(values)))
    return lambda: get_edges(en.read_weights(path)), expected


def make_thresholds_case(writer):
    names = writer.draw_names()
    values = writer.draw_numbers(len(names))
    edges_path = writer.directory / "clean.csv"
    with edges_path.open("w", encoding="utf-8") as stream:
        csv.writer(stream).writerows([["from", "to"], *zip(names, names, strict=True)])
    pairs = writer.random.sample(list(zip(names, values, strict=True)), len(names))
    if writer.draw_bool(0.5):
        path = writer.write(writer.draw_header("", "name threshold", "unit θ"), pairs)
    elif writer.draw_bool(0.7):
        path = writer.write(writer.draw_header("", "threshold"), [[value] for value in values])
    else:
        path = writer.write(writer.random.choice([[], names]), [values])

    def read():
        network = en.read_network(edges_path, thresholds=path, case_sensitive=True)
        return dict(zip(network.names, network.thresholds, strict=True))

    return read, dict(pairs)


def make_states_case(writer, reader=en.read_states, levels=(-0.5, 0.25, 1.0, 0)):
    names = writer.draw_names()
    values = [
        writer.random.choices(levels, k=len(names)) for _ in range(writer.random.randint(1, 5))
    ]
    header, rows = [], values
    if writer.draw_bool(0.7) and len(names) > 2:
        order = writer.random.sample(range(len(names)), len(names))
        header, *rows = [[row[index] for index in order] for row in [names, *values]]
    if writer.draw_bool():
        header = ["label", *header] if header else []
        rows = [[f"state {number}", *row] for number, row in enumerate(rows)]
    path = writer.write(header, rows)
    return lambda: reader(path, names).tolist(), values


def make_patterns_case(writer):
    read, values = make_states_case(
        writer, en.read_patterns, writer.random.choice([(0, 1), (-1.0, 1.0)])
    )
    return read, np.where(np.array(values) > 0, 1, -1).tolist()


@pytest.mark.parametrize(
    "make_case",
    [
        make_edge_list_case,
        make_matrix_case,
        make_thresholds_case,
        make_states_case,
        make_patterns_case,
    ],
)
def test_format_variants_change_no_result_and_are_rarely_rejected(tmp_path, make_case):
    errors = []
    for seed in range(CASE_COUNT):
        read, expected = make_case(VariantWriter(seed, tmp_path))
        try:
            assert read() == expected, seed
        except en.InputError as error:
            errors.append(str(error))
    assert len(errors) < 0.05 * CASE_COUNT, errors
