"""The `tierline` command. A user's mistake ends in one message and exit code 2, never in a traceback."""

import io
import logging
import sys
from typing import Any

import click

from tierline.channels.cli.commands.acp import acp
from tierline.channels.cli.commands.allowed import allowed
from tierline.channels.cli.commands.approve_and_answer import answer, approve
from tierline.channels.cli.commands.audit import audit
from tierline.channels.cli.commands.cancel import cancel
from tierline.channels.cli.commands.chat import run_chat
from tierline.channels.cli.commands.check import check
from tierline.channels.cli.commands.cluster import cluster
from tierline.channels.cli.commands.completion import add_session_completion, completion
from tierline.channels.cli.commands.cost import cost
from tierline.channels.cli.commands.doctor import doctor
from tierline.channels.cli.commands.erase import erase
from tierline.channels.cli.commands.eval import evaluate
from tierline.channels.cli.commands.export_and_import import export, import_
from tierline.channels.cli.commands.fork import fork
from tierline.channels.cli.commands.inspect import inspect
from tierline.channels.cli.commands.log import log
from tierline.channels.cli.commands.login import login, logout
from tierline.channels.cli.commands.mcp import mcp
from tierline.channels.cli.commands.models import models
from tierline.channels.cli.commands.policy import policy
from tierline.channels.cli.commands.prune import prune
from tierline.channels.cli.commands.replay import replay
from tierline.channels.cli.commands.resume import resume
from tierline.channels.cli.commands.rewind import rewind
from tierline.channels.cli.commands.run import run
from tierline.channels.cli.commands.schedule import schedule
from tierline.channels.cli.commands.serve import serve
from tierline.channels.cli.commands.sessions import sessions
from tierline.channels.cli.commands.signal import signal
from tierline.channels.cli.commands.store import store
from tierline.channels.cli.commands.telegram import telegram
from tierline.channels.cli.commands.token import token
from tierline.channels.cli.commands.trust import trust
from tierline.channels.cli.commands.undo import undo
from tierline.channels.cli.commands.worker import worker
from tierline.channels.cli.options import CommandFlags, run_options, strategy_option
from tierline.channels.common.screen import ConsoleScreen
from tierline.core.errors import TierlineError
from tierline.foundation.models.credentials import stored_keys
from tierline.foundation.text.log_filter import escape_record

HELP_SECTIONS: dict[str, list[click.Command]] = {
    "Run and steer": [run, resume, approve, answer, signal, cancel, undo, fork, rewind],
    "Set up and check": [login, logout, inspect, trust, allowed, policy, models, doctor, completion],
    "Read and keep sessions": [sessions, log, cost, audit, export, import_, erase, prune, store],
    "Test an agent": [replay, evaluate, check],
    "Serve people and programs": [serve, token, mcp, acp, telegram],
    "Scale out": [worker, schedule, cluster],
}


class _SectionedGroup(click.Group):
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.commands))
        for heading, commands in HELP_SECTIONS.items():
            with formatter.section(heading):
                formatter.write_dl([(f"{one.name:{width}}", one.get_short_help_str(limit=200)) for one in commands])


@click.group(
    cls=_SectionedGroup,
    commands=[command for commands in HELP_SECTIONS.values() for command in commands],
    invoke_without_command=True,
    subcommand_metavar="[COMMAND [ARGS]...]",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.option("--continue", "-c", "latest", is_flag=True, help="Go on with this folder's last conversation.")
@click.option("--session", metavar="ID", help="Go on with this conversation, or start it under this id.")
@strategy_option
@run_options
@click.version_option(package_name="tierline")
@click.pass_context
def cli(ctx: click.Context, /, session: str | None, latest: bool, **given: Any) -> int:
    """Talk to an agent that works in this folder. For one task instead: tierline run "your goal"

    \b
    Exit codes: 0 completed, 1 failed, 2 bad usage or input,
    3 waiting for a person or a signal, 4 a limit was met, 130 cancelled.
    """
    if ctx.invoked_subcommand is None:
        return run_chat(CommandFlags(**given), session, latest)
    if any(ctx.get_parameter_source(name) is click.ParameterSource.COMMANDLINE for name in ctx.params):
        raise click.UsageError(f"A command's flags go after its name: tierline {ctx.invoked_subcommand} --help")
    return 0


add_session_completion(cli)


def main() -> None:
    logging.getLogger("tierline.warnings").addHandler(logging.NullHandler())  # The screen shows those.
    if logging.lastResort:  # It prints what libraries log, and they quote clients and servers too.
        logging.lastResort.addFilter(escape_record)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # A model may write what the terminal's encoding lacks.
            stream.reconfigure(errors="replace")
    stored_keys.enable()
    try:
        sys.exit(cli.main(prog_name="tierline", standalone_mode=False))
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except (TierlineError, OSError) as error:
        ConsoleScreen().problem("error", str(error))
        sys.exit(2)
    except click.Abort:
        sys.exit(130)
