"""The versions of the application's code that a history can deploy."""

from typing import NamedTuple

RENAMED_TOOLS = ("pay", "wire")


class Release(NamedTuple):
    is_long_running: bool = False  # Whether it has the tools for signals, background calls, retries and undo.
    express: bool = False  # The default of that argument of each write.
    key: str = "s"  # With which the keys of a workflow's steps begin.
    declares_rename: bool = False
    takes_notes: bool = False  # Whether each step has another before it, which has no effects.
    is_reworded: bool = False  # Of the tasks of subagents.
    renames_tools: bool = False
    lacks_wire: bool = False

    @property
    def renamed(self):
        return {"s": "t"} if self.declares_rename else {}

    def name_of(self, tool):
        """Today's name for a tool, given any that it has had."""
        first = tool.removesuffix("_v2")
        return f"{first}_v2" if self.renames_tools and first in RENAMED_TOOLS else first


CHANGES = {
    "rename": {"key": "t", "declares_rename": True},
    "careless rename": {"key": "t", "declares_rename": False},
    "add steps": {"takes_notes": True},
    "remove steps": {"takes_notes": False},
    "reword": {"is_reworded": True},
    "rename tools": {"renames_tools": True},
    "remove a tool": {"lacks_wire": True},
}
BREAKING_CHANGES = {"careless rename", "remove a tool", "rollback"}
MEND = CHANGES["rename"] | {"lacks_wire": False}
