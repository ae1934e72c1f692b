"""An MCP server's configuration. Its variables stay unfilled until it is used, so showing it shows no secret."""

import os
import re
import shlex
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import msgspec

from tierline.config.mcp_variables import MCPServerVariables, read_env_file
from tierline.config.tierline_toml import MCPServerTable, OAuthTable
from tierline.core.errors import UsageError
from tierline.foundation.files.user_files import UnusableFileError

MAX_SERVERS = 100
# In place of a file. An editor has filled in its variables, so each $ is meant as it is.
EDITOR_SOURCE = Path("the editor")


@dataclass(frozen=True)
class MCPServerConfig:
    name: str
    table: MCPServerTable
    file: Path
    line: int | None
    inputs: dict[str, str] = field(default_factory=dict)
    root: Path | None = None  # Where its relative paths begin, if not in the folder that it is used in.
    is_personal: bool = False  # Then `${workspaceFolder}` is the folder that it is used in, and not `root`.

    @property
    def transport(self) -> str:
        """The one that it is expected to speak. Where the file names none, both kinds of HTTP are tried."""
        if self.table.command:
            return "stdio"
        return self.table.transport or ("sse" if re.search(r"/sse/?(\?|$)", self.table.url or "") else "http")

    @property
    def summary(self) -> str:
        """All that a person should know before trusting it."""
        table = self.table
        program = [table.command] if isinstance(table.command, str) else table.command
        url = str(table.url).partition("?")[0]
        action = f"runs {' '.join([*program, *table.args])}" if table.command else f"calls {url}"
        others = [table.user_header, table.env_file, "OAuth" if table.oauth else None]
        given = [*table.env, *table.headers, *filter(None, others)]
        return action + (f", with {', '.join(given)}" if given else "")

    def adjusted(self, changes: dict[str, Any]) -> "MCPServerConfig":
        if isinstance(more := changes.get("exclude"), list | tuple):  # What the other file switched off stays off.
            changes = changes | {"exclude": [*self.table.exclude, *more]}
        try:
            return replace(self, table=msgspec.convert(msgspec.to_builtins(self.table) | changes, MCPServerTable))
        except msgspec.ValidationError as error:
            raise UsageError(f"[mcp.{self.name}] does not fit the server in {self.file}: {error}.") from None

    def env_file(self, folder: Path) -> Path | None:
        name = self.table.env_file
        return self._path(name, folder) if name else None

    def arguments(self, folder: Path) -> dict[str, Any]:
        """What `MCP` takes. Raises `UnusableFileError`, which names every variable that is unset."""
        table = self.table
        variables_class = _VerbatimVariables if self.file == EDITOR_SOURCE else MCPServerVariables
        variables = variables_class(self._project_folder(folder), self.inputs)
        from_file = self._from_env_file(folder, variables)
        env = from_file | {name: variables.fill(_setting_text(value)) for name, value in table.env.items()}
        variables.values = env | variables.values  # The other settings may refer to these.
        connection: dict[str, Any]
        if table.command:
            command = [variables.fill_argument(word) for word in (*self._program(folder), *table.args)]
            cwd = (self.root or folder) / os.path.expanduser(variables.fill(table.cwd or ""))
            connection = {"command": [os.path.expanduser(command[0]), *command[1:]], "env": env or None, "cwd": cwd}
        else:
            headers = {name: variables.fill(_setting_text(value)).strip() for name, value in table.headers.items()}
            connection = {
                "url": variables.fill(table.url or "").strip(),
                "headers": {name: value for name, value in headers.items() if value} or None,
                "transport": table.transport,
                "oauth": _oauth_arguments(table.oauth, variables),
                "user_header": table.user_header,
            }
        if variables.missing:
            raise self.unusable(" ".join(dict.fromkeys(variables.missing.values())))
        if not table.command and not _is_http_url(connection["url"]):
            raise self.unusable("Its url must begin with http:// or https://, and name a host.")
        shared = ("tools", "exclude", "trusted", "untrusted", "required", "timeout", "startup_timeout", "instructions")
        return {"name": self.name, **connection, **{name: getattr(table, name) for name in shared}}

    def unusable(self, fix: str) -> UnusableFileError:
        return UnusableFileError(self.file, self.line, f"The MCP server {self.name} cannot be used. {fix}")

    def _project_folder(self, folder: Path) -> Path:
        return folder if self.is_personal else self.root or folder

    def _path(self, name: str, folder: Path) -> Path:
        filled = MCPServerVariables(self._project_folder(folder), self.inputs).fill(name)
        return (self.root or folder) / os.path.expanduser(filled)

    def _from_env_file(self, folder: Path, variables: MCPServerVariables) -> dict[str, str]:
        try:
            values = read_env_file(path) if (path := self.env_file(folder)) else {}
        except UnusableFileError as error:
            raise self.unusable(f"Its env file is at fault. {error}") from None
        variables.values = values | variables.values
        return values

    def _program(self, folder: Path) -> list[str]:
        command = self.table.command
        if not isinstance(command, str):
            return list(command)
        if self.table.args or os.path.lexists(self._path(command, folder)):  # A program's path may have spaces.
            return [command.strip()]
        words = shlex.shlex(command, posix=True)
        words.whitespace_split = True
        words.commenters = ""
        words.escape = ""  # A backslash is a Windows path's.
        try:
            return list(words) or [command]
        except ValueError:
            raise self.unusable("Its command has a quote that is never closed. Close it.") from None


class _VerbatimVariables(MCPServerVariables):
    def _value(self, found: re.Match[str]) -> str:
        return found[0]


def _oauth_arguments(oauth: bool | OAuthTable, variables: MCPServerVariables) -> bool | dict[str, Any]:
    if isinstance(oauth, bool):
        return oauth
    given = {name: value for name, value in msgspec.structs.asdict(oauth).items() if value is not None}
    filled = {name: variables.fill(value) if isinstance(value, str) else value for name, value in given.items()}
    return filled | {"scopes": [scope for text in oauth.scopes for scope in variables.fill(text).split()]}


def _setting_text(value: str | float | bool) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _is_http_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
    except ValueError:
        return False
    return parts.scheme in ("http", "https") and bool(parts.hostname)
