"""Make a recorded call anew with other tensors."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Literal

import numpy as np
import torch
from msgspec import structs

from pytest_msprobe.frameworks import nests
from pytest_msprobe.frameworks.protocol import Baseline
from pytest_msprobe.frameworks.torch import catalog, host
from pytest_msprobe.frameworks.torch.replay import execute
from pytest_msprobe.frameworks.torch.replay.execute import AS_IT_WAS, Tensors
from pytest_msprobe.frameworks.torch.replay.rerun import Redo
from pytest_msprobe.frameworks.torch.replay.snapshot import Layout, Snapshot, freeze, layout_of, view_of
from pytest_msprobe.judge.call.replay import NotRedone
from pytest_msprobe.repro.sample import Arrangement, Sample
from pytest_msprobe.trace.fingerprint import flatten
from pytest_msprobe.trace.records import Array
from pytest_msprobe.trace.slots import gradient_slot, is_gradient_slot, is_written_slot, written_slot

_INTERNAL = re.compile(r"^_|^native_|backward|cudnn|mkldnn")
_UNCHECKED = re.compile(r"lstm|gru|rnn")
_MOST_AXES = 8  # a lone integer up to this is more likely an axis than a size


def sample_of(snapshot: Snapshot, memories: list[Array], layouts: dict[str, Layout]) -> Sample:
    if catalog.READS_STRIDES.search(snapshot.function.name) or any(s.startswith("base.") for s in layouts):
        raise NotRedone("its arguments are tied to one layout")
    own = {slot: layout for slot, layout in layouts.items() if slot not in snapshot.same}
    return Sample(
        {slot: view_of(memories, layout) for slot, layout in own.items()},
        {slot: Arrangement.of(layout.shape, layout.stride, layout.offset) for slot, layout in own.items()},
        {
            slot: leaf
            for slot, leaf in nests.leaves(snapshot.arguments, "")
            if type(leaf) is int and leaf > (1 if "." in slot else _MOST_AXES)
        },
        _freedom(snapshot),
    )


def _freedom(snapshot: Snapshot) -> Literal["any", "batch", "values"]:
    name = snapshot.function.name
    if not snapshot.function.native:
        return "any"
    indexed = any(tensor.dtype in (torch.int32, torch.int64) for tensor in snapshot.tensors.values())
    if _UNCHECKED.search(name) or (indexed and _INTERNAL.search(name)):
        return "values"
    return "batch" if _INTERNAL.search(name) else "any"


def _tensor(like: torch.Tensor, values: Array, arrangement: Arrangement) -> torch.Tensor:
    memory, stride = arrangement.store(values)
    layout = replace(layout_of(like, 0, arrangement.offset), shape=values.shape, stride=stride)
    return execute.laid_out([memory], {"": layout}, {}, AS_IT_WAS)[""]


def perform(original: Snapshot, sample: Sample, baseline: Baseline) -> tuple[Snapshot, Tensors]:
    """The new call and its results. Raises NotRedone if the baseline or the op refuses the sample."""
    tensors = {
        slot: _tensor(original.tensors[slot], values, sample.arrangements[slot])
        for slot, values in sample.values.items()
        if not is_gradient_slot(slot)
    }
    tensors = {s: tensors[original.same.get(s, s)] for s in original.tensors if not is_gradient_slot(s)}
    first = next(iter(tensors), "").partition(".")[0]
    snapshot = structs.replace(
        original,
        arguments=nests.rebuild(original.arguments, "", sample.sizes.get),
        tensors=tensors,
        before={
            slot: flatten(array)
            for slot, array in execute.arrays(tensors).items()
            if original.function.reads(slot.partition(".")[0], first, original.arguments)
        },
        written=tuple(slot for slot in original.written if slot not in original.strays),
        strays=(),
        backward=(),
    )
    # The baseline goes first: where it raises for an index out of range, a device may be lost for good.
    Redo(snapshot, {}, lambda: freeze(snapshot), baseline).redo("precise")
    try:
        forward, outputs = _forward(snapshot)
        return _backward(forward, outputs, original, sample) if original.backward else (forward, outputs)
    except Exception as error:
        raise NotRedone(f"the op raised {type(error).__name__}") from None


def _forward(snapshot: Snapshot) -> tuple[Snapshot, Tensors]:
    copies = execute.laid_out(*freeze(snapshot), {}, AS_IT_WAS)
    outputs = execute.run(snapshot, copies, AS_IT_WAS)
    written = {id(copies[slot]) for slot in snapshot.written}
    strays = tuple(
        slot
        for slot, before in snapshot.before.items()
        if id(copies[slot]) not in written
        and np.asarray(host.read(copies[slot])).tobytes() != before.tobytes()
    )
    results = {slot: t for slot, t in outputs.items() if is_written_slot(slot) or id(t) not in written}
    results |= {written_slot(slot): copies[slot] for slot in strays}
    return structs.replace(snapshot, written=snapshot.written + strays, strays=strays), results


def _backward(
    forward: Snapshot, outputs: Tensors, original: Snapshot, sample: Sample
) -> tuple[Snapshot, Tensors]:
    """The gradients are cut or repeated to fit the outputs, whose sizes follow from the inputs'."""
    tensors = dict(forward.tensors)
    for output in original.backward:
        values = sample.values[slot := gradient_slot(output)]
        for axis, size in enumerate(outputs[output].shape):
            values = np.take(values, np.arange(size), axis, mode="wrap")
        tensors[slot] = _tensor(original.tensors[slot], values, sample.arrangements[slot])
    snapshot = structs.replace(forward, tensors=tensors, backward=original.backward)
    return snapshot, execute.run(snapshot, execute.laid_out(*freeze(snapshot), {}, AS_IT_WAS), AS_IT_WAS)
