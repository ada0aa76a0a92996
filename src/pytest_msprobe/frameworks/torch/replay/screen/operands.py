"""A call's arguments and results as NumPy arrays."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from pytest_msprobe.frameworks.torch.replay.snapshot import Snapshot
from pytest_msprobe.judge.call.replay import Arrays
from pytest_msprobe.trace.slots import gradient_slot

BLOCK = 1 << 17  # elements; a few float64 arrays of this size stay in the processor's cache


@dataclass(frozen=True)
class Operands:
    snapshot: Snapshot
    results: Mapping[str, torch.Tensor]
    given: Arrays  # as they were before the call
    answers: Arrays
    wanted: Collection[str]  # the answers that need a reference

    @property
    def name(self) -> str:
        return self.snapshot.function.name

    @property
    def size(self) -> int:
        """The number of elements in its largest tensor."""
        return max(array.size for array in (*self.given.values(), *self.answers.values()))

    @property
    def is_plain(self) -> bool:
        """Whether it writes no argument, and is given no tensor twice."""
        return not (self.snapshot.written or self.snapshot.same)

    def slot(self, position: int, *keywords: str) -> str:
        """The slot of an argument that may be given by position or by keyword."""
        return next((key for key in keywords if key in self.snapshot.arguments), str(position))

    def option(self, position: int, keyword: str, default: Any = None) -> Any:
        """The value of an argument that is no tensor."""
        return self.snapshot.arguments.get(self.slot(position, keyword), default)

    def after_autocast(self) -> Operands:
        """For a product, whose float32 arguments autocast rounds before the kernel gets them."""
        autocast = self.snapshot.autocast
        result = self.given.get("grad.out", self.answers.get("out"))
        if autocast is None or result is None or result.dtype.name != autocast:
            return self
        given = {
            slot: x.astype(result.dtype) if x.dtype == np.float32 else x for slot, x in self.given.items()
        }
        return replace(self, given=given)

    def has_every_gradient(self) -> bool:
        """If one is missing, the full check has to find out whether it was due."""
        return self.answers.keys() == {gradient_slot(slot) for slot in self.snapshot.needs_grad}


def spans(length: int, width: int, block: int = BLOCK) -> Iterator[slice]:
    """Cut ``length`` rows of ``width`` elements into runs of about ``block`` elements."""
    step = max(1, block // max(width, 1))
    return (slice(start, start + step) for start in range(0, length, step))
