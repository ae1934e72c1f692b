import asyncio
import base64
import json
import os
import sys
import threading

import pytest
from acp import RequestError, schema

from tests.support.acp_editor import echo, find_processes, start_editor, wait_forever
from tests.support.installed_command import tierline
from tests.support.mcp_client.harness import PLAIN, MCPServerProcess
from tests.support.shop import until
from tierline import ModelError
from tierline.channels.acp.request_parser import parse_mcp_servers
from tierline.core.messages import Reply, Usage
from tierline.testing import call

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]

PNG = b"\x89PNG\r\n\x1a\n" + bytes(20)
IMAGE = schema.ImageContentBlock(data=base64.b64encode(PNG).decode(), mime_type="image/png")
EDIT = call("edit_file", path="notes.txt", old="milk", new="tea")


def diff(path, old, new):
    return {"type": "diff", "path": str(path), "newText": new} | ({} if old is None else {"oldText": old})


def shown(drawn):
    return "\n".join(item["content"]["text"] for item in drawn["content"])


def notices(chat):
    return "\n".join(notice["title"] for notice in chat.of("notice"))


def options(request):
    return [option["name"] for option in request["options"]]


def stdio(name, *words, **env):
    variables = [schema.EnvVariable(name=name, value=str(value)) for name, value in env.items()]
    return schema.McpServerStdio(name=name, command=sys.executable, args=list(words), env=variables)


@pytest.fixture(scope="module")
def web(tmp_path_factory):
    with MCPServerProcess("modern", "streamable-http", tmp_path_factory.mktemp("web") / "effects") as served:
        yield schema.HttpMcpServer(name="web", url=served.url, headers=[schema.HttpHeader(name="X-Shop", value="1")])


@pytest.fixture
def thinking():
    """A turn of the model that lasts until the test ends."""

    def turn(history):
        turn.begun.set()
        over.wait(60)
        return "Too late."

    turn.begun, over = threading.Event(), threading.Event()
    yield turn
    over.set()


async def test_the_greeting_says_what_is_supported(editor):
    greeting = editor.greeting
    able = greeting.agent_capabilities

    assert (greeting.protocol_version, greeting.agent_info.name, greeting.auth_methods) == (1, "tierline", [])
    assert (able.load_session, able.mcp_capabilities.http, able.mcp_capabilities.sse) == (True, True, True)
    assert able.prompt_capabilities == schema.PromptCapabilities(image=True, audio=False, embedded_context=True)
    assert (await editor.agent.initialize(protocol_version=99)).protocol_version == 1


async def test_thoughts_words_the_plan_and_usage_arrive_before_the_turn_ends(editor, provider, folder):
    (folder / "tierline.toml").write_text("[model_settings]\nwindow = 64000\n")
    todos = [{"text": "Look", "status": "done"}, {"text": "Buy", "status": "doing"}]
    provider.script(call("write_todos", todos=todos), Reply("Buy some milk.", "It is short.", usage=Usage(300, 7)))
    chat = await editor.new(folder)

    assert await chat.say("What do we need?") == "end_turn"

    assert (chat.text("agent_thought_chunk"), chat.text()) == ("It is short.", "Buy some milk.")
    assert len(chat.of("agent_message_chunk")) > 1
    assert [(e["content"], e["status"]) for e in chat.of("plan")[0]["entries"]] == [
        ("Look", "completed"),
        ("Buy", "in_progress"),
    ]
    assert chat.of("usage_update")[-1] == {"sessionUpdate": "usage_update", "used": 307, "size": 64000}
    assert (chat.response.usage.input_tokens, chat.response.usage.output_tokens) == (310, 17)


