"""Lets pydantic read `typing.TypedDict` on Python 3.11, where it takes only the one of `typing_extensions`."""

import functools
import operator
import sys
import types
import typing
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import typing_extensions

_COPIED_ATTRIBUTES = ("__doc__", "__module__", "__qualname__", "__required_keys__", "__optional_keys__", "__total__")


def backport_typed_dicts(annotation: Any, namespace: Mapping[str, Any] | None = None) -> Any:
    """The annotation, with an equal `typing_extensions.TypedDict` for each `typing.TypedDict` in it.

    The values are plain dicts either way. An annotation that has none is returned as it is. `namespace` has names that
    the fields' annotations may use, besides those of their module.
    """
    return _TypedDictBackport(namespace or {}).rewrite(annotation) if sys.version_info < (3, 12) else annotation


class _TypedDictBackport:
    def __init__(self, namespace: Mapping[str, Any]) -> None:
        self._namespace = namespace
        self._copies: dict[Any, Any] = {}

    def rewrite(self, annotation: Any) -> Any:
        if not self._needs_backport(annotation, set()):
            return annotation
        origin = typing.get_origin(annotation)
        if origin is None:
            return self._copies.get(annotation) or self._copy(annotation)
        arguments = tuple(map(self.rewrite, annotation.__args__))
        if origin is types.UnionType:
            return functools.reduce(operator.or_, arguments)
        if typing_extensions.is_typeddict(origin):
            return self.rewrite(origin)[arguments]
        return origin[arguments] if isinstance(annotation, types.GenericAlias) else annotation.copy_with(arguments)

    def _needs_backport(self, annotation: Any, seen: set[Any]) -> bool:
        origin = typing.get_origin(annotation)
        if origin is not None:
            inner = () if origin is Literal else getattr(annotation, "__args__", ())
            parts = inner if origin is Annotated else (origin, *inner)
            return any(self._needs_backport(part, seen) for part in parts)
        if not typing_extensions.is_typeddict(annotation) or annotation in seen:
            return False
        seen.add(annotation)
        fields = self._fields(annotation).values()
        return typing.is_typeddict(annotation) or any(self._needs_backport(field, seen) for field in fields)

    def _copy(self, original: Any) -> Any:
        bases: list[Any] = [typing_extensions.TypedDict]
        if parameters := getattr(original, "__parameters__", ()):
            bases.append(operator.getitem(typing.cast(Any, typing.Generic), parameters))
        copied = types.new_class(original.__name__, tuple(bases))
        self._copies[original] = copied  # Before its fields, which may refer to it.
        for name in (*_COPIED_ATTRIBUTES, "__pydantic_config__"):
            if hasattr(original, name):
                setattr(copied, name, getattr(original, name))
        copied.__annotations__ = {name: self.rewrite(field) for name, field in self._fields(original).items()}
        return copied

    def _fields(self, typed_dict: Any) -> dict[str, Any]:
        module = getattr(sys.modules.get(typed_dict.__module__), "__dict__", {})
        namespace = {**self._namespace, **module, typed_dict.__name__: typed_dict}
        try:
            return typing.get_type_hints(typed_dict, localns=namespace, include_extras=True)
        except NameError:  # Pydantic reports it.
            return dict(typed_dict.__annotations__)
