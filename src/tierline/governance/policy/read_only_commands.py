"""Recognizes the command lines that only look. In doubt, a command does more.

They run unasked, so the sandbox also gives them a read-only workspace and no network.
"""

import re
from collections.abc import Callable
from typing import Any

from tierline.governance.policy.shell_parser import CommandWords
from tierline.governance.policy.shell_rules import parse_command_argument

# No option makes one of these write a file or start a program.
_LISTING_PROGRAMS = frozenset(
    "basename cd df dirname du echo false id ls nproc pwd readlink realpath stat true uname which whoami".split()  # noqa: SIM905
)
_READING_PROGRAMS = frozenset(
    "cat cmp column comm cut diff egrep fgrep grep head jq md5sum nl od paste rev sha256sum tac tail tr wc".split()  # noqa: SIM905
)
_LISTING_GIT_COMMANDS = frozenset(
    "status ls-files ls-tree rev-parse merge-base describe show-ref for-each-ref".split()  # noqa: SIM905
)
_READING_GIT_COMMANDS = frozenset(
    "diff log show blame grep shortlog rev-list check-ignore cat-file".split()  # noqa: SIM905
)
# --output, --ext-diff, --help and grep's --open-files-in-pager, however they are shortened.
_UNSAFE_GIT_OPTION = re.compile(r"--(ou|ext(?!ended)|he(?!ad)|op)|-[A-Za-z]*O")
_GIT_LISTING_OPTION = re.compile(r"-[arvl]+|-n\d*|--(all|remotes|verbose|list|show-current|no-color|(sort|format)=.*)")
_GIT_FILTER_OPTIONS = frozenset(("-l", "--list", "--contains", "--merged", "--no-merged", "--points-at"))
# Whole lines of the subcommands that can also write.
_GIT_READING_FORM = re.compile(
    r"status( .*)?|stash (list|show)( .*)?|worktree list( .*)?|submodule status( .*)?|remote( -v| get-url [\w.-]+)?"
    r"|reflog( show)?( -\d+)?|symbolic-ref( --short| -q)* HEAD|config( --local)? (--list|-l|(--get |get )?\w+\.[\w.-]+)"
)
_FIND_ACTIONS = ("-exec", "-ok", "-delete", "-fprint", "-fls")
_SED_ADDRESS = r"(\+?\d+|\$|/[^/\\\[\n]*/)"
_SED_PRINT = re.compile(rf"({_SED_ADDRESS}(,{_SED_ADDRESS})?p;?)+")
_VERSION_PROGRAMS = re.compile(r"git|node|npm|python[\d.]*|cargo|rustc|go|java|ruby|uv")


def is_read_only_call(arguments: dict[str, Any], *, names_only: bool = False) -> bool:
    """With `names_only`, it must also show nothing of what any file holds."""
    segments = parse_command_argument(arguments).segments
    if arguments.get("background") or not segments:
        return False
    return all(_is_listing(words) if names_only else is_read_only_command(words) for words in segments)


def shows_git_history(arguments: dict[str, Any]) -> bool:
    """Of a call that only looks: whether it can show what a file held in a commit."""
    return any(
        words[0] == "git" and not (_is_listing(words) or _is_diff_of_working_tree(words))
        for words in parse_command_argument(arguments).segments
    )


def _is_diff_of_working_tree(words: CommandWords) -> bool:
    arguments = _without_global_options(_literal_arguments(words) or [])
    before_paths = arguments[: arguments.index("--")] if "--" in arguments else arguments
    return before_paths[:1] == ["diff"] and all(word.startswith("-") or word == "HEAD" for word in before_paths[1:])


def is_read_only_command(words: CommandWords) -> bool:
    if _is_listing(words) or words[0] in _READING_PROGRAMS:
        return True
    arguments = _literal_arguments(words)
    if arguments is None or words[0] is None:
        return False
    if words[0] == "git":
        return _git_subcommand(arguments) in _READING_GIT_COMMANDS or _is_git_reading_form(arguments)
    return words[0] in _OPTION_CHECKS and _OPTION_CHECKS[words[0]](arguments)


