"""Completion of slash commands and @files. It runs on a thread, and offers no name that can drive the terminal."""

import heapq
import re
import time
from collections.abc import Callable, Iterator, Mapping

from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document

from tierline.channels.common.mentions import format_mention
from tierline.governance.policy.modes import PERMISSION_MODES

MAX_OFFERED = 50
PATH_CACHE_SECONDS = 5.0  # For which one listing of the workspace serves.
_PARTIAL_MENTION = re.compile(r'(?<![^\s(])@(?:"([^"]{0,200})|([^\s"]{0,200}))$')


class PromptCompleter(Completer):
    def __init__(
        self, commands: Mapping[str, str] | Callable[[], Mapping[str, str]], list_paths: Callable[[], list[str]]
    ) -> None:
        self._list_commands = commands if callable(commands) else lambda: commands  # Each summary, by name.
        self._list_paths = list_paths
        self._paths: list[str] = []
        self._listed_at = 0.0

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        typed = document.text_before_cursor
        if re.fullmatch(r"/[\w:.-]*", typed):
            for name, summary in self._list_commands().items():
                if name.startswith(typed[1:]):
                    yield Completion(f"/{name}", -len(typed), display_meta=summary)
        elif found := re.fullmatch(r"/mode +(\S*)", typed):
            for mode, summary in PERMISSION_MODES.items():
                if mode.startswith(found[1]):
                    yield Completion(mode, -len(found[1]), display_meta=summary)
        elif found := _PARTIAL_MENTION.search(typed[-300:]):
            for path in self._matching((found[1] or found[2] or "").lower()):
                yield Completion(f"{format_mention(path)} ", -len(found[0]), display=path)

    def _matching(self, wanted: str) -> list[str]:
        """Those whose own name begins so come first, and then the shortest."""
        if not self._paths or time.monotonic() - self._listed_at > PATH_CACHE_SECONDS:
            self._paths = [path for path in self._list_paths() if path.isprintable() and '"' not in path]
            self._listed_at = time.monotonic()
        return heapq.nsmallest(
            MAX_OFFERED,
            (path for path in self._paths if wanted in path.lower()),
            key=lambda path: (not path.rpartition("/")[2].lower().startswith(wanted), len(path), path),
        )
