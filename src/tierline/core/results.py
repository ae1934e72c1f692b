"""`Result`, `Question` and `Answer`: where a run stands, as a caller sees it, and what a person says to it."""

from datetime import UTC, datetime
from typing import Any, Generic, Literal

import msgspec
from msgspec import Struct, field

from tierline.core.errors import ModelFailure, UsageError
from tierline.core.json_values import to_json_value
from tierline.core.messages import Citation, Usage
from tierline.core.type_variables import OutputT_co

FinalStatus = Literal["completed", "waiting", "limit", "cancelled", "failed"]
# A run returns an Ending. A session that is only looked at may also be under way, left by a dead process, or unused.
Status = FinalStatus | Literal["running", "interrupted", "new"]
SharedLimit = Literal["usd_per_day", "tenant_usd_per_day", "tenant_usd_per_month"]  # These outlast a run.
BudgetLimit = Literal["steps", "tokens", "usd", "seconds"] | SharedLimit
StopReason = BudgetLimit | ModelFailure | Literal["price", "server", "settings", "code"]
QuestionCause = Literal["policy", "unknown_outcome", "taint", "fork", "tool"]
UndoStatus = Literal["pending", "irreversible", "undone", "kept", "failed", "unknown"]
_FEES = ("web_searches", "containers")  # Shown only if there are any.


class Question(Struct, frozen=True, omit_defaults=True):
    """Something that only a person can settle. The run waits until `Session.answer` or `Hub.answer` is given its `id`.

    Attributes:
        id: Names it in its session.
        kind: "approval" for a yes or a no, or "input" for a value.
        cause: Why it is asked. With "policy" a rule asks, and with "tool" a tool or workflow does. With
            "unknown_outcome" the call repeats a write that may have taken effect. With "taint" untrusted text was read.
            With "fork" an approval from before the fork does not count again.
        path: The place of the call or step that waits.
        tool: The tool's name.
        arguments: The call's arguments. An approval is for exactly these.
        prompt: The question of a tool, or the reason that a call needs approval. Show `tool` and `arguments` with that.
        options: Likely answers.
        schema: The JSON Schema of a form. The answer is then an object of plain values.
        expires: When it can no longer be approved.
        roles: The roles that whoever approves must have.
        defaults: What the call runs with besides its arguments.
        by_rule: Whether a `Rule` singled out this call, so that "always allow" does not cover it.

    Example:
        for question in await session.questions():
            print(question.tool, question.arguments, question.prompt)
            await session.answer(question.id, approve=True)
    """

    id: str
    kind: Literal["approval", "input"]
    cause: QuestionCause
    path: str
    tool: str
    arguments: dict[str, Any]
    prompt: str
    options: tuple[str, ...] = ()
    schema: dict[str, Any] | None = None
    expires: datetime | None = None
    roles: tuple[str, ...] = ()
    defaults: dict[str, Any] | None = None
    by_rule: bool = False

    @property
    def expired(self) -> bool:
        return self.expires is not None and self.expires <= datetime.now(UTC)


class Answer(Struct, frozen=True):
    """A person's answer to a `Question`.

    Args:
        approve: Whether the call may run. False also declines a request for input.
        arguments: With an approval, the arguments to run with in place of those asked about.
        reason: With a denial, what to tell the model.
        value: The answer to a request for input. For a form, an object, or the value of its one field.

    Example:
        await session.answer(question.id, Answer(approve=False, reason="We have enough in stock."))
    """

    approve: bool | None = None
    arguments: dict[str, Any] | None = None
    reason: str | None = None
    value: Any = None


def as_answer(
    approve: bool | Answer | None, arguments: dict[str, Any] | None, reason: str | None, value: Any
) -> Answer:
    """For the methods that take either an `Answer` or its fields."""
    if not isinstance(approve, Answer):
        return Answer(approve, arguments, reason, value)
    if (arguments, reason, value) != (None, None, None):
        raise UsageError("Give arguments, reason and value in the Answer, and not beside it.")
    return approve


class UndoItem(Struct, frozen=True, omit_defaults=True):
    """One write of a run, and whether it can be or has been undone.

    Attributes:
        path: The place of the write.
        tool: The tool that made it.
        arguments: Its arguments.
        status: Beforehand, "pending" if it can be undone and "irreversible" if not. A pending one then becomes
            "undone", "kept" (a person or policy refused), "failed" or "unknown".
        undo_tool: The name of the call that undoes it, as policy sees it.
        reason: Why it is not undone, or why a person is asked first.
        result: What the call that undid it returned, as JSON.

    Example:
        for item in await session.undo_plan():
            print(item.tool, item.arguments, item.status)
    """

    path: str
    tool: str
    arguments: dict[str, Any]
    status: UndoStatus
    undo_tool: str | None = None
    reason: str | None = None
    result: Any = None


class Result(Struct, Generic[OutputT_co], frozen=True):
    """Where a run stands. Look at `status` first, since a run that fails or waits returns a result too.

    Attributes:
        session: The session's id.
        status: "completed", "waiting" (for an answer, a signal or a time), "limit", "cancelled" or "failed". A session
            that is only looked at may also be "running", "interrupted" (its process died) or "new".
        output: The answer of a completed run, of the agent's `output` type. If the run waits only for background
            calls, it is the agent's reply so far.
        error: Why it failed, or which limit it met.
        usage: The tokens and dollars of the whole run, with its subagents and across its pauses.
        questions: The questions that wait for an answer.
        steps: The model requests of the whole run.
        wake_at: When a workflow that is waiting has slept enough.
        cause: The budget's limit that was met, or what failed: a model, a price, a server, the run's settings or its
            code.
        citations: The sources that the provider's own tools gave for the answer.
        agent: The name of the agent that holds the conversation now, which a handoff changes.
        raw_output: The answer as it was recorded, if it no longer fits the agent's type. `output` is then None.
        waiting_for: The names of the signals that it waits for.
        undo: If the run undid writes, what became of each, the last write first.

    Example:
        result = await agent.run("How many A-17?")
        if result.status == "completed":
            print(result.output, result.usage.usd)
    """

    session: str
    status: Status
    output: OutputT_co | None = None
    error: str | None = None
    usage: Usage = Usage()
    questions: list[Question] = field(default_factory=list)
    steps: int = 0
    wake_at: datetime | None = None
    cause: StopReason | None = None
    citations: tuple[Citation, ...] = ()
    agent: str = ""
    raw_output: Any = None
    waiting_for: tuple[str, ...] = ()
    undo: tuple[UndoItem, ...] | None = None

    def to_dict(self) -> dict[str, Any]:
        """The JSON object that channels print."""
        usage = msgspec.structs.asdict(self.usage)
        return {
            "session": self.session,
            "status": self.status,
            "output": to_json_value(self.output if self.raw_output is None else self.raw_output),
            "error": self.error,
            "usage": {name: count for name, count in usage.items() if count or name not in _FEES},
            "questions": msgspec.to_builtins(self.questions),
            **({"wake_at": self.wake_at.isoformat()} if self.wake_at else {}),
            **({"waiting_for": list(self.waiting_for)} if self.waiting_for else {}),
            **({} if self.undo is None else {"undo": msgspec.to_builtins(list(self.undo))}),
            **({"citations": [msgspec.structs.asdict(cited) for cited in self.citations]} if self.citations else {}),
        }
