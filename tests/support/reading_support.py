"""One small network in several layouts, and format variants that must not change its reading."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ergonet as en

WEIGHTS = np.array([[0, 0, 2], [0.5, 0, 0], [0, -1.5, 0]])
NAMES = ("a", "b", "c")
EDGES = "a,b,0.5\nb,c,-1.5\nc,a,2\n"
MATRIX = "0,0,2\n0.5,0,0\n0,-1.5,0\n"
LABELLED = ",a,b,c\na,0,0,2\nb,0.5,0,0\nc,0,-1.5,0\n"
EDGES_WITH_HEADER = "source,target,weight\n" + EDGES

FORMAT_VARIANTS = {
    "clean": lambda text: text,
    "byte-order mark": lambda text: "\ufeff" + text,
    "Windows line ends": lambda text: text.replace("\n", "\r\n"),
    "old Mac line ends": lambda text: text.replace("\n", "\r"),
    "tabs": lambda text: text.replace(",", "\t"),
    "spaces": lambda text: text.replace(",", "   "),
    "bars": lambda text: text.replace(",", "|"),
    "semicolons and decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "tabs and decimal commas": lambda text: text.replace(",", "\t").replace(".", ","),
    "spaces and decimal commas": lambda text: text.replace(",", " ").replace(".", ","),
    "padding": lambda text: text.replace(",", " ,\t"),
    "quotes": lambda text: '"' + text.replace(",", '","').replace("\n", '"\n"')[:-1],
    "empty rows": lambda text: "\n" + text.replace("\n", "\n,,\n \n"),
    "comments": lambda text: "# from A to B; 3, 4\n" + text.replace("\n", " # so\n% 1,2\n"),
    "trailing separators": lambda text: text.replace("\n", ",,\n"),
    "title": lambda text: "A small network,,\n\n" + text,
    "separator hint": lambda text: "sep=;\n" + text.replace(",", ";"),
    "Unicode minus": lambda text: text.replace("-", "−"),
    "empty columns on the left": lambda text: ",," + text.replace("\n", "\n,,"),
    "zero-width characters": lambda text: text.replace("\n", "\u200b\n\ufeff"),
    "no final newline": str.rstrip,
}
parametrize_format_variants = pytest.mark.parametrize(
    "apply_variant", FORMAT_VARIANTS.values(), ids=list(FORMAT_VARIANTS)
)


def assert_reads(path, matrix, names, **options):
    weights = en.read_weights(path, **options)
    assert_array_equal(weights.dense(), matrix)
    assert weights.names == names