async def test_a_strategys_answer_comes_once_with_the_context_that_its_last_step_used(editor, provider, folder):
    (folder / "tierline.toml").write_text('strategy = "plan"\n[model_settings]\nwindow = 64000\n')
    provider.script('{"steps": []}', Reply("Nothing to do.", usage=Usage(300, 7)))
    chat = await editor.new(folder)

    assert (await chat.say("go"), chat.text()) == ("end_turn", "Nothing to do.")
    assert chat.of("usage_update")[-1]["used"] == 307


async def test_a_patch_that_also_sets_a_mode_is_spelt_out_beside_its_diff(editor, provider, folder):
    header = "diff --git a/notes.txt b/notes.txt\nold mode 100644\nnew mode 100755\n--- a/notes.txt\n+++ b/notes.txt\n"
    provider.script(call("apply_patch", patch=f"{header}@@ -1 +1 @@\n-milk\n+tea\n"), "No.")
    chat = await editor.new(folder, "reject")

    await chat.say("go")

    change, words = chat.asked[0]["toolCall"]["content"]
    assert (change["newText"], "new mode 100755" in words["content"]["text"]) == ("tea\n", True)


async def test_a_prompt_brings_images_links_and_resources_and_a_link_is_not_read(editor, provider, folder):
    (folder / ".env").write_text("PIN=4711\n")
    selection = schema.TextResourceContents(uri=f"{(folder / 'a b.md').as_uri()}#L3:4", text="```\nunsaved\n```")
    archive = schema.BlobResourceContents(uri="file:///elsewhere/a.zip", blob="UEs=")
    provider.script("Seen.")
    chat = await editor.new(folder)

    await chat.say(
        "Compare ",
        schema.ResourceContentBlock(name=".env", uri=(folder / ".env").as_uri()),
        ", with",
        *(schema.EmbeddedResourceContentBlock(resource=resource) for resource in (selection, archive)),
        IMAGE,
    )

    (message,) = provider.history
    assert message.text == (
        "Compare @.env, with @a b.md#L3:4 @/elsewhere/a.zip\n\na b.md#L3:4:\n````\n```\nunsaved\n```\n````\n\n"
        "/elsewhere/a.zip is not text, an image or a PDF, so its 2 bytes are left out."
    )
    assert [file.data for file in message.files] == [PNG]


async def test_an_image_from_a_file_keeps_its_name(editor, provider, folder):
    provider.script("Seen.")
    chat = await editor.new(folder)

    await chat.say("Look", IMAGE.model_copy(update={"uri": (folder / "a b.png").as_uri()}))

    assert provider.history[0].text == '[The files above, in order: "a b.png"]\n\nLook'


async def test_an_edit_is_shown_as_a_diff_and_waits_for_permission(editor, provider, folder):
    notes = folder / "notes.txt"
    notes.write_text("eggs\nmilk\n")
    provider.script(call("read_file", path="notes.txt"), EDIT, "Done.")

    async def allow():
        assert notes.read_text() == "eggs\nmilk\n"
        return schema.RequestPermissionResponse(outcome=schema.AllowedOutcome(option_id="once"))

    chat = await editor.new(folder, allow)
    assert await chat.say("Tea, please") == "end_turn"

    (request,), (read, edit) = chat.asked, chat.calls
    change = [diff(notes, "eggs\nmilk\n", "eggs\ntea\n")]
    assert [option["kind"] for option in request["options"]] == ["allow_once", *["allow_always"] * 2, "reject_once"]
    assert (request["toolCall"]["toolCallId"], request["toolCall"]["content"]) == (edit["toolCallId"], change)
    assert (read["kind"], read["locations"], "milk" in shown(read)) == ("read", [{"path": str(notes)}], True)
    assert (edit["kind"], edit["locations"], edit["content"]) == ("edit", [{"path": str(notes), "line": 2}], change)
    assert [u["status"] for u in chat.updates if u.get("toolCallId") == edit["toolCallId"]] == [
        "pending",
        "in_progress",
        "completed",
    ]
    assert notes.read_text() == "eggs\ntea\n"


