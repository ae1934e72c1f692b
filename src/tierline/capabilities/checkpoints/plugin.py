"""The plugin that checkpoints the workspace around each tool call that may change it.

What changes at any other time counts as the user's. A file tool names its files, so only those are looked at. A
command could change any file, so the whole folder is compared.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from tierline.capabilities.checkpoints.change_log import CheckpointLog, new_checkpoint_key
from tierline.capabilities.checkpoints.git_notes import describe_git_state
from tierline.capabilities.checkpoints.pruning import prune_checkpoints, record_retention
from tierline.capabilities.checkpoints.restore import RestorePlan, RestoreResult
from tierline.capabilities.checkpoints.snapshots import WorkspaceSnapshotter
from tierline.capabilities.checkpoints.storage import CheckpointError, ShadowRepository
from tierline.capabilities.workspace import Workspace
from tierline.capabilities.workspace.access.boundary import WorkspaceBoundary
from tierline.core.context import Context
from tierline.core.events import Event, ValueRecorded
from tierline.core.messages import ToolCall
from tierline.core.plugin import Plugin
from tierline.foundation.system.concurrency import run_in_thread, spawn_thread
from tierline.foundation.system.git_changes import read_head
from tierline.governance.policy.read_only_commands import is_read_only_call

T = TypeVar("T")

# The session's values that name the latest entries: for a call, and for the time between calls.
CALL_CHECKPOINT = "checkpoint"
BACKGROUND_CHECKPOINT = "checkpoint.background"


class CheckpointPlugin(Plugin):
    """`protect` names what is never copied, besides what the workspace protects or takes for secrets.

    With `keep_days`, this folder's checkpoints are kept for that long, and its first run starts the pruning of all.
    """

    def __init__(self, workspace: Workspace, protect: Iterable[Path] = (), *, keep_days: int | None = None) -> None:
        self._workspace = workspace
        self._keep_days = keep_days
        self._has_run = False
        self._shadow = ShadowRepository(workspace.root)
        protected = [*protect, *workspace._boundary.protected, self._shadow.folder.parent]
        self._boundary = WorkspaceBoundary(workspace.root, None, None, protected)
        self._log = CheckpointLog(self._shadow, WorkspaceSnapshotter(self._boundary, self._shadow))

    @property
    def problem(self) -> str | None:
        return None if self._shadow.git else "git is not installed, so a rewind cannot restore files. Install it."

    async def around_run(self, ctx: Context, proceed: Callable[[], Awaitable[Any]]) -> Any:
        if self._keep_days and not self._has_run:
            spawn_thread(partial(self._prune, self._keep_days))
        self._has_run = True
        # A crash may have left these open. The sooner they are closed, the fewer of the user's changes are in doubt.
        for name in (CALL_CHECKPOINT, BACKGROUND_CHECKPOINT):
            await self._close(ctx, ctx.get(name))
        try:
            return await proceed()
        finally:
            await self._close(ctx, ctx.get(BACKGROUND_CHECKPOINT))

    async def around_tool(self, ctx: Context, call: ToolCall, proceed: Callable[[ToolCall], Awaitable[Any]]) -> Any:
        tool = next((tool for tool in self._workspace.offered if tool.name == call.name), None)
        if not (tool and tool.changes_things) or is_read_only_call(call.arguments):
            return await proceed(call)
        paths = None
        if "edits" in tool.labels:
            changes = await run_in_thread(lambda: self._workspace.preview(call.name, call.arguments))
            paths = [change.path for change in changes]
        async with self.covering(ctx, paths):
            return await proceed(call)

    @asynccontextmanager
    async def covering(self, ctx: Context, paths: Sequence[str] | None) -> AsyncIterator[None]:
        """What changes meanwhile in these files, or with None in the whole folder, counts as the agent's."""
        if not self._shadow.git:
            yield
            return
        await self._close(ctx, ctx.get(BACKGROUND_CHECKPOINT))
        key = await self._open(ctx, CALL_CHECKPOINT, paths)
        try:
            yield
        finally:
            await self._close(ctx, key)
            if self._running_processes(ctx.session) and not _is_cancelling():
                await self._close(ctx, ctx.get(BACKGROUND_CHECKPOINT))  # Another branch may have opened one meanwhile.
                await self._open(ctx, BACKGROUND_CHECKPOINT, None)

    def has_pruned(self, events: Sequence[Event]) -> bool:
        """Whether any checkpoint of these events has been removed for its age."""
        cutoff = self._shadow.pruned_before
        return any(event.at.timestamp() < cutoff and not self._log.has(str(event.value)) for event in _marks(events))

    async def restore(self, session: str, events: Sequence[Event], *, force: bool) -> RestoreResult:
        """Undo what the agent changed in the course of these events, which are the last of their session."""
        entries = await run_in_thread(lambda: [self._log.entry(str(event.value)) for event in _marks(events)])
        if self.has_pruned(events):  # Undoing only the later changes would leave files as they never were.
            raise CheckpointError("its checkpoints were removed for their age")

        def make_plan() -> RestorePlan:
            return RestorePlan(self._boundary, self._shadow, entries)

        plan = await run_in_thread(make_plan)
        stopped = []
        if (force or not plan.conflicts) and (shell := self._workspace.shell) and self._running_processes(session):
            # They could go on writing, and the rewound conversation would have no hold on them.
            stopped = ["The conversation's background processes were stopped."]
            await asyncio.gather(*(shell.stop(session, id) for id in self._running_processes(session)))
            plan = await run_in_thread(make_plan)
        if plan.conflicts and not force:
            return RestoreResult([], sorted(plan.conflicts), False, stopped)
        result = await _run_uninterrupted(plan.apply)
        paths = [*result.restored, *result.removed]
        git_notes = await run_in_thread(lambda: describe_git_state(self._workspace.root, entries, paths))
        result.notes.extend([*git_notes, *stopped, *filter(None, [self.problem])])
        return result

    def _prune(self, days: int) -> None:
        self._record_retention()
        prune_checkpoints(self._workspace.root, own_days=days)

    def _record_retention(self) -> None:
        if self._keep_days:
            record_retention(self._shadow, self._workspace.root, self._keep_days)

    def _take_checkpoint(self, key: str, paths: Sequence[str] | None) -> str | None:
        problem = self._log.open(key, paths, read_head(self._workspace.root))
        self._record_retention()
        return problem

    async def _open(self, ctx: Context, name: str, paths: Sequence[str] | None) -> str:
        key = new_checkpoint_key()
        notice = asyncio.get_running_loop().call_later(1, ctx.progress, "Taking a checkpoint of the workspace…\n")
        try:
            problem = await run_in_thread(lambda: self._take_checkpoint(key, paths))
        finally:
            notice.cancel()
        ctx.set(name, key)
        _warn_no_checkpoint(ctx, problem)
        return key

    async def _close(self, ctx: Context, key: str | None) -> None:
        if key:
            _warn_no_checkpoint(ctx, await _run_uninterrupted(lambda: self._log.close(key)))

    def _running_processes(self, session: str) -> list[int]:
        shell = self._workspace.shell
        return [process.id for process in shell.processes(session) if process.running] if shell else []


def _marks(events: Sequence[Event]) -> list[ValueRecorded]:
    """The events that hold the keys of checkpoints."""
    names = (CALL_CHECKPOINT, BACKGROUND_CHECKPOINT)
    return [event for event in events if isinstance(event, ValueRecorded) and event.name in names]


async def _run_uninterrupted(work: Callable[[], T]) -> T:
    """A cancellation waits for it, so that the process does not exit with the work half done."""
    future = asyncio.wrap_future(spawn_thread(work))
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        await asyncio.wait([future])
        raise


def _is_cancelling() -> bool:
    task = asyncio.current_task()
    return bool(task and task.cancelling())


def _warn_no_checkpoint(ctx: Context, problem: str | None) -> None:
    if problem:
        ctx.warn(f"A rewind cannot undo this call. It has no checkpoint, because {problem}.")
