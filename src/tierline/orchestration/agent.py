"""`Agent`, an immutable description. All that a run learns is in its session, so sessions share nothing."""

import os
from collections.abc import AsyncGenerator, Sequence
from typing import Any

from tierline.capabilities.function_tools import to_tool
from tierline.capabilities.subagent import delegate_tool
from tierline.core.context import AgentSpec
from tierline.core.errors import UsageError
from tierline.core.events import Event
from tierline.core.json_values import checked_name
from tierline.core.limits import TOOL_SEARCH_THRESHOLD
from tierline.core.messages import ModelBackend
from tierline.core.output import OutputSchema
from tierline.core.plugin import Plugin
from tierline.core.results import Result
from tierline.core.store import Store
from tierline.core.tools import Tool, ToolLike, Toolset, index_by_name
from tierline.foundation.files.attachments import AttachmentSources
from tierline.foundation.models.model import Model
from tierline.foundation.stores import open_store
from tierline.governance.budget import Budget
from tierline.governance.policy.policy import Policy
from tierline.orchestration.runner import RunRequest
from tierline.orchestration.session import Session
from tierline.orchestration.session_client import new_session_id
from tierline.orchestration.strategies import StrategyLike, resolve_strategy
from tierline.orchestration.sync import block_on


class Agent:
    """A model with tools, run durably.

    Args:
        model: A `Model` or its spec. By default that of `Model()`.
        name: Owns the agent's sessions, and names it as another agent's tool.
        description: Tells another agent's model what this one is for.
        instructions: The system prompt.
        tools: Functions, tools, toolsets and agents.
        policy: Which calls must be approved or are denied, here and in all subagents. By default all are allowed.
        budget: The limits of each run, subagents included. By default 50 steps, or 200 for research.
        plugins: First listed, outermost.
        output: The type of the answer.
        strategy: "react", "codeact", "plan" or "research"; or a `Plan`, `Research`, `Graph`, workflow or `Strategy`.
        keep_last: The model sees only the request and this many of the latest messages, and nothing is summarised.
        tool_search_threshold: With more tools than this, the model gets a tool to search for them. None shows all.
        search_past: The earlier name of `tool_search_threshold`.
        store: A path, a postgresql:// URL or ":memory:". By default `$TIERLINE_STORE`, or a file for this folder,
            kept among the user's data. As a subagent, an agent uses its caller's store and budget.
    """

    def __init__(
        self,
        model: ModelBackend | str | None = None,
        *,
        name: str = "agent",
        description: str = "",
        instructions: str = "",
        tools: Sequence[ToolLike | Toolset] = (),
        policy: Policy | None = None,
        budget: Budget | None = None,
        plugins: Sequence[Plugin] = (),
        output: Any = str,
        strategy: str | StrategyLike = "react",
        keep_last: int | None = None,
        tool_search_threshold: int | None = TOOL_SEARCH_THRESHOLD,
        search_past: int | None = TOOL_SEARCH_THRESHOLD,
        store: str | os.PathLike[str] | Store | None = None,
        tenants: Sequence[str] | None = None,
    ) -> None:
        tools = tuple(tools)
        plugins = tuple(plugins)
        resolved = resolve_strategy(strategy)
        if tool_search_threshold == TOOL_SEARCH_THRESHOLD:
            tool_search_threshold = search_past
        if keep_last is not None and not (type(keep_last) is int and keep_last > 0):
            raise UsageError(f"keep_last must be a whole number above 0, or None, not {keep_last!r}.")
        for option, value, kind in [("policy", policy, Policy), ("budget", budget, Budget)]:
            if value is not None and not isinstance(value, kind):
                raise TypeError(f"{option} must be a {kind.__name__}, not {value!r}.")
        if not isinstance(model, str | Model | None) and (isinstance(model, type) or not hasattr(model, "reply")):
            raise TypeError(f"model must be a Model, its spec, or an instance of a model backend, not {model!r:.60}.")
        if not isinstance(instructions, str):
            raise TypeError("instructions must be text. A plugin can supply instructions that vary.")
        if not all(isinstance(plugin, Plugin) for plugin in plugins):
            raise TypeError("Each plugin must be an instance of a subclass of Plugin.")
        self.name = checked_name(name, "An agent's name")
        self.description = description
        self.policy = policy or Policy()
        self.budget = budget or Budget(steps=resolved.steps)
        self.spec = AgentSpec(
            name=name,
            model=Model(model) if isinstance(model, str | None) else model,
            instructions=instructions.strip(),
            tools=tuple(index_by_name(to_tool(item) for item in tools if not isinstance(item, Toolset)).values()),
            toolsets=tuple(item for item in tools if isinstance(item, Toolset)),
            policy=self.policy,
            plugins=plugins,
            output=OutputSchema.of(output),
            tool_search_threshold=tool_search_threshold,
            strategy=resolved,
            keep_last=keep_last,
            tenants=None if tenants is None else frozenset(tenants),
        )
        self.store = open_store(store)
        self._tool: Tool | None = None

    def __repr__(self) -> str:
        return f"Agent({self.spec.model.name!r}, name={self.name!r})"

    def session(self, id: str | None = None) -> Session:
        """The session with this id, or a new one. Its first run creates it."""
        return Session(RunRequest(self.store, new_session_id() if id is None else id, self.spec, self.budget))

    async def run(
        self,
        goal: str,
        *,
        session: str | None = None,
        user: str | None = None,
        tenant: str | None = None,
        roles: Sequence[str] = (),
        deps: Any = None,
        files: AttachmentSources = (),
    ) -> Result:
        """Work on a goal until it is done or must stop.

        Args:
            goal: What to do.
            session: The conversation to go on with. By default a new one.
            user: Whom the run is for. It is journalled, and tools can read it from their `Context`.
            roles: That user's, which policy reads.
            deps: Anything that tools need from their `Context`. It is not journalled, so give it again on resume.
            files: Images and PDFs that go with the goal, as paths or bytes.
        """
        return await self.session(session).run(goal, user=user, tenant=tenant, roles=roles, deps=deps, files=files)

    def run_sync(
        self,
        goal: str,
        *,
        session: str | None = None,
        user: str | None = None,
        tenant: str | None = None,
        roles: Sequence[str] = (),
        deps: Any = None,
        files: AttachmentSources = (),
    ) -> Result:
        """As `run`, but blocking. Ctrl-C cancels the run and is then raised."""
        return block_on(self.run(goal, session=session, user=user, tenant=tenant, roles=roles, deps=deps, files=files))

    def stream(
        self,
        goal: str,
        *,
        session: str | None = None,
        user: str | None = None,
        tenant: str | None = None,
        roles: Sequence[str] = (),
        deps: Any = None,
        files: AttachmentSources = (),
    ) -> AsyncGenerator[Event, None]:
        """As `run`, giving each event as it happens. The last has `.result`. Leaving early cancels the run."""
        return self.session(session).stream(goal, user=user, tenant=tenant, roles=roles, deps=deps, files=files)

    def as_tool(self) -> Tool:
        self._tool = self._tool or delegate_tool(self.spec, self.description)
        return self._tool
