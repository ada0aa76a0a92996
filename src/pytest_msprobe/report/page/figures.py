"""Lay out the page's chart of errors and its heat map. Their size does not grow with the run."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from pytest_msprobe.report.wording import is_relative

WIDTH = 1040
HEIGHT = 190
LEFT = 52
TOP = 12
_PLACES = 500  # the most marks that the chart has
_SEVERITY = {"failed": 2, "downstream": 1}
_SHADES = 6

Row = Mapping[str, Any]


@dataclass(frozen=True)
class Mark:
    """One dot in the chart, which shows a tensor's error."""

    x: float
    y: float
    limit: float | None  # the y of its limit
    position: int  # of its row in the table
    row: Row


@dataclass(frozen=True)
class Chart:
    """The chart of each tensor's error and limit, in the order of the run and on a logarithmic scale."""

    marks: list[Mark]
    ticks: list[tuple[float, str]]
    backward: float | None  # where the backward pass begins
    each: int  # how many tensors a mark stands for
    dash: float  # half the width of the line that shows a limit


def chart(rows: Sequence[Row]) -> Chart | None:
    """Lay out the chart. Where tensors must share a mark, it shows the one closest to its limit."""
    judged = [(n, row) for n, row in enumerate(rows) if row["status"] in ("passed", "failed", "downstream")]
    if not any(row["error"] is not None for _, row in judged):
        return None
    each = math.ceil(len(judged) / _PLACES)
    chosen = [
        max(judged[start : start + each], key=lambda pair: _severity_sort_key(pair[1]))
        for start in range(0, len(judged), each)
    ]
    figures = [x for _, row in chosen for x in (row["error"], _limit_to_draw(row)) if x] or [1e-7]
    low = min(max(math.floor(math.log10(min(figures))), -17), -1)
    high = max(min(math.ceil(math.log10(max(figures))), 2), low + 2)
    zero = TOP + HEIGHT
    pitch = WIDTH / len(chosen)

    def y_coordinate(figure: float | None) -> float:
        """Return the height of a figure. 0 has a line below the scale, and None goes to the top."""
        if figure == 0:
            return zero
        share = 1 if figure is None else (math.log10(figure) - low) / (high - low)
        return round(TOP + (HEIGHT - 22) * (1 - min(max(share, 0), 1)), 1)

    marks = [
        Mark(
            x=round(LEFT + pitch * (place + 0.5), 1),
            y=y_coordinate((row["error"] or 0) if row["status"] == "passed" else row["error"]),
            limit=y_coordinate(limit) if (limit := _limit_to_draw(row)) else None,
            position=position,
            row=row,
        )
        for place, (position, row) in enumerate(chosen)
    ]
    ticks = [
        (y_coordinate(10.0**power), f"1e{power}")
        for power in range(high, low - 1, -max((high - low + 3) // 6, 1))
    ]
    backward = next((mark.x - pitch / 2 for mark in marks if mark.row["phase"] == "backward"), None)
    if sum(a["phase"] != b["phase"] for a, b in pairwise(rows)) > 2:  # Several passes have no one beginning.
        backward = None
    return Chart(marks, [*ticks, (zero, "0")], backward, each, round(min(pitch, 14) / 2, 2))


def _limit_to_draw(row: Row) -> float | None:
    """Return the limit to draw. There is none downstream of a fault, or for a metric on another scale."""
    relative = row["status"] != "downstream" and is_relative(row["metric"] or "")
    return row["limit"] if relative else None


def _severity_sort_key(row: Row) -> tuple[float, ...]:
    """Return a sort key: the status first, then the error as a share of its limit, then the error."""
    error = row["error"] or 0.0
    return _SEVERITY.get(row["status"], 0), error / limit if (limit := _limit_to_draw(row)) else 0.0, error


@dataclass(frozen=True)
class Heat:
    """The heat map of where in the culprit's tensor the errors lie."""

    cells: list[tuple[int, int, str, str]]  # column, row, shade and description
    columns: int
    rows: int
    peak: float


def heat(error_map: Mapping[str, Any]) -> Heat:
    """Lay out the heat map. Each shade stands for a tenth of the error of the one before."""
    grid = error_map["cells"]
    cells = []
    peak = max((cell for line in grid for cell in line if cell), default=0.0)
    for y, line in enumerate(grid):
        for x, cell in enumerate(line):
            if cell is None or (cell and (shade := int(math.log10(peak) - math.log10(cell))) < _SHADES):
                where = f"row {y * error_map['rows_per_cell']}, column {x * error_map['columns_per_cell']}"
                cells.append(
                    (x, y, "nan" if cell is None else f"s{shade}", f"{where}: {cell or 'NaN or infinity'}")
                )
    return Heat(cells, len(grid[0]), len(grid), peak)
