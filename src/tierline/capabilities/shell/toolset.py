"""The `shell` tool and the tools for background processes.

Every call ends, and one that stops a command says so, so its outcome is never left unknown.
"""

import asyncio
import inspect
import json
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, cast, get_args

from tierline.capabilities.function_tools import tool
from tierline.capabilities.shell.access_advice import advise_access
from tierline.capabilities.shell.confiner import CommandConfiner
from tierline.capabilities.shell.granted_folders import absolute_folder, check_folder
from tierline.capabilities.shell.path_guard import GuardedPaths
from tierline.capabilities.shell.process import ShellProcess
from tierline.capabilities.shell.runner import ShellRunner
from tierline.capabilities.shell.status import status_text
from tierline.core.context import Context, InternalContext
from tierline.core.errors import ToolError, UsageError
from tierline.core.tools import BoundCall, Effect, Tool
from tierline.foundation.sandboxes.environment import chosen_environment
from tierline.foundation.sandboxes.sandbox import CommandSandbox
from tierline.foundation.system.concurrency import spawn_thread
from tierline.foundation.system.paths import real_path
from tierline.governance.policy.sandbox_access import (
    ACCESS_ARGUMENT,
    ESCALATES,
    EVERYTHING,
    GIT,
    NETWORK,
    SANDBOXED,
    SANDBOXED_PROCESS,
    SandboxAccess,
)

SandboxKind = Literal["read-only", "workspace-write", "off"]
SANDBOXES: tuple[SandboxKind, ...] = get_args(SandboxKind)

MAX_COMMAND = 100_000  # Bytes. Linux passes a program no argument over 128 KiB.
MAX_SECONDS = 3600
MAX_RUNNING = 16  # Background processes of one session.
MAX_KEPT = 50  # The same, with those that have ended.
SETTLE = 0.5  # Seconds in which a background process may answer, or fail to start.

_ACCESS_DESCRIPTION = (
    ' access gives one command more: "git" (to commit, branch and the like), "network", the path of a folder, or "all"'
    " (no sandbox). Ask for the least that will do, since a person is asked. If the sandbox blocks what the task needs,"
    " run the command again with access at once."
)


@dataclass(frozen=True)
class ProcessInfo:
    id: int
    command: str
    running: bool
    exit_code: int | None


@dataclass
class _StartedCommand:
    line: str
    access: SandboxAccess
    process: ShellProcess
    # How much of the process's news each has had.
    told_model: int = 0
    told_user: int = 0

    def tell_user(self, ctx: Context) -> None:
        for news in self.process.news[self.told_user :]:
            self.told_user += 1
            ctx.warn(f"{self.line:.60}: {news}")


