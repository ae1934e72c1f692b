"""The backend for the embedded model, which runs on this machine.

With tools, every turn is one call that a grammar enforces. Without a grammar, a small model says that it acted and
does not.
"""

import re
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import msgspec
from msgspec.structs import replace

from tierline.core.errors import ModelError, UsageError
from tierline.core.json_values import map_text, replace_surrogates, to_json_value
from tierline.core.messages import FREE, ModelStreamHandler, Reply, Request, ToolCall, ToolSpec, UserMessage
from tierline.foundation.models.http_model import receive_reply
from tierline.foundation.models.local.call_format import (
    CALL_CLOSE_TAG,
    CALL_OPEN_TAG,
    AnswerStreamParser,
    ThoughtStreamParser,
    answer_tool_name,
)
from tierline.foundation.models.local.grammar import call_grammar, json_grammar, thought_prefix
from tierline.foundation.models.local.model_file import DEFAULT_LOCAL_MODEL, locate_model_file
from tierline.foundation.models.local.prompt import ZERO_WIDTH_SPACE, LocalPromptBuilder, with_text_files
from tierline.foundation.models.local.worker_manager import WORKER_API_KEY, ensure_worker
from tierline.foundation.models.local.worker_messages import LOCAL_CONTEXT_WINDOW
from tierline.foundation.models.parsing.reply_builder import ReplyBuilder, new_call_id
from tierline.foundation.models.parsing.tool_arguments import TRUNCATED_CALL_MESSAGE
from tierline.foundation.models.protocols.openai_chat import OpenAIChatReader
from tierline.foundation.models.settings import ModelSettings
from tierline.foundation.models.transport.endpoint import ModelEndpoint
from tierline.foundation.models.transport.failures import ProviderFailure
from tierline.foundation.models.transport.request_credential import RequestCredential
from tierline.foundation.system.extras import require_extra

MAX_OUTPUT = 2048  # Tokens. A model that repeats itself would otherwise go on until the window is full.
_CALL_NAME = re.compile(re.escape(CALL_OPEN_TAG) + r'\{"name": "([^"]+)"')
_SUPPORTED_SETTINGS = {"retries", "timeout", "temperature", "top_p", "max_tokens"}
_cached_prompt_builder = cache(LocalPromptBuilder)


class LocalModelBackend:
    """A model that runs on this machine. Nothing is fetched or loaded until the first reply."""

    secrets = (WORKER_API_KEY,)

    def __init__(self, name: str | None, settings: ModelSettings | None = None) -> None:
        self._settings = settings or ModelSettings()
        if other := msgspec.to_builtins(self._settings).keys() - _SUPPORTED_SETTINGS:
            raise UsageError(f"The embedded model has no setting {min(other)}. Leave it out.")
        require_extra("local", "The embedded model", "xllamacpp", "gguf", "huggingface_hub", "filelock", "numpy")
        self._path, self._repo = locate_model_file(name or DEFAULT_LOCAL_MODEL)
        self.name = f"local:{self._repo or self._path}" if name else "local"
        # Another model's window is known once it has loaded.
        self.window = LOCAL_CONTEXT_WINDOW if self._repo == DEFAULT_LOCAL_MODEL else None

    async def reply(self, request: Request, listener: ModelStreamHandler) -> Reply:
        await listener.attempt(self.name, FREE)
        if isinstance(last := request.messages[-1], UserMessage) and not all(file.is_text for file in last.files):
            raise ModelError("The embedded model reads text only. Name a model that takes images and PDFs.")
        worker = await ensure_worker(self._path, self._repo)
        self.window = worker.window
        request = await with_text_files(request, self.window)
        endpoint = _LocalWorkerEndpoint(worker.url)
        prompt_builder = _cached_prompt_builder(worker.template, worker.markers)
        body = {
            "messages": prompt_builder.build_messages(request),
            "stream": True,
            "stream_options": {"include_usage": True},
            "max_tokens": self._settings.max_tokens or MAX_OUTPUT,
            "temperature": self._settings.temperature or 0,
            "top_p": self._settings.top_p or 1,
            "chat_template_kwargs": {"enable_thinking": False},
        }

        async def generate(grammar: str | None, extract: Callable[[str], str]) -> tuple[Reply, str]:
            """Return all that the model wrote, and the part of it that was streamed to the listener."""
            handler = _FilteredStreamHandler(listener, extract)
            sent = msgspec.json.encode(body | {"grammar": grammar} if grammar else body)
            raw = await endpoint.request_reply(sent, handler)
            return replace(raw, text=raw.text.lstrip()), "".join(handler.pieces)

        if not request.tools:
            grammar = None if request.output is None else json_grammar(request.output)
            raw, text = await generate(grammar, str)
            return replace(raw, text=text)

        typed = request.output is not None

        async def turn(
            tools: Sequence[ToolSpec], output: dict[str, Any] | None
        ) -> tuple[Reply, str, AnswerStreamParser]:
            """As `generate`, with the thought moved from the text to the reasoning."""
            thought = ThoughtStreamParser(listener.reasoning)
            answer = AnswerStreamParser(answer_tool_name(tools), typed=typed)
            grammar = call_grammar(tools, output, thought_prefix(request.messages))
            raw, text = await generate(grammar, lambda piece: answer.feed(thought.feed(piece)))
            return replace(raw, text=raw.text.partition("\n")[2], reasoning=thought.text), text, answer

        raw, text, answer = await turn(request.tools, request.output)
        if not answer.started and not _CALL_NAME.match(raw.text) and raw.stop == "end":
            # llama.cpp could not compile some schema and went on with no grammar. The names can still be enforced.
            schemaless = [replace(tool, parameters={}) for tool in request.tools]
            spent = raw.usage
            raw, text, answer = await turn(schemaless, {} if typed else None)
            raw = replace(raw, usage=spent + raw.usage)
        named = _CALL_NAME.match(raw.text)
        if answer.started or not named or named[1] == answer_tool_name(request.tools):
            return replace(raw, text=text)
        return replace(raw, text="", tool_calls=(_parse_tool_call(named[1], raw, prompt_builder.escaper.unescape),))


