"""The stdio transport: the SDK starts and stops the process, and we decode what it prints.

The SDK has no hook before its parser but the name of a text encoding. So the lenient decoder is registered as one.
"""

import codecs
import os
import re
import sys
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from mcp import StdioServerParameters, stdio_client

from tierline.capabilities.mcp.address import GATEWAYS, Address
from tierline.capabilities.mcp.decoding import MAX_MESSAGE, Json, encoded, is_incomplete, messages_in, unreadable_reply

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

MAX_LINES = 10_000  # Of one message that is indented, or has line breaks inside its strings.
_ENCODING = "tierline_json_rpc"
_OPENING = re.compile(r'\{(?:\s*$|\s*"(?:jsonrpc|id|result|error)")')


def stdio_transport(address: Address, errors: TextIO) -> AbstractAsyncContextManager[Any]:
    keeper = [sys.executable, "-I", "-S", str(Path(__file__).with_name("keeper.py")), str(os.getpid())]
    program, *words = [*keeper, *address.command] if os.name == "posix" else address.command
    env = {**address.env, **({GATEWAYS: os.environ[GATEWAYS]} if GATEWAYS in os.environ else {})}
    server = StdioServerParameters(command=program, args=words, env=env, cwd=address.cwd, encoding=_ENCODING)
    return stdio_client(server, errors)


class StdoutDecoder(codecs.IncrementalDecoder):
    """Turns the bytes of a server's standard output into valid messages, one to a line."""

    def __init__(self, errors: str = "replace") -> None:
        super().__init__(errors)
        self._line = bytearray()
        self._unfinished: list[str] = []  # The lines so far of a message that has several.
        self._unfinished_size = 0

    def decode(self, input: "ReadableBuffer", final: bool = False) -> str:
        return "".join(f"{encoded(message)}\n" for message in self._messages(bytes(input)))

    def _messages(self, chunk: bytes) -> Iterator[Json]:
        *ends, rest = chunk.split(b"\n")
        for end in ends:
            self._append(end)
            line = self._line.decode(errors="replace").lstrip("\ufeff")
            too_large = len(self._line) > MAX_MESSAGE
            self._line.clear()
            yield from unreadable_reply(line, "is too large") if too_large else self._read(line)
        self._append(rest)

    def _append(self, part: bytes) -> None:
        if len(self._line) <= MAX_MESSAGE:
            self._line += part

    def _read(self, line: str) -> list[Json]:
        # An indented line is a part of the message under way, even if it would pass for one.
        is_inner = self._unfinished and line[:1].isspace() and '"jsonrpc"' not in line
        if not is_inner and (found := messages_in(line)):
            self._unfinished = []
            return found
        if _OPENING.match(line) and is_incomplete(line):
            self._unfinished = [line]
            self._unfinished_size = len(line)
            return []
        return self._continue(line) if self._unfinished else unreadable_reply(line, "is not JSON")

    def _continue(self, line: str) -> list[Json]:
        self._unfinished.append(line)
        self._unfinished_size += len(line)
        too_large = len(self._unfinished) > MAX_LINES or self._unfinished_size > MAX_MESSAGE
        # To parse at every line would take quadratic time. A message ends in a brace, and in a quoted key before that.
        may_end = line.rstrip() == "}" or (line.rstrip().endswith("}") and '"' in line)
        if not (too_large or may_end):
            return []
        text = "\n".join(self._unfinished)
        if not too_large and is_incomplete(text):
            return []
        self._unfinished = []
        return messages_in(text) or unreadable_reply(text, "is too large" if too_large else "is not JSON")


def _find_codec(name: str) -> codecs.CodecInfo | None:
    utf8 = codecs.lookup("utf-8") if name == _ENCODING else None
    return utf8 and codecs.CodecInfo(utf8.encode, utf8.decode, incrementaldecoder=StdoutDecoder, name=name)


codecs.register(_find_codec)
