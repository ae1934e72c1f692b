"""`ReplyBuilder`, which assembles a reply while it streams in.

Each protocol only reports what arrived. What is made of that is decided here, once for all of them.
"""

import os
import re
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import msgspec
from msgspec.structs import replace

from tierline.core.errors import UsageError
from tierline.core.json_values import digest, to_json_value
from tierline.core.messages import (
    FILE_TOKENS,
    Citation,
    ModelStreamHandler,
    Reply,
    ReplyPart,
    Request,
    ServerToolCall,
    ToolCall,
    Usage,
)
from tierline.foundation.models.parsing.json_decoder import repair_surrogates
from tierline.foundation.models.parsing.text_tool_calls import extract_text_tool_calls
from tierline.foundation.models.parsing.think_tags import ThinkTagSplitter
from tierline.foundation.models.parsing.tool_arguments import TRUNCATED_CALL_MESSAGE, parse_tool_arguments
from tierline.foundation.models.transport.failures import ProviderFailure

T = TypeVar("T")
MAX_SERVER_RESULT = 10_000  # Characters of a server tool's result that are kept in readable form.
_UNOPENED_THINK_END = re.compile(r"\n</think>\n")


@dataclass(eq=False)
class PartialToolCall:
    id: str = ""
    name: str = ""
    arguments: list[str] = field(default_factory=list)  # Pieces of JSON.
    problem: str | None = None
    closed: bool = True  # Whether the server said that no more of it was to come.


