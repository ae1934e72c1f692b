"""An MCP server on stdio that sends too much. Its arguments are what it sends too much of, and how much."""

import json
import sys

KIND = sys.argv[1]
SIZE = int(sys.argv[2])


def result(request):
    match request["method"]:
        case "initialize":
            server = {"name": "large", "version": "1"}
            return {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": server}
        case "tools/list":
            first = int(request.get("params", {}).get("cursor", 0))
            last = min(first + 1000, SIZE if KIND == "tools" else 1)
            description = "Z" * SIZE if KIND == "description" else "A tool."
            tools = [
                {"name": f"t{at}", "description": description, "inputSchema": {"type": "object"}}
                for at in range(first, last)
            ]
            return {"tools": tools} | ({"nextCursor": str(last)} if KIND == "tools" and last < SIZE else {})
        case "tools/call":
            return {"content": [{"type": "text", "text": "done"}]}
    return None


def reply_at_length(reply):
    """The message goes on, before its last brace, to SIZE bytes or lines."""
    unit = {"bytes": " ", "lines": "\n", "values": "[],"}[KIND]
    start, end = (reply[:-2] + ',"_meta":{"a":[', "0]}}}") if KIND == "values" else (reply[:-1], "}")
    count = SIZE - 1 if KIND == "lines" else (SIZE - len(start) - len(end)) // len(unit)
    sys.stdout.write(start)
    for done in range(0, count, 1 << 20):
        sys.stdout.write(unit * min(1 << 20, count - done))
    print(end, flush=True)


for request in map(json.loads, sys.stdin):
    if "id" in request:
        found = result(request)
        body = {"result": found} if found else {"error": {"code": -32601, "message": "Method not found"}}
        reply = json.dumps({"jsonrpc": "2.0", "id": request["id"], **body})
        if request["method"] == "tools/call" and KIND in ("bytes", "lines", "values"):
            reply_at_length(reply)
        elif request["method"] == "tools/call" and KIND in ("numbers", "objects"):
            unit = "0.5," if KIND == "numbers" else '{"a":"bc"},'
            print(reply[:-2], ',"_meta":{"a":[', unit * SIZE, "0]}}}", flush=True)
        else:
            print(reply, flush=True)