def _is_listing(words: CommandWords) -> bool:
    if words[0] in _LISTING_PROGRAMS:
        return True
    arguments = _literal_arguments(words)
    if arguments is None or words[0] is None:
        return False
    if arguments in (["--version"], ["-V"]) or words == ("go", "version"):
        return bool(_VERSION_PROGRAMS.fullmatch(words[0]))
    if words[0] == "command":
        return arguments[:1] == ["-v"]
    if words[0] == "test":  # With -v, bash would evaluate an array's subscript.
        return len(arguments) == 2 and arguments[0] in ("-e", "-f", "-d", "-s", "-x")
    if words[0] == "find":
        return not any(word.startswith((*_FIND_ACTIONS, "-files0")) for word in arguments)
    if words[0] == "date":
        return all(word.startswith("+") or word in ("-u", "-I", "-R") for word in arguments)
    if words[0] != "git":
        return False
    subcommand = _git_subcommand(arguments)
    rest = _without_global_options(arguments)[1:]
    if subcommand in ("branch", "tag"):
        return _lists_references(rest)
    if subcommand == "status":  # With -v it shows a diff.
        return not any(re.match(r"-[a-z]*v|--v", word) for word in rest)
    if subcommand == "log":
        return "--oneline" in rest and all(re.fullmatch(r"--oneline|-n?\d*|\d+", word) for word in rest)
    return subcommand in _LISTING_GIT_COMMANDS


def _literal_arguments(words: CommandWords) -> list[str] | None:
    """None if there is a pattern, which could match a file that is named like an option."""
    literal = [word for word in words[1:] if word is not None]
    return literal if len(literal) == len(words) - 1 else None


def _without_global_options(arguments: list[str]) -> list[str]:
    while arguments[:1] in (["--no-pager"], ["-C"]):
        arguments = arguments[2 if arguments[0] == "-C" else 1 :]
    return arguments


def _git_subcommand(arguments: list[str]) -> str | None:
    rest = _without_global_options(arguments)
    return None if not rest or any(map(_UNSAFE_GIT_OPTION.match, rest)) else rest[0]


def _is_git_reading_form(arguments: list[str]) -> bool:
    rest = _without_global_options(arguments)
    return bool(_git_subcommand(arguments) and _GIT_READING_FORM.fullmatch(" ".join(rest)))


def _lists_references(arguments: list[str]) -> bool:
    """Without an option that filters, a name makes a branch or a tag."""
    options = [word for word in arguments if word.startswith("-")]
    if not all(word in _GIT_FILTER_OPTIONS or _GIT_LISTING_OPTION.fullmatch(word) for word in options):
        return False
    return options == arguments or not _GIT_FILTER_OPTIONS.isdisjoint(options)


def _lacks_options(pattern: str) -> Callable[[list[str]], bool]:
    return lambda arguments: not any(re.match(pattern, word) for word in arguments)


def _prints_lines(arguments: list[str]) -> bool:
    if arguments[:1] != ["-n"] or len(arguments) < 2 or not _SED_PRINT.fullmatch(arguments[1]):
        return False
    return not any(word.startswith("-") for word in arguments[2:])


_OPTION_CHECKS: dict[str, Callable[[list[str]], bool]] = {
    "rg": _lacks_options(r"--(pre|hostname-bin|search-zip)|-[A-Za-z]*z"),
    "sort": _lacks_options(r"--(o|co|t)|-[A-Za-z]*[oT]"),
    "tree": _lacks_options(r"-[A-Za-z]*[oR]"),
    "file": _lacks_options(r"--co|-[A-Za-z]*C"),
    "uniq": lambda arguments: all(word.startswith("-") and word not in ("-", "--") for word in arguments),
    "sed": _prints_lines,
}
