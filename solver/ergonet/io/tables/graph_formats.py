"""Text formats of graphs that are not tables.

networkx's adjacency lists, and its edge lists with attribute dictionaries, are converted to edge
tables. Unsupported formats are rejected, because some would parse as an edge list.
"""

import re
from collections.abc import Iterator

import numpy as np

from ...errors import InputError
from ...model.edge_fields import get_role
from .cells import quote_cell
from .table import Table

_DATA_LINE = re.compile(r"^[ \t]*([^#\s].*)", re.MULTILINE)
_EDGE = re.compile(r"([^{]+)([\s,;|])\{(\s*(?:['\"].*)?)\}\s*")
_STRING = r"""(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""
# Dictionaries are parsed, never evaluated. NumPy 2 writes its scalars as np.float64(0.5).
_ATTRIBUTE = re.compile(
    rf"\s*({_STRING})\s*:\s*"
    rf"(?:np\.\w+\(([^()]*)\)|({_STRING}|\([^()]*\)|\[[^\[\]]*\]|[^\s,'\"(\[{{]+))\s*(?:,|$)"
)
_ADJACENCY_HEADER = re.compile(r"#.*\n# GMT \w+ \w+ ")  # write_adjlist adds the time
_BNET_DESCRIPTION = "Boolean rules (BoolNet's .bnet format)"
_UNSUPPORTED_FORMATS = {
    ".bnet": _BNET_DESCRIPTION,
    ".bnd": "Boolean rules (MaBoSS's .bnd format)",
    ".sbml": "SBML models",
    ".sif": "Cytoscape's SIF graphs",
    ".gml": "GML graphs",
    ".graphml": "GraphML graphs",
    ".gexf": "GEXF graphs",
}
_BOOLEAN_RULE = re.compile(r"\s*([^\W\d][\w.]*)\s*(?:,|\*?\s*=)\s*([\w\s.()!&|]+)")
_SAMPLE_CHARACTERS = 2**14


def check_supported_suffix(suffix: str) -> None:
    """Raise `InputError` if `suffix` belongs to a known format that holds no weight matrix."""
    if suffix in _UNSUPPORTED_FORMATS:
        raise InputError(_format_unsupported_message(_UNSUPPORTED_FORMATS[suffix]))


def check_no_boolean_rules(text: str) -> None:
    """Reject `text` with lines such as ``A, !C``, which would be an edge to a unit ``!C``."""
    sample = text[:_SAMPLE_CHARACTERS].split("\n")
    if len(text) > _SAMPLE_CHARACTERS:
        sample.pop()  # an incomplete line
    uncommented = (line.partition("#")[0] for line in sample)
    lines = [line for line in uncommented if line.strip()]
    first_rule = _BOOLEAN_RULE.fullmatch(lines[0]) if lines else None
    if not first_rule or set(map(get_role, first_rule.groups())) == {"source", "target"}:
        return
    first_words = "".join(first_rule.groups()).strip().lower()
    has_header = first_words in ("targetsfactors", "targetsfunctions")
    has_operator = re.search(r"[!&|]", "".join(lines))
    if has_header or (has_operator and all(map(_BOOLEAN_RULE.fullmatch, lines))):
        message = _format_unsupported_message(_BNET_DESCRIPTION)
        raise InputError(f'{message}; layout "edges" forces the latter')


def _format_unsupported_message(description: str) -> str:
    return f"{description} are not read; give the weights as a matrix or an edge list"


def parse_networkx(text: str, suffix: str) -> Table | None:
    """Return the edges of an adjacency list or of lines ``0 1 {'weight': 0.5}``, or else None."""
    if suffix == ".adjlist" or _ADJACENCY_HEADER.match(text):
        return _parse_adjacency_list(text)
    first_line = _DATA_LINE.search(text) if "{" in text else None
    return _parse_attribute_edges(text) if first_line and _EDGE.fullmatch(first_line[1]) else None


def _parse_attribute_edges(text: str) -> Table:
    """Return the edges in `text` as a table with a column for each attribute."""
    edges = []
    keys: dict[str, None] = {}  # an ordered set
    for line_number, line in _iterate_data_lines(text):
        endpoints = []
        if match := _EDGE.fullmatch(line):
            delimiter = None if match[2] == " " else match[2]
            endpoints = [name for name in match[1].split(delimiter) if name.strip()]
        if not match or len(endpoints) != 2:
            raise InputError(
                f"line {line_number}: expected networkx's form source target {{'weight': 1}}; "
                "if names contain spaces, write the file with another delimiter"
            )
        attributes = _parse_attributes(match[3], line_number)
        keys.update(dict.fromkeys(attributes))
        edges.append((line_number, endpoints, {"weight": "1"} | attributes))  # networkx's default
    rows = [
        (line_number, [*endpoints, *(attributes.get(key, "") for key in keys)])
        for line_number, endpoints, attributes in edges
    ]
    return _build_table(["source", "target", *keys], rows)


def _parse_adjacency_list(text: str) -> Table:
    """Return a table with an edge from the first name on each line to each of the others."""
    rows = []
    for line_number, line in _iterate_data_lines(text):
        if "{" in line:
            raise InputError(
                f"line {line_number}: networkx's multiline adjacency lists are not read; "
                "save the graph with write_edgelist"
            )
        source, *targets = re.split(r"[\s,;]+", line.partition("#")[0].strip().rstrip(",;"))
        rows.append((line_number, [source, source, "0"]))  # keeps a unit that has no edges
        rows += [(line_number, [source, target, "1"]) for target in targets]
    if not rows:
        raise InputError("the file holds no data")
    return _build_table(["source", "target", "weight"], rows)


def _iterate_data_lines(text: str) -> Iterator[tuple[int, str]]:
    for line_number, line in enumerate(text.split("\n"), 1):
        if match := _DATA_LINE.match(line):
            yield line_number, match[1]


def _parse_attributes(text: str, line_number: int) -> dict[str, str]:
    attributes = {}
    text = text.strip()
    offset = 0
    while offset < len(text):
        if not (match := _ATTRIBUTE.match(text, offset)):
            raise InputError(f"line {line_number}: cannot parse the attribute {text[offset:]:.40}")
        attributes[match[1][1:-1]] = (match[2] or match[3] or "").strip("'\"")
        offset = match.end()
    return attributes


def _build_table(header: list[str], rows: list[tuple[int, list[str]]]) -> Table:
    rows = [(rows[0][0], header), *rows]
    lines = ["\t".join(map(quote_cell, cells)) for _, cells in rows]
    return Table(lines, np.array([line_number for line_number, _ in rows]), "\t", has_header=True)
