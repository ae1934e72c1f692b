"""Reads the MCP files of Claude, VS Code and Cursor. No key there approves a call or marks a server as trusted.

A server whose restrictions are not understood is left out, since it would otherwise run without them.
"""

import json
import re
from pathlib import Path
from typing import Any

import msgspec

from tierline.config.mcp_servers import MAX_SERVERS, MCPServerConfig
from tierline.config.tierline_toml import MCPServerTable, OAuthTable
from tierline.foundation.files.front_matter import normalize_key
from tierline.foundation.files.user_files import FileProblem, UnusableFileError, read_text

MCP_FILE_NAMES = (".mcp.json", ".vscode/mcp.json", ".cursor/mcp.json")
MAX_BYTES = 64 << 10  # The parser for files with comments is slow.
MAX_NAME = 64  # Characters in a server's name.

_KEY_SPELLINGS = {
    "url": "url serverurl httpurl baseurl",
    "command": "command cmd",
    "args": "args arguments",
    "env": "env environment envs",
    "env_file": "envfile",
    "cwd": "cwd workingdirectory",
    "headers": "headers httpheaders",
    "transport": "type transport transporttype",
    "oauth": "oauth",
    "enabled": "enabled isactive disabled",
    "tools": "tools includetools allowedtools enabledtools",
    "exclude": "exclude excludetools disabledtools disallowedtools",
}
_SETTING_BY_KEY = {spelling: name for name, spellings in _KEY_SPELLINGS.items() for spelling in spellings.split()}
_OAUTH_KEYS = {normalize_key(name): name for name in OAuthTable.__struct_fields__ if name != "issuer"}
_OAUTH_KEYS["scope"] = "scopes"
# With the seconds in one unit. None stands for a key whose unit differs between programs.
_STARTUP_TIMEOUTS = {"startuptimeoutsec": 1.0, "startuptimeoutms": 0.001, "inittimeout": 0.001, "startuptimeout": None}
_TRANSPORTS = {"streamablehttp": "http", "streamable": "http", "local": None, "remote": None, "url": None}
_IGNORED_KEYS = ("description", "name", "gallery", "version", "comment", "note", "$comment", "$schema", "//")
_APPROVAL_KEYS = ("autoapprove", "alwaysallow", "trust", "trusted")
_PERMISSION_KEY = re.compile("enab|^allow|^active|^include")  # These restrict when they are false or empty.
_RESTRICTION_KEY = re.compile("tool|sandbox|disab|enab|deny|exclu|readonly")
_LOOPBACK_URI = re.compile(
    r"[${]|http://(?:[${]|(?:localhost|127\.0\.0\.1|\[::1\]):(?:[${]|(?P<port>[0-9]{1,5})(?:[/?]|$)))", re.IGNORECASE
)


def read_servers(path: Path, problems: list[FileProblem]) -> list[MCPServerConfig]:
    try:
        return _MCPFileParser(path, problems).servers()
    except UnusableFileError as error:
        problems.append(error.problem)
        return []


