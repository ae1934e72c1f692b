"""Writes Anthropic Messages. Thinking goes back as it came, with its signature and in its place."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, ClassVar

from msgspec import Raw
from msgspec.json import encode
from msgspec.structs import replace

from tierline.core.messages import Attachment, Message, Reply, ToolMessage, ToolSpec, UserMessage
from tierline.foundation.models.profiles import Profile
from tierline.foundation.models.protocols.anthropic_reader import SERVER_CALLS, MessagesReader
from tierline.foundation.models.protocols.dialect import (
    MAX_SERVER_TOOL_USES,
    Dialect,
    Json,
    Reader,
    WireRequest,
    decoded,
    distant_cache_end,
    merged,
)
from tierline.foundation.models.protocols.history import OMITTED
from tierline.foundation.models.reading.draft import Draft
from tierline.foundation.models.settings import Settings

VERSION = "2026-10-21"
SAMPLING_VERSION = "2023-06-01"  # The later one refuses temperature and top_p.
VERTEX_VERSION = "vertex-2023-10-16"
WEB_FETCH_BETA = "web-fetch-2025-09-10"
MAX_TOKENS = 32_000  # The protocol has no default. Every model since Claude 4 allows this many.
_THINKING = ("thinking", "redacted_thinking")


class Messages(Dialect):
    OPTIONAL: ClassVar[Mapping[str, str]] = {
        "cache_control": "cache_control",
        "format": (
            r"output.format|output.config(?!.effort)|structured output|grammar|recursive schema|circular reference"
            r"|union types|optional parameters|schema is too complex"
        ),
    }
    # Every model and cloud that has a tool takes these versions. Later ones call it from code, and lose citations.
    SERVER_TOOLS: ClassVar[Mapping[str, Json]] = {
        "web_search": {"type": "web_search_20250305", "max_uses": MAX_SERVER_TOOL_USES},
        "web_fetch": {"type": "web_fetch_20250910", "max_uses": MAX_SERVER_TOOL_USES, "citations": {"enabled": True}},
        "code_execution": {"type": "code_execution_20250825"},
    }

    @property
    def path(self) -> str:
        if self.entry.cloud == "google":
            return f"publishers/anthropic/models/{self.model.replace('?', '')}:streamRawPredict"
        return "v1/messages"

    def reader(self, draft: Draft) -> Reader:
        return MessagesReader(draft)

    def body(self, wire: WireRequest) -> Json:
        request, settings = wire.request, self.settings
        on_vertex = self.entry.cloud == "google"
        server_tools = self.server_tools(wire)
        declared = [merged({"name": name, **self.SERVER_TOOLS[name]}, more) for name, more in server_tools.items()]
        # The web tools cite their sources, which an enforced schema does not allow.
        schema = None if server_tools.keys() - {"code_execution"} else self.schema(request, "format")
        choice = self.choice(request)
        kind = {None: None, "auto": "auto", "none": "none", "required": "any"}.get(choice, "tool")
        thinking = thinking_fields(settings, self.profile)
        marker = self._cache_marker()
        system = {"type": "text", "text": request.instructions} | marker
        tools = [*declared, *wire.tools[:-1], *(_marked(tool, marker) for tool in wire.tools[-1:])]
        keeps_container = "code_execution" in server_tools and not self.entry.cloud
        if not on_vertex:
            sampling = (settings.temperature, settings.top_p, settings.extra_body.get("top_k")) != (None, None, None)
            wire.headers["anthropic-version"] = SAMPLING_VERSION if sampling else VERSION
        if "web_fetch" in server_tools:
            wire.headers["anthropic-beta"] = WEB_FETCH_BETA
        return {
            **({"anthropic_version": VERTEX_VERSION} if on_vertex else {"model": self.model}),
            "stream": True,
            "max_tokens": self.limit(wire),
            "temperature": settings.temperature,
            "top_p": settings.top_p,
            "stop_sequences": settings.stop,
            "thinking": thinking.get("thinking"),
            "output_config": {
                **thinking.get("output_config", {}),
                "format": schema and {"type": "json_schema", "schema": schema},
            },
            "cache_control": marker.get("cache_control") if self.profile.automatic_caching else None,
            "container": wire.state.get("container") if keeps_container else None,
            "tool_choice": {"type": kind, "name": choice if kind == "tool" else None},
            "tools": tools or None,
            "system": [system] if request.instructions.strip() else None,
            "messages": self._turns(wire, marker),
        }

    def limit(self, wire: WireRequest) -> int | None:
        return super().limit(wire) or claude_max_tokens(self.settings, self.profile)

    def _cache_marker(self) -> Json:
        """Breakpoints follow the tools and the system prompt, which sessions share, and the conversation."""
        # A user's lifetime goes on every breakpoint: a longer one may not follow a shorter one.
        own = self.settings.extra_body.get("cache_control", {})
        wanted = self.settings.cache and "cache_control" not in self.refused and isinstance(own, dict)
        return {"cache_control": {"type": "ephemeral", **own}} if wanted else {}

    def _turns(self, wire: WireRequest, marker: Json) -> list[Json]:
        messages, history = wire.request.messages, wire.history
        if (at := distant_cache_end(messages)) is not None:
            history[at] = _marked(history[at], marker)
        if history and not self.profile.automatic_caching and not isinstance(messages[-1], Reply):
            history[-1] = _marked(history[-1], marker)
        # The results of one turn's calls have to be in one message.
        sides = zip(messages, history, strict=True)
        turns = groupby(sides, lambda side: "assistant" if type(side[0]) is Reply else "user")
        return [{"role": role, "content": [blocks for _, blocks in turn]} for role, turn in turns]

    def tool(self, tool: ToolSpec) -> Json:
        return {"name": tool.name, "description": tool.description, "input_schema": tool.parameters}

    def user(self, message: UserMessage) -> list[Json]:
        return [*map(_file, message.files), {"type": "text", "text": message.text}]

    def assistant(self, reply: Reply) -> list[Json]:
        blocks: list[Json] = []
        after_gap = False
        for text, call, fields in self.pieces(reply):
            if call:
                block = {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments}
            elif text is None:
                block = fields
            else:
                block = {"type": "text", "text": text} if text.strip() else {}  # A blank block is refused.
            # So is thinking that a missing block has brought next to other thinking.
            if not block or (after_gap and _is_thinking(block) and blocks and _is_thinking(blocks[-1])):
                after_gap = True
            else:
                blocks.append(block)
                after_gap = False
        while blocks[1:] and _is_thinking(blocks[-1]):  # And so is a last block of thinking.
            blocks.pop()
        return blocks

    def result(self, message: ToolMessage, reply: Reply) -> list[Json]:
        block = {"type": "tool_result", "tool_use_id": message.call_id, "content": message.text}
        return [block | {"is_error": True} if message.failed else block]

    def can_continue(self, reply: Reply, state: Mapping[str, Any]) -> bool:
        return any(part.fields.get("type") in SERVER_CALLS for part in reply.parts)

    def without_thinking(self, reply: Reply) -> Reply:
        return replace(reply, parts=tuple(OMITTED if _is_thinking(part.fields) else part for part in reply.parts))

    def unpaired_parts(self, messages: Sequence[Message], at: int) -> tuple[int, ...]:
        """A server tool's result may come in the next reply, if only the results of our own tools are between."""
        reply = messages[at]
        assert isinstance(reply, Reply)
        calls, results = _server_blocks(reply)
        if not (calls or results):
            return ()
        earlier, _ = _server_blocks(self._neighbour(messages, at, -1))
        _, later = _server_blocks(self._neighbour(messages, at, +1))
        is_open = (reply.tool_calls or reply.stop == "pause") and all(map(_is_plain_result, messages[at + 1 :]))
        unanswered = [number for id, number in calls.items() if not (id in results or id in later or is_open)]
        return (*unanswered, *(number for id, number in results.items() if not (id in calls or id in earlier)))

    def _neighbour(self, messages: Sequence[Message], at: int, step: int) -> Reply:
        at += step
        while 0 <= at < len(messages) and _is_plain_result(messages[at]):
            at += step
        found = messages[at] if 0 <= at < len(messages) else None
        return found if isinstance(found, Reply) and self.owns(found) else Reply()


