"""A bar chart, as SVG, of how many times better than Pipecat each headline figure is."""

import math
from html import escape

from benchmarks.headline import Measure

WIDTH, LEFT, RIGHT, TOP, ROW = 760, 290, 60, 46, 30
MET, MISSED, INK = "#2a7f62", "#c77c11", "#24292f"


def chart(measures: list[Measure]) -> str:
    """The scale is logarithmic, and each bar starts at Pipecat's own figure."""
    most = max(max(each.ratio, each.target) for each in measures)
    bottom = TOP + ROW * len(measures)

    def x(ratio: float) -> int:
        return round(LEFT + (WIDTH - LEFT - RIGHT) * math.log(max(ratio, 1)) / math.log(most))

    def text(left: int, top: int, words: str, anchor: str = "start") -> str:
        return f'<text x="{left}" y="{top}" text-anchor="{anchor}">{escape(words)}</text>'

    def line(left: int, top: int, height: int, colour: str, width: int) -> str:
        return f'<path d="M{left} {top}v{height}" stroke="{colour}" stroke-width="{width}"/>'

    parts = [
        f'<rect width="{WIDTH}" height="{bottom + 30}" fill="white"/>',
        text(16, 26, "Times better than Pipecat. A black mark is the target."),
    ]
    for ratio in (each for each in (1, 2, 5, 10, 20, 50) if each <= most):
        parts.append(line(x(ratio), TOP, bottom - TOP, "#d8dee4", 1))
        parts.append(text(x(ratio), bottom + 18, f"{ratio}×", "middle"))
    for number, each in enumerate(measures):
        top, colour = TOP + ROW * number, MET if each.ratio >= each.target else MISSED
        length = x(each.ratio) - LEFT
        parts += [
            text(LEFT - 10, top + 20, each.name, "end"),
            f'<rect x="{LEFT}" y="{top + 6}" width="{length}" height="18" fill="{colour}"/>',
            line(x(each.target), top + 3, 24, INK, 2),
            text(x(max(each.ratio, each.target)) + 8, top + 20, f"{each.ratio:.1f}×"),
        ]
    size = f'width="{WIDTH}" height="{bottom + 30}"'
    style = f'font-family="sans-serif" font-size="14" fill="{INK}"'
    return "\n".join(
        [f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style}>', *parts, "</svg>\n"]
    )
