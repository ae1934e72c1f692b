"""The command that the suite starts for a client scenario. It has `client.py` run it, and prints the output."""

import json
import os
import socket
import sys

scenario = [os.environ["MCP_CONFORMANCE_SCENARIO"], sys.argv[-1], os.environ.get("MCP_CONFORMANCE_CONTEXT", "{}")]
with socket.socket(socket.AF_UNIX) as connection:
    connection.connect("client.sock")
    connection.sendall(f"{json.dumps(scenario)}\n".encode())
    sys.stdout.buffer.writelines(connection.makefile("rb"))
