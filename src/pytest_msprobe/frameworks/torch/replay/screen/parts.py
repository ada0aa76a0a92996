"""Split a huge call into smaller ones, which the full check can take one at a time."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import torch
from msgspec import structs

from pytest_msprobe.frameworks.torch import npu
from pytest_msprobe.frameworks.torch.replay.screen import axes, blocks
from pytest_msprobe.frameworks.torch.replay.screen.operands import Operands, row_block_slices
from pytest_msprobe.frameworks.torch.replay.snapshot import Snapshot
from pytest_msprobe.trace.fingerprint import flatten

PART = 1 << 19  # The elements in a part. The full check holds a dozen or more float64 arrays of this size.


def split_into_smaller_calls(call: Operands) -> Iterator[tuple[Snapshot, dict[str, torch.Tensor]]]:
    """Yield each smaller call with its share of the results, or nothing if a result sums over them all."""
    snapshot = call.snapshot
    if call.size <= 2 * PART or snapshot.undeclared_writes or (split := axes.find_best_split(call)) is None:
        return
    _, mean_factors = blocks.with_sum_reduction(call)
    if call.results.keys() - split.axes.keys() or mean_factors:
        return
    if any(npu.private_format(tensor) is not None for tensor in snapshot.tensors.values()):
        return
    for rows in row_block_slices(split.length, call.size // split.length, PART):
        before = {
            slot: flatten(split.cut(call.inputs[slot], slot, rows))
            for slot in snapshot.before.keys() & call.inputs
        }
        tensors = _slice_tensors(snapshot.tensors, split, rows)
        tensors |= {slot: tensors[first] for slot, first in snapshot.same.items()}
        yield (
            structs.replace(snapshot, tensors=tensors, before=before),
            _slice_tensors(call.results, split, rows),
        )


def _slice_tensors(
    tensors: Mapping[str, torch.Tensor], split: axes.Split, rows: slice
) -> dict[str, torch.Tensor]:
    return {slot: split.cut(tensor, slot, rows) for slot, tensor in tensors.items()}
