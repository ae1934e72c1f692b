"""Protocols for what telemetry reads of a `Journal` and its `SessionState`, which belong to a higher tier."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from tierline.core import events as e
from tierline.core.messages import Request, ToolCall
from tierline.core.policy import PolicyDecision
from tierline.core.records import StoredRecord
from tierline.core.tools import Effect
from tierline.foundation.text.redaction import SecretRedactor


class ObservedConversation(Protocol):
    @property
    def request(self) -> Request: ...
    @property
    def turns(self) -> int: ...
    @property
    def workflow(self) -> e.StrategyStarted | None: ...
    @property
    def calls(self) -> Mapping[str, ToolCall]: ...


class ObservedToolCall(Protocol):
    @property
    def tool(self) -> str: ...
    @property
    def arguments(self) -> Mapping[str, object]: ...
    @property
    def request(self) -> e.ToolRequested | None: ...
    @property
    def decision(self) -> PolicyDecision | None: ...
    @property
    def answer(self) -> e.QuestionAnswered | None: ...
    @property
    def effect(self) -> Effect | None: ...
    @property
    def retries(self) -> int: ...
    @property
    def is_deferred(self) -> bool: ...


class ObservedStep(Protocol):
    @property
    def first(self) -> e.Event: ...
    @property
    def last(self) -> e.Event | None: ...


class ObservedUndo(Protocol):
    @property
    def start(self) -> e.UndoStarted: ...


class ObservedSessionState(Protocol):
    seq: int
    run: int
    session: str
    trace: str | None
    ending: e.RunFinished | None
    last_ending_seq: int

    @property
    def step_records(self) -> Mapping[str, Mapping[str, ObservedStep]]: ...
    @property
    def undos(self) -> Mapping[str, Sequence[ObservedUndo]]: ...
    @property
    def calls(self) -> Mapping[str, ObservedToolCall]: ...
    def conversation(self, path: str) -> ObservedConversation: ...
    def step_record(self, path: str) -> ObservedStep | None: ...


class ObservedJournal(Protocol):
    on_stored: Callable[[list[StoredRecord]], None]

    @property
    def state(self) -> ObservedSessionState: ...
    @property
    def redactor(self) -> SecretRedactor: ...
