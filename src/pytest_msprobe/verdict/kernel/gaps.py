"""The distance between an output and its reference, and the limits that need no further run."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from pytest_msprobe.trace.dtypes import EPS32, FLOATS
from pytest_msprobe.trace.fingerprint import MASK_BELOW, flatten, is_mask, norm
from pytest_msprobe.trace.records import Array

_CHUNK = 1 << 15  # small enough to stay in the processor's cache


@dataclass(frozen=True)
class Rounding:
    """What any sound kernel may do to one output."""

    dtype: str
    eps: float  # of the coarsest arithmetic behind it
    terms: float  # the length of the sum behind each element
    known: float = 0.0  # a further error that the stock kernel is known to make

    def of_norm(self, size: int) -> float:
        """Errors average out over many elements, and not over a few."""
        unit = min(self.eps, EPS32)
        return self.eps * (1 + 1 / math.sqrt(max(size, 1))) + unit * (16 + math.sqrt(self.terms)) + self.known

    @property
    def of_element(self) -> float:
        """As a share of the element's own size plus the typical size.

        Rounding has a long tail, and in float32 the norm shows any error that this limit is too wide for.
        """
        return 4 * self.eps + 16 * self.known + 8192 * min(self.eps, EPS32)

    def scale(self, size: float, count: int) -> float:
        """Below the smallest normal number, rounding is absolute and devices may flush to zero."""
        eps, tiny = FLOATS[self.dtype]
        flushed = self.dtype in ("float32", "complex64", "bfloat16")
        return max(size, (tiny / eps if flushed else tiny) * math.sqrt(count), 1e-300)


def wide(array: Array) -> Array:
    return flatten(array).astype(np.float64, copy=False)


def within_rounding(ours: Array, exact: Array, rounding: Rounding) -> float | None:
    """The relative error of an output that plainly passes; None if it needs a closer look."""
    if ours.dtype == exact.dtype and np.array_equal(ours, exact):
        return 0.0
    ours, exact = flatten(ours), flatten(exact)
    squares, size, peaks = 0.0, 0.0, []
    work = np.empty(min(ours.size, _CHUNK))
    for start in range(0, ours.size, _CHUNK):
        want = exact[start : start + _CHUNK].astype(np.float64, copy=False)
        gap = work[: want.size]
        gap[:] = ours[start : start + _CHUNK]
        gap -= want
        part, off = float(np.einsum("i,i", want, want)), float(np.einsum("i,i", gap, gap))
        if not math.isfinite(part + off) or (part >= MASK_BELOW**2 and is_mask(want).any()):
            return None
        squares, size = squares + off, size + part
        peaks.append(max(gap.max(), -gap.min()) if off else 0.0)
    scale = rounding.scale(math.sqrt(size), ours.size)
    if scale < 1e-140 or (error := math.sqrt(squares) / scale) > rounding.of_norm(ours.size):
        return None
    typical = scale / math.sqrt(max(ours.size, 1))
    for number in np.flatnonzero(np.array(peaks) > rounding.of_element * typical):
        got, want = (wide(side[number * _CHUNK : (number + 1) * _CHUNK]) for side in (ours, exact))
        if (np.abs(got - want) > rounding.of_element * (np.abs(want) + typical)).any():
            return None
    return error


def groups(exact: Array, usable: Array) -> list[Array]:
    """Mask-sized elements are judged apart if they would drown the rest.

    If not, they are the tail of a tensor of large numbers, and too few for a limit on a norm.
    """
    masked = usable & is_mask(exact)
    if masked.any() and norm(exact[masked]) <= norm(exact[usable & ~masked]):
        return [usable]
    return [group for group in (usable & ~masked, masked) if group.any()]


def same(ours: Array, theirs: Array) -> Array:
    found: Array = (ours == theirs) | ((ours != ours) & (theirs != theirs))
    return found


def overflowed(exact: Array, ours: Array, dtype: str, saturates: bool) -> Array:
    """The reference as the dtype can hold it. Right at the edge, rounding decides, and so ours does."""
    eps, tiny = FLOATS[dtype]
    top = 448.0 if dtype == "float8_e4m3fn" else 2 / tiny * (2 - eps)
    size = np.abs(exact)
    if not (size > top * (1 - 4 * eps)).any():
        return exact
    limited, infinite = np.clip(exact, -top, top), np.copysign(np.inf, exact)
    beyond = (size > min(top * (1 + 4 * eps), np.finfo("float64").max)) & (not saturates)
    edge = (size > top * (1 - 4 * eps)) & np.isinf(ours)
    return np.where(beyond | edge, infinite, limited)
