"""The script that turns a body on stdin into UTF-8 text on stdout, within bounds of time, memory and length.

It imports nothing of ours, so that it starts quickly.
"""

import faulthandler
import io
import sys
from contextlib import suppress
from urllib.parse import urljoin

MAX_CHARACTERS = 1_000_000
MAX_MEMORY = 2 << 30
MAX_SECONDS = 120  # It matters only when the process that would stop this one was killed.


def html_to_markdown(body: bytes, url: str, charset: str) -> str:
    from bs4 import BeautifulSoup
    from markdownify import MarkdownConverter

    page = BeautifulSoup(body, "html.parser", from_encoding=charset or None)
    for tag in page.find_all(["script", "style", "template", "svg"]):
        tag.extract()
    if base := page.find("base", href=True):
        url = _absolute_url(url, str(base["href"])) or url
    for tag in page.find_all(True):
        for name in tag.attrs.keys() & {"href", "src", "poster"}:
            tag[name] = _absolute_url(url, str(tag[name]))
    converter = MarkdownConverter(heading_style="ATX", escape_underscores=False, escape_asterisks=False)
    try:
        return str(converter.convert_soup(page)).strip()
    except RecursionError:  # Tags that are never closed nest as deep as they are many.
        return page.get_text("\n", strip=True)


def pdf_to_text(body: bytes) -> str:
    from pypdf import PdfReader

    return "\n\n".join(page.extract_text() for page in PdfReader(io.BytesIO(body)).pages).strip()


def decode_text(body: bytes, charset: str) -> str:
    try:
        return body.decode(charset, "replace")
    except (LookupError, ValueError):  # None is named, or none that exists.
        return body.decode("utf-8-sig", "replace")


def _absolute_url(base: str, link: str) -> str:
    """Nothing, for a link that is malformed or that is itself a script or a file."""
    with suppress(ValueError):
        if not (url := urljoin(base, link.strip())).lower().startswith(("javascript:", "data:")):
            return url
    return ""


def main(kind: str, url: str, charset: str) -> None:
    faulthandler.dump_traceback_later(MAX_SECONDS, exit=True)
    if sys.platform == "linux":
        import resource

        with suppress(ValueError):  # A lower limit is in force.
            resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY, MAX_MEMORY))
    body = sys.stdin.buffer.read()
    if kind == "html":
        result = html_to_markdown(body, url, charset)
    elif kind == "pdf":
        result = pdf_to_text(body)
    else:
        result = decode_text(body, charset)
    if len(result) > MAX_CHARACTERS:
        result = f"{result[:MAX_CHARACTERS]}\n\n(Cut at {MAX_CHARACTERS:,} of {len(result):,} characters.)"
    sys.stdout.buffer.write(result.encode(errors="replace"))


if __name__ == "__main__":
    main(*sys.argv[1:])
