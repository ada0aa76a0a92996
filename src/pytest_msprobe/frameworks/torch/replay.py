"""Run one recorded call again, forward or backward, on copies of its tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided

from pytest_msprobe.frameworks.torch import arguments, environment, host, script
from pytest_msprobe.frameworks.torch.aside import aside
from pytest_msprobe.frameworks.torch.snapshot import Layout, Snapshot, freeze
from pytest_msprobe.repro.case import Case
from pytest_msprobe.trace.fingerprint import flatten
from pytest_msprobe.trace.records import Array


@dataclass
class Replay:
    """Holds the call's tensors, detached, and copies them only when someone takes a second look."""

    snapshot: Snapshot
    results: dict[str, torch.Tensor] = field(default_factory=dict)

    @cached_property
    def _frozen(self) -> tuple[list[Array], dict[str, Layout]]:
        return aside(lambda: freeze(self.snapshot))

    def inputs(self) -> Mapping[str, Array]:
        memories, layouts = self._frozen
        return {
            slot: _wide(_view(memories, layout))
            for slot, layout in layouts.items()
            if slot not in self.snapshot.same
        }

    def outputs(self) -> Mapping[str, Array]:
        return self._outputs

    @cached_property
    def _outputs(self) -> Mapping[str, Array]:
        return aside(lambda: _arrays(self.results))

    def rerun(
        self, inputs: Mapping[str, Array], *, precise: bool, arguments: Mapping[str, Any] | None = None
    ) -> Mapping[str, Array] | None:
        snapshot = self.snapshot
        on_host = snapshot.device.type == "cpu"
        if precise and not on_host and (snapshot.generator is not None or not snapshot.function.native):
            return None
        frozen = self._frozen
        try:
            return aside(
                lambda: _arrays(_run(snapshot, _build(*frozen, inputs, precise), precise, arguments or {}))
            )
        except (
            Exception
        ):  # no float64 kernel, an argument that cannot be restored, ...: the judge does without
            return None

    def case(self, slot: str, root: Path) -> Case:
        return script.write_case(self.snapshot, *self._frozen, slot, root)


def _wide(array: Array) -> Array:
    with np.errstate(all="ignore"):
        return flatten(array).astype(np.float64)


def _arrays(tensors: Mapping[str, torch.Tensor]) -> dict[str, Array]:
    return {
        slot: _wide(array) for slot, tensor in tensors.items() if (array := host.read(tensor)) is not None
    }


def _view(memories: list[Array], layout: Layout) -> Array:
    memory = memories[layout.memory]
    return as_strided(
        memory[layout.offset :], layout.shape, [step * memory.itemsize for step in layout.stride]
    )


def _build(
    frozen: list[Array], layouts: Mapping[str, Layout], inputs: Mapping[str, Array], precise: bool
) -> dict[str, torch.Tensor]:
    """Fresh tensors with the strides, offsets and aliasing of the originals."""
    with np.errstate(all="ignore"):
        memories = [
            memory.astype(
                memory.dtype
                if not precise or memory.dtype.kind in "biu"
                else "c16"
                if memory.dtype.kind == "c"
                else "f8"
            )
            for memory in frozen
        ]
        for slot, flat in inputs.items():
            view = _view(memories, layouts[slot])
            view[...] = (flat.view("c16") if view.dtype.kind == "c" else flat).reshape(view.shape)
    devices = {layout.memory: "cpu" if precise else layout.device for layout in layouts.values()}
    storages = [host.to_torch(memory).to(devices[number]) for number, memory in enumerate(memories)]
    tensors = {}
    for slot, layout in layouts.items():
        tensor = storages[layout.memory].as_strided(layout.shape, layout.stride, layout.offset)
        tensor = tensor.conj() if layout.conj else tensor
        tensors[slot] = (tensor._neg_view() if layout.neg else tensor).data
    return tensors


def _restore(
    snapshot: Snapshot, tensors: Mapping[str, torch.Tensor], precise: bool
) -> Callable[[str, Any], Any]:
    def restore(slot: str, leaf: Any) -> Any:
        if slot in tensors:
            return tensors[slot]
        if isinstance(leaf, torch.Generator):
            return leaf.clone_state()
        if precise and isinstance(leaf, torch.dtype) and snapshot.function.name != "view":
            return torch.float64 if leaf.is_floating_point else torch.complex128 if leaf.is_complex else leaf
        return "cpu" if precise and arguments.is_device(leaf) else leaf

    return restore


def _run(
    snapshot: Snapshot, tensors: dict[str, torch.Tensor], precise: bool, old: Mapping[str, Any]
) -> dict[str, torch.Tensor]:
    leaves = {slot: tensors[slot].requires_grad_() for slot in snapshot.needs_grad}
    for slot in snapshot.written:  # autograd forbids writing to a leaf
        if (base := f"base.{slot}") in leaves:
            view, tensors[base] = tensors[slot], leaves[base].clone()
            offset = view.storage_offset() - leaves[base].storage_offset()
            tensors[slot] = tensors[base].as_strided(view.shape, view.stride(), offset)
        elif slot in leaves:
            tensors[slot] = leaves[slot].clone()
    tensors |= {slot: tensors[first] for slot, first in snapshot.same.items()}
    named = arguments.rebuild(snapshot.arguments, "", _restore(snapshot, tensors, precise))
    for key, value in old.items():
        named[key] = arguments.from_literal(value)
    args, kwargs = arguments.split({key: value for key, value in named.items() if old.get(key) is not ...})
    if snapshot.generator is not None:
        environment.set_generator_state(snapshot.generator, snapshot.device)
    with ExitStack() as stack:
        stack.enter_context(torch.set_grad_enabled(snapshot.grad_enabled))
        if snapshot.autocast and not precise:
            stack.enter_context(torch.autocast(snapshot.device.type, getattr(torch, snapshot.autocast)))
        outputs = arguments.tensors_in(snapshot.func(*args, **kwargs), "out")
    outputs |= {f"after.{slot}": tensors[slot] for slot in snapshot.written}
    if not snapshot.backward:
        return outputs
    outputs |= {
        f"after.{slot}": tensors[f"base.{slot}"] for slot in snapshot.written if f"base.{slot}" in leaves
    }
    roots = [outputs[slot] for slot in snapshot.backward]
    incoming = [
        tensors[f"grad.{slot}"].to(root.dtype) for slot, root in zip(snapshot.backward, roots, strict=True)
    ]
    grads = torch.autograd.grad(roots, list(leaves.values()), incoming, allow_unused=True)
    return {f"grad.{slot}": grad for slot, grad in zip(leaves, grads, strict=True) if grad is not None}
