"""Blocks: the nodes and edges of one level of a document. A block has no cycle, and every node leads to an end."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from typing import Any

import msgspec

from tierline.orchestration.workflows.flowgram.nodes.base import FlowGramNode

TERMINAL_NODE_TYPES = ("end", "block-end", "break", "continue")


class FlowGramEdge(msgspec.Struct, frozen=True, omit_defaults=True):
    source: str = msgspec.field(name="sourceNodeID")
    target: str = msgspec.field(name="targetNodeID")
    port: str | None = msgspec.field(name="sourcePortID", default=None)


class FlowGramNodeEntry(msgspec.Struct, omit_defaults=True):
    """A node as a document has it, without what only places it on the canvas."""

    id: str
    type: str
    data: dict[str, Any] | None = None
    blocks: list[Any] | None = None
    edges: list[Any] | None = None


@dataclass
class FlowGramBlock:
    nodes: dict[str, FlowGramNode] = field(default_factory=dict)  # Each after all that lead to it.
    edges: dict[str, list[FlowGramEdge]] = field(default_factory=dict)  # By their source.
    in_degree: Counter[str] = field(default_factory=Counter)  # How many lead to each node.
    bodies: dict[str, "FlowGramBlock"] = field(default_factory=dict)  # By their loop.


class FlowGramTopology:
    """Works out which entries a run can reach, and in what order. The others are ignored, as comments are."""

    def __init__(self, entries: dict[str, FlowGramNodeEntry], edges: list[FlowGramEdge], first: str) -> None:
        self.problems: list[tuple[str, str]] = []
        self.outgoing: dict[str, list[FlowGramEdge]] = defaultdict(list)
        self.sources: dict[str, list[str]] = defaultdict(list)
        for edge in dict.fromkeys(edges):
            if edge.source in entries and edge.target in entries:
                self.outgoing[edge.source].append(edge)
                self.sources[edge.target].append(edge.source)
            else:
                here, absent = (edge.source, edge.target) if edge.source in entries else (edge.target, edge.source)
                self.problems.append((here, f"An edge joins it to {absent!r:.60}, which is no node of its level."))
        reached = self._reachable_from(first)
        for id, entry in entries.items():
            if id in reached and bool(self.outgoing[id]) == (entry.type in TERMINAL_NODE_TYPES):
                what = "No edge may leave it. Remove that." if self.outgoing[id] else "No edge leaves it. Add one."
                self.problems.append((id, what))
            elif id not in reached and (fed := [edge.target for edge in self.outgoing[id] if edge.target in reached]):
                self.problems.append((id, f"No run can reach it, and {fed[0]} waits for it. Join it up, or remove it."))
        self.order = self._topological_order([id for id in entries if id in reached], reached)

    def _reachable_from(self, first: str) -> set[str]:
        reached = {first}
        waiting = [first]
        while waiting:
            more = {edge.target for edge in self.outgoing[waiting.pop()]} - reached
            reached |= more
            waiting += more
        return reached

    def _topological_order(self, ids: list[str], reached: set[str]) -> list[str]:
        graph = {id: [source for source in self.sources[id] if source in reached] for id in ids}
        try:
            return list(TopologicalSorter(graph).static_order())
        except CycleError as error:
            cycle = error.args[1]
            self.problems.append((cycle[0], f"It is on a cycle ({' > '.join(cycle):.300}). Use a loop node."))
            return []
