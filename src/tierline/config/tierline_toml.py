"""The schema and reader of tierline.toml. A misspelt key is an error, because ignoring one could drop a rule."""

import difflib
import re
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import msgspec
from msgspec import Meta, Struct, field

from tierline.capabilities.shell import SandboxKind
from tierline.config.toml_parser import parse_toml
from tierline.core.errors import UsageError
from tierline.core.limits import TOOL_SEARCH_THRESHOLD, TOOL_TIMEOUT
from tierline.core.policy import Containment, Verdict
from tierline.foundation.models.providers.catalogue import ProviderCatalogue, ProviderConfig
from tierline.foundation.models.settings import ModelSettings
from tierline.foundation.stores.postgres.url import PostgresURL
from tierline.governance.budget import Budget
from tierline.governance.policy.modes import PermissionMode
from tierline.governance.policy.policy import Policy
from tierline.governance.policy.rule import Rule, RuleVerdict
from tierline.orchestration.strategies import STRATEGY_NAMES

CONFIG_FILE_NAME = "tierline.toml"
MAX_BYTES = 1 << 20
_KEY_SUGGESTIONS = {"mcp_servers": "mcp", "mcpservers": "mcp", "servers": "mcp", "type": "transport"}
_KEY_SUGGESTIONS |= {"action": "verdict", "decision": "verdict", "if": "when", "condition": "when", "examples": "match"}
_OneOrMoreNames = str | tuple[str, ...] | None
SettingsTable = dict[str, Any]  # Only the keys that a file sets.


class ConfigFileError(UsageError):
    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"{path}: {reason}")
        self.reason = reason


class RuleTable(Struct, frozen=True):
    verdict: RuleVerdict
    name: str | None = None
    tool: _OneOrMoreNames = None
    server: _OneOrMoreNames = None
    effect: _OneOrMoreNames = None
    label: _OneOrMoreNames = None
    when: str | None = None
    path: _OneOrMoreNames = None
    agent: _OneOrMoreNames = None
    role: _OneOrMoreNames = None
    unless_role: _OneOrMoreNames = None
    expires: float | None = None
    approver: str | None = None
    per_minute: int | None = None
    at_once: int | None = None
    match: _OneOrMoreNames = None
    not_match: _OneOrMoreNames = None

    def build(self) -> Rule:
        return Rule(**msgspec.structs.asdict(self))


class PolicyTable(Struct, frozen=True):
    allow: tuple[str, ...] = ()
    ask: tuple[str, ...] = ()
    deny: tuple[str, ...] = ()
    rules: tuple[RuleTable, ...] = ()
    writes: Verdict = "ask"
    taint: Containment = "ask"
    taint_exempt: tuple[str, ...] = ()
    redact: tuple[str, ...] = ()

    def build(self) -> Policy:
        built: dict[str, Any] = {"rules": [rule.build() for rule in self.rules]}
        return Policy(**msgspec.structs.asdict(self) | built)


class BudgetTable(Struct, frozen=True):
    steps: int | None = None
    tokens: int | None = None
    usd: float | None = None
    seconds: float | None = None
    usd_per_day: float | None = None
    tenant_usd_per_day: float | None = None
    tenant_usd_per_month: float | None = None

    def __post_init__(self) -> None:
        self.build(Budget.steps)

    def build(self, default_steps: int | None) -> Budget:
        limits = msgspec.structs.asdict(self)
        if self.steps is None:
            limits["steps"] = default_steps
        return Budget(**limits)


class WorkspaceTable(Struct, frozen=True):
    """The folders that may be used, and the tools that are offered. Unset, that is all of them."""

    read: tuple[str, ...] | None = None
    write: tuple[str, ...] | None = None
    tools: tuple[str, ...] | None = None
    network: bool = False
    env: tuple[str, ...] = ()  # Variables that commands in the sandbox get: NAME, with * as a wildcard, or NAME=value.
    expose: tuple[str, ...] = ()  # In the workspace, files that only look like secrets. Outside it, more to read.
    add_dirs: tuple[str, ...] = ()  # More folders to read and write.
    protect: tuple[str, ...] = ()  # Globs of files that no tool and no command may read.
    read_only: tuple[str, ...] = ()  # Globs of files that none may change.


class OAuthTable(Struct, frozen=True):
    """With an issuer, a secret and no callback, these are client credentials. Otherwise a browser signs in."""

    issuer: str | None = None
    client_id: str | None = None
    client_secret: str | None = None
    scopes: tuple[str, ...] = ()
    callback_port: Annotated[int, Meta(gt=0, lt=2**16)] | None = None
    redirect_uri: str | None = None

    def __post_init__(self) -> None:
        if self.client_secret and not self.client_id:
            raise UsageError("oauth has a client_secret, so it needs the client_id too")


