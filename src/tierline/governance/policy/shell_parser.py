"""Parses a command line as bash would. What cannot be parsed for certain is marked unknown, and never guessed."""

from __future__ import annotations

import functools
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tree_sitter import Node

CommandWords = tuple[str | None, ...]  # One command. None is a word that only bash can know, such as $name or *.py.

# Past these, the rest of a line is unknown. The parser can take quadratic time, above all over pipes.
MAX_READ = 20_000  # Characters.
MAX_PIPES = 500
MAX_WRAPPED = 2000  # Words of the commands that are run by others.
UNKNOWN_COMMAND: CommandWords = (None,)

_WORD = re.compile(r"""(?:'[^']*'|"[^"$`]*"|[^\s'"$`;&|<>()])+""")
_QUOTED = re.compile(r"""'[^']*'|"[^"]*\"""")
_EXPANSION = re.compile(r"[*?\[]|(?:^|[=:])~|\{.*(?:,|\.\.)")
_HARMLESS_REDIRECT = re.compile(r"[12]?>&[12]|[12]?> ?/dev/null|< ?/dev/null")
# The parser and bash disagree about each of these.
_MISPARSED_CHARACTERS = re.compile(r"[\\\x00-\x08\x0b-\x1f\x7f\ufeff]|[^\S \t\n]")
# A line whose backslashes are all in quotes and escape nothing, as in grep 'a\.b'. They are read as letters.
_INERT_BACKSLASHES = re.compile(r"""(?:'[^']*'|"(?:[^"\\$`]|\\[^"\\$`\n])*+"|[^'"\\$`#<(])*+""")
_BACKSLASH = "\ue000"
_JOINERS = {"program", "list", "pipeline", "redirected_statement", "&&", "||", "|", ";"}
_KEYWORDS = {"time", "coproc", "!", "{", "}", "do", "done", "then", "else", "elif", "fi", "esac", "in", "function"}
_BUILTINS = {"declaration_command", "unset_command"}  # The grammar does not count export and unset as commands.

_SHELLS = {"sh", "bash", "dash", "zsh", "ksh", "ash", "fish", "su"}
_EVALUATORS = {"eval", "trap", "watch"}
_WRAPPERS = _KEYWORDS | {
    *("builtin", "busybox", "caffeinate", "chroot", "chrt", "command", "doas", "env", "exec", "flock", "ionice"),
    *("nice", "nohup", "npx", "setsid", "stdbuf", "strace", "sudo", "taskset", "timeout", "unshare", "uvx", "xargs"),
}
_RUNNERS = {"uv", "poetry", "pipenv", "pdm", "conda", "bundle", "npm", "pnpm", "yarn"}  # With `run` or `exec`.


@dataclass(frozen=True)
class ParsedCommandLine:
    """`segments` is empty unless the line is no more than plain commands, joined by &&, ||, ;, | or newlines."""

    segments: tuple[CommandWords, ...]
    # Also those inside substitutions and wrappers, and `UNKNOWN_COMMAND` where there may be more.
    all_commands: tuple[CommandWords, ...]


@functools.lru_cache(maxsize=64)
def parse_command_line(line: str) -> ParsedCommandLine:
    found, plain = _parse_commands(line)
    all_commands = list(found)
    words_left = MAX_WRAPPED
    for words in all_commands:  # It grows as wrappers are opened.
        for inner in _wrapped_commands(words):
            words_left -= len(inner)
            if words_left < 0:
                return ParsedCommandLine((), (*all_commands, UNKNOWN_COMMAND))
            all_commands.append(inner)
    return ParsedCommandLine(tuple(found) if plain else (), tuple(all_commands))


def program_name(words: CommandWords) -> str | None:
    """Its name without a folder, in the one letter case that macOS takes for all."""
    return None if words[0] is None else words[0].rpartition("/")[2].lower()


def leading_words(arguments: CommandWords) -> CommandWords:
    """The words up to the first that is surely an operand, and neither an option nor an option's value."""
    after_option = False
    for index, word in enumerate(arguments):
        option = word is not None and word.startswith(("-", "+"))
        if not (option or after_option or word is None or "=" in word or re.fullmatch(r"[\d.]+[smhd]?", word)):
            return arguments[: index + 1]
        after_option = option
    return arguments


def _parse_commands(line: str) -> tuple[list[CommandWords], bool]:
    import tree_sitter
    import tree_sitter_bash

    ambiguous = _BACKSLASH in line
    if _INERT_BACKSLASHES.fullmatch(line):
        line = line.replace("\\", _BACKSLASH)
    start = "|".join(line[:MAX_READ].split("|")[:MAX_PIPES])
    source = start.replace("\\\n", "").encode(errors="replace")
    root = tree_sitter.Parser(tree_sitter.Language(tree_sitter_bash.language())).parse(source).root_node
    certain = not (ambiguous or start != line or root.has_error or _MISPARSED_CHARACTERS.search(line))
    found = list[CommandWords]()
    plain = True
    seen = []  # The parser can drop a word without an error, such as the dash in `cat - 2>&1`.
    pending = [root]
    while pending:
        node = pending.pop()
        children = node.children
        if node.type == "command" or node.type in _BUILTINS:
            parts = [part for part in children if part.type != "variable_assignment" and "redirect" not in part.type]
            words = tuple(_literal_word(_node_text(part)) for part in parts)
            if words:
                found.append(words)
            gaps = (source[left.end_byte : right.start_byte] for left, right in pairwise(children))
            certain &= all(gap and not gap.strip(b" \t") for gap in gaps)
            if _is_simple_command(node, words):
                seen.append(_node_text(node))
                continue
        elif node.type == "file_redirect" and _HARMLESS_REDIRECT.fullmatch(_node_text(node)):
            seen.append(_node_text(node))
            continue
        elif node.type == "redirected_statement":
            found += _with_words_after_redirects(node)
        plain &= node.type in _JOINERS
        certain &= not _hides_substitution(node)
        if plain and not children:
            seen.append(_node_text(node))
        pending += reversed(children)
    plain &= "".join("".join(seen).split()) == "".join(line.split())
    return (found, plain) if certain else ([*found, UNKNOWN_COMMAND], False)


