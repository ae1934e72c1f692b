"""The events of a session. Stored events are read for ever: add fields, and change none."""

from datetime import UTC, datetime
from typing import Any, ClassVar, Literal

import msgspec
from msgspec import Struct, field

from tierline.core.errors import ModelFailure, Outcome
from tierline.core.messages import Attachment, Message, Reply
from tierline.core.policy import Verdict
from tierline.core.results import FinalStatus, QuestionCause, Result, StopReason
from tierline.core.tools import Effect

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

    def to_dict(self) -> dict[str, Any]:
        fields: dict[str, Any] = msgspec.to_builtins(msgspec.structs.asdict(self))
        return {"type": self.type} | fields


class SessionCreated(Event, frozen=True):
    type = "session.created"
    session: str
    agent: str
    nonce: str  # Sets this session's idempotency keys apart from those of any other with the same id.
    owner: str | None = None  # The user that it was created for, who also owns its forks.
    hosted: bool = False  # Whether a server or worker goes on with it whenever it has something to do.
    tenant: str | None = None  # Its forks have the same.


class SessionForked(Event, frozen=True):
    """The events before this one are a copy of those of `parent`."""

    type = "session.forked"
    session: str
    parent: str
    nonce: str
    imported: bool = False  # They came from a file that nobody vouched for, so the session never goes on.
    spent: tuple[str, ...] = ()  # The questions whose approval was for a whole workflow, and does not count here.


class SessionErased(Event, frozen=True):
    """The actor erased the content of every earlier event. No event follows this one."""

    type = "session.erased"
    session: str
    reason: str
    copied: int = 0  # How many of the events were copies of another session's.
    spent: tuple[dict[str, Any], ...] = ()  # By day, model and user, so that the accounts still add up.
    tenant: str | None = None  # The session's, which its erased first event no longer tells.


class InputReceived(Event, frozen=True):
    """A goal, a steering message, a subagent's task, or (with `nudge`) the runtime's own word to the model.

    If a message starts a run, that has the sender's `roles` and any `budget`, and goes `without` those tools.
    """

    type = "input.received"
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

    type = "input.delivered"
    page: int
    replaced: dict[int, str] = field(default_factory=dict)
    refusal: str | None = None
    refused: tuple[int, ...] | None = None  # Of those that were replaced, the ones that a plugin refused.


class CancelRequested(Event, frozen=True):
    type = "cancel.requested"
    run: int
    key: str | None = None


class ResumeRequested(Event, frozen=True):
    """Asks whoever hosts the session's agent to go on. From here on, the session is hosted."""

    type = "resume.requested"
    budget: dict[str, Any] | None = None
    key: str | None = None
    roles: tuple[str, ...] | None = None  # The actor's, if they are known.


class RunStarted(Event, frozen=True):
    """A run begins or, if its number is not new, goes on. From here to its next stop is one attempt of the run."""

    type = "run.started"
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


class RunFinished(Event, frozen=True):
    type = "run.finished"
    status: FinalStatus
    output: Any = None
    error: str | None = None
    seconds: float | None = None  # Spent so far in the whole run, without the waits for people.
    wake_at: datetime | None = None
    cause: StopReason | None = None
    result: Result | None = None  # Only on the last event of a stream.


class ContextChanged(Event, frozen=True):
    """Names the instructions, tools and output schema by digest. `content` holds those that the journal lacked."""

    type = "context.changed"
    instructions: str
    tools: str
    output: str
    content: dict[str, Any] = field(default_factory=dict)


class ContextCompacted(Event, frozen=True):
    """In the model's view, `messages` take the place of those from `start` up to `stop`.

    `shrunk` names the events of the results that have become stubs.
    """

    type = "context.compacted"
    start: int
    stop: int
    messages: tuple[Message, ...]
    how: CompactionMethod = "plugin"
    shrunk: tuple[int, ...] = ()
    page: int | None = None  # The length at which texts are cut from here on, if that has to be less.


