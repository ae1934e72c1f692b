"""The script that turns a PDF on stdin into the text of its pages, within bounds of memory and processor time.

A PDF of a few kilobytes can keep a parser busy for days, and a thread could not be stopped.
It imports nothing of ours, so that it starts quickly.
"""

import io
import json
import signal
import sys
import time
from contextlib import suppress

MAX_MEMORY = 1 << 30
MAX_PAGE_SECONDS = 30
MAX_SECONDS = 1800


def _reset_page_timer() -> None:
    """The signal ends the process, wherever it is."""
    if sys.platform != "win32":
        signal.setitimer(signal.ITIMER_PROF, max(0.001, min(MAX_PAGE_SECONDS, MAX_SECONDS - time.process_time())))


def extract_pages(content: bytes, max_pages: int, max_characters: int) -> dict[str, object]:
    from pypdf import PdfReader

    reader = PdfReader(io.BytesIO(content))
    if reader.is_encrypted and not reader.decrypt(""):
        return {"refusal": "it needs a password. Save a copy without one."}
    if len(reader.pages) > max_pages:
        return {"refusal": f"it has {len(reader.pages):,} pages, and the limit is {max_pages:,}. Split it."}
    pages = []
    remaining = max_characters + 1  # One more, by which the caller sees that there is too much.
    for page in reader.pages:
        _reset_page_timer()
        pages.append(page.extract_text()[:remaining])
        if not (remaining := remaining - len(pages[-1])):
            break
    return {"pages": pages}


def main(max_pages: str, max_characters: str) -> None:
    if sys.platform == "linux":
        import resource

        with suppress(ValueError):  # A lower limit is in force.
            resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY, MAX_MEMORY))
    _reset_page_timer()
    try:
        outcome = extract_pages(sys.stdin.buffer.read(), int(max_pages), int(max_characters))
    except MemoryError:
        sys.exit(1)
    except Exception as error:  # A parser that meets a damaged file can raise anything.
        reason = f"{type(error).__name__}: {error}"
        outcome = {"refusal": f"it is not a valid .pdf file ({reason:.200}). Save it again."}
    json.dump(outcome, sys.stdout)


if __name__ == "__main__":
    main(*sys.argv[1:])
