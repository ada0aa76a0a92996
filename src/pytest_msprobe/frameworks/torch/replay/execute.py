"""Carry out a snapshot's call, forward or backward, on copies of its tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from pytest_msprobe.frameworks import nests
from pytest_msprobe.frameworks.torch import environment, host, npu
from pytest_msprobe.frameworks.torch.capture import arguments
from pytest_msprobe.frameworks.torch.replay.snapshot import Layout, Snapshot, view_of
from pytest_msprobe.trace.records import Array
from pytest_msprobe.trace.slots import gradient_slot, written_slot

Tensors = dict[str, torch.Tensor]

NARROW = (torch.float32, torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Manner:
    """What is to differ from the call as it was made."""

    device: str | None = None
    floats: torch.dtype | None = None  # for every floating-point tensor and dtype argument

    def dtype(self, own: np.dtype[Any]) -> np.dtype[Any]:
        if self.floats is None or own.kind in "biu":
            return own
        return np.dtype(f"c{2 * self.floats.itemsize}" if own.kind == "c" else f"f{self.floats.itemsize}")


AS_IT_WAS = Manner()


def laid_out(
    frozen: list[Array], layouts: Mapping[str, Layout], inputs: Mapping[str, Array], manner: Manner
) -> Tensors:
    """Fresh tensors with the strides, offsets and aliasing of the originals, and ``inputs`` as new values."""
    with np.errstate(all="ignore"):
        memories = [memory.astype(manner.dtype(memory.dtype)) for memory in frozen]
        for slot, values in inputs.items():
            view = view_of(memories, layouts[slot])
            paired = view.dtype.kind == "c" and values.dtype.kind != "c"
            view[...] = (values.view("c16") if paired else values).reshape(view.shape)
    devices = {layout.memory: manner.device or layout.device for layout in layouts.values()}
    storages = [host.to_torch(memory).to(devices[number]) for number, memory in enumerate(memories)]
    tensors = {}
    for slot, layout in layouts.items():
        tensor = storages[layout.memory].as_strided(layout.shape, layout.stride, layout.offset)
        if layout.format is not None and manner.device is None:
            tensor = npu.to_format(tensor, layout.format)
        tensor = tensor.conj() if layout.conj else tensor
        tensors[slot] = (tensor._neg_view() if layout.neg else tensor).data
    return tensors


def _restore(snapshot: Snapshot, tensors: Tensors, manner: Manner) -> Callable[[str, Any], Any]:
    def restore(slot: str, leaf: Any) -> Any:
        if slot in tensors:
            return tensors[slot]
        if isinstance(leaf, torch.Generator):
            return leaf.clone_state()
        if manner.floats and isinstance(leaf, torch.dtype) and snapshot.function.name != "view":
            wider = manner.floats.to_complex() if leaf.is_complex else manner.floats
            return wider if leaf.is_floating_point or leaf.is_complex else leaf
        if manner.device and arguments.is_device(leaf) and torch.device(leaf).type != "meta":
            return torch.device(manner.device)
        return leaf

    return restore


def run(snapshot: Snapshot, tensors: Tensors, manner: Manner) -> Tensors:
    """The call's outputs by slot. ``tensors`` is left as the call left it."""
    leaves = {slot: tensors[slot].requires_grad_() for slot in snapshot.needs_grad}
    for slot in snapshot.written:  # autograd forbids writing to a leaf
        if (base := f"base.{slot}") in leaves:
            view = tensors[slot]
            tensors[base] = leaves[base].clone()
            offset = view.storage_offset() - leaves[base].storage_offset()
            tensors[slot] = tensors[base].as_strided(view.shape, view.stride(), offset)
        elif slot in leaves:
            tensors[slot] = leaves[slot].clone()
    tensors |= {slot: tensors[first] for slot, first in snapshot.same.items()}
    named = nests.rebuild(snapshot.arguments, "", _restore(snapshot, tensors, manner))
    args, kwargs = nests.split(named)
    if snapshot.generator is not None:
        environment.set_generator_state(snapshot.generator, snapshot.device)
    with ExitStack() as stack:
        stack.enter_context(torch.set_grad_enabled(snapshot.grad_enabled))
        if snapshot.autocast and manner.floats is None:
            kind = torch.device(manner.device or snapshot.device).type
            stack.enter_context(torch.autocast(kind, getattr(torch, snapshot.autocast)))
        outputs = arguments.tensors_in(snapshot.func(*args, **kwargs), "out")
    outputs |= {written_slot(slot): tensors[slot] for slot in snapshot.written}
    if not snapshot.backward:
        return outputs
    outputs |= {
        written_slot(slot): tensors[f"base.{slot}"] for slot in snapshot.written if f"base.{slot}" in leaves
    }
    # A reference need not give the statistics and workspace that a fused op returns beside its result.
    roots = {
        slot: outputs[slot] for slot in snapshot.backward if slot in outputs and outputs[slot].requires_grad
    }
    incoming = [tensors[gradient_slot(slot)].to(root.device, root.dtype) for slot, root in roots.items()]
    grads = torch.autograd.grad(list(roots.values()), list(leaves.values()), incoming, allow_unused=True)
    return {gradient_slot(slot): grad for slot, grad in zip(leaves, grads, strict=True) if grad is not None}


def arrays(tensors: Mapping[str, torch.Tensor]) -> dict[str, Array]:
    return {slot: array for slot, tensor in tensors.items() if (array := host.read(tensor)) is not None}


def without_narrow_dtypes(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a kernel with float64 in the place of each narrower dtype among its arguments."""

    def widened(value: Any) -> Any:
        return torch.float64 if isinstance(value, torch.dtype) and value in NARROW else value

    return func(*map(widened, args), **{key: widened(value) for key, value in kwargs.items()})