def _is_simple_command(command: Node, words: CommandWords) -> bool:
    return (
        command.type == "command"
        and len(words) == command.child_count
        and words[0] is not None
        and words[0] not in _KEYWORDS
        and "=" not in words[0]
        and all(part.is_named for part in command.children)  # After == and =~, the parser reads words otherwise.
        and all(_WORD.fullmatch(text := _node_text(part)) and not text.startswith("#") for part in command.children)
    )


def _with_words_after_redirects(statement: Node) -> list[CommandWords]:
    """In `git >log push`, the parser takes push for a second place to write to."""
    extra = []
    for redirect in statement.children_by_field_name("redirect"):
        extra += redirect.children_by_field_name("destination")[1:] + redirect.children_by_field_name("argument")
    last = statement.child_by_field_name("body")
    while extra and last and last.type in ("list", "pipeline", "negated_command"):
        last = last.children[-1]
    parts = [part for part in last.children if part.type != "variable_assignment"] if last else []
    return [tuple(_literal_word(_node_text(part)) for part in (*parts, *extra))] if extra else []


def _hides_substitution(node: Node) -> bool:
    """The parser leaves some substitutions as text, such as backticks in a here-document."""
    if node.type == "heredoc_redirect":
        parts = {part.type: part for part in node.children}
        if "heredoc_body" not in parts or _QUOTED.search(_node_text(parts.get("heredoc_start", node))):
            return False
        node = parts["heredoc_body"]
    elif node.type not in ("word", "regex"):
        return False
    return "`" in _node_text(node) or ("$(" in _node_text(node) and not node.children)


def _node_text(node: Node) -> str:
    return (node.text or b"").decode(errors="replace")


def _literal_word(text: str) -> str | None:
    text = text.replace("\\", "")  # Enough to know \rm for rm. A line with a backslash is uncertain in any case.
    bare = _QUOTED.sub("_", text)
    if len(bare) > 1000 or not _WORD.fullmatch(text) or _EXPANSION.search(bare):
        return None
    return _QUOTED.sub(lambda quoted: quoted[0][1:-1], text).replace(_BACKSLASH, "\\")


def _wrapped_commands(words: CommandWords) -> Iterator[CommandWords]:
    """The commands that this one may run. Where its options are ambiguous, each reading is given."""
    name = program_name(words)
    rest = words[1:]
    if name in _SHELLS:
        options = [word for word in leading_words(rest) if word and word.startswith("-")]
        if any(re.fullmatch(r"-[a-zA-Z]*c[a-zA-Z]*|--command", option) for option in options) or name == "su":
            yield from (inner for word in rest if word not in options for inner in _parse_script((word,)))
        elif not rest or "-s" in options or any(not word or word.startswith(("-", "/dev/")) for word in rest[-1:]):
            yield UNKNOWN_COMMAND  # It runs what it is sent.
    elif name in _EVALUATORS:
        yield from (inner for start in range(len(leading_words(rest))) for inner in _parse_script(rest[start:]))
    elif name in ("source", ".") and not (rest and rest[0] and not rest[0].startswith("/dev/")):
        yield UNKNOWN_COMMAND
    elif name == "find":
        yield from ((*rest[at + 1 :], None) for at, word in enumerate(rest) if re.match("-exec|-ok", word or ""))
    elif name in _RUNNERS and rest[:1] in (("run",), ("exec",)):
        yield ("exec", *rest[1:])
    elif name in _WRAPPERS and not (name == "command" and rest[:1] in (("-v",), ("-V",))):
        for start, word in enumerate(leading_words(rest) if name not in ("flock", "chroot") else rest):
            if word and (" " in word or "\\" in word):  # As after env -S.
                yield from _parse_script((word.removeprefix("-S").removeprefix("--split-string="),))
            elif not (word and word.startswith("-")):
                yield rest[start:] + (UNKNOWN_COMMAND if name == "xargs" else ())


def _parse_script(words: CommandWords) -> list[CommandWords]:
    return [UNKNOWN_COMMAND] if None in words else _parse_commands(" ".join(filter(None, words)))[0]


def split_command_pattern(pattern: str) -> list[str]:
    """The words of one plain command, in which `*` may stand. Raises ValueError for anything else."""
    pattern = re.sub("[\u00a0\u202f]", " ", pattern)  # As a rule has that was copied from a web page.
    words = shlex.split(pattern)
    if not words or not all(_WORD.fullmatch(word) for word in _QUOTED.sub("_", pattern).split()):
        raise ValueError(pattern)
    return words
