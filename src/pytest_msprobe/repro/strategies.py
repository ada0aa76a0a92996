"""Hypothesis strategies for samples that are smaller than a given one, or near it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Hashable, Mapping

import numpy as np
from hypothesis import assume
from hypothesis import strategies as st

from pytest_msprobe.repro.sample import Sample, StridePattern
from pytest_msprobe.trace.fingerprint import is_mask
from pytest_msprobe.trace.records import Array

_UNBIASED_START = 1 << 40  # Hypothesis favours numbers near 0. From this far out it draws evenly.
# Sizes at and beside the powers of two from 4 to 256, where tiled kernels tend to go wrong.
_TILE_EDGES = tuple(2**power + step for power in range(2, 9) for step in (-1, 0, 1))
_ALLOWED_ELEMENTS = 1 << 18  # A nearby sample may have this many elements, however small the example is.

Axis = tuple[str, int]  # a tensor's slot, and the number of one of its axes


def _unchanged(array: Array) -> Array:
    return array


# Ways to replace a tensor's values, from the plainest to the original.
_SIMPLIFICATIONS: tuple[Callable[[Array], Array], ...] = (
    np.ones_like,
    lambda x: (np.arange(x.size) % 7 + 1.0).reshape(x.shape),
    np.round,
    lambda x: np.round(x, 1),
    _unchanged,
)


def _tied_axes(sample: Sample, by_position: bool) -> dict[Hashable, list[Axis]]:
    """Group the axes that may be resized. Those of one size change together, as the op may need that.

    With ``by_position`` they must also be equally far from their tensors' last axes.
    """
    ties: dict[Hashable, list[Axis]] = {}
    batch = next((array.shape[:1] for array in sample.values.values()), ())
    if sample.freedom == "values":
        return ties
    for slot, array in sample.values.items():
        for axis, size in enumerate(array.shape):
            is_batch_axis = axis == 0 and (size,) == batch
            if size and (sample.freedom != "batch" or is_batch_axis):
                key = (size, axis - array.ndim) if by_position else size
                ties.setdefault(key, []).append((slot, axis))
    return ties


def _tied_axes_size(sample: Sample, axes: list[Axis]) -> int:
    """Return the size that a group of tied axes has."""
    slot, axis = axes[0]
    return int(sample.values[slot].shape[axis])


def _resize_sample(sample: Sample, ranges: Mapping[Axis, range]) -> Sample:
    """Keep a range of each axis, wrapping around at its end. Adapt the sizes and indices in the arguments."""
    values = dict(sample.values)
    resized = {}  # the new size for each old one
    for (slot, axis), kept in ranges.items():
        resized[sample.values[slot].shape[axis]] = len(kept)
        values[slot] = np.take(values[slot], np.arange(kept.start, kept.stop), axis, mode="wrap")
    for slot, array in values.items():
        if array.dtype.name in ("int64", "int32") and array.size:
            # These may be indices into any resized axis that had room for them, most likely another tensor's.
            top = sample.values[slot].max()
            own = sample.values[slot].shape
            bounds = [new for old, new in resized.items() if old > top and old not in own]
            bounds = bounds or [new for old, new in resized.items() if old > top]
            values[slot] = np.where(array < 0, array, array % min(bounds)) if bounds else array
    sizes = {slot: resized.get(size, size) for slot, size in sample.sizes.items()}
    return dataclasses.replace(sample, values=values, sizes=sizes)


def _with_values_changed(array: Array, change: Callable[[Array], Array]) -> Array:
    """Apply the change in double precision, and round the result to the array's own dtype."""
    with np.errstate(all="ignore"):
        return np.asarray(change(array.astype(np.result_type(array.dtype, np.float64)))).astype(array.dtype)


def _float_slots(sample: Sample) -> list[str]:
    return [slot for slot, array in sample.values.items() if array.dtype.kind not in "biu"]


