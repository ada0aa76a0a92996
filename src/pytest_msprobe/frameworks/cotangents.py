"""Fixed random gradients for a model's outputs. Those of a plain sum vanish behind a softmax or a norm."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from pytest_msprobe.trace.records import Array


class Cotangents:
    """One serves both sides of a comparison, which may build the same dict in another order."""

    def __init__(self, given: Sequence[Array] = ()) -> None:
        """``given`` holds gradients that are known. Each goes to the first output of its shape."""
        self._given = given
        self._first: list[str] = []

    def draw(self, shapes: Mapping[str, tuple[int, ...]]) -> list[Array]:
        """In the order of ``shapes``, which holds those of the outputs by slot."""
        self._first = self._first or list(shapes)
        random, slots = np.random.default_rng(0), self._first if {*self._first} == {*shapes} else shapes
        drawn = {
            slot: random.standard_normal(shapes[slot], np.float32) if shapes[slot] else np.ones((), "f4")
            for slot in slots
        }
        free = list(shapes)
        for array in self._given:
            if (taker := next((slot for slot in free if shapes[slot] == array.shape), None)) is not None:
                drawn[free.pop(free.index(taker))] = array
        return [drawn[slot] for slot in shapes]
