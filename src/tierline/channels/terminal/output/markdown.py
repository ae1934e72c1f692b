"""Renders Markdown as it streams. Only a bounded end is ever drawn again, so the cost is linear in its length."""

from __future__ import annotations

from itertools import pairwise
from typing import TYPE_CHECKING, ClassVar

from rich import box
from rich.console import Console, ConsoleOptions, RenderResult
from rich.markdown import CodeBlock, Heading, Markdown, MarkdownElement, TableElement
from rich.padding import Padding
from rich.syntax import Syntax
from rich.table import Table

from tierline.channels.common import layout
from tierline.channels.common.layout import StyledLine
from tierline.channels.common.screen import styled_text
from tierline.foundation.text.escaping import escape_controls

if TYPE_CHECKING:
    from markdown_it.token import Token

OPEN_BLOCK_CHARS = 2000  # Characters of one block that may wait for its end. Past that, it is drawn in parts.
_PARSER_DEPTH = 19  # The parser drops whatever is nested further.
_REPEATED_HEAD_CHARS = OPEN_BLOCK_CHARS // 4  # The longest fence or table head that is repeated before the next part.
# Rich would drop anything that looks like HTML, such as List<String>, and join lines that a model meant to be apart.
_TOKEN_TYPE_OVERRIDES = {"html_inline": "text", "html_block": "code_block", "softbreak": "hardbreak"}


class StreamingMarkdown:
    """One text. `take_final_lines` gives those that can no longer change, and `preview` the rest."""

    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._open_text = ""
        self.has_begun = False  # Whether any of it has been taken.
        self._continues_block = False  # Whether the open text goes on with a block that is partly drawn.
        self._preview: list[StyledLine] = []
        self._preview_key = ("", 0)

    def add(self, text: str) -> None:
        self._pieces.append(text)

    def take_final_lines(self, width: int, *, last: bool = False) -> list[StyledLine]:
        new = "".join(self._pieces)
        # A CRLF may be split between two pieces.
        self._pieces = ["\r"] if new.endswith("\r") and not last else []
        new = escape_controls(new.removesuffix("\r"))
        lines = []
        for start in range(0, len(new), OPEN_BLOCK_CHARS):
            piece = new[start : start + OPEN_BLOCK_CHARS]
            self._open_text += piece
            if "\n" in piece:
                lines += self._whole_blocks(width)
            while len(self._open_text) > OPEN_BLOCK_CHARS:
                done, rest = _split_block(self._open_text)
                lines += self._commit(done, width)
                self._open_text = rest
                self._continues_block = True
        if last:
            lines += self._commit(self._open_text, width)
            self._open_text = ""
        return lines

    def preview(self, width: int) -> list[StyledLine]:
        if self._preview_key != (self._open_text, width):
            self._preview_key = (self._open_text, width)
            self._preview = self._draw(self._open_text, width)
        return self._preview

    def _whole_blocks(self, width: int) -> list[StyledLine]:
        """A block is whole once a complete line has begun the next."""
        rows = self._open_text.split("\n")
        tokens = _TerminalMarkdown("\n".join(rows[:-1])).parsed
        starts = [token.map[0] for token in tokens if token.level == 0 and token.map]
        lines = []
        for start, stop in pairwise([0, *starts[1:]]):
            lines += self._commit("\n".join(rows[start:stop]), width)
            self._open_text = "\n".join(rows[stop:])
            self._continues_block = False
        return lines

    def _commit(self, source: str, width: int) -> list[StyledLine]:
        lines = self._draw(source, width)
        if lines:
            self.has_begun = True
        return lines

    def _draw(self, source: str, width: int) -> list[StyledLine]:
        if not source.strip():
            return []
        page = _TerminalMarkdown(source)
        too_deep = any(token.level >= _PARSER_DEPTH for token in page.parsed)
        lines = layout.draw(styled_text(source) if too_deep else page, width - 2)
        # What follows the last block defines links. Those that use them are drawn already, so the addresses stay.
        end = max((token.map[1] for token in page.parsed if token.map), default=0)
        if definitions := "\n".join(source.split("\n")[end:]).strip():
            lines += layout.draw(styled_text((definitions, "dim")), width - 2)
        filled = [number for number, line in enumerate(lines) if not layout.is_blank(line)]
        if not filled:
            return []
        lines = layout.prefix_lines(lines[filled[0] : filled[-1] + 1], "  " if self.has_begun else "● ", "  ")
        return lines if self._continues_block else [[], *lines]


def _split_block(source: str) -> tuple[str, str]:
    """Cut an overlong block, so that the second part still reads as the same kind of block."""
    rows = source.split("\n")
    whole = len(rows) - 1
    tokens = [(token, token.map) for token in _TerminalMarkdown("\n".join(rows[:whole])).parsed if token.map]
    items = [span[0] for token, span in tokens if token.type == "list_item_open" and token.level == 1]
    if items and items[-1]:
        return "\n".join(rows[: items[-1]]), "\n".join(rows[items[-1] :])
    head = ""
    for token, (start, stop) in tokens:
        closed = stop - start > 1 and rows[stop - 1].strip(" >").startswith(token.markup)
        if token.type == "fence" and not closed and not "".join(rows[stop:whole]).strip():
            head = f"{rows[start]}\n"
        elif token.type == "table_open" and stop == whole:
            head = f"{rows[start]}\n{rows[start + 1]}\n"
    cut = next((at + 1 for mark in "\n " if (at := source.rfind(mark)) > OPEN_BLOCK_CHARS // 2), len(source))
    return source[:cut], (head if len(head) <= _REPEATED_HEAD_CHARS else "") + source[cut:]


class _MarkdownCodeBlock(CodeBlock):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        code = Syntax("", self.lexer_name, theme="ansi_dark").highlight(str(self.text).rstrip())
        code.rstrip()
        code.no_wrap = False
        code.overflow = "fold"
        yield Padding(code, (0, 0, 0, 2))


class _MarkdownHeading(Heading):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield self.text


class _MarkdownTable(TableElement):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, border_style="dim")
        for cell in self.header.row.cells if self.header and self.header.row else ():
            table.add_column(cell.content, overflow="fold")  # Rich would cut what does not fit.
        for row in self.body.rows if self.body else ():
            table.add_row(*(cell.content for cell in row.cells))
        yield table


class _TerminalMarkdown(Markdown):
    elements: ClassVar[dict[str, type[MarkdownElement]]] = Markdown.elements | {
        "fence": _MarkdownCodeBlock,
        "code_block": _MarkdownCodeBlock,
        "heading_open": _MarkdownHeading,
        "table_open": _MarkdownTable,
    }

    def __init__(self, source: str) -> None:
        super().__init__(source, hyperlinks=False)  # A link shows its address, so its text cannot hide where it leads.
        _make_tokens_literal(self.parsed)


def _make_tokens_literal(tokens: list[Token]) -> None:
    for token in tokens:
        token.type = _TOKEN_TYPE_OVERRIDES.get(token.type, token.type)
        token.content = escape_controls(token.content)
        if token.type == "image":  # Rich would leave out its address.
            token.type = "text"
            token.tag = ""
            token.children = None
            token.content = f"{token.content} ({token.attrs.get('src')})"
        _make_tokens_literal(token.children or [])
