"""A trace that knows each tensor's range and its NaNs and infinities, and keeps nothing."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
from msgspec import structs

from pytest_msprobe.trace.builder import Builder
from pytest_msprobe.trace.options import Options
from pytest_msprobe.trace.records import Array, NonFinite, Summary, Value
from pytest_msprobe.trace.streaming import PassingTrace

_REMEMBERED = 1024  # MindSpore shows a tensor anew to each op that takes it


class Census(Summary, frozen=True, eq=False, gc=False):
    """``low`` and ``high`` are of the finite elements."""

    low: float = 0.0
    high: float = 0.0
    binary: bool = False  # it holds zeros and ones, and nothing else


_UNKNOWN = Census("")


def census_of(value: Value) -> Census:
    return value.summary if isinstance(value.summary, Census) else _UNKNOWN


def _extremes(flat: Array) -> tuple[float, float]:
    if not flat.size:
        return 0.0, 0.0
    if flat.dtype.name in ("float16", "bfloat16"):  # NumPy compares these slowly, and their bits are in order
        bits = flat.view(np.uint16)
        ends = [int(bits.min()), int(bits.max()), int(flat.view(np.int16).max()) & 0xFFFF]
        flat = np.array(ends, np.uint16).view(flat.dtype)
    if flat.dtype.kind not in "biu" and flat.itemsize < 4:
        flat = flat.astype(np.float32)
    return float(flat.min()), float(flat.max())


def count(flat: Array, digest: str) -> Census:
    with np.errstate(all="ignore"):
        (low, high) = _extremes(flat)
        nonfinite = None
        if not (math.isfinite(low) and math.isfinite(high)):
            wide = flat.astype(np.float32) if flat.itemsize < 4 else flat
            nan, above, below = map(np.count_nonzero, (np.isnan(wide), wide == np.inf, wide == -np.inf))
            nonfinite = NonFinite(int(nan), int(above), int(below), "")
            low, high = _extremes(wide[np.isfinite(wide)])
        binary = (low, high) == (0, 1) and bool(((flat == 0) | (flat == 1)).all())
    return Census(digest, nonfinite=nonfinite, low=low, high=high, binary=binary)


class _Lineage(PassingTrace):
    def add(self, value: Value) -> int:
        """Parents are forgotten, so a value stays "derived" only if they were all finite."""
        if value.parents and any(census_of(self.values[parent]).nonfinite for parent in value.parents):
            value = structs.replace(value, origin="op")
        return super().add(value)


class CensusBuilder(Builder):
    def __init__(self, options: Options) -> None:
        super().__init__(replace(options, store="fingerprint", tensors=(), summaries="host"), forgets=True)
        self.trace = _Lineage(options=self.trace.options)

    def learn(self, digest: str, flat: Array, dtype: str) -> Summary:
        if len(self._summaries) >= _REMEMBERED:
            self._summaries.clear()
        return self.remember(count(flat, digest))
