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
    counts: Callable[[str], bool] = lambda slot: True  # whether the output in a slot is compared at all


class Cotangents:
    """Draws the gradients with which a backward pass starts, the same for both sides of a comparison.

    The sides may build the same dict of outputs in another order, so the first side's order is kept.
    """

    def __init__(self, given: Sequence[Array] = ()) -> None:
        """``given`` holds gradients that are known. Each goes to the first output of its shape."""
        self._given = given
        self._first_slots: list[str] = []
        self._positions: dict[tuple[str, tuple[int, ...]], Array | None] = {}

    def draw(
        self, shapes: Mapping[str, tuple[int, ...]], positions: Mapping[str, Array] | None = None
    ) -> list[Array]:
        """Return a gradient for each output. ``shapes`` has the outputs' shapes by slot.

        The gradients are zero where ``positions`` is false. Both sides go by the masks of the first.
        """
        self._first_slots = self._first_slots or list(shapes)
        random = np.random.default_rng(0)
        slots = self._first_slots if set(self._first_slots) == set(shapes) else list(shapes)
        drawn: dict[str, Array] = {}
        for slot in slots:
            if shapes[slot]:
                drawn[slot] = random.standard_normal(shapes[slot], np.float32)
            else:  # a scalar, such as a loss
                drawn[slot] = np.ones((), np.float32)
        for slot, shape in shapes.items():
            keep = self._positions.setdefault((slot, shape), (positions or {}).get(slot))
            if keep is not None:
                drawn[slot] = np.where(keep, drawn[slot], np.float32(0))
        unassigned = list(shapes)
        for array in self._given:
            fitting = [slot for slot in unassigned if shapes[slot] == array.shape]
            if fitting:
                drawn[fitting[0]] = array
                unassigned.remove(fitting[0])
        return [drawn[slot] for slot in shapes]
