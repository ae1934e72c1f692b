import io

import docx
import pytest
from docx.oxml import OxmlElement
from pypdf import PdfWriter
from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject

from tierline.foundation.documents import UnreadableDocumentError, extract_sections, office


def saved(write):
    write(file := io.BytesIO())
    return file.getvalue()


def pdf(*pages, password=None):
    def named(**entries):
        return DictionaryObject({NameObject(f"/{name}"): value for name, value in entries.items()})

    writer = PdfWriter()
    font = named(Type=NameObject("/Font"), Subtype=NameObject("/Type1"), BaseFont=NameObject("/Helvetica"))
    for text in pages:
        page, stream = writer.add_blank_page(300, 300), DecodedStreamObject()
        stream.set_data(f"BT /F 12 Tf 20 200 Td ({text}) Tj ET".encode())
        page[NameObject("/Resources")] = named(Font=named(F=font))
        page.replace_contents(stream)
    if password is not None:
        writer.encrypt(password, "owner")
    return saved(writer.write)


@pytest.mark.parametrize("password", [None, ""])
def test_a_pdf_is_cited_by_page(password):
    assert extract_sections(pdf("One", "", "Three", password=password), ".pdf") == [
        ("page 1", "One"),
        ("page 3", "Three"),
    ]


def test_a_word_file_gives_its_headings_tables_and_tracked_insertions(monkeypatch):
    document = docx.Document()
    document.add_heading("Returns", 1)
    paragraph = document.add_paragraph("Within ")
    paragraph._p.append(inserted := OxmlElement("w:ins"))
    inserted.append(paragraph.add_run("30 days.")._r)
    document.add_heading("Fees", 2)
    for cell, text in zip(document.add_table(2, 2)._cells, ["item", "fee", "hinge", "2"], strict=True):
        cell.text = text
    content = saved(document.save)

    assert extract_sections(content, ".docx") == [
        ("Returns", "Within 30 days."),
        ("Returns > Fees", "item: hinge; fee: 2"),
    ]
    monkeypatch.setattr(office, "MAX_UNPACKED", 1000)
    with pytest.raises(UnreadableDocumentError, match="unpacks to more than 1,000 bytes"):
        extract_sections(content, ".docx")


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_markdown_is_cited_by_its_headings(ending):
    text = "\ufeff---\na: b\n---\n# Guide #\n## C#\n```sh\n# no heading\n```\n\nLeave\n=====\ncafe\u0301\xa0x\n# Alone"
    assert extract_sections(text.replace("\n", ending).encode(), ".md") == [
        ("", "---\na: b\n---"),
        ("Guide > C#", "```sh\n# no heading\n```"),
        ("Leave", "café x"),
        ("Alone", "Alone"),
    ]


def test_colours_and_characters_that_cannot_be_seen_are_dropped():
    assert extract_sections("\x1b[32mre\xadfund\u200bs\x1b[0m".encode(), ".txt") == [("", "refunds")]


def test_html_gives_what_a_reader_sees_in_the_encoding_that_it_declares():
    page = """<meta charset="windows-1252"><style>p {}</style><nav>Home</nav><h1>Café</h1><script>x()</script>
        <!-- no --><p><a href="mailto:a@example.com">Write</a> to a_b<b>&#64;</b>example.com"""
    assert extract_sections(page.encode("cp1252"), ".html") == [("Café", "Write to a_b@example.com")]


def test_html_whose_tags_are_never_closed_is_read():
    assert "end" in extract_sections(b"<div>word " * 2000 + b"end", ".html")[0].text


@pytest.mark.parametrize(
    "text",
    [
        'sku,name,price\n007,"nut, small",1.50\n',
        "sku;name;price\r\n007;nut, small;1.50\r\n",
        "sku\tname\tprice\r007\tnut, small\t1.50",
        "sep=|\nsku|name|price\n007|nut, small|1.50\n",
        '\ufeff"sku", "name", "price",\n007, "nut,\nsmall", 1.50,\n,,,\n',
    ],
)
def test_a_row_names_its_values_however_the_table_was_saved(text):
    assert extract_sections(text.encode(), ".csv") == [("row 2", "sku: 007; name: nut, small; price: 1.50")]


def test_a_title_above_the_header_and_a_cell_beyond_it_are_kept():
    found = extract_sections(b"Stock\n\nsku,units\nA,1\nB,2,late\n", ".csv")
    assert found == [("rows 1-5", "Stock\n\nsku: A; units: 1\n\nsku: B; units: 2; late")]


def test_json_names_its_values_and_keeps_their_spelling():
    found = extract_sections(
        rb'{"shop": {"tags": ["caf\u00e9", "\ud800"], "fee": 1.50, "fee": null, "open": true}}', ".json"
    )
    assert found == [("", "shop.tags: café\nshop.tags: ?\nshop.fee: 1.50\nshop.open: true")]
    assert extract_sections(b'[{"a": 1}, {"a": 2}]', ".json") == [("items 1-2", "a: 1\n\na: 2")]
    assert extract_sections(b'{"a": 1}\r\n\r\n{"a": 2}\r\n', ".jsonl") == [("lines 1-3", "a: 1\n\na: 2")]


@pytest.mark.parametrize(
    ("content", "suffix", "reason"),
    [
        ("text".encode("utf-16"), ".txt", "line 1 is not UTF-8"),
        ("text".encode("utf-16-le"), ".md", "NUL bytes"),
        (b'a,b\n1,2\n3,"4\n5,6', ".csv", "row 3 is not valid CSV"),
        (b'{"a": 1}\n{"a": }', ".jsonl", "line 2, column 7"),
        (b"[" * 100_000, ".json", "nested too deeply"),
        (b'{"%b": [%b1]}' % (b"k" * 10_000, b"1," * 2000), ".json", "more than 10,000,000 characters"),
        (b"text", ".pdf", "not a valid .pdf file"),
        (b"text", ".docx", "not a valid .docx file"),
        (pdf(""), ".pdf", "OCR"),
        (pdf("One", password="secret"), ".pdf", "needs a password"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_says_why(content, suffix, reason):
    with pytest.raises(UnreadableDocumentError, match=reason):
        extract_sections(content, suffix)
