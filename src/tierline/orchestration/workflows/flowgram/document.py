"""Parses and validates a FlowGram document. An error names each node that is wrong; the source kept has no key."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import msgspec

from tierline.capabilities.web.host_allowlist import HostAllowlist
from tierline.core.errors import TierlineError, UsageError
from tierline.core.json_values import checked_json_value
from tierline.orchestration.workflows.flowgram.block import (
    FlowGramBlock,
    FlowGramEdge,
    FlowGramNodeEntry,
    FlowGramTopology,
)
from tierline.orchestration.workflows.flowgram.conditions import ELSE_PORT
from tierline.orchestration.workflows.flowgram.nodes import actions, control
from tierline.orchestration.workflows.flowgram.nodes.base import (
    FlowGramNode,
    FlowGramNodeData,
    NodeSecrets,
    convert_or_raise,
)
from tierline.orchestration.workflows.flowgram.nodes.http import FlowGramHTTPNode
from tierline.orchestration.workflows.flowgram.schemas import FlowGramSchema, Json
from tierline.orchestration.workflows.flowgram.values import FlowGramReference, find_references
from tierline.orchestration.workflows.flowgram.variables import GLOBAL_SCOPE, loop_scope_name

MAX_BYTES = 4 << 20
MAX_NODES = 1000
MAX_EDGES = 10_000
MAX_LOOPS = 8  # Inside one another.
MAX_PROBLEMS = 20  # That one error lists.
MAX_ID = 100  # Characters.
_NODE_ID = re.compile(r"[^.\s{}]+")  # A template could not name any other.
_COMMON_NODE_TYPES: dict[str, type[FlowGramNode]] = {
    "llm": actions.FlowGramLLMNode,
    "condition": control.FlowGramConditionNode,
    "loop": control.FlowGramLoopNode,
    "http": FlowGramHTTPNode,
    "variable": control.FlowGramVariableNode,
    "code": actions.FlowGramCodeNode,
    "tool": actions.FlowGramToolNode,
    "knowledge": actions.FlowGramKnowledgeNode,
}
_TOP_LEVEL_NODE_TYPES = {"start": control.FlowGramStartNode, "end": FlowGramNode} | _COMMON_NODE_TYPES
_LOOP_BODY_NODE_TYPES: dict[str, type[FlowGramNode]] = {
    "block-start": FlowGramNode,
    "block-end": FlowGramNode,
    **_COMMON_NODE_TYPES,
    "break": FlowGramNode,
    "continue": FlowGramNode,
}


class FlowGramDocumentError(UsageError):
    """A FlowGram document cannot be read or cannot run. `problems` lists the reasons, which the message joins.

    Example:
        try:
            FlowGram({"nodes": [], "edges": []})
        except FlowGramDocumentError as error:
            print(error.problems)
    """

    def __init__(self, problems: list[str]) -> None:
        self.problems: list[str] = problems[:MAX_PROBLEMS]
        if len(problems) > MAX_PROBLEMS:
            self.problems.append(f"And {len(problems) - MAX_PROBLEMS:,} more.")
        super().__init__("\n".join(self.problems))


@dataclass(frozen=True)
class FlowGramDocument:
    block: FlowGramBlock
    globals: FlowGramSchema
    source: Json  # What is needed to read it again, with a mark in the place of each key.
    keys: dict[str, NodeSecrets]  # By node.

    @property
    def start(self) -> FlowGramNode:
        return next(iter(self.block.nodes.values()))

    def checked(self, inputs: Json) -> Json:
        """The inputs of a run, with their defaults."""
        filled = self.start.outputs.with_defaults(inputs)
        if problems := list(islice(self.start.outputs.problems(filled), MAX_PROBLEMS)):
            raise FlowGramDocumentError([f"Node {self.start.id} (start): {problem}" for problem in problems])
        return filled


def parse_document_json(text: str) -> Any:
    if len(text) > MAX_BYTES:
        raise FlowGramDocumentError([f"The document is larger than {MAX_BYTES >> 20} MiB, which is the limit."])
    try:
        return msgspec.json.decode(text.removeprefix("\ufeff"))
    except (ValueError, RecursionError) as error:
        raise FlowGramDocumentError([f"The document is not JSON ({error}). Export it from the editor again."]) from None


def read_document(raw: Any, hosts: HostAllowlist) -> FlowGramDocument:
    try:
        if not isinstance(raw, Mapping) or not isinstance(raw.get("nodes"), list):
            raise UsageError('The document must be an object with "nodes" and "edges". Export it from the editor.')
        raw = checked_json_value(dict(raw), "The document")
        global_schema = convert_or_raise(
            raw.get("globalVariable") or {}, FlowGramSchema, "The document's globalVariable"
        )
        reader = _FlowGramDocumentReader(hosts, global_schema)
        root = FlowGramNodeEntry("", "", blocks=raw["nodes"], edges=raw.get("edges"))
        block = reader.read_block(root, frozenset({GLOBAL_SCOPE}), 0)
    except UsageError as error:
        raise FlowGramDocumentError([str(error)]) from None
    if reader.problems:
        raise FlowGramDocumentError(list(reader.problems))
    source = {"nodes": root.blocks, "edges": root.edges, "globalVariable": raw.get("globalVariable")}
    return FlowGramDocument(block, global_schema, msgspec.to_builtins(source), reader.keys)


class _FlowGramDocumentReader:
    def __init__(self, hosts: HostAllowlist, global_schema: FlowGramSchema) -> None:
        self.problems: dict[str, None] = {}
        self.keys: dict[str, NodeSecrets] = {}
        self._hosts = hosts
        self._global_schema = global_schema
        self._entries: dict[str, FlowGramNodeEntry] = {}
        self._nodes: dict[str, FlowGramNode] = {}
        self._edge_count = 0

    def read_block(self, owner: FlowGramNodeEntry, outer: frozenset[str], depth: int) -> FlowGramBlock:
        """Read the level inside `owner`, and leave there only what can run. `outer` is what it may refer to."""
        entries = dict[str, FlowGramNodeEntry]()
        edges = list[FlowGramEdge]()
        block = FlowGramBlock()
        self._collect(owner, entries, edges)
        kind = "block-start" if depth else "start"
        if len(starts := [id for id, entry in entries.items() if entry.type == kind]) != 1:
            found = f"{len(starts)} ({', '.join(starts):.200})" if starts else "none"
            self._add_problem(owner.id, f"It needs one {kind} node, and has {found}.")
            return block
        topology = FlowGramTopology(entries, edges, starts[0])
        before = dict[str, frozenset[str]]()
        for id, problem in topology.problems:
            self._add_problem(id, problem)
        for id in topology.order:
            before[id] = outer.union(topology.sources[id], *(before.get(source, ()) for source in topology.sources[id]))
            block.edges[id] = topology.outgoing[id]
            block.in_degree.update(edge.target for edge in topology.outgoing[id])
            if node := self._read_node(entries[id], depth):
                block.nodes[id] = node
                self._check_node(node, block, before[id], depth)
        owner.blocks = [entries[id] for id in topology.order]
        owner.edges = [edge for id in topology.order for edge in topology.outgoing[id]]
        return block

    def _collect(
        self, owner: FlowGramNodeEntry, entries: dict[str, FlowGramNodeEntry], edges: list[FlowGramEdge]
    ) -> None:
        within = f" in {owner.id}" if owner.id else ""
        edges += convert_or_raise(owner.edges or [], list[FlowGramEdge], f"An edge{within}")
        self._edge_count += len(owner.edges or ())
        for number, raw in enumerate(owner.blocks or (), 1):
            name = raw.get("id") if isinstance(raw, dict) else None
            entry = convert_or_raise(raw, FlowGramNodeEntry, f"Node {name or f'number {number}'!s:.100}{within}")
            is_legal = len(entry.id) <= MAX_ID and _NODE_ID.fullmatch(entry.id) and entry.id.isprintable()
            if not is_legal or entry.id == GLOBAL_SCOPE:
                raise UsageError(
                    f"Node {entry.id!r:.110} needs another id, of 1 to {MAX_ID} characters with no dot or space."
                )
            if self._entries.setdefault(entry.id, entry) is not entry:
                raise UsageError(f"Two nodes have the id {entry.id}. Give each its own.")
            if len(self._entries) > MAX_NODES or self._edge_count > MAX_EDGES:
                raise UsageError(f"A document may have {MAX_NODES:,} nodes and {MAX_EDGES:,} edges at most.")
            if entry.type == "group":  # Some versions of the editor keep its members inside it.
                self._collect(entry, entries, edges)
            else:
                entries[entry.id] = entry

    def _read_node(self, entry: FlowGramNodeEntry, depth: int) -> FlowGramNode | None:
        kinds = _LOOP_BODY_NODE_TYPES if depth else _TOP_LEVEL_NODE_TYPES
        data = FlowGramNodeData(entry.id, entry.type, entry.data or {}, self._hosts)
        if entry.type != "loop":
            entry.blocks = entry.edges = None
        try:
            if entry.type not in kinds:
                place = "inside a loop" if depth else "outside a loop"
                raise UsageError(f"No node of this type can run {place}. These can: {', '.join(kinds)}.")
            self._nodes[entry.id] = kinds[entry.type](data)
        except TierlineError as error:
            self._add_problem(entry.id, str(error))
        if data.secrets:
            self.keys[entry.id] = data.secrets
        return self._nodes.get(entry.id)

    def _check_node(self, node: FlowGramNode, block: FlowGramBlock, visible: frozenset[str], depth: int) -> None:
        problems = [*self._check_references(find_references(node.values), visible)]
        match node:
            case control.FlowGramVariableNode():
                problems += self._check_references(node.targets.values(), visible)
            case control.FlowGramConditionNode():
                known = {ELSE_PORT, *node.operators}
                ports = (edge.port for edge in block.edges[node.id] if edge.port not in known)
                problems += [f"An edge leaves it by {port!r:.60}, which is none of its conditions." for port in ports]
            case control.FlowGramLoopNode() if depth == MAX_LOOPS:
                problems.append(f"Loops may be nested {MAX_LOOPS} deep at most.")
            case control.FlowGramLoopNode():
                inside = visible | {loop_scope_name(node.id)}
                body = block.bodies[node.id] = self.read_block(self._entries[node.id], inside, depth + 1)
                if body.edges:
                    problems += self._check_references(find_references(node.loop_outputs), inside.union(body.edges))
        for problem in problems:
            self._add_problem(node.id, problem)

    def _check_references(self, refs: Iterable[FlowGramReference], visible: frozenset[str]) -> Iterator[str]:
        for ref in refs:
            owner = ref.path[0]
            output = ref.path[1] if len(ref.path) > 1 else ""
            if owner not in visible:
                why = "does not come before it" if owner in self._entries else "is no node"
                yield f"It refers to {ref}, but {owner:.100} {why}. Choose another value."
            elif not self._has_output(owner, output):
                yield f"It refers to {ref}, but {owner} has no output {output!r:.60}. Choose another value."

    def _has_output(self, owner: str, output: str) -> bool:
        if owner == GLOBAL_SCOPE:
            return output in self._global_schema.properties
        if owner not in self._entries:
            return output in ("item", "index")
        node = self._nodes.get(owner)
        return node is None or node.has_output(output)  # A broken node has been named already.

    def _add_problem(self, id: str, problem: str) -> None:
        kind = f" ({self._entries[id].type:.40})" if id in self._entries else ""
        self.problems[f"Node {id:.100}{kind}: {problem}" if id else f"The document: {problem}"] = None
