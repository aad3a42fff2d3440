"""Parse text or a sheet into a `Table`: detect the delimiter, and drop comments and empty rows."""

import re
import unicodedata
from dataclasses import replace
from itertools import compress, repeat
from pathlib import Path

import numpy as np

from ...errors import InputError
from ..input_files import NOT_TEXT_MESSAGE, read_text
from .cells import NUMBER, is_word, quote_cell
from .table import Row, Table, choose_sample_size
from .workbooks import is_workbook, read_sheet_as_text

# A spreadsheet's #N/A or #REF! is an invalid cell, not a comment. Its line "sep=;" is skipped.
_COMMENT_START = re.compile(r'\s*("?#(?!N/A|[A-Z/0]+[!?])|%|//|sep=.\W*$)')
_COMMENT_PREFIXES = ("#", "%", "//", "sep=")
_INLINE_COMMENT = re.compile(r'(?<=\s)#\s[^"#]*$')
_QUOTED_CELL = re.compile(r'"[^"]*"')
_MAX_LEADING_COMMENTS = 50
_EMPTY_ROW_CHARACTERS = ' \t\f\v\xa0\u2009\u202f\u3000,;|"'


def read_table(file: Path, sheet_name: str | None, default_sheet_names: tuple[str, ...]) -> Table:
    """Return the table in a text `file`, or in the sheet that `read_sheet_as_text` selects."""
    if is_workbook(file):
        return parse_table(read_sheet_as_text(file, sheet_name, default_sheet_names), "\t")
    if sheet_name is not None:
        raise InputError("variable names a sheet, but this is not a .xlsx file")
    return parse_table(read_text(file))


def parse_table(text: str, delimiter: str | None = None) -> Table:
    """Return the table in `text`. By default `delimiter` is detected from the last lines."""
    if "\0" in text:
        raise InputError(NOT_TEXT_MESSAGE)
    # Pasting and concatenating leave zero-width characters, which would make equal names differ.
    text = unicodedata.normalize("NFC", text.replace("\ufeff", "").replace("\u200b", ""))
    lines = text.split("\n")
    comments = _extract_comments(lines, text)
    has_data = bytearray(map(bool, map(str.strip, lines, repeat(_EMPTY_ROW_CHARACTERS))))
    for index in np.flatnonzero(np.logical_not(has_data)).tolist():
        has_data[index] = lines[index] == '""'  # a missing value in a single column
    lines = list(compress(lines, has_data))
    line_numbers = np.flatnonzero(has_data) + 1
    if not lines:
        raise InputError("the file holds no data")
    if delimiter is None:
        delimiter = _detect_delimiter(lines[-choose_sample_size(lines) :])
    leading = [comment for number, comment in comments.items() if number < line_numbers[0]]
    table = Table(
        lines,
        line_numbers,
        delimiter,
        header_comment=_split_comment(comments.get(line_numbers[0] - 1, "")),
        leading_comments=tuple(map(_split_comment, leading[::-1][:_MAX_LEADING_COMMENTS])),
    )
    return _drop_empty_leading_columns(table)


def _extract_comments(lines: list[str], text: str) -> dict[int, str]:
    """Delete all comments from `lines` in place, and return the full-line ones by line number."""
    # Searching for one character is faster, and lines after the last prefix need no scan.
    prefixes = [prefix for prefix in _COMMENT_PREFIXES if prefix[-1] in text]
    last_offset = max(map(text.rfind, prefixes), default=0)
    comments = {}
    for index in range(text.count("\n", 0, last_offset + 1) + 1):
        line = lines[index]
        if match := _COMMENT_START.match(line):
            comments[index + 1] = line[match.end() :]
            lines[index] = ""
        elif "#" in line:
            lines[index] = _INLINE_COMMENT.sub("", line)
    return comments


def _split_comment(comment: str) -> Row:
    comment = comment.replace('"', "")
    delimiter = _detect_delimiter([comment])
    return tuple(map(str.strip, comment.split(None if delimiter.isspace() else delimiter)))


def _drop_empty_leading_columns(table: Table) -> Table:
    """Skip the empty columns left of the data, and move titles out of those columns."""
    if table.tail[-1][0] or table.delimiter == " ":
        return table
    rows = table.rows
    nonempty_columns = [[index for index, cell in enumerate(row) if cell] or [0] for row in rows]
    title_count = 0
    for row, columns in zip(rows[:-1], nonempty_columns, strict=False):
        if len(columns) > 1 or not is_word(row[-1]):
            break
        title_count += 1
    column_offset = min(columns[0] for columns in nonempty_columns[title_count:])
    if not column_offset:
        return table
    lines = table.lines.copy()
    for index in range(title_count):
        if nonempty_columns[index][0] < column_offset:
            lines[index] = table.delimiter * column_offset + quote_cell(rows[index][-1])
    return replace(table, lines=lines, column_offset=column_offset)


def _detect_delimiter(lines: list[str]) -> str:
    """Return the delimiter that most `lines` contain. A space denotes any white space."""
    unquoted = [_QUOTED_CELL.sub("q", line) for line in lines]
    # A tab or space next to a comma is only padding.
    stripped = [",".join(map(str.strip, line.split(","))).strip() for line in unquoted]
    for delimiter in ";|\t,":
        if 2 * sum(delimiter in line for line in stripped) < len(stripped):
            continue
        prefers_commas = delimiter in ";|" and _is_more_consistent(stripped, ",", delimiter)
        if prefers_commas and not _are_commas_decimal(stripped, delimiter):
            continue
        if delimiter == ";" and any(_is_more_consistent(unquoted, other, ";") for other in "|\t"):
            continue
        if delimiter == "\t":
            is_regular = _has_equal_widths(stripped, "\t") or _has_equal_widths(unquoted, "\t")
            if not is_regular and _has_equal_widths(stripped, None):
                return " "  # The columns are aligned with any number of tabs.
        has_spaces = len(stripped[-1].split()) > 1
        if delimiter == "," and has_spaces and _are_commas_decimal(stripped, None):
            return " "
        return delimiter
    return " "


def _is_more_consistent(lines: list[str], delimiter: str, alternative: str) -> bool:
    """Return whether `delimiter` gives equal row lengths and `alternative` does not."""
    return (
        delimiter in lines[0]
        and _has_equal_widths(lines, delimiter)
        and not _has_equal_widths(lines, alternative)
    )


def _has_equal_widths(lines: list[str], delimiter: str | None) -> bool:
    return len({len(line.split(delimiter)) for line in lines}) == 1


def _are_commas_decimal(lines: list[str], delimiter: str | None) -> bool:
    cells = (cell.strip() for line in lines for cell in line.split(delimiter))
    return all(NUMBER.fullmatch(cell) for cell in cells if "," in cell)
