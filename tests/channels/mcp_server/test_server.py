"""The official SDK's client, against servers in processes of their own."""

import asyncio
import base64
import json
import shutil
import socket
import stat
import subprocess
import sys
from pathlib import Path
from uuid import uuid4

import httpx2
import pytest
from mcp import Client, MCPError
from mcp_types import ElicitResult, ErrorData

from tests.support import long_runs
from tests.support.installed_command import TIERLINE, tierline, using
from tests.support.mcp_http_process import serving
from tests.support.mcp_server import shop_server
from tests.support.mcp_server.clients import (
    DECLINE,
    LEGACY,
    MODERN,
    TOKEN,
    MCPShopClient,
    ScriptedPerson,
    accept,
    outcome,
    over_stdio,
    send,
    text,
)
from tests.support.shop import until
from tierline import Handoff, serve_mcp
from tierline.channels.mcp_server.server import load_sealing_key
from tierline.foundation.stores import open_store
from tierline.foundation.system.dirs import user_data_dir
from tierline.orchestration.session_client import SessionClient
from tierline.testing import StrictProvider, call

pytestmark = pytest.mark.slow

both_eras = pytest.mark.parametrize("era", [MODERN, LEGACY])


@pytest.fixture(scope="module")
def web(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    env = {"XDG_DATA_HOME": str(folder), "TIERLINE_TOKEN": TOKEN}
    with serving(sys.executable, shop_server.__file__, "0", cwd=folder, env=env) as server:
        yield MCPShopClient(folder, server.url)


@pytest.fixture
def sku():
    return uuid4().hex[:8]


@both_eras
async def test_tools_keep_their_schemas_and_their_effects_become_annotations(web, era):
    async with web.client(era) as client:
        tools = {tool.name: tool for tool in (await client.list_tools()).tools}

    assert tools["order"].input_schema == shop_server.order.as_tool().spec.parameters
    assert (tools["buyer"].description, list(tools["buyer"].input_schema["properties"])) == ("Buys.", ["task"])
    assert {
        name: [hint for hint, on in tools[name].annotations.model_dump().items() if on]
        for name in ("stock", "wipe", "order", "buyer", "branch")
    } == {
        "stock": ["read_only_hint", "idempotent_hint"],
        "wipe": ["destructive_hint", "idempotent_hint"],
        "order": ["destructive_hint", "open_world_hint"],
        "buyer": ["destructive_hint"],
        "branch": ["read_only_hint", "idempotent_hint"],
    }


@both_eras
async def test_a_result_goes_out_whole_with_its_structure_and_its_files(web, era):
    async with web.client(era) as client:
        stock = await client.call_tool("stock", {"sku": "A-17"})
        words, image, pdf = (await client.call_tool("catalogue", {"length": 100_000})).content
        branch = await client.call_tool("branch")

    assert stock.structured_content == json.loads(text(stock)) == {"sku": "A-17", "units": 7}
    assert (len(words.text), text(branch)) == (100_000, "Leeds")
    assert (image.mime_type, base64.b64decode(image.data)) == ("image/png", shop_server.PNG)
    assert (pdf.resource.mime_type, base64.b64decode(pdf.resource.blob)) == ("application/pdf", shop_server.PDF)


@pytest.mark.parametrize(
    ("tool", "arguments", "ending", "said"),
    [
        ("stock", {"sku": "none"}, "error", "There is no such SKU."),
        ("stock", {"sku": []}, "error", "sku"),
        ("stok", {}, "error", "There is no tool named 'stok'"),
        ("", {}, "error", "There is no tool named ''"),
        ("wipe", {"sku": "everything"}, "denied", "Policy denied this call"),
        ("unsure", {}, "unknown", "may or may not have taken effect"),
    ],
)
async def test_whatever_did_not_succeed_is_an_error_result(web, tool, arguments, ending, said):
    result = await web.call(LEGACY, None, tool, **arguments)

    assert (outcome(result), web.effects("everything")) == (ending, [])
    assert said in text(result)
    assert "must approve" not in text(result)


@both_eras
async def test_an_approval_names_the_call_and_is_journalled_with_the_client(web, era, sku):
    result = await web.call(era, person := ScriptedPerson(accept()), "order", sku=sku, units=3)

    assert (text(result), web.effects(sku)) == (f"ordered 3 of {sku}", [sku])
    assert person.asked[0].message.startswith(f'Approve order with the arguments {{"sku": "{sku}", "units": 3}}?')
    assert person.asked[0].requested_schema == {"type": "object", "properties": {}}
    events = await web.session(result.meta["tierline/session"]).events()
    assert [(event.type, event.actor) for event in events if event.type.startswith(("tool", "question"))] == [
        ("tool.requested", "model"),
        ("tool.decided", "runtime"),
        ("question.asked", "runtime"),
        ("question.answered", "mcp:mcp"),
        ("tool.started", "runtime"),
        ("tool.finished", "runtime"),
    ]


@both_eras
@pytest.mark.parametrize("response", [DECLINE, ElicitResult(action="cancel"), accept(approve=False)], ids=range(3))
async def test_anything_but_a_plain_acceptance_denies(web, era, sku, response):
    result = await web.call(era, ScriptedPerson(response), "order", sku=sku)

    assert (outcome(result), web.effects(sku)) == ("denied", [])


@both_eras
async def test_a_client_that_cannot_ask_is_told_so_and_nothing_runs(web, era, sku):
    result = await web.call(era, None, "order", sku=sku)

    assert (outcome(result), web.effects(sku)) == ("cancelled", [])
    assert "it lacks elicitation. It was not run." in text(result)
    assert await web.session(result.meta["tierline/session"]).questions() == []


async def test_a_client_that_fails_to_ask_has_not_approved(web, sku):
    result = await web.call(LEGACY, ScriptedPerson(ErrorData(code=-32603, message="No screen")), "order", sku=sku)

    assert (outcome(result), web.effects(sku)) == ("cancelled", [])
    assert "No screen" in text(result)


@both_eras
async def test_a_composite_asks_until_the_form_fits_and_then_uses_the_model(web, era):
    person = ScriptedPerson(accept(answer="rail"), accept(days=0), accept(days=2))

    result = await web.call(era, person, "plan")

    assert result.structured_content == {"carrier": "rail", "days": 2, "note": "Handle with care."}
    assert [form.message for form in person.asked[:2]] == ["Which carrier?\nLikely answers: air, sea", "How soon?"]
    assert person.asked[2].message.startswith("The value of days does not fit")
    assert person.asked[2].requested_schema == shop_server.DELIVERY


@both_eras
async def test_the_approvals_inside_an_agent_reach_the_client_one_by_one(web, era, sku):
    result = await web.call(era, ScriptedPerson(DECLINE, accept()), "buyer", task=sku)

    assert (text(result), web.effects(sku)) == ("Restocked.", [f"{sku}-2"])


@both_eras
async def test_progress_goes_out_and_only_grows(web, era):
    reports = []

    async def note(*report):
        reports.append(report)

    async with web.client(era) as client:
        await client.call_tool("count", progress_callback=note)
        await until(lambda: len(reports) == 3)

    assert reports == [(1, 2, "one"), (2, 2, "two"), (3, None, "again")]


async def test_an_approval_runs_the_tool_once_however_it_is_sent_again(web, sku):
    async with web.client(person=ScriptedPerson()) as client:
        asked = await send(client, "order", sku)
        together = await asyncio.gather(*(send(client, "order", sku, asked) for _ in range(6)))
        later = await send(client, "order", sku, asked)

    assert (sorted(map(outcome, [*together, later])), web.effects(sku)) == (["ok", *["repeated"] * 6], [sku])
    assert text(later).endswith(f"was not run again. It succeeded, with this result: ordered 1 of {sku}")


async def test_a_refusal_cannot_be_followed_by_an_approval(web, sku):
    async with web.client(person=ScriptedPerson()) as client:
        asked = await send(client, "order", sku)
        results = [await send(client, "order", sku, asked, response) for response in (DECLINE, accept())]

    assert (list(map(outcome, results)), web.effects(sku)) == (["denied", "repeated"], [])


async def test_an_approval_is_good_only_with_its_own_state_tool_and_arguments(web, sku):
    async with web.client(person=ScriptedPerson()) as client:
        asked = await send(client, "order", sku)
        edited = asked.model_copy(update={"request_state": asked.request_state[:-4] + "AAAA"})
        for wrong in [("order", f"{sku}-other", asked), ("ship", sku, asked), ("order", sku, edited)]:
            with pytest.raises(MCPError, match="Invalid or expired"):
                await send(client, *wrong)
        without = await send(client, "order", sku, asked.model_copy(update={"request_state": None}))

    assert (without.result_type, web.effects(sku)) == ("input_required", [])


async def test_an_approval_outlives_the_server_and_is_still_spent_once(folder):
    shop = MCPShopClient(folder)
    async with shop.client(person=ScriptedPerson()) as client:
        order, ship = await send(client, "order", "A"), await send(client, "ship", "B")
    async with shop.client(person=ScriptedPerson()) as client:
        first = await send(client, "order", "A", order)
        with pytest.raises(MCPError):  # The server dies in the middle of this write.
            await send(client, "ship", "B", ship)
    async with shop.client(person=ScriptedPerson()) as client:
        again = [await send(client, "order", "A", order), await send(client, "ship", "B", ship)]

    assert (list(map(outcome, [first, *again])), shop.effects("")) == (["ok", "repeated", "unknown"], ["A", "B"])
    assert stat.S_IMODE((user_data_dir() / "mcp-server.key").stat().st_mode) == 0o600


async def cancel_a_write(shop, client, sku):
    calling = asyncio.create_task(client.call_tool("stall", {"sku": sku}))
    await until(lambda: shop.effects(sku))
    calling.cancel()
    session = await shop.await_status(sku, "cancelled")

    assert shop.effects(sku) == [sku, f"{sku} stopped"]
    assert [event.outcome for event in await session.events() if event.type == "tool.finished"] == ["unknown"]


@both_eras
async def test_cancelling_a_call_cancels_its_run(web, era, sku):
    async with web.client(era) as client:
        await cancel_a_write(web, client, sku)


async def test_cancelling_a_call_withdraws_the_question_that_is_on_screen(web, sku):
    shown = asyncio.Event()

    async def hesitate(context, form):
        shown.set()
        await asyncio.Event().wait()

    async with web.client(LEGACY, hesitate) as client:
        calling = asyncio.create_task(client.call_tool("order", {"sku": sku}))
        await shown.wait()
        calling.cancel()
        session = await web.await_status(sku, "cancelled")

    assert (await session.questions(), web.effects(sku)) == ([], [])


@both_eras
async def test_approval_and_cancellation_work_over_stdio(folder, era):
    shop = MCPShopClient(folder)
    async with shop.client("auto" if era == MODERN else era, ScriptedPerson(accept(), DECLINE)) as client:
        results = [await client.call_tool("order", {"sku": sku}) for sku in ("A1", "A2")]
        await cancel_a_write(shop, client, "B")
        assert (client.protocol_version == MODERN, client.instructions) == (era == MODERN, "Mind the stock.")

    assert (list(map(outcome, results)), shop.effects("A")) == (["ok", "denied"], ["A1"])


async def test_a_server_that_is_told_to_stop_records_the_end_of_its_runs(folder):
    with serving(sys.executable, shop_server.__file__, "0") as server:
        shop = MCPShopClient(folder, server.url)
        calling = asyncio.create_task(shop.call(MODERN, None, "stall", sku="A"))
        await until(lambda: shop.effects("A"))
        server.process.terminate()
        await asyncio.gather(calling, asyncio.to_thread(server.process.wait), return_exceptions=True)

    assert [session.status for session in await open_store("journal.db").sessions(2)] == ["cancelled"]


def test_standard_output_has_only_protocol_whatever_a_tool_prints(monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    meta = {"io.modelcontextprotocol/protocolVersion": MODERN, "io.modelcontextprotocol/clientCapabilities": {}}
    request = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "noisy", "_meta": meta}}
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, shop_server.__file__], text=True, **pipes) as server:
        print(json.dumps(request), file=server.stdin, flush=True)
        reply = json.loads(server.stdout.readline())
        rest, errors = server.communicate()

    assert (reply["result"]["content"][0]["text"], rest, server.returncode) == ("quiet", "", 0)
    printed = sorted(line for line in errors.splitlines() if line.startswith("from "))
    assert printed == ["from a child", "from print", "from the descriptor", "from the first stdout"]


