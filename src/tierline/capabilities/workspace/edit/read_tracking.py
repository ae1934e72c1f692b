"""Tracks each file as a conversation last saw it, in one short session value, which survives a resume."""

import hashlib
import re
from pathlib import Path

from tierline.core.context import Context
from tierline.core.json_values import digest

# A call's path ends with its turn. What comes before is the subagent's place, or just the run for the root.
_SUBAGENT_PATH = re.compile(r"([^/]*/.*)/turn\d+/call\d+(?:/|$)")


class FileReadTracker:
    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        found = _SUBAGENT_PATH.match(ctx.path)
        self._conversation = found[1] if found else ""

    def outdated(self, real: Path, data: bytes | None) -> bool:
        """Whether the file holds something that this conversation has not seen, although it has seen the file."""
        return data is not None and self._ctx.get(self._key(real)) not in (None, _fingerprint(data))

    def note(self, real: Path, data: bytes | None) -> None:
        if self._ctx.get(key := self._key(real)) != (value := None if data is None else _fingerprint(data)):
            self._ctx.set(key, value)

    def _key(self, real: Path) -> str:
        return f"file:{digest((self._conversation, ascii(str(real))))[:20]}"


def _fingerprint(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:20]
