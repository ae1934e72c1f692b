"""The chat on plain lines, for a pipe or a dumb terminal. With nobody to ask, it exits where a run stops."""

import shutil
import sys
from collections.abc import Sequence
from functools import partial

from rich.console import RenderableType

from tierline.channels.cli.options import CommandFlags
from tierline.channels.cli.run_driver import EXIT_CODES, drive_run
from tierline.channels.common import layout
from tierline.channels.common.mentions import expand_mentions
from tierline.channels.common.screen import ConsoleScreen
from tierline.channels.terminal.slash import commands
from tierline.channels.terminal.ui.dialog import DialogChoice
from tierline.coding.session import CodingSession
from tierline.core.errors import TierlineError, UsageError
from tierline.core.limits import MAX_TEXT
from tierline.orchestration.journal import read_state
from tierline.orchestration.sync import block_on


class LineChat:
    """Each line is a message or a command. One that ends in a backslash goes on in the next."""

    def __init__(self, flags: CommandFlags, screen: ConsoleScreen, coding: CodingSession) -> None:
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

    def show(self, item: RenderableType) -> None:
        print_line = self._screen.line if self._flags.as_json else self._screen.row
        for line in layout.to_plain_lines(layout.draw(item, shutil.get_terminal_size((200, 24)).columns)):
            print_line(line)

    async def choose(self, title: str, choices: Sequence[DialogChoice]) -> int | None:
        self.show(layout.grid(((f"{at}.", one.label, one.detail) for at, one in enumerate(choices, 1)), "", "", ""))
        self._screen.line("Give the command again, with the turn's number or the session's id.")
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
            return drive_run(self._screen, self._flags, self.coding)
        return 0

    def _handle_input(self, text: str) -> int:
        if commands.is_command(text):
            command, argument = commands.parse(text)
            block_on(self._run_command(command, argument))
        elif text.strip():
            message = expand_mentions(text, self.coding.workspace, partial(self._screen.problem, "warning"))
            return drive_run(self._screen, self._flags, self.coding, message.text, files=message.files)
        return 0

    async def _run_command(self, command: commands.SlashCommand, argument: str) -> None:
        await command.handler(self, argument)

    def _read_message(self) -> str:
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
