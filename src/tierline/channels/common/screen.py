"""Line-based console output and input. Text from a model, a tool or a file cannot drive the terminal."""

import json
import sys
from typing import Any

from rich.console import Console
from rich.text import Text

from tierline.core.json_values import as_text
from tierline.foundation.text.escaping import escape_controls

StyledPart = str | tuple[str, str]  # Text, or text and its style.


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
        self._open_speaker: str | None = None  # Whose line is not ended yet.
        self._has_hint = False
        self._printed_since_prompt = False  # Whether a line has been printed since the last prompt.
        self.interactive = bool(sys.stdin and sys.stdin.isatty() and sys.stderr.isatty())

    def answer(self, text: str) -> None:
        self._switch_speaker("answer")
        self._out.write(escape_controls(text))
        self._out.flush()
        self._open_speaker = None if text.endswith("\n") else "answer"

    def aside(self, speaker: str, label: str, text: str) -> None:
        """Stream thinking, or a subagent's words, under a label that is repeated whenever the speaker changes."""
        if self._switch_speaker(speaker):
            text = label + text.lstrip()
        self._err.print(Text(escape_controls(text), "dim italic"), end="")
        self._open_speaker = speaker

    def line(self, *parts: StyledPart) -> None:
        """Print one line to standard error."""
        self.end_line()
        self._err.print(styled_text(*parts))
        self._printed_since_prompt = True

    def row(self, *parts: StyledPart) -> None:
        """Print one line of a listing to standard output."""
        self._rows.print(styled_text(*parts))

    def json(self, value: Any) -> None:
        print(json.dumps(value), file=self._out, flush=True)

    def problem(self, level: str, message: str) -> None:
        self.line((f"{level}: ", "bold red" if level == "error" else "bold yellow"), message)

    def hint(self, text: str) -> None:
        """Show what is going on, until the next thing is printed."""
        if self._err.is_terminal and not self._err.is_dumb_terminal and not self._open_speaker:
            self._switch_speaker(None)
            self._err.print(Text(escape_controls(text)[: self._err.width - 1], "dim"), end="\r")
            self._has_hint = True

    def ask(self, prompt: str) -> str:
        self.end_line()
        if self._printed_since_prompt and self.interactive and sys.platform != "win32":
            import termios

            termios.tcflush(sys.stdin, termios.TCIFLUSH)  # What was typed before the question is no answer to it.
        self._printed_since_prompt = False
        self._err.print(Text(prompt, "bold"), end="")
        if not (line := sys.stdin.readline()):
            self._err.print()
            raise EOFError
        return line.strip()

    def end_line(self) -> None:
        self._switch_speaker(None)

    def _switch_speaker(self, speaker: str | None) -> bool:
        """End the open line, unless it is this speaker's. Returns whether a new one starts."""
        if self._has_hint:
            self._err.file.write("\x1b[K")
            self._err.file.flush()
            self._has_hint = False
        if self._open_speaker == speaker:
            return False
        if self._open_speaker:
            print(file=self._out if self._open_speaker == "answer" else self._err.file, flush=True)
        self._open_speaker = None
        return True


def styled_text(*parts: StyledPart) -> Text:
    """Control codes are spelt out before any wrapping, as they take up room."""
    return Text.assemble(
        *(escape_controls(part) if isinstance(part, str) else (escape_controls(part[0]), part[1]) for part in parts)
    )