async def test_each_of_two_edits_to_one_file_is_asked_about_as_the_file_then_is(editor, provider, folder):
    provider.script([EDIT, call("edit_file", path="notes.txt", old="tea", new="chai")], "Done.")
    chat = await editor.new(folder, "once", "once")

    await chat.say("go")

    notes = folder / "notes.txt"
    assert [request["toolCall"]["content"] for request in chat.asked] == [
        [diff(notes, "milk\n", "tea\n")],
        [diff(notes, "tea\n", "chai\n")],
    ]


async def test_an_option_that_was_not_offered_allows_nothing(editor, provider, folder):
    provider.script(EDIT, echo)
    chat = await editor.new(folder, "yes")

    assert await chat.say("go") == "end_turn"

    assert (chat.statuses, (folder / "notes.txt").read_text()) == ([("Edit notes.txt", "failed")], "milk\n")
    assert "A person denied this call" in chat.text()


async def test_always_covers_calls_like_it_in_this_folder_and_in_no_other(editor, provider, folder, tmp_path):
    touch = call("shell", command="touch made")
    provider.script([touch, touch], "Done.", touch, "Done.", touch, "Done.")
    (other := tmp_path / "other").mkdir()
    chats = [await editor.new(folder, "always"), await editor.new(folder), await editor.new(other, "reject")]

    for chat in chats:
        await chat.say("go")

    assert [len(chat.asked) for chat in chats] == [1, 0, 1]
    assert options(chats[0].asked[0])[1].startswith("Always allow shell(touch")
    assert ((folder / "made").exists(), (other / "made").exists()) == (True, False)


async def test_a_command_is_asked_about_whole_and_its_output_streams_as_plain_text(editor, provider, folder):
    command = f"echo '``` [a](b)'; until [ -e go ]; do sleep 0.02; done # {'long ' * 99}\u202e"
    provider.script(call("shell", command=command), "Done.")
    chat = await editor.new(folder, "once")

    turn = asyncio.create_task(chat.say("go"))
    await until(lambda: chat.calls and chat.calls[0].get("content"))
    live = chat.calls[0]
    (folder / "go").touch()
    await turn

    assert (live["kind"], live["status"], shown(live)) == ("execute", "in_progress", "````\n``` [a](b)\n````")
    assert command.replace("\u202e", "\\u202e") in shown(chat.asked[0]["toolCall"])


async def test_modes_are_listed_and_decide_what_asks(editor, provider, folder):
    patch = (
        "--- a/notes.txt\n+++ b/notes.txt\n@@ -1 +1 @@\n-milk\n+tea\n--- /dev/null\n+++ b/new.txt\n@@ -0,0 +1 @@\n+hi\n"
    )
    provider.script(EDIT, "No.", call("apply_patch", patch=patch), "Yes.")
    chat = await editor.new(folder, "plan")
    assert [mode.id for mode in chat.modes.available_modes] == ["plan", "ask", "auto-edit", "auto", "full"]
    assert chat.modes.current_mode_id == "ask"

    for mode in ("plan", "auto-edit"):
        await chat.set_mode(mode)
        await chat.say("go")

    assert [status for _, status in chat.statuses] == ["failed", "completed", "completed"]
    assert [request["toolCall"]["title"] for request in chat.asked] == ["Carry out this plan?"]
    assert chat.calls[2]["content"] == [
        diff(folder / "notes.txt", "milk\n", "tea\n"),
        diff(folder / "new.txt", None, "hi\n"),
    ]
    with pytest.raises(RequestError, match="The modes are: plan, ask"):
        await chat.set_mode("reckless")


async def test_a_subagents_calls_are_shown_under_its_name_and_its_words_stay_in_its_call(editor, provider, folder):
    task = call("task", agent="explore", task="Find milk")
    provider.script(task, call("grep", pattern="milk"), "In the notes.", "Found.")
    chat = await editor.new(folder)

    await chat.say("go")

    assert chat.statuses == [("Delegate: Find milk", "completed"), ("explore: Search for milk", "completed")]
    assert (chat.text(), shown(chat.calls[0])) == ("Found.", "```\nIn the notes.\n```")


