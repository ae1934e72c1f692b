"""Runs one script. Each of its calls is a keyed step, so a replay takes the same path and repeats no call.

Results reach the script one at a time, in the order in which the journal has them. The host keeps the arguments and
results of all calls for as long as the session, so they are measured. A size depends on the value alone, so a
replayed script meets its limit at the same call.
"""

import asyncio
import dataclasses
import heapq
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import pydantic
import pydantic_monty as monty
from msgspec import Struct

from tierline.capabilities.code.interpreter import (
    InterpreterStop,
    MontyInterpreter,
    ScriptError,
    open_interpreter,
    to_plain_data,
)
from tierline.capabilities.code.limits import MAX_LIMIT, MAX_PARALLEL_READS, ScriptLimits
from tierline.capabilities.code.stubs import positional_parameters
from tierline.core.context import InternalContext
from tierline.core.errors import TierlineError, ToolError
from tierline.core.event_path import EventPath
from tierline.core.events import Event, ToolFinished, ValueRecorded
from tierline.core.files import File
from tierline.core.json_values import checked_json_value, to_json_value
from tierline.core.messages import Attachment
from tierline.core.tools import BoundCall, Elicitation, Tool, WithFiles
from tierline.foundation.system.concurrency import run_in_thread

# Recorded in place of a result that there is no room for. The call did succeed, so it must not look like a failure.
# Journals hold this text, and a replay compares results with it, so it must never be reworded.
RESULT_NOT_KEPT = "[The call succeeded. Its result was not kept, because the script's calls had passed too much data.]"
VALUE_BYTES = 32  # About what a value takes in memory besides its text.
_END = object()


def data_size(value: object, limit: int) -> int:
    """Roughly the bytes that a copy of `value` takes. Counting stops once it has passed `limit`."""
    size = 0
    pending: list[Iterator[object]] = [iter([value])]
    while pending and size <= limit:
        part = next(pending[-1], _END)
        if part is _END:
            pending.pop()
            continue
        size += VALUE_BYTES
        if isinstance(part, str | bytes):
            size += len(part) if isinstance(part, bytes) or part.isascii() else 4 * len(part)
        elif isinstance(part, int):
            size += part.bit_length() // 8
        elif isinstance(part, WithFiles):
            size += sum(map(_file_size, part.files))
            pending.append(iter([part.value]))
        else:
            pending.append(iter(_child_values(part)))
    return size


def _child_values(value: object) -> Iterable[object]:
    match value:
        case list() | tuple() | set() | frozenset():
            return value
        case Mapping():
            return (part for item in value.items() for part in item)
        case monty.MontyClassProxy():
            return [value.attributes]
        case pydantic.BaseModel():
            return [vars(value)]
        case msgspec.Struct():
            return msgspec.structs.astuple(value)
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return ()


def _file_size(file: Any) -> int:
    match file:
        case File(data=str() | bytes() as data) | Attachment(data=data) | (_, str() | bytes() as data, *_):
            return len(data)
    try:
        return len(file) if isinstance(file, bytes) else Path(file).stat().st_size
    except (OSError, TypeError, ValueError):
        return 0  # The gateway says what is wrong with it.


def with_result_limit(tool: Tool, admit: Callable[[object], bool]) -> Tool:
    """The tool, but a result that `admit` refuses is dropped before it is recorded.

    Calls that run side by side could otherwise all be recorded before the script sees the first of them.
    """

    def guard(work: Callable[..., Awaitable[object]]) -> Callable[..., Awaitable[object]]:
        async def guarded(*arguments: Any) -> object:
            result = await work(*arguments)
            return result if result is None or isinstance(result, Elicitation) or admit(result) else RESULT_NOT_KEPT

        return guarded

    def bind(arguments: dict[str, Any]) -> BoundCall:
        bound = tool.bind(arguments)
        return replace(
            bound,
            run=guard(bound.run),
            reconcile=guard(bound.reconcile) if bound.reconcile else None,
            resume=guard(bound.resume) if bound.resume else None,
        )

    return replace(tool, bind=bind)


