"""The API's request and response bodies. A misspelt key is refused, since it could be the one that says no."""

from collections.abc import Callable
from datetime import datetime
from typing import Annotated, Any, Literal

import msgspec
from fastapi import Response
from pydantic import Base64Bytes, BaseModel, ConfigDict, Field, Strict, ValidationError, model_validator

from tierline.core.limits import MAX_FILES, MAX_HISTORY
from tierline.core.results import QuestionCause, Status, UndoStatus

MAX_SEQ = 2**31 - 1
MAX_FAULTS = 1000
PositiveInteger = Annotated[int, Strict(), Field(ge=1, le=MAX_SEQ)]
PositiveNumber = Annotated[float, Strict(), Field(gt=0, le=1e15)]
TenantField = Annotated[str | None, Field(description="It is left out where there is none.")]


def json_response(value: object, status: int = 200) -> Response:
    """The response models only describe such a reply. They do not rebuild it, so it is what `run --json` prints."""
    return Response(msgspec.json.encode(value), status, media_type="application/json")


def limit_validation_errors(body: Any, validate: Callable[[Any], Any]) -> Any:
    """Finding an error is cheap. FastAPI then describes each one, which is not."""
    try:
        return validate(body)
    except ValidationError as error:
        if error.error_count() <= MAX_FAULTS:
            raise
        raise ValueError(f"it has {error.error_count():,} faults") from None


class StrictRequestBody(BaseModel):
    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="wrap")
    @classmethod
    def _limit_errors(cls, body: Any, validate: Callable[[Any], Any]) -> Any:
        return limit_validation_errors(body, validate)


class HistoryMessageBody(StrictRequestBody):
    role: Literal["user", "assistant"]
    content: str


class FileBody(StrictRequestBody):
    name: str
    data: Base64Bytes
    media_type: str | None = Field(None, description="The kind of a text whose name does not show it.")


class SendMessageBody(StrictRequestBody):
    text: str = Field(min_length=1)
    agent: str | None = Field(None, description="For a new session. By default the first that is served.")
    without: list[str] = Field([], description="Tools to switch off for the run that this message starts.")
    files: list[Base64Bytes | FileBody] = Field(
        [], max_length=MAX_FILES, description="Images, PDFs and text files. Text needs a name."
    )
    history: list[HistoryMessageBody] = Field(
        [], max_length=MAX_HISTORY, description="What was said before, for a new session."
    )


class AnswerBody(StrictRequestBody):
    approve: Annotated[bool, Strict()] | None = None
    arguments: dict[str, Any] | None = Field(None, description="All the arguments to run with, in place of those.")
    reason: str | None = Field(None, description="With a denial, what to tell the model.")
    value: Any = Field(None, description="The answer to a request for input.")


class ForkBody(StrictRequestBody):
    at: PositiveInteger | None = Field(None, description="The last event to keep. By default all.")
    id: str | None = None


class BudgetLimitsBody(StrictRequestBody):
    """The run's new totals. One that is left out stays as it is."""

    steps: PositiveInteger | None = None
    tokens: PositiveInteger | None = None
    usd: PositiveNumber | None = None
    seconds: PositiveNumber | None = None


class ResumeBody(BudgetLimitsBody):
    """The run's new totals, of which one that is left out stays as it is, and whether to retry."""

    retry_failed: Annotated[bool, Strict()] = Field(False, description="Try a workflow's failed steps again.")


class UndoBody(StrictRequestBody):
    run: PositiveInteger | None = Field(None, description="By default the latest that was no undo.")


class ErrorBody(BaseModel):
    error: str


class CallerBody(BaseModel):
    name: str
    roles: list[str]
    tenant: TenantField = None


class QuestionBody(BaseModel):
    id: str
    kind: Literal["approval", "input"]
    cause: QuestionCause
    path: str
    tool: str
    arguments: dict[str, Any]
    prompt: str
    options: list[str] = []
    form: dict[str, Any] | None = Field(None, alias="schema")
    expires: datetime | None = None
    roles: list[str] = []
    defaults: dict[str, Any] | None = Field(None, description="What the call runs with besides its arguments.")
    by_rule: bool = Field(False, description="Whether a rule singled out this call.")


class UndoItemBody(BaseModel):
    path: str
    tool: str
    arguments: dict[str, Any]
    status: UndoStatus
    undo_tool: str | None = Field(None, description="The name of the call that undoes it.")
    reason: str | None = Field(None, description="Why it is not undone, or why a person is asked first.")


class UndoPlanBody(BaseModel):
    undo: list[UndoItemBody] = Field(description="The run's writes, the last first.")


class SignalReceiptBody(BaseModel):
    status: Literal["delivered", "kept", "repeat"]
    session: str | None = Field(description="The session that has it, if this request gave it to one.")


class SessionBody(BaseModel):
    session: str
    status: Status
    output: Any
    error: str | None
    usage: dict[str, int | float | None]
    questions: list[QuestionBody]
    wake_at: datetime | None = None
    waiting_for: list[str] = Field([], description="The names of the signals that it waits for.")
    undo: list[UndoItemBody] | None = Field(None, description="After an undo, what became of each write.")
    tenant: TenantField = None


class AcceptedSessionBody(SessionBody):
    after: int = Field(description="Follow the events from here.")


class AnswerAcceptedBody(BaseModel):
    session: str
    question: str
    after: int


class MessageBody(BaseModel):
    role: Literal["user", "assistant", "tool"]
    content: str
    agent: str | None = Field(None, description="The one that wrote an assistant's message.")
    tool_calls: list[dict[str, Any]] = Field([], description="As in Chat Completions.")
    tool_call_id: str | None = None
    files: list[str] = Field(description="Their names.")
    at: datetime | None = Field(description="Null for a message that came as history.")


class MessageListBody(BaseModel):
    messages: list[MessageBody]


class SessionSummaryBody(BaseModel):
    session: str
    agent: str
    goal: str
    status: str
    updated: datetime
    owner: str | None
    questions: int
    tenant: TenantField = None


class SessionListBody(BaseModel):
    sessions: list[SessionSummaryBody]
    next: str | None = Field(description="Give it as `before` for the next page.")


class OpenQuestionBody(QuestionBody):
    session: str
    agent: str
    owner: str | None
    goal: str
    title: str
    is_call_approval: bool = Field(description="Whether its call has not started, so that the arguments can be edited.")
    access_warning: str | None = Field(None, description="What a command would get beyond the sandbox, if anything.")
    tenant: TenantField = None


class QuestionListBody(BaseModel):
    questions: list[OpenQuestionBody]


class MemoryNoteBody(BaseModel):
    number: int
    text: str
    written: datetime


class MemoryNoteListBody(BaseModel):
    notes: list[MemoryNoteBody]
