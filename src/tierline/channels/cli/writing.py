"""Where a command's file goes. It is private, replaces no other, and is not left half written."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO

import click

from tierline.core.errors import UsageError

output_option = click.option("--output", "-o", metavar="FILE", help="A new file to write. By default, standard output.")


@contextmanager
def written(name: str | None) -> Iterator[BinaryIO]:
    if name is None or name == "-":
        yield sys.stdout.buffer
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
