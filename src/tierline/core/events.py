"""The events of a session. Stored events are read for ever: add fields, and change none."""

from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal

import msgspec
from msgspec import Struct, field

from tierline.core.errors import ModelFailure, Outcome
from tierline.core.json_values import to_json_value
from tierline.core.messages import Attachment, Message, Reply
from tierline.core.policy import Verdict
from tierline.core.results import FinalStatus, QuestionCause, Result, StopReason
from tierline.core.tools import Effect
from tierline.core.type_variables import OutputT, OutputT_co

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
RUNTIME = "runtime"  # The actor of whatever no person asked for.
CompactionMethod = Literal["plugin", "shrink", "summary", "list", "window"]


class Event(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):  # No event is part of a cycle.
    """The envelope, which the journal fills in. A live event is never stored and has `seq` 0."""

    type: ClassVar[str]
    version: ClassVar[int] = 1

    seq: int = 0
    at: datetime = EPOCH
    path: str = ""
    actor: str = RUNTIME

    if TYPE_CHECKING:

        @property
        def result(self) -> Result:
            """Only the last event of a stream has this. It is declared here for the code that follows the loop."""

    def to_dict(self) -> dict[str, Any]:
        """The event as JSON, with its `type`."""
        fields: dict[str, Any] = msgspec.to_builtins(msgspec.structs.asdict(self), enc_hook=to_json_value)
        return {"type": self.type} | fields


class SessionCreated(Event, frozen=True):
    type: ClassVar[Literal["session.created"]] = "session.created"
    session: str
    agent: str
    nonce: str  # Sets this session's idempotency keys apart from those of any other with the same id.
    owner: str | None = None  # The user that it was created for, who also owns its forks.
    hosted: bool = False  # Whether a server or worker goes on with it whenever it has something to do.
    tenant: str | None = None  # Its forks have the same.


class SessionForked(Event, frozen=True):
    """The events before this one are a copy of those of `parent`."""

    type: ClassVar[Literal["session.forked"]] = "session.forked"
    session: str
    parent: str
    nonce: str
    imported: bool = False  # They came from a file that nobody vouched for, so the session never goes on.
    spent: tuple[str, ...] = ()  # The questions whose approval was for a whole workflow, and does not count here.


class SessionErased(Event, frozen=True):
    """The actor erased the content of every earlier event. No event follows this one."""

    type: ClassVar[Literal["session.erased"]] = "session.erased"
    session: str
    reason: str
    copied: int = 0  # How many of the events were copies of another session's.
    spent: tuple[dict[str, Any], ...] = ()  # By day, model and user, so that the accounts still add up.
    tenant: str | None = None  # The session's, which its erased first event no longer tells.


class InputReceived(Event, frozen=True):
    """A goal, a steering message, a subagent's task, or (with `nudge`) the runtime's own word to the model.

    If a message starts a run, that has the sender's `roles` and any `budget`, and goes `without` those tools.
    """

    type: ClassVar[Literal["input.received"]] = "input.received"
    text: str
    nudge: bool = False
    files: tuple[Attachment, ...] = ()
    key: str | None = None  # Of the commands with one key, only the first counts.
    roles: tuple[str, ...] = ()
    without: tuple[str, ...] = ()
    budget: dict[str, Any] | None = None
    title: str | None = None  # Of a subagent's task: what channels show in place of its text.


class InputDelivered(Event, frozen=True):
    """All waiting input joins the conversation. From here on, a text of more than `page` characters is cut.

    `replaced` holds what plugins put in the place of some, by their events. With a `refusal`, the agent stops.
    """

    type: ClassVar[Literal["input.delivered"]] = "input.delivered"
    page: int
    replaced: dict[int, str] = field(default_factory=dict)
    refusal: str | None = None
    refused: tuple[int, ...] | None = None  # Of those that were replaced, the ones that a plugin refused.


class CancelRequested(Event, frozen=True):
    type: ClassVar[Literal["cancel.requested"]] = "cancel.requested"
    run: int
    key: str | None = None


class ResumeRequested(Event, frozen=True):
    """Asks whoever hosts the session's agent to go on. From here on, the session is hosted."""

    type: ClassVar[Literal["resume.requested"]] = "resume.requested"
    budget: dict[str, Any] | None = None
    key: str | None = None
    roles: tuple[str, ...] | None = None  # The actor's, if they are known.


