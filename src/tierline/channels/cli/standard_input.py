"""Standard input, for a command with one goal: reads all of it, or looks at it without taking a byte."""

import codecs
import os
import select
import stat
import sys
import threading
from contextlib import suppress
from typing import Literal

from tierline.channels.cli.pipe_writer import is_in_pipeline, is_inherited
from tierline.channels.common.screen import ConsoleScreen
from tierline.core.errors import UsageError
from tierline.core.limits import MAX_TEXT
from tierline.foundation.files.attachments import media_type

NOTICE_SECONDS = 1.0  # Of waiting for a pipe, before the user is told.
SILENT_PIPE_SECONDS = 3.0  # For the first byte of a pipe that no command of a pipeline writes to.
MAX_PIPED_BYTES = MAX_TEXT


def is_redirected() -> bool:
    """Whether it is a pipe, a socket or a file, and not a terminal or /dev/null."""
    try:
        return bool(sys.stdin) and not stat.S_ISCHR(os.fstat(sys.stdin.fileno()).st_mode)
    except (OSError, ValueError):
        return False


def stays_silent() -> bool:
    """Whether it is a pipe that nothing is likely to come from. This waits a little, and reads nothing."""
    if sys.platform == "win32":
        return False
    descriptor = sys.stdin.fileno()
    if select.select([descriptor], [], [], 0)[0] or is_in_pipeline(descriptor):
        return False
    return not select.select([descriptor], [], [], SILENT_PIPE_SECONDS)[0]


def read_goal(screen: ConsoleScreen) -> str:
    """The goal of `run -`."""
    data = _read_to_end(screen, 4 * MAX_TEXT + 4, "")
    if len(data) > 4 * MAX_TEXT + 3:
        raise UsageError(f"The goal has more than {MAX_TEXT:,} characters. Put it in a file.")
    try:
        return data.decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError:
        raise UsageError("Standard input is not UTF-8 text. Convert it to UTF-8.") from None


def read_piped(screen: ConsoleScreen) -> str | bytes:
    """Text, or the bytes of an image or a PDF. A diff may mix encodings, so a byte that is not UTF-8 is replaced."""
    data = _read_to_end(screen, MAX_PIPED_BYTES + 1, " If nothing is to come, add < /dev/null, or use `tierline run`.")
    if len(data) > MAX_PIPED_BYTES:
        raise UsageError(f"Standard input has more than {MAX_PIPED_BYTES // 10**6} MB. Save it, and name the file.")
    is_utf_16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # As PowerShell writes it.
    text = data.decode("utf-16" if is_utf_16 else "utf-8-sig", "replace")
    is_binary = "\0" in text[:8000] and "\ufffd" in text[:8000]
    if data.startswith(b"%PDF-") or (is_binary and media_type(data)):
        return data
    if is_binary:
        raise UsageError("Standard input is not text, an image or a PDF. Convert it to one of those.")
    return text.replace("\r\n", "\n").replace("\0", "\ufffd")


def peek() -> Literal["data", "pipeline", "nothing"]:
    """Whether there is something to read, or a command that is piped into this one. This neither waits nor reads."""
    if not is_redirected():
        return "nothing"
    descriptor = sys.stdin.fileno()
    with suppress(OSError):
        status = os.fstat(descriptor)
        if stat.S_ISREG(status.st_mode):
            return "data" if status.st_size > os.lseek(descriptor, 0, os.SEEK_CUR) else "nothing"
        if sys.platform != "win32":
            import fcntl
            import termios

            if any(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4))):
                return "data"
            if stat.S_ISFIFO(status.st_mode) and not is_inherited(descriptor) and is_in_pipeline(descriptor):
                return "pipeline"
    return "nothing"


def _read_to_end(screen: ConsoleScreen, limit: int, advice: str) -> bytes:
    """There is no time limit, since a build or a test suite may be silent for minutes before it writes."""
    notice = threading.Timer(NOTICE_SECONDS, screen.line, [(f"Waiting for the end of standard input.{advice}", "dim")])
    notice.start()
    try:
        return sys.stdin.buffer.read(limit) if sys.stdin else b""
    finally:
        notice.cancel()
        notice.join()
