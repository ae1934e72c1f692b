"""The JSON Schema of a function, from its signature and its docstring (Google, NumPy or Sphinx style).

Arguments are validated once, and the function gets those very values.
"""

import functools
import inspect
import re
import textwrap
import types
import typing
from collections.abc import Callable, Collection
from typing import Annotated, Any

import msgspec
from pydantic import ConfigDict, Field, PydanticUserError, TypeAdapter, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from tierline.core.context import Context
from tierline.core.errors import ToolError, UsageError
from tierline.core.json_values import to_json_value
from tierline.core.output import describe_validation_error

_TITLES = r"args|arguments|parameters|params|keyword args|keyword arguments"
_BLOCK = r"((?:(?:[ \t]+.*)?(?:\n|\Z))*)"  # The indented or blank lines that follow.
_GOOGLE = re.compile(rf"^(?:{_TITLES}):[ \t]*\n{_BLOCK}", re.MULTILINE | re.IGNORECASE)
_NUMPY = re.compile(rf"^(?:{_TITLES})\n-+\n((?:(?!.+\n-+$).*(?:\n|\Z))*)", re.MULTILINE | re.IGNORECASE)
_GOOGLE_ENTRY = re.compile(rf"^(\w+)(?: ?\(.*?\))? ?:(.*)(?:\n|\Z){_BLOCK}", re.MULTILINE)
_NUMPY_ENTRY = re.compile(rf"^(\w+)()(?: ?:.*)?(?:\n|\Z){_BLOCK}", re.MULTILINE)
_SPHINX_ENTRY = re.compile(rf"^:(?:param|arg) (?:[^:\n]+ )?(\w+):(.*)(?:\n|\Z){_BLOCK}", re.MULTILINE)
_SPHINX_TYPE = re.compile(r"^:r?type\b.*\n*", re.MULTILINE)


def read_docstring(docstring: str | None, names: Collection[str]) -> tuple[str, dict[str, str]]:
    """Return the description, without the parameters' section, and a description for each of `names` that has one."""
    text = inspect.cleandoc(docstring or "")
    entries = _SPHINX_ENTRY.findall(text)
    text = _SPHINX_TYPE.sub("", _SPHINX_ENTRY.sub("", text))
    for section, entry in ((_GOOGLE, _GOOGLE_ENTRY), (_NUMPY, _NUMPY_ENTRY)):
        for block in section.findall(text):
            entries += entry.findall(textwrap.dedent(block))
        text = section.sub("", text)
    return text.strip(), {name: " ".join(f"{first} {rest}".split()) for name, first, rest in entries if name in names}


