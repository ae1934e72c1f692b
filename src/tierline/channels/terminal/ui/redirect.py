"""Redirects line-based prompts and printed output into the window, from any thread, without drawing over it."""

import asyncio
import io
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from tierline.channels.common.screen import ConsoleScreen, StyledPart, styled_text
from tierline.channels.terminal.output.call_node import LIVE_OUTPUT_CHARS, truncate
from tierline.channels.terminal.ui.dialog import TerminalDialog
from tierline.channels.terminal.ui.window import TerminalWindow


class WindowScreen(ConsoleScreen):
    """Serves line-based prompts. They block, so only a thread other than the window's can ask them."""

    def __init__(self, window: TerminalWindow) -> None:
        super().__init__()
        self._window = window
        self._loop = asyncio.get_running_loop()
        self._has_asked = False
        self.interactive = True

    def line(self, *parts: StyledPart) -> None:
        write = partial(self._window.scrollback.write, styled_text(*parts), "", compact=True)
        _call_on_ui_thread(self._loop, self._window, write)

    def problem(self, level: str, message: str) -> None:
        _call_on_ui_thread(self._loop, self._window, partial(self._window.scrollback.problem, level, message))

    def ask(self, prompt: str) -> str:
        answer = asyncio.run_coroutine_threadsafe(self._ask(prompt), self._loop).result()
        if not isinstance(answer, str):
            raise EOFError
        return answer.strip()

    async def _ask(self, prompt: str) -> int | str | None:
        dialog = TerminalDialog(prompt.strip().removesuffix(":"), accepts_text=True, unprompted=not self._has_asked)
        self._has_asked = True
        answer = await self._window.ask(dialog)
        self.line((prompt, "dim"), str(answer or ""))
        return answer


class WindowOutputStream(io.TextIOBase):
    """Stands in for standard output and error, to which tools and libraries print."""

    encoding = "utf-8"

    def __init__(self, window: TerminalWindow) -> None:
        self._window = window
        self._loop = asyncio.get_running_loop()
        self._partial_line = ""

    def write(self, text: str) -> int:
        _call_on_ui_thread(self._loop, self._window, partial(self._show, text))
        return len(text)

    def _show(self, text: str) -> None:
        *lines, rest = (self._partial_line + text).split("\n")
        self._partial_line = rest[-LIVE_OUTPUT_CHARS:]
        for line in lines:
            shown = truncate(line.rstrip("\r").rpartition("\r")[2], LIVE_OUTPUT_CHARS)
            self._window.scrollback.write(styled_text((shown, "dim")), compact=True)


def _call_on_ui_thread(loop: asyncio.AbstractEventLoop, window: TerminalWindow, callback: Callable[[], None]) -> None:
    with suppress(RuntimeError):  # A tool's thread may outlive the window.
        loop.call_soon_threadsafe(callback)
        window.app.invalidate()