def _parse_tool_call(name: str, raw: Reply, unescape: Callable[[str], str]) -> ToolCall:
    id = new_call_id()
    if raw.stop == "length":
        return ToolCall(name, {}, id, TRUNCATED_CALL_MESSAGE)
    try:
        call = msgspec.json.decode(raw.text.removeprefix(CALL_OPEN_TAG).partition(CALL_CLOSE_TAG)[0], type=ToolCall)
        return ToolCall(name, to_json_value(map_text(call.arguments, unescape)), id)
    except (msgspec.DecodeError, RecursionError, UsageError) as error:
        return ToolCall(name, {}, id, f"The arguments must be one JSON object: {error}. Call it again.")


class _FilteredStreamHandler(ModelStreamHandler):
    """Passes on only what `extract` makes of each piece."""

    def __init__(self, listener: ModelStreamHandler, extract: Callable[[str], str]) -> None:
        self._listener = listener
        self._extract = extract
        self._started = False
        self.pieces: list[str] = []

    def text(self, text: str) -> None:
        if not self._started:  # llama.cpp gives back the line break that ends some templates' prompts.
            text = text.lstrip()
            self._started = bool(text)
        if extracted := replace_surrogates(self._extract(text)).replace(ZERO_WIDTH_SPACE, ""):
            self.pieces.append(extracted)
            self._listener.text(extracted)

    def reasoning(self, text: str) -> None:
        self._listener.reasoning(text)


class _LocalWorkerEndpoint(ModelEndpoint):
    """The worker's port, in words for a user who never chose a URL or a key."""

    def __init__(self, url: str) -> None:
        # With no timeout, since a long prompt is minutes of silence.
        super().__init__(
            url, "v1/chat/completions", credential=self._api_key, headers={}, secrets=[WORKER_API_KEY], timeout=None
        )
        self.label = "The embedded model"

    async def _api_key(self) -> RequestCredential:
        return RequestCredential("local", {"authorization": f"Bearer {WORKER_API_KEY}"})

    async def request_reply(self, body: bytes, listener: ModelStreamHandler) -> Reply:
        builder = ReplyBuilder(Request(()), listener, find_thinking=False)
        try:
            reply = await receive_reply(self, body, OpenAIChatReader(builder), builder)
        except ProviderFailure as failure:
            if failure.kind == "transport":
                failure.advice = "Try again: it is loaded anew if it has died. It may be short of memory."
            elif failure.kind != "overflow":
                failure.advice = "Check that the file is a chat model."
            raise self.explain(failure) from None
        return replace(reply, usage=replace(reply.usage, usd=0.0))
