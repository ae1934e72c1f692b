"""The HTTP client under the SDK's two HTTP transports. It hands them each response with its messages decoded.

The SDK takes any reply in a response for the reply to its request, and any 404 for a lost session. Both are checked
here first.
"""

import json
import re
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

import httpx2

from tierline.capabilities.mcp.protocol.jsonrpc import (
    MAX_MESSAGE,
    Json,
    decode_messages,
    encode_message,
    parse_error,
    unreadable_reply,
)

PING_SECONDS = 10.0
_EVENT_STREAM = "text/event-stream"
_JSON = "application/json"
_BODY_HEADERS = ("content-type", "content-length", "content-encoding", "transfer-encoding")
_AMBIGUOUS_STATUSES = (303, 408, 499)  # Like 5xx, these do not show that the request was refused.
# A lost session should be a 404. The TypeScript SDK, its examples and older Python SDKs say this with a 400.
_LOST_SESSION = re.compile(
    r"(bad request: )?no valid session id( provided| or .*initiali[sz].*)?"
    r"|bad request: (server not initialized|missing session id)"
    r"|.*\b(unknown|invalid|missing) mcp-session-id.*|.*\bmcp-session-id header is required",
    re.IGNORECASE,
)
# A tool could say this too, so it counts only with a 404, or outside a reply to our request.
_INVALID_SESSION = re.compile(
    r"((bad request|not found): )?(invalid (or (missing|expired) )?session( id)?|session not found)", re.IGNORECASE
)


class MCPHTTPClient(httpx2.AsyncClient):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._session_may_be_lost = False  # After a 400 that may mean a lost session, in words that we do not know.
        self._unanswered: dict[str, object] = {}  # The ids of requests, by the id of their stream's last event.

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        id = _request_id(request)
        if id is not None and self._session_may_be_lost and await self._has_lost_session(request):
            return httpx2.Response(404, request=request)
        response = await super().send(request, **options)
        if response.is_success and response.headers.get("content-type", "").lower().startswith(_EVENT_STREAM):
            if id is None:
                id = self._unanswered.get(request.headers.get("last-event-id", ""))
            return _with_body(response, 200, _EVENT_STREAM, _MCPEventStream(response, id, self._unanswered))
        if id is None or (response.is_redirect and response.status_code not in _AMBIGUOUS_STATUSES):
            return response
        status, reply = self._normalize_response(response, id, await _read_body(response))
        return _with_body(response, status, _JSON, httpx2.ByteStream(encode_message(reply).encode() if reply else b""))

    def _normalize_response(self, response: httpx2.Response, id: object, text: str | None) -> tuple[int, Json | None]:
        """The status and the reply that the SDK is to see."""
        status = response.status_code
        replies = [message for message in decode_messages(text or "", id) if "method" not in message]
        ours: Json | None = next((reply | {"id": id} for reply in reversed(replies) if _is_reply_to(reply, id)), None)
        if ours and (response.is_success or "result" in ours):
            return 200, ours
        error = ours or next((reply for reply in replies if "error" in reply), None)
        if not response.is_client_error or status in _AMBIGUOUS_STATUSES:
            # A gateway may give up on a call that the server behind it finishes.
            reason = "is too large" if text is None else f"does not say how the request ended (HTTP {status})"
            return 200, parse_error(id, f"{reason}: {error['error']['message']}" if error else reason)
        if status in (400, 404) and "mcp-session-id" in response.request.headers:
            error_text = error["error"]["message"] if error else text or ""
            is_lost = _is_lost_session(status, error_text, is_reply=ours is not None)
            self._session_may_be_lost |= not is_lost
            status = 404 if is_lost else 400
        return status, error

    async def _has_lost_session(self, request: httpx2.Request) -> bool:
        """Asks with a ping, which does no harm, before `request` is sent."""
        headers = {name: value for name, value in request.headers.items() if name.startswith(("mcp-", "accept"))}
        message = {"jsonrpc": "2.0", "id": "tierline-ping", "method": "ping"}
        ping = self.build_request("POST", request.url, headers=headers, json=message, timeout=PING_SECONDS)
        with suppress(httpx2.RequestError):
            response = await super().send(ping, stream=True)
            await response.aclose()
            self._session_may_be_lost = response.status_code in (400, 404)
            return self._session_may_be_lost
        return False


