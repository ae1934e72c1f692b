"""Model profiles: what each family of models accepts in a request. The data is in `profiles.toml`."""

import re
import tomllib
from functools import cache
from pathlib import Path
from typing import Any, Literal, get_args

import msgspec
from msgspec import Struct

from tierline.foundation.models.settings import ReasoningEffort, ServerToolName

UNLIMITED = 2**31 - 1
_HOST_PREFIX = re.compile(r"^(.*/)?([a-z-]+\.(?=[a-z])){0,2}")  # As in "anthropic/" and "us.anthropic.".
_SELECTORS = ("models", "providers", "protocols")


class AttachmentLimits(Struct, frozen=True, forbid_unknown_fields=True):
    """The images and PDFs that one request may hold. Sizes are in bytes, before base64."""

    image_types: tuple[str, ...] = ("image/png", "image/jpeg", "image/gif", "image/webp")
    image_side: int = 8000  # Pixels.
    image_bytes: int = UNLIMITED
    images: int = UNLIMITED
    documents: int = UNLIMITED
    total_bytes: int = UNLIMITED


class ModelProfile(Struct, frozen=True, forbid_unknown_fields=True):
    """The defaults accept whatever the protocol can express."""

    known: bool = False  # Whether a rule names this model or its provider.

    efforts: tuple[ReasoningEffort, ...] = get_args(ReasoningEffort)
    thinking_budget: tuple[int, ...] = ()  # The least and the most tokens, if it takes a number.
    thinks_by_default: bool = False
    thinking_format: Literal["anthropic", "reasoning", "reasoning_effort"] = "reasoning_effort"
    thinking_off: Literal["disabled", "between_tools"] | None = None  # The type of a `thinking` field that does that.
    binds_thinking: bool = False  # Whether signed thinking is valid only after the very prompt that led to it.

    sampling: Literal["always", "without_reasoning", "never"] = "always"
    min_top_p_with_reasoning: float = 1.0
    temperature_with_top_p: bool = True
    max_temperature: float = UNLIMITED
    max_output_tokens: int | None = None
    stop: bool = True
    max_stop_sequences: int = UNLIMITED

    forced_tool: Literal["always", "without_budget", "without_reasoning", "never"] = "always"
    tool_choice_none: bool = True
    tools_with_reasoning: Literal["always", "at_default_effort", "never"] = "always"
    property_name: str | None = None  # A pattern for the names in a tool's schema.
    unique_call_ids: bool = False  # Whether it repeats the ids of its calls, which then have to be told apart.
    reply_after_results: bool = False  # Whether a user's message may not follow a result directly.

    structured_output: bool = True
    max_unions: int = UNLIMITED  # In a schema that it is to enforce.

    server_tools: tuple[ServerToolName, ...] = ()
    server_tools_with_functions: bool = True
    fee_per_search: bool = True  # Otherwise one fee covers all the searches of a request.

    automatic_caching: bool = True  # Whether a top-level field marks the end of the prompt for the cache.
    cache_breakpoints: tuple[Literal["tools", "system", "messages"], ...] = ()
    instructions_as_input: bool = False  # Whether it caches instructions only when they are the first message.

    files: AttachmentLimits = AttachmentLimits()
    document_field: Literal["file", "document_url"] = "file"
    ask_ollama_for_window: bool = False


def profile_for(provider: str, protocol: str, model: str) -> ModelProfile:
    name = _HOST_PREFIX.sub("", model.lower())
    fields: dict[str, Any] = {"files": {}}
    for rule in _profile_rules():
        matches = re.match(rule.get("models", ""), name) and re.match(rule.get("providers", ""), provider)
        if matches and protocol in rule.get("protocols", [protocol]):
            files = fields["files"] | rule.get("files", {})
            fields |= {key: value for key, value in rule.items() if key not in _SELECTORS}
            fields["files"] = files
            if "models" in rule or "providers" in rule:
                fields["known"] = True
    return msgspec.convert(fields, ModelProfile)


@cache
def _profile_rules() -> list[dict[str, Any]]:
    rules: list[dict[str, Any]] = tomllib.loads(Path(__file__).with_name("profiles.toml").read_text("utf-8"))["rule"]
    return rules
