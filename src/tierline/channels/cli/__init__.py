"""The `tierline` command. A user's mistake ends in one message and exit code 2, never in a traceback."""

import io
import logging
import sys
from typing import Any

import click

from tierline.channels.cli.commands import (
    acp,
    audit,
    chat,
    cluster,
    completion,
    cost,
    doctor,
    inspect,
    mcp,
    models,
    policy,
    replay,
    retention,
    rewind,
    run,
    serve,
    session_control,
    sessions,
    store,
    telegram,
    worker,
)
from tierline.channels.cli.commands import eval as evaluating
from tierline.channels.cli.options import CommandFlags, run_options, strategy_option
from tierline.channels.common.screen import ConsoleScreen
from tierline.core.errors import TierlineError
from tierline.foundation.text.log_filter import escape_record

HELP_SECTIONS = {
    "Run and steer": (run, session_control, rewind),
    "Set up and check": (inspect, policy, models, doctor, completion),
    "Read and keep sessions": (sessions, cost, audit, retention, store),
    "Test an agent": (replay, evaluating),
    "Serve people and programs": (serve, mcp, acp, telegram),
    "Scale out": (worker, cluster),
}


class _SectionedGroup(click.Group):
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.commands))
        for heading, modules in HELP_SECTIONS.items():
            commands = (command for module in modules for command in module.COMMANDS)
            with formatter.section(heading):
                formatter.write_dl([(one.name.ljust(width), one.get_short_help_str(limit=200)) for one in commands])


@click.group(
    cls=_SectionedGroup,
    commands=[command for modules in HELP_SECTIONS.values() for module in modules for command in module.COMMANDS],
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
    3 waiting for a person, 4 a limit was met, 130 cancelled.
    """
    if ctx.invoked_subcommand is None:
        return chat.run_chat(CommandFlags(**given), session, latest)
    if any(ctx.get_parameter_source(name) is click.ParameterSource.COMMANDLINE for name in ctx.params):
        raise click.UsageError(f"A command's flags go after its name: tierline {ctx.invoked_subcommand} --help")
    return 0


completion.add_session_completion(cli)


def main() -> None:
    logging.getLogger("tierline.warnings").addHandler(logging.NullHandler())  # The screen shows those.
    if logging.lastResort:  # It prints what libraries log, and they quote clients and servers too.
        logging.lastResort.addFilter(escape_record)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # A model may write what the terminal's encoding lacks.
            stream.reconfigure(errors="replace")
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
