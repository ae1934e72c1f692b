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

    def __init__(self, listener: ModelStreamHandler, *, find_thinking: bool, find_calls: bool) -> None:
        self.emitted: list[str] = []  # The answer, as far as the listener has it.
        self.held: list[str] = []
        self.found_thinking = False
        self.reasoning: list[str] = []
        self._listener = listener
        self._find_calls = find_calls
        self.closing_tag = ""  # Set while the model is thinking.
        self.feed: Callable[[str], None] = self._feed_start if find_thinking else self._feed_answer

    def add_reasoning(self, text: str) -> None:
        if text:
            self.reasoning.append(text)
            self._listener.reasoning(repair_surrogates(text))

    def finish(self) -> str:
        """Return the whole answer."""
        self.feed = self.held.append  # A method of its own is a cycle, which would hold the request until a collection.
        if self.closing_tag:  # It never stopped thinking.
            self.add_reasoning("".join(self.held))
            self.held.clear()
        return "".join(self.emitted + self.held)

    def _feed_start(self, piece: str) -> None:
        """Only at the very start is a tag thinking. Later on, it is the subject of the answer."""
        if not piece.strip() and not (self.held and self.held[-1].strip()):
            self.held.append(piece)
            return
        text = self._take_held() + piece
        if found := _THINK_TAG_PATTERN.match(start := text.lstrip()):
            self.found_thinking = True
            self.closing_tag = f"</{found[1]}>"
            self.feed = self._feed_thinking
            self._feed_thinking(start[found.end() :])
        elif any(opening.startswith(start) for opening in _THINK_TAGS):
            self.held.append(text)
        else:
            self.feed = self._feed_answer
            self._feed_answer(text)

    def _feed_thinking(self, piece: str) -> None:
        thought, closed, rest = (self._take_held() + piece).partition(self.closing_tag)
        self.add_reasoning(thought if closed else self._hold_partial_marker(thought, (self.closing_tag,)))
        if closed:
            self.closing_tag = ""
            self.feed = self._feed_after_thinking
            self._feed_after_thinking(rest)

    def _feed_after_thinking(self, piece: str) -> None:
        if piece := piece.lstrip():
            self.feed = self._feed_answer
            self._feed_answer(piece)

    def _feed_answer(self, piece: str) -> None:
        if self.held or (self._find_calls and ("<" in piece or "[" in piece)):
            piece = self._take_held() + piece
            if starts := [at for at in map(piece.find, _TOOL_CALL_MARKERS) if at >= 0]:
                self.held.append(piece[min(starts) :])
                self.feed = self.held.append
                piece = piece[: min(starts)]
            else:
                piece = self._hold_partial_marker(piece, _TOOL_CALL_MARKERS)
        if piece:
            self.emitted.append(piece)
            self._listener.text(piece)

    def _take_held(self) -> str:
        text = "".join(self.held)
        self.held.clear()
        return text

    def _hold_partial_marker(self, text: str, markers: tuple[str, ...]) -> str:
        """Keep back an ending that the next piece could make into a marker, and return the rest."""
        for at in range(max(0, len(text) - max(map(len, markers))), len(text)):
            if any(marker.startswith(text[at:]) for marker in markers):
                self.held.append(text[at:])
                return text[:at]
        return text
