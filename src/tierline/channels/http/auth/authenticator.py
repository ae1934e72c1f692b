"""Bearer token authentication. Only hashes are kept, and there is no setting that lets everyone in."""

import hashlib
import logging
import os
import secrets
import sys
from pathlib import Path

from tierline.capabilities.workspace import Workspace
from tierline.channels.http.auth.access_file import AccessFile, default_access_file, read_access_file
from tierline.channels.http.auth.oidc import OIDCVerifier
from tierline.channels.hub import Caller, Hub
from tierline.core.errors import UsageError
from tierline.foundation.text.redaction import register_secrets
from tierline.orchestration.session_client import login_name

log = logging.getLogger("tierline.warnings")


class TokenAuthenticator:
    """The file is read again whenever it changes, so a token that is taken out of it stops working at once."""

    def __init__(self, file: str | os.PathLike[str] | None, hub: Hub | None = None) -> None:
        self.path = Path(os.path.expanduser(file)).absolute() if file else default_access_file()
        if hub:
            _check_outside_workspaces(self.path, hub)
            hub.runner.roles_for = hub.runner.roles_for or self.roles_for
        self._file_error: UsageError | None = None
        self._stamp = self._file_stamp()
        self._oidc: OIDCVerifier | None = None
        self._apply_settings(read_access_file(self.path) if file or self._stamp else AccessFile())
        env_token = os.environ.get("TIERLINE_TOKEN", "").strip()
        if not (env_token.isascii() and env_token.isprintable()):
            raise UsageError("$TIERLINE_TOKEN must be printable ASCII. `openssl rand -hex 32` makes a good one.")
        self.generated_token = None if env_token or self._callers or self._oidc else new_token()
        register_secrets([self.generated_token] if self.generated_token else [])  # As $TIERLINE_TOKEN is, for its name.
        admin_token = env_token or self.generated_token
        self._admin_hash = hash_token(admin_token) if admin_token else None

    async def identify(self, token: str) -> Caller | None:
        self._refresh()
        if (digest := hash_token(token)) == self._admin_hash:
            return Caller(login_name(), ["admin"])
        if caller := self._callers.get(digest):
            return caller
        return await self._oidc.identify(token) if self._oidc else None

    async def roles_for(self, name: str, tenant: str | None = None) -> list[str] | None:
        """Those of all their tokens in that tenant. While the file cannot be read, none are known, and runs wait."""
        self._refresh()
        if self._file_error:
            raise UsageError(str(self._file_error))
        callers = [caller for caller in self._callers.values() if (caller.tenant, caller.name) == (tenant, name)]
        if self._admin_hash and tenant is None and name == login_name():
            callers.append(Caller(name, ["admin"]))
        return [role for caller in callers for role in caller.roles] if callers else None

    def announce(self, url: str | None) -> None:
        """Say how to get in. A token that was made is shown here, and nowhere else."""
        if token := self.generated_token:
            hint = f"Open {url}/#token={token}" if url else f"This server's token is {token}"
            print(f"{hint}\nIt lasts until the server stops. To keep one, set $TIERLINE_TOKEN.", file=sys.stderr)
        elif url:
            sources = ["$TIERLINE_TOKEN"] if self._admin_hash else []
            if self._callers or self._oidc:
                sources.append(str(self.path))
            print(f"Clients need a token from {' or '.join(sources)}.", file=sys.stderr)
        sys.stderr.flush()

    def _refresh(self) -> None:
        if self._stamp != (stamp := self._file_stamp()):
            self._stamp = stamp
            self._file_error = None
            try:
                self._apply_settings(read_access_file(self.path))
            except UsageError as error:
                self._file_error = error
                self._apply_settings(AccessFile())
                log.warning("%s Until then, none of its tokens is accepted.", error)

    def _apply_settings(self, settings: AccessFile) -> None:
        self._callers = {
            token.sha256.lower(): Caller(token.name, token.roles, token.tenant) for token in settings.token
        }
        if not (self._oidc and self._oidc.settings == settings.oidc):
            self._oidc = OIDCVerifier(settings.oidc) if settings.oidc else None

    def _file_stamp(self) -> tuple[int, ...] | None:
        try:
            found = self.path.stat()
        except OSError:
            return None
        return found.st_mtime_ns, found.st_size, found.st_ino


def _check_outside_workspaces(file: Path, hub: Hub) -> None:
    """An agent that could edit the file could make any of its users an admin."""
    if file == default_access_file():
        return
    real = Path(os.path.realpath(file))
    for served in hub.agents.values():
        for toolset in served.spec.toolsets:
            if isinstance(toolset, Workspace) and real.is_relative_to(toolset.root):
                raise UsageError(f"{file} lies in the workspace of {served.name}, which could change it. Move it out.")


def new_token() -> str:
    return f"tl_{secrets.token_urlsafe(32)}"


def hash_token(token: str) -> str:
    """A token is 256 random bits, so a slow hash would add nothing."""
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()
