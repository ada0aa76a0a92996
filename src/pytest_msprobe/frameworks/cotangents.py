"""Fixed random gradients for a model's outputs. Those of a plain sum vanish behind a softmax or a norm."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pytest_msprobe.trace.records import Array


class Returned(NamedTuple):
    """What a compared function has returned, and which parts of it count."""

    value: Any
    positions: Mapping[str, Array] = {}  # by slot, a mask that is false where positions do not count
    counts: Callable[[str], bool] = lambda slot: True


class Cotangents:
    """One serves both sides of a comparison, which may build the same dict in another order."""

    def __init__(self, given: Sequence[Array] = ()) -> None:
        """``given`` holds gradients that are known. Each goes to the first output of its shape."""
        self._given = given
        self._first: list[str] = []
        self._positions: dict[tuple[str, tuple[int, ...]], Array | None] = {}

    def draw(
        self, shapes: Mapping[str, tuple[int, ...]], positions: Mapping[str, Array] | None = None
    ) -> list[Array]:
        """In the order of ``shapes``, which holds those of the outputs by slot.

        They are zero where ``positions`` is false. Both sides go by the masks of the first.
        """
        self._first = self._first or list(shapes)
        random = np.random.default_rng(0)
        slots = self._first if {*self._first} == {*shapes} else shapes
        drawn = {
            slot: random.standard_normal(shapes[slot], np.float32) if shapes[slot] else np.ones((), "f4")
            for slot in slots
        }
        for slot, shape in shapes.items():
            keep = self._positions.setdefault((slot, shape), (positions or {}).get(slot))
            if keep is not None:
                drawn[slot] = np.where(keep, drawn[slot], np.float32(0))
        free = list(shapes)
        for array in self._given:
            if (taker := next((slot for slot in free if shapes[slot] == array.shape), None)) is not None:
                drawn[free.pop(free.index(taker))] = array
        return [drawn[slot] for slot in shapes]
