"""Convert one sheet of an Excel workbook to tab-separated text, in which line n is row n."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from ...errors import InputError, TooLarge
from ..input_files import check_declared_size, check_text_size, convert_library_errors
from .cells import quote_cell

_MAX_CELLS = 2**24
_EXCEL_MAX_ROWS = 2**20
_EXCEL_MAX_COLUMNS = 2**14


def is_workbook(path: Path) -> bool:
    return path.suffix.lower() in (".xlsx", ".xlsm")


def read_sheet_as_text(path: Path, sheet_name: str | None, default_names: tuple[str, ...]) -> str:
    """Return the sheet `sheet_name`, or the only visible one with data or in `default_names`."""
    from openpyxl import load_workbook

    with convert_library_errors(".xlsx"), path.open("rb") as stream, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # about styles and extensions
        with zipfile.ZipFile(stream) as archive:
            check_text_size(sum(member.file_size for member in archive.infolist()))
            is_stale = _requires_recalculation(archive)
        # openpyxl loads either formulas or their results, and a missing result shows only in both.
        options = {"read_only": True, "keep_links": False}
        with (
            closing(load_workbook(stream, **options)) as formula_workbook,
            closing(load_workbook(stream, **options, data_only=True)) as result_workbook,
        ):
            sheet = _select_sheet(formula_workbook.worksheets, sheet_name, default_names)
            return "\n".join(_iterate_lines(sheet, result_workbook[sheet.title], is_stale))


def _requires_recalculation(archive: zipfile.ZipFile) -> bool:
    """Programs that cannot evaluate formulas store 0 for each, and set this flag."""
    names = [name for name in archive.namelist() if name.endswith("workbook.xml")]
    return any(re.search(rb'fullCalcOnLoad="(1|true)"', archive.read(name)) for name in names)


def _select_sheet(sheets: list[Any], name: str | None, default_names: tuple[str, ...]) -> Any:
    if name is not None:
        for sheet in sheets:
            if sheet.title.strip().casefold() == str(name).strip().casefold():
                return sheet
        raise InputError(f"it has no sheet {name!r}, only {_format_titles(sheets)}")
    nonempty = [sheet for sheet in sheets if sheet.sheet_state == "visible" and _has_data(sheet)]
    if not nonempty:
        raise InputError("no visible sheet holds data")
    preferred = [sheet for sheet in nonempty if sheet.title.strip().lower() in default_names]
    candidates = preferred or nonempty
    if len(candidates) > 1:
        rename_hint = f"name it {default_names[0]}, " if default_names and not preferred else ""
        raise InputError(
            f"it has several sheets ({_format_titles(nonempty)}); save the one to read by itself, "
            f"{rename_hint}or choose it with variable"
        )
    return candidates[0]


def _format_titles(sheets: list[Any]) -> str:
    return ", ".join(repr(sheet.title) for sheet in sheets)


def _has_data(sheet: Any) -> bool:
    return any(cell.value is not None for row in _iterate_rows(sheet) for cell in row)


def _iterate_rows(sheet: Any) -> Iterator[Any]:
    """Yield the stored rows. A sheet's declared dimensions are often too small or too large."""
    declared_cell_count = (sheet.max_row or 0) * (sheet.max_column or 0)
    if declared_cell_count > _EXCEL_MAX_ROWS * _EXCEL_MAX_COLUMNS:
        check_declared_size(declared_cell_count)
    sheet.reset_dimensions()
    cell_count = 0
    for row_number, row in enumerate(sheet.iter_rows(), 1):
        cell_count += len(row)
        if row_number > _EXCEL_MAX_ROWS or cell_count > _MAX_CELLS:
            raise TooLarge(
                f"a sheet is limited to {_EXCEL_MAX_ROWS} rows and {_MAX_CELLS} cells, including "
                "the empty ones on their left; save it as CSV"
            )
        yield row


def _iterate_lines(formula_sheet: Any, result_sheet: Any, is_stale: bool) -> Iterator[str]:
    result_rows = enumerate(_iterate_rows(result_sheet))  # parsed only up to the last formula
    for row_index, row in enumerate(_iterate_rows(formula_sheet)):
        values = [cell.value for cell in row]
        formula_columns = [column for column, cell in enumerate(row) if cell.data_type == "f"]
        if formula_columns:
            result_row = next(cells for index, cells in result_rows if index == row_index)
            for column in formula_columns:
                values[column] = _get_formula_result(result_row[column], is_stale)
        yield "\t".join(map(_format_cell, values))


def _get_formula_result(cell: Any, is_stale: bool) -> Any:
    is_missing = cell.value is None and cell.data_type != "str"  # "str" means an empty string.
    if is_missing or (is_stale and cell.value == 0):
        raise InputError(
            f"cell {cell.coordinate} is a formula that was never calculated; recalculate and save "
            "the workbook in a spreadsheet program, or store the cell as text if it is a name"
        )
    return cell.value


def _format_cell(value: Any) -> str:
    if isinstance(value, int | float):
        return repr(value)
    text = "" if value is None else re.sub(r"\s*[\r\n]\s*", " ", str(value).strip())
    return quote_cell(text) if text else ""
