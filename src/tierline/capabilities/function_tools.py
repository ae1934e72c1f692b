"""The `tool` and `workflow` decorators, which turn plain functions into tools.

A function that declares no effect is treated as a write, which is the safe guess.
"""

import functools
import inspect
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypedDict, TypeVar, Unpack, cast, overload

from tierline.capabilities.langchain_tools import from_langchain, is_langchain_tool
from tierline.capabilities.lazy_results import LazyResultReader
from tierline.core.context import Context
from tierline.core.errors import ResultLostError, UsageError
from tierline.core.json_values import describe_lost_result
from tierline.core.limits import TOOL_TIMEOUT
from tierline.core.messages import ToolSpec
from tierline.core.signatures import callable_name, reads_deps, remember_local_types
from tierline.core.tools import LEGAL_NAME, BoundCall, Effect, SupportsAsTool, Tool, ToolLike
from tierline.core.workflow_settings import DEFAULT_SETTINGS, StepOptions, WorkflowSettings
from tierline.foundation.system.concurrency import run_in_thread

if TYPE_CHECKING:
    from tierline.core.function_schema import FunctionSchema, UndoSchema

P = ParamSpec("P")
R = TypeVar("R")
_LABELS = ("untrusted", "private", "sends")


class ToolOptions(TypedDict, total=False):
    effect: Effect
    name: str
    description: str
    timeout: float | None
    concurrent: bool
    reconcile: Callable[..., Any]
    untrusted: bool
    private: bool
    sends: bool
    undo: Callable[..., Any]
    retries: int
    aliases: Sequence[str]
    background: bool


