"""msprobe's accuracy standards, but for binary, which is ``exact``.

Arrays are flat float64, with NaN and infinity in the same places.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pytest_msprobe.trace.dtypes import EPS32, FLOATS
from pytest_msprobe.trace.records import Array


class Figure(NamedTuple):
    metric: str
    value: float
    limit: float
    passed: bool


class _Constants(NamedTuple):
    rtol: float
    small: float  # a reference below this is judged by absolute error
    atol: float
    ratio_atol: float
    ratio_floor: float


_CONSTANTS = {
    "float16": _Constants(2.0**-10, 2.0**-10, 2.0**-16, 1e-16, 2.0**-11),
    "bfloat16": _Constants(2.0**-8, 2.0**-10, 1e-16, 1e-16, 2.0**-8),
    "float32": _Constants(2.0**-20, 2.0**-20, 2.0**-30, 2.0**-30, 2.0**-14),
}


def figures(standard: str, ours: Array, exact: Array, baseline: Array, dtype: str) -> Iterator[Figure]:
    """``baseline`` is a sound answer in the same dtype as ours."""
    finite = np.isfinite(exact)
    if dtype not in FLOATS or not finite.any():
        yield _none("share of elements that differ", ours[finite] != exact[finite])
        return
    ours = ours[finite]
    exact = exact[finite]
    baseline = baseline[finite]
    baseline = np.where(np.isfinite(baseline), baseline, exact)
    (eps, tiny) = FLOATS[dtype]
    constants = _CONSTANTS.get(dtype, _CONSTANTS["float32"])
    off = np.abs(ours - exact)
    size = np.abs(exact)
    small = size < constants.small
    if standard == "absolute":
        yield _none("share of values beyond rtol", ~small & (off > constants.rtol * size))
        yield _none("share of small values beyond atol", small & (off > constants.atol))
    elif standard == "thousandths":
        share = float(np.mean(off >= 1e-3 * np.maximum(size, tiny)))
        yield Figure("share of elements off by a thousandth", share, 1e-3, share < 1e-3)
    elif standard == "ulp":
        unit = eps * np.exp2(np.floor(np.log2(np.maximum(size, tiny))))
        units, limit = (32, 0.05) if eps <= EPS32 else (1, 0.001)
        share, theirs = (float(np.mean(np.abs(side - exact) > units * unit)) for side in (ours, baseline))
        # A kernel that is just as good as the baseline passes; msprobe asks it to be better.
        passed = share < limit or share <= theirs or (eps <= EPS32 and float(np.mean(off / unit)) < 64)
        yield Figure(f"share of elements beyond {units} ULP", share, max(limit, theirs), passed)
    else:
        mine, others = (_errors(side, exact, small, constants) for side in (ours, baseline))
        for metric, error in mine.items():
            by_chance = 1.5 / np.sqrt(ours.size) if metric == "error balance" else 0.0
            ratio = error / max(others[metric], constants.ratio_floor, by_chance)
            limit = 10 if "largest" in metric else 2
            yield Figure(f"ratio to the baseline's {metric}", ratio, limit, ratio <= limit)


def _none(metric: str, wrong: Array) -> Figure:
    return Figure(metric, float(wrong.sum() / max(wrong.size, 1)), 0.0, not wrong.any())


def _errors(ours: Array, exact: Array, small: Array, constants: _Constants) -> dict[str, float]:
    off = ours - exact
    relative = np.abs(off[~small] / exact[~small])
    count = max(relative.size, 1)
    return {
        "error rate on small values": float(
            np.sum(np.abs(off[small]) > constants.ratio_atol) / max(small.sum(), 1)
        ),
        "RMSE": float(np.sqrt(np.sum(off[~small] ** 2) / count)),
        "largest relative error": float(relative.max(initial=0.0)),
        "mean relative error": float(relative.sum() / count),
        "error balance": float(abs(np.sign(off).mean())),
    }
