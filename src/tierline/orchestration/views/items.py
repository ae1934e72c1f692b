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

NoticeKind = Literal[
    "warning", "nudge", "model_error", "fallback", "compaction", "handoff", "fork", "signal", "retry", "undo"
]


@dataclass(eq=False)
class ViewItem:
    """What a message, a tool call and a step have in common.

    Attributes:
        path: Its place in the session.
        seq: The `seq` of the event with which it began.
        parent: The nearest call or step that it is a part of.
    """

    path: str
    seq: int
    parent: "ToolCallView | StepView | None"

    def ancestors(self) -> Iterator["ToolCallView | StepView"]:
        """The calls and steps that it is a part of, innermost first."""
        item = self.parent
        while item:
            yield item
            item = item.parent

    @property
    def parent_call(self) -> "ToolCallView | None":
        """The nearest tool call that it is a part of."""
        return next((item for item in self.ancestors() if isinstance(item, ToolCallView)), None)

    @property
    def subagent(self) -> "StepView | None":
        """The nearest subagent that it belongs to."""
        return next((item for item in self.ancestors() if isinstance(item, StepView) and item.kind == "subagent"), None)


@dataclass(eq=False)
class MessageView(ViewItem):
    """What the user said, one attempt at a model's reply, or an answer that a workflow or a plugin gave.

    It has the `path`, `seq` and `parent` of every item, and is updated in place as events come.

    Attributes:
        author: "user", "model", "workflow" or "plugin".
        status: "queued", "streaming", "completed" or "dropped".
        is_root: Whether it is of the root conversation. A subagent's words are no part of the answer.
        files: The files that came with it.
        key: The idempotency key that a user's message was sent with.
        model: The name of the model that wrote it.
        agent: The name of the agent that wrote it, which is known only from streamed text.
        reply: A model's, once it is complete. If that stops with "pause", the next goes on from it.
        text_parts, reasoning_parts: The pieces of `text` and of `reasoning`, as they came.

    Example:
        for message in SessionView().load(await session.events()).messages:
            print(f"{message.author}: {message.text}")
    """

    author: Literal["user", "model", "workflow", "plugin"]
    status: Literal["queued", "streaming", "completed", "dropped"]
    is_root: bool
    files: tuple[Attachment, ...] = ()
    key: str | None = None
    model: str = ""
    agent: str = ""
    reply: Reply | None = None
    text_parts: list[str] = field(default_factory=list)
    reasoning_parts: list[str] = field(default_factory=list)

    @property
    def id(self) -> str:
        """The same for every reader of the session."""
        return f"{'input' if self.author == 'user' else self.path}#{self.seq}"

    @property
    def text(self) -> str:
        """Its text so far."""
        return "".join(self.text_parts)

    @property
    def reasoning(self) -> str:
        """The model's reasoning so far."""
        return "".join(self.reasoning_parts)


@dataclass(eq=False)
class ToolCallView(ViewItem):
    """A tool call as a person sees it. Its `path` is its id, and it is updated in place as events come.

    Attributes:
        tool: The tool's name.
        arguments: Its arguments, as a plugin or a person has left them.
        message_id: The id of the reply that made it. A workflow's call has none.
        was_requested: False if it ended before its request, or that came before the view's first event.
        status: "pending", "waiting" (for a person) or "running", and then its outcome, as in `ToolFinished`.
        effect: The tool's effect, once it has started.
        question: The latest that it has waited for.
        started_at: When it started.
        seconds: From its start to its end.
        value: Its result, or the reason that there is none.
        result_seq: The `seq` of the event that holds its result.
        is_background: Whether its model was told "pending". It may then outlast its run.
        retries: How many attempts have failed and were followed by another. `value` has the latest error meanwhile.
        undoes: The path of the write that it undoes, if any.

    Example:
        for one in SessionView().load(await session.events()).calls:
            print(one.tool, one.arguments, one.status)
    """

    tool: str
    arguments: dict[str, Any]
    message_id: str | None = None
    was_requested: bool = True
    status: Literal["pending", "waiting", "running"] | Outcome = "pending"
    effect: Effect | None = None
    question: QuestionView | None = None
    started_at: datetime | None = None
    seconds: float | None = None
    value: Any = None
    result_seq: int = 0
    is_background: bool = False
    retries: int = 0
    undoes: str | None = None


