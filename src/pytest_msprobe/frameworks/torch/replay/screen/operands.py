"""A call's arguments and results as NumPy arrays."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from pytest_msprobe.frameworks.torch.replay.snapshot import Snapshot
from pytest_msprobe.judge.call.replay import Arrays
from pytest_msprobe.trace.slots import gradient_slot

BLOCK = 1 << 17  # The elements in a block. A few float64 arrays of this size stay in the processor's cache.


@dataclass(frozen=True)
class Operands:
    """A call that is being screened, with its tensors as NumPy arrays by slot."""

    snapshot: Snapshot
    results: Mapping[str, torch.Tensor]
    inputs: Arrays  # its inputs, as they were before the call
    outputs: Arrays  # its results, and the arguments that it wrote
    wanted: Collection[str]  # the slots of the outputs that need a reference

    @property
    def name(self) -> str:
        return self.snapshot.function.name

    @property
    def size(self) -> int:
        """The number of elements in its largest tensor."""
        return max(array.size for array in (*self.inputs.values(), *self.outputs.values()))

    @property
    def has_no_writes_or_aliases(self) -> bool:
        """Whether it writes no argument, and is given no tensor twice."""
        return not (self.snapshot.written or self.snapshot.same)

    def slot(self, position: int, *keywords: str) -> str:
        """Return the slot of an argument that may be given by position or by keyword."""
        return next((key for key in keywords if key in self.snapshot.arguments), str(position))

    def option(self, position: int, keyword: str, default: Any = None) -> Any:
        """Return the value of an argument that is not a tensor."""
        return self.snapshot.arguments.get(self.slot(position, keyword), default)

    def after_autocast(self) -> Operands:
        """Return a product's call with its float32 inputs rounded, as autocast hands them to the kernel."""
        autocast = self.snapshot.autocast
        result = self.inputs.get("grad.out", self.outputs.get("out"))
        if autocast is None or result is None or result.dtype.name != autocast:
            return self
        given = {
            slot: x.astype(result.dtype) if x.dtype == np.float32 else x for slot, x in self.inputs.items()
        }
        return dataclasses.replace(self, inputs=given)

    def has_every_gradient(self) -> bool:
        """Whether a backward call gave a gradient for exactly those inputs that require one.

        If one is missing, the full check has to find out whether it was due.
        """
        return self.outputs.keys() == {gradient_slot(slot) for slot in self.snapshot.needs_grad}


def row_block_slices(length: int, width: int, block: int = BLOCK) -> Iterator[slice]:
    """Cut ``length`` rows of ``width`` elements into runs of about ``block`` elements."""
    step = max(1, block // max(width, 1))
    return (slice(start, start + step) for start in range(0, length, step))
