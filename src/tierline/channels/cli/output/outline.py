"""Folds a journal into the tree that `tierline log` shows.

A path is one node however often its run was resumed, and what has not ended stays open.
"""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

from tierline.channels.common.event_summary import describe_answer, reply_notes, summarize_event
from tierline.channels.common.screen import abbreviate, format_call
from tierline.core import events as e
from tierline.core.event_path import EventPath
from tierline.core.messages import Usage
from tierline.orchestration.state.signals import SignalState

OutlineNodeKind = Literal["session", "run", "group", "request", "call", "step", "question", "sleep", "wait", "note"]


@dataclass(eq=False)
class OutlineNode:
    kind: OutlineNodeKind
    label: str
    path: str
    start: datetime
    last: datetime  # Of the latest event at or under it.
    outcome: str | None = None  # None while it is open. A group has none of its own.
    detail: str = ""
    usage: Usage = field(default_factory=Usage)
    children: list["OutlineNode"] = field(default_factory=list)
    working_since: datetime | None = None  # When its model or tool was set to work, in the run's latest attempt.
    asked: e.QuestionAsked | None = None


class SessionOutline:
    def __init__(self) -> None:
        self.root = OutlineNode("session", "", "", e.EPOCH, e.EPOCH)
        self._nodes = {"": self.root}
        self._questions: dict[str, OutlineNode] = {}
        self._open_requests: dict[str, list[OutlineNode]] = {}  # The model requests that have not ended, by turn.
        self._started_calls: list[OutlineNode] = []  # The calls that the run's latest attempt has started.
        self._request_count = 0
        self._goal = ""
        self._signals = SignalState()
        self.run: OutlineNode | None = None  # The latest.
        self.background: dict[str, OutlineNode] = {}  # By path, the open calls that may outlast their run.

    def add(self, event: e.Event) -> None:
        if event.type.startswith(("session.", "run.", "input.", "context.", "cancel.")):
            self._add_session_event(event)
        elif event.type.startswith(("model.", "question.")):
            self._add_request_or_question(event)
        elif event.type.startswith(("wait.", "signal.", "step.", "undo.")):
            self._add_wait_retry_or_undo(event)
        else:
            self._add_call_or_step(event)
        for path in (event.path, *EventPath(event.path).ancestors()):
            if path and (node := self._nodes.get(path)):
                node.last = event.at
                if isinstance(event, e.ModelFinished):
                    node.usage += event.reply.usage

    def _add_session_event(self, event: e.Event) -> None:
        match event:
            case e.SessionCreated():
                self.root.label = f"agent {event.agent}, begun {event.at.astimezone():%Y-%m-%d %H:%M:%S}"
                if event.tenant:
                    self.root.label += f", tenant {event.tenant}"
            case e.RunStarted():
                self._start_run(event)
            case e.RunFinished():
                run = self._node_at(event)
                run.outcome = event.status
                run.detail = abbreviate(event.error or event.output or "")
                self._interrupt("cancelled" if event.status == "cancelled" else "interrupted")
            case e.InputReceived() if not EventPath(event.path).is_root and event.path not in self._nodes:
                self._node_at(event, "step", f"agent {_last_segment(event.path)}: {abbreviate(event.text, 60)}")
            case e.InputReceived() if not event.path and not (self.run and self.run.outcome is None):
                self._goal = self._goal if event.nudge else abbreviate(event.text, 60)
            case e.ContextTainted():
                self._add_note(event, f"untrusted: {summarize_event(event)}")
            case (
                e.SessionForked()
                | e.InputReceived()
                | e.CancelRequested()
                | e.ContextCompacted()
                | e.HandoffRequested()
            ):
                self._add_note(event, f"{event.type} {summarize_event(event)}")

    def _start_run(self, event: e.RunStarted) -> None:
        if known := self._nodes.get(event.path):
            message = f", with the message: {self._goal}" if self._goal else ""
            self._add_note(event, f"resumed ({known.outcome or 'its process had died'}){message}")
            self._interrupt("interrupted")
        elif self.run and self.run.outcome == "waiting":  # This one takes over its background calls.
            self.run.outcome = "replied"
        goal = f"undo run {event.undoes}" if event.undoes else self._goal
        self.run = self._node_at(event, "run", f"run {event.run}: {goal}".rstrip(": "))
        self._goal = ""
        self.run.outcome = None
        self.run.detail = ""
        facts = {"user": event.user, "client": (event.origin or {}).get("client")}
        facts["trace"] = event.trace and event.trace.split("-")[1]
        note = ", ".join(f"{name} {abbreviate(value)}" for name, value in facts.items() if value)
        if note and not any(child.label == note for child in self.run.children):
            self._add_note(event, note)

    def _interrupt(self, outcome: str) -> None:
        """The run's attempt is over, so nothing that it began is at work any more."""
        for requests in self._open_requests.values():
            for request in requests:
                request.outcome = outcome
        self._open_requests.clear()
        for node in self._started_calls:
            node.working_since = None
        self._started_calls.clear()

    def _add_request_or_question(self, event: e.Event) -> None:
        match event:
            case e.ModelStarted():
                self._request_count += 1
                request = self._add_leaf(
                    event, "request", f"request {self._request_count} to {abbreviate(event.model)}"
                )
                request.working_since = event.at
                self._open_requests.setdefault(event.path, []).append(request)
            case e.ModelFinished() if self._open_requests.get(event.path):
                request = self._open_requests[event.path].pop(-1 if event.failure else 0)
                request.outcome = "ok" if event.error is None else "error"
                request.last = event.at
                request.usage = event.reply.usage
                request.detail = abbreviate(event.error or event.reply.text)
                request.children = [
                    OutlineNode("note", note, event.path, event.at, event.at) for note in reply_notes(event.reply)
                ]
            case e.QuestionAsked():
                is_step = event.path not in self._nodes
                node = self._node_at(event, "question") if is_step else self._add_leaf(event, "question", "")
                node.label = f"{event.id} {abbreviate(event.prompt)}"
                node.asked = event
                self._questions[event.id] = node
            case e.QuestionAnswered():
                node = self._questions.pop(event.id)
                if event.withdrawn:
                    node.outcome = "cancelled"
                else:
                    node.outcome = "ok" if event.approve else "denied"
                node.last = event.at
                node.detail = describe_answer(event)

    def _add_wait_retry_or_undo(self, event: e.Event) -> None:
        match event:
            case e.WaitStarted():
                node = self._node_at(event, "wait", f"{_last_segment(event.path)}: wait {summarize_event(event)}")
                node.outcome = None
                if early := self._signals.open(event):
                    node.outcome = "ok"
                    node.detail = f"it had come from {early.actor}: {abbreviate(early.value)}"
            case e.WaitCancelled():
                self._signals.close(event.path)
                self._node_at(event).outcome = "cancelled"
            case e.SignalReceived(path=""):
                self._signals.receive(event)
                self._add_note(event, f"signal {summarize_event(event)}")
            case e.SignalReceived():
                self._signals.receive(event)
                node = self._node_at(event)
                node.outcome = "ok"
                node.detail = f"from {event.actor}: {abbreviate(event.value)}"
            case e.StepReopened():
                node = self._node_at(event, "step", _last_segment(event.path))
                self._add_note(event, f"tried again, after: {node.detail}" if node.detail else "tried again")
                node.outcome = None
                node.detail = ""
            case e.UndoRequested():
                self._add_note(event, f"undo {summarize_event(event)}")
            case e.UndoStarted():
                self._node_at(event, "step", "undo").detail = summarize_event(event)
            case e.UndoFinished():
                node = self._node_at(event)
                node.outcome = "error" if any(item.status in ("failed", "unknown") for item in event.items) else "ok"
                node.detail = summarize_event(event)

    def _add_call_or_step(self, event: e.Event) -> None:
        match event:
            case e.ToolRequested():
                self._node_at(event, "call", _label_with_step_name(event, format_call(event.tool, event.arguments)))
            case e.ToolStarted():
                node = self._node_at(event)
                node.working_since = event.at
                self._started_calls.append(node)
            case e.ToolDeferred():
                self._add_note(event, summarize_event(event))
                self.background[event.path] = self._node_at(event)
            case e.ToolRetrying():
                self._add_note(event, summarize_event(event))
            case e.ToolReconciled():
                self._add_note(event, f"checked: {summarize_event(event)}")
            case e.ToolFinished():
                node = self._node_at(event, "call", abbreviate(event.tool))
                self.background.pop(event.path, None)
                node.outcome = event.outcome
                node.detail = abbreviate(event.value)
            case e.StrategyStarted():
                self._node_at(event, "step", f"workflow {event.name}")
            case e.StrategyFinished():
                self._node_at(event).outcome = "ok"
            case e.NodeStarted():
                self._node_at(event, "step", f"node {abbreviate(event.name)}")
            case e.SleepStarted():
                self._node_at(event, "sleep", f"{_last_segment(event.path)}: sleep {summarize_event(event)}")
            case e.ValueRecorded(name=None) if event.path in self._signals.waits:
                self._signals.close(event.path)
                self._node_at(event).outcome = "timed out"
            case e.ValueRecorded(name=None):
                node = self._node_at(event, "step", _last_segment(event.path))
                node.outcome = "error" if event.failed else "ok"
                node.detail = "" if event.value is None else abbreviate(event.value)

    def _node_at(
        self, event: e.Event, kind: OutlineNodeKind = "group", label: str = "", path: str | None = None
    ) -> OutlineNode:
        path = event.path if path is None else path
        if path not in self._nodes:
            if not label:
                turn = EventPath(path).turn_number
                label = "summary" if turn is None else f"turn {turn}"
            node = self._nodes[path] = OutlineNode(kind, label, path, event.at, event.at)
            self._node_at(event, path=EventPath(path).parent).children.append(node)
        return self._nodes[path]

    def _add_leaf(self, event: e.Event, kind: OutlineNodeKind, label: str) -> OutlineNode:
        parent = self.run if not event.path and self.run and self.run.outcome is None else self._node_at(event)
        node = OutlineNode(kind, label, event.path, event.at, event.at)
        parent.children.append(node)
        return node

    def _add_note(self, event: e.Event, text: str) -> None:
        self._add_leaf(event, "note", text)


def _last_segment(path: str) -> str:
    return abbreviate(EventPath(path).name, 60)


def _label_with_step_name(event: e.Event, label: str) -> str:
    """A workflow names its steps. A model's calls are only numbered."""
    return f"{_last_segment(event.path)}: {label}" if event.actor == e.RUNTIME else label
