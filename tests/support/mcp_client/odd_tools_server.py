"""A noisy stdio server with no SDK, which lists what no SDK would: python odd_tools_server.py NAME."""

import json
import sys

NAME = sys.argv[1]
PERSON = {"type": "object", "properties": {"boss": {"$ref": "#/definitions/Person"}}}
TOOLS = [
    *({"name": name} for name in ("create_issue", "gmail.send", "a.b", "a_b", "n" * 67)),
    {"name": "none", "inputSchema": None},
    {"name": "broken", "inputSchema": {"type": "object", "properties": 5}},
    {"name": "open", "inputSchema": {"type": "object"}, "annotations": {"openWorldHint": True}},
    {
        "name": "refs",
        "inputSchema": {
            "$schema": "http://json-schema.org/draft-07/schema#",
            "definitions": {"Person": PERSON},
            "properties": {
                "who": {"$ref": "#/definitions/Person"},
                "count": {"type": "integer"},
                "same": {"$ref": "#/properties/count"},
                "lost": {"$ref": "#/$defs/Gone"},
                "tags": {"type": "array"},
            },
        },
    },
]

for line in sys.stdin:
    request = json.loads(line)
    params = request.get("params") or {}
    match request.get("method"):
        case "initialize":
            info = {"name": NAME, "version": "1"}
            reply = {"result": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": info}}
        case "tools/list":
            at = int(params.get("cursor", 0))
            reply = {"result": {"tools": TOOLS[at : at + 2]} | ({"nextCursor": str(at + 2)} if TOOLS[at + 2 :] else {})}
        case "tools/call":
            reply = {"result": {"content": [{"type": "text", "text": f"{NAME} ran {params['name']}"}]}}
        case _:
            reply = {"error": {"code": -32601, "message": "Method not found"}}
    print("Debug: working", flush=True)
    print("noise " * 50_000, file=sys.stderr)
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"]} | reply), flush=True)
