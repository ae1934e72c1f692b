"""An agent that speaks A2A, as a tool. Importing this loads no SDK: that waits until one is made."""

from tierline.capabilities.a2a.toolset import RemoteAgent

__all__ = ["RemoteAgent"]
