"""Expands the @file mentions in a message. Only a file that the workspace lists can be mentioned."""

import os
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path

from tierline.capabilities.workspace import Workspace
from tierline.core.limits import MAX_FILES
from tierline.foundation.files.attachments import media_type
from tierline.foundation.files.user_files import UnusableFileError, read_text

MAX_BYTES = 24 << 10  # Of text, in all. A message is cut for the model soon after that.
_MENTION = re.compile(r'(?<![^\s(])@(?:"([^"\n]+)"|(\S+))')
_FILES_HEADING = "\n\n[The files named above, as they are now:]\n"


@dataclass
class ExpandedMessage:
    text: str
    files: list[Path] = field(default_factory=list)  # Images and PDFs.


def format_mention(path: str) -> str:
    return f'@"{path}"' if " " in path else f"@{path}"


def strip_attached_files(text: str) -> str:
    return text.partition(_FILES_HEADING)[0]


def expand_mentions(text: str, workspace: Workspace | None, warn: Callable[[str], None]) -> ExpandedMessage:
    """This blocks, as it lists the workspace and reads from it."""
    names = list(dict.fromkeys(quoted or bare for quoted, bare in _MENTION.findall(text)))
    if not (names and workspace):
        return ExpandedMessage(text)
    message = ExpandedMessage(text)
    room = MAX_BYTES
    parts = []
    paths = _resolve_mentions(names, workspace.root, set(workspace.paths()), warn)
    if len(paths) > MAX_FILES:
        warn(f"A message may bring {MAX_FILES} files, so only the names of the others are sent.")
    for path in paths[:MAX_FILES]:
        file = workspace.root / path
        try:
            content = read_text(file, room)
        except UnusableFileError as error:
            if _is_media(file):
                message.files.append(file)
            else:
                warn(f"Only the name of {path} is sent. {error.problem.message.partition('. ')[0].rstrip('.')}.")
        else:
            room -= len(content.encode())
            content = content.removesuffix("\n")
            parts.append(f'<file path="{path}">\n{content}\n</file>')
    if parts:
        message.text += _FILES_HEADING + "\n".join(parts)
    return message


def _resolve_mentions(names: list[str], root: Path, listed: Collection[str], warn: Callable[[str], None]) -> list[str]:
    paths = []
    for name in names:
        spellings = [os.path.normpath(one).replace(os.sep, "/") for one in (name, name.rstrip(".,;:!?)'\""))]
        if path := next((one for one in spellings if one in listed), None):
            paths.append(path)
        elif os.path.isfile(root / spellings[-1]):  # noqa: PTH113 - Path.is_file raises on a name that is too long.
            warn(f"Only the name of {spellings[-1]} is sent. It is ignored, guarded or outside the workspace.")
    return list(dict.fromkeys(paths))


def _is_media(file: Path) -> bool:
    try:
        if not file.is_file():
            return False
        with file.open("rb") as opened:
            return media_type(opened.read(1024)) is not None
    except OSError:
        return False
