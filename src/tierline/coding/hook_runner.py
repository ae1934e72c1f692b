"""Runs one of Claude Code's shell hooks, outside the sandbox, and reads its exit code and output as a `HookOutcome`."""

import asyncio
import atexit
import json
import os
import selectors
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from msgspec import Struct

from tierline.config.compat.claude_hooks import HookConfig
from tierline.core.json_values import replace_surrogates
from tierline.core.transcripts import clip
from tierline.foundation.system.concurrency import spawn_thread

MAX_HOOK_OUTPUT = 1 << 20  # Bytes that are kept of each stream.
MAX_HOOK_TEXT = 10_000  # Characters of a reason or of context.

_BLOCKING_EXIT_CODE = 2
_NOT_STARTED_EXIT_CODES = (126, 127)  # A shell's, for a program that cannot be run or found.
_POLL_SECONDS = 0.02
_DRAIN_SECONDS = 0.2  # For which output is still read after the end. What a hook leaves running may hold the pipes.


class HookOutcome(Struct, omit_defaults=True):
    """What the hooks of one event want, together."""

    blocks: list[str] = []
    asks: list[str] = []
    context: list[str] = []  # For the model.
    warnings: list[str] = []  # For the user.
    stops: list[str] = []  # Reasons to end the run.
    updated_input: dict[str, Any] = {}
    updated_output: Any = None


class HookProcess:
    """It starts at once, on a thread. If it is stopped, or runs out of time, its whole process group is killed."""

    def __init__(self, hook: HookConfig, root: Path, variables: dict[str, str], payload: dict[str, Any]) -> None:
        self._hook = hook
        self._project = hook.project_folder(root)
        self._environment = {**os.environ, **variables, "CLAUDE_PROJECT_DIR": str(self._project)}
        self._payload = payload
        self._is_stopped = threading.Event()
        self._stdout = bytearray()
        self._stderr = bytearray()
        self._exit_code = 0
        self._ended = spawn_thread(self._run)

    async def add_to(self, outcome: HookOutcome) -> None:
        ended = asyncio.wrap_future(self._ended)
        try:
            failure = await asyncio.shield(ended)
        except asyncio.CancelledError:
            self._is_stopped.set()
            await asyncio.wait([ended])
            raise
        if not failure:
            self._read_result(outcome)
            return
        message = f"The {self._hook.event} hook `{self._hook.command_line:.200}` {failure}. It is in {self._hook.file}."
        outcome.warnings.append(message)
        if self._hook.event == "PreToolUse":  # It may be a guard.
            outcome.blocks.append(message)

    def _run(self) -> str | None:
        """Returns why it gave no verdict, if it gave none."""
        if sys.platform == "win32":
            return "could not start: hooks need Linux or macOS, so run Tierline under WSL 2"
        try:
            with tempfile.TemporaryFile() as stdin:  # Unlike a pipe, it never blocks on a hook that does not read.
                stdin.write(json.dumps(self._payload).encode() + b"\n")
                stdin.seek(0)
                child = subprocess.Popen(
                    self._hook.argv(self._project),
                    bufsize=0,
                    cwd=self._project,
                    env=self._environment,
                    stdin=stdin,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                    start_new_session=True,
                )
        except (OSError, ValueError) as error:
            return f"could not start: {error}"

        def kill_group() -> None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL)

        atexit.register(kill_group)
        with child:
            has_ended = self._collect_output(child)
            if not has_ended:
                kill_group()
        atexit.unregister(kill_group)
        self._exit_code = child.returncode
        if not has_ended:
            return f"did not end in {self._hook.timeout:g} seconds"
        if child.returncode in _NOT_STARTED_EXIT_CODES:
            return f"could not start: {_first_line(self._stderr)}"
        if len(self._stdout) > MAX_HOOK_OUTPUT and self._stdout.lstrip().startswith(b"{"):
            return f"wrote more than {MAX_HOOK_OUTPUT >> 10:,} KiB of JSON"
        return f"was killed by signal {-child.returncode}" if child.returncode < 0 else None

    def _collect_output(self, child: subprocess.Popen[bytes]) -> bool:
        """Returns whether it ended by itself."""
        deadline = time.monotonic() + self._hook.timeout
        with selectors.DefaultSelector() as selector:
            for pipe, buffer in ((child.stdout, self._stdout), (child.stderr, self._stderr)):
                assert pipe
                selector.register(pipe, selectors.EVENT_READ, (pipe, buffer))
            while child.poll() is None:
                if self._is_stopped.is_set() or time.monotonic() > deadline:
                    return False
                if selector.get_map():
                    _read_ready_pipes(selector)
                else:
                    with suppress(subprocess.TimeoutExpired):
                        child.wait(_POLL_SECONDS)
            deadline = time.monotonic() + _DRAIN_SECONDS
            while selector.get_map():
                _read_ready_pipes(selector)
                if time.monotonic() > deadline:
                    break
        return True

    def _read_result(self, outcome: HookOutcome) -> None:
        hook = self._hook
        stdout = self._stdout.decode("utf-8-sig", errors="replace").strip()
        reply = _json_object(stdout)
        blocks_before = len(outcome.blocks)
        if reply is not None:
            _read_reply(reply, hook.event, outcome)
        if self._exit_code == _BLOCKING_EXIT_CODE:
            if len(outcome.blocks) == blocks_before:
                outcome.blocks.append(_reason(self._stderr.decode(errors="replace")))
        elif reply is not None:
            return
        elif self._exit_code:
            failure = f"failed with exit code {self._exit_code}. {_first_line(self._stderr)}".rstrip()
            outcome.warnings.append(f"The {hook.event} hook `{hook.command_line:.200}` {failure}")
        elif stdout and hook.event in ("UserPromptSubmit", "SessionStart"):
            outcome.context.append(_text(stdout))
        elif stdout.startswith("{") and "decision" in stdout.lower():
            outcome.warnings.append(f"The {hook.event} hook `{hook.command_line:.200}` wrote JSON that is not valid.")
            if hook.event == "PreToolUse":
                outcome.asks.append("its decision cannot be read")


