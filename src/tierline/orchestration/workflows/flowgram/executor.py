"""Executes a document. Each node is a keyed step whose record says all that it did, so none runs twice.

The steps of loops belong to the same workflow as the rest. So on resume all return in their first order, which keeps
the variables as they were, and untrusted text that one node has read taints every node that starts later.
"""

import asyncio
from collections import ChainMap
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tierline.core.context import Context
from tierline.core.errors import Outcome, TierlineError, ToolError
from tierline.core.json_values import checked_json_value
from tierline.foundation.text.redaction import REDACTION_MARK
from tierline.orchestration.workflows.flowgram.block import FlowGramBlock
from tierline.orchestration.workflows.flowgram.document import FlowGramDocument
from tierline.orchestration.workflows.flowgram.nodes import control
from tierline.orchestration.workflows.flowgram.nodes.base import ACTION_STEP_KEY, FlowGramNode
from tierline.orchestration.workflows.flowgram.schemas import Json, preview_json
from tierline.orchestration.workflows.flowgram.values import FlowGramValue, resolve_value
from tierline.orchestration.workflows.flowgram.variables import GLOBAL_SCOPE, FlowGramByteCounter, FlowGramVariables

MAX_RUNS = 20_000  # Of nodes, in one run.
INPUTS_STEP_KEY = "inputs"  # The key under which a node that acts records what it was given.
LOOP_END_SUFFIX = "end"  # Ends the key of the step that closes a loop.
_KEYS_LOST = (
    "Node {} needs a key from its document, and keys are never stored. Send the document to /api/task/validate "
    "again, and then resume this session."
)


@dataclass
class _FlowGramBlockRun:
    """One execution of a block: the top level, or one iteration of a loop."""

    block: FlowGramBlock
    variables: FlowGramVariables
    suffix: str  # Of its keys: the index in each loop around it.
    records: dict[str, Json] = field(default_factory=dict)

    def records_of(self, node_type: str) -> list[Json]:
        nodes = self.block.nodes.items()
        return [self.records[id] for id, node in nodes if node.type == node_type and id in self.records]


