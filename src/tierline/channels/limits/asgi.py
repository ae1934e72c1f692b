"""Limits on one HTTP request, for every server: its body is measured, and the client must read its reply."""

import asyncio
import json
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from tierline.channels.limits.json_payload import JsonLimitError, check_json
from tierline.channels.limits.memory_quota import FREE_BYTES, MemoryClaim, MemoryQuota, MemoryQuotaError

BODY_SECONDS = 60.0
STALL_SECONDS = 60.0  # A client that takes nothing for so long is dropped,
CROWDED_STALL_SECONDS = 2.0  # or for so long, while another request of its user waits for memory.
SEND_CHUNK_BYTES = 64 << 10
MAX_ERROR = 4000  # Characters. An error may quote what it refuses.
_BODY_COPIES = 3  # As it came, parsed and validated.
_VALUE_BYTES = 200


class RequestRefusedError(Exception):
    def __init__(self, status: int, message: str, headers: dict[str, str] | None = None) -> None:
        self.response = error_response(status, message, headers)


def error_response(status: int, message: str, headers: dict[str, str] | None = None) -> Response:
    return Response(json.dumps({"error": message[:MAX_ERROR]}), status, headers, "application/json")


@asynccontextmanager
async def enforce_request_limits(
    scope: Scope, receive: Receive, send: Send, claim: MemoryClaim, max_body: int
) -> AsyncIterator[tuple[Receive, Send]]:
    """Raises `RequestRefusedError` for too costly a body. The block is cancelled if the client stops reading."""
    stalled = asyncio.timeout(None)
    reply = _PacedReply(scope, send, claim.quota, stalled)
    try:
        body = _ReplayedBody(await _read_body_within_limits(Headers(scope=scope), receive, claim, max_body), receive)
        async with stalled:
            yield body, reply
    except TimeoutError:
        if not stalled.expired():
            raise
    finally:
        reply.close()
        claim.release()


def dropped_reply_log_filter(record: logging.LogRecord) -> bool:
    """ASGI has no way to close a connection but to leave its reply unfinished, which uvicorn logs as an error."""
    return record.msg != "ASGI callable returned without completing response."


async def _read_body_within_limits(headers: Headers, receive: Receive, claim: MemoryClaim, max_body: int) -> bytes:
    too_large = f"A request may have {max_body >> 20} MiB. Send less at once."
    length = headers.get("content-length", "")
    if length.isdecimal() and (len(length) > 18 or int(length) > max_body):
        raise RequestRefusedError(413, too_large)
    body = bytearray()
    more = True
    try:
        await claim.hold("body", _BODY_COPIES * int(length) if length.isdecimal() else 0)
        async with asyncio.timeout(BODY_SECONDS):
            while more:
                if (message := await receive())["type"] != "http.request":
                    raise RequestRefusedError(400, "The request was cut short.")
                body += message.get("body", b"")
                more = message.get("more_body", False)
                if len(body) > max_body:
                    raise RequestRefusedError(413, too_large)
                if not length.isdecimal():
                    await claim.hold("body", _BODY_COPIES * len(body))
        whole = bytes(body)
        body.clear()
        await claim.hold("values", _VALUE_BYTES * check_json(whole))
    except TimeoutError:
        raise RequestRefusedError(408, f"A request's body has to arrive within {BODY_SECONDS:g} s.") from None
    except JsonLimitError as error:
        raise RequestRefusedError(400, str(error)) from None
    except MemoryQuotaError as error:
        raise RequestRefusedError(429, str(error), {"Retry-After": "1"}) from None
    return whole


class _ReplayedBody:
    """Gives the body that was read, and then whatever follows it."""

    def __init__(self, body: bytes, receive: Receive) -> None:
        self._messages: list[Message] = [{"type": "http.request", "body": body}]
        self._receive = receive

    async def __call__(self) -> Message:
        return self._messages.pop() if self._messages else await self._receive()


class _PacedReply:
    """Sends in small pieces. A server buffers all that it is given at once, and never gives up on its client."""

    def __init__(self, scope: Scope, send: Send, quota: MemoryQuota, stalled: asyncio.Timeout) -> None:
        self._method = scope["method"]
        self._send = send
        self._quota = quota
        self._stalled = stalled
        self._unsent = 0
        self._replaced = False
        self._sending = asyncio.Lock()  # A ping must not come between the pieces of an event.
        self._timer: asyncio.TimerHandle | None = None

    async def __call__(self, message: Message) -> None:
        async with self._sending:
            if self._replaced:
                return
            if message["type"] == "http.response.start":
                length = Headers(raw=list(message.get("headers", ()))).get("content-length", 0)
                self._replaced = not self._reserve_unsent(int(length))
                if self._replaced:
                    await self._refuse()
                else:
                    await self._send_or_time_out(message)
            elif self._unsent:
                await self._send_in_chunks(message)
            elif self._reserve_unsent(len(message.get("body", b""))):  # An event of a stream.
                await self._send_in_chunks(message)
                self._release_unsent()
            else:
                self._replaced = True
                self._stalled.reschedule(asyncio.get_running_loop().time())

    def close(self) -> None:
        self._release_unsent()
        if self._timer:
            self._timer.cancel()

    def _reserve_unsent(self, size: int) -> bool:
        """Returns whether there is room. The bytes are in memory by now, so it is too late to wait for any."""
        if size <= FREE_BYTES:
            return True
        if self._quota.unsent and self._quota.unsent + size > self._quota.limit // 2:
            return False
        self._unsent = size
        self._quota.unsent += size
        return True

    def _release_unsent(self) -> None:
        self._quota.unsent -= self._unsent
        self._unsent = 0

    async def _send_in_chunks(self, message: Message) -> None:
        body = message.get("body", b"")
        start = 0
        while len(body) - start > SEND_CHUNK_BYTES:
            await self._send_or_time_out({**message, "body": body[start : start + SEND_CHUNK_BYTES], "more_body": True})
            start += SEND_CHUNK_BYTES
        await self._send_or_time_out({**message, "body": body[start:]} if start else message)

    async def _refuse(self) -> None:
        reason = "You have too many large replies unread."
        if self._method == "GET":
            refusal = error_response(429, f"{reason} Read or close them.", {"Retry-After": "1"})
        else:  # Clients repeat a request after a 429.
            refusal = error_response(507, f"{reason} This request was carried out, but its reply is withheld.")
        await self._send_or_time_out(
            {"type": "http.response.start", "status": refusal.status_code, "headers": refusal.raw_headers}
        )
        await self._send_or_time_out({"type": "http.response.body", "body": refusal.body})

    async def _send_or_time_out(self, message: Message) -> None:
        self._check_for_stall(0.0)
        try:
            await self._send(message)
        finally:
            if self._timer:
                self._timer.cancel()

    def _check_for_stall(self, waited: float) -> None:
        loop = asyncio.get_running_loop()
        if waited >= STALL_SECONDS or (waited and self._quota.waiting):
            self._stalled.reschedule(loop.time())
        else:
            self._timer = loop.call_later(CROWDED_STALL_SECONDS, self._check_for_stall, waited + CROWDED_STALL_SECONDS)
