"""Claude's thinking blocks: when a model makes one, and what its signature binds it to.

From Anthropic's guide to preserved thinking. A block is bound to the system prompt, the tools and every block before
it, apart from cache markers and other thinking. It also records the thinking block before it, so the oldest blocks,
the newest or all of them may be left out, but none in between.
"""

import json
from typing import NamedTuple

from tierline.core.messages import Message, Reply
from tierline.testing.strict.anthropic import model_rules, models
from tierline.testing.strict.protocol import Json, StrictRequest, content_parts
from tierline.testing.strict.rules import RequestRejectedError, json_digest, require

_MISMATCH_MESSAGES = {
    "system": "The `system` prompt differs from the one this block was created with.",
    "tools": "The `tools` list differs from the one this block was created with.",
    "messages": "The messages before this block differ from the ones it was created with.",
    "previous": "The `thinking` block that preceded this one when it was created is missing from this request.",
}


class _SignedThinking(NamedTuple):
    """What the signature of a known model holds."""

    reasoning: str
    shown: bool
    prefix: dict[str, str]


class _ThinkingPrefixDigests:
    """Digests of all that stands before a place in a request."""

    def __init__(self, body: Json) -> None:
        tools = [model_rules.normalize_block(tool) for tool in body.get("tools", ()) if not tool.get("defer_loading")]
        system = [model_rules.normalize_block(block) for block in content_parts(body.get("system") or [])]
        self.digests = {"system": json_digest(system), "tools": json_digest(tools), "messages": "", "previous": ""}

    def add(self, role: str, block: Json) -> None:
        if is_thinking(block):
            self.digests["previous"] = json_digest(_block_signature(block))
        else:
            self.digests["messages"] = json_digest([self.digests["messages"], role, model_rules.normalize_block(block)])

    def mismatch(self, recorded: dict[str, str]) -> str | None:
        """What differs from the time when a block was made. The first block that is sent may have followed any."""
        compared = (name for name in _MISMATCH_MESSAGES if name != "previous" or self.digests["previous"])
        return next((_MISMATCH_MESSAGES[name] for name in compared if recorded[name] != self.digests[name]), None)


def is_thinking(block: Json) -> bool:
    return block["type"] in ("thinking", "redacted_thinking")


def check_signatures(exchange: StrictRequest) -> None:
    """Refuse a known model's request if its thinking was altered, or is stale and not to be dropped."""
    stale = _find_stale_blocks(exchange)[1]
    binding = (exchange.body.get("thinking") or {}).get("block_binding") or {}
    if not stale or binding.get("prefix_mismatch_behavior") == "drop_block":
        return
    path, mismatch = next(iter(stale.items()))
    message = (
        f"{path}: Invalid `signature` in `thinking` block. The block is bound to a different conversation. "
        'Remove the block, or set `thinking.block_binding.prefix_mismatch_behavior` to "drop_block".'
    )
    if model_rules.BINDING_BETA not in model_rules.requested_betas(exchange):
        message += f" That setting requires the `{model_rules.BINDING_BETA}` value in the `anthropic-beta` header."
    raise RequestRejectedError(f"{message} {mismatch}")


def dropped_block_paths(exchange: StrictRequest) -> list[str]:
    """The paths of the blocks that the model does not read."""
    return list(_find_stale_blocks(exchange)[1]) if models.find_claude_model(exchange.name) else []


def read_reasoning(exchange: StrictRequest, block: Json) -> str:
    """What a block that came back stands for."""
    if models.find_claude_model(exchange.name):
        return _verify_signature(exchange, block).reasoning
    text = exchange.reasoning_state.unseal(_block_signature(block))
    require(block["type"] != "thinking" or text == block["thinking"], "Invalid signature for this text.")
    return text


def require_returned(exchange: StrictRequest, history: list[Message]) -> None:
    """Of the known models, only one with a thinking budget needs the turn in progress to begin with its thinking."""
    model = models.find_claude_model(exchange.name)
    if not model:
        exchange.reasoning_state.require_returned(history)
        return
    own_calls = [recorded for _, _, recorded in exchange.reasoning_state.open_calls(history) if recorded]
    if not own_calls or model_rules.thinking_type(exchange.body, model) != "enabled":
        return
    turn = []
    for path, role, block in model_rules.message_blocks(exchange.body):
        if role == "assistant":
            turn.append((path, block))
        elif role == "user" and block["type"] != "tool_result":
            turn.clear()
    path, first = turn[0]
    require(
        is_thinking(first),
        f"{path}.type: Expected `thinking` or `redacted_thinking`, but found `{first['type']}`. "
        "When `thinking` is enabled, a final `assistant` message must start with a thinking block.",
    )


def reply_blocks(exchange: StrictRequest, reply: Reply, before: list[Json]) -> list[Json]:
    """The thinking of a reply, if it has any. `before` is what the reply has ahead of it."""
    body = exchange.body
    model = models.find_claude_model(exchange.name)
    if not model:
        signature = exchange.reasoning_state.seal(reply.reasoning)
        return [{"type": "thinking", "thinking": reply.reasoning, "signature": signature}] if reply.reasoning else []
    type = model_rules.thinking_type(body, model)
    if type == "disabled" or model_rules.forces_tool(body) or (type == "between_tools" and not reply.reasoning):
        return []
    if is_thinking([*content_parts(body["messages"][-1]["content"]), *before][-1]):  # A paused turn that only thought.
        return []
    display = (body.get("thinking") or {}).get("display")
    shown = display == "summarized" if display else model.shows_thinking or type == "between_tools"
    prefix = _find_stale_blocks(exchange)[0]
    for block in before:
        prefix.add("assistant", block)
    signature = exchange.reasoning_state.seal(json.dumps(_SignedThinking(reply.reasoning, shown, prefix.digests)))
    return [{"type": "thinking", "thinking": reply.reasoning if shown else "", "signature": signature}]


def _find_stale_blocks(exchange: StrictRequest) -> tuple[_ThinkingPrefixDigests, dict[str, str]]:
    """Return the prefix at the end of the request, and for the path of each stale block what has changed."""
    model = models.find_claude_model(exchange.name)
    prefix = _ThinkingPrefixDigests(exchange.body)
    stale = {}
    for path, role, block in model_rules.message_blocks(exchange.body):
        if is_thinking(block):
            signed = _verify_signature(exchange, block, path)
            if model and model.binds_thinking and (mismatch := prefix.mismatch(signed.prefix)):
                stale[path] = mismatch
                continue
        prefix.add(role, block)
    return prefix, stale


def _verify_signature(exchange: StrictRequest, block: Json, path: str = "messages") -> _SignedThinking:
    invalid = f"{path}: Invalid `signature` in `thinking` block"
    try:
        signed = _SignedThinking(*json.loads(exchange.reasoning_state.unseal(_block_signature(block))))
    except RequestRejectedError:
        raise RequestRejectedError(invalid) from None
    require(block["type"] != "thinking" or "thinking" in block, f"{path}.thinking.thinking: Field required")
    # Text that is put into a block whose text was omitted is ignored.
    require(not signed.shown or block.get("thinking") == signed.reasoning, invalid)
    return signed


def _block_signature(block: Json) -> str:
    return str(block["signature"] if block["type"] == "thinking" else block["data"])
