"""Find an axis along which a call falls into smaller calls that do not depend on each other."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeVar, cast

import torch

from pytest_msprobe.frameworks.torch.replay.correctly_rounded import TIED_TO_DTYPE
from pytest_msprobe.frameworks.torch.replay.screen.operands import BLOCK, Operands
from pytest_msprobe.trace.records import Array
from pytest_msprobe.trace.slots import forward_slot

T = TypeVar("T", bound=Array | torch.Tensor)

# Besides those that torch tags as pointwise.
_POINTWISE = re.compile(
    r"(to|_to_copy|float|half|bfloat16|type_as|contiguous|copy|fill|zero|rsub|rdiv|rpow|dropout|masked_fill"
    r"|(leaky_|p)?relu6?|[cgs]?elu|silu|mish|softplus|hard(tanh|swish|sigmoid)|threshold|log_?sigmoid)"
    r"(_|_backward)?"
)
# The position of ``dim``, the axes that they work along.
_ALONG_DIM = {
    **dict.fromkeys(["softmax", "log_softmax", "_softmax", "_log_softmax", "_safe_softmax", "cumsum"], 1),
    **dict.fromkeys(["_softmax_backward_data", "_log_softmax_backward_data"], 2),
    **dict.fromkeys(["cat", "concat", "sum", "mean", "var", "std", "amax", "amin", "logsumexp"], 1),
}
_LAYER_NORM = re.compile(r"(native_|_fused_)?(layer|rms)_norm(_backward)?")
_BATCH_NORM = re.compile(r"(_?native_)?batch_norm(_legit|_legit_no_training|_backward)?")
_PER_SAMPLE = re.compile(r"group_norm|cross_entropy|nll_loss(_forward|_backward)?")
_PER_CHANNEL = re.compile(r"_?(adaptive_)?(max|avg)_pool[123]d(_with_indices)?(_backward)?|interpolate")
_PER_MATRIX = re.compile(r"matmul|bmm|baddbmm|_?scaled_dot_product_(attention|flash_attention_for_cpu.*)")
_COPIES = ("getitem", "pad", "constant_pad_nd")


@dataclass(frozen=True)
class Split:
    """``axes`` has the arguments and results that are cut. Every block gets all of any other argument,
    and adds its share to any other result."""

    length: int
    axes: dict[str, int]

    def cut(self, tensor: T, slot: str, rows: slice) -> T:
        if slot not in self.axes:
            return tensor
        index: Any = (*[slice(None)] * self.axes[slot], rows)
        return cast(T, tensor[index])


UNCUT = Split(1, {})


@lru_cache(maxsize=1024)
def _is_pointwise(name: str) -> bool:
    if _POINTWISE.fullmatch(name):
        return True
    packet = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, overload) for overload in getattr(packet, "overloads", list)()]
    return not TIED_TO_DTYPE.search(name) and any(torch.Tag.pointwise in op.tags for op in overloads)


def find(call: Operands) -> Split | None:
    """The split whose blocks are small enough and lie closest together in memory."""
    arrays = {**call.given, **call.answers}
    largest = max(arrays, key=lambda slot: arrays[slot].size)
    whole = arrays[largest]

    def merit(split: Split) -> tuple[int, int]:
        return -max(whole.size // split.length, BLOCK), whole.strides[split.axes[largest]]

    splits = [split for split in _candidates(call, arrays, whole) if split and largest in split.axes]
    return max(splits, key=merit, default=None)


def _candidates(call: Operands, arrays: dict[str, Array], whole: Array) -> Iterable[Split | None]:
    name = call.name
    every = range(whole.ndim)
    if name in _ALONG_DIM:
        dims = call.option(_ALONG_DIM[name], "dim", 0 if name in ("cat", "concat") else None)
        dims = [dims] if type(dims) is int else dims
        if not isinstance(dims, list | tuple) or not dims:
            return []
        return [_beside(arrays, whole, axis, {dim % whole.ndim for dim in dims}) for axis in every]
    if _BATCH_NORM.fullmatch(name):
        channels = {slot: int(array.ndim > 1) for slot, array in arrays.items()}
        return [_checked(arrays, channels, whole.shape[1])]
    if _PER_SAMPLE.fullmatch(name):
        data = call.given[next(iter(call.given))] if not name.endswith("_backward") else whole
        per_class = {slot for slot in arrays if forward_slot(slot) in _class_slots(call)}
        samples = {slot: 0 for slot, array in arrays.items() if array.ndim and slot not in per_class}
        return [_checked(arrays, samples, len(data))] if data.ndim > 1 else []
    if _PER_CHANNEL.fullmatch(name):
        return [_from_the_left(arrays, whole, axis) for axis in every[:2]]
    if _PER_MATRIX.fullmatch(name):
        align = _from_the_left if name.startswith("_") else _from_the_right
        return [align(arrays, whole, axis) for axis in every[:-2]]
    if _LAYER_NORM.fullmatch(name):
        shape = call.option(2 if name.endswith("_backward") else 1, "normalized_shape")
        depth = 1 if isinstance(shape, int) else len(shape)
        return [_from_the_right(arrays, whole, axis) for axis in every[:-depth]]
    if _is_pointwise(name.removeprefix("_foreach_")) or name in _COPIES:
        return [_from_the_right(arrays, whole, axis) for axis in every]
    return []


def _class_slots(call: Operands) -> set[str]:
    """The arguments that have an element for each class or channel, and none for each sample."""
    position = 3 if call.name.endswith("_backward") else 2
    return {call.slot(position, "weight"), call.slot(3, "bias")}


def _checked(arrays: dict[str, Array], axes: dict[str, int], length: int) -> Split | None:
    """An array whose axis has a single element is broadcast along it, and an empty one is not cut."""
    axes = {slot: axis for slot, axis in axes.items() if 0 <= axis < arrays[slot].ndim}
    axes = {slot: axis for slot, axis in axes.items() if arrays[slot].size and arrays[slot].shape[axis] != 1}
    if length < 2 or any(arrays[slot].shape[axis] != length for slot, axis in axes.items()):
        return None
    return Split(length, axes)


def _from_the_left(arrays: dict[str, Array], whole: Array, axis: int) -> Split | None:
    return _checked(arrays, dict.fromkeys(arrays, axis), whole.shape[axis])


def _from_the_right(arrays: dict[str, Array], whole: Array, axis: int) -> Split | None:
    axes = {slot: axis - whole.ndim + array.ndim for slot, array in arrays.items()}
    return _checked(arrays, axes, whole.shape[axis])


def _beside(arrays: dict[str, Array], whole: Array, axis: int, dims: set[int]) -> Split | None:
    """For an op that works along ``dims``, and may drop them."""
    if axis in dims:
        return None
    moved = axis - sum(dim < axis for dim in dims)
    axes = {slot: axis if array.ndim == whole.ndim else moved for slot, array in arrays.items()}
    return _checked(arrays, axes, whole.shape[axis])
