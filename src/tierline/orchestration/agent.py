"""`Agent`, an immutable description. All that a run learns is in its session, so sessions share nothing."""

import copy
import os
from collections.abc import AsyncGenerator, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Generic, Self, TypedDict, Unpack, overload

from typing_extensions import TypeVar

from tierline.capabilities.function_tools import to_tool
from tierline.capabilities.subagent import LimitedSubagent, delegate_tool
from tierline.core.context import AgentSpec
from tierline.core.errors import UsageError
from tierline.core.events import StreamEvent
from tierline.core.history import History
from tierline.core.json_values import checked_name
from tierline.core.limits import TOOL_SEARCH_THRESHOLD
from tierline.core.messages import ModelBackend
from tierline.core.output import OutputSchema
from tierline.core.plugin import Plugin
from tierline.core.results import Result
from tierline.core.store import Store
from tierline.core.tenants import checked_tenant
from tierline.core.tools import Tool, ToolLike, Toolset, index_by_name
from tierline.core.type_variables import AnswerT, DepsT, OutputT_co
from tierline.core.unions import union_members
from tierline.core.workflow_settings import WorkflowSettings
from tierline.foundation.files.attachments import AttachmentSources
from tierline.foundation.models.model import Model
from tierline.foundation.stores import open_store
from tierline.governance.budget import Budget
from tierline.governance.policy.policy import Policy
from tierline.orchestration.callbacks import Instructions, Validator, as_instructions_function, as_validator
from tierline.orchestration.run_request import RunRequest
from tierline.orchestration.run_settings import checked_budget, checked_model, given_settings
from tierline.orchestration.session import Session
from tierline.orchestration.session_client import new_session_id
from tierline.orchestration.strategies import StrategyLike, resolve_strategy
from tierline.orchestration.sync import block_on

if TYPE_CHECKING:
    from typing_extensions import TypeForm

_DepsArgumentT = TypeVar("_DepsArgumentT", default=Any)


class AgentChanges(TypedDict, total=False):
    """What `Agent.replace` can change, besides `output`."""

    model: ModelBackend | str
    name: str
    description: str
    instructions: Instructions[Any]
    tools: Sequence[ToolLike | Toolset]
    policy: Policy | None
    budget: Budget | None
    plugins: Sequence[Plugin]
    validators: Sequence[Validator[Any, Any]]
    retries: int | None
    input_type: Any
    tenants: Collection[str] | None
    strategy: str | StrategyLike
    keep_last: int | None
    tool_search_threshold: int | None
    store: str | os.PathLike[str] | Store


