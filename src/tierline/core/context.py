"""The `Context` protocol that tools, plugins and workflows use, and `AgentSpec`, an agent as data."""

from __future__ import annotations

import random
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import KW_ONLY, dataclass, field
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any, Concatenate, Literal, NoReturn, ParamSpec, Protocol, Self, TypeVar, overload

from tierline.core.errors import Outcome, UsageError
from tierline.core.json_values import checked_name
from tierline.core.limits import ASSUMED_WINDOW, MAX_LONG_INPUT_CHARS, MAX_RESULT_CHARS, MAX_TEXT, TOOL_SEARCH_THRESHOLD
from tierline.core.memory import MemoryStore
from tierline.core.messages import Attachment, Message, ModelBackend, ToolSpec
from tierline.core.policy import PolicyProtocol
from tierline.core.tools import Effect, Tool, ToolLike, Toolset
from tierline.core.type_variables import AnswerT, DepsT_co, JsonT, OutputT_co
from tierline.core.workflow_settings import DEFAULT_SETTINGS, WorkflowSettings

if TYPE_CHECKING:
    from typing_extensions import TypeForm

    from tierline.core.events import Event
    from tierline.core.output import OutputSchema
    from tierline.core.plugin import Plugin

T = TypeVar("T")
R = TypeVar("R")
P = ParamSpec("P")
Duration = float | timedelta | datetime
InstructionsFunction = Callable[["Context"], Awaitable[str]]
OutputValidator = Callable[["Context", Any], Awaitable[Any]]


@dataclass(frozen=True, slots=True)
class Strategy:
    """How an agent works: a workflow that is given each request in the model's place, or the plain loop.

    Args:
        name: Recorded with each run, which can go on only under a strategy of that name.
        workflow: An async function of a `Context` and the request. What it returns is the answer.
        takes_messages: Whether it can use files, and messages that come while it works.
        steps: The budget of an agent that names none.
        aliases: The names that it had earlier, under which runs may have begun.
        settings: What a `workflow` was told about its steps. Leave it out: such a function is a strategy as it is.

    Example:
        async def draft_and_review(ctx: Context, goal: str) -> str:
            draft = await ctx.run_agent("draft", goal)
            return await ctx.complete("review", f"Correct this answer: {draft}")

        agent = Agent(model, strategy=Strategy("review", draft_and_review))
    """

    name: str
    workflow: Callable[[Context, str], Awaitable[object]] | None = None
    _: KW_ONLY
    takes_messages: bool = True
    steps: int = 50
    present: Callable[[Sequence[Tool]], Sequence[Tool]] = tuple  # How the loop shows its tools to the model.
    chart: dict[str, Any] | None = None  # A graph's nodes and edges, for a channel to draw.
    aliases: Sequence[str] = ()
    settings: WorkflowSettings = DEFAULT_SETTINGS

    def __post_init__(self) -> None:
        checked_name(self.name, "The first argument of Strategy, its name,")


REACT = Strategy("react")


