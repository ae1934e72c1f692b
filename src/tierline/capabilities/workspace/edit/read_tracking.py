"""Tracks each file as a conversation last saw it, in one short session value, which survives a resume."""

import hashlib
from pathlib import Path

from tierline.core.context import Context
from tierline.core.event_path import EventPath
from tierline.core.json_values import digest


class FileReadTracker:
    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._conversation = _subagent_conversation(EventPath(ctx.path))

    def has_seen(self, real: Path) -> bool:
        return self._ctx.get(self._key(real)) is not None

    def is_outdated(self, real: Path, data: bytes | None) -> bool:
        """Whether the file holds something that this conversation has not seen, although it has seen the file."""
        return data is not None and self._ctx.get(self._key(real)) not in (None, _fingerprint(data))

    def mark_seen(self, real: Path, data: bytes | None) -> None:
        key = self._key(real)
        value = None if data is None else _fingerprint(data)
        if self._ctx.get(key) != value:
            self._ctx.set(key, value)

    def _key(self, real: Path) -> str:
        return f"file:{digest((self._conversation, ascii(str(real))))[:20]}"


def _subagent_conversation(path: EventPath) -> str:
    """The subagent whose model made the nearest call. Empty for the root conversation, which outlasts its runs."""
    for place in map(EventPath, (path, *path.ancestors())):
        if place.is_call and not EventPath(place.calling_conversation).is_root:
            return place.calling_conversation
    return ""


def _fingerprint(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:20]
