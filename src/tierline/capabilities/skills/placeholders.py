"""Fills in what a skill or a command file leaves to the program that loads it. Nothing in one is run here."""

import re
from pathlib import Path

from tierline.capabilities.skills.discovery import SKILL_FILE
from tierline.foundation.system.paths import real_path

_INLINE_COMMAND = re.compile(r"(?<!\S)!`[^`\n]+`|^[ \t]*```!", re.MULTILINE)
_RUN_COMMANDS_FIRST = (
    "[The commands above that are written as !`command`, or in a ```! block, have not been run. "
    "Run them with the shell first, and read their output in their place.]"
)


def fill_placeholders(text: str, file: Path) -> str:
    """The text of `file`, with its folder's path, and with its commands left to the model and so to policy."""
    folder = str(real_path(file.parent))
    parts = [text.replace("${CLAUDE_SKILL_DIR}", folder)]
    if _INLINE_COMMAND.search(text):
        parts.append(_RUN_COMMANDS_FIRST)
    if file.name.lower() == SKILL_FILE.lower():
        parts.append(f"[This skill's folder is {folder}]")
    return "\n\n".join(parts)
