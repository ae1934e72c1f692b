"""`StrictProvider`, which serves one script in any of five protocols. Invalid requests never reach the script."""

import asyncio
import json
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from email.message import Message as Headers
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple, Self
from urllib.parse import unquote

from msgspec.structs import replace

from tierline.core.errors import ModelError, UsageError
from tierline.core.messages import ModelStreamHandler, Reply, Request
from tierline.foundation.models.model import Model
from tierline.testing.scripted import Scripted, ScriptedTurn, ScriptFunction
from tierline.testing.strict import server_tool_calls, services
from tierline.testing.strict.anthropic import messages_api
from tierline.testing.strict.bedrock import converse
from tierline.testing.strict.credentials import StrictCredentialChecker
from tierline.testing.strict.gemini import generate_content
from tierline.testing.strict.openai import chat_completions, responses
from tierline.testing.strict.prompt_cache import MockPromptCache
from tierline.testing.strict.protocol import StrictProtocolHandler, StrictRequest, StrictStopReason
from tierline.testing.strict.reasoning import MockReasoningState
from tierline.testing.strict.rules import RequestRejectedError, require
from tierline.testing.strict.services import StrictProtocolName

_PROTOCOL_HANDLERS: dict[str, StrictProtocolHandler] = {
    "chat": chat_completions,
    "responses": responses,
    "anthropic": messages_api,
    "gemini": generate_content,
    "converse": converse,
}
_PROTOCOLS_WITH_PAUSE = ("anthropic", "gemini")
_UNSCRIPTED_TOKENS = ((0, 0), (10, 10))  # Of a bare `Reply`, and of any other turn.


class _StrictHTTPResponse(NamedTuple):
    status: int
    headers: dict[str, str]
    pieces: Iterable[str | bytes]


