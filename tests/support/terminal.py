"""The installed command in a real pseudo-terminal, with its screen and scrollback as a person would see them."""

import os
import re
import time

import pexpect
import pyte

from tests.support.installed_command import TIERLINE

ENTER, ESC, UP, DOWN, TAB = "\r", "\x1b", "\x1b[A", "\x1b[B", "\t"
IDLE = r"> Ask anything.*\n─+\n.* · "
ARMED = "> Choose"


class Screen(pyte.Screen):
    """Keeps what scrolls away. pyte has no faint text, so that is noted as blinking."""

    def __init__(self, columns, lines):
        super().__init__(columns, lines)
        self.scrollback = []

    def index(self):
        if self.cursor.y == self.lines - 1:
            self.scrollback.append(self.row(0))
        super().index()

    def row(self, number):
        return [self.buffer[number][column] for column in range(self.columns)]

    def select_graphic_rendition(self, *codes, **options):
        super().select_graphic_rendition(*(5 if code == 2 else code for code in codes), **options)


class Terminal:
    def __init__(self, *words, columns=80, lines=24, cwd=None, **variables):
        environment = {name: value for name, value in os.environ.items() if name not in ("NO_COLOR", "TERM_PROGRAM")}
        environment |= {"TERM": "xterm-256color"} | variables
        self.screen, self.raw = Screen(columns, lines), ""
        self._stream = pyte.Stream(self.screen)
        self.process = pexpect.spawn(
            TIERLINE, list(map(str, words)), env=environment, cwd=cwd, dimensions=(lines, columns), encoding="utf-8"
        )
        self.process.delaybeforesend = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.close(force=True)

    @property
    def rows(self):
        return [*self.screen.scrollback, *map(self.screen.row, range(self.screen.lines))]

    @property
    def text(self):
        return "\n".join("".join(cell.data for cell in row).rstrip() for row in self.rows).rstrip()

    def colour_of(self, text):
        for row in self.rows:
            if (at := "".join(cell.data or " " for cell in row).find(text)) >= 0:
                return row[at].fg
        raise AssertionError(f"{text!r} is not in:\n{self.text}")

    def type(self, *keys):
        self.process.send("".join(keys))

    def say(self, text, *then):
        self.type(text, ENTER)
        self.sees(*then)

    def sees(self, *patterns):
        """Wait until the text has all of these, in this order."""
        wanted, deadline = re.compile("(?s:.*)".join(patterns)), time.monotonic() + 20
        while not (self._whole_frame() and wanted.search(self.text)):
            assert time.monotonic() < deadline, f"{patterns} did not come:\n{self.text}"
            assert self._read() or wanted.search(self.text), f"It ended before {patterns}:\n{self.text}"

    def hears_bell(self, times=1):
        """Wait until it has rung so often in all."""
        deadline = time.monotonic() + 20
        while self.raw.count("\a") < times:
            assert time.monotonic() < deadline, f"The bell did not ring:\n{self.text}"
            assert self._read(), f"It ended before the bell:\n{self.text}"

    def resize(self, columns, lines=24):
        self.screen.resize(lines, columns)
        self.process.setwinsize(lines, columns)

    def finish(self):
        """Wait for the end, and return the exit code."""
        deadline = time.monotonic() + 20
        while self._read():
            assert time.monotonic() < deadline, f"It did not end:\n{self.text}"
        assert "Traceback" not in self.text, self.text
        return self.process.wait()

    def _whole_frame(self):
        return self.raw.rfind("\x1b[?2026h") <= self.raw.rfind("\x1b[?2026l") or not self.process.isalive()

    def _read(self):
        try:
            data = self.process.read_nonblocking(1 << 16, timeout=0.1)
        except pexpect.TIMEOUT:
            return True
        except pexpect.EOF:
            return False
        self.raw += data
        self._stream.feed(re.sub(r"\x1b\[>[\d;]*m", "", data))  # pyte would take a keyboard setting for a style.
        return True
