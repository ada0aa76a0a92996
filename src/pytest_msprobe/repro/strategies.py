"""Hypothesis strategies for samples that are smaller than a given one, or near it."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace

import numpy as np
from hypothesis import assume
from hypothesis import strategies as st

from pytest_msprobe.repro.sample import Arrangement, Sample
from pytest_msprobe.trace.fingerprint import is_mask
from pytest_msprobe.trace.records import Array

_FAR = 1 << 40  # Hypothesis favours numbers near 0; this far out it has no favourites
_TILE_EDGES = tuple(2**power + step for power in range(2, 9) for step in (-1, 0, 1))
_ROOM = 1 << 18  # elements that a nearby sample may always have

_PLAIN: tuple[Callable[[Array], Array], ...] = (
    np.ones_like,
    lambda x: (np.arange(x.size) % 7 + 1.0).reshape(x.shape),
    np.round,
    lambda x: np.round(x, 1),
    lambda x: x,
)

Axis = tuple[str, int]


def _ties(sample: Sample, by_position: bool) -> dict[Hashable, list[Axis]]:
    """Axes of one size change together, since the op most likely needs them to agree."""
    ties: dict[Hashable, list[Axis]] = {}
    batch = next((array.shape[:1] for array in sample.values.values()), ())
    if sample.freedom == "values":
        return ties
    for slot, array in sample.values.items():
        for axis, size in enumerate(array.shape):
            if size and not (sample.freedom == "batch" and (axis or (size,) != batch)):
                ties.setdefault((size, axis - array.ndim) if by_position else size, []).append((slot, axis))
    return ties


def _size(sample: Sample, axes: list[Axis]) -> int:
    slot, axis = axes[0]
    return int(sample.values[slot].shape[axis])


def _cut(sample: Sample, picks: Mapping[Axis, range]) -> Sample:
    """Keep a range of each axis, wrapping around at its end. Sizes and indices among the arguments follow."""
    values = dict(sample.values)
    resized = {}
    for (slot, axis), pick in picks.items():
        resized[sample.values[slot].shape[axis]] = len(pick)
        values[slot] = np.take(values[slot], np.arange(pick.start, pick.stop), axis, mode="wrap")
    for slot, array in values.items():
        if array.dtype.name in ("int64", "int32") and array.size:
            top = sample.values[slot].max()
            own = sample.values[slot].shape
            bounds = [new for old, new in resized.items() if old > top and old not in own]
            bounds = bounds or [new for old, new in resized.items() if old > top]
            values[slot] = np.where(array < 0, array, array % min(bounds)) if bounds else array
    sizes = {slot: resized.get(size, size) for slot, size in sample.sizes.items()}
    return replace(sample, values=values, sizes=sizes)


def _changed(array: Array, change: Callable[[Array], Array]) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(change(array.astype(np.result_type(array.dtype, np.float64)))).astype(array.dtype)


def _floats(sample: Sample) -> list[str]:
    return [slot for slot, array in sample.values.items() if array.dtype.kind not in "biu"]


@st.composite
def smaller(draw: st.DrawFn, sample: Sample, by_position: bool) -> tuple[Sample, int]:
    """With how far it is from plain. Most draws change nothing, so that there is a failure to start from."""
    ties = _ties(sample, by_position)
    odds = 4 * (2 * len(ties) + 2 * len(sample.values))

    def up_to(top: int) -> int:
        return min(draw(st.integers(_FAR, _FAR + odds * (top + 1))) - _FAR, top)

    picks: dict[Axis, range] = {}
    for axes in ties.values():
        top = _size(sample, axes) - 1
        count, end = up_to(top) + 1, up_to(top) + 1  # the end settles on the element that matters
        picks |= dict.fromkeys(axes, range(max(end - count, 0), end))
    cut = _cut(sample, picks)
    levels = {slot: up_to(len(_PLAIN) - 1) for slot in _floats(sample)}
    values = cut.values | {slot: _changed(cut.values[slot], _PLAIN[level]) for slot, level in levels.items()}
    dense = {slot: Arrangement.dense(array.ndim) for slot, array in values.items()}
    odd = {
        slot: arrangement
        for slot, arrangement in sample.arrangements.items()
        if arrangement != dense[slot] and (sample.freedom != "any" or up_to(1))
    }
    return replace(cut, values=values, arrangements=dense | odd), sum(levels.values()) + len(odd)


@st.composite
def _arrangements(draw: st.DrawFn, own: Arrangement) -> Arrangement:
    if draw(st.integers(0, 2)) == 0:
        return own
    order = tuple(draw(st.permutations(range(len(own.order)))))
    gaps = draw(st.frozensets(st.sampled_from(order), max_size=1)) if order else frozenset()
    return Arrangement(order, gaps, offset=draw(st.sampled_from((0, 0, 1, 5))))


def _like(random: np.random.Generator, scale: float) -> Callable[[Array], Array]:
    """Fresh values that keep the example's signs and its masks, which may be what the op requires."""

    def change(x: Array) -> Array:
        special = ~np.isfinite(x) | is_mask(x.real)
        size = math.sqrt(np.mean(np.abs(x[~special]) ** 2)) if not special.all() else 0.0
        fresh = scale * (size or 1.0) * random.standard_normal(x.shape)
        fresh = fresh if (x.real < 0).any() else np.abs(fresh)
        return np.where(
            special, x, fresh + (1j * size * random.standard_normal(x.shape) if x.dtype.kind == "c" else 0)
        )

    return change


@st.composite
def nearby(draw: st.DrawFn, sample: Sample) -> Sample:
    picks: dict[Axis, range] = {}
    for axes in _ties(sample, draw(st.booleans())).values():
        size = _size(sample, axes)
        count = draw(st.just(size) | st.integers(1, 2 * size + 1) | st.sampled_from(_TILE_EDGES))
        picks |= dict.fromkeys(axes, range(count))
    elements = sum(
        math.prod([len(picks.get((slot, axis), range(size))) for axis, size in enumerate(array.shape)])
        for slot, array in sample.values.items()
    )
    assume(elements <= max(4 * sample.elements, _ROOM))
    cut = _cut(sample, picks)
    random = np.random.default_rng(draw(st.integers(0, 255)))
    changes = [_PLAIN[-1], *(_like(random, scale) for scale in (1.0, 1 / 64, 8.0)), _PLAIN[2]]
    values = {}
    for slot in _floats(sample):  # repeated values would make every grown matrix singular
        grown = any(np.greater(cut.values[slot].shape, sample.values[slot].shape))
        fresh = _changed(cut.values[slot], _like(random, 1.0)) if grown else cut.values[slot]
        values[slot] = _changed(fresh, draw(st.sampled_from(changes)))
    arrangements = {
        slot: own if sample.freedom != "any" else draw(_arrangements(own))
        for slot, own in sample.arrangements.items()
    }
    return replace(cut, values=cut.values | values, arrangements=arrangements)
