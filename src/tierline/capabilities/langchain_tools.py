"""`from_langchain`, which makes a `Tool` from one of LangChain's.

LangChain's error handlers turn an exception into a result, which would hide a lost reply. They are switched off in a
copy of the tool, and only word the error here.
"""

import inspect
import traceback
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Unpack, cast

from tierline.core.context import Context, InternalContext
from tierline.core.errors import ToolError, UsageError
from tierline.core.json_schema import Json, input_schema
from tierline.core.json_values import as_text
from tierline.core.messages import ToolSpec
from tierline.core.schema_defaults import fill_defaults
from tierline.core.schema_tools import asks_for_deps, read_signature, validated_tool
from tierline.core.tools import SchemaToolOptions, Tool, qualified_name

if TYPE_CHECKING:
    from langchain_core.tools import BaseTool


def is_langchain_tool(thing: object) -> bool:
    """This does not import LangChain."""
    return any(
        (kind.__module__, kind.__name__) == ("langchain_core.tools.base", "BaseTool") for kind in type(thing).__mro__
    )


def from_langchain(
    tool: "BaseTool",
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    injected: Mapping[str, Callable[[Context[Any]], object]] | None = None,
    **options: Unpack[SchemaToolOptions],
) -> Tool:
    """Make a tool from one of LangChain's. It is a write, unless `effect` says otherwise.

    Args:
        tool: The result of LangChain's `@tool`, or any other instance of its `BaseTool`.
        name: By default the tool's own.
        description: By default the tool's own.
        injected: For each `InjectedToolArg`, a function of the `Context` that gives its value. The model can neither
            see nor set these. An `InjectedToolCallId` gets `ctx.idempotency_key`.
        options: `effect`, `timeout`, `concurrent`, `untrusted`, `private` and `sends`, as for `tool`.

    Example:
        orders = from_langchain(list_orders, effect="read", injected={"customer": lambda ctx: ctx.user})
    """
    if not is_langchain_tool(tool):
        raise UsageError(
            f"from_langchain takes an instance of LangChain's BaseTool, not {tool!r:.100}. "
            "For a list or a toolkit, call it with each tool."
        )
    if options.get("effect") == "composite":
        raise UsageError(f"{tool.name} has no keyed steps, so its effect is read, idempotent or write.")
    injected = dict(injected or {})
    adapter = _LangChainAdapter(tool, injected)
    spec = ToolSpec(name or qualified_name("", tool.name), description or tool.description, adapter.schema)
    made = validated_tool(spec, adapter.run, options, reserved=adapter.hidden)
    return replace(made, needs_deps=any(map(asks_for_deps, injected.values())))


class _LangChainAdapter:
    def __init__(self, tool: "BaseTool", injected: Mapping[str, Callable[[Context], object]]) -> None:
        self._original = tool
        self._injected = injected
        handlers = dict.fromkeys(("handle_tool_error", "handle_validation_error"), False)
        self._tool = tool.model_copy(update=handlers) if any(getattr(tool, name) for name in handlers) else tool
        self.schema = _model_schema(tool)
        parameters = _injected_parameters(tool)
        call_ids = {name for name, parameter in parameters.items() if _is_call_id(parameter.annotation)}
        self._takes_call_id = bool(call_ids)
        self.hidden = set(parameters)
        for name, parameter in parameters.items():
            if parameter.default is parameter.empty and name not in {*injected, *call_ids}:
                raise UsageError(
                    f"{tool.name} has the injected argument {name}. "
                    f'Give it a value: from_langchain(..., injected={{"{name}": lambda ctx: ...}}).'
                )
        for name, function in injected.items():
            if name not in parameters:
                raise UsageError(f"{tool.name} has no injected argument {name}. Annotate it with InjectedToolArg.")
            if not callable(function):
                raise UsageError(f"injected[{name!r}] must be a function of the context, such as lambda ctx: ctx.user.")

    async def run(self, arguments: Json, ctx: Context) -> object:
        from langchain_core.tools import ToolException

        # A model class fills in its own defaults, and would reject one that does not fit, as in `unit: str = None`.
        values = fill_defaults(self.schema if isinstance(self._tool.args_schema, dict) else {}, arguments)
        for name, function in self._injected.items():
            value = function(ctx)
            values[name] = await value if inspect.isawaitable(value) else value
        # LangChain takes any input with this type for a whole call, whose arguments nothing here has validated.
        if self._takes_call_id or values.get("type") == "tool_call":
            values = {"type": "tool_call", "name": self._tool.name, "args": values, "id": ctx.idempotency_key}
        try:
            return await self._invoke(values, ctx)
        except ToolException as error:
            handler = self._original.handle_tool_error
            message = handler(error) if callable(handler) else handler if isinstance(handler, str) else str(error)
            raise ToolError(as_text(message)) from error

    async def _invoke(self, values: Json, ctx: Context) -> object:
        from langchain_core.tools import BaseTool

        tool = self._tool
        run_function = cast(InternalContext, ctx).run_tool_function
        async_method = type(tool)._arun
        if getattr(tool, "coroutine", async_method is not BaseTool._arun):
            try:
                return await run_function(partial(self._ainvoke, values), tool.name, is_async=True)
            except NotImplementedError as error:
                # Many subclasses have an `_arun` that only raises this. From deeper down, work may have been done.
                *_, (frame, _) = traceback.walk_tb(error.__traceback__)
                if frame.f_code is not async_method.__code__:
                    raise
        return await run_function(lambda: self._content(tool.invoke(values)), tool.name, is_async=False)

    async def _ainvoke(self, values: Json) -> object:
        return self._content(await self._tool.ainvoke(values))

    def _content(self, result: object) -> object:
        from langchain_core.messages.tool import ToolMessage, ToolOutputMixin

        if isinstance(result, ToolMessage):
            if result.status == "error":
                raise ToolError(as_text(result.content))
            return result.content
        if isinstance(result, ToolOutputMixin):
            raise ToolError(
                f"{self._tool.name} did run, but returned a {type(result).__name__}, which only LangGraph can apply."
            )
        return result


def _model_schema(tool: "BaseTool") -> Json:
    """The schema of what a model may set."""
    from langchain_core.tools import Tool as SingleInputTool

    source: Any = tool.tool_call_schema
    if isinstance(tool, SingleInputTool) and tool.args_schema is None:
        source = {"type": "object", "properties": tool.args, "required": list(tool.args)}
    elif not isinstance(source, dict):
        source = source.model_json_schema() if hasattr(source, "model_json_schema") else source.schema()
    if (schema := input_schema(source)) is None:
        raise UsageError(f"The args_schema of {tool.name} must describe an object.")
    return {key: value for key, value in schema.items() if key not in ("title", "description")}


def _injected_parameters(tool: "BaseTool") -> dict[str, inspect.Parameter]:
    """They may be marked in the tool's function, in its `args_schema`, or in both."""
    from langchain_core.tools.base import _is_injected_arg_type

    function = getattr(tool, "coroutine", None) or getattr(tool, "func", None) or tool._run
    sources = [function, tool.args_schema] if isinstance(tool.args_schema, type) else [function]
    parameters = [parameter for source in sources for parameter in read_signature(source)]
    return {parameter.name: parameter for parameter in parameters if _is_injected_arg_type(parameter.annotation)}


def _is_call_id(annotation: Any) -> bool:
    from langchain_core.tools.base import InjectedToolCallId, _is_injected_arg_type

    return _is_injected_arg_type(annotation, InjectedToolCallId)
