"""The open spans of one attempt, by path. A span's parent is the span at the path above, whichever task runs.

Any path can be opened from the state alone, so a resumed run gets back the spans above the place where it continues.
A background call outlasts its turn, and perhaps its run, so it ends with the agent's span instead.
"""

import time
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

from opentelemetry import metrics, trace
from opentelemetry.context import Context
from opentelemetry.trace import Link, Span, SpanKind, StatusCode

from tierline.core import events as e
from tierline.core.event_path import EventPath
from tierline.core.records import MICROSECOND
from tierline.governance.telemetry.conventions import (
    AGENT,
    ERROR,
    OPERATION,
    OUTCOME,
    TOOL,
    SpanAttributes,
    truncated_text,
)
from tierline.governance.telemetry.metrics import VERSION, get_histograms
from tierline.governance.telemetry.protocols import ObservedJournal

SpanNodeKind = Literal["agent", "step", "chat", "tool", "other"]
_FAILURES = ("error", "unknown", "failed")  # A pause, a denial and a cancellation are the runtime doing its job.


@dataclass(eq=False)
class SpanNode:
    kind: SpanNodeKind
    span: Span
    start: int
    labels: SpanAttributes = field(default_factory=dict)  # For its metrics.
    owner: str = ""  # The path of the span that it cannot outlast.
    children: dict[str, "SpanNode"] = field(default_factory=dict)  # The open ones.
    last_child_end: int = 0
    outcome: str = "ok"  # Of its last model request.
    has_agent_name: bool = False


