"""The rounding errors of kernels that round a position, a step or a quotient before they use it."""

from __future__ import annotations

import re

import numpy as np
import torch

from pytest_msprobe.frameworks.torch.replay.plain.call import Errors, KernelCall
from pytest_msprobe.frameworks.torch.replay.plain.sums import scattered_gradient
from pytest_msprobe.trace.dtypes import EPS32
from pytest_msprobe.trace.records import Array

_REGISTER_BYTES = 32  # ``arange`` starts from a rounded number in each vector register of this size.
# Resampling computes positions in float32. Its scale is moved by this share either way to imitate that.
_SCALE_NUDGE = EPS32 / 4


def rounded_quotient(call: KernelCall) -> Errors:
    """Return the error of rounding a quotient to the kernel's dtype before it is truncated."""
    if call.arguments.get("rounding_mode") != "trunc":
        return {}
    rough = np.trunc(call.round_to_dtype(call.arguments["self"] / call.arguments["other"]))
    return dict.fromkeys(call.result_slots, rough - call.exact["result"])


def evenly_spaced(call: KernelCall) -> Errors:
    """Return the error of ``arange`` or ``linspace``, which count on from rounded numbers.

    ``arange`` counts on within each vector register. ``linspace`` goes from both ends, by a rounded step.
    """
    exact = call.exact["result"]
    if exact.size < 2:
        return {}
    places = np.arange(exact.size)
    step = exact[1] - exact[0]
    if call.step.name == "arange":
        width = _REGISTER_BYTES // call.dtype.itemsize
        return {
            "result": call.round_to_dtype(exact[places // width * width]) + step * (places % width) - exact
        }
    first = call.round_to_dtype(exact[0])
    last = call.round_to_dtype(exact[-1])
    step = call.round_to_dtype(call.round_to_dtype(last - first) / call.round_to_dtype(places[-1]))
    rising = first + call.round_to_dtype(step * places)
    falling = last - call.round_to_dtype(step * places[::-1])
    return {"result": np.where(places < exact.size // 2, rising, falling) - exact}


def resampling_error(call: KernelCall) -> Errors:
    """Return the error of an interpolation, or of its gradient, that computes its positions in float32.

    A position far along an axis is coarse, and may pick its neighbour.
    """
    given = call.arguments
    exact = call.exact["result"]
    backward = "grad_output" in given
    first = next(iter(given.values()))
    small, large = (exact, first) if backward else (first, exact)
    names = [name for name in given if name.startswith("scales")]
    if len(names) != first.ndim - 2 or first.dtype.kind != "f":
        return {}
    sizes = list(zip(small.shape[2:], large.shape[2:], strict=True))
    scales = [given[name] or new / old for name, (old, new) in zip(names, sizes, strict=True)]
    if "nearest" in call.step.name:
        error = _resample_nearest(first, sizes, scales, "exact" in call.step.name, backward) - exact
    else:
        sides = []
        for share in call.random.permutation([-_SCALE_NUDGE, _SCALE_NUDGE]):
            nudged = {name: scale * (1 + share) for name, scale in zip(names, scales, strict=True)}
            sides.append(call.with_arguments(align_corners=False, **nudged)["result"])
        error = sides[1] - sides[0]
        if call.is_half:
            error = error + _error_of_rounded_weights(call, sizes, backward)
    if backward:
        error = error + scattered_gradient(call).get("result", 0.0)
    return {"result": error}


def _error_of_rounded_weights(call: KernelCall, sizes: list[tuple[int, int]], backward: bool) -> Array:
    """Return the error of keeping an interpolation's weights in the half type.

    Along each axis the interpolation is a matrix of weights, which is found by interpolating unit impulses.
    """
    kernel = getattr(
        torch.ops.aten, re.sub("(tri|bi)?linear.d", "bilinear2d", call.step.name).replace("_backward", "")
    )
    scales = [value for name, value in call.arguments.items() if name.startswith("scales")]
    exact = rough = next(iter(call.arguments.values()))
    for axis, ((old, new), scale) in enumerate(zip(sizes, scales, strict=True), 2):
        impulses = torch.eye(old, dtype=torch.float64).view(old, 1, 1, old)
        matrix = (
            kernel(impulses, [1, new], call.arguments["align_corners"], None, scale).view(old, new).numpy()
        )
        matrix = matrix.T if backward else matrix
        exact = np.moveaxis(np.moveaxis(exact, axis, -1) @ matrix, -1, axis)
        rough = np.moveaxis(np.moveaxis(rough, axis, -1) @ call.round_to_dtype(matrix), -1, axis)
    error: Array = rough - exact
    return error


def _resample_nearest(
    x: Array, sizes: list[tuple[int, int]], scales: list[float], centred: bool, backward: bool
) -> Array:
    """Resample to the nearest neighbour with float32 positions, or compute the gradient of that."""
    for axis, ((old, new), scale) in enumerate(zip(sizes, scales, strict=True), 2):
        positions = (np.arange(new) + centred / 2).astype(np.float32) * np.float32(1 / scale)
        picks = np.minimum(np.floor(positions).astype(np.int64), old - 1)
        if backward:
            summed = np.zeros((*x.shape[:axis], old, *x.shape[axis + 1 :]))
            np.add.at(np.moveaxis(summed, axis, 0), picks, np.moveaxis(x, axis, 0))
            x = summed
        else:
            x = x.take(picks, axis)
    return x