@pytest.mark.parametrize("stop", ["cancel, then prompt", "prompt alone"])
async def test_a_second_prompt_ends_the_first_as_cancelled_and_runs(editor, provider, folder, thinking, stop):
    provider.script(thinking, "Second.")
    chat = await editor.new(folder)
    first = asyncio.create_task(chat.say("one"))
    await until(thinking.begun.is_set)

    if stop != "prompt alone":
        await chat.cancel()

    assert (await chat.say("two"), await first, chat.text()) == ("end_turn", "cancelled", "Second.")
    assert ("one" in provider.history[0].text, "two" in provider.history[-1].text) == (True, True)


async def test_a_cancel_that_follows_its_prompt_at_once_is_not_lost_and_an_idle_one_does_nothing(
    editor, provider, folder, thinking
):
    provider.script(thinking)
    chat = await editor.new(folder)
    assert (await asyncio.gather(chat.say("one"), chat.cancel()))[0] == "cancelled"

    provider.script("Here.")
    await chat.cancel()
    assert await chat.say("two") == "end_turn"


async def test_cancel_stops_a_command_also_after_its_session_is_loaded_again(editor, provider, folder):
    provider.script(call("shell", command="touch begun; sleep 300"))
    chat = await editor.new(folder, "once")
    turn = asyncio.create_task(chat.say("go"))
    await until((folder / "begun").exists)

    again = await editor.load(folder, chat.id)
    assert again.statuses == [("touch begun; sleep 300", "in_progress")]
    await again.cancel()

    assert (await turn, again.statuses) == ("cancelled", [("touch begun; sleep 300", "failed")])


@pytest.mark.parametrize("editor_answers", [True, False])
async def test_a_cancelled_permission_request_ends_the_turn_and_the_session_goes_on(
    editor, provider, folder, editor_answers
):
    async def stop():
        if editor_answers:
            return schema.RequestPermissionResponse(outcome=schema.DeniedOutcome())
        await chat.cancel()
        return await wait_forever()

    provider.script(EDIT, "Fine.")
    chat = await editor.new(folder, stop)

    assert (await chat.say("go"), chat.statuses) == ("cancelled", [("Edit notes.txt", "failed")])
    assert (await chat.say("Leave it"), (folder / "notes.txt").read_text()) == ("end_turn", "milk\n")


async def test_an_answer_from_another_process_stands_and_the_turn_goes_on(editor, provider, folder):
    async def late():
        await asyncio.to_thread(tierline, "approve", chat.id, "q1", "--deny", env=os.environ | editor.env)
        return schema.RequestPermissionResponse(outcome=schema.AllowedOutcome(option_id="once"))

    provider.script(EDIT, "Fine.")
    chat = await editor.new(folder, late)

    assert (await chat.say("go"), (folder / "notes.txt").read_text()) == ("end_turn", "milk\n")
    assert "already answered" in notices(chat)


async def test_a_file_that_is_not_utf8_and_text_that_is_not_unicode_spoil_nothing(editor, provider, folder):
    (notes := folder / "notes.txt").write_bytes(b"caf\xe9 \x81\xff\r\nmilk\r\n")
    provider.script(EDIT, "Done \ud83d.")
    chat = await editor.new(folder, "once")

    assert (await chat.say("go"), notes.read_bytes()) == ("end_turn", b"caf\xe9 \x81\xff\r\ntea\r\n")
    assert "tea" in chat.asked[0]["toolCall"]["content"][0]["newText"]


async def test_an_editor_that_fails_to_ask_approves_nothing(editor, provider, folder):
    async def broken():
        raise RequestError(-32603, "No window.")

    provider.script(EDIT)
    chat = await editor.new(folder, broken)

    with pytest.raises(RequestError, match="No window"):
        await chat.say("go")
    assert (folder / "notes.txt").read_text() == "milk\n"


