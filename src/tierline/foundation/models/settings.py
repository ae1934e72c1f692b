"""Model settings and their validation. The same table serves `Model(...)` and tierline.toml."""

import difflib
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Annotated, Any, Literal, TypedDict

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType, field

from tierline.core.errors import UsageError

KeyFunction = Callable[[], str | Awaitable[str]]
ApiKey = str | KeyFunction
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
ServerToolName = Literal["web_search", "web_fetch", "code_execution"]
_PositiveInt = Annotated[int, Meta(gt=0, lt=2**31)]
_NonNegativeFloat = Annotated[float, Meta(ge=0, lt=2**31)]


class ModelPrice(Struct, frozen=True, forbid_unknown_fields=True):
    """Dollars for a million tokens. Cached tokens cost as much as other input unless their price is given.

    `web_search` and `container` are dollars for each one. By default they are the provider's published fees.
    """

    input: _NonNegativeFloat
    output: _NonNegativeFloat = 0.0
    cache_read: _NonNegativeFloat | None = None
    cache_write: _NonNegativeFloat | None = None
    web_search: _NonNegativeFloat | None = None
    container: _NonNegativeFloat | None = None


class ModelSettings(Struct, frozen=True, omit_defaults=True):
    retries: Annotated[int, Meta(ge=0, le=100)] = 2
    timeout: Annotated[float, Meta(gt=0, lt=2**31)] | UnsetType | None = UNSET  # By default the provider's.
    temperature: _NonNegativeFloat | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    max_tokens: _PositiveInt | None = None
    stop: tuple[str, ...] | None = None
    reasoning: ReasoningEffort | _PositiveInt | None = None
    tool_choice: str | None = None
    cache: bool = True
    headers: dict[str, str] = field(default_factory=dict)
    extra_body: dict[str, Any] = field(default_factory=dict)
    price: ModelPrice | None = None
    window: _PositiveInt | None = None
    requests_per_minute: _PositiveInt | None = None
    tokens_per_minute: _PositiveInt | None = None
    server_tools: tuple[ServerToolName, ...] | dict[ServerToolName, dict[str, Any]] = ()
    base_model: str | None = None

    @property
    def reasoning_budget(self) -> int:
        """In tokens. It is 0 unless `reasoning` is a number."""
        return self.reasoning if isinstance(self.reasoning, int) else 0


class ModelOptions(TypedDict, total=False):
    """`ModelSettings`, as keyword arguments."""

    retries: int
    timeout: float | None
    temperature: float | None
    top_p: float | None
    max_tokens: int | None
    stop: Sequence[str] | None
    reasoning: ReasoningEffort | int | None
    tool_choice: str | None
    cache: bool
    headers: Mapping[str, str]
    extra_body: Mapping[str, Any]
    price: Mapping[str, float] | None
    window: int | None
    requests_per_minute: int | None
    tokens_per_minute: int | None
    server_tools: Sequence[ServerToolName] | Mapping[ServerToolName, Mapping[str, Any]]
    base_model: str | None


def validate_model_settings(options: Mapping[str, Any]) -> ModelSettings:
    if unknown := options.keys() - ModelSettings.__struct_fields__:
        name = min(unknown)
        near = difflib.get_close_matches(name, ModelSettings.__struct_fields__, n=1)
        hint = f"Did you mean {near[0]}?" if near else "A provider's own field goes in extra_body."
        raise TypeError(f"A model has no setting {name!r}. {hint}")
    try:
        return msgspec.convert(msgspec.to_builtins(dict(options)), ModelSettings)
    except (msgspec.ValidationError, TypeError) as error:
        raise UsageError(f"A setting of the model is wrong: {str(error).replace('`$.', '`')}.") from None
