"""However a table was saved, it reads the same, or the message names the cause."""

import csv
import datetime
import io
import json
import os
import threading
import tracemalloc

import openpyxl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from loramux.datafiles import ReadOptions, open_table
from loramux.datafiles.examples import read_examples
from loramux.errors import InvalidInput

HEADER = ["text", "label"]
ROWS = [
    ["Where is my card, please?", "card arrival"],
    ["Zoë paid £5 at the café; twice", "NA"],
    ['She said "no"\nand left', "007"],
    ["null", "None"],
]


def delimited(rows, delimiter=",", ending="\r\n", **options):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator=ending, **options).writerows(rows)
    return text.getvalue()


def workbook(**sheets):
    book, content = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(content)
    return content.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(name, content, skip=False, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        read.notices = []
        reading = ReadOptions(notify=read.notices.append, **options)
        examples = read_examples(tmp_path / name, "text-classification", reading, skip)
        return [[example.text, *example.labels] for example in examples]

    return read


OBJECTS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
LINES = "\n".join(json.dumps(item, ensure_ascii=False) for item in OBJECTS)
LAYOUTS = {
    "clean": [HEADER, *ROWS],
    "title": [["Support tickets"], ["Exported", "today"], [], HEADER, *ROWS],
    "title that is a column's name": [["Text"], HEADER, *ROWS],
    "blank rows": [[], HEADER, ["", ""], *ROWS[:2], [], *ROWS[2:], [" "]],
    "header case": [[" TEXT ", "Label_Name"], *ROWS],
    "pandas index": [["", *HEADER], *([str(number), *row] for number, row in enumerate(ROWS))],
    "other order": [["id", "Category", "Message"], *(["1", *row[::-1]] for row in ROWS)],
    "empty columns": [[*row, "", ""] for row in [HEADER, *ROWS]],
    "two files joined": [HEADER, *ROWS[:2], HEADER, *ROWS[2:]],
    "spaces around labels": [HEADER, *([text, f" {label} "] for text, label in ROWS)],
}
SAVERS = {
    "comma.csv": delimited,
    "semicolon.csv": lambda rows: delimited(rows, ";"),
    "hint.csv": lambda rows: "sep=;\n" + delimited(rows, ";"),
    "pipe.csv": lambda rows: delimited(rows, "|", "\n"),
    "quoted.CSV": lambda rows: delimited(rows, quoting=csv.QUOTE_ALL),
    "old-mac.csv": lambda rows: delimited(rows, ending="\r", quoting=csv.QUOTE_ALL),
    "bom.csv": lambda rows: delimited(rows).encode("utf-8-sig"),
    "windows.csv": lambda rows: delimited(rows).encode("cp1252"),
    "tab.tsv": lambda rows: delimited(rows, "\t"),
    "unicode-text.txt": lambda rows: delimited(rows, "\t").encode("utf-16"),
    "book.xlsx": lambda rows: workbook(Sheet=rows),
    "book-misnamed.csv": lambda rows: workbook(Sheet=rows),
}


@pytest.mark.parametrize("name", SAVERS)
def test_every_layout_reads_as_the_clean_file(read, name):
    for layout, rows in LAYOUTS.items():
        assert read(name, SAVERS[name](rows)) == ROWS, layout


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", LINES),
        ("a.jsonl", ("\r\n" + LINES.replace("\n", "\r\n\r\n")).encode("utf-16")),
        ("a.txt", LINES.encode("utf-8-sig")),
        ("a.json", json.dumps(OBJECTS, indent=2)),
    ],
    ids=["clean", "powershell", "misnamed", "list"],
)
def test_json_reads_as_the_clean_file(read, name, content):
    assert read(name, content) == ROWS


CELLS = st.text(st.sampled_from(list("ab ,;|\"'\né€北✓👩\u2028")), min_size=1).map(str.strip).filter(bool)


