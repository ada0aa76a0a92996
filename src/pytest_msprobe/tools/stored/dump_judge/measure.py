"""Measure two values by the best that both sides have: elements, a fingerprint, a checksum or statistics."""

from __future__ import annotations

import math
import zlib

import numpy as np
from msgspec.structs import replace

from pytest_msprobe.judge.measure import IDENTICAL, Difference, between, exactly
from pytest_msprobe.trace import fingerprint
from pytest_msprobe.trace.dtypes import EPS32, FLOATS, eps_of
from pytest_msprobe.trace.records import Array, Statistics, Summary, Trace, Value, numpy_dtype

_SAME_FIGURES = Difference(identical=True, rough=True)
_NON_FINITE = Difference(math.inf, mismatch="non-finite", rough=True)
_FIGURES = ("max", "min", "mean", "norm")
_HUGE = 1e8  # a positive mask
_BITS = Difference(math.inf, mismatch="bits")


class DumpMeasurer:
    """Measures the difference of two dumped values, by the best data that both have."""

    def __init__(
        self, actual: Trace, golden: Trace, *, any_dtype: bool, ported: bool, loose: bool, statistics: bool
    ) -> None:
        """``ported`` means that the frameworks differ, ``loose`` that they or the tools do, and
        ``statistics`` that nothing else counts."""
        self._actual = actual
        self._golden = golden
        self._any_dtype = any_dtype
        self._ported = ported
        self._statistics = statistics
        self._loose = loose
        self.used_statistics = False

    def elements(self, ours: Value, theirs: Value) -> tuple[Array | None, Array | None]:
        return _elements(self._actual, ours), _elements(self._golden, theirs)

    def difference(self, ours: Value, theirs: Value, *, any_shape: bool = False) -> Difference | None:
        """None if there is nothing to compare. With ``any_shape``, the order of elements is unknown too."""
        mine = ours.summary
        old = theirs.summary
        if ours.shape != theirs.shape and not (any_shape and ours.size == theirs.size):
            return Difference(math.inf, mismatch="shape")
        if mine is None or old is None:
            return None
        form = theirs
        retyped = ours.dtype != theirs.dtype
        if retyped:
            floats = (ours.dtype in FLOATS) + (theirs.dtype in FLOATS)
            if floats == 1 or not (self._any_dtype or (self._ported and not floats)):
                return Difference(math.inf, mismatch="dtype")
            form = max(ours, theirs, key=lambda value: eps_of(value.dtype))
        if 0 in ours.shape:
            return IDENTICAL
        now = mine.statistics
        then = old.statistics
        if not self._statistics and ours.shape == theirs.shape:
            plain = now and then and not (now.file or then.file or now.crc or then.crc)
            if not plain and (found := self._closely(ours, theirs, form, exact=not retyped)):
                return found
        if now is None or then is None:
            return None
        if self._loose and form.dtype.startswith("complex"):
            found = _by_magnitudes(now, then)
        else:
            found = by_statistics(now, then, form, retyped=retyped)
        if found is None:
            return None
        self.used_statistics = True
        return found

    @staticmethod
    def by_statistics(ours: Value, theirs: Value) -> Difference | None:
        now, then = (value.summary.statistics if value.summary else None for value in (ours, theirs))
        return by_statistics(now, then, theirs) if now and then else None

    def _closely(self, ours: Value, theirs: Value, form: Value, *, exact: bool) -> Difference | None:
        assert ours.summary and theirs.summary
        now, then = self.elements(ours, theirs)
        if now is not None and then is not None:
            return exactly(now.astype(np.float64), then.astype(np.float64), form)
        sketched = _sketched(ours, now, theirs.summary), _sketched(theirs, then, ours.summary)
        if sketched[0] and sketched[1]:
            if sketched[0].digest == sketched[1].digest:
                return IDENTICAL
            return between(sketched[0], sketched[1], form)
        if exact and not self._ported:
            sums = _checksum(ours, now, theirs.summary), _checksum(theirs, then, ours.summary)
            if all(sums):
                return IDENTICAL if sums[0] == sums[1] else _BITS
        return None


def _elements(trace: Trace, value: Value) -> Array | None:
    array = trace.elements(value)
    expected = value.size * (2 if value.dtype.startswith("complex") else 1)
    return array if array is not None and array.size == expected else None


