"""`tierline completion`, and shell completion of session ids and signal names.

Completing either only reads the store: it creates no file and imports no agent.
"""

import re

import click
from click.shell_completion import CompletionItem, get_completion_class

from tierline.channels.cli.options import CommandFlags
from tierline.channels.common.screen import abbreviate
from tierline.core.errors import TierlineError
from tierline.foundation.text.escaping import escape_controls
from tierline.orchestration.session_client import SessionClient
from tierline.orchestration.sync import block_on

MAX_OFFERED = 100


class SessionIdParamType(click.types.StringParamType):
    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> list[CompletionItem]:
        try:
            found = block_on(CommandFlags(ctx.params.get("store")).existing_store().sessions(MAX_OFFERED))
        except (TierlineError, OSError):
            return []
        # A shell puts what it is offered on the command line unquoted.
        fitting = (one for one in found if one.session.startswith(incomplete) and re.fullmatch(r"[\w.-]+", one.session))
        return [CompletionItem(one.session, help=escape_controls(abbreviate(one.goal, 50))) for one in fitting]


def complete_signal_name(ctx: click.Context, param: click.Parameter, incomplete: str) -> list[str]:
    try:
        client = SessionClient(CommandFlags(ctx.params.get("store")).existing_store(), ctx.params.get("session") or "")
        names = block_on(client.result()).waiting_for
    except (TierlineError, OSError):
        return []
    return [name for name in names if name.startswith(incomplete) and re.fullmatch(r"\w[\w.:-]*", name)][:MAX_OFFERED]


def add_session_completion(command: click.Command) -> None:
    """Complete each parameter named `session`, of this command and of all under it."""
    for parameter in command.params:
        if parameter.name == "session":
            parameter.type = SessionIdParamType()
    if isinstance(command, click.Group):
        for inner in command.commands.values():
            add_session_completion(inner)


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(ctx: click.Context, shell: str) -> None:
    """Print the script with which a shell completes commands, flags and session ids.

    \b
    bash, in ~/.bashrc:                  eval "$(tierline completion bash)"
    zsh, in ~/.zshrc, after compinit:    eval "$(tierline completion zsh)"
    fish, in ~/.config/fish/config.fish: tierline completion fish | source
    """
    completer = get_completion_class(shell)
    assert completer
    click.echo(completer(ctx.find_root().command, {}, "tierline", "_TIERLINE_COMPLETE").source())
