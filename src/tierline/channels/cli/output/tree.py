"""Draws a session's outline as a tree. What has not ended says why and for how long, to explain a stuck run."""

from dataclasses import dataclass
from datetime import datetime

from tierline.channels.cli.output.outline import OutlineNode, SessionOutline
from tierline.channels.common.access_warning import access_warning
from tierline.channels.common.format import format_duration, format_tokens
from tierline.channels.common.screen import ConsoleScreen, StyledPart, abbreviate
from tierline.core.event_path import EventPath
from tierline.orchestration.state.session_state import to_question

_LABEL_STYLES = {"run": "bold", "call": "cyan", "note": "dim"}
_WAITS = ("question", "wait")
_OUTCOME_STYLES = {
    "ok": "green",
    "completed": "green",
    "replied": "green",
    "error": "red",
    "failed": "red",
    "unknown": "red",
}


@dataclass(frozen=True)
class OutlineRenderer:
    outline: SessionOutline
    held: bool  # Whether a live process has the session.
    now: datetime

    def draw(self, screen: ConsoleScreen) -> None:
        screen.row((self.outline.root.label, "bold"))
        for node in self.outline.root.children:
            self._draw(screen, node, "", "")
        run = self.outline.run
        if not run or (run.outcome in ("completed", "cancelled") and not self.outline.background):
            return
        earlier = [call for call in self.outline.background.values() if EventPath(call.path).run != run.path]
        open_nodes = earlier if run.outcome == "cancelled" else [*earlier, run]
        leaves = list(dict.fromkeys(leaf for node in open_nodes for leaf in _open_leaves(node)))
        quiet = f"The last event was {self._since(run.last)} ago."
        if leaves or not run.outcome:
            screen.row("")
        if self._died:
            screen.row((f"Its process died. {quiet}", "bold red"))
        elif not (leaves or run.outcome):  # As before a retry, or while a server starts.
            screen.row((f"Running, between steps. {quiet}", "bold yellow"))
        for node in leaves:
            screen.row((f"{self._state(node).capitalize()}: ", "bold yellow"), node.label, (f" at {node.path}", "dim"))
            if node.asked and (warning := access_warning(to_question(node.asked))):
                screen.row((f"  {warning}", "yellow"))

    @property
    def _died(self) -> bool:
        return bool(self.outline.run and self.outline.run.outcome is None and not self.held)

    def _draw(self, screen: ConsoleScreen, node: OutlineNode, prefix: str, child_prefix: str) -> None:
        parts: list[StyledPart] = [(prefix, "dim"), (node.label, _LABEL_STYLES.get(node.kind, ""))]
        if node.outcome:
            parts.append((f"  {node.outcome}", _OUTCOME_STYLES.get(node.outcome, "yellow")))
        elif node.kind not in ("group", "note"):
            parts.append((f"  {self._state(node)}", "yellow"))
        facts = [_format_elapsed((node.last - node.start).total_seconds())] if _has_duration(node) else []
        if node.usage.input_tokens or node.usage.output_tokens:
            facts.append(format_tokens(node.usage))
        if node.usage.usd:
            facts.append(f"${node.usage.usd:.4f}")
        screen.row(*parts, ("".join(f" · {fact}" for fact in (*facts, node.detail) if fact), "dim"))
        for child in node.children:
            if child is node.children[-1]:
                self._draw(screen, child, f"{child_prefix}└─ ", f"{child_prefix}   ")
            else:
                self._draw(screen, child, f"{child_prefix}├─ ", f"{child_prefix}│  ")

    def _state(self, node: OutlineNode) -> str:
        """Of a node that has not ended."""
        run = self.outline.run
        assert run
        path = EventPath(node.path)
        is_background = any(place in self.outline.background for place in (path, *path.ancestors()))
        if not is_background and (path.run != run.path or run.outcome in ("completed", "cancelled")):
            return "cancelled"
        if asked := node.asked:
            if asked.expires and asked.expires <= self.now:
                return f"expired {self._since(asked.expires)} ago"
            role = f" with the role {abbreviate(' and '.join(asked.roles))}" if asked.roles else ""
            return f"waiting for a person{role} for {self._since(node.start)}"
        if node.kind == "sleep":
            return f"asleep for {self._since(node.start)}"
        if node.kind == "wait":
            return f"waiting for a signal for {self._since(node.start)}"
        leaves = _open_leaves(node)
        if node.kind == "call" and not node.working_since and leaves == [node]:
            return "not running"
        if node is not run and (run.outcome or (leaves and all(leaf.kind in _WAITS for leaf in leaves))):
            return "pending" if node.path in self.outline.background else "paused"
        return "interrupted" if self._died else f"running for {self._since(node.working_since or node.start)}"

    def _since(self, moment: datetime) -> str:
        return _format_elapsed(max(0.0, (self.now - moment).total_seconds()))


def _open_leaves(node: OutlineNode) -> list[OutlineNode]:
    """The deepest nodes that have not ended, which all the others are waiting for."""
    leaves = [leaf for child in node.children if not child.outcome for leaf in _open_leaves(child)]
    if not leaves and node.kind not in ("run", "group", "note"):
        return [node]
    return leaves


def _has_duration(node: OutlineNode) -> bool:
    return node.kind == "group" or (node.outcome is not None and node.last > node.start)


def _format_elapsed(seconds: float) -> str:
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return format_duration(seconds)