class FunctionSchema:
    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self._name = name
        parameters = _parameters(function, name)
        offered = [p for p in parameters if not _is_context(p.annotation)]
        self.description, described = read_docstring(_source(function).__doc__, [p.name for p in offered])
        # Fields are numbered, because a parameter may have a name that pydantic keeps for itself, such as `json`.
        self._names = {f"p{number}": p.name for number, p in enumerate(offered)}
        fields: dict[str, Any] = {f"p{number}": _field(p, described.get(p.name)) for number, p in enumerate(offered)}
        try:
            self._model = create_model(name, __config__=ConfigDict(extra="forbid"), **fields)
            self.schema = self._model.model_json_schema(schema_generator=_UntitledSchemaGenerator)
        except PydanticUserError as error:
            raise UsageError(
                f"A parameter of {name} has a type that a model cannot write as JSON. Pass such objects in `deps`, "
                f"and read them from a `Context` parameter. ({error.message.partition('. ')[0]})"
            ) from None

    def validate(self, arguments: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the arguments in their normal form as JSON, and as Python values with the defaults filled in."""
        try:
            valid = self._model.model_validate_json(msgspec.json.encode(arguments))
        except ValidationError as error:
            expected = ", ".join(self._names.values()) or "none"
            raise ToolError(
                f"The arguments do not fit {self._name}: {describe_validation_error(error)}. "
                f"Its parameters are: {expected}."
            ) from None
        normal = valid.model_dump(mode="json", by_alias=True, exclude_unset=True, warnings=False)
        return to_json_value(normal), {name: getattr(valid, field) for field, name in self._names.items()}


def argument_binder(function: Callable[..., Any], name: str) -> Callable[[Context, dict[str, Any]], Callable[[], Any]]:
    """Return what fills `function`'s parameters, by name, from a context and validated values."""
    parameters = [(p.name, p.kind is p.POSITIONAL_ONLY, _is_context(p.annotation)) for p in _parameters(function, name)]

    def fill(ctx: Context, values: dict[str, Any]) -> Callable[[], Any]:
        named = {name: ctx if context else values[name] for name, _, context in parameters}
        positional = [named.pop(name) for name, by_position, _ in parameters if by_position]
        return functools.partial(function, *positional, **named)

    return fill


def parameter_names(function: Callable[..., Any], name: str) -> set[str]:
    """The parameters of `function` that must come from a call's arguments."""
    return {p.name for p in _parameters(function, name) if not _is_context(p.annotation)}


def result_schema(function: Callable[..., Any]) -> dict[str, Any] | None:
    """What the function says that it returns, if JSON Schema can say that too."""
    try:
        kind = typing.get_type_hints(_source(function), localns={"Context": Context})["return"]
        return TypeAdapter(kind).json_schema(mode="serialization", schema_generator=_UntitledSchemaGenerator)
    except (KeyError, NameError, TypeError, PydanticUserError):
        return None


def _source(function: Callable[..., Any]) -> Any:
    """The function whose annotations and docstring describe this callable."""
    while isinstance(function, functools.partial):
        function = function.func
    return function if inspect.isroutine(function) or inspect.isclass(function) else type(function).__call__


def _parameters(function: Callable[..., Any], name: str) -> list[inspect.Parameter]:
    try:
        signature = inspect.signature(function)
    except ValueError:
        raise UsageError(f"{name} has no signature to show a model. Wrap it in a function of your own.") from None
    namespace = getattr(inspect.unwrap(_source(function)), "__globals__", {})
    # What a partial has fixed is the programmer's choice, and the model must not override it.
    fixed = function.keywords if isinstance(function, functools.partial) else {}
    parameters = []
    for p in signature.parameters.values():
        if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
            raise UsageError(f"The tool {name} takes {p}. A model needs to know each parameter by name.")
        if p.name not in fixed:
            parameters.append(p.replace(annotation=_resolve(p, namespace, name)))
    return parameters


def _resolve(parameter: inspect.Parameter, namespace: dict[str, Any], name: str) -> Any:
    if parameter.annotation is parameter.empty:
        return Any
    holder = type("Holder", (), {"__annotations__": {"value": parameter.annotation}})
    try:
        return typing.get_type_hints(holder, {"Context": Context}, namespace, include_extras=True)["value"]
    except NameError as error:
        raise UsageError(
            f"The type of {name}'s parameter {parameter.name} cannot be found ({error}). "
            "Define or import it at the top of the module."
        ) from None


def _is_context(annotation: Any) -> bool:
    return context_annotation(annotation) is not None


def context_annotation(annotation: Any) -> Any:
    """The `Context` or `Context[Deps]` that a parameter asks for, also if it is optional. Otherwise None."""
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    members = [one for one in typing.get_args(annotation) if one is not type(None)] if is_union else [annotation]
    return members[0] if len(members) == 1 and (typing.get_origin(members[0]) or members[0]) is Context else None


def _field(parameter: inspect.Parameter, description: str | None) -> tuple[Any, Any]:
    naming = Field(alias=parameter.name, description=description) if description else Field(alias=parameter.name)
    return Annotated[parameter.annotation, naming], ... if parameter.default is parameter.empty else parameter.default


class _UntitledSchemaGenerator(GenerateJsonSchema):
    """Titles repeat the names, and cost tokens at every step."""

    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def model_schema(self, schema: Any) -> JsonSchemaValue:
        return {key: value for key, value in super().model_schema(schema).items() if key != "title"}
