"""Which approvals a fork would spend a second time. In the fork, the writes that they would let through ask again."""

import os

from tierline.core.events import QuestionAsked, SessionForked
from tierline.orchestration.state.session_state import SessionState


def lasting_approvals(state: SessionState) -> list[QuestionAsked]:
    """Those of a workflow, or given inside one, while it or any workflow above it may still go on."""

    def lasts(path: str) -> bool:
        call = state.calls.get(path)
        is_one_call = call and not (call.effect == "composite" and not call.result)
        return not is_one_call and state.outermost_composite(path) is not None

    return [asked for asked in state.approved.values() if lasts(asked.path)]


def fork_event(state: SessionState, session: str, *, reapproved: bool = False, imported: bool = False) -> SessionForked:
    """`reapproved` says that whoever forks has the roles to give those approvals, and gives them again."""
    spent = () if reapproved else tuple(asked.id for asked in lasting_approvals(state))
    return SessionForked(session, state.session, os.urandom(16).hex(), imported, spent)