class RunStarted(Event, frozen=True):
    """A run begins or, if its number is not new, goes on. From here to its next stop is one attempt of the run."""

    type: ClassVar[Literal["run.started"]] = "run.started"
    run: int
    user: str | None = None
    budget: dict[str, Any] | None = None  # Replaces the agent's own for the rest of the run.
    origin: dict[str, str] | None = None  # What a channel needs to build the agent again, when that changes.
    roles: tuple[str, ...] = ()  # The user's.
    trace: str | None = None  # The W3C traceparent of this attempt's span, if it is traced.
    without: tuple[str, ...] = ()  # The tools that are switched off, at any depth.
    displaces: bool = False  # Whether the process of the last attempt, which recorded no end, may still be alive.
    process: str | None = None  # This attempt's, if the store can tell when it has ended.
    listed: tuple[str, ...] = ()  # The people whose roles were looked up, and found.
    has_deps: bool = False  # Whether it was given deps, which a later attempt then needs too.
    model: str | None = None  # The name of one that it was given in place of its agent's. So must a later attempt be.


class RunFinished(Event, frozen=True):
    type: ClassVar[Literal["run.finished"]] = "run.finished"
    status: FinalStatus
    output: Any = None
    error: str | None = None
    seconds: float | None = None  # Spent so far in the whole run, without the waits for people.
    wake_at: datetime | None = None
    cause: StopReason | None = None
    result: Result | None = None  # type: ignore[assignment]  # Only on the last event of a stream.


class ContextChanged(Event, frozen=True):
    """Names the instructions, tools and output schema by digest. `content` holds those that the journal lacked."""

    type: ClassVar[Literal["context.changed"]] = "context.changed"
    instructions: str
    tools: str
    output: str
    content: dict[str, Any] = field(default_factory=dict)


class ContextCompacted(Event, frozen=True):
    """In the model's view, `messages` take the place of those from `start` up to `stop`.

    `shrunk` names the events of the results that have become stubs.
    """

    type: ClassVar[Literal["context.compacted"]] = "context.compacted"
    start: int
    stop: int
    messages: tuple[Message, ...]
    how: CompactionMethod = "plugin"
    shrunk: tuple[int, ...] = ()
    page: int | None = None  # The length at which texts are cut from here on, if that has to be less.


class HistoryImported(Event, frozen=True):
    """The session begins with these messages, which were exchanged elsewhere. `agent` held that conversation."""

    type: ClassVar[Literal["context.imported"]] = "context.imported"
    messages: tuple[Message, ...]
    agent: str | None = None
    untrusted_tool: str | None = None  # The first whose result in them may hold a stranger's text.


class HandoffRequested(Event, frozen=True):
    """The call at this path passes its conversation to another agent, once the calls of its turn have finished."""

    type: ClassVar[Literal["context.handed"]] = "context.handed"
    agent: str


class ContextTainted(Event, frozen=True):
    """The call at this path reads what a stranger may have written. Whoever gets its result is tainted."""

    type: ClassVar[Literal["context.tainted"]] = "context.tainted"
    source: str


class StrategyStarted(Event, frozen=True):
    """A workflow takes this turn of the conversation, in the model's place."""

    type: ClassVar[Literal["strategy.started"]] = "strategy.started"
    name: str
    converses: bool = False  # Whether it takes messages while it works.


class StrategyFinished(Event, frozen=True):
    type: ClassVar[Literal["strategy.finished"]] = "strategy.finished"
    output: Any


class NodeStarted(Event, frozen=True):
    """A part of a workflow, such as a graph's node. It has ended once a value is recorded at its path."""

    type: ClassVar[Literal["part.started"]] = "part.started"
    name: str


class SleepStarted(Event, frozen=True):
    """The sleep is over once a value is recorded at its path."""

    type: ClassVar[Literal["sleep.started"]] = "sleep.started"
    until: datetime


class ModelStarted(Event, frozen=True):
    """One attempt, which is one step of the budget."""

    type: ClassVar[Literal["model.started"]] = "model.started"
    model: str
    reserved: float = 0.0  # Dollars. They count as spent until the attempt has finished.


class ModelFinished(Event, frozen=True):
    """With an `error`, the reply only counts tokens and is no part of the conversation."""

    type: ClassVar[Literal["model.finished"]] = "model.finished"
    reply: Reply
    error: str | None = None
    failure: ModelFailure | None = None  # Its kind, unless it is only that a plugin set the reply aside.
    unmetered: bool = False  # It broke off before its usage came, so its reservation stays spent.


class ToolRequested(Event, frozen=True):
    type: ClassVar[Literal["tool.requested"]] = "tool.requested"
    tool: str
    arguments: dict[str, Any]


class ToolDecided(Event, frozen=True):
    type: ClassVar[Literal["tool.decided"]] = "tool.decided"
    verdict: Verdict
    rule: str
    arguments: dict[str, Any] | None = None  # Set when a plugin changed them.


class ToolStarted(Event, frozen=True):
    type: ClassVar[Literal["tool.started"]] = "tool.started"
    tool: str
    effect: Effect
    idempotency_key: str | None = None  # That of the unknown write which it repeats.


class ToolReconciled(Event, frozen=True):
    """What the outside system said of an interrupted write."""

    type: ClassVar[Literal["tool.reconciled"]] = "tool.reconciled"
    happened: bool


