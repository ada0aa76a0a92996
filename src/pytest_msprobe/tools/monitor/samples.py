"""What a monitor keeps of a tensor: a few figures, and where and when it was seen."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Literal

import numpy as np
from msgspec import Struct

from pytest_msprobe.trace.records import Array

Kind = Literal[
    "activation",
    "activation_gradient",
    "micro_gradient",
    "gradient",
    "weight",
    "moment",
    "collective",
    "saved",
]

_BLOCK = 1 << 16  # elements: they stay in the cache from one figure to the next
_FEW = 1 << 12
_ONES = np.ones(_BLOCK, np.float32)
_MASK = 9e3  # the mildest mask in common use is -10,000


class Figures(Struct, gc=False):
    """All but the counts are of the finite elements that are no mask."""

    size: int = 0
    norm: float = 0.0
    min: float = 0.0
    max: float = 0.0
    mean: float = 0.0
    zeros: int = 0
    nans: int = 0
    infinities: int = 0
    heaviest: slice | None = None  # the rows with the largest norm

    @property
    def peak(self) -> float:
        return max(self.max, -self.min)

    @property
    def rms(self) -> float:
        return self.norm / math.sqrt(self.size or 1)

    @property
    def finite(self) -> bool:
        return not (self.nans or self.infinities)


class Place(Struct, frozen=True, gc=False):
    """Who answers for a tensor, in the terms of a culprit."""

    name: str
    op: str
    module: str
    phase: str
    location: str


class TensorSample(Struct, gc=False):
    """The figures of one tensor, and where and when the monitor saw it."""

    kind: Kind
    name: str
    place: Place
    step: int
    micro_batch: int | None
    position: int
    dtype: str
    shape: tuple[int, ...]
    figures: Figures
    update_ratio: float | None = None
    sign_agreement: float | None = None


def real(array: Array) -> Array:
    """In a dtype that NumPy is fast in, and with rows. A complex number counts as its magnitude."""
    array = np.atleast_1d(np.abs(array) if array.dtype.kind == "c" else array)
    return array if array.dtype in (np.float32, np.float64) else array.astype(np.float32)


def blocks(array: Array) -> Iterator[slice]:
    rows = len(array) if array.ndim else 1
    count = max(1, _BLOCK * rows // max(array.size, 1))
    return (slice(start, start + count) for start in range(0, rows if array.size else 0, count))


def measure(array: Array, *, masks: bool = False, scale: float = 1.0) -> Figures:
    """``masks`` leaves out minus infinity and the like. The figures are divided by ``scale``."""
    array = np.atleast_1d(array)
    found = Figures(min=math.inf, max=-math.inf)
    squares = total = most = 0.0
    with np.errstate(all="ignore"):
        for rows in blocks(array):
            part = real(array[rows]).ravel("K")
            square = float(part.dot(part))
            low = float(part.min())
            high = float(part.max())
            if (not 1e-30 < square < math.inf and (low or high)) or (masks and low < -_MASK):
                part = _ordinary(part, found, masks)
                if not part.size:
                    continue
                square = float(part.dot(part))
                low = float(part.min())
                high = float(part.max())
            found.size, found.min, found.max = (
                found.size + part.size,
                min(found.min, low),
                max(found.max, high),
            )
            found.zeros += int(np.count_nonzero(part == 0)) if low <= 0 <= high else 0
            total += _sum(part)
            squares += square
            if square > most:
                most = square
                found.heaviest = rows
    if not found.size:
        return Figures(nans=found.nans, infinities=found.infinities)
    found.norm = math.sqrt(squares) / scale
    found.mean = total / found.size / scale
    found.min = found.min / scale
    found.max = found.max / scale
    return found


def around_peak(array: Array, rows: slice) -> slice:
    """A few of these rows, among them the one with the largest element."""
    part = real(np.atleast_1d(array)[rows])
    width = part.size // len(part)
    count = max(1, _FEW // width)
    start = rows.start + int(np.abs(part).argmax()) // width // count * count
    return slice(start, start + count)


def unchanged(array: Array, figures: Figures) -> bool:
    """Whether these are still its figures. It takes half the time of measuring them again."""
    array = np.atleast_1d(array)
    squares = 0.0
    total = 0.0
    with np.errstate(all="ignore"):
        for rows in blocks(array):
            part = real(array[rows]).ravel("K")
            squares = squares + float(part.dot(part))
            total = total + _sum(part)
    return (array.size, math.sqrt(squares), total / (array.size or 1)) == (
        figures.size,
        figures.norm,
        figures.mean,
    )


def _sum(part: Array) -> float:
    return float(part.dot(_ONES[: part.size]) if part.size <= _BLOCK else part.sum())


def _ordinary(part: Array, found: Figures, masks: bool) -> Array:
    """Counts what is not finite, and returns the rest in a dtype that can hold its squares."""
    if masks:  # values that have blown up go both ways
        part = part[~(part < -_MASK) if not ((part > _MASK) & (part < np.inf)).any() else part != -np.inf]
    found.nans += int(np.isnan(part).sum())
    found.infinities += int(np.isinf(part).sum())
    return part[np.isfinite(part)].astype(np.float64)


def signs(array: Array) -> Array:
    array = real(array)
    found: Array = (array > 0).view(np.int8) - (array < 0).view(np.int8)
    return found


def agreement(ours: Array, theirs: Array | None) -> float | None:
    """The share of equal signs, among the elements that have one on both sides."""
    if theirs is None or theirs.shape != ours.shape:
        return None
    product = ours * theirs
    both = int(np.count_nonzero(product))
    return int(np.count_nonzero(product > 0)) / both if both else None


def update_ratio(before: Array, after: Array) -> float | None:
    """The norm of the change over that of the weight before it."""
    if before.shape != after.shape:
        return None
    before = np.atleast_1d(before)
    after = np.atleast_1d(after)
    change = 0.0
    size = 0.0
    with np.errstate(all="ignore"):
        for rows in blocks(before):
            old = real(before[rows])
            step = real(after[rows]) - old
            change = change + float(np.vdot(step, step))
            size = size + float(np.vdot(old, old))
    return math.sqrt(change / size) if size else None
