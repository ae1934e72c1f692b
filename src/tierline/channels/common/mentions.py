"""Expands the @mentions of a message: files, ranges of lines, folders and images.

Text is sent only from what the workspace lists, or from a folder that was added to it. An image may be anywhere.
Whatever looks like a file and is not sent whole gets a warning.
"""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from tierline.capabilities.workspace import Workspace
from tierline.capabilities.workspace.search.search_tools import MAX_PATHS
from tierline.channels.common.image_paths import (
    TRAILING_PUNCTUATION,
    UNSUPPORTED_IMAGE_SUFFIXES,
    file_media_type,
    find_image_paths,
    is_image,
    unescape_path,
)
from tierline.channels.common.mention_text import LineRange, MentionedText, list_folder, read_mentioned_text
from tierline.core.errors import ToolError
from tierline.core.limits import MAX_FILE_BYTES, MAX_FILES, MAX_RESULT_CHARS
from tierline.foundation.files.user_files import UnusableFileError

COMMAND_HEADING = "\n\n[The command above stands for these instructions. Follow them:]\n"
_FILES_HEADING = "\n\n[The files named above, as they are now:]\n"
_MENTION = re.compile(r'(?<![^\s(])@(?:"([^"\n]{1,4096})"([:#]\S+)?|((?:\\ |\S){1,4096}))')
_LINE_RANGE = re.compile(r"(.+?)[:#]L?(\d{1,9})(?:-L?(\d{1,9})|:\d+)?")
_EXPLICIT_PATH = re.compile(r"(\.{0,2}|~)/[\w.]|file://")
_COMMON_SUFFIXES = {".txt", ".md", ".json", ".yaml", ".yml", ".toml", ".csv", ".log", ".pdf", ".png", ".jpg", ".py"}
_NOT_ALLOWED = "It is ignored, guarded or outside the workspace."


@dataclass
class ExpandedMessage:
    text: str
    files: list[Path] = field(default_factory=list)  # Images and PDFs.


def format_mention(path: str) -> str:
    return f'@"{path}"' if re.search(r"\s", path) else f"@{path}"


def mentionable_paths(workspace: Workspace) -> list[str]:
    """The files of the workspace and of the folders that were added to it, relative to its root. This blocks."""
    paths = workspace.paths()
    for folder in workspace.added_dirs:
        with suppress(ToolError):
            names = workspace._search.names(str(folder), "")[:MAX_PATHS]
            paths += [name.replace(str(folder), os.path.relpath(folder, workspace.root), 1) for name in names]
    return paths


def strip_attached_files(text: str) -> str:
    """The message as it was typed."""
    return text.partition(_FILES_HEADING)[0].partition(COMMAND_HEADING)[0]


def expand_mentions(
    text: str,
    workspace: Workspace | None,
    warn: Callable[[str], None],
    max_chars: int = MAX_RESULT_CHARS,
    *,
    only_workspace_files: bool = False,
) -> ExpandedMessage:
    """This blocks, as it reads files.

    `max_chars` is the length past which a message is cut for the model.
    With `only_workspace_files`, no folder is listed, and an image is sent on the same terms as any other file.
    """
    names = [quoted + lines or bare for quoted, lines, bare in _MENTION.findall(text)]
    mentions = MentionResolver(workspace, warn, only_workspace_files=only_workspace_files)
    if not only_workspace_files:
        names += find_image_paths(strip_attached_files(text))
    for name in dict.fromkeys(names):
        mentions.add(name)
    parts = _fit_texts(mentions.texts, max_chars - len(text) - len(_FILES_HEADING), warn)
    warn_if_cut(text, max_chars, warn)
    return ExpandedMessage(text + _FILES_HEADING + "\n".join(parts) if parts else text, mentions.files)


def warn_if_cut(text: str, max_chars: int, warn: Callable[[str], None]) -> None:
    if len(text) > max_chars:
        warn(
            f"The message has {len(text):,} characters, and the model is shown {max_chars:,} at a time. "
            "It gets the start and the end, and can read the rest."
        )


