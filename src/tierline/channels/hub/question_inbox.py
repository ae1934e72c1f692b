"""The inbox of open questions across sessions. No one session can keep the others' questions out of sight."""

import asyncio
import logging

from tierline.channels.hub.auth import Caller, sessions_in_scope
from tierline.channels.hub.state_cache import SessionStateCache
from tierline.core.errors import StoreError
from tierline.core.results import Question
from tierline.core.store import SessionSummary, Store

MAX_SESSIONS = 500
log = logging.getLogger("tierline.warnings")


class QuestionInbox:
    def __init__(self, store: Store, state_cache: SessionStateCache) -> None:
        self._store = store
        self._state_cache = state_cache
        self._known: dict[SessionSummary, list[Question]] = {}
        self._unreadable: set[str] = set()  # Those that have been logged.

    async def visible_to(self, caller: Caller) -> list[tuple[SessionSummary, Question]]:
        owner = None if "approver" in caller.roles else caller.name
        asking = await sessions_in_scope(self._store, caller, MAX_SESSIONS, owner=owner, asking=True)
        known = {one: self._known.get(one) or await self._read(one) for one in asking}
        others = [pair for pair in self._known.items() if pair[0] not in known]
        self._known = dict(others[-MAX_SESSIONS:]) | known
        return [(one, question) for one in asking for question in known[one] if caller.sees(one, question)]

    async def _read(self, found: SessionSummary) -> list[Question]:
        session = found.session
        await asyncio.sleep(0)  # SQLite never yields to the event loop, and there may be hundreds to fold.
        try:
            state = await self._state_cache.state(session)
        except StoreError as error:
            if session not in self._unreadable:
                self._unreadable.add(session)
                log.warning("Session %s is left out of the inbox: %s", session, error)
            return []
        is_same_owner = (state.tenant, state.owner) == (found.tenant, found.owner)  # A pruned session's id is free.
        return list(state.questions.values()) if is_same_owner else []
