"""The items of a `SessionView`, and the changes that it reports. An item is updated in place as events come."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

from tierline.core import events as e
from tierline.core.errors import Outcome
from tierline.core.messages import Attachment, Reply
from tierline.core.tools import Effect
from tierline.orchestration.views.question_view import QuestionView

NoticeKind = Literal["warning", "nudge", "model_error", "fallback", "compaction", "handoff", "fork"]


@dataclass(eq=False)
class ViewItem:
    path: str
    seq: int  # Of the event with which it began.
    parent: "ToolCallView | StepView | None"  # The nearest call or step that it is a part of.

    def ancestors(self) -> Iterator["ToolCallView | StepView"]:
        """The calls and steps that it is a part of, innermost first."""
        item = self.parent
        while item:
            yield item
            item = item.parent

    @property
    def parent_call(self) -> "ToolCallView | None":
        return next((item for item in self.ancestors() if isinstance(item, ToolCallView)), None)

    @property
    def subagent(self) -> "StepView | None":
        """The nearest subagent that it belongs to."""
        return next((item for item in self.ancestors() if isinstance(item, StepView) and item.kind == "subagent"), None)


@dataclass(eq=False)
class MessageView(ViewItem):
    """What the user said, one attempt at a model's reply, or an answer that a workflow or a plugin gave."""

    author: Literal["user", "model", "workflow", "plugin"]
    status: Literal["queued", "streaming", "completed", "dropped"]
    is_root: bool  # Whether it is of the root conversation. A subagent's words are no part of the answer.
    files: tuple[Attachment, ...] = ()
    key: str | None = None  # The idempotency key that a user's message was sent with.
    model: str = ""
    agent: str = ""  # Known only from streamed text.
    reply: Reply | None = None  # A model's, once it is complete. If that stops with "pause", the next goes on from it.
    text_parts: list[str] = field(default_factory=list)
    reasoning_parts: list[str] = field(default_factory=list)

    @property
    def id(self) -> str:
        """The same for every reader of the session."""
        return f"{'input' if self.author == 'user' else self.path}#{self.seq}"

    @property
    def text(self) -> str:
        return "".join(self.text_parts)

    @property
    def reasoning(self) -> str:
        return "".join(self.reasoning_parts)


@dataclass(eq=False)
class ToolCallView(ViewItem):
    """A tool call. Its path is its id."""

    tool: str
    arguments: dict[str, Any]  # As a plugin or a person has left them.
    message_id: str | None = None  # Of the reply that made it. A workflow's call has none.
    was_requested: bool = True  # False if it ended before its request, or that came before the view's first event.
    status: Literal["pending", "waiting", "running"] | Outcome = "pending"
    effect: Effect | None = None
    question: QuestionView | None = None  # The latest that it has waited for.
    started_at: datetime | None = None
    seconds: float | None = None  # From its start to its end.
    value: Any = None  # Its result, or the reason that there is none.
    result_seq: int = 0


@dataclass(eq=False)
class StepView(ViewItem):
    """A subagent's conversation, or a child workflow such as the node of a graph. Its path is its id."""

    kind: Literal["subagent", "workflow"]
    name: str
    started_at: datetime
    task: str = ""
    title: str | None = None  # What a strategy wants shown in place of the task.
    status: Literal["running", "ok", "error", "cancelled"] = "running"
    seconds: float | None = None
    value: Any = None

    @property
    def is_whole_call(self) -> bool:
        """Whether it only does the task that its call was given, so that a channel may draw the two as one."""
        call = self.parent
        if self.kind != "subagent" or not isinstance(call, ToolCallView):
            return False
        return any(str(value).strip() == self.task for value in call.arguments.values())


@dataclass(frozen=True, slots=True)
class MessageChanged:
    """A user's message is "queued", and "completed" when the model gets it. Any other is "started" first.

    Its "text" and "reasoning" come as a `delta` at a time, also from a stored journal, and add up to the whole.
    "retracted" takes back the text so far, which is the `delta`. It ends "completed" or, if it failed or was cut short,
    "dropped", after its text has been retracted.
    """

    what: Literal["queued", "started", "text", "reasoning", "retracted", "completed", "dropped"]
    message: MessageView
    delta: str = ""


@dataclass(frozen=True, slots=True)
class ToolCallChanged:
    what: Literal["requested", "edited", "started", "progress", "finished"]
    call: ToolCallView
    progress: e.ToolProgress | None = None


@dataclass(frozen=True, slots=True)
class StepChanged:
    what: Literal["started", "finished"]
    step: StepView


@dataclass(frozen=True, slots=True)
class QuestionChanged:
    what: Literal["opened", "closed"]
    view: QuestionView
    owner: ToolCallView | StepView | None  # The call that it is about, or else the nearest call or step above it.


@dataclass(frozen=True, slots=True)
class NoticeAdded:
    """Something to mention in passing.

    `text` is the warning, which comes only once; what the runtime told the model; the model's error; the model that is
    now tried; how the conversation was compacted; the agent that takes over; or the session that this is a fork of.
    """

    kind: NoticeKind
    text: str
    path: str
    owner: ToolCallView | StepView | None


@dataclass(frozen=True, slots=True)
class TodoItem:
    text: str
    status: Literal["pending", "doing", "done"]


@dataclass(frozen=True, slots=True)
class TodosChanged:
    todos: tuple[TodoItem, ...]
    owner: ToolCallView | StepView | None


@dataclass(frozen=True, slots=True)
class RunChanged:
    """A run starts or goes on, is asked to stop, or stops."""

    event: e.RunStarted | e.CancelRequested | e.RunFinished


ViewChange = MessageChanged | ToolCallChanged | StepChanged | QuestionChanged | NoticeAdded | TodosChanged | RunChanged
