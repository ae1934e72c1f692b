"""Cancellation of elicitations: tells a tool that a call which had stopped to ask a person will not continue.

Whoever cancels a session has no agent, and a tool may be at any depth of one. So tools register for the whole
process.
"""

import asyncio
import weakref
from collections.abc import Iterable
from typing import Any, Protocol

from tierline.core.events import QuestionAsked


class ElicitationCanceller(Protocol):
    async def cancel_inquiry(self, tool: str, state: Any) -> None:
        """End whatever waits elsewhere, if the elicitation's `state` is one of its own. It takes seconds at most."""


ELICITATION_CANCELLERS = weakref.WeakSet[ElicitationCanceller]()


async def cancel_elicitations(questions: Iterable[QuestionAsked]) -> None:
    calls = [
        canceller.cancel_inquiry(question.tool, question.state)
        for question in questions
        for canceller in list(ELICITATION_CANCELLERS)
    ]
    await asyncio.gather(*calls, return_exceptions=True)
