"""The rounding errors of norms and softmax, whose statistics and gradients are running sums."""

from __future__ import annotations

import math

import numpy as np

from pytest_msprobe.frameworks.torch import host
from pytest_msprobe.frameworks.torch.replay.plain.call import Errors, KernelCall, running_sum_error
from pytest_msprobe.trace.records import Array

_LANES = 8  # A vector register has this many float32 lanes, each with a running sum of its own.


def layer_norm_backward(call: KernelCall) -> Errors:
    """Return the errors of summing the gradients of weight and bias row by row in the half type."""
    if not call.is_half:
        return {}
    given = call.arguments
    shape = tuple(call.arguments["normalized_shape"])
    grad, x = (given[name].reshape(-1, math.prod(shape)) for name in ("grad_out", "input"))
    normalised = (x - given["mean"].reshape(-1, 1)) * given["rstd"].reshape(-1, 1)
    return {
        "result.1": running_sum_error(grad * normalised, call.dtype).reshape(shape),
        "result.2": running_sum_error(grad, call.dtype).reshape(shape),
    }


def _by_channel(x: Array, channels: int) -> Array:
    """Return a batch as a table with one column for each channel."""
    return np.moveaxis(x.reshape(x.shape[0], channels, -1), 1, -1).reshape(-1, channels)


def batch_norm(call: KernelCall) -> Errors:
    """Return the errors that come from a batch's mean and variance.

    Both are running sums in float32, and are then kept in the dtype of the weights.
    """
    given = call.arguments
    x = call.arguments["input"]
    if call.dtype == np.float64 or not given.get("training", True):
        return {}
    table = _by_channel(x, x.shape[1])
    channel_shape = (1, -1, *[1] * (x.ndim - 2))
    float32 = np.dtype(np.float32)
    saved_dtype = host.numpy_type(call.step.own["result.1"])
    mean = table.mean(0)
    variance = table.var(0)
    rough_mean = mean + running_sum_error(table, float32) / len(table)
    squares = (table - rough_mean) ** 2

    def as_saved(values: Array | float) -> Array:
        return np.asarray(values, np.float64).astype(saved_dtype).astype(np.float64)

    total = as_saved(squares.sum(0) + running_sum_error(squares, float32))
    rough_mean = as_saved(rough_mean)
    rough_variance = as_saved(total / as_saved(len(table)))
    rstd = (variance + given["eps"]) ** -0.5
    rough_rstd = as_saved((rough_variance + given["eps"]) ** -0.5)
    weight = 1.0 if given["weight"] is None else given["weight"].reshape(channel_shape)
    scale = (weight * rough_rstd.reshape(channel_shape)).astype(float32)
    rough = (x * scale).astype(float32).astype(np.float64) - (
        rough_mean.reshape(channel_shape) * scale
    ).astype(float32)
    errors = {
        "result.0": rough - (x - mean.reshape(channel_shape)) * rstd.reshape(channel_shape) * weight,
        "result.1": rough_mean - mean,
        "result.2": rough_rstd - rstd,
    }
    momentum = as_saved(given["momentum"])
    unbiased = as_saved(total / as_saved(len(table) - 1))
    for slot, name, batch_statistic in (("3", "running_mean", rough_mean), ("4", "running_var", unbiased)):
        if given.get(name) is not None and slot in call.exact:
            updated = as_saved(momentum * batch_statistic) + as_saved(as_saved(1 - momentum) * given[name])
            errors[slot] = updated - call.exact[slot]
    return errors


def batch_norm_backward(call: KernelCall) -> Errors:
    """Return the errors of the float32 running sums behind the gradients of weight and bias.

    In training, the gradient of the input uses both sums, and inherits their errors.
    """
    given = call.arguments
    x = call.arguments["input"]
    if call.dtype != np.float32:
        return {}
    mean = given["save_mean"] if given["train"] else given["running_mean"]
    rstd = given["save_invstd"] if given["train"] else (given["running_var"] + given["eps"]) ** -0.5
    grad = _by_channel(given["grad_out"], x.shape[1])
    centred = _by_channel(x, x.shape[1]) - mean
    weight_error = running_sum_error(grad * centred, call.dtype) * rstd
    bias_error = running_sum_error(grad, call.dtype)
    errors = {"result.1": weight_error, "result.2": bias_error}
    if given["train"]:
        channel_shape = (1, -1, *[1] * (x.ndim - 2))
        scale = rstd * (1.0 if given["weight"] is None else given["weight"])
        normalised = (x - mean.reshape(channel_shape)) * rstd.reshape(channel_shape)
        inherited = bias_error.reshape(channel_shape) + normalised * weight_error.reshape(channel_shape)
        scaled = given["grad_out"] * scale.reshape(channel_shape)
        errors["result.0"] = (
            call.round_to_dtype(scaled) - scaled - inherited * scale.reshape(channel_shape) / len(grad)
        )
    return errors


def vector_norm(call: KernelCall) -> Errors:
    """Return the error of one float32 running sum for each vector lane, which loses small terms."""
    x = call.arguments["self"]
    order = call.arguments["ord"]
    axes = call.arguments["dim"]
    if order in (0, math.inf, -math.inf) or not x.ndim or call.dtype == np.float64:
        return {}
    axes = sorted(axis % x.ndim for axis in axes or range(x.ndim))
    powers = np.moveaxis(np.abs(x) ** order, axes, range(len(axes)))
    powers = powers.reshape(math.prod(powers.shape[: len(axes)]), -1)
    lanes = _LANES if axes[-1] == x.ndim - 1 and len(powers) >= _LANES else 1
    whole = powers[: len(powers) // lanes * lanes].reshape(-1, lanes, powers.shape[1])
    relative_error = running_sum_error(whole, np.dtype(np.float32)).sum(0) / powers.sum(0)
    return {"result": call.exact["result"] * relative_error.reshape(call.exact["result"].shape) / order}


def log_softmax(call: KernelCall) -> Errors:
    """Return the error of keeping the sum of the exponentials and its logarithm in the kernel's dtype."""
    x = call.arguments["self"]
    axis = call.arguments["dim"]
    if not x.ndim:
        return {}
    total = np.exp(x - x.max(axis, keepdims=True)).sum(axis, keepdims=True)
    return {
        "result": np.broadcast_to(
            np.log(total) - call.round_to_dtype(np.log(call.round_to_dtype(total))), x.shape
        )
    }
