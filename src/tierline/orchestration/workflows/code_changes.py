"""How a step compares with its record, and what to tell the user when changed code cannot go on."""

from collections.abc import Collection
from itertools import takewhile
from typing import Any, NamedTuple

import msgspec

from tierline.core import events as e
from tierline.core.event_path import EventPath
from tierline.core.json_values import as_text, digest


class CodeMismatch(NamedTuple):
    """Why a workflow cannot go on. `remedy` is the option that would mend it, and `advice` says when."""

    what: str
    remedy: str | None = None
    advice: str = ""

    def failure(self, workflow: str) -> e.RunFinished:
        reason = (
            f"The workflow at {workflow} does not do what it did before this run stopped: {self.what}. "
            f"{self.advice and f'{self.advice} '}If its code has changed, you can put that back and resume, or else "
            "cancel the run. Whatever varies, such as the time, or is slow must be in a step."
        )
        return e.RunFinished("failed", error=reason, cause="code", remedy=self.remedy)


def is_same_step(now: e.Event, recorded: e.Event) -> bool:
    """Both are first events. A subagent's task may be reworded, and a sleep or a wait keeps its first deadline."""
    match now, recorded:
        case e.ToolRequested() as call, e.ToolRequested() as old:
            return is_same_tool(call, old) and call.arguments == old.arguments
        case e.QuestionAsked() as new, e.QuestionAsked() as asked:
            return all(getattr(new, name) == getattr(asked, name) for name in ("kind", "prompt", "options", "schema"))
        case e.WaitStarted() as wait, e.WaitStarted() as begun:
            return wait.name_digest == begun.name_digest
    return type(now) is type(recorded)


def is_same_tool(now: e.ToolRequested, recorded: e.ToolRequested) -> bool:
    return not {now.tool, *(now.aliases or ())}.isdisjoint({recorded.tool, *(recorded.aliases or ())})


def item_digest(item: object, outer: str | None) -> str | None:
    """Names an item of a map, within those of outer maps. An object that is no data counts by its type."""

    def as_json(value: Any) -> object:
        return value.model_dump(mode="json", warnings=False) if hasattr(value, "model_dump") else type(value).__name__

    try:
        return digest(msgspec.Raw(msgspec.json.encode((outer, item), enc_hook=as_json, order="deterministic")))
    except Exception:  # Whatever it is, the map can work on it.
        return None


def changed_step(now: e.Event, recorded: e.Event) -> CodeMismatch:
    key = EventPath(recorded.path).key
    what = f"its step {key!r} is another one now"
    if isinstance(now, e.WaitStarted | e.InputReceived) and type(now) is type(recorded):
        remedy = _listing("changed", key)
        return CodeMismatch(what, remedy, f"To let its record stand for the new one, give the workflow {remedy}.")
    if not (isinstance(now, e.ToolRequested) and isinstance(recorded, e.ToolRequested)):
        remedy = _listing("retired", key)
        return CodeMismatch(what, remedy, f"Give the new step another key, and the workflow {remedy}.")
    what += (
        f" (it was {recorded.tool} {as_text(recorded.arguments):.200}, and is {now.tool} {as_text(now.arguments):.200})"
    )
    if now.arguments == recorded.arguments:
        remedy = f"aliases={as_text([recorded.tool])}"
        return CodeMismatch(what, remedy, f"If the tool was renamed, give {now.tool} {remedy}.")
    remedy = _listing("changed", key)
    return CodeMismatch(what, remedy, f"To let the recorded call stand for the new one, give the workflow {remedy}.")


def missing_step(path: str, what: str) -> CodeMismatch:
    remedy = _listing("retired", EventPath(path).key)
    return CodeMismatch(what, remedy, f"If that step was removed on purpose, give the workflow {remedy}.")


def possible_repeat(old_path: str, new_path: str, *, is_alike: bool) -> CodeMismatch:
    """A new step may do again what a recorded one has done. With `is_alike`, it is most likely that one, renamed."""
    old = EventPath(old_path).key
    new = EventPath(new_path).key
    renamed = f"renamed={as_text(dict([_differing_parts(old, new)]))}"
    added = _listing("added", new)
    advice = (
        f"If the step was renamed, give the workflow {renamed}. If {new!r} is new, give it {added}, and "
        f"{_listing('retired', old)} if the other is gone."
    )
    what = f"it no longer makes its step {old!r} before {new!r}, which might repeat it"
    return CodeMismatch(what, renamed if is_alike else added, advice)


def _listing(option: str, key: str) -> str:
    """Without the number of a map's item, so that one line serves all."""
    own: Collection[str] = list(takewhile(lambda part: not part.isdecimal(), reversed(key.split("."))))[::-1]
    return f"{option}={as_text(['.'.join(own) or key])}"


def _differing_parts(old: str, new: str) -> tuple[str, str]:
    was = old.split(".")
    now = new.split(".")
    while len(was) > 1 and len(now) > 1 and was[0] == now[0]:
        del was[0], now[0]
    if was[1:] == now[1:] and not was[0].isdecimal():  # The key of a map.
        return was[0], now[0]
    return ".".join(was), ".".join(now)
