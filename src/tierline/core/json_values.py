"""Conversion of values to JSON within size limits, and checks of names and texts.

Whatever is journalled is plain JSON first, so a program sees the same value live as on resume.
"""

import hashlib
import json
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from tierline.core.errors import UsageError, describe_error
from tierline.core.json_conversion import JsonConverter, ValueTooLargeError
from tierline.core.json_conversion import replace_surrogates as replace_surrogates
from tierline.core.limits import MAX_NAME, MAX_NESTING, MAX_TEXT


def to_json_value(value: object, *, field_names: bool = False) -> Any:
    """Return a copy of `value` as it would come back from the journal. Raises `UsageError` if it has no such form.

    With `field_names`, a named tuple becomes an object, for a reader that cannot know what its positions mean.
    """
    if isinstance(value, str):
        _check_size(len(value))
        return replace_surrogates(value)
    try:
        encoded = msgspec.json.encode(JsonConverter(field_names=field_names).convert(value))
        if len(encoded) > MAX_TEXT:
            _check_size(len(encoded.decode()))
        return msgspec.json.decode(encoded)
    except UsageError:
        raise
    except (ValueError, RuntimeError, msgspec.MsgspecError) as error:
        raise UsageError(f"it cannot be stored as JSON ({describe_error(error)})") from None


def _check_size(characters: int) -> None:
    if characters > MAX_TEXT:
        raise ValueTooLargeError(f"it has {characters:,} characters, and the limit is {MAX_TEXT:,}")


def describe_lost_result(error: UsageError) -> str:
    """Why a tool's result cannot be recorded, as a sentence for the model and the log."""
    advice = " Ask for less." if isinstance(error, ValueTooLargeError) else ""
    return f"The result cannot be kept: {error}.{advice}"


def checked_json_value(value: object, what: str) -> Any:
    """As `to_json_value`, with an error that is a sentence about `what`."""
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