class ToolFinished(Event, frozen=True):
    """`value` is the whole result, or the reason that there is none. `note` is for the model alone."""

    type: ClassVar[Literal["tool.finished"]] = "tool.finished"
    tool: str
    outcome: Outcome
    value: Any
    note: str | None = None
    files: tuple[Attachment, ...] = ()
    lasting: bool = False
    may_have_arrived: bool = False  # Of an idempotent call that failed. Its repeat then has the same idempotency key.


class QuestionAsked(Event, frozen=True):
    type: ClassVar[Literal["question.asked"]] = "question.asked"
    id: str
    kind: Literal["approval", "input"]
    cause: QuestionCause
    tool: str
    arguments: dict[str, Any]
    prompt: str
    options: tuple[str, ...] = ()
    schema: dict[str, Any] | None = None
    state: Any = None  # Of a tool that stopped to ask. Until it starts again, it counts as not started.
    expires: datetime | None = None
    roles: tuple[str, ...] = ()  # Those that whoever approves must have.
    defaults: dict[str, Any] | None = None  # For a call's approval: what the prompt says of the arguments left out.
    by_rule: bool | None = None  # If policy asks: whether a `Rule` singled out this call.
    session: str | None = None  # The one in which it was asked, and whose that is, for a plugin that hears only this.
    owner: str | None = None
    tenant: str | None = None


class QuestionAnswered(Event, frozen=True):
    """The actor is who answered. A question that is withdrawn can no longer be answered."""

    type: ClassVar[Literal["question.answered"]] = "question.answered"
    id: str
    approve: bool
    arguments: dict[str, Any] | None = None
    reason: str | None = None
    value: Any = None
    automatic: bool = False
    withdrawn: bool = False
    roles: tuple[str, ...] = ()
    key: str | None = None  # Names the message that it came in.


class ValueRecorded(Event, frozen=True):
    """The value of the step at this path or, with a `name`, of the whole session. If it `failed`, the reason."""

    type: ClassVar[Literal["value.recorded"]] = "value.recorded"
    value: Any
    name: str | None = None
    failed: bool = False
    over_budget: bool | None = None  # If it failed: whether that was for having spent its share of the budget.


STORED_EVENT_TYPES: dict[str, type[Event]] = {kind.type: kind for kind in Event.__subclasses__()}


class TextDelta(Event, frozen=True):
    type: ClassVar[Literal["text.delta"]] = "text.delta"
    text: str
    agent: str


class ReasoningDelta(Event, frozen=True):
    type: ClassVar[Literal["reasoning.delta"]] = "reasoning.delta"
    text: str
    agent: str


class ToolProgress(Event, frozen=True):
    type: ClassVar[Literal["tool.progress"]] = "tool.progress"
    text: str
    done: float | None = None
    total: float | None = None


class WarningIssued(Event, frozen=True):
    """Something that the user should put right, and that the run goes on without."""

    type: ClassVar[Literal["warning"]] = "warning"
    text: str


class TextReset(Event, frozen=True):
    """Takes back the text that has been streamed at this path."""

    type: ClassVar[Literal["text.reset"]] = "text.reset"
    agent: str


class PartialOutput(Event, Generic[OutputT_co], frozen=True):
    """The typed answer so far. A field that has not come yet is None, and no validator has seen it."""

    type: ClassVar[Literal["output.partial"]] = "output.partial"
    output: OutputT_co
    agent: str


if TYPE_CHECKING:

    class StreamFinished(RunFinished, Generic[OutputT_co], frozen=True):
        """The `run.finished` that ends a stream, as a type checker sees it."""

        result: Result[OutputT_co] = Result("", "new")


_OtherEvent = (
    SessionCreated | SessionForked | SessionErased | InputReceived | InputDelivered | CancelRequested | ResumeRequested
    | RunStarted | ContextChanged | ContextCompacted | HistoryImported | HandoffRequested | ContextTainted
    | StrategyStarted | StrategyFinished | NodeStarted | SleepStarted | ModelStarted | ModelFinished
    | ToolRequested | ToolDecided | ToolStarted | ToolReconciled | ToolFinished | QuestionAsked | QuestionAnswered
    | ValueRecorded | TextDelta | ReasoningDelta | ToolProgress | WarningIssued | TextReset
)  # fmt: skip

AnyEvent = _OtherEvent | RunFinished | PartialOutput[OutputT]
"""Any event of a session. A test of `event.type` tells a type checker which one it is."""

if TYPE_CHECKING:
    StreamEvent = _OtherEvent | StreamFinished[OutputT] | PartialOutput[OutputT]
    """Any event of `Agent.stream`, whose `run.finished` has the typed `result`."""
else:
    StreamEvent = AnyEvent

# The names under which these were first released.
ContextHanded = HandoffRequested
PartStarted = NodeStarted
Warned = WarningIssued
Compaction = CompactionMethod
STORED = STORED_EVENT_TYPES
