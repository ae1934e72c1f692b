"""What a model costs and how much it can read. What is not known is None, never zero."""

from datetime import UTC, datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from tierline.core.messages import Usage
from tierline.foundation.models.settings import Price, Settings

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, Provider


class Prices:
    """The user's own figures come first. The others are loaded at their first use, which takes 0.2 s."""

    def __init__(self, provider: str | None, model: str, settings: Settings) -> None:
        self._provider, self._model, self._settings = provider, model, settings

    @property
    def window(self) -> int | None:
        return self._settings.window or (self._listed[1].context_window if self._listed else None)

    def priced(self, usage: Usage) -> Usage:
        return replace(usage, usd=self.usd(usage))

    def usd(self, usage: Usage) -> float | None:
        return _own(self._settings.price, usage) if self._settings.price else self._cost(usage)

    def _cost(self, usage: Usage) -> float | None:
        if not self._listed:
            return None
        import genai_prices

        provider, model = self._listed
        counts = genai_prices.Usage(
            input_tokens=max(usage.input_tokens, usage.cache_read_tokens + usage.cache_write_tokens),
            output_tokens=usage.output_tokens,
            cache_read_tokens=usage.cache_read_tokens,
            cache_write_tokens=usage.cache_write_tokens,
        )
        # The list has models with no figures, which it prices at nothing.
        return float(model.calc_price(counts, provider).total_price) or None

    @cached_property
    def _listed(self) -> "tuple[Provider, ModelInfo] | None":
        if self._provider is None:
            return None
        from genai_prices.data_snapshot import get_snapshot

        try:
            return get_snapshot().find_provider_model(self._model, None, self._provider, None)
        except LookupError:
            return None


def listed_models(provider: str) -> list[dict[str, Any]]:
    """A provider's models that have prices: dollars for a million tokens today, at the lowest tier."""
    from genai_prices.data_snapshot import get_snapshot

    rows = []
    for model in (model for listed in get_snapshot().providers if listed.id == provider for model in listed.models):
        prices = model.get_prices(datetime.now(UTC))
        dollars = {"input": _lowest(prices.input_mtok), "output": _lowest(prices.output_mtok)}
        rows.append({"name": model.id, "window": model.context_window, **dollars})
    return rows


def _lowest(rate: Any) -> float | None:
    return None if rate is None else float(getattr(rate, "base", rate))


def _own(price: Price, usage: Usage) -> float:
    fresh = max(0, usage.input_tokens - usage.cache_read_tokens - usage.cache_write_tokens)
    read, write = (price.input if rate is None else rate for rate in (price.cache_read, price.cache_write))
    cached = usage.cache_read_tokens * read + usage.cache_write_tokens * write
    return (fresh * price.input + cached + usage.output_tokens * price.output) / 1e6
