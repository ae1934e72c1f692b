"""A server with no SDK, which sends exactly the bytes that a test gives it: python raw_server.py SETUP.

SETUP is JSON. Under a method's name it has the result, and under "first" what becomes of a first request that is not
`initialize`. The tool `say` answers with its argument `reply`, in which ID stands for the request's id.
With "unterminated", a call's reply has no newline, and the server then does as that says: "stay" or "exit".
"""

import json
import os
import sys
import time
from pathlib import Path

SAY = {"name": "say", "inputSchema": {"type": "object", "properties": {"reply": {"type": "string"}}}}
INFO = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": {"name": "loose", "version": "1"}}


def filled(template, request):
    """The bytes are written in Latin-1, so that any of them can be."""
    return template.replace("ID", json.dumps(request["id"])).encode("latin-1")


def answer(setup, request):
    method = request["method"]
    params = request.get("params") or {}
    if "effects" in setup and method == "tools/call":
        with Path(setup["effects"]).open("a") as effects:
            print("called", file=effects)
    if "reply" in (arguments := params.get("arguments") or {}):
        return filled(arguments["reply"], request)
    results = {
        "initialize": INFO | {"instructions": setup.get("instructions")},
        "tools/list": {"tools": [SAY]},
        "tools/call": {"content": [{"type": "text", "text": json.dumps(arguments) if arguments else str(os.getpid())}]},
    } | setup
    key = f"{method} {params['cursor']}" if "cursor" in params else method
    reply = {"result": results[key]} if key in results else {"error": {"code": -32601, "message": "Method not found"}}
    return json.dumps(setup.get("envelope", {"jsonrpc": "2.0"}) | {"id": request["id"]} | reply).encode()


def serve(setup):
    ready = False
    for line in sys.stdin:
        request = json.loads(line)
        ready = ready or request.get("method") == "initialize"
        first = None if ready else setup.get("first")
        if first == "exit":
            sys.exit("Expected initialize.")
        if first == "hang":
            time.sleep(600)
        if "id" in request and "method" in request and first != "ignore":
            unterminated = request["method"] == "tools/call" and setup.get("unterminated")
            reply = filled(first, request) if first else answer(setup, request)
            sys.stdout.buffer.write(reply if unterminated else reply + b"\n")
            sys.stdout.flush()
            if unterminated == "exit":
                return


if __name__ == "__main__":
    serve(json.loads(sys.argv[1]))
