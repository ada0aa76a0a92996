"""Ops with more than one right answer. Both sides are brought to a form in which all of those agree."""

from __future__ import annotations

import math
from itertools import combinations

import numpy as np

from pytest_msprobe.judge.call.distance import same, wide
from pytest_msprobe.judge.op_traits import Trait, traits_of
from pytest_msprobe.trace.records import Array, Op


def canonical(op: Op, first: Array | None, ours: Array, exact: Array, discrete: bool) -> tuple[Array, Array]:
    """``first`` is the op's first argument. Returns the arrays themselves if there is nothing to choose."""
    if Trait.FREE_SIGN in traits_of(op.op) and not discrete:
        return _aligned(op, first, ours, exact)
    if first is None or Trait.FREE_AMONG_TIES not in traits_of(op.op) or op.arguments.get("stable") is True:
        return ours, exact
    if op.phase == "backward":
        return _by_value(first, ours, exact) if first.shape == ours.shape and not op.kernel else (ours, exact)
    if Trait.TOP_K in traits_of(op.op) and False in (op.arguments.get("sorted"), op.arguments.get("4")):
        return _in_any_order(op, ours), _in_any_order(op, exact)
    if discrete and ours.dtype.kind == "i" and _picks_equals(op, first, ours, exact):
        return exact, exact
    return ours, exact


def _aligned(op: Op, first: Array | None, ours: Array, exact: Array) -> tuple[Array, Array]:
    """Each row or each column may turn as a whole. Values may not, but complex ones come in any order."""
    if ours.ndim < max(getattr(first, "ndim", 2), 2):
        if Trait.EIGENVALUES in traits_of(op.op) and ours.dtype.kind == "c":
            return np.sort(ours), np.sort(exact)
        return ours, exact
    got = ours.astype(np.result_type(ours.dtype, np.float64))
    overlaps = ((got.conj() * exact).sum(axis, keepdims=True) for axis in (-2, -1))
    turned = (got * np.where(overlap == 0, 1, overlap / np.abs(overlap)) for overlap in overlaps)
    return min(turned, key=lambda array: float(np.abs(array - exact).sum())), exact


def _by_value(first: Array, ours: Array, exact: Array) -> tuple[Array, Array]:
    """Equal elements may share out their gradient in any way."""
    _, kinds = np.unique(first.astype(np.float64).reshape(-1), return_inverse=True)
    return np.bincount(kinds, wide(ours)), np.bincount(kinds, wide(exact))


def _in_any_order(op: Op, array: Array) -> Array:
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
        repeats = (
            Trait.DISTINCT_INDICES in traits_of(op.op) and not np.diff(np.sort(sides[0], 1), axis=1).all()
        )
        if not repeats and same(*(np.take_along_axis(table, side, 1) for side in sides)).all():
            return True
    return False
