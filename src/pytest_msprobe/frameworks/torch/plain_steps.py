"""Fused kernels that round on the way: each function here takes one through its steps, and measures the loss.

They are the kernels whose sound versions keep a sum, a probability or a position in a narrow type. Each is
given the kernel's arguments in float64, and returns by result what is to be added to the exact one.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from pytest_msprobe.frameworks.torch import host
from pytest_msprobe.frameworks.torch.ideal import Step, outcome_of, widened
from pytest_msprobe.trace.dtypes import EPS32
from pytest_msprobe.trace.records import Array

Errors = dict[str, Array]
_LANES = 8  # of a vector register, each with a running sum of its own
_MOST_PARTS = 16
_THREADED = 32768  # from this many elements on, torch shares a sum out among threads


@dataclass(frozen=True)
class _Call:
    step: Step
    given: dict[str, Any]  # by the names of the kernel's schema, defaults included, with tensors as arrays
    exact: dict[str, Array]
    dtype: np.dtype[Any]  # of its first floating-point argument
    random: np.random.Generator

    @property
    def is_half(self) -> bool:
        return self.dtype.itemsize < 4

    @property
    def written(self) -> tuple[str, ...]:
        """The slots of its only result, which is also its first argument if it works in place."""
        return ("0", "result") if self.step.name.endswith("_") else ("result",)

    def kept(self, values: Array) -> Array:
        """The values as the kernel's dtype keeps them."""
        return np.asarray(values).astype(self.dtype).astype(np.float64)

    def with_arguments(self, /, **changes: Any) -> dict[str, Array]:
        """The exact results with other arguments."""
        named, names = widened(self.step.named), [a.name for a in self.step.kernel._schema.arguments]
        named = {names[int(key)] if key.isdigit() else key: value for key, value in named.items()}
        for name, value in changes.items():
            named[name] = host.to_torch(np.array(value)) if isinstance(value, np.ndarray) else value
        return outcome_of(self.step.kernel, named)


def error_of_steps(step: Step, random: np.random.Generator) -> Errors:
    """Nothing, if the kernel is none of these."""
    form = next((form for pattern, form in _FORMS if re.fullmatch(pattern, step.name)), None)
    floats = [tensor for tensor in step.own.values() if tensor.is_floating_point()]
    if (
        form is None
        or step.kernel.namespace != "aten"
        or step.exact is None
        or not floats
        or not floats[0].numel()
    ):
        return {}
    given, wide = {}, widened(step.named)
    for position, argument in enumerate(step.kernel._schema.arguments):
        value = wide.get(str(position), wide.get(argument.name, argument.default_value))
        given[argument.name] = host.read(value) if isinstance(value, torch.Tensor) else value
    return form(_Call(step, given, step.exact, np.dtype(host.numpy_type(floats[0])), random))


def _running_error(terms: Array, dtype: np.dtype[Any]) -> Array:
    """The error of adding the rows of a table one after the other."""
    total = np.zeros(terms.shape[1:], dtype)
    if dtype.itemsize >= 4 and len(terms):
        total = np.cumsum(terms.astype(dtype), 0, dtype)[-1]
    else:
        for row in terms:
            total = (total.astype(np.float64) + row).astype(dtype)
    error: Array = total.astype(np.float64) - terms.sum(0)
    return error


def _layer_norm_backward(call: _Call) -> Errors:
    """The gradients of weight and bias are summed row by row in the half type."""
    if not call.is_half:
        return {}
    given, shape = call.given, tuple(call.given["normalized_shape"])
    grad, x = (given[name].reshape(-1, math.prod(shape)) for name in ("grad_out", "input"))
    normalised = (x - given["mean"].reshape(-1, 1)) * given["rstd"].reshape(-1, 1)
    return {
        "result.1": _running_error(grad * normalised, call.dtype).reshape(shape),
        "result.2": _running_error(grad, call.dtype).reshape(shape),
    }


def _by_channel(x: Array, channels: int) -> Array:
    return np.moveaxis(x.reshape(x.shape[0], channels, -1), 1, -1).reshape(-1, channels)


