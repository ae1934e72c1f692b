"""Runs Claude Code's shell hooks, as a plugin. A hook can deny, ask and add text, and can never loosen policy.

What hooks decide is kept in session values. So none runs twice for a call, even over a resume, and a replay runs none.
"""

import asyncio
import difflib
import itertools
import os
import threading
import uuid
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from tierline.capabilities.checkpoints import CheckpointPlugin
from tierline.capabilities.shell.status import split_exit_code
from tierline.capabilities.workspace import disk
from tierline.capabilities.workspace.edit.read_tracking import FileReadTracker
from tierline.coding.hook_runner import HookOutcome, HookProcess
from tierline.config.compat.claude_hooks import HookConfig
from tierline.config.compat.claude_tool_calls import ClaudeToolCall, changed_arguments, to_claude_calls
from tierline.config.folder import ProjectFolder
from tierline.core import events as e
from tierline.core.context import AgentSpec, Context
from tierline.core.errors import AgentStoppedError, Retry, ToolError
from tierline.core.event_path import EventPath
from tierline.core.json_values import as_text, digest
from tierline.core.limits import MAX_CORRECTIONS
from tierline.core.messages import Reply, Request, ToolCall
from tierline.core.plugin import ApprovalRequiredError, Plugin
from tierline.foundation.system.paths import real_path
from tierline.governance.policy.modes import PermissionModePolicy
from tierline.governance.policy.read_only_commands import is_read_only_call
from tierline.governance.policy.sandbox_access import ACCESS_ARGUMENT

MAX_STOP_BLOCKS = 8  # Times in one run that Stop hooks can send the model back to work.
MAX_SHOWN_CHANGE = 4_000  # Characters of the diff of what a hook did to an edited file.
NOTIFICATION_DELAYS = {"permission_prompt": 6.0, "idle_prompt": 60.0}  # Seconds in which the user may come back.

# In a replay, the session values that the attempt recorded. The outcomes of hooks are then taken from those.
REPLAYED_VALUES: ContextVar[Mapping[str, Any] | None] = ContextVar("replayed_values", default=None)

_COMPARED_LINES = 5000
_THIS_PROCESS = uuid.uuid4().hex
_STARTED_IN = "hooks.process"
_START_CONTEXT = "hooks.context"
_CLAUDE_MODES = {"ask": "default", "auto-edit": "acceptEdits", "full": "bypassPermissions"}

HookRun = Callable[[], Awaitable[HookOutcome]]


def hook_plugins(
    folder: ProjectFolder, root: Path, permissions: PermissionModePolicy, checkpoints: CheckpointPlugin
) -> list[Plugin]:
    return [ShellHooksPlugin(folder, root, permissions, checkpoints)] if folder.hooks else []


def with_stop_hooks(agent: AgentSpec) -> AgentSpec:
    """Only a validator can send an answer back."""
    plugins = [plugin for plugin in agent.plugins if isinstance(plugin, ShellHooksPlugin) and plugin.hooks_of("Stop")]
    if not plugins:
        return agent
    validators = (*agent.validators, *(plugin.check_answer for plugin in plugins))
    return replace(agent, validators=validators, retries=MAX_STOP_BLOCKS + MAX_CORRECTIONS)


