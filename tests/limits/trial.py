"""What a trial of a limit is, and the helpers that trials share. Each runs in an empty folder of its own."""

import json
from collections.abc import Callable
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from tests.limits.document import documented_limits
from tests.support.faulty_servers import read_request, tcp_server
from tierline import Agent, Policy
from tierline.testing import Scripted, call

LIMITS = documented_limits()
CUT = "^cut$"


class Trial(NamedTuple):
    row: str
    attempt: Callable  # Given a size, it returns what came of it. A refusal begins with "error:".
    limit: int
    refusal: str | None  # A pattern. With None, only the limit itself is tried, and any answer will do.
    far: int
    slack: int  # How far from the limit to stay, where Tierline's own additions count towards it.


TRIALS: dict[str, Trial] = {}


def trial(name, row, index, refusal, attempt, *, times=100, slack=0):
    """Try the number at `index` in the row that begins with `row`: at it, one past it, and at so many `times` it."""
    (found,) = [each for each in LIMITS if each.startswith(row)]
    limit = int(LIMITS[found][index])
    assert name not in TRIALS
    TRIALS[name] = Trial(found, attempt, limit, refusal, limit * times, slack)


def costly(name, row, index, attempt):
    """Try input of the most expensive shape that the limit allows. It may be refused, but must not exhaust the host."""
    trial(name, row, index, None, attempt)


def cut(kept, size):
    return "cut" if kept < size else "whole"


def filled(size, unit, start="", end=""):
    """Text of exactly this size."""
    room = size - len(start) - len(end)
    return start + unit * (room // len(unit)) + " " * (room % len(unit)) + end


def nested(levels):
    value = []
    for _ in range(levels - 1):
        value = [value]
    return value


def write(name, content, size=0):
    """With a `size`, it is padded with spaces, or with a hole where that would be slow to write."""
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        written = file.write(content.encode() if isinstance(content, str) else content)
        if size > 300_000_000:
            file.truncate(size)
        else:
            file.write(b" " * (size - written))
    return path


def many_files(count, name="{}.txt", content=""):
    for number in range(count):
        write(name.format(number), content.format(number))


async def finished_calls(tools, *turns, **options):
    agent = Agent(Scripted(*turns, "Done."), tools=tools, policy=Policy(allow=["*"], taint="off"), **options)
    session = agent.session()
    result = await session.run("Go.")
    assert result.status == "completed", result
    return [event for event in await session.events() if event.type == "tool.finished"]


def told(finished):
    return str(finished.value) if finished.outcome == "ok" else f"error: {finished.outcome}: {finished.value}"


async def use(tools, name, /, **arguments):
    return told((await finished_calls([tools], call(name, **arguments)))[-1])


@contextmanager
def http_server(respond):
    """`respond` is given a path and a body, and returns a status, headers, and the pieces of a body."""

    def handle(connection):
        status, headers, pieces = respond(*read_request(connection))
        head = "".join(f"{name}: {value}\r\n" for name, value in (headers | {"Connection": "close"}).items())
        connection.sendall(f"HTTP/1.1 {status} OK\r\n{head}\r\n".encode())
        for piece in pieces:
            connection.sendall(piece.encode() if isinstance(piece, str) else piece)

    with tcp_server(handle) as port:
        yield f"http://127.0.0.1:{port}"


def padded(text, size):
    """In pieces, so that the server holds none of it."""
    yield text
    for start in range(len(text), size, 1 << 20):
        yield b" " * min(1 << 20, size - start)


def json_reply(value, size=0):
    return 200, {"Content-Type": "application/json"}, padded(json.dumps(value), size)


def redirects(count):
    def respond(path, _):
        hop = int(path.strip("/") or 0)
        return (302, {"Location": f"/{hop + 1}"}, []) if hop < count else json_reply("arrived")

    return respond