@dataclass(frozen=True, slots=True)
class AgentSpec:
    """An agent as data: all that the loop needs to run it."""

    name: str
    model: ModelBackend
    instructions: str = ""
    tools: Sequence[Tool] = ()
    toolsets: Sequence[Toolset] = ()
    policy: PolicyProtocol | None = None
    plugins: Sequence[Plugin] = ()
    output: OutputSchema | None = None
    tool_search_threshold: int | None = TOOL_SEARCH_THRESHOLD
    strategy: Strategy = REACT
    keep_last: int | None = None
    max_result_chars: int | None = MAX_RESULT_CHARS  # Of one text, as the model is shown it. None cuts nothing.
    is_worker: bool = False  # Whether it does a part of a run of its own, which `around_run` has already wrapped.
    tenants: frozenset[str] | None = None  # Those that it is limited to.
    caps_tenants: bool = False  # Whether its own budget does, which counts only while it is the root.
    needs_deps: bool = False
    input: OutputSchema | None = None  # The type of its task as a subagent, if that is not text.
    dynamic_instructions: InstructionsFunction | None = None  # Asked at each step, in place of `instructions`.
    validators: Sequence[OutputValidator] = ()
    retries: int | None = None
    takes_long_input: bool = False  # Whether a user's message may be longer than `max_result_chars`.
    inherited_plugins: Sequence[Plugin] = ()  # After a handoff, the first agent's, for their instructions and tools.
    replaced_model: ModelBackend | None = None  # In a copy with another model, that of the original.
    identity: object = field(default_factory=object, compare=False)  # A changed copy of an agent shares it.

    @property
    def max_input_chars(self) -> int:
        """Of a user's message, as the model is shown it."""
        if self.takes_long_input:
            return max(self.max_text_chars, min(MAX_LONG_INPUT_CHARS, self.model.window or ASSUMED_WINDOW))
        return self.max_text_chars

    @property
    def max_text_chars(self) -> int:
        """A character is about a quarter of a token, so one text takes at most about a quarter of the window."""
        if not self.max_result_chars:
            return MAX_TEXT
        return max(1000, min(self.max_result_chars, self.model.window or MAX_TEXT))

    def serves(self, tenant: str | None) -> bool:
        return self.tenants is None or tenant in self.tenants

    def tenant_refusal(self, tenant: str | None) -> str:
        whom = "a session that has no tenant" if tenant is None else f"the tenant {tenant}"
        return f"The agent {self.name} is limited to some tenants, and does not serve {whom}."

    @property
    def secrets(self) -> list[str]:
        """The keys of its model and of its tools, which include its subagents."""
        found: list[str] = []
        for holder in (self.model, *self.tools, *self.toolsets):
            secrets = getattr(holder, "secrets", None) or ()
            found += [secrets] if isinstance(secrets, str) else filter(None, secrets)  # A tuple may lack its comma.
        return found

    @property
    def team(self) -> dict[str, AgentSpec]:
        """Itself, and every agent that its conversation can come to be handed to."""
        found = [self]
        for agent in found:
            for successor in (spec for toolset in agent.toolsets for spec in getattr(toolset, "successors", ())):
                known = next((known for known in found if known.name == successor.name), None)
                if known and not known._stands_for(successor):
                    raise UsageError(f"Two agents of a handoff are named {known.name}. Give each its own, with name=.")
                if successor.strategy.workflow:
                    raise UsageError(f"{successor.name} runs a workflow, so it can be a tool but not take a handoff.")
                if not known:
                    found.append(successor)
        return {agent.name: agent for agent in found}

    def _stands_for(self, other: AgentSpec) -> bool:
        is_alike = (self.toolsets, self.instructions) == (other.toolsets, other.instructions)
        return self.identity is other.identity or (is_alike and self.dynamic_instructions is other.dynamic_instructions)


class AgentLike(Protocol[OutputT_co]):
    """An `Agent`, to the tiers below its own."""

    @property
    def spec(self) -> AgentSpec: ...
    @property
    def description(self) -> str: ...
    def as_tool(self) -> Tool: ...
    def _answer_type(self) -> OutputT_co:
        """Never called. It tells a type checker what the agent answers with."""


class ToolObject(Protocol):
    """A tool that is no function, such as a graph. A function is left out, so that its arguments are checked."""

    @property
    def name(self) -> str: ...
    def as_tool(self) -> Tool: ...


ToolChoice = bool | Collection[ToolLike | str] | Callable[[Tool], bool]
StepStatus = Literal["new", "awaiting_approval", "running", "finished"]


@dataclass(frozen=True, slots=True)
class ConversationSnapshot:
    """The conversation around the request that a strategy is working on, as `Context.conversation` returns it.

    Attributes:
        earlier: What came before the request, as a model would see it.
        files: Those that came with the request.
        has_new_messages: Whether the user has said more, which `Context.receive_messages` would take in.

    Example:
        earlier = [message.text for message in ctx.conversation().earlier]
    """

    earlier: Sequence[Message]
    files: Sequence[Attachment]
    has_new_messages: bool


