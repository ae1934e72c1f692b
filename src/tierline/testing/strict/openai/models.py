"""What the models behind OpenAI's two protocols accept, by hosting company, and the checks that enforce it.

Sources: pydantic-ai 2.84.0 (profiles/openai.py and providers/) and litellm 1.115.1. A gateway translates settings,
so a model's rules apply only at the hosts that its row names.
"""

from dataclasses import dataclass, replace

from tierline.testing.strict.protocol import Json, StrictRequest
from tierline.testing.strict.rules import RequestRejectedError, lookup_by_prefix, require

_SAMPLING_PARAMETERS = ("temperature", "top_p", "presence_penalty", "frequency_penalty", "logit_bias", "top_logprobs")
_COMBINATORS = {"oneOf", "anyOf", "allOf", "enum", "const", "not"}


@dataclass(frozen=True)
class StrictGPTProfile:
    efforts: tuple[str, ...] = ()  # None at all means that it does not reason.
    reasons_by_default: bool = False
    max_tokens: int = 128_000
    chat_tools_while_reasoning: bool = True
    combinators_in_responses: bool = True  # At the top of a tool's schema. Chat Completions never takes them.
    caches_instructions: bool = True  # The field of that name, as against a leading message.
    reports_cache_writes: bool = False


_LOW_TO_HIGH = ("low", "medium", "high")
_GPT_4 = StrictGPTProfile(max_tokens=16_384, combinators_in_responses=False)
_O_SERIES = StrictGPTProfile(_LOW_TO_HIGH, reasons_by_default=True, max_tokens=100_000, combinators_in_responses=False)
_OPT_IN_REASONING = StrictGPTProfile(("none", *_LOW_TO_HIGH, "xhigh"))
_PRO = StrictGPTProfile(("medium", "high", "xhigh"), reasons_by_default=True)
_CHAT_LATEST = StrictGPTProfile(("medium",), reasons_by_default=True)
_GPT_5_6 = StrictGPTProfile(
    ("none", *_LOW_TO_HIGH, "xhigh", "max"),
    reasons_by_default=True,
    chat_tools_while_reasoning=False,
    reports_cache_writes=True,
)
_GPT_6 = replace(_GPT_5_6, efforts=(*_LOW_TO_HIGH, "xhigh", "max"))
_GPT_6_2 = replace(_GPT_6, caches_instructions=False)

