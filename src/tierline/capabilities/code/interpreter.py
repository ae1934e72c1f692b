"""The Monty interpreter, in a process that lasts for one script.

It has no access to the host, and suspends whenever the script needs something. Only Monty's blocking interface is
used, on threads that end with each call: its async one can abort Python at exit.
"""

import asyncio
import math
import os
import re
import signal
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any, TypeVar

import pydantic_monty as monty

from tierline.capabilities.code.limits import MAX_PRINTED, ScriptLimits
from tierline.core.errors import ToolError
from tierline.core.limits import MAX_NESTING, MAX_TEXT
from tierline.foundation.system.concurrency import spawn_thread

T = TypeVar("T")
_TRACEBACK_FILE = re.compile(r'File "<python-input-(\d+)>"')
InterpreterStop = monty.SyncSnapshot


class ScriptError(ToolError):
    """The script did not reach its end. `keep_variables` says whether those that it had set can be trusted."""

    def __init__(self, message: str, *, keep_variables: bool = False) -> None:
        super().__init__(message)
        self.keep_variables = keep_variables


@dataclass
class MontyInterpreter:
    session: monty.MontySession
    limits: ScriptLimits
    printed: monty.CollectString
    pid: int | None

    async def step(self, work: Callable[[], T]) -> T:
        """Let the script run until its next stop. If that is cancelled, its process is ended."""
        running = spawn_thread(work)
        try:
            return await asyncio.wrap_future(running)
        except asyncio.CancelledError:
            if self.pid and not running.done():
                with suppress(OSError):
                    os.kill(self.pid, signal.SIGTERM)
            with suppress(TimeoutError):
                running.exception(timeout=2)
            raise
        except monty.MontyError as error:
            raise self._to_script_error(error) from None

    def _to_script_error(self, error: monty.MontyError) -> ScriptError:
        if isinstance(error, monty.MontyCrashedError):
            cause = self.limits.out_of_time if error.timed_out else "The script ended its interpreter. Make it simpler."
            return ScriptError(cause)
        text = error.display() if isinstance(error, monty.MontySyntaxError | monty.MontyRuntimeError) else str(error)
        if own := _TRACEBACK_FILE.search(text):
            # With its number, a script that fails again would never count as a repeat.
            text = text.replace(own[0], "This script")
            text = _TRACEBACK_FILE.sub(lambda found: f"Script {int(found[1]) + 1}", text)
        if isinstance(error.exception(), TimeoutError):
            return ScriptError(f"{text}\n{self.limits.out_of_time}")
        return ScriptError(text, keep_variables=not isinstance(error.exception(), MemoryError))


@asynccontextmanager
async def open_interpreter(
    limits: ScriptLimits, variables: bytes | None, now: datetime, seed: float
) -> AsyncIterator[MontyInterpreter]:
    """The clock is fixed at `now` and random numbers come from `seed`, so the script does the same on every run."""
    bounds: monty.ResourceLimits = {
        "max_feed_duration_secs": limits.seconds,
        "max_memory": limits.megabytes << 20,
        "max_suspensions": 4 * limits.calls + 1000,  # Each call stops it twice, as may a name that it looks up.
    }
    policy: monty.OSPolicy = {"datetime": now, "random_start": {"seed": seed}, "sleep": "call_host"}
    with ExitStack() as stack:
        pool = stack.enter_context(monty.Monty(min_processes=0, max_processes=1, request_timeout=limits.seconds + 5))
        session = stack.enter_context(pool.checkout(limits=bounds, os_policy=policy))
        interpreter = MontyInterpreter(session, limits, monty.CollectString(MAX_PRINTED), session.worker_pid)
        if variables:
            await interpreter.step(lambda: session.load_session(variables))
        yield interpreter


def to_plain_data(value: object) -> Any:
    """A script's value as plain containers. A small one can stand for a huge one, by holding a part many times."""
    remaining = MAX_TEXT

    def copy(part: object, depth: int) -> Any:
        nonlocal remaining
        remaining -= 3 + (len(part) if isinstance(part, str | bytes) else 0)
        if remaining < 0 or depth > MAX_NESTING:
            raise ToolError(f"A value may have {MAX_TEXT:,} characters and {MAX_NESTING} levels at most.")
        match part:
            case monty.MontyClassProxy():
                return copy(part.attributes, depth)
            case dict():
                return {str(copy(key, depth + 1)): copy(item, depth + 1) for key, item in part.items()}
            case set() | frozenset():  # Their order would differ from process to process.
                return sorted((copy(item, depth + 1) for item in part), key=repr)
            case float() if not math.isfinite(part):  # JSON would make it null.
                return str(part)
            case list() | tuple():
                return [copy(item, depth + 1) for item in part]
        return part

    return copy(value, 0)
