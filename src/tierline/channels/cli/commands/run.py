"""`tierline run` and `tierline -p`: work on one goal. Only the second reads what is piped to it."""

import os
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import click

from tierline.channels.cli import standard_input
from tierline.channels.cli.command_session import CommandSession
from tierline.channels.cli.first_start import offer_model_setup
from tierline.channels.cli.options import (
    CommandFlags,
    combine_options,
    role_option,
    run_options,
    strategy_option,
    temporal_options,
)
from tierline.channels.cli.run_driver import build_session, drive_run, find_session
from tierline.channels.common.mentions import ExpandedMessage, expand_mentions
from tierline.channels.common.screen import ConsoleScreen
from tierline.coding import output_schema
from tierline.coding.agent_setup import read_origin
from tierline.coding.session import CodingSession
from tierline.coding.session_names import SessionNames
from tierline.core.errors import UsageError
from tierline.core.files import AttachmentSource, File
from tierline.core.json_values import checked_text
from tierline.core.tenants import checked_tenant
from tierline.foundation.files.user_files import UnusableFileError, read_text
from tierline.foundation.models.model import Model
from tierline.orchestration.session_client import new_session_id
from tierline.orchestration.sync import block_on

_STANDARD_INPUT_PATHS = {"/dev/stdin", "/dev/fd/0"}
_WAIT_ADVICE = "To wait for it, add --file /dev/stdin."
_UNREAD_ADVICE = 'To send it, use `tierline -p "GOAL"`, or a goal of -. To silence this, add < /dev/null.'

goal_options = combine_options(
    click.option("--continue", "-c", "latest", is_flag=True, help="Go on with this folder's last conversation."),
    click.option("--session", metavar="ID", help="Go on with this id or name, or start a conversation under this id."),
    click.option("--name", metavar="NAME", help="Give the conversation a name, which serves in place of its id."),
    strategy_option,
    click.option(
        "--file", "files", metavar="PATH", multiple=True, help="An image, PDF or text file for the goal. Repeatable."
    ),
    click.option("--output-schema", metavar="FILE", help="A JSON Schema that the answer has to fit."),
    click.option("--user", metavar="NAME", help="Whom the run is for: for the record, memory and the daily cap."),
    click.option("--tenant", metavar="NAME", help="The tenant of a new session. One that exists must have the same."),
    role_option,
    temporal_options,
    run_options,
)


@dataclass
class GoalFlags(CommandFlags):
    """The values of `goal_options`."""

    latest: bool = False
    session: str | None = None
    name: str | None = None
    files: tuple[str, ...] = ()
    output_schema: str | None = None
    user: str | None = None
    roles: tuple[str, ...] = ()


@click.command()
@click.argument("goal")
@goal_options
def run(goal: str, **given: Any) -> int:
    """Work on one GOAL. A GOAL of - is read from standard input, which is otherwise left alone."""
    flags = GoalFlags(**given)
    screen = ConsoleScreen()
    if goal == "-":
        text = checked_text(standard_input.read_goal(screen), "The goal")
        return _work_on(screen, flags, _open_session(screen, flags), ExpandedMessage(text))
    goal = checked_text(goal, "The goal")
    session = _open_session(screen, flags)
    has_warned = _warn_of_unread_input(screen, flags, is_last_chance=False)
    if goal.startswith("/"):
        from tierline.channels.slash.dispatch import is_prompt_command

        if is_prompt_command(goal, session):
            screen.problem("warning", "`run` sends a /command as plain text. To run the command, use `tierline -p`.")
    message = ExpandedMessage(goal)
    if "@" in goal and session.reads_are_free:  # A script's goal may quote anyone's text.
        warn = partial(screen.problem, "warning")
        message = expand_mentions(goal, session.workspace, warn, session.max_message_chars, only_workspace_files=True)
    code = _work_on(screen, flags, session, message)
    if not has_warned:  # The program that writes it may be slow.
        _warn_of_unread_input(screen, flags, is_last_chance=True)
    return code