def _batch_norm(call: _Call) -> Errors:
    """With channels last, mean and variance are running sums in float32."""
    given, x = call.given, call.given["input"]
    if call.dtype != np.float32 or not given["training"]:
        return {}
    table, along = _by_channel(x, x.shape[1]), (1, -1, *[1] * (x.ndim - 2))
    mean, variance = table.mean(0), table.var(0)
    rough_mean = call.kept(mean + _running_error(table, call.dtype) / len(table))
    squares = (table - rough_mean) ** 2
    rough_variance = squares.mean(0) + _running_error(squares, call.dtype) / len(table)
    rstd, rough_rstd = ((v + given["eps"]) ** -0.5 for v in (variance, rough_variance))
    weight = 1.0 if given["weight"] is None else given["weight"].reshape(along)
    scale = call.kept(weight * rough_rstd.reshape(along))
    rough = call.kept(x * scale) - call.kept(rough_mean.reshape(along) * scale)
    return {
        "result.0": rough - (x - mean.reshape(along)) * rstd.reshape(along) * weight,
        "result.1": rough_mean - mean,
        "result.2": rough_rstd - rstd,
        "3": given["momentum"] * (rough_mean - mean),
        "4": given["momentum"] * (rough_variance - variance),
    }


def _batch_norm_backward(call: _Call) -> Errors:
    given, x = call.given, call.given["input"]
    if call.dtype != np.float32:
        return {}
    mean = given["save_mean"] if given["train"] else given["running_mean"]
    rstd = given["save_invstd"] if given["train"] else (given["running_var"] + given["eps"]) ** -0.5
    grad, centred = _by_channel(given["grad_out"], x.shape[1]), _by_channel(x, x.shape[1]) - mean
    weight, bias = _running_error(grad * centred, call.dtype) * rstd, _running_error(grad, call.dtype)
    errors = {"result.1": weight, "result.2": bias}
    if given["train"]:
        along, scale = (
            (1, -1, *[1] * (x.ndim - 2)),
            rstd * (1.0 if given["weight"] is None else given["weight"]),
        )
        normalised = (x - mean.reshape(along)) * rstd.reshape(along)
        shares = bias.reshape(along) + normalised * weight.reshape(along)
        terms = call.kept(given["grad_out"] * scale.reshape(along)) - given["grad_out"] * scale.reshape(along)
        errors["result.0"] = terms - shares * scale.reshape(along) / len(grad)
    return errors


