"""Reads a settings file of Claude Code. Nothing in one leads to the mode `full`, or out of the sandbox."""

import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tierline.config.compat.claude_hooks import HookConfig, read_hooks
from tierline.config.compat.claude_rules import ClaudeRuleTranslator, ImportedRule, UntranslatableRuleError
from tierline.core.policy import Verdict
from tierline.foundation.files.user_files import FileProblem, UnusableFileError, read_text
from tierline.governance.policy.policy import STRICTEST_FIRST

PROJECT_SETTINGS = ".claude/settings.json"
LOCAL_SETTINGS = ".claude/settings.local.json"
MAX_BYTES = 256 << 10
MAX_BYTES_WITH_COMMENTS = 64 << 10  # The parser for those is slow.
MAX_ITEMS = 1000  # In one list.

_MODES = {"default": "ask", "manual": "ask", "dontask": "ask", "plan": "plan", "acceptedits": "auto-edit"}
_PERSONAL_MODES = {**_MODES, "auto": "auto", "bypasspermissions": "auto"}
_TYPE_NAMES: dict[type, str] = {dict: "an object", list: "a list", str: "text"}
_USED_KEYS = ("permissions", "env", "hooks", "disableallhooks", "disabledmcpjsonservers", "$schema")
_USED_PERMISSION_KEYS = (*STRICTEST_FIRST, "additionaldirectories", "defaultmode")
_GUARDS = ("pretooluse", "userpromptsubmit")  # The events at which a hook can stop something.
# Whoever sets one of these counts on something being kept from the agent.
_RESTRICTING_KEYS = (
    *STRICTEST_FIRST,
    "permission",
    "ignorepatterns",
    "disallowedtools",
    "deniedmcpservers",
)
_CLAUDES_OWN_VARIABLE = re.compile(r"(ANTHROPIC|CLAUDE|OTEL|MCP|DISABLE|VERTEX)_|BASH_(DEFAULT|MAX)_|MAX_\w+_TOKENS$")
_SECRET_VARIABLE = re.compile(r"(?i)(KEY|TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?|AUTH|HEADERS|PAT)(_|$)(?<!PATH)")
_STRING = r'(?<!\\)"(?:[^"\\\n]|\\.)*+"?'  # With no closing quote required, it is passed over only once.
_RESTRICTING_LIST = re.compile(rf'"(deny|ask)"\s*+:?\s*+\[((?:{_STRING}|[^\]:])*+)', re.IGNORECASE)
_URL_WITH_PASSWORD = re.compile(r"://[^/\s:]*:[^/\s]*@")


@dataclass
class ClaudeSettings:
    file: Path
    rules: list[ImportedRule] = field(default_factory=list)
    add_dirs: list[str] = field(default_factory=list)
    mode: str | None = None
    env: dict[str, str] = field(default_factory=dict)
    hooks: list[HookConfig] = field(default_factory=list)
    disables_hooks: bool | None = None
    disabled_servers: list[str] = field(default_factory=list)  # Of .mcp.json.
    holds_secrets: bool = False
    problems: list[FileProblem] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)  # What is left out, and gets no warning of its own.

    @property
    def allow_rules(self) -> list[ImportedRule]:
        return [rule for rule in self.rules if rule.verdict == "allow" and rule.has_effect]

    def without_loosening(self) -> "ClaudeSettings":
        """Without what lets more be done unasked."""
        rules = [rule for rule in self.rules if rule.verdict != "allow"]
        mode = self.mode if self.mode in ("plan", "ask") else None
        return replace(self, rules=rules, add_dirs=[], mode=mode, env={})

    def restrictions(self) -> "ClaudeSettings":
        """What applies without trust."""
        return replace(self.without_loosening(), hooks=[], disables_hooks=None)


def read_claude_settings(translator: ClaudeRuleTranslator, *, is_personal: bool) -> ClaudeSettings:
    reader = _ClaudeSettingsReader(translator, is_personal)
    try:
        reader.read()
    except UnusableFileError as error:
        rules = reader.legible_restrictions()
        outcome = f"Only {len(rules)} of its rules, which ask or deny, can be made out" if rules else "None of it holds"
        problem = replace(error.problem, message=f"{outcome}. {error.problem.message}")
        return ClaudeSettings(translator.file, rules, holds_secrets=True, problems=[problem])
    return reader.settings


