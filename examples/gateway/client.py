"""Somebody else's agent: a plain MCP client that reaches the help desk only through `tierline mcp --gateway`."""

import argparse
import asyncio
import os
import shlex
import sys
import tempfile
from pathlib import Path
from typing import Any

from mcp import Client, StdioServerParameters
from mcp_types import ElicitResult, Implementation

CALLS = [
    ("tickets__list_tickets", {}),
    ("tickets__close_ticket", {"ticket": "T-1"}),
    ("tickets__delete_all_tickets", {}),
    ("tickets__list_tickets", {}),
]


async def person(context: object, form: Any) -> ElicitResult:
    print(f"? {form.message}\n  [y]es or [n]o: ", end="", flush=True)
    said = await asyncio.to_thread(sys.stdin.readline)
    return (
        ElicitResult(action="accept", content={})
        if said.strip().lower() in ("y", "yes")
        else ElicitResult(action="decline")
    )


async def main(state: Path) -> None:
    store = ["--store", str(state / "gateway.db")]
    gateway = StdioServerParameters(
        command=sys.executable,
        args=["-m", "tierline", "mcp", "--gateway", "--config", str(Path(__file__).with_name("tierline.toml")), *store],
        env={**os.environ, "TICKETS_PYTHON": sys.executable, "TICKETS_FILE": str(state / "tickets.json")},
    )
    me = Implementation(name="help-desk-agent", version="1")
    async with Client(gateway, client_info=me, elicitation_callback=person) as client:
        print("Tools:", ", ".join(tool.name for tool in (await client.list_tools()).tools))
        for tool, arguments in CALLS:
            print(f"\n→ {tool} {arguments}")
            result = await client.call_tool(tool, arguments)
            print(f"{result.meta['tierline/outcome']}: {result.content[0].text}")
            print(f"  {shlex.join(['tierline', 'log', result.meta['tierline/session'], *store])}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--state", metavar="FOLDER", type=Path, help="for the tickets and the journal; by default a new one"
    )
    folder = (parser.parse_args().state or Path(tempfile.mkdtemp(prefix="tierline-gateway-"))).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    asyncio.run(main(folder))
