"""Excel workbooks."""

import datetime
import re
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import ergonet as en
from reading_support import NAMES, WEIGHTS, assert_reads

EDGES = [["Source", "Target", "Weight"], ["a", "b", 0.5], ["b", "c", -1.5], ["c", "a", 2]]
SHEET_MEMBER = "xl/worksheets/sheet1.xml"


def write_workbook(path, hidden=(), **sheets):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        sheet.sheet_state = "hidden" if name in hidden else "visible"
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return path


def edit_workbook_xml(path, pattern, replacement, member_name=SHEET_MEMBER):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name).decode() for name in archive.namelist()}
    members[member_name], match_count = re.subn(pattern, replacement, members[member_name])
    assert match_count == 1
    with zipfile.ZipFile(path, "w") as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return path


@pytest.fixture
def path(tmp_path):
    return tmp_path / "net.xlsx"


@pytest.mark.parametrize("offsets", [{}, {"startrow": 3, "startcol": 2}])
def test_frames_from_pandas_anywhere_on_a_sheet(path, offsets):
    for frame in (pd.DataFrame(WEIGHTS, NAMES, NAMES), pd.DataFrame(EDGES[1:], columns=EDGES[0])):
        frame.to_excel(path, **offsets)
        assert_reads(path, WEIGHTS, NAMES)


def test_titles_notes_and_numbers_stored_as_text(path):
    rows = [
        ["My network"],
        [],
        [None, "Source", "Target", "Weight\n(nS)", "Seen"],
        [None, "a", "b", "0,5", datetime.date(2024, 3, 1)],
        [None, " b", "c", " -1,5", 'two\nlines, "quoted"\t# and more'],
        [None, "c", "a", 2],
    ]
    assert_reads(write_workbook(path, one=rows), WEIGHTS, NAMES)


def test_a_sheet_is_chosen_by_option_by_name_or_as_the_only_one(path):
    notes, values = [["x", "y", 1]], [["c", 3], ["b", 2], ["a", 1]]
    assert_reads(write_workbook(path, ["old"], empty=[], data=EDGES, old=notes), WEIGHTS, NAMES)
    write_workbook(path, notes=notes, data=EDGES)
    assert_reads(path, WEIGHTS, NAMES, variable="Data")
    for variable, cause in [(None, r"several sheets \('notes', 'data'\)"), ("x", "no sheet 'x'")]:
        with pytest.raises(en.InputError, match=cause):
            en.read_weights(path, variable=variable)
    write_workbook(
        path, notes=notes, Edges=EDGES, Thresholds=values, patterns=[["+-+"]], starts=[[0.5]]
    )
    assert_array_equal(en.read_network(path, thresholds=path).thresholds, [3, 2, 1])
    assert en.read_values(path, variable="thresholds") == dict(values)
    assert (en.read_patterns(path).tolist(), en.read_states(path)[0, 0]) == ([[1, -1, 1]], 0.5)
    with pytest.raises(en.InputError, match="name it beta"):
        en.read_network(path, beta=path)


def test_formulas_are_read_only_once_they_are_calculated(path):
    stored_result_pattern = r"</f><v ?(/>|>\d*</v>)"
    write_workbook(path, one=[*EDGES[:3], ["c", "a", "=1+1"]])
    for _ in range(2):  # without a result, and with the 0 that XlsxWriter stores
        with pytest.raises(en.InputError, match="cell C4 is a formula"):
            en.read_weights(path)
        edit_workbook_xml(path, stored_result_pattern, "</f><v>0</v>")
    edit_workbook_xml(path, ' fullCalcOnLoad="1"', "", "xl/workbook.xml")
    assert_reads(path, np.tril(WEIGHTS), NAMES)
    assert_reads(edit_workbook_xml(path, stored_result_pattern, "</f><v>2</v>"), WEIGHTS, NAMES)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (["a", "c", datetime.date(2024, 5, 1)], "line 5, column 3: '2024-05-01"),
        ([datetime.date(2024, 9, 1), "c", 1], "is a date"),
        (["a", "#REF!", 1], "spreadsheet's error"),
        (["a", "c", "#DIV/0!"], "line 5, column 3"),
        (["a", "c", True], "line 5, column 3"),
        (["a", "c", "1,500"], "the comma"),
        ([None, "c", 1], "line 5, column 1"),
    ],
)
def test_invalid_cells_are_rejected(path, row, cause):
    with pytest.raises(en.InputError, match=cause):
        en.read_weights(write_workbook(path, one=[*EDGES, row]))


@pytest.mark.parametrize("dimensions", ["A1:B2", "A1:XFD1048576"])
def test_incorrect_declared_dimensions_are_ignored(path, dimensions):
    assert_reads(
        edit_workbook_xml(write_workbook(path, one=EDGES), "A1:C4", dimensions), WEIGHTS, NAMES
    )


def test_a_file_that_is_not_a_workbook_is_rejected(path):
    for content in (write_workbook(path, one=EDGES).read_bytes()[:900], b"a,b,1\n"):
        path.write_bytes(content)
        with pytest.raises(en.InputError, match=r"not a \.xlsx file"):
            en.read_weights(path)