class ScriptCallData:
    """The sum for one script. With no `limit`, nothing is counted."""

    def __init__(self, limit: int | None) -> None:
        self._limit = limit
        self._used = 0  # Arguments, and the results that the script has been given, in its own order.
        self._waiting: dict[int, int] = {}  # Results that it has not been given yet, by Monty's number for the call.
        self._full = False

    def add_arguments(self, arguments: object) -> bool:
        """Whether there is room for them."""
        if self._limit is None:
            return True
        self._used += data_size(arguments, self._limit - self._used)
        return self._used <= self._limit

    def admit_result(self, call: int, result: object) -> bool:
        """Whether there is room to record it. Once there was none, the script is bound to end."""
        if self._limit is None:
            return True
        room = -1 if self._full else self._limit - self._used - sum(self._waiting.values())
        size = data_size(result, room)
        self._full = size > room
        if not self._full:
            self._waiting[call] = size
        return not self._full

    def note_result(self, call: int, recorded: object) -> None:
        """Count a result as the journal has it, which a plugin may have changed, or an earlier process recorded."""
        if self._limit is not None:
            self._waiting[call] = data_size(recorded, self._limit)

    def deliver_result(self, call: int) -> bool:
        """Whether the script may go on with it."""
        self._used += self._waiting.pop(call, 0)
        return self._limit is None or self._used <= self._limit


class ScriptRef(Struct, frozen=True):
    """A script whose variables were kept. `id` tells it from the script at the same path in a fork."""

    path: str
    id: float  # Neither text nor a whole number, which a pattern for secrets might match.


class ScriptInputs(Struct, frozen=True):
    """All that a script depends on, besides the results of its calls."""

    code: str
    functions: dict[str, str]  # The tools that it or an earlier script names, by their names in Python.
    previous: ScriptRef | None
    at: datetime
    seed: float
    limits: ScriptLimits
    call_data: int | None = None  # Bytes. A script that was recorded without this limit must run again without it.


@dataclass
class ScriptOutcome:
    value: Any = None
    error: str | None = None
    printed: str = ""
    variables: bytes | None = None  # None if they cannot be trusted.


