"""Parsers for plain text, Markdown and HTML.

A section runs from one heading to the next, and its place names the headings above it.
"""

import io
import re
from collections.abc import Iterable, Iterator

from tierline.foundation.documents.section import MAX_PARTS, DocumentSection, check_count, decode_utf8

MAX_HEADING = 200  # Characters. A longer one is taken for text.
MAX_TAGS = 500_000  # In HTML, opening and closing.

OutlineLine = tuple[int, str]  # The level of a heading, or 0, and its text.
_HEADING = re.compile(r" {0,3}(#{1,6})\s+(\S.*)")
_UNDERLINE = re.compile(r"={3,}|-{3,}")
_LINE_ENDS = "\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029"  # Those of str.splitlines.
_FENCE = re.compile(r"`{3,}(?!.*`)|~{3,}")


def parse_plain_text(content: bytes) -> Iterator[DocumentSection]:
    yield DocumentSection("", decode_utf8(content))


def parse_markdown(content: bytes) -> Iterator[DocumentSection]:
    return split_by_headings(_outline_lines(decode_utf8(content)))


def parse_html(content: bytes) -> Iterator[DocumentSection]:
    from bs4 import BeautifulSoup
    from markdownify import MarkdownConverter

    check_count(content.count(b"<"), MAX_TAGS, "tags")
    page = BeautifulSoup(io.BytesIO(content), "lxml")
    for tag in page.find_all(["script", "style", "template", "svg", "nav"]):
        tag.extract()
    converter = MarkdownConverter(
        heading_style="ATX",
        escape_underscores=False,
        escape_asterisks=False,
        table_infer_header=True,
        wrap=True,
        wrap_width=None,
        strip=["a", "img", "b", "strong", "i", "em"],  # Their marks would come between the parts of an address.
    )
    try:
        return split_by_headings(_outline_lines(converter.convert_soup(page)))
    except RecursionError:  # Tags that are never closed nest as deep as they are many.
        return iter([DocumentSection("", page.get_text(" "))])


def split_by_headings(lines: Iterable[OutlineLine]) -> Iterator[DocumentSection]:
    headings: dict[int, str] = {}
    body: list[str] = []
    for level, line in lines:
        if not level or len(line) > MAX_HEADING:
            body.append(line)
            continue
        yield _section(headings, body, has_subsections=level > max(headings, default=0))
        headings = {higher: title for higher, title in headings.items() if higher < level} | {level: line}
        body = []
    yield _section(headings, body, has_subsections=False)


def _section(headings: dict[int, str], body: list[str], has_subsections: bool) -> DocumentSection:
    """A heading with nothing under it is its own text, or it could not be found."""
    own = "" if has_subsections or not headings else headings[max(headings)]
    return DocumentSection(" > ".join(headings.values()), "\n".join(body).strip() or own)


def _outline_lines(markdown: str) -> list[OutlineLine]:
    check_count(sum(map(markdown.count, _LINE_ENDS)) - markdown.count("\r\n"), MAX_PARTS, "lines")
    lines: list[OutlineLine] = []
    fence = ""
    for line in map(str.rstrip, markdown.splitlines()):
        if fence:
            fence = "" if line.lstrip().startswith(fence) else fence
        elif opened := _FENCE.match(line.lstrip()):
            fence = opened[0]
        elif heading := _HEADING.fullmatch(line):
            unclosed = heading[2].rstrip("#")
            title = unclosed.strip() if unclosed.endswith(" ") else heading[2]
            lines.append((len(heading[1]), title))
            continue
        elif _UNDERLINE.fullmatch(line) and _ends_in_lone_line(lines):
            lines[-1] = (1 if line[0] == "=" else 2, lines[-1][1].strip())
            continue
        lines.append((0, line))
    return lines


def _ends_in_lone_line(lines: list[OutlineLine]) -> bool:
    """The last line of front matter is followed by dashes too, but it does not stand alone."""
    return bool(lines and lines[-1][1] and not lines[-1][0]) and (len(lines) == 1 or not lines[-2][1])
