"""Parsers for PDF and Word files. Both formats are compressed, so their unpacked size is limited too."""

import io
import json
import re
import subprocess
import sys
from collections.abc import Iterator
from typing import IO, Any

from tierline.foundation.documents import pdf_worker
from tierline.foundation.documents.markup import OutlineLine, split_by_headings
from tierline.foundation.documents.section import MAX_CHARACTERS, DocumentSection, UnreadableDocumentError, check_count
from tierline.foundation.documents.structured import label_rows

MAX_PAGES = 5000
MAX_UNPACKED = 200_000_000  # Bytes in a Word file.
MAX_XML_NODES = 3_000_000  # Its elements and attributes.

_WORD_NAMESPACE = "{http://schemas.openxmlformats.org/wordprocessingml/2006/main}"
_TEXT_OF_TAG = {
    f"{_WORD_NAMESPACE}tab": " ",
    f"{_WORD_NAMESPACE}br": "\n",
    f"{_WORD_NAMESPACE}cr": "\n",
    f"{_WORD_NAMESPACE}noBreakHyphen": "-",
    f"{_WORD_NAMESPACE}p": "\n",
}
_HEADING = re.compile(r"heading ([1-9])|title", re.IGNORECASE)


def parse_pdf(content: bytes) -> Iterator[DocumentSection]:
    # -P keeps this folder off the path, where its modules could hide the libraries' own.
    command = [sys.executable, "-P", pdf_worker.__file__, str(MAX_PAGES), str(MAX_CHARACTERS)]
    # In a session of its own: a Ctrl-C that ended it would be remembered as a problem of the file.
    process = subprocess.run(
        command, input=content, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True, check=False
    )
    if process.returncode:
        raise UnreadableDocumentError("it takes too much time or memory to read. Split it, or save it again.")
    outcome = json.loads(process.stdout)
    if "refusal" in outcome:
        raise UnreadableDocumentError(outcome["refusal"])
    if not any(map(str.strip, outcome["pages"])):
        raise UnreadableDocumentError("its pages have no text. If it is a scan, put it through OCR.")
    return (DocumentSection(f"page {number}", text) for number, text in enumerate(outcome["pages"], 1))


def parse_docx(content: bytes) -> Iterator[DocumentSection]:
    import zipfile

    from docx import Document

    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED:
            raise UnreadableDocumentError(f"it unpacks to more than {MAX_UNPACKED:,} bytes. Split it.")
        nodes = 0
        for member in archive.infolist():
            with archive.open(member) as part:
                nodes += _count_xml_nodes(part)
        check_count(nodes, MAX_XML_NODES, "elements and attributes")
    document = Document(io.BytesIO(content))
    named = ((style.style_id, _HEADING.fullmatch(style.name or "")) for style in document.styles)
    levels = {style: 1 + int(heading[1] or 0) for style, heading in named if heading}
    return split_by_headings(_outline_lines(document.element.body, levels))


def _count_xml_nodes(part: IO[bytes]) -> int:
    """About how many a parser would make of it, which is none of an image."""
    block = part.read(1 << 20)
    if block.lstrip(b"\xef\xbb\xbf\xfe\xff\0 \t\r\n")[:1] not in (b"<", b""):
        return 0
    nodes = 0
    while block:
        nodes += block.count(b"<") - block.count(b"</") + block.count(b"=")
        block = part.read(1 << 20)
    return nodes


def _outline_lines(parent: Any, levels: dict[str, int]) -> Iterator[OutlineLine]:
    """python-docx's own paragraphs leave out content controls and tracked insertions."""
    for element in parent:
        if element.tag == f"{_WORD_NAMESPACE}p":
            if text := _element_text(element):
                yield from [(levels.get(element.style, 0), text), (0, "")]
        elif element.tag == f"{_WORD_NAMESPACE}tbl":
            rows = [[" ".join(_element_text(cell).split()) for cell in row.tc_lst] for row in element.tr_lst]
            yield from ((0, f"{text}\n") for _, text in label_rows(list(enumerate(rows))))
        else:
            yield from _outline_lines(element, levels)


def _element_text(element: Any) -> str:
    parts = element.iter(f"{_WORD_NAMESPACE}t", *_TEXT_OF_TAG)
    return "".join(_TEXT_OF_TAG.get(part.tag) or part.text or "" for part in parts).strip()
