"""Turns what rich can draw into lines for the terminal. The only escape codes in them are the colours added here."""

import io
from collections.abc import Iterable, Sequence

from rich.color import ColorSystem
from rich.console import Console, RenderableType
from rich.segment import Segment
from rich.style import Style
from rich.table import Table
from rich.theme import Theme

from tierline.channels.cli.screen import Part, safe, styled

Line = list[Segment]
text = styled

NARROWEST = 8  # Columns that text keeps, however deep it is nested.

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


def draw(item: RenderableType, width: int, first: Part = "", rest: Part | None = None) -> list[Line]:
    """Wrap an item behind a margin, which is `first` on its first line and `rest` (or spaces) on the others."""
    margin = text(first).cell_len
    options = _CONSOLE.options.update(width=max(NARROWEST, width - margin), overflow="fold")
    return hang(_CONSOLE.render_lines(item, options, pad=False), first, " " * margin if rest is None else rest)


def row(width: int, *parts: Part) -> Line:
    """One line, which ends in an ellipsis if it is too long."""
    line = text(*parts)
    line.plain = line.plain.replace("\n", " ").replace("\t", " ")
    line.truncate(max(NARROWEST, width), overflow="ellipsis")
    return list(line.render(_CONSOLE))


def hang(lines: Iterable[Line], first: Part, rest: Part) -> list[Line]:
    head, other = (list(text(part).render(_CONSOLE)) for part in (first, rest))
    return [[*(other if number else head), *line] for number, line in enumerate(lines)]


def grid(rows: Iterable[Sequence[str]], *styles: str) -> Table:
    """Columns with one style each. The last takes the room that is left."""
    table = Table.grid(padding=(0, 2))
    for style in styles:
        table.add_column(style=style, overflow="fold")
    for cells in rows:
        table.add_row(*map(text, cells))
    return table


def is_blank(line: Line) -> bool:
    return not any(segment.text.strip() for segment in line)


def encode(lines: Iterable[Line], *, colour: bool) -> str:
    """Text is made safe once more here, because Markdown decodes entities and addresses into new characters."""
    return "".join("".join(_painted(segment, colour) for segment in _trimmed(line)) + "\n" for line in lines)


def plain(lines: Iterable[Line]) -> list[str]:
    return [safe("".join(segment.text for segment in line)).rstrip() for line in lines]


def _trimmed(line: Line) -> Line:
    """Rich pads with spaces, which would be copied with the text, and wrap when the window narrows."""
    kept = list(line)
    while kept and not kept[-1].text.strip(" "):
        kept.pop()
    return [*kept[:-1], Segment(kept[-1].text.rstrip(" "), kept[-1].style)] if kept else []


def _painted(segment: Segment, colour: bool) -> str:
    style = (segment.style or Style.null()).update_link(None)
    return (style if colour else style.without_color).render(safe(segment.text), color_system=ColorSystem.STANDARD)