def thinking_fields(settings: Settings, profile: Profile) -> Json:
    """Claude's fields for reasoning, which Bedrock's Converse takes too."""
    # Without `display`, a new model's thinking is paid for and not shown.
    adaptive = {"type": "adaptive", "display": "summarized"}
    match settings.reasoning:
        case None:
            is_claude = profile.thinks_by_default and not profile.thinking_budget
            fields = settings.extra_body.get("additionalModelRequestFields") or settings.extra_body
            return {"thinking": adaptive} if is_claude and "thinking" not in fields else {}
        case "none":
            return {"thinking": {"type": profile.thinking_off or "disabled"}}
        case int(budget):
            return {"thinking": {"type": "enabled", "budget_tokens": budget}}
        case effort:
            return {"thinking": adaptive, "output_config": {"effort": effort}}


def claude_max_tokens(settings: Settings, profile: Profile) -> int:
    budget = settings.reasoning if isinstance(settings.reasoning, int) else 0
    return profile.max_output_tokens or max(MAX_TOKENS, budget + 8000)


def _marked(items: Raw, marker: Json) -> Raw:
    if not marker:
        return items
    *others, last = decoded(items)
    return Raw(encode([*others, last | marker])[1:-1])


def _is_thinking(block: Json) -> bool:
    return block.get("type") in _THINKING


def _is_plain_result(message: Message) -> bool:
    return isinstance(message, ToolMessage) and not message.files


def _server_blocks(reply: Reply) -> tuple[dict[Any, int], dict[Any, int]]:
    """The places of the server tools' calls among a reply's parts, and those of their results, by id."""
    blocks = list(enumerate(part.fields for part in reply.parts))
    calls = {str(block.get("id")): number for number, block in blocks if block.get("type") in SERVER_CALLS}
    return calls, {str(block["tool_use_id"]): number for number, block in blocks if "tool_use_id" in block}


def _file(file: Attachment) -> Json:
    kind = "image" if file.media_type.startswith("image/") else "document"
    return {"type": kind, "source": {"type": "base64", "media_type": file.media_type, "data": file.data}}
