"""What torch's own CPU kernels are known to lose, beyond rounding.

Another device is measured against those kernels themselves. The CPU cannot be, so it gets these bounds.
"""

from __future__ import annotations

import math
import re
from collections.abc import Collection

import numpy as np

from pytest_msprobe.trace.dtypes import EPS32, FLOATS, eps_of
from pytest_msprobe.trace.fingerprint import norm
from pytest_msprobe.trace.records import Array, Op, Value
from pytest_msprobe.verdict import limits
from pytest_msprobe.verdict.kernel.gaps import Rounding, wide

_RESAMPLES = re.compile("interpolate|upsample|grid_sampl")
_VECTOR_NORM = re.compile(r"^(linalg_|_foreach_)?(vector_|matrix_|re)?norm$|^normalize$|^dist$")
_SPATIAL_NORM = re.compile("(batch|group|instance)_norm")
_SCATTERS = re.compile("embedding|index|getitem|gather|scatter")


def known_error(
    op: Op, forms: Collection[Value], given: Collection[Array], ours: Array, exact: Array
) -> float:
    """A relative error."""
    floats = [array for array in given if array.dtype.name in FLOATS and array.size]
    if not floats or not ours.size or ours.dtype.name not in FLOATS:
        return 0.0
    eps, largest = eps_of(ours.dtype.name), max(floats, key=np.size)
    unit = min(eps, EPS32)
    if _RESAMPLES.search(op.op):
        return _coordinates(op, [floats[0], floats[-1], ours], unit)
    if _VECTOR_NORM.search(op.op):  # one running sum, which small terms stop adding to
        return unit * largest.size / (128 * (ours.size if op.phase == "forward" else 1))

    def uncancelled(error: float) -> float:
        """The error of a sum of gradients goes with its terms, however small the sum comes out."""
        if not error or op.phase != "backward":
            return error
        size = Rounding(ours.dtype.name, eps, 1).scale(norm(np.nan_to_num(wide(exact))), exact.size)
        return error * max(1.0, norm(np.nan_to_num(wide(floats[0 if op.kernel else -1]))) / size)

    half_sums = uncancelled(limits.half_sums(op, forms, Value(ours.dtype.name, ours.shape)))
    if _SPATIAL_NORM.search(op.op) and largest.ndim > 2:  # running sums, if channels are last
        error = 2 * unit * math.sqrt(largest.size / largest.shape[1])
        if op.phase == "backward" and ours.ndim == 1:  # an error in the mean, times the sum of the gradient
            grad = wide(floats[0 if op.kernel else -1])
            error *= 1 + abs(float(grad.sum())) / (4 * norm(grad) or math.inf)
        return half_sums + (error if math.isfinite(error) else 0.0)
    if eps <= EPS32:
        return 0.0
    if op.op in ("sum", "mean") and ours.size == 1:  # each thread rounds its share to the half type
        terms = wide(largest)
        return min(2 * eps * norm(terms) / (abs(float(terms.sum())) or math.inf), 0.5)
    indices = [array for array in given if array.dtype.kind == "i" and array.size]
    if indices and _SCATTERS.search(op.op) and (op.phase == "backward" or re.search("add|put|reduce", op.op)):
        repeats = min(int(np.unique(array, return_counts=True)[1].max()) for array in indices)
        return uncancelled(min(eps * math.sqrt(repeats - 1) / 2, 0.25))
    return half_sums


def _coordinates(op: Op, arrays: list[Array], unit: float) -> float:
    """Positions are computed in float32, so one far along an axis is coarse, and may pick its neighbour."""
    nearest = "nearest" in op.op + op.kernel or any(
        "nearest" in str(value) for value in op.arguments.values()
    )
    sizes = [(min(axis), max(axis)) for axis in zip(*(array.shape[2:] for array in arrays), strict=False)]
    if nearest and (share := sum(max(_doubtful(*pair), _doubtful(*pair[::-1])) for pair in sizes)):
        return min(2 * math.sqrt(share), 0.5)
    return unit * max((size for array in arrays for size in array.shape[2:]), default=0)


def _doubtful(old: int, new: int) -> float:
    """The share of new positions for which float32 and float64 pick different old ones."""
    picks = [
        np.floor(np.multiply(np.arange(new) + shift, old / new, dtype=dtype).astype(np.float32))
        for shift in (0, 0.5)
        for dtype in (np.float32, np.float64)
    ]
    return float(np.mean((picks[0] != picks[1]) | (picks[2] != picks[3])))