class FunctionTool(Generic[P, R]):
    """A function with the options of `tool`. It can still be called as it was, and can be a method."""

    __name__: str

    def __init__(
        self, function: Callable[P, R], options: ToolOptions, settings: WorkflowSettings = DEFAULT_SETTINGS
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        remember_local_types(function)
        self._function = function
        self._options = options
        self._settings = settings
        self._tool: Tool | None = None

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._function(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> "FunctionTool[..., R]":
        if instance is None or not inspect.isfunction(self._function):
            return self
        options = self._options.copy()
        members = [member for base in type(instance).__mro__ for member in vars(base).values()]
        for option in ("reconcile", "undo"):
            if (hook := options.get(option)) and any(hook is member for member in members):
                options[option] = cast(Any, hook).__get__(instance)
        return FunctionTool(self._function.__get__(instance), options, self._settings)

    def as_tool(self) -> Tool:
        self._tool = self._tool or replace(_build_tool(self._function, self._options), workflow_settings=self._settings)
        return self._tool


@overload
def tool(function: Callable[P, R], /, **options: Unpack[ToolOptions]) -> FunctionTool[P, R]: ...
@overload
def tool(**options: Unpack[ToolOptions]) -> Callable[[Callable[P, R]], FunctionTool[P, R]]: ...
def tool(function: Callable[..., Any] | None = None, /, **options: Unpack[ToolOptions]) -> Any:
    """Declare how a function behaves as a tool. Its schema comes from its signature and docstring.

    Args:
        effect: "read", "idempotent", "write" (the default) or "composite". It decides what happens after a crash.
        name: By default the function's.
        description: By default the docstring.
        timeout: Seconds, or None for no limit. By default 600. A composite has none, but its steps do.
        concurrent: Lets a write run alongside the other calls of its turn.
        reconcile: For a write that was interrupted, asks the outside system what happened. It takes any of the tool's
            parameters, and returns the result if the write took effect or None if it did not.
        untrusted: Labels a tool whose results a stranger may have written.
        private: Labels a tool whose results are confidential.
        sends: Labels a tool that sends data out.
        undo: Takes a call back, for `Session.undo`. It takes a `Context`, any of the tool's parameters, and the call's
            `result` and `original_key`. It is a write under its own name, and may have options from `tool`.
        retries: How often to try again after an exception, with exponential backoff. A `ToolError` is final. This
            is for reads and idempotent calls, and a write is never tried again.
        aliases: The names that it had earlier, so that calls which wait under those go on.
        background: Tells the model "pending" at once. The conversation goes on, and the result comes as a message.

    Example:
        @tool(effect="read")
        def stock(sku: str) -> int:
            return {"A-17": 7}.get(sku, 0)
    """
    if unknown := options.keys() - ToolOptions.__optional_keys__:
        raise TypeError(f"tool() has no option {min(unknown)!r}.")
    if function is None:
        return lambda function: tool(function, **options)
    if isinstance(function, FunctionTool):
        return FunctionTool(function._function, function._options | options, function._settings)
    if not callable(function):
        raise TypeError(f"tool() takes a function, not {function!r}. Give options by name: tool(effect='read').")
    return FunctionTool(function, options)


class WorkflowOptions(StepOptions, total=False):
    name: str
    description: str
    aliases: Sequence[str]
    background: bool


@overload
def workflow(function: Callable[P, R], /, **naming: Unpack[WorkflowOptions]) -> FunctionTool[P, R]: ...
@overload
def workflow(**naming: Unpack[WorkflowOptions]) -> Callable[[Callable[P, R]], FunctionTool[P, R]]: ...
def workflow(function: Callable[..., Any] | None = None, /, **naming: Unpack[WorkflowOptions]) -> Any:
    """Declare an async function that acts only through the keyed steps of its `Context`. It is a tool, or a strategy.

    After a pause or a crash it is entered again from the top, and each finished step returns its record.

    Args:
        name: By default the function's.
        description: By default the docstring.
        aliases: The names that it had earlier.
        background: As for `tool`.
        renamed: The keys of steps that were renamed, each with its new key.
        retired: The keys of writes that it no longer makes.
        added: The keys of new writes that come before older ones. Runs that had got further make them too.
        changed: The keys of writes whose tool or arguments have changed. What a run has recorded of them stands.
        undo_on_failure: Whether its writes are undone if it raises. An error that points to a bug, such as a
            `KeyError`, stops the run instead, until the code is mended.

    Example:
        @workflow
        async def restock(ctx: Context, sku: str) -> str:
            units = await ctx.call("count", stock, sku=sku)
            return await ctx.call("order", order, sku=sku, units=50 - units)
    """
    if unknown := naming.keys() - WorkflowOptions.__optional_keys__ - ToolOptions.__optional_keys__:
        raise TypeError(f"workflow() has no option {min(unknown)!r}.")
    options: dict[str, Any] = dict(naming)
    settings = WorkflowSettings(**{name: options.pop(name) for name in naming.keys() - ToolOptions.__optional_keys__})

    def declare(function: Callable[..., Any]) -> FunctionTool[..., Any]:
        declared = tool(function, effect="composite", **options)
        return FunctionTool(declared._function, declared._options, settings)

    return declare(function) if function else declare


def to_tool(thing: ToolLike) -> Tool:
    """Make the `Tool` that an agent would make of a function, an agent, a graph or a LangChain tool.

    Example:
        print(to_tool(stock).spec.parameters)
    """
    if isinstance(thing, Tool):
        return thing
    if is_langchain_tool(thing):  # First, since it has an `as_tool` of its own.
        return from_langchain(cast(Any, thing))
    if isinstance(thing, SupportsAsTool):
        return thing.as_tool()
    if callable(thing):
        return _build_tool(thing, {})
    raise TypeError(f"{thing!r} is not a function, tool, toolset or agent.")


async def call_sync_or_async(function: Callable[[R], Any], argument: R) -> Any:
    is_async = inspect.iscoroutinefunction(function)
    result = function(argument) if is_async else await run_in_thread(lambda: function(argument))
    return await result if inspect.isawaitable(result) else result


def _build_tool(
    function: Callable[..., Any], options: ToolOptions, signature: "UndoSchema | FunctionSchema | None" = None
) -> Tool:
    # Pydantic is slow to import.
    from tierline.core.function_schema import FunctionSchema, parameter_names, result_schema

    name = options.get("name") or callable_name(function)
    effect = options.get("effect", "write")
    hook = options.get("reconcile")
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise UsageError(f"The tool {name} is a generator. Make it return its result.")
    if effect == "composite" and (options.get("timeout") or not inspect.iscoroutinefunction(function)):
        raise UsageError(f"The workflow {name} must be an async function, with timeouts on its steps only.")
    if hook and effect != "write":
        raise UsageError(f"Only a write is reconciled, and {name} is declared {effect!r}.")
    if hook and (extra := parameter_names(hook, name) - parameter_names(function, name)):
        raise UsageError(f"The reconcile hook of {name} takes {min(extra)}, which {name} does not.")

    signature = signature or FunctionSchema(function, name)
    if effect == "composite" and signature.schema.get("properties", {}).get("ctx") == {}:
        raise UsageError(f"The workflow {name} needs to know that ctx is its context. Write `ctx: Context`.")
    run = _make_runner(function, name)
    reconcile = _make_runner(hook, name) if hook else None
    undo = options.get("undo")

    def bind(arguments: dict[str, Any]) -> BoundCall:
        normalized, values = signature.validate(arguments)
        return BoundCall(normalized, functools.partial(run, values), reconcile and functools.partial(reconcile, values))

    return Tool(
        ToolSpec(name, options.get("description", signature.description), signature.schema),
        bind,
        effect,
        timeout=None if effect == "composite" else options.get("timeout", TOOL_TIMEOUT),
        concurrent=options.get("concurrent", False),
        returns=functools.cache(lambda: result_schema(function)),
        labels=frozenset(label for label in _LABELS if options.get(label)),
        needs_deps=reads_deps(function, name) or bool(hook and reads_deps(hook, name)),
        aliases=options.get("aliases", ()),
        retries=options.get("retries", 0),
        background=options.get("background", False),
        undo=None if undo is None else _build_undo_tool(undo, function, name),
    )


def _build_undo_tool(hook: Callable[..., Any], function: Callable[..., Any], name: str) -> Tool:
    """The hook of the tool `name`, as a tool of its own."""
    from tierline.core.function_schema import UndoSchema

    if not callable(hook):
        raise UsageError(f"The undo of {name} must be a function, not {hook!r:.60}.")
    options: ToolOptions = {}
    if isinstance(hook, FunctionTool):
        options = hook._options.copy()
        options.pop("undo", None)  # An undo is not undone.
        hook = hook._function
    own_name = getattr(hook, "__name__", "")
    options.setdefault("name", own_name if LEGAL_NAME.fullmatch(own_name) else f"undo_{name}"[:64])
    return _build_tool(hook, options, UndoSchema(hook, function, name))


def _make_runner(function: Callable[..., Any], name: str) -> Callable[[dict[str, Any], Context], Awaitable[object]]:
    from tierline.core.function_schema import argument_binder

    bind_arguments = argument_binder(function, name)
    is_async = inspect.iscoroutinefunction(function)

    async def run(values: dict[str, Any], ctx: Context) -> object:
        return await run_tool_function(bind_arguments(ctx, values), ctx, name, is_async=is_async)

    return run


async def run_tool_function(call: Callable[[], object], ctx: Context, name: str, *, is_async: bool) -> object:
    """Call the function of the tool `name`, on a thread unless it is async, and read the lazy parts of its result."""
    reader = LazyResultReader()

    def call_and_read() -> object:
        result = call()
        if inspect.isawaitable(result):
            return result
        with _reporting_lost_result(ctx, name):
            return reader.read(result, on_loop=False)

    result = call() if is_async else await run_in_thread(call_and_read)
    if inspect.isawaitable(result):
        result = await result
        with _reporting_lost_result(ctx, name):
            result = reader.read(result, on_loop=True)
    with _reporting_lost_result(ctx, name):
        await reader.finish()
    return result


@contextmanager
def _reporting_lost_result(ctx: Context, name: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        message = f"{name} did run, but its result is lost: {describe_lost_result(error)}"
        ctx.warn(message)
        raise ResultLostError(message) from error  # Its cause may show that a write's outcome is unknown.
