"""Norms and softmax, whose statistics and gradients are running sums."""

from __future__ import annotations

import math

import numpy as np

from pytest_msprobe.frameworks.torch import host
from pytest_msprobe.frameworks.torch.replay.plain.call import Errors, KernelCall, running_error
from pytest_msprobe.trace.records import Array

_LANES = 8  # of a vector register, each with a running sum of its own


def layer_norm_backward(call: KernelCall) -> Errors:
    """The gradients of weight and bias are summed row by row in the half type."""
    if not call.is_half:
        return {}
    given = call.given
    shape = tuple(call.given["normalized_shape"])
    grad, x = (given[name].reshape(-1, math.prod(shape)) for name in ("grad_out", "input"))
    normalised = (x - given["mean"].reshape(-1, 1)) * given["rstd"].reshape(-1, 1)
    return {
        "result.1": running_error(grad * normalised, call.dtype).reshape(shape),
        "result.2": running_error(grad, call.dtype).reshape(shape),
    }


def _by_channel(x: Array, channels: int) -> Array:
    return np.moveaxis(x.reshape(x.shape[0], channels, -1), 1, -1).reshape(-1, channels)


def batch_norm(call: KernelCall) -> Errors:
    """Mean and variance are running sums in float32, and are then kept in the dtype of the weights."""
    given = call.given
    x = call.given["input"]
    if call.dtype == np.float64 or not given.get("training", True):
        return {}
    table = _by_channel(x, x.shape[1])
    along = (1, -1, *[1] * (x.ndim - 2))
    single = np.dtype(np.float32)
    saved = host.numpy_type(call.step.own["result.1"])
    mean = table.mean(0)
    variance = table.var(0)
    rough_mean = mean + running_error(table, single) / len(table)
    squares = (table - rough_mean) ** 2

    def as_saved(values: Array | float) -> Array:
        return np.asarray(values, np.float64).astype(saved).astype(np.float64)

    total = as_saved(squares.sum(0) + running_error(squares, single))
    rough_mean = as_saved(rough_mean)
    rough_variance = as_saved(total / as_saved(len(table)))
    rstd = (variance + given["eps"]) ** -0.5
    rough_rstd = as_saved((rough_variance + given["eps"]) ** -0.5)
    weight = 1.0 if given["weight"] is None else given["weight"].reshape(along)
    scale = (weight * rough_rstd.reshape(along)).astype(single)
    rough = (x * scale).astype(single).astype(np.float64) - (rough_mean.reshape(along) * scale).astype(single)
    errors = {
        "result.0": rough - (x - mean.reshape(along)) * rstd.reshape(along) * weight,
        "result.1": rough_mean - mean,
        "result.2": rough_rstd - rstd,
    }
    momentum = as_saved(given["momentum"])
    unbiased = as_saved(total / as_saved(len(table) - 1))
    for slot, name, new in (("3", "running_mean", rough_mean), ("4", "running_var", unbiased)):
        if given.get(name) is not None and slot in call.exact:
            updated = as_saved(momentum * new) + as_saved(as_saved(1 - momentum) * given[name])
            errors[slot] = updated - call.exact[slot]
    return errors


def batch_norm_backward(call: KernelCall) -> Errors:
    given = call.given
    x = call.given["input"]
    if call.dtype != np.float32:
        return {}
    mean = given["save_mean"] if given["train"] else given["running_mean"]
    rstd = given["save_invstd"] if given["train"] else (given["running_var"] + given["eps"]) ** -0.5
    grad = _by_channel(given["grad_out"], x.shape[1])
    centred = _by_channel(x, x.shape[1]) - mean
    weight = running_error(grad * centred, call.dtype) * rstd
    bias = running_error(grad, call.dtype)
    errors = {"result.1": weight, "result.2": bias}
    if given["train"]:
        along = (1, -1, *[1] * (x.ndim - 2))
        scale = rstd * (1.0 if given["weight"] is None else given["weight"])
        normalised = (x - mean.reshape(along)) * rstd.reshape(along)
        shares = bias.reshape(along) + normalised * weight.reshape(along)
        terms = call.kept(given["grad_out"] * scale.reshape(along)) - given["grad_out"] * scale.reshape(along)
        errors["result.0"] = terms - shares * scale.reshape(along) / len(grad)
    return errors


def vector_norm(call: KernelCall) -> Errors:
    """One running sum for each lane, which small terms stop adding to."""
    x = call.given["self"]
    order = call.given["ord"]
    axes = call.given["dim"]
    if order in (0, math.inf, -math.inf) or not x.ndim or call.dtype == np.float64:
        return {}
    axes = sorted(axis % x.ndim for axis in axes or range(x.ndim))
    powers = np.moveaxis(np.abs(x) ** order, axes, range(len(axes)))
    powers = powers.reshape(math.prod(powers.shape[: len(axes)]), -1)
    lanes = _LANES if axes[-1] == x.ndim - 1 and len(powers) >= _LANES else 1
    whole = powers[: len(powers) // lanes * lanes].reshape(-1, lanes, powers.shape[1])
    share = running_error(whole, np.dtype(np.float32)).sum(0) / powers.sum(0)
    return {"result": call.exact["result"] * share.reshape(call.exact["result"].shape) / order}


def log_softmax(call: KernelCall) -> Errors:
    """The sum of the exponentials and its logarithm are kept in the kernel's dtype."""
    x = call.given["self"]
    axis = call.given["dim"]
    if not x.ndim:
        return {}
    total = np.exp(x - x.max(axis, keepdims=True)).sum(axis, keepdims=True)
    return {"result": np.broadcast_to(np.log(total) - call.kept(np.log(call.kept(total))), x.shape)}
