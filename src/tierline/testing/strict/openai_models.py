"""What the models behind OpenAI's two protocols accept, by the company that hosts them.

From pydantic-ai 2.84.0 (profiles/openai.py and providers/) and litellm 1.115.1. A gateway translates settings, so a
model is held to these rules only at the hosts that its row names.
"""

from dataclasses import dataclass, replace

from tierline.testing.strict.rules import RejectedError, by_prefix, require
from tierline.testing.strict.wire import Exchange, Json

_SAMPLING = ("temperature", "top_p", "presence_penalty", "frequency_penalty", "logit_bias", "top_logprobs")
_COMBINATORS = {"oneOf", "anyOf", "allOf", "enum", "const", "not"}


@dataclass(frozen=True)
class GPTModel:
    efforts: tuple[str, ...] = ()  # None at all means that it does not reason.
    reasons_unasked: bool = False
    max_tokens: int = 128_000
    chat_tools_while_reasoning: bool = True
    combinators_in_responses: bool = True  # At the top of a tool's schema. Chat Completions never takes them.
    caches_instructions: bool = True  # The field of that name, as against a leading message.
    reports_cache_writes: bool = False


_THREE = ("low", "medium", "high")
_GPT_4 = GPTModel(max_tokens=16_384, combinators_in_responses=False)
_O_SERIES = GPTModel(_THREE, reasons_unasked=True, max_tokens=100_000, combinators_in_responses=False)
_OPT_IN = GPTModel(("none", *_THREE, "xhigh"))
_PRO = GPTModel(("medium", "high", "xhigh"), reasons_unasked=True)
_CHAT_LATEST = GPTModel(("medium",), reasons_unasked=True)
_GPT_5_6 = GPTModel(
    ("none", *_THREE, "xhigh", "max"), reasons_unasked=True, chat_tools_while_reasoning=False, reports_cache_writes=True
)
_GPT_6 = replace(_GPT_5_6, efforts=(*_THREE, "xhigh", "max"))
_GPT_6_2 = replace(_GPT_6, caches_instructions=False)

_GPT_HOSTS = ("openai", "azure", "bedrock")
_GPT = {
    "gpt-4o": _GPT_4,
    "gpt-4.1": replace(_GPT_4, max_tokens=32_768),
    "o1": _O_SERIES,
    "o3": _O_SERIES,
    "o4": _O_SERIES,
    "gpt-5": GPTModel(("minimal", *_THREE), reasons_unasked=True),
    "gpt-5-chat": GPTModel(),
    "gpt-5-pro": GPTModel(("high",), reasons_unasked=True),
    "gpt-5.1": GPTModel(("none", *_THREE)),
    "gpt-5.1-codex": GPTModel((*_THREE, "xhigh"), reasons_unasked=True),
    "gpt-5.1-chat": _CHAT_LATEST,
    "gpt-5.2": _OPT_IN,
    "gpt-5.2-chat": _CHAT_LATEST,
    "gpt-5.2-pro": _PRO,
    "gpt-5.3": _OPT_IN,
    "gpt-5.3-chat": _CHAT_LATEST,
    "gpt-5.4": replace(_OPT_IN, chat_tools_while_reasoning=False),
    "gpt-5.4-pro": _PRO,
    "gpt-5.5": replace(_OPT_IN, reasons_unasked=True),
    "gpt-5.5-pro": _PRO,
    "gpt-5.6": _GPT_5_6,
    "gpt-6-sol": _GPT_5_6,
    "gpt-6-luna": _GPT_5_6,
    "gpt-6-astra": _GPT_6,
    "gpt-6.1-terra": _GPT_5_6,
    "gpt-6.1-sol": _GPT_6,
    "gpt-6.2-sol": _GPT_6_2,
    "gpt-6.2-astra": _GPT_6_2,
    "gpt-6.3-astra": _GPT_6_2,
}
# The efforts of other models, by host.
_EFFORTS: dict[str, dict[str, tuple[str, ...]]] = {
    "mistral": {
        "mistral-large-4": _THREE,
        "mistral-large-latest": _THREE,
        "mistral-medium-3": ("none", "high"),
        "mistral-medium-latest": ("none", "high"),
        "mistral-small-latest": ("none", "high"),
        "magistral-medium-latest": ("none", "high"),
        "magistral-small-latest": ("none", "high"),
        "zai-glm-5": ("low", "high", "max"),
    },
    "moonshot": {"kimi-": ("minimal", *_THREE, "xhigh", "max"), "kimi-k3": ("low", "high", "max")},
    "groq": {"gpt-oss": _THREE},
    "bedrock": {"gpt-oss": _THREE},
}
_KIMI_K3_SAMPLING = {"temperature": 1, "top_p": 0.95}
_DEEPSEEK_THINKS = ("deepseek-v4", "deepseek-flash", "deepseek-reasoner")


