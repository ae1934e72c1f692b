"""Runs one script, each of whose calls is a keyed step. So running it again takes the same path, and repeats no call.

Results reach the script one at a time, in the order in which the journal has them.
"""

import asyncio
import heapq
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from typing import Any

import pydantic_monty as monty
from msgspec import Struct

from tierline.capabilities.code.call_data import NOT_KEPT, CallData, with_admitted_results
from tierline.capabilities.code.limits import MAX_LIMIT, MAX_PARALLEL_READS, Limits
from tierline.capabilities.code.machine import Machine, ScriptError, Stop, data, machine
from tierline.capabilities.code.stubs import parameters
from tierline.core.context import Inside
from tierline.core.errors import TierlineError, ToolError
from tierline.core.events import Event, ToolFinished, ValueRecorded
from tierline.core.tools import Tool
from tierline.core.values import plain, storable
from tierline.foundation.threads import in_thread


class Link(Struct, frozen=True):
    """A script whose variables were kept. `id` tells it from the script at the same path in a fork."""

    path: str
    id: float  # Neither text nor a whole number, which a pattern for secrets might match.


class Start(Struct, frozen=True):
    """All that a script depends on, besides the results of its calls."""

    code: str
    functions: dict[str, str]  # The tools that it or an earlier script names, by their names in Python.
    previous: Link | None
    at: datetime
    seed: float
    limits: Limits
    call_data: int | None = None  # Bytes. A script that was recorded without this limit must run again without it.


@dataclass
class Ending:
    value: Any = None
    error: str | None = None
    printed: str = ""
    variables: bytes | None = None  # None if they cannot be trusted.


