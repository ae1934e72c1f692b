"""The terminal chat application. What is typed is handled in order: sent, queued or handed back, and never lost."""

import asyncio
import signal
import sys
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import redirect_stderr, redirect_stdout, suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path

from rich.console import RenderableType

from tierline.channels.common.format import format_wait
from tierline.channels.common.mentions import mentionable_paths, strip_attached_files
from tierline.channels.common.screen import ConsoleScreen, StyledPart, abbreviate, styled_text
from tierline.channels.slash.dispatch import ParsedCommand, parse_command
from tierline.channels.slash.host import CommandChoice, list_choices
from tierline.channels.slash.plan_approval import PLAN_CHOICES, PLAN_QUESTION, is_plan_ready
from tierline.channels.slash.table import BUILT_IN_COMMANDS, SHELL_COMMAND, available_commands
from tierline.channels.terminal.input.completion import PromptCompleter
from tierline.channels.terminal.key_bindings import KEY_HELP, build_key_bindings
from tierline.channels.terminal.output.usage import format_context, format_cost
from tierline.channels.terminal.runner import TerminalRunner
from tierline.channels.terminal.ui.dialog import DialogChoice, TerminalDialog
from tierline.channels.terminal.ui.redirect import WindowOutputStream, WindowScreen
from tierline.channels.terminal.ui.window import TerminalWindow
from tierline.coding.session import CodingSession
from tierline.core.errors import TierlineError, describe_error
from tierline.core.json_values import checked_text
from tierline.core.store import Store
from tierline.foundation.system.concurrency import run_in_thread
from tierline.foundation.text.escaping import escape_controls
from tierline.governance.policy.modes import next_mode

REPLAYED_RUNS = 3  # Runs of a stored session that are printed again.
COMMAND_CACHE_SECONDS = 5.0  # For which one reading of the user's commands serves for completion.
EXPANDED_CHARS = 200_000  # Characters that Ctrl-O prints.
_MODE_STYLES = {"plan": "cyan", "ask": "dim", "auto-edit": "yellow", "auto": "green", "full": "bold red"}
_RESUME_HINTS = {
    "waiting": "The run is waiting. Enter takes it up",
    "interrupted": "The last run was cut short. Enter goes on with it",
    "failed": "Enter tries again",
    "limit": "Enter goes on, with twice the budget",
}


