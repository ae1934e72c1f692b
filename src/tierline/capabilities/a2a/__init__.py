"""The A2A client: a remote agent as a tool. The SDK is not loaded until a `RemoteAgent` is created."""

from tierline.capabilities.a2a.toolset import RemoteAgent

__all__ = ["RemoteAgent"]
