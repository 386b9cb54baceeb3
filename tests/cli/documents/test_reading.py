import datetime
import struct
import zipfile

import openpyxl
import pytest
from pypdf.generic import ArrayObject, NameObject, TextStringObject
from sample_documents import SCAN, names, paragraph, pdf_writer, write_docx, write_ods, write_pdf, write_zip

from dspark.cli.documents.errors import UNPACKED_BYTES
from dspark.cli.documents.reading import read_document
from dspark.runtime.errors import DsparkError

CLEAN_CSV = 'name,price\nCafé,"1,5"\nTea,2'


def refusal(path):
    with pytest.raises(DsparkError) as caught:
        read_document(path)
    assert path.name in caught.value.cause
    return str(caught.value)


def write_xlsx(path, **cells):
    book = openpyxl.Workbook()
    for place, value in cells.items():
        book.active[place] = value
    book.save(path)
    return path


def test_a_pdf_is_read_by_page_whatever_its_name(tmp_path):
    assert read_document(write_pdf(tmp_path / "download", "Only page")) == "Only page"
    assert read_document(write_pdf(tmp_path / "A.PDF", "One", "Two")) == "[Page 1]\nOne\n\n[Page 2]\nTwo"


def test_what_was_typed_into_a_pdf_form_is_read(tmp_path):
    writer = pdf_writer("Your name:")
    field = names(FT=NameObject("/Tx"), T=TextStringObject("name"), V=TextStringObject("Ada"))
    writer.root_object[NameObject("/AcroForm")] = names(Fields=ArrayObject([writer._add_object(field)]))
    writer.write(tmp_path / "form.pdf")
    assert read_document(tmp_path / "form.pdf") == "Your name:\n\n[Form fields]\nname: Ada"


def test_a_scan_is_refused_and_scanned_pages_are_named(tmp_path, capsys):
    assert "scanned" in refusal(write_pdf(tmp_path / "a.pdf", SCAN, SCAN))
    assert "[Page 2]\n(no text)" in read_document(write_pdf(tmp_path / "b.pdf", "Cover", SCAN, b""))
    assert capsys.readouterr().err.endswith("b.pdf has pages that are only images, and are not read: 2.\n")


def test_only_a_password_that_is_needed_to_open_a_file_stops_it(tmp_path):
    assert "encrypted" in refusal(write_pdf(tmp_path / "a.pdf", "Secret", user_password="word"))
    assert read_document(write_pdf(tmp_path / "b.pdf", "Open", user_password="", owner_password="word")) == "Open"
    (tmp_path / "c.docx").write_bytes(bytes.fromhex("d0cf11e0") + "EncryptedPackage".encode("utf-16-le"))
    assert "encrypted" in refusal(tmp_path / "c.docx")


def test_word_keeps_tables_and_accepts_tracked_changes(tmp_path):
    rows = "".join(f"<w:tr>{''.join(f'<w:tc>{paragraph(cell)}</w:tc>' for cell in row)}</w:tr>" for row in ("ab", "12"))
    change = "<w:p><w:del><w:r><w:delText>old</w:delText></w:r></w:del><w:ins><w:r><w:t>new</w:t></w:r></w:ins></w:p>"
    path = write_docx(tmp_path / "a.docx", f"{paragraph('2*3 模型 a_b')}<w:tbl>{rows}</w:tbl>{change}")
    assert read_document(path) == "2*3 模型 a_b\n\n| a | b |\n| --- | --- |\n| 1 | 2 |\n\nnew"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_page_loses_its_code_and_keeps_its_text(tmp_path, encoding):
    (tmp_path / "a.html").write_text(
        "<meta charset=cp1252><title>Café</title><style>p {}</style><script>run()</script><nav>Home</nav><nav>Up</nav>"
        '<h1>Prices</h1><ul><li>10<sup>2</sup><li><img src="data:,AAAA" alt="A cup"></ul>',
        encoding=encoding,
    )
    assert read_document(tmp_path / "a.html") == "Café\n\nHome\n\nUp\n\n# Prices\n\n* 10<sup>2</sup>\n* [Image: A cup]"


def test_a_page_is_never_cut(tmp_path):
    (tmp_path / "a.html").write_text("<p>line" * 2000 + "<div>" * 270 + "deep" + "</div>" * 270 + "</html>last")
    assert read_document(tmp_path / "a.html").split() == ["line"] * 2000 + ["deep", "last"]