class ShellTools:
    """Runs commands in `root`. `readable`, `writable` and `guarded` bind them only while there is a sandbox.

    `guarded` is given the folders that a command gets beyond `root`. With `for_coding`, a call can ask for access.
    """

    def __init__(
        self,
        root: Path,
        *,
        sandbox: SandboxKind = "workspace-write",
        network: bool = False,
        readable: Sequence[Path],
        writable: Sequence[Path],
        guarded: Callable[..., GuardedPaths],
        env: Sequence[str] = (),
        for_coding: bool = False,
    ) -> None:
        if sandbox not in SANDBOXES:
            raise UsageError(f"There is no sandbox named {sandbox!r}. Choose from: {', '.join(SANDBOXES)}.")
        root = real_path(root)
        readable = [real_path(folder) for folder in readable]
        writable = [] if sandbox == "read-only" else [real_path(folder) for folder in writable]
        self._root = root
        self._for_coding = for_coding
        self.network = network
        self._writes = bool(writable)
        self._sandbox = None if sandbox == "off" else CommandSandbox(root, network=network, for_coding=for_coding)
        self._confiner = CommandConfiner(root, readable, writable, guarded, for_coding=for_coding)
        self._runner = ShellRunner(root, self._sandbox, self._confiner, chosen_environment(env))
        self._background: dict[str, dict[int, _StartedCommand]] = {}

    @property
    def sandbox_problem(self) -> str | None:
        """Why there is no sandbox, although one was asked for."""
        problem = self._sandbox and self._sandbox.problem
        return f"There is no sandbox, so every command asks: {problem}" if problem else None

    @property
    def confined(self) -> bool:
        return self._sandbox is not None and not self._sandbox.problem

    @cached_property
    def tools(self) -> tuple[Tool, ...]:
        labels = {"unconfined"} if self.sandbox_problem else set()
        if self.network or not self.confined:
            labels.add("sends")
        shell = _shell_tool(self._shell, "write", {"command", *labels}, self._sandbox_description)
        output = _shell_tool(self._process_output, "read", set())
        send = _shell_tool(self._process_input, "write", labels)
        if self._for_coding:
            shell = self._with_access(shell, self._run_command, _ACCESS_DESCRIPTION if self.confined else "")
            send = self._with_access(send, self._send_input, "")
        return (
            shell,
            replace(output, bind=lambda arguments: _marking_waits(output.bind(arguments))),
            send,
            _shell_tool(self._process_stop, "idempotent", {SANDBOXED_PROCESS} if self._for_coding else set()),
        )

    def add_path(self, path: Path, *, writable: bool) -> None:
        """From now on, let commands read a path beyond the root and, if they write at all, perhaps write it."""
        self._confiner.readable.append(path)
        if writable and self._writes:
            self._confiner.writable.append(path)

    def temporary_path(self, session: str, path: str) -> tuple[Path, str] | None:
        """If a command knows `path` as a file in its session's temporary folder: that folder, and the path from it."""
        if not (self.confined and (tmp := self._runner.temporary_folder(session))):
            return None
        seen_as = tmp if sys.platform == "darwin" else Path("/tmp")
        return (tmp, str(Path(path).relative_to(seen_as))) if Path(path).is_relative_to(seen_as) else None

    def processes(self, session: str) -> list[ProcessInfo]:
        known = self._background.get(session, {}).copy()
        return [ProcessInfo(id, c.line, not c.process.ended.done(), c.process.exit_code) for id, c in known.items()]

    async def stop(self, session: str, id: int) -> None:
        """End a background process, and all that it started."""
        process = self._find(session, id).process
        process.stop()
        await asyncio.wrap_future(process.ended)

    async def stop_all(self) -> list[str]:
        """End the background processes of every session. Returns what to tell the user, if any was running."""
        known = [started.process for each in list(self._background.values()) for started in list(each.values())]
        running = [process for process in known if not process.ended.done()]
        for process in running:
            process.stop()
        await asyncio.gather(*(asyncio.wrap_future(process.ended) for process in running))
        notes = [note for process in known if (note := process.take_note())]
        return ["The background processes were stopped.", *notes] if running else notes

    def report_notes(self, ctx: Context) -> None:
        """Tell the user what was set aside as a background process ended, and of new ports, in any session."""
        for known in list(self._background.values()):
            for started in list(known.values()):
                started.tell_user(ctx)
                if note := started.process.take_note():
                    ctx.warn(note)

    @property
    def _sandbox_description(self) -> str:
        if not self.confined:
            return ""
        temporary = "$TMPDIR" if sys.platform == "darwin" else "/tmp"  # Seatbelt cannot give it a /tmp of its own.
        writes = f"the workspace (not .git) and {temporary}" if self._writes else temporary
        network = "" if self.network else ", has no network"
        return f" Sandboxed: it can write only {writes}{network}, and sees secret files as empty."

    def _with_access(self, plain: Tool, method: Callable[..., Any], addition: str) -> Tool:
        description = plain.spec.description + addition
        unchecked = tool(method, name=plain.name, description=description, timeout=None).as_tool()

        def bind(arguments: dict[str, Any]) -> BoundCall:
            given = {name: value for name, value in arguments.items() if name != ACCESS_ARGUMENT}
            access = self._requested_access(arguments.get(ACCESS_ARGUMENT))
            bound = unchecked.bind(given | ({ACCESS_ARGUMENT: access.items} if access else {}))
            _validate_arguments(**bound.arguments)

            async def check(ctx: Context) -> None:
                for folder in access.folders:
                    check_folder(Path(folder))

            # A check makes a call wait for the earlier ones, so only one that needs it has it.
            has_folders = self.confined and access.folders and not access.everything
            return replace(bound, check=check) if has_folders else bound

        labels = {*plain.labels, ESCALATES, *([SANDBOXED] if self.confined else [])}
        return replace(unchecked, bind=bind, labels=frozenset(labels))

    def _requested_access(self, items: object) -> SandboxAccess:
        if self._sandbox is None:
            return SandboxAccess()
        if isinstance(items, str) and items:
            items = [items]
        if isinstance(items, list):
            items = [
                absolute_folder(self._root, item)
                if isinstance(item, str) and item not in (GIT, NETWORK, EVERYTHING)
                else item
                for item in items
            ]
        return SandboxAccess.of_call({ACCESS_ARGUMENT: items})

    async def _shell(self, ctx: Context, command: str, timeout: float = 120, background: bool = False) -> str:
        """Run a bash command in the workspace, in a new shell with no input. All that it starts ends with it, or after
        timeout seconds. For a server or a watcher, set background."""
        return await self._run_command(ctx, command, timeout, background)

    async def _run_command(
        self,
        ctx: Context,
        command: str,
        timeout: float = 120,
        background: bool = False,
        access: list[str] = [],  # noqa: B006 (it is never changed, and None would lengthen the schema)
    ) -> str:
        granted = SandboxAccess.of_call({ACCESS_ARGUMENT: access})
        if background and sum(info.running for info in self.processes(ctx.session)) >= MAX_RUNNING:
            raise ToolError(f"Not run: {MAX_RUNNING} background processes is the limit. Stop one first.")
        self.report_notes(ctx)
        whole = self._is_for_model(ctx)  # A model reads on in a long result with read_more.
        starting = spawn_thread(
            lambda: self._runner.start(ctx.session, command, granted, background=background, keeps_output=whole)
        )
        try:
            process = await asyncio.wrap_future(starting)
            started = _StartedCommand(command, granted, process)
            await _stream_output(ctx, process, SETTLE if background else timeout)
            if background:
                id = self._register(ctx.session, started)
                return f"Started process {id}.\n{self._result(ctx, started)}"
            process.stop()
            timed_out = not process.ended.done()
            await asyncio.wrap_future(process.ended)
        except asyncio.CancelledError:
            # The run starts nothing more once it is stopping, so this only lets it record what is known.
            process = await asyncio.wrap_future(starting)
            process.stop(grace=0.5)
            await asyncio.wrap_future(process.ended)
            result = self._result(ctx, _StartedCommand(command, granted, process), "cancelled, and stopped part-way")
            raise ToolError(result, outcome="cancelled") from None
        advice = f"stopped after {timeout:g} seconds. If it needs longer, raise timeout or set background"
        return self._result(ctx, started, advice if timed_out else "")

    async def _process_output(self, ctx: Context, id: int | None = None, wait: float = 0) -> str:
        """Read a background process's new output and status, after waiting up to wait seconds for it to end. With no
        id, list them all."""
        if id is None:
            lines = (f"{p.id}: {p.command:.200} [{status_text(p.exit_code)}]" for p in self.processes(ctx.session))
            return "\n".join(lines) or "There are no background processes."
        started = self._find(ctx.session, id)
        await _stream_output(ctx, started.process, wait)
        return self._result(ctx, started)

    async def _process_input(self, ctx: Context, id: int, text: str, close: bool = False) -> str:
        """Send text to a background process. End a line with a newline. Set close to end its input."""
        return await self._send_input(ctx, id, text, close)

    async def _send_input(
        self,
        ctx: Context,
        id: int,
        text: str,
        close: bool = False,
        access: list[str] = [],  # noqa: B006 (as above)
    ) -> str:
        started = self._find(ctx.session, id)
        granted = SandboxAccess.of_call({ACCESS_ARGUMENT: access})
        if set((granted | started.access).items) != set(granted.items):  # Or input would be a way round the question.
            needed = json.dumps(started.access.items)
            raise ToolError(f"Not sent: process {id} has more than the sandbox gives. Send it with access={needed}.")
        process = started.process
        data = text.encode()
        try:
            sent = process.send(data, close=close)
        except (OSError, ValueError):
            sent = None
        if sent is None:  # Outside the handler, since the gateway would take a broken pipe for a lost reply.
            raise ToolError(f"Process {id} takes no more input.\n{self._result(ctx, started)}")
        try:
            await _stream_output(ctx, process, SETTLE)
        except asyncio.CancelledError:
            raise ToolError(f"Cancelled, after {sent:,} bytes were sent.", outcome="cancelled") from None
        short = f"It took only the first {sent:,} bytes. Send the rest later.\n" if sent < len(data) else ""
        return short + self._result(ctx, started)

    async def _process_stop(self, ctx: Context, id: int) -> str:
        """Stop a background process."""
        await self.stop(ctx.session, id)
        return self._result(ctx, self._find(ctx.session, id))

    def _result(self, ctx: Context, started: _StartedCommand, status: str = "") -> str:
        process = started.process
        exit_code = process.exit_code  # Before the output is taken, or the end of it could be missed.
        if note := process.take_note():
            ctx.warn(note)
        output = process.output.take().rstrip("\n")
        process.check_ports()
        started.tell_user(ctx)
        news = process.news[started.told_model :] if self._is_for_model(ctx) and exit_code is None else []
        started.told_model += len(news)
        advice = ""
        if self._is_for_model(ctx) and self.confined and not started.access.everything:
            held = started.access | SandboxAccess(network=self.network)
            advice = advise_access(self._root, started.line, held, output, exit_code)
        return "\n".join(filter(None, [output, note, *news, advice, f"[{status or status_text(exit_code)}]"]))

    def _is_for_model(self, ctx: Context) -> bool:
        """A program that calls a tool itself parses the result, and so gets the plain one."""
        return self._for_coding and bool(cast(InternalContext, ctx).messages)

    def _register(self, session: str, started: _StartedCommand) -> int:
        known = self._background.setdefault(session, {})
        id = max(known, default=0) + 1
        known[id] = started
        if len(known) > MAX_KEPT:
            del known[next(old for old, each in known.items() if each.process.ended.done())]
        return id

    def _find(self, session: str, id: int) -> _StartedCommand:
        known = self._background.get(session, {})
        if id not in known:
            hint = f"The ids are: {', '.join(map(str, known))}." if known else "None outlasts a restart of Tierline."
            raise ToolError(f"There is no background process {id}. {hint}")
        return known[id]