@settings(derandomize=True, max_examples=150, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    st.lists(st.lists(CELLS, min_size=2, max_size=2), min_size=1, max_size=6),
    st.sampled_from(",;\t|"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
)
def test_whatever_the_csv_module_writes_is_read_back(read, rows, delimiter, encoding):
    assert read("a.csv", delimited([HEADER, *rows], delimiter).encode(encoding)) == rows


def test_an_encoding_that_shows_only_late_in_the_file_is_found(read):
    rows = [["plain", "a"]] * 20_000 + [["café", "b"]]
    assert read("a.csv", delimited([HEADER, *rows]).encode("cp1252"))[-1] == ["café", "b"]
    assert "windows-1252" in read.notices[0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("text", ["é", "5 €", "it’s", "BMW é", '<meta charset="koi8-r"> é'])
def test_one_short_text_is_enough_to_tell_the_encoding(read, text, encoding):
    assert read("a.csv", f"text,label\n{text},a".encode(encoding)) == [[text, "a"]]


def test_another_encoding_can_be_named(read):
    assert read("a.csv", "text,label\nпривет,a".encode("cp1251"), encoding="cp1251") == [["привет", "a"]]


def test_quotes_in_a_tsv_with_no_quoting_are_text(read):
    rows = [['"Wow" she said', "a"], ['"never closed', "b"], ['ends in a quote"', "c"]]
    assert read("a.tsv", "\n".join(map("\t".join, [HEADER, *rows]))) == rows
    assert read("a.tsv", "\n".join(map("\t".join, [HEADER, *rows[1:]]))) == rows[1:]


def test_columns_are_chosen_by_name_or_number(read):
    content = "Satz;Klasse\nhallo;question\ntschüss;b\n"
    expected = [["hallo", "question"], ["tschüss", "b"]]
    assert read("a.csv", content, columns={"text": "satz", "label": "2"}) == expected
    assert (
        read("a.csv", content.split("\n", 1)[1], columns={"text": "1", "label": "2"}, has_header=False)
        == expected
    )


def test_workbook_cells_read_as_they_are_shown(read):
    book, content = openpyxl.Workbook(), io.BytesIO()
    for row in [HEADER, ["a", 7], ["b", 2.0], ["c", True], ["d", datetime.date(2024, 1, 2)], [12, 0.5]]:
        book.active.append(row)
    book.active["B2"].number_format = "000"
    book.save(content)
    assert read("a.xlsx", content.getvalue()) == [
        ["a", "007"],
        ["b", "2"],
        ["c", "TRUE"],
        ["d", "2024-01-02"],
        ["12", "0.5"],
    ]


def test_the_sheet_with_the_data_is_found_or_asked_for(read):
    assert read("a.xlsx", workbook(Notes=[["Read me first"]], Data=[HEADER, *ROWS], Empty=[])) == ROWS
    both = workbook(Train=[HEADER, *ROWS], Test=[HEADER, ROWS[0]])
    with pytest.raises(InvalidInput, match=r"'Train', 'Test'\. Choose with --sheet"):
        read("a.xlsx", both)
    assert read("a.xlsx", both, sheet="test") == ROWS[:1]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "text,label,category\na,b,c", "could be 'label' or 'category'. Choose with --label-column"),
        ("a.csv", "text,Text,label\na,b,c", "could be 'text' or 'Text'. Choose with --text-column"),
        ("a.csv", "text,text,label\na,b,c", r"could be 'text' or 'text \(2\)'"),
        ("a.csv", "Satz,Klasse\na,question\nb,c", "It has 'Satz', 'Klasse'. Choose with --text-column"),
        ("a.csv", "hello,a\nbye,b", "--no-header"),
        ("a.csv", "text,label\nok,a\nwell, then,b\nok,c", "row 3: it has more cells"),
        ("a.csv", "text,label,\nok,a,\nwell, then,b\nok,c,", "row 3: it has more cells"),
        ("a.csv", 'text,label\n"two\nlines",a\n\n"open,b\nok,c', "row 4: its quotes"),
        ("a.csv", "text,label\nok,a\nno label", "row 3: 'label' is empty"),
        (
            "a.csv",
            "text,label\né,a\n".encode() + b"x" * 300 + b"\xe9,b",
            "row 3: 'text' is not valid in the encoding",
        ),
        ("a.csv", "text,label\na,b".encode("utf-16-le"), "--encoding utf-16-le"),
        ("a.csv", "text,label\n", "no rows of data"),
        ("a.csv", "\n\n", "is empty"),
        ("a.xls", b"\xd0\xcf\x11\xe0rest", "old or password-protected"),
        ("a.xlsx", workbook(Sheet=[HEADER, *ROWS])[:900], "not a readable xlsx"),
        ("a.xlsx", workbook(Sheet=[HEADER, ["a", "#N/A"]]), "spreadsheet error #N/A"),
        ("a.jsonl", LINES + '\n{"text": "cut', "row 5: it is not valid JSON"),
        ("a.jsonl", '{"text": "a", "label": "x", "label": "y"}', "two values"),
        ("a.jsonl", '{"text": "\\ud800", "label": "x"}', "not valid in the encoding"),
        ("a.jsonl", '{"text": "a", "label": NaN}', "'label' is empty"),
        ("a.jsonl", '{"text": {"en": "a"}, "label": "x"}', "must be text"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_a_file_that_cannot_be_read_safely_is_refused_with_the_cause(read, name, content, cause):
    with pytest.raises(InvalidInput, match=cause):
        read(name, content)


def test_an_unclosed_quote_costs_only_its_own_row(read):
    assert read("a.csv", 'text,label\n"open,a\nnext,b\nlast,c\n', skip=True) == [["next", "b"], ["last", "c"]]
    assert "row 2" in read.notices[0]


def test_one_column_of_prose_keeps_its_commas(tmp_path):
    (tmp_path / "a.csv").write_text("text\nWell, hello\nOne, two, three\nplain\n")
    with open_table(tmp_path / "a.csv", ReadOptions()) as table:
        assert [row.text("text") for row in table.rows] == ["Well, hello", "One, two, three", "plain"]


def test_a_pipe_can_be_read(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_text, args=("text,label\na,b\n",), daemon=True).start()
    with open_table(pipe, ReadOptions()) as table:
        assert [row.cells for row in table.rows] == [{"text": "a", "label": "b"}]


@pytest.mark.parametrize(
    ("name", "header", "line"),
    [("a.csv", "text,label\n", "{},a\n"), ("a.jsonl", "", '{{"text": "{}"}}\n'), ("a.txt", "", "{}\n")],
)
def test_memory_does_not_grow_with_the_file(tmp_path, name, header, line):
    (tmp_path / name).write_text(header + line.format("word " * 200) * 8000)
    tracemalloc.start()
    try:
        with open_table(tmp_path / name, ReadOptions()) as table:
            assert sum(1 for _ in table.rows) == 8000
        assert tracemalloc.get_traced_memory()[1] < (tmp_path / name).stat().st_size / 8
    finally:
        tracemalloc.stop()
