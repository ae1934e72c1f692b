"""The terminal chat application. What is typed is handled in order: sent, queued or handed back, and never lost."""

import asyncio
import signal
import sys
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import redirect_stderr, redirect_stdout, suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path

from rich.console import RenderableType

from tierline.channels.common import layout
from tierline.channels.common.format import format_wake_time
from tierline.channels.common.screen import ConsoleScreen, StyledPart, abbreviate
from tierline.channels.terminal.input.mentions import strip_attached_files
from tierline.channels.terminal.runner import TerminalRunner
from tierline.channels.terminal.slash import commands
from tierline.channels.terminal.ui.dialog import DialogChoice, TerminalDialog
from tierline.channels.terminal.ui.redirect import WindowOutputStream, WindowScreen
from tierline.channels.terminal.ui.window import TerminalWindow
from tierline.coding.session import CodingSession
from tierline.core.errors import TierlineError, describe_error
from tierline.core.json_values import checked_text
from tierline.core.store import Store
from tierline.foundation.system.concurrency import run_in_thread
from tierline.governance.policy.modes import PermissionMode

REPLAYED_RUNS = 3  # Runs of a stored session that are printed again.
EXPANDED_CHARS = 200_000  # Characters that Ctrl-O prints.
_NEXT_MODE: dict[PermissionMode, PermissionMode] = {
    "ask": "auto-edit",
    "auto-edit": "plan",
    "plan": "ask",
    "full": "ask",
}
_MODE_STYLES = {"plan": "cyan", "ask": "dim", "auto-edit": "yellow", "full": "bold red"}
_RESUME_HINTS = {
    "waiting": "The run is waiting. Enter takes it up",
    "interrupted": "The last run was cut short. Enter goes on with it",
    "failed": "Enter tries again",
    "limit": "Enter goes on, with twice the budget",
}