class _ClaudeSettingsReader:
    def __init__(self, translator: ClaudeRuleTranslator, is_personal: bool) -> None:
        self._translator = translator
        self._is_personal = is_personal
        self._file = translator.file
        self._text = ""
        self.settings = ClaudeSettings(self._file)

    def read(self) -> None:
        self._text = read_text(self._file, MAX_BYTES)
        top = self._parse()
        known = _by_lower_case(top)
        self._read_permissions(self._value(known, "permissions", dict))
        self._read_env(self._value(known, "env", dict))
        self._read_hooks(self._value(known, "hooks", dict))
        if isinstance(disables := known.get("disableallhooks"), bool):
            self.settings.disables_hooks = disables
        self.settings.disabled_servers = self._texts(known, "disabledmcpjsonservers")
        unused = [key for key in top if key.lower() not in _USED_KEYS]
        restricting = [key for key in unused if _restricts(key.lower(), top[key])]
        self._name_unused(restricting, minor=False)
        self._name_unused([key for key in unused if key not in restricting], minor=True)

    def legible_restrictions(self) -> list[ImportedRule]:
        """Of a file that is not valid JSON, so that a missing comma does not lift every denial."""
        rules = []
        for found in _RESTRICTING_LIST.finditer(self._text):
            verdict: Verdict = "deny" if found[1].lower() == "deny" else "ask"
            for text in re.findall(_STRING, found[2]):
                with suppress(ValueError, UntranslatableRuleError):
                    rules.append(self._translator.translate(verdict, json.loads(text).replace("\0", "")))
                if len(rules) == MAX_ITEMS:
                    return rules
        return rules

    def _parse(self) -> dict[str, Any]:
        try:
            try:
                top = json.loads(self._text or "{}", object_pairs_hook=_join_repeated_keys)
            except ValueError:
                if len(self._text) > MAX_BYTES_WITH_COMMENTS:
                    raise
                import json5

                is_empty = not re.sub(r"(?m)^[ \t]*//.*", "", self._text).strip()
                top = {} if is_empty else json5.loads(self._text, object_pairs_hook=_join_repeated_keys)
        except RecursionError:
            raise UnusableFileError(self._file, None, "Its values are nested too deeply. Flatten them.") from None
        except ValueError as error:
            line = str(error).removeprefix("<string>:").partition(" ")[0]
            message = "It is not valid JSON. Look for a missing comma, quote or bracket."
            raise UnusableFileError(self._file, int(line) if line.isdigit() else None, message) from None
        if not isinstance(top, dict):
            raise UnusableFileError(self._file, 1, 'It must be an object, as in {"permissions": {...}}.')
        return top

    def _read_permissions(self, table: dict[str, Any]) -> None:
        known = _by_lower_case(table)
        for verdict in STRICTEST_FIRST:
            for text in self._texts(known, verdict):
                try:
                    self.settings.rules.append(self._translator.translate(verdict, text))
                except UntranslatableRuleError as error:
                    message = f"The {verdict} rule {text:.200} is not used, as {error}."
                    self._note(text, message, minor=verdict == "allow")
                    self.settings.unused += ["some allow rules"] if verdict == "allow" else []
        for name in self._texts(known, "additionaldirectories"):
            self.settings.add_dirs.append(os.path.normpath(self._translator.folders[0] / os.path.expanduser(name)))
        if written := self._value(known, "defaultmode", str):
            mode = (_PERSONAL_MODES if self._is_personal else _MODES).get(written.strip().lower())
            self.settings.mode = mode
            if not mode or written.strip().lower() in ("dontask", "bypasspermissions"):
                outcome = f"is taken as the mode {mode}" if mode else "is not used"
                self._note(written, f"The defaultMode {written:.40} {outcome}.", minor=True)
                self.settings.unused += [] if mode else ["defaultMode"]
        unused = [key for key in table if key.lower() not in _USED_PERMISSION_KEYS]
        lists = [key for key in unused if table[key] and isinstance(table[key], list)]  # Such as a misspelt deny.
        self._name_unused(lists, minor=False)
        self._name_unused([key for key in unused if key not in lists], minor=True)

    def _read_hooks(self, table: dict[str, Any]) -> None:
        """Of the user's own, only a missing guard is worth a warning in every project."""
        quiet = {event: hooks for event, hooks in table.items() if self._is_personal and event.lower() not in _GUARDS}
        others = {event: hooks for event, hooks in table.items() if event not in quiet}
        notes: list[FileProblem] = []
        self.settings.hooks = read_hooks(others, self._file, self.settings.problems)
        self.settings.hooks += read_hooks(quiet, self._file, notes)
        self.settings.problems += [replace(note, minor=True) for note in notes]

    def _read_env(self, table: dict[str, Any]) -> None:
        left_out = []
        for name, value in table.items():
            if value is None:
                continue
            text = value if isinstance(value, str) else json.dumps(value)
            is_secret = bool(_SECRET_VARIABLE.search(name) or _URL_WITH_PASSWORD.search(text))
            self.settings.holds_secrets |= is_secret
            is_valid = re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) and "\0" not in text
            if is_secret or not is_valid or _CLAUDES_OWN_VARIABLE.match(name):
                left_out.append(name)
            else:
                self.settings.env[name] = text
        if left_out:
            message = f"Commands do not get keys, or Claude Code's own variables: {', '.join(left_out):.400}."
            self._note("env", message, minor=True)

    def _texts(self, table: dict[str, Any], key: str) -> list[str]:
        items = [table[key]] if isinstance(table.get(key), str) else self._value(table, key, list)
        texts = [item for item in items if isinstance(item, str) and "\0" not in item]
        if len(texts) < len(items):
            self._note(key, f"What is not text in {key} is not used. Put each item in quotes.", minor=False)
        if len(texts) > MAX_ITEMS:
            self._note(key, f"Only the first {MAX_ITEMS:,} items of {key} are used. Remove some.", minor=False)
        return list(dict.fromkeys(texts[:MAX_ITEMS]))

    def _value(self, table: dict[str, Any], key: str, kind: type) -> Any:
        if isinstance(value := table.get(key), kind):
            return value
        if value is not None:
            self._note(key, f"{key} is not used, as it must be {_TYPE_NAMES[kind]}.", minor=False)
        return kind()

    def _name_unused(self, keys: list[str], *, minor: bool) -> None:
        if minor:
            self.settings.unused += keys
        if keys:
            self._note(keys[0], f"These settings are not used: {', '.join(keys):.400}.", minor=minor)

    def _note(self, text: str, message: str, *, minor: bool) -> None:
        at = self._text.lower().find(json.dumps(text, ensure_ascii=False).lower())
        line = self._text.count("\n", 0, at) + 1 if at >= 0 else None
        self.settings.problems.append(FileProblem(self._file, line, message, minor))


def _restricts(key: str, value: Any) -> bool:
    if key == "sandbox":  # The sandbox here is on by default, so only its denials are missed.
        return bool(re.search(r'"den(y|ied)\w*": \["', json.dumps(value)))
    return key in _RESTRICTING_KEYS and bool(value)


def _by_lower_case(table: dict[str, Any]) -> dict[str, Any]:
    return _join_repeated_keys([(key.lower(), value) for key, value in table.items()])


def _join_repeated_keys(pairs: Any, into: dict[str, Any] | None = None) -> dict[str, Any]:
    """A second "deny" must not drop the rules of the first."""
    joined = {} if into is None else into
    for key, value in pairs:
        if isinstance(joined.get(key), dict) and isinstance(value, dict):
            _join_repeated_keys(value.items(), joined[key])
        elif key.lower() in ("deny", "ask") and isinstance(joined.get(key), list) and isinstance(value, list):
            joined[key] += value
        else:
            joined[key] = value
    return joined
