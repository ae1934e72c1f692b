from pathlib import Path

import pytest
from acp import RequestError, schema

from tests.support.images import commit_all
from tests.support.shop import until
from tierline.testing import call

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]


def modes(chat):
    return [update["currentModeId"] for update in chat.of("current_mode_update")]


async def test_commands_are_announced_and_a_custom_one_is_replayed_as_it_was_typed(editor, provider, folder):
    (commands := Path(editor.env["CLAUDE_CONFIG_DIR"], "commands")).mkdir(parents=True)
    (commands / "fix-issue.md").write_text(
        "---\ndescription: Mends it\nargument-hint: NUMBER\n---\nMend $ARGUMENTS in @notes.txt"
    )
    provider.script("Mended.")
    chat = await editor.new(folder)
    await until(lambda: chat.commands)
    assert chat.commands["fix-issue"] == {"name": "fix-issue", "description": "Mends it", "input": {"hint": "NUMBER"}}
    assert [name in chat.commands for name in ("diff", "review", "clear", "exit")] == [True, True, False, False]

    await chat.say("/fix-issue 7")
    assert ["Mend 7" in provider.history[-1].text, "milk" in provider.history[-1].text] == [True, True]
    with pytest.raises(RequestError, match="only in a terminal"):
        await chat.say("/clear")
    assert await chat.say("/fix-isue") == "end_turn"
    assert "Did you mean /fix" in chat.text()
    loaded = await editor.load(folder, chat.id)
    await until(lambda: loaded.commands)
    assert loaded.text("user_message_chunk") == "/fix-issue 7"


async def test_a_commands_output_is_a_message_and_its_changes_are_updates(editor, provider, folder):
    commit_all(folder)
    provider.script(
        call("shell", command="echo tea >> notes.txt"), "Done. " * 2000, "Again.", "A summary.", "Still here."
    )
    chat = await editor.new(folder)
    lines = ["/mode auto", "Shop", "/diff", "/rename ![a](b)", "/rewind", "/rewind 1", "More", "/compact", "!touch x"]
    for line in lines:
        assert await chat.say(line) == "end_turn"

    assert (modes(chat), chat.asked, (folder / "notes.txt").read_text()) == (["auto"], [], "milk\n")
    parts = ["```diff\ndiff --git", "+tea\n```", r"named !\[a\](b).", "/rewind 1 files", "Restored", "Still here."]
    assert [part in chat.text() for part in [*parts, "A summary."]] == [True] * 6 + [False]
    [listed] = (await editor.agent.list_sessions(cwd=str(folder))).sessions
    assert (listed.title, chat.of("session_info_update")[0]["title"]) == ("![a](b)", "![a](b)")


async def test_a_stop_at_the_offer_of_a_plan_leaves_the_mode_and_the_conversation(editor, provider, folder):
    async def stop():
        await chat.cancel()
        return schema.RequestPermissionResponse(outcome=schema.DeniedOutcome(outcome="cancelled"))

    provider.script("A plan.", "Carried out.")
    chat = await editor.new(folder, stop)
    await chat.set_mode("plan")
    assert (await chat.say("Plan"), modes(chat), chat.statuses[0][1]) == ("cancelled", [], "completed")
    assert (await chat.say("/implement ask"), modes(chat)) == ("end_turn", ["ask"])
    assert "A plan." in [message.text for message in provider.history]


async def test_a_plan_is_carried_out_once_it_is_approved(editor, provider, folder):
    provider.script("A plan.", "A better plan.", call("write_file", path="a", content="x"), "Written.")
    chat = await editor.new(folder, "plan", "auto-edit")
    await chat.set_mode("plan")
    await chat.say("Plan")
    assert (modes(chat), len(provider.requests)) == ([], 1)
    assert await chat.say("Better") == "end_turn"
    assert (modes(chat), (folder / "a").read_text(), chat.text().endswith("Written.")) == (["auto-edit"], "x", True)
    assert [request["toolCall"]["kind"] for request in chat.asked] == ["switch_mode"] * 2


async def test_a_message_that_only_begins_like_a_command_is_sent_with_a_warning(editor, provider, folder):
    provider.script("Seen.", "Seen.")
    chat = await editor.new(folder)
    for line in ("/users returns a 500", "/status returns a 500"):
        assert (await chat.say(line), provider.history[-1].text) == ("end_turn", line)
    assert str(chat.updates).count("The message is sent as it is.") == 2


async def test_git_in_auto_mode_says_what_it_gets_and_can_be_allowed_for_the_session(editor, provider, folder):
    commit_all(folder)
    commands = ["touch a", "git add a", "git switch -c topic"]
    provider.script(*(call("shell", command=command) for command in commands), "Done.")
    chat = await editor.new(folder, "session")
    await chat.set_mode("auto")
    await chat.say("Go")
    assert [str(request).count("write access to the git repository") for request in chat.asked] == [1]
    assert (folder / ".git/refs/heads/topic").exists()
