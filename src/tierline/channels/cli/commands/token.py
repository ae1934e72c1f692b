"""`tierline token`: makes an access token for `tierline serve`."""

import json
import os
from pathlib import Path

import click

from tierline.channels.cli.options import access_option
from tierline.channels.common.screen import ConsoleScreen
from tierline.channels.http.auth.access_file import MAX_BYTES, default_access_file, read_access_file
from tierline.channels.hub import Caller
from tierline.config.toml_parser import parse_toml
from tierline.core.errors import UsageError
from tierline.foundation.files.user_files import read_text
from tierline.foundation.system.extras import require_extra


@click.command()
@click.argument("name")
@click.option(
    "--role", "roles", metavar="ROLE", multiple=True, help="user (the default), approver, signaller, admin or your own."
)
@click.option("--tenant", metavar="NAME", help="The tenant that NAME belongs to. Their roles hold only there.")
@access_option
def token(name: str, roles: tuple[str, ...], tenant: str | None, access: str | None) -> None:
    """Make a token for NAME, and print it. Only its hash is kept."""
    require_extra("serve", "Serving HTTP", "jwt")
    from tierline.channels.http.auth.authenticator import hash_token, new_token

    roles = roles or ("user",)
    if not {"user", "approver", "signaller"} & set(Caller(name, roles, tenant).roles):
        raise UsageError(
            "With only those roles, the token could do nothing. Add --role user, --role approver or --role signaller."
        )
    path = Path(os.path.expanduser(access)) if access else default_access_file()
    secret = new_token()
    fields = {"name": name, "roles": roles, "sha256": hash_token(secret)}
    if tenant is not None:
        fields["tenant"] = tenant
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
    ConsoleScreen().row(secret)
    ConsoleScreen().line((f"Its hash is in {path}. To revoke it, delete it there.", "dim"))
