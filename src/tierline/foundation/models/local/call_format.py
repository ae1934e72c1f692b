"""The format in which the embedded model writes thoughts, calls and answers, and streaming parsers for it.

The final answer is a tool call only inside this package. It leaves as text, piece by piece as it is generated.
"""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from tierline.core.messages import ToolSpec

CALL_OPEN_TAG = "<tool_call>\n"
CALL_CLOSE_TAG = "\n</tool_call>"
TOOL_CHOICE_PHRASE = ". I will use the"  # Ends the sentence of thought before a call, and leads to the tool's name.

# As much of a JSON string as can be decoded: no half of an escape, and no half of a surrogate pair.
_DECODABLE_PREFIX = re.compile(
    r"""(?: [^"\\]+
          | \\[^u]
          | \\u(?!d[89ab])\w{4}
          | \\u\w{4} (?: \\u\w{4} | (?=[^\\]|\\[^u]) )
        )*""",
    re.VERBOSE | re.IGNORECASE,
)


def to_grammar_json(value: Any) -> str:
    """JSON with the spacing that the grammar makes the model write."""
    return json.dumps(value, ensure_ascii=False)


def call_prefix(name: str) -> str:
    return f'{{"name": {to_grammar_json(name)}, "arguments": '


def answer_tool_name(tools: Sequence[ToolSpec]) -> str:
    name = "final_answer"
    while any(tool.name == name for tool in tools):
        name += "_"
    return name


def answer_prefix(name: str) -> str:
    return f'{call_prefix(name)}{{"answer": '


class ThoughtStreamParser:
    """Splits the line of thought off a streamed turn, and passes it to `on_thought`."""

    def __init__(self, on_thought: Callable[[str], None]) -> None:
        self._on_thought = on_thought
        self._ended = False
        self.text = ""

    def feed(self, piece: str) -> str:
        """Return the part of `piece` that belongs to the call."""
        if self._ended:
            return piece
        part, end, rest = piece.partition("\n")
        self._ended = bool(end)
        if part:
            self.text += part
            self._on_thought(part)
        return rest


class AnswerStreamParser:
    """Picks the answer out of a call that arrives in pieces. A `typed` answer is JSON, and is left as JSON."""

    def __init__(self, name: str, *, typed: bool) -> None:
        opening_quote = "" if typed else '"'
        self._prefix = CALL_OPEN_TAG + answer_prefix(name) + opening_quote
        self._typed = typed
        self._buffer = ""
        self.started = False

    def feed(self, piece: str) -> str:
        """Return the text that `piece` completes. There is none if the call is to a real tool."""
        self._buffer += piece
        if not self.started:
            if not self._buffer.startswith(self._prefix):
                return ""
            self.started = True
            self._buffer = self._buffer.removeprefix(self._prefix)
        if self._typed:
            # The grammar allows no line break in JSON, so the first one follows the two braces that end the call.
            text = self._buffer.partition("\n")[0][:-2]
            self._buffer = self._buffer.removeprefix(text)
            return text
        found = _DECODABLE_PREFIX.match(self._buffer)
        assert found  # It matches the empty string.
        self._buffer = self._buffer[found.end() :]
        return str(json.loads(f'"{found[0]}"', strict=False))
