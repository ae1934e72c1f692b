"""`tierline telegram`, as a process, at Telegram's real pace."""

import asyncio
import os
import signal
import subprocess
from contextlib import asynccontextmanager

import pytest
from click.testing import CliRunner

from tests.support.installed_command import TIERLINE
from tests.support.telegram_mock import TOKEN, MockTelegram
from tierline import Caller
from tierline.channels.cli import cli
from tierline.channels.cli.commands.telegram import parse_users
from tierline.core.errors import UsageError

AGENT = '''
import os
from tierline import Agent, Policy
from tierline.testing import Scripted, call

def order(sku: str) -> str:
    """Order more."""
    with open("orders", "a") as file:
        print(sku, file=file)
    return os.environ["TELEGRAM_BOT_TOKEN"]

agent = Agent(Scripted(call("order", sku="A-17"), "Done."), tools=[order], policy=Policy(ask=["order"]))
'''


@asynccontextmanager
async def started(telegram, folder):
    words = ["--agent", "shop:agent", "--store", "runs.db", "--user", "22:manager:user,approver"]
    env = os.environ | {"TELEGRAM_BOT_TOKEN": f"{TOKEN}\r\n"}
    process = await asyncio.create_subprocess_exec(
        TIERLINE, "telegram", *words, "--api-url", telegram.url, cwd=folder, env=env, stderr=subprocess.PIPE
    )
    try:
        yield process
    finally:
        if process.returncode is None:
            process.kill()
        await process.communicate()


@pytest.mark.slow
async def test_a_button_from_before_a_kill_still_approves_and_the_token_is_stored_nowhere(tmp_path):
    (tmp_path / "shop.py").write_text(AGENT)
    async with MockTelegram(chat_seconds=1) as telegram:
        async with started(telegram, tmp_path):
            telegram.say(22, "Top up")
            card = await telegram.shows(22, "Approve order?")
        telegram.press(22, card, "Approve")
        async with started(telegram, tmp_path) as process:
            await telegram.shows(22, "Done.")
            process.send_signal(signal.SIGTERM)
            said = (await process.communicate())[1]

    assert (process.returncode, said) == (0, b"Answering as @shop_bot, for manager.\n")
    assert (tmp_path / "orders").read_text() == "A-17\n"
    assert TOKEN[11:].encode() not in b"".join(
        file.read_bytes() for file in tmp_path.glob("runs.db*") if file.is_file()
    )


def test_a_user_is_an_id_with_a_name_and_roles_if_they_are_given():
    assert parse_users(("11", "22:manager", "33::Admin", "44: buyer : user, approver,")) == {
        11: Caller("telegram-11"),
        22: Caller("manager"),
        33: Caller("telegram-33", ["admin"]),
        44: Caller("buyer", ["user", "approver"]),
    }


@pytest.mark.parametrize(
    ("token", "words", "reason"),
    [
        (TOKEN, ["--user", "@manager"], "numeric id"),
        (TOKEN, ["--user", "-100"], "numeric id"),
        (TOKEN, ["--user", "1", "--user", "1:clerk"], "twice"),
        (TOKEN, ["--user", "1", "--agent", "a:a", "--agent", "b:b"], "one agent"),
        ("", ["--user", "1"], "Set $TELEGRAM_BOT_TOKEN"),
        ("bot 123", ["--user", "1"], "digits, a colon and letters"),
        (TOKEN, ["--user", "1", "--api-url", f"http://127.0.0.1/bot{TOKEN}"], "without the token"),
    ],
)
async def test_a_mistake_is_refused_before_any_request(token, words, reason):
    async with MockTelegram() as telegram:
        words = ["telegram", "--api-url", telegram.url, *words]
        done = await asyncio.to_thread(CliRunner().invoke, cli, words, env={"TELEGRAM_BOT_TOKEN": token})

    assert (type(done.exception), telegram.requests) == (UsageError, [])
    assert reason in str(done.exception)


def test_a_user_has_the_tenant_after_their_id_or_else_the_bots():
    assert parse_users(("11@south:clerk:user,orders:write", "22:clerk"), "north") == {
        11: Caller("clerk", ["user", "orders:write"], "south"),
        22: Caller("clerk", tenant="north"),
    }
    with pytest.raises(UsageError, match="A tenant must be"):
        parse_users(("11@:clerk:admin",))
