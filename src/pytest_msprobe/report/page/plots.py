"""Lay out a curve over training steps. Its size does not grow with the run."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

WIDTH = 260
HEIGHT = 110
LEFT = 52
TOP = 8
_PLACES = 260  # the most points that a line has
_LOGARITHMIC_FROM = 50  # the ratio of the largest figure to the smallest


@dataclass(frozen=True)
class Plot:
    """A curve that is ready to draw: an SVG path for each line, and the labels of the two axes."""

    paths: dict[str, str]
    ticks: list[tuple[float, str]]
    steps: list[tuple[float, int]]
    fault: float | None  # where the culprit's step lies


def plot(curve: Mapping[str, Any], fault: int | None) -> Plot | None:
    """Lay out a curve, on a logarithmic scale if it spans decades. ``fault`` is the culprit's step."""
    steps: Sequence[int] = curve["steps"]
    figures = [figure for line in curve["lines"].values() for figure in line if figure is not None]
    if not figures or not steps:
        return None
    positive = [figure for figure in figures if figure > 0]
    logarithmic = min(figures) >= 0 and bool(positive) and max(positive) > _LOGARITHMIC_FROM * min(positive)
    low = min(figures)
    high = max(figures)
    if logarithmic:
        low = math.floor(math.log10(min(positive)))
        high = math.ceil(math.log10(high))

    def x(step: int) -> float:
        return round(LEFT + WIDTH * (step - steps[0]) / (steps[-1] - steps[0] or 1), 1)

    def y(place: float) -> float:
        # The halves keep the differences of huge figures finite.
        return round(TOP + HEIGHT * ((high / 2 - place / 2) / (high / 2 - low / 2) if high > low else 0.5), 1)

    def on_scale(figure: float) -> float:
        if not logarithmic:
            return figure
        return math.log10(figure) if figure else low

    def path(line: Sequence[float | None]) -> str:
        """Return the SVG path of one line. A missing figure breaks it."""
        points = list(zip(steps, line, strict=False))
        each = math.ceil(len(steps) / _PLACES)
        parts = ["M"]
        for start in range(0, len(points), each):  # Of the steps that share a point, the highest is drawn.
            step, figure = max(
                points[start : start + each], key=lambda point: (point[1] is None, point[1] or 0)
            )
            if figure is not None:
                parts[-1] += f"{x(step)} {y(on_scale(figure))}h0"
            else:
                parts.pop()
            parts.append("M" if figure is None else "L")
        return "".join(parts[:-1])

    if logarithmic:
        powers = range(int(high), int(low) - 1, -max(int(high - low + 2) // 4, 1))
        ticks = [(y(power), f"1e{power}") for power in powers]
    else:
        ticks = [(y(figure), f"{figure:.4g}") for figure in dict.fromkeys((high, low / 2 + high / 2, low))]
    marked = x(fault) if fault is not None and steps[0] <= fault <= steps[-1] else None
    labelled = dict.fromkeys((steps[0], steps[len(steps) // 2], steps[-1]))
    paths = {label: path(line) for label, line in curve["lines"].items()}
    return Plot(paths, ticks, [(x(step), step) for step in labelled], marked)
