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

# These ops are pointwise, besides those that torch tags as such.
_POINTWISE = re.compile(
    r"(to|_to_copy|float|half|bfloat16|type_as|contiguous|copy|fill|zero|rsub|rdiv|rpow|dropout|masked_fill"
    r"|(leaky_|p)?relu6?|[cgs]?elu|silu|mish|softplus|hard(tanh|swish|sigmoid)|threshold|log_?sigmoid)"
    r"(_|_backward)?"
)
# These ops work along the axes in their argument ``dim``, whose position is given here.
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
    """A way to cut a call into blocks, along an axis that has ``length`` elements.

    ``axes`` gives that axis for each argument and result that is cut. Every block gets the whole of any other
    argument, and adds its share to any other result.
    """

    length: int
    axes: dict[str, int]

    def cut(self, tensor: T, slot: str, rows: slice) -> T:
        """Return the block ``rows`` of the tensor in ``slot``, or all of it if it is not cut."""
        if slot not in self.axes:
            return tensor
        index: Any = (*[slice(None)] * self.axes[slot], rows)
        return cast(T, tensor[index])


NO_SPLIT = Split(1, {})


@lru_cache(maxsize=1024)
def _is_pointwise(name: str) -> bool:
    if _POINTWISE.fullmatch(name):
        return True
    packet = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, overload) for overload in getattr(packet, "overloads", list)()]
    return not TIED_TO_DTYPE.search(name) and any(torch.Tag.pointwise in op.tags for op in overloads)


def find_best_split(call: Operands) -> Split | None:
    """Return the split whose blocks are small enough and lie closest together in memory, if there is one."""
    arrays = {**call.inputs, **call.outputs}
    largest = max(arrays, key=lambda slot: arrays[slot].size)
    whole = arrays[largest]

    def split_sort_key(split: Split) -> tuple[int, int]:
        return -max(whole.size // split.length, BLOCK), whole.strides[split.axes[largest]]

    splits = [split for split in _candidate_splits(call, arrays, whole) if split and largest in split.axes]
    return max(splits, key=split_sort_key, default=None)


def _candidate_splits(call: Operands, arrays: dict[str, Array], whole: Array) -> Iterable[Split | None]:
    """Return a split for each axis along which this kind of op is independent, or None where it does not fit.

    ``arrays`` holds the call's arguments and results, and ``whole`` is the largest of them.
    """
    name = call.name
    all_axes = range(whole.ndim)
    if name in _ALONG_DIM:
        return _splits_beside_dim(call, arrays, whole)
    if _BATCH_NORM.fullmatch(name):
        channel_axes = {slot: 1 if array.ndim > 1 else 0 for slot, array in arrays.items()}
        return [_valid_split(arrays, channel_axes, whole.shape[1])]
    if _PER_SAMPLE.fullmatch(name):
        return [_split_by_sample(call, arrays, whole)]
    if _PER_CHANNEL.fullmatch(name):
        return [_split_left_aligned(arrays, whole, axis) for axis in all_axes[:2]]
    if _PER_MATRIX.fullmatch(name):
        split = _split_left_aligned if name.startswith("_") else _split_right_aligned
        return [split(arrays, whole, axis) for axis in all_axes[:-2]]
    if _LAYER_NORM.fullmatch(name):
        shape = call.option(2 if name.endswith("_backward") else 1, "normalized_shape")
        normalised_axes = 1 if isinstance(shape, int) else len(shape)
        return [_split_right_aligned(arrays, whole, axis) for axis in all_axes[:-normalised_axes]]
    if _is_pointwise(name.removeprefix("_foreach_")) or name in _COPIES:
        return [_split_right_aligned(arrays, whole, axis) for axis in all_axes]
    return []


def _splits_beside_dim(call: Operands, arrays: dict[str, Array], whole: Array) -> list[Split | None]:
    """Return a split for each axis that is not in the call's ``dim``. The op may drop those that are."""
    dims = call.option(_ALONG_DIM[call.name], "dim", 0 if call.name in ("cat", "concat") else None)
    if type(dims) is int:
        dims = [dims]
    if not isinstance(dims, list | tuple) or not dims:
        return []
    splits = []
    for axis in range(whole.ndim):
        worked_along = {dim % whole.ndim for dim in dims}
        if axis in worked_along:
            continue
        axis_after_drop = axis - sum(dim < axis for dim in worked_along)
        axes = {slot: axis if array.ndim == whole.ndim else axis_after_drop for slot, array in arrays.items()}
        splits.append(_valid_split(arrays, axes, whole.shape[axis]))
    return splits


def _split_by_sample(call: Operands, arrays: dict[str, Array], whole: Array) -> Split | None:
    """Split a loss or a group norm along its batch."""
    batch = whole if call.name.endswith("_backward") else next(iter(call.inputs.values()))
    if batch.ndim <= 1:
        return None
    per_class = _class_slots(call)
    axes = {slot: 0 for slot, array in arrays.items() if array.ndim and forward_slot(slot) not in per_class}
    return _valid_split(arrays, axes, len(batch))


def _class_slots(call: Operands) -> set[str]:
    """Return the arguments that have an element for each class or channel, and none for each sample."""
    position = 3 if call.name.endswith("_backward") else 2
    return {call.slot(position, "weight"), call.slot(3, "bias")}


def _valid_split(arrays: dict[str, Array], axes: dict[str, int], length: int) -> Split | None:
    """Return the split along ``axes``, or None unless each of those has ``length`` elements.

    An array whose axis has a single element is broadcast along it, and is not cut. Nor is an empty one.
    """
    axes = {slot: axis for slot, axis in axes.items() if 0 <= axis < arrays[slot].ndim}
    axes = {slot: axis for slot, axis in axes.items() if arrays[slot].size and arrays[slot].shape[axis] != 1}
    if length < 2 or any(arrays[slot].shape[axis] != length for slot, axis in axes.items()):
        return None
    return Split(length, axes)


def _split_left_aligned(arrays: dict[str, Array], whole: Array, axis: int) -> Split | None:
    """Split along an axis of ``whole``, where all arrays have their first axes in common."""
    return _valid_split(arrays, dict.fromkeys(arrays, axis), whole.shape[axis])


def _split_right_aligned(arrays: dict[str, Array], whole: Array, axis: int) -> Split | None:
    """Split along an axis of ``whole``, where arrays match from their last axis, as in broadcasting."""
    axes = {slot: axis - whole.ndim + array.ndim for slot, array in arrays.items()}
    return _valid_split(arrays, axes, whole.shape[axis])
