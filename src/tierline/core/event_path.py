"""`EventPath`, the only code that knows how the path of an event is spelt.

A path names a place in a session's tree of work:

    ""                                      the session, where commands and the user's messages are recorded
    run1                                    the root conversation, during its first run
    run1/turn3                              a turn of it: one reply of the model, or one run of its workflow
    run1/turn3/call0                        a tool call of that reply
    run1/turn3/call0/buyer                  a keyed step of that call, here a subagent's conversation
    run1/turn3/call0/buyer/turn1/call0      and so on down
    run1/summary3-5d41fa/model              the conversation in which a model writes a compaction's summary
    run1/turn1/count%version2               a step that was made again, because the code had changed it
    run2/%undo1/3.1                         a call that undoes a write
"""

import re
from collections.abc import Iterator
from urllib.parse import unquote

_SUMMARY = re.compile(r"(/summary\d+)-[0-9a-f]{6}(?=/)")
_CALL = re.compile(r"/turn\d+/call\d+$")
_VERSION = re.compile(r"%version(\d+)$")
_TURN = re.compile(r"/turn(\d+)$")


class EventPath(str):
    """Reads the `path` of an event: its place in a session's tree of runs, turns, calls and steps.

    The paths that it returns are plain text, as events hold them.

    Example:
        path = EventPath("run1/turn3/call0")
        assert path.is_call and path.parent == "run1/turn3"
    """

    __slots__ = ()

    @staticmethod
    def of_run(number: int) -> str:
        """The path of a session's run. Runs count from 1."""
        return f"run{number}"

    def turn(self, number: int) -> str:
        """A turn of the conversation at this path. Turns count from 1."""
        return f"{self}/turn{number}"

    def call(self, position: int) -> str:
        """A tool call of the turn at this path. Calls count from 0."""
        return f"{self}/call{position}"

    def step(self, key: str) -> str:
        """A keyed step of the workflow at this path."""
        return f"{self}/{key.replace('%', '%25').replace('/', '%2F')}"

    def next_version(self) -> str:
        """The step that takes the place of this one, under the same key."""
        return f"{self.first_version}%version{self.version + 1}"

    def undo(self, number: int) -> str:
        """An undo of the workflow or the run at this path. They count from 1."""
        return f"{self}/%undo{number}"

    def summary(self, turn: int, digest: str) -> str:
        """The compaction of the conversation at this path, after a turn."""
        return f"{self}/summary{turn}-{digest[:6]}"

    def internal(self, name: str) -> str:
        """A place below this one that no step's key can name, and at which no event is recorded."""
        return f"{self}/%{name}"

    @property
    def parent(self) -> str:
        """The place above. That of a run is the session, ""."""
        return self.rpartition("/")[0]

    @property
    def run(self) -> str:
        """The run that this place is a part of."""
        return str(self).partition("/")[0]

    @property
    def calling_conversation(self) -> str:
        """The conversation whose model made the call at this path."""
        return str(self).rsplit("/", 2)[0]

    @property
    def name(self) -> str:
        """The last segment, as it is spelt."""
        return str(self).rpartition("/")[2]

    @property
    def key(self) -> str:
        """The key of the step at this path, as its workflow gave it."""
        return unquote(_VERSION.sub("", self.name))

    @property
    def version(self) -> int:
        """Of a step: 1, unless it takes the place of an earlier one with its key."""
        return int(found[1]) if (found := _VERSION.search(self)) else 1

    @property
    def first_version(self) -> str:
        """The path of the first step with this one's key."""
        return _VERSION.sub("", str(self))

    @property
    def turn_number(self) -> int | None:
        """None unless this is a turn."""
        return int(found[1]) if (found := _TURN.search(self)) else None

    @property
    def is_root(self) -> bool:
        """Whether this is the session or one of its runs, which share the root conversation."""
        return "/" not in self

    @property
    def is_root_turn(self) -> bool:
        """Whether this is a turn of the root conversation, as opposed to that of a subagent or a summary."""
        return self.count("/") == 1

    @property
    def is_call(self) -> bool:
        """Whether this is a tool call of a turn, as opposed to a keyed step."""
        return bool(_CALL.search(self))

    @property
    def is_in_summary(self) -> bool:
        """Whether this is a part of the model's work on a compaction."""
        return "/summary" in self and bool(_SUMMARY.search(self))

    @property
    def without_digests(self) -> str:
        """The same for two runs that differ only in what their summaries were made of."""
        return _SUMMARY.sub(r"\1", str(self))

    def ancestors(self) -> Iterator[str]:
        """The places above this one, from its parent up to its run."""
        path: str = self
        while path := path.rpartition("/")[0]:
            yield path

    def is_within(self, other: str) -> bool:
        """Whether this is `other`, or lies below it. Every place is within the session, ""."""
        return not other or self == other or self.startswith(f"{other}/")

    def is_below(self, other: str) -> bool:
        """Whether this lies below `other`, and is not `other` itself."""
        return self != other and self.is_within(other)
