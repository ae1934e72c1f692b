"""The MCP client's transports: stdio, streamable HTTP and legacy SSE."""
