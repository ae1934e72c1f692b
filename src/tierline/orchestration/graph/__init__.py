"""A workflow given as nodes and edges over a typed state."""

from tierline.orchestration.graph.graph import Graph

__all__ = ["Graph"]
