"""What the API takes and gives. A key that is misspelt is refused, since it could be the one that says no."""

from collections.abc import Callable
from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import Base64Bytes, BaseModel, ConfigDict, Field, Strict, ValidationError, model_validator

from tierline.core.limits import MAX_FILES
from tierline.core.results import Cause, Status

MAX_SEQ = 2**31 - 1
MAX_FAULTS = 1000
Whole = Annotated[int, Strict(), Field(ge=1, le=MAX_SEQ)]
Positive = Annotated[float, Strict(), Field(gt=0, le=1e15)]


def few_faults(body: Any, validate: Callable[[Any], Any]) -> Any:
    """Finding a fault is cheap. FastAPI then describes each one, which is not."""
    try:
        return validate(body)
    except ValidationError as error:
        if error.error_count() <= MAX_FAULTS:
            raise
        raise ValueError(f"it has {error.error_count():,} faults") from None


class Given(BaseModel):
    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="wrap")
    @classmethod
    def _with_few_faults(cls, body: Any, validate: Callable[[Any], Any]) -> Any:
        return few_faults(body, validate)


class Message(Given):
    text: str = Field(min_length=1)
    agent: str | None = Field(None, description="For a new session. By default the first that is served.")
    without: list[str] = Field([], description="Tools to switch off for the run that this message starts.")
    files: list[Base64Bytes] = Field([], max_length=MAX_FILES, description="Images and PDFs.")


class Answer(Given):
    approve: Annotated[bool, Strict()] | None = None
    arguments: dict[str, Any] | None = Field(None, description="All the arguments to run with, in place of those.")
    reason: str | None = Field(None, description="With a denial, what to tell the model.")
    value: Any = Field(None, description="The answer to a request for input.")


class Fork(Given):
    at: Whole | None = Field(None, description="The last event to keep. By default all.")
    id: str | None = None


class Limits(Given):
    """The run's new totals. One that is left out stays as it is."""

    steps: Whole | None = None
    tokens: Whole | None = None
    usd: Positive | None = None
    seconds: Positive | None = None


class Problem(BaseModel):
    error: str


class Me(BaseModel):
    name: str
    roles: list[str]


class Question(BaseModel):
    id: str
    kind: Literal["approval", "input"]
    cause: Cause
    path: str
    tool: str
    arguments: dict[str, Any]
    prompt: str
    options: list[str] = []
    form: dict[str, Any] | None = Field(None, alias="schema")
    expires: datetime | None = None
    roles: list[str] = []


class Session(BaseModel):
    session: str
    status: Status
    output: Any
    error: str | None
    usage: dict[str, int | float | None]
    questions: list[Question]
    wake_at: datetime | None = None


class Accepted(Session):
    after: int = Field(description="Follow the events from here.")


class Answered(BaseModel):
    session: str
    question: str
    after: int


class Listed(BaseModel):
    session: str
    agent: str
    goal: str
    status: str
    updated: datetime
    owner: str | None
    questions: int


class Sessions(BaseModel):
    sessions: list[Listed]
    next: str | None = Field(description="Give it as `before` for the next page.")


class OpenQuestion(Question):
    session: str
    agent: str
    owner: str | None
    goal: str


class Inbox(BaseModel):
    questions: list[OpenQuestion]


class Note(BaseModel):
    number: int
    text: str
    written: datetime


class Notes(BaseModel):
    notes: list[Note]
