"""Calls whose results are their arguments' own memory. Only the layout can be wrong."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch

from pytest_msprobe.frameworks.torch import host, npu
from pytest_msprobe.frameworks.torch.replay import execute
from pytest_msprobe.frameworks.torch.replay.screen.operands import Operands
from pytest_msprobe.judge.call.replay import Piece
from pytest_msprobe.trace.slots import gradient_slot

# With nothing to change, they return their argument. In float64 they would have something to change.
_CASTS = ("to", "float", "half", "bfloat16", "type_as")
_MAY_ALIAS = (*_CASTS, "contiguous", "getitem", "dropout")
_PASS_GRADIENT_ON = ("add", "add_", "clone")


def only_aliases(call: Operands) -> bool:
    snapshot = call.snapshot
    if snapshot.backward and call.name in _PASS_GRADIENT_ON:
        # Any further argument, such as alpha, or a tensor that is given twice, scales the gradient.
        if snapshot.same or not snapshot.arguments.keys() <= {"0", "1"}:
            return False
        if any(call.given[slot].shape != _source(call).shape for slot in snapshot.needs_grad):
            return False
    elif snapshot.written or not (snapshot.function.view or call.name in _MAY_ALIAS):
        return False
    source = _source(call)
    return len(snapshot.backward) <= 1 and all(_shares(result, source) for result in call.results.values())


def pieces(call: Operands) -> Iterator[Piece]:
    """The baseline does the call on memory that is never touched, and must lay its results out alike."""
    snapshot = call.snapshot
    source = _source(call)
    if call.name in _PASS_GRADIENT_ON:
        blank = _blank(source, source.dtype)
        expected = {gradient_slot(slot): blank for slot in snapshot.needs_grad}
    else:
        floats = None if call.name in _CASTS else torch.float64
        blanks = {
            slot: _blank(tensor, floats if floats and tensor.is_floating_point() else tensor.dtype)
            for slot, tensor in snapshot.tensors.items()
        }
        blank = blanks[_source_slot(call)]
        expected = execute.run(snapshot, blanks, execute.Manner("cpu", floats))
    if expected.keys() != call.results.keys():
        return
    for slot, ours in call.results.items():
        if _shares(expected[slot], blank) and _layout(expected[slot], blank) == _layout(ours, source):
            yield Piece(slot, call.answers[slot], call.answers[slot])


def _source_slot(call: Operands) -> str:
    snapshot = call.snapshot
    return gradient_slot(snapshot.backward[0]) if snapshot.backward else next(iter(snapshot.tensors))


def _source(call: Operands) -> torch.Tensor:
    return call.snapshot.tensors[_source_slot(call)]


def _shares(result: torch.Tensor, source: torch.Tensor) -> bool:
    return (
        host.is_ordinary(result)
        and result.untyped_storage()._cdata == source.untyped_storage()._cdata
        and (result.dtype, result.is_neg()) == (source.dtype, source.is_neg())
        and npu.private_format(source) is None
    )


def _blank(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Zeros with the tensor's strides. Pages that are never written take no memory."""
    length = max(host.extent(tuple(tensor.shape), tensor.stride(), 0), 1)
    memory = torch.from_numpy(np.zeros(length * dtype.itemsize, np.uint8)).view(dtype)
    return memory.as_strided(tensor.shape, tensor.stride()).detach()


def _layout(view: torch.Tensor, base: torch.Tensor) -> tuple[object, ...]:
    steps = [step for step, length in zip(view.stride(), view.shape, strict=True) if length > 1]
    return view.shape, steps, view.storage_offset() - base.storage_offset()