class ShellHooksPlugin(Plugin):
    def __init__(
        self, folder: ProjectFolder, root: Path, permissions: PermissionModePolicy, checkpoints: CheckpointPlugin
    ) -> None:
        self._hooks = folder.hooks
        self._variables = dict(entry.split("=", 1) for entry in folder.config.workspace.env if "=" in entry)
        self._root = real_path(root)
        self._permissions = permissions
        self._checkpoints = checkpoints
        self._session = ""  # The latest to run, which a notification is about. An event does not name its own.
        self._notifications: dict[str, threading.Timer] = {}  # By the id of their question.

    def hooks_of(self, event: str, subject: str = "") -> list[HookConfig]:
        return [hook for hook in self._hooks if hook.event == event and (not subject or hook.matches(subject))]

    async def around_run(self, ctx: Context, proceed: Callable[[], Awaitable[Any]]) -> Any:
        self._session = ctx.session
        source = "resume" if ctx.get(_STARTED_IN) or ctx.path != EventPath.of_run(1) else "startup"
        is_due = ctx.get(_STARTED_IN) != _THIS_PROCESS or REPLAYED_VALUES.get() is not None
        if is_due and self.hooks_of("SessionStart"):
            run = partial(self._run_hooks, ctx, self.hooks_of("SessionStart", source), {"source": source})
            outcome = await self._once(ctx, _next_name(ctx, "SessionStart")[0], run)
            for reason in outcome.blocks:
                ctx.warn(f"A SessionStart hook failed: {reason}")
            ctx.set(
                _START_CONTEXT, ctx.get(_START_CONTEXT, {}) | ({source: outcome.context} if outcome.context else {})
            )
            ctx.set(_STARTED_IN, _THIS_PROCESS)
        return await proceed()

    async def instructions(self, ctx: Context) -> str | None:
        """There, what SessionStart hooks wrote also outlasts a compaction."""
        texts = dict.fromkeys(text for texts in ctx.get(_START_CONTEXT, {}).values() for text in texts)
        return "\n\n".join(f"From a hook, as the session started:\n{text}" for text in texts) or None

    async def prepare_input(self, ctx: Context, text: str) -> str | None:
        if not (hooks := self.hooks_of("UserPromptSubmit")):
            return None
        run = partial(self._run_hooks, ctx, hooks, {"prompt": text})
        outcome = await self._once(ctx, _next_name(ctx, "UserPromptSubmit")[0], run)
        if reasons := [*outcome.stops, *outcome.blocks]:
            raise ToolError(f"A UserPromptSubmit hook refused this message: {' '.join(reasons)}")
        return "\n\n".join([text, *map(_note, outcome.context)])

    async def around_model(
        self, ctx: Context, request: Request, proceed: Callable[[Request], Awaitable[Reply]]
    ) -> Reply:
        if reason := ctx.get(_stop_name(ctx)):
            if EventPath(ctx.path).is_root:  # So that the run can be resumed.
                ctx.set(_stop_name(ctx), None)
            raise AgentStoppedError(f"A hook stopped the run: {reason}")
        return await proceed(request)

    async def prepare_call(self, ctx: Context, call: ToolCall) -> ToolCall | None:
        if not self._matching(call, "PreToolUse"):
            return None
        outcome = await self._once(ctx, _call_name(ctx, call), partial(self._run_before_call, ctx, call))
        if outcome.stops:
            ctx.set(_stop_name(ctx), " ".join(outcome.stops))
        if reasons := [*outcome.blocks, *outcome.stops]:
            raise ToolError(f"A PreToolUse hook denied it: {' '.join(reasons)}")
        if outcome.updated_input:
            call = ToolCall(call.name, call.arguments | outcome.updated_input, call.id)
            if ctx.get(_call_name(ctx, call)) is None:  # It comes here again as it is now.
                ctx.set(_call_name(ctx, call), msgspec.to_builtins(outcome))
        if outcome.asks:
            raise ApprovalRequiredError(f"a PreToolUse hook asks: {' '.join(outcome.asks):.500}", call)
        return call

    async def around_tool(self, ctx: Context, call: ToolCall, proceed: Callable[[ToolCall], Awaitable[Any]]) -> Any:
        if REPLAYED_VALUES.get() is not None:  # The recorded result has all that the hooks added.
            return await proceed(call)
        earlier = msgspec.convert(ctx.get(_call_name(ctx, call), {}), HookOutcome).context
        try:
            result = await proceed(call)
        except ToolError as error:
            if error.outcome != "error":
                raise
            outcome = await self._run_after_call(ctx, call, "PostToolUseFailure", str(error))
            if notes := [*earlier, *outcome.blocks, *outcome.context]:
                raise ToolError("\n\n".join([str(error), *map(_note, notes)])) from None
            raise
        has_failed = call.name == "shell" and split_exit_code(as_text(result))[1] not in (None, 0)
        outcome = await self._run_after_call(ctx, call, "PostToolUseFailure" if has_failed else "PostToolUse", result)
        if (replacement := outcome.updated_output) is not None:
            result = replacement.get("stdout", replacement) if isinstance(replacement, dict) else replacement
        notes = [*earlier, *outcome.blocks, *outcome.context]
        if not notes or not EventPath(ctx.path).is_call:  # A script would take them for a part of the result.
            return result
        text = as_text(result)
        # A command's status stays its last line.
        return "\n\n".join([*map(_note, notes), text] if call.name == "shell" else [text, *map(_note, notes)])

    async def check_answer(self, ctx: Context, answer: Any) -> Any:
        path = EventPath(ctx.path)
        if not (path.is_root or path.is_root_turn):
            return answer
        name, earlier = _next_name(ctx, "Stop")
        fields = {"stop_hook_active": earlier > 0, "last_assistant_message": as_text(answer)}

        async def run() -> HookOutcome:
            async with self._checkpoints.covering(ctx, None):
                return await self._run_hooks(ctx, self.hooks_of("Stop"), fields)

        outcome = await self._once(ctx, name, run)
        reason = "\n".join([*outcome.blocks, *outcome.context])
        if reason and not outcome.stops and path.is_root and earlier < MAX_STOP_BLOCKS:
            raise Retry(f'A Stop hook says that the work is not done: "{reason}". See to that.')
        if message := " ".join(outcome.stops) or reason:
            ctx.warn(f"The run ends here, and a Stop hook says: {message}")
        return answer

    async def on_event(self, event: e.AnyEvent) -> None:
        match event:
            case e.QuestionAsked():
                self._notify_later(event.id, "permission_prompt", "Tierline needs your permission or your answer")
            case e.RunFinished(status="completed"):
                self._notify_later("", "idle_prompt", "Tierline is waiting for your input")
            case e.QuestionAnswered() if event.id in self._notifications:
                self._notifications.pop(event.id).cancel()
            case e.RunStarted():
                while self._notifications:
                    self._notifications.popitem()[1].cancel()

    def _notify_later(self, key: str, kind: str, message: str) -> None:
        if not (hooks := self.hooks_of("Notification", kind)):
            return
        fields = {"session_id": self._session, "message": message, "title": "Tierline", "notification_type": kind}

        def notify() -> None:
            for hook in hooks:
                self._start(hook, fields)

        self._notifications[key] = timer = threading.Timer(NOTIFICATION_DELAYS[kind], notify)
        timer.daemon = True
        timer.start()

    async def _once(self, ctx: Context, name: str, run: HookRun) -> HookOutcome:
        """The outcome that is kept under a name. If there is none, hooks are run for it."""
        if (value := ctx.get(name)) is None:
            replayed = REPLAYED_VALUES.get()
            value = msgspec.to_builtins(await run()) if replayed is None else replayed.get(name)
            if value is not None:
                ctx.set(name, value)
        return msgspec.convert(value or {}, HookOutcome)

    def _matching(self, call: ToolCall, event: str) -> list[tuple[HookConfig, ClaudeToolCall]]:
        hooks = self.hooks_of(event)
        shown = to_claude_calls(call, self._root) if hooks else []
        return [(hook, one) for one in shown for hook in hooks if one.is_for(hook, hook.project_folder(self._root))]

    async def _run_before_call(self, ctx: Context, call: ToolCall) -> HookOutcome:
        outcome = HookOutcome()
        changed: dict[str, Any] = {}
        for hook, shown in _without_repeats(self._matching(call, "PreToolUse")):
            if changed and call.name != "apply_patch":  # A later hook judges what would really run.
                shown = to_claude_calls(ToolCall(call.name, call.arguments | changed), self._root)[0]
            await self._run_hooks(ctx, [hook], _call_fields(ctx, shown), outcome)
            changed |= changed_arguments(call, shown, outcome.updated_input)
            outcome.updated_input = {}
        if changed and call.name == "apply_patch":
            outcome.blocks.append("It rewrites edits, which it cannot do in a patch. Use edit_file or write_file.")
        outcome.updated_input = changed
        return outcome

    async def _run_after_call(self, ctx: Context, call: ToolCall, event: str, result: Any) -> HookOutcome:
        outcome = HookOutcome()
        if not (matching := _without_repeats(self._matching(call, event))):
            return outcome
        edited = {Path(shown.input["file_path"]) for _, shown in matching if shown.name in ("Edit", "Write")}
        before = {file: _load(file) for file in sorted(edited)}
        may_write = call.name == "shell" and not is_read_only_call(call.arguments)
        paths = [file.relative_to(self._root).as_posix() for file in before if file.is_relative_to(self._root)]
        covering = self._checkpoints.covering(ctx, paths or None) if paths or may_write else nullcontext()
        try:
            async with covering:
                for hook, shown in matching:
                    fields = _call_fields(ctx, shown) | _result_fields(event, shown, result)
                    await self._run_hooks(ctx, [hook], fields, outcome)
        except asyncio.CancelledError:
            # The run starts nothing more once it is stopping, so this only lets it record that the tool did run.
            outcome.context.append("It was interrupted.")
        if outcome.stops:
            ctx.set(_stop_name(ctx), " ".join(outcome.stops))
        outcome.context += filter(None, (self._report_change(ctx, file, data) for file, data in before.items()))
        return outcome

    def _report_change(self, ctx: Context, file: Path, before: bytes | None) -> str | None:
        """A model that is shown all that a formatter did can go on editing, with no need to read the file again."""
        if (after := _load(file)) == before:
            return None
        name = Path(os.path.relpath(file, self._root)).as_posix()
        diff = _short_diff(before or b"", after or b"")
        tracker = FileReadTracker(ctx)
        if diff is None or tracker.is_outdated(file, before):
            return f"It then changed {name}. Read that again before you edit it."
        tracker.mark_seen(file, after)
        return f"It then changed {name}:\n{diff or 'only in how its lines end'}"

    async def _run_hooks(
        self, ctx: Context, hooks: Sequence[HookConfig], fields: dict[str, Any], outcome: HookOutcome | None = None
    ) -> HookOutcome:
        """One after another, since two formatters may write the same file."""
        outcome = outcome or HookOutcome()
        for hook in {hook.command_line: hook for hook in hooks}.values():
            process = self._start(hook, {"session_id": ctx.session, **fields})
            if not hook.is_async:
                await process.add_to(outcome)
            while outcome.warnings:
                ctx.warn(outcome.warnings.pop(0))
        return outcome

    def _start(self, hook: HookConfig, fields: dict[str, Any]) -> HookProcess:
        mode = self._permissions.mode
        payload = {
            "hook_event_name": hook.event,
            "cwd": str(self._root),
            "permission_mode": _CLAUDE_MODES.get(mode, mode),
            "transcript_path": os.devnull,  # There is none, and hooks open it without a check.
            **fields,
        }
        return HookProcess(hook, self._root, self._variables, payload)