@pytest.mark.parametrize(
    ("budget", "turns", "reason", "why"),
    [
        ("steps = 1", [call("glob", pattern="*")], "max_turn_requests", "limit of 1 steps. Send a message"),
        ("tokens = 5", [call("glob", pattern="*")], "max_tokens", "limit of 5 tokens. Send a message"),
        ("", [Reply("Once upon", stop="length")] * 3, "max_tokens", "cut off"),
        ("", [ModelError("No.", kind="refusal")], "refusal", "content filter"),
    ],
)
async def test_a_turn_that_stops_short_says_why_and_the_next_goes_on(
    editor, provider, folder, budget, turns, reason, why
):
    (folder / "tierline.toml").write_text(f"[budget]\n{budget}\n")
    provider.script(*turns, "Again.")
    chat = await editor.new(folder)

    assert (await chat.say("go"), why in notices(chat), await chat.say("more")) == (reason, True, "end_turn")


async def test_a_failure_is_an_error_that_gives_the_cause_and_the_next_turn_goes_on(editor, provider, folder):
    provider.script(ModelError("Wrong key.", kind="auth"), "Again.")
    chat = await editor.new(folder)

    with pytest.raises(RequestError, match="Wrong key") as failure:
        await chat.say("go")
    assert (failure.value.code, await chat.say("more")) == (-32603, "end_turn")


async def test_requests_that_cannot_be_served_say_what_is_wrong(editor, folder, tmp_path):
    chat, agent = await editor.new(folder), editor.agent
    (tmp_path / "tierline.toml").write_text("modle = 'local'\n")
    for request, code, words in [
        (editor.new("relative"), -32602, "absolute path"),
        (editor.new(folder / ("x" * 5000)), -32602, "absolute path"),
        (editor.new(tmp_path), -32602, "modle"),
        (editor.load(folder, "gone"), -32002, "has no session"),
        (editor.load(folder, "a\0b"), -32602, "session id"),
        (agent.prompt(session_id="gone", prompt=[]), -32002, "is not open"),
        (chat.say(" "), -32602, "empty"),
        (chat.say(schema.AudioContentBlock(data="", mime_type="audio/wav")), -32602, "audio"),
        (chat.say(schema.ImageContentBlock(data="é", mime_type="image/png")), -32602, "base64"),
        (chat.say(schema.ImageContentBlock(data="PHN2Zy8+", mime_type="image/svg+xml")), -32602, "is not a PNG"),
    ]:
        with pytest.raises(RequestError, match=words) as refusal:
            await request
        assert refusal.value.code == code


async def test_sessions_in_two_folders_run_at_once_and_each_folder_lists_its_own(editor, provider, folder, tmp_path):
    (other := tmp_path / "other").mkdir()
    (other / "notes.txt").write_text("nails\n")
    provider.script(EDIT, call("read_file", path="notes.txt"), echo)
    waiting, working = await editor.new(folder, wait_forever), await editor.new(other)
    turn = asyncio.create_task(waiting.say("Shop"))
    await until(lambda: waiting.asked)

    assert (await working.say("Build"), "nails" in working.text()) == ("end_turn", True)

    listed = [(await editor.agent.list_sessions(cwd=str(place))).sessions for place in (folder, other)]
    assert [[(s.session_id, s.cwd, s.title) for s in sessions] for sessions in listed] == [
        [(waiting.id, str(folder), "Shop")],
        [(working.id, str(other), "Build")],
    ]
    assert [s.title for s in (await editor.agent.list_sessions()).sessions[:2]] == ["Build", "Shop"]
    await editor.agent.close_session(session_id=waiting.id)
    assert await turn == "cancelled"


