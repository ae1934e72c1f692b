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
        """End whatever waits elsewhere, if the `state` of this inquiry is one of its own. It takes seconds at most."""


ELICITATION_CANCELLERS = weakref.WeakSet[ElicitationCanceller]()


async def cancel_elicitations(inquiries: Iterable[QuestionAsked]) -> None:
    calls = [
        canceller.cancel_inquiry(asked.tool, asked.state)
        for asked in inquiries
        for canceller in list(ELICITATION_CANCELLERS)
    ]
    await asyncio.gather(*calls, return_exceptions=True)
