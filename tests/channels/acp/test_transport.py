import asyncio
import json
import os
import signal
import subprocess
import sys
from contextlib import suppress

import pytest
from acp import RequestError, schema

from tests.support.acp_editor import find_processes, start_editor, wait_forever
from tests.support.installed_command import TIERLINE, tierline
from tests.support.mcp_client.harness import PLAIN
from tests.support.shop import until
from tierline.testing import call

pytestmark = pytest.mark.slow


async def begin(chat):
    """Start a turn that the editor will not see the end of."""
    with suppress(ConnectionError):
        await chat.say("go")


async def test_a_closed_pipe_ends_every_process_and_the_next_start_takes_up_what_that_and_a_kill_left(
    provider, folder, tmp_path
):
    store = "--store", str(tmp_path / "all.db")
    mark = f"mark-{os.urandom(6).hex()}"
    endless = f"bash -c 'touch $1; sleep 300; :' {mark}"
    server = schema.McpServerStdio(name="plain", command=sys.executable, args=[PLAIN, mark], env=[])
    edit = call("edit_file", path="notes.txt", old="milk", new="tea")
    provider.script(
        edit, [call("shell", command=f"{endless} one", background=True), call("shell", command=f"{endless} two")]
    )
    async with start_editor(provider, tmp_path, *store) as editor:
        asking, working = (
            await editor.new(folder, wait_forever),
            await editor.new(folder, "once", "once", servers=[server]),
        )
        turns = [asyncio.create_task(begin(asking))]
        await until(lambda: asking.asked)
        turns.append(asyncio.create_task(begin(working)))
        await until((folder / "two").exists)
        assert len(find_processes(mark)) >= 3
    await asyncio.gather(*turns)
    assert (editor.process.returncode, find_processes(mark)) == (0, [])

    provider.script(call("shell", command=f"touch {tmp_path}/outside; sleep 300"), "Done.", "Going on.")
    async with start_editor(provider, tmp_path, *store, "--mode", "full", "--sandbox", "off") as editor:
        killed = await editor.new(folder)
        turn = asyncio.create_task(begin(killed))
        await until((tmp_path / "outside").exists)
        editor.process.kill()
        await turn
    assert (killed.modes.current_mode_id, (tmp_path / "all.db").exists()) == ("full", True)

    async with start_editor(provider, tmp_path, *store) as editor:
        stopped, chat = await editor.load(folder, working.id), await editor.load(folder, asking.id, "once")
        await until(lambda: chat.text() == "Done.")

        assert [status for _, status in stopped.statuses] == ["completed", "failed"]
        assert chat.asked[0]["toolCall"] == asking.asked[0]["toolCall"]
        assert (chat.statuses, (folder / "notes.txt").read_text()) == ([("Edit notes.txt", "completed")], "tea\n")

        with pytest.raises(RequestError, match="Open it from there"):
            await editor.load(tmp_path, killed.id)
        again = await editor.load(folder, killed.id)
        assert (again.calls[0]["status"], "was interrupted" in again.text()) == ("failed", True)
        assert (await again.say("Go on"), "Outcome unknown" in provider.history[2].text) == ("end_turn", True)
        editor.process.send_signal(signal.SIGTERM)
        assert await editor.process.wait() == 0


def test_standard_output_has_only_protocol_a_line_that_is_not_json_is_survived_and_listing_needs_no_model(folder):
    greeting = {"jsonrpc": "2.0", "id": 7, "method": "initialize", "params": {"protocolVersion": 1}}
    listing = greeting | {"id": 8, "method": "session/list", "params": {"cwd": str(folder)}}

    done = tierline("acp", "--model", "nobody:x", stdin=f"hello?\r\n{json.dumps(greeting)}\r\n{json.dumps(listing)}\n")

    refusal, answer, listed = map(json.loads, done.stdout.splitlines())
    assert (refusal["error"]["code"], answer["id"], answer["result"]["protocolVersion"]) == (-32700, 7, 1)
    assert (listed["result"], done.returncode) == ({"sessions": []}, 0)


def test_input_that_is_no_pipe_is_refused():
    done = subprocess.run([TIERLINE, "acp"], stdin=subprocess.DEVNULL, capture_output=True, text=True)

    assert (done.returncode, done.stdout, "through pipes" in done.stderr) == (2, "", True)