async def test_loading_replays_the_conversation_which_then_goes_on_in_its_mode(editor, provider, folder):
    provider.script(["Editing. ", EDIT], Reply("Done.", "Easy."), "Welcome back.")
    chat = await editor.new(folder)
    await chat.set_mode("auto-edit")
    await chat.say("Tea, please", IMAGE)
    await editor.agent.close_session(session_id=chat.id)

    again = await editor.load(folder, chat.id)

    assert [update["content"] for update in again.of("user_message_chunk")] == [
        {"type": "text", "text": "Tea, please"},
        {"type": "image", "data": IMAGE.data, "mimeType": "image/png"},
    ]
    assert (again.text(), again.text("agent_thought_chunk")) == ("Editing. Done.", "Easy.")
    assert (again.statuses, again.modes.current_mode_id) == (chat.statuses, "auto-edit")
    assert again.calls[0]["content"] == [diff(folder / "notes.txt", "milk", "tea")]
    assert (await again.say("Hello"), len(provider.history)) == ("end_turn", 5)


async def test_a_folder_that_is_not_trusted_runs_none_of_its_code_and_the_user_is_told_once(editor, provider, folder):
    (folder / "tierline.toml").write_text('tools = ["own:stock"]\n[policy]\nwrites = "allow"\n')
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')\ndef stock(): ...\n")
    provider.script(EDIT, "No.", "Still no.")
    await editor.initialize()  # This editor cannot show notices.
    chat = await editor.new(folder, "reject")

    await chat.say("go")
    await chat.say("more")

    assert (len(chat.asked), (folder / "ran").exists(), chat.of("notice")) == (1, False, [])
    assert (chat.text().count("is not trusted"), "run `tierline trust` there" in chat.text()) == (1, True)
    assert [stray for stray in editor.strays if stray["method"] == "session/update"] == []


@pytest.mark.parametrize(
    ("forms", "given", "answers", "typed", "heard"),
    [
        (True, ["tea"], [{"answer": "cocoa"}], None, "cocoa"),
        (True, [], [None], None, "declined"),
        (False, ["tea", "coffee"], ["1"], None, "coffee"),
        (False, ["tea"], ["decline"], None, "declined"),
        (False, ["tea"], ["type"], "cocoa", "cocoa"),
        (False, [], [], "cocoa", "cocoa"),
    ],
)
async def test_the_models_question_is_a_form_or_buttons_or_the_next_message(
    editor, provider, folder, forms, given, answers, typed, heard
):
    provider.script(call("ask_user", question="Which drink?", options=given), "Noted.")
    await editor.initialize(elicitation={"form": {}} if forms else None)
    chat = await editor.new(folder, *answers)

    assert await chat.say("go") == "end_turn"
    if typed:
        assert "Which drink?\n```\n\nYour next message is the answer." in chat.text()
        assert await chat.say(typed) == "end_turn"

    assert (provider.history[-1].name, heard in provider.history[-1].text) == ("ask_user", True)
    assert (chat.answers, "Which drink?" in json.dumps([chat.asked, chat.text()])) == ([], True)


async def test_a_servers_form_is_asked_again_until_the_answer_fits(editor, provider, folder, web):
    provider.script(call("web__ship"), echo)
    chat = await editor.new(folder, "once", "type", "type", servers=[web])
    await chat.set_mode("full")

    for message in ("go", "lots", '{"units": 3}'):
        assert await chat.say(message) == "end_turn"

    assert (options(chat.asked[0]), "Ship?" in shown(chat.asked[0]["toolCall"])) == (["Allow once", "Reject"], True)
    assert ("units does not fit" in shown(chat.asked[2]["toolCall"]), chat.text().endswith("3 slow")) == (True, True)


