"""A server on loopback that sends exactly the bytes that a test gives it, and short ways to write those."""

import asyncio
import json

from aiohttp import web

from tierline import Model
from tierline.core.messages import ModelStreamHandler, Request
from tierline.foundation.models.parsing.reply_builder import ReplyBuilder
from tierline.foundation.models.protocols import PROTOCOL_ADAPTERS
from tierline.foundation.models.providers.catalogue import ProviderConfig
from tierline.foundation.models.settings import ModelSettings
from tierline.foundation.models.transport.response_body import ResponseBodyParser

KEY = "sk-test-0123456789abcdef"
DONE = "data: [DONE]\n\n"
PROVIDERS = {"chat": "openai-chat", "responses": "openai", "anthropic": "anthropic", "gemini": "gemini"}


def event(**fields):
    return f"data: {json.dumps(fields)}\n\n"


def delta(finish=None, **fields):
    return event(choices=[{"delta": fields, "finish_reason": finish}])


def fragment(arguments="", name=None, **fields):
    return delta(tool_calls=[{"function": {"name": name, "arguments": arguments}, **fields}])


def says(text, input=1):
    return [
        delta("stop", content=text),
        event(choices=[], usage={"prompt_tokens": input, "completion_tokens": 1}),
        DONE,
    ]


def refuses(status, message="No.", headers=None, **error):
    return web.json_response({"error": {"message": message, **error}}, status=status, headers=headers)


class Wire:
    """Sends its responses in turn. A list is a stream, in which None is silence and a number is a pause."""

    def __init__(self):
        self.responses, self.paths, self.headers, self.bodies = [], [], [], []
        self._over = asyncio.Event()

    async def start(self, **options):
        app = web.Application(client_max_size=2**27)
        app.router.add_post("/{rest:.*}", self._handle)
        self._runner = web.AppRunner(app, access_log=None)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, **options).start()
        self.url = f"http{'s' if options else ''}://127.0.0.1:{self._runner.addresses[0][1]}"
        return self

    async def stop(self):
        self._over.set()
        await self._runner.cleanup()

    def __call__(self, *responses, spec="openai-chat:m", **options):
        """A model that gets these responses."""
        self.responses += responses
        return Model(spec, **{"base_url": self.url, "api_key": KEY, "retries": 0} | options)

    async def _handle(self, request):
        self.paths.append(request.raw_path)
        self.headers.append(request.headers)
        self.bodies.append(await request.json())
        response = self.responses.pop(0)
        if isinstance(response, dict):
            return web.json_response(response)
        if not isinstance(response, list):
            return response
        stream = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await stream.prepare(request)
        for piece in response:
            if piece is None or isinstance(piece, float):
                await (self._over.wait() if piece is None else asyncio.sleep(piece))
            elif piece == "reset":
                request.transport.close()
            else:
                await stream.write(piece if isinstance(piece, bytes) else piece.encode())
        return stream


def decode(protocol, pieces, tools=()):
    """Read a response body with no server, in exactly these pieces."""
    builder = ReplyBuilder(Request((), tools=tools), ModelStreamHandler())
    reader = PROTOCOL_ADAPTERS[protocol]("m", ProviderConfig("", protocol), ModelSettings(), "").create_reader(builder)
    body = ResponseBodyParser(reader.feed)
    for piece in pieces:
        if not body.done:
            body.feed(piece)
    if not body.done:
        body.end()
    reader.close()
    return builder.build(0)
