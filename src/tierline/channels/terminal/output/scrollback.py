"""`ScrollbackBuffer`: lines that are final, and wait to be printed above the window."""

from collections.abc import Callable

from rich.console import RenderableType

from tierline.channels.common import layout
from tierline.channels.common.layout import StyledLine
from tierline.channels.common.screen import StyledPart, styled_text


class ScrollbackBuffer:
    def __init__(self, width: Callable[[], int]) -> None:
        self.width = width
        self.lines: list[StyledLine] = []
        self.expandable = ""  # The whole of the last result or thought, of which only an excerpt was printed.
        self._is_compact = False

    def write(self, item: RenderableType, mark: StyledPart = "  ", *, compact: bool = False) -> None:
        self.write_block(layout.draw(item, self.width(), mark), compact=compact)

    def write_block(self, lines: list[StyledLine], *, compact: bool = False) -> None:
        """An empty line sets each block apart, except between two that are `compact`."""
        if not (compact and self._is_compact):
            self.lines.append([])
        self.lines += lines
        self._is_compact = compact

    def write_prose(self, lines: list[StyledLine]) -> None:
        """Markdown brings its own empty lines."""
        if lines:
            self.lines += lines
            self._is_compact = False

    def problem(self, level: str, message: str) -> None:
        mark, style = ("✗ ", "red") if level == "error" else ("! ", "yellow")
        self.write(styled_text((message, style)), (mark, f"bold {style}"))
