"""The chat on plain lines, for a pipe or a dumb terminal. With nobody to ask, it exits where a run stops."""

import os
import shutil
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from rich.console import RenderableType
from rich.text import Text

from tierline.channels.cli.options import CommandFlags
from tierline.channels.cli.run_driver import EXIT_CODES, drive_run
from tierline.channels.common import layout
from tierline.channels.common.screen import ConsoleScreen
from tierline.channels.slash.dispatch import ParsedCommand, parse_command, prepare_message
from tierline.channels.slash.host import CommandChoice, list_choices
from tierline.channels.slash.plan_approval import PLAN_CHOICES, is_plan_ready
from tierline.channels.slash.table import SHELL_COMMAND
from tierline.coding.session import CodingSession
from tierline.core.errors import TierlineError, UsageError
from tierline.core.limits import MAX_TEXT
from tierline.orchestration.journal import read_state
from tierline.orchestration.sync import block_on


class LineChat:
    """Each line is a message or a command. One that ends in a backslash goes on in the next."""

    is_editor = False

    def __init__(
        self, flags: CommandFlags, screen: ConsoleScreen, coding: CodingSession, first_message: str = ""
    ) -> None:
        self._first_message = first_message
        self.key_help = [("!", "Run a shell command yourself")] if screen.interactive else []
        self._flags = flags
        self._screen = screen
        self.coding = coding
        self.store = flags.session_store
        self._has_exited = False
        self._is_newly_opened = True

    def run(self) -> int:
        """Returns the exit code."""
        pending = 0  # The code of a run that has replied, and waits for background calls.
        while not self._has_exited:
            try:
                code = self._resume_unfinished() if self._is_newly_opened else self._handle_input(self._read_message())
            except EOFError:
                break
            except TierlineError as error:
                self._screen.problem("error", str(error))
                code = 2
            if self._screen.interactive:
                continue
            has_replied = block_on(read_state(self.store, self.coding.session.id)).has_replied
            pending = EXIT_CODES["waiting"] if has_replied else 0
            if code not in (0, pending):
                return code
        return pending

    def show(self, item: RenderableType, *, compact: bool = False) -> None:
        print_line = self._screen.line if self._flags.as_json else self._screen.row
        if isinstance(item, Text):  # Unwrapped, so that a path or a command can be copied.
            print_line(item.plain)
            return
        for line in layout.to_plain_lines(layout.draw(item, shutil.get_terminal_size((200, 24)).columns)):
            print_line(line)

    def write_to_terminal(self, codes: str) -> bool:
        if not self._screen.interactive or os.environ.get("TERM", "").lower() in ("dumb", "unknown"):
            return False
        print(codes, end="", file=sys.stderr, flush=True)
        return True

    async def choose(self, title: str, choices: Sequence[CommandChoice]) -> int | None:
        list_choices(self, title, choices)
        return None

    async def on_session_changed(self, draft: str = "", *, replay: bool = True) -> None:
        self._is_newly_opened = True

    def exit(self) -> None:
        self._has_exited = True

    def _resume_unfinished(self) -> int:
        self._is_newly_opened = False
        session = self.coding.session
        status = block_on(session.result()).status if block_on(session.events()) else "new"
        if status in ("waiting", "interrupted"):
            return self._drive(None)
        return 0

    def _handle_input(self, text: str) -> int:
        # Piped lines may be anyone's text, so only a person at the keyboard can run a program.
        if parsed := parse_command(text, self.coding, shell=self._screen.interactive):
            text = self._run_command(parsed) or ""
        if not text.strip():
            return 0
        message = prepare_message(text, self.coding, partial(self._screen.problem, "warning"))
        return self._drive(message.text, message.files)

    def _drive(self, goal: str | None, files: Sequence[Path] = ()) -> int:
        code = drive_run(self._screen, self._flags, self.coding, goal, files=files)
        if code == 0 and self._screen.interactive and is_plan_ready(self.coding, block_on(self.coding.result())):
            commands = ", ".join(choice.command for choice in PLAN_CHOICES.values())
            self._screen.line((f"To carry out the plan, give one of these: {commands}", "dim"))
        return code

    def _run_command(self, parsed: ParsedCommand) -> str | None:
        try:
            return block_on(parsed.run(self))
        except KeyboardInterrupt:
            if parsed.command is not SHELL_COMMAND:
                raise
            return None

    def _read_message(self) -> str:
        if message := self._first_message:
            self._first_message = ""
            return message
        parts: list[str] = []
        bytes_left = 4 * MAX_TEXT
        while True:
            if self._screen.interactive:
                print("  " if parts else "> ", end="", file=sys.stderr, flush=True)
            line = sys.stdin.buffer.readline(bytes_left + 1) if sys.stdin else b""
            if not (line or parts):
                raise EOFError
            if (bytes_left := bytes_left - len(line)) < 0:
                raise UsageError(f"The message has more than {MAX_TEXT:,} characters. Put it in a file.")
            try:
                text = line.decode("utf-8-sig").rstrip("\r\n")
            except UnicodeDecodeError:
                raise UsageError("Standard input is not UTF-8 text. Convert it to UTF-8.") from None
            parts.append(text.removesuffix("\\"))
            if not text.endswith("\\"):
                return "\n".join(parts)
