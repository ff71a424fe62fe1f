"""A run's headline figures as an SVG. It paints its own background, so it reads on any page."""

from collections.abc import Iterator, Mapping
from html import escape

from benchmarks.catalog import COMPARED
from benchmarks.report import number
from benchmarks.run import Results
from benchmarks.workloads import streams

_PANELS = (streams.PACED, streams.SHORT, streams.BURST, streams.FIRST_TOKEN)
_WIDTH, _ROW, _MARGIN = 420, 22, 20
_BARS_FROM, _LONGEST_BAR = 110, 240
_STYLE = """
svg { --paper: #fff; --ink: #1f2328; --ours: #0969da; --other: #8c959f; font: 13px system-ui, sans-serif }
@media (prefers-color-scheme: dark) {
  svg { --paper: #0d1117; --ink: #e6edf3; --ours: #4493f8; --other: #6e7681 }
}
text { fill: var(--ink) } .title { font-weight: 600 }
.paper { fill: var(--paper) } .ours { fill: var(--ours) } .other { fill: var(--other) }
"""


def chart(results: Results) -> str:
    names = {server.name for server in COMPARED}
    panels = {
        label: figures
        for label in _PANELS
        if (figures := {name: value for name, value in results.medians(label).items() if name in names})
    }
    panel_height = _ROW * (max(map(len, panels.values()), default=0) + 2)
    width, height = 2 * (_WIDTH + _MARGIN), (len(panels) + 1) // 2 * panel_height + 2 * _MARGIN
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" viewBox="0 0 {width} {height}" role="img">',
        "<title>Server CPU and first-token time. Lower is better.</title>",
        f"<style>{_STYLE}</style>",
        '<rect class="paper" width="100%" height="100%" rx="6"/>',
    ]
    for position, (label, figures) in enumerate(panels.items()):
        row, column = divmod(position, 2)
        corner = f"{_MARGIN + column * _WIDTH} {_MARGIN + row * panel_height}"
        lines += [f'<g transform="translate({corner})">', *_panel(label, figures), "</g>"]
    lines.append(f'<text x="{_MARGIN}" y="{height - _MARGIN}">Lower is better.</text>')
    return "\n".join([*lines, "</svg>\n"])


def _panel(label: str, figures: Mapping[str, float]) -> Iterator[str]:
    ours = {server.name for server in COMPARED if server.is_ours}
    yield f'<text class="title" y="13">{escape(label)}</text>'
    for row, name in enumerate(sorted(figures, key=figures.__getitem__), start=1):
        top, length = row * _ROW + 2, max(1, round(figures[name] / max(figures.values()) * _LONGEST_BAR))
        kind = "ours" if name in ours else "other"
        yield f'<text x="{_BARS_FROM - 8}" y="{top + 12}" text-anchor="end">{name}</text>'
        yield f'<rect class="{kind}" x="{_BARS_FROM}" y="{top}" width="{length}" height="15"/>'
        yield f'<text x="{_BARS_FROM + length + 6}" y="{top + 12}">{number(figures[name])}</text>'
