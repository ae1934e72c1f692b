"""The table of what each Gemini model accepts, and the checks that use it.

Sources: pydantic-ai 2.84.0 (profiles/google.py) and the types of google-genai 3.12.0.
"""

import re
from dataclasses import dataclass

from tierline.testing.strict.protocol import Json, StrictRequest
from tierline.testing.strict.rules import lookup_by_prefix, require

_PARAMETER_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,63}")


@dataclass(frozen=True)
class StrictGeminiProfile:
    levels: tuple[str, ...] = ("MINIMAL", "LOW", "MEDIUM", "HIGH")
    always_thinks: bool = False
    since_gemini_3: bool = True  # It signs every call, and can mix its own tools with functions.


_LOW_TO_HIGH = ("LOW", "MEDIUM", "HIGH")
_MODELS = {
    "gemini-2.5": StrictGeminiProfile((), since_gemini_3=False),
    "gemini-2.5-pro": StrictGeminiProfile((), always_thinks=True, since_gemini_3=False),
    "gemini-3": StrictGeminiProfile(),
    "gemini-3-pro": StrictGeminiProfile(("LOW", "HIGH"), always_thinks=True),
    "gemini-3.1-pro": StrictGeminiProfile(_LOW_TO_HIGH, always_thinks=True),
    "gemini-3.7-flash": StrictGeminiProfile(_LOW_TO_HIGH),
    "gemini-3.8-flash": StrictGeminiProfile(_LOW_TO_HIGH),
    "gemini-4-argon": StrictGeminiProfile(_LOW_TO_HIGH),
    "gemini-4-carbon": StrictGeminiProfile(_LOW_TO_HIGH),
    "gemini-4-hydrogen": StrictGeminiProfile((*_LOW_TO_HIGH, "XHIGH")),
    "gemini-4-neon": StrictGeminiProfile((*_LOW_TO_HIGH, "XHIGH")),
    "gemini-helium": StrictGeminiProfile(("MINIMAL", *_LOW_TO_HIGH, "XHIGH")),
}


def find_gemini_model(name: str) -> StrictGeminiProfile | None:
    return lookup_by_prefix(_MODELS, name)


def check_thinking(exchange: StrictRequest, model: StrictGeminiProfile, thinking: Json) -> None:
    on_vertex = exchange.service.cloud == "google"
    if level := str(thinking.get("thinkingLevel") or "").upper():
        require(model.levels, "Thinking level is not supported for this model.")
        if on_vertex:
            require(level in model.levels, f"Thinking level is unsupported: THINKING_LEVEL_{level}")
        else:
            require(level in model.levels, f"Thinking level {level} is not supported for this model.")
    can_stop = not model.always_thinks or (on_vertex and exchange.name.startswith("gemini-3.1-pro"))
    if thinking.get("thinkingBudget") == 0:
        require(can_stop, "Budget 0 is invalid. This model only works in thinking mode.")


def check_parameter_names(function: Json) -> None:
    """The rule is published for `parameters`, and not for `parametersJsonSchema`."""
    for name in (function.get("parameters") or {}).get("properties", ()):
        require(_PARAMETER_NAME.fullmatch(name), f"The parameter name {name!r} of {function['name']} is illegal.")