class Script:
    """Without `tools`, this is the script at `path` as it once ran, and its calls are only looked up."""

    def __init__(self, ctx: Inside, path: str, start: Start, tools: Mapping[str, Tool] | None) -> None:
        self._ctx, self._path, self._start, self._limits, self._tools = ctx, path, start, start.limits, tools
        self.left_early = False  # Whether it ended without the results of some of its calls.
        self._made = 0
        self._data = CallData(start.call_data)
        self._reads = asyncio.Semaphore(MAX_PARALLEL_READS if start.call_data else start.limits.calls)
        self._slept = 0.0  # Sleeps side by side count once.
        self._unstarted: dict[int, monty.FunctionSnapshot] = {}  # All of these go by Monty's number for the call.
        self._keys: dict[int, str] = {}
        self._wakes: dict[int, float] = {}
        self._tasks: dict[int, asyncio.Task[Any]] = {}
        self._running: set[int] = set()
        self._ended: list[tuple[int, int]] = []  # A heap, by the event that ended each.

    @property
    def calls(self) -> list[ToolFinished]:
        return [last for last in map(self._last, self._keys) if isinstance(last, ToolFinished)]

    async def run(self, variables: bytes | None) -> Ending:
        start, ending = self._start, Ending()
        slack = 1 if self._tools is not None else 5  # What ran once must run again, also on a slower machine.
        limits = replace(self._limits, seconds=min(self._limits.seconds * slack, MAX_LIMIT))
        try:
            async with machine(limits, variables, start.at, start.seed) as running:
                sound = True
                try:
                    ending.value = await self._drive(running)
                except ToolError as error:
                    ending.error, sound = str(error), not isinstance(error, ScriptError) or error.sound
                ending.printed = running.printed.output
                with self._ctx.busy():
                    ending.variables = await running.step(running.session.dump) if sound else None
        except ScriptError as error:
            ending.error = ending.error or str(error)
        except BaseException:
            for task in self._tasks.values():
                task.cancel()
            raise
        finally:
            await asyncio.gather(*self._tasks.values(), return_exceptions=True)
        return ending

    async def _drive(self, running: Machine) -> Any:
        work: Callable[[], Stop] = partial(running.session.feed_start, self._start.code, print_callback=running.printed)
        while True:
            with self._ctx.busy():
                stop = await running.step(partial(self._until_it_waits, work))
                if isinstance(stop, monty.MontyComplete):
                    return await self._result(stop)
                self._start_calls()
            work = await self._answer(stop)

    def _until_it_waits(self, work: Callable[[], Stop]) -> Stop:
        """On the script's thread: note its calls, and refuse all else that it asks of the host."""
        stop = work()
        while not isinstance(stop, monty.MontyComplete | monty.FutureSnapshot):
            name = stop.variable_name if isinstance(stop, monty.NameLookupSnapshot) else stop.function_name
            if isinstance(stop, monty.NameLookupSnapshot):
                stop = stop.resume(value=_function(name)) if name in self._start.functions else stop.resume()
            elif name in self._start.functions or (stop.is_os_function and name in ("asyncio.sleep", "time.sleep")):
                self._count(stop)
                if name == "time.sleep":
                    break
                stop = stop.resume({"future": ...})
            elif stop.is_os_function:
                stop = stop.resume_not_handled()
            else:
                stop = stop.resume({"exception": NameError(f"name {name!r} is not defined")})
        return stop

    def _count(self, call: monty.FunctionSnapshot) -> None:
        self._made += 1
        self._wakes[call.call_id] = wake = self._slept + (call.args[0] if call.is_os_function else 0)
        if self._made > self._limits.calls:
            raise ScriptError(f"A script may make {self._limits.calls:,} calls at most. Do less in one.", sound=False)
        if wake > self._limits.seconds:
            raise ScriptError(self._limits.out_of_time, sound=False)
        if not self._data.add_arguments((call.args, call.kwargs)):
            raise self._too_much_data()
        self._unstarted[call.call_id] = call

    def _too_much_data(self) -> ScriptError:
        limit = f"{(self._start.call_data or 0) >> 20:,} MiB"
        advice = "Pass less, ask for less, or do less in one."
        return ScriptError(f"The arguments and results of a script's calls may take {limit}. {advice}", sound=False)

    async def _result(self, stop: monty.MontyComplete) -> Any:
        if forgotten := sorted({call.function_name for call in self._unstarted.values()}):
            raise ToolError(f"Not run, because not awaited: {', '.join(forgotten)}. Write `await {forgotten[0]}(...)`.")
        self.left_early = bool(self._running or self._ended)
        value = await in_thread(lambda: data(stop.output))
        if isinstance(value, str) and value.startswith("<coroutine "):
            raise ToolError("The last expression was not run, because it was not awaited.")
        return value

    def _start_calls(self) -> None:
        """All together, so that their questions are asked together."""
        calls, self._unstarted = self._unstarted, {}
        for id, call in calls.items():
            self._keys[id] = key = f"call{len(self._keys)}"
            if self._tools is not None:
                self._tasks[id] = asyncio.create_task(self._step(key, call, self._tools))
            self._running.add(id)
        self._notice(calls)

    async def _step(self, key: str, call: monty.FunctionSnapshot, tools: Mapping[str, Tool]) -> None:
        if call.is_os_function:
            await self._ctx.record(key, lambda: asyncio.sleep(call.args[0]))
            return
        name = self._start.functions[call.function_name]
        read = partial(_arguments, call, tools.get(name))
        try:
            arguments = read()
        except TierlineError:
            await self._ctx.record(key, read)  # It fails again, on the record.
        else:
            admit = partial(self._data.admit_result, call.call_id)
            tool = with_admitted_results(tools[name], admit) if name in tools else name
            waits = name in tools and tools[name].effect == "read" and not self._last(call.call_id)
            async with self._reads if waits else nullcontext():
                await self._ctx.call(key, tool, **arguments)

    async def _answer(self, stop: Stop) -> Callable[[], Stop]:
        if isinstance(stop, monty.FunctionSnapshot):  # A sleep that blocks the whole script.
            self._running.discard(stop.call_id)
            self._ended = sorted(entry for entry in self._ended if entry[1] != stop.call_id)
            slept = await self._outcome(stop.call_id)
            return lambda: stop.resume(slept)
        assert isinstance(stop, monty.FutureSnapshot)
        while not self._ended:
            if not (tasks := [self._tasks[id] for id in self._running if id in self._tasks]):
                raise ScriptError("The script waits for something that is not going to happen.", sound=False)
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            self._notice(self._running.copy())
            if not self._ended:
                for task in done:  # One that ended with nothing on the record has an error to raise.
                    task.result()
        id = heapq.heappop(self._ended)[1]
        outcome = await self._outcome(id)
        return lambda: stop.resume({id: outcome}) if id in stop.pending_call_ids else stop.resume({})

    def _notice(self, ids: Mapping[int, object] | set[int]) -> None:
        for id in ids:
            if last := self._last(id):
                self._running.remove(id)
                heapq.heappush(self._ended, (last.seq, id))
                if isinstance(last, ToolFinished):
                    self._data.note_result(id, (last.value, last.files))

    async def _outcome(self, id: int) -> monty.ExternalSettledResult:
        self._slept = max(self._slept, self._wakes[id])
        if id in self._tasks:
            await asyncio.wait([self._tasks[id]])
        last = self._last(id)
        if not self._data.deliver_result(id) or (isinstance(last, ToolFinished) and last.value == NOT_KEPT):
            raise self._too_much_data()
        match last:
            case ToolFinished(outcome="ok") | ValueRecorded(failed=False):
                return {"return_value": plain(last.value)}
            case ToolFinished(outcome="denied"):
                return {"exception": PermissionError(last.value)}
            case ToolFinished() | ValueRecorded():
                return {"exception": RuntimeError(last.value)}
        raise ScriptError("The script did not do what it did before.", sound=False)

    def _last(self, id: int) -> Event | None:
        return self._ctx.recall(f"{self._path}/{self._keys[id]}")


def _arguments(call: monty.FunctionSnapshot, tool: Tool | None) -> dict[str, Any]:
    names = parameters(tool) if tool else []
    if len(call.args) > len(names) or call.kwargs.keys() & names[: len(call.args)]:
        raise ToolError(f"{call.function_name} takes these arguments, once each: {', '.join(names) or 'none'}.")
    arguments: dict[str, Any] = storable(data(dict(zip(names, call.args, strict=False)) | call.kwargs), "The arguments")
    return arguments


def _function(name: str) -> Callable[[], None]:
    """Monty knows a function of the host by its name alone."""

    def function() -> None: ...

    function.__name__ = name
    return function
