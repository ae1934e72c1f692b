"""`tierline run`: works on one goal."""

import sys
from contextlib import redirect_stdout
from typing import Any

import click

from tierline.channels.cli.options import CommandFlags, role_option, run_options, strategy_option, temporal_options
from tierline.channels.cli.run_driver import build_session, drive_run
from tierline.channels.common.screen import ConsoleScreen
from tierline.coding.agent_setup import read_origin
from tierline.coding.session import CodingSession
from tierline.core.errors import UsageError
from tierline.core.json_values import checked_name, checked_text
from tierline.core.limits import MAX_TEXT
from tierline.core.tenants import checked_tenant
from tierline.foundation.models.model import Model
from tierline.orchestration.session_client import new_session_id
from tierline.orchestration.sync import block_on


@click.command()
@click.argument("goal")
@click.option("--session", metavar="ID", help="Go on with this conversation, or start it under this id.")
@strategy_option
@click.option(
    "--file", "files", metavar="PATH", multiple=True, help="An image, PDF or text file for the goal. Repeatable."
)
@click.option("--user", metavar="NAME", help="Whom the run is for: for the record, memory and the daily cap.")
@click.option("--tenant", metavar="NAME", help="The tenant of a new session. One that exists must have the same.")
@role_option
@temporal_options
@run_options
def run(
    goal: str, session: str | None, files: tuple[str, ...], user: str | None, roles: tuple[str, ...], **given: Any
) -> int:
    """Work on one GOAL. A GOAL of - is read from standard input."""
    flags = CommandFlags(**given)
    checked_tenant(flags.tenant)
    screen = ConsoleScreen()
    goal = checked_text(_read_stdin() if goal == "-" else goal, "The goal")
    id = new_session_id() if session is None else checked_name(session, "A session id")
    origin = block_on(read_origin(flags.session_store, id)) if block_on(flags.session_store.read(id)) else {}
    with redirect_stdout(sys.stderr):
        setup = flags.project(screen, attended=screen.interactive).start(flags.session_store, origin)
    coding_session = build_session(screen, flags, setup, id, flags.budget(setup.budget))
    where = f"workers at {flags.temporal}" if flags.temporal else _describe_setup(coding_session)
    if flags.tenant:
        where = f"tenant {flags.tenant} · {where}"
    screen.line((f"session {id} · {where}", "dim"))
    return drive_run(screen, flags, coding_session, goal, files=files, user=user, roles=roles)


def _describe_setup(session: CodingSession) -> str:
    model = session.model
    text = model.name
    if isinstance(model, Model) and model.chosen_by:
        text += f" (because {model.chosen_by} is set)"
    if session.mode != "ask":
        text += f" · mode {session.mode}"
    if session.sandbox == "off":
        text += " · no sandbox"
    return text


def _read_stdin() -> str:
    try:
        data = sys.stdin.buffer.read(4 * MAX_TEXT + 4)
        if len(data) > 4 * MAX_TEXT + 3:
            raise UsageError(f"The goal has more than {MAX_TEXT:,} characters. Put it in a file.")
        return data.decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError:
        raise UsageError("Standard input is not UTF-8 text. Convert it to UTF-8.") from None