def _vector_norm(call: _Call) -> Errors:
    """One running sum for each lane, which small terms stop adding to."""
    x, order, axes = call.given["self"], call.given["ord"], call.given["dim"]
    if order in (0, math.inf, -math.inf) or not x.ndim or call.dtype == np.float64:
        return {}
    axes = sorted(axis % x.ndim for axis in axes or range(x.ndim))
    powers = np.moveaxis(np.abs(x) ** order, axes, range(len(axes)))
    powers = powers.reshape(math.prod(powers.shape[: len(axes)]), -1)
    lanes = _LANES if axes[-1] == x.ndim - 1 and len(powers) >= _LANES else 1
    whole = powers[: len(powers) // lanes * lanes].reshape(-1, lanes, powers.shape[1])
    share = _running_error(whole, np.dtype(np.float32)).sum(0) / powers.sum(0)
    return {"result": call.exact["result"] * share.reshape(call.exact["result"].shape) / order}


def _sum_of_all(call: _Call) -> Errors:
    """Each thread rounds its share to the half type."""
    x, exact = call.given["self"], call.exact["result"]
    if not call.is_half or exact.size != 1 or x.size < _THREADED:
        return {}
    shares = np.array([part.sum() for part in np.array_split(x.reshape(-1), torch.get_num_threads())])
    error = np.full(exact.shape, (call.kept(shares) - shares).sum())
    return {"result": error / x.size if call.step.name == "mean" else error}


def _log_softmax(call: _Call) -> Errors:
    """The sum of the exponentials and its logarithm are kept in the kernel's dtype."""
    x, axis = call.given["self"], call.given["dim"]
    if not x.ndim:
        return {}
    total = np.exp(x - x.max(axis, keepdims=True)).sum(axis, keepdims=True)
    return {"result": np.broadcast_to(np.log(total) - call.kept(np.log(call.kept(total))), x.shape)}


def _mean_loss(call: _Call) -> Errors:
    """The losses of the rows are summed in blocks in the half type, and then divided."""
    if not call.is_half or not call.given["reduction"] or call.given["self"].ndim < 2:
        return {}
    losses = call.with_arguments(reduction=0)["result.0"].reshape(-1)
    terms = call.kept(losses)
    while terms.size > 1:
        blocks = np.pad(terms, (0, -terms.size % _MOST_PARTS)).reshape(-1, _MOST_PARTS).T
        terms = blocks.sum(0) + _running_error(blocks, call.dtype)
    weight = call.exact["result.1"]
    rough = terms.sum() / call.kept(weight) if call.given["reduction"] == 1 else terms.sum()
    return {"result.0": np.asarray(rough - call.exact["result.0"])}


def _rounded_quotient(call: _Call) -> Errors:
    """The quotient is rounded to the kernel's dtype before it is cut to a whole number."""
    if call.given.get("rounding_mode") != "trunc":
        return {}
    rough = np.trunc(call.kept(call.given["self"] / call.given["other"]))
    return dict.fromkeys(call.written, rough - call.exact["result"])


def _even_steps(call: _Call) -> Errors:
    """A range goes on from a rounded number: by a rounded step, or within each vector register."""
    exact = call.exact["result"]
    if exact.size < 2:
        return {}
    places, step = np.arange(exact.size), exact[1] - exact[0]
    if call.step.name == "arange":
        width = 32 // call.dtype.itemsize
        return {"result": call.kept(exact[places // width * width]) + step * (places % width) - exact}
    first, last = call.kept(exact[0]), call.kept(exact[-1])
    step = call.kept(call.kept(last - first) / call.kept(places[-1]))
    rising, falling = first + call.kept(step * places), last - call.kept(step * places[::-1])
    return {"result": np.where(places < exact.size // 2, rising, falling) - exact}


def _average_pool(call: _Call) -> Errors:
    """In three dimensions, the adaptive pool sums in the half type."""
    labels = call.random.integers(_MOST_PARTS, size=call.given["self"].shape)
    return _in_parts(call, "self", labels, ("result",)) if call.is_half else {}


def _scattered(call: _Call, start: Array, places: Array, terms: Array) -> Errors:
    """Terms that are added one at a time, as a loop or atomic adds do, to places of a flat array."""
    touched, positions = np.unique(places.reshape(-1), return_inverse=True)
    exact, rough = start.reshape(-1)[touched], start.reshape(-1)[touched].astype(call.dtype)
    terms = np.broadcast_to(terms, places.shape).reshape(-1)
    np.add.at(exact, positions, terms)
    np.add.at(rough, positions, terms.astype(call.dtype))
    error = np.zeros(start.size)
    error[touched] = rough.astype(np.float64) - exact
    return dict.fromkeys(call.written, error.reshape(start.shape))


def _embedding_backward(call: _Call) -> Errors:
    given, exact = call.given, call.exact["result"]
    ids, width = given["indices"].reshape(-1), exact.shape[1]
    grad = given["grad_output"].reshape(-1, width) * (ids != given["padding_idx"])[:, None]
    if given["scale_grad_by_freq"]:
        grad = grad / np.bincount(ids)[ids, None]
    return _scattered(call, np.zeros(exact.shape), ids[:, None] * width + np.arange(width), grad)


def _indexed_add(call: _Call) -> Errors:
    given, name = call.given, call.step.name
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
    index, axis = given["index"], given["dim"] % start.ndim
    if index.ndim != start.ndim:
        return {}
    corner = tuple(slice(size) for size in index.shape)
    picked = np.take_along_axis(places[(*corner[:axis], slice(None), *corner[axis + 1 :])], index, axis)
    return _scattered(call, start, picked, given["src"][corner])


def _in_parts(call: _Call, name: str, labels: Array, slots: tuple[str, ...]) -> Errors:
    """A kernel that is linear in one argument adds what each part of that gives, in the half type."""
    labels, totals = np.broadcast_to(labels, call.given[name].shape), dict[str, Array]()
    slots = tuple(slot for slot in slots if slot in call.exact)
    for label in np.unique(labels) if slots else ():
        part = call.with_arguments(**{name: np.where(labels == label, call.given[name], 0.0)})
        for slot in slots:
            totals[slot] = call.kept(totals.get(slot, 0.0) + call.kept(part[slot]))
    return {slot: total - call.exact[slot] for slot, total in totals.items()}


def _taps(weight: Array) -> Array:
    return np.arange(math.prod(weight.shape[2:])).reshape(weight.shape[2:]) % (4 * _MOST_PARTS)


def _convolution(call: _Call) -> Errors:
    """A transposed convolution adds up the taps of its filter one by one."""
    if not call.is_half or not call.given["transposed"]:
        return {}
    exact = call.with_arguments(bias=None)["result"]
    total = np.zeros_like(exact)
    weight, taps = call.given["weight"], _taps(call.given["weight"])
    for tap in np.unique(taps):
        part = call.with_arguments(weight=np.where(taps == tap, weight, 0.0), bias=None)["result"]
        total = call.kept(total + call.kept(part))
    return {"result": total - exact}


def _convolution_backward(call: _Call) -> Errors:
    """The input's gradient is added up tap by tap, and the weight's sample by sample."""
    if not call.is_half:
        return {}
    grad = call.given["grad_output"]
    samples = (np.arange(len(grad)) % _MOST_PARTS).reshape(-1, *[1] * (grad.ndim - 1))
    by_tap = _in_parts(call, "weight", _taps(call.given["weight"]), ("result.0",))
    return by_tap | _in_parts(call, "grad_output", samples, ("result.1", "result.2"))


def _spreading(call: _Call) -> Errors:
    """The gradient of a pool, a padding or a resampling adds several terms into each element."""
    if not call.is_half:
        return {}
    name = next(iter(call.given))
    labels = call.random.integers(_MOST_PARTS, size=call.given[name].shape)
    return _in_parts(call, name, labels, ("result", "result.0"))


def _resampling(call: _Call) -> Errors:
    """Positions are computed in float32, so one far along an axis is coarse, and may pick its neighbour."""
    given, exact = call.given, call.exact["result"]
    backward, first = "grad_output" in given, next(iter(given.values()))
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
        for share in (0.0, call.random.choice((-1, 1)) * EPS32 / 2):
            nudged = {name: scale * (1 + share) for name, scale in zip(names, scales, strict=True)}
            sides.append(call.with_arguments(align_corners=False, **nudged)["result"])
        error = sides[1] - sides[0] + (_rounded_weights(call, sizes, backward) if call.is_half else 0.0)
    return {"result": error + (_spreading(call).get("result", 0.0) if backward else 0.0)}


def _rounded_weights(call: _Call, sizes: list[tuple[int, int]], backward: bool) -> Array:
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


def _attention_weights(call: _Call) -> tuple[Array, Array, Array, float]:
    """The scores, the keys and the values with one head for each of the queries', and the scale."""
    given = call.given
    query, mask = given["query"], given["attn_mask"]
    key, value = (given[name].repeat(query.shape[1] // given[name].shape[1], 1) for name in ("key", "value"))
    scale = given["scale"] if given["scale"] is not None else query.shape[-1] ** -0.5
    scores = query @ key.swapaxes(-1, -2) * scale + (0.0 if mask is None else mask)
    if given["is_causal"]:
        scores = np.where(np.tril(np.ones(scores.shape[-2:], bool)), scores, -np.inf)
    return scores, key, value, scale


def _attention(call: _Call) -> Errors:
    """Fused attention keeps its scores in float32, and rounds the weights before it multiplies by them."""
    if not call.is_half:
        return {}
    scores, _, value, _ = _attention_weights(call)
    weights = np.nan_to_num(np.exp(scores - scores.max(-1, keepdims=True)))
    return {"result.0": (call.kept(weights) - weights) @ value / weights.sum(-1, keepdims=True)}


def _attention_backward(call: _Call) -> Errors:
    if not call.is_half:
        return {}
    given, (scores, key, value, scale) = call.given, _attention_weights(call)
    grad, weights = given["grad_out"], np.nan_to_num(np.exp(scores - given["logsumexp"][..., None]))
    of_scores = weights * (grad @ value.swapaxes(-1, -2) - (grad * given["out"]).sum(-1, keepdims=True))
    lost, lost_weights = call.kept(of_scores) - of_scores, call.kept(weights) - weights

    def over_shared_heads(error: Array) -> Array:
        total: Array = error.reshape(len(error), given["key"].shape[1], -1, *error.shape[2:]).sum(2)
        return total

    return {
        "result.0": scale * lost @ key,
        "result.1": over_shared_heads(scale * lost.swapaxes(-1, -2) @ given["query"]),
        "result.2": over_shared_heads(lost_weights.swapaxes(-1, -2) @ grad),
    }


_FORMS: list[tuple[str, Callable[[_Call], Errors]]] = [
    ("native_layer_norm_backward", _layer_norm_backward),
    ("native_batch_norm", _batch_norm),
    ("native_batch_norm_backward", _batch_norm_backward),
    ("linalg_vector_norm", _vector_norm),
    ("sum|mean", _sum_of_all),
    ("_log_softmax", _log_softmax),
    ("nll_loss(2d)?_forward", _mean_loss),
    ("div_?", _rounded_quotient),
    ("arange|linspace", _even_steps),
    ("_adaptive_avg_pool3d", _average_pool),
    ("embedding_dense_backward", _embedding_backward),
    ("(index_add|scatter_add|(_unsafe_)?index_put|_index_put_impl)_?", _indexed_add),
    ("convolution", _convolution),
    ("convolution_backward", _convolution_backward),
    (r"_?upsample_\w+", _resampling),
    (r"\w*(pool\dd|pad\dd|unfold|grid_sampler_\dd|embedding_bag)\w*_backward|col2im", _spreading),
    ("_scaled_dot_product_flash_attention_for_cpu", _attention),
    ("_scaled_dot_product_flash_attention_for_cpu_backward", _attention_backward),
]
