"""Whether two stored tensors of one shape hold the same numbers."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from pytest_msprobe.judge import limits
from pytest_msprobe.judge.findings import rule_on_elements
from pytest_msprobe.judge.limits import Ruling
from pytest_msprobe.judge.measure import IDENTICAL, Difference, allclose_ratio, measure
from pytest_msprobe.judge.rules import Rule
from pytest_msprobe.tools.checkpoints.contents import Tensor
from pytest_msprobe.trace.dtypes import EPS32, FLOATS, eps_of
from pytest_msprobe.trace.fingerprint import flatten, summarise
from pytest_msprobe.trace.records import Array, Value

_CHUNK = 1 << 20
_SAMPLE = 1 << 16


@dataclass(frozen=True)
class TensorComparison:
    """Two tensors of checkpoints, their difference, and the ruling on it."""

    value: Value
    golden: Value
    difference: Difference
    ruling: Ruling


def coarser(ours: Tensor, theirs: Tensor) -> str:
    return max(theirs.dtype, ours.dtype, key=eps_of)


def weigh(ours: Tensor, theirs: Tensor, rule: Rule | None) -> TensorComparison:
    """The only place where both are in memory."""
    a = flatten(ours.read())
    b = flatten(theirs.read())
    dtype = coarser(ours, theirs)
    same = _equal(a, b)
    # Digests only tell ``measure`` whether the two are equal, which is known by now.
    golden = replace(theirs.form, summary=summarise(b, theirs.dtype, "bench"))
    value = replace(ours.form, summary=golden.summary if same else summarise(a, ours.dtype, "target"))
    form = replace(golden, dtype=dtype)
    difference = measure(replace(value, dtype=dtype), form, a, b) or IDENTICAL
    if rule is None:
        ruling = _automatic(difference, value, golden, a, b)
    elif "exact" in rule.limits and ours.dtype != theirs.dtype:
        difference = Difference(math.inf, mismatch="dtype")
        ruling = Ruling(passed=False, error=math.inf, limit=0.0, rule=rule.describe())
    else:
        ruling = rule_on_elements(rule, difference, form, a, b)
    return TensorComparison(value, golden, difference, ruling)


def _equal(ours: Array, theirs: Array) -> bool:
    for start in range(0, ours.size, _CHUNK):
        a = ours[start : start + _CHUNK]
        b = theirs[start : start + _CHUNK]
        if a.dtype == b.dtype and a.tobytes() == b.tobytes():
            continue
        if a.dtype.kind in "biu":
            if not np.array_equal(a, b):
                return False
        elif not np.array_equal(a.astype(np.float64), b.astype(np.float64), equal_nan=True):
            return False
    return True


def _automatic(difference: Difference, value: Value, golden: Value, ours: Array, theirs: Array) -> Ruling:
    """Every element is held to the limit, so that one wrong among millions fails."""
    dtypes = sorted({value.dtype, golden.dtype}, key=eps_of)
    if difference.identical:
        return Ruling(passed=True, error=0.0, limit=0.0, rule="equal values")
    if len(dtypes) == 2 and dtypes[0] in FLOATS:
        source = f"a cast to {dtypes[1]}"
        rtol = sum(map(eps_of, dtypes)) / 2 + limits.external("float32")
        atol = sum(FLOATS[dtype].eps * FLOATS[dtype].tiny for dtype in dtypes) / 2
    elif 0 < eps_of(dtypes[0]) <= EPS32 and not _is_count(ours, theirs):
        source = f"the rounding of {dtypes[0]}"
        rtol = limits.external(dtypes[0])
        atol = rtol * _typical(theirs)
    else:  # a whole training step can be less than the last place of a half type
        return Ruling(
            passed=False, error=difference.error, limit=0.0, rule=f"{dtypes[0]}, which must be equal"
        )
    if difference.mismatch:
        return Ruling(passed=False, error=math.inf, limit=rtol, rule=source)
    size = golden.summary.norm if golden.summary else 0.0
    error = max(difference.distance / size, difference.error) if size else difference.error
    # A cast that flushes most of a tensor to zero is within the rounding of each element, and still loses it.
    ceiling = max(limits.ceiling(eps_of(dtypes[-1])), rtol)
    limit = min(rtol + atol * math.sqrt(theirs.size) / (size or difference.scale), ceiling)
    if error <= limit and (ratio := allclose_ratio(ours, theirs, rtol, atol)) > 1:
        return Ruling(
            passed=False, error=ratio, limit=1.0, rule=source, metric="the worst element's error, in limits"
        )
    return Ruling(passed=error <= limit, error=error, limit=limit, rule=source)


def _is_count(ours: Array, theirs: Array) -> bool:
    """torch's optimizers count their steps in a float32."""
    return ours.size == 1 and float(ours[0]).is_integer() and float(theirs[0]).is_integer()


def _typical(flat: Array) -> float:
    """The median, since one huge element must not excuse the others."""
    sample = np.abs(flat[:: flat.size // _SAMPLE | 1])
    sample = sample[np.isfinite(sample)]
    return float(np.median(sample)) if sample.size else 0.0
