"""JSON-RPC over the editor's pipes. The SDK's own transport has no limits, and its errors quote their whole input."""

import asyncio
import json
from typing import Any

from acp import RequestError
from acp.task import MessageSender

from tierline.channels.stdio_limits import checked_lines

MAX_VALUES = 10_000  # The SDK makes an error for each wrong value, and for each type that it could have had.
MAX_FAULTS = 10
MAX_TEXT = 4000


class LimitedTransport:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._sender = MessageSender(writer)
        self._lines = checked_lines(reader.read, self.send, MAX_VALUES)

    async def send(self, message: dict[str, Any]) -> None:
        if "error" in message:
            message = message | {"error": _brief(message["error"])}
        await self._sender.send(message)

    async def receive(self) -> dict[str, Any] | None:
        async for line in self._lines:
            if not line.strip():
                continue
            try:
                message = json.loads(line)
            except ValueError:
                error = RequestError.parse_error()
            else:
                if message and isinstance(message, dict):
                    return message
                error = RequestError.invalid_request()
            await self.send({"jsonrpc": "2.0", "id": None, "error": error.to_error_obj()})
        return None

    async def close(self) -> None:
        await self._sender.close()


def _brief(value: Any) -> Any:
    """An error with its first few faults, and without the input that each of them repeats."""
    match value:
        case dict():
            return {key: _brief(item) for key, item in value.items() if key != "input"}
        case list() | tuple():
            return [_brief(item) for item in value[:MAX_FAULTS]]
        case str():
            return value[:MAX_TEXT]
    return value
