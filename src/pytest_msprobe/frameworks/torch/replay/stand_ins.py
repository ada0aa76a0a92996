"""Choose what a snapshot holds in place of a sparse, nested or subclassed tensor.

A stand-in is a plain strided tensor with the same numbers, which a rerun can widen to float64 or perturb.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
from msgspec import structs

from pytest_msprobe.frameworks import nests
from pytest_msprobe.frameworks.torch import host, private, subclasses
from pytest_msprobe.frameworks.torch.replay import layouts
from pytest_msprobe.trace.slots import forward_slot

if TYPE_CHECKING:
    from pytest_msprobe.frameworks.torch.replay.snapshot import Snapshot

# These ops show how a sparse tensor is stored, and a stand-in keeps neither duplicates nor their order.
_EXPOSE_SPARSE_STORAGE = ("_values", "_indices")


def stand_in_for(tensor: torch.Tensor) -> torch.Tensor | None:
    """Return a plain tensor with the same numbers, or None if there is none."""
    if private.is_wrapped(tensor) or tensor.is_quantized or subclasses.is_placeholder(tensor):
        return None
    if host.is_strided(tensor):
        return tensor.as_subclass(torch.Tensor).detach()
    if layouts.has_layout(tensor):
        return layouts.stand_in(tensor)
    plain = subclasses.plain_form(tensor)
    return None if plain is None else layouts.stand_in(plain)


def complete_snapshot(
    snapshot: Snapshot, unusual: Mapping[str, torch.Tensor], declared: list[str]
) -> Snapshot | None:
    """Decide for each ``unusual`` tensor whether reruns get its stand-in or the tensor itself.

    On entry the snapshot holds the stand-in, or the tensor if it has none. ``declared`` is the slots that the
    op says it writes. Returns None if the call cannot be rerun.
    """
    originals = {}
    patterns = {}
    is_dispatched = isinstance(snapshot.func, private.OpOverload | private.OpPacket)
    is_python = not snapshot.function.native and not is_dispatched
    for slot, tensor in unusual.items():
        lacks_stand_in = snapshot.tensors[slot] is tensor
        shows_storage = tensor.is_sparse and snapshot.function.name in _EXPOSE_SPARSE_STORAGE
        # The user's own code may look inside a wrapper.
        looks_inside = is_python and subclasses.holds_tensors(tensor) and not layouts.has_layout(tensor)
        constant = slot not in declared and slot not in snapshot.needs_grad
        if lacks_stand_in and snapshot.function.native and not subclasses.is_placeholder(tensor):
            return None  # A rerun would only compare the kernel with itself.
        if lacks_stand_in or shows_storage or (looks_inside and constant):
            originals[slot] = tensor
        elif layouts.has_layout(tensor):
            patterns[slot] = tensor.detach().clone() if slot in declared else tensor.detach()
        if not lacks_stand_in and not host.is_strided(tensor):
            snapshot.origins = snapshot.origins | {slot: tensor.device}
    if patterns:
        written = tuple(slot for slot in declared if slot in patterns)
        snapshot.func = layouts.CallOnStandIns(snapshot.func, patterns, written)
    return _with_original_tensors(snapshot, originals, declared)


def _with_original_tensors(
    snapshot: Snapshot, tensors: Mapping[str, torch.Tensor], declared: list[str]
) -> Snapshot | None:
    """Make reruns get these very tensors. Returns None if that could change them or their gradients."""
    if not tensors:
        return snapshot
    if any(slot in declared or slot in snapshot.needs_grad for slot in tensors):
        return None
    return structs.replace(
        snapshot,
        arguments=nests.map_leaves(snapshot.arguments, "", lambda slot, leaf: tensors.get(slot, leaf)),
        tensors={slot: held for slot, held in snapshot.tensors.items() if slot not in tensors},
        before={slot: copy for slot, copy in snapshot.before.items() if slot not in tensors},
        same={slot: first for slot, first in snapshot.same.items() if slot not in tensors},
    )


def with_gradient_stand_ins(
    snapshot: Snapshot, grads: Mapping[str, torch.Tensor]
) -> tuple[Snapshot, dict[str, torch.Tensor]] | None:
    """Return the snapshot and the incoming gradients, with a stand-in for each unusual gradient.

    Returns None if one of them has no stand-in.
    """
    if all(map(host.is_ordinary, grads.values())):
        return snapshot, dict(grads)
    plain = {}
    patterns = {}
    origins = dict(snapshot.origins)
    for slot, grad in grads.items():
        if (held := stand_in_for(grad)) is None:
            return None
        plain[slot] = held
        if not host.is_strided(grad):
            origins[slot] = grad.device
        if layouts.has_layout(grad):
            patterns[forward_slot(slot)] = grad.detach()
    func = layouts.CallWithStandInGradients(snapshot.func, patterns) if patterns else snapshot.func
    return structs.replace(snapshot, func=func, origins=origins), plain
