"""Once a stranger's text has been read, a person sees each write and send. This detects no injection."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, get_args

from tierline.core.rules import Containment, Rules
from tierline.core.tools import Tool
from tierline.core.values import as_text


class Exchange(NamedTuple):
    tool: str
    arguments: dict[str, Any]
    result: Any


@dataclass
class Evidence:
    """All that a session has been told, by whom it came from. The lists only grow."""

    said: list[str] = field(default_factory=list)  # By people: their messages and answers.
    trusted: list[Exchange] = field(default_factory=list)
    untrusted: list[Exchange] = field(default_factory=list)


def suspicion(
    policies: Sequence[Rules], tool: Tool, arguments: dict[str, Any], taint: str, evidence: Evidence
) -> str | None:
    """Why a person must approve this call of a tainted caller, if one must."""
    if not (tool.changes_things or "sends" in tool.labels):
        return None
    # A subagent's policy can only tighten the root's.
    modes = [policy.containment(tool) or ("off" if depth else "ask") for depth, policy in enumerate(policies)]
    mode = min(modes, key=get_args(Containment).index, default="ask")
    doubt = "" if mode == "ask" else _doubt(arguments, evidence) if mode == "quiet" else None
    if doubt is None:
        return None
    return f"Untrusted text may have caused this call. It came from {taint}. {doubt}".strip()


def _doubt(arguments: dict[str, Any], evidence: Evidence) -> str | None:
    known = "\n".join([*evidence.said, *(as_text(exchange.result) for exchange in evidence.trusted)])
    strange = [name for name, value in arguments.items() if as_text(value) not in known]
    return f"Its {strange[0]} comes neither from the user nor from a trusted result." if strange else None