class HandoffRequested(Event, frozen=True):
    """The call at this path passes its conversation to another agent, once the calls of its turn have finished."""

    type = "context.handed"
    agent: str


class ContextTainted(Event, frozen=True):
    """The call at this path reads what a stranger may have written. Whoever gets its result is tainted."""

    type = "context.tainted"
    source: str


class StrategyStarted(Event, frozen=True):
    """A workflow takes this turn of the conversation, in the model's place."""

    type = "strategy.started"
    name: str
    converses: bool = False  # Whether it takes messages while it works.


class StrategyFinished(Event, frozen=True):
    type = "strategy.finished"
    output: Any


class NodeStarted(Event, frozen=True):
    """A part of a workflow, such as a graph's node. It has ended once a value is recorded at its path."""

    type = "part.started"
    name: str


class SleepStarted(Event, frozen=True):
    """The sleep is over once a value is recorded at its path."""

    type = "sleep.started"
    until: datetime


class ModelStarted(Event, frozen=True):
    """One attempt, which is one step of the budget."""

    type = "model.started"
    model: str
    reserved: float = 0.0  # Dollars. They count as spent until the attempt has finished.


class ModelFinished(Event, frozen=True):
    """With an `error`, the reply only counts tokens and is no part of the conversation."""

    type = "model.finished"
    reply: Reply
    error: str | None = None
    failure: ModelFailure | None = None  # Its kind, unless it is only that a plugin set the reply aside.
    unmetered: bool = False  # It broke off before its usage came, so its reservation stays spent.


class ToolRequested(Event, frozen=True):
    type = "tool.requested"
    tool: str
    arguments: dict[str, Any]


class ToolDecided(Event, frozen=True):
    type = "tool.decided"
    verdict: Verdict
    rule: str
    arguments: dict[str, Any] | None = None  # Set when a plugin changed them.


class ToolStarted(Event, frozen=True):
    type = "tool.started"
    tool: str
    effect: Effect
    idempotency_key: str | None = None  # That of the unknown write which it repeats.


class ToolReconciled(Event, frozen=True):
    """What the outside system said of an interrupted write."""

    type = "tool.reconciled"
    happened: bool


class ToolFinished(Event, frozen=True):
    """`value` is the whole result, or the reason that there is none. `note` is for the model alone."""

    type = "tool.finished"
    tool: str
    outcome: Outcome
    value: Any
    note: str | None = None
    files: tuple[Attachment, ...] = ()
    lasting: bool = False
    may_have_arrived: bool = False  # Of an idempotent call that failed. Its repeat then has the same idempotency key.


class QuestionAsked(Event, frozen=True):
    type = "question.asked"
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


class QuestionAnswered(Event, frozen=True):
    """The actor is who answered. A question that is withdrawn can no longer be answered."""

    type = "question.answered"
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

    type = "value.recorded"
    value: Any
    name: str | None = None
    failed: bool = False
    over_budget: bool | None = None  # If it failed: whether that was for having spent its share of the budget.


STORED_EVENT_TYPES: dict[str, type[Event]] = {kind.type: kind for kind in Event.__subclasses__()}


class TextDelta(Event, frozen=True):
    type = "text.delta"
    text: str
    agent: str


class ReasoningDelta(Event, frozen=True):
    type = "reasoning.delta"
    text: str
    agent: str


class ToolProgress(Event, frozen=True):
    type = "tool.progress"
    text: str
    done: float | None = None
    total: float | None = None


class WarningIssued(Event, frozen=True):
    """Something that the user should put right, and that the run goes on without."""

    type = "warning"
    text: str


class TextReset(Event, frozen=True):
    """Takes back the text that has been streamed at this path."""

    type = "text.reset"
    agent: str


# The names under which these were first released.
ContextHanded = HandoffRequested
PartStarted = NodeStarted
Warned = WarningIssued
Compaction = CompactionMethod
STORED = STORED_EVENT_TYPES
