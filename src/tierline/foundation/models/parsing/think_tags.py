"""Separates `<think>` tags and tool-call markup from the answer in streamed text.

Markup that a local model writes into its text never reaches the user as the answer, however the stream splits it.
"""

import re
from collections.abc import Callable

from tierline.core.messages import ModelStreamHandler
from tierline.foundation.models.parsing.json_decoder import repair_surrogates

_THINK_TAG_PATTERN = re.compile(r"<(think|thinking)>")
_THINK_TAGS = ("<think>", "<thinking>")
_TOOL_CALL_MARKERS = ("<tool_call>", "<function=", "[TOOL_CALLS]")


class ThinkTagSplitter:
    """Sorts streamed text into reasoning and answer. From the first sign of a call, the answer is held back."""

    def __init__(self, listener: ModelStreamHandler, *, thinking: bool, calls: bool) -> None:
        self.heard: list[str] = []  # By the listener, as the answer.
        self.held: list[str] = []
        self.thought = False
        self.reasoning: list[str] = []
        self._listener = listener
        self._calls = calls
        self.unclosed = ""  # The tag that would end the thinking.
        self.feed: Callable[[str], None] = self._start if thinking else self._answering

    def reason(self, text: str) -> None:
        if text:
            self.reasoning.append(text)
            self._listener.reasoning(repair_surrogates(text))

    def finish(self) -> str:
        """Return the whole answer."""
        self.feed = self.held.append  # A method of its own is a cycle, which would hold the request until a collection.
        if self.unclosed:  # It never stopped thinking.
            self.reason("".join(self.held))
            self.held.clear()
        return "".join(self.heard + self.held)

    def _start(self, piece: str) -> None:
        """Only at the very start is a tag thinking. Later on, it is the subject of the answer."""
        if not piece.strip() and not (self.held and self.held[-1].strip()):
            self.held.append(piece)
            return
        text = self._take() + piece
        if found := _THINK_TAG_PATTERN.match(start := text.lstrip()):
            self.thought = True
            self.unclosed = f"</{found[1]}>"
            self.feed = self._thinking
            self._thinking(start[found.end() :])
        elif any(opening.startswith(start) for opening in _THINK_TAGS):
            self.held.append(text)
        else:
            self.feed = self._answering
            self._answering(text)

    def _thinking(self, piece: str) -> None:
        thought, closed, rest = (self._take() + piece).partition(self.unclosed)
        self.reason(thought if closed else self._hold_ending(thought, (self.unclosed,)))
        if closed:
            self.unclosed = ""
            self.feed = self._after_thinking
            self._after_thinking(rest)

    def _after_thinking(self, piece: str) -> None:
        if piece := piece.lstrip():
            self.feed = self._answering
            self._answering(piece)

    def _answering(self, piece: str) -> None:
        if self.held or (self._calls and ("<" in piece or "[" in piece)):
            piece = self._take() + piece
            if starts := [at for at in map(piece.find, _TOOL_CALL_MARKERS) if at >= 0]:
                self.held.append(piece[min(starts) :])
                self.feed = self.held.append
                piece = piece[: min(starts)]
            else:
                piece = self._hold_ending(piece, _TOOL_CALL_MARKERS)
        if piece:
            self.heard.append(piece)
            self._listener.text(piece)

    def _take(self) -> str:
        text = "".join(self.held)
        self.held.clear()
        return text

    def _hold_ending(self, text: str, markers: tuple[str, ...]) -> str:
        """Keep back an ending that the next piece could make into a marker, and return the rest."""
        for at in range(max(0, len(text) - max(map(len, markers))), len(text)):
            if any(marker.startswith(text[at:]) for marker in markers):
                self.held.append(text[at:])
                return text[:at]
        return text
