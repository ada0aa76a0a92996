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
    x_axis = _StepAxis(steps)
    y_axis = _FigureAxis(figures)
    labelled = dict.fromkeys((steps[0], steps[len(steps) // 2], steps[-1]))
    fault_position = None
    if fault is not None and steps[0] <= fault <= steps[-1]:
        fault_position = x_axis.position(fault)
    return Plot(
        paths={label: _path(line, x_axis, y_axis) for label, line in curve["lines"].items()},
        ticks=y_axis.ticks(),
        steps=[(x_axis.position(step), step) for step in labelled],
        fault=fault_position,
    )


@dataclass(frozen=True)
class _StepAxis:
    """The horizontal axis, which runs from the first step to the last."""

    steps: Sequence[int]

    def position(self, step: int) -> float:
        first = self.steps[0]
        return round(LEFT + WIDTH * (step - first) / (self.steps[-1] - first or 1), 1)


class _FigureAxis:
    """The vertical axis, which spans all figures. If it is logarithmic, its ends are powers of ten."""

    def __init__(self, figures: list[float]) -> None:
        positive = [figure for figure in figures if figure > 0]
        spans_decades = bool(positive) and max(positive) > _LOGARITHMIC_FROM * min(positive)
        self._logarithmic = min(figures) >= 0 and spans_decades
        self._low = min(figures)
        self._high = max(figures)
        if self._logarithmic:  # The ends are kept as exponents.
            self._low = math.floor(math.log10(min(positive)))
            self._high = math.ceil(math.log10(self._high))

    def position(self, figure: float) -> float:
        """Return the y coordinate of a figure. On a logarithmic axis, zero lies at the bottom."""
        if not self._logarithmic:
            return self._y(figure)
        return self._y(math.log10(figure) if figure else self._low)

    def ticks(self) -> list[tuple[float, str]]:
        """Return the y coordinate and the label of each tick, from the top down."""
        low = self._low
        high = self._high
        if self._logarithmic:
            powers = range(int(high), int(low) - 1, -max(int(high - low + 2) // 4, 1))
            return [(self._y(power), f"1e{power}") for power in powers]
        figures = dict.fromkeys((high, low / 2 + high / 2, low))
        return [(self._y(figure), f"{figure:.4g}") for figure in figures]

    def _y(self, place: float) -> float:
        """Return the y coordinate of a place between the two ends."""
        from_top = 0.5
        if self._high > self._low:  # The halves keep the differences of huge figures finite.
            from_top = (self._high / 2 - place / 2) / (self._high / 2 - self._low / 2)
        return round(TOP + HEIGHT * from_top, 1)


def _path(line: Sequence[float | None], x_axis: _StepAxis, y_axis: _FigureAxis) -> str:
    """Return the SVG path of one line. A missing figure breaks it."""
    points = list(zip(x_axis.steps, line, strict=False))
    each = math.ceil(len(x_axis.steps) / _PLACES)
    parts = ["M"]
    for start in range(0, len(points), each):  # Of the steps that share a point, the highest is drawn.
        step, figure = max(points[start : start + each], key=lambda point: (point[1] is None, point[1] or 0))
        if figure is not None:
            parts[-1] += f"{x_axis.position(step)} {y_axis.position(figure)}h0"
        else:
            parts.pop()
        parts.append("M" if figure is None else "L")
    return "".join(parts[:-1])
