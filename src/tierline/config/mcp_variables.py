"""Expands the variables in an MCP server's settings, in every client's syntax, and reads env files.

A variable that is unset is reported, not emptied. A value is filled in once, and never searched for further
variables.
"""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from tierline.foundation.files.user_files import UnusableFileError, read_text

_BRACED_PATTERN = r"\$\{(?P<inner>[^{}]*)\}|\{(?P<plain>env:\w+)\}|(?P<foreign>\$\{\{[^{}]*\}\}|\$\{(?=[^{}]*\$\{))"
_BRACED_VARIABLE = re.compile(_BRACED_PATTERN)
# Only in capitals and at the start of a word, since passwords and queries have dollar signs too.
_ANY_VARIABLE = re.compile(_BRACED_PATTERN + r"|(?<![\w$])\$(?P<bare>[A-Z_][A-Z0-9_]*)(?!\w)")
_ASSIGNMENT = re.compile(
    r"""[ \t]*(?:export[ \t]+)?(?P<name>[A-Za-z_][\w.-]*)[ \t]*=[ \t]*"""
    r"""(?:(?:"(?P<double>(?:\\.|[^"\\])*)"|'(?P<single>[^']*)')[ \t]*(?:#.*)?|(?!["'\s])(?P<bare>.*)|)(?:\n|\Z)"""
    r"""|[ \t]*(?:#.*)?(?:\n|\Z)"""
)


class MCPServerVariables:
    """For one server. `missing` gathers a sentence for each variable that has no value."""

    def __init__(self, folder: Path, inputs: Mapping[str, str]) -> None:
        self._inputs = inputs  # Their defaults.
        self.missing: dict[str, str] = {}
        self.values = {
            **dict.fromkeys(("CLAUDE_PLUGIN_ROOT", "CLAUDE_PROJECT_DIR"), str(folder)),
            **os.environ,
            **dict.fromkeys(("workspaceFolder", "workspaceRoot", "cwd"), str(folder)),
            **dict.fromkeys(("pathSeparator", "/"), os.sep),
            "workspaceFolderBasename": folder.name,
            "userHome": os.path.expanduser("~"),
        }

    def fill(self, text: str) -> str:
        return _ANY_VARIABLE.sub(self._value, text)

    def fill_argument(self, text: str) -> str:
        """An argument with spaces may be a script, whose `$NAME` is for its own shell."""
        return _BRACED_VARIABLE.sub(self._value, text) if " " in text else self.fill(text)

    def _value(self, found: re.Match[str]) -> str:
        name, has_default, default = found[found.lastgroup or 0].strip().partition(":-")
        if name.startswith("input:"):
            id = name.removeprefix("input:")
            name = "TIERLINE_INPUT_" + re.sub(r"[^A-Z0-9]", "_", id.upper())
            value = self.values.get(name, self._inputs.get(id))
            fix = f"Give the input {id} by setting {name}."
        elif re.fullmatch(r"\w+|/", name := name.removeprefix("env:")):
            value = self.values.get(name)
            fix = f"Set the variable {name}."
        else:
            value = None
            fix = f"Replace {found[0]:.80} with a variable, as in ${{NAME}}."
        if has_default and not value:
            return default
        if value is None:
            self.missing[found[0]] = fix
        return found[0] if value is None else value


def read_env_file(path: Path) -> dict[str, str]:
    text = read_text(path)
    values = {}
    at = 0
    while at < len(text):
        if not (line := _ASSIGNMENT.match(text, at)):
            raise UnusableFileError(path, text.count("\n", 0, at) + 1, "Write this line as NAME=value.")
        at = line.end()
        if line["double"]:
            values[line["name"]] = re.sub(r'\\([n"\\])', lambda code: code[1].replace("n", "\n"), line["double"])
        elif line["name"]:
            values[line["name"]] = line["single"] or re.split(r"\s#", line["bare"] or "")[0].rstrip()
    return values
