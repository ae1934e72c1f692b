"""What telemetry reads of a journal, which belongs to the tier above."""

from collections.abc import Callable, Mapping
from typing import Protocol

from tierline.core import events as e
from tierline.core.messages import Request, ToolCall
from tierline.core.records import Record
from tierline.core.rules import Decision
from tierline.core.tools import Effect
from tierline.foundation.redaction import Redactor


class Thread(Protocol):
    @property
    def request(self) -> Request: ...
    @property
    def turns(self) -> int: ...
    @property
    def task(self) -> e.StrategyStarted | None: ...
    @property
    def calls(self) -> Mapping[str, ToolCall]: ...


class Call(Protocol):
    @property
    def tool(self) -> str: ...
    @property
    def arguments(self) -> Mapping[str, object]: ...
    @property
    def request(self) -> e.ToolRequested | None: ...
    @property
    def decision(self) -> Decision | None: ...
    @property
    def answer(self) -> e.QuestionAnswered | None: ...
    @property
    def effect(self) -> Effect | None: ...


class Made(Protocol):
    @property
    def first(self) -> e.Event: ...


class State(Protocol):
    seq: int
    run: int
    session: str
    trace: str | None

    @property
    def calls(self) -> Mapping[str, Call]: ...
    def thread(self, path: str) -> Thread: ...
    def step(self, path: str) -> Made | None: ...


class Source(Protocol):
    on_stored: Callable[[list[Record]], None]

    @property
    def state(self) -> State: ...
    @property
    def redactor(self) -> Redactor: ...
