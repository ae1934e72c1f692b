"""Writes Amazon Bedrock's Converse. Signed reasoning goes back as it came."""

import re
from collections.abc import Mapping
from itertools import groupby
from typing import Any, ClassVar
from urllib.parse import quote

from msgspec import Raw
from msgspec.json import encode

from tierline.core.messages import Attachment, Reply, ToolMessage, ToolSpec, UserMessage
from tierline.core.values import digest
from tierline.foundation.models.protocols.anthropic import claude_max_tokens, thinking_fields
from tierline.foundation.models.protocols.converse_reader import ConverseReader
from tierline.foundation.models.protocols.dialect import Dialect, Json, Reader, WireRequest, distant_cache_end
from tierline.foundation.models.protocols.history import BRIDGE
from tierline.foundation.models.reading.draft import Draft

_CACHE_POINT = {"cachePoint": {"type": "default"}}
# A history that has calls is refused without a tool.
_PLACEHOLDER = ToolSpec("no_tool", "Does nothing. Do not call it.", {"type": "object", "properties": {}})
_ENCODED_BRIDGE = encode({"text": BRIDGE.text})


class Converse(Dialect):
    OPTIONAL: ClassVar[Mapping[str, str]] = {
        "cachePoint": r"cache.?point|prompt caching",
        "status": r"\bstatus\b",
        "reasoningContent": r"reasoning.?content",
    }

    @property
    def path(self) -> str:
        return f"model/{quote(self.model, safe='')}/converse-stream"

    def reader(self, draft: Draft) -> Reader:
        return ConverseReader(draft)

    def body(self, wire: WireRequest) -> Json:
        request, settings = wire.request, self.settings
        choice = self.choice(request)
        tools: list[Any] = [*wire.tools, *self._cache_point("tools")] if wire.tools else []
        if not tools and ToolMessage in map(type, request.messages):
            tools = [self.tool(_PLACEHOLDER)]
        forced = {"any": Raw(b"{}")} if choice == "required" else {"tool": {"name": choice}}
        instructions = request.instructions.strip() and [{"text": request.instructions}]
        return {
            "inferenceConfig": {
                "maxTokens": self.limit(wire),
                "temperature": settings.temperature,
                "topP": settings.top_p,
                "stopSequences": settings.stop,
            },
            # Converse itself cannot forbid calls, but it passes Claude's own field on.
            "additionalModelRequestFields": {
                **self._reasoning(),
                "tool_choice": {"type": "none"} if choice == "none" else None,
            },
            "toolConfig": {"tools": tools or None, "toolChoice": None if choice in (None, "auto", "none") else forced},
            "system": [*instructions, *self._cache_point("system")] if instructions else None,
            "messages": self._turns(wire),
        }

    def limit(self, wire: WireRequest) -> int | None:
        is_claude = self.profile.thinking_format == "anthropic"  # Bedrock's default would leave it no room to think.
        return super().limit(wire) or (claude_max_tokens(self.settings, self.profile) if is_claude else None)

    def _reasoning(self) -> Json:
        match self.profile.thinking_format:
            case "anthropic":
                return thinking_fields(self.settings, self.profile)
            case "reasoning":
                return {"reasoning": {"effort": self.settings.reasoning}}
            case "reasoning_effort":
                return {"reasoning_effort": self.settings.reasoning}

    def _cache_point(self, after: str) -> list[Json]:
        wanted = self.settings.cache and after in self.profile.cache_breakpoints and "cachePoint" not in self.refused
        return [_CACHE_POINT] if wanted else []

    def _turns(self, wire: WireRequest) -> list[Json]:
        """The roles have to alternate, so neighbours of one role share a message."""
        messages = wire.request.messages
        cached = (distant_cache_end(messages), len(messages) - 1)
        sides: list[tuple[str, Any]] = []
        for at, (message, blocks) in enumerate(zip(messages, wire.history, strict=True)):
            role = "assistant" if type(message) is Reply else "user"
            if self.profile.reply_after_results and role == "user":
                # Such a model takes results only in a message of their own, so a bridge among the blocks is a turn.
                before, bridge, after = bytes(blocks).partition(_ENCODED_BRIDGE)
                turns = (("user", before), ("assistant", bridge), ("user", after))
                sides += [(speaker, Raw(part.strip(b","))) for speaker, part in turns if part]
            else:
                sides.append((role, blocks))
            if at in cached:
                sides += [(role, point) for point in self._cache_point("messages")]
        if sides and sides[0][0] == "assistant":
            sides.insert(0, ("user", {"text": "[The conversation begins.]"}))
        turns_by_role = groupby(sides, lambda side: side[0])
        return [{"role": role, "content": [blocks for _, blocks in turn]} for role, turn in turns_by_role]

    def tool(self, tool: ToolSpec) -> Json:
        description = tool.description.strip() or tool.name  # An empty one is refused.
        return {"toolSpec": {"name": tool.name, "description": description, "inputSchema": {"json": tool.parameters}}}

    def user(self, message: UserMessage) -> list[Json]:
        return [*map(_file, message.files), {"text": message.text}]

    def assistant(self, reply: Reply) -> list[Json]:
        blocks: list[Json] = []
        for text, call, fields in self.pieces(reply):
            if call:
                blocks.append({"toolUse": {"toolUseId": call.id, "name": call.name, "input": call.arguments}})
            elif text is None:
                blocks += [] if "reasoningContent" in self.refused else [fields]
            elif text.strip():  # A blank block is refused.
                blocks.append({"text": text})
        while blocks[1:] and "reasoningContent" in blocks[-1]:  # So is a last block of reasoning.
            blocks.pop()
        return blocks

    def result(self, message: ToolMessage, reply: Reply) -> list[Json]:
        status = {"status": "error"} if message.failed and "status" not in self.refused else {}
        return [{"toolResult": {"toolUseId": message.call_id, "content": [{"text": message.text}], **status}}]


def _file(file: Attachment) -> Json:
    kind, _, format = file.media_type.partition("/")
    source = {"bytes": file.data}
    if kind == "image":
        return {"image": {"format": format, "source": source}}
    # A name may have few kinds of character, and has to differ from every other document's.
    words = re.findall(r"[A-Za-z0-9()\[\]-]+", file.name[:150])
    return {"document": {"format": format, "name": " ".join([*words, digest(file.name)[:6]]), "source": source}}
