"""The events of a session. Stored events are read for ever: add fields, and change none."""

from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal

import msgspec
from msgspec import Struct, field

from tierline.core.errors import ModelFailure, Outcome
from tierline.core.json_values import to_json_value
from tierline.core.messages import Attachment, Message, Reply
from tierline.core.policy import Verdict
from tierline.core.results import FinalStatus, QuestionCause, Result, StopReason, UndoItem
from tierline.core.tools import Effect
from tierline.core.type_variables import OutputT, OutputT_co

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
RUNTIME = "runtime"  # The actor of whatever no person asked for.
CompactionMethod = Literal["plugin", "shrink", "summary", "list", "window"]


class Event(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):  # No event is part of a cycle.
    """The base of all that happens in a session. A stored event is in the journal, and a live one is only streamed.

    Annotate with `AnyEvent`, so that a test of `type` tells a type checker which fields there are.

    Attributes:
        type: The kind of event, such as "tool.finished".
        version: The version of the stored form of that kind.
        seq: Its position in the journal, from 1. It is 0 for a live event.
        at: When it happened, in UTC.
        path: Where it happened, such as `run1/turn3/call0`. `EventPath` reads it.
        actor: The person who caused it, or "runtime".

    Example:
        for event in await session.events():
            print(event.seq, event.type, event.path)
    """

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
    """The first event of a session.

    Attributes:
        session: The session's id.
        agent: The name of the agent that it belongs to.
        nonce: Sets this session's idempotency keys apart from those of any other with the same id.
        owner: The user that it was created for, who also owns its forks.
        hosted: Whether a server or worker goes on with it whenever it has something to do.
        tenant: The tenant that it belongs to, as do its forks.

    Example:
        if event.type == "session.created":
            print(event.session, event.owner, event.tenant)
    """

    type: ClassVar[Literal["session.created"]] = "session.created"
    session: str
    agent: str
    nonce: str
    owner: str | None = None
    hosted: bool = False
    tenant: str | None = None


class SessionForked(Event, frozen=True):
    """This session is a fork or an import. The events before this one are copies.

    Attributes:
        session: The id of the copy.
        parent: The id of the session that was copied.
        nonce: Sets the copy's idempotency keys apart from its parent's.
        imported: Whether the events came from a file that nobody vouched for. Such a session never goes on.
        spent: The questions whose approval was for a whole workflow, and does not count here.

    Example:
        if event.type == "session.forked":
            print(f"{event.session} is a fork of {event.parent}")
    """

    type: ClassVar[Literal["session.forked"]] = "session.forked"
    session: str
    parent: str
    nonce: str
    imported: bool = False
    spent: tuple[str, ...] = ()


class SessionErased(Event, frozen=True):
    """The actor erased the content of every earlier event. No event follows this one.

    Attributes:
        session: The session's id.
        reason: Why it was erased.
        copied: How many of the events were copies of another session's.
        spent: What it cost by day, model and user, so that the accounts still add up.
        tenant: The session's, which its erased first event no longer tells.

    Example:
        if event.type == "session.erased":
            print(f"Erased by {event.actor}: {event.reason}")
    """

    type: ClassVar[Literal["session.erased"]] = "session.erased"
    session: str
    reason: str
    copied: int = 0
    spent: tuple[dict[str, Any], ...] = ()
    tenant: str | None = None