def find(exchange: Exchange) -> GPTModel | None:
    return by_prefix(_GPT, exchange.name) if exchange.host in _GPT_HOSTS else None


def check(exchange: Exchange, effort: str | None, functions: list[Json]) -> None:
    check_effort(exchange, effort)
    if model := find(exchange):
        reasons = effort != "none" if effort else model.reasons_unasked
        _check_sampling(exchange.body, reasons)
        _check_schemas(exchange, model, functions)
        if exchange.service.protocol == "chat":
            _check_chat(exchange, model, reasons and bool(functions))
    _check_tool_choice(exchange, effort)
    if exchange.host == "moonshot" and exchange.name.startswith("kimi-k3"):
        for name, fixed in _KIMI_K3_SAMPLING.items():
            require(exchange.body.get(name) in (None, fixed), f"invalid {name}: only {fixed} is allowed for this model")


def check_effort(exchange: Exchange, effort: str | None) -> None:
    if effort is None:
        return
    if model := find(exchange):
        chat = exchange.service.protocol == "chat"
        param = "reasoning_effort" if chat else "reasoning.effort"
        efforts = [one for one in model.efforts if not (chat and one == "max")]
        if not efforts:
            raise _unsupported_parameter(param)
        if effort not in efforts:
            message = (
                f"Unsupported value: '{effort}' is not supported with the '{exchange.name}' model. "
                f"Supported values are: {', '.join(map(repr, efforts))}."
            )
            raise RejectedError(message, code="unsupported_value", param=param)
    elif known := by_prefix(_EFFORTS.get(exchange.host, {}), exchange.name):
        listed = ", ".join(known)
        wording = {
            "mistral": f"reasoning_effort {effort} is not supported for this model, supported values: [{listed}]"
        }
        require(effort in known, wording.get(exchange.host, f"`reasoning_effort` must be one of {listed}"))


def _unsupported_parameter(name: str, advice: str = "") -> RejectedError:
    message = f"Unsupported parameter: '{name}' is not supported with this model. {advice}"
    return RejectedError(message.strip(), code="unsupported_parameter", param=name)


def _check_sampling(body: Json, reasons: bool) -> None:
    for name in _SAMPLING:
        if reasons and body.get(name) is not None:
            raise _unsupported_parameter(name)


def _check_schemas(exchange: Exchange, model: GPTModel, functions: list[Json]) -> None:
    if model.combinators_in_responses and exchange.service.protocol == "responses":
        return
    for function in functions:
        if _COMBINATORS & set(function.get("parameters") or ()):
            message = (
                f"Invalid schema for function '{function['name']}': schema must have type 'object' and not have "
                "'oneOf'/'anyOf'/'allOf'/'enum'/'const'/'not' at the top level."
            )
            raise RejectedError(message, code="invalid_function_parameters", param="tools")


def _check_chat(exchange: Exchange, model: GPTModel, reasons_with_tools: bool) -> None:
    body = exchange.body
    if reasons_with_tools and not model.chat_tools_while_reasoning:
        message = (
            f"Function tools with reasoning_effort are not supported for {exchange.name} in /v1/chat/completions. "
            "To use function tools, use /v1/responses or set reasoning_effort to 'none'."
        )
        raise RejectedError(message, param="reasoning_effort")
    if model.efforts and body.get("max_tokens") and exchange.host != "bedrock":
        raise _unsupported_parameter("max_tokens", "Use 'max_completion_tokens' instead.")
    limit = body.get("max_completion_tokens") or body.get("max_tokens") or 0
    if limit > model.max_tokens:
        message = f"max_tokens is too large: {limit}. This model supports at most {model.max_tokens} completion tokens."
        raise RejectedError(message, code="invalid_value", param="max_tokens")


def _check_tool_choice(exchange: Exchange, effort: str | None) -> None:
    choice = exchange.body.get("tool_choice") or "auto"
    forced = choice not in ("auto", "none")
    switched_off = effort == "none" or (exchange.body.get("thinking") or {}).get("type") == "disabled"
    match exchange.host:
        case "meta" if choice != "auto":
            raise RejectedError('Only "auto" is supported for tool_choice.', param="tool_choice")
        case "deepseek" if forced and exchange.name.startswith(_DEEPSEEK_THINKS):
            can_stop = exchange.name != "deepseek-reasoner"
            require(switched_off and can_stop, "Thinking mode does not support this tool_choice")
        case "moonshot" if forced and exchange.name.startswith("kimi-"):
            raise RejectedError("This tool_choice is not supported for this model.", param="tool_choice")
