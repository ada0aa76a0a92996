"""A loss scaler makes gradients overflow on purpose, so such a fault waits for one to deal with it."""

from __future__ import annotations

from typing import Generic, TypeVar

from pytest_msprobe.judge.first_nonfinite import NonFiniteTensor, sort_of
from pytest_msprobe.tools.finite.range_trace import census_of
from pytest_msprobe.trace.records import Op
from pytest_msprobe.trace.slots import is_gradient_slot

Fault = TypeVar("Fault")

_PATIENCE = 32  # steps in a row; by then a scale of 65536 has come down to 1, and as far again


class LossScaling(Generic[Fault]):
    """Holds back a gradient's overflow until it is known whether a loss scaler skips the step."""

    def __init__(self) -> None:
        self.held: Fault | None = None  # no scaler has looked at the gradients since
        self._excused: Fault | None = None
        self._spoiled: set[str] = set()  # the digests of the tensors that it has reached
        self._doubtful = self._unchecked = self.escaped = False
        self.steps = self.skipped = self._in_a_row = 0

    def hold(self, fault: Fault, made: list[NonFiniteTensor], *, doubtful: bool) -> None:
        """``doubtful``: nothing shows that a smaller scale would help."""
        self.held = fault
        self._doubtful = doubtful
        self._unchecked = True
        self._spoiled = {census_of(value).digest for _, value, _ in made}

    def note_backward(self) -> None:
        self._unchecked = True

    def check(self, given: list[NonFiniteTensor], made: list[NonFiniteTensor]) -> None:
        """A scaler looks at the gradients, perhaps not for the first time in this step."""
        if self.escaped:
            return
        if self._unchecked:
            self.steps = self.steps + 1
            self.skipped = self.skipped + (self.held is not None)
            self._in_a_row = self._in_a_row + 1 if self.held or (given and self._excused) else 0
            self._excused = (self.held or self._excused) if self._in_a_row else None
        if self._excused is None:
            self._spoiled.clear()
        self.held = None
        self._unchecked = False
        self.spoil([*given, *made])

    def explains(self, op: Op, given: list[NonFiniteTensor], made: list[NonFiniteTensor]) -> bool:
        """Whether the op only carries on with gradients that have overflowed."""
        seen = given if op.kind == "op" else made
        reached = [hole for hole in seen if census_of(hole[1]).digest in self._spoiled]
        if op.phase == "backward" and self.held:
            direct = op.kind == "op" and not op.kernel and not op.collective
            reached = [h for h in given if is_gradient_slot(h[0])] if direct else [*given, *made]
        elif any(sort_of(holes) != "mask" for _, _, holes in reached) and _is_in_the_model(op):
            self.held = self.held or self._excused
            self.escaped = True
            if self.held is None:
                return False
        if reached:
            self.spoil(made)
        return bool(reached)

    def spoil(self, holes: list[NonFiniteTensor]) -> None:
        if len(self._spoiled) < 1 << 16:
            self._spoiled.update(census_of(value).digest for _, value, _ in holes)

    def verdict(self) -> tuple[Fault, str] | None:
        """At the end: the fault that no scaler has dealt with, and what the scaler has to do with it."""
        if self.held is not None:
            return self.held, "the loss scaler did not keep it out of the model" * (
                self.escaped and self.steps > 0
            )
        stuck = self._in_a_row >= _PATIENCE or (self._doubtful and self._in_a_row == self.steps)
        if self._excused is not None and stuck:
            which = "every step" if self._in_a_row == self.steps else f"the last {self._in_a_row} steps"
            return self._excused, f"the loss scaler skipped {which}"
        return None


def _is_in_the_model(op: Op) -> bool:
    if op.kind == "state":
        return not op.name.partition("#")[0].endswith(".grad.final")
    return op.phase == "forward" and op.scope.call >= 0