class InputReceived(Event, frozen=True):
    """A goal, a steering message or a subagent's task has arrived. The model sees it after `InputDelivered`.

    Attributes:
        text: The message.
        nudge: Whether it is the runtime's own message to the model.
        files: The files that came with it.
        key: Its idempotency key. Of the commands with one key, only the first counts.
        roles: The sender's roles, for a run that it starts.
        without: The tools that such a run goes without.
        budget: The budget of such a run, if it has its own.
        title: Of a subagent's task: what channels show in place of its text. A nudge with an empty one is not shown.
        by_validator: Whether it is a validator's reason for sending an answer back.
        item: Of a subagent's task in `Context.map`: a digest of the item, which tells a rewording from another item.

    Example:
        if event.type == "input.received" and not event.nudge:
            print(f"{event.actor}: {event.text}")
    """

    type: ClassVar[Literal["input.received"]] = "input.received"
    text: str
    nudge: bool = False
    files: tuple[Attachment, ...] = ()
    key: str | None = None
    roles: tuple[str, ...] = ()
    without: tuple[str, ...] = ()
    budget: dict[str, Any] | None = None
    title: str | None = None
    by_validator: bool | None = None
    item: str | None = None


class InputDelivered(Event, frozen=True):
    """All waiting input joins the conversation.

    Attributes:
        page: From here on, a text of more characters than this is cut.
        replaced: The texts that plugins put in the place of some inputs, by the `seq` of each.
        refusal: Why a plugin refused the input. The agent then stops.
        refused: Of those that were replaced, the ones that a plugin refused.
        input_page: If set, the length past which a message of the user's is cut, in place of `page`.

    Example:
        if event.type == "input.delivered":
            print(event.refusal or "The model has the message.")
    """

    type: ClassVar[Literal["input.delivered"]] = "input.delivered"
    page: int
    replaced: dict[int, str] = field(default_factory=dict)
    refusal: str | None = None
    refused: tuple[int, ...] | None = None
    input_page: int | None = None


class CancelRequested(Event, frozen=True):
    """The actor has asked for a run to stop.

    Attributes:
        run: The number of that run.
        key: The command's idempotency key.

    Example:
        if event.type == "cancel.requested":
            print(f"{event.actor} cancelled run {event.run}")
    """

    type: ClassVar[Literal["cancel.requested"]] = "cancel.requested"
    run: int
    key: str | None = None


class ResumeRequested(Event, frozen=True):
    """Asks whoever hosts the session's agent to go on. From here on, the session is hosted.

    Attributes:
        budget: The run's new budget, if it is given one.
        key: The command's idempotency key.
        roles: The actor's, if they are known.
        retry_failed: Whether the steps that failed are to be tried again.

    Example:
        if event.type == "resume.requested":
            print(f"Resumed by {event.actor}")
    """

    type: ClassVar[Literal["resume.requested"]] = "resume.requested"
    budget: dict[str, Any] | None = None
    key: str | None = None
    roles: tuple[str, ...] | None = None
    retry_failed: bool | None = None


class UndoRequested(Event, frozen=True):
    """The actor has asked for the writes of a run to be undone. That is a run of its own.

    Attributes:
        run: The number of the run whose writes those are.
        key: The command's idempotency key.

    Example:
        if event.type == "undo.requested":
            print(f"{event.actor} wants run {event.run} undone")
    """

    type: ClassVar[Literal["undo.requested"]] = "undo.requested"
    run: int
    key: str | None = None


class UndoStarted(Event, frozen=True):
    """Writes are about to be undone. The calls that do so are below this path.

    Attributes:
        items: The writes, the last first, with those that cannot be undone.
        error: If a workflow undoes itself, why it failed.

    Example:
        if event.type == "undo.started":
            print([item.tool for item in event.items if item.status == "irreversible"])
    """

    type: ClassVar[Literal["undo.started"]] = "undo.started"
    items: tuple[UndoItem, ...]
    error: str | None = None


class UndoFinished(Event, frozen=True):
    """The undo that began at this path has ended.

    Attributes:
        items: What became of each write.

    Example:
        if event.type == "undo.finished":
            print([(item.tool, item.status) for item in event.items])
    """

    type: ClassVar[Literal["undo.finished"]] = "undo.finished"
    items: tuple[UndoItem, ...]