def _sketched(value: Value, flat: Array | None, other: Summary) -> Summary | None:
    if value.summary and value.summary.sketch is not None:
        return value.summary
    if flat is None or other.sketch is None:
        return None
    return fingerprint.summarise(flat, value.dtype, fingerprint.digest(flat, value.dtype))


def crc(flat: Array, dtype: str) -> str:
    """What msprobe calls md5."""
    own = flat if dtype.startswith("complex") else flat.astype(numpy_dtype(dtype), copy=False)
    return f"{zlib.crc32(own.view(np.uint8).data):08x}"


def _checksum(value: Value, flat: Array | None, other: Summary) -> str:
    own = value.summary.statistics if value.summary else None
    theirs = other.statistics
    if own and own.crc:
        return (
            own.crc if theirs is None or not theirs.crc or (own.max is None) == (theirs.max is None) else ""
        )
    is_crc = theirs is not None and theirs.crc and theirs.max is not None  # and not summary_mode xor
    return crc(flat, value.dtype) if flat is not None and is_crc and value.dtype != "bfloat16" else ""


def _by_magnitudes(now: Statistics, then: Statistics) -> Difference | None:
    """For complex tensors. msprobe's extremes are of magnitudes, and ours of real and imaginary parts."""
    if now.max is None or now.min is None or then.max is None or then.min is None:
        return None
    small, large = sorted(
        max(abs(high), abs(low)) for high, low in ((now.max, now.min), (then.max, then.min))
    )
    if math.isfinite(small) != math.isfinite(large):
        return _NON_FINITE
    return Difference(1 - small / large, rough=True) if large > 1.5 * small else None


def by_statistics(
    now: Statistics, then: Statistics, form: Value, *, retyped: bool = False
) -> Difference | None:
    """The most that a figure has moved, beyond its own rounding. None if they have no figure in common."""
    both = {
        name: (new, old)
        for name in _FIGURES
        if (new := getattr(now, name)) is not None and (old := getattr(then, name)) is not None
    }
    if not both:
        return None
    if all(new == old for new, old in both.values()):
        return _SAME_FIGURES
    floating = FLOATS.get(form.dtype)
    size = form.size
    if size == 1 and "max" in both:  # msprobe gives the number itself as its norm, sign and all
        both = {"max": both["max"]}
    peak = max((abs(x) for name in ("max", "min") for x in both.get(name, ())), default=math.inf)
    overflows = not peak * size < (6e4 if form.dtype == "float16" else 1e19)  # as a sum over masks does
    for name, (new, old) in list(both.items()):
        if not (math.isfinite(new) and math.isfinite(old)):
            if str(new) != str(old) and not (overflows and name in ("mean", "norm")):
                return _NON_FINITE
            del both[name]
    masked = bool(floating) and (_is_mask(then.min) or _is_mask(then.max))
    if masked and retyped and (_is_mask(now.min) or _is_mask(now.max)):  # each dtype has its own mask
        both = {name: pair for name, pair in both.items() if name in ("max", "min") and not _is_mask(pair[1])}
    extremes = [abs(both[name][1]) for name in ("max", "min") if name in both]
    typical = abs(both["norm"][1]) / math.sqrt(size) if "norm" in both else 0.0
    typical = max(typical or max(extremes, default=1.0), floating.tiny if floating else 1.0)
    eps = max(floating.eps if floating else 0.0, EPS32 * (form.dtype != "float64"))
    error = 0.0
    for name, (new, old) in both.items():
        if name == "norm":
            # On a CPU, torch adds up the squares one by one, and so loses a digit with each tenfold size.
            moved = abs(new - old) / (typical * math.sqrt(size)) - eps - min(eps, EPS32) * (4 + size / 128)
        elif name == "mean":
            moved = (abs(new - old) - eps * abs(old)) / typical - 4 * min(eps, EPS32)
        else:  # a mask says nothing of the size of the other elements
            moved = abs(new - old) / max(abs(old), 1.0 if masked else typical)
        error = max(error, moved)
    if not both or (not error and not floating):
        return _SAME_FIGURES
    scale = (max(min(extremes, default=1.0), 1.0) if masked else typical) * math.sqrt(size)
    return replace(
        _SAME_FIGURES, error=min(error, 1e300), distance=error * scale, scale=scale, identical=False
    )


def _is_mask(extreme: float | None) -> bool:
    return extreme is not None and (extreme <= fingerprint.MASK_BELOW or extreme >= _HUGE)
