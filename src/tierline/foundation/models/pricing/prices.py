"""The cost and the context window of a model. An unknown value is None, never zero.

They come from genai-prices, and from `prices.toml` for what that lacks or has wrong.
"""

import re
import tomllib
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from tierline.core.messages import Usage
from tierline.foundation.models.settings import ModelPrice, ModelSettings

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, Provider


class CorrectionRow(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    source: str
    providers: tuple[str, ...] = ()
    pattern: str = ""

    def matches(self, provider: str | None, model: str) -> bool:
        return (not self.providers or provider in self.providers) and bool(re.search(self.pattern, model))


class ModelAliasRow(CorrectionRow, frozen=True):
    replacement: str


class PriceRow(CorrectionRow, frozen=True):
    price: ModelPrice
    window: int


class ContextWindowRow(CorrectionRow, frozen=True):
    tokens: int


class ServerToolFeeRow(CorrectionRow, frozen=True):
    web_search: float = 0.0
    container: float = 0.0


class PriceCorrections(Struct, frozen=True, forbid_unknown_fields=True):
    alias: tuple[ModelAliasRow, ...]
    price: tuple[PriceRow, ...]
    window: tuple[ContextWindowRow, ...]
    fee: tuple[ServerToolFeeRow, ...]

    def names(self, provider: str, model: str) -> Iterator[str]:
        """The model's name, and then each other one under which it may be listed."""
        yield model
        for alias in self.alias:
            if alias.matches(provider, model):
                model = re.sub(alias.pattern, alias.replacement, model)
                yield model


R = TypeVar("R", bound=CorrectionRow)


def first_matching_row(rows: Iterable[R], provider: str | None, model: str) -> R | None:
    return next((row for row in rows if row.matches(provider, model)), None)


@cache
def load_price_corrections() -> PriceCorrections:
    return msgspec.convert(tomllib.loads(Path(__file__).with_name("prices.toml").read_text("utf-8")), PriceCorrections)


class _PriceListing(NamedTuple):
    """A model in genai-prices."""

    provider: "Provider"
    model: "ModelInfo"

    def rate(self, unit: str) -> float | None:
        """Today's, at the lowest tier."""
        rate = getattr(self.model.get_prices(datetime.now(UTC)), unit)
        return None if rate is None else float(getattr(rate, "base", rate))

    def usd(self, usage: Usage, *, one_hour_cache: bool) -> float:
        import genai_prices

        counts = genai_prices.Usage(
            input_tokens=max(usage.input_tokens, usage.cache_read_tokens + usage.cache_write_tokens),
            output_tokens=usage.output_tokens,
            cache_read_tokens=usage.cache_read_tokens,
            cache_write_tokens=usage.cache_write_tokens,
            cache_write_1h_tokens=usage.cache_write_tokens if one_hour_cache else 0,
        )
        return float(self.model.calc_price(counts, self.provider).total_price)


class _PriceAndWindow(NamedTuple):
    rates: ModelPrice | _PriceListing | None = None
    window: int | None = None

    def usd_per_million(self) -> dict[str, float | None]:
        match self.rates:
            case ModelPrice() as price:
                return {"input": price.input, "output": price.output}
            case _PriceListing() as listing:
                return {"input": listing.rate("input_mtok"), "output": listing.rate("output_mtok")}
        return {"input": None, "output": None}


class ModelPricing:
    """The user's own figures come first. The others are loaded at their first use, which takes 0.2 s.

    `provider` is an id in genai-prices. Unless the model is `listed` there, only the provider's fees for tools apply.
    """

    def __init__(self, provider: str | None, model: str, settings: ModelSettings, *, listed: bool = True) -> None:
        self._provider = provider
        self._model = model.lower()
        self._settings = settings
        self._listed = listed
        marker = settings.extra_body.get("cache_control")
        self._one_hour_cache = isinstance(marker, dict) and marker.get("ttl") == "1h"

    @property
    def window(self) -> int | None:
        """The most tokens of input."""
        return self._settings.window or self._published.window

    def with_cost(self, usage: Usage) -> Usage:
        return replace(usage, usd=self.usd(usage))

    def usd(self, usage: Usage) -> float | None:
        rates = self._settings.price or self._published.rates
        if rates is None:
            return None
        if isinstance(rates, ModelPrice):
            if self._one_hour_cache and rates.cache_write and not self._settings.price:
                rates = replace(rates, cache_write=2 * rates.input)  # Anthropic's rate for every model.
            return _cost_at_price(rates, usage) + self._fees(usage)
        # The list has models with no figures, which it prices at nothing.
        return (rates.usd(usage, one_hour_cache=self._one_hour_cache) + self._fees(usage)) or None

    def _fees(self, usage: Usage) -> float:
        if not (usage.web_searches or usage.containers):
            return 0.0
        search, container = self._fee_rates
        return usage.web_searches * search + usage.containers * container

    @cached_property
    def _fee_rates(self) -> tuple[float, float]:
        own = self._settings.price or ModelPrice(0)
        published = first_matching_row(load_price_corrections().fee, self._provider, self._model)
        search = own.web_search
        if search is None and isinstance(listing := self._published.rates, _PriceListing):
            per_thousand = listing.rate("web_searches_kcount")
            search = per_thousand and per_thousand / 1000
        if search is None:
            search = published.web_search if published else 0.0
        container = own.container
        if container is None:
            container = published.container if published else 0.0
        return search, container

    @cached_property
    def _published(self) -> _PriceAndWindow:
        if self._provider is None or not self._listed:
            return _PriceAndWindow()
        return _look_up_pricing(self._provider, self._model)


def list_priced_models(provider: str, *, resold: bool = False, also: str | None = None) -> list[dict[str, Any]]:
    """A provider's models that have prices: dollars for a million tokens today, at the lowest tier.

    `resold` adds the current models that it has at their makers' prices, and `also` one that may be missing.
    """
    from genai_prices.data_snapshot import get_snapshot

    providers = {listed.id: listed for listed in get_snapshot().providers}
    if not (own := providers.get(provider)):
        return []
    models = list(own.models)
    for maker in (own.fallback_model_providers or ()) if resold else ():
        models += [model for model in providers[maker].models if not model.deprecated]
    known: dict[str, _PriceAndWindow] = {}
    for model in models:
        known.setdefault(model.id, _apply_corrections(provider, model.id.lower(), _PriceListing(own, model)))
    if also and not _find_listing(provider, also):
        known[also] = _look_up_pricing(provider, also.lower())
    return [{"name": name, "window": pricing.window, **pricing.usd_per_million()} for name, pricing in known.items()]


def _look_up_pricing(provider: str, model: str) -> _PriceAndWindow:
    found = (
        _apply_corrections(provider, name, _find_listing(provider, name))
        for name in load_price_corrections().names(provider, model)
    )
    return next((known for known in found if known.rates), _PriceAndWindow())


def _apply_corrections(provider: str, model: str, listing: _PriceListing | None) -> _PriceAndWindow:
    if row := first_matching_row(load_price_corrections().price, provider, model):
        return _PriceAndWindow(row.price, row.window)
    if not listing:
        return _PriceAndWindow()
    limit = first_matching_row(load_price_corrections().window, provider, model)
    windows = (listing.model.context_window, limit.tokens if limit else None)
    return _PriceAndWindow(listing, min(filter(None, windows), default=None))


def _find_listing(provider: str, model: str) -> _PriceListing | None:
    from genai_prices.data_snapshot import get_snapshot

    try:
        return _PriceListing(*get_snapshot().find_provider_model(model, None, provider, None))
    except LookupError:
        return None


def _cost_at_price(price: ModelPrice, usage: Usage) -> float:
    uncached = max(0, usage.input_tokens - usage.cache_read_tokens - usage.cache_write_tokens)
    read = price.input if price.cache_read is None else price.cache_read
    write = price.input if price.cache_write is None else price.cache_write
    cached = usage.cache_read_tokens * read + usage.cache_write_tokens * write
    return (uncached * price.input + cached + usage.output_tokens * price.output) / 1e6
