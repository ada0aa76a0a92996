"""Where in a tensor the error lies."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from pytest_msprobe.trace.records import Array

ROWS = 32
COLUMNS = 64
_CHUNK = 1 << 20


@dataclass(frozen=True)
class ErrorMap:
    """The tensor as a matrix whose columns are its last axis, in cells of equal size.

    A cell holds its worst element's error, against that element's size plus the typical one. None stands for
    a NaN or an infinity that only one side has.
    """

    shape: tuple[int, ...]
    rows_per_cell: int
    columns_per_cell: int
    cells: list[list[float | None]]
    index: tuple[int, ...]  # of the worst element
    got: str
    wanted: str
    count: int  # the elements whose error is within a factor of 100 of the worst
    against: str


def error_map(
    ours: Array | None, theirs: Array | None, shape: tuple[int, ...], against: str
) -> ErrorMap | None:
    size = math.prod(shape)
    if ours is None or theirs is None or not size or not ours.size == theirs.size == size:
        return None
    ours = ours.reshape(-1)
    theirs = theirs.reshape(-1)
    sample = np.abs(theirs[:: max(size // _CHUNK, 1)].astype(np.float64))
    sample = sample[(sample > 0) & (sample < 9e3)]
    typical = float(sample.mean()) if sample.size else 1.0
    errors = np.empty(size, np.float32)
    with np.errstate(all="ignore"):
        for start in range(0, size, _CHUNK):
            a, b = (side[start : start + _CHUNK].astype(np.float64) for side in (ours, theirs))
            gap = np.nan_to_num(np.abs(a - b) / (np.abs(b) + typical), nan=np.inf, posinf=np.inf)
            errors[start : start + _CHUNK] = np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, gap)
    matrix = errors.reshape(-1, shape[-1] if shape else 1)
    height = -(-matrix.shape[0] // ROWS)
    width = -(-matrix.shape[1] // COLUMNS)
    cells = np.maximum.reduceat(matrix, np.arange(0, matrix.shape[0], height), 0)
    cells = np.maximum.reduceat(cells, np.arange(0, matrix.shape[1], width), 1)
    worst = int(errors.argmax())
    return ErrorMap(
        shape,
        height,
        width,
        [[float(f"{cell:.3g}") if math.isfinite(cell) else None for cell in row] for row in cells.tolist()],
        tuple(map(int, np.unravel_index(worst, shape))),
        f"{float(ours[worst]):.9g}",
        f"{float(theirs[worst]):.9g}",
        int(np.count_nonzero((errors >= errors[worst] / 100) & (errors > 0))),
        against,
    )
