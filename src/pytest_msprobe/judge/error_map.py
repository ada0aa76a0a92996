"""Make the small heat map with which a report shows where in a tensor the error lies."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from pytest_msprobe.trace.fingerprint import MASK_BELOW
from pytest_msprobe.trace.records import Array

ROWS = 32  # A map has at most this many rows and columns of cells.
COLUMNS = 64
_CHUNK = 1 << 20


@dataclass(frozen=True)
class ErrorMap:
    """A tensor's errors as a matrix whose columns are its last axis, in cells of equal size.

    A cell holds its worst element's error, relative to that element's size plus the typical size. None stands
    for a NaN or an infinity that only one side has.
    """

    shape: tuple[int, ...]
    rows_per_cell: int
    columns_per_cell: int
    cells: list[list[float | None]]
    index: tuple[int, ...]  # of the worst element
    got: str  # that element's value
    wanted: str  # and what it should be
    count: int  # the elements whose error is within a factor of 100 of the worst
    against: str  # what a report calls the other side


def error_map(
    ours: Array | None, theirs: Array | None, shape: tuple[int, ...], against: str
) -> ErrorMap | None:
    """Map the errors of ``ours``. Return None if either side is missing, empty or not of this shape."""
    size = math.prod(shape)
    if ours is None or theirs is None or not size or not ours.size == theirs.size == size:
        return None
    ours = ours.reshape(-1)
    theirs = theirs.reshape(-1)
    errors = _relative_errors(ours, theirs)
    matrix = errors.reshape(-1, shape[-1] if shape else 1)
    height = math.ceil(matrix.shape[0] / ROWS)
    width = math.ceil(matrix.shape[1] / COLUMNS)
    cells = np.maximum.reduceat(matrix, np.arange(0, matrix.shape[0], height), 0)
    cells = np.maximum.reduceat(cells, np.arange(0, matrix.shape[1], width), 1)
    worst = int(errors.argmax())
    return ErrorMap(
        shape=shape,
        rows_per_cell=height,
        columns_per_cell=width,
        cells=[[_to_three_digits(cell) for cell in row] for row in cells.tolist()],
        index=tuple(map(int, np.unravel_index(worst, shape))),
        got=f"{float(ours[worst]):.9g}",
        wanted=f"{float(theirs[worst]):.9g}",
        count=int(np.count_nonzero((errors >= errors[worst] / 100) & (errors > 0))),
        against=against,
    )


def _relative_errors(ours: Array, theirs: Array) -> Array:
    """Return each element's error over its size plus the mean size. Zeros and masks are not in that mean."""
    sample = np.abs(theirs[:: max(theirs.size // _CHUNK, 1)].astype(np.float64))
    sample = sample[(sample > 0) & (sample < -MASK_BELOW)]
    typical = float(sample.mean()) if sample.size else 1.0
    errors = np.empty(theirs.size, np.float32)
    with np.errstate(all="ignore"):
        for start in range(0, theirs.size, _CHUNK):
            chunk = slice(start, start + _CHUNK)
            got = ours[chunk].astype(np.float64)
            want = theirs[chunk].astype(np.float64)
            error = np.nan_to_num(np.abs(got - want) / (np.abs(want) + typical), nan=np.inf, posinf=np.inf)
            errors[chunk] = np.where((got == want) | (np.isnan(got) & np.isnan(want)), 0, error)
    return errors


def _to_three_digits(error: float) -> float | None:
    return float(f"{error:.3g}") if math.isfinite(error) else None