_GPT_HOSTS = ("openai", "azure", "bedrock")
_GPT_MODELS = {
    "gpt-4o": _GPT_4,
    "gpt-4.1": replace(_GPT_4, max_tokens=32_768),
    "o1": _O_SERIES,
    "o3": _O_SERIES,
    "o4": _O_SERIES,
    "gpt-5": StrictGPTProfile(("minimal", *_LOW_TO_HIGH), reasons_by_default=True),
    "gpt-5-chat": StrictGPTProfile(),
    "gpt-5-pro": StrictGPTProfile(("high",), reasons_by_default=True),
    "gpt-5.1": StrictGPTProfile(("none", *_LOW_TO_HIGH)),
    "gpt-5.1-codex": StrictGPTProfile((*_LOW_TO_HIGH, "xhigh"), reasons_by_default=True),
    "gpt-5.1-chat": _CHAT_LATEST,
    "gpt-5.2": _OPT_IN_REASONING,
    "gpt-5.2-chat": _CHAT_LATEST,
    "gpt-5.2-pro": _PRO,
    "gpt-5.3": _OPT_IN_REASONING,
    "gpt-5.3-chat": _CHAT_LATEST,
    "gpt-5.4": replace(_OPT_IN_REASONING, chat_tools_while_reasoning=False),
    "gpt-5.4-pro": _PRO,
    "gpt-5.5": replace(_OPT_IN_REASONING, reasons_by_default=True),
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
_EFFORTS_BY_HOST: dict[str, dict[str, tuple[str, ...]]] = {
    "mistral": {
        "mistral-large-4": _LOW_TO_HIGH,
        "mistral-large-latest": _LOW_TO_HIGH,
        "mistral-medium-3": ("none", "high"),
        "mistral-medium-latest": ("none", "high"),
        "mistral-small-latest": ("none", "high"),
        "magistral-medium-latest": ("none", "high"),
        "magistral-small-latest": ("none", "high"),
        "zai-glm-5": ("low", "high", "max"),
    },
    "moonshot": {"kimi-": ("minimal", *_LOW_TO_HIGH, "xhigh", "max"), "kimi-k3": ("low", "high", "max")},
    "groq": {"gpt-oss": _LOW_TO_HIGH},
    "bedrock": {"gpt-oss": _LOW_TO_HIGH},
}
_KIMI_K3_SAMPLING = {"temperature": 1, "top_p": 0.95}
_DEEPSEEK_THINKING_MODELS = ("deepseek-v4", "deepseek-flash", "deepseek-reasoner")


def find_gpt_model(exchange: StrictRequest) -> StrictGPTProfile | None:
    return lookup_by_prefix(_GPT_MODELS, exchange.name) if exchange.host in _GPT_HOSTS else None


def check_request(exchange: StrictRequest, effort: str | None, functions: list[Json]) -> None:
    check_effort(exchange, effort)
    if model := find_gpt_model(exchange):
        reasons = effort != "none" if effort else model.reasons_by_default
        _check_sampling(exchange.body, reasons)
        _check_schemas(exchange, model, functions)
        if exchange.service.protocol == "chat":
            _check_chat(exchange, model, reasons and bool(functions))
    _check_tool_choice(exchange, effort)
    if exchange.host == "moonshot" and exchange.name.startswith("kimi-k3"):
        for name, fixed in _KIMI_K3_SAMPLING.items():
            require(exchange.body.get(name) in (None, fixed), f"invalid {name}: only {fixed} is allowed for this model")


def check_effort(exchange: StrictRequest, effort: str | None) -> None:
    if effort is None:
        return
    if model := find_gpt_model(exchange):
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
            raise RequestRejectedError(message, code="unsupported_value", param=param)
    elif known := lookup_by_prefix(_EFFORTS_BY_HOST.get(exchange.host, {}), exchange.name):
        listed = ", ".join(known)
        message = f"`reasoning_effort` must be one of {listed}"
        if exchange.host == "mistral":
            message = f"reasoning_effort {effort} is not supported for this model, supported values: [{listed}]"
        require(effort in known, message)


def _unsupported_parameter(name: str, advice: str = "") -> RequestRejectedError:
    message = f"Unsupported parameter: '{name}' is not supported with this model. {advice}"
    return RequestRejectedError(message.strip(), code="unsupported_parameter", param=name)


def _check_sampling(body: Json, reasons: bool) -> None:
    for name in _SAMPLING_PARAMETERS:
        if reasons and body.get(name) is not None:
            raise _unsupported_parameter(name)


def _check_schemas(exchange: StrictRequest, model: StrictGPTProfile, functions: list[Json]) -> None:
    if model.combinators_in_responses and exchange.service.protocol == "responses":
        return
    for function in functions:
        if _COMBINATORS & set(function.get("parameters") or ()):
            message = (
                f"Invalid schema for function '{function['name']}': schema must have type 'object' and not have "
                "'oneOf'/'anyOf'/'allOf'/'enum'/'const'/'not' at the top level."
            )
            raise RequestRejectedError(message, code="invalid_function_parameters", param="tools")


def _check_chat(exchange: StrictRequest, model: StrictGPTProfile, reasons_with_tools: bool) -> None:
    body = exchange.body
    if reasons_with_tools and not model.chat_tools_while_reasoning:
        message = (
            f"Function tools with reasoning_effort are not supported for {exchange.name} in /v1/chat/completions. "
            "To use function tools, use /v1/responses or set reasoning_effort to 'none'."
        )
        raise RequestRejectedError(message, param="reasoning_effort")
    if model.efforts and body.get("max_tokens") and exchange.host != "bedrock":
        raise _unsupported_parameter("max_tokens", "Use 'max_completion_tokens' instead.")
    limit = body.get("max_completion_tokens") or body.get("max_tokens") or 0
    if limit > model.max_tokens:
        message = f"max_tokens is too large: {limit}. This model supports at most {model.max_tokens} completion tokens."
        raise RequestRejectedError(message, code="invalid_value", param="max_tokens")


def _check_tool_choice(exchange: StrictRequest, effort: str | None) -> None:
    choice = exchange.body.get("tool_choice") or "auto"
    forced = choice not in ("auto", "none")
    switched_off = effort == "none" or (exchange.body.get("thinking") or {}).get("type") == "disabled"
    match exchange.host:
        case "meta" if choice != "auto":
            raise RequestRejectedError('Only "auto" is supported for tool_choice.', param="tool_choice")
        case "deepseek" if forced and exchange.name.startswith(_DEEPSEEK_THINKING_MODELS):
            can_stop = exchange.name != "deepseek-reasoner"
            require(switched_off and can_stop, "Thinking mode does not support this tool_choice")
        case "moonshot" if forced and exchange.name.startswith("kimi-"):
            raise RequestRejectedError("This tool_choice is not supported for this model.", param="tool_choice")
