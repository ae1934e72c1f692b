"""`tierline serve`: serves agents over HTTP."""

from typing import Any

import click

from tierline.channels.cli.hub_options import hosted_options, open_hub, webhook_option
from tierline.channels.cli.options import access_option
from tierline.channels.common.server_socket import LOOPBACK
from tierline.channels.http import REQUESTS_PER_MINUTE, serve_http


@click.command()
@click.option("--port", type=int, default=8000, help="By default 8000. 0 is any that is free.")
@click.option("--host", default=LOOPBACK, metavar="ADDRESS", help="The address to listen on. By default loopback.")
@access_option
@click.option("--allow-host", "hosts", metavar="NAME", multiple=True, help="A name of this server. Repeatable.")
@click.option("--allow-origin", "origins", metavar="URL", multiple=True, help="A site that may call it. Repeatable.")
@click.option("--rate", type=int, default=REQUESTS_PER_MINUTE, help="Requests a minute for each user. By default 600.")
@webhook_option
@hosted_options
def serve(
    port: int, host: str, access: str | None, hosts: tuple[str, ...], origins: tuple[str, ...], rate: int, **given: Any
) -> int:
    """Serve agents over HTTP: the API, the Agent Lab, AG-UI and A2A."""
    serve_http(open_hub(**given), access, port=port, host=host, hosts=hosts, origins=origins, requests_per_minute=rate)
    return 0
