"""The MCP client: servers as toolsets. The SDK is not loaded until the first connection."""

from tierline.capabilities.mcp.toolset import MCP

__all__ = ["MCP"]
