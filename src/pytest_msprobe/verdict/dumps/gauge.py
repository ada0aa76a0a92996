"""Measure two values by the best that both sides have: elements, a fingerprint, a checksum or statistics."""

from __future__ import annotations

import math
import zlib

import numpy as np
from msgspec.structs import replace

from pytest_msprobe.trace import fingerprint
from pytest_msprobe.trace.dtypes import EPS32, FLOATS, eps_of
from pytest_msprobe.trace.records import Array, Statistics, Summary, Trace, Value, numpy_dtype
from pytest_msprobe.verdict.measure import IDENTICAL, Difference, between, exactly

_SAME_FIGURES = Difference(identical=True, rough=True)
_BITS = Difference(math.inf, mismatch="bits")


class Gauge:
    def __init__(
        self, actual: Trace, golden: Trace, *, any_dtype: bool, ported: bool, statistics: bool
    ) -> None:
        """``ported`` means that the frameworks differ, and ``statistics`` that nothing else counts."""
        self._actual, self._golden = actual, golden
        self._any_dtype, self._ported, self._statistics = any_dtype, ported, statistics
        self.used_statistics = False

    def elements(self, ours: Value, theirs: Value) -> tuple[Array | None, Array | None]:
        return _elements(self._actual, ours), _elements(self._golden, theirs)

    def difference(self, ours: Value, theirs: Value, *, any_shape: bool = False) -> Difference | None:
        """None if there is nothing to compare. With ``any_shape``, the order of elements is unknown too."""
        mine, old = ours.summary, theirs.summary
        if ours.shape != theirs.shape and not (any_shape and ours.size == theirs.size):
            return Difference(math.inf, mismatch="shape")
        if mine is None or old is None:
            return None
        form, retyped = theirs, ours.dtype != theirs.dtype
        if retyped:
            floats = (ours.dtype in FLOATS) + (theirs.dtype in FLOATS)
            if floats == 1 or not (self._any_dtype or (self._ported and not floats)):
                return Difference(math.inf, mismatch="dtype")
            form = max(ours, theirs, key=lambda value: eps_of(value.dtype))
        if 0 in ours.shape:
            return IDENTICAL
        now, then = mine.statistics, old.statistics
        if not self._statistics and ours.shape == theirs.shape:
            plain = now and then and not (now.file or then.file or now.crc or then.crc)
            if not plain and (found := self._closely(ours, theirs, form, exact=not retyped)):
                return found
        if now is None or then is None or (found := by_statistics(now, then, form)) is None:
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
    own, theirs = value.summary.statistics if value.summary else None, other.statistics
    if own and own.crc:
        return (
            own.crc if theirs is None or not theirs.crc or (own.max is None) == (theirs.max is None) else ""
        )
    is_crc = theirs is not None and theirs.crc and theirs.max is not None  # and not summary_mode xor
    return crc(flat, value.dtype) if flat is not None and is_crc and value.dtype != "bfloat16" else ""


def by_statistics(now: Statistics, then: Statistics, form: Value) -> Difference | None:
    """The most that one of the four figures has moved, beyond its own rounding, against its own size."""
    high, low, mean, norm = then.max, then.min, then.mean, then.norm
    if high is None or low is None or now.max is None or now.min is None or form.dtype[0] == "c":
        return None
    if now.max == high and now.min == low and now.mean == mean and now.norm == norm:
        return _SAME_FIGURES
    if not math.isfinite(high - low + now.max - now.min):
        holes = [str(x) if not math.isfinite(x) else "" for x in (high, low, now.max, now.min)]
        if holes[:2] != holes[2:]:
            return Difference(math.inf, mismatch="non-finite", rough=True)
        if math.isnan(high) or all(holes):
            return _SAME_FIGURES
    floating = FLOATS.get(form.dtype)
    eps, size = (
        max(floating.eps if floating else 0.0, EPS32 * (form.dtype != "float64")),
        math.prod(form.shape),
    )
    if size == 1:  # msprobe gives the number itself as its norm, sign and all
        mean = norm = None
    # A sum over masks overflows, and so does the norm of a float16 tensor.
    usable = norm is not None and norm < 1e30 and now.norm is not None and now.norm < 1e30
    peak = max((abs(x) for x in (high, low) if abs(x) < 1e30), default=1.0)
    typical = max(norm / math.sqrt(size) if usable and norm else peak, floating.tiny if floating else 1.0)
    error = 0.0
    for old, new in ((high, now.max), (low, now.min)):
        if old != new and not (new <= fingerprint.MASK_BELOW >= old and floating):
            error = max(error, abs(new - old) / max(abs(old), typical))
    if usable and norm is not None and now.norm is not None:
        # On a CPU, torch adds up the squares one by one, and so loses a digit with each tenfold size.
        error = max(
            error,
            abs(now.norm - norm) / (typical * math.sqrt(size)) - eps - min(eps, EPS32) * (4 + size / 128),
        )
        if mean is not None and now.mean is not None and math.isfinite(now.mean - mean):
            error = max(error, (abs(now.mean - mean) - eps * abs(mean)) / typical - 4 * min(eps, EPS32))
    if not error and not floating:
        return _SAME_FIGURES
    scale = typical * math.sqrt(size)
    return replace(
        _SAME_FIGURES, error=min(error, 1e300), distance=error * scale, scale=scale, identical=False
    )
