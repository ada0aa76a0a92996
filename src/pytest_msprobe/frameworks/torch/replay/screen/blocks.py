"""Screen a call by rerunning it in float64 as many small calls, each on a block of its rows."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch
from msgspec import structs

from pytest_msprobe.frameworks.torch.replay import execute
from pytest_msprobe.frameworks.torch.replay.screen import arithmetic, axes
from pytest_msprobe.frameworks.torch.replay.screen.operands import Operands, row_block_slices
from pytest_msprobe.frameworks.torch.replay.snapshot import Snapshot
from pytest_msprobe.judge.call.replay import Arrays, CannotReplay, OutputPart
from pytest_msprobe.judge.skips import Skip
from pytest_msprobe.trace.records import Array
from pytest_msprobe.trace.slots import argument_slot, is_written_slot, written_slot

# These are ATen's codes for the reduction of a loss.
_MEAN = 1
_SUM = 2


def parts_with_references(call: Operands, split: axes.Split) -> Iterator[OutputPart]:
    """Yield each block of each output that is cut, and then each output that is a sum over the blocks."""
    snapshot, factors = with_sum_reduction(call)
    # A norm may write its running statistics, or fail to, and does not say so.
    tracked = [
        slot for slot in snapshot.function.running_statistics if slot in call.inputs and not snapshot.backward
    ]
    tracked = [slot for slot in tracked if call.inputs[slot].ndim == 1]
    if not snapshot.backward and set(snapshot.undeclared_writes) - set(tracked):
        return
    totals = {slot: np.zeros(ours.shape) for slot, ours in call.outputs.items() if slot not in split.axes}
    by_numpy = arithmetic.supports_call(call)
    for rows in row_block_slices(split.length, call.size // split.length):
        inputs = {slot: split.cut(array, slot, rows) for slot, array in call.inputs.items()}
        found = (
            arithmetic.compute_block_results(call, inputs)
            if by_numpy
            else _rerun_block(call, snapshot, inputs, tracked)
        )
        for slot, ours in call.outputs.items():
            exact = found[slot]
            if slot not in totals:
                exact = _scale_by_factor(exact, factors.get(slot))
                yield OutputPart(
                    slot, split.cut(ours, slot, rows), exact, before=_values_before(slot, inputs)
                )
            elif exact.shape == ours.shape and exact.dtype == np.float64:
                totals[slot] += exact
            else:
                raise CannotReplay(Skip.NO_SUM_OF_BLOCKS)
    for slot, total in totals.items():
        yield OutputPart(
            slot,
            call.outputs[slot],
            _scale_by_factor(total, factors.get(slot)),
            before=_values_before(slot, call.inputs),
        )


def _rerun_block(call: Operands, snapshot: Snapshot, inputs: Arrays, tracked: list[str]) -> Arrays:
    """Run the op in float64 on one block. ``tracked`` is the slots of its running statistics."""
    tensors = {slot: _float64_tensor(array) for slot, array in inputs.items()}
    found = execute.execute_snapshot(snapshot, tensors, execute.FLOAT64_ON_CPU)
    for slot in tracked:
        if written_slot(slot) in call.outputs:
            found[written_slot(slot)] = tensors[slot]
        elif not np.array_equal(tensors[slot].detach().numpy(), inputs[slot]):
            raise CannotReplay(Skip.STATISTICS_UNCHANGED)
    if _call_lacks_an_output(call, found):
        raise CannotReplay(Skip.OUTPUT_MISSING)
    return {slot: tensor.detach().numpy() for slot, tensor in found.items()}


def _values_before(slot: str, inputs: Arrays) -> Array | None:
    """Return the old values of a written argument, or None for any other output."""
    return inputs.get(argument_slot(slot)) if is_written_slot(slot) else None


def _float64_tensor(array: Array) -> torch.Tensor:
    return torch.from_numpy(np.array(array, execute.FLOAT64_ON_CPU.dtype(array.dtype), order="C"))


def _scale_by_factor(array: Array, factor: float | None) -> Array:
    return array if factor is None else np.asarray(array * factor)


def _call_lacks_an_output(call: Operands, found: execute.Tensors) -> bool:
    """Whether the rerun gives an output that the call did not. A returned argument counts as written."""
    snapshot = call.snapshot
    if snapshot.written and not snapshot.undeclared_writes and not snapshot.backward:
        return any(slot not in call.outputs for slot in found if not slot.startswith("out"))
    return any(slot not in call.outputs for slot in found if slot not in snapshot.function.scratch)


def with_sum_reduction(call: Operands) -> tuple[Snapshot, dict[str, float]]:
    """Turn a loss that takes a mean into one that sums, since sums can be added over blocks.

    Returns the call, and the factor by which to scale each output. Any other call is returned as it is.
    """
    snapshot = call.snapshot
    if call.name in ("cross_entropy", "nll_loss") and snapshot.arguments.get("reduction") == "mean":
        summed = structs.replace(snapshot, arguments=snapshot.arguments | {"reduction": "sum"})
        scaled = list(call.outputs)
        ignored = snapshot.arguments.get("ignore_index", -100)
    elif call.name == "nll_loss_forward" and snapshot.arguments.get("3") == _MEAN:
        summed = structs.replace(snapshot, arguments=snapshot.arguments | {"3": _SUM})
        scaled = ["out.0"]
        ignored = snapshot.arguments["4"]
    else:
        return snapshot, {}
    target = call.inputs[call.slot(1, "target")]
    weight = call.inputs.get(call.slot(2, "weight"))
    if target.dtype.kind not in "iu":  # The target holds the probability of each class.
        count = float(target.size // target.shape[1])
    elif weight is None:
        count = float(np.count_nonzero(target != ignored))
    else:
        count = float(weight[target[target != ignored]].sum(dtype=np.float64))
    return summed, dict.fromkeys(scaled, 1 / count)
