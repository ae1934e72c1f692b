"""Compares recorded and replayed events, and formats the diff. Times, ids and the folder's path are ignored."""

import difflib
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tierline.core import events as e
from tierline.core.event_path import EventPath
from tierline.core.json_values import map_text

MAX_LINES = 120
MAX_WIDTH = 400
MAX_COMPARED = 2000  # Lines of each side, from the first that differs. The time for a diff grows with their square.
_IGNORED_FIELDS = {"seq", "at", "path", "actor", "id", "expires", "seconds", "wake_at", "result", "shrunk"}
# These follow from the rest, and older files lack them.
_IGNORED_FIELDS |= {"idempotency_key", "defaults", "may_have_arrived", "by_rule", "title", "refused", "over_budget"}
_IGNORED_FIELDS |= {"aliases", "is_result_lost", "is_bug", "is_waiting", "remedy", "item"}
# These say whose session it is, and nothing of the agent.
_IGNORED_FIELDS |= {"session", "owner", "tenant"}
# A text that was cut is named by the number of its event, which depends on how parallel branches interleave.
_READ_MORE_ID = re.compile(r"(?<=read_more with id=)\d+")
_HEADLINE_SUBJECTS = {"model": "request", "tool": "call", "question": "question", "run": "ending", "strategy": "answer"}
_HEADLINE_SUBJECTS |= {"wait": "wait", "undo": "undo"}


@dataclass(frozen=True)
class ReplayDivergence:
    headline: str
    diff: Sequence[str]

    def __str__(self) -> str:
        return "\n".join([self.headline, *self.diff])


def normalize_path(path: str) -> str:
    return EventPath(path).without_digests


def comparable_fields(event: e.Event) -> dict[str, Any]:
    """The part of an event that is compared."""
    fields = {
        name: value for name, value in event.to_dict().items() if name not in _IGNORED_FIELDS and value is not None
    }
    if isinstance(event, e.ContextCompacted):
        fields["messages"] = [
            {k: v for k, v in each.items() if k not in ("seq", "kind")} for each in fields["messages"]
        ]
    elif isinstance(event, e.InputDelivered) and event.replaced:  # Its keys are numbers of events, which may shift.
        fields["replaced"] = list(event.replaced.values())
    return fields


def normalize_fields(fields: dict[str, Any], folder: str | None) -> Any:
    def normalize(text: str) -> str:
        if folder and len(folder) > 1:
            text = text.replace(folder, "FOLDER")
        return _READ_MORE_ID.sub("N", text)

    return map_text(fields, normalize, depth=-1)


def describe_divergence(
    recorded: e.Event, expected: dict[str, Any], path: str, actual: dict[str, Any]
) -> ReplayDivergence:
    """`recorded` is what the file has next, and `actual` is what happened at `path` in its stead."""
    if (normalize_path(recorded.path), recorded.type) == (normalize_path(path), actual.get("type")):
        noun = recorded.type.partition(".")[0]
        subject = "decision" if isinstance(recorded, e.ToolDecided) else _HEADLINE_SUBJECTS.get(noun)
        headline = f"The {subject or recorded.type} at {path} differs from event {recorded.seq}."
    else:
        instead = f"{actual['type']} at {path}" if actual else "nothing more happens"
        headline = f"Event {recorded.seq} is {recorded.type} at {recorded.path}. Now: {instead}."
    before = list(_flatten_to_lines(expected))
    after = list(_flatten_to_lines(actual))
    differing = (at for at, (old, new) in enumerate(zip(before, after, strict=False)) if old != new)
    first = max(0, next(differing, min(len(before), len(after))) - 3)
    part = slice(first, first + MAX_COMPARED)
    lines = list(difflib.unified_diff(before[part], after[part], "recorded", "now", lineterm=""))
    shown = ["@@" if line.startswith("@@") else line for line in lines[:MAX_LINES]]
    if len(lines) > MAX_LINES:
        shown.append(f"… and {len(lines) - MAX_LINES:,} more lines")
    return ReplayDivergence(headline, shown)


def _flatten_to_lines(value: Any, label: str = "") -> Iterator[str]:
    """Each line names its whole place, since a diff shows little of what is around it."""
    if isinstance(value, dict) and (value or not label):
        for name, item in value.items():
            yield from _flatten_to_lines(item, f"{label}.{name}" if label else name)
    elif isinstance(value, list) and any(isinstance(item, dict) for item in value):
        for number, item in enumerate(value):
            yield from _flatten_to_lines(item, f"{label}[{number}]")
    else:
        for line in value.splitlines(keepends=True) if isinstance(value, str) and value else [value]:
            text = json.dumps(line, ensure_ascii=False)
            yield from (f"{label:.200}: {text[at : at + MAX_WIDTH]}" for at in range(0, len(text), MAX_WIDTH))
