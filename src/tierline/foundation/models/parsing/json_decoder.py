"""Decodes a server's JSON into a declared type, or raises `ProviderFailure`."""

import json
from typing import Any, Generic, TypeVar

import msgspec

from tierline.foundation.models.transport.failures import ProviderFailure

T = TypeVar("T")


class ResponseDecoder(Generic[T]):
    def __init__(self, response_type: type[T], protocol: str) -> None:
        self._response_type = response_type
        self._protocol = protocol
        self._decode = msgspec.json.Decoder(response_type, strict=False).decode

    def decode(self, data: bytes) -> T:
        try:
            return self._decode(data)
        except (msgspec.DecodeError, ValueError, RecursionError):
            pass
        try:  # Some servers split a surrogate pair between events, or a character between its bytes.
            return self.convert(json.loads(data.decode(errors="replace"), strict=False))
        except (ValueError, RecursionError) as error:
            raise self._failure(error) from None

    def convert(self, value: Any) -> T:
        try:
            return msgspec.convert(value, self._response_type, strict=False)
        except (msgspec.ValidationError, ValueError, RecursionError) as error:
            raise self._failure(error) from None

    def _failure(self, error: Exception) -> ProviderFailure:
        description = f"sent what is not {self._protocol} ({error})"
        return ProviderFailure("transport", description, "Check the provider and base URL.")


def repair_surrogates(text: str) -> str:
    """Join the halves of surrogate pairs, and replace any half that is left."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