class ScriptRunner:
    """Without `tools`, this is the script at `path` as it once ran, and its calls are only looked up."""

    def __init__(self, ctx: InternalContext, path: str, inputs: ScriptInputs, tools: Mapping[str, Tool] | None) -> None:
        self._ctx = ctx
        self._path = path
        self._inputs = inputs
        self._tools = tools
        self.left_early = False  # Whether it ended without the results of some of its calls.
        self._call_count = 0
        self._data = ScriptCallData(inputs.call_data)
        self._read_slots = asyncio.Semaphore(MAX_PARALLEL_READS if inputs.call_data else inputs.limits.calls)
        self._slept = 0.0  # Sleeps side by side count once.
        self._unstarted: dict[int, monty.FunctionSnapshot] = {}  # All of these go by Monty's number for the call.
        self._keys: dict[int, str] = {}
        self._wake_times: dict[int, float] = {}
        self._tasks: dict[int, asyncio.Task[Any]] = {}
        self._running: set[int] = set()
        self._ended: list[tuple[int, int]] = []  # A heap, by the event that ended each.

    @property
    def calls(self) -> list[ToolFinished]:
        return [last for last in map(self._end_event, self._keys) if isinstance(last, ToolFinished)]

    async def run(self, variables: bytes | None) -> ScriptOutcome:
        inputs = self._inputs
        outcome = ScriptOutcome()
        slack = 1 if self._tools is not None else 5  # What ran once must run again, also on a slower machine.
        limits = replace(inputs.limits, seconds=min(inputs.limits.seconds * slack, MAX_LIMIT))
        try:
            async with open_interpreter(limits, variables, inputs.at, inputs.seed) as interpreter:
                keep_variables = True
                try:
                    outcome.value = await self._drive(interpreter)
                except ToolError as error:
                    outcome.error = str(error)
                    keep_variables = not isinstance(error, ScriptError) or error.keep_variables
                outcome.printed = interpreter.printed.output
                with self._ctx.busy():
                    outcome.variables = await interpreter.step(interpreter.session.dump) if keep_variables else None
        except ScriptError as error:
            outcome.error = outcome.error or str(error)
        except BaseException:
            for task in self._tasks.values():
                task.cancel()
            raise
        finally:
            await asyncio.gather(*self._tasks.values(), return_exceptions=True)
        return outcome

    async def _drive(self, interpreter: MontyInterpreter) -> Any:
        work: Callable[[], InterpreterStop]
        work = partial(interpreter.session.feed_start, self._inputs.code, print_callback=interpreter.printed)
        while True:
            with self._ctx.busy():
                stop = await interpreter.step(partial(self._run_until_blocked, work))
                if isinstance(stop, monty.MontyComplete):
                    return await self._final_value(stop)
                self._start_calls()
            work = await self._next_resumption(stop)

    def _run_until_blocked(self, work: Callable[[], InterpreterStop]) -> InterpreterStop:
        """On the script's thread: note its calls, and refuse all else that it asks of the host."""
        stop = work()
        while not isinstance(stop, monty.MontyComplete | monty.FutureSnapshot):
            name = stop.variable_name if isinstance(stop, monty.NameLookupSnapshot) else stop.function_name
            is_tool = name in self._inputs.functions
            if isinstance(stop, monty.NameLookupSnapshot):
                stop = stop.resume(value=_placeholder_function(name)) if is_tool else stop.resume()
            elif is_tool or (stop.is_os_function and name in ("asyncio.sleep", "time.sleep")):
                self._register_call(stop)
                if name == "time.sleep":
                    break
                stop = stop.resume({"future": ...})
            elif stop.is_os_function:
                stop = stop.resume_not_handled()
            else:
                stop = stop.resume({"exception": NameError(f"name {name!r} is not defined")})
        return stop

    def _register_call(self, call: monty.FunctionSnapshot) -> None:
        limits = self._inputs.limits
        self._call_count += 1
        wake_time = self._slept + call.args[0] if call.is_os_function else self._slept
        self._wake_times[call.call_id] = wake_time
        if self._call_count > limits.calls:
            raise ScriptError(f"A script may make {limits.calls:,} calls at most. Do less in one.")
        if wake_time > limits.seconds:
            raise ScriptError(limits.out_of_time)
        if not self._data.add_arguments((call.args, call.kwargs)):
            raise self._too_much_data()
        self._unstarted[call.call_id] = call

    def _too_much_data(self) -> ScriptError:
        limit = f"{(self._inputs.call_data or 0) >> 20:,} MiB"
        advice = "Pass less, ask for less, or do less in one."
        return ScriptError(f"The arguments and results of a script's calls may take {limit}. {advice}")

    async def _final_value(self, stop: monty.MontyComplete) -> Any:
        if unawaited := sorted({call.function_name for call in self._unstarted.values()}):
            raise ToolError(f"Not run, because not awaited: {', '.join(unawaited)}. Write `await {unawaited[0]}(...)`.")
        self.left_early = bool(self._running or self._ended)
        value = await run_in_thread(lambda: to_plain_data(stop.output))
        if isinstance(value, str) and value.startswith("<coroutine "):
            raise ToolError("The last expression was not run, because it was not awaited.")
        return value

    def _start_calls(self) -> None:
        """All together, so that their questions are asked together."""
        calls = self._unstarted
        self._unstarted = {}
        for id, call in calls.items():
            key = f"call{len(self._keys)}"
            self._keys[id] = key
            if self._tools is not None:
                self._tasks[id] = asyncio.create_task(self._run_call(key, call, self._tools))
            self._running.add(id)
        self._collect_ended(calls)

    async def _run_call(self, key: str, call: monty.FunctionSnapshot, tools: Mapping[str, Tool]) -> None:
        if call.is_os_function:
            await self._ctx.record(key, lambda: asyncio.sleep(call.args[0]))
            return
        name = self._inputs.functions[call.function_name]
        read = partial(_call_arguments, call, tools.get(name))
        try:
            arguments = read()
        except TierlineError:
            await self._ctx.record(key, read)  # It fails again, on the record.
        else:
            admit = partial(self._data.admit_result, call.call_id)
            tool = with_result_limit(tools[name], admit) if name in tools else name
            needs_slot = name in tools and tools[name].effect == "read" and not self._end_event(call.call_id)
            async with self._read_slots if needs_slot else nullcontext():
                await self._ctx.call(key, tool, **arguments)

    async def _next_resumption(self, stop: InterpreterStop) -> Callable[[], InterpreterStop]:
        if isinstance(stop, monty.FunctionSnapshot):  # A sleep that blocks the whole script.
            self._running.discard(stop.call_id)
            self._ended = sorted(entry for entry in self._ended if entry[1] != stop.call_id)
            slept = await self._call_result(stop.call_id)
            return lambda: stop.resume(slept)
        assert isinstance(stop, monty.FutureSnapshot)
        while not self._ended:
            if not (tasks := [self._tasks[id] for id in self._running if id in self._tasks]):
                raise ScriptError("The script waits for something that is not going to happen.")
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            self._collect_ended(self._running.copy())
            if not self._ended:
                for task in done:  # One that ended with nothing on the record has an error to raise.
                    task.result()
        id = heapq.heappop(self._ended)[1]
        outcome = await self._call_result(id)
        return lambda: stop.resume({id: outcome}) if id in stop.pending_call_ids else stop.resume({})

    def _collect_ended(self, ids: Iterable[int]) -> None:
        for id in ids:
            if last := self._end_event(id):
                self._running.remove(id)
                heapq.heappush(self._ended, (last.seq, id))
                if isinstance(last, ToolFinished):
                    self._data.note_result(id, (last.value, last.files))

    async def _call_result(self, id: int) -> monty.ExternalSettledResult:
        self._slept = max(self._slept, self._wake_times[id])
        if id in self._tasks:
            await asyncio.wait([self._tasks[id]])
        last = self._end_event(id)
        if not self._data.deliver_result(id) or (isinstance(last, ToolFinished) and last.value == RESULT_NOT_KEPT):
            raise self._too_much_data()
        match last:
            case ToolFinished(outcome="ok") | ValueRecorded(failed=False):
                return {"return_value": to_json_value(last.value)}
            case ToolFinished(outcome="denied"):
                return {"exception": PermissionError(last.value)}
            case ToolFinished() | ValueRecorded():
                return {"exception": RuntimeError(last.value)}
        raise ScriptError("The script did not do what it did before.")

    def _end_event(self, id: int) -> Event | None:
        return self._ctx.step_result(EventPath(self._path).step(self._keys[id]))


def _call_arguments(call: monty.FunctionSnapshot, tool: Tool | None) -> dict[str, Any]:
    names = positional_parameters(tool) if tool else []
    if len(call.args) > len(names) or call.kwargs.keys() & names[: len(call.args)]:
        raise ToolError(f"{call.function_name} takes these arguments, once each: {', '.join(names) or 'none'}.")
    given = dict(zip(names, call.args, strict=False)) | call.kwargs
    arguments: dict[str, Any] = checked_json_value(to_plain_data(given), "The arguments")
    return arguments


def _placeholder_function(name: str) -> Callable[[], None]:
    """Monty knows a function of the host by its name alone."""

    def function() -> None: ...

    function.__name__ = name
    return function