class RunStarted(Event, frozen=True):
    """A run begins or, if its number is not new, goes on. From here to its next stop is one attempt of the run.

    Attributes:
        run: Its number in the session, from 1.
        user: Whom it is for.
        budget: Replaces the agent's own for the rest of the run.
        origin: What a channel needs to build the agent again, when that changes.
        roles: The user's.
        trace: The W3C traceparent of this attempt's span, if it is traced.
        without: The tools that are switched off, at any depth.
        displaces: Whether the process of the last attempt, which recorded no end, may still be alive.
        process: This attempt's, if the store can tell when it has ended.
        listed: The people whose roles were looked up, and found.
        has_deps: Whether it was given deps, which a later attempt then needs too.
        model: The name of one that it was given in place of its agent's. So must a later attempt be.
        undoes: The number of the run whose writes it undoes, if that is its goal.

    Example:
        if event.type == "run.started":
            print(f"Run {event.run} for {event.user}")
    """

    type: ClassVar[Literal["run.started"]] = "run.started"
    run: int
    user: str | None = None
    budget: dict[str, Any] | None = None
    origin: dict[str, str] | None = None
    roles: tuple[str, ...] = ()
    trace: str | None = None
    without: tuple[str, ...] = ()
    displaces: bool = False
    process: str | None = None
    listed: tuple[str, ...] = ()
    has_deps: bool = False
    model: str | None = None
    undoes: int | None = None


class RunFinished(Event, frozen=True):
    """A run has ended, or has stopped in a way that a resume can go on from.

    Attributes:
        status: "completed", "waiting", "limit", "cancelled" or "failed".
        output: The answer, as JSON.
        error: Why it failed, or which limit it met.
        seconds: The time spent so far in the whole run, without the waits for people.
        wake_at: When a workflow that sleeps is due to go on.
        cause: The limit or the kind of failure, as in `Result`.
        result: The `Result`, with the typed answer. Only the last event of a stream has it.
        has_replied: Whether it waits only for background calls. `output` is then the reply so far, and a message
            starts the next run.
        remedy: If its code has changed, the option that would let it go on, such as `retired=["notify"]`.

    Example:
        if event.type == "run.finished":
            print(event.status, event.output or event.error)
    """

    type: ClassVar[Literal["run.finished"]] = "run.finished"
    status: FinalStatus
    output: Any = None
    error: str | None = None
    seconds: float | None = None
    wake_at: datetime | None = None
    cause: StopReason | None = None
    result: Result | None = None  # type: ignore[assignment]
    has_replied: bool | None = None
    remedy: str | None = None


class ContextChanged(Event, frozen=True):
    """The instructions, tools or output schema that the model is sent are set, or have changed.

    Attributes:
        instructions: The digest of the system prompt.
        tools: The digest of the list of tools.
        output: The digest of the output schema.
        content: By digest, those of the three that the journal did not have yet.

    Example:
        if event.type == "context.changed":
            print(event.content.get(event.instructions))
    """

    type: ClassVar[Literal["context.changed"]] = "context.changed"
    instructions: str
    tools: str
    output: str
    content: dict[str, Any] = field(default_factory=dict)


class ContextCompacted(Event, frozen=True):
    """The conversation was shortened, as the model sees it. The journal keeps all of it.

    Attributes:
        start: The position of the first message that is replaced.
        stop: The position after the last.
        messages: What takes their place.
        how: "plugin", "shrink", "summary", "list" or "window".
        shrunk: The `seq` of each tool result that has become a stub.
        page: The length at which texts are cut from here on, if that has to be less.

    Example:
        if event.type == "context.compacted":
            print(f"{event.stop - event.start} messages became {len(event.messages)}")
    """

    type: ClassVar[Literal["context.compacted"]] = "context.compacted"
    start: int
    stop: int
    messages: tuple[Message, ...]
    how: CompactionMethod = "plugin"
    shrunk: tuple[int, ...] = ()
    page: int | None = None


