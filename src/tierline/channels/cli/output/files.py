"""The `--output` option and its file, which is private, replaces no other, and is never left half written."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO, cast

import click

from tierline.core.errors import UsageError
from tierline.foundation.text.escaping import escape_json

output_option = click.option("--output", "-o", metavar="FILE", help="A new file to write. By default, standard output.")


class _EscapedStdout(io.RawIOBase):
    """Standard output at a terminal. Each write is whole lines of JSON, or of text that is escaped already."""

    def write(self, lines: bytes, /) -> int:  # type: ignore[override]
        sys.stdout.buffer.write(escape_json(lines))
        return len(lines)


@contextmanager
def open_output(name: str | None) -> Iterator[BinaryIO]:
    if name is None or name == "-":
        yield cast(BinaryIO, _EscapedStdout()) if sys.stdout.isatty() else sys.stdout.buffer
        sys.stdout.buffer.flush()
        return
    path = Path(os.path.expanduser(name))
    try:
        file = open(path, "xb", opener=partial(os.open, mode=0o600))  # noqa: SIM115 - It is closed before it is removed.
    except FileExistsError:
        raise UsageError(f"{path} already exists. Remove it, or name another file.") from None
    except OSError as error:
        raise UsageError(f"{path} cannot be written: {error.strerror}.") from None
    try:
        with file:
            yield file
    except BaseException:
        path.unlink()
        raise
