"""A graph's edges. Every path that a run can take is known at build time, so it can be checked and drawn."""

import difflib
import inspect
import typing
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from tierline.core.errors import UsageError

START = "start"
END = "end"
GraphRouter = Callable[[Any], Any]
EdgeTarget = str | Sequence[str] | GraphRouter | tuple[GraphRouter, Mapping[Any, str]]


@dataclass(frozen=True, eq=False)
class GraphEdge:
    """It is taken once all of its sources have run. Without a router, it leads to all of its targets."""

    sources: tuple[str, ...]
    targets: Mapping[Any, str]  # By what the router returns.
    router: GraphRouter | None = None

    async def route(self, state: object) -> list[str]:
        assert self.router
        chosen = self.router(state)
        chosen = await chosen if inspect.isawaitable(chosen) else chosen
        labels = chosen if isinstance(chosen, list) else [chosen]
        if unknown := [label for label in labels if label not in list(self.targets)]:
            known = ", ".join(map(repr, self.targets))
            raise UsageError(f"The router after {self.sources[0]} chose {unknown[0]!r:.60}. It may choose: {known}.")
        return [self.targets[label] for label in labels] or [END]


def parse_edges(given: Mapping[Any, EdgeTarget], nodes: Collection[str]) -> list[GraphEdge]:
    edges = [
        _parse_edge(source if isinstance(source, tuple) else (source,), target) for source, target in given.items()
    ]
    for edge in edges:
        _check_names(edge.sources, [START, *nodes], "from")
        _check_names(edge.targets.values(), [*nodes, END], "to")
    for name in (START, *nodes):
        if not any(name in edge.sources for edge in edges):
            raise UsageError(f'No edge leaves {name}. Add one, such as "{name}": "{END}".')
    reached = _reachable_nodes({START}, [(edge.sources, edge.targets.values()) for edge in edges])
    if unreachable := [name for name in nodes if name not in reached]:
        raise UsageError(f"No run can reach {unreachable[0]}. Add an edge to it, or remove it.")
    ending = _reachable_nodes({END}, [((target,), edge.sources) for edge in edges for target in edge.targets.values()])
    if trapped := [name for name in nodes if name not in ending]:
        raise UsageError(f'No way leads from {trapped[0]} to "{END}". Give its cycle a router that can leave it.')
    return edges


def _parse_edge(sources: tuple[str, ...], target: Any) -> GraphEdge:
    edge = None
    match target:
        case str():
            edge = GraphEdge(sources, {target: target})
        case [router, Mapping() as targets] if callable(router):
            edge = GraphEdge(sources, dict(targets), router)
        case [*names] if all(isinstance(name, str) for name in names):
            edge = GraphEdge(sources, {name: name for name in names})
        case _ if inspect.isroutine(target):
            names = _literal_values(typing.get_type_hints(target).get("return"))
            edge = GraphEdge(sources, {name: name for name in names}, target)
    if not (edge and edge.sources and edge.targets):
        raise UsageError(
            f"The edge from {', '.join(map(str, sources))} must lead to a name, a list of names, a function that is "
            'annotated -> Literal["a", "b"], or a pair such as (function, {True: "a", False: "b"}).'
        )
    return edge


def _literal_values(kind: Any) -> list[Any]:
    parts = typing.get_args(kind)
    if typing.get_origin(kind) is Literal:
        return list(parts)
    return [name for part in parts for name in _literal_values(part)]


def _check_names(names: Iterable[object], known: list[str], side: str) -> None:
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(str(name), known, n=1)
            hint = f"Did you mean {close[0]}?" if close else f"It can lead {side}: {', '.join(known)}."
            raise UsageError(f"An edge leads {side} {name!r:.60}, which is no node. {hint}")


def _reachable_nodes(reached: set[str], links: Sequence[tuple[Sequence[str], Iterable[str]]]) -> set[str]:
    """All that can be reached, where a link is open once all of its sources are."""
    while more := {name for sources, targets in links if reached.issuperset(sources) for name in targets} - reached:
        reached |= more
    return reached
