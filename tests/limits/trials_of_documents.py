"""Trials of the limits of knowledge, and of the documents that it reads."""

import io
import zipfile
import zlib

from tests.limits.trial import costly, filled, many_files, trial, write


async def index():
    from tierline import Knowledge

    problems = (await Knowledge(".", embedder=None).index()).problems
    return f"error: {next(iter(problems.values()))}" if problems else "indexed"


def document(suffix, content, size=0):
    write(f"a.{suffix}", content, size)
    return index()


def entries(count):
    many_files(count, "{}.bin")
    return index()


def search(query="a", limit=5):
    from tierline import Knowledge

    write("a.txt", "a")
    return Knowledge(".", embedder=None).search(query, limit=limit)


def pdf(pages, drawing=b"(a) Tj "):
    """All of its pages show one stream."""
    stream = zlib.compress(b"BT /F 9 Tf " + drawing + b"ET")
    font = b"<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>"
    objects = [
        b"<</Type/Catalog/Pages 2 0 R>>",
        b"<</Type/Pages/Count %d/Kids[%s]>>" % (pages, b" ".join(b"%d 0 R" % (at + 4) for at in range(pages))),
        b"<</Filter/FlateDecode/Length %d>>\nstream\n%s\nendstream" % (len(stream), stream),
        *[b"<</Type/Page/Parent 2 0 R/MediaBox[0 0 9 9]/Contents 3 0 R/Resources%s>>" % font] * pages,
    ]
    file = io.BytesIO()
    file.write(b"%PDF-1.4\n")
    table = [b"xref\n0 %d\n0000000000 65535 f \n" % (len(objects) + 1)]
    for number, body in enumerate(objects, 1):
        table.append(b"%010d 00000 n \n" % file.tell())
        file.write(b"%d 0 obj\n%s\nendobj\n" % (number, body))
    table.append(b"trailer\n<</Size %d/Root 1 0 R>>\nstartxref\n%d\n%%%%EOF" % (len(objects) + 1, file.tell()))
    return document("pdf", file.getvalue() + b"".join(table))


def word(size, markup=None):
    """It unpacks to `size` bytes: of `markup` in its text, or else of a part that is never read."""
    from docx import Document

    Document().save(blank := io.BytesIO())
    with zipfile.ZipFile(blank) as source, zipfile.ZipFile("a.docx", "w", zipfile.ZIP_DEFLATED) as target:
        room = size - sum(member.file_size for member in source.infolist())
        for name in source.namelist():
            head, body, tail = source.read(name).partition(b"<w:body>")
            with target.open(name, "w") as part:
                part.write(head + body)
                for _ in range(room // (1000 * len(markup)) if markup and body else 0):
                    part.write(markup * 1000)
                part.write(tail)
        with target.open("unused", "w", force_zip64=True) as part:
            for start in range(0, 0 if markup else room, 1 << 20):
                part.write(bytes(min(1 << 20, room - start)))
    return index()


def shape(name, unit, start="", end=""):
    costly(f"knowledge {name}", FILE, 0, lambda n: document(name.split()[0], filled(n, unit, start, end)))


FILE = "Knowledge: A file"
OFFICE = "Knowledge: A PDF"
trial("knowledge entries", "Knowledge: Files and", 0, "more than 100,000", entries, times=1)
trial("knowledge file", FILE, 0, "the limit is", lambda n: document("json", '"a"', n))
trial("knowledge text", FILE, 1, "characters of text", lambda n: document("txt", filled(n, "word ")), times=5)
shape("md of empty lines", "\n")
shape("md of headings", "# a\n")
shape("csv of rows", "a\n")
shape("csv of cells", "a,")
shape("json of lists", "[],", "[", "0]")
shape("json nested", "[")
shape("jsonl of rows", "0\n")
shape("html of tags", "<p>a")
shape("html nested", "<b>")
PARTS = "Knowledge: Parts"
trial("knowledge lines", PARTS, 0, "000 lines", lambda n: document("md", "ab\n" * n), times=8)
trial("knowledge cells", PARTS, 0, "000 cells", lambda n: document("csv", "ab," * n), times=8)
trial("knowledge values", PARTS, 0, "000 values", lambda n: document("json", "[" + "0," * (n - 1) + "0]"), times=8)
trial("knowledge tags", PARTS, 1, "000 tags", lambda n: document("html", "<p>a" * n), times=20)
costly("knowledge word at its most", PARTS, 2, lambda n: word(6 * n, b"<w:p/>"))
trial("knowledge pdf pages", OFFICE, 0, "pages, and the limit", pdf, times=10)
costly("knowledge pdf of operators", "Knowledge: Reading", 0, lambda _: pdf(5000, b"0 0 Td " * 9_000_000))
trial("knowledge word", OFFICE, 1, "unpacks to more", word, times=5)
costly("knowledge word of elements", OFFICE, 1, lambda n: word(n, b"<w:p/>"))
trial("knowledge cell", OFFICE, 2, "field larger", lambda n: document("csv", "a,b\n1," + "x" * n))
trial("knowledge query", "Knowledge: A query;", 0, "The query must", lambda n: search("a" * n))
trial("knowledge results", "Knowledge: A query;", 1, "limit must", lambda n: search(limit=n))
