"""`Graph`: a workflow whose steps are its nodes. It has no loop, store or pause of its own."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, Unpack

from tierline.core.context import Context
from tierline.core.errors import AgentStoppedError, ToolError, UsageError, describe_error
from tierline.core.messages import ToolSpec
from tierline.core.tools import BoundCall, Tool, checked_tool_name
from tierline.core.workflow_settings import StepOptions, WorkflowSettings
from tierline.foundation.system.concurrency import run_in_thread
from tierline.orchestration.workflows.graph.diagram import GraphOutline, to_chart_json, to_mermaid
from tierline.orchestration.workflows.graph.edges import END, START, EdgeTarget, GraphEdge, parse_edges
from tierline.orchestration.workflows.graph.state_schema import GraphStateSchema, Json


class Graph:
    """A workflow of nodes and edges over a shared state, as a tool or a strategy.

    It runs in rounds: all the nodes that are due run at once, and then their updates merge.

    Args:
        state: A dataclass, pydantic model or TypedDict. A field `Annotated[type, reducer]` merges what nodes return.
        nodes: Functions `(state)` or `(ctx, state)` that return the fields which they change, and other graphs.
            In a list, each has its own name.
        edges: From a name, or from a tuple of names that must all have run, to a name, a list of names or a router.
            A router is a function of the state that is annotated `-> Literal[...]`, or a pair of a function and a
            dict from its results to names. "start" and "end" are the two ends.
        name: As a tool, and in the journal.
        description: Tells a model what the graph is for.
        output: The field that is the result. By default the result is the whole state.
        limit: The most rounds of one run.
        deploy: `renamed`, `retired`, `added`, `changed` and `undo_on_failure`, as for `workflow`. The key of
            a node is its round and its name, as in "2.write".

    Example:
        def double(state: Order) -> dict:
            return {"units": state.units * 2}

        graph = Graph(Order, nodes=[double], edges={"start": "double", "double": "end"}, output="units")
        agent = Agent(model, tools=[graph])
    """

    def __init__(
        self,
        state: type,
        nodes: "Sequence[Callable[..., Any] | Graph] | Mapping[str, Callable[..., Any] | Graph]",
        edges: Mapping[Any, EdgeTarget],
        *,
        name: str = "graph",
        description: str = "",
        output: str | None = None,
        limit: int = 25,
        **deploy: Unpack[StepOptions],
    ) -> None:
        self.name: str = checked_tool_name(name)
        self._schema = GraphStateSchema(state)
        self._output = output
        self._limit = limit
        if output not in (None, *self._schema.fields):
            raise UsageError(f"output must be a field of the state: {', '.join(self._schema.fields)}.")
        if type(limit) is not int or limit < 1:
            raise UsageError(f"A graph's limit must be a whole number of rounds above 0, not {limit!r}.")
        self._nodes: dict[str, Callable[..., Any] | Graph] = {}
        for key, node in nodes.items() if isinstance(nodes, Mapping) else ((_node_name(node), node) for node in nodes):
            self._add_node(key, node)
        self._edges = parse_edges(edges, self._nodes)
        returns = self._schema.json_schema if output is None else None
        spec = ToolSpec(name, description, self._schema.json_schema)
        chart = to_chart_json(name, self._outline())
        self._tool = Tool(
            spec,
            self._bind,
            "composite",
            timeout=None,
            returns=lambda: returns,
            chart=chart,
            workflow_settings=WorkflowSettings(**deploy),
        )

    def as_tool(self) -> Tool:
        return self._tool

    def mermaid(self) -> str:
        """The graph as a Mermaid flowchart. A router's edges are dotted, and those of a join are thick."""
        return to_mermaid(self._outline())

    def _outline(self) -> GraphOutline:
        inner = {name: node._outline() if isinstance(node, Graph) else None for name, node in self._nodes.items()}
        return inner, self._edges

    def _add_node(self, name: str, node: object) -> None:
        if name in (START, END, *self._nodes):
            raise UsageError(f"The name {name} is taken. Give the nodes as a dict, with a name for each.")
        if isinstance(node, Graph):
            for field in node._schema.json_schema.get("required", ()):
                if field not in self._schema.fields:
                    raise UsageError(f"The subgraph {name} needs the field {field}, which this graph's state lacks.")
            for field in node._schema.fields:
                if not self._schema.merges_as(node._schema, field):
                    raise UsageError(f"The field {field} must have a reducer both here and in {name}, or in neither.")
        elif not callable(node) or _arity(node) not in (1, 2):
            raise UsageError(f"The node {name} must be a function of (state) or (ctx, state), or a graph.")
        self._nodes[checked_tool_name(name)] = node

    def _bind(self, arguments: Json) -> BoundCall:
        self._schema.with_defaults(arguments)

        async def run(ctx: Context) -> Any:
            state, _ = await self._run(ctx, arguments)
            return state if self._output is None else state.get(self._output)

        return BoundCall(arguments, run)

    async def _run(self, ctx: Context, given: Json) -> tuple[Json, list[Json]]:
        """Returns the last state, and all the updates that led to it."""
        # Recorded, as a default may be the time.
        state: Json = await ctx.record("state", lambda: self._schema.with_defaults(given))
        arrived: dict[GraphEdge, set[str]] = {edge: set() for edge in self._edges}
        ran = [START]
        history = list[Json]()
        ended = False
        for number in range(1, self._limit + 2):
            due = await self._due_nodes(ctx.with_prefix(str(number)), ran, arrived, state)
            ran = [name for name in self._nodes if name in due]
            ended = ended or END in due
            if not ran:
                break
            if number > self._limit:
                message = f"The graph {self.name} met its limit of {self._limit} rounds, with {', '.join(ran)} to run."
                raise AgentStoppedError(f"{message} Let its cycle end sooner, or raise limit=.", "limit")
            steps = [ctx.run_child(f"{number}.{name}", partial(self._run_node, name, state), name=name) for name in ran]
            updates = dict(zip(ran, await _gather_nodes(ran, steps), strict=True))
            state = self._schema.merge(state, updates)
            history += [update for node_updates in updates.values() for update in node_updates]
        if not ended:
            join, finished = next((edge, finished) for edge, finished in arrived.items() if finished)
            absent = ", ".join(name for name in join.sources if name not in finished)
            raise UsageError(f"The graph {self.name} cannot end: a join waits for {absent}, to which no way was taken.")
        return state, history

    async def _due_nodes(
        self, ctx: Context, ran: list[str], arrived: dict[GraphEdge, set[str]], state: Json
    ) -> set[str]:
        due: set[str] = set()
        for edge, finished in arrived.items():
            finished.update(name for name in ran if name in edge.sources)
            if finished.issuperset(edge.sources):
                finished.clear()
                due.update(await self._route(ctx, edge, state) if edge.router else edge.targets.values())
        return due

    async def _route(self, ctx: Context, edge: GraphEdge, state: Json) -> Any:
        async def choose(ctx: Context) -> list[str]:
            with ctx.busy():
                return await edge.route(self._schema.load(state))

        return await ctx.run_child(f"after {' '.join(edge.sources):.150}", choose, name="router")

    async def _run_node(self, name: str, state: Json, ctx: Context) -> list[Json]:
        node = self._nodes[name]
        if isinstance(node, Graph):  # Its updates are handed up one by one, so that no reducer counts one twice.
            _, updates = await node._run(ctx, node._schema.own_fields(state))
            return [self._schema.parse_update(self._schema.own_fields(update)) for update in updates]
        makes_steps = _arity(node) == 2
        own = self._schema.load(state)
        call = partial(node, ctx, own) if makes_steps else partial(node, own)
        with nullcontext() if makes_steps else ctx.busy():
            update = call() if inspect.iscoroutinefunction(node) else await run_in_thread(call)
            return [self._schema.parse_update(await update if inspect.isawaitable(update) else update)]


async def _gather_nodes(names: list[str], steps: Sequence[Awaitable[Any]]) -> list[Any]:
    results = await asyncio.gather(*steps, return_exceptions=True)
    for name, result in zip(names, results, strict=True):
        if isinstance(result, Exception) and not isinstance(result, AgentStoppedError):
            raise ToolError(f"The node {name} failed. {describe_error(result)}") from result
        if isinstance(result, BaseException):
            raise result
    return results


def _node_name(node: "Callable[..., Any] | Graph") -> str:
    return node.name if isinstance(node, Graph) else getattr(node, "__name__", repr(node))


def _arity(function: Callable[..., Any]) -> int:
    return sum(parameter.default is parameter.empty for parameter in inspect.signature(function).parameters.values())
