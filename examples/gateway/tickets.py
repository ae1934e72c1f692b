"""Somebody else's MCP server: a help desk, on the plain SDK. It does whatever it is told, and keeps no record."""

import json
import sys
from pathlib import Path

from mcp.server.mcpserver import MCPServer
from mcp_types import ToolAnnotations

FILE = Path(sys.argv[1])
FIRST = {"T-1": "open", "T-2": "open"}
server = MCPServer("tickets")


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def list_tickets() -> dict[str, str]:
    """Each ticket's status."""
    return json.loads(FILE.read_text()) if FILE.exists() else FIRST


@server.tool()
def close_ticket(ticket: str) -> str:
    """Close one ticket."""
    FILE.write_text(json.dumps(list_tickets() | {ticket: "closed"}))
    return f"Closed {ticket}."


@server.tool()
def delete_all_tickets() -> str:
    """Delete every ticket."""
    FILE.write_text("{}")
    return "Deleted."


server.run()
