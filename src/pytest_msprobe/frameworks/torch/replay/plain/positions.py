"""Kernels that round a position, a step or a quotient before they use it."""

from __future__ import annotations

import re

import numpy as np
import torch

from pytest_msprobe.frameworks.torch.replay.plain.call import Errors, KernelCall
from pytest_msprobe.frameworks.torch.replay.plain.sums import spreading
from pytest_msprobe.trace.dtypes import EPS32
from pytest_msprobe.trace.records import Array


def rounded_quotient(call: KernelCall) -> Errors:
    """The quotient is rounded to the kernel's dtype before it is cut to a whole number."""
    if call.given.get("rounding_mode") != "trunc":
        return {}
    rough = np.trunc(call.kept(call.given["self"] / call.given["other"]))
    return dict.fromkeys(call.written, rough - call.exact["result"])


def even_steps(call: KernelCall) -> Errors:
    """A range goes on from a rounded number: by a rounded step, or within each vector register."""
    exact = call.exact["result"]
    if exact.size < 2:
        return {}
    places = np.arange(exact.size)
    step = exact[1] - exact[0]
    if call.step.name == "arange":
        width = 32 // call.dtype.itemsize
        return {"result": call.kept(exact[places // width * width]) + step * (places % width) - exact}
    first = call.kept(exact[0])
    last = call.kept(exact[-1])
    step = call.kept(call.kept(last - first) / call.kept(places[-1]))
    rising = first + call.kept(step * places)
    falling = last - call.kept(step * places[::-1])
    return {"result": np.where(places < exact.size // 2, rising, falling) - exact}


def resampling(call: KernelCall) -> Errors:
    """Positions are computed in float32, so one far along an axis is coarse, and may pick its neighbour."""
    given = call.given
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
        error = _nearest(first, sizes, scales, "exact" in call.step.name, backward) - exact
    else:
        sides = []
        for share in call.random.permutation([-EPS32 / 4, EPS32 / 4]):
            nudged = {name: scale * (1 + share) for name, scale in zip(names, scales, strict=True)}
            sides.append(call.with_arguments(align_corners=False, **nudged)["result"])
        error = sides[1] - sides[0] + (_rounded_weights(call, sizes, backward) if call.is_half else 0.0)
    return {"result": error + (spreading(call).get("result", 0.0) if backward else 0.0)}


def _rounded_weights(call: KernelCall, sizes: list[tuple[int, int]], backward: bool) -> Array:
    """The weights of an interpolation are kept in the half type. Along each axis it is a matrix of them."""
    kernel = getattr(
        torch.ops.aten, re.sub("(tri|bi)?linear.d", "bilinear2d", call.step.name).replace("_backward", "")
    )
    scales = [value for name, value in call.given.items() if name.startswith("scales")]
    exact = rough = next(iter(call.given.values()))
    for axis, ((old, new), scale) in enumerate(zip(sizes, scales, strict=True), 2):
        impulses = torch.eye(old, dtype=torch.float64).view(old, 1, 1, old)
        matrix = kernel(impulses, [1, new], call.given["align_corners"], None, scale).view(old, new).numpy()
        matrix = matrix.T if backward else matrix
        exact = np.moveaxis(np.moveaxis(exact, axis, -1) @ matrix, -1, axis)
        rough = np.moveaxis(np.moveaxis(rough, axis, -1) @ call.kept(matrix), -1, axis)
    error: Array = rough - exact
    return error


def _nearest(
    x: Array, sizes: list[tuple[int, int]], scales: list[float], centred: bool, backward: bool
) -> Array:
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
