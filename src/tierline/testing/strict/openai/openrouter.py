"""The mock of Claude on OpenRouter. Signed thinking is in `reasoning_details`, and Anthropic's binding applies."""

import json

from tierline.testing.strict.anthropic import models
from tierline.testing.strict.protocol import Json, StrictRequest, content_parts
from tierline.testing.strict.rules import json_digest, require


def claude_model(exchange: StrictRequest) -> models.StrictClaudeProfile | None:
    """The Claude that the request is for, if it goes through OpenRouter, which writes a version with a dot."""
    return models.find_claude_model(exchange.name.replace(".", "-")) if exchange.service.name == "openrouter" else None


def reasoning_fields(exchange: StrictRequest, reasoning: str) -> Json:
    """The fields of a reply that hold its thinking."""
    prefix = _prefix_digest(exchange, len(exchange.body["messages"]))
    signature = exchange.reasoning_state.seal(json.dumps([reasoning, prefix]))
    detail = {"type": "reasoning.text", "text": reasoning, "signature": signature, "index": 0}
    return {"reasoning": reasoning, "reasoning_details": [detail]}


def read_reasoning(exchange: StrictRequest, index: int) -> str:
    """The thinking that came back with a message."""
    model = claude_model(exchange)
    invalid = f"messages.{index}.content.0: Invalid `signature` in `thinking` block."
    texts = []
    for detail in exchange.body["messages"][index].get("reasoning_details", ()):
        text, prefix = json.loads(exchange.reasoning_state.unseal(detail["signature"]))
        require(text == detail["text"], invalid)
        is_bound = model and model.binds_thinking and prefix != _prefix_digest(exchange, index)
        require(not is_bound, f"{invalid} The block is bound to a different conversation.")
        texts.append(text)
    return "".join(texts)


def _prefix_digest(exchange: StrictRequest, index: int) -> str:
    """A digest of the tools and of the messages before `index`, without their thinking and cache markers."""
    messages = []
    for message in exchange.body["messages"][:index]:
        parts = content_parts(message["content"] or "")
        unmarked = [{key: part[key] for key in part if key != "cache_control"} for part in parts]
        messages.append([message["role"], unmarked, message.get("tool_calls")])
    return json_digest([exchange.body.get("tools"), messages])
