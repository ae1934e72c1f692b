"""Shows a run as it happens, and sums it up. It knows only what the events say."""

import re
from collections import Counter
from collections.abc import Sequence
from datetime import datetime

from tierline.capabilities import meta
from tierline.channels.cli.gist import server_tool_notes
from tierline.channels.cli.screen import Screen, brief, signature
from tierline.channels.cli.wording import counted, duration, tokens
from tierline.core import events as e
from tierline.core.results import Result

_STYLES = {"completed": "green", "waiting": "yellow", "limit": "yellow"}
# What does not match is a strategy's worker or a summary, whose words are no part of the answer.
_OWN_TURN = re.compile(r"[^/]*$|[^/]*/turn\d+($|/call)")
_TODO_MARKS = {"pending": ("[ ]", ""), "doing": ("[>]", "bold"), "done": ("[x]", "dim")}


class Progress:
    def __init__(self, screen: Screen, *, stream_answer: bool) -> None:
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
        indent = "  " * (event.path.count("/call") + (not _OWN_TURN.match(event.path)))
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
                screen.line((f"{indent}✗ model ", "red"), (brief(error, 200), "dim"))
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
                screen.line((f"{indent}! told the model: {brief(event.text[1:-1], 200)}", "yellow"))
            case e.ToolRequested():
                screen.line(indent[2:], ("→ ", "cyan"), signature(event.tool, event.arguments))
            case e.ToolProgress():
                count = f" {event.done:g}/{event.total:g}" if event.done is not None and event.total else ""
                screen.hint(f"{indent}{brief(event.text, 60)}{count}")
            case e.Warned():
                self._warn(event.text)
            case e.PartStarted():
                screen.line(indent[2:], ("◆ ", "cyan"), brief(event.name))
            case e.ContextCompacted(how="shrink" | "summary" | "list"):
                screen.line((f"{indent}(the conversation was shortened to fit the model)", "dim"))
            case e.ContextHanded():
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
                self._screen.line((f"{indent}{mark} {brief(text)}", style))

    def _finished(self, event: e.ToolFinished, indent: str) -> None:
        start = self._started.pop(event.path, None)
        took = f" ({duration((event.at - start).total_seconds())})" if start else ""
        ok = event.outcome == "ok"
        mark = ("✓ ", "green") if ok else ("✗ ", "red")
        self._screen.line(indent, mark, brief(event.tool), took, (f"  {brief(event.value, 100 if ok else 300)}", "dim"))


def sum_up(screen: Screen, result: Result, events: Sequence[e.Event]) -> None:
    """One line for the whole run, also the parts of it that earlier processes did."""
    run = next((event.path for event in reversed(events) if isinstance(event, e.RunStarted)), "")
    own = [event for event in events if event.path.startswith(f"{run}/")]
    used = Counter({event.path: event.tool for event in own if isinstance(event, e.ToolStarted)}.values())
    errors = sum(isinstance(event, e.ToolFinished) and event.outcome != "ok" for event in own)
    errors += sum(isinstance(event, e.ModelFinished) and event.error is not None for event in own)
    tools = ", ".join(f"{name} ({count})" if count > 1 else name for name, count in used.items()) or "none"
    facts = [
        counted(result.steps, "step"),
        counted(errors, "error"),
        f"tools: {tools}",
        f"tokens: {tokens(result.usage)}",
        *([f"${result.usage.usd:.4f}"] if result.usage.usd else []),
        f"session {result.session}",
    ]
    status = (result.status, f"bold {_STYLES.get(result.status, 'red')}")
    screen.line(status, ("".join(f" · {fact}" for fact in facts), "dim"))


def limit_met(result: Result) -> str | None:
    """The limit that stopped a run, if a flag of that name can raise it."""
    return result.cause if result.cause in ("steps", "tokens", "usd", "seconds") else None
