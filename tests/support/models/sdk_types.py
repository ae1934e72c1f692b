"""Judges a request body by the official SDKs' own types. A key that they do not know is a fault.

Pydantic would check an `Iterable` only when someone iterates over it, so the `TypedDict`s are walked here instead.
"""

from collections.abc import Iterable, Mapping
from functools import cache
from types import UnionType
from typing import Annotated, Any, Literal, NotRequired, Required, Union, get_args, get_origin

from pydantic import BaseModel, ValidationError
from typing_extensions import get_type_hints, is_typeddict


def sdk_type_errors(protocol, body):
    """Each SDK is imported only now, so that collecting the tests stays quick."""
    match protocol:
        case "chat":
            from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming as Shape
        case "responses":
            from openai.types.responses.response_create_params import ResponseCreateParamsStreaming as Shape
        case "anthropic":
            from anthropic.types.message_create_params import MessageCreateParamsStreaming as Shape
        case "gemini":
            return _gemini_faults(body)
    return _faults(body, Shape, "body")


def _faults(value, shape, path):
    origin, inner = get_origin(shape), get_args(shape)
    if origin in (Annotated, Required, NotRequired):
        return _faults(value, inner[0], path)
    if origin in (Union, UnionType):
        found = [_faults(value, choice, path) for choice in inner]
        return min(found, key=lambda faults: (bool(faults), not all(f"{path}." in f for f in faults), len(faults)))
    if is_typeddict(shape) and isinstance(value, dict):
        return _field_faults(value, _fields(shape), path)
    if origin in (dict, Mapping) and isinstance(value, dict):
        return [fault for key, item in value.items() for fault in _faults(item, inner[1], f"{path}.{key}")]
    if origin not in (None, Literal, dict, Mapping) and isinstance(value, list) and _is_sequence(origin):
        return [fault for index, item in enumerate(value) for fault in _faults(item, inner[0], f"{path}.{index}")]
    fits = (
        shape in (object, Any)
        or shape is type(value)
        or (shape is float and type(value) is int)
        or (origin is Literal and any(value == choice and type(value) is type(choice) for choice in inner))
    )
    return [] if fits else [f"{path} may not be {value!r:.40}"]


def _is_sequence(origin):
    return Iterable in origin.__mro__ or origin is list or origin.__name__ == "SequenceNotStr"


@cache
def _fields(shape):
    return get_type_hints(shape, include_extras=True)


def _field_faults(value, fields, path):
    missing = [name for name, shape in fields.items() if get_origin(shape) is Required and name not in value]
    return [
        *(f"{path}.{name} is missing" for name in missing),
        *(f"{path}.{name} is unknown" for name in value if name not in fields),
        *(fault for name in value if name in fields for fault in _faults(value[name], fields[name], f"{path}.{name}")),
    ]


def _gemini_faults(body):
    try:
        _gemini_request().model_validate(body)
    except ValidationError as error:
        return [f"body.{'.'.join(map(str, item['loc']))}: {item['msg']}" for item in error.errors()]
    except UserWarning as warning:  # Google's SDK only warns of a value that is not in an enum.
        return [str(warning)]
    return []


@cache
def _gemini_request():
    """The SDK has a type for each field of the request, but none for the whole."""
    from google.genai import types

    class GenerateContentRequest(BaseModel, extra="forbid"):
        contents: list[types.Content]
        systemInstruction: types.Content | None = None
        tools: list[types.Tool] = []
        toolConfig: types.ToolConfig | None = None
        generationConfig: types.GenerationConfig | None = None
        safetySettings: list[types.SafetySetting] = []

    return GenerateContentRequest