class HistoryImported(Event, frozen=True):
    """The session begins with messages that were exchanged elsewhere, and given as `history=`.

    Attributes:
        messages: Those messages, oldest first.
        agent: The agent that held that conversation, if it is known.
        untrusted_tool: The first tool whose result in them may hold a stranger's text.

    Example:
        if event.type == "context.imported":
            print([message.text for message in event.messages])
    """

    type: ClassVar[Literal["context.imported"]] = "context.imported"
    messages: tuple[Message, ...]
    agent: str | None = None
    untrusted_tool: str | None = None


class HandoffRequested(Event, frozen=True):
    """The call at this path passes its conversation to another agent, once the calls of its turn have finished.

    Attributes:
        agent: The name of the agent that takes over.
        inherits: Whether that gets the instructions and tools of the first agent's plugins, and may narrow the type of
            the answer. It is False in the first release's handoffs, so that those runs go on as they began.

    Example:
        if event.type == "context.handed":
            print(f"{event.agent} takes over")
    """

    type: ClassVar[Literal["context.handed"]] = "context.handed"
    agent: str
    inherits: bool = False


class ContextTainted(Event, frozen=True):
    """The call at this path reads what a stranger may have written. Whoever gets its result is tainted.

    Attributes:
        source: Where the untrusted text came from.

    Example:
        if event.type == "context.tainted":
            print(f"Untrusted text from {event.source}")
    """

    type: ClassVar[Literal["context.tainted"]] = "context.tainted"
    source: str


class StrategyStarted(Event, frozen=True):
    """A workflow takes this turn of the conversation, in the model's place.

    Attributes:
        name: The strategy's name.
        converses: Whether it takes messages while it works.

    Example:
        if event.type == "strategy.started":
            print(f"Working by {event.name}")
    """

    type: ClassVar[Literal["strategy.started"]] = "strategy.started"
    name: str
    converses: bool = False


class StrategyFinished(Event, frozen=True):
    """The workflow that took this turn has returned.

    Attributes:
        output: What it returned, as JSON.

    Example:
        if event.type == "strategy.finished":
            print(event.output)
    """

    type: ClassVar[Literal["strategy.finished"]] = "strategy.finished"
    output: Any


class NodeStarted(Event, frozen=True):
    """A part of a workflow, such as a graph's node. It has ended once a value is recorded at its path.

    Attributes:
        name: What channels call it.

    Example:
        if event.type == "part.started":
            print(f"Starting {event.name}")
    """

    type: ClassVar[Literal["part.started"]] = "part.started"
    name: str


class SleepStarted(Event, frozen=True):
    """A workflow has begun to sleep. The sleep is over once a value is recorded at its path.

    Attributes:
        until: When it is due to wake.

    Example:
        if event.type == "sleep.started":
            print(f"Sleeping until {event.until:%H:%M}")
    """

    type: ClassVar[Literal["sleep.started"]] = "sleep.started"
    until: datetime


class WaitStarted(Event, frozen=True):
    """A workflow waits for a signal. One that has come already ends the wait at once.

    Otherwise it ends with a `SignalReceived` at its path or, at its deadline, with a recorded value of None.

    Attributes:
        name: The signal's name.
        name_digest: Signals are matched by this, since the name may be redacted.
        until: The deadline, if there is one.
        is_typed: Whether the signal's value has to fit a type.

    Example:
        if event.type == "wait.started":
            print(f"Waiting for {event.name}")
    """

    type: ClassVar[Literal["wait.started"]] = "wait.started"
    name: str
    name_digest: str
    until: datetime | None = None
    is_typed: bool | None = None


class WaitCancelled(Event, frozen=True):
    """The wait at this path takes no signal any more, as when its run is cancelled.

    If it had one that its workflow never read, as the loser of a race, that is kept for the next wait of its name.

    Example:
        if event.type == "wait.cancelled":
            print(f"No longer waiting at {event.path}")
    """

    type: ClassVar[Literal["wait.cancelled"]] = "wait.cancelled"


