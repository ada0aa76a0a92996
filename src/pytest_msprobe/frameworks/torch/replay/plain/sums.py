"""Kernels that add up terms in a half type: scatters, convolutions, pools and losses."""

from __future__ import annotations

import math

import numpy as np
import torch

from pytest_msprobe.frameworks.torch import host
from pytest_msprobe.frameworks.torch.replay.plain.call import (
    PARTS,
    Errors,
    KernelCall,
    in_parts,
    running_error,
    short_of_stalling,
)
from pytest_msprobe.trace.records import Array

_LONGEST_PRODUCT = 1024
_THREADED = 32768  # from this many elements on, torch shares a sum out among threads


def sum_of_all(call: KernelCall) -> Errors:
    """Each thread rounds its share to the half type."""
    x = call.given["self"]
    exact = call.exact["result"]
    if not call.is_half or exact.size != 1 or x.size < _THREADED:
        return {}
    shares = np.array([part.sum() for part in np.array_split(x.reshape(-1), torch.get_num_threads())])
    error = np.full(exact.shape, (call.kept(shares) - shares).sum())
    return {"result": error / x.size if call.step.name == "mean" else error}


def _sum_in_blocks(call: KernelCall, terms: Array) -> Array:
    terms = call.kept(terms)
    while terms.size > 1:
        blocks = np.pad(terms, (0, -terms.size % PARTS)).reshape(-1, PARTS).T
        terms = blocks.sum(0) + running_error(blocks, call.dtype)
    return np.asarray(terms.sum())


def product(call: KernelCall) -> Errors:
    """The factors are multiplied one by one in the half type."""
    x = call.given["self"]
    axis = call.given.get("dim")
    exact = call.exact["result"]
    if not call.is_half or not x.ndim or x.size > _LONGEST_PRODUCT * max(exact.size, 1):
        return {}
    rough = np.ones(())
    for factors in x.reshape(-1) if axis is None else np.moveaxis(x, axis, 0):
        rough = call.kept(rough * factors)
    return {"result": rough.reshape(exact.shape) - exact}


def mean_loss(call: KernelCall) -> Errors:
    """The losses of the rows are summed in blocks in the half type, and then divided."""
    if not call.is_half or not call.given["reduction"] or call.given["self"].ndim < 2:
        return {}
    losses = call.with_arguments(reduction=0)["result.0"].reshape(-1)
    rough = _sum_in_blocks(call, losses)
    weight = call.kept(call.exact["result.1"])
    if call.given["weight"] is not None:
        targets = call.given["target"].reshape(-1)
        weight = _sum_in_blocks(call, call.given["weight"][targets[targets != call.given["ignore_index"]]])
    if call.given["reduction"] == 1:
        rough = rough / weight
    return {
        "result.0": np.asarray(rough - call.exact["result.0"]),
        "result.1": np.asarray(weight - call.exact["result.1"]),
    }


def ctc_loss(call: KernelCall) -> Errors:
    """Its log-probabilities are running sums over time, and each keeps the rounding of all before it."""
    paths = np.nan_to_num(call.exact["result.1"], posinf=0.0, neginf=0.0)
    return {"result.1": np.cumsum(call.kept(paths) - paths, 1)}


def average_pool(call: KernelCall) -> Errors:
    """In three dimensions, the adaptive pool sums in the half type."""
    labels = call.random.integers(PARTS, size=call.given["self"].shape)
    return in_parts(call, "self", labels, ("result",)) if call.is_half else {}


def _scattered(call: KernelCall, start: Array, places: Array, terms: Array) -> Errors:
    """Terms that are added one at a time, as a loop or atomic adds do, to places of a flat array."""
    touched, positions = np.unique(places.reshape(-1), return_inverse=True)
    exact = start.reshape(-1)[touched]
    rough = start.reshape(-1)[touched].astype(call.dtype)
    terms = np.broadcast_to(terms, places.shape).reshape(-1)
    np.add.at(exact, positions, terms)
    np.add.at(rough, positions, terms.astype(call.dtype))
    error = np.zeros(start.size)
    squares = np.bincount(positions, terms * terms) + start.reshape(-1)[touched] ** 2
    error[touched] = short_of_stalling(rough.astype(np.float64) - exact, exact, squares)
    return dict.fromkeys(call.written, error.reshape(start.shape))


def embedding_backward(call: KernelCall) -> Errors:
    given = call.given
    exact = call.exact["result"]
    ids = given["indices"].reshape(-1)
    width = exact.shape[1]
    grad = given["grad_output"].reshape(-1, width) * (ids != given["padding_idx"])[:, None]
    if given["scale_grad_by_freq"]:
        grad = grad / np.bincount(ids)[ids, None]
    return _scattered(call, np.zeros(exact.shape), ids[:, None] * width + np.arange(width), grad)


def indexed_add(call: KernelCall) -> Errors:
    given = call.given
    name = call.step.name
    start = given["self"]
    if not start.ndim or start.dtype.kind != "f" or given.get("accumulate") is False:
        return {}
    places = np.arange(start.size).reshape(start.shape)
    if "index_put" in name:
        index = tuple(slice(None) if part is None else host.read(part) for part in given["indices"])
        return _scattered(call, start, places[index], given["values"])
    if "index_add" in name:
        picked = places.take(given["index"].reshape(-1), given["dim"])
        return _scattered(call, start, picked, (given["alpha"] * given["source"]).reshape(picked.shape))
    index = given["index"]
    axis = given["dim"] % start.ndim
    if index.ndim != start.ndim:
        return {}
    corner = tuple(slice(size) for size in index.shape)
    picked = np.take_along_axis(places[(*corner[:axis], slice(None), *corner[axis + 1 :])], index, axis)
    return _scattered(call, start, picked, given["src"][corner])


def _taps(weight: Array) -> Array:
    return np.arange(math.prod(weight.shape[2:])).reshape(weight.shape[2:]) % (4 * PARTS)


def convolution(call: KernelCall) -> Errors:
    """A transposed convolution adds up the taps of its filter one by one."""
    if not call.is_half or not call.given["transposed"]:
        return {}
    exact = call.with_arguments(bias=None)["result"]
    total = np.zeros_like(exact)
    weight = call.given["weight"]
    taps = _taps(call.given["weight"])
    for tap in np.unique(taps):
        part = call.with_arguments(weight=np.where(taps == tap, weight, 0.0), bias=None)["result"]
        total = call.kept(total + call.kept(part))
    return {"result": total - exact}


def convolution_backward(call: KernelCall) -> Errors:
    """The input's gradient is added up tap by tap, and the weight's sample by sample."""
    if not call.is_half:
        return {}
    grad = call.given["grad_output"]
    samples = (np.arange(len(grad)) % PARTS).reshape(-1, *[1] * (grad.ndim - 1))
    by_tap = in_parts(call, "weight", _taps(call.given["weight"]), ("result.0",))
    return by_tap | in_parts(call, "grad_output", samples, ("result.1", "result.2"))


def spreading(call: KernelCall) -> Errors:
    """The gradient of a pool, a padding or a resampling adds several terms into each element."""
    if not call.is_half:
        return {}
    name = next(iter(call.given))
    labels = call.random.integers(PARTS, size=call.given[name].shape)
    return in_parts(call, name, labels, ("result", "result.0"))
