"""Holds a run to the roles that people have today, and not to those that they had when they began or approved it."""

import inspect
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

import msgspec

from tierline.core.events import EPOCH, RUNTIME, QuestionAnswered, QuestionAsked
from tierline.core.json_values import checked_roles
from tierline.core.records import with_envelope
from tierline.orchestration.journal import Journal
from tierline.orchestration.state.session_state import SessionState

# Gives a person's roles as they are now, or None for a name that it does not have. If it has a parameter named
# `tenant`, it is also given the session's.
RoleDirectory = Callable[..., Awaitable[Sequence[str] | None]]


@dataclass(frozen=True)
class CurrentRoles:
    """Of the people on whom a run depends. One whom the directory once had, and has no more, has none."""

    by_name: dict[str, tuple[str, ...]] = field(default_factory=dict)

    @classmethod
    async def look_up(cls, state: SessionState, directory: RoleDirectory | None) -> "CurrentRoles":
        if directory is None:
            return cls()
        approvers = [answer.actor for _, answer in _unspent_approvals(state)]
        senders = [message.actor for message in state.root.inbox if not message.nudge]
        takes_tenant = "tenant" in inspect.signature(directory).parameters
        scope = {"tenant": state.tenant} if takes_tenant else {}
        found = {}
        for name in dict.fromkeys(filter(None, [state.user, state.owner, *approvers, *senders])):
            roles = await directory(name, **scope)
            if roles is not None or name in state.directory_users:
                found[name] = with_implied_roles(checked_roles(roles or ()))
        return cls(found)

    def of(self, name: str | None, presented: tuple[str, ...]) -> tuple[str, ...]:
        """Those that they presented, while they still have them all. A token may carry fewer than its owner has."""
        current = self.by_name.get(name or "", presented)
        return presented if set(presented) <= set(current) else current

    def ask_again(self, journal: Journal) -> None:
        """For each call that has yet to start, and whose approver could no longer approve it."""
        state = journal.state
        for asked, answer in _unspent_approvals(state):
            needed = [role for role in (*asked.roles, "approver") if role in answer.roles]
            if lost := [role for role in needed if role not in self.of(answer.actor, answer.roles)]:
                prompt = f"{asked.prompt} {answer.actor} approved this, and has since lost the role {lost[0]}."
                again = msgspec.structs.replace(asked, prompt=prompt)
                journal.record_question(with_envelope(again, 0, EPOCH, "", RUNTIME), asked.path)


def with_implied_roles(roles: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys([*roles, "user", "approver"] if "admin" in roles else roles))


def _unspent_approvals(state: SessionState) -> list[tuple[QuestionAsked, QuestionAnswered]]:
    calls = (call for call in state.open_calls() if not (call.effect or call.elicitation))
    return [(call.asked, call.answer) for call in calls if call.asked and call.answer and call.answer.approve]
