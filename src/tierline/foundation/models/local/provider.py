"""With tools, every turn is one call that a grammar enforces. Left free, a small model says it acted and does not."""

import re
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import msgspec
from msgspec.structs import replace

from tierline.core.errors import ModelError, UsageError
from tierline.core.messages import FREE, Listener, Reply, Request, ToolCall, ToolSpec, UserMessage
from tierline.core.values import map_text, plain, well_formed
from tierline.foundation.extras import require_extra
from tierline.foundation.models.credentials.credential import Credential
from tierline.foundation.models.local.answers import CLOSE, OPEN, AnswerStream, ThoughtStream, answer_name
from tierline.foundation.models.local.engine import KEY, serve
from tierline.foundation.models.local.grammar import call_grammar, json_grammar, opening
from tierline.foundation.models.local.markers import GAP
from tierline.foundation.models.local.prompt import Prompter
from tierline.foundation.models.local.reports import WINDOW
from tierline.foundation.models.local.source import DEFAULT, locate
from tierline.foundation.models.protocols.chat_reader import ChatReader
from tierline.foundation.models.reading.arguments import CUT_OFF
from tierline.foundation.models.reading.draft import Draft, new_call_id
from tierline.foundation.models.remote import receive
from tierline.foundation.models.settings import Settings
from tierline.foundation.models.transport.faults import Fault
from tierline.foundation.models.transport.http import Endpoint

MAX_OUTPUT = 2048  # Tokens. A model that repeats itself would otherwise go on until the window is full.
_NAME = re.compile(re.escape(OPEN) + r'\{"name": "([^"]+)"')
_SETTINGS = {"retries", "timeout", "temperature", "top_p", "max_tokens"}
_prompter = cache(Prompter)


class Local:
    """A model that runs on this machine. Nothing is fetched or loaded until the first reply."""

    secrets = (KEY,)

    def __init__(self, name: str | None, settings: Settings | None = None) -> None:
        self._settings = settings or Settings()
        if other := msgspec.to_builtins(self._settings).keys() - _SETTINGS:
            raise UsageError(f"The embedded model has no setting {min(other)}. Leave it out.")
        require_extra("local", "The embedded model", "xllamacpp", "gguf", "huggingface_hub", "filelock", "numpy")
        self._path, self._repo = locate(name or DEFAULT)
        self.name = f"local:{self._repo or self._path}" if name else "local"
        self.window = WINDOW if self._repo == DEFAULT else None  # Another model's is known once it has loaded.

    async def reply(self, request: Request, listener: Listener) -> Reply:
        await listener.attempt(self.name, FREE)
        if isinstance(last := request.messages[-1], UserMessage) and last.files:
            raise ModelError("The embedded model reads text only. Name a model that takes images and PDFs.")
        server = await serve(self._path, self._repo)
        self.window = server.window
        endpoint = _Port(server.url)
        prompter = _prompter(server.template, server.markers)
        body = {
            "messages": prompter.turns(request),
            "stream": True,
            "stream_options": {"include_usage": True},
            "max_tokens": self._settings.max_tokens or MAX_OUTPUT,
            "temperature": self._settings.temperature or 0,
            "top_p": self._settings.top_p or 1,
            "chat_template_kwargs": {"enable_thinking": False},
        }

        async def generate(grammar: str | None, pick: Callable[[str], str]) -> tuple[Reply, str]:
            """Return all that the model wrote, and the part of it that the listener heard."""
            relay = _Relay(listener, pick)
            sent = msgspec.json.encode(body | {"grammar": grammar} if grammar else body)
            raw = await endpoint.ask(sent, relay)
            return replace(raw, text=raw.text.lstrip()), "".join(relay.said)

        if not request.tools:
            raw, text = await generate(None if request.output is None else json_grammar(request.output), str)
            return replace(raw, text=text)

        typed = request.output is not None

        async def turn(tools: Sequence[ToolSpec], output: dict[str, Any] | None) -> tuple[Reply, str, AnswerStream]:
            """As `generate`, with the thought moved from the text to the reasoning."""
            thought, answer = ThoughtStream(listener.reasoning), AnswerStream(answer_name(tools), typed=typed)
            grammar = call_grammar(tools, output, opening(request.messages))
            raw, text = await generate(grammar, lambda piece: answer.feed(thought.feed(piece)))
            return replace(raw, text=raw.text.partition("\n")[2], reasoning=thought.text), text, answer

        raw, text, answer = await turn(request.tools, request.output)
        if not answer.begun and not _NAME.match(raw.text) and raw.stop == "end":
            # llama.cpp could not compile some schema and went on with no grammar. The names can still be enforced.
            loose = [replace(tool, parameters={}) for tool in request.tools]
            spent = raw.usage
            raw, text, answer = await turn(loose, {} if typed else None)
            raw = replace(raw, usage=spent + raw.usage)
        named = _NAME.match(raw.text)
        if answer.begun or not named or named[1] == answer_name(request.tools):
            return replace(raw, text=text)
        return replace(raw, text="", tool_calls=(_call(named[1], raw, prompter.markers.restore),))


def _call(name: str, raw: Reply, restore: Callable[[str], str]) -> ToolCall:
    id = new_call_id()
    if raw.stop == "length":
        return ToolCall(name, {}, id, CUT_OFF)
    try:
        call = msgspec.json.decode(raw.text.removeprefix(OPEN).partition(CLOSE)[0], type=ToolCall)
        return ToolCall(name, plain(map_text(call.arguments, restore)), id)
    except (msgspec.DecodeError, RecursionError, UsageError) as error:
        return ToolCall(name, {}, id, f"The arguments must be one JSON object: {error}. Call it again.")


class _Relay(Listener):
    """Passes on only what `pick` makes of each piece."""

    def __init__(self, listener: Listener, pick: Callable[[str], str]) -> None:
        self._listener = listener
        self._pick = pick
        self._begun = False
        self.said: list[str] = []

    def text(self, text: str) -> None:
        if not self._begun:  # llama.cpp gives back the line break that ends some templates' prompts.
            text = text.lstrip()
            self._begun = bool(text)
        if picked := well_formed(self._pick(text)).replace(GAP, ""):
            self.said.append(picked)
            self._listener.text(picked)

    def reasoning(self, text: str) -> None:
        self._listener.reasoning(text)


class _Port(Endpoint):
    """The worker's port, in words for a user who never chose a URL or a key."""

    def __init__(self, url: str) -> None:
        # With no timeout, since a long prompt is minutes of silence.
        super().__init__(url, "v1/chat/completions", credential=self._key, headers={}, secrets=[KEY], timeout=None)
        self.where = "The embedded model"

    async def _key(self) -> Credential:
        return Credential("local", {"authorization": f"Bearer {KEY}"})

    async def ask(self, body: bytes, listener: Listener) -> Reply:
        draft = Draft(Request(()), listener, thinking=False)
        try:
            reply = await receive(self, body, ChatReader(draft), draft)
        except Fault as fault:
            if fault.kind == "transport":
                fault.advice = "Try again: it is loaded anew if it has died. It may be short of memory."
            elif fault.kind != "overflow":
                fault.advice = "Check that the file is a chat model."
            raise self.explain(fault) from None
        return replace(reply, usage=replace(reply.usage, usd=0.0))