class Agent(Generic[DepsT, OutputT_co]):
    """A model with tools, run durably. It is an `Agent[Deps, Output]` by its `deps_type` and its `output`.

    Args:
        model: A `Model` or its spec. By default that of `Model()`.
        name: Owns the agent's sessions, and names it as another agent's tool.
        description: Tells another agent's model what this one is for.
        instructions: The system prompt, or a function of the `Context` that gives it before each step.
        tools: Functions, tools, toolsets and agents.
        policy: Which calls must be approved or are denied, here and in all subagents. By default all are allowed.
        budget: The limits of each run, subagents included. By default 50 steps, or 200 for research.
        plugins: First listed, outermost.
        output: The type of the answer.
        validators: Functions of the answer, or of a `Context` and the answer. Each returns it, or raises `Retry`.
        retries: How often an answer that cannot be used is sent back. By default twice.
        deps_type: The type of `ctx.deps`. A run or a resume is then refused without them.
        input_type: As a subagent, it takes the fields of this type in place of a task in words.
        tenants: The only tenants that it serves. By default all.
        strategy: "react", "codeact", "plan" or "research"; or a `Plan`, `Research`, `Graph`, workflow or `Strategy`.
        keep_last: The model sees only the request and this many of the latest messages, and nothing is summarised.
        tool_search_threshold: With more tools than this, the model gets a tool to search for them. None shows all.
        search_past: The earlier name of `tool_search_threshold`.
        store: A path, a postgresql:// URL or ":memory:". By default `$TIERLINE_STORE`, or a file for this folder,
            kept among the user's data. As a subagent, an agent uses its caller's store and budget.

    Example:
        agent = Agent("openai:gpt-5", instructions="You keep the stock.", tools=[stock], output=Order)
        result = await agent.run("What should we order?")
    """

    def __init__(
        self: "Agent[_DepsArgumentT, AnswerT]",
        model: ModelBackend | str | None = None,
        *,
        name: str = "agent",
        description: str = "",
        instructions: Instructions[_DepsArgumentT] = "",
        tools: Sequence[ToolLike | Toolset] = (),
        policy: Policy | None = None,
        budget: Budget | None = None,
        plugins: Sequence[Plugin] = (),
        output: "TypeForm[AnswerT]" = str,  # type: ignore[assignment]
        validators: Sequence[Validator[_DepsArgumentT, AnswerT]] = (),
        retries: int | None = None,
        deps_type: "TypeForm[_DepsArgumentT]" = Any,
        input_type: "TypeForm[Any]" = str,
        tenants: Collection[str] | None = None,
        strategy: str | StrategyLike = "react",
        keep_last: int | None = None,
        tool_search_threshold: int | None = TOOL_SEARCH_THRESHOLD,
        search_past: int | None = TOOL_SEARCH_THRESHOLD,
        store: str | os.PathLike[str] | Store | None = None,
    ) -> None:
        if tool_search_threshold == TOOL_SEARCH_THRESHOLD:
            tool_search_threshold = search_past
        if keep_last is not None and not (type(keep_last) is int and keep_last > 0):
            raise UsageError(f"keep_last must be a whole number above 0, or None, not {keep_last!r}.")
        if retries is not None and not (type(retries) is int and retries >= 0):
            raise UsageError(f"retries must be a whole number from 0, not {retries!r}.")
        if not isinstance(policy, Policy | None):
            raise TypeError(f"policy must be a Policy, not {policy!r}.")
        for option, items in [("tools", tools), ("validators", validators), ("tenants", tenants)]:
            if isinstance(items, str) or not isinstance(items, Iterable | None):
                raise TypeError(f"{option} must be a list. Write {option}=[...].")
        tools = tuple(map(_hidden_from_other_tenants, tools))
        plugins = tuple(plugins)
        validators = tuple(validators)
        if not all(isinstance(plugin, Plugin) for plugin in plugins):
            raise TypeError("Each plugin must be an instance of a subclass of Plugin.")
        resolved = resolve_strategy(strategy)
        self.name: str = checked_name(name, "An agent's name")
        self.description: str = description
        self.policy: Policy = policy or Policy()
        self.budget: Budget = checked_budget(budget) or Budget(steps=resolved.steps)
        self.spec: AgentSpec = AgentSpec(
            name=name,
            model=checked_model(model) or Model(),
            instructions=instructions.strip() if isinstance(instructions, str) else "",
            dynamic_instructions=None if isinstance(instructions, str) else as_instructions_function(instructions),
            tools=tuple(index_by_name(to_tool(item) for item in tools if not isinstance(item, Toolset)).values()),
            toolsets=tuple(item for item in tools if isinstance(item, Toolset)),
            policy=self.policy,
            plugins=plugins,
            output=OutputSchema.of(output),
            validators=tuple(map(as_validator, validators)),
            retries=retries,
            caps_tenants=bool(self.budget.tenant_caps),
            needs_deps=not {None, type(None), Any}.intersection(union_members(deps_type)),
            input=None if input_type is str else OutputSchema(input_type, "input_type", "input"),
            tenants=None if tenants is None else frozenset(checked_name(tenant, "A tenant") for tenant in tenants),
            tool_search_threshold=tool_search_threshold,
            strategy=resolved,
            keep_last=keep_last,
        )
        self.store: Store = open_store(store)
        self._tool: Tool | None = delegate_tool(self.spec, description) if self.spec.input else None
        self._arguments: dict[str, Any] = {
            "model": self.spec.model,
            "name": name,
            "description": description,
            "instructions": instructions,
            "tools": tools,
            "policy": policy,
            "budget": budget,
            "plugins": plugins,
            "output": output,
            "validators": validators,
            "retries": retries,
            "deps_type": deps_type,
            "input_type": input_type,
            "tenants": self.spec.tenants,
            "strategy": strategy,
            "keep_last": keep_last,
            "tool_search_threshold": tool_search_threshold,
            "store": self.store,
        }

    def __repr__(self) -> str:
        return f"Agent({self.spec.model.name!r}, name={self.name!r})"

    if TYPE_CHECKING:

        def _answer_type(self) -> OutputT_co: ...

    @overload
    def replace(self, *, output: "TypeForm[AnswerT]", **changes: Unpack[AgentChanges]) -> "Agent[DepsT, AnswerT]": ...
    @overload
    def replace(self, **changes: Unpack[AgentChanges]) -> Self: ...
    def replace(self, **changes: Any) -> "Agent[DepsT, Any]":
        """A copy with some of the arguments of `Agent` changed. It shares the store, and so the sessions.

        A new `model` also serves those of its subagents and handoffs that have the old one. Otherwise they are shared.

        Example:
            offline = agent.replace(model=Scripted("Done."), store=":memory:")
        """
        changed: Agent[Any, Any] = copy.copy(self)
        Agent.__init__(changed, **self._arguments | changes)
        replaced_model = self.spec.replaced_model or (self.spec.model if "model" in changes else None)
        changed.spec = replace(changed.spec, identity=self.spec.identity, replaced_model=replaced_model)
        changed._tool = None
        return changed

    def session(self, id: str | None = None, *, tenant: str | None = None) -> Session[DepsT, OutputT_co]:
        """The session with this id, or a new one. Its first run creates it.

        With a `tenant`, it is created for that tenant, and another's session of this id is not found.

        Example:
            session = agent.session("ticket-7", tenant="north")
            print((await session.result()).status)
        """
        id = new_session_id() if id is None else id
        return Session(RunRequest(self.store, id, self.spec, self.budget, tenant=checked_tenant(tenant)))

    async def run(
        self,
        goal: str,
        *,
        session: str | None = None,
        user: str | None = None,
        tenant: str | None = None,
        roles: Sequence[str] = (),
        deps: DepsT | None = None,
        model: ModelBackend | str | None = None,
        budget: Budget | None = None,
        history: History | None = None,
        values: Mapping[str, object] | None = None,
        files: AttachmentSources = (),
    ) -> Result[OutputT_co]:
        """Work on a goal until it is done or must stop.

        Args:
            goal: What to do.
            session: The conversation to go on with. By default a new one.
            user: Whom the run is for. It is journalled, and tools can read it from their `Context`.
            tenant: The user's. A new session belongs to it, and another tenant's session is refused.
            roles: That user's, which policy reads.
            deps: Anything that tools need from their `Context`. It is not journalled, so give it again on resume.
            model: For this run, in place of the agent's. Give it again on resume.
            budget: For this run, in place of the agent's.
            history: The messages that a new session begins with, as `{"role": "user", "content": "Hello"}`. A tool's
                result among them counts as untrusted, unless the tool is one of the agent's own plain, trusted ones.
            values: JSON values to keep in the session, which tools read with `ctx.get`.
            files: Images, PDFs and text files that go with the goal, each a path, bytes or a `File`.

        Example:
            result = await agent.run("Where is order 12?", session="ticket-8", user="customer-3", tenant="north")
        """
        return await self.session(session).run(
            goal,
            user=user,
            tenant=tenant,
            roles=roles,
            deps=deps,
            model=model,
            budget=budget,
            history=history,
            values=values,
            files=files,
        )

    def run_sync(
        self,
        goal: str,
        *,
        session: str | None = None,
        user: str | None = None,
        tenant: str | None = None,
        roles: Sequence[str] = (),
        deps: DepsT | None = None,
        model: ModelBackend | str | None = None,
        budget: Budget | None = None,
        history: History | None = None,
        values: Mapping[str, object] | None = None,
        files: AttachmentSources = (),
    ) -> Result[OutputT_co]:
        """As `run`, but blocking. Ctrl-C cancels the run and is then raised.

        Example:
            print(agent.run_sync("How many A-17?").output)
        """
        # A subclass may override `run` with the signature of the first release.
        later = given_settings(tenant=tenant, model=model, budget=budget, history=history, values=values)
        return block_on(self.run(goal, session=session, user=user, roles=roles, deps=deps, files=files, **later))

    def stream(
        self,
        goal: str,
        *,
        session: str | None = None,
        user: str | None = None,
        tenant: str | None = None,
        roles: Sequence[str] = (),
        deps: DepsT | None = None,
        model: ModelBackend | str | None = None,
        budget: Budget | None = None,
        history: History | None = None,
        values: Mapping[str, object] | None = None,
        files: AttachmentSources = (),
    ) -> AsyncGenerator[StreamEvent[OutputT_co], None]:
        """As `run`, giving each event as it happens. The last has `.result`. Leaving early cancels the run.

        Example:
            async for event in agent.stream("How many A-17?"):
                if event.type == "text.delta":
                    print(event.text, end="")
        """
        return self.session(session).stream(
            goal,
            user=user,
            tenant=tenant,
            roles=roles,
            deps=deps,
            model=model,
            budget=budget,
            history=history,
            values=values,
            files=files,
        )

    def as_tool(self, *, background: bool = False, aliases: Sequence[str] = ()) -> Tool:
        """The agent as a subagent. Listing it among another agent's `tools` does the same.

        Args:
            background: Whether its caller is told "pending", and gets its answer later as a message.
            aliases: The names that it had earlier.

        Example:
            desk = Agent(model, name="desk", tools=[agent.as_tool(background=True)])
        """
        self._tool = self._tool or delegate_tool(self.spec, self.description)
        if not (background or aliases):
            return self._tool
        settings = WorkflowSettings(renamed=dict.fromkeys(aliases, self.name))  # Its one step has its name as the key.
        return replace(self._tool, background=background, aliases=aliases, workflow_settings=settings)


def _hidden_from_other_tenants(item: ToolLike | Toolset) -> ToolLike | Toolset:
    return LimitedSubagent(item) if isinstance(item, Agent) and item.spec.tenants is not None else item