def _request_id(request: httpx2.Request) -> object:
    """Of a request whose reply comes in its response, or None. On legacy SSE, replies come on the stream instead."""
    asks_for_reply = request.method == "POST" and _EVENT_STREAM in request.headers.get("accept", "")
    sent = json.loads(request.content) if asks_for_reply else {}
    return sent.get("id") if "method" in sent else None


def _is_reply_to(reply: Json, id: object) -> bool:
    return str(reply["id"]) == str(id)


def _is_lost_session(status: int, error_text: str, *, is_reply: bool) -> bool:
    """Whether the transport refused the request before any tool saw it. It is then sent again."""
    if status == 404 and not is_reply:
        return True
    error_text = error_text[:200].strip().rstrip(".")
    if _LOST_SESSION.fullmatch(error_text):
        return True
    return bool(_INVALID_SESSION.fullmatch(error_text)) and (status == 404 or not is_reply)


def _with_body(
    response: httpx2.Response, status: int, media_type: str, body: httpx2.AsyncByteStream
) -> httpx2.Response:
    headers = [(name, value) for name, value in response.headers.raw if name.decode().lower() not in _BODY_HEADERS]
    headers.append((b"content-type", media_type.encode()))
    return httpx2.Response(status, headers=headers, stream=body, request=response.request)


async def _read_body(response: httpx2.Response) -> str | None:
    """None if it is too large."""
    body = bytearray()
    try:
        async for chunk in response.aiter_bytes():
            body += chunk
            if len(body) > MAX_MESSAGE:
                return None
    finally:
        await response.aclose()
    return body.decode(errors="replace")


class _MCPEventStream(httpx2.AsyncByteStream):
    """With the `id` of the request that the stream belongs to, replies to any other are left out."""

    def __init__(self, response: httpx2.Response, id: object, unanswered: dict[str, object]) -> None:
        self._response = response
        self._id = id
        self._unanswered = unanswered
        self._last_event = response.request.headers.get("last-event-id", "")

    async def __aiter__(self) -> AsyncIterator[bytes]:
        body = _TerminatedEventStream(self._response)
        terminated = _with_body(self._response, 200, _EVENT_STREAM, body)
        terminated.encoding = "utf-8-sig"
        async for event in httpx2.EventSource(terminated, max_event_size=MAX_MESSAGE):
            messages = decode_messages(event.data, self._id) if event.event == "message" else []
            if body.has_ended and not messages:  # It was cut short, and a resumed stream has to bring it again.
                continue
            payloads = [event.data.replace("\n", "")]
            if event.event == "message":
                messages = self._without_other_replies(messages or unreadable_reply(event.data, "is not JSON"))
                # An empty payload still carries the event's id.
                payloads = [encode_message(message) for message in messages] or [""]
            self._note_position(event.id, is_answered=any("method" not in message for message in messages))
            fields = {"event": event.event, "id": event.id or None, "retry": event.retry}
            head = "".join(f"{name}: {value}\n" for name, value in fields.items() if value is not None)
            for payload in payloads:
                yield f"{head}data: {payload}\n\n".encode()

    def _without_other_replies(self, messages: list[Json]) -> list[Json]:
        return [each for each in messages if self._id is None or "method" in each or _is_reply_to(each, self._id)]

    def _note_position(self, event_id: str, *, is_answered: bool) -> None:
        if self._id is None:
            return
        self._unanswered.pop(self._last_event, None)
        self._last_event = event_id or self._last_event
        if self._last_event and not is_answered:
            self._unanswered[self._last_event] = self._id

    async def aclose(self) -> None:
        await self._response.aclose()


class _TerminatedEventStream(httpx2.AsyncByteStream):
    """A stream of events, with the blank line that some servers leave out after the last."""

    def __init__(self, response: httpx2.Response) -> None:
        self.has_ended = False
        self._response = response

    async def __aiter__(self) -> AsyncIterator[bytes]:
        failure = None
        try:
            async for chunk in self._response.aiter_bytes():
                yield chunk
        except httpx2.TransportError as error:
            failure = error
        self.has_ended = True
        yield b"\n\n"
        if failure:
            raise failure
