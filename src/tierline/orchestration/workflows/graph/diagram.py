"""Draws a graph as JSON or as Mermaid text. In Mermaid a name is always quoted, so no keyword can break it."""

import re
from collections.abc import Iterator
from typing import Any

from tierline.orchestration.workflows.graph.edges import END, START, GraphEdge

# The nodes, each with its own outline if it is a graph; and the edges.
GraphOutline = tuple[dict[str, Any], list[GraphEdge]]


def to_chart_json(name: str, outline: GraphOutline) -> dict[str, Any]:
    nodes, edges = outline
    edge_list = [
        {
            "sources": edge.sources,
            "targets": [{"node": to, "label": None if key == to else str(key)} for key, to in edge.targets.items()],
            "routed": edge.router is not None,
        }
        for edge in edges
    ]
    node_list = [{"name": key, "graph": inner and to_chart_json(key, inner)} for key, inner in nodes.items()]
    return {"name": name, "nodes": node_list, "edges": edge_list}


def to_mermaid(outline: GraphOutline) -> str:
    return "\n".join(["flowchart TD", *_mermaid_lines(outline, "n", "    ")])


def _mermaid_lines(outline: GraphOutline, prefix: str, indent: str) -> Iterator[str]:
    nodes, edges = outline
    ids = {name: f"{prefix}{number}" for number, name in enumerate([START, *nodes, END])}
    for name, id in ids.items():
        if inner := nodes.get(name):
            yield f'{indent}subgraph {id}["{name}"]'
            yield from _mermaid_lines(inner, f"{id}_", f"{indent}    ")
            yield f"{indent}end"
        else:
            yield f'{indent}{id}["{name}"]' if name in nodes else f'{indent}{id}(["{name}"])'
    for edge in edges:
        arrow = _arrow(edge)
        for label, target in edge.targets.items():
            text = "" if label == target else f'|"{_escape_label(str(label))}"|'
            yield f"{indent}{' & '.join(ids[source] for source in edge.sources)} {arrow}{text} {ids[target]}"


def _arrow(edge: GraphEdge) -> str:
    if edge.router:
        return "-.->"
    return "==>" if len(edge.sources) > 1 else "-->"


def _escape_label(label: str) -> str:
    return re.sub(r"[^\w ]", lambda found: f"#{ord(found[0])};", label) or " "