class TerminalApp:
    """`open_session` builds the agent. That takes longer than all the rest, so it happens behind the first prompt."""

    coding: CodingSession
    store: Store
    is_editor = False
    key_help = KEY_HELP
    _runner: TerminalRunner

    def __init__(
        self,
        open_store: Callable[[], Store],
        open_session: Callable[[ConsoleScreen], CodingSession],
        first_message: str = "",
    ) -> None:
        self._open_store = open_store
        self._open_session = open_session
        self._is_ready = False
        self._is_leaving = False
        self._inputs: deque[str] = deque(filter(None, [first_message.strip()]))  # Entered, and not dealt with yet.
        self._wake_up = asyncio.Event()
        self._task: asyncio.Task[None] | None = None
        self._task_started = 0.0
        self._shell_task: asyncio.Task[None] | None = None  # The user's own command, which can run beside a run.
        self._plan_offer: asyncio.Task[None] | None = None
        self._is_uninterruptible = False
        self._goal = ""  # The message that the task was started for.
        self._messages_before_goal = 0
        self._run_status = "new"
        self._commands = BUILT_IN_COMMANDS
        self._commands_read_at = 0.0
        self._window = TerminalWindow(self, PromptCompleter(self._command_summaries, self._workspace_paths))
        self._window.app.key_bindings = build_key_bindings(self._window, self)
        self._renderer = self._window.renderer
        self._scrollback = self._window.scrollback

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        window = self._window
        if sys.platform != "win32":
            for number in (signal.SIGTERM, signal.SIGHUP):
                loop.add_signal_handler(number, self.exit)
        here = Path.cwd()
        home = Path.home()
        folder = "~" / here.relative_to(home) if here.is_relative_to(home) else here
        title = styled_text(("Tierline ", "bold"), (f"{version('tierline')} · {folder}", "dim"))
        self._scrollback.write(title, ("≡ ", "bold cyan"))
        with redirect_stdout(WindowOutputStream(window)), redirect_stderr(WindowOutputStream(window)):
            processing = asyncio.create_task(self._process_inputs())
            ticking = asyncio.create_task(self._tick())
            processing.add_done_callback(lambda _: self.exit())
            try:
                with suppress(EOFError):  # The terminal has gone.
                    await window.app.run_async(set_exception_handler=False)
            finally:
                self._is_leaving = True
                processing.cancel()
                ticking.cancel()
                self._stop_shell_command()
                self._interrupt_task()
                tasks = (processing, ticking, self._task, self._shell_task, self._plan_offer)
                await asyncio.wait([task for task in tasks if task])
                window.flush()
        if not processing.cancelled():
            processing.result()

    def submit(self, text: str) -> bool:
        """False if it is refused, and so stays in the prompt."""
        try:
            if self._is_ready and (parsed := parse_command(text, self.coding, shell=True)):
                if parsed.command.needs_idle and self._runner.is_steerable:
                    self._window.flash = "That has to wait for the run. Esc interrupts it"
                    return False
            elif text.strip():
                checked_text(text, "The message")
            elif self.is_busy or self._inputs:
                return True
        except TierlineError as error:
            self._window.flash = str(error)
            return False
        self._inputs.append(text.strip())
        self._wake_up.set()
        return True

    def interrupt(self) -> None:
        if self._shell_task:
            self._stop_shell_command()
        else:
            self._interrupt_task()
        self._window.restore("\n".join(self._inputs))
        self._inputs.clear()

    def _stop_shell_command(self) -> None:
        if self._shell_task:
            self._shell_task.cancel()

    def _interrupt_task(self) -> None:
        self._withdraw_plan_offer()
        if self._task and not (self._task.cancelling() or self._is_uninterruptible):
            self._task.cancel()
        elif self._window.dialog:
            self._window.dialog.close()

    def exit(self) -> None:
        if self._window.app.is_running and not self._window.app.is_done:
            self._window.app.exit()

    def cycle_mode(self) -> None:
        if self._is_ready:
            self._withdraw_plan_offer()
            self.coding.set_mode(next_mode(self.coding.mode))

    def expand(self) -> None:
        if text := self._scrollback.expandable:
            more = f"\n… {len(text) - EXPANDED_CHARS:,} more characters" if len(text) > EXPANDED_CHARS else ""
            self.show(styled_text(text[:EXPANDED_CHARS], (more, "dim italic")))

    def show(self, item: RenderableType, *, compact: bool = False) -> None:
        self._scrollback.write(item, compact=compact)
        self._window.app.invalidate()

    def write_to_terminal(self, codes: str) -> bool:
        self._window.app.output.write_raw(codes)
        self._window.app.output.flush()
        return True

    async def choose(self, title: str, choices: Sequence[CommandChoice]) -> int | None:
        if self._runner.is_steerable:  # The run may need the dialog's place for a question.
            list_choices(self, title, choices)
            return None
        chosen = await self._window.ask(TerminalDialog(title, _dialog_choices(choices)))
        return chosen if isinstance(chosen, int) else None

    async def on_session_changed(self, draft: str = "", *, replay: bool = True) -> None:
        self._renderer.replay(await self.coding.events(), REPLAYED_RUNS if replay else 0)
        if draft not in self._queued:  # A turn may have begun with a message that waited.
            self._window.restore(draft)
        await self._refresh_status()
        self._is_uninterruptible = False
        if self._run_status == "waiting" and not (self._is_leaving or draft):
            await self._run_to_end(self._runner.resume)
        elif self._run_status == "running":
            self._scrollback.problem("warning", "This session is running in another process. /fork makes a copy.")

    @property
    def session_id(self) -> str | None:
        """Its id, once there is something to go on with."""
        return self.coding.session.id if self._renderer.view.seq else None

    @property
    def is_busy(self) -> bool:
        return bool(self._task or self._shell_task)

    @property
    def pending(self) -> list[str]:
        """The messages that the model has yet to see."""
        return [*self._queued, *filter(None, [self._unrecorded_goal, *self._inputs])]

    @property
    def _queued(self) -> list[str]:
        return [strip_attached_files(message.text) for message in self._renderer.view.queued]

    @property
    def _unrecorded_goal(self) -> str:
        return self._goal if self._renderer.messages_received == self._messages_before_goal else ""

    @property
    def activity(self) -> list[StyledPart]:
        if self._shell_task:
            return ["Running your command", ("  Esc stops it", "dim")]
        if not self._task:
            return []
        if self._task.cancelling():
            label = "Stopping"
        elif self._renderer.view.is_compacting:
            label = "Compacting the context"
        else:
            label = abbreviate(self._renderer.tree.current_todo, 45) or "Working"
        return [label, (f"  {time.monotonic() - self._task_started:.0f} s · Esc interrupts", "dim")]

    @property
    def placeholder(self) -> str:
        view = self._renderer.view
        if self._task:
            takes_messages = not view.workflow or view.workflow.converses
            return "Type to steer it" if takes_messages else "This workflow takes no messages"
        if view.has_replied and self._run_status == "waiting":
            return "Ask anything. Enter takes up what is pending"
        ending = view.ending
        if ending and ending.status == "waiting" and (wait := format_wait(view.waiting_for, ending.wake_at)):
            return f"{wait}. Then press Enter. A message ends it"
        if view.queued:
            return "Enter sends what is queued"
        return _RESUME_HINTS.get(self._run_status, "Ask anything. @ names a file, / a command")

    @property
    def status_line(self) -> list[StyledPart]:
        if not self._is_ready:
            return [("starting…", "dim")]
        view = self._renderer.view
        mode = self.coding.mode
        usage = f" · {format_context(view.context_tokens, self.coding.model.window)} · {format_cost(view.usage)}"
        no_sandbox = " · no sandbox" if self.coding.sandbox == "off" else ""
        room = max(8, self._window.width - len(f"   · {mode}{no_sandbox}{usage}"))
        name = self.coding.model.name
        if len(name) > room:
            name = f"…{name[1 - room :]}"
        return [(f"{name} · ", "dim"), (mode, _MODE_STYLES[mode]), (no_sandbox, "bold red"), (usage, "dim")]

    async def _process_inputs(self) -> None:
        self.coding = await run_in_thread(partial(self._open_session, WindowScreen(self._window)))
        self.store = self._open_store()
        self._window.has_bell = self.coding.folder.config.bell if self.coding.folder else True
        for notice in await run_in_thread(self._warm_up):
            self._scrollback.problem("warning", notice)
        self._runner = TerminalRunner(self._window, self.coding, self.store)
        self._is_ready = True
        self._start_task(self.on_session_changed, uninterruptible=True)
        while True:
            await self._wake_up.wait()
            self._wake_up.clear()
            while self._inputs and await self._handle_input(self._inputs[0]):
                pass
            self._window.app.invalidate()

    def _workspace_paths(self) -> list[str]:
        return mentionable_paths(self.coding.workspace) if self._is_ready and self.coding.workspace else []

    def _command_summaries(self) -> dict[str, str]:
        if self._is_ready and time.monotonic() - self._commands_read_at > COMMAND_CACHE_SECONDS:
            self._commands = available_commands(self.coding)
            self._commands_read_at = time.monotonic()
        return {name: abbreviate(escape_controls(command.summary)) for name, command in self._commands.items()}

    def _warm_up(self) -> list[str]:
        self.coding.model.window  # noqa: B018 - The first look may load the list of prices.
        notices = self.coding.notices
        available_commands(self.coding, warn=notices.append)
        return notices

    async def _handle_input(self, text: str) -> bool:
        """Deal with the first text that waits. False if it has to wait longer."""
        if self._shell_task:  # The next message is to bring its output.
            return False
        try:
            parsed = parse_command(text, self.coding, shell=True)
        except TierlineError as error:  # It was typed before the session was open.
            self._scrollback.problem("error", str(error))
            self._window.restore(self._inputs.popleft())
            return True
        if self._task and (not self._runner.is_steerable or (parsed and parsed.command.needs_idle)):
            return False
        self._inputs.popleft()
        self._withdraw_plan_offer()
        if parsed:
            self._renderer.echo(text)
            await self._start_command(parsed)
        elif self._task:
            await self._report_errors(partial(self._steer, text), text)
        elif text:
            self._goal = text
            self._messages_before_goal = self._renderer.messages_received
            self._start_task(partial(self._run_to_end, partial(self._runner.start, text)))
        elif self._queued or self._run_status in _RESUME_HINTS:
            self._start_task(partial(self._run_to_end, self._runner.resume))
        return True

    async def _start_command(self, parsed: ParsedCommand) -> None:
        async def run() -> None:
            if message := await parsed.run(self):
                self._inputs.appendleft(message)

        if parsed.command is SHELL_COMMAND:
            self._shell_task = asyncio.create_task(self._report_errors(run))
            self._shell_task.add_done_callback(self._on_shell_done)
        elif self._task:
            await self._report_errors(run)
        else:
            self._start_task(run, uninterruptible=parsed.command.uninterruptible)

    def _on_shell_done(self, _: object) -> None:
        self._shell_task = None
        self._wake_up.set()

    async def _run_to_end(self, run: Callable[[], Awaitable[None]]) -> None:
        await run()
        result = await self.coding.result()
        if self._inputs or result.status == "cancelled":
            return
        if is_plan_ready(self.coding, result):
            self._plan_offer = asyncio.create_task(self._offer_plan())
        else:
            self._window.notify("The run failed" if result.status == "failed" else "The run has ended")

    async def _offer_plan(self) -> None:
        """No task waits for the answer, so whatever is typed instead simply goes on."""
        choices = [*_dialog_choices(PLAN_CHOICES.values()), DialogChoice("No, keep planning", detail="or just type")]
        chosen = await self._window.ask(TerminalDialog(PLAN_QUESTION, choices, unprompted=True, can_wait=True))
        if isinstance(chosen, int) and chosen < len(PLAN_CHOICES):
            self._inputs.appendleft(self.coding.carry_out_plan(list(PLAN_CHOICES)[chosen]))
            self._wake_up.set()

    def _withdraw_plan_offer(self) -> None:
        if self._plan_offer:
            self._plan_offer.cancel()

    async def _steer(self, text: str) -> None:
        if text and not await self._runner.steer(text):
            self._inputs.appendleft(text)

    def _start_task(self, action: Callable[[], Awaitable[None]], *, uninterruptible: bool = False) -> None:
        self._is_uninterruptible = uninterruptible
        self._task = asyncio.create_task(self._run_task(action))
        self._task_started = time.monotonic()
        self._task.add_done_callback(self._on_task_done)

    async def _run_task(self, action: Callable[[], Awaitable[None]]) -> None:
        try:
            await self._report_errors(action)
        except asyncio.CancelledError:
            # A run that was waiting has no stream to end it. Whoever leaves can still answer later.
            if not self._is_leaving and await self._is_left_asking():
                await self._report_errors(self.coding.interrupt)
        await self._report_errors(self._refresh_status)

    async def _is_left_asking(self) -> bool:
        """The questions of a run that has been cancelled are those of earlier runs' background calls, and stay."""
        return bool(await self.coding.questions()) and (await self.coding.result()).status != "cancelled"

    def _on_task_done(self, _: object) -> None:
        self._window.restore(self._unrecorded_goal)
        self._task = None
        self._goal = ""
        self._wake_up.set()

    async def _refresh_status(self) -> None:
        await self._runner.catch_up()
        self._run_status = (await self.coding.session.result()).status if self._renderer.view.seq else "new"

    async def _report_errors(self, action: Callable[[], Awaitable[None]], text: str = "") -> None:
        try:
            await action()
        except Exception as error:  # Whatever it is, the conversation is in the journal, and can go on.
            self._scrollback.problem("error", describe_error(error))
            self._window.restore(text)

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(0.1)
            if self._task and self._inputs:  # The run may have become ready to be steered.
                self._wake_up.set()
            if self.is_busy and not self._window.dialog:
                self._window.app.invalidate()


def _dialog_choices(choices: Iterable[CommandChoice]) -> list[DialogChoice]:
    return [DialogChoice(one.label, detail=one.detail) for one in choices]