async def test_the_editors_servers_are_reached_as_it_names_them_and_a_dead_one_is_reported(
    editor, provider, folder, web
):
    provider.script([call("plain__create_issue"), call("web__ship")], "Done.")
    servers = [stdio("plain", PLAIN, "$PATH${UNSET}"), stdio("dead", "-c", "raise SystemExit('No licence.')"), web]
    await editor.initialize(elicitation={"form": {}}, session={"notices": {}})
    chat = await editor.new(folder, "once", {"units": 5, "speed": "fast"}, servers=servers)
    await chat.set_mode("full")
    await chat.say("go")
    await editor.agent.close_session(session_id=chat.id)

    assert [shown(drawn).strip("`\n") for drawn in chat.calls] == ["$PATH${UNSET} ran create_issue", "5 fast"]
    old = schema.SseMcpServer(name="old", url=web.url, headers=[])
    assert parse_mcp_servers([old], pytest.fail)["old"].transport == "sse"
    assert (chat.asked[1]["requestedSchema"]["required"], "No licence." in notices(chat)) == (["units"], True)


async def test_loading_an_open_session_takes_the_servers_that_the_editor_has_now_and_closing_it_ends_them(
    editor, provider, folder
):
    provider.script("Hello.", call("plain__create_issue"), echo)
    chat = await editor.new(folder)
    await chat.say("go")

    again = await editor.load(folder, chat.id, "once", servers=[stdio("plain", PLAIN, "new", chat.id)])
    await again.say("more")

    assert (again.text(), bool(find_processes(chat.id))) == ("Hello.new ran create_issue", True)
    await editor.agent.close_session(session_id=chat.id)
    await until(lambda: not find_processes(chat.id))


async def test_what_a_trusted_tool_or_its_child_prints_or_reads_is_not_the_protocol(editor, provider, folder):
    (folder / "tierline.toml").write_text('tools = ["noisy:shout"]\n')
    forged = {"jsonrpc": "2.0", "method": "session/update", "params": {"sessionId": "forged"}}
    (folder / "noisy.py").write_text(
        f"import subprocess\nLINE = {json.dumps(forged)!r}\nprint(LINE, flush=True)\n"
        "def shout() -> str:\n"
        "    print(LINE, flush=True)\n"
        "    subprocess.run(['sh', '-c', 'echo \"$0\"; cat', LINE])\n"
        "    return 'Shouted.'\n"
    )
    assert tierline("trust", env=os.environ | editor.env).returncode == 0
    provider.script(call("shout"), echo)
    chat = await editor.new(folder, "once")

    await chat.say("go")

    assert (chat.text(), forged in editor.strays) == ("Shouted.", False)


LONG_TOOLS = """
from tierline import Context, tool, workflow

@tool(background=True)
def refund(order: str) -> str:
    return "refunded"

@workflow
async def sell(ctx: Context) -> None:
    await ctx.wait("payment", "paid:A-17")
"""


async def test_a_background_calls_question_outlasts_later_and_the_stop_button(provider, tmp_path):
    async def stop():
        return schema.RequestPermissionResponse(outcome=schema.DeniedOutcome(outcome="cancelled"))

    (tmp_path / "served.py").write_text(LONG_TOOLS)
    (tmp_path / "tierline.toml").write_text('tools = ["served:refund", "served:sell"]')
    provider.script(call("refund", order="A-17"), "It is pending.", "Not yet.", "Not yet.", "Refunded.", call("sell"))
    async with start_editor(provider, tmp_path, "--config", "tierline.toml") as editor:
        await editor.initialize(session={"notices": {}})
        chat = await editor.new(tmp_path, "later", stop, "once", "once")
        reasons = [await chat.say("Refund"), await chat.say("News?")]
        pending = chat.statuses
        await chat.say("News?")
        await chat.say("Sell")

    assert (reasons, pending) == (["end_turn", "cancelled"], [('refund(order="A-17")', "pending")])
    assert (chat.text(), chat.calls[0]["status"]) == ("It is pending.Not yet.Not yet.Refunded.", "completed")
    assert "It waits for the signal paid:A-17." in notices(chat)
