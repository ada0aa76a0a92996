"""Compute the figures of msprobe's accuracy standards. The numbers here are msprobe's, unless they say not.

The binary standard is not here, since it is the same as a rule's ``exact``. Arrays are flat float64, with NaN
and infinity in the same places.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pytest_msprobe.trace.dtypes import EPS32, FLOATS
from pytest_msprobe.trace.records import Array


class Figure(NamedTuple):
    """One measurement that a standard asks for, with its limit."""

    metric: str
    value: float
    limit: float
    passed: bool


class _Thresholds(NamedTuple):
    """msprobe's thresholds for one dtype."""

    rtol: float  # of the absolute standard
    small: float  # A reference below this is judged by its absolute error.
    atol: float  # of the absolute standard, for such small values
    ratio_atol: float  # the same for the benchmark standard
    ratio_floor: float  # The benchmark standard takes the baseline's error to be at least this.


_THRESHOLDS = {
    "float16": _Thresholds(
        rtol=2.0**-10, small=2.0**-10, atol=2.0**-16, ratio_atol=1e-16, ratio_floor=2.0**-11
    ),
    "bfloat16": _Thresholds(rtol=2.0**-8, small=2.0**-10, atol=1e-16, ratio_atol=1e-16, ratio_floor=2.0**-8),
    "float32": _Thresholds(
        rtol=2.0**-20, small=2.0**-20, atol=2.0**-30, ratio_atol=2.0**-30, ratio_floor=2.0**-14
    ),
}
_LARGEST_ERROR = "largest relative error"
_BALANCE = "error balance"
# This one is ours. The signs of n errors are out of balance by about 1/sqrt(n) by chance, and the baseline's
# may happen to cancel. Its imbalance counts as at least this many times that, which makes the limit 3 sigma.
_CHANCE_IMBALANCE = 1.5


def compute_standard_figures(
    standard: str, ours: Array, exact: Array, baseline: Array, dtype: str
) -> Iterator[Figure]:
    """Yield the figures of a standard. ``baseline`` is a correct kernel's answer in our dtype."""
    finite = np.isfinite(exact)
    ours = ours[finite]
    exact = exact[finite]
    if dtype not in FLOATS or not finite.any():
        yield _none_allowed("share of elements that differ", ours != exact)
        return
    baseline = baseline[finite]
    baseline = np.where(np.isfinite(baseline), baseline, exact)
    thresholds = _THRESHOLDS.get(dtype, _THRESHOLDS["float32"])
    if standard == "absolute":
        yield from _tolerance_figures(ours, exact, thresholds)
    elif standard == "thousandths":
        yield _share_off_by_thousandth(ours, exact, dtype)
    elif standard == "ulp":
        yield _ulp_error_figures(ours, exact, baseline, dtype)
    else:
        yield from _baseline_ratio_figures(ours, exact, baseline, thresholds)


def _none_allowed(metric: str, wrong: Array) -> Figure:
    return Figure(metric, float(wrong.sum() / max(wrong.size, 1)), 0.0, not wrong.any())


def _tolerance_figures(ours: Array, exact: Array, thresholds: _Thresholds) -> Iterator[Figure]:
    """Every element must be within a relative tolerance, or within an absolute one if it is small."""
    errors = np.abs(ours - exact)
    sizes = np.abs(exact)
    small = sizes < thresholds.small
    yield _none_allowed("share of values beyond rtol", ~small & (errors > thresholds.rtol * sizes))
    yield _none_allowed("share of small values beyond atol", small & (errors > thresholds.atol))


def _share_off_by_thousandth(ours: Array, exact: Array, dtype: str) -> Figure:
    """Fewer than a thousandth of the elements may be off by a thousandth."""
    share = float(np.mean(np.abs(ours - exact) >= 1e-3 * np.maximum(np.abs(exact), FLOATS[dtype].tiny)))
    return Figure("share of elements off by a thousandth", share, 1e-3, share < 1e-3)


def _ulp_error_figures(ours: Array, exact: Array, baseline: Array, dtype: str) -> Figure:
    """Few elements may be off by many units in the last place, or no more than the baseline's are."""
    eps, tiny = FLOATS[dtype]
    is_half = eps > EPS32
    ulp = eps * np.exp2(np.floor(np.log2(np.maximum(np.abs(exact), tiny))))
    most_ulps = 1 if is_half else 32
    most_share = 0.001 if is_half else 0.05
    errors = np.abs(ours - exact)
    share = float(np.mean(errors > most_ulps * ulp))
    baseline_share = float(np.mean(np.abs(baseline - exact) > most_ulps * ulp))
    # A kernel that is just as good as the baseline passes. msprobe asks it to be better.
    passed = share < most_share or share <= baseline_share
    if not passed and not is_half:
        passed = float(np.mean(errors / ulp)) < 64
    return Figure(f"share of elements beyond {most_ulps} ULP", share, max(most_share, baseline_share), passed)


def _baseline_ratio_figures(
    ours: Array, exact: Array, baseline: Array, thresholds: _Thresholds
) -> Iterator[Figure]:
    """Yield five errors as ratios to the baseline's. The largest error's ratio may be 10, the others 2."""
    of_baseline = _benchmark_errors(baseline, exact, thresholds)
    for metric, error in _benchmark_errors(ours, exact, thresholds).items():
        by_chance = _CHANCE_IMBALANCE / np.sqrt(ours.size) if metric == _BALANCE else 0.0
        ratio = error / max(of_baseline[metric], thresholds.ratio_floor, by_chance)
        limit = 10 if metric == _LARGEST_ERROR else 2
        yield Figure(f"ratio to the baseline's {metric}", ratio, limit, ratio <= limit)


def _benchmark_errors(answer: Array, exact: Array, thresholds: _Thresholds) -> dict[str, float]:
    """Return the five measures of the benchmark standard for one answer, by their names."""
    errors = answer - exact
    small = np.abs(exact) < thresholds.small
    relative = np.abs(errors[~small] / exact[~small])
    count = max(relative.size, 1)
    wrong_small_values = np.sum(np.abs(errors[small]) > thresholds.ratio_atol)
    return {
        "error rate on small values": float(wrong_small_values / max(small.sum(), 1)),
        "RMSE": float(np.sqrt(np.sum(errors[~small] ** 2) / count)),
        _LARGEST_ERROR: float(relative.max(initial=0.0)),
        "mean relative error": float(relative.sum() / count),
        _BALANCE: float(abs(np.sign(errors).mean())),
    }
