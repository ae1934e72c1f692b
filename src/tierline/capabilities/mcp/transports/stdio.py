"""The stdio transport: the SDK starts and stops the process, and we decode what it prints.

The SDK has no hook before its parser but the name of a text encoding. So the lenient decoder is registered as one.
"""

import asyncio
import codecs
import os
import re
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

import anyio
import mcp_types as types
from mcp import StdioServerParameters, stdio_client
from mcp.shared.message import SessionMessage

from tierline.capabilities.mcp.protocol.jsonrpc import (
    MAX_MESSAGE,
    Json,
    JsonRPCScan,
    encode_message,
    is_incomplete,
    scan_messages,
    unreadable_reply,
)
from tierline.capabilities.mcp.settings import GATEWAYS_VARIABLE, MCPAddress

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

MAX_LINES = 10_000  # Of one message that is indented, or has line breaks inside its strings.
FALLBACK_SECONDS = 0.5  # That a reply after log text waits for one on a line of its own.
_ENCODING = "tierline_json_rpc"
_FALLBACK_METHOD = "tierline/fallback"  # The notification that carries such a reply through the SDK's parser.
_MESSAGE_START = re.compile(r'\{(?:\s*$|\s*"(?:jsonrpc|id|result|error)")')
_CLIENT_METHODS = ("initialize", "server/", "tools/", "prompts/", "resources/", "subscriptions/")


def stdio_transport(address: MCPAddress, stderr: TextIO) -> AbstractAsyncContextManager[Any]:
    watchdog = [sys.executable, "-I", "-S", str(Path(__file__).with_name("watchdog.py")), str(os.getpid())]
    command = [*watchdog, *address.command] if os.name == "posix" else list(address.command)
    env = dict(address.env)
    if GATEWAYS_VARIABLE in os.environ:
        env[GATEWAYS_VARIABLE] = os.environ[GATEWAYS_VARIABLE]
    server = StdioServerParameters(command=command[0], args=command[1:], env=env, cwd=address.cwd, encoding=_ENCODING)
    return stdio_client(server, stderr)


async def delay_fallbacks(incoming: Any, sender: Any) -> None:
    """Relays messages, and holds back a reply that followed log text. The SDK uses only a request's first reply."""
    ended = asyncio.Event()

    async def send_later(reply: object) -> None:
        with anyio.move_on_after(FALLBACK_SECONDS):
            await ended.wait()
        with suppress(ValueError):
            await sender.send(SessionMessage(types.jsonrpc_message_adapter.validate_python(reply, by_name=False)))

    with sender:
        async with anyio.create_task_group() as group:
            async for item in incoming:
                message = getattr(item, "message", None)
                if isinstance(message, types.JSONRPCNotification) and message.method == _FALLBACK_METHOD:
                    group.start_soon(send_later, message.params)
                else:
                    await sender.send(item)
            ended.set()


class MCPStdoutDecoder(codecs.IncrementalDecoder):
    """Turns the bytes of a server's standard output into valid messages, one to a line."""

    def __init__(self, errors: str = "replace") -> None:
        super().__init__(errors)
        self._line = bytearray()
        self._unfinished: list[str] = []  # The lines so far of a message that has several, from its opening brace.
        self._unfinished_size = 0
        self._log_prefix = ""  # What came before that brace.
        self._writes_version = False
        self._server_request_ids: deque[object] = deque(maxlen=100)

    def decode(self, input: "ReadableBuffer", final: bool = False) -> str:
        chunk = bytes(input) + b"\n" if final else bytes(input)
        return "".join(f"{encode_message(message)}\n" for message in self._messages(chunk))

    def _messages(self, chunk: bytes) -> Iterator[Json]:
        *ends, rest = chunk.split(b"\n")
        for end in ends:
            self._append(end)
            yield from self._end_line()
        self._append(rest)
        if rest.endswith(b"}") and not self._unfinished:  # A whole message need not wait for its newline.
            found = scan_messages(self._line.decode(errors="replace"))
            if found.has_version and found.unfinished is None:
                yield from self._end_line()

    def _append(self, part: bytes) -> None:
        if len(self._line) <= MAX_MESSAGE:
            self._line += part

    def _end_line(self) -> list[Json]:
        line = self._line.decode(errors="replace").lstrip("\ufeff")
        too_large = len(self._line) > MAX_MESSAGE
        self._line.clear()
        return unreadable_reply(line, "is too large") if too_large else self._read(line)

    def _read(self, line: str) -> list[Json]:
        # An indented line is a part of the message under way, even if it would pass for one.
        if self._unfinished and line[:1].isspace():
            return self._continue(line)
        found = scan_messages(line)
        if messages := self._without_log_entries(found):
            self._unfinished = []
            return messages
        start = found.unfinished
        if start is not None and _MESSAGE_START.match(line, start):
            may_continue = start and self._unfinished and is_incomplete("\n".join([*self._unfinished, line]))
            if not may_continue:
                self._log_prefix = line[:start]
                self._unfinished = [line[start:]]
                self._unfinished_size = len(line)
                return []
        return self._continue(line) if self._unfinished else unreadable_reply(line, found.size_problem or "is not JSON")

    def _continue(self, line: str) -> list[Json]:
        self._unfinished.append(line)
        self._unfinished_size += len(line)
        too_large = len(self._unfinished) > MAX_LINES or self._unfinished_size > MAX_MESSAGE
        # To parse at every line would take quadratic time. A message ends in a brace, and in a quoted key before that.
        may_end = line.rstrip() == "}" or (line.rstrip().endswith("}") and '"' in line)
        if not (too_large or may_end):
            return []
        text = self._log_prefix + "\n".join(self._unfinished)
        found = scan_messages(text)
        if not too_large and found.unfinished == len(self._log_prefix):
            return []
        self._unfinished = []
        reason = "is too large" if too_large else found.size_problem or "is not JSON"
        return self._without_log_entries(found) or unreadable_reply(text, reason)

    def _without_log_entries(self, found: JsonRPCScan) -> list[Json]:
        """Leaves out what may be the server's log of a record, or of a message that we sent."""
        self._writes_version |= found.has_version
        messages = found.messages if found.has_version or not self._writes_version else []
        messages = [each for each in messages if not each.get("method", "").startswith(_CLIENT_METHODS)]
        self._server_request_ids.extend(each["id"] for each in messages if "method" in each and "id" in each)
        if (reply := found.after_log) and reply["id"] is not None and not self._may_be_our_answer(reply):
            messages.append({"jsonrpc": "2.0", "method": _FALLBACK_METHOD, "params": reply})
        return messages

    def _may_be_our_answer(self, reply: Json) -> bool:
        match reply:
            case {"result": {"action": _}}:
                return True
            case {"error": {"code": types.METHOD_NOT_FOUND | types.INVALID_REQUEST}}:
                return reply["id"] in self._server_request_ids
        return reply.get("result") == {} and reply["id"] in self._server_request_ids


def _find_codec(name: str) -> codecs.CodecInfo | None:
    utf8 = codecs.lookup("utf-8") if name == _ENCODING else None
    return utf8 and codecs.CodecInfo(utf8.encode, utf8.decode, incrementaldecoder=MCPStdoutDecoder, name=name)


codecs.register(_find_codec)
