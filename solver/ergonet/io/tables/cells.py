"""Classify and parse the cells of a table: numbers, missing values and unit names."""

import re
import unicodedata
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from decimal import Decimal

import numpy as np

from ...arrays import Floats
from ...errors import InputError

NUMBER = re.compile(r"[-+−–]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+−–]?\d+)?")
_PLACEHOLDER = re.compile(
    r"[-+]?(nan|inf|infinity)|#?n/?a|null|none|true|false|[-?]|#\S+[!?]", re.I
)
_MISTYPED_NUMBER = re.compile(r"(^|[\s(~<>=])[-+−–]?[.,]?\d")
# 3, and the 3.0, 3.000e+00 or 3e+05 that a table of floats has for an integer.
_NONNEGATIVE_INTEGER = re.compile(r"\d{1,30}(\.0*)?|\d(\.\d{1,30})?[eE]\+[012]\d")
_GROUPED_THOUSANDS = re.compile(r"[-+−–]?[1-9]\d{0,2},\d{3}")
_INVALID_NAME_CAUSES = {
    r"#N/A$|#[A-Z/0]+[!?]$": "is a spreadsheet's error",
    r"#|%|//": "would make a line that starts with it a comment; rename the unit",
    r"[-+]?\d[\d.]*( +[-+]?\d[\d.]*)+$": "is several numbers; use one separator throughout",
    r"(\d{4}-\d\d-\d\d )?\d\d:\d\d:\d\d$": (
        "is a date; spreadsheets make dates of names like SEPT1, so format the cells as text"
    ),
}
_STOP_WORD = re.compile(r"of|the|for|from|per|with|by|and|\W*|.*:")


def is_number(cell: str) -> bool:
    return NUMBER.fullmatch(cell) is not None


def is_word(cell: str) -> bool:
    """Return whether `cell` is not empty, a number, or a placeholder such as NA or inf."""
    return bool(cell) and not is_number(cell) and not _PLACEHOLDER.fullmatch(cell)


def is_column_name(cell: str) -> bool:
    """Return whether `cell` can name a numeric column, and is not a mistyped number."""
    return is_word(cell) and not _MISTYPED_NUMBER.search(cell)


def parse_indices(cells: Sequence[str]) -> list[int] | None:
    """Return `cells` as non-negative integers, or None if any cell is not one."""
    indices = []
    for cell in cells:
        if not _NONNEGATIVE_INTEGER.fullmatch(cell):
            return None
        number = int(cell) if cell.isdecimal() else Decimal(cell)
        if number != int(number):
            return None
        indices.append(int(number))
    return indices


def is_index_range(cells: Sequence[str]) -> bool:
    """Return whether `cells` are consecutive integers from 0 or from 1."""
    return parse_indices(cells) in (list(range(len(cells))), list(range(1, len(cells) + 1)))


def quote_cell(cell: str) -> str:
    return '"' + cell.replace('"', '""') + '"'


def parse_floats(
    cells: Sequence[str], delimiter: str, format_location: Callable[[int], str]
) -> Floats:
    """Return `cells` as finite floats, or raise `InputError`.

    `delimiter` is the table's, and decides whether a decimal comma is ambiguous. `format_location`
    maps an index in `cells` to its location in the file, for error messages.
    """
    text = "\n".join(cells).replace("−", "-").replace("–", "-")
    literals = text.replace(",", ".").replace("_", "?").split("\n")  # float parses 1_0 as 10.
    numbers: list[float] = []
    with suppress(ValueError):  # `numbers` then ends before the invalid cell.
        numbers.extend(map(float, literals))
    first_invalid = int(np.isfinite([*numbers, np.nan]).argmin())
    if first_invalid < len(cells):
        cell = cells[first_invalid]
        cause = f"{cell!r:.40} is not a finite number" if cell else "the cell is empty"
        raise InputError(f"{format_location(first_invalid)}: {cause}")
    if "," in text:
        comma_indices = [index for index, cell in enumerate(cells) if "," in cell]
        may_be_thousands = delimiter != ";" and all(
            _GROUPED_THOUSANDS.fullmatch(cells[index]) for index in comma_indices
        )
        if may_be_thousands or "." in text:
            index = comma_indices[0]
            raise InputError(
                f"{format_location(index)}: the comma in {cells[index]!r:.40} may mark decimals or "
                "thousands; write every number with a decimal point and no commas"
            )
    return np.array(numbers)


def normalize_names(names: Sequence[str]) -> list[str]:
    """Return `names`, in canonical form if all are integers, so that 1, 01 and 1.0 match."""
    return list(map(str, parse_indices(names) or names))


def validate_names(names: Sequence[str]) -> list[str]:
    """Return `normalize_names` of `names`, or raise `InputError` for a name that looks corrupt."""
    text = "\n" + "\n".join(names)
    for pattern, cause in _INVALID_NAME_CAUSES.items():
        if match := re.search(rf"\n((?:{pattern}).*)", text, re.MULTILINE):
            raise InputError(f"the name {match[1]!r:.40} {cause}")
    if not text.isascii():
        spellings: dict[str, str] = {}
        for name in names:
            first = spellings.setdefault(unicodedata.normalize("NFKC", name), name)
            if first != name:
                raise InputError(
                    f"the names {first!a:.60} and {name!a:.60} look alike; use one spelling"
                )
    return normalize_names(names)


def may_be_unit_names(words: Sequence[str], unit_count: int) -> bool:
    """Return whether a comment's `words` could name `unit_count` units: not prose, not values."""
    if unit_count < 2 or not len(words) == len(set(normalize_names(words))) == unit_count:
        return False
    has_values = parse_indices(list(filter(is_number, words))) is None
    return not (has_values or is_index_range(words) or any(map(_STOP_WORD.fullmatch, words)))


def check_case_variants(names: Sequence[str], distinct: Collection[str]) -> None:
    """Reject `names` that differ only in case or a final period, unless both are in `distinct`."""
    if "".join(names).isdecimal():
        return
    spellings: dict[str, str] = {}
    for name in names:
        first = spellings.setdefault(name.casefold().rstrip("."), name)
        if first != name and not (first in distinct and name in distinct):
            difference = "letter case" if first.casefold() == name.casefold() else "a final period"
            raise InputError(
                f"the names {first!r:.40} and {name!r:.40} differ only in {difference}; use one "
                "spelling, or set case_sensitive (--case-sensitive) to keep them distinct"
            )
