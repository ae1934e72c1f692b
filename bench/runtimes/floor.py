"""No framework: the least that a step costs on aiohttp. It checks nothing, and encodes each message once.

A variant commits each message to SQLite, with that `synchronous` setting. NORMAL is what Tierline uses around a read.
"""

import json
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, closing, contextmanager
from typing import Any

import aiohttp
from msgspec import Struct
from msgspec.json import Decoder, encode

from bench.job import STORE, Job, Run, lookup

HEADERS = {"authorization": "Bearer none", "content-type": "application/json"}
SCHEMA = {"type": "object", "properties": {"key": {"type": "string"}}, "required": ["key"]}
TOOLS = [{"type": "function", "function": {"name": "lookup", "description": "Look up a key.", "parameters": SCHEMA}}]
OPENING = encode({"model": "mock", "stream": True, "tools": TOOLS})[:-1] + b',"messages":['


class Function(Struct):
    arguments: str = ""


class Call(Struct):
    function: Function
    id: str = ""


class Delta(Struct):
    content: str = ""
    tool_calls: tuple[Call, ...] = ()


class Choice(Struct):
    delta: Delta


class Chunk(Struct):
    choices: list[Choice]


decode = Decoder(Chunk).decode


@contextmanager
def journal(synchronous: str) -> Iterator[Callable[[str, bytes], object]]:
    if not synchronous:
        yield lambda session, message: None
        return
    import sqlite3

    with closing(sqlite3.connect(STORE / "floor.db", isolation_level=None)) as db:
        db.executescript(f"PRAGMA journal_mode=WAL; PRAGMA synchronous={synchronous}; CREATE TABLE log (session, body)")
        yield lambda session, message: db.execute("INSERT INTO log VALUES (?, ?)", (session, message))


async def ask(client: aiohttp.ClientSession, url: str, history: list[bytes]) -> tuple[str, str, str]:
    """The reply's text, and its call's id and arguments."""
    text, call, arguments, rest = [], "", "", b""
    async with client.post(url, data=b"".join((OPENING, b",".join(history), b"]}"))) as response:
        async for data in response.content.iter_any():
            *events, rest = (rest + data).split(b"\n\n")
            for event in events:
                for choice in decode(event[6:]).choices if event != b"data: [DONE]" else ():
                    text.append(choice.delta.content)
                    for piece in choice.delta.tool_calls:
                        call, arguments = call or piece.id, arguments + piece.function.arguments
    return "".join(text), call, arguments


@asynccontextmanager
async def build(job: Job) -> AsyncIterator[Run]:
    async def run(session: str, prompt: str | None) -> str:
        history: list[bytes] = []

        def append(**message: Any) -> None:
            history.append(encode(message))
            save(session, history[-1])

        append(role="user", content=prompt)
        while True:
            text, call, arguments = await ask(client, f"{job.url}/chat/completions", history)
            if not call:
                append(role="assistant", content=text)
                return text
            function = {"name": "lookup", "arguments": arguments}
            append(role="assistant", tool_calls=[{"id": call, "type": "function", "function": function}])
            append(role="tool", tool_call_id=call, content=await lookup(**json.loads(arguments)))

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), headers=HEADERS) as client:
        with journal(job.variant) as save:
            yield run
