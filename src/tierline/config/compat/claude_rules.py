"""Translates Claude Code's permission rules. One that restricts may come out broader, and one that allows narrower."""

import glob
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from tierline.config.compat.tool_names import TOOLS_BY_FOREIGN_NAME
from tierline.core.errors import UsageError
from tierline.core.limits import MAX_NAME
from tierline.core.policy import Verdict
from tierline.governance.policy.rule import Rule
from tierline.governance.policy.shell_rules import SHELL_TOOL, parse_command_argument, parse_shell_rule

MAX_RULE_CHARS = 10_000

_EDIT_TOOLS = ("write_file", "edit_file", "apply_patch")
_TOOLS = {
    **{name: tuple(tools) for name, tools in TOOLS_BY_FOREIGN_NAME.items()},
    "read": ("read_file", "glob", "grep"),
    "edit": _EDIT_TOOLS,
    "multiedit": _EDIT_TOOLS,
    "task": ("task",),
    "agent": ("task",),
    "powershell": (),  # Its commands are not those of our shell.
}
_READING = ("read", "glob", "grep", "ls", "notebookread")
_WRITING = ("edit", "write", "multiedit", "notebookedit")
_RULE = re.compile(r"([\w*.-]+)\s*(?:\((.*)\))?", re.DOTALL)
_SHELL_PARAMETER = re.compile(r"(run_in_background|dangerouslyDisableSandbox|description|command)\s*:")
_PARAMETER = re.compile(r"(model|isolation|run_in_background|description|prompt|subagent_type|args|skill)\s*:")


class UntranslatableRuleError(Exception):
    """Its text is the reason."""


@dataclass(frozen=True)
class ImportedRule:
    """One rule of a settings file, as it was written, and what it comes to here."""

    verdict: Verdict
    text: str
    file: Path
    listed: tuple[str, ...] = ()  # For the policy's list of that verdict.
    rule: Rule | None = None
    protect: tuple[str, ...] = ()
    read_only: tuple[str, ...] = ()

    @property
    def has_effect(self) -> bool:
        return bool(self.listed or self.rule or self.protect)


@dataclass(frozen=True)
class ClaudeRuleTranslator:
    file: Path
    anchor: Path  # Where `/path` begins.
    folders: tuple[Path, ...]  # Where `path` and `./path` begin. A rule that allows has only the first.
    workspace: Path

    def translate(self, verdict: Verdict, text: str) -> ImportedRule:
        """Raises `UntranslatableRuleError`."""
        if len(text) > MAX_RULE_CHARS:
            raise UntranslatableRuleError(f"it has more than {MAX_RULE_CHARS:,} characters")
        if not (found := _RULE.fullmatch(text.strip())):
            raise UntranslatableRuleError("it is not of the form Tool or Tool(pattern)")
        try:
            return self._translate(ImportedRule(verdict, text.strip(), self.file), found[1], (found[2] or "").strip())
        except UsageError:
            raise UntranslatableRuleError("its pattern cannot be said here") from None

    def _translate(self, source: ImportedRule, name: str, pattern: str) -> ImportedRule:
        tool = name.lower()
        if tool.startswith("mcp__"):
            return _mcp_rule(source, name, pattern)
        if pattern in ("", "*") or "*" in tool:
            return _tool_rule(source, name)
        if tool == "bash":
            return _command_rule(source, pattern)
        if tool in (*_READING, *_WRITING):
            return self._path_rule(source, tool, pattern)
        if tool == "webfetch":
            return _domain_rule(source, pattern)
        if tool in ("task", "agent"):
            return _named_rule(source, ("task",), "agent", pattern)
        if tool == "skill":
            return _named_rule(source, _TOOLS[tool], "name", re.sub(r"^/| .*|:(?=\*$)", "", pattern))
        if source.verdict == "allow" and _TOOLS.get(tool):
            raise UntranslatableRuleError("that tool takes no pattern here")
        return _tool_rule(source, name)

    def _path_rule(self, source: ImportedRule, tool: str, pattern: str) -> ImportedRule:
        allows = source.verdict == "allow"
        if allows and tool in (*_READING, "notebookedit"):
            return source  # What can be read at all is read without a question.
        paths = self._paths(pattern, broad=not allows)
        if tool in _WRITING:
            tools = ("write_file",) if allows and tool == "write" else _EDIT_TOOLS
            read_only = paths if source.verdict == "deny" else ()
            return replace(_with_rule(source, tool=tools, path=paths), read_only=read_only)
        if source.verdict == "ask":
            return _with_rule(source, tool=("read_file", "grep"), path=paths)
        # No tool or command can reach a protected file. A rule would refuse whole searches, and ask about commands.
        return replace(source, protect=paths)

    def _paths(self, pattern: str, *, broad: bool) -> tuple[str, ...]:
        """Globs that are absolute, or relative to the workspace."""
        if pattern.startswith("!"):
            raise UntranslatableRuleError("a rule cannot make an exception here")
        if not broad and re.search(r"\\[*?\[]", pattern):
            raise UntranslatableRuleError("a wildcard cannot be escaped here")
        pattern = re.sub(r"\\(.)", r"\1", pattern)
        if broad:
            pattern = re.sub(r"\{[^{}/]*,[^{}/]*\}", "*", pattern)
        if pattern.endswith("/"):
            pattern += "**"
        folders = self.folders if broad else self.folders[:1]
        if pattern.startswith("//"):
            folders = (Path(self.workspace.anchor),)
        elif pattern.startswith("~/"):
            folders = (Path(os.path.realpath(Path.home())),)
            pattern = pattern[2:]
        elif pattern.startswith("/"):
            folders = (self.anchor,)
        elif pattern not in (".", "..") and "/" not in pattern:
            pattern = f"**/{pattern}"
        elif broad and (one_folder := re.fullmatch(r"(?:\./)?(?!\.\.?/)([^/]+/\*\*)", pattern)):
            pattern = f"**/{one_folder[1]}"
        return tuple(dict.fromkeys(self._from_workspace(folder / pattern.lstrip("/")) for folder in folders))

    def _from_workspace(self, pattern: Path) -> str:
        pattern = Path(os.path.normpath(pattern))
        if not pattern.is_relative_to(self.workspace):
            return pattern.as_posix()
        relative = pattern.relative_to(self.workspace).as_posix()
        return relative if relative.startswith("**/") else f"./{relative}"


