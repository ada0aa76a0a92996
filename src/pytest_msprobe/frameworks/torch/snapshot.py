"""Everything it takes to repeat a call: its tensors with their layout, and the state around it."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided

from pytest_msprobe.frameworks.torch import arguments, environment, host, npu, private
from pytest_msprobe.frameworks.torch.catalog import Function
from pytest_msprobe.trace.records import Array

_FAR = 1 << 20  # a view this deep in its storage does not bring along all that lies before it
_PAGE = 4096


@dataclass(frozen=True)
class Snapshot:
    func: Callable[..., Any]
    function: Function
    arguments: dict[str, Any]  # with None in place of each tensor
    tensors: dict[str, torch.Tensor]
    before: dict[str, Array]  # what some of the tensors held before the call
    same: dict[str, str]  # slots that hold the very same tensor as an earlier one
    needs_grad: tuple[str, ...]
    device: torch.device
    grad_enabled: bool
    autocast: str | None
    switches: tuple[str, ...]
    generator: torch.Tensor | None = None
    written: tuple[str, ...] = ()
    strays: tuple[str, ...] = ()  # those of the written that the op does not declare
    backward: tuple[str, ...] = ()  # the outputs whose gradients are in ``tensors``, as grad.<slot>


def take(
    func: Callable[..., Any],
    function: Function,
    named: dict[str, Any],
    tensors: dict[str, torch.Tensor],
    declared: list[str],
    before: dict[str, Array],
    device: torch.device,
    autocast: str | None,
) -> Snapshot | None:
    """None if the call cannot be repeated safely. Nothing is copied yet."""
    if not all(map(_is_plain, tensors.values())) or not (function.native or _is_harmless(named)):
        return None
    firsts: dict[int, str] = {}
    same = {slot: first for slot, t in tensors.items() if (first := firsts.setdefault(id(t), slot)) != slot}
    grad_enabled = torch.is_grad_enabled() and not function.kernel
    held = dict(tensors)
    for slot in declared if grad_enabled else ():  # the gradient of a written view goes through its base
        if (base := tensors[slot]._base) is not None and base.requires_grad:
            held[f"base.{slot}"] = base
    needs_grad = tuple(
        slot
        for slot, t in held.items()
        if t.requires_grad and grad_enabled and slot not in same and f"base.{slot}" not in held
    )

    def keep(slot: str, leaf: Any) -> Any:
        return None if slot in tensors else leaf.clone_state() if isinstance(leaf, torch.Generator) else leaf

    template, held = arguments.rebuild(named, "", keep), {slot: t.detach() for slot, t in held.items()}
    return Snapshot(
        func,
        function,
        template,
        held,
        before,
        same,
        needs_grad,
        device,
        grad_enabled,
        autocast,
        environment.switches(function.name),
    )


def _is_plain(tensor: torch.Tensor) -> bool:
    ordinary = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not private.is_wrapped(tensor)
    return ordinary and host.is_strided(tensor) and not tensor.is_meta


def _is_harmless(named: dict[str, Any]) -> bool:
    """A user's own op may talk to other ranks, or change an object that it is given."""
    alone = not (torch.distributed.is_available() and torch.distributed.is_initialized())
    return alone and all(arguments.is_simple(leaf) for _, leaf in arguments.leaves(named, ""))


@dataclass(frozen=True)
class Layout:
    memory: int
    dtype: str
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    device: str
    conj: bool
    neg: bool
    format: int | None  # a device's private one, which the tensor is cast to


Frozen = tuple[list[Array], dict[str, Layout]]


def layout_of(tensor: torch.Tensor, memory: int, offset: int) -> Layout:
    form = host.dtype_name(tensor), tuple(tensor.shape), tensor.stride(), offset
    marks = tensor.is_conj(), tensor.is_neg(), npu.private_format(tensor)
    return Layout(memory, *form, str(tensor.device), *marks)


def view_of(memories: list[Array], layout: Layout) -> Array:
    memory = memories[layout.memory]
    return as_strided(
        memory[layout.offset :], layout.shape, [step * memory.itemsize for step in layout.stride]
    )


def freeze(snapshot: Snapshot) -> Frozen:
    """Host copies of the storages as they were before the call. ``clone`` would lose gaps and offsets."""
    groups: dict[Hashable, dict[str, torch.Tensor]] = {}
    for slot, tensor in snapshot.tensors.items():
        if npu.private_format(tensor) is None:
            groups.setdefault((tensor.untyped_storage()._cdata, tensor.dtype), {})[slot] = tensor
        else:  # its strides say nothing of its storage
            groups[slot] = {slot: tensor.cpu().contiguous()}
    memories: list[Array] = []
    layouts = {}
    for group in groups.values():
        places = {slot: (tuple(t.shape), t.stride(), int(t.storage_offset())) for slot, t in group.items()}
        start = min(offset for _, _, offset in places.values())
        start = (start // _PAGE - 1) * _PAGE if start > _FAR else 0
        end = max(start, *(host.extent(*place) for place in places.values()))
        sample = next(iter(group.values()))
        span = sample.as_strided((end - start,), (1,), start)
        span = span.conj() if span.is_conj() else span
        memory = host.read(span._neg_view() if span.is_neg() else span)
        if memory is None:
            raise ValueError("its memory has been freed")
        memories.append(memory := memory.copy())
        for slot, tensor in group.items():
            shape, stride, offset = places[slot]
            offset = 0 if 0 in shape else offset - start
            layouts[slot] = replace(
                layout_of(snapshot.tensors[slot], len(memories) - 1, offset), stride=stride
            )
            view = view_of(memories, layouts[slot])
            if slot in snapshot.before and not tensor.is_conj() and not tensor.is_neg():
                view[...] = snapshot.before[slot].view(memory.dtype).reshape(shape)
            elif slot in snapshot.strays and memory.dtype.kind not in "biu":
                # The op destroyed the real ones.
                view[...] = np.random.default_rng(0).uniform(0.5, 1.5, shape)
    return memories, {slot: layouts[slot] for slot in snapshot.tensors}
