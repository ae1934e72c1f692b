"""The names that a person gives to sessions, and the marks that tell a copy from its original.

They are kept among the user's data, in a file for each session, so that listing them reads no journal.
"""

import os
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec

from tierline.core.errors import UsageError
from tierline.core.json_values import digest
from tierline.core.store import SessionSummary, Store
from tierline.foundation.system.dirs import user_data_dir
from tierline.foundation.text.redaction import SecretRedactor

MAX_SESSION_NAME = 80  # Characters.


class _SessionLabel(msgspec.Struct, frozen=True):
    session: str
    name: str = ""
    copy: str = ""  # Such as "fork of 1a2b".


class SessionNames:
    """Those of one store. A store with no path or address, such as one in memory, has none."""

    def __init__(self, store: Store) -> None:
        self._store = store
        location = getattr(store, "path", None) or getattr(store, "address", None)
        self._folder = user_data_dir() / "names" / digest(os.fsencode(str(location))) if location else None

    def name(self, session: str) -> str:
        return self._label(session).name

    def title(self, summary: SessionSummary, width: int = 60) -> str:
        """Its name, or else the first line of its first message. A copy with no name says what it is a copy of."""
        if summary.status == "erased":
            with suppress(OSError):
                self.forget(summary.session)
            return ""
        label = self._label(summary.session)
        goal = " ".join(summary.goal.partition("\n\n[")[0].split())  # What was attached follows a heading in brackets.
        if len(goal) > width:
            goal = f"{goal[: width - 1]}…"
        return label.name or (f"({label.copy}) {goal}".strip() if label.copy else goal)

    async def rename(self, session: str, name: str) -> str:
        """Returns the name as it is kept. The session need not have begun."""
        name = SecretRedactor().redact(" ".join(name.split()))
        if not (0 < len(name) <= MAX_SESSION_NAME and name.isprintable()):
            raise UsageError(f"A session's name must be 1 to {MAX_SESSION_NAME} printable characters.")
        if not self._folder:
            raise UsageError("The sessions of this store cannot be named. Name a file with --store.")
        if (other := await self.resolve(name)) != session and await self._store.summary(other):
            raise UsageError(f"Session {other} already goes by {name}. Choose another name.")
        for label in self._named(name):  # Their sessions never began, or are gone.
            self.forget(label.session)
        self._save(_SessionLabel(session, name))
        return name

    async def resolve(self, id_or_name: str) -> str:
        """The id of the session. An id wins over a name, and any other text comes back as it is."""
        for label in self._named(id_or_name):
            summary = await self._store.summary(label.session)
            if summary and summary.status != "erased" and not await self._store.summary(id_or_name):
                return label.session
        return id_or_name

    def mark_copy(self, session: str, parent: str, kind: Literal["fork", "rewind"]) -> None:
        with suppress(OSError):  # The copy is as good without it.
            self._save(_SessionLabel(session, copy=f"{kind} of {parent}"))

    def forget(self, session: str) -> None:
        if self._folder:
            (self._folder / digest(session)).unlink(missing_ok=True)

    def _label(self, session: str) -> _SessionLabel:
        return (self._folder and _read_label(self._folder / digest(session))) or _SessionLabel(session)

    def _named(self, name: str) -> list[_SessionLabel]:
        wanted = " ".join(name.split()).casefold()
        labels = map(_read_label, self._folder.glob("*") if self._folder and wanted else ())
        return [label for label in labels if label and label.name.casefold() == wanted]

    def _save(self, label: _SessionLabel) -> None:
        if self._folder:
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            (self._folder / digest(label.session)).write_bytes(msgspec.json.encode(label))


def _read_label(file: Path) -> _SessionLabel | None:
    try:
        return msgspec.json.decode(file.read_bytes(), type=_SessionLabel)
    except (OSError, msgspec.DecodeError):
        return None