@pytest.mark.parametrize(
    ("headers", "size", "status"),
    [
        ({"Authorization": ""}, 0, 401),
        ({"Authorization": f"Bearer {TOKEN[:-1]}"}, 0, 401),
        ({"Authorization": f"Basic {TOKEN}"}, 0, 401),
        ({"Authorization": "Bearer é".encode()}, 0, 401),
        ({"Host": "shop.example"}, 0, 421),
        ({"Origin": "https://shop.example"}, 0, 403),
        ({}, 4 * 2**20 + 1, 413),
    ],
    ids=lambda value: value if isinstance(value, int) else "",
)
def test_http_turns_away_what_it_should(web, headers, size, status):
    usual = {"Authorization": f"Bearer {TOKEN}", "Content-Type": "application/json", "MCP-Protocol-Version": MODERN}

    assert httpx2.post(web.url, headers=usual | headers, content=b" " * size).status_code == status


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"port": 0, "host": "0.0.0.0"}, "Set \\$TIERLINE_TOKEN, or use loopback"),
        ({"port": 0, "token": " "}, "not empty"),
        ({"port": 70_000}, "A port is from 1 to 65535"),
        ({"token": TOKEN}, "Give a port too"),
    ],
)
def test_settings_that_are_unsafe_or_idle_are_refused_before_anything_listens(options, said):
    with pytest.raises(ValueError, match=said):
        serve_mcp([shop_server.stock], **options)


