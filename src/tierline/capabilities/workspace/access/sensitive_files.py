"""Recognizes the files that no tool may see, and those that only a person may change.

In doubt, a file is a secret. Names come here in the spelling of `boundary.fold_name`.
"""

import glob
import os
import re
import stat
from pathlib import Path

from tierline.capabilities.workspace import disk
from tierline.core.errors import ToolError
from tierline.foundation.stores.sqlite.database_file import APPLICATION_ID

KEY_FOLDERS = (".ssh", ".gnupg", ".aws")
CLAUDE_HOOK_PATHS = (".claude/settings.json", ".claude/settings.local.json", ".claude/hooks")
MCP_FILES = ((".vscode", "mcp.json"), (".cursor", "mcp.json"))

_TEMPLATE_SUFFIXES = (".example", ".sample", ".template", ".dist")
_SOURCE_SUFFIXES = tuple(".py .pyc .js .jsx .ts .tsx .c .h .cpp .go .rs .java .md .html".split())  # noqa: SIM905
_ENV = r"\.env(\..*)?|.*\.env|\.envrc|\.dev\.vars"
_KEYS = r"id_(rsa|dsa|ecdsa|ed25519)(_sk)?|.*\.(key|p8|p12|pfx|ppk|jks|keystore)"
_CREDENTIALS = (
    r"\.?credentials(\.(json|toml|ya?ml|ini|csv))?|\.?secrets\.(json|toml|ya?ml)|client_secret.*\.json|kubeconfig"
    r"|application_default_credentials\.json|\.git-credentials|[._]netrc|\.pgpass|\.pypirc|\.htpasswd|\.vault-token"
    r"|.*\.tfstate(\.backup)?"
)
# Most files of these names are harmless, and a toolchain needs them, so their content decides.
_MAYBE_SECRET = r"id_[^.]*|[^.]*[_-](key|rsa|ed25519)|\.npmrc|\.yarnrc\.yml|.*(service[_-]?account|adminsdk).*\.json"
_DATABASE = r".*\.(db|sqlite3?)"
_STORE_SIDECAR = r"(.+)-(?:wal|shm|journal|holder-[0-9a-f]+)"
_SECRET_PATHS = ((".kube", "config"), (".docker", "config.json"), ("gh", "hosts.yml"))

_PRIVATE_CONTENT = re.compile(
    rb"PRIVATE KEY( BLOCK)?-----|(?i:_auth(Token)?|_password|npmAuthToken) *[=:] *+(?![\"']?\$)\S"
)
_PUBLIC_PEM = re.compile(rb"-----BEGIN [A-Z0-9 ]{0,20}(CERTIFICATE|PUBLIC KEY|PARAMETERS|CRL)")
_GIT_TOKEN = re.compile(rb"(?i)https?://[^/\s]+@|(extraheader|password|token|pass) *=")

_OTHER_SENSITIVE = r".*\.pem|config(\.json)?|hosts\.yml"
_SENSITIVE_NAME = re.compile(
    "|".join([_ENV, _KEYS, _CREDENTIALS, _MAYBE_SECRET, _DATABASE, _STORE_SIDECAR, _OTHER_SENSITIVE])
)


def may_be_sensitive(name: str) -> bool:
    """Whether a file may be hidden for its name. Few are, which spares a large tree the slower checks."""
    return not (name.endswith(_SOURCE_SUFFIXES) and name[0] != ".") and bool(_SENSITIVE_NAME.fullmatch(name))


def why_private(parts: tuple[str, ...], real: Path) -> str | None:
    """Git's own files, and ours. Unlike a secret, these cannot be exposed."""
    if ".git" in parts[:-1] and ("logs" in parts or parts[-1].startswith(("config", "fetch_head"))):
        return "git keeps tokens there, with the addresses of remotes"
    return "it is protected" if _is_store(real) else None


def why_secret(parts: tuple[str, ...], real: Path) -> str | None:
    name = parts[-1] if parts else ""
    if any(folder in parts for folder in KEY_FOLDERS):
        return "that folder holds secrets"
    if not may_be_sensitive(name) or name.endswith(_TEMPLATE_SUFFIXES) or os.path.isdir(real):  # noqa: PTH112 (it never raises)
        return None
    if re.fullmatch(_ENV, name):
        return ".env files hold secrets"
    if re.fullmatch(f"{_KEYS}|{_CREDENTIALS}", name) or parts[-2:] in _SECRET_PATHS or _holds_a_key(name, real):
        return "files of keys and credentials hold secrets"
    return None


def why_read_only(parts: tuple[str, ...]) -> str | None:
    if ".git" in parts:
        return "only git may change .git"
    if "tierline.toml" in parts:
        return "only a person may change tierline.toml"
    if ".mcp.json" in parts or parts[-2:] in MCP_FILES:
        return "only a person may change which MCP servers start"
    return None


def holds_a_git_token(real: Path) -> bool:
    return bool(_GIT_TOKEN.search(_read_or_empty(real)))


def _holds_a_key(name: str, real: Path) -> bool:
    if name.endswith(".pem"):  # Certificates are public, and every HTTPS client needs its bundle of them.
        return b"PRIVATE KEY" in (data := _read_or_empty(real)) or not _PUBLIC_PEM.search(data)
    return bool(re.fullmatch(_MAYBE_SECRET, name) and _PRIVATE_CONTENT.search(_read_or_empty(real)))


def _read_or_empty(real: Path) -> bytes:
    try:
        return disk.load(real)
    except (OSError, ToolError):
        return b""


def _is_store(real: Path) -> bool:
    """Closing a database's file drops this process's locks on it, so one that is in use is never opened here."""
    sidecar = re.fullmatch(_STORE_SIDECAR, real.name)
    file = real.with_name(sidecar[1]) if sidecar and sidecar[1].strip(".") else real
    try:
        if os.path.lexists(f"{file}-wal"):
            return any(file.parent.glob(f"{glob.escape(file.name)}-holder-*"))
        if not re.fullmatch(_DATABASE, file.name) or file.lstat().st_mode != stat.S_IFREG | 0o600:
            return False
        with file.open("rb") as opened:
            return opened.read(72)[68:] == APPLICATION_ID.to_bytes(4)
    except OSError:
        return False