class SpanTree:
    def __init__(self, journal: ObservedJournal, capture_content: bool) -> None:
        self._state = journal.state
        self._redact = journal.redactor.redact
        self._capture_content = capture_content
        self._tracer = trace.get_tracer("tierline", VERSION)
        self.histograms = get_histograms(metrics.get_meter_provider())
        self.open: dict[str, SpanNode] = {}
        self._root = ""

    def open_root(self, path: str, agent: str, parent: Context | None, links: list[Link]) -> SpanNode:
        labels = {OPERATION: "invoke_agent", AGENT: agent}
        node = self._start(path, "agent", f"invoke_agent {agent}", labels, time.time_ns(), parent, links)
        node.has_agent_name = True
        self._root = path
        return node

    def get_or_open(self, path: str, start: int) -> SpanNode:
        """The span at a path, which begins at `start` if it is not open yet."""
        if path in self.open or EventPath(path).is_root:
            return self.open[self._span_path(path)]
        above = EventPath(path).parent
        is_background = (made := self._state.calls.get(path)) is not None and made.is_deferred
        if is_background and above not in self.open:
            above = self._span_path(EventPath(above).parent)
        parent = self.get_or_open(above, start)
        for other, sibling in list(parent.children.items()):
            if sibling.kind == "step" and not is_background:  # Only now is it certain that nothing more belongs to it.
                self.close(other, start, "ok")
        node = self.open_child(above, path, *self._describe(path, parent), start)
        if made and made.request and made.request.undoes:
            node.span.set_attribute("tierline.undoes", made.request.undoes)
        if is_background:
            self.move_to_background(path)
        if parent.kind == "step" and node.kind == "tool":
            call = self._state.conversation(EventPath(path).calling_conversation).calls.get(path)
            if call:
                node.span.set_attribute("gen_ai.tool.call.id", call.id[:200])
        return node

    def open_child(
        self, above: str, path: str, kind: SpanNodeKind, name: str, labels: SpanAttributes, start: int
    ) -> SpanNode:
        parent = self.open[above]
        context = trace.set_span_in_context(parent.span)
        node = parent.children[path] = self._start(path, kind, name, labels, max(start, parent.start), context, [])
        node.owner = above
        return node

    def move_to_background(self, path: str) -> None:
        node = self.open[path]
        del self.open[node.owner].children[path]
        node.owner = self._span_path(EventPath(path).calling_conversation)
        self.open[node.owner].children[path] = node
        node.span.set_attribute("tierline.background", True)

    def close(self, path: str, end: int, outcome: str, reason: object = None) -> None:
        """Whatever is still open under it ends with it: as waiting if the run can go on, and else as cut short."""
        if not (node := self.open.get(path)):
            return
        if node.kind == "step" and not node.children:
            end = node.last_child_end or end
            outcome = node.outcome
        for child in list(node.children):
            self.close(child, end, outcome if outcome in ("waiting", "limit", *_FAILURES) else "cancelled")
        del self.open[path]
        end = max(end, node.start, node.last_child_end)
        if parent := self.open.get(node.owner):
            del parent.children[path]
            parent.last_child_end = max(parent.last_child_end, end)
            if node.kind == "chat":
                parent.outcome = outcome
        failure = {ERROR: outcome} if outcome in _FAILURES else {}
        node.span.set_attributes({OUTCOME: outcome, **failure})
        if failure:  # The words of an error quote arguments, results and prompts.
            node.span.set_status(StatusCode.ERROR, truncated_text(reason) if reason and self._capture_content else None)
        self._record_metrics(path, node, (end - node.start) / 1e9, outcome, node.labels | failure)
        node.span.end(end)

    def name_agent(self, path: str, agent: str) -> None:
        """A subagent's name is not in the journal. It is learnt from the first thing that it does."""
        while self.open[path].kind != "agent":
            path = self.open[path].owner
        if not (node := self.open[path]).has_agent_name:
            node.has_agent_name = True
            node.labels[AGENT] = agent
            node.span.update_name(f"invoke_agent {agent}")
            node.span.set_attribute(AGENT, agent)

    def _span_path(self, path: str) -> str:
        """This attempt's span stands for the root conversation, whichever run a path names."""
        return self._root if EventPath(path).is_root else path

    def _start(
        self,
        path: str,
        kind: SpanNodeKind,
        name: str,
        labels: SpanAttributes,
        start: int,
        parent: Context | None,
        links: list[Link],
    ) -> SpanNode:
        shown_path = self._redact(EventPath(path).parent if kind == "chat" else path)
        attributes = labels | {"gen_ai.conversation.id": self._state.session, "tierline.path": shown_path}
        span_kind = SpanKind.CLIENT if kind == "chat" else SpanKind.INTERNAL
        span = self._tracer.start_span(name, parent, span_kind, attributes, links, start)
        node = self.open[path] = SpanNode(kind, span, start, labels)
        return node

    def _describe(self, path: str, parent: SpanNode) -> tuple[SpanNodeKind, str, SpanAttributes]:
        if call := self._state.calls.get(path):
            return "tool", f"execute_tool {call.tool[:64]}", {OPERATION: "execute_tool", TOOL: call.tool[:64]}
        if any(undo.start.path == path for undo in self._state.undos.get(EventPath(path).parent, ())):
            return "other", "undo", {}
        if parent.kind == "agent":
            if (workflow := self._state.conversation(EventPath(path).parent).workflow) and workflow.path == path:
                labels = {OPERATION: "invoke_workflow", "gen_ai.workflow.name": workflow.name}
                return "other", f"invoke_workflow {workflow.name}", labels
            if (turn := EventPath(path).turn_number) is not None:
                return "step", "step", {"tierline.step": turn}
            return "step", "compact", {}
        record = self._state.step_record(path)
        match record.first if record else None:
            case e.InputReceived():
                return "agent", "invoke_agent", {OPERATION: "invoke_agent"}
            case e.NodeStarted(name=name):
                return "other", f"node {name}", {}
            case e.SleepStarted():
                return "other", "sleep", {}
            case e.WaitStarted(name=name):
                return "other", "wait", {"tierline.signal": name}
            case _:
                return "other", "ask", {}

    def _record_metrics(self, path: str, node: SpanNode, seconds: float, outcome: str, labels: SpanAttributes) -> None:
        if node.kind == "chat":
            self.histograms.model.record(seconds, labels)
        elif node.kind == "agent":
            self.histograms.agent.record(seconds, labels | {OUTCOME: outcome})
            rounds = self._state.conversation(path).turns
            node.span.set_attribute("tierline.rounds", rounds)
            if outcome != "waiting":
                self.histograms.rounds.record(rounds, labels | {OUTCOME: outcome})


def epoch_nanoseconds(moment: datetime) -> int:
    return (moment - e.EPOCH) // MICROSECOND * 1000
