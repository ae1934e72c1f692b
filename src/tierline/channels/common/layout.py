"""Lays out rich renderables as terminal lines. The only escape codes in them are the colours added here."""

import io
from collections.abc import Iterable, Sequence

from rich.color import ColorSystem
from rich.console import Console, RenderableType
from rich.segment import Segment
from rich.style import Style
from rich.table import Table
from rich.theme import Theme

from tierline.channels.common.screen import StyledPart, styled_text
from tierline.foundation.text.escaping import escape_controls

StyledLine = list[Segment]

MIN_WIDTH = 8  # Columns that text keeps, however deep it is nested.

# Only the terminal's own sixteen colours, and no backgrounds, so that any theme of the user's stays readable.
_THEME = {
    "markdown.block_quote": "dim",
    "markdown.code": "cyan",
    "markdown.code_block": "none",
    "markdown.item.bullet": "dim",
    "markdown.item.number": "dim",
    "markdown.link": "none",
    "markdown.link_url": "blue underline",
    "markdown.h1": "bold underline",
    **{f"markdown.h{level}": "bold" for level in range(2, 7)},
}
_CONSOLE = Console(file=io.StringIO(), theme=Theme(_THEME), markup=False, emoji=False, highlight=False)


def draw(item: RenderableType, width: int, first: StyledPart = "", rest: StyledPart | None = None) -> list[StyledLine]:
    """Wrap an item behind a margin, which is `first` on its first line and `rest` (or spaces) on the others."""
    margin = styled_text(first).cell_len
    options = _CONSOLE.options.update(width=max(MIN_WIDTH, width - margin), overflow="fold")
    return prefix_lines(_CONSOLE.render_lines(item, options, pad=False), first, " " * margin if rest is None else rest)


def row(width: int, *parts: StyledPart) -> StyledLine:
    """One line, which ends in an ellipsis if it is too long."""
    line = styled_text(*parts)
    line.plain = line.plain.replace("\n", " ").replace("\t", " ")
    line.truncate(max(MIN_WIDTH, width), overflow="ellipsis")
    return list(line.render(_CONSOLE))


def prefix_lines(lines: Iterable[StyledLine], first: StyledPart, rest: StyledPart) -> list[StyledLine]:
    head, other = (list(styled_text(part).render(_CONSOLE)) for part in (first, rest))
    return [[*(other if number else head), *line] for number, line in enumerate(lines)]


def grid(rows: Iterable[Sequence[str]], *styles: str) -> Table:
    """Columns with one style each. The last takes the room that is left."""
    table = Table.grid(padding=(0, 2))
    for style in styles:
        table.add_column(style=style, overflow="fold")
    for cells in rows:
        table.add_row(*map(styled_text, cells))
    return table


def is_blank(line: StyledLine) -> bool:
    return not any(segment.text.strip() for segment in line)


def to_ansi(lines: Iterable[StyledLine], *, colour: bool) -> str:
    """Text is made safe once more here, because Markdown decodes entities and addresses into new characters."""
    rows = ("".join(_segment_to_ansi(segment, colour) for segment in _strip_padding(line)) for line in lines)
    return "".join(f"{row}\n" for row in rows)


def to_plain_lines(lines: Iterable[StyledLine]) -> list[str]:
    return [escape_controls("".join(segment.text for segment in line)).rstrip() for line in lines]


def _strip_padding(line: StyledLine) -> StyledLine:
    """Rich pads with spaces, which would be copied with the text, and wrap when the window narrows."""
    kept = list(line)
    while kept and not kept[-1].text.strip(" "):
        kept.pop()
    return [*kept[:-1], Segment(kept[-1].text.rstrip(" "), kept[-1].style)] if kept else []


def _segment_to_ansi(segment: Segment, colour: bool) -> str:
    style = (segment.style or Style.null()).update_link(None)
    if not colour:
        style = style.without_color
    return style.render(escape_controls(segment.text), color_system=ColorSystem.STANDARD)
