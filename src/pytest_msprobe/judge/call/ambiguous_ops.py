"""Handle ops with several right answers: bring both sides to a form in which all of those agree."""

from __future__ import annotations

import math
from itertools import combinations

import numpy as np

from pytest_msprobe.judge.call.distance import equal_or_nan, flat_float64
from pytest_msprobe.judge.op_traits import Trait, traits_of
from pytest_msprobe.trace.records import Array, Op


def remove_free_choices(
    op: Op, first: Array | None, ours: Array, exact: Array, discrete: bool
) -> tuple[Array, Array]:
    """Return an output and its reference with the op's free choices taken out.

    ``first`` is the op's first argument. If the op has no free choice, the very same arrays are returned.
    """
    if Trait.FREE_SIGN in traits_of(op.op) and not discrete:
        return _with_signs_aligned(op, first, ours, exact)
    if first is None or Trait.FREE_AMONG_TIES not in traits_of(op.op) or op.arguments.get("stable") is True:
        return ours, exact
    if op.phase == "backward":
        if first.shape == ours.shape and not op.kernel:
            return _summed_over_ties(first, ours, exact)
        return ours, exact
    is_unsorted = False in (op.arguments.get("sorted"), op.arguments.get("4"))  # by keyword or by position
    if Trait.TOP_K in traits_of(op.op) and is_unsorted:
        return _sorted_top_k(op, ours), _sorted_top_k(op, exact)
    if discrete and ours.dtype.kind == "i" and _picks_equals(op, first, ours, exact):
        return exact, exact
    return ours, exact


def _with_signs_aligned(op: Op, first: Array | None, ours: Array, exact: Array) -> tuple[Array, Array]:
    """Give each vector of a decomposition the sign, or the complex phase, that the reference's has.

    The vectors are the rows or the columns, whichever fits better. Eigenvalues and singular values have no
    free sign, but complex eigenvalues come in any order.
    """
    if ours.ndim < max(getattr(first, "ndim", 2), 2):
        if Trait.EIGENVALUES in traits_of(op.op) and ours.dtype.kind == "c":
            return np.sort(ours), np.sort(exact)
        return ours, exact
    got = ours.astype(np.result_type(ours.dtype, np.float64))
    overlaps = ((got.conj() * exact).sum(axis, keepdims=True) for axis in (-2, -1))
    turned = (got * np.where(overlap == 0, 1, overlap / np.abs(overlap)) for overlap in overlaps)
    return min(turned, key=lambda array: float(np.abs(array - exact).sum())), exact


def _summed_over_ties(first: Array, ours: Array, exact: Array) -> tuple[Array, Array]:
    """Sum each gradient over the equal elements of ``first``, which may share it out in any way."""
    _, tie_groups = np.unique(first.astype(np.float64).reshape(-1), return_inverse=True)
    return np.bincount(tie_groups, flat_float64(ours)), np.bincount(tie_groups, flat_float64(exact))


def _sorted_top_k(op: Op, array: Array) -> Array:
    """Sort a result of topk along its ``dim`` argument, which is the third."""
    axis = op.arguments.get("dim", op.arguments.get("2", -1))
    return np.sort(array.astype(np.float64), axis) if array.ndim else array


def _picks_equals(op: Op, first: Array, ours: Array, exact: Array) -> bool:
    """Whether two sets of indices name equal elements, along some axis or run of axes of ``first``."""
    values = first.astype(np.float64) if first.dtype.kind not in "biu" else first
    for start, stop in combinations(range(first.ndim + 1), 2):
        outer = math.prod(first.shape[:start])
        inner = math.prod(first.shape[stop:])
        if not first.size or ours.size % (outer * inner):
            continue
        table = values.reshape(outer, -1, inner)
        sides = [x.reshape(outer, -1, inner) for x in (ours, exact)]
        if any(side.min() < 0 or side.max() >= table.shape[1] for side in sides):
            continue
        if Trait.DISTINCT_INDICES in traits_of(op.op) and not np.diff(np.sort(sides[0], 1), axis=1).all():
            continue  # Our indices name one element twice.
        picked, expected = (np.take_along_axis(table, side, 1) for side in sides)
        if equal_or_nan(picked, expected).all():
            return True
    return False