@st.composite
def smaller_samples(draw: st.DrawFn, sample: Sample, by_position: bool) -> tuple[Sample, int]:
    """Draw a smaller or plainer sample, with a number for how much of the original's detail it keeps.

    Most draws change nothing, so that Hypothesis has a failing sample to start shrinking from.
    """
    ties = _tied_axes(sample, by_position)
    odds = 4 * (2 * len(ties) + 2 * len(sample.values))

    def up_to(top: int) -> int:
        """Draw a number that is nearly always ``top``, and that shrinks towards 0."""
        return min(
            draw(st.integers(_UNBIASED_START, _UNBIASED_START + odds * (top + 1))) - _UNBIASED_START, top
        )

    ranges: dict[Axis, range] = {}
    for axes in ties.values():
        top = _tied_axes_size(sample, axes) - 1
        count = up_to(top) + 1
        end = up_to(top) + 1  # As it shrinks, the end settles on the element that shows the fault.
        ranges |= dict.fromkeys(axes, range(max(end - count, 0), end))
    resized_sample = _resize_sample(sample, ranges)
    levels = {slot: up_to(len(_SIMPLIFICATIONS) - 1) for slot in _float_slots(sample)}
    values = dict(resized_sample.values)
    for slot, level in levels.items():
        values[slot] = _with_values_changed(values[slot], _SIMPLIFICATIONS[level])
    dense = {slot: StridePattern.dense(array.ndim) for slot, array in values.items()}
    kept_layouts = {
        slot: arrangement
        for slot, arrangement in sample.arrangements.items()
        if arrangement != dense[slot] and (sample.freedom != "any" or up_to(1))
    }
    complexity = sum(levels.values()) + len(kept_layouts)
    return dataclasses.replace(resized_sample, values=values, arrangements=dense | kept_layouts), complexity


@st.composite
def _memory_layouts(draw: st.DrawFn, own: StridePattern) -> StridePattern:
    """Draw a layout: the tensor's own, or one with permuted axes and perhaps a gap and an offset."""
    if draw(st.integers(0, 2)) == 0:
        return own
    order = tuple(draw(st.permutations(range(len(own.order)))))
    gaps = draw(st.frozensets(st.sampled_from(order), max_size=1)) if order else frozenset()
    return StridePattern(order, gaps, offset=draw(st.sampled_from((0, 0, 1, 5))))


def _random_like(random: np.random.Generator, scale: float) -> Callable[[Array], Array]:
    """Return a function that draws new values of a tensor's magnitude times ``scale``.

    It keeps masks, infinities and the lack of negative numbers, since the op may require them.
    """

    def randomize_values(x: Array) -> Array:
        special = ~np.isfinite(x) | is_mask(x.real)
        size = math.sqrt(np.mean(np.abs(x[~special]) ** 2)) if not special.all() else 0.0
        fresh = scale * (size or 1.0) * random.standard_normal(x.shape)
        if not (x.real < 0).any():
            fresh = np.abs(fresh)
        imaginary = 1j * size * random.standard_normal(x.shape) if x.dtype.kind == "c" else 0
        return np.where(special, x, fresh + imaginary)

    return randomize_values


@st.composite
def nearby_samples(draw: st.DrawFn, sample: Sample) -> Sample:
    """Draw a sample like the given one, with other sizes, values and layouts as far as it allows them."""
    ranges: dict[Axis, range] = {}
    for axes in _tied_axes(sample, draw(st.booleans())).values():
        size = _tied_axes_size(sample, axes)
        count = draw(st.just(size) | st.integers(1, 2 * size + 1) | st.sampled_from(_TILE_EDGES))
        ranges |= dict.fromkeys(axes, range(count))
    elements = sum(
        math.prod([len(ranges.get((slot, axis), range(size))) for axis, size in enumerate(array.shape)])
        for slot, array in sample.values.items()
    )
    assume(elements <= max(4 * sample.elements, _ALLOWED_ELEMENTS))
    resized_sample = _resize_sample(sample, ranges)
    random = np.random.default_rng(draw(st.integers(0, 255)))
    changes: list[Callable[[Array], Array]] = [
        _unchanged,
        *(_random_like(random, scale) for scale in (1.0, 1 / 64, 8.0)),
        np.round,
    ]
    values = {}
    for slot in _float_slots(sample):
        fresh = resized_sample.values[slot]
        if any(np.greater(fresh.shape, sample.values[slot].shape)):
            # Growing has repeated its values, which would make a matrix singular.
            fresh = _with_values_changed(fresh, _random_like(random, 1.0))
        values[slot] = _with_values_changed(fresh, draw(st.sampled_from(changes)))
    arrangements = {
        slot: own if sample.freedom != "any" else draw(_memory_layouts(own))
        for slot, own in sample.arrangements.items()
    }
    return dataclasses.replace(
        resized_sample, values=resized_sample.values | values, arrangements=arrangements
    )
