"""Recognizes in a failed command's output that the sandbox was the cause, and names the access that would help."""

import os
import re
from pathlib import Path

from tierline.capabilities.shell.granted_folders import is_private, is_wide
from tierline.governance.policy.read_only_commands import is_read_only_call
from tierline.governance.policy.sandbox_access import SandboxAccess

_SEARCHED = 20_000  # Characters at the end of the output.
_SIGNING = re.compile(r"failed to sign the data|unable to sign the tag|failed to write commit object")
_NO_NETWORK = re.compile(
    r"EAI_AGAIN|ENOTFOUND|ENETUNREACH|could(?: not|n't) resolve (?:host|proxy)|failure in name resolution|dns error"
    r"|network is unreachable|name or service not known|nodename nor servname|dial (?:tcp|udp).*lookup|UnknownHost",
    re.IGNORECASE,
)
_REFUSED = re.compile(r"ECONNREFUSED|connection refused|Failed to connect to (?:localhost|127\.0\.0\.1)", re.IGNORECASE)
_SOCKET = re.compile(
    r"(?:\.sock\b|unix|socket|docker).{0,200}(?:not permitted|EPERM)|(?:connect|listen) EPERM|connect to the Docker"
    r"|socket\.py.{0,300}\n(?:.*\n){0,3}PermissionError: \[Errno 1\]",
    re.IGNORECASE,
)
_NO_KEYS = re.compile(
    r"could not read Username|Permission denied \(publickey|Host key verification failed|\bE401\b|ENEEDAUTH"
    r"|407 Proxy Authentication|gh auth login"
)
_GUARDED_FILE = re.compile(
    r"(?:unable to unlink|cannot (?:remove|move)|renaming ).*"
    r"(?:Device or resource busy|Invalid cross-device link)|unable to unlink old.*Read-only|unable to index file"
    r"|git would change files that the sandbox guards"
)
_GIT_SETTINGS = re.compile(r"could not (?:write|commit) config.*Device or resource busy")
_READ_ONLY = re.compile(r"Read-only file system|\bEROFS\b|isn't writable", re.IGNORECASE)
_PROGRAM_PREFIX = re.compile(r"^\S+: (?=.*: )")  # As in "/bin/bash: line 1: file: Read-only file system".
_ABSOLUTE_PATH = re.compile(r"(?<![\w./])(?:/|\.\./)[^\s'\"`:,‘’]+")  # noqa: RUF001 (coreutils quotes with these)


def advise_access(root: Path, command: str, held: SandboxAccess, output: str, exit_code: int | None) -> str:
    """One sentence for the model, or nothing."""
    output = output[-_SEARCHED:]
    # A pipe or a list hides the status of its earlier commands, and git goes on after a file that it cannot write.
    may_have_failed = exit_code != 0 or held.git or re.search(r"[|;\n]", command)
    if not may_have_failed or (not held and is_read_only_call({"command": command})):
        return ""
    if not (found := _missing_access(root, held, output)):
        return ""
    cause, item = found
    return f'{cause}: if the task needs this, run it again with "{item}" in access.'


def _missing_access(root: Path, held: SandboxAccess, output: str) -> tuple[str, str] | None:
    if held.git and _SIGNING.search(output):
        return "Commits here must be signed, and the sandbox has no keys", "all"
    if held.git and _GIT_SETTINGS.search(output):
        return "Git can write only harmless settings, and only on a line that has nothing but git on it", "all"
    if _GUARDED_FILE.search(output):
        return "The sandbox guards a file that this uses", "all"
    if line := next(filter(_READ_ONLY.search, output.splitlines()), None):
        return _blocked_write(root, held, _PROGRAM_PREFIX.sub("", line[:1000]))
    if _SOCKET.search(output):
        return "The sandbox blocks Unix sockets", "all"
    if not held.network and _NO_NETWORK.search(output):
        return "The sandbox has no network", "network"
    if not held.network and _REFUSED.search(output):
        return "The sandbox cannot reach the user's own servers", "network"
    if _NO_KEYS.search(output):
        return "The sandbox has none of the user's keys", "all"
    return None


def _blocked_write(root: Path, held: SandboxAccess, line: str) -> tuple[str, str]:
    cause = "The sandbox blocked a write"
    if "hooks/" in line:
        return "Only a person may change hooks", "all"
    if re.search(r"\.git\b|config file|FETCH_HEAD", line):
        return cause, "all" if held.git else "git"
    paths = [Path(os.path.normpath(root / name)) for name in reversed(_ABSOLUTE_PATH.findall(line))]
    for path in paths:
        folder = path if os.path.isdir(path) else path.parent  # noqa: PTH112 (it never raises)
        if not (folder.is_relative_to(root) or is_wide(folder) or is_private(folder) or str(folder) in held.folders):
            return cause, str(folder)
    if all(path.is_relative_to(root) for path in paths):
        return "The user may have made this file read-only on purpose", "all"
    return cause, "all"
