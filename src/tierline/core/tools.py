"""`Tool` and `Toolset`: the one shape of every action, so the loop cannot tell a function from a subagent."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypedDict, Unpack, get_args, runtime_checkable

import msgspec

from tierline.core.errors import UsageError
from tierline.core.files import AttachmentSources
from tierline.core.json_values import digest
from tierline.core.limits import MAX_RETRIES, TOOL_TIMEOUT
from tierline.core.messages import ToolSpec
from tierline.core.workflow_settings import DEFAULT_SETTINGS, WorkflowSettings, checked_names

if TYPE_CHECKING:
    from tierline.core.context import Context

# What it means to run a call twice: nothing (read), the same as once (idempotent), harm (write).
Effect = Literal["read", "idempotent", "write", "composite"]
"""What a tool does to the outside world, which decides what happens after a crash.

A read or an idempotent call is run again, and a write is not. A composite has no effect of its own: it acts through
keyed steps, and is entered again on resume.
"""

READ_MORE = "read_more"  # The tools that the runtime itself adds to an agent's.
SEARCH_TOOLS = "search_tools"
UNLISTED = "unlisted"  # The label of a tool that can be called, but that no model is shown.

# The names that every major provider accepts.
LEGAL_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")


def checked_tool_name(name: str) -> str:
    if not LEGAL_NAME.fullmatch(name):
        raise UsageError(
            f"{name!r} cannot be the name of a tool or subagent. Give it one of at most 64 letters, "
            "digits, _ and -, with name=."
        )
    return name


@dataclass(frozen=True, slots=True)
class WithFiles:
    """A tool's result, with images, PDFs or text files for the model.

    Args:
        value: The result itself.
        files: Each is a path, a `File` or an open file.

    Example:
        def export_orders() -> WithFiles:
            return WithFiles("The orders are attached.", [File("order,usd\\nA-17,40\\n", "orders.csv")])
    """

    value: object
    if TYPE_CHECKING:
        files: AttachmentSources
    else:  # A script's model is shown this as the tool's return type, and a replay compares what it was shown.
        files: Sequence[str | PathLike[str] | bytes]


@dataclass(frozen=True, slots=True)
class Elicitation:
    """What a tool returns when it has stopped, safely, to ask a person. `BoundCall.resume` goes on with the answer.

    Args:
        prompt: The question.
        schema: The flat JSON Schema of the form to fill in.
        state: JSON that comes back to `resume`, possibly in another process.

    Example:
        form = {"type": "object", "properties": {"depot": {"type": "string"}}}
        question = Elicitation("Which depot?", form, state={"sku": "A-17"})
    """

    prompt: str
    schema: dict[str, Any]
    state: Any


@dataclass(frozen=True, slots=True)
class BoundCall:
    """A call with valid arguments, ready to run. A `Tool`'s `bind` returns it.

    Attributes:
        arguments: What policy and people see. `run` must use exactly these.
        run: Makes the call, and returns its result.
        reconcile: Asks the outside system about an interrupted run. It returns the result if that took effect, or else
            None.
        resume: Goes on from an `Elicitation`, with its state and the filled form, or None if the person declined.
        check: Raises `ToolError` if the call cannot succeed, so that nobody is asked to approve it. It is run before a
            question, once the earlier writes of its turn have ended, and must have no effects.
        is_waiting: Whether a result only says that something is still under way. A model may get that any number of
            times without being taken to be in a loop.

    Example:
        def bind(arguments: dict) -> BoundCall:
            async def run(ctx: Context) -> str:
                return f"Ordered {arguments['sku']}."
            return BoundCall(arguments, run)
    """

    arguments: dict[str, Any]
    run: Callable[[Context], Awaitable[object]]
    reconcile: Callable[[Context], Awaitable[object]] | None = None
    resume: Callable[[Context, Any, dict[str, Any] | None], Awaitable[object]] | None = None
    check: Callable[[Context], Awaitable[None]] | None = None
    is_waiting: Callable[[object], bool] | None = None


class SchemaToolOptions(TypedDict, total=False):
    """Those options of `tool` that a tool with a schema of its own can have."""

    effect: Effect
    timeout: float | None
    concurrent: bool
    untrusted: bool
    private: bool
    sends: bool


@dataclass(frozen=True, slots=True, eq=False)
class Tool:
    """An action that a model can ask for. `tool` makes one from a function, and `Tool.from_schema` from a JSON Schema.

    Attributes:
        spec: What the model sees of it.
        bind: Checks a call's arguments and returns a `BoundCall`, or raises `ToolError`. It must have no effects.
        effect: "read", "idempotent", "write" or "composite". It decides what happens after a crash.
        timeout: Seconds for a call, or None for no limit.
        concurrent: Whether it may run alongside the other calls of its turn, although it changes things.
        in_order: Whether it takes its turn as a write does, although it is none.
        lasting: Whether its results are instructions, which no compaction may lose.
        returns: Gives the JSON Schema of its result.
        labels: What policy knows of it, such as "untrusted", "private" and "sends".
        pinned: Whether it stays visible when tool search hides the others.
        source: The server that it comes from.
        alias: Its name on that server.
        secrets: Keys that it holds, to be kept out of the journal.
        touches: For valid arguments, gives a folder and the paths from there of the files that the call would really
            touch.
        chart: A graph's nodes and edges, for a channel to draw.
        instructions: For the system prompt while it is offered. Those that several tools share stand once.
        needs_deps: Whether it reads `ctx.deps`. It then waits while a resumed run lacks them.
        aliases: The names that it had earlier. Calls that were recorded under those reach it.
        retries: How often a failed attempt is repeated, where that is safe.
        background: Whether a model that calls it is told "pending", and gets the result later as a message.
        undo: The tool that takes a call back. It gets the call's arguments and, if it has those parameters, `result`
            and `original_key`.
        workflow_settings: Of a workflow: what `workflow` was told about its steps.

    Example:
        schema = {"type": "object", "properties": {"sku": {"type": "string"}}, "required": ["sku"]}
        stock = Tool.from_schema("stock", "Count the units on hand.", schema, lambda sku: 7, effect="read")
    """

    spec: ToolSpec
    bind: Callable[[dict[str, Any]], BoundCall]
    effect: Effect = "write"
    timeout: float | None = TOOL_TIMEOUT
    concurrent: bool = False
    in_order: bool = False
    lasting: bool = False
    returns: Callable[[], dict[str, Any] | None] = lambda: None
    labels: frozenset[str] = frozenset()
    pinned: bool = False
    source: str = ""
    alias: str = ""
    secrets: Sequence[str] = ()
    touches: Callable[[dict[str, Any]], tuple[str, Sequence[str]]] | None = None
    chart: dict[str, Any] | None = None
    instructions: str = ""
    needs_deps: bool = False
    aliases: Sequence[str] = ()
    retries: int = 0
    background: bool = False
    undo: Tool | None = None
    workflow_settings: WorkflowSettings = DEFAULT_SETTINGS

    def __post_init__(self) -> None:
        checked_tool_name(self.name)
        checked_names(self.aliases, "aliases")
        if type(self.retries) is not int or not 0 <= self.retries <= MAX_RETRIES:
            raise UsageError(f"The retries of {self.name} must be a whole number from 0 to {MAX_RETRIES}.")
        if self.retries and self.effect == "composite":
            raise UsageError(f"{self.name} is a workflow. Give retries= to the tools that it calls.")
        if self.undo and not (self.changes_things and self.undo.changes_things):
            raise UsageError(f'Both {self.name} and its undo must have the effect "write" or "idempotent".')
        given: tuple[object, object] = (self.spec.description, self.spec.parameters)
        if not (isinstance(given[0], str) and isinstance(given[1], dict)):
            raise UsageError(
                f"The description of {self.name} must be text, and its parameters a JSON Schema as a dict."
            )
        if self.effect not in get_args(Effect):
            raise UsageError(f"The effect of {self.name} must be one of {get_args(Effect)}, not {self.effect!r}.")
        if self.timeout is not None and not self.timeout > 0:
            raise UsageError(f"The timeout of {self.name} must be more than 0 seconds, or None.")

    @staticmethod
    def from_schema(
        name: str,
        description: str,
        parameters: dict[str, Any],
        function: Callable[..., object],
        **options: Unpack[SchemaToolOptions],
    ) -> Tool:
        """Make a tool from a JSON Schema and a function. It is a write, unless `effect` says otherwise.

        Args:
            name: At most 64 letters, digits, _ and -.
            description: What the model is told about the tool.
            parameters: The schema of an object. Arguments are validated against it before policy sees them.
            function: Sync or async. It gets the arguments as keywords, with the schema's defaults filled in, and a
                `Context` if a parameter is annotated with that type.
            options: `effect`, `timeout`, `concurrent`, `untrusted`, `private` and `sends`, as for `tool`.

        Example:
            order = Tool.from_schema("order", "Order stock.", schema, lambda **arguments: supplier.order(arguments))
        """
        from tierline.core.schema_tools import tool_from_schema  # It imports this module.

        return tool_from_schema(name, description, parameters, function, options)

    @property
    def name(self) -> str:
        """The name by which the model and policy know it."""
        return self.spec.name

    @property
    def spellings(self) -> list[str]:
        """The names that a person may know it by. A server chooses some, so they serve only to restrict."""
        written = f"{self.source}__{self.alias}"
        on_server = [self.alias, written, re.sub(r"[^A-Za-z0-9_-]", "_", written)] if self.source else []
        return [self.name, *on_server, *self.aliases]

    @property
    def changes_things(self) -> bool:
        """Whether its effect is "idempotent" or "write"."""
        return self.effect in ("idempotent", "write")

    @property
    def alone(self) -> bool:
        """Whether it waits for the earlier calls of its turn, and holds back the later ones."""
        return self.in_order or (self.changes_things and not self.concurrent)

    @property
    def hides_calls(self) -> bool:
        """Whether it can call tools that its agent does not list. The pinned ones use only those, but for scripts."""
        return self.effect == "composite" and (self.in_order or not self.pinned)

    def defaults(self, given: dict[str, Any]) -> dict[str, Any]:
        """The values that the schema gives to the arguments that were left out."""
        return {
            name: schema["default"]
            for name, schema in self.spec.parameters.get("properties", {}).items()
            if name not in given and isinstance(schema, dict) and schema.get("default") is not None
        }


def qualified_name(source: str, name: str) -> str:
    """A legal name for a server's tool. It depends on nothing else, so it stays the same when other tools change."""
    wanted = f"{source}__{name}" if source else name
    if LEGAL_NAME.fullmatch(wanted):
        return wanted
    legal = re.sub(r"^(?![A-Za-z_])|[^A-Za-z0-9_-]", "_", wanted)
    return f"{legal if len(legal) <= 57 else legal[:20] + legal[-37:]}_{digest((source, name))[:6]}"


