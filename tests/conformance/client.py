"""What the suite's client scenarios run: an agent whose scripted model calls every tool of one `MCP` server.

Importing the SDK takes longer than a scenario does. So this starts once, and forks for each scenario that
`client_launcher.py` sends it.
"""

import asyncio
import importlib
import json
import os
import socketserver
import sys
import time
import webbrowser
from pathlib import Path

import httpx2
import jwt
from mcp.client.oauth import BrowserAuth

from tierline import MCP, Agent, Answer, drive
from tierline.testing import Scripted, call

SAMPLES = {"string": "text", "number": 2, "integer": 2, "boolean": True, "array": [], "object": {}}
METADATA_URL = "https://conformance-test.local/client-metadata.json"  # A client's id, which nothing fetches.


class Browser(webbrowser.BaseBrowser):
    """A person who is signed in, and consents."""

    def open(self, url, new=0, autoraise=True):
        return httpx2.get(url, follow_redirects=True, trust_env=False).is_success


def oauth(scenario, url, given):
    """The least that a user would have to set."""
    if scenario == "auth/basic-cimd":
        return BrowserAuth("Tierline", client_metadata_url=METADATA_URL)
    if scenario == "auth/pre-registration":
        return {name: given[name] for name in ("client_id", "client_secret")}
    if not scenario.startswith("auth/client-credentials"):
        return scenario.startswith("auth/")

    async def sign(audience):
        now, id = int(time.time()), given["client_id"]
        claims = {"iss": id, "sub": id, "aud": audience, "iat": now, "exp": now + 300, "jti": os.urandom(8).hex()}
        return jwt.encode(claims, given["private_key_pem"], given["signing_algorithm"])

    metadata = httpx2.get(url.replace("/mcp", "/.well-known/oauth-protected-resource/mcp"), trust_env=False).json()
    proof = {"client_secret": given["client_secret"]} if "client_secret" in given else {"assertion_provider": sign}
    return {"issuer": metadata["authorization_servers"][0], "client_id": given["client_id"], **proof}


def calls(tools, given):
    """The calls that the scenario names, or else one of each tool."""
    if "toolCalls" in given:
        return [call(one["name"], **one["arguments"]) for one in given["toolCalls"]]
    schemas = {tool.name: tool.parameters for tool in tools}
    if "json_schema_echo" in schemas:
        return [call("json_schema_echo", schema=schemas["json_schema_2020_12_tool"])]
    return [call(name, **sample(schema)) for name, schema in schemas.items()]


def sample(schema):
    return {name: SAMPLES.get(schema["properties"][name].get("type"), {}) for name in schema.get("required", ())}


async def run_scenario(scenario, url, given):
    server = MCP(url, oauth=oauth(scenario, url, given))
    model = Scripted(lambda messages: (len(messages) == 1 and calls(model.requests[-1].tools, given)) or "Done.")
    session = Agent(model, tools=[server], store=":memory:").session()
    result = await drive(session, "Call the tools.", on_question=lambda question: Answer(approve=True))
    await server.close()
    for message in model.requests[-1].messages[2:]:
        print(message.text)
    print(result.status, result.error or "")


def only_loopback(event, arguments):
    """Some scenarios name other sites, which a client that conforms does not contact. One that does not, cannot."""
    if event == "socket.getaddrinfo" and arguments[0] not in ("localhost", b"localhost", "127.0.0.1", b"127.0.0.1"):
        raise PermissionError(f"The client tried to reach {arguments[0]!r}.")


class Scenario(socketserver.StreamRequestHandler):
    def handle(self):
        scenario, url, given = json.loads(self.rfile.readline())
        os.environ["XDG_DATA_HOME"] = str(Path.cwd() / str(os.getpid()))  # No scenario gets the tokens of another.
        for stream in (sys.stdout, sys.stderr):
            os.dup2(self.connection.fileno(), stream.fileno())
        asyncio.run(run_scenario(scenario, url, json.loads(given)))
        sys.stdout.flush()


class Scenarios(socketserver.ForkingMixIn, socketserver.UnixStreamServer):
    max_children = 3
    request_queue_size = 128  # The suite starts all its scenarios at once.


if __name__ == "__main__":
    for module in ("tierline.capabilities.mcp.connections.pool", "jsonschema", "httpcore2"):  # So that no fork has to.
        importlib.import_module(module)
    # The mock servers have no TLS, and each HTTP client would spend a tenth of a second loading certificates.
    os.environ.pop("SSL_CERT_FILE", None)
    os.environ["SSL_CERT_DIR"] = str(Path.cwd())
    sys.addaudithook(only_loopback)
    webbrowser.register("consenting", None, Browser(), preferred=True)
    with Scenarios("client.sock", Scenario) as scenarios:
        print("ready", flush=True)
        scenarios.serve_forever()
