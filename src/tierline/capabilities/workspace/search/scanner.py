"""A program that finds the lines which match a regular expression. Only a process can be stopped inside a match.

It reads a request as JSON, and prints one line of JSON for each file of note, with positions and never with text.
It starts in milliseconds because it imports only the standard library.
"""

import faulthandler
import json
import os
import re
import runpy
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

_OPEN_FLAGS = os.O_RDONLY | getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)
# These can mean something else in a whole file than in a line, or run on from one line through all the others.
_NEEDS_LINES = re.compile(r"\[\^|\\[AZzWDn]|\\s\\S|\\S\\s|\(\?[^:Pi]|\(\?i[^):]|[*+?}]\+")


def scan(request: dict[str, Any], report: Callable[[dict[str, Any]], None]) -> None:
    codec = runpy.run_path(request["decoding"])
    decode = codec["decode"]
    to_display_text = codec["to_display_text"]
    split_lines = codec["split_lines"]
    search = re.compile(request["pattern"], re.MULTILINE | (re.IGNORECASE if request["ignore_case"] else 0)).search
    can_prefilter = not _NEEDS_LINES.search(request["pattern"])
    remaining = request["room"]
    for name in _until_deadline(request["names"], request["seconds"], request["file_seconds"]):
        if (data := _read_file(name, request["max_bytes"])) is None:
            report({"name": name})
            continue
        decoded = decode(data)
        text = to_display_text(decoded[2]) if decoded else ""
        if text and (not can_prefilter or search(text)):
            matches = ((number, hit.start()) for number, hit in enumerate(map(search, split_lines(text))) if hit)
            if hits := list(islice(matches, 1 if request["files_only"] else remaining)):
                report({"name": name, "hits": hits})
                if (remaining := remaining - len(hits)) <= 0:
                    return


def _until_deadline(names: list[str], seconds: float, file_seconds: float) -> Iterator[str]:
    """The names, until the search or one file has taken too long. Then the process ends."""
    deadline = time.monotonic() + seconds
    timer_set_at = float("-inf")
    for name in names:
        if (now := time.monotonic()) > deadline:
            sys.exit(1)
        if now - timer_set_at > file_seconds / 10:
            # This timer works while a match holds the interpreter, and also when whoever started us has been killed.
            faulthandler.dump_traceback_later(file_seconds, exit=True)
            timer_set_at = now
        yield name


def _read_file(name: str, limit: int) -> bytes | None:
    """None if the file is too large. A link, or a file that has gone or may not be read, counts as empty."""
    try:
        file = os.open(name, _OPEN_FLAGS)
    except OSError:
        return b""
    try:
        size = os.fstat(file).st_size
        if size <= limit:
            return os.read(file, size)
        is_binary = b"\0" in os.read(file, 8000)  # It would not have been searched at any size.
        return b"" if is_binary else None
    except OSError:
        return b""
    finally:
        os.close(file)


def main() -> None:
    def report(entry: dict[str, Any]) -> None:
        print(json.dumps(entry), flush=True)

    request = json.loads(sys.stdin.buffer.read())
    faulthandler.dump_traceback_later(request["seconds"], exit=True)  # Even compiling a pattern can be slow.
    warnings.simplefilter("error", FutureWarning)  # Else [[:digit:]] would quietly mean something else.
    try:
        scan(request, report)
    except (re.error, FutureWarning, OverflowError, RecursionError) as error:
        report({"error": str(error)})


if __name__ == "__main__":
    main()
