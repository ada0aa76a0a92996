"""The rounding errors of kernels that add terms in a half type: scatters, convolutions, pools and losses."""

from __future__ import annotations

import math

import numpy as np
import torch

from pytest_msprobe.frameworks.torch import host
from pytest_msprobe.frameworks.torch.replay.plain.call import (
    PARTS,
    Errors,
    KernelCall,
    clip_running_error,
    error_of_partial_sums,
    running_sum_error,
)
from pytest_msprobe.trace.records import Array

_LONGEST_PRODUCT = 1024  # A product of more factors than this gets no allowance for rounding each step.
_THREADED = 32768  # From this many elements on, torch shares a sum out among threads.
_TAP_PARTS = 4 * PARTS  # The taps of a filter are added up in at most this many parts.
_MEAN = 1  # ATen's code for reduction="mean"


def sum_of_all(call: KernelCall) -> Errors:
    """Return the error of a sum or a mean of all elements, in which each thread rounds its share."""
    x = call.arguments["self"]
    exact = call.exact["result"]
    if not call.is_half or exact.size != 1 or x.size < _THREADED:
        return {}
    shares = np.array([part.sum() for part in np.array_split(x.reshape(-1), torch.get_num_threads())])
    error = np.full(exact.shape, (call.round_to_dtype(shares) - shares).sum())
    return {"result": error / x.size if call.step.name == "mean" else error}


def _sum_in_blocks(call: KernelCall, terms: Array) -> Array:
    """Add the terms in the kernel's dtype, in blocks of ``PARTS``, and the blocks' sums likewise."""
    terms = call.round_to_dtype(terms)
    while terms.size > 1:
        blocks = np.pad(terms, (0, -terms.size % PARTS)).reshape(-1, PARTS).T
        terms = blocks.sum(0) + running_sum_error(blocks, call.dtype)
    return np.asarray(terms.sum())


def running_product_error(call: KernelCall) -> Errors:
    """Return the error of multiplying the factors one by one in the half type."""
    x = call.arguments["self"]
    axis = call.arguments.get("dim")
    exact = call.exact["result"]
    if not call.is_half or not x.ndim or x.size > _LONGEST_PRODUCT * max(exact.size, 1):
        return {}
    rough = np.ones(())
    rows = x.reshape(-1) if axis is None else np.moveaxis(x, axis, 0)
    for factors in rows:
        rough = call.round_to_dtype(rough * factors)
    return {"result": rough.reshape(exact.shape) - exact}


def mean_loss(call: KernelCall) -> Errors:
    """Return the error of summing the rows' losses in blocks in the half type, before any division."""
    if not call.is_half or not call.arguments["reduction"] or call.arguments["self"].ndim < 2:
        return {}
    losses = call.with_arguments(reduction=0)["result.0"].reshape(-1)
    rough = _sum_in_blocks(call, losses)
    weight = call.round_to_dtype(call.exact["result.1"])
    if call.arguments["weight"] is not None:
        targets = call.arguments["target"].reshape(-1)
        weight = _sum_in_blocks(
            call, call.arguments["weight"][targets[targets != call.arguments["ignore_index"]]]
        )
    if call.arguments["reduction"] == _MEAN:
        rough = rough / weight
    return {
        "result.0": np.asarray(rough - call.exact["result.0"]),
        "result.1": np.asarray(weight - call.exact["result.1"]),
    }


def ctc_loss(call: KernelCall) -> Errors:
    """Return the error of the log-probabilities, which are running sums over time.

    Each keeps the rounding of all those before it.
    """
    paths = np.nan_to_num(call.exact["result.1"], posinf=0.0, neginf=0.0)
    return {"result.1": np.cumsum(call.round_to_dtype(paths) - paths, 1)}


def average_pool(call: KernelCall) -> Errors:
    """Return the error of the three-dimensional adaptive pool, which sums in the half type."""
    labels = call.random.integers(PARTS, size=call.arguments["self"].shape)
    return error_of_partial_sums(call, "self", labels, ("result",)) if call.is_half else {}


