"""What a command line with git access needs besides the repository's folder, and which settings it may change."""

import re

from tierline.governance.policy.read_only_commands import is_read_only_command
from tierline.governance.policy.shell_parser import CommandWords, parse_command_line

# None of these names a program. An address is checked apart.
HARMLESS_SETTING = re.compile(
    r"branch\..+\.(remote|pushremote|merge|rebase|description|vscode-merge-base)|remote\.pushdefault"
    r"|remote\..+\.(url|pushurl|fetch|tagopt|prune|promisor|partialclonefilter)|submodule\..+\.(url|active|branch)"
    r"|user\.(name|email)|pull\.(rebase|ff)|push\.(default|autosetupremote)|fetch\.prune|init\.defaultbranch"
    r"|core\.(repositoryformatversion|filemode|bare|logallrefupdates|ignorecase|precomposeunicode|symlinks|autocrlf"
    r"|eol)|extensions\.(objectformat|refstorage)|submodule\.active|lfs\.repositoryformatversion",
    re.IGNORECASE,
)
_CONFIG_WRITERS = frozenset(("branch", "switch", "checkout", "remote", "worktree", "fetch", "pull", "push"))
_SUBMODULE_VERBS = frozenset(("add", "init", "update", "sync"))
_TREE_WRITERS = frozenset(
    ("switch", "checkout", "merge", "rebase", "stash", "pull", "reset", "restore", "cherry-pick", "revert")
)
# With these, git runs a program that the line names.
_PROGRAM_OPTION = re.compile(r"--(exe|upload-pack|receive-pack)|-x")
_PROGRAM_RUNNERS = frozenset(("bisect", "filter-branch", "difftool", "mergetool", "foreach"))


def writes_config(line: str) -> bool:
    """Whether it is no more than git and commands that only look, and git has to write its settings."""
    return any(map(_writes_config, _plain_git_commands(line)))


def writes_working_tree(line: str) -> bool:
    """Likewise, for the files of the whole working tree."""
    return any(words[0] in _TREE_WRITERS for words in _plain_git_commands(line))


def adds_ignored_files(line: str) -> bool:
    return any(
        "update-index" in words or ("add" in words and any(re.match(r"-[a-zA-Z]*f|--f", word or "") for word in words))
        for words in parse_command_line(line).all_commands
    )


def makes_repository(line: str) -> bool:
    return any(words[0] == "git" and "init" in words for words in parse_command_line(line).all_commands)


def _plain_git_commands(line: str) -> list[CommandWords]:
    """Each from its subcommand on. There are none if the line does anything else."""
    found = []
    for words in parse_command_line(line).segments:
        if is_read_only_command(words):
            continue
        rest = words[1:]
        while rest[:1] in (("-C",), ("--no-pager",)):
            rest = rest[2 if rest[0] == "-C" else 1 :]
        if words[0] != "git" or not rest or not rest[0] or rest[0].startswith("-"):
            return []
        if not _PROGRAM_RUNNERS.isdisjoint(rest[:2]) or any(_PROGRAM_OPTION.match(word or "") for word in rest):
            return []
        if rest[0] == "config" and len(_operands(rest)) > 1 and not _writes_config(rest):
            return []
        found.append(rest)
    return found


def _writes_config(words: CommandWords) -> bool:
    if words[0] == "config":
        return any(HARMLESS_SETTING.fullmatch(key or "") for key in _operands(words)[:1])
    return words[0] in _CONFIG_WRITERS or (words[0] == "submodule" and not _SUBMODULE_VERBS.isdisjoint(words[1:2]))


def _operands(words: CommandWords) -> list[str | None]:
    return [word for word in words[1:] if word not in ("set", "unset", "get") and not (word or "").startswith("-")]
