"""Connections to MCP servers: opening, pooling and routing them. Keep this file free of imports of the SDK."""
