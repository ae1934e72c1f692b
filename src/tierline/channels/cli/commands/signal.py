"""`tierline signal`: sends a signal to a session from any process. Only the agent can check its value's type."""

from typing import Any

import click
import msgspec

from tierline.channels.cli.commands.completion import complete_signal_name
from tierline.channels.cli.options import CommandFlags, by_option, run_options, temporal_options
from tierline.channels.cli.run_driver import describe_next_step, drive_run, reopen_session
from tierline.channels.common.format import format_signals
from tierline.channels.common.screen import ConsoleScreen
from tierline.core.errors import SessionBusyError, UsageError
from tierline.core.limits import SIGNAL_RETENTION_DAYS
from tierline.orchestration.journal import read_state
from tierline.orchestration.session_client import SessionClient
from tierline.orchestration.signals import new_signal
from tierline.orchestration.sync import block_on


@click.command()
@click.argument("session")
@click.argument("name", shell_complete=complete_signal_name)
@click.argument("value", metavar="[JSON]", default="true")
@click.option("--key", metavar="TEXT", help="An idempotency key. Of the signals with one name and key, one counts.")
@click.option("--resume", "resuming", is_flag=True, help="Then go on with the run.")
@by_option
@temporal_options
@run_options
def signal(session: str, name: str, value: str, key: str | None, resuming: bool, by: str | None, **given: Any) -> int:
    """Send the signal NAME to a SESSION that waits for it, or will. Its value is JSON, by default true."""
    flags = CommandFlags(**given)
    session = flags.session_id(session)
    screen = ConsoleScreen()
    parsed = _parse_value(value)
    event = new_signal(name, parsed, key)
    client = SessionClient(flags.existing_store(), session)
    if resuming or flags.agent:  # First, so that a mistake in the flags sends nothing.
        coding_session, budget = reopen_session(screen, flags, session)
        client = coding_session.session
    before = block_on(read_state(flags.existing_store(), session)).signals
    block_on(client.signal(name, parsed, key=key, by=by))
    result = block_on(client.result())
    if event.key in before.keys:
        done = f"The signal {name} has come with this key before, so it does not count again."
    elif before.wait_for(event):
        done = f"Sent {name}." if resuming else f"Sent {name}. {describe_next_step(flags, result)}"
    else:
        done = f"No open wait takes {name}, so it is kept for {SIGNAL_RETENTION_DAYS} days."
        if result.waiting_for:
            done += f" The session waits for {format_signals(result.waiting_for)}."
    screen.line(done)
    if not resuming:
        if flags.as_json:
            flags.print_json_result(screen, result)
        return 0
    try:
        return drive_run(screen, flags, coding_session, budget=budget)
    except SessionBusyError:
        screen.line("The run is going on in another process.")
        return 0


def _parse_value(text: str) -> object:
    try:
        return msgspec.json.decode(text)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        examples = """'{"cents": 500}' or '"paid"'"""
        raise UsageError(f"A signal's value must be JSON, such as {examples} ({error}).") from None
