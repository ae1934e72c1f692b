"""Infers what a command needs beyond the sandbox, so that its approval covers that whether or not the model asked.

A guess here grants nothing. It only adds to what the person is asked about.
"""

import re
from functools import reduce
from itertools import pairwise
from operator import or_
from typing import Any

from tierline.governance.policy.read_only_commands import is_read_only_command
from tierline.governance.policy.sandbox_access import SandboxAccess
from tierline.governance.policy.shell_parser import CommandWords, program_name
from tierline.governance.policy.shell_rules import parse_command_argument

_NOTHING = SandboxAccess()
_GIT = SandboxAccess(git=True)
_NETWORK = SandboxAccess(network=True)
_EVERYTHING = SandboxAccess(everything=True)  # For what needs the user's credentials, or a daemon's socket.

_GIT_WRITERS = re.compile(
    r"add|am|bisect|branch|checkout|cherry-pick|commit|gc|merge|mv|notes|rebase|remote|reset|restore|revert|rm"
    r"|sparse-checkout|stage|stash|switch|symbolic-ref|tag|update-index|update-ref|worktree"
)
_GIT_ACCESS = {
    **dict.fromkeys(("fetch", "pull", "submodule", "lfs"), _GIT | _NETWORK),
    **dict.fromkeys(("clone", "ls-remote"), _NETWORK),
    "push": _EVERYTHING,
}
_OPTIONS_WITH_VALUE = ("--prefix", "--filter", "--cwd", "--dir", "--directory", "--project", "--workspace", "-C", "-F")
_GIT_OPTIONS_WITH_VALUE = ("-c", "-C", "--git-dir", "--work-tree")
# On the program's name and the words that are no options.
_DOWNLOADS = re.compile(
    r"(npm|pnpm|yarn|bun) (i|install|ci|add|update|up|upgrade|uninstall|remove|view|info|outdated|audit|create|dlx)\b.*"
    r"|yarn|(python[\d.]* |uv )?pip[\d.]* (install|download|wheel|index|sync|compile)\b.*"
    r"|(uv|poetry|pdm|pipenv|pixi) (add|remove|sync|lock|install|update)\b.*|uvx .*"
    r"|uv (tool|python) install\b.*"
    r"|cargo (add|fetch|update|search)\b.*|go (get|mod (download|tidy|vendor))\b.*"
    r"|bundle( (install|update|add)\b.*)?|composer (install|require|update)\b.*|dotnet (restore|add)\b.*"
    r"|(curl|wget) (.* )?https?://(?!localhost\b|127\.|0\.0\.0\.0|\[::1\]).*",
    re.DOTALL,
)
_OFFLINE_OPTIONS = ("--offline", "--no-index", "--help", "--version")
_UNSANDBOXED_PROGRAMS = ("gh", "glab", "docker", "podman")


def infer_access(arguments: dict[str, Any]) -> SandboxAccess:
    return reduce(or_, map(access_of_command, parse_command_argument(arguments).all_commands), _NOTHING)


def access_of_command(words: CommandWords) -> SandboxAccess:
    program = program_name(words)
    if program is None or is_read_only_command(words) or any(word in _OFFLINE_OPTIONS for word in words):
        return _NOTHING
    if program == "git":
        return _access_of_git(words[1:])
    if program in _UNSANDBOXED_PROGRAMS:
        return _EVERYTHING
    given = [word or "?" for before, word in pairwise(words) if before not in _OPTIONS_WITH_VALUE]
    operands = [word for word in given if not word.startswith("-")]
    return _NETWORK if _DOWNLOADS.fullmatch(" ".join([program, *operands])) else _NOTHING


def _access_of_git(arguments: CommandWords) -> SandboxAccess:
    while arguments and (first := arguments[0]) and first.startswith("-"):
        arguments = arguments[2 if first in _GIT_OPTIONS_WITH_VALUE else 1 :]
    if not (arguments and (subcommand := arguments[0])):
        return _NOTHING
    rest = arguments[1:]
    if subcommand == "config":  # A name with a value sets it.
        operands = [word for word in rest if word != "get" and not (word and word.startswith("-"))]
        if len(operands) < 2 and "--unset" not in rest:
            return _NOTHING
        return _EVERYTHING if "--global" in rest else _GIT
    if subcommand == "remote" and {"update", "show", "prune"}.intersection(rest):
        return _GIT | _NETWORK
    if subcommand == "worktree" and any(word is None or word.startswith(("..", "/")) for word in rest):
        return _EVERYTHING  # Its folder is outside the workspace, and does not exist yet.
    if subcommand == "apply":
        return _GIT if {"--index", "--cached", "--3way", "-3"}.intersection(rest) else _NOTHING
    return _GIT if _GIT_WRITERS.fullmatch(subcommand) else _GIT_ACCESS.get(subcommand, _NOTHING)
