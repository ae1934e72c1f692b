"""Tools that are made from a JSON Schema and a function.

A function that does not fit its schema is refused when the tool is defined. The model can set only what the schema
declares, so it never reaches the function's other parameters.
"""

import functools
import inspect
import typing
from collections.abc import Awaitable, Callable, Collection
from dataclasses import replace
from typing import Any, cast

from tierline.core.context import Context, InternalContext
from tierline.core.errors import ToolError, UsageError
from tierline.core.json_schema import Json, argument_validator, checked_input_schema, schema_for_model
from tierline.core.limits import TOOL_TIMEOUT
from tierline.core.messages import ToolSpec
from tierline.core.schema_defaults import fill_defaults
from tierline.core.signatures import context_annotation, type_namespace
from tierline.core.tools import BoundCall, SchemaToolOptions, Tool, checked_tool_name

_LABELS = ("untrusted", "private", "sends")


def tool_from_schema(
    name: str, description: str, parameters: Json, function: Callable[..., object], options: SchemaToolOptions
) -> Tool:
    schema = checked_input_schema(checked_tool_name(name), parameters)
    if not callable(function):
        raise UsageError(f"The function of {name} must be callable, not {type(function).__name__}.")
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise UsageError(f"The tool {name} is a generator. Make it return its result.")
    is_async = inspect.iscoroutinefunction(function)
    if options.get("effect") == "composite" and (options.get("timeout") or not is_async):
        raise UsageError(f"The workflow {name} must be an async function, with timeouts on its steps only.")
    signature = read_signature(function)
    contexts = {p.name for p in signature if context_annotation(p.annotation)}
    fixed = set(function.keywords) if isinstance(function, functools.partial) else set()
    _check_fit(name, schema, signature, contexts | fixed)
    declared = schema_for_model(schema)["properties"]

    async def run(arguments: Json, ctx: Context) -> object:
        call = functools.partial(function, **fill_defaults(schema, arguments), **dict.fromkeys(contexts, ctx))
        return await cast(InternalContext, ctx).run_tool_function(call, name, is_async=is_async)

    made = validated_tool(
        ToolSpec(name, description, schema),
        run,
        options,
        reserved=fixed | {p.name for p in signature if p.kind is not p.VAR_KEYWORD and p.name not in declared},
        takes_others=any(p.kind is p.VAR_KEYWORD for p in signature),
    )
    return replace(made, needs_deps=bool(contexts) and asks_for_deps(function))


def validated_tool(
    spec: ToolSpec,
    run: Callable[[Json, Context], Awaitable[object]],
    options: SchemaToolOptions,
    *,
    reserved: Collection[str] = (),
    takes_others: bool = True,
) -> Tool:
    """A tool whose arguments are held to a schema of draft 2020-12, and never have a `reserved` name.

    As with any function, an argument that is not declared is refused, unless the schema expressly allows others.
    """
    if unknown := options.keys() - SchemaToolOptions.__optional_keys__:
        raise TypeError(f"The tool {spec.name} has no option {min(unknown)!r}.")
    schema = spec.parameters
    shown = schema_for_model(schema)
    declared = {*shown["properties"], *shown.get("required", ())}
    allows_others = shown.get("additionalProperties", not declared and "properties" not in schema) is not False
    is_open = takes_others and (allows_others or "patternProperties" in shown)
    check = argument_validator(spec.name, schema, server_validates=False)

    def bind(arguments: Json) -> BoundCall:
        if extra := [name for name in arguments if name in reserved or not (is_open or name in declared)]:
            expected = ", ".join(shown["properties"]) or "none"
            raise ToolError(f"{spec.name} has no parameter {extra[0]!r:.100}. Its parameters are: {expected}.")
        valid = check(arguments)
        return BoundCall(valid, functools.partial(run, valid))

    effect = options.get("effect", "write")
    return Tool(
        ToolSpec(spec.name, spec.description, shown),
        bind,
        effect,
        timeout=None if effect == "composite" else options.get("timeout", TOOL_TIMEOUT),
        concurrent=options.get("concurrent", False),
        labels=frozenset(label for label in _LABELS if options.get(label)),
    )


def asks_for_deps(function: Callable[..., object]) -> bool:
    """Whether a function of the context is annotated with `Context[Deps]`, or names `deps` in its code."""
    if hasattr(function, "__code__") and "deps" in function.__code__.co_names:
        return True
    signature = read_signature(function)
    kinds = [kind for p in signature for kind in typing.get_args(context_annotation(p.annotation))]
    return any(kind not in (Any, object, type(None)) for kind in kinds)


def _check_fit(name: str, schema: Json, signature: list[inspect.Parameter], supplied: set[str]) -> None:
    shown = schema_for_model(schema)
    parts = [part for part in (shown, *schema.get("allOf", ())) if isinstance(part, dict)]
    required = {key for part in parts for key in part.get("required", ())}
    declared = {*shown["properties"], *required}
    always_given = required | fill_defaults(schema, {}).keys() | supplied
    for p in signature:
        if p.default is not p.empty or p.kind in (p.VAR_KEYWORD, p.VAR_POSITIONAL):
            continue
        if p.kind is p.POSITIONAL_ONLY or p.name not in declared | supplied:
            raise UsageError(
                f"The function of {name} takes {p.name}, but is called with the schema's properties as keywords "
                f"({', '.join(sorted(declared)) or 'none'}). To get them as one dict, write **{p.name}. "
                "To get the context, annotate the parameter with Context."
            )
        if p.name not in always_given:
            raise UsageError(
                f"The function of {name} needs {p.name}, which the schema lets a model leave out. "
                'List it under "required", or give it a default.'
            )
    if clashing := declared & supplied:
        raise UsageError(f"The schema of {name} has {min(clashing)}, which its function gets otherwise. Rename one.")
    by_keyword = {p.name for p in signature if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    if (missing := declared - by_keyword) and not any(p.kind is p.VAR_KEYWORD for p in signature):
        raise UsageError(
            f"The schema of {name} has {min(missing)}, which its function does not take as a keyword. "
            "Add that parameter, or **arguments."
        )


def read_signature(function: Callable[..., object]) -> list[inspect.Parameter]:
    """Its parameters, with their annotations evaluated."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # Some built-in functions have no signature.
        return [inspect.Parameter("arguments", inspect.Parameter.VAR_KEYWORD)]
    namespace = type_namespace(function)
    return [p.replace(annotation=_evaluate(p.annotation, namespace)) for p in parameters]


def _evaluate(annotation: object, namespace: dict[str, Any]) -> Any:
    """No value is validated by these, so a name that cannot be found stands for some class."""
    holder = type("Holder", (), {"__annotations__": {"value": annotation}})
    known: dict[str, Any] = {"Context": Context}
    while True:
        try:
            return typing.get_type_hints(holder, known, namespace, include_extras=True)["value"]
        except NameError as error:
            if not error.name or error.name in known:
                return Any
            known[error.name] = type(error.name, (), {})
        except (AttributeError, SyntaxError, TypeError):
            return Any