def _without_repeats(matching: list[tuple[HookConfig, ClaudeToolCall]]) -> list[tuple[HookConfig, ClaudeToolCall]]:
    """The personal settings and the project's may have the same hook."""
    return list({(hook.command_line, id(shown)): (hook, shown) for hook, shown in matching}.values())


def _call_fields(ctx: Context, shown: ClaudeToolCall) -> dict[str, Any]:
    fields = {"tool_name": shown.name, "tool_input": shown.input, "tool_use_id": digest(ctx.path)[:24]}
    caller = EventPath(EventPath(ctx.path).calling_conversation)
    if EventPath(ctx.path).is_call and not caller.is_root:
        fields |= {"agent_type": ctx.agent, "agent_id": digest(str(caller))[:24]}
    return fields


def _result_fields(event: str, shown: ClaudeToolCall, result: Any) -> dict[str, Any]:
    output, exit_code = split_exit_code(as_text(result))
    if event == "PostToolUseFailure":
        return {"error": f"Exit code {exit_code}\n{output}" if exit_code else output, "is_interrupt": False}
    if shown.name == "Bash":
        return {"tool_response": {"stdout": output, "stderr": "", "interrupted": False, "isImage": False}}
    if shown.name in ("Edit", "Write"):
        return {"tool_response": {"filePath": shown.input["file_path"], "success": True}}
    return {"tool_response": result}


