"""A table of text cells that are split and parsed lazily.

The layout is inferred from the first and last rows. Columns are loaded by ``numpy.loadtxt``, which
is several times as fast as splitting rows. All rows are split only if that fails, as it does for
an invalid cell.
"""

import csv
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from ...arrays import Floats, Integers
from ...errors import InputError
from .cells import is_number, is_word, parse_floats

Row = tuple[str, ...]

TITLE_HINT = "if it is a title, start it with #"
_MAX_TEXT_COLUMNS = 20  # More indicate a matrix with decimal commas, whose cells never repeat.


def choose_sample_size(lines: Sequence[str]) -> int:
    """Return the number of `lines` from which to infer the layout: fewer if they are long."""
    return 50 if len(lines[-1]) < 1000 else 12


@dataclass(frozen=True)
class Table:
    """Rows of stripped cells. Trailing empty cells are dropped, so row lengths may differ."""

    lines: list[str]
    line_numbers: Integers  # in the file, from 1
    delimiter: str  # A space matches any run of white space.
    header_comment: Row = ()  # words of the comment on the previous line, as from numpy.savetxt
    column_offset: int = 0  # the number of skipped leading columns
    has_header: bool = False  # whether the first row is known to be the header
    leading_comments: tuple[Row, ...] = ()  # words of each comment above row 0, the nearest first
    _column_cache: dict[Any, Columns] = field(default_factory=dict)  # shared with derived tables
    _subtable_cache: dict[int, Table] = field(default_factory=dict, init=False)

    def __len__(self) -> int:
        return len(self.lines)

    @cached_property
    def rows(self) -> list[Row]:
        return self._parse_rows(slice(None))

    @cached_property
    def head(self) -> list[Row]:
        return self._parse_rows(slice(choose_sample_size(self.lines)))

    @cached_property
    def tail(self) -> list[Row]:
        return self._parse_rows(slice(-choose_sample_size(self.lines), None))

    @cached_property
    def width(self) -> int:
        """The most common row length in `tail`. The last row breaks a tie."""
        return Counter(map(len, reversed(self.tail))).most_common(1)[0][0]

    def get_row(self, index: int) -> Row:
        return self._parse_rows(slice(index, index + 1))[0]

    def get_header(self, heading_count: int, default: Row = ()) -> Row:
        """Return the last of the first `heading_count` rows, or `default` if the count is 0."""
        return self.get_row(heading_count - 1) if heading_count else default

    def drop_rows(self, row_count: int) -> Table:
        """Return the table without its first `row_count` rows."""
        if row_count >= len(self):
            raise InputError("there is a header but no data")
        if row_count == 0:
            return self
        if row_count not in self._subtable_cache:
            self._subtable_cache[row_count] = replace(
                self,
                lines=self.lines[row_count:],
                line_numbers=self.line_numbers[row_count:],
                has_header=False,
            )
        return self._subtable_cache[row_count]

    def drop_first_column(self) -> Table:
        return replace(self, column_offset=self.column_offset + 1)

    def count_heading_rows(self) -> int:
        """Return the number of title and header rows above the first row with numbers."""
        if self.has_header:
            return 1
        for index, row in enumerate(self.head):
            if all(is_word(cell) or not cell for cell in row):
                continue
            is_mostly_words = is_word(row[0]) and 2 * sum(map(is_word, row)) >= len(row)
            is_title = len(row) != self.width and is_mostly_words
            if not is_title:
                return index
        return 0

    def check_width(self, width: int, *, allow_shorter: bool = False) -> None:
        """Raise `InputError` unless each row has `width` cells, or fewer if `allow_shorter`."""
        if self._has_loaded_width(width):
            return
        for line_number, row in zip(self.line_numbers, self.rows, strict=True):
            if len(row) > width or (len(row) < width and not allow_shorter):
                cause = "a cell is empty or missing" if len(row) < width else "too many cells"
                may_be_title = line_number == self.line_numbers[0] and is_word(row[0])
                hint = f"; {TITLE_HINT}" if may_be_title else ""
                raise InputError(f"line {line_number}: {cause} ({len(row)}, not {width}){hint}")

    def check_no_total_row(self, last_label: str, values: Floats) -> None:
        """Raise `InputError` if `last_label` is Total and the last of `values` sums the others."""
        if len(self) < 2 or last_label.lower() not in ("total", "sum"):
            return
        scaled_values = values / len(self)  # The sum cannot overflow.
        if np.allclose(scaled_values[-1], scaled_values[:-1].sum(0)):
            raise InputError(
                f"line {self.line_numbers[-1]} is the sum of the lines above; remove it"
            )

    def is_numeric(self, first_column: int, column_count: int = 1) -> bool:
        """Return whether ``loadtxt`` parsed these adjacent columns as finite numbers."""
        columns = self._columns[first_column : first_column + column_count]
        if len(columns) != column_count:
            return False
        return isinstance(columns, np.ndarray) or all(column.dtype == float for column in columns)

    def has_numbers(self, column: int) -> bool:
        """Return whether any cell in `column` is a number."""
        return self.is_numeric(column) or any(map(is_number, set(self.get_column(column))))

    def get_column(self, column: int) -> list[str]:
        """Return the text of each cell in `column`, which is empty in shorter rows."""
        if column >= len(self._columns):
            return [row[column] if column < len(row) else "" for row in self.rows]
        if self.is_numeric(column):
            usecols = self.column_offset + column
            cells = _load_text(self.lines, self.delimiter, dtype=object, usecols=usecols, ndmin=1)
            return list(map(str.strip, cells.tolist()))
        return self._column_data.categories[self._columns[column]].tolist()

    def get_names(self, column: int) -> list[str]:
        """Return the cells in `column`, or raise `InputError` if one is empty."""
        names = self.get_column(column)
        if not all(names):
            location = self._format_location(names.index(""), column)
            raise InputError(f"{location}: a unit's name is missing")
        return names

    def encode_names(self, columns: Sequence[int]) -> tuple[Integers, Any]:
        """Return the names in `columns`, in row-major order, as codes and the array they index."""
        if all(column < len(self._columns) and not self.is_numeric(column) for column in columns):
            codes = np.column_stack([self._columns[column] for column in columns]).ravel()
            if (self._column_data.categories != "")[codes].all():
                return codes, self._column_data.categories
        names = np.array([self.get_names(column) for column in columns], dtype=object).T.ravel()
        return np.arange(names.size), names

    def parse_numbers(self, first_column: int, column_count: int = 1) -> Floats:
        """Return adjacent columns as a 2-D array. For more than one, call `check_width` first."""
        columns = slice(first_column, first_column + column_count)
        if self.is_numeric(first_column, column_count):
            return np.array(np.transpose(self._columns[columns]), order="C")
        if column_count == 1:
            cells = self.get_column(first_column)
        else:
            cells = [cell for row in self.rows for cell in row[columns]]

        def format_location(cell_index: int) -> str:
            row, column = divmod(cell_index, column_count)
            return self._format_location(row, first_column + column)

        return parse_floats(cells, self.delimiter, format_location).reshape(-1, column_count)

    def parse_matrix(self, width: int | None = None) -> Floats:
        """Return the table as an array. Each row must have `width` (or `self.width`) numbers."""
        width = self.width if width is None else width
        self.check_width(width)
        return self.parse_numbers(0, width)

    def _format_location(self, row: int, column: int) -> str:
        return f"line {self.line_numbers[row]}, column {self.column_offset + column + 1}"

    def _parse_rows(self, row_slice: slice) -> list[Row]:
        rows = []
        for cells in self._split_lines(row_slice):
            while cells and not cells[-1].strip():
                cells.pop()
            rows.append(tuple(map(str.strip, cells[self.column_offset :])) or ("",))
        return rows

    def _split_lines(self, row_slice: slice) -> list[list[str]]:
        lines = self.lines[row_slice]
        if self.delimiter == " ":
            lines = [" ".join(line.split()) for line in lines]
        # A pattern is a single cell, and may exceed the csv module's field size limit.
        if not any('"' in line for line in lines):
            return [line.split(self.delimiter) for line in lines]
        # The extra empty line exposes an unclosed quotation mark on the last line.
        reader = csv.reader([*lines, ""], delimiter=self.delimiter, skipinitialspace=True)
        rows: list[list[str]] = []
        try:
            for cells in reader:
                if reader.line_num > len(rows) + 1:
                    raise csv.Error("a quotation mark is not closed on this line")
                rows.append(cells)
        except csv.Error as error:
            raise InputError(f"line {self.line_numbers[row_slice][len(rows)]}: {error}") from None
        return rows[:-1]

    def _has_loaded_width(self, width: int) -> bool:
        """Return whether the loaded columns prove that every row has `width` cells."""
        columns = self._columns
        if len(columns) < width or any(map(self.is_numeric, range(width, len(columns)))):
            return False
        is_nonempty = self._column_data.categories != ""
        is_last_column_full = self.is_numeric(width - 1) or is_nonempty[columns[width - 1]].all()
        return is_last_column_full and not any(
            is_nonempty[codes].any() for codes in columns[width:]
        )

    @cached_property
    def _columns(self) -> Any:
        return self._column_data.arrays[self.column_offset :]

    @cached_property
    def _column_data(self) -> Columns:
        cache_key = self.line_numbers[0], self.lines[0]
        if cache_key not in self._column_cache:
            stride = 3 * len(self) // choose_sample_size(self.lines) + 1
            sample = self._split_lines(slice(None, None, stride))
            self._column_cache[cache_key] = load_columns(self.lines, self.delimiter, sample)
        return self._column_cache[cache_key]


