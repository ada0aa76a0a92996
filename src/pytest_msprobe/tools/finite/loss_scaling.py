"""Excuse the overflows that a loss scaler provokes on purpose, as long as it skips those steps."""

from __future__ import annotations

from typing import Generic, TypeVar

from pytest_msprobe.judge.first_nonfinite import NonFiniteTensor, worst_kind
from pytest_msprobe.tools.finite.range_trace import range_of
from pytest_msprobe.trace.records import Op
from pytest_msprobe.trace.slots import is_gradient_slot

FaultT = TypeVar("FaultT")

# A scaler halves its scale at each skip. After this many, 65536 has come down to 1, and as far again.
_MAX_SKIPS_IN_A_ROW = 32
_MAX_DIGESTS = 1 << 16


class LossScaling(Generic[FaultT]):
    """Holds back a gradient's overflow until it is known whether a loss scaler skips the step."""

    def __init__(self) -> None:
        self.pending: FaultT | None = None  # an overflow since which no scaler has looked at the gradients
        self.escaped = False  # an overflow has reached a forward pass or a parameter
        self.steps = 0  # in which a scaler has looked at the gradients
        self.skipped = 0
        self._skips_in_a_row = 0
        self._excused: FaultT | None = None  # the latest overflow in the current series of skipped steps
        self._overflowed: set[str] = set()  # the digests of the tensors that the overflow has spread to
        self._doubtful = False
        self._unchecked = False  # there are gradients that no scaler has looked at

    def hold(self, fault: FaultT, made: list[NonFiniteTensor], *, doubtful: bool) -> None:
        """Hold back an overflow. ``doubtful`` says that nothing shows that a smaller scale would help."""
        self.pending = fault
        self._doubtful = doubtful
        self._unchecked = True
        self._overflowed = {range_of(value).digest for _, value, _ in made}

    def note_backward(self) -> None:
        self._unchecked = True

    def note_scaler_check(self, given: list[NonFiniteTensor], made: list[NonFiniteTensor]) -> None:
        """Note that a scaler looks at the gradients. Its first look in a step excuses the overflow."""
        if self.escaped:
            return
        if self._unchecked:
            self.steps += 1
            if self.pending is not None:
                self.skipped += 1
            if self.pending or (given and self._excused):
                self._skips_in_a_row += 1
                self._excused = self.pending or self._excused
            else:
                self._skips_in_a_row = 0
                self._excused = None
        if self._excused is None:
            self._overflowed.clear()
        self.pending = None
        self._unchecked = False
        self.mark_overflowed([*given, *made])

    def explains(self, op: Op, given: list[NonFiniteTensor], made: list[NonFiniteTensor]) -> bool:
        """Whether the op only carries on an overflow. If it carries it into the model, that is noted."""
        seen = given if op.kind == "op" else made
        reached = [
            (slot, value, counts)
            for slot, value, counts in seen
            if range_of(value).digest in self._overflowed
        ]
        if op.phase == "backward" and self.pending:
            is_autograd_node = op.kind == "op" and not op.kernel and not op.collective
            if is_autograd_node:
                reached = [(slot, value, counts) for slot, value, counts in given if is_gradient_slot(slot)]
            else:
                reached = [*given, *made]
        elif any(worst_kind(counts) != "mask" for _, _, counts in reached) and _is_in_the_model(op):
            self.pending = self.pending or self._excused
            self.escaped = True
            if self.pending is None:
                return False
        if reached:
            self.mark_overflowed(made)
        return bool(reached)

    def mark_overflowed(self, tensors: list[NonFiniteTensor]) -> None:
        """Remember that the overflow has spread to these tensors."""
        if len(self._overflowed) < _MAX_DIGESTS:
            self._overflowed.update(range_of(value).digest for _, value, _ in tensors)

    def unexcused_fault(self) -> tuple[FaultT, str] | None:
        """Return the overflow that no scaler has dealt with by the end, and a remark on the scaler."""
        if self.pending is not None:
            if self.escaped and self.steps > 0:
                return self.pending, "the loss scaler did not keep it out of the model"
            return self.pending, ""
        stuck = self._skips_in_a_row >= _MAX_SKIPS_IN_A_ROW or (
            self._doubtful and self._skips_in_a_row == self.steps
        )
        if self._excused is not None and stuck:
            which = (
                "every step"
                if self._skips_in_a_row == self.steps
                else f"the last {self._skips_in_a_row} steps"
            )
            return self._excused, f"the loss scaler skipped {which}"
        return None


def _is_in_the_model(op: Op) -> bool:
    """Whether the op is a module's forward op, or records a parameter or buffer that the run changed."""
    if op.kind == "state":
        return not op.name.partition("#")[0].endswith(".grad.final")
    return op.phase == "forward" and op.scope.call >= 0
