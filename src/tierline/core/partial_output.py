"""Builds an instance of an output type from the start of its JSON, for a reader who shows it as it streams.

A field that has not come, or does not fit yet, is None. A model's own validators do not run: they expect a whole.
"""

import dataclasses
import re
import string
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import zip_longest
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin

from pydantic import BaseModel, RootModel, TypeAdapter
from pydantic_core import from_json, to_json
from typing_extensions import get_type_hints, is_typeddict

from tierline.core.unions import union_members

_START = re.compile(r"[{\[]")


class _RecordField(NamedTuple):
    name: str
    type: Any
    is_required: bool


def partial_output(shape: Any, text: str) -> Any:
    """The answer so far, or None if there is nothing to show yet."""
    if not (start := _START.search(text)):
        return None
    text = text[start.start() :]
    try:
        value = from_json(text, allow_partial="trailing-strings")
        # Half a text is worth showing. Half a number, date or name of a choice is another value.
        finished = from_json(text.rstrip(string.digits), allow_partial=True)
    except ValueError:
        return None
    return _build(shape, value, finished)


def _build(shape: Any, value: Any, finished: Any) -> Any:
    """`finished` is the `value` without the scalar that is still being written."""
    members = _members(shape)
    if len(members) == 1 and isinstance(root := members[0], type) and issubclass(root, RootModel):
        return root.model_construct(_build(root.model_fields["root"].annotation, value, finished))
    if isinstance(value, dict):
        fitting = members if len(members) == 1 else [one for one in members if _could_be(one, value, finished)]
        return _build_object(fitting[0], value, finished or {}) if len(fitting) == 1 else None
    lists = [member for member in members if (get_origin(member) or member) in (list, Sequence)]
    if isinstance(value, list) and len(lists) == 1:
        (item_type,) = get_args(lists[0]) or (Any,)
        items = [_build(item_type, item, whole) for item, whole in zip_longest(value, finished or ())]
        return items[:-1] if items and items[-1] is None else items
    if finished is None:
        return value if isinstance(value, str) and (str in members or Any in members) else None
    try:
        return _adapter(shape).validate_json(to_json(finished))
    except Exception:  # A type's own validator may raise anything at an unfinished value.
        return None


def _build_object(shape: Any, value: dict[str, Any], finished: dict[str, Any]) -> Any:
    fields = _record_fields(shape)
    if fields is None and not _could_be(shape, value, finished):
        return None
    if fields is None:
        value_type = (get_args(shape) or (Any,))[-1]
        return {key: _build(value_type, item, finished.get(key)) for key, item in value.items()}
    built = {
        field.name: _build(field.type, value.get(key), finished.get(key))
        for key, field in fields.items()
        if key in value or field.is_required
    }
    if is_typeddict(shape):
        return built
    if issubclass(shape, BaseModel):
        return shape.model_construct(**built)
    instance = object.__new__(shape)
    for field in dataclasses.fields(shape):
        object.__setattr__(instance, field.name, built.get(field.name, _default_of(field)))
    return instance


def _default_of(field: "dataclasses.Field[Any]") -> Any:
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    return None if field.default is dataclasses.MISSING else field.default


def _could_be(shape: Any, value: dict[str, Any], finished: dict[str, Any] | None) -> bool:
    """Whether an object that begins so may be of this type, by its keys and its tags."""
    fields = _record_fields(shape)
    if fields is None:
        return (get_origin(shape) or shape) in (dict, Mapping, Any)
    tags = {key: get_args(field.type) for key, field in fields.items() if get_origin(field.type) is Literal}
    has_its_tags = all(item in tags[key] for key, item in (finished or {}).items() if key in tags)
    return has_its_tags and value.keys() <= fields.keys()


def _members(shape: Any) -> list[Any]:
    """The types that a value may have, without annotations, aliases and None."""
    if get_origin(shape) is Annotated:
        return _members(get_args(shape)[0])
    if hasattr(shape, "__value__"):
        return _members(shape.__value__)
    members = union_members(shape)
    if len(members) == 1:
        return [] if shape is type(None) else [shape]
    return [inner for member in members for inner in _members(member)]


@lru_cache(maxsize=256)
def _record_fields(shape: Any) -> dict[str, _RecordField] | None:
    """The fields of a model, dataclass or TypedDict, by their keys in JSON."""
    if isinstance(shape, type) and issubclass(shape, BaseModel):
        return {
            field.alias or name: _RecordField(name, field.annotation, field.is_required())
            for name, field in shape.model_fields.items()
        }
    if is_typeddict(shape) or dataclasses.is_dataclass(shape):
        required = getattr(shape, "__required_keys__", ())
        with suppress(NameError):  # Its annotations name a local class.
            return {name: _RecordField(name, hint, name in required) for name, hint in get_type_hints(shape).items()}
    return None


@lru_cache(maxsize=256)
def _adapter(shape: Any) -> TypeAdapter[Any]:
    return TypeAdapter(shape)
