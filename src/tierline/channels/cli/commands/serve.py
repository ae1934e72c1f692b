"""`tierline serve`, which serves agents over HTTP, and `tierline token`, which makes its access tokens."""

import json
import os
from pathlib import Path
from typing import Any

import click

from tierline.channels.cli.hub_options import hosted_options, open_hub
from tierline.channels.common.screen import ConsoleScreen
from tierline.channels.common.server_socket import LOOPBACK
from tierline.channels.http import REQUESTS_PER_MINUTE, serve_http
from tierline.channels.http.auth.access_file import MAX_BYTES, default_access_file, read_access_file
from tierline.channels.hub import Caller
from tierline.config.toml_parser import parse_toml
from tierline.core.errors import UsageError
from tierline.foundation.files.user_files import read_text
from tierline.foundation.system.extras import require_extra

access_option = click.option("--access", metavar="FILE", help="Tokens and OIDC. By default a file among your data.")


@click.command()
@click.option("--port", type=int, default=8000, help="By default 8000. 0 is any that is free.")
@click.option("--host", default=LOOPBACK, metavar="ADDRESS", help="The address to listen on. By default loopback.")
@access_option
@click.option("--allow-host", "hosts", metavar="NAME", multiple=True, help="A name of this server. Repeatable.")
@click.option("--allow-origin", "origins", metavar="URL", multiple=True, help="A site that may call it. Repeatable.")
@click.option("--rate", type=int, default=REQUESTS_PER_MINUTE, help="Requests a minute for each user. By default 600.")
@hosted_options
def serve(
    port: int, host: str, access: str | None, hosts: tuple[str, ...], origins: tuple[str, ...], rate: int, **given: Any
) -> int:
    """Serve agents over HTTP: the API, the Agent Lab, AG-UI and A2A."""
    serve_http(open_hub(**given), access, port=port, host=host, hosts=hosts, origins=origins, requests_per_minute=rate)
    return 0


@click.command()
@click.argument("name")
@click.option("--role", "roles", metavar="ROLE", multiple=True, help="user (the default), approver, admin or your own.")
@access_option
def token(name: str, roles: tuple[str, ...], access: str | None) -> None:
    """Make a token for NAME, and print it. Only its hash is kept."""
    require_extra("serve", "Serving HTTP", "jwt")
    from tierline.channels.http.auth.authenticator import hash_token, new_token

    if not {"user", "approver"} & set(Caller(name, roles := roles or ("user",)).roles):
        raise UsageError("With only those roles, the token could do nothing. Add --role user or --role approver.")
    path = Path(os.path.expanduser(access)) if access else default_access_file()
    made = new_token()
    fields = {"name": name, "roles": roles, "sha256": hash_token(made)}
    entry = "\n[[token]]\n" + "".join(f"{k} = {json.dumps(v, ensure_ascii=False)}\n" for k, v in fields.items())
    if path.exists():
        read_access_file(path)
        try:  # A file that this broke would shut everyone out.
            parse_toml(read_text(path, MAX_BYTES) + entry)
        except UsageError as error:
            problem = f"With one more token in {path}, {error}"
            raise UsageError(f"{problem} Nothing can be added to `token = [...]`. Use [[token]] tables.") from None
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    path.touch(0o600)
    with path.open("a", encoding="utf-8") as file:
        file.write(entry)
    ConsoleScreen().row(made)
    ConsoleScreen().line((f"Its hash is in {path}. To revoke it, delete it there.", "dim"))


COMMANDS = (serve, token)
