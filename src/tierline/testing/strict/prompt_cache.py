"""Token estimates from a request's size, and a simulated prompt cache whose entries never expire."""

import hashlib
import json
import re
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

from msgspec.structs import replace

from tierline.core.messages import FILE_TOKENS, Reply

_BYTES_PER_TOKEN = 4
_LOOKBACK = 20  # Positions that a breakpoint checks, itself included (Anthropic's guide to prompt caching).
_CACHE_READ_MULTIPLE = 128  # An automatic cache is read in multiples of this many tokens (OpenAI's guide).
_INLINE_FILE = re.compile(r'(?:"(?:data|bytes)":"|;base64,)[A-Za-z0-9+/_=-]+"')


class MockPromptBlock(NamedTuple):
    content: Any
    breakpoint: bool = False
    joined: bool = False  # It shares its position in the lookback with the block before it.


@dataclass(frozen=True)
class MockPrompt:
    blocks: Sequence[MockPromptBlock]
    automatic: bool = False  # Every prefix is cached. Otherwise only those that end at a breakpoint are.
    minimum: int = 1024  # A prefix of fewer tokens is not cached.
    reports_writes: bool = True
    uncached: str = ""  # What the service puts after all that it caches.

    @property
    def tokens(self) -> int:
        return sum(estimate_tokens(block.content) for block in self.blocks) + estimate_tokens(self.uncached)


def estimate_tokens(content: Any) -> int:
    if not content:
        return 0
    text, files = _INLINE_FILE.subn("", json.dumps(content, ensure_ascii=False, separators=(",", ":")))
    return len(text.encode(errors="replace")) // _BYTES_PER_TOKEN + files * FILE_TOKENS


class MockPromptCache:
    def __init__(self) -> None:
        self._entries: set[bytes] = set()
        self._lock = threading.Lock()

    def count(self, model: str, prompt: MockPrompt, reply: Reply) -> Reply:
        """The reply with the usage that the service would report."""
        read, written = self._use(model, prompt)
        reasoning_tokens = estimate_tokens(reply.reasoning)
        calls = sum(estimate_tokens([call.name, call.arguments]) for call in reply.tool_calls)
        usage = replace(
            reply.usage,
            input_tokens=prompt.tokens,
            output_tokens=max(1, estimate_tokens(reply.text) + calls) + reasoning_tokens,
            reasoning_tokens=reasoning_tokens,
            cache_read_tokens=read,
            cache_write_tokens=written if prompt.reports_writes else 0,
        )
        return replace(reply, usage=usage)

    def _use(self, model: str, prompt: MockPrompt) -> tuple[int, int]:
        """Return the tokens that are read from the cache, and those that are written to it."""
        keys = _prefix_keys(model, prompt.blocks)
        sizes = list(accumulate(estimate_tokens(block.content) for block in prompt.blocks))
        positions = list(accumulate(not block.joined for block in prompt.blocks))
        cacheable = [index for index, size in enumerate(sizes) if size >= prompt.minimum]
        ends = [index for index in cacheable if prompt.automatic or prompt.blocks[index].breakpoint]

        def in_reach(index: int) -> bool:
            return any(index <= end and positions[end] - positions[index] < _LOOKBACK for end in ends)

        with self._lock:
            hits = (index for index in reversed(cacheable) if keys[index] in self._entries and in_reach(index))
            read = next((sizes[index] for index in hits), 0)
            self._entries.update(keys[index] for index in ends)
        written = sizes[ends[-1]] - read if ends else 0
        if prompt.automatic:
            read -= read % _CACHE_READ_MULTIPLE
        return read, written


def _prefix_keys(model: str, blocks: Sequence[MockPromptBlock]) -> list[bytes]:
    digest = hashlib.sha256(model.encode())
    keys = []
    for block in blocks:
        digest.update(json.dumps(block.content).encode())
        keys.append(digest.digest())
    return keys
