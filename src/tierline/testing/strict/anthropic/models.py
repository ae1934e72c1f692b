"""The table of what each Claude model accepts.

Sources: pydantic-ai 2.84.0 (profiles/anthropic.py), Anthropic's guides to thinking, vision and prompt caching, and
litellm 1.115.1's table of models.
"""

from dataclasses import dataclass, replace
from typing import Literal

from tierline.testing.strict.rules import lookup_by_prefix


@dataclass(frozen=True)
class StrictClaudeProfile:
    thinking_types: tuple[str, ...] = ("enabled", "disabled")
    thinks_by_default: bool = False
    shows_thinking: bool = True  # When the request has no `display`.
    binds_thinking: bool = False
    efforts: tuple[str, ...] = ()
    top_effort_needs_thinking: bool = False
    sampling: Literal["both", "one", "none"] = "one"  # Of temperature and top_p.
    forced_tool_choice: bool = True
    max_tokens: int = 64_000
    max_images: int = 100
    cache_minimum: int = 1024  # Tokens.
    structured_output: bool = True
    raised_schema_limits: bool = False
    filters_web_results: bool = False  # With code, which the web tools of 2026 do unless they are called directly.
    newest_code_execution: str = "20260521"


_V4 = StrictClaudeProfile(sampling="both", structured_output=False, newest_code_execution="20250825")
_V4_6 = StrictClaudeProfile(
    thinking_types=("enabled", "adaptive", "disabled"),
    efforts=("low", "medium", "high", "max"),
    max_tokens=128_000,
    max_images=600,
    filters_web_results=True,
)
_V4_7 = replace(
    _V4_6,
    thinking_types=("adaptive", "disabled"),
    shows_thinking=False,
    efforts=("low", "medium", "high", "xhigh", "max"),
    sampling="none",
)
_V5 = replace(_V4_7, thinks_by_default=True, cache_minimum=512)
_ALWAYS_THINKS = replace(_V5, thinking_types=("adaptive",))
_BINDS_THINKING = replace(_ALWAYS_THINKS, binds_thinking=True, forced_tool_choice=False)

_MODELS = {
    "claude-3-5": replace(_V4, thinking_types=("disabled",), max_tokens=8192),
    "claude-3-7": replace(_V4, max_tokens=128_000),
    "claude-haiku-4-5": StrictClaudeProfile(cache_minimum=4096, newest_code_execution="20250825"),
    "claude-haiku-5-5": replace(_V5, binds_thinking=True, top_effort_needs_thinking=True),
    "claude-sonnet-4": _V4,
    "claude-sonnet-4-5": StrictClaudeProfile(),
    "claude-sonnet-4-6": _V4_6,
    "claude-sonnet-5": replace(_V5, cache_minimum=1024),
    "claude-sonnet-5-5": replace(
        _BINDS_THINKING, thinking_types=("adaptive", "between_tools"), top_effort_needs_thinking=True
    ),
    "claude-sonnet-5-6": replace(_BINDS_THINKING, raised_schema_limits=True),
    "claude-opus-4": replace(_V4, max_tokens=32_000),
    "claude-opus-4-1": StrictClaudeProfile(max_tokens=32_000, newest_code_execution="20250825"),
    "claude-opus-4-5": StrictClaudeProfile(efforts=("low", "medium", "high"), cache_minimum=4096),
    "claude-opus-4-6": replace(_V4_6, cache_minimum=4096),
    "claude-opus-4-7": replace(_V4_7, cache_minimum=2048),
    "claude-opus-4-8": _V4_7,
    "claude-opus-5": replace(_V5, top_effort_needs_thinking=True),
    "claude-opus-5-5": _BINDS_THINKING,
    "claude-opus-5-6": replace(_BINDS_THINKING, raised_schema_limits=True),
    "claude-fable-5": _ALWAYS_THINKS,
    "claude-fable-5-1": _BINDS_THINKING,
    "claude-fable-5-2": _BINDS_THINKING,
    "claude-mythos-5": _ALWAYS_THINKS,
    "claude-mythos-5-1": _BINDS_THINKING,  # Anthropic's guide lists it as binding. pydantic-ai does not.
    "claude-mythos-5-2": _BINDS_THINKING,
}


def find_claude_model(name: str) -> StrictClaudeProfile | None:
    return lookup_by_prefix(_MODELS, name)