class SignalReceived(Event, frozen=True):
    """A signal has come. Its path is that of the wait that it ends, or empty if it is kept for a later one.

    Attributes:
        name: The signal's name.
        value: Its value, as JSON.
        key: A digest of its name and idempotency key. Of the signals with one key, only the first counts.
        sent: When it was sent, which decides whether it came before a deadline.
        expires: Until when it is kept, if nothing waits for it.
        name_digest: As in `WaitStarted`.
        wait: The path of the only wait that may take it, if a mailbox has assigned it to one.

    Example:
        if event.type == "signal.received":
            print(event.actor, event.name, event.value)
    """

    type: ClassVar[Literal["signal.received"]] = "signal.received"
    name: str
    value: Any
    key: str
    sent: datetime
    expires: datetime
    name_digest: str
    wait: str | None = None


class StepReopened(Event, frozen=True):
    """The failed step at this path, or the finished workflow that had such steps, is to be tried again.

    Example:
        if event.type == "step.reopened":
            print(f"Trying {event.path} again")
    """

    type: ClassVar[Literal["step.reopened"]] = "step.reopened"


class ModelStarted(Event, frozen=True):
    """An attempt at a model request begins. Each attempt is one step of the budget.

    Attributes:
        model: The model's name.
        reserved: The dollars that count as spent until the attempt has finished.

    Example:
        if event.type == "model.started":
            print(f"Asking {event.model}")
    """

    type: ClassVar[Literal["model.started"]] = "model.started"
    model: str
    reserved: float = 0.0


class ModelFinished(Event, frozen=True):
    """An attempt at a model request has ended.

    Attributes:
        reply: The whole reply, with its usage. With an `error`, it only counts tokens and is no part of the
            conversation.
        error: Why the attempt failed.
        failure: The kind of that error, unless it is only that a plugin set the reply aside.
        unmetered: Whether it broke off before its usage came, so that its reservation stays spent.

    Example:
        if event.type == "model.finished":
            print(event.reply.text, event.reply.usage.usd)
    """

    type: ClassVar[Literal["model.finished"]] = "model.finished"
    reply: Reply
    error: str | None = None
    failure: ModelFailure | None = None
    unmetered: bool = False


class ToolRequested(Event, frozen=True):
    """A model or a workflow has asked for a call. Policy has not decided on it yet.

    Attributes:
        tool: The tool's name.
        arguments: The arguments, as JSON.
        aliases: The tool's other names.
        undoes: The path of the write that this call undoes.

    Example:
        if event.type == "tool.requested":
            print(event.tool, event.arguments)
    """

    type: ClassVar[Literal["tool.requested"]] = "tool.requested"
    tool: str
    arguments: dict[str, Any]
    aliases: tuple[str, ...] | None = None
    undoes: str | None = None


class ToolDeferred(Event, frozen=True):
    """The call at this path goes on in the background. Its result will reach the model as a message.

    Attributes:
        text: What the model is told meanwhile, in place of a result.

    Example:
        if event.type == "tool.deferred":
            print(f"{event.path} is pending")
    """

    type: ClassVar[Literal["tool.deferred"]] = "tool.deferred"
    text: str


class ToolRetrying(Event, frozen=True):
    """An attempt at the call at this path has failed, and it will be started again after a wait.

    Attributes:
        error: Why the attempt failed.
        retry: The number of the retry that follows, from 1.
        may_have_arrived: Whether a failed attempt may have taken effect, as after a timeout.

    Example:
        if event.type == "tool.retrying":
            print(f"Retry {event.retry}, after {event.error}")
    """

    type: ClassVar[Literal["tool.retrying"]] = "tool.retrying"
    error: str
    retry: int
    may_have_arrived: bool = False


