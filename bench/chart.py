"""Draws the comparison as an SVG. It paints its own background, so it reads on any page, light or dark."""

from collections.abc import Iterator
from html import escape

from bench.roster import RUNTIMES, TIMED
from bench.verdicts import TIMINGS, Figure, Results

PANEL, LABEL, BAR, ROW, HEAD, MARGIN = 440, 160, 205, 20, 44, 16
SHOWN = [name for name in TIMED if name not in ("floor", "floor-synced")]
STYLE = """
text { font: 13px system-ui, sans-serif; fill: #1f2328 } .strong { font-weight: 600 }
.page { fill: #ffffff } .ours { fill: #0969da } .peer { fill: #818b98 } .floor { fill: none; stroke: #818b98 }
.stopped { opacity: 0.45 }
@media (prefers-color-scheme: dark) { text { fill: #e6edf3 } .page { fill: #0d1117 } .ours { fill: #4493f8 } }
"""


def panel(figure: Figure, results: Results) -> Iterator[str]:
    """Bars from zero, on a linear scale. That of a peer which was stopped is faint, and ends where it was stopped."""
    stopped = {name: figure.stopped(results, name) for name in SHOWN}
    lengths = {name: figure.of(results, name) or stopped[name] for name in SHOWN}
    scale = BAR / (max(lengths.values()) or 1)
    yield f'<text class="strong" y="14">{escape(figure.title)}, {figure.unit}</text>'
    for row, name in enumerate(name for name in SHOWN if name in results["labels"]):
        y, width, kind = 26 + row * ROW, lengths[name] * scale, RUNTIMES[name].kind
        weight = ' class="strong"' * (kind == "ours")
        yield f'<text{weight} y="{y + 11}">{escape(results["labels"][name])}</text>'
        if width:
            classes = kind + " stopped" * bool(stopped[name])
            yield f'<rect class="{classes}" x="{LABEL}" y="{y}" width="{max(width, 1):.1f}" height="13"/>'
        yield f'<text{weight} x="{LABEL + width + 6:.1f}" y="{y + 11}">{figure.text(results, name)}</text>'


def draw(results: Results) -> str:
    tall = HEAD + ROW * len(SHOWN)
    width, height = 2 * PANEL + 2 * MARGIN, tall * ((len(TIMINGS) + 1) // 2) + MARGIN
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}">',
        "<title>What each runtime costs. Shorter is better.</title>",
        f"<style>{STYLE}</style>",
        f'<rect class="page" width="{width}" height="{height}" rx="6"/>',
    ]
    for index, figure in enumerate(TIMINGS):
        row, column = divmod(index, 2)
        place = f"translate({MARGIN + column * PANEL} {MARGIN + row * tall})"
        lines += [f'<g transform="{place}">', *panel(figure, results), "</g>"]
    return "\n".join([*lines, "</svg>\n"])
