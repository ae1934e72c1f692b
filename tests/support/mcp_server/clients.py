"""Clients of the shop in shop_server.py, and short ways to read what they got."""

import asyncio
import os
import sys

from mcp import Client, StdioServerParameters
from mcp.client.oauth import BearerAuth
from mcp_types import ElicitResult

from tests.support.mcp_server import shop_server
from tierline.foundation.stores import open_store
from tierline.orchestration.session_client import SessionClient

TOKEN = "a-token-for-these-tests"
MODERN, LEGACY = "2026-07-28", "legacy"
DECLINE = ElicitResult(action="decline")


def accept(**content):
    return ElicitResult(action="accept", content=content)


class ScriptedPerson:
    """Gives these answers in turn, and keeps what was asked."""

    def __init__(self, *answers):
        self.answers, self.asked = list(answers), []

    async def __call__(self, context, form):
        self.asked.append(form)
        return self.answers.pop(0)


class MCPShopClient:
    def __init__(self, folder, url=None):
        self.folder, self.url = folder, url

    def client(self, era=MODERN, person=None):
        if self.url:
            return Client(self.url, mode=era, elicitation_callback=person, auth=BearerAuth(TOKEN))
        return over_stdio(sys.executable, shop_server.__file__, mode=era, elicitation_callback=person)

    async def call(self, era, person, tool, **arguments):
        async with self.client(era, person) as client:
            return await client.call_tool(tool, arguments)

    def effects(self, sku):
        file = self.folder / "effects"
        return [line for line in file.read_text().splitlines() if line.startswith(sku)] if file.exists() else []

    def session(self, id):
        return SessionClient(open_store(self.folder / "journal.db"), id)

    async def await_status(self, sku, status):
        """Wait until the session of the call that named this SKU stands so, and return it."""
        store = open_store(self.folder / "journal.db")
        async with asyncio.timeout(30):
            while not (found := [s for s in await store.sessions(100) if sku in s.goal and s.status == status]):
                await asyncio.sleep(0.01)
        return self.session(found[0].session)


def over_stdio(command, *args, **options):
    return Client(StdioServerParameters(command=command, args=list(args), env=dict(os.environ)), **options)


def text(result):
    return result.content[0].text


def outcome(result):
    assert result.is_error == (result.meta["tierline/outcome"] != "ok")
    return result.meta["tierline/outcome"]


async def send(client, tool, sku, asked=None, response=None):
    """One request of the 2026-07-28 protocol, which may answer all that an earlier one `asked`."""
    responses = dict.fromkeys(asked.input_requests, response or accept()) if asked else None
    state = asked.request_state if asked else None
    return await client.session.call_tool(
        tool, {"sku": sku}, input_responses=responses, request_state=state, allow_input_required=True
    )