class MCPServerTable(Struct, frozen=True, omit_defaults=True):
    """An MCP server. With no `url` and no `command`, it adjusts the server of its name in another program's file."""

    url: str | None = None
    command: str | tuple[str, ...] = ()
    args: tuple[str, ...] = ()
    env: dict[str, str | int | float | bool] = field(default_factory=dict)
    env_file: str | None = None
    cwd: str | None = None
    headers: dict[str, str | int | float | bool] = field(default_factory=dict)
    transport: Literal["stdio", "http", "sse"] | None = None
    oauth: bool | OAuthTable = False
    enabled: bool = True
    tools: tuple[str, ...] | None = None
    exclude: tuple[str, ...] = ()
    trusted: bool = False
    untrusted: bool = False
    required: bool = False
    timeout: Annotated[float, Meta(gt=0, lt=2**31)] = TOOL_TIMEOUT
    startup_timeout: Annotated[float, Meta(gt=0, lt=2**31)] | None = None
    instructions: bool = True
    user_header: str | None = None

    def __post_init__(self) -> None:
        if self.command and self.user_header:
            raise UsageError("user_header is for a url, and this server has a command. Remove it")
        if self.url and self.command:
            raise UsageError("A server has a url or a command, not both. Keep one")
        if (self.url and self.transport == "stdio") or (self.command and self.transport in ("http", "sse")):
            raise UsageError(f"The transport {self.transport} does not go with a {'url' if self.url else 'command'}")
        if "\\u0000" in msgspec.json.encode(self).decode().replace("\\\\", ""):
            raise UsageError("A server's settings cannot hold a NUL character. Remove it")


class RemoteAgentTable(Struct, frozen=True):
    url: str
    token_env: str | None = None  # The variable that holds its bearer token.
    description: str | None = None
    timeout: Annotated[float, Meta(gt=0, lt=2**31)] = TOOL_TIMEOUT


def embedder_name(setting: str | bool) -> str | None:
    return "local" if setting is True else setting or None


class MemoryTable(Struct, frozen=True):
    enabled: bool = True
    embedder: str | bool = False  # To recall by meaning too.


class WebTable(Struct, frozen=True):
    enabled: bool = True
    search_url: str | None = None
    allow_private: bool | tuple[str, ...] = False


class KnowledgeTable(Struct, frozen=True):
    path: str
    enabled: bool = True
    description: str | None = None
    embedder: str | bool = "local"  # False searches by keywords alone.
    mask: bool = False
    rerank: bool = False
    exclude: tuple[str, ...] = ()
    answer: bool = False
    store: str | None = None

    def __post_init__(self) -> None:
        if self.store is not None and PostgresURL(self.store).secrets:
            raise UsageError("store must not hold a password. Put that in $PGPASSWORD or ~/.pgpass.")
        if not self.path.strip() or "\0" in self.path:
            raise UsageError('Name the folder of documents, as in path = "docs"')


class ProjectConfig(Struct, frozen=True):
    model: str | None = None
    base_url: str | None = None
    fallback: tuple[str, ...] | str = ()
    model_settings: ModelSettings = field(default_factory=ModelSettings)
    providers: dict[str, Any] = field(default_factory=dict)
    instructions: str | None = None
    extra_instructions: str | None = None
    mode: PermissionMode = "ask"
    sandbox: SandboxKind = "workspace-write"
    strategy: str | None = None
    review_plan: bool = False
    keep_last: Annotated[int, Meta(gt=0)] | None = None
    tools: tuple[str, ...] = ()
    policy: PolicyTable = field(default_factory=PolicyTable)
    budget: BudgetTable = field(default_factory=BudgetTable)
    workspace: WorkspaceTable = field(default_factory=WorkspaceTable)
    mcp: dict[str, MCPServerTable] = field(default_factory=dict)
    a2a: dict[str, RemoteAgentTable] = field(default_factory=dict)
    todos: bool | None = None  # Unset, these two are on with any model but the embedded one.
    ask_user: bool | None = None
    user_skills: bool = True
    inherit: bool = False  # In a subfolder's file: also take what the repository's root allows, and its tools.
    bell: bool = True  # The terminal rings when a run waits or ends.
    checkpoint_days: Annotated[int, Meta(gt=0)] = 30  # How long the files of a session's turns can be restored.
    search_past: Annotated[int, Meta(ge=0)] = TOOL_SEARCH_THRESHOLD
    memory: MemoryTable | None = None
    web: WebTable | None = None
    knowledge: KnowledgeTable | None = None

    def __post_init__(self) -> None:
        # A pattern is tried on samples, which can take any time, so that waits until the folder is trusted.
        msgspec.structs.replace(self.policy, redact=()).build()
        for name, table in self.providers.items():
            if not isinstance(table, dict):
                raise UsageError(f"each provider needs a table of its own, as in [providers.NAME], but {name} is none.")
            self.providers[name] = _normalize_keys(table, ProviderConfig, f"under [providers.{name}]")
        if self.providers:
            ProviderCatalogue(self.providers)


