import csv
import datetime

import openpyxl
import pytest

from loramux.datafiles import ReadOptions, open_table
from loramux.datafiles.writing import file_writer
from loramux.errors import InvalidInput

FORMULAS = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", " =1", "＝1", '=HYPERLINK("x")']


def write(path, columns, rows, notices=None):
    with file_writer(path, columns, ",", ([] if notices is None else notices).append) as add:
        for row in rows:
            add(dict(zip(columns, row, strict=True)))


@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("a.tsv", "\t")])
def test_no_cell_or_header_of_a_csv_is_a_formula(tmp_path, name, delimiter):
    write(tmp_path / name, ["=head"], [[text] for text in [*FORMULAS, "-5", -0.5, "a=b"]])
    with (tmp_path / name).open(encoding="utf-8-sig", newline="") as file:
        cells = [row[0] for row in csv.reader(file, delimiter=delimiter)]
    assert cells == ["'=head", *(f"'{text}" for text in FORMULAS), "-5", "-0.5", "a=b"]


def test_a_workbook_holds_formulas_as_text(tmp_path):
    write(tmp_path / "a.xlsx", ["=head"], [[text] for text in [*FORMULAS, "bell\a"]])
    cells = [row[0] for row in openpyxl.load_workbook(tmp_path / "a.xlsx").active]
    assert {cell.data_type for cell in cells} == {"s"}
    assert [cell.value for cell in cells] == ["=head", *FORMULAS, "bell\ufffd"]


def test_a_workbooks_numbers_and_dates_are_written_back_as_they_were(tmp_path):
    book, row = openpyxl.Workbook(), ["007", 12.5, datetime.datetime(2024, 1, 2), True]
    book.active.append(["text", "amount", "day", "paid"])
    book.active.append(row)
    book.save(tmp_path / "in.xlsx")
    with open_table(tmp_path / "in.xlsx", ReadOptions()) as table:
        write(tmp_path / "out.xlsx", table.columns, (row.cells.values() for row in table.rows))
    assert list(list(openpyxl.load_workbook(tmp_path / "out.xlsx").active.values)[1]) == row


def test_a_failure_keeps_the_old_file_and_the_rows_so_far(tmp_path):
    (tmp_path / "a.xlsx").write_text("old")
    notices = []
    with pytest.raises(InvalidInput, match="more than xlsx allows"):
        write(tmp_path / "a.xlsx", ["text"], [["fine"], ["x" * 40_000]], notices)
    assert (tmp_path / "a.xlsx").read_text() == "old"
    assert list(openpyxl.load_workbook(tmp_path / "a.partial.xlsx").active.values) == [("text",), ("fine",)]
    assert "a.partial.xlsx" in notices[0]
