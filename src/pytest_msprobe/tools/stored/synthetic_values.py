"""Values for a tensor of which only msprobe's statistics are known."""

from __future__ import annotations

import math

import numpy as np

from pytest_msprobe.trace.dtypes import FLOATS
from pytest_msprobe.trace.fingerprint import MASK_BELOW
from pytest_msprobe.trace.records import Array, Statistics, Value, numpy_dtype


def draw(value: Value, random: np.random.Generator) -> Array:
    """Within its max and min, both of which occur, and with about its mean and norm."""
    figures = (value.summary.statistics if value.summary else None) or Statistics()
    high = figures.max
    low = figures.min
    size = value.size
    kind = numpy_dtype(value.dtype)
    if value.origin == "blank" or not size:
        return np.zeros(value.shape, kind)
    if high is None or low is None or math.isnan(high) or math.isnan(low):
        flat = random.standard_normal(size) if value.dtype in FLOATS else random.integers(0, 2, size)
        return np.asarray(flat, kind).reshape(value.shape)
    masks = value.dtype in FLOATS and low <= MASK_BELOW < high and (high == 0 or low < -1e30)
    if value.dtype not in FLOATS:
        flat = _integers(min(int(high), 2**63 - 1), int(low), size, random)
    else:
        flat = (
            np.where(random.random(size) < 0.25, low, high)
            if masks
            else _floats(figures, high, low, size, random)
        )
        flat[-1] = low
        flat[0] = high
    if (masks or value.dtype == "bool") and value.shape and value.shape[-1] > 1:
        flat.reshape(-1, value.shape[-1])[:, 0] = high  # no row of a mask hides everything
    return np.asarray(flat, kind).reshape(value.shape)


def _integers(high: int, low: int, size: int, random: np.random.Generator) -> Array:
    """Among labels, -100 stands for one to ignore, and no other is negative."""
    flat = random.integers(0 if low == -100 and high >= 0 else low, high, size, endpoint=True)
    flat[-1] = low
    flat[0] = high
    return flat


def _floats(figures: Statistics, high: float, low: float, size: int, random: np.random.Generator) -> Array:
    mean = min(max(0.0, low), high)
    spread = 1.0
    if figures.mean is not None and figures.norm is not None and math.isfinite(figures.mean + figures.norm):
        mean = figures.mean
        spread = math.sqrt(max(figures.norm / size * figures.norm - mean * mean, 0))
    flat: Array = (mean + spread * random.standard_normal(size)).clip(low, high)
    return flat
