"""Maps other programs' tool names to Tierline's. A name never maps to a tool that can do more than it meant."""

import re
from typing import Any

from tierline.core.errors import UsageError
from tierline.foundation.files.front_matter import normalize_key
from tierline.governance.policy.shell_rules import SHELL_TOOL, parse_shell_rules

_EQUIVALENT_TOOLS = {
    "read view readfile notebookread": ["read_file"],
    "write createfile writefile": ["write_file"],
    "edit multiedit editfile editfiles": ["edit_file"],
    "bash shell execute powershell runcommands runinterminal": ["shell"],
    "glob ls list": ["glob"],
    "grep": ["grep"],
    "search codebase": ["glob", "grep"],
    "webfetch fetch": ["web_fetch"],
    "websearch": ["web_search"],
    "web": ["web_fetch", "web_search"],
    "todowrite todo todos": ["write_todos"],
    "askuserquestion": ["ask_user"],
    "skill": ["load_skill", "read_skill_file"],
    "task agent todoread bashoutput killbash killshell notebookedit exitplanmode slashcommand": [],
}
TOOLS_BY_FOREIGN_NAME = {theirs: ours for names, ours in _EQUIVALENT_TOOLS.items() for theirs in names.split()}
MAX_NAMES = 500

_NAME_PATTERN = r"[\w*][\w*./-]*(?:\([^()]*\))?"
_SEPARATOR_PATTERN = r"""[\s,;"']"""


def parse_name_list(value: Any) -> list[str] | None:
    """The names in a list, in a string or set to true in a map. None if that is not what the value is."""
    if isinstance(value, dict):
        flags = {name: flag.lower() if isinstance(flag, str) else None for name, flag in value.items()}
        if not all(flag in ("true", "yes", "on", "false", "no", "off") for flag in flags.values()):
            return None
        value = [name for name, flag in flags.items() if flag in ("true", "yes", "on")] or None
    if isinstance(value, list):
        names = [parse_name_list(item) if isinstance(item, str) else None for item in value[: MAX_NAMES + 1]]
        flat = [name for some in names for name in some or ()]
        return None if None in names or len(flat) > MAX_NAMES else flat
    if not isinstance(value, str):
        return None
    text = value.strip()
    text = text[1:-1] if text.startswith("[") and text.endswith("]") else text
    found = re.findall(_NAME_PATTERN, text)
    # A sentence such as "all but Write" must not be taken for a list that has Write in it.
    prose = {"all", "but", "except", "no", "not", "without"} & {name.lower() for name in found}
    if prose or not re.fullmatch(f"{_SEPARATOR_PATTERN}*", re.sub(_NAME_PATTERN, " ", text)):
        return None
    return found if 0 < len(found) <= MAX_NAMES else None


def translate_tool_name(name: str) -> list[str] | None:
    """Patterns for the tools that a name means. None for one of another program's that is not known here."""
    if name.lower().startswith("mcp__"):
        name = name[len("mcp__") :]
        return [name if "__" in name else f"{name}__*"]
    if "/" in name:  # As in VS Code, where it is a server's tool or one of a built-in group.
        group, _, member = name.rpartition("/")
        if normalize_key(group) in TOOLS_BY_FOREIGN_NAME:
            return TOOLS_BY_FOREIGN_NAME.get(normalize_key(member))
        return [f"{group}__{member}"]
    if name.islower() and "_" in name:  # Ours are spelt so, and a folder's own may have any such name.
        return [name]
    return TOOLS_BY_FOREIGN_NAME.get(normalize_key(name), None if name[0].isupper() else [name])


def translate_command_limit(name: str) -> list[str]:
    """The shell rules for a name such as Bash(git diff:*, git log *). Empty if it is not one, or is not understood."""
    found = re.fullmatch(r"([\w-]+)\((.+)\)", name, re.DOTALL)
    if not found or translate_tool_name(found[1]) != [SHELL_TOOL]:
        return []
    patterns = [re.sub(r":\*$", " *", part.strip()) for part in found[2].split(",")]
    # There, the star of `git diff*` also stands for further words.
    patterns = [re.sub(r"(?<=\S)\*$", "* *", pattern) for pattern in patterns]
    rules = [f"{SHELL_TOOL}({pattern})" for pattern in patterns]
    try:
        parse_shell_rules(rules)
    except UsageError:
        return []
    return rules
