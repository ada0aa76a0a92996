"""Everything it takes to repeat a call: its tensors with their layout, and the state around it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from msgspec import Struct, structs
from numpy.lib.stride_tricks import as_strided

from pytest_msprobe.frameworks import nests
from pytest_msprobe.frameworks.torch import environment, host, npu, private
from pytest_msprobe.frameworks.torch.capture import arguments
from pytest_msprobe.frameworks.torch.capture.reading import Reading
from pytest_msprobe.frameworks.torch.catalog import Function
from pytest_msprobe.frameworks.torch.distributed import communication
from pytest_msprobe.frameworks.torch.references import BUILT_IN
from pytest_msprobe.frameworks.torch.replay import stand_ins
from pytest_msprobe.trace.records import Array

_FAR = 1 << 20  # a view this deep in its storage does not bring along all that lies before it
_PAGE = 4096


class Snapshot(Struct, gc=False):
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
    sharded: bool = (
        False  # ``tensors`` holds only this rank's parts, on which the call may mean another thing
    )
    generator: torch.Tensor | None = None
    written: tuple[str, ...] = ()
    strays: tuple[str, ...] = ()  # those of the written that the op does not declare
    backward: tuple[str, ...] = ()  # the outputs whose gradients are in ``tensors``, as grad.<slot>
    homes: dict[str, torch.device] = {}  # for tensors that the keeper has moved to disk
    forward_only: bool = False  # a rerun does not give the gradients that the call gives
    origins: dict[str, torch.device] = {}  # for tensors of which it holds a plain copy on the host
    zeroed: tuple[str, ...] = ()  # inputs that it has let go, since the gradient does not depend on them


def take(
    func: Callable[..., Any],
    function: Function,
    template: dict[str, Any],
    tensors: dict[str, torch.Tensor],
    readings: Mapping[str, Reading],
    declared: list[str],
    before: dict[str, Array],
    device: torch.device,
    autocast: str | None,
) -> Snapshot | None:
    """None if the call cannot be repeated safely. Nothing is copied yet."""
    if not (function.native or _is_harmless(function, template)):
        return None
    # No gradient goes back through a write to a stand-in.
    forward_only = not all(host.is_strided(host.unwrapped(tensors[slot])) for slot in declared)
    grad_enabled = torch.is_grad_enabled() and not function.kernel and not forward_only
    bases = {}
    for slot in declared if grad_enabled else ():  # the gradient of a written view goes through its base
        if (base := tensors[slot]._base) is not None and base.requires_grad:
            bases[f"base.{slot}"] = base
    held = {}
    same = {}
    needs_grad = []
    firsts = dict[int, str]()
    sharded = False
    unusual = {}
    for slot, tensor in tensors.items():
        reading = readings.get(slot)
        addressed = reading is not None and reading.address and reading.tensor is tensor
        if addressed and type(tensor) in host.PLAIN:
            held[slot] = tensor.detach()
        else:
            sharded |= (local := host.is_distributed(tensor))
            own = host.unwrapped(tensor) if local else tensor
            if (own.is_meta and not own.is_nested) or private.is_wrapped(own) or (local and bases):
                return None
            if host.is_ordinary(own):
                held[slot] = own.detach()
            elif local:
                return None
            else:
                unusual[slot] = own
                held[slot] = own if (plain := stand_ins.of(own)) is None else plain
        if (first := firsts.setdefault(id(tensor), slot)) != slot:
            same[slot] = first
        elif grad_enabled and tensor.requires_grad and not (bases and f"base.{slot}" in bases):
            needs_grad.append(slot)
    for slot, base in bases.items():
        held[slot] = base.detach()
        needs_grad.append(slot)
    if function.random:
        template = nests.rebuild(
            template, "", lambda _, leaf: leaf.clone_state() if isinstance(leaf, torch.Generator) else leaf
        )
    switches = environment.switches(function.name)
    snapshot = Snapshot(
        func,
        function,
        template,
        held,
        before,
        same,
        tuple(needs_grad),
        device,
        grad_enabled,
        autocast,
        switches,
        sharded,
        forward_only=forward_only,
    )
    return stand_ins.settle(snapshot, unusual, declared) if unusual else snapshot


def at_home(snapshot: Snapshot) -> Snapshot:
    """With every tensor on its own device again."""
    tensors = dict(snapshot.tensors)
    storages = dict[int, torch.UntypedStorage]()
    for slot, device in snapshot.homes.items():
        if device.type != "cpu":
            storage = tensors[slot].untyped_storage()
            if storage._cdata not in storages:
                storages[storage._cdata] = (
                    torch.empty(0, dtype=torch.uint8).set_(storage).to(device).untyped_storage()
                )
            tensors[slot] = host.like(tensors[slot], storages[storage._cdata])
    return structs.replace(snapshot, tensors=tensors, homes={})


def _is_harmless(function: Function, named: dict[str, Any]) -> bool:
    """Whether a user's op can be repeated: it may talk to other ranks, or change an object that it is given.

    One that is seen to launch a collective loses its snapshot afterwards.
    """
    at_risk = (function.foreign or function.name not in BUILT_IN) and communication.has_peers()
    if at_risk and (function.communicates or not communication.is_listened_to()):
        return False
    return all(arguments.is_simple(leaf) for _, leaf in nests.leaves(named, ""))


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
            if slot in snapshot.origins:
                layouts[slot] = replace(layouts[slot], device=str(snapshot.origins[slot]))
            view = view_of(memories, layouts[slot])
            if slot in snapshot.before and not tensor.is_conj() and not tensor.is_neg():
                view[...] = snapshot.before[slot].view(memory.dtype).reshape(shape)
            elif slot in snapshot.strays and memory.dtype.kind not in "biu":
                # The op destroyed the real ones.
                view[...] = np.random.default_rng(0).uniform(0.5, 1.5, shape)
    return memories, {slot: layouts[slot] for slot in snapshot.tensors}
