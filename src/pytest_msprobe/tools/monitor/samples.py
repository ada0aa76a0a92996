"""What a monitor keeps of a tensor: a few statistics, and where and when it was seen."""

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

_BLOCK_ELEMENTS = 1 << 16  # few enough to stay in the cache from one statistic to the next
_PROBE_ELEMENTS = 1 << 12  # how much of a parameter is copied to see whether an update moves it
_SAFE_SQUARE = 1e-30  # a smaller sum of squares may have underflowed in float32
_ONES = np.ones(_BLOCK_ELEMENTS, np.float32)
_MASK_SIZE = 9e3  # the mildest mask in common use is -10,000


class TensorStats(Struct, gc=False):
    """The statistics of one tensor.

    All but ``nans`` and ``infinities`` describe only the elements that are finite and are no mask.
    """

    size: int = 0
    norm: float = 0.0
    min: float = 0.0
    max: float = 0.0
    mean: float = 0.0
    zeros: int = 0
    nans: int = 0
    infinities: int = 0
    heaviest_rows: slice | None = None  # the rows with the largest norm

    @property
    def peak(self) -> float:
        """The largest magnitude of an element."""
        return max(self.max, -self.min)

    @property
    def rms(self) -> float:
        return self.norm / math.sqrt(self.size or 1)

    @property
    def finite(self) -> bool:
        return not (self.nans or self.infinities)


class Place(Struct, frozen=True, gc=False):
    """Where a report puts the blame for a tensor: the name, op, module, phase and source line."""

    name: str
    op: str
    module: str
    phase: str
    location: str


class TensorSample(Struct, gc=False):
    """The statistics of one tensor, and where and when the monitor saw it."""

    kind: Kind
    name: str
    place: Place
    step: int
    micro_batch: int | None
    position: int  # in the order of the whole run
    dtype: str
    shape: tuple[int, ...]
    stats: TensorStats
    update_ratio: float | None = None
    sign_agreement: float | None = None


def as_fast_floats(array: Array) -> Array:
    """Convert to float32 or float64, in which NumPy is fast, with at least one dimension.

    A complex number becomes its magnitude.
    """
    array = np.atleast_1d(np.abs(array) if array.dtype.kind == "c" else array)
    return array if array.dtype in (np.float32, np.float64) else array.astype(np.float32)


def row_blocks(array: Array) -> Iterator[slice]:
    """Cut the first dimension into slices that each fit the cache."""
    rows = len(array) if array.ndim else 1
    count = max(1, _BLOCK_ELEMENTS * rows // max(array.size, 1))
    return (slice(start, start + count) for start in range(0, rows if array.size else 0, count))


def compute_tensor_stats(array: Array, *, masks: bool = False, scale: float = 1.0) -> TensorStats:
    """Compute a tensor's statistics, divided by the loss scale ``scale``.

    With ``masks``, minus infinity and very negative values are taken for masks, and left out.
    """
    array = np.atleast_1d(array)
    found = TensorStats(min=math.inf, max=-math.inf)
    squares = total = largest_square = 0.0
    with np.errstate(all="ignore"):
        for rows in row_blocks(array):
            part = as_fast_floats(array[rows]).ravel("K")
            square = float(part.dot(part))
            low = float(part.min())
            high = float(part.max())
            out_of_range = not _SAFE_SQUARE < square < math.inf and (low or high)
            if out_of_range or (masks and low < -_MASK_SIZE):
                part = _drop_nonfinite(part, found, masks)
                if not part.size:
                    continue
                square = float(part.dot(part))
                low = float(part.min())
                high = float(part.max())
            found.size += part.size
            found.min = min(found.min, low)
            found.max = max(found.max, high)
            if low <= 0 <= high:
                found.zeros += int(np.count_nonzero(part == 0))
            total += _sum(part)
            squares += square
            if square > largest_square:
                largest_square = square
                found.heaviest_rows = rows
    if not found.size:
        return TensorStats(nans=found.nans, infinities=found.infinities)
    found.norm = math.sqrt(squares) / scale
    found.mean = total / found.size / scale
    found.min = found.min / scale
    found.max = found.max / scale
    return found


def rows_around_peak(array: Array, rows: slice) -> slice:
    """Narrow ``rows`` down to a few that include the one with the largest element."""
    part = as_fast_floats(np.atleast_1d(array)[rows])
    width = part.size // len(part)
    count = max(1, _PROBE_ELEMENTS // width)
    start = rows.start + int(np.abs(part).argmax()) // width // count * count
    return slice(start, start + count)


def matches_stats(array: Array, stats: TensorStats) -> bool:
    """Whether the array still has these statistics. This takes half the time of measuring it again."""
    array = np.atleast_1d(array)
    squares = 0.0
    total = 0.0
    with np.errstate(all="ignore"):
        for rows in row_blocks(array):
            part = as_fast_floats(array[rows]).ravel("K")
            squares = squares + float(part.dot(part))
            total = total + _sum(part)
    return (array.size, math.sqrt(squares), total / (array.size or 1)) == (
        stats.size,
        stats.norm,
        stats.mean,
    )


def _sum(part: Array) -> float:
    """Sum the elements, as a dot product with ones where possible, since that is faster."""
    return float(part.dot(_ONES[: part.size]) if part.size <= _BLOCK_ELEMENTS else part.sum())


def _drop_nonfinite(part: Array, found: TensorStats, masks: bool) -> Array:
    """Count NaNs and infinities into ``found``, and return the other elements in float64."""
    if masks:
        # Values that have blown up are large in both directions, and masks are only negative.
        blown_up = ((part > _MASK_SIZE) & (part < np.inf)).any()
        is_mask = part == -np.inf if blown_up else part < -_MASK_SIZE
        part = part[~is_mask]
    found.nans += int(np.isnan(part).sum())
    found.infinities += int(np.isinf(part).sum())
    return part[np.isfinite(part)].astype(np.float64)


def signs(array: Array) -> Array:
    """Return -1, 0 or 1 for each element, as int8. NaN gives 0."""
    array = as_fast_floats(array)
    found: Array = (array > 0).view(np.int8) - (array < 0).view(np.int8)
    return found


def sign_agreement(ours: Array, theirs: Array | None) -> float | None:
    """Return the share of equal signs, among the elements that are nonzero on both sides."""
    if theirs is None or theirs.shape != ours.shape:
        return None
    product = ours * theirs
    both = int(np.count_nonzero(product))
    return int(np.count_nonzero(product > 0)) / both if both else None


def update_ratio(before: Array, after: Array) -> float | None:
    """Return the norm of an update, divided by the norm of the weight before it."""
    if before.shape != after.shape:
        return None
    before = np.atleast_1d(before)
    after = np.atleast_1d(after)
    change = 0.0
    size = 0.0
    with np.errstate(all="ignore"):
        for rows in row_blocks(before):
            old = as_fast_floats(before[rows])
            step = as_fast_floats(after[rows]) - old
            change = change + float(np.vdot(step, step))
            size = size + float(np.vdot(old, old))
    return math.sqrt(change / size) if size else None
