"""`QuestionNotification`, which tells an application that a question waits for a person."""

import copy
from collections.abc import Callable
from datetime import datetime
from typing import Any

import msgspec

from tierline.core.json_values import digest
from tierline.core.results import Question
from tierline.orchestration.state.session_state import SessionState


class QuestionNotification(msgspec.Struct, frozen=True):
    """What a hub's `on_question` is given for each question that waits. It may be given the same one again.

    Attributes:
        id: The same on each repeat. A fork, or a later session of the same id, has other ones.
        session: The id of the session that waits.
        owner: The user whose session it is.
        tenant: The tenant whose session it is.
        agent: The name of the agent that the session belongs to, also when a subagent asks.
        question: What is asked. Its `id` is the one to answer.
        asked_at: When it was asked, in UTC.

    Example:
        async def notify(notification: QuestionNotification) -> None:
            question = notification.question
            print(f"Session {notification.session} waits for {question.tool} with {question.arguments}")

        hub = Hub(agent, on_question=notify)
    """

    id: str
    session: str
    owner: str | None
    tenant: str | None
    agent: str
    question: Question
    asked_at: datetime

    def to_dict(self) -> dict[str, Any]:
        """As JSON values, with every field of the question."""
        fields = msgspec.structs.asdict(self) | {"question": msgspec.structs.asdict(self.question)}
        converted: dict[str, Any] = msgspec.to_builtins(fields)
        return converted


QuestionCallback = Callable[[QuestionNotification], object]


def notification_id(state: SessionState, question: Question) -> str:
    """Stores keep these, so the recipe must never change."""
    return digest((state.session, state.nonce, question.id, question.path))


def build_notification(state: SessionState, question: Question) -> QuestionNotification:
    return QuestionNotification(
        id=notification_id(state, question),
        session=state.session,
        owner=state.owner,
        tenant=state.tenant,
        agent=state.agent,
        question=copy.deepcopy(question),  # The state is shared, and a callback may change the arguments.
        asked_at=_asked_at(state, question),
    )


def _asked_at(state: SessionState, question: Question) -> datetime:
    call = state.calls.get(question.path)
    step = state.step_record(question.path)
    if call:
        asked = call.elicitation if question.cause == "tool" else call.asked
        return asked.at if asked else state.at
    return step.first.at if step else state.at