class MentionResolver:
    """Collects what the mentions of one message stand for."""

    def __init__(self, workspace: Workspace | None, warn: Callable[[str], None], *, only_workspace_files: bool) -> None:
        self._only_workspace_files = only_workspace_files
        self._workspace = workspace
        self._root = workspace.root if workspace else Path.cwd()
        self._warn = warn
        self._added: set[tuple[Path, LineRange | None]] = set()
        self._bytes_left = MAX_FILE_BYTES
        self.texts: list[MentionedText] = []
        self.files: list[Path] = []

    def add(self, mention: str) -> None:
        readings = _readings(mention)
        for name, lines in readings:
            if os.path.exists(path := self._absolute(name)):  # noqa: PTH110 - Path.exists raises on a long name.
                if not (self._only_workspace_files and path.is_dir()):
                    self._add_once(path, lines)
                elif "/" in name:  # A plain word, such as @docs, may be someone's handle.
                    self._warn(f"Only the name of {name:.200} is sent. It is a folder.")
                return
        name = readings[-1][0]
        if self._looks_like_path(name):
            self._warn(f"Only the name of {name:.200} is sent. There is no such file or folder.")

    def _add_once(self, path: Path, lines: LineRange | None) -> None:
        if (path, lines) in self._added or path == path.parent:
            return
        self._added.add((path, lines))
        if len(self._added) <= MAX_FILES:
            name = (path.relative_to(self._root) if path.is_relative_to(self._root) else path).as_posix()
            if reason := self._add_folder(path, name) if path.is_dir() else self._add_file(path, name, lines):
                self._warn(f"Only the name of {name} is sent. {reason}")
        elif len(self._added) == MAX_FILES + 1:
            self._warn(f"A message may bring {MAX_FILES} files, so only the names of the others are sent.")

    def _add_file(self, path: Path, name: str, lines: LineRange | None) -> str | None:
        """Returns the reason, if it is not sent."""
        if path.suffix.lower() in UNSUPPORTED_IMAGE_SUFFIXES:
            return "Convert it to PNG, JPEG, GIF or WebP."
        is_allowed = name in self._listed if path.is_relative_to(self._root) else self._is_readable(path)
        if not (is_allowed or (not self._only_workspace_files and is_image(path) and not self._is_guarded(path))):
            return _NOT_ALLOWED
        if file_media_type(path):
            if (size := path.stat().st_size) > self._bytes_left:
                return f"It has {size / 1e6:,.1f} MB, and a message's files may have {MAX_FILE_BYTES // 10**6} MB."
            self._bytes_left -= size
            self.files.append(path)
            return None
        try:
            self.texts.append(read_mentioned_text(path, name, lines))
        except UnusableFileError as error:
            return f"{error.problem.message.partition('. ')[0].rstrip('.')}."
        return None

    def _add_folder(self, path: Path, name: str) -> str | None:
        if not self._is_readable(path):
            return _NOT_ALLOWED
        if path.is_relative_to(self._root):
            prefix = "" if path == self._root else f"{name}/"
            paths = [one.removeprefix(prefix) for one in self._listed if one.startswith(prefix)]
        else:
            try:
                entries = list(filter(self._is_readable, path.iterdir()))
            except OSError as error:
                return f"It cannot be listed: {error.strerror}."
            paths = [f"{entry.name}/" if entry.is_dir() else entry.name for entry in entries]
        if not paths:
            return "It is empty or ignored."
        self.texts.append(list_folder(name, paths))
        return None

    @cached_property
    def _listed(self) -> set[str]:
        return set(self._workspace.paths()) if self._workspace else set()

    @cached_property
    def _listed_suffixes(self) -> set[str]:
        return {f".{name.rpartition('.')[2]}" for name in self._listed}

    def _absolute(self, name: str) -> Path:
        """A link inside the workspace keeps its name. One on the way to the workspace is followed."""
        path = Path(os.path.normpath(self._root / os.path.expanduser(name)))
        if path.is_relative_to(self._root) or "\0" in name:
            return path
        return Path(os.path.realpath(path.parent), path.name)

    def _is_readable(self, path: Path) -> bool:
        return bool(self._workspace and self._workspace.readable_path(str(path)))

    def _is_guarded(self, path: Path) -> bool:
        """Whether it is in one of the workspace's folders, and yet the tools may not read it."""
        is_inside = bool(self._workspace) and path.is_relative_to(self._root)
        return (is_inside or any(map(self._is_readable, path.parents))) and not self._is_readable(path)

    def _looks_like_path(self, name: str) -> bool:
        """As a handle, a decorator and a package such as @types/node do not."""
        if not self._workspace or "(" in name:
            return False
        folder, slash, _ = name.partition("/")
        if _EXPLICIT_PATH.match(name) or name[1:].endswith("/"):
            return True
        if folder and slash and os.path.isdir(self._root / folder):  # noqa: PTH112 - Path.is_dir raises on a long name.
            return True
        suffix = Path(name).suffix
        return bool(suffix) and (suffix in _COMMON_SUFFIXES or suffix in self._listed_suffixes)


def _readings(mention: str) -> list[tuple[str, LineRange | None]]:
    """What it may name, the most literal first. A file's own name may end in a bracket, or have a colon."""
    stripped = mention.rstrip(TRAILING_PUNCTUATION).removesuffix("'s")
    if not stripped:
        return [(mention if mention == "." else f"@{mention}", None)]
    readings: list[tuple[str, LineRange | None]] = [(mention, None), (stripped, None), (unescape_path(stripped), None)]
    if found := _LINE_RANGE.fullmatch(stripped):
        first, last = sorted((int(found[2]), int(found[3] or found[2])))
        readings.append((unescape_path(found[1]), LineRange(max(1, first), max(1, last))))
    return readings


def _fit_texts(texts: list[MentionedText], room: int, warn: Callable[[str], None]) -> list[str]:
    """The shortest are served first, so that one long file does not crowd out the others."""
    parts = {}
    for done, text in enumerate(sorted(texts, key=lambda one: len(one.whole))):
        parts[text] = text.fitted(room // (len(texts) - done) - 1, warn)
        room -= len(parts[text]) + 1
    return [parts[text] for text in texts if parts[text]]