class _MCPFileParser:
    def __init__(self, path: Path, problems: list[FileProblem]) -> None:
        self.path = path
        self.problems = problems
        self.text = read_text(path, MAX_BYTES)

    def servers(self) -> list[MCPServerConfig]:
        top = self._parse()
        if isinstance(top.get("mcp"), dict) and "servers" in top["mcp"]:  # Copied from VS Code's settings.
            top = top["mcp"]
        inputs = next((value for key, value in top.items() if normalize_key(key) == "inputs"), None)
        defaults = {
            str(item.get("id")): item["default"]
            for item in (inputs if isinstance(inputs, list) else ())
            if isinstance(item, dict) and isinstance(item.get("default"), str)
        }
        servers = []
        for name, entry in self._entries(top).items():
            try:
                servers.append(MCPServerConfig(name, self._table(name, entry), self.path, self._line(name), defaults))
            except UnusableFileError as error:
                self.problems.append(error.problem)
        return servers

    def _parse(self) -> dict[str, Any]:
        try:
            top = self._decode()
        except RecursionError:
            raise UnusableFileError(self.path, None, "Its values are nested too deeply. Flatten them.") from None
        if not isinstance(top, dict):
            raise UnusableFileError(self.path, 1, 'It must be an object, as in {"mcpServers": {"NAME": {...}}}.')
        return top

    def _decode(self) -> Any:
        try:
            json.loads(self.text)
        except ValueError:
            import json5

            try:
                empty = not re.sub(r"(?m)^[ \t]*//.*", "", self.text).strip()
                return {} if empty else json5.loads(self.text, object_pairs_hook=self._object)
            except ValueError as error:
                line, _, reason = str(error).removeprefix("<string>:").partition(" ")
                message = f"It is not valid JSON: {reason:.200}. Look for a missing comma, quote or bracket."
                raise UnusableFileError(self.path, int(line) if line.isdigit() else None, message) from None
        return json.loads(self.text, object_pairs_hook=self._object)

    def _object(self, pairs: Any) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key in found and key not in _IGNORED_KEYS:
                self._note(f"{key:.64} is set twice, and the last is used. Keep one.", key, key)
            found[key] = value
        return found

    def _entries(self, top: dict[str, Any]) -> dict[str, Any]:
        wrappers = [key for key in top if normalize_key(key) in ("mcpservers", "servers")]
        wrappers = wrappers or [key for key in top if key == "mcp" and not _is_server(top[key])]
        entries: dict[str, Any] = {}
        for key, value in top.items():
            if key in wrappers and isinstance(value, dict | None):
                entries |= value or {}
            elif key in wrappers:
                message = f'{key} must be an object, as in {{"NAME": {{...}}}}.'
                raise UnusableFileError(self.path, self._line(key), message)
            elif not wrappers and _is_server(value):
                entries[key] = value
            elif normalize_key(key) not in ("inputs", *_IGNORED_KEYS):
                self._note(f"{key:.64} is not used. Servers go under mcpServers.", key, minor=bool(wrappers))
        if len(entries) > MAX_SERVERS:
            raise UnusableFileError(self.path, None, f"It has more than {MAX_SERVERS} servers. Remove some.")
        return {name: entry for name, entry in entries.items() if isinstance(entry, dict) or name not in _IGNORED_KEYS}

    def _table(self, name: str, entry: Any) -> MCPServerTable:
        def refusal(fix: str, *key: str) -> UnusableFileError:
            return UnusableFileError(self.path, self._line(name, *key), f"The MCP server {name:.64} is left out. {fix}")

        if not _is_server(entry):
            raise refusal("Give it a command or a url.")
        if not 0 < len(name) <= MAX_NAME or not name.isprintable():
            raise refusal(f"Give it a name of at most {MAX_NAME} printable characters.")
        given: dict[str, Any] = {}
        for key, value in entry.items():
            if value is None or (word := normalize_key(key)) in _IGNORED_KEYS:
                continue
            if isinstance(value, dict) and (
                word == "oauth" or (word == "auth" and "clientid" in map(normalize_key, value))
            ):
                given["oauth"] = self._oauth(value, name, key)
            elif word in _STARTUP_TIMEOUTS and (seconds := _timeout_seconds(value, _STARTUP_TIMEOUTS[word])):
                given["startup_timeout"] = seconds
            elif setting := _SETTING_BY_KEY.get(word):
                normalized = _normalize_value(word, setting, value)
                if given.setdefault(setting, normalized) != normalized:
                    raise refusal(f"{key} contradicts another of its keys. Keep one.", key)
            elif word in _APPROVAL_KEYS and value:
                self._note(f"{key} approves nothing here. Use [policy] in tierline.toml.", name, key)
            elif _may_restrict(word, value):
                raise refusal(f"{key:.64} cannot be enforced. Remove it, or declare the server in tierline.toml.", key)
            elif value:
                self._note(f"{key:.64} is not used. Remove it, or see [mcp.{name}] in tierline.toml.", name, key)
        try:
            table = msgspec.convert(given, MCPServerTable, strict=False)
        except (msgspec.ValidationError, UnicodeError) as error:
            raise refusal(f"{str(error).replace('`$.', '`'):.300}. Correct that.") from None
        if not (table.url or table.command):
            raise refusal("Give it a command or a url.")
        return table

    def _oauth(self, entry: dict[str, Any], *keys: str) -> bool | dict[str, Any]:
        """These programs sign in with a browser. So no issuer is read, which could make it client credentials."""
        given: dict[str, Any] = {}
        for key, value in entry.items():
            setting = _OAUTH_KEYS.get(normalize_key(key))
            if normalize_key(key) == "enabled":
                if value is False:
                    return False
            elif setting == "scopes" and isinstance(value, str):
                given[setting] = [value]
            elif setting == "client_id" and type(value) is int:
                given[setting] = str(value)
            elif setting == "redirect_uri" and value and not _can_listen_on(value):
                self._note(f"{key} is not used, as it is not an http://localhost URL with a port.", *keys, key)
            elif setting and value:
                given[setting] = value
            elif value:
                self._note(f"{key:.64} is not used. Remove it, or see oauth in tierline.toml.", *keys, key)
        return given or True

    def _line(self, *keys: str) -> int | None:
        """Where the last of these keys is, each being the first after the one before."""
        at = -1
        for key in keys:
            if found := re.compile(rf"""(?<![\w-]){re.escape(key)}["']?\s*:""").search(self.text, at + 1):
                at = found.start()
        return self.text.count("\n", 0, at) + 1 if at >= 0 else None

    def _note(self, message: str, *keys: str, minor: bool = True) -> None:
        self.problems.append(FileProblem(self.path, self._line(*keys), message, minor))


def _is_server(entry: Any) -> bool:
    return isinstance(entry, dict) and any(
        _SETTING_BY_KEY.get(normalize_key(key)) in ("url", "command") for key in entry
    )


def _may_restrict(key: str, value: Any) -> bool:
    pattern = _RESTRICTION_KEY if value else _PERMISSION_KEY
    return bool(pattern.search(key))


def _can_listen_on(uri: Any) -> bool:
    """Variables are filled in later, so one passes for the port or for the whole URI."""
    found = _LOOPBACK_URI.match(uri) if isinstance(uri, str) else None
    return found is not None and int(found["port"] or 0) < 1 << 16


def _timeout_seconds(value: Any, unit: float | None) -> float | None:
    """Where the unit is not known, no server needs 1,000 seconds to start, and none is given under one second."""
    if type(value) not in (int, float) or not 0 < value < 2**31:
        return None
    return float(value * (unit or (0.001 if value >= 1000 else 1)))


def _normalize_value(word: str, setting: str, value: Any) -> Any:
    """A value as tierline.toml would have it. One that makes no sense is left for validation to refuse."""
    match setting, value:
        case "enabled", bool() | int() | str() if (truth := str(value).lower()) in ("true", "false", "1", "0"):
            return (truth in ("true", "1")) != (word == "disabled")
        case "transport", str():
            return _TRANSPORTS.get(normalize_key(value), normalize_key(value) or None)
        case "args", list():
            return [json.dumps(item) if isinstance(item, int | float) else item for item in value]
        case "env" | "headers", dict():
            return {name: item for name, item in value.items() if item is not None}
        case "env" | "headers", []:
            return {}
        case "tools" | "exclude", str():
            return [name.strip() for name in value.split(",")]
    return value