def _shell_tool(method: Callable[..., Any], effect: Effect, labels: set[str], sandbox_description: str = "") -> Tool:
    description = " ".join((inspect.getdoc(method) or "").split()) + sandbox_description
    # They keep time themselves. A timeout from outside would leave the outcome unknown.
    unchecked = tool(method, name=method.__name__[1:], description=description, effect=effect, timeout=None).as_tool()

    def bind(arguments: dict[str, Any]) -> BoundCall:
        bound = unchecked.bind(arguments)
        _validate_arguments(**bound.arguments)
        return bound

    return replace(unchecked, bind=bind, labels=frozenset(labels))


def _marking_waits(bound: BoundCall) -> BoundCall:
    if not bound.arguments.get("wait") or bound.arguments.get("id") is None:
        return bound
    return replace(bound, is_waiting=lambda result: str(result).endswith(f"[{status_text(None)}]"))


def _validate_arguments(
    command: str = ":", text: str = "", timeout: float = 1, wait: float = 0, **others: object
) -> None:
    """Refuse before anyone is asked to approve."""
    if not command.strip() or "\0" in command:
        raise ToolError("A command cannot be empty, or hold a NUL character.")
    if len((text or command).encode()) > MAX_COMMAND:
        raise ToolError(f"That is more than {MAX_COMMAND:,} bytes. Put it in a file, and name the file.")
    if not (0 < timeout <= MAX_SECONDS and 0 <= wait <= MAX_SECONDS):
        raise ToolError(f"Give a time in seconds, up to {MAX_SECONDS}. A command that needs longer can be background.")


async def _stream_output(ctx: Context, process: ShellProcess, seconds: float) -> None:
    """Show its output as it comes, until it ends or the time is up."""
    deadline = time.monotonic() + seconds
    ended = asyncio.wrap_future(process.ended)
    try:
        while not ended.done() and (left := deadline - time.monotonic()) > 0:
            await asyncio.wait([ended], timeout=min(left, 0.1))
            if text := process.recent.take(whole_lines=not ended.done()):
                ctx.progress(text)
    finally:
        ended.cancel()
