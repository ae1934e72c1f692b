"""Conversion of values to JSON within size limits, and checks of names and texts.

Whatever is journalled is plain JSON first, so a program sees the same value live as on resume.
"""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Collection, Coroutine, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import msgspec

from tierline.core.errors import UsageError, describe_error
from tierline.core.limits import MAX_NAME, MAX_NESTING, MAX_TEXT

_SCALARS = frozenset({int, float, bool, type(None)})


class SizeMeter:
    """Counts no more characters than the JSON will have, and raises `UsageError` as soon as that is too many."""

    def __init__(self) -> None:
        self._left = MAX_TEXT
        self.is_json = True  # Whether all that it has seen is made of JSON's own types, with ASCII text.

    def measure(self, value: Any, depth: int = MAX_NESTING) -> None:
        kind = type(value)
        if kind is str:
            self.is_json = self.is_json and value.isascii()
            self._spend(len(value))
        elif kind is list:
            self._measure_items(value, depth)
        elif kind is dict:
            self._measure_items(value, depth)
            self._measure_items(value.values(), depth)
        elif kind not in _SCALARS:
            self.is_json = False
            self._measure_object(value, depth)

    def collect(self, iterator: Iterator[Any]) -> list[Any]:
        """Its items, unless there are too many. It may have no end."""
        items = []
        for item in iterator:
            self._spend(2)
            self.measure(item)
            items.append(item)
        return items

    def _measure_object(self, value: Any, depth: int) -> None:
        if isinstance(value, str | bytes | bytearray | memoryview):
            self._spend(len(value))
        elif isinstance(value, Mapping):
            self._measure_items(value, depth)
            self._measure_items(value.values(), depth)
        elif isinstance(value, list | tuple | set | frozenset):
            self._measure_items(value, depth)
        elif fields := _fields(value):
            self._measure_items(fields, depth)

    def _measure_items(self, items: Collection[Any], depth: int) -> None:
        if not depth:
            raise UsageError(
                f"it cannot be stored as JSON (it is circular, or nested more than {MAX_NESTING} levels deep)"
            )
        self._spend(len(items))
        if not _SCALARS.issuperset(map(type, items)):
            for item in items:
                self.measure(item, depth - 1)

    def _spend(self, characters: int) -> None:
        self._left -= characters
        if self._left < 0:
            raise UsageError(f"it has at least {MAX_TEXT - self._left:,} characters, and the limit is {MAX_TEXT:,}")


def _fields(value: Any) -> Collection[Any]:
    """The values of a record. A pydantic model may serialise its own in any way, so it is measured after that."""
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.astuple(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return ()


def to_json_value(value: object) -> Any:
    """Return a copy of `value` as it would come back from the journal."""
    if isinstance(value, str):
        size = len(value)
    else:
        encoded = _encode(value)
        size = len(encoded) if len(encoded) <= MAX_TEXT else len(encoded.decode())
    if size > MAX_TEXT:
        raise UsageError(f"it has {size:,} characters, and the limit is {MAX_TEXT:,}")
    try:
        return replace_surrogates(value) if isinstance(value, str) else msgspec.json.decode(encoded)
    except (ValueError, msgspec.MsgspecError) as error:
        raise _not_json_error(error) from None


def _encode(value: object) -> bytes:
    meter = SizeMeter()
    try:
        meter.measure(value)
        builtins = msgspec.to_builtins(value, str_keys=True, enc_hook=partial(_convert_unknown_type, meter))
        return msgspec.json.encode(builtins if meter.is_json else map_text(builtins, replace_surrogates))
    except UsageError:
        raise
    except Exception as error:  # A generator or a serialiser may raise anything.
        raise _not_json_error(error) from None


def _not_json_error(error: Exception) -> UsageError:
    return UsageError(f"it cannot be stored as JSON ({describe_error(error)})")


def checked_json_value(value: object, what: str) -> Any:
    """As `plain`, with an error that is a sentence about `what`."""
    try:
        return to_json_value(value)
    except UsageError as error:
        raise UsageError(f"{what} cannot be recorded: {error}.") from None


def map_text(value: Any, change: Callable[[str], str], depth: int = MAX_NESTING) -> Any:
    """Apply `change` to every string in a JSON value."""
    if isinstance(value, str):
        return change(value)
    if not isinstance(value, dict | list | tuple):
        return value
    if not depth:
        raise UsageError(f"it is nested more than {MAX_NESTING} levels deep")
    if isinstance(value, dict):
        return {change(key): map_text(item, change, depth - 1) for key, item in value.items()}
    return [map_text(item, change, depth - 1) for item in value]


def apply_argument_edit(raw: dict[str, Any], shown: dict[str, Any], edited: dict[str, Any]) -> dict[str, Any]:
    """Carry an edit of validated arguments over to the raw ones. Validating a value twice may change it twice."""
    kept = {name for name in edited.keys() & raw.keys() & shown.keys() if edited[name] == shown[name]}
    return {name: raw[name] if name in kept else value for name, value in edited.items()}


def replace_surrogates(text: str) -> str:
    """Replace the lone surrogates that Python makes of undecodable file names and arguments. UTF-8 has none."""
    return text if text.isascii() and type(text) is str else text.encode(errors="replace").decode()


def as_text(value: Any) -> str:
    """A recorded value as a model or a person reads it."""
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def escaped_json(arguments: dict[str, Any], indent: int | None = None) -> str:
    """As JSON, with escapes for what a client would not show, and for the marks that would reorder what it shows."""
    lines = json.dumps(arguments, ensure_ascii=False, indent=indent).split("\n")
    return "\n".join("".join(char if char.isprintable() else json.dumps(char)[1:-1] for char in line) for line in lines)


def digest(value: object) -> str:
    """Name a JSON value by its content. The order of keys does not count."""
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:32]


def checked_name(name: object, what: str) -> str:
    """Return `name` if it is fit to be part of a path, a log line or a command."""
    if not isinstance(name, str) or not name.strip() or len(name) > MAX_NAME or not name.isprintable():
        raise UsageError(f"{what} must be 1 to {MAX_NAME} printable characters, not {name!r:.60}.")
    return name


def checked_roles(roles: Iterable[str]) -> tuple[str, ...]:
    if isinstance(roles, str):
        raise UsageError(f"roles must be a list. Write roles=[{roles!r}].")
    return tuple(checked_name(role, "A role").strip().casefold() for role in roles)


def checked_text(text: object, what: str) -> str:
    """Return input for a model, trimmed. It may be neither empty nor past the hard limit."""
    if not isinstance(text, str):
        raise UsageError(f"{what} must be text, not {type(text).__name__}.")
    if not (trimmed := text.strip()):
        raise UsageError(f"{what} is empty. Say what you want done.")
    if len(trimmed) > MAX_TEXT:
        raise UsageError(f"{what} has {len(trimmed):,} characters, and the limit is {MAX_TEXT:,}. Put it in a file.")
    return replace_surrogates(trimmed)


def _convert_unknown_type(meter: SizeMeter, value: object) -> Any:
    from pydantic_core import to_jsonable_python

    if isinstance(value, Coroutine):
        value.close()
        raise UsageError("it is a coroutine, so an await is missing")
    if isinstance(value, Iterator):
        return meter.collect(value)
    meter.measure(converted := to_jsonable_python(value, by_alias=True, fallback=str))
    return converted
