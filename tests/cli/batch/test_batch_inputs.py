"""A batch's rows from files as people save them, and its template."""

import pytest

from dspark.cli.batch.inputs import open_input
from dspark.cli.batch.template import Template
from dspark.runtime.errors import DsparkError

CELLS = [{"id": "1", "the text": 'Café, "très" bon;\nvraiment'}, {"id": "2", "the text": ""}]
CLEAN = 'id,the text\n1,"Café, ""très"" bon;\nvraiment"\n2,\n'


def read(path, content, encoding="utf-8", newline="\n"):
    path.write_text(content, encoding=encoding, newline=newline)
    source = open_input(str(path), path.with_name("out.csv"))
    return list(source.rows()), source


@pytest.mark.parametrize(
    ("content", "encoding", "newline"),
    [
        (CLEAN, "utf-8", "\n"),
        (CLEAN, "utf-8-sig", "\r\n"),
        (CLEAN, "utf-8", "\r"),
        ('id\tthe text\n1\t"Café, ""très"" bon;\nvraiment"\n2\n', "utf-16", "\r\n"),
        ('sep=;\nid;the text\n1;"Café, ""très"" bon;\nvraiment"\n2;', "utf-8", "\r\n"),
        ('\n;;\n"id"; the text ;\n1; "Café, ""très"" bon;\nvraiment";\n;;\n2;;\n\n', "utf-8", "\n"),
    ],
)
def test_a_csv_file_reads_the_same_however_it_was_saved(tmp_path, content, encoding, newline):
    rows, _ = read(tmp_path / "in.CSV", content, encoding, newline)
    assert [(row.cells, row.fault) for row in rows] == [(cells, None) for cells in CELLS]


def test_one_column_keeps_its_commas(tmp_path):
    assert read(tmp_path / "in.csv", "text\nYes, please; thanks\n")[0][0].cells == {"text": "Yes, please; thanks"}


def test_a_cell_keeps_its_indentation(tmp_path):
    assert read(tmp_path / "in.csv", "id,code\n1,    pass\n")[0][0].cells["code"] == "    pass"


def test_a_row_with_too_many_cells_names_its_line(tmp_path):
    rows, _ = read(tmp_path / "in.csv", 'id,text\n1,"a\nb"\n\n2,Yes, please\n')
    assert rows[0].fault is None and rows[1].fault.startswith("Line 5 has 3 cells")


@pytest.mark.parametrize(
    ("name", "content", "encoding", "message"),
    [
        ("in.csv", CLEAN, "cp1252", "CSV UTF-8"),
        ("in.csv", 'id,text\n1,"open\n2,b\n', "utf-8", "line 2: the quotes"),
        ("in.csv", "a,b,a\n1,2,3\n", "utf-8", "two columns named a"),
        ("in.jsonl", '[\n{"a":\n1}]', "utf-8", "Line 1 is not JSON"),
        ("in.xlsx", "x", "utf-8", "Save the rows as CSV"),
    ],
)
def test_a_file_that_cannot_be_read_names_the_cause(tmp_path, name, content, encoding, message):
    with pytest.raises(DsparkError, match=message):
        read(tmp_path / name, content, encoding)


def test_a_template_fills_in_each_column_once():
    template = Template('As {{"a": 1}}: {price: net} { a.b } {a.b}{none}')
    assert template.prefix == 'As {"a": 1}: '
    assert template.fill({"price: net": [1.5], "a.b": "{none}", "none": None}) == 'As {"a": 1}: [1.5] {none} {none}'


def test_a_columns_case_counts_only_where_it_tells_two_apart():
    template, cells = Template("{review} {id} {ID}"), {"Review": "Good", "id": 1, "ID": 2}
    template.match(cells, "in.csv")
    assert template.fill(cells) == "Good 1 2"


@pytest.mark.parametrize(
    ("text", "message"),
    [("Sum up.", "names no column"), ("{reviw}", "Did you mean review"), ('{review} as {"a": 1}', "write {{ or }}")],
)
def test_a_mistake_in_a_template_lists_the_columns(text, message):
    with pytest.raises(DsparkError, match=message) as caught:
        Template(text).match(["id", "review"], "in.csv")
    assert "{id}, {review}" in str(caught.value)
