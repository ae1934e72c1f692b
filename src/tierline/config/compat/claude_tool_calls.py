"""Shows a tool call as Claude Code's hooks expect it: with its names for tools and arguments, and absolute paths."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tierline.capabilities.workspace.edit.patches import FilePatch, parse_patch
from tierline.capabilities.workspace.search.globs import filter_by_glob
from tierline.config.compat.claude_hooks import HookConfig
from tierline.config.compat.tool_names import translate_command_limit
from tierline.core.errors import ToolError
from tierline.core.messages import ToolCall
from tierline.governance.policy.sandbox_access import ACCESS_ARGUMENT
from tierline.governance.policy.shell_rules import find_restricting_rule

# By our name: theirs, and their names for the arguments that they name otherwise.
_CLAUDE_TOOLS: dict[str, tuple[str, dict[str, str]]] = {
    "shell": ("Bash", {"background": "run_in_background"}),
    "read_file": ("Read", {"path": "file_path"}),
    "write_file": ("Write", {"path": "file_path"}),
    "edit_file": ("Edit", {"path": "file_path", "old": "old_string", "new": "new_string"}),
    "glob": ("Glob", {}),
    "grep": ("Grep", {"ignore_case": "-i"}),
    "web_fetch": ("WebFetch", {}),
    "web_search": ("WebSearch", {}),
    "task": ("Agent", {"agent": "subagent_type", "task": "prompt"}),
    "write_todos": ("TodoWrite", {}),
    "ask_user": ("AskUserQuestion", {}),
    "load_skill": ("Skill", {"name": "skill"}),
}
_OLDER_NAMES = {"Agent": "Task", "Edit": "MultiEdit"}


@dataclass(frozen=True)
class ClaudeToolCall:
    name: str
    input: dict[str, Any]

    def is_for(self, hook: HookConfig, project: Path) -> bool:
        """Whether the hook's matcher and its `if` take in this call. Where that cannot be told, they do."""
        if not (hook.matches(self.name) or hook.matches(_OLDER_NAMES.get(self.name, self.name))):
            return False
        tool, _, pattern = hook.condition.removesuffix(")").partition("(")
        if tool and not (self.name.startswith(tool.rstrip("*")) or (tool, self.name) == ("Edit", "Write")):
            return False
        if self.name == "Bash" and (rules := translate_command_limit(hook.condition)):
            return bool(find_restricting_rule(rules, self.input, possibly=True))
        if pattern and "file_path" in self.input and not pattern.startswith(("//", "~")):
            name = Path(os.path.relpath(self.input["file_path"], project)).as_posix()
            try:
                return any(filter_by_glob([name], pattern.strip("/") + tail) for tail in ("", "/**"))
            except ToolError:
                return True
        return True


def to_claude_calls(call: ToolCall, root: Path) -> list[ClaudeToolCall]:
    """A patch is one call for each of its files."""
    if call.name == "apply_patch":
        return [one for file in parse_patch(call.arguments["patch"]) for one in _calls_of_file_patch(file, root)]
    if call.name not in _CLAUDE_TOOLS:
        return [ClaudeToolCall(f"mcp__{call.name}" if "__" in call.name else call.name, call.arguments)]
    name, renamed = _CLAUDE_TOOLS[call.name]
    arguments = {key: value for key, value in call.arguments.items() if key != ACCESS_ARGUMENT}
    if "path" in arguments:
        arguments["path"] = _absolute(arguments["path"], root)
    if name == "Bash" and arguments.get("timeout"):
        arguments["timeout"] = round(arguments["timeout"] * 1000)
    return [ClaudeToolCall(name, {renamed.get(key, key): value for key, value in arguments.items()})]


def changed_arguments(call: ToolCall, shown: ClaudeToolCall, updated: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `call` that a hook's `updatedInput` changes, by our names."""
    changed = {key: value for key, value in updated.items() if shown.input.get(key) != value}
    if call.name not in _CLAUDE_TOOLS:
        return changed
    ours = {theirs: key for key, theirs in _CLAUDE_TOOLS[call.name][1].items()}
    changed = {ours.get(key, key): value for key, value in changed.items() if key != "description"}
    if shown.name == "Bash" and isinstance(changed.get("timeout"), int | float):
        changed["timeout"] /= 1000
    return changed


def _calls_of_file_patch(file: FilePatch, root: Path) -> list[ClaudeToolCall]:
    lines = [line for hunk in file.hunks for line in hunk.lines]
    old = "\n".join(text for kind, text in lines if kind != "+")
    new = "\n".join(text for kind, text in lines if kind != "-")
    path = _absolute(file.path, root)
    if file.action == "add":
        return [ClaudeToolCall("Write", {"file_path": path, "content": new})]
    paths = dict.fromkeys([path, _absolute(file.target or file.path, root)])
    return [ClaudeToolCall("Edit", {"file_path": each, "old_string": old, "new_string": new}) for each in paths]


def _absolute(path: str, root: Path) -> str:
    """The real path, as the tool will use it, so that a link does not get a file past a hook."""
    return os.path.realpath(root / path)