def read_config(path: Path) -> ProjectConfig:
    return read_config_and_table(path)[0]


def read_config_and_table(path: Path) -> tuple[ProjectConfig, SettingsTable]:
    try:
        if not path.is_file():
            raise UsageError("there is no such file. Name another with --config.")
        if path.stat().st_size > MAX_BYTES:
            raise UsageError(f"it is larger than {MAX_BYTES >> 20} MiB.")
        table = _normalize_keys(parse_toml(path.read_text("utf-8-sig")), ProjectConfig, "at the top")
        return msgspec.convert(table, ProjectConfig), table
    except UnicodeDecodeError:
        raise ConfigFileError(path, "it is not UTF-8. Save it as UTF-8.") from None
    except RecursionError:
        raise ConfigFileError(path, "its values are nested too deeply.") from None
    except (OSError, ValueError, msgspec.ValidationError) as error:
        raise ConfigFileError(path, str(error).replace("`$.", "`")) from None


def table_lines(path: Path) -> dict[str, int]:
    """The line on which each table begins, by names such as `mcp.stock` in lower case."""
    lines = enumerate(path.read_text("utf-8-sig").lower().split("\n"), 1)
    return {re.sub(r"[\s\"']", "", found[1]): at for at, line in lines if (found := re.match(r"\s*\[(.*?)\]", line))}


def _normalize_keys(table: dict[str, Any], shape: type[Struct], where: str) -> dict[str, Any]:
    """Return the table with its keys spelt as `shape` spells them."""
    kinds = {info.name: info.type for info in msgspec.structs.fields(shape)}
    found = {}
    for written, value in table.items():
        key = written.lower().replace("-", "_")
        if key not in kinds:
            raise UsageError(f"there is no setting {written!r} {where}. {_unknown_key_hint(key, list(kinds))}")
        if key in found:
            raise UsageError(f"{key} is set twice {where}. Keep one.")
        found[key] = _normalize_value(key, value, kinds[key])
    return found


def _normalize_value(key: str, value: Any, kind: Any) -> Any:
    literals = get_args(kind) if get_origin(kind) is Literal else ()
    choices = STRATEGY_NAMES if key == "strategy" else literals
    if choices and isinstance(value, str) and (value := value.strip().lower()) not in choices:
        raise UsageError(f"{key} cannot be {value!r:.60}. Choose from: {', '.join(choices)}.")
    if key == "rules":
        return _parse_rules(value)
    shape = next((one for one in (kind, *get_args(kind)) if isinstance(one, type) and issubclass(one, Struct)), None)
    if not shape or not isinstance(value, dict):
        return value
    if get_origin(kind) is not dict:
        return _normalize_keys(value, shape, f"under [{key}]")
    tables = {}
    for name, table in value.items():
        if not isinstance(table, dict):
            raise UsageError(f"each server needs a table of its own, as in [{key}.NAME], but {name} is none.")
        try:
            tables[name] = msgspec.convert(_normalize_keys(table, shape, f"under [{key}.{name}]"), shape)
        except msgspec.ValidationError as error:
            raise UsageError(f"[{key}.{name}] is wrong: {error}.") from None
    return tables


def _parse_rules(tables: Any) -> list[RuleTable]:
    if not (isinstance(tables, list) and all(isinstance(table, dict) for table in tables)):
        raise UsageError("each rule needs a table of its own, headed [[policy.rules]] with two brackets.")
    rules = []
    for number, table in enumerate(tables, 1):
        where = f"rule {number} of [[policy.rules]]"
        keys = _normalize_keys(table, RuleTable, f"in {where}")
        try:
            rules.append(msgspec.convert(keys, RuleTable))
            rules[-1].build()
        except (UsageError, msgspec.ValidationError) as error:
            raise UsageError(f"{where} is wrong: {str(error).rstrip('.')}.") from None
    return rules


def _unknown_key_hint(key: str, known: list[str]) -> str:
    if key in _KEY_SUGGESTIONS and _KEY_SUGGESTIONS[key] in known:
        return f"Did you mean {_KEY_SUGGESTIONS[key]}?"
    if key in PolicyTable.__struct_fields__ and "verdict" in known:
        return "Move it under [policy], above the first [[policy.rules]]."
    if key in ProjectConfig.__struct_fields__ and not ("verdict" in known and key == "tools"):
        return "Move it above the first [table]."
    if key in ModelSettings.__struct_fields__:
        return "Move it under [model_settings]."
    if near := difflib.get_close_matches(key, known, n=1):
        return f"Did you mean {near[0]}?"
    return f"The settings are: {', '.join(known)}."
