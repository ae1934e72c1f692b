"""The command that an editor starts. Its own folder means nothing: each session names one."""

import os
import stat
from typing import Any

import click

from tierline.channels.cli.options import Flags, fallback_option, model_options, permission_options, store_option
from tierline.channels.cli.screen import Screen
from tierline.core.errors import UsageError
from tierline.foundation.extras import require_extra


@click.command()
@model_options
@fallback_option
@permission_options
@store_option
def acp(**given: Any) -> int:
    """Serve an editor, such as Zed, over the Agent Client Protocol."""
    if not all(stat.S_ISFIFO(mode := os.fstat(end).st_mode) or stat.S_ISSOCK(mode) for end in (0, 1)):
        raise UsageError("`tierline acp` talks to an editor through pipes. To talk to it yourself, run `tierline`.")
    require_extra("acp", "Serving an editor", "acp")
    from tierline.channels.acp.server import Server
    from tierline.channels.acp.stdio import serve

    flags = Flags(**given)
    serve(Server(flags.project(Screen()), flags.store))
    return 0


COMMANDS = (acp,)
