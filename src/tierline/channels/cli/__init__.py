"""The `tierline` command. A user's mistake ends in one message and exit code 2, never in a traceback."""

import io
import logging
import sys
from typing import Any

import click

from tierline.channels.cli import (
    auditing,
    chatting,
    cluster,
    completing,
    costing,
    doctor,
    editing,
    evaluating,
    explaining,
    fleet,
    inspecting,
    keeping,
    models,
    reading,
    replaying,
    rewinding,
    running,
    service,
    serving,
    steering,
    storing,
    telegram,
)
from tierline.channels.cli.options import Flags, run_options
from tierline.channels.cli.screen import Screen
from tierline.core.errors import TierlineError


@click.group(
    invoke_without_command=True,
    subcommand_metavar="[COMMAND [ARGS]...]",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.option("--continue", "-c", "latest", is_flag=True, help="Go on with this folder's last conversation.")
@click.option("--session", metavar="ID", help="Go on with this conversation, or start it under this id.")
@click.option("--strategy", metavar="NAME", help="How the agent works: react (the default), codeact, plan or research.")
@run_options
@click.version_option(package_name="tierline")
@click.pass_context
def cli(ctx: click.Context, /, session: str | None, latest: bool, **given: Any) -> int:
    """Talk to an agent that works in this folder. For one task instead: tierline run "your goal"

    \b
    Exit codes: 0 completed, 1 failed, 2 bad usage or input,
    3 waiting for a person, 4 a limit was met, 130 cancelled.
    """
    if ctx.invoked_subcommand is None:
        return chatting.converse(Flags(**given), session, latest)
    if any(ctx.get_parameter_source(name) is click.ParameterSource.COMMANDLINE for name in ctx.params):
        raise click.UsageError(f"A command's flags go after its name: tierline {ctx.invoked_subcommand} --help")
    return 0


for module in (
    running,
    steering,
    rewinding,
    reading,
    models,
    doctor,
    fleet,
    cluster,
    service,
    serving,
    telegram,
    editing,
    evaluating,
    replaying,
    inspecting,
    explaining,
    completing,
):
    for command in module.COMMANDS:
        cli.add_command(command)
for command in (*auditing.COMMANDS, *keeping.COMMANDS, *costing.COMMANDS, *storing.COMMANDS):
    cli.add_command(command)
for command in (cli, *cli.commands.values(), *auditing.audit.commands.values()):
    for parameter in command.params:
        if parameter.name == "session":
            parameter.type = completing.SessionId()


def main() -> None:
    logging.getLogger("tierline.warnings").addHandler(logging.NullHandler())  # The screen shows those.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # A model may write what the terminal's encoding lacks.
            stream.reconfigure(errors="replace")
    try:
        sys.exit(cli.main(prog_name="tierline", standalone_mode=False))
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except (TierlineError, OSError) as error:
        Screen().problem("error", str(error))
        sys.exit(2)
    except click.Abort:
        sys.exit(130)
