"""Taint containment: after untrusted text has been read, a person approves each write and send.

This does not detect prompt injection.
"""

from collections.abc import Sequence
from typing import Any, get_args

from tierline.core.policy import Containment, PolicyProtocol
from tierline.core.tools import Tool
from tierline.governance.taint.provenance import ProvenanceIndex
from tierline.governance.taint.targets import find_targets, high_risk_reason


def taint_approval_reason(
    policies: Sequence[PolicyProtocol], tool: Tool, arguments: dict[str, Any], taint: str, provenance: ProvenanceIndex
) -> str | None:
    """Why a person must approve this call of a tainted caller, if one must."""
    if not (tool.changes_things or "sends" in tool.labels):
        return None
    # A subagent's policy can only tighten the root's.
    modes = [policy.containment(tool) or ("off" if depth else "ask") for depth, policy in enumerate(policies)]
    mode = min(modes, key=get_args(Containment).index, default="ask")
    warning = f"Untrusted text may have caused this call. It came from {taint}."
    if mode == "quiet" and (reason := _quiet_mode_reason(tool, arguments, provenance)):
        return f"{warning} {reason}"
    return warning if mode == "ask" else None


def _quiet_mode_reason(tool: Tool, arguments: dict[str, Any], provenance: ProvenanceIndex) -> str | None:
    """The quiet mode allows a call if it has a target, and all its targets come from the user or a trusted result."""
    if risk := high_risk_reason(tool, arguments):
        return f"Going by its names, it {risk}."
    has_target = False
    for target in find_targets(tool, arguments):
        if not provenance.is_trusted(target):
            shown = f" ({' '.join(target.words)!r:.100})" if any(target.words) else ""
            return f"A value in {target.argument}{shown} comes neither from the user nor from a trusted result."
        has_target |= target.is_whole_value
    return None if has_target else "It has no target that shows that the user asked for it."