def _call_name(ctx: Context, call: ToolCall) -> str:
    """Arguments that a person has changed go to the hooks again."""
    arguments = sorted((key, value) for key, value in call.arguments.items() if key != ACCESS_ARGUMENT)
    return f"hooks.call:{digest((ctx.path, arguments))[:24]}"


def _next_name(ctx: Context, event: str) -> tuple[str, int]:
    """The name for the next outcome of an event in this run, and how many came before it."""
    names = ((f"hooks.{event}:{EventPath(ctx.path).run}:{count}", count) for count in itertools.count())
    return next((name, count) for name, count in names if ctx.get(name) is None)


def _stop_name(ctx: Context) -> str:
    return f"hooks.stopped:{EventPath(ctx.path).run}"


def _note(text: str) -> str:
    return f"[From a hook: {text}\n]" if "\n" in text else f"[From a hook: {text}]"


def _short_diff(before: bytes, after: bytes) -> str | None:
    """None if it is too long to show. Matching lines is slow, so a large change is told without that."""
    old, new = (data.decode(errors="replace").splitlines() for data in (before, after))
    if max(len(old), len(new)) > _COMPARED_LINES or sum(map(len, set(old) ^ set(new))) > MAX_SHOWN_CHANGE:
        return None
    diff = "\n".join(list(difflib.unified_diff(old, new, n=1, lineterm=""))[2:])
    return diff if len(diff) <= MAX_SHOWN_CHANGE else None


def _load(file: Path) -> bytes | None:
    with suppress(OSError, ToolError):
        return disk.load(file)
    return None
