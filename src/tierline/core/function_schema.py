"""The JSON Schema of a function, from its signature and its docstring (Google, NumPy or Sphinx style).

Arguments are validated once, and the function gets those very values.
"""

import functools
import inspect
import re
import textwrap
import typing
from collections.abc import Callable, Collection
from types import GenericAlias, UnionType
from typing import Annotated, Any

from pydantic import (
    ConfigDict,
    Field,
    PydanticUndefinedAnnotation,
    PydanticUserError,
    TypeAdapter,
    ValidationError,
    create_model,
)
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from typing_extensions import Doc

from tierline.core.context import Context
from tierline.core.errors import ToolBugError, ToolError, UsageError
from tierline.core.json_values import to_json_value
from tierline.core.output import describe_validation_error
from tierline.core.signatures import callable_name, docstrings, return_type, type_namespace, typed_parameters
from tierline.core.signatures import context_annotation as context_annotation
from tierline.core.tools import WithFiles
from tierline.core.typed_arguments import attach_types
from tierline.core.typed_dicts import backport_typed_dicts
from tierline.core.unions import UnionGuard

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
    def __init__(self, function: Callable[..., Any], name: str, only: Collection[str] | None = None) -> None:
        self._name = name
        offered = [p for p in typed_parameters(function, name) if not _is_context(p.annotation)]
        offered = offered if only is None else [p for p in offered if p.name in only]
        documented = [read_docstring(text, [p.name for p in offered]) for text in docstrings(function)]
        self.description = documented[0][0] if documented else ""
        described = {key: text for _, entries in reversed(documented) for key, text in entries.items()}
        namespace = type_namespace(function)
        # All at once, so that a TypedDict that two parameters share is defined once in the schema.
        kinds = typing.get_args(
            backport_typed_dicts(GenericAlias(tuple, tuple(p.annotation for p in offered)), namespace)
        )
        offered = [p.replace(annotation=kind) for p, kind in zip(offered, kinds, strict=True)]
        # Fields are numbered, because a parameter may have a name that pydantic keeps for itself, such as `json`.
        self._names = {f"p{number}": p.name for number, p in enumerate(offered)}
        fields: dict[str, Any] = {f"p{number}": _field(p, described.get(p.name)) for number, p in enumerate(offered)}
        try:
            self._model = create_model(name, __config__=ConfigDict(extra="forbid"), **fields)
            self._model.model_rebuild(_types_namespace=namespace)
            self.schema = self._model.model_json_schema(schema_generator=_UntitledSchemaGenerator)
        except (PydanticUserError, PydanticUndefinedAnnotation) as error:
            raise _parameter_type_error(name, error) from None
        self._unions = UnionGuard(self.schema)

    def validate(self, arguments: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the arguments in their normal form as JSON, and as Python values with the defaults filled in."""
        try:
            valid = self._unions.validate(self._model.model_validate_json, arguments)
        except ValidationError as error:
            expected = ", ".join(self._names.values()) or "none"
            raise ToolError(
                f"The arguments do not fit {self._name}: {describe_validation_error(error)}. "
                f"Its parameters are: {expected}."
            ) from None
        normal = valid.model_dump(mode="json", by_alias=True, exclude_unset=True, warnings=False)
        values = {name: getattr(valid, field) for field, name in self._names.items()}
        return attach_types(to_json_value(normal), values), values


class UndoSchema:
    """The parameters of an undo hook: all those of its tool, so that an approver sees them, and facts of the call."""

    FACTS = ("result", "original_key")

    def __init__(self, hook: Callable[..., Any], function: Callable[..., Any], name: str) -> None:
        own = parameter_names(function, name)
        taken = typed_parameters(hook, f"the undo hook of {name}")
        self._taken = own.intersection(p.name for p in taken)
        self._tool = FunctionSchema(function, name, self._taken)
        others = [p for p in taken if p.name not in own and not _is_context(p.annotation)]
        if strange := [p.name for p in others if p.name not in self.FACTS and p.default is p.empty]:
            raise UsageError(
                f"The undo hook of {name} takes {strange[0]}. It may take a Context, `result`, `original_key`, and any "
                f"of the parameters of {name}: {', '.join(sorted(own)) or 'none'}."
            )
        self._defaults = {p.name: p.default for p in others}
        self._facts: dict[str, Any] = {fact: {} for fact in self.FACTS if fact in self._defaults}
        self._load_result = result_loader(function) if "result" in self._facts else _unchanged
        self.description = f"Undo a call of {name}."
        whole = FunctionSchema(function, name).schema
        self.schema = whole | {"properties": whole.get("properties", {}) | self._facts, "required": []}

    def validate(self, arguments: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Only those that the hook takes, as the others may no longer fit the tool. An unknown write has no result."""
        own = dict(arguments)
        facts = {fact: own.pop(fact, None) for fact in self._facts}
        normal, values = self._tool.validate({name: own[name] for name in own if name in self._taken})
        normal.update({name: own[name] for name in own if name not in self._taken})
        values = self._defaults | values | facts
        if facts.get("result") is not None:
            values["result"] = self._load_result(facts["result"])
        normal.update(facts)
        return normal, values


def argument_binder(function: Callable[..., Any], name: str) -> Callable[[Context, dict[str, Any]], Callable[[], Any]]:
    """Return what fills `function`'s parameters, by name, from a context and validated values."""
    parameters = [
        (p.name, p.kind is p.POSITIONAL_ONLY, _is_context(p.annotation)) for p in typed_parameters(function, name)
    ]

    def fill(ctx: Context, values: dict[str, Any]) -> Callable[[], Any]:
        named = {name: ctx if context else values[name] for name, _, context in parameters}
        positional = [named.pop(name) for name, by_position, _ in parameters if by_position]
        return functools.partial(function, *positional, **named)

    return fill


def parameter_names(function: Callable[..., Any], name: str) -> set[str]:
    """The parameters of `function` that must come from a call's arguments."""
    return {p.name for p in typed_parameters(function, name) if not _is_context(p.annotation)}


def result_schema(function: Callable[..., Any]) -> dict[str, Any] | None:
    """What the function says that it returns, if JSON Schema can say that too."""
    kind = return_type(function, include_extras=False)
    if kind is inspect.Signature.empty:
        return None
    try:
        adapter = TypeAdapter(backport_typed_dicts(kind, type_namespace(function)))
        return adapter.json_schema(mode="serialization", schema_generator=_UntitledSchemaGenerator)
    except (NameError, TypeError, PydanticUserError):
        return None


def result_loader(function: Callable[..., Any]) -> Callable[[Any], Any]:
    """Return what turns a recorded result back into the function's return type.

    The JSON is left as it is if there is no annotation, or one that pydantic cannot build from JSON. A result that
    does not fit the annotation raises `ToolError`.
    """
    kind = return_type(function, include_extras=True)
    if kind in (inspect.Signature.empty, Any, WithFiles):
        return _unchanged
    namespace = type_namespace(function)
    try:
        # Inside a list, since a model or a dataclass takes no configuration from outside. Bytes are recorded in base64.
        listed: Any = GenericAlias(list, backport_typed_dicts(kind, namespace))
        adapter = TypeAdapter(listed, config=ConfigDict(val_json_bytes="base64"))
        adapter.rebuild(_types_namespace=namespace)
        unions = UnionGuard(adapter.json_schema())
    except (NameError, TypeError, PydanticUserError):
        return _unchanged
    if unions.ambiguity:
        raise UsageError(f"The result of {callable_name(function)} cannot be given its type. {unions.ambiguity}")

    def load(recorded: Any) -> Any:
        try:
            return unions.validate(functools.partial(adapter.validate_json, by_name=True), [recorded])[0]
        except ValidationError as error:
            problems = re.sub(r"(^|; )0\b\.?", r"\1result.", describe_validation_error(error)).replace(".:", ":")
            name = callable_name(function)
            raise ToolBugError(f"{name} did run, but its result does not fit its return type: {problems}.") from None

    return load


def _unchanged(recorded: Any) -> Any:
    return recorded


def _is_context(annotation: Any) -> bool:
    return context_annotation(annotation) is not None


def _parameter_type_error(name: str, error: PydanticUserError | PydanticUndefinedAnnotation) -> UsageError:
    reason = error.message.partition(". ")[0]
    if isinstance(error, PydanticUndefinedAnnotation):
        return UsageError(
            f"A type in the parameters of {name} cannot be found ({reason}). Define it at the top of the module."
        )
    if error.code == "typed-dict-version":
        return UsageError(
            f"A parameter of {name} has a `typing.TypedDict` inside another class. "
            "On Python 3.11, import TypedDict from `typing_extensions` for that."
        )
    return UsageError(
        f"A parameter of {name} has a type that a model cannot write as JSON. Pass such objects in `deps`, "
        f"and read them from a `Context` parameter. ({reason})"
    )


def _field(parameter: inspect.Parameter, description: str | None) -> Any:
    description = description or _annotated_description(parameter.annotation)
    naming = Field(alias=parameter.name, description=description) if description else Field(alias=parameter.name)
    annotated: Any = Annotated[parameter.annotation, naming]
    return annotated if parameter.default is parameter.empty else (annotated, parameter.default)


def _annotated_description(annotation: Any) -> str | None:
    """The text in `Annotated[str, "text"]` or `Annotated[str, Doc("text")]`, unless a `Field` there has its own."""
    origin = typing.get_origin(annotation)
    if origin in (typing.Union, UnionType):
        return next(filter(None, map(_annotated_description, typing.get_args(annotation))), None)
    notes = typing.get_args(annotation)[1:] if origin is Annotated else ()
    if any(isinstance(note, FieldInfo) and note.description for note in notes):
        return None
    texts = [note.documentation if isinstance(note, Doc) else note for note in notes]
    return next((inspect.cleandoc(text) for text in reversed(texts) if isinstance(text, str)), None)


class _UntitledSchemaGenerator(GenerateJsonSchema):
    """Titles repeat the names, and cost tokens at every step."""

    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def model_schema(self, schema: Any) -> JsonSchemaValue:
        return {key: value for key, value in super().model_schema(schema).items() if key != "title"}