class ReplyBuilder:
    """The text is searched for thinking if `thinking` is set, and for calls if `calls` is."""

    def __init__(
        self, request: Request, listener: ModelStreamHandler, *, thinking: bool = True, calls: bool = True
    ) -> None:
        self.calls: list[PartialToolCall] = []
        self.parts: list[ReplyPart] = []
        self.usage: Usage | None = None
        self.stop: Literal["end", "length", "pause"] | None = None  # Until the server says, the reply is not whole.
        self.server_tool_calls: list[ServerToolCall] = []
        self.citations: list[Citation] = []
        self.web_searches = 0
        self.state: dict[str, Any] = {}  # Becomes the reply's `provider_state`.
        self._containers = 0
        self.typed = request.output is not None
        self._request = request
        self._listener = listener
        self._find_thinking = thinking
        self._find_calls = calls and bool(request.tools)
        self._repairs: dict[str, None] = {}
        self._half = ""  # Of a surrogate pair.
        self._prose = ThinkTagSplitter(listener, thinking=thinking, calls=self._find_calls)
        self.reason = self._prose.reason
        self._reasoning = self._prose.reasoning

    def write(self, text: str) -> None:
        if self._half or not text.isascii():
            text = self._half + text
            self._half = ""
            if "\ud800" <= text[-1] <= "\udbff":
                text, self._half = text[:-1], text[-1]
            text = repair_surrogates(text)
        self._prose.feed(text)

    def count(self, *, input: int, output: int, cache_read: int = 0, cache_write: int = 0, reasoning: int = 0) -> None:
        """Servers that report usage more than once send running totals, so each report replaces the last."""
        a, b, *details = (min(max(n, 0), 10**12) for n in (input, output, cache_read, cache_write, reasoning))
        self.usage = Usage(a, b, None, *details)

    def use_container(self, id: str | None) -> None:
        """Note where the server ran code. There is a fee for each container that it starts."""
        if id and id != self.state.get("container"):
            self.state["container"] = repair_surrogates(id)
            self._containers += 1

    def spent(self) -> Usage:
        searches = min(max(self.web_searches, 0), 10**6)
        return replace(self.usage or Usage(), web_searches=searches, containers=self._containers)

    @property
    def earlier(self) -> Reply:
        """The last reply of the history, whose uses of server tools this one may finish."""
        return next((message for message in reversed(self._request.messages) if isinstance(message, Reply)), Reply())

    def offers(self, name: str) -> bool:
        return any(tool.name == name for tool in self._request.tools)

    def begins_a_name(self, text: str) -> bool:
        return any(tool.name.startswith(text) for tool in self._request.tools)

    def repaired(self, what: str) -> None:
        self._repairs[what] = None

    def reply(self, sent: int) -> Reply:
        """`sent` is the size of the request, in case the server reports no usage."""
        if self.stop is None:
            raise ProviderFailure("transport", "stopped before the end of its reply")
        text = self._text()
        if self.stop == "length" and self.calls:  # Even if it parses: its last arguments may be missing.
            self.calls[-1].problem = TRUNCATED_CALL_MESSAGE
        calls = self._close_calls()
        reasoning = repair_surrogates("".join(self._reasoning))
        if self.usage is None:
            self._estimate(sent, len(text) + len(reasoning))
            self.repaired("The server reported no usage, so it was estimated.")
        # Without any field of the provider's, the layout says nothing that the text and calls do not.
        parts = _to_storable(self.parts, ReplyPart) if any(part.fields for part in self.parts) else ()
        server_calls = [replace(call, result=call.result[:MAX_SERVER_RESULT]) for call in self.server_tool_calls]
        return Reply(
            text,
            reasoning,
            calls,
            self.spent(),
            "end" if self.stop == "pause" and calls else self.stop,
            parts=parts,
            seal=digest(parts) if parts else "",
            repairs=tuple(self._repairs),
            server_tool_calls=_to_storable(server_calls, ServerToolCall),
            citations=_to_storable(self.citations, Citation),
            provider_state=self.state,
        )

    def broke_off(self, sent: int) -> bool:
        """Count what has come of a reply that has no end. Returns whether anything has."""
        characters = sum(map(len, (*self._prose.heard, *self._reasoning)))
        if self.stop or not (characters or self.calls or self.parts):
            return False
        reported = self.usage
        self._estimate(sent, characters)
        if reported and self.usage:
            self.usage = replace(reported, output_tokens=max(reported.output_tokens, self.usage.output_tokens))
        return True

    def _estimate(self, sent: int, characters: int) -> None:
        """A token budget must hold without the server's count too, so guess four characters to a token."""
        received = characters + sum(len(piece) for call in self.calls for piece in call.arguments)
        files = [file for message in self._request.messages for file in message.files]
        self.count(input=sent // 4 + sum(FILE_TOKENS - len(file.data) // 3 for file in files), output=received // 4)

    def _text(self) -> str:
        text = self._prose.finish()
        heard = "".join(self._prose.heard)
        text = self._without_thinking(text) if self._find_thinking else text
        text = self._without_calls(text) if self._find_calls and not self.calls else text
        if text == heard.rstrip():
            text = heard
        if not text.startswith(heard):
            self._listener.reset()
            heard = ""
        if text != heard:
            self._listener.text(text[len(heard) :])
        return text

    def _without_thinking(self, text: str) -> str:
        if self._prose.unclosed and self.stop == "end" and (thought := "".join(self._reasoning)).startswith(" "):
            self._reasoning.clear()  # The tag was the first word of a sentence.
            self._find_calls = False
            return self._prose.unclosed.replace("/", "") + thought
        # Some templates end the prompt with the opening tag, so the model writes only the closing one.
        end = None if self._prose.thought or self._reasoning else _UNOPENED_THINK_END.search(text)
        if end and "<think>" not in (thought := text[: end.start()]) and thought.count("```") % 2 == 0:
            self.reason(thought)
            text = text[end.end() :].lstrip()
            self._prose.thought = True
        if self._prose.thought:
            self.repaired("Thinking was written in the text, and was moved to the reasoning.")
        return text

    def _without_calls(self, text: str) -> str:
        names = {tool.name for tool in self._request.tools}
        text, calls = extract_text_tool_calls(text, names, typed=self.typed)
        for name, arguments in calls:
            problem = None if arguments else "The call was not written out whole. Call it again."
            self.calls.append(PartialToolCall("", name, [arguments or ""], problem))
            self.repaired("A call was written as text, and was read as a call.")
        return text

    def _close_calls(self) -> tuple[ToolCall, ...]:
        closed: dict[str, ToolCall] = {}
        for call in self.calls:
            id = repair_surrogates(call.id)
            name = repair_surrogates(call.name)
            if not id or id in closed:
                id = new_call_id()
                if call.id:
                    self.repaired("Two calls had one id, so one was given another.")
            try:
                closed[id] = ToolCall(name, {} if call.problem else self._arguments(call), id, call.problem)
            except ValueError as problem:
                closed[id] = ToolCall(name, {}, id, repair_surrogates(str(problem)))
        return tuple(closed.values())

    def _arguments(self, call: PartialToolCall) -> dict[str, Any]:
        schema = next((tool.parameters for tool in self._request.tools if tool.name == call.name), {})
        text = repair_surrogates("".join(call.arguments)).strip()
        if not text and schema.get("properties") and (self.stop == "length" or not call.closed):
            raise ValueError(
                "The call was cut off before its arguments. Call it again."
            )  # And not run on its defaults.
        arguments, decoded = parse_tool_arguments(text, schema)
        if decoded:
            self.repaired("Arguments that came as strings of JSON were decoded.")
        return arguments


def _to_storable(items: list[T], kind: type[T]) -> tuple[T, ...]:
    try:
        return tuple(msgspec.convert(item, kind) for item in to_json_value(items)) if items else ()
    except UsageError as error:
        raise ProviderFailure("request", f"sent a reply that cannot be kept: {error}", "Set max_tokens.") from None


def new_call_id() -> str:
    """Nine letters and digits, which is all that the strictest provider takes."""
    return os.urandom(5).hex()[:9]