def test_a_workbook_shows_every_sheet_as_its_program_would(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["a,b", 0.1 + 0.2, 3.0, True, datetime.date(2024, 2, 1), 0.07, 501, "=B1*2"])
    book.active["F1"].number_format, book.active["G1"].number_format = "0%", "00000"
    book.create_sheet("Unused")
    book.create_sheet("Notes")["B3"] = "模型"
    book.save(tmp_path / "a.xlsx")
    expected = '[Sheet: Sheet]\n"a,b",0.3,3,TRUE,2024-02-01,7%,00501,=B1*2\n\n[Sheet: Notes]\n,模型'
    assert read_document(tmp_path / "a.xlsx") == expected
    assert read_document(write_ods(tmp_path / "a.ods", [["Tea", 2]])) == "[Sheet: Costs]\nTea,2"


def test_a_formula_shows_its_stored_result_and_a_wrong_size_cuts_nothing(tmp_path):
    with zipfile.ZipFile(write_xlsx(tmp_path / "a.xlsx", A1=2, A2="=A1*2")) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    sheet = parts["xl/worksheets/sheet1.xml"].replace(b"<v />", b"<v/>").replace(b"<v></v>", b"<v/>")
    parts["xl/worksheets/sheet1.xml"] = sheet.replace(b"<v/>", b"<v>4</v>").replace(b"A1:A2", b"A1:A1")
    assert read_document(write_zip(tmp_path / "b.xlsx", parts)) == "[Sheet: Sheet]\n2\n4"


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN_CSV, "utf-8-sig"),
        ("name;price\nCafé;1,5\nTea;2\n", "utf-8"),
        ("sep=;\nname;price;;\nCafé;1,5;;\n;;;\nTea;2;;\n;;;\n", "utf-8-sig"),
        ("name\tprice\nCafé\t1,5\nTea\t2\n", "utf-16"),
    ],
)
def test_a_csv_as_excel_saves_it_reads_like_a_clean_one(tmp_path, text, encoding):
    (tmp_path / "a.csv").write_text(text, encoding=encoding, newline="\r\n")
    assert read_document(tmp_path / "a.csv") == CLEAN_CSV


@pytest.mark.parametrize("text", ["Tea;1,5\nCafé;2,5", 'a,b\n"open,1\nc,2', "note\none; two\nthree"])
def test_a_csv_in_doubt_stays_as_it_was_written(tmp_path, text):
    (tmp_path / "a.csv").write_text(text, encoding="utf-8")
    assert read_document(tmp_path / "a.csv") == text


def test_a_csv_in_an_old_encoding_names_the_way_to_save_it(tmp_path):
    (tmp_path / "a.csv").write_text(CLEAN_CSV, encoding="cp1252")
    assert "CSV UTF-8" in refusal(tmp_path / "a.csv")


@pytest.mark.parametrize("suffix", ["pdf", "docx", "xlsx", "xls", "ods"])
def test_a_damaged_or_empty_document_is_refused(tmp_path, suffix):
    (path := tmp_path / f"a.{suffix}").write_text("Something else")
    assert "damaged" in refusal(path)
    path.write_text("")
    assert "empty" in refusal(path)


def test_a_document_that_unpacks_to_too_much_is_refused(tmp_path):
    for path in (
        write_docx(tmp_path / "a.docx", " " * UNPACKED_BYTES),
        write_zip(tmp_path / "a.xlsx", {"xl/media/a.png": bytes(2 * UNPACKED_BYTES)}),
        write_pdf(tmp_path / "a.pdf", *[b" " * (UNPACKED_BYTES // 3)] * 4),
        write_xlsx(tmp_path / "wide.xlsx", XFD1="far", **{f"A{row}": 1 for row in range(1, 2100)}),
    ):
        assert "more than 32 MB" in refusal(path)


def test_an_archive_that_understates_its_size_is_refused(tmp_path):
    data = bytearray(write_ods(tmp_path / "a.ods", [["Tea" * 1000]]).read_bytes())
    struct.pack_into("<I", data, data.rindex(b"PK\x01\x02") + 24, 10)
    (tmp_path / "a.ods").write_bytes(data)
    assert "damaged" in refusal(tmp_path / "a.ods")
