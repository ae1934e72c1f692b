"""What a user can set on a model, checked once. The same table serves `Model(...)` and tierline.toml."""

import difflib
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, TypedDict

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType, field

from tierline.core.errors import UsageError

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
ServerTool = Literal["web_search", "web_fetch", "code_execution"]
_Count = Annotated[int, Meta(gt=0, lt=2**31)]
_Amount = Annotated[float, Meta(ge=0, lt=2**31)]


class Price(Struct, frozen=True, forbid_unknown_fields=True):
    """Dollars for a million tokens. The cache's cost as much as other input unless they are named.

    `web_search` and `container` are dollars for each one. By default they are the provider's published fees.
    """

    input: _Amount
    output: _Amount = 0.0
    cache_read: _Amount | None = None
    cache_write: _Amount | None = None
    web_search: _Amount | None = None
    container: _Amount | None = None


class Settings(Struct, frozen=True, omit_defaults=True):
    retries: Annotated[int, Meta(ge=0, le=100)] = 2
    timeout: Annotated[float, Meta(gt=0, lt=2**31)] | UnsetType | None = UNSET  # By default the provider's.
    temperature: _Amount | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    max_tokens: _Count | None = None
    stop: tuple[str, ...] | None = None
    reasoning: Effort | _Count | None = None
    tool_choice: str | None = None
    cache: bool = True
    headers: dict[str, str] = field(default_factory=dict)
    extra_body: dict[str, Any] = field(default_factory=dict)
    price: Price | None = None
    window: _Count | None = None
    requests_per_minute: _Count | None = None
    tokens_per_minute: _Count | None = None
    server_tools: tuple[ServerTool, ...] | dict[ServerTool, dict[str, Any]] = ()
    base_model: str | None = None


class Options(TypedDict, total=False):
    """`Settings`, as keyword arguments."""

    retries: int
    timeout: float | None
    temperature: float | None
    top_p: float | None
    max_tokens: int | None
    stop: Sequence[str] | None
    reasoning: Effort | int | None
    tool_choice: str | None
    cache: bool
    headers: Mapping[str, str]
    extra_body: Mapping[str, Any]
    price: Mapping[str, float] | None
    window: int | None
    requests_per_minute: int | None
    tokens_per_minute: int | None
    server_tools: Sequence[ServerTool] | Mapping[ServerTool, Mapping[str, Any]]
    base_model: str | None


def checked_settings(options: Mapping[str, Any]) -> Settings:
    if unknown := options.keys() - Settings.__struct_fields__:
        name = min(unknown)
        near = difflib.get_close_matches(name, Settings.__struct_fields__, n=1)
        hint = f"Did you mean {near[0]}?" if near else "A provider's own field goes in extra_body."
        raise TypeError(f"A model has no setting {name!r}. {hint}")
    try:
        return msgspec.convert(msgspec.to_builtins(dict(options)), Settings)
    except (msgspec.ValidationError, TypeError) as error:
        raise UsageError(f"A setting of the model is wrong: {str(error).replace('`$.', '`')}.") from None