def _with_rule(source: ImportedRule, **fields: Any) -> ImportedRule:
    name = "".join(filter(str.isprintable, f"{source.verdict} {source.text}"))[:MAX_NAME]
    return replace(source, rule=Rule(source.verdict, name=name, **fields))


def _tool_rule(source: ImportedRule, name: str) -> ImportedRule:
    """On all calls of a tool. One that Tierline does not have needs no rule."""
    if "*" in name:
        if source.verdict == "allow":
            raise UntranslatableRuleError("a wildcard can allow only the tools of one MCP server")
        matching = (tool for theirs, ours in _TOOLS.items() if fnmatchcase(theirs, name.lower()) for tool in ours)
        return replace(source, listed=tuple(dict.fromkeys([name, *matching])))
    if name.lower() not in _TOOLS:
        return source if source.verdict == "allow" or name[0].isupper() else replace(source, listed=(name,))
    also = ("apply_patch",) if name.lower() == "write" and source.verdict != "allow" else ()  # It can create files.
    return replace(source, listed=(*_TOOLS[name.lower()], *also))


def _mcp_rule(source: ImportedRule, name: str, pattern: str) -> ImportedRule:
    server, _, tool = name[len("mcp__") :].partition("__")
    if source.verdict != "allow":
        # Claude Code writes _ for each character of a name that a tool's name cannot have.
        return _with_rule(source, server=server.replace("_", "?") or "*", tool=tool.replace("_", "?") or "*")
    if not server or "*" in server or pattern not in ("", "*"):
        raise UntranslatableRuleError("it must name one server, and no arguments")
    return replace(source, listed=(f"{server}__{tool or '*'}",))


def _command_rule(source: ImportedRule, pattern: str) -> ImportedRule:
    if _SHELL_PARAMETER.match(pattern) and not pattern.endswith(":*"):
        raise UntranslatableRuleError("the shell has other parameters here")
    if source.verdict != "allow":  # A rule that was copied from a web page would otherwise restrict nothing.
        pattern = pattern.replace("\N{NO-BREAK SPACE}", " ")
    pattern = re.sub(r"\s*:\*$", " *", pattern)
    # There a wildcard also stands for spaces, and here for a part of one word.
    words = f"{pattern} *" if re.search(r"\S\*$", pattern) else pattern
    try:
        listed = (f"{SHELL_TOOL}({words})",) if parse_shell_rule(f"{SHELL_TOOL}({words})") else ()
    except UsageError:
        listed = ()
    if source.verdict == "allow" and not listed:
        raise UntranslatableRuleError("it is not one plain command")
    source = replace(source, listed=listed)
    if source.verdict == "allow" or (listed and "*" not in pattern.rstrip("*")):
        return source
    return _with_rule(source, tool=SHELL_TOOL, when=_command_text_test(pattern))


def _command_text_test(pattern: str) -> Callable[[dict[str, Any]], bool]:
    """Whether the text of a line fits, from the start of any command in it."""
    body = "*".join(map(glob.escape, " ".join(pattern.removesuffix(" *").split()).split("*")))
    globs = [start + body + end for start in ("", "*[;&|(`]", "*[;&|(`] ") for end in ("", "[ ;&|)`]*")]

    def test(arguments: dict[str, Any]) -> bool:
        line = " ".join(arguments["command"].replace("\n", ";").split())
        commands = (" ".join(filter(None, words)) for words in parse_command_argument(arguments).all_commands)
        return any(fnmatchcase(text, one) for text in (line, *commands) for one in globs)

    return test


def _domain_rule(source: ImportedRule, pattern: str) -> ImportedRule:
    if source.verdict == "allow":
        return source  # Where there is a web_fetch, it runs without a question.
    kind, _, domain = pattern.partition(":")
    if kind.strip().lower() != "domain":
        return _tool_rule(source, "WebFetch")
    return _with_rule(source, tool="web_fetch", when=_argument_test("url", _ascii_host(domain), _host_of))


def _named_rule(source: ImportedRule, tools: tuple[str, ...], argument: str, name: str) -> ImportedRule:
    if _PARAMETER.match(name):
        raise UntranslatableRuleError("that tool has other parameters here")
    test = _argument_test(argument, name.casefold(), lambda given: given.strip().casefold())
    return _with_rule(source, tool=tools, when=test)


def _argument_test(argument: str, pattern: str, normalize: Callable[[str], str]) -> Callable[[dict[str, Any]], bool]:
    """If it raises, the call is in doubt, and so is restricted."""
    return lambda arguments: fnmatchcase(normalize(arguments[argument]), pattern)


def _host_of(url: str) -> str:
    return _ascii_host(unquote(urlsplit(url.strip()).hostname or ""))


def _ascii_host(host: str) -> str:
    try:
        return host.strip().encode("idna").decode().lower().rstrip(".")
    except UnicodeError:
        raise UsageError(f"{host!r:.80} is not the name of a host.") from None
