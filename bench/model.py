"""A scripted Chat Completions server on loopback, whose reply depends only on the history that it is sent.

The prompt carries the script. The model calls `lookup` with the key after the last result that it can see, and then
answers with the number of results in the request, which proves that the whole history came. No body is parsed, so the
server keeps up. `python -m bench.model [LOG]` prints its URL.
"""

import asyncio
import itertools
import json
import re
import sys
import time
from functools import cache, partial
from pathlib import Path

from bench.job import ERRAND

SCRIPT = re.compile(rb"bench steps=(\d+) chunks=(\d+) latency=(\d+)")
LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)
STREAM = re.compile(rb'"stream": ?true')
TAG = b"[[k"
USAGE = {"prompt_tokens": 10, "completion_tokens": 10, "total_tokens": 20}
STREAM_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
WHOLE_HEAD = b"HTTP/1.1 %s\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n"

Call = tuple[str, str]
numbers = itertools.count(1)


def envelope(number: int, kind: str, **fields: object) -> bytes:
    head = {"id": f"chatcmpl-{number}", "object": kind, "created": 1700000000, "model": "mock"}
    return json.dumps(head | fields, separators=(",", ":")).encode()


def frame(data: bytes) -> bytes:
    return b"%x\r\ndata: %s\n\n\r\n" % (len(data) + 8, data)


def delta(number: int, change: dict[str, object], finish: str | None = None) -> bytes:
    choice = {"index": 0, "delta": change, "finish_reason": finish}
    return frame(envelope(number, "chat.completion.chunk", choices=[choice]))


def streamed(number: int, words: list[str], call: Call | None) -> bytes:
    word = cache(lambda text: delta(number, {"content": text}))
    frames = [STREAM_HEAD, delta(number, {"role": "assistant"}), *map(word, words)]
    if call:
        name, arguments = call
        start = {"id": f"call_{number}", "type": "function", "function": {"name": name, "arguments": ""}}
        rest = [{"function": {"arguments": part}} for part in (arguments[:7], arguments[7:])]
        frames += [delta(number, {"tool_calls": [{"index": 0} | part]}) for part in (start, *rest)]
    frames.append(delta(number, {}, "tool_calls" if call else "stop"))
    frames.append(frame(envelope(number, "chat.completion.chunk", choices=[], usage=USAGE)))
    return b"".join([*frames, frame(b"[DONE]"), b"0\r\n\r\n"])


def whole(number: int, words: list[str], call: Call | None) -> bytes:
    message: dict[str, object] = {"role": "assistant", "content": "".join(words) or None}
    if call:
        function = {"name": call[0], "arguments": call[1]}
        message["tool_calls"] = [{"id": f"call_{number}", "type": "function", "function": function}]
    choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if call else "stop"}
    body = envelope(number, "chat.completion", choices=[choice], usage=USAGE)
    return WHOLE_HEAD % (b"200 OK", len(body)) + body


def turn(body: bytes, steps: int, chunks: int) -> tuple[list[str], Call | None]:
    at = body.rfind(TAG)
    done = int(body[at + len(TAG) : body.index(b"]]", at)]) if at >= 0 else 0
    if done < steps:
        return [], ("lookup", f'{{"key": "k{done + 1}"}}')
    words = [f"seen={body.count(TAG)}", *[" tok"] * (chunks - 1)]
    # smolagents stops only through this tool.
    return words, ("final_answer", '{"answer": "done"}') if b'"final_answer"' in body else None


def errand(body: bytes) -> tuple[list[str], Call | None]:
    """As the clerk, makes two calls. As the manager, uses the tool that it has to delegate, and repeats the answer."""
    request = json.loads(body)
    tools = {tool["function"]["name"]: tool["function"]["parameters"] for tool in request["tools"]}
    if "order" in tools:
        done = body.count(TAG)
        return ([f"seen={done}"], None) if done > 1 else ([], (["lookup", "order"][done], f'{{"key": "k{done + 1}"}}'))
    if request["messages"][-1]["role"] == "tool":
        return re.findall(r"seen=\d+", json.dumps(request["messages"][-1]))[:1] or ["The clerk gave no answer."], None
    name = next(name for name in tools if name == "clerk" or name.startswith("delegate"))
    return [], (name, json.dumps({key: "clerk" if key == "member_id" else ERRAND for key in tools[name]["required"]}))


def note(log: Path, body: bytes) -> None:
    with log.open("a") as file:
        file.write(json.dumps({"time": time.time(), "body": json.loads(body)}) + "\n")


async def serve(log: Path | None, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    try:
        while True:
            length = LENGTH.search(await reader.readuntil(b"\r\n\r\n"))
            body = await reader.readexactly(int(length[1])) if length else b""
            if not (script := SCRIPT.search(body)) and ERRAND.encode() not in body:
                writer.write(WHOLE_HEAD % (b"400 Bad Request", 2) + b"{}")
                continue
            if log:
                note(log, body)
            steps, chunks, latency = map(int, script.groups()) if script else (0, 0, 0)
            if latency:
                await asyncio.sleep(latency / 1000)
            reply = turn(body, steps, chunks) if script else errand(body)
            writer.write((streamed if STREAM.search(body) else whole)(next(numbers), *reply))
            await writer.drain()
    except (asyncio.IncompleteReadError, ConnectionError):
        pass
    finally:
        writer.close()


async def main(log: Path | None) -> None:
    server = await asyncio.start_server(partial(serve, log), "127.0.0.1", 0, backlog=4096, limit=1 << 22)
    print(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1", flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1]) if sys.argv[1:] else None))
