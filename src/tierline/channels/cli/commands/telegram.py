"""`tierline telegram`: serves an agent as a Telegram bot. The token comes from the environment, never a flag."""

import asyncio
import os
import re
import signal
from contextlib import suppress
from typing import Any

import click

from tierline.channels.cli.hub_options import hosted_options, open_hub
from tierline.channels.common.screen import ConsoleScreen
from tierline.channels.common.tenants import check_serves_tenant
from tierline.channels.hub import Caller
from tierline.core.errors import UsageError
from tierline.foundation.system.extras import require_extra

TOKEN_VARIABLE = "TELEGRAM_BOT_TOKEN"


@click.command()
@click.option(
    "--user",
    "listed",
    metavar="ID[@TENANT][:NAME[:ROLE,…]]",
    multiple=True,
    required=True,
    help="Someone to listen to, by numeric Telegram id. To approve calls takes the role approver. Repeatable.",
)
@click.option("--tenant", metavar="NAME", help="The tenant of each user who is listed without one.")
@click.option("--api-url", default="https://api.telegram.org", metavar="URL", help="Another Bot API server.")
@hosted_options
def telegram(listed: tuple[str, ...], tenant: str | None, api_url: str, **given: Any) -> int:
    """Answer in Telegram, as the bot whose token is in $TELEGRAM_BOT_TOKEN."""
    require_extra("telegram", "Telegram", "telegram")
    users = parse_users(listed, tenant)
    if not (token := os.environ.get(TOKEN_VARIABLE, "").strip()):
        raise UsageError(f"Set ${TOKEN_VARIABLE} to the token that @BotFather gave you for the bot.")
    if len(given["agents"]) > 1:
        raise UsageError("A bot speaks for one agent. Give --agent once, and start a bot for each of the others.")
    from tierline.channels.chat.telegram.bot import TelegramBot
    from tierline.channels.chat.telegram.bot_api import TelegramBotAPI, TelegramRateLimits

    api = TelegramBotAPI(token, api_url, TelegramRateLimits())
    hub = open_hub(**given)
    for caller in users.values():
        if "user" in caller.roles and not caller.is_operator:
            check_serves_tenant(hub.served(None).spec, caller.tenant)

    async def serve() -> None:
        _cancel_at_sigterm()
        async with api, hub:
            _print_startup_notice(api.name, users)
            await TelegramBot(hub, api, users).run()

    with suppress(asyncio.CancelledError, KeyboardInterrupt):
        asyncio.run(serve())
    return 0


def parse_users(listed: tuple[str, ...], default_tenant: str | None = None) -> dict[int, Caller]:
    users: dict[int, Caller] = {}
    for entry in listed:
        account, name, roles = (part.strip() for part in [*entry.split(":", 2), "", ""][:3])
        id, names_tenant, tenant = (part.strip() for part in account.partition("@"))
        if not re.fullmatch("[1-9][0-9]{0,17}", id):
            raise UsageError(f"--user {entry!r:.60} must begin with a numeric id. A @username can change hands.")
        if int(id) in users:
            raise UsageError(f"--user {id} is given twice. Put all their roles in one, as in {id}:NAME:user,approver.")
        named = [role for role in roles.split(",") if role.strip()]
        users[int(id)] = Caller(name or f"telegram-{id}", named or ["user"], tenant if names_tenant else default_tenant)
    return users


def _cancel_at_sigterm() -> None:
    """As Ctrl-C does, so that the hub drains."""
    if task := asyncio.current_task():
        with suppress(NotImplementedError):  # On Windows.
            task.get_loop().add_signal_handler(signal.SIGTERM, task.cancel)


def _print_startup_notice(bot: str, users: dict[int, Caller]) -> None:
    click.echo(f"Answering as @{bot}, for {', '.join(caller.name for caller in users.values())}.", err=True)
    if not any("approver" in caller.roles for caller in users.values()):
        ConsoleScreen().problem("warning", "Nobody listed can approve a call. For that: --user ID:NAME:user,approver")
