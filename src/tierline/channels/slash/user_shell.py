"""`!command`: the user's own command. It runs unasked and with no sandbox, and the model hears of it afterwards.

It has no terminal and no input, so a program that needs either fails at once.
"""

import asyncio
import codecs
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from tierline.capabilities.shell.process import ProcessOutputBuffer
from tierline.channels.common.screen import styled_text
from tierline.channels.slash.host import SlashCommandHost
from tierline.coding.session import CodingSession
from tierline.core.errors import UsageError
from tierline.orchestration.session_client import post_note

MAX_NOTED_OUTPUT = 12_000  # Bytes for the model: a third from the start, and the rest from the end.
READ_BYTES = 4096  # At a time, so that endless output leaves room for keys.
PARTIAL_LINE_SECONDS = 1.0  # After which a line is shown although it has not ended.
DRAIN_BYTES = 128 << 10  # Read once it has ended: more than a pipe holds, but its children may print for ever.
FULL_SCREEN_SECONDS = 1.0  # For which a program can go on once it has asked for a terminal.
STOP_SECONDS = 1.0  # Between being interrupted and being killed.

_ESCAPE_SEQUENCE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
# Vim's warning, and the codes with which a program takes over the screen. Such a one waits for keys even with no input.
_WANTS_TERMINAL = re.compile(rb"Output is not to a terminal|\x1b\[\?(1049|47|2004)h")
_NO_EDITOR = "false # none can open in a ! command"  # Git quotes it in its error.
_NO_TERMINAL = {
    "GIT_EDITOR": _NO_EDITOR,
    "GIT_SEQUENCE_EDITOR": _NO_EDITOR,
    "GIT_TERMINAL_PROMPT": "0",
    "EDITOR": "false",
    "VISUAL": "false",
    "PAGER": "cat",
    "TERM": "dumb",
    "PYTHONUNBUFFERED": "1",
}


class _LinePrinter:
    """Turns a program's bytes into lines, as a terminal would leave them."""

    def __init__(self, show: Callable[[str], None]) -> None:
        self._show = show
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._partial = ""
        self._shown_at = time.monotonic()

    def add(self, data: bytes, *, last: bool = False) -> None:
        *lines, self._partial = (self._partial + self._decoder.decode(data, last)).split("\n")
        is_overdue = not lines and time.monotonic() - self._shown_at > PARTIAL_LINE_SECONDS
        if self._partial and (last or len(self._partial) > READ_BYTES or (is_overdue and not data)):
            lines.append(self._partial)
            self._partial = ""
        if lines or not self._partial:
            self._shown_at = time.monotonic()
        if lines:
            self._show("\n".join(_ESCAPE_SEQUENCE.sub("", line).rstrip("\r").rpartition("\r")[2] for line in lines))


async def run(host: SlashCommandHost, command: str) -> None:
    if not command:
        raise UsageError("Put a command after the !, as in !git status.")
    if re.fullmatch(r"(cd|export)(\s[^;&|\n]*)?", command):
        raise UsageError("That would not last, since each ! command has its own shell. Join them, as in !cd src && ls.")
    printer = _LinePrinter(lambda text: host.show(styled_text(text), compact=True))
    output = ProcessOutputBuffer(MAX_NOTED_OUTPUT // 3, MAX_NOTED_OUTPUT * 2 // 3)
    process = _start(command, host.coding.root or Path.cwd())
    assert process.stdout
    status = "stopped"
    try:
        status = await _follow(process, output, printer)
    finally:
        process.stdout.close()
        printer.add(b"", last=True)
        if status != "exit code 0":
            host.show(styled_text((f"[{status}]", "yellow")), compact=True)
        try:
            if process.poll() is None:
                await _stop(process)
        finally:
            await _tell_model(host.coding, _describe(command, output.take(), status))


async def _tell_model(coding: CodingSession, note: str) -> None:
    """A run that has not ended reads it before its next step. Otherwise it comes with the next goal."""
    if await coding.events() and (await coding.result()).status not in ("completed", "cancelled"):
        await post_note(coding.session, note)
    else:
        coding.add_note(note)


async def _follow(process: subprocess.Popen[bytes], output: ProcessOutputBuffer, printer: _LinePrinter) -> str:
    """Returns how it ended, or why it has to."""
    assert process.stdout
    drained = 0
    deadline = float("inf")
    while drained < DRAIN_BYTES:
        has_ended = process.poll() is not None
        data = process.stdout.read(READ_BYTES) or b""
        output.add(data)
        printer.add(data)
        if has_ended and not data:
            break
        if has_ended:
            drained += READ_BYTES
        elif _WANTS_TERMINAL.search(data):
            deadline = min(deadline, time.monotonic() + FULL_SCREEN_SECONDS)
        elif not data and time.monotonic() > deadline:
            return "stopped: it needs a terminal, so run it in another window"
        await asyncio.sleep(0.002 if data else 0.03)
    return f"exit code {process.returncode}"


def _start(command: str, folder: Path) -> subprocess.Popen[bytes]:
    if sys.platform == "win32":
        raise UsageError("Commands cannot be run on Windows itself. Use WSL 2.")
    shell = os.environ.get("SHELL", "")
    try:
        process = subprocess.Popen(
            [shell if os.access(shell, os.X_OK) else "/bin/sh", "-c", command],
            bufsize=0,
            cwd=folder,
            env=os.environ | _NO_TERMINAL,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    except (OSError, ValueError) as error:
        raise UsageError(f"The command could not be started: {error}.") from None
    assert process.stdout
    os.set_blocking(process.stdout.fileno(), False)
    return process


async def _stop(process: subprocess.Popen[bytes]) -> None:
    """As Ctrl-C would, so that git removes its locks."""
    if sys.platform == "win32":
        return
    with suppress(ProcessLookupError, PermissionError):
        try:
            os.killpg(process.pid, signal.SIGINT)
            deadline = time.monotonic() + STOP_SECONDS
            while process.poll() is None and time.monotonic() < deadline:  # noqa: ASYNC110
                await asyncio.sleep(0.02)
        finally:
            os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _describe(command: str, output: str, status: str) -> str:
    lines = [
        "The user ran this command themselves, outside the sandbox:",
        f"$ {command}",
        output.rstrip(),
        f"[{status}]",
    ]
    return "\n".join(filter(None, lines))
