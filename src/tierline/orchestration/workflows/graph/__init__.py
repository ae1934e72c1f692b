"""A workflow given as nodes and edges over a typed state."""

from tierline.orchestration.workflows.graph.graph import Graph

__all__ = ["Graph"]
