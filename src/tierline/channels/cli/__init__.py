"""The `tierline` command. A user's mistake ends in one message and exit code 2, never in a traceback."""

import io
import logging
import re
import sys
from dataclasses import replace
from typing import Any

import click

from tierline.channels.cli import standard_input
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
from tierline.channels.cli.commands.run import GoalFlags, goal_options, print_answer, run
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
from tierline.channels.common.screen import ConsoleScreen
from tierline.core.errors import TierlineError
from tierline.foundation.models.credentials import stored_keys
from tierline.foundation.text.log_filter import escape_record
from tierline.orchestration.runner import no_session_error
from tierline.orchestration.sync import block_on

HELP_SECTIONS: dict[str, list[click.Command]] = {
    "Run and steer": [run, resume, approve, answer, signal, cancel, undo, fork, rewind],
    "Set up and check": [login, logout, inspect, trust, allowed, policy, models, doctor, completion],
    "Read and keep sessions": [sessions, log, cost, audit, export, import_, erase, prune, store],
    "Test an agent": [replay, evaluate, check],
    "Serve people and programs": [serve, token, mcp, acp, telegram],
    "Scale out": [worker, schedule, cluster],
}
_COMMAND_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]*")
_ONE_GOAL_FLAGS = ("files", "output_schema", "user", "tenant", "roles", "temporal", "queue")


class _SectionedGroup(click.Group):
    """It takes a message in place of a command, and leaves that in the context's `args`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        flags, words, _ = self.make_parser(ctx).parse_args(list(args))
        if words and words[0] in self.commands:
            is_message = "printing" in flags
        else:  # A single word is taken for a mistyped command, unless a flag rules that out.
            is_ruled_out = bool({"printing", "latest", "resumed"} & flags.keys())
            is_message = is_ruled_out or not all(map(_COMMAND_NAME.fullmatch, words[:1]))
        if not is_message:
            return super().parse_args(ctx, args)
        ctx.allow_interspersed_args = True
        return click.Command.parse_args(self, ctx, args)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        try:
            return super().resolve_command(ctx, args)
        except click.UsageError as error:
            advice = 'A message goes in quotes, and has several words: tierline "fix the tests"'
            raise click.UsageError(f"{error.format_message()}\n{advice}", ctx) from None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.commands))
        for heading, commands in HELP_SECTIONS.items():
            with formatter.section(heading):
                formatter.write_dl([(f"{one.name:{width}}", one.get_short_help_str(limit=200)) for one in commands])


@click.group(
    cls=_SectionedGroup,
    commands=[command for commands in HELP_SECTIONS.values() for command in commands],
    invoke_without_command=True,
    subcommand_metavar="[MESSAGE | COMMAND [ARGS]...]",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.option(
    "--print", "-p", "printing", is_flag=True, help="Work on the MESSAGE and what is piped, print the answer and exit."
)
@click.option(
    "--resume",
    "-r",
    "resumed",
    metavar="[SESSION]",
    is_flag=False,
    flag_value="",
    help="Go on with a conversation, by its id or name. With neither, choose one from a list.",
)
@goal_options
@click.version_option(package_name="tierline")
@click.pass_context
def cli(ctx: click.Context, /, printing: bool, resumed: str | None, **given: Any) -> int:
    """Talk to an agent that works in this folder. For one task instead: tierline run "your goal"

    \b
    tierline "fix the tests"               starts the conversation with that message
    git diff | tierline -p "Review this"   prints one answer

    \b
    Exit codes: 0 completed, 1 failed, 2 bad usage or input,
    3 waiting for a person or a signal, 4 a limit was met, 130 cancelled.
    """
    typed = [one for one in ctx.params if ctx.get_parameter_source(one) is click.ParameterSource.COMMANDLINE]
    if ctx.invoked_subcommand:
        if typed:
            raise click.UsageError(f"A command's flags go after its name: tierline {ctx.invoked_subcommand} --help")
        return 0
    if len(ctx.args) > 1:
        raise click.UsageError("Put the whole message in one pair of quotes.")
    message = "".join(ctx.args)
    flags = GoalFlags(**given)
    if resumed is not None and (flags.latest or flags.session is not None):
        raise click.UsageError("Give only one of --resume, --session and --continue.")
    if resumed:
        flags.session = flags.session_id(resumed)
        if not block_on(flags.existing_store().summary(flags.session)):
            raise no_session_error(resumed)
    elif resumed is not None:
        if printing or message:
            raise click.UsageError("With -p or a message, --resume needs a session. `tierline sessions` lists them.")
        return run_chat(replace(flags, temporal=None), "/resume")
    if printing or (message and standard_input.is_redirected()):
        return print_answer(flags, message)
    if misplaced := [one.opts[0] for one in ctx.command.params if one.name in typed and one.name in _ONE_GOAL_FLAGS]:
        raise click.UsageError(f"{misplaced[0]} is for one goal, so it needs -p or `tierline run`.")
    return run_chat(replace(flags, temporal=None), message)  # $TIERLINE_TEMPORAL is not for a conversation.


add_session_completion(cli)


def main() -> None:
    logging.getLogger("tierline.warnings").addHandler(logging.NullHandler())  # The screen shows those.
    if logging.lastResort:  # It prints what libraries log, and they quote clients and servers too.
        logging.lastResort.addFilter(escape_record)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # A model may write what the terminal's encoding lacks.
            stream.reconfigure(errors="replace")
    try:
        with stored_keys.enabled():
            sys.exit(cli.main(prog_name="tierline", standalone_mode=False))
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except (TierlineError, OSError) as error:
        ConsoleScreen().problem("error", str(error))
        sys.exit(2)
    except click.Abort:
        sys.exit(130)
