"""The geometry of the page's two figures. Their size does not grow with the run."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

WIDTH = 1040
HEIGHT = 190
LEFT = 52
TOP = 12
_PLACES = 500
_SEVERITY = {"failed": 2, "downstream": 1}
_SHADES = 6

Row = Mapping[str, Any]


@dataclass(frozen=True)
class Mark:
    x: float
    y: float
    limit: float | None
    position: int
    row: Row


@dataclass(frozen=True)
class Chart:
    marks: list[Mark]
    ticks: list[tuple[float, str]]
    backward: float | None  # where the backward pass begins
    each: int  # how many tensors a mark stands for
    dash: float


def chart(rows: Sequence[Row]) -> Chart | None:
    """Of the tensors that share a place, it shows the one that comes closest to its limit."""
    judged = [(n, row) for n, row in enumerate(rows) if row["status"] in ("passed", "failed", "downstream")]
    if not any(row["error"] is not None for _, row in judged):
        return None
    each = -(-len(judged) // _PLACES)
    chosen = [
        max(judged[start : start + each], key=lambda pair: _badness(pair[1]))
        for start in range(0, len(judged), each)
    ]
    figures = [x for _, row in chosen for x in (row["error"], _limit(row)) if x] or [1e-7]
    low = min(max(math.floor(math.log10(min(figures))), -17), -1)
    high = max(min(math.ceil(math.log10(max(figures))), 2), low + 2)
    zero = TOP + HEIGHT
    pitch = WIDTH / len(chosen)

    def y(figure: float | None) -> float:
        """0 has a line of its own below the scale, and what no figure describes goes to the top."""
        share = 1 if figure is None else (math.log10(figure) - low) / (high - low) if figure else -1
        return zero if share == -1 else round(TOP + (HEIGHT - 22) * (1 - min(max(share, 0), 1)), 1)

    marks = [
        Mark(
            round(LEFT + pitch * (place + 0.5), 1),
            y(row["error"] or 0 if row["status"] == "passed" else row["error"]),
            y(limit) if (limit := _limit(row)) else None,
            position,
            row,
        )
        for place, (position, row) in enumerate(chosen)
    ]
    ticks = [(y(10.0**power), f"1e{power}") for power in range(high, low - 1, -max((high - low + 3) // 6, 1))]
    backward = next((mark.x - pitch / 2 for mark in marks if mark.row["phase"] == "backward"), None)
    if sum(a["phase"] != b["phase"] for a, b in pairwise(rows)) > 2:  # several passes have no one beginning
        backward = None
    return Chart(marks, [*ticks, (zero, "0")], backward, each, round(min(pitch, 14) / 2, 2))


def _limit(row: Row) -> float | None:
    """Past a fault a limit decides nothing, and one on the cosine is on another scale."""
    relative = row["status"] != "downstream" and (row["metric"] or "").startswith("relative")
    return row["limit"] if relative else None


def _badness(row: Row) -> tuple[float, ...]:
    error = row["error"] or 0.0
    return _SEVERITY.get(row["status"], 0), error / limit if (limit := _limit(row)) else 0.0, error


@dataclass(frozen=True)
class Heat:
    cells: list[tuple[int, int, str, str]]  # column, row, shade and description
    columns: int
    rows: int
    peak: float


def heat(spots: Mapping[str, Any]) -> Heat:
    """Each shade is a tenth of the one before."""
    grid = spots["cells"]
    cells = []
    peak = max((cell for line in grid for cell in line if cell), default=0.0)
    for y, line in enumerate(grid):
        for x, cell in enumerate(line):
            if cell is None or (cell and (shade := int(math.log10(peak) - math.log10(cell))) < _SHADES):
                where = f"row {y * spots['rows_per_cell']}, column {x * spots['columns_per_cell']}"
                cells.append(
                    (x, y, "nan" if cell is None else f"s{shade}", f"{where}: {cell or 'NaN or infinity'}")
                )
    return Heat(cells, len(grid[0]), len(grid), peak)
