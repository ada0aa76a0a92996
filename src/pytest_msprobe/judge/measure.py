"""How far a value is from its golden counterpart."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from pytest_msprobe.trace.dtypes import EPS32, FLOATS
from pytest_msprobe.trace.fingerprint import is_mask, norm, spread, summarise
from pytest_msprobe.trace.records import Array, Summary, Value

_CHUNK = 1 << 18


@dataclass(frozen=True)
class Elementwise:
    """The measures that need every element of both tensors."""

    cosine: float = 1.0
    euclidean: float = 0.0
    max_abs: float = 0.0
    max_rel: float = 0.0
    ulp: float = 0.0
    within_1e3: float = 1.0
    within_5e3: float = 1.0


class Difference(Struct, frozen=True, gc=False):
    error: float = 0.0  # relative L2; infinite with a mismatch
    distance: float = 0.0  # absolute L2, masks aside
    scale: float = 1.0  # what the distance is relative to
    mask_error: float = 0.0
    mask_scale: float = math.inf
    identical: bool = False
    mismatch: str | None = None  # "shape", "dtype", "non-finite" or "bits"
    peak: float = 0.0  # the worst element's error against its own size plus the typical size
    elements: Elementwise | None = None
    rough: bool = False  # from msprobe's four statistics, which understate and can be equal by chance

    def gauge(self, delta: Array, like: Array) -> float:
        """The size of a change to the tensor ``like``, in the units of ``error``."""
        delta = np.where(np.isfinite(delta), delta, 0.0)
        if self.mask_scale == math.inf:
            return norm(delta) / self.scale
        masked = is_mask(like)
        return max(norm(delta[~masked]) / self.scale, norm(delta[masked]) / self.mask_scale)


IDENTICAL = Difference(identical=True)


def measure(
    actual: Value, golden: Value, ours: Array | None = None, theirs: Array | None = None
) -> Difference | None:
    """None if the two agree in form and one of them has no summary to compare."""
    if actual.shape != golden.shape:
        return Difference(math.inf, mismatch="shape")
    if actual.dtype != golden.dtype:
        return Difference(math.inf, mismatch="dtype")
    if actual.summary is None or golden.summary is None:
        return None
    if actual.summary.digest == golden.summary.digest or not golden.size:
        return IDENTICAL
    if actual.summary.sketch is None or golden.summary.sketch is None:
        return Difference(math.inf, mismatch="bits")
    difference = between(actual.summary, golden.summary, golden)
    if ours is not None and theirs is not None and not difference.mismatch:
        difference = _refine(difference, ours, theirs, golden)
    if golden.dtype not in FLOATS and not difference.error:
        return replace(difference, error=EPS32)  # integers too large for a float64 to tell apart
    return difference


def exactly(ours: Array, theirs: Array, form: Value) -> Difference:
    """From every element of both, as flat float64."""
    finite = np.isfinite(theirs)
    if np.array_equal(ours, theirs, equal_nan=True):
        return IDENTICAL
    if not np.array_equal(np.where(np.isfinite(ours), 0, ours), np.where(finite, 0, theirs), equal_nan=True):
        return Difference(math.inf, mismatch="non-finite")
    masked = is_mask(theirs) & (form.dtype in FLOATS)
    rough = Difference(scale=norm(theirs[finite & ~masked]) or norm(ours[finite & ~masked]) or 1.0)
    if masked.any():
        size = norm(theirs[masked])
        rough = replace(rough, mask_error=norm(ours[masked] - theirs[masked]) / size, mask_scale=size)
    return _refine(rough, ours, theirs, form)


def between(actual: Summary, golden: Summary, form: Value) -> Difference:
    """The estimate from two fingerprints."""
    assert actual.sketch is not None and golden.sketch is not None
    # Below the smallest normal number, rounding is absolute and devices may flush to zero.
    floor = FLOATS[form.dtype].tiny * math.sqrt(form.size) if form.dtype in FLOATS else 1.0
    if form.dtype in ("float32", "complex64", "bfloat16"):
        floor /= FLOATS[form.dtype].eps
    scale = max(golden.norm or actual.norm, floor, 1e-300)
    if not same_holes(actual, golden):
        return Difference(math.inf, scale=scale, mismatch="non-finite")
    delta = actual.sketch.astype(np.float64) - golden.sketch
    ours = actual.masked
    theirs = golden.masked
    if ours and theirs and _may_agree(ours.positions, theirs.positions):
        distance = spread(delta)
        mask_error = spread(ours.sketch - theirs.sketch) / theirs.norm
        return Difference(max(distance / scale, mask_error), distance, scale, mask_error, theirs.norm)
    if ours and theirs and spread(ours.sketch - theirs.sketch) < 1e-12 * theirs.norm:
        # The masks agree, and are so large that they have swallowed the ordinary elements that joined them.
        return Difference(min(spread(delta) / scale, 1e300), spread(delta), scale, 0.0, theirs.norm)
    # Masks in different places are just values: a lost mask is a large error, and an
    # element that rounding moved across the threshold is a small one.
    if ours:
        delta = delta + ours.sketch
    if theirs:
        delta = delta - theirs.sketch
        scale = max(math.hypot(golden.norm, theirs.norm), floor)
    distance = spread(delta)
    return Difference(min(distance / scale, 1e300), distance, scale)


def _may_agree(ours: str, theirs: str) -> bool:
    """A summary from a device has no hash of positions."""
    return ours == theirs or not (ours and theirs)


def same_holes(actual: Summary, golden: Summary) -> bool:
    """Whether NaN and infinity are in the same places."""
    ours = actual.nonfinite
    theirs = golden.nonfinite
    if ours is None or theirs is None or (ours.positions and theirs.positions):
        return ours == theirs
    if ours[:3] != theirs[:3] or actual.holes is None or golden.holes is None:
        return ours[:3] == theirs[:3]
    return spread(actual.holes - golden.holes) < 0.05 + 64 * EPS32 * spread(
        golden.holes
    )  # one moved is about 1


def _pairs(ours: Array, theirs: Array) -> Iterator[tuple[Array, Array]]:
    """Float64 chunks of the elements that are finite on both sides."""
    for start in range(0, ours.size, _CHUNK):
        a, g = (side[start : start + _CHUNK].astype(np.float64) for side in (ours, theirs))
        finite = np.isfinite(a) & np.isfinite(g)
        yield a[finite], g[finite]


def _refine(rough: Difference, ours: Array, theirs: Array, form: Value) -> Difference:
    eps, tiny = FLOATS.get(form.dtype, (0.0, 1.0))
    scale = rough.scale
    typical = rough.scale / math.sqrt(theirs.size)
    dot = aa = gg = distance = max_abs = max_rel = ulp = peak = 0.0
    count = near = nearby = 0
    with np.errstate(all="ignore"):
        for a, g in _pairs(ours, theirs):
            gap = np.abs(a - g)
            size = np.abs(g)
            relative = np.where(gap == 0, 0.0, gap / np.maximum(size, tiny))
            step = eps * np.exp2(np.floor(np.log2(np.maximum(size, tiny)))) if eps else 1.0
            count = count + g.size
            near = near + (relative < 1e-3).sum()
            nearby = nearby + (relative < 5e-3).sum()
            max_abs = gap.max(initial=max_abs)
            max_rel = relative.max(initial=max_rel)
            ulp = (gap / step).max(initial=ulp)
            peak = (gap / (size + typical)).max(initial=peak)
            if rough.mask_scale != math.inf:
                body = ~is_mask(g)
                a = a[body]
                g = g[body]
                gap = gap[body]
            a = a / scale
            g = g / scale
            distance = math.hypot(distance, norm(gap))
            dot = dot + np.einsum("i,i", a, g)
            aa = aa + np.einsum("i,i", a, a)
            gg = gg + np.einsum("i,i", g, g)
        cosine = float(np.nan_to_num(dot / math.sqrt(aa * gg))) if aa and gg else float(aa == gg)
    shares = (float(near / count), float(nearby / count)) if count else (1.0, 1.0)
    elements = Elementwise(min(cosine, 1.0), distance, float(max_abs), float(max_rel), float(ulp), *shares)
    error = min(max(distance / scale, rough.mask_error), 1e300)
    return replace(rough, error=error, distance=distance, peak=float(peak), elements=elements)


def allclose_ratio(ours: Array, theirs: Array, rtol: float, atol: float) -> float:
    """The worst element's error as a multiple of ``atol + rtol * |golden|``."""
    worst = 0.0
    with np.errstate(all="ignore"):
        for a, g in _pairs(ours, theirs):
            gap = np.abs(a - g)
            worst = np.where(gap == 0, 0.0, gap / (atol + rtol * np.abs(g))).max(initial=worst)
    return float(worst)


def distance(array: Array, golden: Value) -> float:
    """The relative error of a flat float64 array against a stored fingerprint."""
    if golden.summary is None or golden.summary.sketch is None:
        return math.inf
    if golden.dtype == "float16":
        array = np.where(np.abs(array) >= 65520, np.copysign(np.inf, array), array)
    return between(summarise(array, golden.dtype), golden.summary, golden).error