class TerminalApp:
    """`open` builds the agent. That takes longer than all the rest, so it happens behind the first prompt."""

    bench: CodingSession
    store: Store
    _work: TerminalRunner

    def __init__(self, open_store: Callable[[], Store], open: Callable[[ConsoleScreen], CodingSession]) -> None:
        self._open_store = open_store
        self._open = open
        self._ready = self._leaving = self._firm = False
        self._typed: deque[str] = deque()  # Entered, and not dealt with yet.
        self._arrived = asyncio.Event()
        self._task: asyncio.Task[None] | None = None
        self._since = 0.0
        self._goal: tuple[str, int] | None = None  # The message in hand, and how many were recorded before it.
        self._standing = "new"
        self._window = TerminalWindow(self)
        self._transcript = self._window.transcript

    async def converse(self) -> None:
        loop = asyncio.get_running_loop()
        window = self._window
        if sys.platform != "win32":
            for number in (signal.SIGTERM, signal.SIGHUP):
                loop.add_signal_handler(number, self.leave)
        here = Path.cwd()
        home = Path.home()
        folder = "~" / here.relative_to(home) if here.is_relative_to(home) else here
        title = layout.text(("Tierline ", "bold"), (f"{version('tierline')} · {folder}", "dim"))
        self._transcript.say(title, ("≡ ", "bold cyan"))
        with redirect_stdout(WindowOutputStream(window)), redirect_stderr(WindowOutputStream(window)):
            serving = asyncio.create_task(self._serve())
            ticking = asyncio.create_task(self._tick())
            serving.add_done_callback(lambda _: self.leave())
            try:
                with suppress(EOFError):  # The terminal has gone.
                    await window.app.run_async(set_exception_handler=False)
            finally:
                self._leaving = True
                serving.cancel()
                ticking.cancel()
                self.interrupt()
                await asyncio.wait([task for task in (serving, ticking, self._task) if task])
                window.flush()
        if not serving.cancelled():
            serving.result()

    def submit(self, text: str) -> bool:
        """False if it is refused, and so stays in the prompt."""
        try:
            if commands.is_command(text):
                if commands.parse(text)[0].idle and self._ready and self._work.steerable:
                    self._window.flash = "That has to wait for the run. Esc interrupts it"
                    return False
            elif text.strip():
                checked_text(text, "The message")
            elif self._task or self._typed:
                return True
        except TierlineError as error:
            self._window.flash = str(error)
            return False
        self._typed.append(text.strip())
        self._arrived.set()
        return True

    def interrupt(self) -> None:
        if self._task and not (self._task.cancelling() or self._firm):
            self._task.cancel()
        elif self._window.dialog:
            self._window.dialog.close()
        self._window.restore("\n".join(self._typed))
        self._typed.clear()

    def leave(self) -> None:
        if self._window.app.is_running and not self._window.app.is_done:
            self._window.app.exit()

    def next_mode(self) -> None:
        """Full mode is left out: one key too many must not switch off every question."""
        if self._ready:
            self.bench.set_mode(_NEXT_MODE[self.bench.mode])

    def expand(self) -> None:
        if latest := self._transcript.latest:
            more = f"\n… {len(latest) - EXPANDED_CHARS:,} more characters" if len(latest) > EXPANDED_CHARS else ""
            self.show(layout.text(latest[:EXPANDED_CHARS], (more, "dim italic")))

    def paths(self) -> list[str]:
        return self.bench.workspace.paths() if self._ready and self.bench.workspace else []

    def show(self, item: RenderableType) -> None:
        self._transcript.say(item)

    async def pick(self, title: str, choices: Sequence[DialogChoice]) -> int | None:
        chosen = await self._window.ask(TerminalDialog(title, choices))
        return chosen if isinstance(chosen, int) else None

    async def arrive(self, draft: str = "", *, replay: bool = True) -> None:
        self._transcript.replay(await self.bench.session.events(), REPLAYED_RUNS if replay else 0)
        if draft not in map(
            strip_attached_files, self._transcript.queued
        ):  # A turn may have begun with a message that waited.
            self._window.restore(draft)
        await self._take_stock()
        self._firm = False
        if self._standing == "waiting" and not (self._leaving or draft):
            await self._work.go_on()
        elif self._standing == "running":
            self._transcript.problem("warning", "This session is running in another process. /fork makes a copy.")

    @property
    def session(self) -> str | None:
        """Its id, once there is something to go on with."""
        return self.bench.session.id if self._transcript.seq else None

    @property
    def pending(self) -> list[str]:
        """The messages that the model has yet to see."""
        return [*map(strip_attached_files, self._transcript.queued), *filter(None, [self._unrecorded, *self._typed])]

    @property
    def _unrecorded(self) -> str:
        return self._goal[0] if self._goal and self._goal[1] == self._transcript.heard else ""

    @property
    def activity(self) -> list[StyledPart]:
        if not self._task:
            return []
        doing = "Compacting the context" if self._transcript.compacting else abbreviate(self._transcript.tree.doing, 45)
        doing = "Stopping" if self._task.cancelling() else doing or "Working"
        return [doing, (f"  {time.monotonic() - self._since:.0f} s · Esc interrupts", "dim")]

    @property
    def invitation(self) -> str:
        if self._task:
            return "Type to steer it" if self._transcript.converses else "This workflow takes no messages"
        if wake_at := self._transcript.wake_at:
            return f"{format_wake_time(wake_at)}. Then press Enter. A message ends it"
        if self._transcript.queued:
            return "Enter sends what is queued"
        return _RESUME_HINTS.get(self._standing, "Ask anything. @ names a file, / a command")

    def status(self) -> list[StyledPart]:
        if not self._ready:
            return [("starting…", "dim")]
        meter = self._transcript.meter
        mode = self.bench.mode
        name = self.bench.model.name
        facts = f" · {meter.fullness(self.bench.model.window)} · {meter.cost}"
        bare = " · no sandbox" if self.bench.sandbox == "off" else ""
        room = max(8, self._window.width - len(f"   · {mode}{bare}{facts}"))
        return [
            (f"{name if len(name) <= room else f'…{name[1 - room :]}'} · ", "dim"),
            (mode, _MODE_STYLES[mode]),
            (bare, "bold red"),
            (facts, "dim"),
        ]

    async def _serve(self) -> None:
        self.bench = await run_in_thread(partial(self._open, WindowScreen(self._window)))
        self.store = self._open_store()
        for notice in await run_in_thread(self._warm_up):
            self._transcript.problem("warning", notice)
        self._work = TerminalRunner(self._window, self.bench, self.store)
        self._ready = True
        self._start(self.arrive, firm=True)
        while True:
            await self._arrived.wait()
            self._arrived.clear()
            while self._typed and await self._take(self._typed[0]):
                pass
            self._window.app.invalidate()

    def _warm_up(self) -> list[str]:
        self.bench.model.window  # noqa: B018 - The first look may load the list of prices.
        return self.bench.notices

    async def _take(self, text: str) -> bool:
        """Deal with the first text that waits. False if it has to wait longer."""
        command, argument = commands.parse(text) if commands.is_command(text) else (None, "")
        if self._task and (not self._work.steerable or (command and command.idle)):
            return False
        self._typed.popleft()
        if command:
            self._transcript.echo(text)
            if self._task:
                await self._reporting(partial(command.act, self, argument))
            else:
                self._start(partial(command.act, self, argument), firm=command.firm)
        elif self._task:
            await self._reporting(partial(self._steer, text), text)
        elif text:
            self._goal = text, self._transcript.heard
            self._start(partial(self._work.begin, text))
        elif self._transcript.queued or self._standing in _RESUME_HINTS:
            self._start(self._work.go_on)
        return True

    async def _steer(self, text: str) -> None:
        if text and not await self._work.steer(text):
            self._typed.appendleft(text)

    def _start(self, act: Callable[[], Awaitable[None]], *, firm: bool = False) -> None:
        self._firm = firm
        self._task = asyncio.create_task(self._attend(act))
        self._since = time.monotonic()
        self._task.add_done_callback(self._ended)

    async def _attend(self, act: Callable[[], Awaitable[None]]) -> None:
        try:
            await self._reporting(act)
        except asyncio.CancelledError:
            # A run that was waiting has no stream to end it. Whoever leaves can still answer later.
            if not self._leaving and await self.bench.session.questions():
                await self._reporting(self.bench.session.cancel)
        await self._reporting(self._take_stock)

    def _ended(self, _: object) -> None:
        self._window.restore(self._unrecorded)
        self._task = self._goal = None
        self._arrived.set()

    async def _take_stock(self) -> None:
        await self._work.catch_up()
        self._standing = (await self.bench.session.result()).status if self._transcript.seq else "new"

    async def _reporting(self, act: Callable[[], Awaitable[None]], text: str = "") -> None:
        try:
            await act()
        except Exception as error:  # Whatever it is, the conversation is in the journal, and can go on.
            self._transcript.problem("error", describe_error(error))
            self._window.restore(text)

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(0.1)
            if self._task and self._typed:  # The run may have become ready to be steered.
                self._arrived.set()
            if self._task and not self._window.dialog:
                self._window.app.invalidate()