@dataclass(frozen=True, slots=True)
class ToolCallRecord:
    """A finished call as the journal has it, from `Context.tool_calls`.

    Attributes:
        tool: The tool's name.
        arguments: The arguments of the call.
        effect: The tool's effect, or None if the call never started.
        outcome: "ok", "error", "denied", "unknown" or "cancelled".
        value: The result as JSON, or the reason that there is none.
        is_instructions: Whether the value tells the model how to work, as a skill does.

    Example:
        await ctx.run_agent("work", "How many A-17?")
        succeeded = [record.tool for record in ctx.tool_calls("work") if record.outcome == "ok"]
    """

    tool: str
    arguments: dict[str, Any]
    effect: Effect | None
    outcome: Outcome
    value: Any
    is_instructions: bool


class Context(Protocol[DepsT_co]):
    """Where a tool or plugin is running. A tool gets it by annotating a parameter with this type.

    The async methods are *keyed steps*, open to workflows (tools with `effect="composite"`). Each is recorded under
    its key, and returns that record when the workflow is entered again after a pause or a crash.

    Write `Context[Deps]` to give `ctx.deps` a type.

    Example:
        def my_orders(ctx: Context[Deps]) -> list[str]:
            return ctx.deps.orders[ctx.user]
    """

    @property
    def session(self) -> str:
        """The session's id."""

    @property
    def path(self) -> str:
        """The place in the journal, such as `run1/turn3/call0`."""

    @property
    def agent(self) -> str:
        """The name of the nearest agent."""

    @property
    def user(self) -> str | None:
        """The `user=` of the run."""

    @property
    def tenant(self) -> str | None:
        """The tenant that the session belongs to."""

    @property
    def deps(self) -> DepsT_co:
        """The `deps=` of the run, which are never journalled."""

    @property
    def idempotency_key(self) -> str:
        """The same on every attempt at this call, and when a person approves a repeat of it. Otherwise unique.

        Send it with a write, so that the outside system can recognise a repeat.

        Example:
            headers = {"Idempotency-Key": ctx.idempotency_key}
        """

    @property
    def notes(self) -> MemoryStore:
        """What the store keeps across sessions, for the users of this tenant."""

    @property
    def taint(self) -> str | None:
        """Where the untrusted text came from that this call, or its caller before it, has read, if any."""

    @property
    def context_window(self) -> int | None:
        """The tokens that the agent's model can read, if that is known."""

    @property
    def output_type(self) -> Any:
        """The `output=` of the agent."""

    def mark_untrusted(self, source: str) -> None:
        """Say that this call's result holds a stranger's text, although its tool is not labelled `untrusted`."""

    def distrust(self, source: str) -> None:
        """The same as `mark_untrusted`."""

    def progress(self, text: str, *, done: float | None = None, total: float | None = None) -> None:
        """Tell whoever is watching how far a call has got. This is not journalled.

        Example:
            ctx.progress("Counting the shelves", done=3, total=10)
        """

    def warn(self, text: str) -> None:
        """Tell the user of something that the run goes on without. It is said once a run, and logged."""

    def hand_over(self, agent: str) -> None:
        """Pass the conversation that made this call to an agent of its `Handoff`."""

    def get(self, name: str, default: Any = None) -> Any:
        """Read a value of this session, as JSON: one that a run was given in `values=`, or that `set` has kept.

        Example:
            language = ctx.get("language", "en")
        """

    def set(self, name: str, value: object) -> None:
        """Keep a JSON value for the rest of this session. A composite does so inside `record`.

        Example:
            def choose_language(ctx: Context, language: str) -> None:
                ctx.set("language", language)
        """

    def raise_if_cancelled(self) -> None:
        """Raise `asyncio.CancelledError` if the run is stopping, for code that catches errors broadly."""

    @overload
    async def call(
        self,
        key: str,
        tool: Callable[Concatenate[Context[DepsT_co], P], Awaitable[JsonT] | JsonT],
        /,
        *args: P.args,
        **arguments: P.kwargs,
    ) -> JsonT: ...
    @overload
    async def call(
        self, key: str, tool: Callable[P, Awaitable[JsonT] | JsonT], /, *args: P.args, **arguments: P.kwargs
    ) -> JsonT: ...
    @overload
    async def call(
        self,
        key: str,
        tool: Callable[Concatenate[Context[DepsT_co], P], object],
        /,
        *args: P.args,
        **arguments: P.kwargs,
    ) -> Any: ...
    @overload
    async def call(self, key: str, tool: Callable[P, object], /, *args: P.args, **arguments: P.kwargs) -> Any: ...
    @overload
    async def call(self, key: str, tool: Tool | ToolObject | str, /, **arguments: Any) -> Any: ...
    async def call(self, key: str, tool: ToolLike | str, /, *args: Any, **arguments: Any) -> Any:
        """Call a tool, or the agent's own tool of that name. Returns its result as JSON, or raises `ToolError`.

        A model or a dataclass therefore comes back as a dict. `run_tool` gives it its type again.

        Example:
            units = await ctx.call("count", stock, sku="A-17")
        """

    @overload
    async def run_tool(
        self,
        key: str,
        function: Callable[Concatenate[Context[DepsT_co], P], Awaitable[R]],
        /,
        *args: P.args,
        **arguments: P.kwargs,
    ) -> R: ...
    @overload
    async def run_tool(
        self,
        key: str,
        function: Callable[Concatenate[Context[DepsT_co], P], R],
        /,
        *args: P.args,
        **arguments: P.kwargs,
    ) -> R: ...
    @overload
    async def run_tool(
        self, key: str, function: Callable[P, Awaitable[R]], /, *args: P.args, **arguments: P.kwargs
    ) -> R: ...
    @overload
    async def run_tool(self, key: str, function: Callable[P, R], /, *args: P.args, **arguments: P.kwargs) -> R: ...
    async def run_tool(self, key: str, function: Callable[..., Any], /, *args: Any, **arguments: Any) -> Any:
        """As `call`, for a function. Its result comes back as the type that it is annotated to return.

        Example:
            def find_order(number: int) -> Order:
                return Order(sku="A-17", units=3)

            found = await ctx.run_tool("load", find_order, number=12)
            print(found.units)
        """

    @overload
    async def run_agent(self, key: str, task: object, *, agent: AgentLike[R]) -> R: ...
    @overload
    async def run_agent(self, key: str, task: str, *, agent: None = None, output: TypeForm[AnswerT]) -> AnswerT: ...
    @overload
    async def run_agent(self, key: str, task: str, *, agent: None = None) -> str: ...
    async def run_agent(self, key: str, task: object, *, agent: AgentLike | None = None, output: Any = str) -> Any:
        """Give a task to `agent`, and return its typed answer. By default this agent does it, as a plain loop.

        The task is text or, for an agent with an `input_type`, a value of that type.

        Example:
            needed = await ctx.run_agent("decide", "What should we order?", output=Order)
        """

    async def complete(
        self,
        key: str,
        prompt: str,
        *,
        output: TypeForm[AnswerT] = str,  # type: ignore[assignment]
        instructions: str = "",
        model: ModelBackend | None = None,
    ) -> AnswerT:
        """Put one prompt to a model, by default the agent's, with no tools and no history.

        Example:
            parsed = await ctx.complete("parse", "Three of A-17, please", output=Order)
        """

    async def ask(
        self, key: str, prompt: str, *, options: Sequence[str] = (), schema: dict[str, Any] | None = None
    ) -> Any:
        """Ask a person for a value or, with a flat JSON `schema`, a form. Raises `ToolError` if they decline.

        Example:
            depot = await ctx.ask("depot", "Which depot?", options=["north", "south"])
        """

    async def confirm(self, key: str, prompt: str) -> bool:
        """Ask a person for a yes or a no. The run waits for the answer, also across a restart.

        Example:
            if await ctx.confirm("sure", "Order 50 units of A-17?"):
                await ctx.call("order", order, sku="A-17", units=50)
        """

    async def sleep(self, key: str, length: float | timedelta | datetime) -> None:
        """Wait for some seconds, or until a time. For more than five seconds the run pauses, with a `wake_at`.

        Example:
            await ctx.sleep("cool-off", timedelta(days=1))
        """

    @overload
    async def wait(
        self, key: str, name: str, *, output: TypeForm[R], timeout: None = None, trusted: bool = False
    ) -> R: ...
    @overload
    async def wait(
        self, key: str, name: str, *, output: TypeForm[R], timeout: Duration | None, trusted: bool = False
    ) -> R | None: ...
    @overload
    async def wait(self, key: str, name: str, *, timeout: Duration | None = None, trusted: bool = False) -> Any: ...
    async def wait(
        self, key: str, name: str, *, output: Any = Any, timeout: Duration | None = None, trusted: bool = False
    ) -> Any:
        """Wait for a signal of this name, which may have come already. Returns its value, or None after the timeout.

        The run pauses meanwhile. Each signal ends one wait.

        Args:
            key: The step's key.
            name: What `Session.signal` or `Hub.signal` is given, such as "paid:A-17".
            output: The type of the value. A signal that does not fit does not end the wait.
            timeout: Seconds, a `timedelta` or a `datetime`. By default there is none.
            trusted: That no stranger can have written the value. Otherwise later writes need approval.

        Example:
            delivery = await ctx.wait("delivery", "delivered:A-17", output=Order, timeout=timedelta(days=3))
        """

    @overload
    async def map(
        self,
        key: str,
        function: Callable[[Context[DepsT_co], T], Awaitable[R]],
        items: Iterable[T],
        *,
        limit: int = 8,
        return_exceptions: Literal[False] = False,
    ) -> list[R]: ...
    @overload
    async def map(
        self,
        key: str,
        function: Callable[[Context[DepsT_co], T], Awaitable[R]],
        items: Iterable[T],
        *,
        limit: int = 8,
        return_exceptions: bool,
    ) -> list[R | Exception]: ...
    async def map(
        self,
        key: str,
        function: Callable[[Context[DepsT_co], T], Awaitable[R]],
        items: Iterable[T],
        *,
        limit: int = 8,
        return_exceptions: bool = False,
    ) -> list[Any]:
        """Await `function(ctx, item)` for each item, `limit` at a time, each with keys of its own.

        The results are in the order of the items. If some fail, all still run, and the first one's error is raised.
        With `return_exceptions`, each error stands in the list in place of its result.

        Example:
            async def count(ctx: Context, sku: str) -> int:
                return await ctx.call("count", stock, sku=sku)

            counts = await ctx.map("counts", count, ["A-17", "B-2"], limit=4)
        """

    @overload
    async def record(self, key: str, produce: Callable[[], Awaitable[JsonT] | JsonT]) -> JsonT: ...
    @overload
    async def record(self, key: str, produce: Callable[[], object]) -> Any: ...
    async def record(self, key: str, produce: Callable[[], object]) -> Any:
        """Call `produce`, sync or async, for a value that would differ next time. Returns its record, as JSON.

        Example:
            reference = await ctx.record("reference", lambda: uuid.uuid4().hex)
        """

    async def now(self, key: str) -> datetime:
        """The time, in UTC, when this step was first reached.

        Example:
            deadline = await ctx.now("start") + timedelta(hours=2)
        """

    async def random(self, key: str) -> random.Random:
        """A generator that gives the same numbers after a resume.

        Example:
            sample = (await ctx.random("sample")).choice(["A-17", "B-2"])
        """

    async def delegate(
        self, key: str, agent: AgentSpec, task: str, files: Sequence[Attachment] = (), *, title: str | None = None
    ) -> Any:
        """Run a `subagent` in a conversation of its own. Returns its answer as JSON, or raises `ToolError`.

        The task may be reworded while a run waits. Channels show the `title` in its place, if there is one.

        Example:
            answer = await ctx.delegate("count", ctx.subagent(tools=["stock"]), "How many A-17?")
        """

    async def run_child(
        self, key: str, body: Callable[[Context[DepsT_co]], Awaitable[object]], *, name: str = ""
    ) -> Any:
        """Run `body(ctx)` as a child workflow, with keys of its own. Channels show it under `name`, or else its key.

        Its result is recorded, so it is not entered again once it has returned. An error is only raised.

        Example:
            async def restock(ctx: Context) -> str:
                return await ctx.call("order", order, sku="A-17")

            await ctx.run_child("restock", restock)
        """

    async def receive_messages(self, key: str) -> str:
        """For a strategy: take in what the user has said meanwhile. Returns the whole request as it now stands.

        Example:
            goal = await ctx.receive_messages("before-review")
        """

    def with_prefix(self, prefix: str) -> Self:
        """The same workflow, with keys that begin with `prefix`, as for one round of a loop."""

    def with_policy(self, policy: PolicyProtocol) -> Self:
        """The same workflow, with a policy besides those that apply. The strictest verdict counts."""

    def with_budget_share(self, fraction: float, *, spare_steps: int = 0) -> Self:
        """The same workflow, whose steps raise `BudgetShareError` once the run has used a fraction of its budget.

        The fraction is of the tokens, dollars and seconds. Of the model requests, `spare_steps` are kept back.
        """

    def subagent(self, *, tools: ToolChoice = True, output: Any = str) -> AgentSpec:
        """This agent, with its model and instructions, for `delegate` to give a part of the work to.

        Args:
            tools: Whether it has the agent's tools. Or a list of some of them or their names, or a function of a `Tool`
                that says whether to keep it. It never gets `write_todos`, since the todo list is its caller's.
            output: The type of its answer.
        """

    async def list_tools(self, agent: AgentSpec) -> Sequence[ToolSpec]:
        """The tools that a `subagent` would be offered now. This is not recorded."""

    def conversation(self) -> ConversationSnapshot:
        """For a strategy: the conversation as it stands now. Decide on `has_new_messages` only inside `record`."""

    def tool_calls(self, key: str | None = None) -> list[ToolCallRecord]:
        """The finished calls at any depth of one step, or of the whole workflow, whatever a model says of them."""

    def step_status(self, key: str) -> StepStatus:
        """How far a step has got. It differs after a resume, so decide on it only inside `record` or `run_child`."""

    def busy(self) -> AbstractContextManager[None]:
        """Marks long work between steps, which a pause then waits for."""

    async def halt(self, reason: str) -> NoReturn:
        """Fail the run with this reason, and record no error in the workflow. A resume comes to this place again."""


class InternalContext(Context, Protocol):
    """What the runtime's own tools can do besides."""

    @property
    def is_approved(self) -> bool:
        """Whether a person has approved this call."""

    @property
    def messages(self) -> Sequence[Message]:
        """The conversation of the model that made this call, as it sees it now. Empty if a program made it."""

    @property
    def callers_taint(self) -> str | None:
        """As `taint`, without what this call reads itself."""

    def step_result(self, path: str) -> Event | None:
        """The event that ended the step at a path, in this run or an earlier one."""

    async def run_tool_function(self, call: Callable[[], object], name: str, *, is_async: bool) -> object:
        """Run the function of the tool `name`, on a thread unless it is async. `core` has no threads of its own."""

    def on_behalf_of(self, agent: str) -> Self:
        """The same workflow, to which the rules that restrict that agent apply too."""
