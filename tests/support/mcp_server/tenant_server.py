"""Serves over MCP for the tenant that is its argument. The servers of all tenants share a name, a token and a store."""

import sys

from tests.support.mcp_server.mail_server import inbox, save
from tierline import Agent, Context, Policy, serve_mcp, tool
from tierline.testing import Scripted


@tool(effect="read")
def whose(ctx: Context, sku: str = "") -> str:
    return str(ctx.tenant)


@tool
def order(ctx: Context, sku: str) -> str:
    return f"Ordered for {ctx.tenant}."


if __name__ == "__main__":
    private = Agent(Scripted("Hello."), name="private", tenants=["north"])
    tools = [whose, order, inbox, save, private]
    serve_mcp(tools, port=0, policy=Policy(ask=["order"]), store="journal.db", tenant=sys.argv[1] or None)
