"""Screen embeddings and their gradients, which touch few rows of a large table."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pytest_msprobe.frameworks.torch.replay.screen.operands import Operands, row_block_slices
from pytest_msprobe.judge.call.replay import OutputPart
from pytest_msprobe.trace.records import Array
from pytest_msprobe.trace.slots import gradient_slot


@dataclass(frozen=True)
class Lookup:
    """A lookup of rows in an embedding table, or the gradient of one."""

    indices: Array
    shape: tuple[int, ...]  # of the table
    source: Array  # the table or, going backward, the gradient of the rows that were looked up
    slot: str  # of the result
    backward: bool
    padding: int | None = None  # the row that gets no gradient


def match_embedding(call: Operands) -> Lookup | None:
    """Describe the call if it is an embedding with no special options, or its dense gradient."""
    if call.name not in ("embedding", "embedding_dense_backward") or not call.has_no_writes_or_aliases:
        return None
    given = call.inputs
    backward = bool(call.snapshot.backward)
    if call.name == "embedding_dense_backward":
        if backward or call.option(4, "scale_grad_by_freq"):
            return None
        shape = (call.option(2, "num_weights"), given["0"].shape[-1])
        padding = call.option(3, "padding_idx")
        return Lookup(given["1"], shape, source=given["0"], slot="out", backward=True, padding=padding)
    functional = getattr(call.snapshot.func, "__module__", None) == "torch.nn.functional"
    # F.embedding takes the indices first, and torch.embedding takes the table first.
    table = call.slot(1 if functional else 0, "weight")
    indices = call.slot(0 if functional else 1, "input", "indices")
    # All further options change what is computed: max_norm, scale_grad_by_freq and sparse.
    known = (table, indices, call.slot(2, "padding_idx"), "norm_type")
    if any(value for key, value in call.snapshot.arguments.items() if key not in known):
        return None
    shape = given[table].shape
    padding = call.option(2, "padding_idx")
    if len(shape) != 2:
        return None
    if not backward:
        return Lookup(given[indices], shape, source=given[table], slot="out", backward=False)
    if functional and padding is not None:
        padding %= shape[0]
    return Lookup(
        given[indices],
        shape,
        source=given["grad.out"],
        slot=gradient_slot(table),
        backward=True,
        padding=padding,
    )


def parts_with_references(call: Operands, lookup: Lookup) -> Iterator[OutputPart]:
    """Yield the rows that were looked up or, going backward, the touched and then the untouched rows."""
    ours = call.outputs[lookup.slot]
    indices = lookup.indices.reshape(-1)
    width = lookup.shape[1]
    if ours.shape != (lookup.shape if lookup.backward else (*lookup.indices.shape, width)):
        return
    if indices.min() < 0 or indices.max() >= lookup.shape[0]:  # The baseline would raise.
        return
    ours = ours.reshape(-1, width)
    source = lookup.source.reshape(-1, width)
    if not lookup.backward:
        for run in row_block_slices(len(indices), width):
            yield OutputPart(lookup.slot, ours[run], source[indices[run]])
        return
    positions = np.argsort(indices)
    positions = positions[indices[positions] != lookup.padding]
    rows, starts = np.unique(indices[positions], return_index=True)
    sources = np.split(positions, starts[1:])
    for run in row_block_slices(len(rows), width):
        sums = [source[group].sum(0, dtype=np.float64) for group in sources[run]]
        yield OutputPart(lookup.slot, ours[rows[run]], np.stack(sums))
    others = np.setdiff1d(np.arange(len(ours)), rows)
    for run in row_block_slices(len(others), width):
        untouched = ours[others[run]]
        yield OutputPart(lookup.slot, untouched, np.zeros(untouched.shape, untouched.dtype))
