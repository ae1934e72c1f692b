"""The open spans of one attempt, by path. A span's parent is the span at the path above, whichever task runs.

Any path can be opened from the state alone, so a resumed run gets back the spans above the place where it continues.
"""

import re
import time
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

from opentelemetry import metrics, trace
from opentelemetry.context import Context
from opentelemetry.trace import Link, Span, SpanKind, StatusCode

from tierline.core import events as e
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
_TURN = re.compile(r"turn(\d+)")


@dataclass(eq=False)
class SpanNode:
    kind: SpanNodeKind
    span: Span
    start: int
    labels: SpanAttributes = field(default_factory=dict)  # For its metrics.
    children: dict[str, "SpanNode"] = field(default_factory=dict)  # The open ones.
    last: int = 0  # When the last of its children ended, and how.
    outcome: str = "ok"
    named: bool = False


class SpanTree:
    def __init__(self, journal: ObservedJournal, content: bool) -> None:
        self._state = journal.state
        self._redact = journal.redactor.redact
        self._content = content
        self._tracer = trace.get_tracer("tierline", VERSION)
        self.meters = get_histograms(metrics.get_meter_provider())
        self.open: dict[str, SpanNode] = {}

    def root(self, path: str, agent: str, parent: Context | None, links: list[Link]) -> SpanNode:
        labels = {OPERATION: "invoke_agent", AGENT: agent}
        node = self._start(path, "agent", f"invoke_agent {agent}", labels, time.time_ns(), parent, links)
        node.named = True
        return node

    def at(self, path: str, start: int) -> SpanNode:
        """The span at a path, which begins at `start` if it is not open yet."""
        if path in self.open:
            return self.open[path]
        above = path.rpartition("/")[0]
        parent = self.at(above, start)
        for other, sibling in list(parent.children.items()):
            if sibling.kind == "step":  # Only now is it certain that nothing more belongs to it.
                self.close(other, start, "ok")
        node = self.under(parent, path, *self._describe(path, parent), start)
        if parent.kind == "step" and node.kind == "tool":
            made = self._state.conversation(above.rpartition("/")[0]).calls.get(path)
            node.span.set_attributes({"gen_ai.tool.call.id": made.id[:200]} if made else {})
        return node

    def under(
        self, parent: SpanNode, path: str, kind: SpanNodeKind, name: str, labels: SpanAttributes, start: int
    ) -> SpanNode:
        within = trace.set_span_in_context(parent.span)
        node = parent.children[path] = self._start(path, kind, name, labels, max(start, parent.start), within, [])
        return node

    def close(self, path: str, end: int, outcome: str, reason: object = None) -> None:
        """Whatever is still open under it ends with it: as waiting if the run can go on, and else as cut short."""
        if not (node := self.open.get(path)):
            return
        if node.kind == "step" and not node.children:
            end = node.last or end
            outcome = node.outcome
        for child in list(node.children):
            self.close(child, end, outcome if outcome in ("waiting", "limit", *_FAILURES) else "cancelled")
        del self.open[path]
        end = max(end, node.start, node.last)
        if parent := self.open.get(path.rpartition("/")[0]):
            del parent.children[path]
            parent.last = max(parent.last, end)
            if node.kind == "chat":
                parent.outcome = outcome
        failure = {ERROR: outcome} if outcome in _FAILURES else {}
        node.span.set_attributes({OUTCOME: outcome, **failure})
        if failure:  # The words of an error quote arguments, results and prompts.
            node.span.set_status(StatusCode.ERROR, truncated_text(reason) if reason and self._content else None)
        self._measure(path, node, (end - node.start) / 1e9, outcome, node.labels | failure)
        node.span.end(end)

    def name_agent(self, path: str, agent: str) -> None:
        """A subagent's name is not in the journal. It is learnt from the first thing that it does."""
        while self.open[path].kind != "agent":
            path = path.rpartition("/")[0]
        if not (node := self.open[path]).named:
            node.named = True
            node.labels[AGENT] = agent
            node.span.update_name(f"invoke_agent {agent}")
            node.span.set_attribute(AGENT, agent)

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
        place = self._redact(path.rpartition("/")[0] if kind == "chat" else path)
        attributes = labels | {"gen_ai.conversation.id": self._state.session, "tierline.path": place}
        sort = SpanKind.CLIENT if kind == "chat" else SpanKind.INTERNAL
        span = self._tracer.start_span(name, parent, sort, attributes, links, start)
        node = self.open[path] = SpanNode(kind, span, start, labels)
        return node

    def _describe(self, path: str, parent: SpanNode) -> tuple[SpanNodeKind, str, SpanAttributes]:
        above, _, key = path.rpartition("/")
        if call := self._state.calls.get(path):
            return "tool", f"execute_tool {call.tool[:64]}", {OPERATION: "execute_tool", TOOL: call.tool[:64]}
        if parent.kind == "agent":
            if (task := self._state.conversation(above).workflow) and task.path == path:
                labels = {OPERATION: "invoke_workflow", "gen_ai.workflow.name": task.name}
                return "other", f"invoke_workflow {task.name}", labels
            turn = _TURN.fullmatch(key)
            return ("step", "step", {"tierline.step": int(turn[1])}) if turn else ("step", "compact", {})
        match made.first if (made := self._state.step_record(path)) else None:
            case e.InputReceived():
                return "agent", "invoke_agent", {OPERATION: "invoke_agent"}
            case e.NodeStarted(name=name):
                return "other", f"node {name}", {}
            case first:
                return "other", "sleep" if isinstance(first, e.SleepStarted) else "ask", {}

    def _measure(self, path: str, node: SpanNode, seconds: float, outcome: str, labels: SpanAttributes) -> None:
        if node.kind == "chat":
            self.meters.model.record(seconds, labels)
        elif node.kind == "agent":
            self.meters.agent.record(seconds, labels | {OUTCOME: outcome})
            node.span.set_attribute("tierline.rounds", rounds := self._state.conversation(path).turns)
            if outcome != "waiting":
                self.meters.rounds.record(rounds, labels | {OUTCOME: outcome})


def epoch_nanoseconds(moment: datetime) -> int:
    return (moment - e.EPOCH) // MICROSECOND * 1000