class StrictProvider:
    """A local server for tests that refuses what a real provider would. It runs for the length of a `with` block.

    `base_url` is what the protocol's official SDK takes. `requests` holds the body of each request, `paths` its path,
    and `headers` its headers, whose names may be given in any case. `rejections` holds the reason for each request
    that broke a rule. A request that names a known model is held to that model's rules too. A scripted `ModelError`
    is sent as that protocol reports such a failure.

    Args:
        protocol: By default "chat", or the provider's.
        provider: The entry of the catalogue that the server stands for, such as "mistral" or "vertex".
        token: The only bearer token that is accepted, or a function that gives it for each request.
        aws_secret_key: Bedrock's requests must be signed with this key, unless they have the `token`.
        count_tokens: Report usage from the size of each request, with a prompt cache, unless the script gives it.
        window: Refuse a request of more tokens than this.
        turns: The script, as `Scripted` takes it.

    Example:
        with StrictProvider(call("stock", sku="A-17"), "We have 7.", protocol="responses") as server:
            await Agent(server.model(), tools=[stock]).run("How many A-17?")
        assert server.rejections == []
    """

    def __init__(
        self,
        *turns: ScriptedTurn | ScriptFunction,
        protocol: StrictProtocolName | None = None,
        provider: str | None = None,
        token: str | Callable[[], str] | None = None,
        aws_secret_key: str | None = None,
        count_tokens: bool = False,
        window: int | None = None,
    ) -> None:
        self._service = services.find_service(protocol, provider)
        if aws_secret_key is not None and self._service.cloud != "aws":
            raise UsageError(f"{self._service.name} takes no AWS signature. Name one of the Bedrock providers.")
        self._handler = _PROTOCOL_HANDLERS[self._service.protocol]
        self._credentials = StrictCredentialChecker(token, aws_secret_key)
        self._cache = MockPromptCache() if count_tokens else None
        self._window = window
        self._script = Scripted(*turns)
        self._reasoning_states: dict[str, MockReasoningState] = {}
        self._lock = threading.Lock()
        self.requests: list[Any] = []
        self.paths: list[str] = []
        self.headers: list[Headers] = []
        self.rejections: list[str] = []

    def __enter__(self) -> Self:
        self._server = _StrictHTTPServer(("127.0.0.1", 0), _StrictRequestHandler)
        self._server.provider = self
        self.base_url: str = f"http://127.0.0.1:{self._server.server_port}{self._service.root}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.shutdown()
        self._server.server_close()

    def model(self, retries: int = 0, name: str = "strict", **options: Any) -> Model:
        """A model that talks to this server. The options are `Model`'s, so `api_key=None` leaves the key out."""
        options = {"base_url": self.base_url, "api_key": "none"} | options
        return Model(f"{self._service.name}:{name}", retries=retries, **options)

    def _respond(self, path: str, headers: Headers, raw: bytes) -> _StrictHTTPResponse:
        root = self._service.root
        pattern = self._service.route or self._handler.ROUTE
        route = pattern.fullmatch(path, len(root)) if path.startswith(root) else None
        if not route:
            message = f"No such route. This server has {root}{pattern.pattern}"
            return _json_response(404, {"error": {"message": message}})
        try:
            exchange = self._receive(path, route.groupdict(), headers, raw)
            request = self._handler.read_request(exchange)
            self._check_window(exchange)
        except RequestRejectedError as error:
            return self._reject(error)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            return self._reject(RequestRejectedError(f"Malformed request: {error!r}"))
        return self._serve_reply(exchange, request)

    def _receive(self, path: str, route: dict[str, Any], headers: Headers, raw: bytes) -> StrictRequest:
        body = json.loads(raw)
        with self._lock:
            self.requests.append(body)
            self.paths.append(path)
            self.headers.append(headers)
        self._credentials.check(self._service, path, headers, raw)
        fields = body | route  # Some services have the model, and whether to stream, in the path.
        require(fields.get("model"), "No model is named.")
        model = unquote(fields["model"])
        state = self._reasoning_states.setdefault(model, MockReasoningState(f"{self._service.name}:{model}"))
        return StrictRequest(self._service, model, bool(fields.get("stream")), headers, body, len(raw), state)

    def _check_window(self, exchange: StrictRequest) -> None:
        if self._window is not None:
            tokens = self._handler.build_prompt(exchange).tokens
            require(tokens <= self._window, self._handler.overflow_message(tokens, self._window), "overflow")

    def _serve_reply(self, exchange: StrictRequest, request: Request) -> _StrictHTTPResponse:
        binary = self._service.protocol == "converse"
        headers = {"Content-Type": converse.STREAM_CONTENT_TYPE if binary else "text/event-stream"}
        stop: StrictStopReason
        try:
            reply = self._reply(exchange, request)
            stop = "calls" if reply.stop == "end" and reply.tool_calls else reply.stop
        except ModelError as error:
            if binary and exchange.streaming and (frames := converse.encode_stream_error(error)):
                return _StrictHTTPResponse(200, headers, frames)
            if error.kind != "refusal":
                return self._fail(error)
            reply = Reply()
            stop = "refusal"  # To every protocol, a refusal is a reply like another.
        exchange.reasoning_state.record(request.messages, reply)
        if exchange.streaming:
            return _StrictHTTPResponse(200, headers, self._handler.encode_stream(exchange, reply, stop))
        return _json_response(200, self._handler.encode_reply(exchange, reply, stop))

    def _reply(self, exchange: StrictRequest, request: Request) -> Reply:
        """The script's next turn, as far as this service could have said it."""
        reply = asyncio.run(self._script.reply(request, ModelStreamHandler()))
        reply = server_tool_calls.keep_declared_calls(reply, exchange.server_tools)
        if reply.stop == "pause" and (reply.tool_calls or self._service.protocol not in _PROTOCOLS_WITH_PAUSE):
            reply = replace(reply, stop="end")
        if self._cache:
            counted = self._cache.count(exchange.model, self._handler.build_prompt(exchange), reply)
            if (reply.usage.input_tokens, reply.usage.output_tokens) in _UNSCRIPTED_TOKENS:
                return counted
        return reply

    def _reject(self, error: RequestRejectedError) -> _StrictHTTPResponse:
        self.rejections.append(str(error))
        return self._fail(error)

    def _fail(self, error: ModelError) -> _StrictHTTPResponse:
        failure = self._handler.encode_error(error, self._service)
        response = _json_response(failure.status, failure.body)
        response.headers.update(failure.headers)
        if failure.retry_after is not None:
            response.headers["Retry-After"] = f"{failure.retry_after:g}"
        return response


def _json_response(status: int, body: Any) -> _StrictHTTPResponse:
    return _StrictHTTPResponse(status, {"Content-Type": "application/json"}, [json.dumps(body)])


class _StrictHTTPServer(ThreadingHTTPServer):
    provider: StrictProvider
    request_queue_size = 256


class _StrictRequestHandler(BaseHTTPRequestHandler):
    server: _StrictHTTPServer
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        raw = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        response = self.server.provider._respond(self.path, self.headers, raw)
        with suppress(ConnectionError):  # The client was cancelled or killed.
            self.send_response(response.status)
            for name, value in response.headers.items():
                self.send_header(name, value)
            self.end_headers()
            for piece in response.pieces:
                self.wfile.write(piece if isinstance(piece, bytes) else piece.encode())

    def log_message(self, format: str, *args: Any) -> None:
        """Stay quiet."""
