"""Callers, their roles and what they may reach.

Another user's or tenant's session looks the same as none. A stream does not outlive the token that opened it, whatever
its protocol.
"""

import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from datetime import datetime

from tierline.core.errors import ForbiddenError, NotFoundError, UsageError
from tierline.core.events import RUNTIME, Event, QuestionAsked
from tierline.core.json_values import checked_name, checked_roles
from tierline.core.limits import MAX_NAME
from tierline.core.results import Question
from tierline.core.store import SessionSummary, Store, sessions_of_tenant
from tierline.core.tenants import checked_tenant, scoped_name
from tierline.orchestration.kernel.roles import with_implied_roles

MAX_ROLES = 200


@dataclass(frozen=True)
class Caller:
    """A person or program whose identity a channel has checked.

    Args:
        name: Owns their sessions and memory, and stands in the journal for what they do.
        roles: A "user" has sessions. An "approver" sees and answers all approvals. An "admin" is both, and reaches
            every session. A "signaller" sends signals, as an admin may too. Any other is for policy to read.
        tenant: The customer that they belong to. Their roles then hold only there, and their new sessions are that
            tenant's. Without one, only an admin (the operator) reaches anything of a tenant.

    Example:
        await hub.send(Caller("clerk", tenant="north"), "order-12", "Where is order 12?")
    """

    name: str
    roles: Sequence[str] = ("user",)
    tenant: str | None = None

    def __post_init__(self) -> None:
        if checked_name(self.name, "A caller's name") in (RUNTIME, "model"):
            raise UsageError(f"The name {self.name!r} stands for Tierline or its model in a journal. Choose another.")
        if len(roles := checked_roles(self.roles)) > MAX_ROLES:
            raise UsageError(f"A caller may have {MAX_ROLES} roles, and {self.name} has {len(roles)}.")
        object.__setattr__(self, "roles", with_implied_roles(roles))
        checked_tenant(self.tenant)

    @property
    def is_operator(self) -> bool:
        """Whether this is an admin with no tenant, who alone reaches all tenants."""
        return self.tenant is None and "admin" in self.roles

    @property
    def scoped_name(self) -> str:
        """What to keep their things under. A caller of the same name in another tenant has another."""
        return scoped_name(self.tenant, self.name)

    def require(self, role: str, act: str) -> None:
        if role not in self.roles:
            raise ForbiddenError(f"To {act} takes the role {role}, which {self.name} does not have.")

    def owns(self, session: SessionSummary) -> bool:
        """Whether the session was created for this name in this tenant."""
        return (session.tenant, session.owner) == (self.tenant, self.name)

    def acting_in(self, session: SessionSummary) -> "Caller":
        """As that session's journal must name them. Under the owner's name, the operator would lend it their roles."""
        is_namesake = session.owner == self.name and not self.owns(session)
        return replace(self, name=f"operator:{self.name}"[:MAX_NAME]) if is_namesake else self

    def has_role_in(self, session: SessionSummary, role: str) -> bool:
        """Whether they have this role, and it holds in the session's tenant."""
        return role in self.roles and (self.is_operator or session.tenant == self.tenant)

    def reaches(self, session: SessionSummary) -> bool:
        return self.has_role_in(session, "admin") or ("user" in self.roles and self.owns(session))

    def sees(self, session: SessionSummary, question: Question | QuestionAsked) -> bool:
        return self.reaches(session) or (self.has_role_in(session, "approver") and question.kind == "approval")


async def sessions_in_scope(
    store: Store,
    caller: Caller,
    limit: int,
    *,
    owner: str | None,
    asking: bool = False,
    before: tuple[datetime, str] | None = None,
) -> Sequence[SessionSummary]:
    """As `Store.sessions`, of the caller's tenant. The operator gets those of all tenants."""
    if caller.is_operator:
        return await store.sessions(limit, owner=owner, asking=asking, before=before)
    return await sessions_of_tenant(store, caller.tenant, limit, owner=owner, asking=asking, before=before)


def session_not_found(session: str) -> NotFoundError:
    return NotFoundError(f"You have no session {session}. Check the id, or start one under another.")


RECHECK_SECONDS = 10.0  # A token that has expired or was revoked still gets events for so long.
EventBatches = AsyncGenerator[list[Event], None]
TokenCheck = Callable[[], Awaitable[bool]]


async def while_authorized(batches: EventBatches, is_token_valid: TokenCheck) -> EventBatches:
    """Raises `ForbiddenError` once the caller's token is no longer valid. A batch is emptied after use."""
    checked = time.monotonic()
    async with aclosing(batches):
        async for batch in batches:
            if time.monotonic() - checked >= RECHECK_SECONDS:
                if not await is_token_valid():
                    raise ForbiddenError("The token is no longer valid. The run goes on: follow it with a new one.")
                checked = time.monotonic()
            yield batch
            batch.clear()  # Each generator on its way still refers to it, for as long as the stream is quiet.
