"""Put an op of a golden check through the check on its own inputs."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from pytest_msprobe.judge.call.distance import AllowedRounding, gap, wide
from pytest_msprobe.judge.call.flat_replay import FlatReplay
from pytest_msprobe.judge.call.judge import CallJudge
from pytest_msprobe.judge.call.replay import Outcome
from pytest_msprobe.judge.measure import Difference, distance
from pytest_msprobe.judge.verdict import Finding
from pytest_msprobe.trace.dtypes import EPS32, FLOATS, eps_of
from pytest_msprobe.trace.records import Op, Trace, Value


class OwnInputsCheck:
    """Checks one op against float64 on the inputs that it had in this run.

    Each output is checked when it is first asked for.
    """

    def __init__(self, index: int, trace: Trace, witness: FlatReplay) -> None:
        self._index = index
        self._trace = trace
        self._witness = witness
        self._op: Op = trace.ops[index]
        self._outcomes: dict[str, Outcome | None] = {}

    @cached_property
    def _examination(self) -> CallJudge:
        return self._witness.examination(self._op, self._trace)

    def outcome(self, slot: str) -> Outcome | None:
        """None if the output cannot be checked."""
        if slot not in self._outcomes:
            found = self._witness.attempt(lambda: self._examination.outcome(slot))
            self._outcomes[slot] = found if found and found.ruling else None
        return self._outcomes[slot]

    def has_passed(self, slot: str) -> bool:
        """Whether the output has been checked, and found right."""
        outcome = self._outcomes.get(slot)
        return outcome is not None and not outcome.failed

    def limit(self, slot: str, needed: float) -> float:
        return self._witness.attempt(lambda: self._examination.limit(slot, needed)) or 0.0

    def is_confirmed(self, slot: str) -> bool:
        return bool(self._witness.attempt(lambda: self._examination.is_confirmed(slot)))

    def is_intact(self, slot: str) -> bool:
        """For a check after the fact: whether the call's tensors still hold what they did."""
        op = self._op
        values = self._trace.values
        now = [(values[op.outputs[slot]], self._witness.outputs().get(slot))]
        now += [
            (values[op.inputs[name]], array)
            for name, array in self._witness.inputs().items()
            if name in op.inputs
        ]
        return all(
            array is not None and distance(array, value) <= 64 * EPS32
            for value, array in now
            if value.summary
        )

    def fault(
        self, slot: str, golden: Value | None = None, difference: Difference | None = None
    ) -> Finding | None:
        """The finding, if the output is wrong and the golden's, where there is one, is not just as wrong."""
        outcome = self.outcome(slot)
        value = self._trace.values[self._op.outputs[slot]]
        if outcome is None or not outcome.failed or outcome.want is None:
            return None
        detail = f"it is {outcome.error:.1e} off its rerun in float64" if np.isfinite(outcome.error) else ""
        if (
            golden is not None
            and difference is not None
            and self._is_shared(slot, outcome, golden, difference)
        ):
            return None
        detail = outcome.detail or detail
        found = Finding(
            self._op,
            outcome.cause,
            detail,
            position=self._index,
            value=value,
            slot=slot,
            ruling=outcome.ruling,
        )
        found.witness = self._witness.call
        found.outcome = outcome
        found.golden = golden
        found.is_wrong = True
        return found

    def _is_shared(self, slot: str, outcome: Outcome, golden: Value, difference: Difference) -> bool:
        """Whether the golden, which the user has accepted, is much nearer to it than to the right output."""
        ours = self._witness.outputs().get(slot)
        if ours is None or outcome.want is None or difference.mismatch:
            return False
        right = wide(outcome.want)
        if golden.dtype in FLOATS:
            right = AllowedRounding(golden.dtype, eps_of(golden.dtype), 1).rounded(right)
        if outcome.allowed is not None:  # a few wrong elements weigh less than the rounding of the others
            right = np.where(gap(ours, right) > outcome.allowed, right, ours)
        return difference.error < distance(right, golden) / 2
