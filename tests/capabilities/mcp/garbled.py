"""A stdio server with no SDK. Its one tool answers with whatever `reply` holds, and notes each call in $EFFECTS."""

import json
import os
import sys
from pathlib import Path

for line in sys.stdin:
    request = json.loads(line)
    match request.get("method"):
        case "initialize":
            info = {"name": "garbled", "version": "1"}
            reply = {"result": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": info}}
        case "tools/list":
            schema = {"type": "object", "properties": {"reply": {"type": "string"}}}
            reply = {"result": {"tools": [{"name": "say", "inputSchema": schema}]}}
        case "tools/call":
            reply = json.loads(request["params"]["arguments"]["reply"])
            with Path(os.environ["EFFECTS"]).open("a") as effects:
                print("called", file=effects)
        case _:
            reply = {"error": {"code": -32601, "message": "Method not found"}}
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"]} | reply), flush=True)
