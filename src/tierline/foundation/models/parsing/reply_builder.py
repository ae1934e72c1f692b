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
from tierline.foundation.models.parsing.repairs import ReplyRepair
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
    """`find_thinking` and `find_calls` say whether to search the text for `<think>` tags and for tool calls."""

    def __init__(
        self, request: Request, listener: ModelStreamHandler, *, find_thinking: bool = True, find_calls: bool = True
    ) -> None:
        self.calls: list[PartialToolCall] = []
        self.parts: list[ReplyPart] = []
        self.usage: Usage | None = None
        self.stop: Literal["end", "length", "pause"] | None = None  # None until the server ends the reply.
        self.server_tool_calls: list[ServerToolCall] = []
        self.citations: list[Citation] = []
        self.web_searches = 0
        self.state: dict[str, Any] = {}  # Becomes the reply's `provider_state`.
        self.expects_json = request.output is not None
        self._containers = 0
        self._request = request
        self._listener = listener
        self._find_thinking = find_thinking
        self._find_calls = find_calls and bool(request.tools)
        self._repairs: dict[str, None] = {}
        self._high_surrogate = ""  # It waits for the other half of its pair.
        self._splitter = ThinkTagSplitter(listener, find_thinking=find_thinking, find_calls=self._find_calls)
        self.add_reasoning = self._splitter.add_reasoning
        self._reasoning = self._splitter.reasoning

    def add_text(self, text: str) -> None:
        if self._high_surrogate or not text.isascii():
            text = self._high_surrogate + text
            self._high_surrogate = ""
            if "\ud800" <= text[-1] <= "\udbff":
                self._high_surrogate = text[-1]
                text = text[:-1]
            text = repair_surrogates(text)
        self._splitter.feed(text)

    def set_usage(
        self, *, input: int, output: int, cache_read: int = 0, cache_write: int = 0, reasoning: int = 0
    ) -> None:
        """Servers that report usage more than once send running totals, so each report replaces the last."""
        input, output, *details = (min(max(n, 0), 10**12) for n in (input, output, cache_read, cache_write, reasoning))
        self.usage = Usage(input, output, None, *details)

    def use_container(self, id: str | None) -> None:
        """Note where the server ran code. There is a fee for each container that it starts."""
        if id and id != self.state.get("container"):
            self.state["container"] = repair_surrogates(id)
            self._containers += 1

    def total_usage(self) -> Usage:
        searches = min(max(self.web_searches, 0), 10**6)
        return replace(self.usage or Usage(), web_searches=searches, containers=self._containers)

    @property
    def previous_reply(self) -> Reply:
        """The last reply of the history, whose uses of server tools this one may finish."""
        return next((message for message in reversed(self._request.messages) if isinstance(message, Reply)), Reply())

    def has_tool(self, name: str) -> bool:
        return any(tool.name == name for tool in self._request.tools)

    def is_tool_name_prefix(self, text: str) -> bool:
        return any(tool.name.startswith(text) for tool in self._request.tools)

    def note_repair(self, repair: str) -> None:
        self._repairs[str(repair)] = None

    def build(self, request_bytes: int) -> Reply:
        """`request_bytes` serves for an estimate, in case the server reports no usage."""
        if self.stop is None:
            raise ProviderFailure("transport", "stopped before the end of its reply")
        text = self._final_text()
        if self.stop == "length" and self.calls:  # Even if it parses: its last arguments may be missing.
            self.calls[-1].problem = TRUNCATED_CALL_MESSAGE
        calls = self._finish_calls()
        reasoning = repair_surrogates("".join(self._reasoning))
        if self.usage is None:
            self._estimate_usage(request_bytes, len(text) + len(reasoning))
            self.note_repair(ReplyRepair.USAGE_ESTIMATED)
        # Without any field of the provider's, the layout says nothing that the text and calls do not.
        parts = _to_storable(self.parts, ReplyPart) if any(part.fields for part in self.parts) else ()
        server_calls = [replace(call, result=call.result[:MAX_SERVER_RESULT]) for call in self.server_tool_calls]
        return Reply(
            text,
            reasoning,
            calls,
            self.total_usage(),
            "end" if self.stop == "pause" and calls else self.stop,
            parts=parts,
            seal=digest(parts) if parts else "",
            repairs=tuple(self._repairs),
            server_tool_calls=_to_storable(server_calls, ServerToolCall),
            citations=_to_storable(self.citations, Citation),
            provider_state=self.state,
        )

    def estimate_partial_usage(self, request_bytes: int) -> bool:
        """Estimate the usage of a reply that broke off. Returns False if it is complete, or never began."""
        characters = sum(map(len, (*self._splitter.emitted, *self._reasoning)))
        if self.stop or not (characters or self.calls or self.parts):
            return False
        reported = self.usage
        self._estimate_usage(request_bytes, characters)
        if reported and self.usage:
            self.usage = replace(reported, output_tokens=max(reported.output_tokens, self.usage.output_tokens))
        return True

    def _estimate_usage(self, request_bytes: int, characters: int) -> None:
        """A token budget must hold without the server's count too, so guess four characters to a token."""
        received = characters + sum(len(piece) for call in self.calls for piece in call.arguments)
        files = [file for message in self._request.messages for file in message.files]
        file_correction = sum(FILE_TOKENS - len(file.data) // 3 for file in files)  # Their base64 is not text.
        self.set_usage(input=request_bytes // 4 + file_correction, output=received // 4)

    def _final_text(self) -> str:
        text = self._splitter.finish()
        emitted = "".join(self._splitter.emitted)
        if self._find_thinking:
            text = self._extract_thinking(text)
        if self._find_calls and not self.calls:
            text = self._extract_calls(text)
        if text == emitted.rstrip():
            text = emitted
        if not text.startswith(emitted):
            self._listener.reset()
            emitted = ""
        if text != emitted:
            self._listener.text(text[len(emitted) :])
        return text

    def _extract_thinking(self, text: str) -> str:
        if self._splitter.closing_tag and self.stop == "end" and (thought := "".join(self._reasoning)).startswith(" "):
            self._reasoning.clear()  # The tag was the first word of a sentence.
            self._find_calls = False
            return self._splitter.closing_tag.replace("/", "") + thought
        # Some templates end the prompt with the opening tag, so the model writes only the closing one.
        end = None if self._splitter.found_thinking or self._reasoning else _UNOPENED_THINK_END.search(text)
        if end and "<think>" not in (thought := text[: end.start()]) and thought.count("```") % 2 == 0:
            self.add_reasoning(thought)
            text = text[end.end() :].lstrip()
            self._splitter.found_thinking = True
        if self._splitter.found_thinking:
            self.note_repair(ReplyRepair.THINKING_IN_TEXT)
        return text

    def _extract_calls(self, text: str) -> str:
        names = {tool.name for tool in self._request.tools}
        text, calls = extract_text_tool_calls(text, names, typed=self.expects_json)
        for name, arguments in calls:
            problem = None if arguments else "The call was not written out whole. Call it again."
            self.calls.append(PartialToolCall("", name, [arguments or ""], problem))
            self.note_repair(ReplyRepair.CALL_IN_TEXT)
        return text

    def _finish_calls(self) -> tuple[ToolCall, ...]:
        closed: dict[str, ToolCall] = {}
        for call in self.calls:
            id = repair_surrogates(call.id)
            name = repair_surrogates(call.name)
            if not id or id in closed:
                id = new_call_id()
                if call.id:
                    self.note_repair(ReplyRepair.CALL_ID_REPEATED)
            try:
                closed[id] = ToolCall(name, {} if call.problem else self._parse_arguments(call), id, call.problem)
            except ValueError as problem:
                closed[id] = ToolCall(name, {}, id, repair_surrogates(str(problem)))
        return tuple(closed.values())

    def _parse_arguments(self, call: PartialToolCall) -> dict[str, Any]:
        schema = next((tool.parameters for tool in self._request.tools if tool.name == call.name), {})
        text = repair_surrogates("".join(call.arguments)).strip()
        if not text and schema.get("properties") and (self.stop == "length" or not call.closed):
            # Otherwise the tool would run on its defaults.
            raise ValueError("The call was cut off before its arguments. Call it again.")
        arguments, decoded = parse_tool_arguments(text, schema)
        if decoded:
            self.note_repair(ReplyRepair.CALL_ARGUMENTS_ENCODED_TWICE)
        return arguments


def _to_storable(items: list[T], kind: type[T]) -> tuple[T, ...]:
    try:
        return tuple(msgspec.convert(item, kind) for item in to_json_value(items)) if items else ()
    except UsageError as error:
        raise ProviderFailure("request", f"sent a reply that cannot be kept: {error}", "Set max_tokens.") from None


def new_call_id() -> str:
    """Nine letters and digits, which is all that the strictest provider takes."""
    return os.urandom(5).hex()[:9]
