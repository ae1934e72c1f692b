"""Signs a mock model's reasoning, and verifies it when the client sends it back.

Reasoning is valid only unaltered, and only for the model that produced it. A signature stays valid in any process,
at any time.
"""

import base64
import hmac
import json
from collections.abc import Iterator, Sequence

from tierline.core.messages import Message, Reply, ServerToolCall, UserMessage
from tierline.testing.strict.rules import HistoryPosition, RequestRejectedError, from_base64, history_position, require

_TAG_BYTES = 32


class MockReasoningState:
    """One model's signing key, its reasoning before each of its calls, and where it paused."""

    def __init__(self, model: str) -> None:
        self._key = model.encode()
        self._reasoning_by_reply: dict[str, set[str | None]] = {}  # None: before the model first reasoned.
        self.signing = False
        self.pauses: dict[HistoryPosition, Reply] = {}
        self.paused_calls: dict[str, ServerToolCall] = {}  # By the id under which each was sent.

    def seal(self, reasoning: str) -> str:
        """A token that stands for the reasoning, as a signature or as encrypted content."""
        text = reasoning.encode()
        return base64.b64encode(self._tag(text) + text).decode()

    def unseal(self, token: str) -> str:
        try:
            sealed = from_base64(token)
        except ValueError:
            sealed = b""
        if sealed[:_TAG_BYTES] != self._tag(sealed[_TAG_BYTES:]):
            raise RequestRejectedError("Invalid signature: the reasoning was altered, or another model made it.")
        return sealed[_TAG_BYTES:].decode()

    def record(self, history: Sequence[Message], reply: Reply) -> None:
        if reply.reasoning:
            self.signing = True
        if reply.stop == "pause":
            self.pauses[history_position(history)] = reply
        if reply.tool_calls:
            recorded = self._reasoning_by_reply.setdefault(_reply_key(history, reply), set())
            recorded.add(reply.reasoning if self.signing else None)

    def open_calls(self, history: Sequence[Message]) -> Iterator[tuple[int, Reply, set[str | None]]]:
        """Each reply with calls since the user last spoke: its index, and this model's reasoning if it made it."""
        for index, message in reversed(list(enumerate(history))):
            if isinstance(message, UserMessage):
                return
            if isinstance(message, Reply) and message.tool_calls:
                yield index, message, self._reasoning_by_reply.get(_reply_key(history[:index], message), set())

    def require_returned(self, history: Sequence[Message]) -> None:
        """Services let the reasoning of finished turns be dropped, but not that of the turn in progress."""
        for _, reply, recorded in self.open_calls(history):
            require(
                not recorded or reply.reasoning in {reasoning or "" for reasoning in recorded},
                f"The reasoning behind the call of {reply.tool_calls[0].name} must be passed back with it.",
            )

    def _tag(self, text: bytes) -> bytes:
        return hmac.digest(self._key, text, "sha256")


def _reply_key(history: Sequence[Message], reply: Reply) -> str:
    """Recognise a reply when it comes back. Ids and names will not do: a client may have to rewrite them."""
    arguments = [call.arguments for call in reply.tool_calls]
    return json.dumps([*history_position(history), arguments], sort_keys=True)
