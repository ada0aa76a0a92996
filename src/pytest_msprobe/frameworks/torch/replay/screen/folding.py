"""Fold an axis into a few weighted sums (Freivalds' check).

A product is linear in each factor, so the fold of its result is the product with one factor folded.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import numpy as np

from pytest_msprobe.frameworks.torch.replay.screen.operands import spans
from pytest_msprobe.judge.call.replay import LEAST_WEIGHT
from pytest_msprobe.trace.records import Array

SUMS = 8
SHORTEST = 2 * SUMS  # folding a shorter axis saves nothing
_TILE = 1 << 15  # BLAS multiplies this much on one thread, and so does not compete with torch's threads


@lru_cache(maxsize=32)
def weights(length: int) -> Array:
    """A ``length`` by ``SUMS`` matrix that puts each element into one sum, with a mean square weight of 1.

    Neighbours go into different sums, and the weights differ in size, so that errors do not cancel.
    """
    random = np.random.default_rng(length)
    runs = np.tile(np.arange(SUMS), (math.ceil(length / SUMS), 1))
    chosen = random.permuted(runs, axis=1).reshape(-1)[:length]
    sizes = np.sqrt(random.uniform(LEAST_WEIGHT**2, 2 - LEAST_WEIGHT**2, length))
    matrix = np.zeros((length, SUMS), np.float32)
    matrix[np.arange(length), chosen] = sizes * random.choice((-1, 1), length)
    matrix.flags.writeable = False
    return matrix


def fold(array: Array, axis: int) -> Array:
    return contract(array, axis, weights(array.shape[axis]))


def contract(array: Array, axis: int, matrix: Array) -> Array:
    """Multiply one axis by a narrow matrix. The array is read in the order of its memory."""
    order = sorted(range(array.ndim), key=lambda number: -array.strides[number])
    stored = array.transpose(order)
    place = order.index(axis)
    outer = stored.shape[:place]
    inner = stored.shape[place + 1 :]
    cube = stored.reshape(math.prod(outer), len(matrix), math.prod(inner))
    found = multiply(matrix.T, cube[:, :, 0].T).T if cube.shape[2] == 1 else multiply(matrix.T, cube)
    return found.reshape(*outer, matrix.shape[1], *inner).transpose(np.argsort(order))


def multiply(left: Array, right: Array) -> Array:
    """``left @ right``, in tiles if ``left`` has few rows."""
    length, width = right.shape[-2:]
    if length == 1:  # as in a depthwise convolution; BLAS would be called for each tiny matrix
        return np.asarray(left * right)
    if left.shape[-2] > SUMS or length * width <= _TILE:
        return np.asarray(left @ right)
    across = min(width, _TILE // 32) if right.strides[-1] < right.strides[-2] else max(32, _TILE // length)
    batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    found = np.zeros((*batch, left.shape[-2], width), np.result_type(left, right))
    for terms in spans(length, min(across, width), _TILE):
        part = np.ascontiguousarray(left[..., terms])
        for columns in spans(width, 1, across):
            found[..., columns] += part @ right[..., terms, columns]
    return found


def working_type(arrays: Iterable[Array], *, folded: bool) -> type[np.floating[Any]]:
    """Float32 is as good as exact for a half type. In a fold its noise can only make a suspect."""
    sizes = {array.itemsize for array in arrays}
    return np.float32 if min(sizes) < 4 or (folded and max(sizes) == 4) else np.float64
