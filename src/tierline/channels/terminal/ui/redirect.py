"""Redirects line-based prompts and printed output into the window, from any thread, without drawing over it."""

import asyncio
import io
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from tierline.channels.common import layout
from tierline.channels.common.screen import ConsoleScreen, StyledPart
from tierline.channels.terminal.output.call_view import TAIL_CHARS
from tierline.channels.terminal.ui.dialog import TerminalDialog
from tierline.channels.terminal.ui.window import TerminalWindow


class WindowScreen(ConsoleScreen):
    """Serves the questions of `cli.asking`. They block, so only another thread than the window's can ask them."""

    def __init__(self, window: TerminalWindow) -> None:
        super().__init__()
        self._window = window
        self._loop = asyncio.get_running_loop()
        self._asked = False
        self.interactive = True

    def line(self, *parts: StyledPart) -> None:
        _call_on_ui_thread(
            self._loop, self._window, partial(self._window.transcript.say, layout.text(*parts), "", packed=True)
        )

    def problem(self, level: str, message: str) -> None:
        _call_on_ui_thread(self._loop, self._window, partial(self._window.transcript.problem, level, message))

    def ask(self, prompt: str) -> str:
        answer = asyncio.run_coroutine_threadsafe(self._ask(prompt), self._loop).result()
        if not isinstance(answer, str):
            raise EOFError
        return answer.strip()

    async def _ask(self, prompt: str) -> int | str | None:
        first = not self._asked
        self._asked = True
        answer = await self._window.ask(TerminalDialog(prompt.strip().removesuffix(":"), free=True, unbidden=first))
        self.line((prompt, "dim"), str(answer or ""))
        return answer


class WindowOutputStream(io.TextIOBase):
    """Stands in for standard output and error, to which tools and libraries print."""

    encoding = "utf-8"

    def __init__(self, window: TerminalWindow) -> None:
        self._window = window
        self._loop = asyncio.get_running_loop()
        self._open = ""

    def write(self, text: str) -> int:
        _call_on_ui_thread(self._loop, self._window, partial(self._show, text))
        return len(text)

    def _show(self, text: str) -> None:
        *lines, rest = (self._open + text).split("\n")
        self._open = rest[-TAIL_CHARS:]
        for line in lines:
            said = line.rstrip("\r").rpartition("\r")[2]
            self._window.transcript.say(
                layout.text((said[:TAIL_CHARS], "dim"), "…" * (len(said) > TAIL_CHARS)), packed=True
            )


def _call_on_ui_thread(loop: asyncio.AbstractEventLoop, window: TerminalWindow, act: Callable[[], None]) -> None:
    with suppress(RuntimeError):  # A tool's thread may outlive the window.
        loop.call_soon_threadsafe(act)
        window.app.invalidate()
