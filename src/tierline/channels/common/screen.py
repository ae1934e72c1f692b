"""Line-based console output and input. Text from a model, a tool or a file cannot drive the terminal."""

import json
import sys
from typing import Any

from rich.console import Console
from rich.text import Text

from tierline.core.json_values import as_text
from tierline.foundation.text.escaping import escape_controls

StyledPart = str | tuple[str, str]  # Text, or text and its style.

escape_text = escape_controls


def abbreviate(value: Any, width: int = 100) -> str:
    """A value on one line."""
    text = as_text(value)
    line = " ".join(text[: width * 4].split())
    return line if len(line) <= width and len(text) <= width * 4 else f"{line[: width - 1]}…"


def format_call(tool: str, arguments: dict[str, Any], width: int = 60) -> str:
    shown = (
        f"{abbreviate(name)}={abbreviate(json.dumps(value, ensure_ascii=False), width)}"
        for name, value in arguments.items()
    )
    return f"{abbreviate(tool)}({abbreviate(', '.join(shown), width * 3)})"


class ConsoleScreen:
    """Answers go to standard output, and everything about them to standard error."""

    def __init__(self) -> None:
        self._out = sys.stdout
        self._err = Console(file=sys.stderr, soft_wrap=True, highlight=False)
        self._rows = Console(file=sys.stdout, soft_wrap=True, highlight=False)
        self._open: str | None = None  # Whose line is not ended yet.
        self._hint = False
        self._unread = False  # Whether a line has been printed since the last prompt.
        self.interactive = bool(sys.stdin and sys.stdin.isatty() and sys.stderr.isatty())

    def answer(self, text: str) -> None:
        self._continue("answer")
        self._out.write(escape_text(text))
        self._out.flush()
        self._open = None if text.endswith("\n") else "answer"

    def aside(self, speaker: str, label: str, text: str) -> None:
        """Stream thinking, or a subagent's words, under a label that is repeated whenever the speaker changes."""
        if self._continue(speaker):
            text = label + text.lstrip()
        self._err.print(Text(escape_text(text), "dim italic"), end="")
        self._open = speaker

    def line(self, *parts: StyledPart) -> None:
        """Print one line to standard error."""
        self.end_line()
        self._err.print(styled_text(*parts))
        self._unread = True

    def row(self, *parts: StyledPart) -> None:
        """Print one line of a listing to standard output."""
        self._rows.print(styled_text(*parts))

    def json(self, value: Any) -> None:
        print(json.dumps(value), file=self._out, flush=True)

    def problem(self, level: str, message: str) -> None:
        self.line((f"{level}: ", "bold red" if level == "error" else "bold yellow"), message)

    def hint(self, text: str) -> None:
        """Show what is going on, until the next thing is printed."""
        if self._err.is_terminal and not self._err.is_dumb_terminal and not self._open:
            self._continue(None)
            self._err.print(Text(escape_text(text)[: self._err.width - 1], "dim"), end="\r")
            self._hint = True

    def ask(self, prompt: str) -> str:
        self.end_line()
        if self._unread and self.interactive and sys.platform != "win32":
            import termios

            termios.tcflush(sys.stdin, termios.TCIFLUSH)  # What was typed before the question is no answer to it.
        self._unread = False
        self._err.print(Text(prompt, "bold"), end="")
        if not (line := sys.stdin.readline()):
            self._err.print()
            raise EOFError
        return line.strip()

    def end_line(self) -> None:
        self._continue(None)

    def _continue(self, speaker: str | None) -> bool:
        """End the open line, unless it is this speaker's. Returns whether a new one starts."""
        if self._hint:
            self._err.file.write("\x1b[K")
            self._err.file.flush()
            self._hint = False
        if self._open == speaker:
            return False
        if self._open:
            print(file=self._out if self._open == "answer" else self._err.file, flush=True)
        self._open = None
        return True


def styled_text(*parts: StyledPart) -> Text:
    """Control codes are spelt out before any wrapping, as they take up room."""
    return Text.assemble(
        *(escape_text(part) if isinstance(part, str) else (escape_text(part[0]), part[1]) for part in parts)
    )
