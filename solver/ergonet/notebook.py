"""HTML representations of dataclasses, for notebooks. Any layer may import this module."""

from collections.abc import Iterable, Mapping
from dataclasses import fields, is_dataclass
from html import escape
from itertools import islice
from numbers import Complex, Integral, Real
from typing import Any

import numpy as np

from .text import printable

_MAX_ITEMS = 12
_MAX_TABLE_ROWS = 36
_MAX_MATRIX_SIZE = 8
_MAX_CHARACTERS = 400
# Colours are inherited or translucent, to suit light and dark themes.
_STYLE = """<style>
.ergonet{overflow-x:auto}
.ergonet table{border-collapse:collapse;margin:0;width:auto;table-layout:auto;font-size:inherit}
.ergonet th,.ergonet td{padding:2px 14px 2px 0;text-align:left;vertical-align:top;border:0}
.ergonet tbody tr{background:none}
.ergonet th{font-weight:normal;opacity:.65;white-space:nowrap}
.ergonet td{font-variant-numeric:tabular-nums;overflow-wrap:break-word;max-width:48em}
.ergonet .grid td{white-space:nowrap}
.ergonet .numbers td{text-align:right}
.ergonet thead{border-bottom:1px solid #8886}
.ergonet summary{cursor:pointer;font-weight:600}
.ergonet details>table{margin:2px 0 6px 1em}
.ergonet .matrix>summary{font-weight:normal}
.ergonet code{background:none;padding:0;white-space:inherit;word-break:break-all}
</style>"""


class HtmlReprMixin:
    """Displays a dataclass's fields and properties, which must be cheap and not communicate."""

    def _get_display_fields(self) -> dict[str, Any]:
        """Return the values to display, by name."""
        return get_public_fields(self)

    def _repr_html_(self) -> str:
        return f'<div class="ergonet">{_STYLE}{_render_record(self, depth=0)}</div>'


def get_public_fields(record: Any, excluded: Iterable[str] = ()) -> dict[str, Any]:
    """Return a dataclass's public properties and fields."""
    members: dict[str, Any] = {}
    for base in reversed(type(record).__mro__):
        members |= vars(base)
    names = [name for name, member in members.items() if isinstance(member, property)]
    names += [field.name for field in fields(record)]
    public_names = [name for name in names if not name.startswith("_") and name not in excluded]
    return {name: getattr(record, name) for name in public_names}


def _collect_display_fields(record: Any) -> dict[str, Any]:
    if isinstance(record, HtmlReprMixin):
        return record._get_display_fields()
    return get_public_fields(record)


def _render_record(record: Any, depth: int) -> str:
    values = {
        key.replace("_", " "): value for key, value in _collect_display_fields(record).items()
    }
    title = type(record).__name__
    # A result's network is only context, so it is collapsed.
    attribute = " open" if depth == 0 or (depth == 1 and title != "Network") else ""
    body = _render_mapping(values, depth + 1)
    return f"<details{attribute}><summary>{escape(title)}</summary>{body}</details>"


def _render_mapping(mapping: Mapping[Any, Any], depth: int, max_items: int | None = None) -> str:
    rows = [
        f"<tr><th>{_render_inline(key)}</th><td>{_render_value(value, depth)}</td></tr>"
        for key, value in islice(mapping.items(), max_items)
        if value is not None and not (isinstance(value, Mapping | tuple) and not value)
    ]
    if max_items and len(mapping) > max_items:
        rows.append(f"<tr><th>… {len(mapping):,} in all</th></tr>")
    return f"<table>{''.join(rows)}</table>"


def _render_value(value: Any, depth: int) -> str:
    if is_dataclass(value):
        return _render_record(value, depth)
    if isinstance(value, Mapping):
        return _render_mapping(value, depth + 1, _MAX_ITEMS)
    if isinstance(value, tuple | list) and value and all(map(is_dataclass, value[:_MAX_ITEMS])):
        return _render_record_table(value)
    if isinstance(value, np.ndarray) and value.ndim == 2 and value.size:
        return _render_matrix(value, depth)
    if isinstance(value, np.ndarray) and value.size > 1 and (value == value.flat[0]).all():
        return f"{_render_inline(value.flat[0])} for all {value.size:,}"
    return _render_inline(value, _MAX_ITEMS, _MAX_CHARACTERS)


def _render_record_table(records: Any) -> str:
    rows = [_collect_display_fields(record) for record in records[:_MAX_TABLE_ROWS]]
    names = [name for name, value in rows[0].items() if not is_dataclass(value)]
    head = "".join(f"<th>{escape(name.replace('_', ' '))}</th>" for name in names)
    body = _render_rows([row.get(name) for name in names] for row in rows)
    table = f'<table class="grid"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>'
    return f"{table}… {len(records):,} in all" if len(records) > len(rows) else table


def _render_matrix(matrix: Any, depth: int) -> str:
    block = matrix[:_MAX_MATRIX_SIZE, :_MAX_MATRIX_SIZE]
    title = _render_inline(matrix)
    if block.shape != matrix.shape:
        title += ", of which the first are shown"
    attribute = " open" if depth == 1 else ""
    return (
        f'<details class="matrix"{attribute}><summary>{title}</summary>'
        f'<table class="grid numbers">{_render_rows(block.tolist())}</table></details>'
    )


def _render_rows(rows: Iterable[Iterable[Any]]) -> str:
    row_texts = ("".join(f"<td>{_render_inline(value)}</td>" for value in row) for row in rows)
    return "".join(f"<tr>{text}</tr>" for text in row_texts)


def _render_inline(value: Any, max_items: int = 4, max_characters: int = 62) -> str:
    """Return a value on one line."""
    if isinstance(value, np.ndarray) and value.ndim != 1:
        return " × ".join(map(str, value.shape)) if value.ndim else _render_inline(value.item())
    if isinstance(value, np.ndarray | tuple | list):
        text = ", ".join(map(_render_inline, value[:max_items]))
        return f"{text}, … {len(value):,} in all" if len(value) > max_items else text
    if value is None:
        return "–"
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if isinstance(value, Integral):
        return str(value)
    if isinstance(value, Complex):
        imaginary = "" if isinstance(value, Real) or not value.imag else f"{value.imag:+.6g}i"
        return f"{value.real:z.6g}{imaginary}".replace("inf", "∞")
    text = printable(str(value))
    is_state = len(text) > 1 and not text.strip("+-")
    if len(text) > max_characters:
        text = f"{text[: max_characters // 2]}…{text[-max_characters // 2 :]}"
    # Notebooks typeset the text between dollar signs as LaTeX, but not across elements.
    html = escape(text).replace("$", "<span>$</span>").replace("\\", "<span>\\</span>")
    return f"<code>{html}</code>" if is_state else html
