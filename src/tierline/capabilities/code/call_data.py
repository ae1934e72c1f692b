"""Measures the arguments and results of a script's calls, all of which the host keeps for as long as the session.

A size depends on the value alone, so a script that is run again meets its limit at the same call.
"""

import dataclasses
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
import pydantic
import pydantic_monty as monty

from tierline.core.tools import Inquiry, Invocation, Tool, WithFiles

# Recorded in place of a result that there is no room for. The call did succeed, so it must not look like a failure.
NOT_KEPT = "[The call succeeded. Its result was not kept, because the script's calls had passed too much data.]"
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
            pending.append(iter(_parts(part)))
    return size


def _parts(value: object) -> Iterable[object]:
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
    try:
        return len(file) if isinstance(file, bytes) else Path(file).stat().st_size
    except (OSError, TypeError, ValueError):
        return 0  # The gateway says what is wrong with it.


def with_admitted_results(tool: Tool, admit: Callable[[object], bool]) -> Tool:
    """The tool, but a result that `admit` refuses is dropped before it is recorded.

    Calls that run side by side could otherwise all be recorded before the script sees the first of them.
    """

    def guard(work: Callable[..., Awaitable[object]]) -> Callable[..., Awaitable[object]]:
        async def guarded(*arguments: Any) -> object:
            result = await work(*arguments)
            return result if result is None or isinstance(result, Inquiry) or admit(result) else NOT_KEPT

        return guarded

    def bind(arguments: dict[str, Any]) -> Invocation:
        invocation = tool.bind(arguments)
        return dataclasses.replace(
            invocation,
            run=guard(invocation.run),
            reconcile=guard(invocation.reconcile) if invocation.reconcile else None,
            resume=guard(invocation.resume) if invocation.resume else None,
        )

    return dataclasses.replace(tool, bind=bind)


class CallData:
    """The sum for one script. With no `limit`, nothing is counted."""

    def __init__(self, limit: int | None) -> None:
        self._limit = limit
        self._seen = 0  # Arguments, and the results that the script has been given, in its own order.
        self._waiting: dict[int, int] = {}  # Results that it has not been given yet, by Monty's number for the call.
        self._full = False

    def add_arguments(self, arguments: object) -> bool:
        """Whether there is room for them."""
        if self._limit is None:
            return True
        self._seen += data_size(arguments, self._limit - self._seen)
        return self._seen <= self._limit

    def admit_result(self, call: int, result: object) -> bool:
        """Whether there is room to record it. Once there was none, the script is bound to end."""
        if self._limit is None:
            return True
        room = -1 if self._full else self._limit - self._seen - sum(self._waiting.values())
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
        self._seen += self._waiting.pop(call, 0)
        return self._limit is None or self._seen <= self._limit
