"""`tierline acp`: serves an editor. The current folder does not matter, because each session names its own."""

import os
import stat
from typing import Any

import click

from tierline.channels.cli.options import CommandFlags, fallback_option, model_options, permission_options, store_option
from tierline.channels.common.screen import ConsoleScreen
from tierline.core.errors import UsageError
from tierline.foundation.system.extras import require_extra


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
    from tierline.channels.acp.server import ACPServer
    from tierline.channels.acp.transport import serve_acp

    flags = CommandFlags(**given)
    serve_acp(ACPServer(flags.project(ConsoleScreen(), attended=True), flags.store))
    return 0
