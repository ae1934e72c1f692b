"""What a tool or a toolset needs when it has schemas of its own, and is no plain function."""

from tierline.capabilities.function_tools import to_tool
from tierline.capabilities.langchain_tools import from_langchain
from tierline.core.messages import ToolSpec
from tierline.core.tools import BoundCall, Effect, Elicitation, Tool, ToolLike, Toolset, WithFiles

__all__ = [
    "BoundCall",
    "Effect",
    "Elicitation",
    "Tool",
    "ToolLike",
    "ToolSpec",
    "Toolset",
    "WithFiles",
    "from_langchain",
    "to_tool",
]