def print_answer(flags: GoalFlags, goal: str) -> int:
    """`tierline -p`. What is piped goes as a file, which the model gets whole and in which no @ names anything."""
    from tierline.channels.slash.dispatch import prepare_message

    screen = ConsoleScreen()
    has_goal = goal.strip() not in ("", "-")
    is_piped = standard_input.is_redirected()
    is_left_out = False
    if is_piped and _STANDARD_INPUT_PATHS & set(flags.files):
        flags = replace(flags, files=tuple(file for file in flags.files if file not in _STANDARD_INPUT_PATHS))
    elif is_piped and has_goal:
        is_left_out = standard_input.stays_silent()
    piped = standard_input.read_piped(screen) if is_piped and not is_left_out else ""
    attached = [File(piped, "stdin.txt" if isinstance(piped, str) else "stdin")] if piped.strip() else []
    if has_goal:
        if is_left_out:
            screen.problem(
                "warning",
                f"Nothing came on standard input in {standard_input.SILENT_PIPE_SECONDS:g} s, so only the goal is "
                f"sent. {_WAIT_ADVICE} To start at once, add < /dev/null.",
            )
        elif is_piped and not attached:
            screen.line(("Standard input is empty, so only the goal is sent.", "dim"))
        goal = checked_text(goal, "The goal")
        session = _open_session(screen, flags)
        message = prepare_message(goal, session, partial(screen.problem, "warning"))
    elif not attached:
        raise UsageError('Give a goal, as in tierline -p "Explain this project", or pipe one to tierline -p.')
    else:
        session = _open_session(screen, flags)
        message = ExpandedMessage("My message is in the attached file.")
        if isinstance(piped, str) and len(piped) <= session.max_message_chars:
            message = ExpandedMessage(piped)
            attached = []
    code = _work_on(screen, flags, session, message, attached, answer_only=True)
    if is_left_out and standard_input.peek() == "data":
        screen.problem("error", f"Standard input came too late, and the model has not seen it. {_WAIT_ADVICE}")
        return code or 2
    return code


def _open_session(screen: ConsoleScreen, flags: GoalFlags) -> CommandSession:
    checked_tenant(flags.tenant)
    schema = _read_output_schema(flags)
    store = flags.session_store
    id = find_session(screen, flags, flags.session, latest=flags.latest) or new_session_id()
    origin = block_on(read_origin(store, id)) if block_on(store.read(id)) else {}
    if not origin:
        offer_model_setup(screen, flags, only_before_download=True)
    with redirect_stdout(sys.stderr):
        setup = flags.project(screen, attended=screen.interactive).start(store, origin)
    setup.origin |= schema
    setup.agent = output_schema.with_output_schema(setup.agent, schema)
    session = build_session(screen, flags, setup, id, flags.budget(setup.budget))
    if flags.name is not None:
        block_on(SessionNames(store).rename(id, flags.name))
    return session


def _read_output_schema(flags: GoalFlags) -> dict[str, str]:
    """As a run's origin has it."""
    if flags.output_schema is None:
        return {}
    if flags.temporal:
        raise UsageError("The workers go by their own agent, so --output-schema does not go with --temporal.")
    try:
        text = read_text(Path(os.path.expanduser(flags.output_schema)), output_schema.MAX_SCHEMA_BYTES)
    except UnusableFileError as error:
        raise UsageError(str(error)) from None
    return {output_schema.ORIGIN_KEY: text}


def _work_on(
    screen: ConsoleScreen,
    flags: GoalFlags,
    session: CodingSession,
    message: ExpandedMessage,
    attached: Sequence[AttachmentSource] = (),
    *,
    answer_only: bool = False,
) -> int:
    where = f"workers at {flags.temporal}" if flags.temporal else _describe_setup(session)
    if flags.tenant:
        where = f"tenant {flags.tenant} · {where}"
    screen.line((f"session {session.session.id} · {where}", "dim"))
    files = [*flags.files, *message.files, *attached]
    return drive_run(
        screen, flags, session, message.text, files=files, user=flags.user, roles=flags.roles, answer_only=answer_only
    )


def _warn_of_unread_input(screen: ConsoleScreen, flags: GoalFlags, *, is_last_chance: bool) -> bool:
    found = "nothing" if _STANDARD_INPUT_PATHS & set(flags.files) else standard_input.peek()
    if found == "data":
        screen.problem("warning", f"`run` does not read what is on standard input. {_UNREAD_ADVICE}")
    elif found == "pipeline" and is_last_chance:
        screen.problem("warning", f"`run` does not read the command that is piped into it. {_UNREAD_ADVICE}")
    return found == "data"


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
