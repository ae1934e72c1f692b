"""Lenient reading of what MCP servers send: JSON-RPC messages, results, content and schemas."""
