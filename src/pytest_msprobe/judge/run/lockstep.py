"""Follow a run that equals its golden op for op and bit for bit, which is much cheaper than judging it."""

from __future__ import annotations

from pytest_msprobe.judge.run.edits import CAUSE_BY_ORIGIN
from pytest_msprobe.trace.records import Trace


class Lockstep:
    """Counts the ops of a run for as long as each is identical to the golden's at the same position."""

    def __init__(self, actual: Trace, golden: Trace) -> None:
        self._actual = actual
        self._golden = golden
        self._partner: dict[int, int] = {}
        self._taken: set[int] = set()
        self._by_form = golden.options.get("store") == "structure"
        self.length = 0  # how many ops have agreed
        self.compared = 0  # tensors, as the judge would count them

    @property
    def complete(self) -> bool:
        """Whether the whole run has been identical to the whole golden."""
        return self.length == len(self._actual.ops) == len(self._golden.ops)

    def advance(self) -> bool:
        """Return whether the next op is identical too. Once one is not, do not ask again.

        This runs for every op of a passing check, so it compares the fields inline.
        """
        if self.length == len(self._golden.ops):
            return False
        op = self._actual.ops[self.length]
        old = self._golden.ops[self.length]
        if not (
            op.name == old.name
            and op.op == old.op
            and op.scope == old.scope
            and op.kind == old.kind
            and op.phase == old.phase
            and op.arguments == old.arguments
            and op.forward == old.forward
            and op.kernel == old.kernel
            and op.autocast == old.autocast
            and op.generator == old.generator
            and op.collective == old.collective
        ):
            return False
        values = self._actual.values
        partner = self._partner
        compared = 0
        for ours, theirs in ((op.inputs, old.inputs), (op.outputs, old.outputs)):
            if len(ours) != len(theirs):
                return False
            for slot, index in ours.items():
                other = theirs.get(slot, -1)
                value = values[index]
                new = partner.get(index) != other
                if new and not self._pair_and_check_identical(index, other):
                    return False
                if ours is op.outputs:
                    compared += value.summary is not None or self._by_form
                elif new:
                    compared += value.summary is not None and value.origin in CAUSE_BY_ORIGIN
        self.length += 1
        self.compared += compared
        return True

    def _pair_and_check_identical(self, index: int, other: int) -> bool:
        """Pair two values that are both still free, and return whether they are identical."""
        if other < 0 or index in self._partner or other in self._taken:
            return False
        self._partner[index] = other
        self._taken.add(other)
        ours = self._actual.values[index]
        theirs = self._golden.values[other]
        # The builder hands out the golden's own summary for the same bytes.
        return (
            ours.summary is theirs.summary
            and ours.shape == theirs.shape
            and ours.dtype == theirs.dtype
            and ours.origin == theirs.origin
        )
