"""What a model costs and how much it can read. What is not known is None, never zero."""

from datetime import UTC, datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec.structs import replace

from tierline.core.messages import Usage
from tierline.foundation.models.price_corrections import corrections, first_fit
from tierline.foundation.models.settings import Price, Settings

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, Provider


class _Listing(NamedTuple):
    """A model in genai-prices."""

    provider: "Provider"
    model: "ModelInfo"

    def rate(self, unit: str) -> float | None:
        """Today's, at the lowest tier."""
        rate = getattr(self.model.get_prices(datetime.now(UTC)), unit)
        return None if rate is None else float(getattr(rate, "base", rate))

    def usd(self, usage: Usage, *, caches_for_an_hour: bool) -> float:
        import genai_prices

        counts = genai_prices.Usage(
            input_tokens=max(usage.input_tokens, usage.cache_read_tokens + usage.cache_write_tokens),
            output_tokens=usage.output_tokens,
            cache_read_tokens=usage.cache_read_tokens,
            cache_write_tokens=usage.cache_write_tokens,
            cache_write_1h_tokens=usage.cache_write_tokens if caches_for_an_hour else 0,
        )
        return float(self.model.calc_price(counts, self.provider).total_price)


class _Known(NamedTuple):
    rates: Price | _Listing | None = None
    window: int | None = None

    def dollars(self) -> dict[str, float | None]:
        match self.rates:
            case Price() as price:
                return {"input": price.input, "output": price.output}
            case _Listing() as listing:
                return {"input": listing.rate("input_mtok"), "output": listing.rate("output_mtok")}
        return {"input": None, "output": None}


class Prices:
    """The user's own figures come first. The others are loaded at their first use, which takes 0.2 s.

    `provider` is an id in genai-prices. Unless the model is `listed` there, only the provider's fees for tools apply.
    """

    def __init__(self, provider: str | None, model: str, settings: Settings, *, listed: bool = True) -> None:
        self._provider = provider
        self._model = model.lower()
        self._settings = settings
        self._listed = listed
        marker = settings.extra_body.get("cache_control")
        self._caches_for_an_hour = isinstance(marker, dict) and marker.get("ttl") == "1h"

    @property
    def window(self) -> int | None:
        """The most tokens of input."""
        return self._settings.window or self._known.window

    def priced(self, usage: Usage) -> Usage:
        return replace(usage, usd=self.usd(usage))

    def usd(self, usage: Usage) -> float | None:
        rates = self._settings.price or self._known.rates
        if rates is None:
            return None
        if isinstance(rates, Price):
            if self._caches_for_an_hour and rates.cache_write and not self._settings.price:
                rates = replace(rates, cache_write=2 * rates.input)  # Anthropic's rate for every model.
            return _at_price(rates, usage) + self._fees(usage)
        # The list has models with no figures, which it prices at nothing.
        return (rates.usd(usage, caches_for_an_hour=self._caches_for_an_hour) + self._fees(usage)) or None

    def _fees(self, usage: Usage) -> float:
        if not (usage.web_searches or usage.containers):
            return 0.0
        search, container = self._fee_rates
        return usage.web_searches * search + usage.containers * container

    @cached_property
    def _fee_rates(self) -> tuple[float, float]:
        own = self._settings.price or Price(0)
        published = first_fit(corrections().fee, self._provider, self._model)
        search = own.web_search
        if search is None and isinstance(listing := self._known.rates, _Listing):
            for_a_thousand = listing.rate("web_searches_kcount")
            search = for_a_thousand and for_a_thousand / 1000
        if search is None:
            search = published.web_search if published else 0.0
        container = own.container
        if container is None:
            container = published.container if published else 0.0
        return search, container

    @cached_property
    def _known(self) -> _Known:
        if self._provider is None or not self._listed:
            return _Known()
        return _look_up(self._provider, self._model)


def listed_models(provider: str, *, resold: bool = False, also: str | None = None) -> list[dict[str, Any]]:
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
    known: dict[str, _Known] = {}
    for model in models:
        known.setdefault(model.id, _corrected(provider, model.id.lower(), _Listing(own, model)))
    if also and not _find(provider, also):
        known[also] = _look_up(provider, also.lower())
    return [{"name": name, "window": facts.window, **facts.dollars()} for name, facts in known.items()]


def _look_up(provider: str, model: str) -> _Known:
    found = (_corrected(provider, name, _find(provider, name)) for name in corrections().names(provider, model))
    return next((known for known in found if known.rates), _Known())


def _corrected(provider: str, model: str, listing: _Listing | None) -> _Known:
    if row := first_fit(corrections().price, provider, model):
        return _Known(row.price, row.window)
    if not listing:
        return _Known()
    limit = first_fit(corrections().window, provider, model)
    windows = (listing.model.context_window, limit.tokens if limit else None)
    return _Known(listing, min(filter(None, windows), default=None))


def _find(provider: str, model: str) -> _Listing | None:
    from genai_prices.data_snapshot import get_snapshot

    try:
        return _Listing(*get_snapshot().find_provider_model(model, None, provider, None))
    except LookupError:
        return None


def _at_price(price: Price, usage: Usage) -> float:
    fresh = max(0, usage.input_tokens - usage.cache_read_tokens - usage.cache_write_tokens)
    read, write = (price.input if rate is None else rate for rate in (price.cache_read, price.cache_write))
    cached = usage.cache_read_tokens * read + usage.cache_write_tokens * write
    return (fresh * price.input + cached + usage.output_tokens * price.output) / 1e6