@dataclass(eq=False)
class StepView(ViewItem):
    """A subagent's conversation, or a child workflow such as the node of a graph. Its path is its id.

    Attributes:
        kind: "subagent" or "workflow".
        name: What to call it.
        started_at: When it started.
        task: What a subagent was asked to do.
        title: What a strategy wants shown in place of the task.
        status: "running", "ok", "error" or "cancelled".
        seconds: From its start to its end.
        value: Its result, or the reason that there is none.

    Example:
        if isinstance(change, StepChanged):
            print(change.step.title or change.step.name, change.step.status)
    """

    kind: Literal["subagent", "workflow"]
    name: str
    started_at: datetime
    task: str = ""
    title: str | None = None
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
    """A message has begun, grown or ended.

    A user's message is "queued", and "completed" when the model gets it. Any other is "started" first.

    Its "text" and "reasoning" come as a `delta` at a time, also from a stored journal, and add up to the whole.
    "retracted" takes back the text so far, which is the `delta`. It ends "completed" or, if it failed or was cut short,
    "dropped", after its text has been retracted.

    Attributes:
        what: Which of those changes this is.
        message: The message as it now stands.
        delta: The text that was added or taken back.

    Example:
        if isinstance(change, MessageChanged) and change.what == "text":
            print(change.delta, end="")
    """

    what: Literal["queued", "started", "text", "reasoning", "retracted", "completed", "dropped"]
    message: MessageView
    delta: str = ""


@dataclass(frozen=True, slots=True)
class ToolCallChanged:
    """A tool call has moved on.

    Attributes:
        what: "requested", "edited" (its arguments), "started", "progress" or "finished". Before it finishes, it may be
            "deferred" (it goes on in the background) or "retrying". One that has failed is "reopened" if a resume
            tries it again.
        call: The call as it now stands.
        progress: With "progress", what the tool reported.

    Example:
        if isinstance(change, ToolCallChanged):
            print(change.call.tool, change.what, change.call.status)
    """

    what: Literal["requested", "edited", "started", "progress", "finished", "deferred", "retrying", "reopened"]
    call: ToolCallView
    progress: e.ToolProgress | None = None


@dataclass(frozen=True, slots=True)
class StepChanged:
    """A subagent or a child workflow has started or finished.

    Attributes:
        what: "started" or "finished". One that has failed starts anew if a resume tries it again.
        step: The step as it now stands.

    Example:
        if isinstance(change, StepChanged):
            print(change.step.name, change.what)
    """

    what: Literal["started", "finished"]
    step: StepView


@dataclass(frozen=True, slots=True)
class QuestionChanged:
    """A question was asked, or is no longer open.

    Attributes:
        what: "opened" or "closed".
        view: The question, with its answer once it is closed.
        owner: The call that it is about, or else the nearest call or step above it.

    Example:
        if isinstance(change, QuestionChanged):
            print(change.view.text if change.what == "opened" else change.view.outcome)
    """

    what: Literal["opened", "closed"]
    view: QuestionView
    owner: ToolCallView | StepView | None


@dataclass(frozen=True, slots=True)
class NoticeAdded:
    """Something to mention in passing.

    Attributes:
        kind: "warning", "nudge", "model_error", "fallback", "compaction", "handoff", "fork", "signal", "retry" or
            "undo".
        text: In that order: the warning, which comes only once; what the runtime told the model; the model's error; the
            model that is now tried; how the conversation was compacted; the agent that takes over; or the session that
            this is a fork of. The last three have a sentence: that a wait has ended, that failed steps are tried
            again, or that an undo has begun or ended.
        path: Where it happened.
        owner: The nearest call or step there.

    Example:
        if isinstance(change, NoticeAdded):
            print(f"{change.kind}: {change.text}")
    """

    kind: NoticeKind
    text: str
    path: str
    owner: ToolCallView | StepView | None


@dataclass(frozen=True, slots=True)
class TodoItem:
    """One item of the list that a model keeps with `Todos`.

    Attributes:
        text: What is to be done.
        status: "pending", "doing" or "done".

    Example:
        if isinstance(change, TodosChanged):
            print([todo.text for todo in change.todos if todo.status != "done"])
    """

    text: str
    status: Literal["pending", "doing", "done"]


@dataclass(frozen=True, slots=True)
class TodosChanged:
    """The todo list was written anew.

    Attributes:
        todos: The whole list.
        owner: The call or step that it was written in, if any.

    Example:
        if isinstance(change, TodosChanged):
            for todo in change.todos:
                print(todo.status, todo.text)
    """

    todos: tuple[TodoItem, ...]
    owner: ToolCallView | StepView | None


@dataclass(frozen=True, slots=True)
class RunChanged:
    """A run starts or goes on, is asked to stop, or stops.

    Attributes:
        event: The event that says which.

    Example:
        if isinstance(change, RunChanged):
            print("Working" if change.event.type == "run.started" else "Stopping")
    """

    event: e.RunStarted | e.CancelRequested | e.RunFinished


ViewChange = MessageChanged | ToolCallChanged | StepChanged | QuestionChanged | NoticeAdded | TodosChanged | RunChanged
"""One of the changes that `SessionView.apply` returns. Tell them apart with `match` or `isinstance`."""
