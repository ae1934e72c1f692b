"""Reads a document, or refuses it with each node that is wrong and why. What it keeps of one holds no key."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import msgspec

from tierline.capabilities.web.hosts import Hosts
from tierline.core.errors import TierlineError, UsageError
from tierline.core.values import storable
from tierline.orchestration.flowgram import actions, logic
from tierline.orchestration.flowgram.block import Block, Edge, Entry, Wiring
from tierline.orchestration.flowgram.conditions import ELSE
from tierline.orchestration.flowgram.http import Http
from tierline.orchestration.flowgram.node import Draft, Keys, Node, converted
from tierline.orchestration.flowgram.schemas import Json, Schema
from tierline.orchestration.flowgram.values import Ref, refs_in
from tierline.orchestration.flowgram.variables import GLOBAL, locals_of

MAX_BYTES = 4 << 20
MAX_NODES = 1000
MAX_EDGES = 10_000
MAX_LOOPS = 8  # Inside one another.
MAX_PROBLEMS = 20  # That are told at once.
MAX_ID = 100  # Characters.
_ID = re.compile(r"[^.\s{}]+")  # A template could not name any other.
_ANYWHERE: dict[str, type[Node]] = {
    "llm": actions.Llm,
    "condition": logic.Condition,
    "loop": logic.Loop,
    "http": Http,
    "variable": logic.Variable,
    "code": actions.Code,
    "tool": actions.Call,
    "knowledge": actions.Search,
}
_OUTSIDE = {"start": logic.Start, "end": logic.End} | _ANYWHERE
_INSIDE = {"block-start": logic.BlockStart, "block-end": logic.BlockEnd} | _ANYWHERE
_INSIDE |= {"break": logic.Break, "continue": logic.Continue}


class DocumentError(UsageError):
    def __init__(self, problems: list[str]) -> None:
        more = len(problems) - MAX_PROBLEMS
        self.problems = problems[:MAX_PROBLEMS] + [f"And {more:,} more."] * (more > 0)
        super().__init__("\n".join(self.problems))


@dataclass(frozen=True)
class Document:
    block: Block
    globals: Schema
    source: Json  # What is needed to read it again, with a mark in the place of each key.
    keys: dict[str, Keys]  # By node.

    @property
    def start(self) -> Node:
        return next(iter(self.block.nodes.values()))

    def checked(self, inputs: Json) -> Json:
        """The inputs of a run, with their defaults."""
        filled = self.start.outputs.filled(inputs)
        if problems := list(islice(self.start.outputs.problems(filled), MAX_PROBLEMS)):
            raise DocumentError([f"Node {self.start.id} (start): {problem}" for problem in problems])
        return filled


def parse(text: str) -> Any:
    if len(text) > MAX_BYTES:
        raise DocumentError([f"The document is larger than {MAX_BYTES >> 20} MiB, which is the limit."])
    try:
        return msgspec.json.decode(text.removeprefix("\ufeff"))
    except (ValueError, RecursionError) as error:
        raise DocumentError([f"The document is not JSON ({error}). Export it from the editor again."]) from None


def read_document(raw: Any, hosts: Hosts) -> Document:
    try:
        if not isinstance(raw, Mapping) or not isinstance(raw.get("nodes"), list):
            raise UsageError('The document must be an object with "nodes" and "edges". Export it from the editor.')
        raw = storable(dict(raw), "The document")
        shared = converted(raw.get("globalVariable") or {}, Schema, "The document's globalVariable")
        reader, root = _Reader(hosts, shared), Entry("", "", None, raw["nodes"], raw.get("edges"))
        block = reader.block(root, frozenset({GLOBAL}), 0)
    except UsageError as error:
        raise DocumentError([str(error)]) from None
    if reader.problems:
        raise DocumentError(list(reader.problems))
    source = {"nodes": root.blocks, "edges": root.edges, "globalVariable": raw.get("globalVariable")}
    return Document(block, shared, msgspec.to_builtins(source), reader.keys)


class _Reader:
    def __init__(self, hosts: Hosts, shared: Schema) -> None:
        self.problems: dict[str, None] = {}
        self.keys: dict[str, Keys] = {}
        self._hosts, self._shared = hosts, shared
        self._entries: dict[str, Entry] = {}
        self._nodes: dict[str, Node] = {}
        self._edges = 0

    def block(self, owner: Entry, outer: frozenset[str], depth: int) -> Block:
        """Read the level inside `owner`, and leave there only what can run. `outer` is what it may refer to."""
        entries, edges, block = dict[str, Entry](), list[Edge](), Block()
        self._gather(owner, entries, edges)
        kind = "block-start" if depth else "start"
        if len(firsts := [id for id, entry in entries.items() if entry.type == kind]) != 1:
            found = f"{len(firsts)} ({', '.join(firsts):.200})" if firsts else "none"
            self._note(owner.id, f"It needs one {kind} node, and has {found}.")
            return block
        wiring, before = Wiring(entries, edges, firsts[0]), dict[str, frozenset[str]]()
        for id, problem in wiring.problems:
            self._note(id, problem)
        for id in wiring.order:
            before[id] = outer.union(wiring.sources[id], *(before.get(source, ()) for source in wiring.sources[id]))
            block.edges[id] = wiring.leaving[id]
            block.awaited.update(edge.target for edge in wiring.leaving[id])
            if node := self._node(entries[id], depth):
                block.nodes[id] = node
                self._check(node, block, before[id], depth)
        owner.blocks = [entries[id] for id in wiring.order]
        owner.edges = [edge for id in wiring.order for edge in wiring.leaving[id]]
        return block

    def _gather(self, owner: Entry, entries: dict[str, Entry], edges: list[Edge]) -> None:
        within = f" in {owner.id}" if owner.id else ""
        edges += converted(owner.edges or [], list[Edge], f"An edge{within}")
        self._edges += len(owner.edges or ())
        for number, raw in enumerate(owner.blocks or (), 1):
            name = raw.get("id") if isinstance(raw, dict) else None
            entry = converted(raw, Entry, f"Node {name or f'number {number}'!s:.100}{within}")
            if (
                not (len(entry.id) <= MAX_ID and _ID.fullmatch(entry.id) and entry.id.isprintable())
                or entry.id == GLOBAL
            ):
                raise UsageError(
                    f"Node {entry.id!r:.110} needs another id, of 1 to {MAX_ID} characters with no dot or space."
                )
            if self._entries.setdefault(entry.id, entry) is not entry:
                raise UsageError(f"Two nodes have the id {entry.id}. Give each its own.")
            if len(self._entries) > MAX_NODES or self._edges > MAX_EDGES:
                raise UsageError(f"A document may have {MAX_NODES:,} nodes and {MAX_EDGES:,} edges at most.")
            if entry.type == "group":  # Some versions of the editor keep its members inside it.
                self._gather(entry, entries, edges)
            else:
                entries[entry.id] = entry

    def _node(self, entry: Entry, depth: int) -> Node | None:
        kinds, draft = _INSIDE if depth else _OUTSIDE, Draft(entry.id, entry.data or {}, self._hosts)
        if entry.type != "loop":
            entry.blocks = entry.edges = None
        try:
            if entry.type not in kinds:
                place = "inside a loop" if depth else "outside a loop"
                raise UsageError(f"No node of this type can run {place}. These can: {', '.join(kinds)}.")
            self._nodes[entry.id] = kinds[entry.type](draft)
        except TierlineError as error:
            self._note(entry.id, str(error))
        self.keys |= {entry.id: draft.keys} if draft.keys else {}
        return self._nodes.get(entry.id)

    def _check(self, node: Node, block: Block, seen: frozenset[str], depth: int) -> None:
        problems = [*self._stale(refs_in(node.values), seen)]
        match node:
            case logic.Variable():
                problems += self._stale(iter(node.targets.values()), seen)
            case logic.Condition():
                known = {ELSE, *node.operators}
                ports = (edge.port for edge in block.edges[node.id] if edge.port not in known)
                problems += [f"An edge leaves it by {port!r:.60}, which is none of its conditions." for port in ports]
            case logic.Loop() if depth == MAX_LOOPS:
                problems.append(f"Loops may be nested {MAX_LOOPS} deep at most.")
            case logic.Loop():
                inside = seen | {locals_of(node.id)}
                body = block.bodies[node.id] = self.block(self._entries[node.id], inside, depth + 1)
                problems += self._stale(refs_in(node.collected), inside.union(body.edges)) if body.edges else ()
        for problem in problems:
            self._note(node.id, problem)

    def _stale(self, refs: Iterator[Ref], seen: frozenset[str]) -> Iterator[str]:
        for ref in refs:
            owner, output, *_ = *ref.path, ""
            if owner not in seen:
                why = "does not come before it" if owner in self._entries else "is no node"
                yield f"It refers to {ref}, but {owner:.100} {why}. Choose another value."
            elif not self._offers(owner, output):
                yield f"It refers to {ref}, but {owner} has no output {output!r:.60}. Choose another value."

    def _offers(self, owner: str, output: str) -> bool:
        if owner == GLOBAL:
            return output in self._shared.properties
        if owner not in self._entries:
            return output in ("item", "index")
        return owner not in self._nodes or self._nodes[owner].offers(output)  # A broken node has been named already.

    def _note(self, id: str, problem: str) -> None:
        kind = f" ({self._entries[id].type:.40})" if id in self._entries else ""
        self.problems[f"Node {id:.100}{kind}: {problem}" if id else f"The document: {problem}"] = None
