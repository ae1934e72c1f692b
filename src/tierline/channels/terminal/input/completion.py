"""Completion of slash commands and @files. It runs on a thread, and offers no name that can drive the terminal."""

import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import accumulate, compress, islice

from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document

from tierline.channels.common.mentions import format_mention
from tierline.channels.common.screen import abbreviate
from tierline.foundation.text.escaping import escape_controls
from tierline.governance.policy.modes import PERMISSION_MODES

MAX_OFFERED = 50
PATH_CACHE_SECONDS = 5.0  # For which one listing of the workspace serves.
_PARTIAL_MENTION = re.compile(r'(?<![^\s(])@(?:"([^"]{0,200})|([^\s"]{0,200}))$')


class PromptCompleter(Completer):
    def __init__(self, list_commands: Callable[[], Mapping[str, str]], list_paths: Callable[[], list[str]]) -> None:
        self._list_commands = list_commands  # Each summary, by name.
        self._list_paths = list_paths
        self._index = PathIndex([])
        self._listed_at = 0.0

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        typed = document.text_before_cursor
        if re.fullmatch(r"/[\w:.-]*", typed):
            yield from self._complete_command(typed)
        elif found := re.fullmatch(r"/mode +(\S*)", typed):
            for mode, summary in PERMISSION_MODES.items():
                if mode.startswith(found[1]):
                    yield Completion(mode, -len(found[1]), display_meta=summary)
        elif not typed.lstrip().startswith("!") and (found := _PARTIAL_MENTION.search(typed[-300:])):
            if not self._index or time.monotonic() - self._listed_at > PATH_CACHE_SECONDS:
                self._index = PathIndex(self._list_paths())
                self._listed_at = time.monotonic()
            wanted = found[1] or found[2] or ""
            if wanted.startswith(("/", "~/")):
                with suppress(OSError, ValueError):
                    wanted = os.path.relpath(os.path.expanduser(wanted))
            for path in islice(self._index.search(wanted), MAX_OFFERED):
                mention = format_mention(path)
                space = "" if mention.endswith("/") else " "  # After a folder, the person may type on.
                yield Completion(mention + space, -len(found[0]), display=path)

    def _complete_command(self, typed: str) -> Iterator[Completion]:
        """The names that begin so, or else those with a later word that does, as in /git:fix-issue."""
        wanted = typed[1:].lower()
        commands = {name: summary for name, summary in self._list_commands().items() if name.isprintable()}
        names = [name for name in commands if name.lower().startswith(wanted)]
        later_word = re.compile(f"[:._-]{re.escape(wanted)}", re.IGNORECASE)
        for name in names or filter(later_word.search, commands):
            yield Completion(f"/{name}", -len(typed), display_meta=escape_controls(abbreviate(commands[name])))


class PathIndex:
    """Files and their folders, shortest first, so that a search can stop once it has enough."""

    def __init__(self, files: list[str]) -> None:
        files = [path for path in files if path.isprintable() and '"' not in path]
        parents = {path.rpartition("/")[0] for path in files}
        folders = {
            folder for parent in parents - {""} for folder in accumulate(f"{part}/" for part in parent.split("/"))
        }
        self._paths = sorted(sorted([*files, *folders]), key=len)
        self._lower_paths = [path.lower() for path in self._paths]
        self._lower_names = [path.rstrip("/").rpartition("/")[2] for path in self._lower_paths]

    def __bool__(self) -> bool:
        return bool(self._paths)

    def search(self, wanted: str) -> Iterator[str]:
        """Names that begin so, paths that hold it, and then names and paths that have its characters in order."""
        wanted = wanted.lower().removeprefix("./")
        literal = re.compile(re.escape(wanted))
        in_order = re.compile("".join(f"[^{letter}]*+{letter}" for letter in map(re.escape, wanted)))
        ranks = [
            (literal.match, self._lower_names),
            (literal.search, self._lower_paths),
            (in_order.match, self._lower_names),
            (in_order.match, self._lower_paths),
        ]
        offered = set()
        for matches, texts in ranks:
            for path in compress(self._paths, map(matches, texts)):
                if path not in offered:
                    offered.add(path)
                    yield path