def test_misuse_says_what_to_do(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(ValueError, match="Name another port"):
        serve_mcp(shop_server.buyer, port=taken.getsockname()[1])
    with pytest.raises(TypeError, match="a list of tools or an Agent"):
        serve_mcp(shop_server.stock)
    with pytest.raises(ValueError, match="Give model= to the Agent"):
        serve_mcp(shop_server.buyer, model="local")
    with pytest.raises(ValueError, match="no conversation to hand over"):
        serve_mcp([Handoff(shop_server.buyer)])
    (tmp_path / "key").touch()
    with pytest.raises(ValueError, match="Delete the file"):
        load_sealing_key(tmp_path / "key")


async def test_the_question_of_a_server_behind_this_one_is_passed_on(web, sku):
    front = f"from tierline import *; serve_mcp([MCP({web.url!r}, headers={{'Authorization': 'Bearer {TOKEN}'}})])"

    async with over_stdio(
        sys.executable, "-c", front, mode=LEGACY, elicitation_callback=ScriptedPerson(accept())
    ) as client:
        result = await client.call_tool("order", {"sku": sku})

    assert (text(result), web.effects(sku)) == (f"ordered 1 of {sku}", [sku])


async def test_the_command_serves_the_folder_with_no_key_and_asks_before_a_write(folder):
    shutil.copy(shop_server.__file__, "served.py")
    Path("tierline.toml").write_text(
        'model = "anthropic:any"\ntools = ["served:stock", "served:plan"]\n'
        '[mcp.other]\ncommand = "touch"\nargs = ["started"]\n'
    )
    person = ScriptedPerson(DECLINE, accept(answer="air"), accept(days=1))

    async with over_stdio(TIERLINE, "mcp", "--config", "tierline.toml", elicitation_callback=person) as client:
        names = {tool.name for tool in (await client.list_tools()).tools}
        read = await client.call_tool("read_file", {"path": "notes.txt"})
        write = await client.call_tool("write_file", {"path": "new.txt", "content": "tea"})
        plan = await client.call_tool("plan")

    assert names & {"stock", "read_file", "calculate", "ask_user", "write_todos"} == {"stock", "read_file", "calculate"}
    assert not Path("started").exists()
    assert ("milk" in text(read), outcome(write), Path("new.txt").exists()) == (True, "denied", False)
    assert "The server has no model" in text(plan)
    assert "read_file" in tierline("log", read.meta["tierline/session"]).stdout


async def test_a_background_call_gives_its_result_and_one_that_waits_for_a_signal_is_cancelled(folder):
    shutil.copy(long_runs.__file__, folder)
    person = ScriptedPerson(accept(), accept())
    program = "import long_runs, tierline; tierline.serve_mcp(long_runs.desk.spec.tools)"

    async with over_stdio(sys.executable, "-c", program, elicitation_callback=person) as client:
        refunded, tracked = [await client.call_tool(name, {"order": "A-17"}) for name in ("refund", "track")]

    assert (text(refunded), outcome(tracked)) == ("refunded", "cancelled")
    assert "waits for the signal paid:A-17" in text(tracked)


async def test_an_agent_that_spends_its_budget_ends_in_an_error_result(folder):
    with StrictProvider(lambda messages: call("calculate", expression=str(len(messages)))) as model:
        async with over_stdio(TIERLINE, "mcp", "--as-agent", "--steps", "2", *using(model)) as client:
            result = await client.call_tool("agent", {"task": "Count."})

    assert (outcome(result), len(model.requests)) == ("error", 2)
    assert text(result) == "agent stopped without a result. The run met its limit of 2 steps."


async def test_the_command_serves_an_agent_within_its_budget_and_says_that_it_is_open(folder):
    shutil.copy(shop_server.__file__, "served.py")

    with serving(TIERLINE, "mcp", "--agent", "served:buyer", "--port", "0", "--yes") as server:
        async with Client(server.url) as client:
            names = [tool.name for tool in (await client.list_tools()).tools]
            result = await client.call_tool("buyer", {"task": "A"})
        assert "It is open to all on this machine" in server.said.read_text()

    assert (names, text(result), MCPShopClient(folder).effects("A")) == (["buyer"], "Restocked.", ["A-1", "A-2"])
    events = await SessionClient(open_store(None), result.meta["tierline/session"]).events()
    assert [event.automatic for event in events if event.type == "question.answered"] == [True, True]