def _error_of_scatter(call: KernelCall, start: Array, places: Array, terms: Array) -> Errors:
    """Return the error of adding terms into ``start`` one at a time, as a loop or atomic adds do.

    ``places`` holds the flat index at which each term is added.
    """
    touched, positions = np.unique(places.reshape(-1), return_inverse=True)
    exact = start.reshape(-1)[touched]
    rough = start.reshape(-1)[touched].astype(call.dtype)
    terms = np.broadcast_to(terms, places.shape).reshape(-1)
    np.add.at(exact, positions, terms)
    np.add.at(rough, positions, terms.astype(call.dtype))
    error = np.zeros(start.size)
    squares = np.bincount(positions, terms * terms) + start.reshape(-1)[touched] ** 2
    error[touched] = clip_running_error(rough.astype(np.float64) - exact, exact, squares)
    return dict.fromkeys(call.result_slots, error.reshape(start.shape))


def embedding_backward(call: KernelCall) -> Errors:
    """Return the error of adding each token's gradient to its row of the table, one at a time."""
    given = call.arguments
    exact = call.exact["result"]
    ids = given["indices"].reshape(-1)
    width = exact.shape[1]
    grad = given["grad_output"].reshape(-1, width) * (ids != given["padding_idx"])[:, None]
    if given["scale_grad_by_freq"]:
        grad = grad / np.bincount(ids)[ids, None]
    return _error_of_scatter(call, np.zeros(exact.shape), ids[:, None] * width + np.arange(width), grad)


def indexed_add(call: KernelCall) -> Errors:
    """Return the error of ``index_put``, ``index_add`` or ``scatter_add``, which add term by term."""
    given = call.arguments
    name = call.step.name
    start = given["self"]
    if not start.ndim or start.dtype.kind != "f" or given.get("accumulate") is False:
        return {}
    places = np.arange(start.size).reshape(start.shape)
    if "index_put" in name:
        index = tuple(slice(None) if part is None else host.read_as_array(part) for part in given["indices"])
        return _error_of_scatter(call, start, places[index], given["values"])
    if "index_add" in name:
        picked = places.take(given["index"].reshape(-1), given["dim"])
        return _error_of_scatter(
            call, start, picked, (given["alpha"] * given["source"]).reshape(picked.shape)
        )
    index = given["index"]
    axis = given["dim"] % start.ndim
    if index.ndim != start.ndim:
        return {}
    corner = tuple(slice(size) for size in index.shape)
    picked = np.take_along_axis(places[(*corner[:axis], slice(None), *corner[axis + 1 :])], index, axis)
    return _error_of_scatter(call, start, picked, given["src"][corner])


def _tap_labels(weight: Array) -> Array:
    """Assign each tap of a convolution's filter to one part of the sum."""
    return np.arange(math.prod(weight.shape[2:])).reshape(weight.shape[2:]) % _TAP_PARTS


def transposed_conv_error(call: KernelCall) -> Errors:
    """Return the error of a transposed convolution, which adds up the taps of its filter one by one."""
    if not call.is_half or not call.arguments["transposed"]:
        return {}
    exact = call.with_arguments(bias=None)["result"]
    total = np.zeros_like(exact)
    weight = call.arguments["weight"]
    taps = _tap_labels(call.arguments["weight"])
    for tap in np.unique(taps):
        part = call.with_arguments(weight=np.where(taps == tap, weight, 0.0), bias=None)["result"]
        total = call.round_to_dtype(total + call.round_to_dtype(part))
    return {"result": total - exact}


def convolution_backward(call: KernelCall) -> Errors:
    """Return the errors of adding the input's gradient tap by tap, and the weight's sample by sample."""
    if not call.is_half:
        return {}
    grad = call.arguments["grad_output"]
    samples = (np.arange(len(grad)) % PARTS).reshape(-1, *[1] * (grad.ndim - 1))
    by_tap = error_of_partial_sums(call, "weight", _tap_labels(call.arguments["weight"]), ("result.0",))
    return by_tap | error_of_partial_sums(call, "grad_output", samples, ("result.1", "result.2"))


def scattered_gradient(call: KernelCall) -> Errors:
    """Return the error of a pool's, a padding's or a resampling's gradient.

    Each of those adds several terms into each element, in the half type.
    """
    if not call.is_half:
        return {}
    name = next(iter(call.arguments))
    labels = call.random.integers(PARTS, size=call.arguments[name].shape)
    return error_of_partial_sums(call, name, labels, ("result", "result.0"))