@dataclass(frozen=True)
class Columns:
    """Each column as finite doubles, or as integer codes that index `categories`."""

    arrays: Any = ()  # a list, or a single 2-D array if all columns are numeric
    categories: Any = None


def load_columns(lines: list[str], delimiter: str, sample: Sequence[list[str]]) -> Columns:
    """Return the columns of `lines`, or none if a row does not match the types in `sample`."""
    # A structured dtype with a million fields is slow, and a pattern may have that many units.
    if _have_numeric_characters(sample[-1]):
        with suppress(ValueError):
            numbers = _load_text(lines, delimiter, dtype=float, ndmin=2)
            if len(numbers) == len(lines) and np.isfinite(numbers).all():
                return Columns(np.transpose(numbers), np.array([], dtype=object))
    numeric_flags = list(map(_have_numeric_characters, zip(*sample, strict=False)))
    if numeric_flags.count(False) > _MAX_TEXT_COLUMNS:
        return Columns()
    codes: dict[str, int] = defaultdict(itertools.count().__next__)  # A new cell gets a new code.
    converters: dict[int, Callable[[str], int]] = {
        index: codes.__getitem__ for index, is_numeric in enumerate(numeric_flags) if not is_numeric
    }
    dtype = np.dtype([("", float if is_numeric else np.int64) for is_numeric in numeric_flags])
    try:
        records = _load_text(lines, delimiter, dtype=dtype, converters=converters, ndmin=1)
    except ValueError:
        return Columns()
    arrays = [records[name] for name in records.dtype.names]
    # loadtxt lets a quoted cell span lines, and ignores a quotation mark that follows padding.
    has_misparsed_quotes = len(records) != len(lines) or '"' in "".join(codes)
    if has_misparsed_quotes or not all(np.isfinite(array).all() for array in arrays):
        return Columns()
    return Columns(arrays, np.array(list(map(str.strip, codes)), dtype=object))


def _load_text(lines: list[str], delimiter: str, **options: Any) -> Any:
    loadtxt_delimiter = None if delimiter == " " else delimiter
    return np.loadtxt(lines, comments=None, delimiter=loadtxt_delimiter, quotechar='"', **options)


def _have_numeric_characters(cells: Sequence[str]) -> bool:
    """Return whether `cells` are non-empty and have only the characters of numbers."""
    return all(map(str.strip, cells)) and not "".join(cells).strip("0123456789.eE+- \t")
