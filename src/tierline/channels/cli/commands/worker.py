"""`tierline worker` and `tierline schedule`: the commands that run agents through Temporal."""

from __future__ import annotations

import asyncio
import signal
import sys
from typing import TYPE_CHECKING, Any

import click

from tierline.channels.cli.hub_options import hosted_options, open_hub
from tierline.channels.cli.options import (
    CommandFlags,
    combine_options,
    fleet_options,
    json_option,
    role_option,
    store_option,
)
from tierline.channels.common.screen import ConsoleScreen
from tierline.channels.hub import Hub
from tierline.channels.temporal import create_temporal_engine
from tierline.core.errors import UsageError
from tierline.core.events import InputReceived
from tierline.core.json_values import checked_name, checked_roles, checked_text
from tierline.foundation.system.extras import require_extra
from tierline.orchestration.sync import block_on

if TYPE_CHECKING:
    from tierline.channels.temporal.client import TemporalEngine
    from tierline.channels.temporal_worker.schedules import TemporalScheduleClient

NO_ADDRESS_MESSAGE = "Name the Temporal server with --temporal HOST:PORT. To try it on this machine: tierline cluster"


@click.command()
@click.option(
    "--slots", type=click.IntRange(1, 10_000), default=200, help="Runs of each agent at once. By default 200."
)
@click.option("--access", metavar="FILE", help="The server's file of tokens, so that revoked roles stop counting.")
@hosted_options
def worker(slots: int, access: str | None, temporal: str | None, queue: str, **given: Any) -> int:
    """Run the sessions that `serve`, `run` and schedules hand to Temporal."""
    if not temporal:
        raise UsageError(NO_ADDRESS_MESSAGE)
    hub = open_hub(temporal=None, queue=queue, **given)
    if access:
        require_extra("serve", "Reading an access file", "jwt")
        from tierline.channels.http.auth.authenticator import TokenAuthenticator

        TokenAuthenticator(access, hub)  # The hub keeps it, as its directory of roles.
    asyncio.run(_run_until_signal(hub, create_temporal_engine(temporal, queue, hub.store), slots))
    return 0


async def _run_until_signal(hub: Hub, fleet: TemporalEngine, slots: int) -> None:
    from tierline.channels.temporal_worker.worker import run_workers

    loop = asyncio.get_running_loop()
    stop = asyncio.Event()

    def drain(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_DFL)  # A second one ends it at once.
        loop.call_soon_threadsafe(stop.set)

    def ready() -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, drain)
        print(f"Working for {', '.join(hub.agents)} on {fleet.queue} at {fleet.address}", file=sys.stderr, flush=True)

    await run_workers(hub, fleet, slots, ready, stop)


@click.group()
def schedule() -> None:
    """Run an agent on a cron, through Temporal. Workers do the running."""


schedule_options = combine_options(fleet_options, store_option)


def _open_schedules(flags: CommandFlags) -> TemporalScheduleClient:
    if not flags.temporal:
        raise UsageError(NO_ADDRESS_MESSAGE)
    fleet = create_temporal_engine(flags.temporal, flags.queue, flags.journals)
    from tierline.channels.temporal_worker.schedules import TemporalScheduleClient

    return TemporalScheduleClient(fleet, flags.journals)


def _warn_if_no_workers(schedules: TemporalScheduleClient, agent: str) -> None:
    if not block_on(schedules.fleet.has_workers(agent)):
        queue = schedules.fleet.queue_of(agent)
        ConsoleScreen().problem("warning", f"No worker of {queue} is running. Start one, or check --agent and --queue.")


@schedule.command()
@click.argument("name")
@click.argument("cron")
@click.argument("goal")
@click.option("--timezone", default="UTC", metavar="ZONE", help="Such as Europe/Zurich. By default UTC.")
@click.option("--agent", metavar="MODULE:NAME", help="An Agent in Python. By default the workers' folder's own.")
@click.option("--user", metavar="NAME", help="Whom the runs are for, and who owns their sessions.")
@role_option
@schedule_options
def add(name: str, cron: str, goal: str, timezone: str, user: str | None, roles: tuple[str, ...], **given: Any) -> None:
    """Give the agent a GOAL in a new session, at the times of a CRON such as '0 9 * * MON-FRI'."""
    flags = CommandFlags(**given)
    message = InputReceived(checked_text(goal, "The goal"), roles=checked_roles(roles))
    agent = flags.python_agent.name if flags.python_agent else "agent"
    schedules = _open_schedules(flags)
    block_on(schedules.add(name, cron, timezone, agent, message, None if user is None else checked_name(user, "user")))
    first = block_on(schedules.describe(name)).next
    ConsoleScreen().line(
        f"Added {name}. " + (f"It first runs at {first:%Y-%m-%d %H:%M} UTC." if first else "It never runs.")
    )
    _warn_if_no_workers(schedules, agent)


@schedule.command("list")
@json_option
@schedule_options
def list_schedules(**given: Any) -> None:
    """Show the schedules, and when each next runs."""
    flags = CommandFlags(**given)
    screen = ConsoleScreen()
    found = block_on(_open_schedules(flags).all())
    if flags.as_json:
        screen.json([one._asdict() | {"next": one.next and one.next.isoformat()} for one in found])
    elif not found:
        screen.line("There are no schedules. Add one with: tierline schedule add NAME CRON GOAL")
    for one in () if flags.as_json else found:
        next = f"next {one.next:%Y-%m-%d %H:%M} UTC" if one.next else "paused" if one.paused else "never"
        screen.row("  ".join([one.name, one.when, next, one.agent, " ".join(one.goal.split())[:60]]))


@schedule.command("run")
@click.argument("name")
@schedule_options
def run_now(name: str, **given: Any) -> None:
    """Run a schedule once, now."""
    block_on((schedules := _open_schedules(CommandFlags(**given))).fire(name))
    ConsoleScreen().line(f"Started {name}. `tierline sessions` shows its session.")
    if agent := block_on(schedules.describe(name)).agent:
        _warn_if_no_workers(schedules, agent)


@schedule.command()
@click.argument("name")
@schedule_options
def remove(name: str, **given: Any) -> None:
    """Remove a schedule. Its sessions stay."""
    block_on(_open_schedules(CommandFlags(**given)).remove(name))
    ConsoleScreen().line(f"Removed {name}.")


COMMANDS = (worker, schedule)
