"""`tierline schedule`: adds, lists, runs and removes the schedules that Temporal keeps."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from tierline.channels.cli.options import (
    CommandFlags,
    combine_options,
    json_option,
    role_option,
    store_option,
    temporal_options,
)
from tierline.channels.common.screen import ConsoleScreen
from tierline.channels.common.tenants import check_serves_tenant
from tierline.channels.temporal import create_temporal_engine
from tierline.core.errors import UsageError
from tierline.core.events import InputReceived
from tierline.core.json_values import checked_name, checked_roles, checked_text
from tierline.core.tenants import checked_tenant
from tierline.orchestration.sync import block_on

if TYPE_CHECKING:
    from tierline.channels.temporal_worker.schedules import ScheduleSummary, TemporalScheduleClient
from tierline.channels.cli.options import NO_TEMPORAL_MESSAGE

schedule_options = combine_options(temporal_options, store_option)


@click.group()
def schedule() -> None:
    """Run an agent on a cron, through Temporal. Workers do the running."""


@schedule.command()
@click.argument("name")
@click.argument("cron")
@click.argument("goal")
@click.option("--timezone", default="UTC", metavar="ZONE", help="Such as Europe/Zurich. By default UTC.")
@click.option("--agent", metavar="MODULE:NAME", help="An Agent in Python. By default the workers' folder's own.")
@click.option("--user", metavar="NAME", help="Whom the runs are for, and who owns their sessions.")
@click.option("--tenant", metavar="NAME", help="The tenant that their sessions belong to.")
@role_option
@schedule_options
def add(
    name: str,
    cron: str,
    goal: str,
    timezone: str,
    user: str | None,
    tenant: str | None,
    roles: tuple[str, ...],
    **given: Any,
) -> None:
    """Give the agent a GOAL in a new session, at the times of a CRON such as '0 9 * * MON-FRI'."""
    flags = CommandFlags(**given)
    message = InputReceived(checked_text(goal, "The goal"), roles=checked_roles(roles))
    agent = flags.python_agent.name if flags.python_agent else "agent"
    user = None if user is None else checked_name(user, "user")
    tenant = checked_tenant(tenant)
    if flags.python_agent:
        check_serves_tenant(flags.python_agent.spec, tenant)
    schedules = _open_schedules(flags)
    block_on(schedules.add(name, cron, timezone, agent, message, user, tenant))
    first = block_on(schedules.describe(name)).next
    when = f"It first runs at {first:%Y-%m-%d %H:%M} UTC." if first else "It never runs."
    ConsoleScreen().line(f"Added {name}. {when}")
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
        screen.json([_schedule_json(one) for one in found])
        return
    if not found:
        screen.line("There are no schedules. Add one with: tierline schedule add NAME CRON GOAL")
    for one in found:
        if one.next:
            next_run = f"next {one.next:%Y-%m-%d %H:%M} UTC"
        elif one.paused:
            next_run = "paused"
        else:
            next_run = "never"
        agent = f"{one.agent} for {one.tenant}" if one.tenant else one.agent
        screen.row("  ".join([one.name, one.when, next_run, agent, " ".join(one.goal.split())[:60]]))


@schedule.command("run")
@click.argument("name")
@schedule_options
def run_now(name: str, **given: Any) -> None:
    """Run a schedule once, now."""
    schedules = _open_schedules(CommandFlags(**given))
    block_on(schedules.fire(name))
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


def _schedule_json(summary: ScheduleSummary) -> dict[str, Any]:
    fields = summary._asdict() | {"next": summary.next and summary.next.isoformat()}
    if summary.tenant is None:
        del fields["tenant"]
    return fields


def _open_schedules(flags: CommandFlags) -> TemporalScheduleClient:
    if not flags.temporal:
        raise UsageError(NO_TEMPORAL_MESSAGE)
    engine = create_temporal_engine(flags.temporal, flags.queue, flags.session_store)
    from tierline.channels.temporal_worker.schedules import TemporalScheduleClient

    return TemporalScheduleClient(engine, flags.session_store)


def _warn_if_no_workers(schedules: TemporalScheduleClient, agent: str) -> None:
    if not block_on(schedules.engine.has_workers(agent)):
        queue = schedules.engine.queue_of(agent)
        ConsoleScreen().problem("warning", f"No worker of {queue} is running. Start one, or check --agent and --queue.")