def index_by_name(tools: Iterable[Tool]) -> dict[str, Tool]:
    named: dict[str, Tool] = {}
    for found in tools:
        if named.setdefault(found.name, found) is not found:
            raise UsageError(f"Two tools are named {found.name}. Give one of them another name, with name=.")
    return named


def disambiguate_names(tools: Iterable[Tool], *taken: str) -> list[Tool]:
    """Where a server's tool has the name of another, it gets the server's name as well."""
    unique = list(dict.fromkeys(tools))
    uses = Counter([*taken, *(found.name for found in unique)])
    return [
        replace(found, spec=msgspec.structs.replace(found.spec, name=qualified_name(found.source, found.alias)))
        if found.source and uses[found.name] > 1
        else found
        for found in unique
    ]


@runtime_checkable
class Toolset(Protocol):
    """Tools that belong together. It is asked before every step, so its list may change.

    It may also have `secrets`, as a tool does, and `successors`: the agents that it can hand a conversation to.

    Example:
        class Warehouse:
            async def tools(self, ctx: Context) -> list[ToolLike]:
                return [stock, order] if ctx.user == "buyer" else [stock]

        agent = Agent(model, tools=[Warehouse()])
    """

    async def tools(self, ctx: Context) -> Sequence[ToolLike]:
        """The tools to offer at the next step."""


@runtime_checkable
class SupportsAsTool(Protocol):
    """Something that stands for one tool, such as a decorated function or an agent."""

    def as_tool(self) -> Tool: ...


ToolLike = Tool | SupportsAsTool | Callable[..., Any]
"""What can serve as one tool: a `Tool`, a function, or an object with `as_tool`, such as an agent or a graph."""

# The names under which these were first released.
Inquiry = Elicitation
Invocation = BoundCall
Adaptable = SupportsAsTool
qualified = qualified_name
by_name = index_by_name
told_apart = disambiguate_names
