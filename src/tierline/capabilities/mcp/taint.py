"""How taint and labels cross MCP, in `_meta`. What the other end says there can only add to them.

Taint crosses as a flag. Its source may quote a call's arguments, which are none of the other end's business.
"""

from collections.abc import Mapping
from typing import Any, cast

from tierline.core.context import Context, InternalContext

TAINTED_KEY = "tierline/tainted"  # On a call, its caller has read untrusted text. On a result, it may hold some.
# On a call: the client will say so itself if the result taints a later one.
CARRIES_TAINT_KEY = "tierline/carriesTaint"
LABELS_KEY = "tierline/labels"  # On a listed tool.
SHARED_LABELS = frozenset(("untrusted", "private", "sends"))  # The others describe this machine, and some allow.


def is_tainted(meta: Mapping[str, Any] | None) -> bool:
    return bool((meta or {}).get(TAINTED_KEY))


def shared_labels(declared: object) -> list[str]:
    labels = declared if isinstance(declared, list | frozenset) else ()
    return sorted(label for label in SHARED_LABELS if label in labels)


def call_meta(ctx: Context, *, server_marks_results: bool) -> dict[str, Any]:
    flags = {TAINTED_KEY: bool(cast(InternalContext, ctx).callers_taint), CARRIES_TAINT_KEY: server_marks_results}
    return {key: True for key, is_set in flags.items() if is_set}
