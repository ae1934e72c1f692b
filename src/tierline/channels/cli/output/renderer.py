"""Prints a run's events as they happen, and a summary at its end. It knows only what the events say."""

import re
from collections import Counter
from collections.abc import Sequence
from datetime import datetime

from tierline.capabilities.builtin import todos as meta
from tierline.channels.common.event_summary import server_tool_notes
from tierline.channels.common.format import exceeded_limit as exceeded_limit
from tierline.channels.common.format import format_count, format_duration, format_tokens
from tierline.channels.common.screen import ConsoleScreen, abbreviate, format_call
from tierline.core import events as e
from tierline.core.results import Result

_STATUS_STYLES = {"completed": "green", "waiting": "yellow", "limit": "yellow"}
# What does not match is a strategy's worker or a summary, whose words are no part of the answer.
_ANSWER_PATH = re.compile(r"[^/]*$|[^/]*/turn\d+($|/call)")
_TODO_MARKS = {"pending": ("[ ]", ""), "doing": ("[>]", "bold"), "done": ("[x]", "dim")}


class CLIRenderer:
    def __init__(self, screen: ConsoleScreen, *, stream_answer: bool) -> None:
        self._screen = screen
        self._stream_answer = stream_answer
        self._started: dict[str, datetime] = {}
        self._trying: dict[str, str] = {}  # The model last tried for each step that has no reply yet.
        self._warned: set[str] = set()
        self._todos: list[object] = []
        self.streamed: list[str] = []  # The root agent's latest words, which are as a rule its answer.
        self._paused: list[str] = []  # Those of a reply that the provider has yet to finish.

    def show(self, event: e.Event) -> None:
        screen = self._screen
        indent = "  " * (event.path.count("/call") + (not _ANSWER_PATH.match(event.path)))
        match event:
            case e.ModelStarted():
                if self._trying.get(event.path, event.model) != event.model:
                    screen.line((f"{indent}falling back to {event.model}", "yellow"))
                self._trying[event.path], self.streamed = event.model, [*self._paused]
                screen.hint("thinking…")
            case e.TextDelta() if indent:
                screen.aside(event.path, f"{indent}{event.agent}: ", event.text)
            case e.TextDelta() if self._stream_answer:
                screen.answer(event.text)
                self.streamed.append(event.text)
            case e.ReasoningDelta():
                screen.aside(f"{event.path} thinks", f"{indent}thinking: ", event.text)
            case e.TextReset():
                self.streamed = [*self._paused]
                screen.line((f"{indent}(the text above is taken back)", "dim"))
            case e.ModelFinished(error=str(error)):
                screen.line((f"{indent}✗ model ", "red"), (abbreviate(error, 200), "dim"))
            case e.ModelFinished():
                if not indent:
                    self._paused = [*self.streamed] if event.reply.stop == "pause" else []
                if indent or not self._paused:
                    screen.end_line()
                for note in server_tool_notes(event.reply):
                    screen.line((f"{indent}{note}", "dim"))
                self._trying.pop(event.path, None)
                self._warn(*event.reply.warnings)
            case e.InputReceived(nudge=True):
                screen.line((f"{indent}! told the model: {abbreviate(event.text[1:-1], 200)}", "yellow"))
            case e.ToolRequested():
                screen.line(indent[2:], ("→ ", "cyan"), format_call(event.tool, event.arguments))
            case e.ToolProgress():
                count = f" {event.done:g}/{event.total:g}" if event.done is not None and event.total else ""
                screen.hint(f"{indent}{abbreviate(event.text, 60)}{count}")
            case e.WarningIssued():
                self._warn(event.text)
            case e.NodeStarted():
                screen.line(indent[2:], ("◆ ", "cyan"), abbreviate(event.name))
            case e.ContextCompacted(how="shrink" | "summary" | "list"):
                screen.line((f"{indent}(the conversation was shortened to fit the model)", "dim"))
            case e.HandoffRequested():
                screen.line((f"{indent[2:]}⇒ {event.agent} takes over", "cyan"))
            case e.ValueRecorded(name=meta.TODOS, value=[*todos]):
                for todo in todos:
                    if todo not in self._todos:  # Only what is new, as a list changes with each of its items.
                        self._todo(todo, indent)
                self._todos = todos
            case e.ToolStarted():
                self._started[event.path] = event.at
            case e.ToolFinished():
                self._finished(event, indent[2:])

    def _warn(self, *texts: str) -> None:
        """Each once, although a run meets the same trouble again after every question."""
        for text in texts:
            if text not in self._warned:
                self._warned.add(text)
                self._screen.problem("warning", text)

    def _todo(self, todo: object, indent: str) -> None:
        match todo:
            case {"text": text, "status": str(status)} if status in _TODO_MARKS:
                mark, style = _TODO_MARKS[status]
                self._screen.line((f"{indent}{mark} {abbreviate(text)}", style))

    def _finished(self, event: e.ToolFinished, indent: str) -> None:
        start = self._started.pop(event.path, None)
        took = f" ({format_duration((event.at - start).total_seconds())})" if start else ""
        ok = event.outcome == "ok"
        mark = ("✓ ", "green") if ok else ("✗ ", "red")
        self._screen.line(
            indent, mark, abbreviate(event.tool), took, (f"  {abbreviate(event.value, 100 if ok else 300)}", "dim")
        )


def print_run_summary(screen: ConsoleScreen, result: Result, events: Sequence[e.Event]) -> None:
    """One line for the whole run, also the parts of it that earlier processes did."""
    run = next((event.path for event in reversed(events) if isinstance(event, e.RunStarted)), "")
    own = [event for event in events if event.path.startswith(f"{run}/")]
    used = Counter({event.path: event.tool for event in own if isinstance(event, e.ToolStarted)}.values())
    errors = sum(isinstance(event, e.ToolFinished) and event.outcome != "ok" for event in own)
    errors += sum(isinstance(event, e.ModelFinished) and event.error is not None for event in own)
    tools = ", ".join(f"{name} ({count})" if count > 1 else name for name, count in used.items()) or "none"
    facts = [
        format_count(result.steps, "step"),
        format_count(errors, "error"),
        f"tools: {tools}",
        f"tokens: {format_tokens(result.usage)}",
        *([f"${result.usage.usd:.4f}"] if result.usage.usd else []),
        f"session {result.session}",
    ]
    status = (result.status, f"bold {_STATUS_STYLES.get(result.status, 'red')}")
    screen.line(status, ("".join(f" · {fact}" for fact in facts), "dim"))
