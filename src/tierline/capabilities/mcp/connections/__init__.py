"""Connections to MCP servers, their pool, and the calls on them. Keep this file free of imports of the SDK."""
