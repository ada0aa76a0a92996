"""Draw elements for a tensor of which only msprobe's statistics are known."""

from __future__ import annotations

import math

import numpy as np

from pytest_msprobe.trace.dtypes import FLOATS
from pytest_msprobe.trace.fingerprint import MASK_BELOW
from pytest_msprobe.trace.records import Array, Statistics, Value, numpy_dtype

_MASKED_SHARE = 0.25  # of the elements of a drawn mask
_IGNORED_LABEL = -100  # the default ignore_index of torch's losses


def draw_from_statistics(value: Value, random: np.random.Generator) -> Array:
    """Draw an array that has the value's max and min, and about its mean and norm."""
    statistics = (value.summary.statistics if value.summary else None) or Statistics()
    high = statistics.max
    low = statistics.min
    size = value.size
    dtype = numpy_dtype(value.dtype)
    if value.origin == "blank" or not size:
        return np.zeros(value.shape, dtype)
    if high is None or low is None or math.isnan(high) or math.isnan(low):
        anything = random.standard_normal(size) if value.dtype in FLOATS else random.integers(0, 2, size)
        return np.asarray(anything, dtype).reshape(value.shape)
    return np.asarray(_draw_between(value, statistics, high, low, random), dtype).reshape(value.shape)


def _draw_between(
    value: Value, statistics: Statistics, high: float, low: float, random: np.random.Generator
) -> Array:
    """Draw the flat elements of integers, a mask or other floats, with both extremes among them."""
    size = value.size
    is_mask = value.dtype in FLOATS and low <= MASK_BELOW < high and (high == 0 or low < -1e30)
    if value.dtype not in FLOATS:
        high = min(int(high), 2**63 - 1)
        low = int(low)
        # Among labels, only the one that is ignored is negative.
        lowest_drawn = 0 if low == _IGNORED_LABEL and high >= 0 else low
        flat: Array = random.integers(lowest_drawn, high, size, endpoint=True)
    elif is_mask:
        flat = np.where(random.random(size) < _MASKED_SHARE, low, high)
    else:
        flat = _draw_floats(statistics, high, low, size, random)
    flat[-1] = low
    flat[0] = high
    if (is_mask or value.dtype == "bool") and value.shape and value.shape[-1] > 1:
        flat.reshape(-1, value.shape[-1])[:, 0] = high  # no row of a mask hides everything
    return flat


def _draw_floats(
    statistics: Statistics, high: float, low: float, size: int, random: np.random.Generator
) -> Array:
    """Draw from the normal distribution with this mean and norm, clipped to the extremes."""
    mean = min(max(0.0, low), high)
    spread = 1.0
    if (
        statistics.mean is not None
        and statistics.norm is not None
        and math.isfinite(statistics.mean + statistics.norm)
    ):
        mean = statistics.mean
        spread = math.sqrt(max(statistics.norm / size * statistics.norm - mean * mean, 0))
    flat: Array = (mean + spread * random.standard_normal(size)).clip(low, high)
    return flat
