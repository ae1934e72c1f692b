"""The HTTP client under the SDK's two HTTP transports. It hands them each response with its messages decoded."""

import json
from collections.abc import AsyncIterator
from typing import Any

import httpx2

from tierline.capabilities.mcp.decoding import MAX_MESSAGE, Json, encoded, messages_in, parse_error, unreadable_reply

_EVENT_STREAM = "text/event-stream"
_OF_THE_BODY = ("content-type", "content-length", "content-encoding", "transfer-encoding")


class LenientClient(httpx2.AsyncClient):
    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        response = await super().send(request, **options)
        if not response.is_success:
            return response
        if response.headers.get("content-type", "").lower().startswith(_EVENT_STREAM):
            return _with_body(response, _EVENT_STREAM, _EventStream(response))
        # On legacy SSE, the reply to a POST comes on the stream. Only streamable HTTP asks for it in the response.
        asks_for_reply = request.method == "POST" and _EVENT_STREAM in request.headers.get("accept", "")
        sent = json.loads(request.content) if asks_for_reply else {}
        if "method" not in sent or "id" not in sent:
            return response
        reply = encoded(await _reply(response, sent["id"]))
        return _with_body(response, "application/json", httpx2.ByteStream(reply.encode()))


def _with_body(response: httpx2.Response, media_type: str, body: httpx2.AsyncByteStream) -> httpx2.Response:
    headers = [(name, value) for name, value in response.headers.raw if name.decode().lower() not in _OF_THE_BODY]
    headers.append((b"content-type", media_type.encode()))
    return httpx2.Response(200, headers=headers, stream=body, request=response.request)


async def _reply(response: httpx2.Response, id: object) -> Json:
    """The server has accepted the request, so a body with no reply in it leaves the outcome unknown."""
    body = bytearray()
    try:
        async for chunk in response.aiter_bytes():
            body += chunk
            if len(body) > MAX_MESSAGE:
                return parse_error(id, "is too large")
    finally:
        await response.aclose()
    replies = [message for message in messages_in(body.decode(errors="replace")) if "method" not in message]
    return replies[-1] | {"id": id} if replies else parse_error(id, f"is not JSON-RPC (HTTP {response.status_code})")


class _EventStream(httpx2.AsyncByteStream):
    def __init__(self, response: httpx2.Response) -> None:
        self._response = response

    async def __aiter__(self) -> AsyncIterator[bytes]:
        self._response.encoding = "utf-8-sig"
        async for event in httpx2.EventSource(self._response, max_event_size=MAX_MESSAGE):
            payloads = [event.data.replace("\n", "")]
            if event.event == "message":
                messages = messages_in(event.data) or unreadable_reply(event.data, "is not JSON")
                payloads = [encoded(message) for message in messages] or [""]  # An empty one still carries its id.
            fields = {"event": event.event, "id": event.id or None, "retry": event.retry}
            head = "".join(f"{name}: {value}\n" for name, value in fields.items() if value is not None)
            for payload in payloads:
                yield f"{head}data: {payload}\n\n".encode()

    async def aclose(self) -> None:
        await self._response.aclose()
