"""The loader for `prices.toml`, which holds what genai-prices lacks or has wrong."""

import re
import tomllib
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct

from tierline.foundation.models.settings import ModelPrice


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
