"""Redo a call in float64 as many small calls, each on a block of its rows."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch
from msgspec.structs import replace

from pytest_msprobe.frameworks.torch.replay import execute
from pytest_msprobe.frameworks.torch.replay.screen import arithmetic, axes
from pytest_msprobe.frameworks.torch.replay.screen.operands import Operands, spans
from pytest_msprobe.frameworks.torch.replay.snapshot import Snapshot
from pytest_msprobe.judge.call.replay import Arrays, NotRedone, Piece
from pytest_msprobe.trace.records import Array
from pytest_msprobe.trace.slots import argument_slot, is_written_slot, written_slot

_PRECISELY = execute.Manner("cpu", torch.float64)
_MEAN, _SUM = 1, 2  # a kernel's words for the reduction of a loss


def pieces(call: Operands, split: axes.Split) -> Iterator[Piece]:
    snapshot, factors = summing(call)
    # A norm may write its running statistics, or fail to, and does not say so.
    tracked = [slot for slot in snapshot.function.tracks if slot in call.given and not snapshot.backward]
    tracked = [slot for slot in tracked if call.given[slot].ndim == 1]
    if not snapshot.backward and set(snapshot.strays) - set(tracked):
        return
    totals = {slot: np.zeros(ours.shape) for slot, ours in call.answers.items() if slot not in split.axes}
    simple = arithmetic.covers(call)
    for rows in spans(split.length, call.size // split.length):
        inputs = {slot: split.cut(array, slot, rows) for slot, array in call.given.items()}
        found = arithmetic.evaluate(call, inputs) if simple else _redo(call, snapshot, inputs, tracked)
        for slot, ours in call.answers.items():
            exact = found[slot]
            if slot not in totals:
                exact = _scaled(exact, factors.get(slot))
                yield Piece(slot, split.cut(ours, slot, rows), exact, before=_before(slot, inputs))
            elif exact.shape == ours.shape and exact.dtype == np.float64:
                totals[slot] += exact
            else:
                raise NotRedone("one of its outputs is no sum over the blocks")
    for slot, total in totals.items():
        yield Piece(
            slot, call.answers[slot], _scaled(total, factors.get(slot)), before=_before(slot, call.given)
        )


def _redo(call: Operands, snapshot: Snapshot, inputs: Arrays, tracked: list[str]) -> Arrays:
    tensors = {slot: _widened(array) for slot, array in inputs.items()}
    found = execute.run(snapshot, tensors, _PRECISELY)
    for slot in tracked:
        if written_slot(slot) in call.answers:
            found[written_slot(slot)] = tensors[slot]
        elif not np.array_equal(tensors[slot].detach().numpy(), inputs[slot]):
            raise NotRedone("it left its statistics as they were")
    if _lacks_an_output(call, found):
        raise NotRedone("it lacks an output")
    return {slot: tensor.detach().numpy() for slot, tensor in found.items()}


def _before(slot: str, inputs: Arrays) -> Array | None:
    return inputs.get(argument_slot(slot)) if is_written_slot(slot) else None


def _widened(array: Array) -> torch.Tensor:
    return torch.from_numpy(np.array(array, _PRECISELY.dtype(array.dtype), order="C"))


def _scaled(array: Array, factor: float | None) -> Array:
    return array if factor is None else np.asarray(array * factor)


def _lacks_an_output(call: Operands, found: execute.Tensors) -> bool:
    """Whether the baseline gives more than the call did. An argument that is returned counts as written."""
    snapshot = call.snapshot
    if snapshot.written and not snapshot.strays and not snapshot.backward:
        return any(slot not in call.answers for slot in found if not slot.startswith("out"))
    return any(slot not in call.answers for slot in found if slot not in snapshot.function.scratch)


def summing(call: Operands) -> tuple[Snapshot, dict[str, float]]:
    """The mean of a loss is no sum of the blocks' means. Gives a call that sums, and what to scale it by."""
    snapshot = call.snapshot
    if call.name in ("cross_entropy", "nll_loss") and snapshot.arguments.get("reduction") == "mean":
        summed = replace(snapshot, arguments=snapshot.arguments | {"reduction": "sum"})
        scaled = list(call.answers)
        ignored = snapshot.arguments.get("ignore_index", -100)
    elif call.name == "nll_loss_forward" and snapshot.arguments.get("3") == _MEAN:
        summed = replace(snapshot, arguments=snapshot.arguments | {"3": _SUM})
        scaled = ["out.0"]
        ignored = snapshot.arguments["4"]
    else:
        return snapshot, {}
    target = call.given[call.slot(1, "target")]
    weight = call.given.get(call.slot(2, "weight"))
    if target.dtype.kind not in "iu":  # the probability of each class
        count = float(target.size // target.shape[1])
    elif weight is None:
        count = float(np.count_nonzero(target != ignored))
    else:
        count = float(weight[target[target != ignored]].sum(dtype=np.float64))
    return summed, dict.fromkeys(scaled, 1 / count)
