"""Watches the workspace only while the agent acts on it. What changes at any other time is the user's.

A file tool names its files, so only those are looked at. A command could change any, so the folder is compared.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from tierline.capabilities.checkpoints.ledger import Ledger, new_key
from tierline.capabilities.checkpoints.restoring import Restoration, Restored
from tierline.capabilities.checkpoints.shadow import Shadow
from tierline.capabilities.checkpoints.snapshots import Snapshots
from tierline.capabilities.workspace import Workspace
from tierline.capabilities.workspace.boundary import Boundary
from tierline.core.context import Context
from tierline.core.events import Event, ValueRecorded
from tierline.core.messages import ToolCall
from tierline.core.plugin import Plugin
from tierline.foundation.threads import in_thread, spawn
from tierline.governance.command_rules import reading

T = TypeVar("T")

# The session's values that name the latest entries: for a call, and for the time between calls.
CALL, BACKGROUND = "checkpoint", "checkpoint.background"

# Commands that need no checkpoint. A mistake here costs a checkpoint and allows nothing, so the list can be generous.
_LOOKING = "cat cd cut diff du echo file find grep head ls nl pwd rg stat tail wc which".split()  # noqa: SIM905
_GIT_LOOKING = ("blame", "diff", "grep", "log", "ls-files", "rev-parse", "show", "status")
_ACTING = ("-exec", "-ok", "-delete", "-fprint", "-fls", "--pre", "--ou", "--open", "-O")


class Checkpoints(Plugin):
    """`protect` names what is never copied, besides the files that any workspace takes for secrets."""

    def __init__(self, workspace: Workspace, protect: Iterable[Path] = ()) -> None:
        self._workspace, self._shadow = workspace, Shadow(workspace.root)
        self._boundary = Boundary(workspace.root, None, None, [*protect, self._shadow.place.parent])
        self._ledger = Ledger(self._shadow, Snapshots(self._boundary, self._shadow))

    @property
    def problem(self) -> str | None:
        return None if self._shadow.git else "git is not installed, so a rewind cannot restore files. Install it."

    async def around_run(self, ctx: Context, proceed: Callable[[], Awaitable[Any]]) -> Any:
        for name in (CALL, BACKGROUND):  # After a crash: the sooner, the fewer of the user's changes are in doubt.
            await self._close(ctx, ctx.get(name))
        try:
            return await proceed()
        finally:
            await self._close(ctx, ctx.get(BACKGROUND))

    async def around_tool(self, ctx: Context, call: ToolCall, proceed: Callable[[ToolCall], Awaitable[Any]]) -> Any:
        tool = next((tool for tool in self._workspace.offered if tool.name == call.name), None)
        if not (tool and tool.changes_things and self._shadow.git) or _only_looks(call.arguments):
            return await proceed(call)
        paths = None
        if "edits" in tool.labels:
            paths = [each.path for each in await in_thread(lambda: self._workspace.preview(call.name, call.arguments))]
        await self._close(ctx, ctx.get(BACKGROUND))
        key = await self._open(ctx, CALL, paths)
        try:
            return await proceed(call)
        finally:
            await self._close(ctx, key)
            if self._running(ctx.session) and not _cancelled():
                await self._close(ctx, ctx.get(BACKGROUND))  # Another branch may have opened one meanwhile.
                await self._open(ctx, BACKGROUND, None)

    async def restore(self, session: str, events: Sequence[Event], *, force: bool) -> Restored:
        """Undo what the agent changed in the course of these events, which are the last of their session."""
        keys = [str(e.value) for e in events if isinstance(e, ValueRecorded) and e.name in (CALL, BACKGROUND)]

        def plan() -> Restoration:
            return Restoration(self._boundary, self._shadow, [self._ledger.entry(key) for key in keys])

        restoration, stopped = await in_thread(plan), []
        if (force or not restoration.conflicts) and (shell := self._workspace.shell) and self._running(session):
            # They could go on writing, and the rewound conversation would have no hold on them.
            stopped = ["The conversation's background processes were stopped."]
            await asyncio.gather(*(shell.stop(session, id) for id in self._running(session)))
            restoration = await in_thread(plan)
        if restoration.conflicts and not force:
            return Restored([], sorted(restoration.conflicts), False, stopped)
        restored = await _to_its_end(restoration.apply)
        restored.notes.extend([*stopped, *filter(None, [self.problem])])
        return restored

    async def _open(self, ctx: Context, name: str, paths: Sequence[str] | None) -> str:
        key = new_key()
        notice = asyncio.get_running_loop().call_later(1, ctx.progress, "Taking a checkpoint of the workspace…\n")
        try:
            problem = await in_thread(lambda: self._ledger.open(key, paths))
        finally:
            notice.cancel()
        ctx.set(name, key)
        _warn(ctx, problem)
        return key

    async def _close(self, ctx: Context, key: str | None) -> None:
        if key:
            _warn(ctx, await _to_its_end(lambda: self._ledger.close(key)))

    def _running(self, session: str) -> list[int]:
        shell = self._workspace.shell
        return [process.id for process in shell.processes(session) if process.running] if shell else []


def _only_looks(arguments: dict[str, Any]) -> bool:
    segments = reading(arguments).segments
    return bool(segments) and all(
        (words[0] in _LOOKING or (words[0] == "git" and len(words) > 1 and words[1] in _GIT_LOOKING))
        and not any(word and word.startswith(_ACTING) for word in words)
        for words in segments
    )


async def _to_its_end(work: Callable[[], T]) -> T:
    """A cancellation waits for it, so that the process does not exit with the work half done."""
    future = asyncio.wrap_future(spawn(work))
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        await asyncio.wait([future])
        raise


def _cancelled() -> bool:
    task = asyncio.current_task()
    return bool(task and task.cancelling())


def _warn(ctx: Context, problem: str | None) -> None:
    if problem:
        ctx.warn(f"A rewind cannot undo this call. It has no checkpoint, because {problem}.")