class ToolDecided(Event, frozen=True):
    """Policy has decided on the call at this path.

    Attributes:
        verdict: "allow", "ask" or "deny".
        rule: The rule that decided.
        arguments: The call's arguments, if a plugin changed them.

    Example:
        if event.type == "tool.decided":
            print(f"{event.verdict} by {event.rule}")
    """

    type: ClassVar[Literal["tool.decided"]] = "tool.decided"
    verdict: Verdict
    rule: str
    arguments: dict[str, Any] | None = None


class ToolStarted(Event, frozen=True):
    """A tool is about to run. If no `ToolFinished` follows, its effect may or may not have taken place.

    Attributes:
        tool: The tool's name.
        effect: "read", "idempotent", "write" or "composite".
        idempotency_key: If it repeats a write whose outcome is unknown, the key of that write.

    Example:
        if event.type == "tool.started":
            print(f"Running {event.tool}")
    """

    type: ClassVar[Literal["tool.started"]] = "tool.started"
    tool: str
    effect: Effect
    idempotency_key: str | None = None


class ToolReconciled(Event, frozen=True):
    """What the outside system said of an interrupted write.

    Attributes:
        happened: Whether the write had taken effect.

    Example:
        if event.type == "tool.reconciled":
            print("It took effect." if event.happened else "It did not take effect.")
    """

    type: ClassVar[Literal["tool.reconciled"]] = "tool.reconciled"
    happened: bool


class ToolFinished(Event, frozen=True):
    """A call has ended, whether or not its tool ran.

    Attributes:
        tool: The tool's name.
        outcome: "ok", "error", "denied", "unknown" or "cancelled".
        value: The whole result as JSON, or the reason that there is none.
        note: A remark for the model alone.
        files: The files that came with the result.
        lasting: Whether the result is instructions, which no compaction may lose.
        may_have_arrived: Whether an idempotent call that failed may have taken effect. Its repeat then has the same
            idempotency key.
        is_result_lost: Whether the tool did run, although the call failed.
        is_bug: Of a workflow's step: whether its failure points to a bug.
        is_waiting: Whether the result only says that something is still under way, so that to repeat it is no loop.

    Example:
        if event.type == "tool.finished":
            print(event.tool, event.outcome, event.value)
    """

    type: ClassVar[Literal["tool.finished"]] = "tool.finished"
    tool: str
    outcome: Outcome
    value: Any
    note: str | None = None
    files: tuple[Attachment, ...] = ()
    lasting: bool = False
    may_have_arrived: bool = False
    is_result_lost: bool | None = None
    is_bug: bool | None = None
    is_waiting: bool | None = None


class QuestionAsked(Event, frozen=True):
    """A call or a workflow waits for a person.

    Attributes:
        id: What to give to `Session.answer` or `Hub.answer`.
        kind, cause, tool, arguments, prompt, options, schema, expires: As in `Question`.
        state: The state of a tool that stopped to ask. Until it starts again, it counts as not started.
        roles: The roles that whoever approves must have.
        defaults: For a call's approval: what the prompt says of the arguments left out.
        by_rule: If policy asks: whether a `Rule` singled out this call.
        session: The session in which it was asked, for a plugin that hears only this event.
        owner: The user whose session that is.
        tenant: The tenant whose session that is.

    Example:
        if event.type == "question.asked":
            print(event.id, event.tool, event.arguments)
    """

    type: ClassVar[Literal["question.asked"]] = "question.asked"
    id: str
    kind: Literal["approval", "input"]
    cause: QuestionCause
    tool: str
    arguments: dict[str, Any]
    prompt: str
    options: tuple[str, ...] = ()
    schema: dict[str, Any] | None = None
    state: Any = None
    expires: datetime | None = None
    roles: tuple[str, ...] = ()
    defaults: dict[str, Any] | None = None
    by_rule: bool | None = None
    session: str | None = None
    owner: str | None = None
    tenant: str | None = None


