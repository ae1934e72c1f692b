"""The `Context` protocol that tools, plugins and workflows use, and `AgentSpec`, an agent as data."""

from __future__ import annotations

import random
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from tierline.core.errors import UsageError
from tierline.core.limits import MAX_RESULT_CHARS, TOOL_SEARCH_THRESHOLD
from tierline.core.memory import MemoryStore
from tierline.core.messages import ModelBackend
from tierline.core.policy import PolicyProtocol
from tierline.core.tools import Tool, ToolLike, Toolset

if TYPE_CHECKING:
    from tierline.core.events import Event
    from tierline.core.output import OutputSchema
    from tierline.core.plugin import Plugin

T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True, slots=True)
class StrategySpec:
    """How an agent works: the loop with its tools shown another way, or a workflow that is given each request."""

    name: str
    present: Callable[[Sequence[Tool]], Sequence[Tool]] = tuple
    workflow: Callable[[Any, str], Awaitable[object]] | None = None
    takes_messages: bool = True  # Whether it can use files, and messages that come while it works.
    steps: int = 50  # The budget of an agent that names none.
    chart: dict[str, Any] | None = None  # As a tool's.


REACT = StrategySpec("react")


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
    strategy: StrategySpec = REACT
    keep_last: int | None = None
    max_result_chars: int | None = (
        MAX_RESULT_CHARS  # Characters of one text that the model is shown at a time. None cuts nothing.
    )
    is_worker: bool = False  # Whether it does a part of a run of its own, which `around_run` has already wrapped.

    @property
    def secrets(self) -> list[str]:
        """The keys of its model and of its tools, which include its subagents."""
        holders = (self.model, *self.tools, *self.toolsets)
        return [secret for holder in holders for secret in getattr(holder, "secrets", ())]

    @property
    def team(self) -> dict[str, AgentSpec]:
        """Itself, and every agent that its conversation can come to be handed to."""
        found = [self]
        for agent in found:
            for successor in (spec for toolset in agent.toolsets for spec in getattr(toolset, "successors", ())):
                known = next((known for known in found if known.name == successor.name), None)
                if known and (known.toolsets, known.instructions) != (successor.toolsets, successor.instructions):
                    raise UsageError(f"Two agents of a handoff are named {known.name}. Give each its own, with name=.")
                if successor.strategy.workflow:
                    raise UsageError(f"{successor.name} runs a workflow, so it can be a tool but not take a handoff.")
                found += [] if known else [successor]
        return {agent.name: agent for agent in found}


class AgentLike(Protocol):
    """An `Agent`, to the tiers below its own."""

    @property
    def spec(self) -> AgentSpec: ...
    @property
    def description(self) -> str: ...
    def as_tool(self) -> Tool: ...


class Context(Protocol):
    """Where a tool or plugin is running. A tool gets it by annotating a parameter with this type.

    The async methods are *keyed steps*, open to workflows (tools with `effect="composite"`). Each is recorded under
    its key, and returns that record when the workflow is entered again after a pause or a crash.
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
    def deps(self) -> Any:
        """The `deps=` of the run, which are never journalled."""

    @property
    def idempotency_key(self) -> str:
        """The same on every attempt at this call, and when a person approves a repeat of it. Otherwise unique."""

    @property
    def notes(self) -> MemoryStore:
        """What the store keeps across sessions."""

    @property
    def taint(self) -> str | None:
        """Where the untrusted text came from that this call, or its caller before it, has read, if any."""

    def distrust(self, source: str) -> None:
        """Say that this call's result holds a stranger's text, although its tool is not labelled `untrusted`."""

    def progress(self, text: str, *, done: float | None = None, total: float | None = None) -> None:
        """Tell whoever is watching how far a call has got. This is not journalled."""

    def warn(self, text: str) -> None:
        """Tell the user of something that the run goes on without. It is said once a run, and logged."""

    def hand_over(self, agent: str) -> None:
        """Pass the conversation that made this call to an agent of its `Handoff`."""

    def get(self, name: str, default: Any = None) -> Any:
        """Read a value of this session."""

    def set(self, name: str, value: object) -> None:
        """Keep a JSON value for the rest of this session. A composite does so inside `record`."""

    async def call(self, key: str, tool: ToolLike | str, /, **arguments: Any) -> Any:
        """Call a tool, or the agent's own tool of that name. Returns its result as JSON, or raises `ToolError`."""

    async def run_agent(self, key: str, task: str, *, agent: AgentLike | None = None, output: Any = str) -> Any:
        """Give a task to `agent`, and return its typed answer. By default this agent does it, as a plain loop."""

    async def complete(
        self, key: str, prompt: str, *, output: Any = str, instructions: str = "", model: ModelBackend | None = None
    ) -> Any:
        """Put one prompt to a model, by default the agent's, with no tools and no history."""

    async def ask(
        self, key: str, prompt: str, *, options: Sequence[str] = (), schema: dict[str, Any] | None = None
    ) -> Any:
        """Ask a person for a value or, with a flat JSON `schema`, a form. Raises `ToolError` if they decline."""

    async def confirm(self, key: str, prompt: str) -> bool:
        """Ask a person for a yes or a no."""

    async def sleep(self, key: str, length: float | timedelta | datetime) -> None:
        """Wait for some seconds, or until a time. For more than five seconds the run pauses, with a `wake_at`."""

    async def map(
        self, key: str, function: Callable[[Context, T], Awaitable[R]], items: Iterable[T], *, limit: int = 8
    ) -> list[R]:
        """Await `function(ctx, item)` for each item, `limit` at a time, each with keys of its own.

        The results are in the order of the items. If some fail, all still run, and the first one's error is raised.
        """

    async def record(self, key: str, produce: Callable[[], object]) -> Any:
        """Fix a value that would differ next time."""

    async def now(self, key: str) -> datetime:
        """The time, in UTC, when this step was first reached."""

    async def random(self, key: str) -> random.Random:
        """A generator that gives the same numbers after a resume."""

    async def delegate(self, key: str, agent: AgentSpec, task: str) -> Any:
        """Run an agent in a conversation of its own. Returns its answer as JSON, or raises `ToolError`."""


class InternalContext(Context, Protocol):
    """What the runtime's own tools can do besides."""

    @property
    def callers_taint(self) -> str | None:
        """As `taint`, without what this call reads itself."""

    def step_result(self, path: str) -> Event | None:
        """The event that ended the step at a path, in this run or an earlier one."""

    def busy(self) -> AbstractContextManager[None]:
        """Marks long work between steps, which a pause then waits for."""
