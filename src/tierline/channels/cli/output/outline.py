"""Folds a journal into the tree that `tierline log` shows.

A path is one node however often its run was resumed, and what has not ended stays open.
"""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

from tierline.channels.common.event_summary import reply_notes, summarize_event
from tierline.channels.common.screen import abbreviate, format_call
from tierline.core import events as e
from tierline.core.messages import Usage

OutlineNodeKind = Literal["session", "run", "group", "request", "call", "step", "question", "sleep", "note"]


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
    working: datetime | None = None  # Since when its model or tool has been at work, in the latest stretch.
    asked: e.QuestionAsked | None = None


class SessionOutline:
    def __init__(self) -> None:
        self.root = OutlineNode("session", "", "", e.EPOCH, e.EPOCH)
        self._nodes = {"": self.root}
        self._questions: dict[str, OutlineNode] = {}
        self._attempts: dict[str, list[OutlineNode]] = {}  # Those that have not ended, by their turn.
        self._busy: list[OutlineNode] = []  # The calls that this stretch has started.
        self._requests = 0
        self._goal = ""
        self.run: OutlineNode | None = None  # The latest.

    def add(self, event: e.Event) -> None:
        if event.type.startswith(("session.", "run.", "input.", "context.", "cancel.")):
            self._add_frame(event)
        elif event.type.startswith(("model.", "question.")):
            self._add_exchange(event)
        else:
            self._add_work(event)
        path = event.path
        while path:
            if node := self._nodes.get(path):
                node.last = event.at
                node.usage += event.reply.usage if isinstance(event, e.ModelFinished) else Usage()
            path = path.rpartition("/")[0]

    def _add_frame(self, event: e.Event) -> None:
        match event:
            case e.SessionCreated():
                self.root.label = f"agent {event.agent}, begun {event.at.astimezone():%Y-%m-%d %H:%M:%S}"
            case e.RunStarted():
                self._start(event)
            case e.RunFinished():
                run = self._at(event)
                run.outcome = event.status
                run.detail = abbreviate(event.error or event.output or "")
                self._interrupt("cancelled" if event.status == "cancelled" else "interrupted")
            case e.InputReceived() if "/" in event.path and event.path not in self._nodes:
                self._at(event, "step", f"agent {_last_segment(event.path)}: {abbreviate(event.text, 60)}")
            case e.InputReceived() if not event.path and not (self.run and self.run.outcome is None):
                self._goal = abbreviate(event.text, 60)
            case e.ContextTainted():
                self._note(event, f"untrusted: {summarize_event(event)}")
            case (
                e.SessionForked()
                | e.InputReceived()
                | e.CancelRequested()
                | e.ContextCompacted()
                | e.HandoffRequested()
            ):
                self._note(event, f"{event.type} {summarize_event(event)}")

    def _start(self, event: e.RunStarted) -> None:
        if known := self._nodes.get(event.path):
            message = f", with the message: {self._goal}" if self._goal else ""
            self._note(event, f"resumed ({known.outcome or 'its process had died'}){message}")
            self._interrupt("interrupted")
        self.run = self._at(event, "run", f"run {event.run}: {self._goal}".rstrip(": "))
        self._goal = ""
        self.run.outcome = None
        self.run.detail = ""
        facts = {"user": event.user, "client": (event.origin or {}).get("client")}
        facts["trace"] = event.trace and event.trace.split("-")[1]
        said = ", ".join(f"{name} {abbreviate(value)}" for name, value in facts.items() if value)
        if said and not any(child.label == said for child in self.run.children):
            self._note(event, said)

    def _interrupt(self, outcome: str) -> None:
        """The stretch is over, so nothing that it began is at work any more."""
        for attempt in (attempt for attempts in self._attempts.values() for attempt in attempts):
            attempt.outcome = outcome
        self._attempts.clear()
        for node in self._busy:
            node.working = None
        self._busy.clear()

    def _add_exchange(self, event: e.Event) -> None:
        match event:
            case e.ModelStarted():
                self._requests += 1
                attempt = self._leaf(event, "request", f"request {self._requests} to {abbreviate(event.model)}")
                attempt.working = event.at
                self._attempts.setdefault(event.path, []).append(attempt)
            case e.ModelFinished() if self._attempts.get(event.path):
                attempt = self._attempts[event.path].pop(-1 if event.failure else 0)
                attempt.outcome = "ok" if event.error is None else "error"
                attempt.last = event.at
                attempt.usage = event.reply.usage
                attempt.detail = abbreviate(event.error or event.reply.text)
                attempt.children = [
                    OutlineNode("note", note, event.path, event.at, event.at) for note in reply_notes(event.reply)
                ]
            case e.QuestionAsked():
                is_step = event.path not in self._nodes
                node = self._at(event, "question") if is_step else self._leaf(event, "question", "")
                node.label = f"{event.id} {abbreviate(event.prompt)}"
                node.asked = event
                self._questions[event.id] = node
            case e.QuestionAnswered():
                node = self._questions.pop(event.id)
                node.outcome = "cancelled" if event.withdrawn else "ok" if event.approve else "denied"
                node.last = event.at
                node.detail = summarize_event(event).removeprefix(f"{event.id} ")

    def _add_work(self, event: e.Event) -> None:
        match event:
            case e.ToolRequested():
                self._at(event, "call", _label_with_step_name(event, format_call(event.tool, event.arguments)))
            case e.ToolStarted():
                self._busy.append(node := self._at(event))
                node.working = event.at
            case e.ToolReconciled():
                self._note(event, f"checked: {summarize_event(event)}")
            case e.ToolFinished():
                node = self._at(event, "call", abbreviate(event.tool))
                node.outcome = event.outcome
                node.detail = abbreviate(event.value)
            case e.StrategyStarted():
                self._at(event, "step", f"workflow {event.name}")
            case e.StrategyFinished():
                self._at(event).outcome = "ok"
            case e.NodeStarted():
                self._at(event, "step", f"node {abbreviate(event.name)}")
            case e.SleepStarted():
                self._at(event, "sleep", f"{_last_segment(event.path)}: sleep {summarize_event(event)}")
            case e.ValueRecorded(name=None):
                node = self._at(event, "step", _last_segment(event.path))
                node.outcome = "error" if event.failed else "ok"
                node.detail = "" if event.value is None else abbreviate(event.value)

    def _at(
        self, event: e.Event, kind: OutlineNodeKind = "group", label: str = "", path: str | None = None
    ) -> OutlineNode:
        path = event.path if path is None else path
        if path not in self._nodes:
            key = _last_segment(path)
            label = label or (f"turn {key[4:]}" if key.startswith("turn") else "summary")
            node = self._nodes[path] = OutlineNode(kind, label, path, event.at, event.at)
            self._at(event, path=path.rpartition("/")[0]).children.append(node)
        return self._nodes[path]

    def _leaf(self, event: e.Event, kind: OutlineNodeKind, label: str) -> OutlineNode:
        parent = self.run if not event.path and self.run and self.run.outcome is None else self._at(event)
        parent.children.append(node := OutlineNode(kind, label, event.path, event.at, event.at))
        return node

    def _note(self, event: e.Event, text: str) -> None:
        self._leaf(event, "note", text)


def _last_segment(path: str) -> str:
    return abbreviate(path.rpartition("/")[2], 60)


def _label_with_step_name(event: e.Event, label: str) -> str:
    """A workflow names its steps. A model's calls are only numbered."""
    return f"{_last_segment(event.path)}: {label}" if event.actor == e.RUNTIME else label
