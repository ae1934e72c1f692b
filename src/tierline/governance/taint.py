"""Once a stranger's text has been read, a person sees each write and send. This detects no injection."""

from collections.abc import Sequence
from typing import Any, get_args

from tierline.core.rules import Containment, Rules
from tierline.core.tools import Tool
from tierline.governance.evidence import Evidence
from tierline.governance.targets import gravity, targets


def suspicion(
    policies: Sequence[Rules], tool: Tool, arguments: dict[str, Any], taint: str, evidence: Evidence
) -> str | None:
    """Why a person must approve this call of a tainted caller, if one must."""
    if not (tool.changes_things or "sends" in tool.labels):
        return None
    # A subagent's policy can only tighten the root's.
    modes = [policy.containment(tool) or ("off" if depth else "ask") for depth, policy in enumerate(policies)]
    mode = min(modes, key=get_args(Containment).index, default="ask")
    warning = f"Untrusted text may have caused this call. It came from {taint}."
    if mode == "quiet" and (doubt := _doubt(tool, arguments, evidence)):
        return f"{warning} {doubt}"
    return warning if mode == "ask" else None


def _doubt(tool: Tool, arguments: dict[str, Any], evidence: Evidence) -> str | None:
    """The quiet mode lets a call by if it is aimed at something, and only at what no stranger chose."""
    if harm := gravity(tool, arguments):
        return f"Going by its names, it {harm}."
    aimed = False
    for target in targets(tool, arguments):
        if not evidence.vouches(target):
            shown = f" ({' '.join(target.words)!r:.100})" if any(target.words) else ""
            return f"A value in {target.argument}{shown} comes neither from the user nor from a trusted result."
        aimed |= target.whole
    return None if aimed else "It has no target that shows that the user asked for it."
