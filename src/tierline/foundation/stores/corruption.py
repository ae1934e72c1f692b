"""Helpers for corrupt stored values. A store reads what it can of such a value, and warns once."""

import logging
from datetime import datetime
from functools import lru_cache

from tierline.core.events import EPOCH
from tierline.core.memory import MemoryNote

log = logging.getLogger("tierline")


@lru_cache(maxsize=10_000)
def warn_once(message: str) -> None:
    """The same row is met again at every poll."""
    log.warning("%s", message)


def coerce_to_text(value: object) -> str:
    """SQLite lets any column hold any type."""
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return "" if value is None else str(value)


def salvage_note(store: object, user: object, number: int, text: object, written: object, taint: object) -> MemoryNote:
    """A note whose time cannot be read is dated 1970. One whose taint cannot be read stays tainted."""
    try:
        time = datetime.fromisoformat(coerce_to_text(written))
    except ValueError:
        time = None
    if time is None or not isinstance(text, str) or not isinstance(taint, str | None):
        warn_once(f"Note {number} of the user {user!r} in {store} is damaged. What can be read of it is used.")
    if not isinstance(taint, str | None):
        taint = coerce_to_text(taint) or "an unknown source"
    return MemoryNote(number, coerce_to_text(text), time or EPOCH, taint)