class FlowGramExecutor:
    def __init__(self, ctx: Context, document: FlowGramDocument, inputs: Json) -> None:
        self._ctx = ctx
        self._document = document
        self._inputs = inputs
        self._byte_counter = FlowGramByteCounter()
        self._runs = 0
        self._failure: asyncio.Future[tuple[str, Outcome]] = asyncio.get_running_loop().create_future()

    async def run(self) -> Json:
        outputs = ChainMap({GLOBAL_SCOPE: self._document.globals.with_defaults({})})
        top_level = _FlowGramBlockRun(self._document.block, FlowGramVariables(outputs, self._byte_counter), "")
        await self._run_block(top_level)
        if self._failure.done():
            message, outcome = self._failure.result()
            raise ToolError(message, outcome=outcome)
        if not (ends := top_level.records_of("end")):
            id, record = next(reversed(top_level.records.items()))
            raise ToolError(f"No end node was reached: no edge leaves {id} by {record.get('branch')}. Add one.")
        return {name: value for end in ends for name, value in end["outputs"].items()}

    async def _run_block(self, run: _FlowGramBlockRun) -> None:
        """A node runs once all its edges are settled, if any was taken. Otherwise none of its own is taken."""
        block = run.block
        in_degree = block.in_degree.copy()
        taken = set[str]()

        async def visit(id: str) -> None:
            record = run.records[id] = await self._run_node(block.nodes[id], run)
            if self._failure.done():
                return
            taken.update(edge.target for edge in block.edges[id] if record.get("branch", edge.port) == edge.port)
            settled = list(block.edges[id])
            for edge in settled:
                in_degree[edge.target] -= 1
                if not in_degree[edge.target] and edge.target in taken:
                    group.create_task(visit(edge.target))
                elif not in_degree[edge.target]:
                    settled += block.edges[edge.target]

        async with asyncio.TaskGroup() as group:
            group.create_task(visit(next(iter(block.nodes))))

    async def _run_node(self, node: FlowGramNode, run: _FlowGramBlockRun) -> Json:
        key = node.id + run.suffix
        self._runs += 1
        # Read now, as the step takes on the taint of this moment.
        is_start = node.type == "start"
        inputs = self._inputs if is_start else self._resolve_inputs(node.values, run.variables)
        if isinstance(node, control.FlowGramLoopNode):
            record = await self._run_loop(node, run, inputs)
        elif node.is_action:
            record = await self._run_step(key, node, partial(self._act, node, inputs))
        else:
            record = await self._run_step(key, node, partial(_run_control_node, node, inputs))
        if "outputs" in record:
            run.variables.set_outputs(node.id, node.outputs.with_defaults(record["outputs"]))
            for path, value in record.get("assignments", ()):
                run.variables.assign(path, value)
        return record

    def _resolve_inputs(self, values: dict[str, FlowGramValue], variables: FlowGramVariables) -> Json | ToolError:
        """An error is handed on, so that it is recorded as the node's own."""
        try:
            if self._runs > MAX_RUNS:
                raise ToolError(f"The run has met its limit of {MAX_RUNS:,} nodes. Loop over fewer items.")
            self._byte_counter.check()
            found: Json = resolve_value(values, variables.find)
        except ToolError as error:
            return error
        return found

    async def _run_step(self, key: str, node: FlowGramNode, work: Callable[[Context], Awaitable[Json]]) -> Json:
        async def body(ctx: Context) -> Any:
            try:
                return checked_json_value(await work(ctx), "Its result")
            except TierlineError as error:
                ctx.raise_if_cancelled()
                return {"error": str(error), "outcome": error.outcome if isinstance(error, ToolError) else "error"}

        record: Json = await self._ctx.run_child(key, body, name=node.id)
        self._byte_counter.add(record, node.size)
        if "error" in record and not self._failure.done():
            self._failure.set_result((f"Node {node.id} failed. {record['error']}", record["outcome"]))
        return record

    async def _act(self, node: FlowGramNode, given: Json | ToolError, ctx: Context) -> Json:
        """Once another node has failed, this one starts nothing and asks nobody. What it has started runs on."""
        inputs = await ctx.record(INPUTS_STEP_KEY, lambda: _inputs_or_raise(given))
        keys = self._document.keys.get(node.id, {})
        status = ctx.step_status(ACTION_STEP_KEY)
        if self._failure.done() and status == "new":
            return {}
        if REDACTION_MARK in keys.values() and status != "finished":
            await ctx.halt(_KEYS_LOST.format(node.id))
        action = asyncio.create_task(node.act(ctx, inputs, keys))
        try:
            either: list[asyncio.Future[Any]] = [action, self._failure]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if not action.done() and ctx.step_status(ACTION_STEP_KEY) == "awaiting_approval":
                return {}
            return {"outputs": await action}
        finally:
            action.cancel()

    async def _run_loop(self, node: control.FlowGramLoopNode, run: _FlowGramBlockRun, given: Json | ToolError) -> Json:
        key = node.id + run.suffix
        iterations = list[Json | ToolError]()
        opening = await self._run_step(key, node, partial(_open_loop, given))
        if "error" in opening:
            return opening
        for index, item in enumerate(opening["inputs"]["loopFor"]):
            if self._failure.done():
                break
            variables = run.variables.for_iteration(node.id, item, index)
            iteration = _FlowGramBlockRun(run.block.bodies[node.id], variables, f"{run.suffix}.{index}")
            await self._run_block(iteration)
            if iteration.records_of("break"):
                break
            if not iteration.records_of("continue"):
                iterations.append(self._resolve_inputs(node.loop_outputs, variables))
        if self._failure.done():
            return {}
        return await self._run_step(f"{key}.{LOOP_END_SUFFIX}", node, partial(_close_loop, node, iterations))


def _inputs_or_raise(given: Json | ToolError) -> Json:
    if isinstance(given, ToolError):
        raise given
    return given


async def _run_control_node(node: FlowGramNode, given: Json | ToolError, ctx: Context) -> Json:
    inputs = _inputs_or_raise(given)
    return {"inputs": inputs, **node.decide(inputs)}


async def _open_loop(given: Json | ToolError, ctx: Context) -> Json:
    if not isinstance(items := _inputs_or_raise(given).get("loopFor"), list):
        raise ToolError(f"Its loopFor must be an array, not {preview_json(items)}.")
    return {"inputs": given, "open": True}


async def _close_loop(node: control.FlowGramLoopNode, iterations: list[Json | ToolError], ctx: Context) -> Json:
    return {"outputs": {name: [_inputs_or_raise(each).get(name) for each in iterations] for name in node.loop_outputs}}
