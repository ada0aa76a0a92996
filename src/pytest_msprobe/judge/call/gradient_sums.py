"""Add up gradients on the host, where no kernel under test takes part."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from pytest_msprobe.trace.records import Array

_BLOCK = 1 << 16  # elements


def chain_of_adds(parts: Sequence[Array]) -> Array:
    """Return the sum of the parts from left to right, rounded after each part as autograd's is."""
    with np.errstate(all="ignore"):
        return np.asarray(reduce(np.add, parts))


def rounded_once(parts: Sequence[Array]) -> Array:
    """Return the sum of the parts in float32 or wider, rounded to their dtype at the end."""
    dtype = parts[0].dtype
    wide = np.float32 if dtype.itemsize < 4 else dtype
    with np.errstate(all="ignore"):
        return chain_of_adds([part.astype(wide, copy=False) for part in parts]).astype(dtype, copy=False)


def is_chain_of_adds(total: Array, parts: Sequence[Array]) -> bool:
    """Whether every add was correctly rounded, in which case the sum needs no further check."""
    if total.size <= _BLOCK:
        return bool(np.array_equal(total, chain_of_adds(parts)))
    # Split a large sum along the axis with the longest stride, so that each block stays in the cache.
    axis = int(np.argmax(np.where(np.array(total.shape) > 1, total.strides, -1)))
    count = min(total.shape[axis], math.ceil(total.size / _BLOCK))
    blocks = zip(*(np.array_split(array, count, axis) for array in (total, *parts)), strict=True)
    return all(is_chain_of_adds(block, rest) for block, *rest in blocks)
