"""Maps a user's settings to the nearest that a model accepts. Each change that matters has a warning."""

import math
import re
from typing import Any, get_args

from msgspec.structs import replace

from tierline.foundation.models.adaptation.profiles import ModelProfile
from tierline.foundation.models.settings import ModelSettings, ReasoningEffort

REASONING_EFFORTS: tuple[ReasoningEffort, ...] = get_args(ReasoningEffort)
# The tokens that stand for an effort, for a model that takes only one of the two.
EFFORT_TOKEN_BUDGETS: dict[ReasoningEffort, int] = dict(
    zip(REASONING_EFFORTS, (1, 1024, 2048, 8192, 16_384, 24_576, 32_000), strict=True)
)


class AdaptedSettings:
    """`settings` are those to send. `changes` says how they differ, each as the end of a sentence about the model."""

    def __init__(self, settings: ModelSettings, profile: ModelProfile) -> None:
        self.settings = settings
        self.changes: dict[str, str] = {}  # From what is not accepted to what is done about it.
        self._profile = profile
        self._adapt_lengths()
        self._adapt_reasoning()
        self._adapt_sampling()
        self._adapt_tools()

    @property
    def is_reasoning(self) -> bool:
        """Whether the model is known to think before it answers. `extra_body` may switch that off, if anything can."""
        if self.settings.reasoning is not None:
            return self.settings.reasoning != "none"
        may_be_off = "none" in self._profile.efforts and _sets_reasoning(self.settings.extra_body)
        return self._profile.thinks_by_default and not may_be_off

    @property
    def may_reason(self) -> bool:
        return self.is_reasoning or _sets_reasoning(self.settings.extra_body)

    def _change(self, name: str, value: Any, condition: str = "") -> None:
        given = getattr(self.settings, name)
        if value != given:
            outcome = "it is left out" if value is None else f"{value!r} is used"
            self.changes[f"{name}={given!r}{condition}"] = outcome
            self.settings = replace(self.settings, **{name: value})

    def _adapt_lengths(self) -> None:
        settings = self.settings
        profile = self._profile
        if settings.max_tokens and profile.max_output_tokens:
            self._change("max_tokens", min(settings.max_tokens, profile.max_output_tokens))
        if settings.stop:
            self._change("stop", settings.stop[: profile.max_stop_sequences] if profile.stop else None)

    def _adapt_reasoning(self) -> None:
        wanted = self.settings.reasoning
        profile = self._profile
        if wanted is None or wanted in profile.efforts:
            return
        nearest = _nearest_reasoning(wanted, profile)
        if wanted == "none" and nearest is None and not profile.thinks_by_default:
            self.settings = replace(self.settings, reasoning=None)  # It does not think anyway.
            return
        limit = self.settings.max_tokens or profile.max_output_tokens or math.inf
        if isinstance(nearest, int) and profile.thinking_format == "anthropic" and nearest >= limit:
            minimum = profile.thinking_budget[0]  # The budget is a part of max_tokens, so it has to be less.
            self._change("reasoning", max(minimum, int(limit) // 2) if limit > minimum else None, " within max_tokens")
        else:
            self._change("reasoning", nearest)

    def _adapt_sampling(self) -> None:
        settings = self.settings
        profile = self._profile
        if profile.sampling == "never":
            self._change("temperature", None)
            self._change("top_p", None)
        elif profile.sampling == "without_reasoning" and self.is_reasoning:
            # A value of 1 is what the model uses anyway.
            temperature = _none_if_one(settings.temperature)
            self.settings = replace(settings, temperature=temperature, top_p=_none_if_one(settings.top_p))
            self._change("temperature", None, " while it reasons")
            if (settings.top_p or 0) < profile.min_top_p_with_reasoning:
                self._change("top_p", None, " while it reasons")
        elif settings.temperature is not None:
            self._change("temperature", min(settings.temperature, profile.max_temperature))
            if not profile.temperature_with_top_p:
                self._change("top_p", None, " beside temperature")

    def _adapt_tools(self) -> None:
        settings = self.settings
        profile = self._profile
        if settings.tool_choice not in (None, "auto", "none"):
            match profile.forced_tool:
                case "never":
                    self._change("tool_choice", None)
                case "without_reasoning" if self.is_reasoning:
                    self._change("tool_choice", None, " while it reasons")
                case "without_budget" if isinstance(settings.reasoning, int):
                    self._change("tool_choice", None, " beside a budget for reasoning")
        tools = settings.server_tools
        options = tools if isinstance(tools, dict) else {name: {} for name in tools}
        for name in options:
            if name not in profile.server_tools:
                self.changes[f"the server tool {name}"] = "it is left out"
        accepted = {name: options[name] for name in options if name in profile.server_tools}
        self.settings = replace(self.settings, server_tools=accepted)


def _nearest_reasoning(wanted: ReasoningEffort | int, profile: ModelProfile) -> ReasoningEffort | int | None:
    """Between two efforts that are as near, the higher wins. Reasoning that was asked for is never switched off."""
    levels = [effort for effort in profile.efforts if effort != "none"]
    if profile.thinking_budget and (isinstance(wanted, int) or not levels):
        minimum, maximum = profile.thinking_budget
        budget = wanted if isinstance(wanted, int) else EFFORT_TOKEN_BUDGETS[wanted]
        return max(minimum, min(maximum, budget))
    if isinstance(wanted, int):
        tokens = wanted
        wanted = min(REASONING_EFFORTS[1:], key=lambda effort: abs(math.log(EFFORT_TOKEN_BUDGETS[effort] / tokens)))
    rank = REASONING_EFFORTS.index(wanted)
    return min(reversed(levels), key=lambda effort: abs(REASONING_EFFORTS.index(effort) - rank), default=None)


def _sets_reasoning(fields: dict[str, Any]) -> bool:
    return any(
        re.search("thinking|reasoning", name) or (isinstance(value, dict) and _sets_reasoning(value))
        for name, value in fields.items()
    )


def _none_if_one(value: float | None) -> float | None:
    return None if value == 1 else value
