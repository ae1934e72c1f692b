"""The plugin that turns one attempt of a run into spans. Events open and end them, and hooks make one current.

A span is current only inside a hook, on the run's own tasks. So none is left attached to a stream's reader.
"""

import os
import time
from collections.abc import Awaitable, Callable
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context as OtelContext
from opentelemetry.trace import Link
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from tierline.core import events as e
from tierline.core.context import Context
from tierline.core.event_path import EventPath
from tierline.core.messages import Reply, Request, ToolCall
from tierline.core.plugin import Plugin
from tierline.governance.telemetry import conventions
from tierline.governance.telemetry.conventions import AGENT, ERROR, OUTCOME, TOOL, truncated_text
from tierline.governance.telemetry.environment import should_capture_content
from tierline.governance.telemetry.protocols import ObservedJournal
from tierline.governance.telemetry.signals import taken_signals
from tierline.governance.telemetry.spans import SpanNode, SpanTree, epoch_nanoseconds

_W3C = TraceContextTextMapPropagator()


class TracingPlugin(Plugin):
    def __init__(self, agent: str, journal: ObservedJournal) -> None:
        self._agent = agent
        self._state = journal.state
        self._capture_content = should_capture_content()
        self._spans = SpanTree(journal, self._capture_content)
        self._root = ""  # The run's path.
        self._start_seq = 0  # Of the last event before this attempt.
        self._tool_start_times: dict[str, int] = {}  # By the call's path.

    def begin(self, run: int) -> str | None:
        """A later attempt is linked to the one before. It joins that one's trace, unless its caller has a span."""
        earlier = _parse_traceparent(self._state.trace if run == self._state.run else None)
        links = [] if earlier is None else [Link(trace.get_current_span(earlier).get_span_context())]
        has_caller = trace.get_current_span().get_span_context().is_valid
        parent = None if has_caller else earlier or _parse_traceparent(os.environ.get("TRACEPARENT"))
        self._root = EventPath.of_run(run)
        self._start_seq = self._state.seq
        root = self._spans.open_root(self._root, self._agent, parent, links)
        carrier: dict[str, str] = {}
        _W3C.inject(carrier, trace.set_span_in_context(root.span))
        return carrier.get("traceparent")

    def end(self) -> None:
        """Only a run whose store has failed has any span open by now."""
        self._spans.close(self._root, time.time_ns(), "failed")

    async def around_run(self, ctx: Context, proceed: Callable[[], Awaitable[Any]]) -> Any:
        return await _run_in_span(self._spans.get_or_open(ctx.path, time.time_ns()), proceed)

    async def around_model(
        self, ctx: Context, request: Request, proceed: Callable[[Request], Awaitable[Reply]]
    ) -> Reply:
        turn = EventPath(ctx.path).turn(self._state.conversation(ctx.path).turns + 1)
        node = self._enter(ctx, turn, time.time_ns())
        reply: Reply = await _run_in_span(node, lambda: proceed(request))
        return reply

    async def around_tool(self, ctx: Context, call: ToolCall, proceed: Callable[[ToolCall], Awaitable[Any]]) -> Any:
        asked = self._state.calls[ctx.path].request  # It may not have been stored yet.
        start = epoch_nanoseconds(asked.at) if asked and asked.seq > self._start_seq else time.time_ns()
        return await _run_in_span(self._enter(ctx, ctx.path, start), lambda: proceed(call))

    def _enter(self, ctx: Context, path: str, start: int) -> SpanNode:
        node = self._spans.get_or_open(path, start)
        node.span.set_attribute(AGENT, ctx.agent)
        self._spans.name_agent(path, ctx.agent)
        return node

    def on_stored_event(self, event: e.Event) -> None:
        spans = self._spans
        path = event.path
        at = epoch_nanoseconds(event.at)
        if self._root not in spans.open or event.seq <= self._start_seq:
            return
        match event:
            case e.RunStarted():
                if event.user:
                    spans.open[path].span.set_attribute("user.id", event.user)
                if workflow := self._state.conversation(path).workflow:  # It goes on, even if it makes no new step.
                    spans.get_or_open(workflow.path, at)
            case e.RunFinished():
                spans.close(path, at, event.status, event.error)
            case e.ModelStarted():
                self._on_model_started(event, at)
            case e.ModelFinished():
                self._on_model_finished(event, at)
            case e.ToolDecided():
                rule = {"tierline.rule": truncated_text(event.rule)} if self._capture_content else {}
                spans.get_or_open(path, at).span.set_attributes({"tierline.verdict": event.verdict, **rule})
            case e.ToolStarted():
                is_retry = self._state.calls[path].retries and path in self._tool_start_times
                self._tool_start_times[path] = self._tool_start_times[path] if is_retry else at
                spans.get_or_open(path, at)
            case e.ToolRetrying():
                error = {"exception.message": truncated_text(event.error)} if self._capture_content else {}
                spans.get_or_open(path, at).span.add_event(event.type, {"tierline.retry": event.retry, **error}, at)
            case e.ToolDeferred():
                spans.get_or_open(path, at)
                spans.move_to_background(path)
            case e.ToolFinished():
                self._on_tool_finished(event, at)
            case e.QuestionAsked():
                attributes = {"tierline.question": event.id, "tierline.cause": event.cause}
                spans.get_or_open(path, at).span.add_event(event.type, attributes, at)
            case e.QuestionAnswered() if node := spans.open.get(path):
                node.span.add_event(event.type, {"tierline.question": event.id, "tierline.approved": event.approve}, at)
                if node.kind != "tool":
                    outcome = "ok" if event.approve else "denied"
                    spans.close(path, at, "cancelled" if event.withdrawn else outcome)
            case (
                e.ToolRequested()
                | e.StrategyStarted()
                | e.NodeStarted()
                | e.SleepStarted()
                | e.WaitStarted()
                | e.UndoStarted()
            ):
                spans.get_or_open(path, at)
            case e.InputReceived() if not EventPath(path).is_root:
                spans.get_or_open(path, at)
            case e.ValueRecorded(name=None) if self._is_wait(path):
                spans.get_or_open(path, at)
                spans.close(path, at, "timeout")
            case e.WaitCancelled():
                spans.close(path, at, "cancelled")
            case e.UndoFinished():
                has_failed = any(item.status in ("failed", "unknown") for item in event.items)
                spans.close(path, at, "error" if has_failed else "ok")
            case e.ValueRecorded(name=None):
                spans.close(path, at, "error" if event.failed else "ok", event.value)
            case e.StrategyFinished():
                spans.close(path, at, "ok")
        for signal in taken_signals(self._state, event):
            spans.get_or_open(signal.path, at).span.set_attribute("tierline.sender", signal.actor)
            spans.close(signal.path, at, "ok")

    def _is_wait(self, path: str) -> bool:
        step = self._state.step_record(path)
        return step is not None and isinstance(step.first, e.WaitStarted)

    def _on_model_started(self, event: e.ModelStarted, at: int) -> None:
        labels = conventions.model_attributes(event.model)
        name = f"chat {labels['gen_ai.request.model']}"
        turn = EventPath(event.path)
        self._spans.get_or_open(event.path, at)
        node = self._spans.open_child(event.path, turn.internal(str(event.seq)), "chat", name, labels, at)
        if self._capture_content and node.span.is_recording():
            node.span.set_attributes(conventions.input_attributes(self._state.conversation(turn.parent).request))

    def _on_model_finished(self, event: e.ModelFinished, at: int) -> None:
        step = self._spans.open.get(event.path)
        reply = event.reply
        attempts = [path for path, node in step.children.items() if node.kind == "chat"] if step else []
        if not attempts:  # An MCP client's call is passed on with no model.
            return
        node = self._spans.open[attempts[0]]
        node.span.set_attributes(conventions.usage_attributes(reply.usage))
        if event.error is None:
            node.span.set_attribute("gen_ai.response.finish_reasons", [conventions.finish_reason(reply)])
            if self._capture_content:
                node.span.set_attributes(conventions.output_attributes(reply))
        for kind, count in (("input", reply.usage.input_tokens), ("output", reply.usage.output_tokens)):
            if count:
                self._spans.histograms.tokens.record(count, node.labels | {"gen_ai.token.type": kind})
        self._spans.close(attempts[0], at, "ok" if event.error is None else "error", event.error)

    def _on_tool_finished(self, event: e.ToolFinished, at: int) -> None:
        node = self._spans.get_or_open(event.path, at)
        call = self._state.calls[event.path]
        attributes = {
            "gen_ai.tool.type": "function",
            "tierline.effect": call.effect,
            "tierline.approved": call.answer.approve if call.answer else None,
            "tierline.retries": call.retries or None,
        }
        if self._capture_content:
            attributes["gen_ai.tool.call.arguments"] = truncated_text(call.arguments)
            attributes["gen_ai.tool.call.result"] = truncated_text(event.value)
        node.span.set_attributes({name: value for name, value in attributes.items() if value is not None})
        start = self._tool_start_times.pop(event.path, node.start if call.effect else at)
        labels = node.labels | {OUTCOME: event.outcome}
        if not call.decision:  # The model may have made the name up.
            labels[TOOL] = "_OTHER"
        if event.outcome in ("error", "unknown"):
            labels[ERROR] = event.outcome
        self._spans.histograms.tool.record(max(0, at - start) / 1e9, labels)
        self._spans.close(event.path, at, event.outcome, event.value)


async def _run_in_span(node: SpanNode, work: Callable[[], Awaitable[Any]]) -> Any:
    """An exception is not recorded from here: it has not been redacted, and a pause arrives as one."""
    with trace.use_span(node.span, record_exception=False, set_status_on_exception=False):
        return await work()


def _parse_traceparent(traceparent: str | None) -> OtelContext | None:
    found = _W3C.extract({"traceparent": traceparent or ""})
    return found if trace.get_current_span(found).get_span_context().is_valid else None
