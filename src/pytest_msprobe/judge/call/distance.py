"""The distance between an output and its reference, and the limits that need no further run."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from pytest_msprobe.trace.dtypes import EPS32, FLOATS, eps_of
from pytest_msprobe.trace.fingerprint import MASK_BELOW, flatten, is_mask, norm
from pytest_msprobe.trace.records import Array, numpy_dtype

# A sound kernel can be this many times as far off as another. Rounding twice more gives 1.7, and keeping
# two bits less gives 4.
HALF_SLACK = 2.5
SLACK = 4.0  # the same for arithmetic in float32, whose error also goes with the order of its sums
# The gradients of real attention have elements that are over 1,500 epsilons off, where its terms cancel.
TAIL = 8192.0
SHORT_TAIL = 512.0
_CHUNK = 1 << 15  # small enough to stay in the processor's cache
MISROUNDED = 1 / 32  # so few elements, one unit off each, cannot add up to a wrong scale or offset


@dataclass(frozen=True)
class AllowedRounding:
    """What any sound kernel may do to one output, besides rounding it correctly."""

    dtype: str
    eps: float  # of the coarsest type that it is rounded to
    terms: float  # the length of the sum behind each element
    declared: float = 0.0  # a further error that the user has asked for, as with TF32
    tail: float = TAIL  # in epsilons of its arithmetic: how far off one element can be

    @property
    def is_half(self) -> bool:
        """Whether it is rounded to a coarser type than the float32 that kernels compute in."""
        return self.eps > EPS32

    @property
    def of_arithmetic(self) -> float:
        """The relative L2 error of the kernel's own arithmetic, which is float32 for half types too."""
        return min(self.eps, EPS32) * (17 + math.sqrt(self.terms)) + self.declared

    @property
    def of_element(self) -> float:
        """As a share of the element's own size plus the typical size.

        The error of arithmetic has a long tail, since it goes with the terms of a sum and not its result.
        """
        return 4 * self.eps + 8 * self.declared + self.tail * min(self.eps, EPS32)

    @property
    def of_jump(self) -> float:
        """In the same units: a sound answer that is this far off has crossed a step of the function."""
        return 32 * self.eps + 64 * self.declared + 65536 * min(self.eps, EPS32)

    def limit(self, error: float) -> float:
        """The limit to report for an output whose ``error`` is that of the correctly rounded result."""
        return max(HALF_SLACK * error if self.is_half else 0.0, self.of_arithmetic)

    def rounded(self, exact: Array) -> Array:
        """The correctly rounded result, as float64."""
        if self.eps > eps_of(self.dtype):
            mantissa, exponent = np.frexp(exact)
            steps = 2 / self.eps
            coarse: Array = np.ldexp(np.round(mantissa * steps) / steps, exponent)
            return coarse
        real = {"complex64": "float32", "complex128": "float64"}.get(self.dtype, self.dtype)
        return exact.astype(numpy_dtype(real)).astype(np.float64)

    def scale(self, size: float, count: int) -> float:
        """Below the smallest normal number, rounding is absolute and devices may flush to zero."""
        eps, tiny = FLOATS[self.dtype]
        flushed = self.dtype in ("float32", "complex64", "bfloat16")
        return max(size, (tiny / eps if flushed else tiny) * math.sqrt(count), 1e-300)


def wide(array: Array) -> Array:
    return flatten(array).astype(np.float64, copy=False)


def gap(ours: Array, theirs: Array | float) -> Array:
    """The distance of each element, and 0 where that is not finite."""
    with np.errstate(all="ignore"):
        found: Array = np.abs(ours - theirs)
    found[~np.isfinite(found)] = 0
    return found


def within_rounding(ours: Array, exact: Array, rounding: AllowedRounding) -> float | None:
    """The relative error of an output that plainly passes; None if it needs a closer look.

    In a half type, that is an output whose elements are nearly all the correctly rounded ones.
    """
    if ours.dtype == exact.dtype and np.array_equal(ours, exact):
        return 0.0
    ours = flatten(ours)
    exact = flatten(exact)
    squares = 0.0
    size = 0.0
    misrounded = 0
    peaks = []
    of_misrounded = 0.0  # their part of the squared error
    work = np.empty(min(ours.size, _CHUNK))
    for start in range(0, ours.size, _CHUNK):
        got = ours[start : start + _CHUNK]
        want = exact[start : start + _CHUNK].astype(np.float64, copy=False)
        error = work[: want.size]
        error[:] = got
        error -= want
        part = float(np.einsum("i,i", want, want))
        off = float(np.einsum("i,i", error, error))
        if not math.isfinite(part + off) or (part >= MASK_BELOW**2 and is_mask(want).any()):
            return None
        squares = squares + off
        size = size + part
        if rounding.is_half:
            wrong = np.flatnonzero(got != want.astype(got.dtype))
            misrounded += wrong.size
            of_misrounded += float(error[wrong] @ error[wrong])
            peaks.append((np.abs(error[wrong]) - rounding.eps * np.abs(want[wrong])).max(initial=0.0))
        else:
            peaks.append(max(error.max(), -error.min()) if off else 0.0)
    scale = rounding.scale(math.sqrt(size), ours.size)
    if scale < 1e-140:
        return None
    relative = math.sqrt(squares) / scale
    typical = scale / math.sqrt(max(ours.size, 1))
    if rounding.is_half:
        beyond_last_bit = max(peaks, default=0.0) > rounding.of_arithmetic * typical
        too_many = misrounded > MISROUNDED * ours.size or of_misrounded > squares / 2
        return None if too_many or beyond_last_bit else relative
    if relative > rounding.of_arithmetic:
        return None
    for number in np.flatnonzero(np.array(peaks) > rounding.of_element * typical):
        got, want = (wide(side[number * _CHUNK : (number + 1) * _CHUNK]) for side in (ours, exact))
        if (np.abs(got - want) > rounding.of_element * (np.abs(want) + typical)).any():
            return None
    return relative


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
    limited = np.clip(exact, -top, top)
    infinite = np.copysign(np.inf, exact)
    beyond = (size > min(top * (1 + 4 * eps), np.finfo("float64").max)) & (not saturates)
    edge = (size > top * (1 - 4 * eps)) & np.isinf(ours)
    return np.where(beyond | edge, infinite, limited)