class QuestionAnswered(Event, frozen=True):
    """A question is closed. The actor is who answered.

    Attributes:
        id: The question's id.
        approve, arguments, reason, value: As in `Answer`.
        automatic: Whether no person looked at it.
        withdrawn: Whether it was closed without an answer, as when its run is cancelled.
        roles: The roles of whoever answered.
        key: Names the message that it came in.

    Example:
        if event.type == "question.answered":
            print(event.actor, "approved" if event.approve else "declined")
    """

    type: ClassVar[Literal["question.answered"]] = "question.answered"
    id: str
    approve: bool
    arguments: dict[str, Any] | None = None
    reason: str | None = None
    value: Any = None
    automatic: bool = False
    withdrawn: bool = False
    roles: tuple[str, ...] = ()
    key: str | None = None


class ValueRecorded(Event, frozen=True):
    """A keyed step has its result, or a value of the session was set.

    Attributes:
        value: The value as JSON or, if the step `failed`, the reason.
        name: The name of a session's value. None for the result of the step at this path.
        failed: Whether the step failed.
        over_budget: If it failed: whether that was for having spent its share of the budget.

    Example:
        if event.type == "value.recorded":
            print(event.name or event.path, event.value)
    """

    type: ClassVar[Literal["value.recorded"]] = "value.recorded"
    value: Any
    name: str | None = None
    failed: bool = False
    over_budget: bool | None = None


STORED_EVENT_TYPES: dict[str, type[Event]] = {kind.type: kind for kind in Event.__subclasses__()}


class TextDelta(Event, frozen=True):
    """The next piece of a model's text. It is live only, and `ModelFinished` has the whole.

    Attributes:
        text: The piece.
        agent: The name of the agent that is writing, which may be a subagent.

    Example:
        if event.type == "text.delta":
            print(event.text, end="")
    """

    type: ClassVar[Literal["text.delta"]] = "text.delta"
    text: str
    agent: str


class ReasoningDelta(Event, frozen=True):
    """The next piece of a model's reasoning. It is live only, and `ModelFinished` has the whole.

    Attributes:
        text: The piece.
        agent: The name of the agent that is reasoning.

    Example:
        if event.type == "reasoning.delta":
            print(event.text, end="")
    """

    type: ClassVar[Literal["reasoning.delta"]] = "reasoning.delta"
    text: str
    agent: str


class ToolProgress(Event, frozen=True):
    """What the call at this path has told `Context.progress`. It is live only.

    Attributes:
        text: What the tool is doing.
        done: How much is done, in the tool's own unit.
        total: How much there is in all.

    Example:
        if event.type == "tool.progress":
            print(event.text, event.done, event.total)
    """

    type: ClassVar[Literal["tool.progress"]] = "tool.progress"
    text: str
    done: float | None = None
    total: float | None = None


class WarningIssued(Event, frozen=True):
    """Something that the user should put right, and that the run goes on without. It is live only.

    Attributes:
        text: The warning.

    Example:
        if event.type == "warning":
            print(event.text)
    """

    type: ClassVar[Literal["warning"]] = "warning"
    text: str


class TextReset(Event, frozen=True):
    """Takes back the text that has been streamed at this path, as before a retry. It is live only.

    Attributes:
        agent: The name of the agent that wrote it.

    Example:
        if event.type == "text.reset":
            print(f"Discard the text at {event.path}")
    """

    type: ClassVar[Literal["text.reset"]] = "text.reset"
    agent: str


class PartialOutput(Event, Generic[OutputT_co], frozen=True):
    """The typed answer so far, while the model is writing it. It is live only.

    Attributes:
        output: The answer. A field that has not come yet is None, and no validator has seen it.
        agent: The name of the agent that is writing it.

    Example:
        async for event in Agent(model, output=Order).stream("What should we order?"):
            if event.type == "output.partial":
                print(event.output.sku)
    """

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
    | WaitStarted | WaitCancelled | SignalReceived | ToolDeferred | ToolRetrying | StepReopened
    | UndoRequested | UndoStarted | UndoFinished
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