def _read_ready_pipes(selector: selectors.BaseSelector) -> None:
    for key, _ in selector.select(_POLL_SECONDS):
        pipe: IO[bytes] = key.data[0]
        buffer: bytearray = key.data[1]
        if data := pipe.read(1 << 16):
            buffer += data[: MAX_HOOK_OUTPUT + 1 - len(buffer)]  # One more byte shows that it was cut.
        else:
            selector.unregister(pipe)


def _json_object(text: str) -> dict[str, Any] | None:
    try:
        return dict(json.loads(text, strict=False)) if text.startswith("{") else None
    except (ValueError, RecursionError):
        return None


def _read_reply(reply: dict[str, Any], event: str, outcome: HookOutcome) -> None:
    specific = reply.get("hookSpecificOutput")
    fields = reply | (specific if isinstance(specific, dict) else {})
    decisions = {str(fields.get(name)).lower() for name in ("decision", "permissionDecision") if fields.get(name)}
    reason = _reason(fields.get("permissionDecisionReason") or fields.get("reason"))
    if decisions & {"deny", "block"}:
        outcome.blocks.append(reason)
    elif event == "PreToolUse" and decisions - {"allow", "approve"}:  # Only policy can allow.
        outcome.asks.append(reason)
    if fields.get("continue") is False:
        outcome.stops.append(_reason(fields.get("stopReason")))
    if context := _text(fields.get("additionalContext")):
        outcome.context.append(context)
    if message := _text(fields.get("systemMessage")):
        outcome.warnings.append(message)
    if isinstance(fields.get("updatedInput"), dict):
        outcome.updated_input = fields["updatedInput"]
    outcome.updated_output = fields.get("updatedToolOutput", fields.get("updatedMCPToolOutput", outcome.updated_output))


def _text(value: object) -> str:
    return clip(replace_surrogates(str(value or "")).strip(), MAX_HOOK_TEXT)


def _reason(value: object) -> str:
    return _text(value) or "It gave no reason."


def _first_line(output: bytearray) -> str:
    return output.decode(errors="replace").strip().partition("\n")[0][:300]
